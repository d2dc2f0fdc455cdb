"""Frames of a signal, and the short-time Fourier transform."""

import math
from typing import Any

import numpy as np

from keras_gpubackend.composites.fourier import pad_or_truncate
from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.math.fourier import Pair, checked_pair, irfft, rfft
from keras_gpubackend.src.ops.numpy.joining import pad

# A named window is the periodic level - (1 - level) * cos(phase).
_WINDOW_LEVELS = {"hann": 0.5, "hamming": 0.54}


def extract_sequences(x: Any, sequence_length: int, sequence_stride: int) -> Tensor:
    x = convert_to_tensor(x)
    if not x.ndim:
        raise ValueError("[extract_sequences] Input should have rank >= 1, but got a scalar.")
    signals = lax.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1], 1))
    frames = bind("unfold", signals, window=(sequence_length,), strides=(sequence_stride,), dilations=(1,))
    return lax.reshape(frames, (*x.shape[:-1], *frames.shape[1:3]))


def stft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> Pair:
    x = convert_to_tensor(x)
    if x.dtype not in dtypes.FLOATS:
        raise TypeError(f"[stft] Needs floats, such as `float32` or `float64`, not {x.dtype}. Cast them.")
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"[stft] Needs samples along the last axis, but got shape {x.shape}.")
    weights = _window(window, sequence_length, fft_length, dtypes.working_float(x.dtype))
    margins = [(0, 0)] * (x.ndim - 1) + [(fft_length // 2,) * 2]
    signal = pad(x, margins, "reflect") if center else x
    frames = lax.at_least_float32(extract_sequences(signal, fft_length, sequence_stride))
    real, imag = rfft(frames * weights)
    return lax.cast(real, x.dtype), lax.cast(imag, x.dtype)


def istft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    z = checked_pair(x, ndim=2)
    weights = _window(window, sequence_length, fft_length, dtypes.working_float(z[0].dtype))
    frames = irfft([lax.at_least_float32(part) for part in z], fft_length)
    energy = _overlap_add(lax.broadcast(weights * weights, frames.shape[-2:]), sequence_stride)
    signal = _overlap_add(frames * weights, sequence_stride) / lax.select(lax.gt(energy, 1e-10), energy, 1)
    if window is None:  # Keras then gives the sum of the frames that overlap, not their mean.
        signal = signal * (fft_length / sequence_stride)
    margin = fft_length // 2 if center else 0
    left = signal.shape[-1] - margin
    count = left - margin if length is None else min(length, left)
    return lax.cast(lax.slice_axis(signal, -1, margin, count), z[0].dtype)


def _window(window: Any, length: int, fft_length: int, dtype: str) -> Tensor:
    """Return the weights of a frame of `fft_length`, with the window in its middle."""
    if fft_length < length:
        raise ValueError(f"`fft_length` must equal or exceed `sequence_length`. Got {fft_length} < {length}.")
    if window is None:
        return lax.full((fft_length,), 1, dtype)
    if isinstance(window, str):
        if window not in _WINDOW_LEVELS:
            raise ValueError(f"If a string is passed to `window`, use 'hann' or 'hamming', not {window!r}.")
        level = _WINDOW_LEVELS[window] if length > 1 else 1
        window = level - (1 - level) * np.cos(2 * np.pi * np.arange(length) / length)
    weights = convert_to_tensor(window, dtype)
    if weights.shape != (length,):
        raise ValueError(f"The shape of `window` must be equal to ({length},), but is {weights.shape}.")
    return pad_or_truncate(lax.pad(weights, [((fft_length - length) // 2, 0)]), fft_length)


def _overlap_add(frames: Tensor, stride: int) -> Tensor:
    *batch, count, length = frames.shape
    size = (count - 1) * stride + length
    windows = lax.reshape(frames, (math.prod(batch), count, length, 1))
    signals = bind("fold", windows, sizes=(size,), strides=(stride,), dilations=(1,))
    return lax.reshape(signals, (*batch, size))
