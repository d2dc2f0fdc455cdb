"""Special functions."""

import math
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import floating, promote
from keras_gpubackend.src.ops.linalg import slogdet
from keras_gpubackend.src.ops.numpy.arguments import float_op
from keras_gpubackend.transforms.gradient import with_gradient

# The single-precision fits of M. Giles, "Approximating the erfinv function", highest power first.
_ERFINV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 2.1858087e-04),
    *(-1.25372503e-03, -4.17768164e-03, 2.46640727e-01, 1.50140941),
)
_ERFINV_TAIL = (
    *(-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03, 5.73950773e-03),
    *(-7.6224613e-03, 9.43887047e-03, 1.00167406, 2.83297682),
)

# The quadrature nodes of gammainc are evenly spaced in log u. For each type this gives (count, first, step).
# The integral beyond them is too small for the type to resolve.
_NODES = {"float32": (96, -17.0, 0.22), "float64": (340, -36.0, 0.12)}


rsqrt, erf, erfc, lgamma = map(float_op, ("rsqrt", "erf", "erfc", "lgamma"))


def logdet(x: Any) -> Tensor:
    return slogdet(x)[1]


def erfinv(x: Any) -> Tensor:
    x = floating(x)
    wide = lax.at_least_float32(x)
    p = lax.stop_gradient(wide)
    w = -lax.log((1 - p) * (1 + p))
    tail = lax.select(lax.eq(w, math.inf), math.inf, _polynomial(_ERFINV_TAIL, lax.sqrt(w) - 3))
    y = p * lax.select(lax.lt(w, 5), _polynomial(_ERFINV_CENTRE, w - 2.5), tail)
    y = _refined(y, p) if x.dtype == "float64" else y
    return lax.cast(with_gradient([y], [wide], _erfinv_gradient)[0], x.dtype)


def _refined(guess: Tensor, p: Tensor) -> Tensor:
    """Refine erfinv(p) to float64 by Newton's method. Beyond the fits' range, start at the asymptote."""
    size = lax.abs(p)
    depth = -lax.log(1 - size)
    y = lax.select(lax.gt(depth, 15), lax.sqrt(depth - lax.log(depth * math.pi) / 2), lax.abs(guess))
    for _ in range(4):
        excess = lax.select(lax.lt(size, 0.5), lax.erf(y) - size, (1 - size) - lax.erfc(y))
        y = y - excess * lax.exp(y * y) * (math.sqrt(math.pi) / 2)
    return lax.select(lax.lt(size, 1), lax.select(lax.lt(p, 0), -y, y), guess)


def _erfinv_gradient(cotangents: Any, outputs: Any, inputs: Any) -> list[Tensor | None]:
    [cotangent], [y] = cotangents, outputs
    return [cotangent * lax.exp(y * y) * (math.sqrt(math.pi) / 2)]


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    result = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def gammainc(x1: Any, x2: Any) -> Tensor:
    """The regularised lower incomplete gamma function P(x1, x2)."""
    a, x = promote(x1, x2, also=float)
    dtype, a, x = a.dtype, lax.at_least_float32(a), lax.at_least_float32(x)
    regular = lax.and_(*(lax.and_(lax.gt(v, 0), lax.lt(v, math.inf)) for v in (a, x)))
    p = _gamma_probability(lax.select(regular, a, 1), lax.select(regular, x, 1))
    # At 0 and at infinity all of the mass lies to one side of x.
    defined = lax.and_(lax.ge(lax.minimum(a, x), 0), lax.ne(a, x))
    limit = lax.select(defined, lax.cast(lax.gt(x, a), a.dtype), math.nan)
    return lax.cast(lax.select(regular, p, limit), dtype)


def _gamma_probability(a: Tensor, x: Tensor) -> Tensor:
    """Integrate the density over the tail beyond x, on the side where it falls, with t = x exp(±u).

    Unlike the usual series, a fixed quadrature rule is one reduction for any argument, and is differentiable.
    """
    lower = lax.lt(x, lax.maximum(a, 1))
    decay = lax.select(lower, lax.maximum(a - x, 0) + lax.minimum(a, lax.sqrt(a)), x - a + lax.sqrt(x))
    count, first, step = _NODES[x.dtype]
    nodes = lax.cast(lax.iota(count, 0, lower.ndim + 1), x.dtype)
    u = lax.exp(nodes * step + first) / lax.stop_gradient(decay)
    log_ratio = lax.select(lower, -u, u)
    integral = lax.sum(u * lax.exp(a * log_ratio - x * lax.expm1(log_ratio)), 0) * step
    tail = integral * lax.exp(a * lax.log(x) - x - lax.lgamma(a))
    return lax.select(lower, tail, 1 - tail)
