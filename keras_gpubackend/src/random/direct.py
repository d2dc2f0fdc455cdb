"""The samplers that turn bits into a value by a formula."""

import math
from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.src.convert import cast, convert_to_tensor, floating, to_dtype
from keras_gpubackend.src.random.stream import Stream, float_dtype, per_element, shape_of

_TINY = float(np.finfo("float32").tiny)
_BELOW_TWO = 2 - 2.0**-23


def _scaled(standard: Tensor, shape: Shape, scale: Any, shift: Any, dtype: str) -> Tensor:
    """Return standard * scale + shift in `shape`, or in a larger one that the parameters broadcast to."""
    scale, shift = cast(scale, "float32"), cast(shift, "float32")
    if scale.ndim or shift.ndim:
        return lax.cast(lax.reshape(standard, shape) * scale + shift, dtype)
    return lax.reshape(lax.cast(standard * scale + shift, dtype), shape)


def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None) -> Tensor:
    shape, dtype = shape_of(shape), float_dtype("uniform", dtype)
    low, high = (
        per_element(*pair, shape)
        for pair in [("minval", cast(minval, "float32")), ("maxval", cast(maxval, "float32"))]
    )
    sample = Stream.of(seed).uniform(math.prod(shape), dtype) * (high - low) + low
    return lax.reshape(lax.cast(lax.maximum(sample, low), dtype), shape)


def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None) -> Tensor:
    shape, dtype = shape_of(shape), float_dtype("normal", dtype)
    return _scaled(Stream.of(seed).normal(math.prod(shape)), shape, stddev, mean, dtype)


def truncated_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    shape, dtype = shape_of(shape), float_dtype("truncated_normal", dtype)
    standard = Stream.of(seed).normal(math.prod(shape), bound=2)
    return _scaled(lax.minimum(lax.maximum(standard, -_BELOW_TWO), _BELOW_TWO), shape, stddev, mean, dtype)


def _upper_word(a: Tensor, b: Tensor) -> Tensor:
    """The upper half of the 64-bit product, from 16-bit pieces."""
    (a1, a0), (b1, b0) = ((lax.shift_right(x, 16), lax.and_(x, 0xFFFF)) for x in (a, b))
    first = a1 * b0 + lax.shift_right(a0 * b0, 16)
    second = a0 * b1 + lax.and_(first, 0xFFFF)
    return a1 * b1 + lax.shift_right(first, 16) + lax.shift_right(second, 16)


def randint(shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", seed: Any = None) -> Tensor:
    shape, dtype = shape_of(shape), to_dtype(dtype)
    if dtype not in dtypes.INTEGERS:
        raise ValueError(f"[randint] Needs an integer dtype, got {dtype}. Cast the sample afterwards.")
    lowest, highest = dtypes.extremes(dtype)

    def bound(name: str, value: Any, offset: int) -> Tensor:
        word = "uint32" if dtype == "uint32" else "int32"
        if isinstance(value, int | np.integer):  # `maxval` may lie just outside the type.
            return Tensor.of(min(max(int(value) - offset, lowest), highest), word)
        value = lax.sub(cast(value, word), offset)
        return per_element(name, lax.minimum(lax.maximum(value, lowest), highest), shape)

    first, last = bound("minval", minval, 0), bound("maxval", maxval, 1)
    span = lax.add(lax.cast(lax.sub(lax.maximum(last, first), first), "uint32"), 1)  # 0 stands for 2**32.
    coarse, fine = (stream.bits(math.prod(shape)) for stream in Stream.of(seed).split())
    # 64 bits modulo the span, as on JAX, while no product overflows.
    is_short = lax.lt(span - 1, 2**16)
    short = lax.select(is_short, span, 1)
    weight = lax.rem(lax.rem(2**32 - 1, short) + 1, short)
    remainder = lax.rem(lax.rem(coarse, short) * weight + lax.rem(fine, short), short)
    # Else the span times a 64-bit fraction: with JAX's 32 bits, it would favour some values twofold.
    carries = lax.lt(coarse * span + _upper_word(fine, span), coarse * span)
    scaled = lax.select(lax.eq(span, 0), coarse, _upper_word(coarse, span) + lax.cast(carries, "uint32"))
    offset = lax.select(is_short, remainder, scaled)
    return lax.reshape(lax.cast(offset + lax.cast(first, "uint32"), dtype), shape)


def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: Any = None) -> Tensor:
    """The class whose logit is highest after Gumbel noise is added."""
    logits = cast(logits, "float32")
    if logits.ndim != 2:
        raise ValueError(f"[categorical] Needs logits of shape (batch, classes), got {logits.shape}.")
    shape = (*logits.shape, *shape_of(num_samples))
    noise = -lax.log(-lax.log(lax.maximum(Stream.of(seed).uniform(math.prod(shape)), _TINY)))
    return cast(lax.reduce("argmax", lax.reshape(noise, shape) + lax.expand_dims(logits, 2), 1), dtype)


def dropout(inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Tensor:
    x = convert_to_tensor(inputs)
    if isinstance(rate, int | float) and rate in (0, 1):
        return lax.zeros_like(x) if rate else lax.identity(x)
    x, keep = floating(x), cast(1 - rate, "float32")
    shape = x.shape
    if noise_shape is not None:
        shape = shape_of([x.shape[axis] if n is None else n for axis, n in enumerate(noise_shape)])
    kept = lax.reshape(lax.lt(Stream.of(seed).uniform(math.prod(shape)), keep), shape)
    scale = 1 / lax.select(lax.gt(keep, 0), keep, 1)
    return lax.cast(lax.select(lax.broadcast(kept, x.shape), lax.cast(x, "float32") * scale, 0), x.dtype)


def shuffle(x: Any, axis: int = 0, seed: Any = None) -> Tensor:
    """Each line along `axis` gets a permutation of its own, as on JAX."""
    x, stream = convert_to_tensor(x), Stream.of(seed)
    # Equal keys keep their order, so it sorts until the keys have three times the bits that count x.
    for _ in range(math.ceil(3 * math.log2(max(x.size, 2)) / 32)):
        stream, keys = stream.split()
        x = lax.take_along_axis(x, lax.argsort(lax.reshape(keys.bits(x.size), x.shape), axis), axis)
    return x
