"""Norms of vectors and matrices."""

import math
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import floating
from keras_gpubackend.src.ops.linalg.spectra import svd


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = floating(x)
    named = range(x.ndim) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    axes = [lax.axis_of(a, x.ndim) for a in named]
    wide = lax.at_least_float32(x)  # Squares overflow float16 long before the norm does.
    if len(axes) == 1 or (axis is None and ord is None):
        result = _vector_norm(wide, 2 if ord is None else ord, axes)
    elif len(axes) == len(set(axes)) == 2:
        result = _matrix_norm(wide, ord, *axes)
    else:
        raise ValueError(f"[norm] Needs one axis for vectors or two for matrices, but got the axes {axes}.")
    shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
    return lax.cast(lax.reshape(result, shape), x.dtype)


def _vector_norm(x: Tensor, ord: Any, axes: list[int]) -> Tensor:
    """Reduce `axes`, keeping them with size 1."""
    if isinstance(ord, str):
        raise ValueError(f"[norm] Invalid order {ord!r} for a vector. Use a number, or two axes.")
    if ord == 2:
        return lax.sqrt(lax.sum(x * x, axes, keepdims=True))
    if ord == 0:
        return lax.sum(lax.cast(lax.ne(x, 0), x.dtype), axes, keepdims=True)
    if ord == 1 or (ord == math.inf and not x.size):
        return lax.sum(lax.abs(x), axes, keepdims=True)
    if abs(ord) == math.inf:
        return lax.reduce("max" if ord > 0 else "min", lax.abs(x), axes, keepdims=True)
    return lax.pow(lax.sum(lax.pow(lax.abs(x), ord), axes, keepdims=True), 1 / ord)


def _matrix_norm(x: Tensor, ord: Any, rows: int, columns: int) -> Tensor:
    if ord in (None, "f", "fro"):
        return _vector_norm(x, 2, [rows, columns])
    if ord in (1, -1, math.inf, -math.inf):
        summed, compared = (rows, columns) if abs(ord) == 1 else (columns, rows)
        return _vector_norm(_vector_norm(x, 1, [summed]), ord * math.inf, [compared])
    if ord in ("nuc", 2, -2):
        others = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
        values = svd(lax.transpose(x, [*others, rows, columns]), compute_uv=False)
        return _vector_norm(values, 1 if ord == "nuc" else ord * math.inf, [-1])
    raise ValueError(f"[norm] Invalid order {ord!r} for a matrix. Use 'fro', 'nuc', ±1, ±2 or ±inf.")
