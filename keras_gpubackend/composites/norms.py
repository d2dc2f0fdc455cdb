"""Layer and RMS normalization without their learned scales, and the moments that they use."""

import math

from keras_gpubackend.composites.registry import along_axes
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients


def layer_norm(x: Tensor, axes: Shape, epsilon: float) -> Tensor:
    y, inv_std = _standardize(x, axes=axes, epsilon=epsilon)
    return with_rule(y, [x, inv_std], _standardized_rule, axes=axes)


def rms_norm(x: Tensor, axes: Shape, epsilon: float) -> Tensor:
    y, inv_rms = _unit_rms(x, axes=axes, epsilon=epsilon)
    return with_rule(y, [x, inv_rms], _unit_rms_rule, axes=axes)


def count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Tensor, axes: Shape) -> Tensor:
    return lax.div(lax.sum(x, axes, keepdims=True), count(x, axes))


def moments(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance. It takes two passes, as E[x^2] - E[x]^2 cancels for a large mean."""
    mean = _mean(x, axes)
    centered = x - mean
    return mean, with_rule(_mean(centered * centered, axes), [x, mean], _variance_rule, axes=axes)


def _variance_rule(d_y: Tensor, variance: Tensor, x: Tensor, mean: Tensor, axes: Shape) -> Gradients:
    # The gradient through the mean is a multiple of the sum of the centered values, which is zero.
    return [(x - mean) * lax.div(d_y * 2, count(x, axes)), None]


@along_axes(results=2)
def _standardize(x: Tensor, *, axes: Shape, epsilon: float) -> list[Tensor]:
    mean, variance = moments(x, axes)
    inv_std = lax.rsqrt(variance + epsilon)
    return [(x - mean) * inv_std, inv_std]


def _standardized_rule(d_y: Tensor, y: Tensor, x: Tensor, inv_std: Tensor, axes: Shape) -> Gradients:
    return [(d_y - _mean(d_y, axes) - y * _mean(d_y * y, axes)) * inv_std, None]


@along_axes(results=2)
def _unit_rms(x: Tensor, *, axes: Shape, epsilon: float) -> list[Tensor]:
    inv_rms = lax.rsqrt(_mean(x * x, axes) + epsilon)
    return [x * inv_rms, inv_rms]


def _unit_rms_rule(d_y: Tensor, y: Tensor, x: Tensor, inv_rms: Tensor, axes: Shape) -> Gradients:
    return [(d_y - y * _mean(d_y * y, axes)) * inv_rms, None]
