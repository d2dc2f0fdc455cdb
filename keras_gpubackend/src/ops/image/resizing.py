"""Resampling along one axis at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.composites.masked_matmul import masked_matmul
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.ir import nominal
from keras_gpubackend.ir.open_sizes import formula, maximum, minimum
from keras_gpubackend.src.convert import convert_to_tensor, floating
from keras_gpubackend.src.ops.image.layout import Images, check_choice, positions
from keras_gpubackend.src.ops.nn.common import clip, wide
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients

MIN_COLUMNS = 8  # With fewer elements after the axis, `matmul_along` transposes to get one wide matmul.
# Weights that add up to less than this are rounding noise: no pixel is in reach.
_NO_WEIGHT = 1000 * float(np.finfo(np.float32).eps)


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Tensor], Tensor]  # Takes a distance within the radius.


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
        kept = [maximum(minimum(n, fit), 1) for n, fit in zip(x.shape[1:3], fitting)]
        starts = [(n - count) // 2 for n, count in zip(x.shape[1:3], kept)]
        x = lax.slice(x, (0, *starts, 0), (x.shape[0], *kept, x.shape[3]))
    elif pad_to_aspect_ratio:
        margins = [maximum(fit - n, 0) // 2 for n, fit in zip(x.shape[1:3], fitting)]
        x = lax.pad(x, [(m, m) for m in (0, *margins, 0)], convert_to_tensor(fill_value, x.dtype))
    source, dtype = x, x.dtype
    for axis, count in enumerate(size, 1):
        if formula(count) == formula(x.shape[axis]):
            continue
        if interpolation == "nearest":
            x = _pick_nearest(x, axis, count)
        else:
            resampling = Resampling(axis, x.shape[axis], count, _FILTERS[interpolation], antialias, dtype)
            x = resampling.apply(wide(x))
    y = labelled(
        lax.cast(x, dtype), "resize", source, size=tuple(size), method=interpolation, antialias=antialias
    )
    return given.restore(y)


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
    x = wide(lax.identity(images))
    scale, translation = convert_to_tensor(scale, x.dtype), convert_to_tensor(translation, x.dtype)
    if len(output_shape) != images.ndim or not scale.shape == translation.shape == (len(spatial_dims),):
        raise ValueError(
            "[scale_and_translate] Needs an output size for each axis, and a scale and a translation for "
            f"each of {spatial_dims}. Got images of {images.shape}, an output of {output_shape}, a scale of "
            f"{scale.shape} and a translation of {translation.shape}."
        )
    for i, axis in enumerate(spatial_dims):
        step, shift = 1 / lax.slice_axis(scale, 0, i, 1), lax.slice_axis(translation, 0, i, 1)
        centres = (positions(int(output_shape[axis]), 1, 2) + 0.5) * step - shift * step - 0.5
        stretch = lax.maximum(step, 1) if antialias else 1.0
        weights = _weights(positions(x.shape[axis], 0, 2), centres, x.shape[axis], _FILTERS[method], stretch)
        x = matmul_along(x, axis, weights / _totals(weights))
    return lax.cast(x, images.dtype)


def matmul_along(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """Multiply `axis` by a matrix of shape (old size, new size). A pixel with no weight is not read."""
    axis = lax.axis_of(axis, x.ndim)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    left, lines = lax.transpose(weights, (1, 0)), lax.reshape(x, (outer, x.shape[axis], inner))
    if nominal(inner) < MIN_COLUMNS:
        columns = lax.reshape(lax.transpose(lines, (1, 0, 2)), (x.shape[axis], outer * inner))
        mixed = masked_matmul(left, columns, lax.ne(left, 0))
        mixed = lax.transpose(lax.reshape(mixed, (weights.shape[1], outer, inner)), (1, 0, 2))
    else:
        mixed = masked_matmul(lax.broadcast(left, (outer, *left.shape)), lines, lax.ne(left, 0))
    return lax.reshape(mixed, lax.replaced(x.shape, axis, weights.shape[1]))


def _pick_nearest(x: Tensor, axis: int, count: int) -> Tensor:
    # NumPy computes these, because they overflow int32 and a device's division may round the other way.
    indices = (2 * np.arange(count) + 1) * int(x.shape[axis]) // (2 * int(count))
    return lax.take(x, lax.reshape(Tensor.of(indices), (count,)), axis)


class Resampling(NamedTuple):
    """Resamples an axis from `pixels` to `samples` elements with a banded matrix, or applies its transpose.

    Both gather the few elements in reach of each result, so the gradient needs no scatter.
    """

    axis: int
    pixels: int
    samples: int
    filter: Filter
    antialias: bool
    dtype: str  # The dtype of the images.

    def apply(self, x: Tensor, transposed: bool = False) -> Tensor:
        places, weights = self._transposed_band() if transposed else self._band()
        taken = lax.take(x, lax.cast(clip(places, 0, x.shape[self.axis] - 1), "int32"), self.axis)
        weights = lax.reshape(weights, weights.shape + (1,) * (x.ndim - self.axis - 1))
        y = lax.sum(lax.select(lax.ne(weights, 0), taken * weights, 0), self.axis)
        return with_rule(y, [x], self._rule, transposed=transposed)

    def _rule(self, cotangent: Tensor, y: Tensor, x: Tensor, transposed: bool) -> Gradients:
        return [self.apply(cotangent, not transposed)]

    @property
    def _stretch(self) -> float:
        return max(self.pixels / self.samples, 1.0) if self.antialias else 1.0

    def _centres(self, samples: Tensor) -> Tensor:
        """This is one division of whole numbers, so that a sample that lies on a pixel does so exactly."""
        return ((samples * 2 + 1) * self.pixels - self.samples) / (2 * self.samples)

    def _unscaled_band(self) -> tuple[Tensor, Tensor]:
        centres, reach = (
            self._centres(positions(self.samples, 1, 2, self.dtype)),
            self.filter.radius * self._stretch,
        )
        sources = lax.floor(centres - reach) + 1 + positions(math.ceil(2 * reach), 0, 2)
        return sources, _weights(sources, centres, self.pixels, self.filter, self._stretch)

    def _band(self) -> tuple[Tensor, Tensor]:
        """Return the pixels that each sample reads, and their weights, with a column for each sample."""
        sources, weights = self._unscaled_band()
        return sources, weights / _totals(weights)

    def _transposed_band(self) -> tuple[Tensor, Tensor]:
        """Return the samples that read each pixel, and the weights, with a column for each pixel."""
        sources, reach = positions(self.pixels, 1, 2, self.dtype), self.filter.radius * self._stretch
        density = self.samples / self.pixels
        first = lax.floor((sources + (0.5 - reach)) * density + 0.5)
        samples = first + positions(math.ceil(2 * reach * density), 0, 2)
        weights = _weights(sources, self._centres(samples), self.pixels, self.filter, self._stretch)
        totals = lax.reshape(_totals(self._unscaled_band()[1]), (self.samples,))
        return samples, weights / lax.take(totals, lax.cast(clip(samples, 0, self.samples - 1), "int32"))


def _weights(sources: Tensor, centres: Tensor, n: int, filter: Filter, stretch: Tensor | float) -> Tensor:
    """Return the filter's weight for the pixels at `sources` in the samples at `centres`."""
    distance = lax.abs(centres - sources) / stretch
    counts = lax.and_(lax.le(distance, filter.radius), lax.and_(_on_axis(sources, n), _on_axis(centres, n)))
    return lax.select(counts, filter.weight(distance), 0)


def _totals(weights: Tensor) -> Tensor:
    """Return what divides each column of `weights` so that it adds up to one, or else to zero."""
    total = lax.sum(weights, 0, keepdims=True)
    return lax.select(lax.gt(lax.abs(total), _NO_WEIGHT), total, math.inf)


def _on_axis(position: Tensor, n: int) -> Tensor:
    return lax.and_(lax.ge(position, -0.5), lax.le(position, lax.sub(lax.scalar(n, position.dtype), 0.5)))
