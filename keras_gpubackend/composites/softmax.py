"""Softmax and log-softmax. Both subtract the maximum first, so that `exp` cannot overflow."""

from keras_gpubackend.composites.registry import along_axes
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients


def softmax(x: Tensor, axes: Shape) -> Tensor:
    return with_rule(_softmax(x, axes=axes)[0], [x], _softmax_rule, axes=axes)


def log_softmax(x: Tensor, axes: Shape) -> Tensor:
    return with_rule(_log_softmax(x, axes=axes)[0], [x], _log_softmax_rule, axes=axes)


def peak(x: Tensor, axes: Shape) -> Tensor:
    """Return the maximum along `axes`, which stay, with no gradient; 0 where there are no elements."""
    if not all(x.shape[axis] for axis in axes):
        return lax.sum(x, axes, keepdims=True)
    return lax.reduce("max", lax.stop_gradient(x), axes, keepdims=True)


def below_peak(x: Tensor, axes: Shape) -> Tensor:
    """Return `x` in float32, less its maximum, so that `exp` cannot overflow."""
    x = lax.at_least_float32(x)
    return x - peak(x, axes)


@along_axes()
def _softmax(x: Tensor, *, axes: Shape) -> list[Tensor]:
    weights = lax.exp(below_peak(x, axes))
    return [lax.cast(weights * (1 / lax.sum(weights, axes, keepdims=True)), x.dtype)]


def _softmax_rule(upstream: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Gradients:
    upstream, y = lax.at_least_float32(upstream), lax.at_least_float32(y)
    return [lax.cast(y * (upstream - lax.sum(upstream * y, axes, keepdims=True)), x.dtype)]


@along_axes()
def _log_softmax(x: Tensor, *, axes: Shape) -> list[Tensor]:
    shifted = below_peak(x, axes)
    return [lax.cast(shifted - lax.log(lax.sum(lax.exp(shifted), axes, keepdims=True)), x.dtype)]


def _log_softmax_rule(upstream: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Gradients:
    upstream = lax.at_least_float32(upstream)
    return [
        lax.cast(
            upstream - lax.exp(lax.at_least_float32(y)) * lax.sum(upstream, axes, keepdims=True), x.dtype
        )
    ]
