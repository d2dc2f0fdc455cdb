"""Matmuls and convolutions. The reference convolves by im2col, a few windows at a time."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.dim import Shape, to_static
from keras_gpubackend.ir.dtypes import is_float, widened
from keras_gpubackend.ir.primitives.base import (
    Kind,
    Link,
    Type,
    Typed,
    broadcast_shapes,
    linked,
    need,
    primitive,
    same_dtype,
)
from keras_gpubackend.ir.primitives.views import add_windows, window_counts, windows_of

WORD_BITS = 32
# Windows are copied into a matrix of about this many elements: enough for BLAS, and it stays in cache.
CHUNK_ELEMENTS = 2**18

Padding = tuple[tuple[int, int], ...]
_contraction = functools.partial(primitive, Kind.HEAVY, multiplies=True)


def matmul_dtype(a: Typed, b: Typed) -> str:
    need(a.dtype != "bool", "Cast bool to a number first.")
    dtype = same_dtype(a, b)
    return dtype if dtype in dtypes.FLOATS else dtypes.accumulator(dtype)


def _operand(x: np.ndarray) -> np.ndarray:
    """Return `x` in the type to multiply in. 8-bit integers are exact in float64, which BLAS supports."""
    if is_float(x):
        return widened(x)
    return x.astype(np.float64 if x.itemsize == 1 else np.int32 if x.itemsize == 2 else x.dtype, copy=False)


def _result(product: np.ndarray, operand: np.ndarray) -> np.ndarray:
    if is_float(operand) or operand.itemsize >= 4:
        return product.astype(operand.dtype, copy=False)
    return product.astype(np.int64).astype(np.int32)


def multiplied(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _result(_operand(a) @ _operand(b), a)


def _matmul_links(a: Typed, b: Typed) -> list[Link]:
    *batch, m, n = range(len(a.shape))
    return [*((axis,) * 3 for axis in batch), (m, None, m), (None, n, n), (n, m, None)]


@_contraction(reference=multiplied, links=_matmul_links, any_rank=True)
def matmul(a: Typed, b: Typed) -> Type:
    """(*batch, m, k) times (*batch, k, n). It accumulates in 32 bits or more; narrow integers give int32."""
    fits = len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    need(fits, "Needs shapes (..., m, k) and (..., k, n). Reshape or transpose so that they agree on k.")
    return Type((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), matmul_dtype(a, b))


def differing_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Count the bits that are set in `a` and clear in `b`, or the other way round, with two matmuls."""
    (batch, m, runs, run), n = a.shape, b.shape[3]
    words = a.reshape(batch, m, runs * run), b.reshape(batch, runs * run, n).swapaxes(1, 2)
    exact: Any = np.float32 if runs * run * WORD_BITS <= 2**24 else np.float64
    left, right = (np.unpackbits(x.copy().view(np.uint8), axis=-1).astype(exact) for x in words)
    right = right.swapaxes(1, 2)
    return (left @ (1 - right) + (1 - left) @ right).astype(np.uint32)


@_contraction(reference=differing_bits, links=linked((0, 0, 0), (1, None, 1)))
def hamming(a: Typed, b: Typed) -> Type:
    """The binary matmul: out[g, m, n] counts the bits that differ between a[g, m] and b[g, :, :, n].

    The words of a row lie along two axes, so that they may be a convolution's window.
    """
    fits = len(a.shape) == len(b.shape) == 4 and (a.shape[0], *a.shape[2:]) == b.shape[:3]
    need(fits and same_dtype(a, b) == "uint32", "Needs uint32 of shapes (g, m, i, j) and (g, i, j, n).")
    return Type((*a.shape[:2], b.shape[3]), "uint32")


def _padded(shape: Shape, dtype: np.dtype, padding: Padding) -> tuple[np.ndarray, np.ndarray]:
    """Return zeros of `shape` with `padding` around them, and the view of what is inside the padding."""
    widths = [(0, 0), *map(to_static, padding), (0, 0)]
    whole = np.zeros([low + n + high for n, (low, high) in zip(to_static(shape), widths)], dtype)
    return whole, whole[tuple(slice(low, low + n) for n, (low, _) in zip(to_static(shape), widths))]


def _windows(x: np.ndarray, window: Shape, padding: Padding, **geometry: Any) -> np.ndarray:
    whole, inside = _padded(x.shape, _operand(x[:0]).dtype, padding)
    inside[...] = x
    return windows_of(whole, window=window, **geometry)


def _chunks(windows: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Yield slices of a few examples each, or of a few image rows if one example is too large."""
    if not windows.size:
        return
    examples = CHUNK_ELEMENTS // windows[0].size
    if examples or windows.ndim == 2:
        examples = max(examples, 1)
        yield from ((slice(n, n + examples),) for n in range(0, len(windows), examples))
        return
    rows = max(CHUNK_ELEMENTS // windows[0, 0].size, 1)
    for n in range(len(windows)):
        yield from ((slice(n, n + 1), slice(row, row + rows)) for row in range(0, windows.shape[1], rows))


def _by_group(x: np.ndarray, groups: int, taps: int = 1) -> np.ndarray:
    """Rearrange (..., taps, groups * c) into the matrices (groups, rows, taps * c)."""
    channels = x.shape[-1] // groups
    rows = math.prod(x.shape[:-1]) // taps
    return (
        x.reshape(rows, taps, groups, channels).transpose(2, 0, 1, 3).reshape(groups, rows, taps * channels)
    )


def _ungrouped(matrices: np.ndarray, shape: Shape, taps: int = 1) -> np.ndarray:
    """The inverse of `_by_group`."""
    groups, rows, columns = matrices.shape
    return matrices.reshape(groups, rows, taps, columns // taps).transpose(1, 2, 0, 3).reshape(shape)


def _conv(x: np.ndarray, kernel: np.ndarray, **geometry: Any) -> np.ndarray:
    window, groups = kernel.shape[:-2], x.shape[-1] // kernel.shape[-2]
    windows, weights = _windows(x, window, **geometry), _by_group(_operand(kernel), groups)
    result = np.empty((*windows.shape[: x.ndim - 1], kernel.shape[-1]), weights.dtype)
    for chunk in _chunks(windows):
        product = _by_group(windows[chunk], groups, math.prod(window)) @ weights
        result[chunk] = _ungrouped(product, result[chunk].shape)
    return _result(result, x)


@_contraction(reference=_conv, convolves=True, links=linked((0, None, 0)))
def conv(x: Typed, kernel: Typed, *, strides: Shape, padding: Padding, dilations: Shape) -> Type:
    """Correlates (n, *sizes, groups * c) with (*window, c, groups * f), after padding with zeros."""
    need(len(x.shape) == len(kernel.shape) == len(padding) + 2, "The input and the kernel differ in rank.")
    channels, filters = kernel.shape[-2:]
    fits = channels and x.shape[-1] and x.shape[-1] % channels == 0
    need(fits and filters % (x.shape[-1] // channels) == 0, "The kernel does not fit the input's channels.")
    need(all(low >= 0 and high >= 0 for low, high in padding), "The padding {} is negative.", padding)
    sizes = tuple(n + (low + high) for n, (low, high) in zip(x.shape[1:-1], padding))
    counts = window_counts(sizes, kernel.shape[:-2], strides, dilations)
    return Type((x.shape[0], *counts, filters), matmul_dtype(x, kernel))


def _conv_input_gradient(
    cotangent: np.ndarray, kernel: np.ndarray, *, shape: Shape, padding: Padding, **geometry: Any
) -> np.ndarray:
    window, groups = kernel.shape[:-2], int(shape[-1]) // kernel.shape[-2]
    weights = _by_group(_operand(kernel), groups).swapaxes(1, 2)
    whole, inside = _padded(shape, weights.dtype, padding)
    windows = windows_of(whole, window=window, **geometry)
    for chunk in _chunks(windows):
        product = _by_group(_operand(cotangent[chunk]), groups) @ weights
        add_windows(windows[chunk], _ungrouped(product, windows[chunk].shape, math.prod(window)))
    return _result(inside, cotangent)


@_contraction(reference=_conv_input_gradient, convolves=True, links=linked((0, None, 0)))
def conv_input_gradient(cotangent: Typed, kernel: Typed, *, shape: Shape, **geometry: Any) -> Type:
    """The vjp of conv with respect to its input, which has `shape`: the transposed convolution."""
    result = conv(Type(shape, cotangent.dtype), kernel, **geometry)
    need(result.shape == cotangent.shape, "An input of {} would give {}.", shape, result.shape)
    return Type(shape, result.dtype)


def _conv_kernel_gradient(
    x: np.ndarray, cotangent: np.ndarray, *, shape: Shape, **geometry: Any
) -> np.ndarray:
    *window, channels, filters = to_static(shape)
    groups, taps = x.shape[-1] // channels, math.prod(window)
    windows = _windows(x, tuple(window), **geometry)
    total = np.zeros((groups, taps * channels, filters // groups), windows.dtype)
    for chunk in _chunks(windows):
        total += _by_group(windows[chunk], groups, taps).swapaxes(1, 2) @ _by_group(
            _operand(cotangent[chunk]), groups
        )
    return _result(_ungrouped(total, shape), x)


@_contraction(reference=_conv_kernel_gradient, convolves=True, links=linked((0, 0, None)))
def conv_kernel_gradient(x: Typed, cotangent: Typed, *, shape: Shape, **geometry: Any) -> Type:
    """The vjp of conv with respect to its kernel, which has `shape`."""
    result = conv(x, Type(shape, cotangent.dtype), **geometry)
    need(result.shape == cotangent.shape, "A kernel of {} would give {}.", shape, result.shape)
    return Type(shape, result.dtype)
