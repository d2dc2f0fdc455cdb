"""Runs primitives and graphs in NumPy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.ir import dtypes

Arrays = Sequence[np.ndarray]
Step = Callable[[str, Arrays, dict[str, Any]], list[np.ndarray]]


def evaluate(op: str, arrays: Arrays, params: dict[str, Any], step: Step | None = None) -> list[np.ndarray]:
    """Return the results of one primitive, whose shape rule has accepted the operands."""
    primitive = ir.PRIMITIVES[op]
    if primitive.decomposition:
        types = [ir.Type(x.shape, dtypes.canonical(x.dtype)) for x in arrays]
        return run(primitive.decomposition(*types, **params), arrays, step)
    if primitive.kind is ir.Kind.CONTROL and not primitive.calls_host:
        params = params | {"run": functools.partial(run, step=step)}
    assert primitive.reference
    with np.errstate(all="ignore"):
        result = primitive.reference(*arrays, **params)
    return result if isinstance(result, list) else [np.asarray(result)]


def run(graph: ir.Graph, arrays: Arrays, step: Step | None = None) -> list[np.ndarray]:
    """If given, `step` replaces `evaluate` for each node, inside loops and branches too."""
    with np.errstate(all="ignore"):
        return graph.evaluate(
            arrays, lambda node, operands: (step or evaluate)(node.op, operands, node.params)
        )
