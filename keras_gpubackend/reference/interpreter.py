"""Runs primitives and graphs, and holds the primitives that are about graphs themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.ir import dtypes
from keras_gpubackend.reference import elementwise, products, reductions, views

Arrays = Sequence[np.ndarray]


def evaluate(op: str, arrays: Arrays, params: dict[str, Any]) -> list[np.ndarray]:
    """Return the results of one primitive, whose shape rule has accepted the operands."""
    with np.errstate(all="ignore"):
        return _evaluate(op, arrays, params)


def run(graph: ir.Graph, arrays: Arrays) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        return _run(graph, arrays)


def _evaluate(op: str, arrays: Arrays, params: dict[str, Any]) -> list[np.ndarray]:
    result = FUNCTIONS[op](*arrays, **params)
    return result if isinstance(result, list) else [np.asarray(result)]


def _run(graph: ir.Graph, arrays: Arrays) -> list[np.ndarray]:
    return graph.evaluate(arrays, lambda node, operands: _evaluate(node.op, operands, node.params))


def _scan(
    *operands: np.ndarray, body: ir.Graph, length: int, carries: int, sequences: int, reverse: bool
) -> list[np.ndarray]:
    state, invariants = list(operands[:carries]), operands[carries + sequences :]
    stacks = [np.empty((length, *y.shape), dtypes.NUMPY[y.dtype]) for y in body.outputs[carries:]]
    for step in reversed(range(length)) if reverse else range(length):
        rows = [x[step, ...] for x in operands[carries : carries + sequences]]
        results = _run(body, [*state, *rows, *invariants])
        state = results[:carries]
        for stack, row in zip(stacks, results[carries:]):
            stack[step] = row
    return state + stacks


def _while(*operands: np.ndarray, test: ir.Graph, body: ir.Graph) -> list[np.ndarray]:
    state, invariants = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    while _run(test, [*state, *invariants])[0]:
        state = _run(body, [*state, *invariants])
    return state


def _cond(index: np.ndarray, *operands: np.ndarray, branches: tuple[ir.Graph, ...]) -> list[np.ndarray]:
    return _run(branches[min(max(int(index), 0), len(branches) - 1)], operands)


def _host(
    *operands: np.ndarray, function: Callable[..., Any], results: tuple[ir.Type, ...]
) -> list[np.ndarray]:
    arrays = [np.asarray(y) for y in function(*operands)]
    got, declared = [y.shape for y in arrays], [tuple(shape) for shape, _ in results]
    if got != declared:
        raise ValueError(f"[host] {function} was declared to return shapes {declared}, but returned {got}.")
    return [y.astype(dtypes.NUMPY[dtype]) for y, (_, dtype) in zip(arrays, results)]


def _collective(token: np.ndarray, *operands: np.ndarray, meanwhile: Any, **call: Any) -> list[np.ndarray]:
    return [token, *_host(*operands, **call)]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **elementwise.FUNCTIONS,
    **views.FUNCTIONS,
    **reductions.FUNCTIONS,
    **products.FUNCTIONS,
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "with_gradient": lambda *operands, count, rule: list(operands[:count]),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "host": _host,
    "collective": _collective,
}
