"""Roots, exponentials, logarithms, trigonometry, and the Bessel function."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.src.convert import floating, promote
from keras_gpubackend.src.ops.numpy.arguments import widened

_LEAST_EXPONENT = -37
_POWERS_OF_TEN = np.logspace(_LEAST_EXPONENT, 38, 39 - _LEAST_EXPONENT, dtype=np.float32)  # The normal ones.


def _primitive(op: str) -> Callable[[Any], Tensor]:
    return lambda x: bind(op, floating(x))


sqrt, exp, expm1, log, log1p = map(_primitive, ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, arcsin, arccos, arctan = map(_primitive, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(_primitive, ("sinh", "cosh", "tanh"))
arcsinh, arccosh, arctanh = map(_primitive, ("asinh", "acosh", "atanh"))


def arctan2(x1: Any, x2: Any) -> Tensor:
    return bind("atan2", *promote(x1, x2, also=float))


def exp2(x: Any) -> Tensor:
    return lax.pow(2, floating(x))


def log2(x: Any) -> Tensor:
    """The nearest power of two is taken out first, which makes the result exact for such a power."""
    x = floating(x)
    bits = lax.bitcast(lax.abs(lax.stop_gradient(widened(x)) * math.sqrt(2)), "int32")
    exponent = lax.minimum(lax.maximum(lax.shift_right(bits, 23) - 127, -126), 126)
    rest = widened(x) * lax.bitcast(lax.shift_left(127 - exponent, 23), "float32")
    return lax.cast(lax.cast(exponent, "float32") + lax.log(rest) * (1 / math.log(2)), x.dtype)


def log10(x: Any) -> Tensor:
    """The result is a whole number for the float32 that is nearest to a power of ten."""
    x = floating(x)
    y = lax.log(widened(x)) * (1 / math.log(10))
    whole = lax.round(fixed := lax.stop_gradient(y))
    power = lax.take(Tensor.of(_POWERS_OF_TEN), lax.cast(whole, "int32") - _LEAST_EXPONENT)
    return lax.cast(lax.select(lax.eq(widened(x), power), whole + (y - fixed), y), x.dtype)


def _log_of_sum(x1: Any, x2: Any, log_base: float) -> Tensor:
    x1, x2 = promote(x1, x2, also=float)
    a, b = widened(x1), widened(x2)
    first = lax.ge(a, b)  # Unlike max and abs, a select leaves every derivative right where a == b.
    high, low = lax.select(first, a, b), lax.select(first, b, a)
    same_infinity = lax.and_(lax.eq(a, b), lax.eq(lax.abs(a), math.inf))
    gap = lax.select(same_infinity, 0, lax.sub(low, high))
    return lax.cast(lax.add(high, lax.div(lax.log1p(lax.exp(lax.mul(gap, log_base))), log_base)), x1.dtype)


def logaddexp(x1: Any, x2: Any) -> Tensor:
    return _log_of_sum(x1, x2, 1.0)


def logaddexp2(x1: Any, x2: Any) -> Tensor:
    return _log_of_sum(x1, x2, math.log(2))


def sinc(x: Any) -> Tensor:
    x = floating(x)
    angle = lax.mul(widened(x), math.pi)
    small = lax.lt(lax.abs(angle), 0.03)  # Here the quotient's gradient cancels, and two terms are exact.
    safe = lax.select(small, 1, angle)
    series = lax.sub(1, lax.div(lax.mul(angle, angle), 6))
    return lax.cast(lax.select(small, series, lax.div(lax.sin(safe), safe)), x.dtype)


def _series(x: Tensor, ratios: list[float]) -> Tensor:
    """Return 1 + r1 x + r1 r2 x² + ..., by Horner's rule."""
    total = Tensor.of(1, x.dtype)
    for ratio in reversed(ratios):
        total = lax.add(1, lax.mul(lax.mul(x, ratio), total))
    return total


def i0(x: Any) -> Tensor:
    """The power series up to 10 and the asymptotic one beyond, each with the terms that float32 needs."""
    x = floating(x)
    size = lax.abs(widened(x))
    is_near = lax.le(size, 10)
    near, far = lax.select(is_near, size, 0), lax.select(is_near, 10, size)
    near = _series(lax.mul(near, near), [1 / (2 * k) ** 2 for k in range(1, 19)])
    correction = _series(lax.div(1, far), [(2 * k - 1) ** 2 / (8 * k) for k in range(1, 9)])
    root = lax.exp(lax.mul(far, 0.5))  # exp(far) would overflow before the result does.
    far = lax.mul(lax.mul(root, lax.mul(correction, lax.rsqrt(lax.mul(far, 2 * math.pi)))), root)
    return lax.cast(lax.select(is_near, near, far), x.dtype)
