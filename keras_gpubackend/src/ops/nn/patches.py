"""Ops that move the patches of an image between its spatial axes and its channels."""

import math
from typing import Any

from keras.src.backend.config import standardize_data_format

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir.primitives.views import window_counts
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.nn import windows
from keras_gpubackend.src.ops.nn.windows import Sizes


def unfold(
    input: Any, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """From (batch, channels, height, width) to (batch, channels * window elements, windows)."""
    x = windows.to_channels_last("unfold", convert_to_tensor(input), "channels_first")
    patches = windows.unfold(
        x,
        padding=tuple((p, p) for p in windows.per_axis("padding", padding, 2, least=0)),
        window=windows.per_axis("kernel_size", kernel_size, 2),
        strides=windows.per_axis("stride", stride, 2),
        dilations=windows.per_axis("dilation", dilation, 2),
    )
    shape = (x.shape[0], math.prod(patches.shape[3:]), math.prod(patches.shape[1:3]))
    return lax.reshape(lax.transpose(patches, (0, 5, 3, 4, 1, 2)), shape)


def fold(
    x: Any, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The adjoint of `unfold`: where windows overlap, they add up."""
    x = convert_to_tensor(x)
    image, window = (
        windows.per_axis("output_size", output_size, 2),
        windows.per_axis("kernel_size", kernel_size, 2),
    )
    strides, dilations = windows.per_axis("stride", stride, 2), windows.per_axis("dilation", dilation, 2)
    margins = windows.per_axis("padding", padding, 2, least=0)
    sizes = tuple(n + 2 * p for n, p in zip(image, margins))
    counts = window_counts(sizes, window, strides, dilations)
    if x.ndim != 3 or x.shape[1] % math.prod(window) or x.shape[2] != math.prod(counts):
        raise ValueError(
            f"[fold] An output of {image} has {counts} windows of {window}, so the input needs the shape "
            f"(batch, channels * {math.prod(window)}, {math.prod(counts)}); got {x.shape}."
        )
    batch, channels = x.shape[0], x.shape[1] // math.prod(window)
    patches = lax.transpose(lax.reshape(x, (batch, channels, *window, *counts)), (0, 4, 5, 2, 3, 1))
    y = bind("fold", patches, sizes=sizes, strides=strides, dilations=dilations)
    return lax.moveaxis(lax.slice(y, (0, *margins, 0), (batch, *image, channels)), -1, 1)


# Within the channels, a block's row and column vary slowest with channels last, and fastest with them first.


def depth_to_space(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    x, block = windows.to_channels_last("depth_to_space", convert_to_tensor(x), data_format), block_size
    if x.ndim != 4 or x.shape[-1] % block**2:
        raise ValueError(f"[depth_to_space] Needs images whose channels are divisible by {block**2}.")
    (batch, height, width), channels = x.shape[:3], x.shape[3] // block**2
    if standardize_data_format(data_format) == "channels_last":
        y = lax.transpose(lax.reshape(x, (batch, height, width, block, block, channels)), (0, 1, 3, 2, 4, 5))
    else:
        y = lax.transpose(lax.reshape(x, (batch, height, width, channels, block, block)), (0, 1, 4, 2, 5, 3))
    y = lax.reshape(y, (batch, height * block, width * block, channels))
    return windows.from_channels_last(y, data_format)


def space_to_depth(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    x, block = windows.to_channels_last("space_to_depth", convert_to_tensor(x), data_format), block_size
    if x.ndim != 4 or x.shape[1] % block or x.shape[2] % block:
        raise ValueError(f"[space_to_depth] Needs images whose height and width are divisible by {block}.")
    batch, height, width, channels = x.shape[0], x.shape[1] // block, x.shape[2] // block, x.shape[3]
    last = standardize_data_format(data_format) == "channels_last"
    y = lax.reshape(x, (batch, height, block, width, block, channels))
    y = lax.transpose(y, (0, 1, 3, 2, 4, 5) if last else (0, 1, 3, 5, 2, 4))
    return windows.from_channels_last(
        lax.reshape(y, (batch, height, width, channels * block**2)), data_format
    )
