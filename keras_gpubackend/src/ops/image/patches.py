"""Replacements for the private functions behind Keras's `extract_patches` and `reconstruct_patches`.

Keras convolves with an identity kernel. That multiplies every other element of a patch by zero, so one NaN
would spread over the whole patch. These functions only copy and add.
"""

import math
from typing import Any

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops import core
from keras_gpubackend.src.ops.nn import windows


def extract(
    rank: int, images: Any, size: Any, strides: Any, dilation_rate: Any, padding: str, data_format: str | None
) -> Tensor:
    """`rank` is the number of spatial axes. The batch axis is optional."""
    if not isinstance(size, int) and len(size) != rank:
        raise TypeError(f"Invalid `size` argument. Expected an int or a tuple of length {rank}, got {size}.")
    x, window = convert_to_tensor(images), windows.per_axis("size", size, rank)
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"[extract_patches] Needs inputs of rank {rank + 1} or {rank + 2}, got {x.shape}.")
    is_single = x.ndim == rank + 1
    x = windows.to_channels_last("extract_patches", lax.expand_dims(x, 0) if is_single else x, data_format)
    geometry = windows.geometry("extract_patches", x, window, strides or window, padding, dilation_rate)
    patches = windows.unfold(x, window, **geometry)
    patches = lax.reshape(patches, (*patches.shape[: rank + 1], math.prod(window) * x.shape[-1]))
    patches = windows.from_channels_last(patches, data_format)
    return lax.reshape(patches, patches.shape[1:]) if is_single else patches


def reconstruct_overlapping(
    patches: Any, size: Shape, output_size: Any, strides: Shape, padding: str, reduction: str, channels: int
) -> Tensor:
    """Keras has checked the arguments, and passes a batch with channels last."""
    x = convert_to_tensor(patches)
    batch, *grid, _ = x.shape
    sizes = tuple(n * s + max(k - s, 0) for n, k, s in zip(grid, size, strides))

    def overlap_add(y: Tensor) -> Tensor:
        return bind("fold", y, sizes=sizes, strides=tuple(strides), dilations=(1,) * len(size))

    y = overlap_add(lax.reshape(lax.at_least_float32(x), (batch, *grid, *size, channels)))
    if reduction == "mean":
        y = y / lax.maximum(overlap_add(lax.full((1, *grid, *size, 1), 1, y.dtype)), 1)
    starts = [before for before, _ in windows.padding_of(padding, output_size, size, strides)]
    y = core.slice(y, (0, *starts, 0), (batch, *output_size, channels))
    return lax.cast(y if x.dtype in dtypes.FLOATS else lax.round(y), x.dtype)
