"""Matmuls and convolutions of signs, which are packed 32 to a word.

Every operand holds only +1 and -1, and each function equals the float op of its name, gradients included.
A set bit is a -1. Two rows of k signs that differ in d places have the dot product k - 2 d. The spare bits
of a row's last word are clear in both, so they never differ.
"""

import functools
import math
from typing import Any

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import Shape, to_static
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.src.ops.nn import convolution, windows
from keras_gpubackend.transforms.gradient import with_gradient


def pack(signs: Tensor, axis: int) -> Tensor:
    """Return uint32 words along `axis`. This is a sum, so the elementwise ops before it are fused in."""
    length = signs.shape[axis]
    words, bits = ceil_div(length, WORD_BITS), min(length, WORD_BITS)
    negative = lax.lt(signs, 0)
    if spare := words * bits - length:
        negative = lax.pad(negative, [(0, spare * (a == axis)) for a in range(signs.ndim)], False)
    negative = lax.reshape(negative, lax.replaced(signs.shape, axis, words, bits))
    places = lax.cast(lax.iota(bits, axis + 1, negative.ndim), "uint32")
    return lax.sum(lax.select(negative, lax.shift_left(1, places), 0), axis + 1)


def matmul(x: Tensor, kernel: Tensor) -> Tensor:
    """(..., k) times (k, n)."""
    (k, n), rows = to_static(kernel.shape), math.prod(x.shape[:-1])
    left = lax.reshape(x, (rows, k))
    a, b = pack(left, 1), pack(kernel, 0)
    distances = bind("hamming", lax.expand_dims(a, 0, 2), lax.expand_dims(b, 0, 1))
    y = _dot_products(lax.reshape(distances, (rows, n)), k)
    [y] = with_gradient([lax.cast(y, x.dtype)], [left, kernel], _matmul_gradient)
    return lax.reshape(y, (*x.shape[:-1], n))


def conv(
    inputs: Tensor, kernel: Tensor, strides: Shape, padding: str, data_format: str, dilation_rate: Shape
) -> Tensor:
    x, geometry = convolution.prepared(inputs, kernel, strides, padding, data_format, dilation_rate)
    *window, channels, filters = to_static(kernel.shape)
    groups, taps = int(x.shape[-1]) // channels, math.prod(window)
    a = pack(lax.reshape(x, (*x.shape[:-1], groups, channels)), x.ndim)
    words = a.shape[-1]
    a = windows.unfold(lax.reshape(a, (*x.shape[:-1], groups * words)), tuple(window), **geometry)
    outer = a.shape[: x.ndim - 1]

    # Along the last spatial axis, neighbouring taps are neighbours in memory.
    run = words * window[-1] if groups == geometry["dilations"][-1] == 1 else words
    depth = taps * words // run, run
    a = lax.moveaxis(lax.reshape(a, (math.prod(outer), taps, groups, words)), 2, 0)
    b = lax.moveaxis(lax.reshape(pack(kernel, len(window)), (*depth, groups, filters // groups)), 2, 0)
    distances = bind("hamming", lax.reshape(a, (groups, math.prod(outer), *depth)), b)
    y = _dot_products(lax.reshape(lax.moveaxis(distances, 0, 1), (*outer, filters)), taps * channels)
    if any(map(any, geometry["padding"])):
        y = lax.sub(y, _from_padding(x.shape[1:-1], kernel, geometry))
    [y] = with_gradient([lax.cast(y, x.dtype)], [x, kernel], functools.partial(_conv_gradient, geometry))
    return windows.from_channels_last(y, data_format)


def direct_conv(
    inputs: Tensor, kernel: Tensor, strides: Shape, padding: str, data_format: str, dilation_rate: Shape
) -> Tensor:
    """A float convolution of real `inputs` that only multiplies and adds, so whole numbers stay whole."""
    x, geometry = convolution.prepared(inputs, kernel, strides, padding, data_format, dilation_rate)
    # Winograd's method would round, so add a third spatial axis, which keeps it from being chosen.
    neutral = {"strides": 1, "padding": (0, 0), "dilations": 1}
    geometry = {name: (neutral[name], *values) for name, values in geometry.items()}
    y = bind("conv", lax.expand_dims(x, 1), lax.expand_dims(kernel, 0), **geometry)
    return windows.from_channels_last(lax.reshape(y, lax.replaced(y.shape, 1)), data_format)


def _dot_products(distances: Tensor, length: int) -> Tensor:
    return lax.sub(length, lax.mul(lax.cast(distances, "int32"), 2))


def _from_padding(sizes: Shape, kernel: Tensor, geometry: dict[str, Any]) -> Tensor:
    """Return what the padding has added to each position and filter, since its clear bits count as +1."""
    window = to_static(kernel.shape[:-2])
    outside = windows.unfold(lax.full((1, *sizes, 1), False, "bool"), window, fill=True, **geometry)
    by_tap = lax.sum(lax.cast(kernel, "int32"), -2)
    return lax.sum(lax.select(outside, by_tap, 0), range(1 + len(window), 1 + 2 * len(window)))


def _matmul_gradient(cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    [cotangent], (x, kernel) = cotangents, (lax.transpose(operand, (1, 0)) for operand in inputs)
    return [lax.matmul(cotangent, kernel), lax.matmul(x, cotangent)]


def _conv_gradient(
    geometry: dict[str, Any], cotangents: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]
) -> list[Tensor]:
    [cotangent], (x, kernel) = cotangents, inputs
    return [
        bind("conv_input_gradient", cotangent, kernel, shape=x.shape, **geometry),
        bind("conv_kernel_gradient", x, cotangent, shape=kernel.shape, **geometry),
    ]
