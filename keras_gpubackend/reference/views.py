"""The primitives that only move elements, and `fold`, which undoes one of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gpubackend.ir import Shape, dtypes, untagged
from keras_gpubackend.ir.primitives import window_counts
from keras_gpubackend.reference.elementwise import widened


def _region(starts: Shape, steps: Shape, shape: Shape) -> tuple[Any, ...]:
    def along(start: int, step: int, count: int) -> slice:
        stop = start + count * step
        return slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)

    return (*map(along, untagged(starts), untagged(steps), untagged(shape)), ...)


def _pad(x: np.ndarray, fill: np.ndarray, *, starts: Shape, steps: Shape, shape: Shape) -> np.ndarray:
    result = np.full(shape, fill, x.dtype)
    result[_region(starts, steps, x.shape)] = x
    return result


def unfold(x: np.ndarray, *, window: Shape, strides: Shape, dilations: Shape) -> np.ndarray:
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    batch, *spatial, channel = x.strides
    between = [int(stride) * n for stride, n in zip(strides, spatial)]
    within = [int(dilation) * n for dilation, n in zip(dilations, spatial)]
    # as_strided cannot describe the dtypes of ml_dtypes, so it sees integers of their width.
    windows = np.lib.stride_tricks.as_strided(
        x.view(f"u{x.itemsize}"),
        untagged((x.shape[0], *counts, *window, x.shape[-1])),
        (batch, *between, *within, channel),
    )
    return windows.view(x.dtype)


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
    add_windows(unfold(result, window=window, strides=strides, dilations=dilations), wide)
    return result.astype(windows.dtype, copy=False)


def _gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    missing = dtypes.missing(dtypes.canonical(x.dtype))
    outside = (indices < 0) | (indices >= x.shape[1])
    if x.shape[1] == 0:
        return np.full((*indices.shape, x.shape[2]), missing, x.dtype)
    result = x[np.arange(len(x))[:, None], np.where(outside, 0, indices)]
    result[outside] = missing
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda value: value,
    "iota": lambda size: np.arange(size, dtype=np.int32),
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, axes: x.transpose(axes),
    "broadcast": lambda x, shape: x if x.shape == shape else np.broadcast_to(x, shape),
    "slice": lambda x, starts, steps, shape: x[_region(starts, steps, shape)],
    "pad": _pad,
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "unfold": unfold,
    "fold": _fold,
    "gather": _gather,
}
