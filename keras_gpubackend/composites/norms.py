"""Layer and RMS normalization without their learned scales, and the moments that they use."""

import math

from keras_gpubackend.composites.registry import along_axes
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients


def layer_norm(x: Tensor, axes: Shape, epsilon: float) -> Tensor:
    y, factor = _standardize(x, axes=axes, epsilon=epsilon)
    return with_rule(y, [x, factor], _standardized_rule, axes=axes)


def rms_norm(x: Tensor, axes: Shape, epsilon: float) -> Tensor:
    y, factor = _unit_rms(x, axes=axes, epsilon=epsilon)
    return with_rule(y, [x, factor], _unit_rms_rule, axes=axes)


def count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Tensor, axes: Shape) -> Tensor:
    return lax.div(lax.sum(x, axes, keepdims=True), count(x, axes))


def moments(x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
    """Two passes, because the mean of the squares less the squared mean cancels when the mean is large."""
    mean = _mean(x, axes)
    centered = x - mean
    return mean, with_rule(_mean(centered * centered, axes), [x, mean], _variance_rule, axes=axes)


def _variance_rule(upstream: Tensor, variance: Tensor, x: Tensor, mean: Tensor, axes: Shape) -> Gradients:
    # The mean's share is the sum of the centered values, which is zero.
    return [(x - mean) * lax.div(upstream * 2, count(x, axes)), None]


@along_axes(results=2)
def _standardize(x: Tensor, *, axes: Shape, epsilon: float) -> list[Tensor]:
    mean, variance = moments(x, axes)
    factor = lax.rsqrt(variance + epsilon)
    return [(x - mean) * factor, factor]


def _standardized_rule(upstream: Tensor, y: Tensor, x: Tensor, factor: Tensor, axes: Shape) -> Gradients:
    return [(upstream - _mean(upstream, axes) - y * _mean(upstream * y, axes)) * factor, None]


@along_axes(results=2)
def _unit_rms(x: Tensor, *, axes: Shape, epsilon: float) -> list[Tensor]:
    factor = lax.rsqrt(_mean(x * x, axes) + epsilon)
    return [x * factor, factor]


def _unit_rms_rule(upstream: Tensor, y: Tensor, x: Tensor, factor: Tensor, axes: Shape) -> Gradients:
    return [(upstream - y * _mean(upstream * y, axes)) * factor, None]
