"""Replacements for the parts of Keras's image layers that do far more work than their results need."""

import functools
from collections.abc import Callable
from typing import Any

from keras.src.backend import config

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.src.convert import cast
from keras_gpubackend.src.ops.control import switch

Method = Callable[..., Any]


def unless_in_tf_data(original: Method, replacement: Method) -> Method:
    """Inside `tf.data` a preprocessing layer computes with TensorFlow's ops, and needs Keras's own method."""

    @functools.wraps(original)
    def method(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return (replacement if layer.backend.name == config.backend() else original)(layer, *args, **kwargs)

    return method


def histogram(layer: Any, values: Any, value_range: Any, nbins: int) -> Tensor:
    """For `Equalization`: one scatter, where Keras makes a pass over the image for each bin."""
    low, high = (cast(x, "float32") for x in value_range)
    bins = lax.cast((cast(values, "float32") - low) * (nbins - 1) / (high - low), "int32")
    bins = lax.reshape(lax.minimum(lax.maximum(bins, 0), nbins - 1), (1, bins.size))
    ones, zeros = lax.full((*bins.shape, 1), 1, "int32"), lax.full((1, nbins, 1), 0, "int32")
    return lax.reshape(bind("scatter", zeros, bins, ones, op="sum"), (nbins,))


def apply_chosen(layer: Any, images: Any, transformation: Any, training: bool = True) -> Tensor:
    """For `RandAugment`: runs only the op that was drawn, where Keras runs all eleven and selects one."""

    def apply(name: str, x: Tensor) -> Tensor:
        return cast(getattr(layer, name).transform_images(x, transformation["transforms"][name]), x.dtype)

    images = cast(images, layer.compute_dtype)
    for turn in range(layer.num_ops if training else 0):
        branches = [functools.partial(apply, name) for name in transformation["transforms"]]
        images = switch(transformation["layer_idxes"][turn], branches, images)
    return images
