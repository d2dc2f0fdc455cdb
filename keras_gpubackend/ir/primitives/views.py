"""The primitives that only move elements, and `fold`, which is the adjoint of `unfold`."""

import functools
import math
from typing import Any

import numpy as np

from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.dim import Shape, to_static
from keras_gpubackend.ir.dtypes import widened
from keras_gpubackend.ir.open_sizes import maximum
from keras_gpubackend.ir.primitives.base import (
    Kind,
    Type,
    Typed,
    aligned,
    linked,
    need,
    primitive,
    same_dtype,
)

_view = functools.partial(primitive, Kind.VIEW, cost=0)
_linear_view = functools.partial(_view, any_rank=True, linear=True)


@_view(reference=lambda value: value)
def constant(*, value: Any) -> Type:
    """`value` is a NumPy array. Only `ir.constant` makes these."""
    return Type(value.shape, dtypes.canonical(value.dtype))


@_view(reference=lambda size: np.arange(size, dtype=np.int32))
def iota(*, size: int) -> Type:
    """0, 1, ..., size - 1."""
    need(size >= 0, "The size is {}.", size)
    return Type((size,), "int32")


@_linear_view(reference=lambda x, shape: x.reshape(shape), keeps_order=True, permutes=True)
def reshape(x: Typed, *, shape: Shape) -> Type:
    fits = math.prod(shape) == math.prod(x.shape) and all(n >= 0 for n in shape)
    need(fits, "Shape {} has a different number of elements.", shape)
    return Type(shape, x.dtype)


@_linear_view(
    reference=lambda x, permutation: x.transpose(permutation),
    links=lambda x, permutation: zip(permutation, range(len(permutation))),
    source=lambda at, _, permutation: [at[permutation.index(axis)] for axis in range(len(at))],
    permutes=True,
)
def transpose(x: Typed, *, permutation: Shape) -> Type:
    need(sorted(permutation) == list(range(len(x.shape))), "{} must name each axis once.", permutation)
    return Type(tuple(x.shape[axis] for axis in permutation), x.dtype)


def _broadcast_source(at: list[Any], operand: Shape, *, shape: Shape) -> list[Any]:
    new = len(at) - len(operand)
    return [i if n == m else i * 0 for i, n, m in zip(at[new:], operand, shape[new:])]


@_view(reference=np.broadcast_to, links=aligned, source=_broadcast_source, any_rank=True, repeats=True)
def broadcast(x: Typed, *, shape: Shape) -> Type:
    """NumPy's `broadcast_to`."""
    fits = len(x.shape) <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1]))
    need(fits and all(n >= 0 for n in shape), "Cannot broadcast to {}.", shape)
    return Type(shape, x.dtype)


def _region(starts: Shape, steps: Shape, shape: Shape) -> tuple[Any, ...]:
    def along(start: int, step: int, count: int) -> slice:
        stop = start + count * step
        return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)

    return (*map(along, to_static(starts), to_static(steps), to_static(shape)), ...)


@_linear_view(
    reference=lambda x, **region: x[_region(**region)],
    links=lambda x, steps, **_: [(axis, axis) for axis, step in enumerate(steps) if step == 1],
    source=lambda at, _, starts, steps, shape: [
        i * step + start for i, start, step in zip(at, starts, steps)
    ],
)
def slice_(x: Typed, *, starts: Shape, steps: Shape, shape: Shape) -> Type:
    """out[i] = x[starts + i * steps]. A step may be negative."""
    need(len(starts) == len(steps) == len(shape) == len(x.shape), "Needs one start and size for each axis.")
    for start, step, count, n in zip(starts, steps, shape, x.shape):
        inside = count == 0 or (count > 0 and 0 <= start < n and 0 <= start + (count - 1) * step < n)
        need(
            step and inside,
            "{} elements from {} in steps of {} overrun an axis of {}.",
            count,
            start,
            step,
            n,
        )
    return Type(shape, x.dtype)


def _pad(x: np.ndarray, fill: np.ndarray, *, starts: Shape, steps: Shape, shape: Shape) -> np.ndarray:
    result = np.full(shape, fill, x.dtype)
    result[_region(starts, steps, x.shape)] = x
    return result


@_linear_view(
    reference=_pad,
    links=lambda x, fill, steps, **_: [(axis, None, axis) for axis, step in enumerate(steps) if step == 1],
    cost=2,
)
def pad(x: Typed, fill: Typed, *, starts: Shape, steps: Shape, shape: Shape) -> Type:
    """The adjoint of slice: out[starts + i * steps] = x[i], and the scalar `fill` elsewhere."""
    need(not fill.shape and all(step > 0 for step in steps), "Needs a scalar fill and positive steps.")
    slice_(Type(shape, x.dtype), starts=starts, steps=steps, shape=x.shape)
    return Type(shape, same_dtype(x, fill))


@_linear_view(
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    links=lambda *parts, axis: [(each,) * (len(parts) + 1) for each in range(len(parts[0].shape))],
    cost=1,
)
def concatenate(*parts: Typed, axis: int) -> Type:
    first = parts[0].shape
    others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    need(axis < len(first) and len(others) == 1, "The shapes may differ only along axis {}.", axis)
    return Type((*first[:axis], sum(x.shape[axis] for x in parts), *first[axis + 1 :]), same_dtype(*parts))


def window_counts(sizes: Shape, window: Shape, strides: Shape, dilations: Shape) -> Shape:
    """Return how many windows fit along each axis."""
    need(len(sizes) == len(window) == len(strides) == len(dilations), "Needs one value per spatial axis.")
    need(all(n > 0 for n in (*window, *strides, *dilations)), "Windows, strides and dilations must be > 0.")
    return tuple(
        maximum((n - (k - 1) * d - 1) // s + 1, 0) for n, k, s, d in zip(sizes, window, strides, dilations)
    )


def windows_of(x: np.ndarray, *, window: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    batch, *spatial, channel = x.strides
    between = [int(stride) * n for stride, n in zip(strides, spatial)]
    within = [int(dilation) * n for dilation, n in zip(dilations, spatial)]
    # as_strided cannot describe the dtypes of ml_dtypes, so it sees integers of their width.
    windows = np.lib.stride_tricks.as_strided(
        x.view(f"u{x.itemsize}"),
        to_static((x.shape[0], *counts, *window, x.shape[-1])),
        (batch, *between, *within, channel),
    )
    return windows.view(x.dtype)


def _unfold_source(at: list[Any], _: Shape, *, window: Shape, strides: Shape, dilations: Shape) -> list[Any]:
    places = zip(at[1:], at[1 + len(strides) :], strides, dilations)
    return [at[0], *(o * stride + k * dilation for o, k, stride, dilation in places), at[-1]]


@_view(
    reference=windows_of,
    links=lambda x, window, **_: [(0, 0), (len(window) + 1, 2 * len(window) + 1)],
    source=_unfold_source,
    repeats=True,
)
def unfold(x: Typed, *, window: Shape, strides: Shape, dilations: Shape) -> Type:
    """Sliding windows: out[n, *o, *k, c] = x[n, *(o * strides + k * dilations), c]."""
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    return Type((x.shape[0], *counts, *window, x.shape[-1]), x.dtype)


def add_windows(target: np.ndarray, windows: np.ndarray) -> None:
    """Add `windows` into `target`, a view from `unfold`, in pieces that do not overlap themselves."""
    rank = (target.ndim - 2) // 2
    counts, window = target.shape[1 : 1 + rank], target.shape[1 + rank : -1]
    looped, whole_axes = (counts, 1) if math.prod(counts) < math.prod(window) else (window, 1 + rank)
    for position in np.ndindex(looped):
        piece = (slice(None),) * whole_axes + position
        target[piece] += windows[piece]


def _fold(windows: np.ndarray, *, sizes: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    wide = widened(windows)
    result = np.zeros((wide.shape[0], *sizes, wide.shape[-1]), wide.dtype)
    window = wide.shape[1 + len(sizes) : -1]
    add_windows(windows_of(result, window=window, strides=strides, dilations=dilations), wide)
    return result.astype(windows.dtype, copy=False)


@primitive(
    Kind.HEAVY, reference=_fold, links=lambda x, sizes, **_: [(0, 0), (2 * len(sizes) + 1, len(sizes) + 1)]
)
def fold(windows: Typed, *, sizes: Shape, strides: Shape, dilations: Shape) -> Type:
    """The adjoint of unfold: adds the windows up into zeros of shape (n, *sizes, c)."""
    counts, window = windows.shape[1 : 1 + len(sizes)], windows.shape[1 + len(sizes) : -1]
    need(counts == window_counts(sizes, window, strides, dilations), "The windows do not fit {}.", sizes)
    return Type((windows.shape[0], *sizes, windows.shape[-1]), windows.dtype)


def _gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    missing = dtypes.missing(dtypes.canonical(x.dtype))
    outside = (indices < 0) | (indices >= x.shape[1])
    if x.shape[1] == 0:
        return np.full((*indices.shape, x.shape[2]), missing, x.dtype)
    result = x[np.arange(len(x))[:, None], np.where(outside, 0, indices)]
    result[outside] = missing
    return result


@_view(reference=_gather, links=linked((0, 0, 0), (None, 1, 1), (2, None, 2)), cost=4, is_gather=True)
def gather(x: Typed, indices: Typed) -> Type:
    """out[b, i, c] = x[b, indices[b, i], c]. An index outside [0, n) gives `dtypes.missing`."""
    fits = len(x.shape) == 3 and len(indices.shape) == 2 and x.shape[0] == indices.shape[0]
    need(fits and indices.dtype == "int32", "Needs shapes (b, n, c) and (b, m), and int32 indices.")
    return Type((*indices.shape, x.shape[2]), x.dtype)
