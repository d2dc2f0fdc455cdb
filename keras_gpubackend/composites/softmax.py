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


def row_max(x: Tensor, axes: Shape) -> Tensor:
    """Return the maximum along `axes`, with keepdims and no gradient. It is 0 if those axes are empty."""
    if not all(x.shape[axis] for axis in axes):
        return lax.sum(x, axes, keepdims=True)
    return lax.reduce("max", lax.stop_gradient(x), axes, keepdims=True)


def minus_max(x: Tensor, axes: Shape) -> Tensor:
    """Return `x` in at least float32, minus its maximum."""
    x = lax.at_least_float32(x)
    return x - row_max(x, axes)


@along_axes()
def _softmax(x: Tensor, *, axes: Shape) -> list[Tensor]:
    weights = lax.exp(minus_max(x, axes))
    return [lax.cast(weights * (1 / lax.sum(weights, axes, keepdims=True)), x.dtype)]


def _softmax_rule(d_y: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Gradients:
    d_y, y = lax.at_least_float32(d_y), lax.at_least_float32(y)
    return [lax.cast(y * (d_y - lax.sum(d_y * y, axes, keepdims=True)), x.dtype)]


@along_axes()
def _log_softmax(x: Tensor, *, axes: Shape) -> list[Tensor]:
    shifted = minus_max(x, axes)
    return [lax.cast(shifted - lax.log(lax.sum(lax.exp(shifted), axes, keepdims=True)), x.dtype)]


def _log_softmax_rule(d_y: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Gradients:
    d_y, y = lax.at_least_float32(d_y), lax.at_least_float32(y)
    return [lax.cast(d_y - lax.exp(y) * lax.sum(d_y, axes, keepdims=True), x.dtype)]
