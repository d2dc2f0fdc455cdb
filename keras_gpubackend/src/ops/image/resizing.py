"""Resampling along one axis at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import nominal
from keras_gpubackend.src.convert import convert_to_tensor, floating
from keras_gpubackend.src.ops.division import nearest_quotient
from keras_gpubackend.src.ops.image.layout import Images, check_choice, clipped, positions

# A matrix product over a whole axis is as fast as gathering this many times fewer pixels, and its
# gradient needs no scatter.
DENSE_ADVANTAGE = 32
FEWEST_COLUMNS = 8  # With so many elements after the axis, they are multiplied where they lie.
# Weights that add up to less than this are rounding noise: no pixel is in reach.
_NO_WEIGHT = 1000 * float(np.finfo(np.float32).eps)


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Tensor], Tensor]  # Of a distance within the radius.


def _triangle(d: Tensor) -> Tensor:
    return lax.maximum(1 - d, 0)


def _cubic(d: Tensor) -> Tensor:
    """Keys's kernel with a = -1/2."""
    return lax.select(lax.lt(d, 1), 1 + d * d * (d * 1.5 - 2.5), (1 - d) * (d - 2) * (d - 2) * 0.5)


def _lanczos(radius: int, d: Tensor) -> Tensor:
    angle = lax.maximum(d, 1e-3) * math.pi
    return lax.select(lax.gt(d, 1e-3), lax.sin(angle) * lax.sin(angle / radius) * radius / (angle * angle), 1)


_FILTERS = {
    **dict.fromkeys(("linear", "bilinear", "trilinear"), Filter(1, _triangle)),
    **dict.fromkeys(("cubic", "bicubic", "tricubic"), Filter(2, _cubic)),
    **{f"lanczos{radius}": Filter(radius, functools.partial(_lanczos, radius)) for radius in (3, 5)},
}


def resize(
    images: Any,
    size: Sequence[Any],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: Any = 0.0,
    data_format: str | None = None,
) -> Tensor:
    """Only `nearest` keeps an integer dtype."""
    check_choice("interpolation", interpolation, ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5"))
    check_choice("fill_mode", fill_mode, ("constant",))
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Only one of `pad_to_aspect_ratio` and `crop_to_aspect_ratio` can be True.")
    size = [n if isinstance(n, int) else int(n) for n in size]
    if len(size) != 2 or min(size) < 1:
        raise ValueError(f"`size` must have positive height and width, and nothing else. Got {size}.")
    given = Images(images, data_format)
    x = given.batch if interpolation == "nearest" else floating(given.batch)
    # What each side would measure at the target's aspect ratio, if the other side stayed.
    fitting = x.shape[2] * size[0] // size[1], x.shape[1] * size[1] // size[0]
    if crop_to_aspect_ratio:
        kept = [max(min(n, fit), 1) for n, fit in zip(x.shape[1:3], fitting)]
        starts = [(n - count) // 2 for n, count in zip(x.shape[1:3], kept)]
        x = lax.slice(x, (0, *starts, 0), (x.shape[0], *kept, x.shape[3]))
    elif pad_to_aspect_ratio:
        margins = [max(fit - n, 0) // 2 for n, fit in zip(x.shape[1:3], fitting)]
        x = lax.pad(x, [(m, m) for m in (0, *margins, 0)], convert_to_tensor(fill_value, x.dtype))
    dtype = x.dtype
    for axis, count in enumerate(size, 1):
        if count == x.shape[axis]:
            continue
        if interpolation == "nearest":
            x = _pick_nearest(x, axis, count)
        else:
            x = _resize_axis(lax.cast(x, "float32"), axis, count, _FILTERS[interpolation], antialias)
    return given.restore(lax.cast(x, dtype))


def scale_and_translate(
    images: Any,
    output_shape: Sequence[int],
    scale: Any,
    translation: Any,
    spatial_dims: Sequence[int],
    method: str,
    antialias: bool = True,
) -> Tensor:
    check_choice("method", method, _FILTERS)
    images = floating(images)
    scale, translation = convert_to_tensor(scale, "float32"), convert_to_tensor(translation, "float32")
    if len(output_shape) != images.ndim or not scale.shape == translation.shape == (len(spatial_dims),):
        raise ValueError(
            "[scale_and_translate] Needs an output size for each axis, and a scale and a translation for "
            f"each of {spatial_dims}. Got images of {images.shape}, an output of {output_shape}, a scale of "
            f"{scale.shape} and a translation of {translation.shape}."
        )
    x = lax.cast(lax.identity(images), "float32")
    for i, axis in enumerate(spatial_dims):
        step, shift = (
            nearest_quotient(1, lax.slice_axis(scale, 0, i, 1)),
            lax.slice_axis(translation, 0, i, 1),
        )
        centres = (positions(int(output_shape[axis]), 1, 2) + 0.5) * step - shift * step - 0.5
        stretch = lax.maximum(step, 1) if antialias else 1.0
        weights = _weights(positions(x.shape[axis], 0, 2), centres, x.shape[axis], _FILTERS[method], stretch)
        x = mix(x, axis, weights)
    return lax.cast(x, images.dtype)


def mix(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """Multiply `axis` by a matrix of shape (old size, new size)."""
    axis = lax.axis_of(axis, x.ndim)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if nominal(inner) < FEWEST_COLUMNS:
        return lax.moveaxis(lax.moveaxis(x, axis, -1) @ weights, -1, axis)
    left = lax.broadcast(lax.transpose(weights, (1, 0)), (outer, *weights.shape[::-1]))
    mixed = lax.matmul(left, lax.reshape(x, (outer, x.shape[axis], inner)))
    return lax.reshape(mixed, lax.replaced(x.shape, axis, weights.shape[1]))


def _pick_nearest(x: Tensor, axis: int, count: int) -> Tensor:
    # On the host, because the products outgrow int32 and a device's division may round the other way.
    indices = (2 * np.arange(count) + 1) * int(x.shape[axis]) // (2 * int(count))
    return lax.take(x, lax.reshape(Tensor.of(indices), (count,)), axis)


def _resize_axis(x: Tensor, axis: int, count: int, filter: Filter, antialias: bool) -> Tensor:
    n = x.shape[axis]
    stretch = max(n / count, 1.0) if antialias else 1.0
    centres = (positions(count, 1, 2) + 0.5) * (n / count) - 0.5
    taps = math.ceil(2 * filter.radius * stretch)
    if n <= taps * DENSE_ADVANTAGE:
        return mix(x, axis, _weights(positions(n, 0, 2), centres, n, filter, stretch))
    sources = lax.floor(centres - filter.radius * stretch) + 1 + positions(taps, 0, 2)
    weights = _weights(sources, centres, n, filter, stretch)
    pixels = lax.take(x, lax.cast(clipped(sources, 0, n - 1), "int32"), axis)
    return lax.sum(pixels * lax.reshape(weights, weights.shape + (1,) * (x.ndim - axis - 1)), axis)


def _weights(sources: Tensor, centres: Tensor, n: int, filter: Filter, stretch: Tensor | float) -> Tensor:
    """Return the share of the pixels at `sources` (down) in the samples at `centres` (across)."""
    distance = lax.abs(centres - sources) / stretch
    counts = lax.and_(lax.le(distance, filter.radius), lax.and_(_on_axis(sources, n), _on_axis(centres, n)))
    weights = lax.select(counts, filter.weight(distance), 0)
    total = lax.sum(weights, 0, keepdims=True)
    return weights / lax.select(lax.gt(lax.abs(total), _NO_WEIGHT), total, math.inf)


def _on_axis(position: Tensor, n: int) -> Tensor:
    return lax.and_(lax.ge(position, -0.5), lax.le(position, n - 0.5))
