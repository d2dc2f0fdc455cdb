"""Roots, exponentials, logarithms, trigonometry, and the Bessel function."""

import math
from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.src.convert import floating, promote
from keras_gpubackend.src.ops.numpy.arguments import float_op, widened
from keras_gpubackend.src.ops.numpy.arithmetic import power_of_two

_DECADES = {"float32": range(-37, 39), "float64": range(-307, 309)}  # The n for which 10**n is normal.
# For each type: where i0 switches from its power series to its asymptotic series, and the terms of each.
_BESSEL_SERIES = {"float32": (10, 18, 8), "float64": (20, 40, 24)}


sqrt, exp, expm1, log, log1p = map(float_op, ("sqrt", "exp", "expm1", "log", "log1p"))
sin, cos, tan, arcsin, arccos, arctan = map(float_op, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(float_op, ("sinh", "cosh", "tanh"))
arcsinh, arccosh, arctanh = map(float_op, ("asinh", "acosh", "atanh"))


def arctan2(x1: Any, x2: Any) -> Tensor:
    return bind("atan2", *promote(x1, x2, also=float))


def exp2(x: Any) -> Tensor:
    return lax.pow(2, floating(x))


def log2(x: Any) -> Tensor:
    """The nearest power of two is taken out first, which makes the result exact for such a power."""
    x = floating(x)
    wide = widened(x)
    layout = np.finfo(wide.dtype)
    bits = lax.bitcast(lax.abs(lax.stop_gradient(wide) * math.sqrt(2)), f"int{layout.bits}")
    exponent = lax.shift_right(bits, layout.nmant) - (layout.maxexp - 1)
    exponent = lax.minimum(lax.maximum(exponent, layout.minexp), -layout.minexp)
    rest = wide * power_of_two(-exponent, wide.dtype)
    return lax.cast(lax.cast(exponent, wide.dtype) + lax.log(rest) * (1 / math.log(2)), x.dtype)


def log10(x: Any) -> Tensor:
    """The result is a whole number for the float that is nearest to a power of ten."""
    x = floating(x)
    y = lax.log(widened(x)) * (1 / math.log(10))
    whole = lax.round(fixed := lax.stop_gradient(y))
    decades = _DECADES[y.dtype]
    powers = Tensor.of([float(f"1e{n}") for n in decades], y.dtype)
    power = lax.take(powers, lax.cast(whole, "int32") - decades[0])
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
    # Near zero the quotient's gradient suffers cancellation, while two terms of the series are enough.
    small = lax.lt(lax.abs(angle), 2e-4 if x.dtype == "float64" else 0.03)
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
    """Use the power series near zero, and the asymptotic series beyond."""
    x = floating(x)
    size = lax.abs(widened(x))
    threshold, near_terms, far_terms = _BESSEL_SERIES[size.dtype]
    is_near = lax.le(size, threshold)
    near, far = lax.select(is_near, size, 0), lax.select(is_near, threshold, size)
    near = _series(lax.mul(near, near), [1 / (2 * k) ** 2 for k in range(1, near_terms + 1)])
    correction = _series(lax.div(1, far), [(2 * k - 1) ** 2 / (8 * k) for k in range(1, far_terms + 1)])
    root = lax.exp(lax.mul(far, 0.5))  # exp(far) would overflow before the result does.
    far = lax.mul(lax.mul(root, lax.mul(correction, lax.rsqrt(lax.mul(far, 2 * math.pi)))), root)
    return lax.cast(lax.select(is_near, near, far), x.dtype)
