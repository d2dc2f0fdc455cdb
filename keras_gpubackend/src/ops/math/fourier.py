"""Fourier transforms of (real, imaginary) pairs, of any length, in O(n log n).

A short transform is one matrix product. A longer one is split into short ones by Cooley and Tukey's
method, or, if its length has no small factor, turned into a convolution by Bluestein's. The sums run in
float32, and the tables of roots are rounded once from float64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor, floating, promote

Pair = tuple[Tensor, Tensor]

# Up to this length one product is cheaper than two and the pass over memory between them.
MAX_DIRECT = 128
# The largest factor that one stage splits off; a stage costs this many complex products per element.
MAX_RADIX = 64
TABLES_KEPT = 32


def fft(x: Any) -> Pair:
    z = checked_pair(x, ndim=1)
    return _each(lax.cast, _dft(_each(lax.cast, z, "float32")), z[0].dtype)


def fft2(x: Any) -> Pair:
    columns = _each(lax.moveaxis, fft(checked_pair(x, ndim=2)), -1, -2)
    return _each(lax.moveaxis, fft(columns), -1, -2)


def ifft2(x: Any) -> Pair:
    real, imag = checked_pair(x, ndim=2)
    # Swapping the parts before and after a transform inverts it.
    imag, real = fft2(_each(lax.mul, (imag, real), 1 / max(math.prod(real.shape[-2:]), 1)))
    return real, imag


def rfft(x: Any, fft_length: int | None = None) -> Pair:
    x = floating(x)
    if not x.ndim:
        raise ValueError("[rfft] Input should have rank >= 1, but got a scalar.")
    n = x.shape[-1] if fft_length is None else fft_length
    signal = fitted(lax.cast(x, "float32"), n)
    real, imag = _each(fitted, _dft((signal, lax.zeros_like(signal))), n // 2 + 1)
    return _each(lax.cast, (real, lax.select(_has_twin(n), imag, 0)), x.dtype)


def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    z = checked_pair(x, ndim=1)
    n = 2 * (z[0].shape[-1] - 1) if fft_length is None else fft_length
    _check_length(n)
    real, imag = _each(fitted, _each(lax.cast, z, "float32"), n // 2 + 1)
    # A bin and its conjugate twin add up to twice the real part of either.
    twin = _has_twin(n)
    swapped = lax.select(twin, imag * 2, 0), lax.select(twin, real * 2, real)
    return lax.cast(_dft(_each(fitted, swapped, n))[1] / n, z[0].dtype)


def _get_complex_tensor_from_tuple(x: Any) -> NoReturn:
    """Keras calls this for `keras.ops.polar`."""
    checked_pair(x, ndim=0)
    raise TypeError(
        "The gpubackend backend has no complex tensors. Keep the real and the imaginary part as a pair of "
        "real tensors, as keras.ops.fft does."
    )


def checked_pair(x: Any, ndim: int) -> Pair:
    """Return `x` as two float tensors of one dtype and shape, with `ndim` axes or more."""
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(f"Input `x` should be a tuple of two tensors, (real, imaginary). Got {x}.")
    real, imag = map(convert_to_tensor, x)
    if real.shape != imag.shape:
        raise ValueError(
            f"Both the real and imaginary parts should have the same shape. Got {real.shape}, {imag.shape}."
        )
    if real.dtype not in dtypes.FLOATS or imag.dtype not in dtypes.FLOATS:
        raise ValueError(f"Input `x` is not of type float, but {real.dtype} and {imag.dtype}. Cast it first.")
    if real.ndim < ndim:
        raise ValueError(f"Input should have rank >= {ndim}. Got shape {real.shape}.")
    real, imag = promote(real, imag)
    return real, imag


def fitted(x: Tensor, n: int) -> Tensor:
    """Cut the last axis to `n`, or extend it with zeros."""
    if x.shape[-1] >= n:
        return lax.slice_axis(x, -1, 0, n)
    return lax.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n - x.shape[-1])])


def _check_length(n: int) -> None:
    if n < 1:
        raise ValueError(f"A Fourier transform needs a length of at least 1, got {n}.")


def _has_twin(n: int) -> Tensor:
    """Mark the bins of a real signal's half spectrum that stand for two. The others are real."""
    k = lax.iota(n // 2 + 1)
    return lax.and_(lax.gt(k, 0), lax.lt(k * 2, n))


def _dft(z: Pair) -> Pair:
    """Transform the last axis."""
    n = int(z[0].shape[-1])
    _check_length(n)
    if n <= MAX_DIRECT:
        both = lax.matmul(lax.reshape(lax.concatenate(z, -1), (z[0].size // n, 2 * n)), _dft_matrix(n))
        return _each(lax.reshape, (lax.slice_axis(both, 1, 0, n), lax.slice_axis(both, 1, n, n)), z[0].shape)
    radix = max(r for r in range(1, min(MAX_RADIX, math.isqrt(n)) + 1) if n % r == 0)
    return _cooley_tukey(z, radix, n // radix) if radix > 1 else _bluestein(z, n)


def _cooley_tukey(z: Pair, rows: int, columns: int) -> Pair:
    shape = z[0].shape
    z = _each(lax.reshape, z, (math.prod(shape[:-1]), rows, columns))
    z = _each(lax.moveaxis, _dft(_each(lax.moveaxis, z, 1, 2)), 1, 2)
    z = _dft(_times(z, _twiddles(rows, columns)))
    return _each(lax.reshape, _each(lax.moveaxis, z, 1, 2), shape)


def _bluestein(z: Pair, n: int) -> Pair:
    chirp, response = _chirp(n)
    real, imag = _times(_dft(_each(fitted, _times(z, chirp), response[0].size)), response)
    imag, real = _dft((imag, real))
    return _times(_each(fitted, (real, imag), n), chirp)


def _each(function: Callable[..., Tensor], z: Pair, *arguments: Any) -> Pair:
    return function(z[0], *arguments), function(z[1], *arguments)


def _times(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _roots(powers: np.ndarray, n: int) -> np.ndarray:
    # Rounding makes the values at the quarter turns exactly 0 and 1.
    return np.exp(-2j * np.pi * (powers % n) / n).round(14)


def _pair_of(values: np.ndarray) -> Pair:
    return Tensor.of(values.real), Tensor.of(values.imag)


@functools.lru_cache(TABLES_KEPT)
def _dft_matrix(n: int) -> Tensor:
    """Maps a row (real, imaginary) to its transform, laid out likewise."""
    roots = _roots(np.outer(np.arange(n), np.arange(n)), n)
    return Tensor.of(np.block([[roots.real, roots.imag], [-roots.imag, roots.real]]))


@functools.lru_cache(TABLES_KEPT)
def _twiddles(rows: int, columns: int) -> Pair:
    return _pair_of(_roots(np.outer(np.arange(rows), np.arange(columns)), rows * columns))


@functools.lru_cache(TABLES_KEPT)
def _chirp(n: int) -> tuple[Pair, Pair]:
    """Return the chirp, and the spectrum of its conjugate, scaled for the inverse transform."""
    size, k = 1 << (2 * n - 2).bit_length(), np.arange(n)
    chirp = _roots(k * k, 2 * n)
    kernel = np.zeros(size, complex)
    kernel[k] = kernel[-k] = chirp.conj()
    return _pair_of(chirp), _pair_of(np.fft.fft(kernel) / size)
