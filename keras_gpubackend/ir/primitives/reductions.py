"""Reductions, cumulative reductions, sorting and scatter."""

from typing import Any

import numpy as np

from keras_gpubackend.ir.dim import Shape
from keras_gpubackend.ir.dtypes import is_float, widened
from keras_gpubackend.ir.primitives.base import Kind, Link, Type, Typed, need, primitive, same_dtype
from keras_gpubackend.ir.primitives.views import gather

_COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _accumulator(op: str, x: np.ndarray) -> np.dtype:
    """NumPy sums pairwise only along a contiguous axis. A wider float is as accurate along any axis."""
    wider = np.longdouble if x.itemsize == 8 else np.float64
    return np.dtype(wider) if op in ("sum", "prod") and is_float(x) else x.dtype


def reduced(x: np.ndarray, *, op: str, axes: Shape) -> np.ndarray:
    wide = widened(x)
    if op.startswith("arg"):
        return np.asarray(getattr(wide, op)(*axes), np.int32)
    if op == "sum_exp":
        return reduced(np.exp(x - x.max(axes, keepdims=True)), op="sum", axes=axes)
    if x.dtype == bool:
        return np.asarray(x.any(axes) if op == "max" else x.all(axes))
    return np.asarray(_COMBINERS[op].reduce(wide, axes, _accumulator(op, wide))).astype(x.dtype, copy=False)


def reduction_links(x: Typed, *, op: str, axes: Shape) -> list[Link]:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    return [*zip(kept, range(len(kept))), *((axis, None) for axis in axes if op in _COMBINERS)]


@primitive(Kind.HEAVY, reference=reduced, links=reduction_links, any_rank=True, reduces=True, linear=True)
def reduce(x: Typed, *, op: str, axes: Shape) -> Type:
    """Reduces the sorted `axes` by sum, prod, max or min, or one axis by argmax or argmin.

    The first of equal extremes wins, and NaN beats every number. bool has no sum or prod.
    The compiler also uses the op sum_exp, which is the sum of exp(x - max x) in float32.
    """
    need(list(axes) == sorted(set(axes)) and all(0 <= a < len(x.shape) for a in axes), "Bad axes {}.", axes)
    need(x.dtype != "bool" or op not in ("sum", "prod"), "Cast bool to a number first.")
    need(op in ("sum", "prod") or x.dtype == "bool" or all(x.shape[a] for a in axes), "No {} of nothing.", op)
    shape = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
    return Type(shape, "int32" if op.startswith("arg") else x.dtype)


def _other_axes(x: Typed, *, axis: int = -1, **_: Any) -> list[Link]:
    return [(other, other) for other in range(len(x.shape)) if other != axis % len(x.shape)]


def _cumulate(x: np.ndarray, *, op: str, axis: int, reverse: bool) -> np.ndarray:
    order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
    wide = widened(x)
    return _COMBINERS[op].accumulate(wide[order], axis, _accumulator(op, wide))[order].astype(x.dtype)


@primitive(Kind.HEAVY, reference=_cumulate, links=_other_axes, any_rank=True)
def cumulate(x: Typed, *, op: str, axis: int, reverse: bool) -> Type:
    """The inclusive running sum, prod, max or min."""
    need(0 <= axis < len(x.shape) and x.dtype != "bool", "Needs numbers with an axis {}.", axis)
    return Type(x.shape, x.dtype)


@primitive(
    Kind.HEAVY,
    reference=lambda x: np.argsort(widened(x), kind="stable").astype(np.int32),
    links=_other_axes,
    any_rank=True,
)
def argsort(x: Typed) -> Type:
    """The stable ascending order of the last axis, with NaN last."""
    need(x.shape, "A scalar has no axis to sort.")
    return Type(x.shape, "int32")


def scattered(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, op: str) -> np.ndarray:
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


@primitive(
    Kind.HEAVY,
    reference=scattered,
    links=lambda *_, op: [(0, 0, 0, 0), (2, None, 2, 2), *[(None, 1, 1, None)] * (op == "sum")],
    rereads=(1,),
    updates=True,
)
def scatter(x: Typed, indices: Typed, updates: Typed, *, op: str) -> Type:
    """For i in order, combines updates[b, i, c] into x[b, indices[b, i], c]; drops an index outside [0, n).

    `op` is set, sum, prod, max or min.
    """
    need(gather(x, indices).shape == updates.shape, "Needs one row of updates for each index.")
    need(x.dtype != "bool" or op not in ("sum", "prod"), "Cast bool to a number first.")
    return Type(x.shape, same_dtype(x, updates))
