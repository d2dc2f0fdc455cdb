"""Gradient markers, control flow, user kernels and calls to the host.

A subgraph is closed: it reads only its own inputs. A reference interprets one with its `run` argument.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives.base import Kind, Type, Typed, need, primitive


def _types(values: Sequence[Typed]) -> list[Type]:
    return [Type(x.shape, x.dtype) for x in values]


@primitive(Kind.MARKER, reference=lambda x: x, any_rank=True)
def identity(x: Typed) -> Type:
    return Type(x.shape, x.dtype)


@primitive(Kind.MARKER, reference=lambda x: x, any_rank=True, blocks_gradient=True)
def stop_gradient(x: Typed) -> Type:
    return Type(x.shape, x.dtype)


@primitive(Kind.MARKER, reference=lambda *operands, count, rule: list(operands[:count]))
def with_gradient(*operands: Typed, count: int, rule: Any) -> list[Type]:
    """Like JAX's `custom_vjp`: returns the first `count` operands. `rule` gives the others' cotangents."""
    return _types(operands[:count])


def _scan(
    *operands: np.ndarray,
    body: Any,
    length: int,
    carries: int,
    sequences: int,
    reverse: bool,
    run: Any,
) -> list[np.ndarray]:
    state, invariants = list(operands[:carries]), operands[carries + sequences :]
    stacks = [np.empty((length, *y.shape), dtypes.NUMPY[y.dtype]) for y in body.outputs[carries:]]
    for step in reversed(range(length)) if reverse else range(length):
        rows = [x[step, ...] for x in operands[carries : carries + sequences]]
        results = run(body, [*state, *rows, *invariants])
        state = results[:carries]
        for stack, row in zip(stacks, results[carries:]):
            stack[step] = row
    return state + stacks


@primitive(Kind.CONTROL, reference=_scan)
def scan(*operands: Typed, body: Any, length: int, carries: int, sequences: int, reverse: bool) -> list[Type]:
    """The operands are (*carries, *sequences, *invariants). Each sequence has `length` rows, one per step.

    `body` maps (*carries, *one row of each sequence, *invariants) to (*carries, *output rows). The results
    are the final carries, then the stacked output rows, which are in the sequences' order even if `reverse`.
    """
    need(_types(body.outputs[:carries]) == _types(operands[:carries]), "The body changes a carry's type.")
    return _types(operands[:carries]) + [Type((length, *y.shape), y.dtype) for y in body.outputs[carries:]]


def _while(*operands: np.ndarray, test: Any, body: Any, run: Any) -> list[np.ndarray]:
    state, invariants = list(operands[: len(body.outputs)]), operands[len(body.outputs) :]
    while run(test, [*state, *invariants])[0]:
        state = run(body, [*state, *invariants])
    return state


@primitive(Kind.CONTROL, reference=_while)
def while_(*operands: Typed, test: Any, body: Any) -> list[Type]:
    """Both graphs take (*carries, *invariants). `test` returns a bool scalar, and `body` the next carries."""
    carries = _types(operands[: len(body.outputs)])
    need(_types(body.outputs) == carries, "The body changes a loop variable's shape or dtype.")
    return carries


def _cond(index: np.ndarray, *operands: np.ndarray, branches: tuple[Any, ...], run: Any) -> list[np.ndarray]:
    return run(branches[min(max(int(index), 0), len(branches) - 1)], operands)


@primitive(Kind.CONTROL, reference=_cond)
def cond(index: Typed, *operands: Typed, branches: tuple[Any, ...]) -> list[Type]:
    """Applies branches[index] to the operands. `index` is an int32 scalar, and is clamped to the range."""
    results = _types(branches[0].outputs)
    need(all(_types(b.outputs) == results for b in branches), "The branches differ in shapes or dtypes.")
    return results


def _host(*operands: np.ndarray, function: Callable[..., Any], results: tuple[Type, ...]) -> list[np.ndarray]:
    arrays = [np.asarray(y) for y in function(*operands)]
    got, declared = [y.shape for y in arrays], [tuple(shape) for shape, _ in results]
    if got != declared:
        raise ValueError(f"[host] {function} was declared to return shapes {declared}, but returned {got}.")
    return [y.astype(dtypes.NUMPY[dtype]) for y, (_, dtype) in zip(arrays, results)]


@primitive(Kind.CONTROL, reference=_host, calls_host=True)
def host(*operands: Typed, function: Callable[..., Any], results: tuple[Type, ...]) -> list[Type]:
    """Calls a pure `function` on NumPy arrays. It returns a sequence of arrays, cast to `results`."""
    return list(results)


class UserKernel(NamedTuple):
    sources: tuple[tuple[str, str], ...]  # The (API, source text) pairs.
    names: tuple[str, ...]  # The names of its inputs, then of its outputs.
    reference: Callable[..., Any]


def _user_kernel(*operands: np.ndarray, kernel: UserKernel, results: tuple[Type, ...], items: Any) -> Any:
    def its_reference(*arrays: np.ndarray) -> Any:
        returned = kernel.reference(*map(np.array, arrays))  # Pass copies, since it may write to them.
        return [returned] if len(results) == 1 else returned

    return _host(*operands, function=its_reference, results=results)


@primitive(Kind.HEAVY, reference=_user_kernel, opaque=True)
def user_kernel(
    *operands: Typed, kernel: UserKernel, results: tuple[Type, ...], items: int | None
) -> list[Type]:
    """Runs a user's code in `items` work-items; if that is None, in one per element of the first result."""
    return list(results)


def _collective(token: np.ndarray, *operands: np.ndarray, meanwhile: Any, **call: Any) -> list[np.ndarray]:
    return [token, *_host(*operands, **call)]


@primitive(Kind.CONTROL, reference=_collective, calls_host=True)
def collective(
    token: Typed,
    *operands: Typed,
    function: Callable[..., Any],
    meanwhile: Callable[..., None],
    results: tuple[Type, ...],
) -> list[Type]:
    """Like `host`, for a `function` that communicates with other ranks and so must run once, in order.

    It takes the empty `token` of the previous collective, and returns its own before its `results`. While the
    device computes the operands, the host runs `meanwhile(is_busy)`.
    """
    return [*_types([token]), *results]
