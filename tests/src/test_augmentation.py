"""`RandAugment` and `Equalization` give the results of Keras's own methods, with far fewer ops."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import GradientTape, jit, stats

pytestmark = pytest.mark.usefixtures("on_reference")

IMAGES = np.random.default_rng(0).beta(2, 5, (3, 8, 9, 3)).astype("float32") * 255


def unpatch(monkeypatch, cls, name):
    monkeypatch.setattr(cls, name, getattr(cls, name).__wrapped__)


@pytest.mark.parametrize(
    ("options", "images"),
    [
        ({}, IMAGES),
        ({"bins": 7, "value_range": (-1, 1)}, IMAGES / 60 - 1.2),  # Some values are out of range.
        ({"bins": 16, "data_format": "channels_first"}, IMAGES[0].astype("uint8")),
        ({"bins": 16}, np.full((1, 4, 4, 1), 9, "float32")),
    ],
)
def test_equalization_counts_the_same_histogram_in_one_pass(monkeypatch, options, images):
    before = stats()["host_ops"]
    found = layers.Equalization(**options)(images)
    assert stats()["host_ops"] - before < 100 * max(images.shape[-1], images.shape[-3])
    unpatch(monkeypatch, layers.Equalization, "_custom_histogram_fixed_width")
    np.testing.assert_array_equal(found, layers.Equalization(**options)(images))


@pytest.mark.parametrize("wrap", [lambda function: function, jit], ids=["eager", "compiled"])
def test_rand_augment_runs_the_drawn_ops_alone_with_the_same_results_and_gradients(monkeypatch, wrap):
    def results(wrap):
        keras.utils.set_random_seed(0)
        layer, x = layers.RandAugment(), ops.convert_to_tensor(IMAGES)
        layer.build(x.shape)

        @wrap
        def augment(x, chosen):
            with GradientTape() as tape:
                tape.watch(x)
                y = layer.transform_images(x, layer.get_random_transformation(x) | {"layer_idxes": chosen})
            return y, tape.gradient(y, x, unconnected_gradients="zero")

        return [augment(x, ops.array([first, (first + 1) % 11])) for first in range(0, 11, 2)]

    found = results(wrap)
    unpatch(monkeypatch, layers.RandAugment, "transform_images")
    np.testing.assert_allclose(found, results(lambda function: function), rtol=1e-5, atol=1e-5)


def test_rand_augment_leaves_images_alone_in_prediction():
    np.testing.assert_array_equal(layers.RandAugment()(IMAGES, training=False), IMAGES)


@pytest.mark.exhaustive
def test_a_repeated_rand_augment_is_a_few_launches(kernel_device):
    layer = layers.RandAugment(seed=0)
    for _ in range(4):
        layer(IMAGES)
    before = stats()
    for _ in range(10):
        layer(IMAGES)
    assert stats()["launches"] - before["launches"] < 10 * 25 and stats()["host_ops"] == before["host_ops"]
