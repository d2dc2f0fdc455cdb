"""Generated CUDA kernels, run through a real binding on the stand-in, agree with the reference."""

import dataclasses
import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend.errors import DeviceLostError
from keras_gpubackend.runtime import selection
from tests.standin import harness
from tests.standin.harness import kernels_run, on_pycuda, on_standin, pooled_device

STRICT = {"GPUBACKEND_DEVICE": "cuda:0", "GPUBACKEND_STRICT": "1"}
CARDS = ["8.6", *(pytest.param(card, marks=pytest.mark.exhaustive) for card in ("3.7", "5.3"))]


def assert_passes(*arguments, card="8.6"):
    process = harness.python(*arguments, STANDIN_CARDS=card, **STRICT)
    assert process.returncode == 0 and "passed" in process.stdout, process.stdout + process.stderr


@pytest.mark.parametrize("card", CARDS)
def test_the_kernel_tests_pass(card):
    assert_passes("-m", "pytest", "-q", "tests/kernels/test_kernels.py", card=card)


@pytest.mark.parametrize("options", ["-q", pytest.param("--exhaustive", marks=pytest.mark.exhaustive)])
def test_random_graphs_agree(options):
    assert_passes("-m", "pytest", options, "tests/compiler/test_random_graphs.py")


@pytest.mark.parametrize("card", CARDS)
def test_the_programs_that_once_crashed_run(card):
    assert_passes("tests/cases/crashes.py", "--small", card=card)


def convnet(rng):
    body = [
        layers.Conv2D(8, 3, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Conv2D(12, 3, strides=2, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.25, seed=1),
    ]
    return keras.Sequential(body), rng.standard_normal((21, 12, 12, 3), dtype="float32")


def lstm(rng):
    return keras.Sequential([layers.Embedding(30, 12), layers.LSTM(20)]), rng.integers(0, 30, (21, 7))


def attention(rng):
    inputs = keras.Input((9, 16))
    x = layers.LayerNormalization()(
        inputs + layers.MultiHeadAttention(2, 8)(inputs, inputs, use_causal_mask=True)
    )
    x = layers.GlobalAveragePooling1D()(layers.Dense(24, activation="gelu")(x))
    return keras.Model(inputs, x), rng.standard_normal((21, 9, 16), dtype="float32")


def losses(name):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    body, x = globals()[name](rng)
    model = keras.Sequential([body, layers.Dense(3, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model.fit(x, rng.integers(0, 3, 21), batch_size=8, epochs=3, shuffle=False, verbose=0).history[
        "loss"
    ]


def assert_trains_with_the_references_losses(name):
    actual = losses(name)
    assert keras_gpubackend.stats()["launches"] > 100
    with selection.use_device("reference"):
        expected = losses(name)
    assert expected[-1] < 0.95 * expected[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["convnet", "lstm", "attention"])
@on_standin(**STRICT)
def test_a_model_trains_with_the_references_losses(name):
    assert_trains_with_the_references_losses(name)


@on_pycuda(**STRICT)
def test_a_model_trains_through_pycuda_too():
    assert_trains_with_the_references_losses("convnet")


@on_standin(**STRICT)
def test_with_pooled_memory_each_batch_is_uploaded_while_the_step_before_it_is_pending():
    device, overlapped = pooled_device(), []
    write = device.driver.write
    x, y = np.split(np.random.default_rng(0).random((160, 43), "float32"), [40], axis=1)

    def watched_write(memory, data, after):
        write(memory, data, after)
        device.driver.card.synchronize(device.driver._uploads)
        if data.size == x[:8].nbytes:
            overlapped.append(kernels_run() < keras_gpubackend.stats()["launches"])

    def train_and_predict():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((40,)), layers.Dense(16, "tanh"), layers.Dense(3)])
        model.compile("adam", "mse")
        model.fit(x, y, batch_size=8, verbose=0)
        assert all(overlapped[-18:])
        return model.predict(x, batch_size=8, verbose=0)

    with selection.use_device("reference"):
        expected = train_and_predict()
    device.driver.write = watched_write
    device.driver.is_done = lambda event: (
        False
    )  # As on a slow card. Asking the stand-in would advance its queue.
    with selection.use_device(device):
        np.testing.assert_allclose(train_and_predict(), expected, atol=1e-4)
    assert len(overlapped) >= 40


@on_standin(STANDIN_CARDS="7.5,8.6", GPUBACKEND_STRICT="1")
def test_keras_device_chooses_among_cards_and_tensors_move_between_them():
    with keras.device("gpu:0"):
        x = ops.arange(5.0) * 2
        assert selection.current_device().label == "cuda:0"
    with keras.device("gpu:1"):
        y = ops.convert_to_numpy(x + 1)
        assert selection.current_device().label == "cuda:1"
    np.testing.assert_array_equal(y, [1, 3, 5, 7, 9])


@on_standin(**STRICT)
def test_an_overrun_by_one_element_in_a_planned_kernel_is_caught():
    device, names = selection.current_device(), []
    prepare = device.prepare

    def prepare_with_overrun(kernel, *geometry):
        """The second kernel reads the plan's scratch memory; have it start one element too far on."""
        names.append(kernel.name + "_overrun")
        if len(names) == 2:
            buffer = re.search(r"const float \*__restrict__ (\w+)", kernel.source)[1]
            source = kernel.source.replace(kernel.name, names[1]).replace("{", f"{{ {buffer} += 1;", 1)
            kernel = dataclasses.replace(kernel, name=names[1], source=source)
        return prepare(kernel, *geometry)

    def step(x):
        return ops.sum(ops.cumsum(x, axis=0), axis=1)

    x = ops.convert_to_tensor(np.ones((3, 7), "float32"))  # 84 bytes, which any pool would round up.
    np.testing.assert_array_equal(keras_gpubackend.jit(step)(x), [7, 14, 21])
    device.prepare = prepare_with_overrun
    with pytest.raises(DeviceLostError, match="illegal memory access") as raised:
        ops.convert_to_numpy(keras_gpubackend.jit(lambda x: 2 * step(x))(x))
    assert names[1] in str(raised.value)
