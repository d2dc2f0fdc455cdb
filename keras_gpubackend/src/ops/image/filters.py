"""Filters that treat each channel alike."""

from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.image.layout import Images, narrowed, positions

_SOBEL_DY = np.outer([-1, 0, 1], [1, 2, 1])


def gaussian_blur(
    images: Any, kernel_size: Any = (3, 3), sigma: Any = (1.0, 1.0), data_format: str | None = None
) -> Tensor:
    given = Images(images, data_format)
    x = lax.at_least_float32(given.batch)
    sigmas = lax.broadcast(convert_to_tensor(sigma, x.dtype), (2,))
    for axis, size in enumerate(np.broadcast_to(kernel_size, 2).tolist()):
        weights = gaussian(positions(size) - (size - 1) / 2, lax.slice_axis(sigmas, 0, axis, 1))
        x = _correlate(x, lax.reshape(weights / lax.sum(weights), lax.replaced((1, 1, 1), axis, size)))
    return given.restore(narrowed(x, given.dtype))


def gaussian(offsets: Tensor, sigma: Tensor) -> Tensor:
    scaled = offsets / sigma
    return lax.exp(scaled * scaled * -0.5)


def sobel_edges(images: Any, data_format: str | None = None) -> Tensor:
    """The last axis of the result holds (dy, dx)."""
    given = Images(images, data_format)
    x = lax.at_least_float32(given.batch)
    edges = _correlate(x, Tensor.of(np.stack([_SOBEL_DY, _SOBEL_DY.T], axis=-1), x.dtype))
    return given.restore(lax.cast(lax.reshape(edges, (*given.batch.shape, 2)), given.dtype))


def _correlate(x: Tensor, filters: Tensor) -> Tensor:
    """Apply filters of shape (height, width, count) to each channel, with zeros beyond the edges."""
    height, width, count = filters.shape
    kernel = lax.broadcast(lax.expand_dims(filters, 2), (height, width, x.shape[-1], count))
    kernel = lax.reshape(kernel, (height, width, 1, x.shape[-1] * count))
    padding = tuple(((n - 1) // 2, n // 2) for n in (height, width))
    return bind("conv", x, kernel, strides=(1, 1), padding=padding, dilations=(1, 1))
