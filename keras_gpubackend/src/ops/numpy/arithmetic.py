"""Elementwise arithmetic and rounding."""

import builtins
from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import Dim, dtypes
from keras_gpubackend.src.convert import as_indices, convert_to_tensor, floating, promote
from keras_gpubackend.src.ops.numpy.arguments import as_number, float_op, widened

# Rounding errors add up along a chain of multiplications, so past this exponent `pow` is more accurate.
_MAX_MULTIPLIED_POWER = 64


def add(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return bind("or" if a.dtype == "bool" else "add", a, b)


def subtract(x1: Any, x2: Any) -> Tensor:
    return bind("sub", *promote(x1, x2))


def multiply(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    return bind("and" if a.dtype == "bool" else "mul", a, b)


def divide(x1: Any, x2: Any) -> Tensor:
    return bind("div", *promote(x1, x2, also=float))


true_divide = divide


def divide_no_nan(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2, also=float)
    by_zero = lax.eq(b, 0)
    return lax.select(by_zero, 0, lax.div(a, lax.select(by_zero, 1, b)))  # The gradient stays finite too.


def reciprocal(x: Any) -> Tensor:
    return lax.div(1, floating(x))


def negative(x: Any) -> Tensor:
    return bind("neg", convert_to_tensor(x))


def absolute(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return bind("identity" if x.dtype == "bool" else "abs", x)


abs = absolute


def sign(x: Any) -> Tensor:
    x = lax.stop_gradient(convert_to_tensor(x))
    if x.dtype not in dtypes.FLOATS + dtypes.SIGNED:
        return lax.minimum(x, 1)
    return lax.select(lax.gt(x, 0), 1, lax.select(lax.lt(x, 0), -1, x))  # Zeros and NaN are their own sign.


def heaviside(x1: Any, x2: Any) -> Tensor:
    x, at_zero = promote(x1, x2, also=float)
    return lax.select(lax.eq(x, 0), at_zero, lax.maximum(sign(x), 0))


def square(x: Any) -> Tensor:
    x = as_number(convert_to_tensor(x))
    return bind("mul", x, x)


def maximum(x1: Any, x2: Any) -> Tensor:
    return bind("max", *promote(x1, x2))


def minimum(x1: Any, x2: Any) -> Tensor:
    return bind("min", *promote(x1, x2))


def clip(x: Any, x_min: Any, x_max: Any) -> Tensor:
    x = as_number(convert_to_tensor(x))
    x = lax.identity(x) if x_min is None else maximum(x, x_min)
    return x if x_max is None else minimum(x, x_max)


def fmod(x1: Any, x2: Any) -> Tensor:
    return lax.rem(*map(as_number, promote(x1, x2)))


def _truncated_remainder(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return C's remainder, and a mask of where Python's remainder is that plus the divisor."""
    remainder = lax.rem(a, b)
    return remainder, lax.and_(lax.ne(remainder, 0), lax.xor(lax.lt(remainder, 0), lax.lt(b, 0)))


def mod(x1: Any, x2: Any) -> Tensor:
    a, b = map(as_number, promote(x1, x2))
    remainder, needs_floor = _truncated_remainder(a, b)
    return lax.select(needs_floor, lax.add(remainder, b), remainder)


def floor_divide(x1: Any, x2: Any) -> Tensor:
    a, b = map(as_number, promote(x1, x2))
    remainder, needs_floor = _truncated_remainder(a, b)
    quotient = lax.div(a, b)
    if a.dtype in dtypes.FLOATS:  # floor(a / b) would be one too high where a / b rounds up to an integer.
        exact = lax.cast(lax.round(lax.div(widened(lax.sub(a, remainder)), widened(b))), a.dtype)
        quotient = lax.stop_gradient(lax.select(lax.eq(b, 0), quotient, exact))
    return lax.sub(quotient, lax.cast(needs_floor, a.dtype))


def lcm(x1: Any, x2: Any) -> Tensor:
    from keras.src.ops.numpy import gcd  # Keras's ops are imported after the backend.

    a, b = map(absolute, promote(x1, x2))
    return lax.mul(a, lax.div(b, gcd(a, b)))


def power(x1: Any, x2: Any) -> Tensor:
    base, exponent = map(as_number, promote(x1, x2))
    is_float = base.dtype in dtypes.FLOATS
    is_literal = isinstance(x2, int | float) and not isinstance(x2, Dim)
    if is_literal and x2 % 1 == 0 and (builtins.abs(x2) <= _MAX_MULTIPLIED_POWER if is_float else x2 >= 0):
        return _literal_power(base, int(x2))
    return lax.pow(base, exponent) if is_float else _integer_power(base, exponent)


def _literal_power(x: Tensor, n: int) -> Tensor:
    if n < 0:
        return _literal_power(lax.div(1, x), -n)
    if n < 2:
        return lax.identity(x) if n else lax.full(x.shape, 1, x.dtype)
    half = _literal_power(x, n // 2) if n > 3 else x
    even = lax.mul(half, half)
    return lax.mul(even, x) if n % 2 else even


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Square and multiply. Six bits of the exponent suffice: with more, only 0 and ±1 do not overflow."""
    result = lax.cast(lax.or_(lax.ne(base, 0), lax.eq(exponent, 0)), base.dtype)
    for bit in range(6):
        result = lax.select(lax.ne(lax.and_(exponent, 1 << bit), 0), lax.mul(result, base), result)
        base = lax.mul(base, base)
    return result


floor, ceil = map(float_op, ("floor", "ceil"))


def trunc(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return bind("trunc" if x.dtype in dtypes.FLOATS else "identity", x)


def round(x: Any, decimals: int = 0) -> Tensor:
    x = convert_to_tensor(x)
    if x.dtype not in dtypes.FLOATS and decimals >= 0:
        return lax.identity(x)
    if decimals == 0:
        return lax.round(x)
    scale, unscale = (lax.mul, lax.div) if decimals > 0 else (lax.div, lax.mul)
    factor = 10.0 ** builtins.abs(decimals)  # This is exact, unlike its reciprocal.
    if x.dtype in ("int64", "uint64"):  # No float type holds all of their values.
        unit = 10**-decimals
        below, rest = floor_divide(x, unit), mod(x, unit)
        return (below + lax.cast(rest + lax.and_(below, 1) > unit // 2, x.dtype)) * unit  # Halves go to even.
    return lax.cast(unscale(lax.round(scale(widened(x), factor)), factor), x.dtype)


def nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    if x.dtype not in dtypes.FLOATS:
        return lax.identity(x)
    largest = float(dtypes.finfo(x.dtype).max)
    result = x
    for found, value, default in [
        (lax.ne(x, x), nan, 0.0),
        (lax.eq(x, float("inf")), posinf, largest),
        (lax.eq(x, float("-inf")), neginf, -largest),
    ]:
        result = lax.select(found, convert_to_tensor(default if value is None else value, x.dtype), result)
    return result


def power_of_two(exponent: Tensor, dtype: str) -> Tensor:
    """Build 2 ** `exponent` exactly from its bits, in float32 or float64. The result must not be denormal."""
    layout, exponent = np.finfo(dtype), lax.cast(exponent, dtype.replace("float", "int"))
    return lax.bitcast(lax.shift_left(lax.add(exponent, layout.maxexp - 1), layout.nmant), dtype)


def ldexp(x1: Any, x2: Any) -> Tensor:
    x, exponent = floating(x1), convert_to_tensor(x2)
    if exponent.dtype not in dtypes.INTEGERS:
        raise TypeError(f"[ldexp] The exponent must be an integer type, got {exponent.dtype}. Cast it.")
    result, left = widened(x), as_indices(exponent)
    highest = np.finfo(result.dtype).maxexp - 1
    for _ in range(3):  # It takes three factors to get from the smallest denormal to the largest number.
        step = lax.minimum(lax.maximum(left, 1 - highest), highest)
        result = lax.mul(result, power_of_two(step, result.dtype))
        left = lax.sub(left, step)
    return lax.cast(result, x.dtype)


def nextafter(x1: Any, x2: Any) -> Tensor:
    """Work on the bits, since a device may flush denormals to zero."""
    x, target = map(lax.stop_gradient, promote(x1, x2, also=float))
    width = 8 * dtypes.NUMPY[x.dtype].itemsize
    sign_bit = 1 << (width - 1)
    bits, target_bits = (lax.bitcast(y, f"uint{width}") for y in (x, target))
    size, target_size = lax.and_(bits, sign_bit - 1), lax.and_(target_bits, sign_bit - 1)
    grows = lax.and_(lax.lt(lax.xor(bits, target_bits), sign_bit), lax.lt(size, target_size))
    stepped = lax.select(grows, lax.add(bits, 1), lax.sub(bits, 1))
    least = lax.or_(lax.and_(target_bits, sign_bit), 1)
    result = lax.select(lax.eq(size, 0), least, stepped)
    are_equal = lax.or_(lax.eq(bits, target_bits), lax.eq(lax.or_(size, target_size), 0))
    result = lax.select(lax.or_(are_equal, lax.ne(target, target)), target_bits, result)
    return lax.bitcast(lax.select(lax.ne(x, x), bits, result), x.dtype)


def copy(x: Any) -> Tensor:
    return lax.identity(convert_to_tensor(x))


real = conjugate = conj = copy  # There are no complex tensors.


def imag(x: Any) -> Tensor:
    return lax.zeros_like(convert_to_tensor(x))
