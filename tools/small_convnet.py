"""Trains a small convnet on an OpenCL device and on the reference, and checks that the losses agree."""

import platform

import keras
import numpy as np
from keras import layers

import keras_gpubackend
from keras_gpubackend.runtime.selection import use_device


def train(weights=None):
    """Return the first weights, and each epoch's loss in telling a bright top half from a dark one."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((32, 10, 10, 3), dtype="float32")
    y = rng.integers(0, 2, 32).astype("int32")
    x[:, :5] += 2 * y[:, None, None, None] - 1
    model = keras.Sequential(
        [
            keras.Input((10, 10, 3)),
            layers.Conv2D(8, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(2, activation="softmax"),
        ]
    )
    weights = weights or model.get_weights()
    model.set_weights(weights)
    model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
    return weights, model.fit(x, y, batch_size=8, epochs=4, shuffle=False, verbose=0).history["loss"]


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    with use_device("reference"):
        weights, expected = train()
    with use_device("opencl:0") as device:
        _, losses = train(weights)
    stats = keras_gpubackend.stats()
    print(f"{platform.machine()}, {device}, {stats['launches']} launches")
    print(f"losses    {np.round(losses, 5)}\nreference {np.round(expected, 5)}")
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert losses[-1] < losses[0] / 2, "The model did not learn."
    assert stats["launches"] > 16, "The steps did not run as kernels."
    print("1 passed, 0 failed")
