"""Cross-entropies, one-hot and multi-hot encodings, and PSNR."""

import math
from typing import Any

from keras.src.backend.config import epsilon, floatx

from keras_gpubackend.composites.softmax import row_max
from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import as_indices, cast, convert_to_tensor, floating, promote
from keras_gpubackend.src.ops.nn.activations import softplus
from keras_gpubackend.src.ops.nn.common import clip, is_position, wide
from keras_gpubackend.src.ops.nn.probabilities import log_softmax


def _is_class(x: Tensor, num_classes: int, axis: int) -> Tensor:
    return is_position(wide(x) if x.dtype in dtypes.FLOATS else as_indices(x), num_classes, axis)


def one_hot(x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False) -> Tensor:
    return cast(_is_class(convert_to_tensor(x), num_classes, axis), dtype or floatx())


def multi_hot(x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False) -> Tensor:
    x = as_indices(x)
    if x.ndim in (1, 2) and axis in (-1, x.ndim):  # A scatter avoids a one-hot vector for each index.
        rows = x if x.ndim == 2 else lax.expand_dims(x, 0)
        zeros = lax.full((rows.shape[0], num_classes, 1), 0, "int32")
        marked = bind("scatter", zeros, rows, lax.full((*rows.shape, 1), 1, "int32"), op="set")
        return cast(lax.reshape(marked, (*x.shape[:-1], num_classes)), dtype or floatx())
    encoded = _is_class(x, num_classes, axis)
    return cast(lax.reduce("max", encoded, 1 if x.ndim > 1 else 0), dtype or floatx())


def _check_same_shape(target: Tensor, output: Tensor) -> None:
    if target.shape != output.shape:
        raise ValueError(
            "Arguments `target` and `output` must have the same shape, "
            f"got {target.shape} and {output.shape}."
        )


def _check_class_axis(output: Tensor) -> None:
    if not output.ndim:
        raise ValueError("Argument `output` must be at least rank 1, with an axis of classes; got a scalar.")


def _clip_by_epsilon(probabilities: Tensor) -> Tensor:
    return clip(probabilities, epsilon(), 1 - epsilon())


def categorical_crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Tensor:
    target, output = promote(target, floating(output))
    _check_same_shape(target, output)
    _check_class_axis(output)
    scores = wide(output)
    if from_logits:
        logs = log_softmax(scores, axis)
    else:
        logs = lax.log(_clip_by_epsilon(scores / lax.sum(scores, axis, keepdims=True)))
    return lax.cast(-lax.sum(wide(target) * logs, axis), output.dtype)


def sparse_categorical_crossentropy(
    target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    """A label outside the classes gives a loss of NaN."""
    labels, scores = as_indices(target), wide(convert_to_tensor(output))
    _check_class_axis(scores)
    axis = lax.axis_of(axis, scores.ndim)
    classes, shape = scores.shape[axis], lax.replaced(scores.shape, axis)
    if labels.shape not in (shape, (*shape, 1), lax.replaced(scores.shape, axis, 1)):
        raise ValueError(
            "Arguments `target` and `output` must have the same shape up until the last dimension, which "
            f"holds the classes; got {labels.shape} and {scores.shape}. "
            "For one-hot targets, use categorical_crossentropy."
        )
    labels = lax.reshape(labels, shape)

    def at_label(values: Tensor) -> Tensor:
        return lax.sum(lax.select(is_position(labels, classes, axis), values, 0), axis)

    if from_logits:
        # The label's score is picked before the maximum is subtracted, so the two reductions are independent.
        top = row_max(scores, (axis,))
        loss = lax.log(lax.sum(lax.exp(scores - top), axis)) - (at_label(scores) - lax.reshape(top, shape))
    else:
        loss = -lax.log(_clip_by_epsilon(at_label(scores) / lax.sum(scores, axis)))
    return lax.select(lax.and_(lax.ge(labels, 0), lax.lt(labels, classes)), loss, math.nan)


def binary_crossentropy(target: Any, output: Any, from_logits: bool = False) -> Tensor:
    output = floating(output)
    target = cast(target, dtypes.working_float(output.dtype))
    _check_same_shape(target, output)
    scores = wide(output)
    if from_logits:
        if_true, if_false = softplus(-scores), softplus(scores)
    else:
        scores = _clip_by_epsilon(scores)
        if_true, if_false = -lax.log(scores), -lax.log(1 - scores)
    return lax.cast(target * if_true + (1 - target) * if_false, output.dtype)


def psnr(x1: Any, x2: Any, max_val: Any) -> Tensor:
    x1, x2 = promote(x1, x2, also=float)
    if x1.shape != x2.shape:
        raise ValueError(f"[psnr] Input shapes {x1.shape} and {x2.shape} must match.")
    error = wide(x1) - wide(x2)
    log_ratio = 2 * lax.log(cast(max_val, error.dtype)) - lax.log(lax.sum(error * error) / error.size)
    return lax.cast(log_ratio * (10 / math.log(10)), x1.dtype)
