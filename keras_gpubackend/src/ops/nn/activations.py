"""Elementwise activations.

A derivative is computed from the output where that is possible. The next layer keeps the output for its own
gradient anyway, so the input never has to reach memory.
"""

import math
from collections.abc import Callable
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.src.convert import convert_to_tensor, floating, promote
from keras_gpubackend.src.ops.nn.common import clip, wide
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients

Formula = Callable[[Tensor], Tensor]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_GELU_SATURATED = 15.0  # Beyond this the float32 derivative is exactly 0 or 1, and x**3 could overflow.


def _activation(
    x: Any, value: Formula, *, from_input: Formula | None = None, from_output: Formula | None = None
) -> Tensor:
    """Apply `value` in float32 or wider. If no derivative is given, autodiff finds it."""
    x = floating(x)
    y = lax.cast(value(wide(x)), x.dtype)
    if derivative := from_input or from_output:
        return with_rule(y, [x], _chain_rule, derivative=derivative, at_output=derivative is from_output)
    return y


def _chain_rule(cotangent: Tensor, y: Tensor, x: Tensor, derivative: Formula, at_output: bool) -> Gradients:
    return [lax.cast(wide(cotangent) * derivative(wide(y if at_output else x)), x.dtype)]


def _keeps_sign(factor: Any) -> bool:
    """Say whether the output's sign tells the input's, when negative inputs are scaled by `factor`."""
    return isinstance(factor, int | float) and factor > 0


def _parameter(value: Any, like: Tensor) -> Tensor:
    return convert_to_tensor(value, like.dtype)


def relu(x: Any) -> Tensor:
    x, zero = promote(x, 0)
    return with_rule(lax.maximum(x, zero), [x], _relu_rule)


def _relu_rule(cotangent: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return [lax.select(lax.gt(y, 0), cotangent, 0)]


def relu6(x: Any) -> Tensor:
    x = floating(x)
    return with_rule(clip(x, 0, 6), [x], _relu6_rule)


def _relu6_rule(cotangent: Tensor, y: Tensor, x: Tensor) -> Gradients:
    return [lax.select(lax.and_(lax.gt(y, 0), lax.lt(y, 6)), cotangent, 0)]


def leaky_relu(x: Any, negative_slope: Any = 0.2) -> Tensor:
    def derivative(y: Tensor) -> Tensor:
        return lax.select(lax.ge(y, 0), 1, _parameter(negative_slope, y))

    return _activation(
        x,
        lambda x: labelled(
            lax.select(lax.ge(x, 0), x, x * _parameter(negative_slope, x)),
            "leaky_relu",
            x,
            alpha=negative_slope,
        ),
        from_output=derivative if _keeps_sign(negative_slope) else None,
    )


def sigmoid(x: Any) -> Tensor:
    return lax.logistic(floating(x))


def tanh(x: Any) -> Tensor:
    return lax.tanh(floating(x))


def tanh_shrink(x: Any) -> Tensor:
    return _activation(x, lambda x: x - lax.tanh(x))


def softplus(x: Any) -> Tensor:
    return _activation(
        x,
        lambda x: labelled(lax.maximum(x, 0) + lax.log1p(lax.exp(-lax.abs(x))), "softplus", x),
        from_output=lambda y: -lax.expm1(-y),
    )


def log_sigmoid(x: Any) -> Tensor:
    return -softplus(-floating(x))


def softsign(x: Any) -> Tensor:
    def derivative(x: Tensor) -> Tensor:
        root = 1 / (lax.abs(x) + 1)
        return root * root

    return _activation(x, lambda x: x / (lax.abs(x) + 1), from_input=derivative)


def squareplus(x: Any, b: Any = 4) -> Tensor:
    return _activation(x, lambda x: (x + lax.sqrt(x * x + _parameter(b, x))) * 0.5)


def sparse_plus(x: Any) -> Tensor:
    def value(x: Tensor) -> Tensor:
        return lax.select(lax.le(x, -1), 0, lax.select(lax.ge(x, 1), x, (x + 1) * (x + 1) * 0.25))

    return _activation(x, value, from_input=sparse_sigmoid)


def sparse_sigmoid(x: Any) -> Tensor:
    return _activation(x, lambda x: clip(x + 1, 0, 2) * 0.5)


def silu(x: Any) -> Tensor:
    def derivative(x: Tensor) -> Tensor:
        gate = lax.logistic(x)
        return gate * (1 + x * (1 - gate))

    return _activation(x, lambda x: x * lax.logistic(x), from_input=derivative)


def hard_sigmoid(x: Any) -> Tensor:
    return _activation(x, lambda x: labelled(relu6(x + 3) * (1 / 6), "hard_sigmoid", x))


def hard_silu(x: Any) -> Tensor:
    def derivative(x: Tensor) -> Tensor:
        return lax.select(lax.le(x, -3), 0, lax.select(lax.ge(x, 3), 1, x * (1 / 3) + 0.5))

    return _activation(x, lambda x: labelled(x * hard_sigmoid(x), "hard_silu", x), from_input=derivative)


def hard_tanh(x: Any) -> Tensor:
    x, _ = promote(x, 1)
    return lax.select(lax.gt(x, 1), 1, lax.select(x < -1, -1, x))


def _exponential_unit(x: Any, alpha: Any, scale: float = 1.0) -> Tensor:
    def value(x: Tensor) -> Tensor:
        positive = lax.gt(x, 0)
        y = lax.select(positive, x, lax.expm1(lax.select(positive, 0, x)) * _parameter(alpha, x))
        y = labelled(y, "elu", x, alpha=alpha)
        return y if scale == 1 else y * scale

    def derivative(y: Tensor) -> Tensor:
        return lax.select(lax.gt(y, 0), scale, y + scale * alpha)

    return _activation(x, value, from_output=derivative if _keeps_sign(alpha) else None)


def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    return _exponential_unit(x, alpha)


def selu(x: Any) -> Tensor:
    return _exponential_unit(x, _SELU_ALPHA, _SELU_SCALE)


def celu(x: Any, alpha: Any = 1.0) -> Tensor:
    def value(x: Tensor) -> Tensor:
        positive, width = lax.gt(x, 0), _parameter(alpha, x)
        return lax.select(positive, x, lax.expm1(lax.select(positive, 0, x) / width) * width)

    return _activation(x, value)


def gelu(x: Any, approximate: bool = True) -> Tensor:
    def gate(x: Tensor) -> Tensor:
        if approximate:  # The usual (1 + tanh(u)) / 2 as logistic(2 u), which does not cancel for negative u.
            return lax.logistic(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
        return lax.erf(x * math.sqrt(0.5)) * 0.5 + 0.5

    def derivative(x: Tensor) -> Tensor:
        x = clip(x, -_GELU_SATURATED, _GELU_SATURATED)
        cdf = gate(x)
        if approximate:
            return cdf + x * cdf * (1 - cdf) * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)
        return cdf + x * lax.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))

    return _activation(
        x, lambda x: labelled(x * gate(x), "gelu", x, approximate=approximate), from_input=derivative
    )


def glu(x: Any, axis: int = -1) -> Tensor:
    x = floating(x)
    size = x.shape[lax.axis_of(axis, x.ndim)]
    if size % 2:
        raise ValueError(f"[glu] The axis size must be divisible by 2, but axis {axis} of {x.shape} is odd.")
    half = size // 2
    return lax.slice_axis(x, axis, 0, half) * lax.logistic(lax.slice_axis(x, axis, half, half))


def soft_shrink(x: Any, threshold: Any = 0.5) -> Tensor:
    x, threshold = promote(floating(x), threshold)
    return lax.select(x > threshold, x - threshold, lax.select(x < -threshold, x + threshold, 0))


def hard_shrink(x: Any, threshold: Any = 0.5) -> Tensor:
    x = floating(x)
    return lax.select(lax.abs(x) > threshold, x, 0)


def threshold(x: Any, threshold: Any, default_value: Any) -> Tensor:
    x = convert_to_tensor(x)
    return lax.select(x > threshold, *promote(x, default_value))
