"""Fourier transforms of (real, imaginary) pairs, of any length, in O(n log n)."""

import math
from typing import Any, NoReturn

from keras_gpubackend.composites.fourier import dft, each, pad_or_truncate
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor, floating, promote

Pair = tuple[Tensor, Tensor]


def fft(x: Any) -> Pair:
    return _along(checked_pair(x, ndim=1), -1)


def fft2(x: Any) -> Pair:
    return _along(_along(checked_pair(x, ndim=2), -1), -2)


def ifft2(x: Any) -> Pair:
    real, imag = checked_pair(x, ndim=2)
    # Swapping the parts before and after a transform inverts it.
    imag, real = fft2(each(lax.mul, (imag, real), 1 / max(math.prod(real.shape[-2:]), 1)))
    return real, imag


def rfft(x: Any, fft_length: int | None = None) -> Pair:
    x = floating(x)
    if not x.ndim:
        raise ValueError("[rfft] Input should have rank >= 1, but got a scalar.")
    n = _checked_length(x.shape[-1] if fft_length is None else fft_length)
    real, imag = dft([_truncated(x, n)], -1, n, n // 2 + 1)
    return lax.cast(real, x.dtype), lax.cast(lax.select(_has_conjugate(n, n // 2 + 1), imag, 0), x.dtype)


def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    z = checked_pair(x, ndim=1)
    n = _checked_length(2 * (z[0].shape[-1] - 1) if fft_length is None else fft_length)
    real, imag = each(_truncated, z, n // 2 + 1)
    # A bin and its conjugate add up to twice the real part of either.
    is_paired = _has_conjugate(n, real.shape[-1])
    conjugate = lax.select(is_paired, real * 2, real), lax.select(is_paired, imag * -2, 0)
    return lax.cast(dft(conjugate, -1, n, n, parts=1)[0] / n, z[0].dtype)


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


def _along(z: Pair, axis: int) -> Pair:
    n = _checked_length(z[0].shape[axis])
    real, imag = each(lax.cast, dft(each(lax.at_least_float32, z), axis, n, n), z[0].dtype)
    return real, imag


def _truncated(x: Tensor, n: int) -> Tensor:
    """Return at most the first `n` elements of the last axis, in float32 or float64."""
    return lax.at_least_float32(pad_or_truncate(x, n) if x.shape[-1] >= n else x)


def _checked_length(n: int) -> int:
    if n < 1:
        raise ValueError(f"A Fourier transform needs a length of at least 1, got {n}.")
    return n


def _has_conjugate(n: int, bins: int) -> Tensor:
    """Mark the bins of a real signal's half spectrum whose conjugate is omitted. The others are real."""
    k = lax.iota(bins)
    return lax.and_(lax.gt(k, 0), lax.lt(k * 2, n))
