"""Softmax and its kin, which turn scores into probabilities along an axis."""

from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape
from keras_gpubackend.src.convert import floating
from keras_gpubackend.src.ops.nn.common import Axes, Gradients, along_axes, axes_of, wide, with_rule


def peak(x: Tensor, axes: Shape) -> Tensor:
    """Return the maximum along `axes`, which stay, with no gradient; 0 where there are no elements."""
    if not all(x.shape[axis] for axis in axes):
        return lax.sum(x, axes, keepdims=True)
    return lax.reduce("max", lax.stop_gradient(x), axes, keepdims=True)


def below_peak(x: Tensor, axes: Shape) -> Tensor:
    """Return `x` in float32, less its maximum, so that `exp` cannot overflow."""
    x = wide(x)
    return x - peak(x, axes)


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    x = floating(x)
    axes = axes_of(axis, x.ndim)
    return with_rule(_softmax(x, axes=axes)[0], [x], _softmax_rule, axes=axes)


@along_axes()
def _softmax(x: Tensor, *, axes: Shape) -> list[Tensor]:
    weights = lax.exp(below_peak(x, axes))
    return [lax.cast(weights * (1 / lax.sum(weights, axes, keepdims=True)), x.dtype)]


def _softmax_rule(upstream: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Gradients:
    upstream, y = wide(upstream), wide(y)
    return [lax.cast(y * (upstream - lax.sum(upstream * y, axes, keepdims=True)), x.dtype)]


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    x = floating(x)
    axes = axes_of(axis, x.ndim)
    return with_rule(_log_softmax(x, axes=axes)[0], [x], _log_softmax_rule, axes=axes)


@along_axes()
def _log_softmax(x: Tensor, *, axes: Shape) -> list[Tensor]:
    shifted = below_peak(x, axes)
    return [lax.cast(shifted - lax.log(lax.sum(lax.exp(shifted), axes, keepdims=True)), x.dtype)]


def _log_softmax_rule(upstream: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Gradients:
    upstream = wide(upstream)
    return [lax.cast(upstream - lax.exp(wide(y)) * lax.sum(upstream, axes, keepdims=True), x.dtype)]


def sparsemax(x: Any, axis: int = -1) -> Tensor:
    """The projection onto the simplex: max(x - level, 0), at the level that makes it sum to 1."""
    x = floating(x)
    scores = below_peak(x, axes_of(axis, x.ndim))
    descending = lax.take_along_axis(scores, lax.argsort(-scores, axis), axis)
    counts = wide(lax.iota(x.shape[axis], axis, x.ndim)) + 1
    # The level that the k best scores would need rises with k until the support is complete, then falls.
    levels = (lax.cumulate("sum", descending, axis) - 1) / counts
    level = lax.reduce("max", levels, axis, keepdims=True)
    return with_rule(lax.cast(lax.maximum(scores - level, 0), x.dtype), [x], _sparsemax_rule, axis=axis)


def _sparsemax_rule(upstream: Tensor, y: Tensor, x: Tensor, axis: int) -> Gradients:
    support = lax.gt(y, 0)
    upstream = lax.select(support, wide(upstream), 0)
    mean = lax.sum(upstream, axis, keepdims=True) / lax.sum(wide(support), axis, keepdims=True)
    return [lax.cast(lax.select(support, upstream - mean, 0), x.dtype)]
