"""Comparisons, predicates, and logic on truth values and on bits."""

import math
from collections.abc import Callable
from typing import Any

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor, promote
from keras_gpubackend.src.ops.numpy.arguments import as_number, widened


def _promoting(op: str) -> Callable[[Any, Any], Tensor]:
    return lambda x1, x2: bind(op, *promote(x1, x2))


equal, not_equal, less, less_equal = map(_promoting, ("eq", "ne", "lt", "le"))


def greater(x1: Any, x2: Any) -> Tensor:
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any) -> Tensor:
    return less_equal(x2, x1)


def _logical(op: str) -> Callable[[Any, Any], Tensor]:
    return lambda x1, x2: bind(op, convert_to_tensor(x1, "bool"), convert_to_tensor(x2, "bool"))


logical_and, logical_or, logical_xor = map(_logical, ("and", "or", "xor"))


def logical_not(x: Any) -> Tensor:
    return bind("not", convert_to_tensor(x, "bool"))


bitwise_and, bitwise_or, bitwise_xor = map(_promoting, ("and", "or", "xor"))


def bitwise_invert(x: Any) -> Tensor:
    return bind("not", convert_to_tensor(x))


def left_shift(x: Any, y: Any) -> Tensor:
    return lax.shift_left(*map(as_number, promote(x, y)))


def right_shift(x: Any, y: Any) -> Tensor:
    return lax.shift_right(*map(as_number, promote(x, y)))


bitwise_not, bitwise_left_shift, bitwise_right_shift = bitwise_invert, left_shift, right_shift


def _as_float(x: Any) -> Tensor:
    """Return `x` in a type that keeps its signs, infinities and NaN."""
    return widened(convert_to_tensor(x))


def isnan(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return bind("ne", x, x)


def isfinite(x: Any) -> Tensor:
    return lax.lt(lax.abs(_as_float(x)), math.inf)


def isinf(x: Any) -> Tensor:
    return lax.eq(lax.abs(_as_float(x)), math.inf)


def isposinf(x: Any) -> Tensor:
    return lax.eq(_as_float(x), math.inf)


def isneginf(x: Any) -> Tensor:
    return lax.eq(_as_float(x), -math.inf)


def isreal(x: Any) -> Tensor:
    return lax.full(convert_to_tensor(x).shape, True, "bool")


def signbit(x: Any) -> Tensor:
    x = _as_float(x)
    return lax.lt(lax.bitcast(x, x.dtype.replace("float", "int")), 0)


def isclose(x1: Any, x2: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    x1, x2 = promote(x1, x2)
    a, b = widened(x1), widened(x2)
    tolerance = lax.add(
        convert_to_tensor(atol, b.dtype), lax.mul(convert_to_tensor(rtol, b.dtype), lax.abs(b))
    )
    if x1.dtype in dtypes.INTEGERS:  # Above 2**24, neighbouring integers round to the same float32.
        word = "uint64" if x1.dtype in dtypes.TYPES_64_BIT else "uint32"
        gap = widened(lax.sub(*(lax.cast(f(x1, x2), word) for f in (lax.maximum, lax.minimum))))
    else:
        gap = lax.abs(lax.sub(a, b))
    close = lax.or_(lax.eq(x1, x2), lax.and_(lax.le(gap, tolerance), isfinite(b)))
    return lax.or_(close, lax.and_(isnan(a), isnan(b))) if equal_nan else close
