"""The samplers that turn random bits into a value by a formula."""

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
    scale, shift = cast(scale, standard.dtype), cast(shift, standard.dtype)
    if scale.ndim or shift.ndim:
        return lax.cast(lax.reshape(standard, shape) * scale + shift, dtype)
    return lax.reshape(lax.cast(standard * scale + shift, dtype), shape)


def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None) -> Tensor:
    shape, dtype = shape_of(shape), float_dtype("uniform", dtype)
    low, high = (
        per_element(name, cast(bound, dtypes.working_float(dtype)), shape)
        for name, bound in [("minval", minval), ("maxval", maxval)]
    )
    sample = Stream.of(seed).uniform(math.prod(shape), dtype) * (high - low) + low
    return lax.reshape(lax.cast(lax.maximum(sample, low), dtype), shape)


def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None) -> Tensor:
    shape, dtype = shape_of(shape), float_dtype("normal", dtype)
    standard = Stream.of(seed).normal(math.prod(shape), dtype=dtypes.working_float(dtype))
    return _scaled(standard, shape, stddev, mean, dtype)


def truncated_normal(
    shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
) -> Tensor:
    shape, dtype = shape_of(shape), float_dtype("truncated_normal", dtype)
    standard = Stream.of(seed).normal(math.prod(shape), bound=2, dtype=dtypes.working_float(dtype))
    return _scaled(lax.minimum(lax.maximum(standard, -_BELOW_TWO), _BELOW_TWO), shape, stddev, mean, dtype)


def _upper_word(a: Tensor, b: Tensor) -> Tensor:
    """Return the upper half of the full product, like `mul_hi`, from the products of the operands' halves."""
    half = 4 * dtypes.NUMPY[a.dtype].itemsize
    (a1, a0), (b1, b0) = ((lax.shift_right(x, half), lax.and_(x, 2**half - 1)) for x in (a, b))
    first = a1 * b0 + lax.shift_right(a0 * b0, half)
    second = a0 * b1 + lax.and_(first, 2**half - 1)
    return a1 * b1 + lax.shift_right(first, half) + lax.shift_right(second, half)


def randint(shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", seed: Any = None) -> Tensor:
    shape, dtype = shape_of(shape), to_dtype(dtype)
    if dtype not in dtypes.INTEGERS:
        raise ValueError(f"[randint] Needs an integer dtype, got {dtype}. Cast the sample afterwards.")
    (lowest, highest), word = dtypes.extremes(dtype), dtypes.accumulator(dtype)
    bits, unsigned, draw = (
        (64, "uint64", Stream.wide_bits) if dtype in dtypes.TYPES_64_BIT else (32, "uint32", Stream.bits)
    )

    def bound(name: str, value: Any, offset: int) -> Tensor:
        if isinstance(value, int | np.integer):  # `maxval` may lie just outside the type.
            return Tensor.of(min(max(int(value) - offset, lowest), highest), word)
        value = lax.sub(cast(value, word), offset)
        return per_element(name, lax.minimum(lax.maximum(value, lowest), highest), shape)

    first, last = bound("minval", minval, 0), bound("maxval", maxval, 1)
    span = lax.add(lax.cast(lax.sub(lax.maximum(last, first), first), unsigned), 1)  # 0 stands for 2**bits.
    coarse, fine = (draw(stream, math.prod(shape)) for stream in Stream.of(seed).split())
    # While nothing overflows, take a two-word number modulo the span, as JAX does.
    is_short = lax.lt(span - 1, 2 ** (bits // 2))
    short = lax.select(is_short, span, 1)
    weight = lax.rem(lax.rem(2**bits - 1, short) + 1, short)
    remainder = lax.rem(lax.rem(coarse, short) * weight + lax.rem(fine, short), short)
    # Otherwise scale the span by a two-word fraction. JAX's one word would favour some values twofold.
    carries = lax.lt(coarse * span + _upper_word(fine, span), coarse * span)
    scaled = lax.select(lax.eq(span, 0), coarse, _upper_word(coarse, span) + lax.cast(carries, unsigned))
    offset = lax.select(is_short, remainder, scaled)
    return lax.reshape(lax.cast(offset + lax.cast(first, unsigned), dtype), shape)


def categorical(logits: Any, num_samples: int, dtype: Any = "int32", seed: Any = None) -> Tensor:
    """Sample by the Gumbel-max trick."""
    logits = lax.at_least_float32(convert_to_tensor(logits))
    if logits.ndim != 2:
        raise ValueError(f"[categorical] Needs logits of shape (batch, classes), got {logits.shape}.")
    shape = (*logits.shape, *shape_of(num_samples))
    noise = -lax.log(-lax.log(lax.maximum(Stream.of(seed).uniform(math.prod(shape), logits.dtype), _TINY)))
    return cast(lax.reduce("argmax", lax.reshape(noise, shape) + lax.expand_dims(logits, 2), 1), dtype)


def dropout(inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Tensor:
    x = convert_to_tensor(inputs)
    if isinstance(rate, int | float) and rate in (0, 1):
        return lax.zeros_like(x) if rate else lax.identity(x)
    x = floating(x)
    keep = cast(1 - rate, dtypes.working_float(x.dtype))
    shape = x.shape
    if noise_shape is not None:
        shape = shape_of([x.shape[axis] if n is None else n for axis, n in enumerate(noise_shape)])
    kept = lax.reshape(lax.lt(Stream.of(seed).uniform(math.prod(shape), keep.dtype), keep), shape)
    scale = 1 / lax.select(lax.gt(keep, 0), keep, 1)
    return lax.cast(lax.select(lax.broadcast(kept, x.shape), lax.at_least_float32(x) * scale, 0), x.dtype)


def shuffle(x: Any, axis: int = 0, seed: Any = None) -> Tensor:
    """Each line along `axis` gets a permutation of its own, as on JAX."""
    x, stream = convert_to_tensor(x), Stream.of(seed)
    # Equal keys keep their order, so sort repeatedly until the keys total 3 * log2(x.size) random bits.
    for _ in range(math.ceil(3 * math.log2(max(x.size, 2)) / 32)):
        stream, keys = stream.split()
        x = lax.take_along_axis(x, lax.argsort(lax.reshape(keys.bits(x.size), x.shape), axis), axis)
    return x
