"""Rejection samplers.

Every element tries a fixed number of rounds at once, so the host never waits for the device. There are enough
rounds that fewer than one element in a hundred million is rejected in all, and that one gets a central value.
"""

import math
from collections.abc import Callable
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import cast, to_dtype
from keras_gpubackend.src.random.stream import Stream, float_dtype, per_element, shape_of
from keras_gpubackend.transforms.gradient import vjp, with_rule
from keras_gpubackend.transforms.rules import Gradients

_GAMMA_ROUNDS = 7  # Each accepts at least 95%.
_BINOMIAL_ROUNDS = 16  # Each accepts at least 70%.
_SMALL_MEAN = 10  # Below it a binomial's distribution function is inverted instead, ...
_SMALL_COUNTS = 36  # ... over this many counts, which leaves out less than 1e-9.


def _first_accepted(
    propose: Callable[[Tensor], tuple[Tensor, Tensor]], rounds: int, otherwise: Tensor
) -> Tensor:
    """`propose(round)` returns (values, accepted). The winner is recomputed, so that no round is stored."""
    _, accepted = propose(lax.iota(rounds, 0, 2))
    values, accepted = propose(lax.reduce("argmax", lax.cast(accepted, "int32"), 0))
    return lax.select(accepted, values, otherwise)


def _gamma(stream: Stream, size: int, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Marsaglia and Tsang's method. The sample is value * exp(exponent), which may well underflow."""
    fixed = lax.stop_gradient(alpha)
    small = lax.lt(fixed, 1)
    centre = lax.select(small, fixed + 1, fixed) - 1 / 3
    normals, uniforms = stream.fork(0), stream.fork(1)

    def propose(rounds: Tensor) -> tuple[Tensor, Tensor]:
        w = normals.for_round(rounds).normal(size) * lax.rsqrt(9 * centre)
        square = w * w
        # `rest` is log1p(w) minus its terms up to the cubic. Near zero that would cancel, so use the series.
        series = square * square * (w * (0.2 - w * (1 / 6)) - 0.25)
        rest = lax.select(lax.lt(square, 1e-3), series, lax.log1p(w) - w + square * (0.5 - w * (1 / 3)))
        accepted = lax.lt(lax.log(uniforms.for_round(rounds).open_uniform(size)), 3 * centre * rest)
        return centre * (1 + w) * (1 + w) * (1 + w), accepted

    value = lax.select(lax.ge(fixed, 0), _first_accepted(propose, _GAMMA_ROUNDS, centre), math.nan)
    exponent = lax.select(small, lax.log(stream.open_uniform(size)) / fixed, 0)
    return value, with_rule(exponent, [alpha, value], _gamma_rule)


def _gamma_rule(cotangent: Tensor, exponent: Tensor, alpha: Tensor, value: Tensor) -> Gradients:
    """Differentiate log(sample) in alpha at a fixed quantile: the implicit reparameterisation gradient.

    That is the integral of (log t - digamma(alpha)) * density(t) over either tail, divided by sample *
    density(sample). With t = sample * exp(u), it is summed over the nearer tail at exp-sinh nodes.
    """
    log_sample = lax.log(value) + exponent
    sample = value * lax.exp(exponent)
    _, pullback = vjp(lambda a: [lax.lgamma(a)], alpha)
    [digamma] = pullback([lax.full(alpha.shape, 1, "float32")])
    spacing, nodes = 1 / 12, 73
    t = (lax.cast(lax.iota(nodes, 0, 2), "float32") - nodes // 2) * spacing
    reach = 1 / (lax.abs(alpha - sample) + lax.sqrt(sample + 1e-30))
    u = lax.select(lax.lt(sample, lax.maximum(alpha, 0.05)), -reach, reach) * lax.exp(
        lax.sinh(t) * (math.pi / 2)
    )
    integrand = (log_sample - digamma + u) * lax.exp(alpha * u - sample * lax.expm1(lax.minimum(u, 40)))
    slope = lax.sum(integrand * u * lax.cosh(t), 0) * (spacing * math.pi / 2)
    return [lax.sum_to(cotangent * slope, alpha.shape), None]


def gamma(shape: Any, alpha: Any, dtype: Any = None, seed: Any = None) -> Tensor:
    shape, dtype = shape_of(shape), float_dtype("gamma", dtype)
    alpha = per_element("alpha", cast(alpha, "float32"), shape)
    value, exponent = _gamma(Stream.of(seed), math.prod(shape), alpha)
    return lax.reshape(lax.cast(value * lax.exp(exponent), dtype), shape)


def beta(shape: Any, alpha: Any, beta: Any, dtype: Any = None, seed: Any = None) -> Tensor:
    """Compute a / (a + b) for two gamma samples from their logarithms, because both may underflow."""
    shape, dtype = shape_of(shape), float_dtype("beta", dtype)
    stream, size = Stream.of(seed), math.prod(shape)
    a, a_exponent = _gamma(stream.fork(0), size, per_element("alpha", cast(alpha, "float32"), shape))
    b, b_exponent = _gamma(stream.fork(1), size, per_element("beta", cast(beta, "float32"), shape))
    return lax.reshape(lax.cast(lax.logistic(lax.log(a / b) + (a_exponent - b_exponent)), dtype), shape)


def binomial(shape: Any, counts: Any, probabilities: Any, dtype: Any = None, seed: Any = None) -> Tensor:
    shape, stream = shape_of(shape), Stream.of(seed)
    n = lax.floor(lax.stop_gradient(per_element("counts", cast(counts, "float32"), shape)))
    p = lax.stop_gradient(per_element("probabilities", cast(probabilities, "float32"), shape))
    rarer = lax.minimum(p, 1 - p)  # The rarer outcome is the one that is counted.
    few, many = (
        method(stream, math.prod(shape), n, rarer) for method in (_inversion, _transformed_rejection)
    )
    sample = lax.select(lax.lt(n * rarer, _SMALL_MEAN), few, many)
    sample = lax.select(lax.gt(p, 0.5), n - sample, sample)
    sample = lax.select(lax.and_(lax.ge(n, 0), lax.ge(rarer, 0)), sample, math.nan)
    return lax.reshape(lax.cast(sample, to_dtype(dtype)), shape)


def _inversion(stream: Stream, size: int, n: Tensor, p: Tensor) -> Tensor:
    k = lax.cast(lax.iota(_SMALL_COUNTS, 0, 2), "float32")
    # Each ratio is P(k) / P(k - 1).
    ratios = lax.select(lax.eq(k, 0), 1, lax.maximum(n - k + 1, 0) * p / (k * (1 - p)))
    cumulative = lax.cumulate("sum", lax.cumulate("prod", ratios, 0), 0)
    level = stream.uniform(size) * lax.slice_axis(cumulative, 0, _SMALL_COUNTS - 1, 1)
    return lax.sum(lax.cast(lax.lt(cumulative, level), "float32"), 0)


def _transformed_rejection(stream: Stream, size: int, n: Tensor, p: Tensor) -> Tensor:
    """Hörmann's BTRS, from "The generation of binomial random variates"; the constants are his."""
    deviation = lax.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a = 0.0248 * b + 0.01 * p - 0.0873
    height = (2.83 + 5.1 / b) * deviation
    mode = lax.floor((n + 1) * p)
    below, above = mode + 1, n - mode + 1
    places, heights = stream.fork(0), stream.fork(1)

    def propose(rounds: Tensor) -> tuple[Tensor, Tensor]:
        u = places.for_round(rounds).open_uniform(size) - 0.5
        margin = 0.5 - lax.abs(u)
        step = lax.floor((2 * a / margin + b) * u + (n * p - mode + 0.5))  # The offset from the mode.
        log_ratio = (
            step * lax.log(above * p / (below * (1 - p)))
            - _lgamma_remainder(below, step)
            - _lgamma_remainder(above, -step)
        )
        v = heights.for_round(rounds).open_uniform(size) * height / (a / (margin * margin) + b)
        inside = lax.and_(lax.gt(step, -below), lax.lt(step, above))
        return mode + step, lax.and_(inside, lax.le(lax.log(v), log_ratio))

    return _first_accepted(propose, _BINOMIAL_ROUNDS, mode)


def _lgamma_remainder(z: Tensor, step: Tensor) -> Tensor:
    """lgamma(z + step) - lgamma(z) - step * log(z) by Stirling, without the large terms that cancel."""

    def correction(z: Tensor) -> Tensor:
        square = 1 / (z * z)
        return (1 / 12 - square * (1 / 360 - square * (1 / 1260))) / z

    return (z + step - 0.5) * lax.log1p(step / z) - step + correction(z + step) - correction(z)
