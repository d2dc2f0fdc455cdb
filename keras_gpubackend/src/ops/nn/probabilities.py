"""Softmax and its kin, which turn scores into probabilities along an axis."""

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
    """The projection onto the simplex: max(x - level, 0), at the level that makes it sum to 1."""
    x = floating(x)
    scores = composite.below_peak(x, axes_of(axis, x.ndim))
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
