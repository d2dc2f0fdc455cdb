"""Each architecture in `keras.applications` gives JAX's output and gradients from the same weights.

Among a million units, one often lies within rounding of a ReLU's kink or of a tie in a max pool. The two
backends may then take different sides, both rightly, and every gradient before it changes by about a percent.
So gradients are compared on the first batch where that has not happened. A fault would spoil every batch.
"""

import inspect
import math
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from tests.support.jax_process import on_jax

# The smallest model of each architecture, and the side of the smallest image that it takes.
SIDES = {
    "VGG16": 32,
    "MobileNet": 32,
    "MobileNetV2": 32,
    "MobileNetV3Small": 32,
    "ResNet50": 32,
    "ResNet50V2": 32,
    "ConvNeXtTiny": 32,
    "Xception": 71,
    "EfficientNetB0": 32,
    "EfficientNetV2B0": 32,
    "InceptionV3": 75,
    "DenseNet121": 32,
    "NASNetMobile": 32,
    "InceptionResNetV2": 75,
}
IN_EVERY_RUN = "MobileNet"
BATCHES, CLASSES = 12, 10


def seeded(name, **changes):
    """Return the model with He's random weights, batches of two images, and a gradient for the logits."""
    rng, add_weight = np.random.default_rng(0), keras.Layer.add_weight

    def add_seeded_weight(layer, *, shape, name="unnamed", **options):
        noise = rng.standard_normal(shape, dtype="float32")
        if "kernel" in name:
            is_depthwise = "depthwise" in name or isinstance(layer, keras.layers.DepthwiseConv2D)
            values = noise * math.sqrt(2 / math.prod(shape[: -2 if is_depthwise else -1]))
        else:
            values = noise / 10 + (name == "gamma" or "variance" in name)
        options["initializer"] = lambda shape, dtype: ops.convert_to_tensor(values, dtype)
        return add_weight(layer, name=name, shape=shape, **options)

    build, shape = getattr(keras.applications, name), (SIDES[name], SIDES[name], 3)
    with mock.patch.object(keras.Layer, "add_weight", add_seeded_weight):
        model = build(
            weights=None, classes=CLASSES, classifier_activation=None, **{"input_shape": shape} | changes
        )
    images = inspect.getmodule(build).preprocess_input(255 * rng.random((2 * BATCHES, *shape), "float32"))
    return model, np.split(images.copy(), BATCHES), rng.standard_normal((2, CLASSES), dtype="float32")


def calibrate(model, images):
    """Scale each normalisation to its input. Else the signal dies out, and any two backends would agree."""
    call = keras.layers.BatchNormalization.call

    def calibrating(layer, inputs, **options):
        layer.moving_variance.assign(layer.moving_variance * ops.mean(ops.square(inputs)))
        return call(layer, inputs, **options)

    with keras.device("reference"), mock.patch.object(keras.layers.BatchNormalization, "call", calibrating):
        model(images)


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def results_on_jax(name, fixed, image_gradients):
    """Return the errors of `image_gradients` up to the first that agrees, and that batch's results."""
    import jax

    model, batches, upstream = seeded(name)

    @jax.jit
    def results(images, weights, fixed):
        logits, pullback = jax.vjp(lambda x, w: model.stateless_call(w, fixed, x)[0], images, weights)
        return jax.tree.leaves([logits, pullback(upstream)])

    errors = []
    for images, gradient in zip(batches, image_gradients):
        found = [np.asarray(x) for x in results(images, [x.value for x in model.trainable_variables], fixed)]
        errors.append(error(gradient, found[1]))
        if errors[-1] < 1e-4:
            break
    return errors, found


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != IN_EVERY_RUN)) for name in SIDES]
)
def test_the_logits_and_each_gradient_are_those_of_jax(device, name):
    model, batches, upstream = seeded(name)
    calibrate(model, batches[0])

    @keras_gpubackend.jit
    def results(images):
        with keras_gpubackend.GradientTape() as tape:
            tape.watch(images)
            logits = model(images)
            loss = ops.sum(logits * upstream)
        return [logits, *tape.gradient(loss, [images, *model.trainable_variables])]

    fixed = [x.numpy() for x in model.non_trainable_variables]
    tried, expected = on_jax(results_on_jax, name, fixed, [np.asarray(results(x)[1]) for x in batches])
    errors = [error(*pair) for pair in zip(results(batches[len(tried) - 1]), expected, strict=True)]
    contrast = error(*expected[0])
    print(f"{name}: logits {errors[0]:.1e}, gradients {max(errors[1:]):.1e}, contrast {contrast:.1e}")
    print("The images' gradient, by batch:", *(f"{e:.1e}" for e in tried))
    names = ["logits", "images", *(weight.path for weight in model.trainable_variables)]
    assert {name: e for name, e in zip(names, errors) if not e < 1e-3} == {}
    assert max(tried) < 0.1, "that is more than a kink explains"
    assert contrast > 1e-2, "the two images give much the same logits, so little was compared"
