"""Pooling: a reduction over a view of the windows."""

import math
from collections.abc import Callable
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.ir.open_sizes import is_open
from keras_gpubackend.ir.primitives import Padding
from keras_gpubackend.src.convert import convert_to_tensor, floating
from keras_gpubackend.src.ops.nn import windows
from keras_gpubackend.src.ops.nn.common import is_position, wide
from keras_gpubackend.src.ops.nn.windows import Sizes
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients

SEPARABLE_OVERLAP = 16  # If this many windows cover each position, pooling takes one axis at a time.


def _first_max(candidates: Tensor, axis: int) -> Tensor:
    """The maximum along `axis`. Its gradient goes to the first of equal candidates, not to all.

    The backward pass needs only the winner's position, usually a byte, and none of the candidates.
    """
    winner = lax.reduce("argmax", candidates, axis)
    winner = lax.cast(winner, "uint8" if candidates.shape[axis] <= 256 else "int32")
    return with_rule(lax.reduce("max", candidates, axis), [candidates, winner], _first_max_rule, axis=axis)


def _first_max_rule(cotangent: Tensor, y: Tensor, candidates: Tensor, winner: Tensor, axis: int) -> Gradients:
    won = is_position(winner, candidates.shape[axis], axis)
    return [lax.select(won, lax.expand_dims(cotangent, axis), 0), None]


def _geometry(
    x: Tensor, pool_size: Sizes, strides: Sizes | None, padding: str
) -> tuple[Shape, Shape, Padding]:
    window = windows.per_axis("pool_size", pool_size, x.ndim - 2)
    strides = window if strides is None else windows.per_axis("strides", strides, x.ndim - 2)
    return window, strides, windows.padding_of(padding, x.shape[1:-1], window, strides)


def _passes(window: Shape, strides: Shape) -> list[tuple[Shape, Shape]]:
    """Return the window and strides of each pass. The last axis goes first, to break ties in row order."""
    if math.prod(window) < SEPARABLE_OVERLAP * math.prod(strides):
        return [(window, strides)]
    ones, axes = (1,) * len(window), reversed(range(len(window)))
    return [
        (lax.replaced(ones, axis, window[axis]), lax.replaced(ones, axis, strides[axis])) for axis in axes
    ]


def max_pool(
    inputs: Any,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    x = windows.to_channels_last("max_pool", convert_to_tensor(inputs), data_format)
    window, strides, widths = _geometry(x, pool_size, strides, padding)
    y, axis = windows.padded(x, widths, dtypes.identity("max", x.dtype)), x.ndim - 1
    for part in _passes(window, strides):
        patches = windows.unfold(y, *part)
        y = _first_max(lax.reshape(patches, (*patches.shape[:axis], math.prod(part[0]), x.shape[-1])), axis)
    y = labelled(y, "max_pool", x, window=window, strides=strides, padding=widths)
    return windows.from_channels_last(y, data_format)


def average_pool(
    inputs: Any,
    pool_size: Sizes,
    strides: Sizes | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    x = windows.to_channels_last("average_pool", floating(inputs), data_format)
    window, strides, widths = _geometry(x, pool_size, strides, padding)
    totals = windows.padded(wide(x), widths)
    for part in _passes(window, strides):
        totals = lax.sum(windows.unfold(totals, *part), range(x.ndim - 1, 2 * x.ndim - 3))
    count: Any = 1  # Counts the elements of a window that are not padding.
    for axis, (size, stride, (before, after)) in enumerate(zip(window, strides, widths), 1):
        if before or after or is_open(after):
            start = lax.iota(totals.shape[axis], axis, x.ndim) * stride - before
            inside = lax.minimum(start + size, x.shape[axis]) - lax.maximum(start, 0)
            count = count * lax.cast(inside, totals.dtype)
        else:
            count = count * size
    y = lax.cast(totals * (1 / count), x.dtype)
    y = labelled(y, "average_pool", x, window=window, strides=strides, padding=widths)
    return windows.from_channels_last(y, data_format)


def _adaptive_windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """Split `axis` into `count` windows. Returns them, and which of their elements are not filler.

    Window i covers [floor(i * size / count), ceil((i + 1) * size / count)). Filler repeats its last element.
    """
    size = x.shape[axis]
    if size % count == 0 and (count == 1 or not is_open(size)):
        patches = lax.reshape(x, lax.replaced(x.shape, axis, count, size // count))
        return patches, lax.full((count, size // count), True, "bool")
    edges = lax.iota(count, 0, 2) * size
    positions = lax.div(edges, count) + lax.iota(size // count + 2, 1, 2)
    last = lax.div(edges + (size - 1), count)
    return lax.take(x, lax.minimum(positions, last), axis), lax.le(positions, last)


def _adaptive_max(x: Tensor, axis: int, count: int) -> Tensor:
    return _first_max(_adaptive_windows(x, axis, count)[0], axis + 1)


def _adaptive_average(x: Tensor, axis: int, count: int) -> Tensor:
    patches, inside = _adaptive_windows(wide(x), axis, count)
    inside = lax.reshape(inside, lax.replaced((1,) * x.ndim, axis, *inside.shape))
    return lax.sum(lax.select(inside, patches, 0), axis + 1) / lax.sum(wide(inside), axis + 1)


def _adaptive_pool(
    op: str,
    pool: Callable[[Tensor, int, int], Tensor],
    x: Tensor,
    output_size: Sizes,
    data_format: str | None,
) -> Tensor:
    y = windows.to_channels_last(op, x, data_format)
    for axis, count in enumerate(windows.per_axis("output_size", output_size, x.ndim - 2), 1):
        y = pool(y, axis, count)
    return windows.from_channels_last(lax.cast(y, x.dtype), data_format)


def adaptive_max_pool(inputs: Any, output_size: Sizes, data_format: str | None = None) -> Tensor:
    x = convert_to_tensor(inputs)
    return _adaptive_pool("adaptive_max_pool", _adaptive_max, x, output_size, data_format)


def adaptive_average_pool(inputs: Any, output_size: Sizes, data_format: str | None = None) -> Tensor:
    x = floating(inputs)
    return _adaptive_pool("adaptive_average_pool", _adaptive_average, x, output_size, data_format)
