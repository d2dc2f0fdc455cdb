"""Primitives that ONNX lacks or defines differently, written in other primitives and in ONNX's operators.

Operands arrive in the types of `translation.COMPUTED_AS`, and the translator casts the results back.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gpubackend.composites.attention import dot_scores, unfused_attention
from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.ir.open_sizes import formula
from keras_gpubackend.ir.primitives import WORD_BITS, Padding, broadcast_shapes, special
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.transforms import control


def operator(op: str, *operands: Tensor, shape: Shape, dtype: str = "", **attributes: Any) -> Tensor:
    """Apply an operator of ONNX to operands that are in the order of their axes, and not broadcast."""
    stand_in = lax.identity(lax.full(shape, 0, dtype or operands[0].dtype))
    types = tuple(x.dtype for x in operands)
    return labelled(stand_in, "operator", *operands, op=op, types=types, attributes=tuple(attributes.items()))


def _taken(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take` for indices that are in range."""
    return labelled(lax.take(x, indices, axis), "take", x, indices, axis=axis)


# Elementwise functions.


def rsqrt(x: Tensor) -> Tensor:
    return lax.div(1, lax.sqrt(x))


def trunc(x: Tensor) -> Tensor:
    return lax.select(lax.lt(x, 0), lax.ceil(x), lax.floor(x))


def expm1(x: Tensor) -> Tensor:
    x = lax.at_least_float32(x)
    return lax.mul(lax.tanh(lax.mul(x, 0.5)), lax.add(lax.exp(x), 1))


def log1p(x: Tensor) -> Tensor:
    """Kahan's formula corrects for the rounding of 1 + x."""
    x = lax.at_least_float32(x)
    whole = lax.add(x, 1)
    is_exact = lax.or_(lax.eq(whole, 1), lax.eq(x, math.inf))
    return lax.select(is_exact, x, lax.mul(lax.log(whole), lax.div(x, lax.sub(whole, 1))))


def atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = map(lax.at_least_float32, (y, x))
    is_diagonal = lax.eq(lax.abs(y), lax.abs(x))  # The quotient of two zeros or infinities would be NaN.
    slope = lax.select(is_diagonal, lax.cast(lax.ne(x, 0), x.dtype), lax.abs(lax.div(y, x)))
    angle = lax.select(_is_negative(x), lax.sub(math.pi, lax.atan(slope)), lax.atan(slope))
    return lax.select(_is_negative(y), lax.neg(angle), angle)


def _is_negative(x: Tensor) -> Tensor:
    return lax.or_(lax.lt(x, 0), lax.lt(lax.div(1, x), 0))  # The second part finds -0.0.


def erfc(x: Tensor) -> Tensor:
    """1 - erf(x) would lose the tail, so this is the reference's formula."""
    x, fit = lax.at_least_float32(x), special.erfc_fit()
    size, (offset, scale) = lax.minimum(lax.abs(x), special.ERFC_VANISHES), fit.mapparms()
    point = lax.add(lax.div(4 * scale, lax.add(size, 4)), offset)
    tail = lax.exp(lax.mul(lax.neg(size), lax.add(size, _polynomial(point, list(map(float, fit.coef))))))
    return lax.select(lax.lt(x, 0), lax.sub(2, tail), tail)


def lgamma(x: Tensor) -> Tensor:
    """Stirling's series at x + 8, in float64, as in the reference."""
    x = lax.cast(x, "float64")
    positive = lax.select(lax.lt(x, 0), lax.sub(1, x), x)
    z = lax.add(positive, 8)
    series = _polynomial(lax.pow(z, -2), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188])
    y = lax.add(lax.sub(lax.mul(lax.sub(z, 0.5), lax.log(z)), z), lax.div(series, z))
    y = lax.add(y, math.log(2 * math.pi) / 2)
    for shift in range(8):
        y = lax.sub(y, lax.log(lax.add(positive, shift)))
    sine = lax.abs(lax.sin(lax.mul(lax.sub(x, lax.round(x)), math.pi)))
    y = lax.select(lax.lt(x, 0), lax.sub(lax.log(lax.div(math.pi, sine)), y), y)
    return lax.select(lax.eq(lax.abs(x), math.inf), math.inf, y)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Any:
    first, *rest = coefficients
    return lax.add(lax.mul(x, _polynomial(x, rest)), first) if rest else first


def not_equal(a: Tensor, b: Tensor) -> Tensor:
    return lax.not_(lax.eq(a, b))


def integer_remainder(a: Tensor, b: Tensor) -> Tensor:
    return lax.select(lax.eq(b, 0), 0, lax.sub(a, lax.mul(lax.div(a, b), b)))


def integer_quotient(a: Tensor, b: Tensor) -> Tensor:
    """A runtime may crash on a division by zero, or of the lowest integer by -1."""
    is_zero = lax.eq(b, 0)
    negates = lax.eq(b, -1) if b.dtype in dtypes.SIGNED else is_zero
    shape = broadcast_shapes(a.shape, b.shape)
    quotient = operator("Div", a, lax.select(lax.or_(is_zero, negates), 1, b), shape=shape)
    return lax.select(is_zero, 0, lax.select(negates, lax.sub(0, a), quotient))


def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    """BitShift takes only unsigned words, so a negative number is shifted right as its complement."""
    bits, shape = 8 * dtypes.NUMPY[x.dtype].itemsize, broadcast_shapes(x.shape, count.shape)
    is_arithmetic = direction == "RIGHT" and x.dtype in dtypes.SIGNED
    sign = lax.neg(lax.cast(lax.lt(x, 0), x.dtype)) if is_arithmetic else None
    words = (lax.cast(y, f"uint{bits}") for y in (x if sign is None else lax.xor(x, sign), count))
    y = lax.cast(operator("BitShift", *words, shape=shape, direction=direction), x.dtype)
    y = lax.select(lax.and_(lax.ge(count, 0), lax.lt(count, bits)), y, 0)
    return y if sign is None else lax.xor(y, sign)


def float_to_integer(x: Tensor, *, dtype: str) -> Tensor:
    """Cast leaves NaN and numbers out of range undefined."""
    x, (low, high) = lax.at_least_float32(x), dtypes.extremes(dtype)
    is_high, wide = lax.ge(x, float(high + 1)), "int32" if dtypes.NUMPY[dtype].itemsize < 4 else dtype
    inside = lax.select(lax.lt(x, float(high + 1)), lax.maximum(x, float(low)), 0)
    y = operator("Cast", inside, shape=x.shape, dtype=wide, to=dtypes.NUMPY[wide])
    return lax.select(is_high, high, y)


_UNITS = 2.0 ** (np.maximum(np.arange(256), 1) - 150)  # The last place of a float32, by its biased exponent.


def float32_from_bits(bits: Tensor) -> Tensor:
    bits = lax.cast(bits, "int32")
    exponent, fraction = lax.and_(lax.shift_right(bits, 23), 255), lax.and_(bits, 2**23 - 1)
    significand = lax.select(lax.eq(exponent, 0), fraction, lax.add(fraction, 2**23))
    size = lax.mul(lax.cast(significand, "float64"), _taken(Tensor.of(_UNITS, "float64"), exponent, 0))
    size = lax.select(lax.gt(lax.and_(bits, 2**31 - 1), 255 << 23), math.nan, lax.cast(size, "float32"))
    return lax.mul(size, lax.select(lax.lt(bits, 0), Tensor.of(-1.0), 1))


def bits_of_float32(x: Tensor) -> Tensor:
    size = lax.minimum(lax.cast(lax.abs(x), "float64"), 2.0**128)
    # The offset is above the logarithm's error, and below the distance between two float32 values.
    exponent = lax.cast(lax.floor(lax.add(lax.div(lax.log(size), math.log(2)), 1e-10)), "int32")
    exponent = lax.add(lax.maximum(exponent, -126), 127)
    significand = lax.cast(lax.div(size, _taken(Tensor.of(_UNITS, "float64"), exponent, 0)), "int32")
    bits = lax.add(lax.mul(lax.sub(exponent, 1), 2**23), significand)
    return lax.select(lax.eq(x, x), lax.select(_is_negative(x), lax.add(bits, -(2**31)), bits), 511 << 22)


def threefry_words(key0: Tensor, key1: Tensor, counter: Tensor) -> tuple[Tensor, Tensor]:
    """The words are the low halves of int64 values, so a rotation is a product and a quotient."""

    def word(x: Tensor) -> Tensor:
        return lax.and_(x, 2**32 - 1)

    keys = key0, key1, lax.xor(lax.xor(key0, key1), 0x1BD11BDA)
    left, right = key0, word(lax.add(counter, key1))
    for block in range(1, 6):
        for rotation in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            left, moved = lax.add(left, right), lax.mul(right, 2**rotation)
            right = word(lax.xor(lax.or_(moved, lax.div(moved, 2**32)), left))
        left = lax.add(left, keys[block % 3])
        right = word(lax.add(right, lax.add(keys[(block + 1) % 3], block)))
    return left, right


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    """Before opset 20, runtimes recognize GELU by these formulas."""
    if approximate:
        gate = lax.tanh(lax.mul(lax.add(x, lax.mul(lax.pow(x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        gate = lax.erf(lax.div(x, math.sqrt(2)))
    return lax.mul(lax.mul(x, 0.5), lax.add(gate, 1))


# Indexing and windows.


def spread(x: Tensor, fill: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    """`pad` with steps: each position takes its element, or else one of `fill` that is appended."""
    for axis, (start, step, n) in enumerate(zip(starts, steps, x.shape)):
        offsets = lax.sub(lax.iota(shape[axis]), start)
        source = lax.div(offsets, step)
        is_element = lax.and_(
            lax.eq(lax.mul(source, step), offsets), lax.and_(lax.ge(source, 0), lax.lt(source, n))
        )
        x = lax.pad(x, [(0, a == axis) for a in range(x.ndim)], fill)
        x = _taken(x, lax.select(is_element, source, n), axis)
    return x


def repeating_pad(x: Tensor, *, widths: Padding, is_mirrored: bool) -> Tensor:
    """The modes "wrap" and "symmetric" have a period, so this holds however short an axis is."""
    for axis, ((before, after), n) in enumerate(zip(widths, x.shape)):
        if any(map(formula, (before, after))):
            period = 2 * n if is_mirrored else n
            phase = lax.rem(lax.add(lax.iota(before + n + after), -before % period), period)
            x = _taken(x, lax.minimum(phase, lax.sub(2 * n - 1, phase)) if is_mirrored else phase, axis)
    return x


def gather(x: Tensor, indices: Tensor) -> Tensor:
    inside = lax.expand_dims(lax.and_(lax.ge(indices, 0), lax.lt(indices, x.shape[1])), 2)
    safe = lax.cast(lax.select(inside, lax.expand_dims(indices, 2), 0), "int64")
    rows = operator("GatherND", x, safe, shape=(*indices.shape, x.shape[2]), batch_dims=1)
    return lax.select(inside, rows, dtypes.missing(x.dtype))


def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, op: str) -> Tensor:
    """Updates that are out of range go to one more row, which is then dropped."""
    rows = x.shape[1]
    indices = lax.select(lax.and_(lax.ge(indices, 0), lax.lt(indices, rows)), indices, rows)
    x, updates = (lax.at_least_float32(y) if y.dtype in dtypes.FLOATS else y for y in (x, updates))
    x, indices = (
        lax.pad(x, [(0, 0), (0, 1), (0, 0)]),
        lax.broadcast(lax.expand_dims(indices, 2), updates.shape),
    )
    reduction = {} if op == "set" else {"reduction": {"sum": "add", "prod": "mul"}.get(op, op)}
    y = operator("ScatterElements", x, indices, updates, shape=x.shape, axis=1, **reduction)
    return lax.slice_axis(y, 1, 0, rows)


def _window_positions(count: int, window: int, stride: int, dilation: int) -> Tensor:
    return lax.add(lax.mul(lax.iota(count, 0, 2), stride), lax.mul(lax.iota(window, 1, 2), dilation))


def unfold(x: Tensor, *, window: Shape, strides: Shape, dilations: Shape) -> Tensor:
    counts = bind("unfold", x, window=window, strides=strides, dilations=dilations).shape[1:]
    for axis, geometry in enumerate(zip(counts, window, strides, dilations)):
        x = _taken(x, _window_positions(*geometry), 2 * axis + 1)
    return lax.transpose(x, (0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1))


def fold(windows: Tensor, *, sizes: Shape, strides: Shape, dilations: Shape) -> Tensor:
    rank, places = len(sizes), Tensor.of(0)
    for axis, (n, stride, dilation) in enumerate(zip(sizes, strides, dilations)):
        along = _window_positions(windows.shape[1 + axis], windows.shape[1 + rank + axis], stride, dilation)
        others = (a for a in range(2 * rank) if a % rank != axis)
        places = lax.add(lax.mul(places, n), lax.expand_dims(along, *others))
    batch, channels = windows.shape[0], windows.shape[-1]
    zeros = lax.full((math.prod(sizes), batch, channels), 0, windows.dtype)
    sums = lax.scatter("sum", zeros, places, lax.moveaxis(windows, 0, -2))
    return lax.reshape(lax.moveaxis(sums, 1, 0), (batch, *sizes, channels))


def nearest(x: Tensor, *, size: Shape) -> Tensor:
    """Resize computes positions in floats, and may round one that lies between two pixels the other way."""
    for axis, count in enumerate(size, 1):
        centres = lax.mul(lax.add(lax.mul(lax.cast(lax.iota(count), "int64"), 2), 1), x.shape[axis])
        x = _taken(x, lax.cast(lax.div(centres, 2 * count), "int32"), axis)
    return x


# Reductions and products.


def running(x: Tensor, *, op: str, axis: int, reverse: bool) -> Tensor:
    """ONNX has only the cumulative sum."""

    def step(totals: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        total = bind("mul" if op == "prod" else op, *totals, *rows)
        return [total], [total]

    x = lax.moveaxis(lax.at_least_float32(x) if x.dtype in dtypes.FLOATS else x, axis, 0)
    first = lax.full(x.shape[1:], dtypes.identity(op, x.dtype), x.dtype)
    return lax.moveaxis(control.scan(step, [first], [x], x.shape[0], reverse)[1][0], 0, axis)


def hamming(a: Tensor, b: Tensor) -> Tensor:
    def signs(words: Tensor) -> Tensor:
        masks = Tensor.of(2 ** np.arange(WORD_BITS), "int64")
        bits = lax.select(lax.eq(lax.and_(lax.expand_dims(words, 4), masks), 0), Tensor.of(1.0), -1)
        return lax.reshape(bits, (*words.shape[:2], length))

    length = math.prod(a.shape[2:]) * WORD_BITS
    dots = lax.matmul(signs(a), lax.moveaxis(signs(lax.moveaxis(b, 3, 1)), 1, 2))
    return lax.mul(lax.sub(length, dots), 0.5)


def conv_kernel_gradient(
    x: Tensor, cotangent: Tensor, *, shape: Shape, padding: Padding, **geometry: Any
) -> Tensor:
    *window, channels, filters = shape
    groups, taps, rows = x.shape[-1] // channels, math.prod(window), math.prod(cotangent.shape[:-1])
    windows = bind("unfold", lax.pad(x, [(0, 0), *padding, (0, 0)]), window=tuple(window), **geometry)
    left = lax.transpose(lax.reshape(windows, (rows, taps, groups, channels)), (2, 1, 3, 0))
    right = lax.moveaxis(lax.reshape(cotangent, (rows, groups, filters // groups)), 1, 0)
    sums = lax.matmul(lax.reshape(left, (groups, taps * channels, rows)), right)
    return lax.reshape(lax.moveaxis(sums, 0, 1), shape)


def attention(
    query: Tensor, key: Tensor, value: Tensor, scale: Tensor, *extras: Tensor, pattern: Pattern
) -> Tensor:
    """The composite's own decomposition would loop over blocks of queries."""
    return unfused_attention(
        lambda rows, allowed: dot_scores(key, scale, rows, allowed), query, value, extras, pattern, False
    )[0]
