"""The primitives that combine or order elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gpubackend.ir import Shape
from keras_gpubackend.reference.elementwise import FLOATS, widened

_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _accumulator(op: str, x: np.ndarray) -> np.dtype:
    """NumPy sums pairwise only along a contiguous axis; float64 is as good along any."""
    return np.dtype(np.float64) if op in ("sum", "prod") and x.dtype in FLOATS else x.dtype


def _reduce(x: np.ndarray, *, op: str, axes: Shape) -> np.ndarray:
    wide = widened(x)
    if op.startswith("arg"):
        return np.asarray(getattr(wide, op)(*axes), np.int32)
    if x.dtype == bool:
        return np.asarray(x.any(axes) if op == "max" else x.all(axes))
    return np.asarray(_COMBINERS[op].reduce(wide, axes, _accumulator(op, wide))).astype(x.dtype, copy=False)


def _cumulate(x: np.ndarray, *, op: str, axis: int, reverse: bool) -> np.ndarray:
    order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
    wide = widened(x)
    return _COMBINERS[op].accumulate(wide[order], axis, _accumulator(op, wide))[order].astype(x.dtype)


def _scatter(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, op: str) -> np.ndarray:
    batch, rows, width = x.shape
    inside = (indices >= 0) & (indices < rows)
    targets = (np.arange(batch)[:, None] * rows + indices)[inside]
    wide = widened(x)
    result = wide.astype(_accumulator(op, wide), order="C").reshape(-1)
    elements = (targets[:, None] * width + np.arange(width)).reshape(-1)  # `at` is fast on one axis only.
    values = widened(updates[inside]).astype(result.dtype, copy=False).reshape(-1)
    if op == "set":
        result[elements] = values
    else:
        _COMBINERS[op].at(result, elements, values)
    return result.reshape(x.shape).astype(x.dtype, copy=False)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "reduce": _reduce,
    "cumulate": _cumulate,
    "scatter": _scatter,
    "argsort": lambda x: np.argsort(widened(x), kind="stable").astype(np.int32),
}
