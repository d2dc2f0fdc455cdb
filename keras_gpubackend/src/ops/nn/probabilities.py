"""Softmax, log-softmax and sparsemax, which turn scores into probabilities along an axis."""

from typing import Any

from keras_gpubackend.composites import softmax as composite
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import floating
from keras_gpubackend.src.ops.nn.common import Axes, axes_of, wide
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    x = floating(x)
    return composite.softmax(x, axes_of(axis, x.ndim))


def log_softmax(x: Any, axis: Axes = -1) -> Tensor:
    x = floating(x)
    return composite.log_softmax(x, axes_of(axis, x.ndim))


def sparsemax(x: Any, axis: int = -1) -> Tensor:
    """Project onto the simplex: return max(x - tau, 0), with the threshold tau that makes it sum to 1."""
    x = floating(x)
    scores = composite.minus_max(x, axes_of(axis, x.ndim))
    descending = lax.take_along_axis(scores, lax.argsort(-scores, axis), axis)
    counts = wide(lax.iota(x.shape[axis], axis, x.ndim)) + 1
    # The threshold that the k best scores would need rises with k until the support is complete, then falls.
    thresholds = (lax.cumulate("sum", descending, axis) - 1) / counts
    tau = lax.reduce("max", thresholds, axis, keepdims=True)
    return with_rule(lax.cast(lax.maximum(scores - tau, 0), x.dtype), [x], _sparsemax_rule, axis=axis)


def _sparsemax_rule(d_y: Tensor, y: Tensor, x: Tensor, axis: int) -> Gradients:
    support = lax.gt(y, 0)
    d_y = lax.select(support, wide(d_y), 0)
    mean = lax.sum(d_y, axis, keepdims=True) / lax.sum(wide(support), axis, keepdims=True)
    return [lax.cast(lax.select(support, d_y - mean, 0), x.dtype)]
