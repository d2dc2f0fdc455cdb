"""Matrix products, and convolutions as matrix products over a few windows at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_gpubackend.ir import Shape, untagged
from keras_gpubackend.ir.primitives import WORD_BITS, Padding
from keras_gpubackend.reference.elementwise import FLOATS, widened
from keras_gpubackend.reference.views import add_windows, unfold

# Windows are copied into a matrix of about this many elements: enough for BLAS, and it stays in cache.
CHUNK_ELEMENTS = 2**18


def _operand(x: np.ndarray) -> np.ndarray:
    """Sums of 8-bit products are exact in float64, which BLAS has; wider integers wrap in 32 bits."""
    if x.dtype in FLOATS:
        return widened(x)
    return x.astype(np.float64 if x.itemsize == 1 else np.int32 if x.itemsize == 2 else x.dtype, copy=False)


def _result(product: np.ndarray, operand: np.ndarray) -> np.ndarray:
    if operand.dtype in FLOATS or operand.itemsize == 4:
        return product.astype(operand.dtype, copy=False)
    return product.astype(np.int64).astype(np.int32)


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _result(_operand(a) @ _operand(b), a)


def _hamming(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A bit of `a` differs if it is set and `b`'s is clear, or the other way round."""
    (batch, m, runs, run), n = a.shape, b.shape[3]
    words = a.reshape(batch, m, runs * run), b.reshape(batch, runs * run, n).swapaxes(1, 2)
    exact: Any = np.float32 if runs * run * WORD_BITS <= 2**24 else np.float64
    left, right = (np.unpackbits(x.copy().view(np.uint8), axis=-1).astype(exact) for x in words)
    right = right.swapaxes(1, 2)
    return (left @ (1 - right) + (1 - left) @ right).astype(np.uint32)


def _padded(shape: Shape, dtype: np.dtype, padding: Padding) -> tuple[np.ndarray, np.ndarray]:
    """Return zeros of `shape` with `padding` around them, and the view of what is inside the padding."""
    widths = [(0, 0), *map(untagged, padding), (0, 0)]
    whole = np.zeros([low + n + high for n, (low, high) in zip(untagged(shape), widths)], dtype)
    return whole, whole[tuple(slice(low, low + n) for n, (low, _) in zip(untagged(shape), widths))]


def _windows(x: np.ndarray, window: Shape, padding: Padding, **geometry: Any) -> np.ndarray:
    whole, inside = _padded(x.shape, _operand(x[:0]).dtype, padding)
    inside[...] = x
    return unfold(whole, window=window, **geometry)


def _chunks(windows: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Yield runs of examples, or where one example is too large, runs of its rows."""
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
    """From (..., taps, groups * c) to the matrices (groups, rows, taps * c)."""
    channels = x.shape[-1] // groups
    rows = math.prod(x.shape[:-1]) // taps
    return (
        x.reshape(rows, taps, groups, channels).transpose(2, 0, 1, 3).reshape(groups, rows, taps * channels)
    )


def _joined(matrices: np.ndarray, shape: Shape, taps: int = 1) -> np.ndarray:
    """The inverse of `_by_group`."""
    groups, rows, columns = matrices.shape
    return matrices.reshape(groups, rows, taps, columns // taps).transpose(1, 2, 0, 3).reshape(shape)


def _conv(x: np.ndarray, kernel: np.ndarray, **geometry: Any) -> np.ndarray:
    window, groups = kernel.shape[:-2], x.shape[-1] // kernel.shape[-2]
    windows, weights = _windows(x, window, **geometry), _by_group(_operand(kernel), groups)
    result = np.empty((*windows.shape[: x.ndim - 1], kernel.shape[-1]), weights.dtype)
    for chunk in _chunks(windows):
        product = _by_group(windows[chunk], groups, math.prod(window)) @ weights
        result[chunk] = _joined(product, result[chunk].shape)
    return _result(result, x)


def _conv_input_gradient(
    upstream: np.ndarray, kernel: np.ndarray, *, shape: Shape, padding: Padding, **geometry: Any
) -> np.ndarray:
    window, groups = kernel.shape[:-2], int(shape[-1]) // kernel.shape[-2]
    weights = _by_group(_operand(kernel), groups).swapaxes(1, 2)
    whole, inside = _padded(shape, weights.dtype, padding)
    windows = unfold(whole, window=window, **geometry)
    for chunk in _chunks(windows):
        product = _by_group(_operand(upstream[chunk]), groups) @ weights
        add_windows(windows[chunk], _joined(product, windows[chunk].shape, math.prod(window)))
    return _result(inside, upstream)


def _conv_kernel_gradient(
    x: np.ndarray, upstream: np.ndarray, *, shape: Shape, **geometry: Any
) -> np.ndarray:
    *window, channels, filters = untagged(shape)
    groups, taps = x.shape[-1] // channels, math.prod(window)
    windows = _windows(x, tuple(window), **geometry)
    total = np.zeros((groups, taps * channels, filters // groups), windows.dtype)
    for chunk in _chunks(windows):
        total += _by_group(windows[chunk], groups, taps).swapaxes(1, 2) @ _by_group(
            _operand(upstream[chunk]), groups
        )
    return _result(_joined(total, shape), x)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "hamming": _hamming,
    "conv": _conv,
    "conv_input_gradient": _conv_input_gradient,
    "conv_kernel_gradient": _conv_kernel_gradient,
}
