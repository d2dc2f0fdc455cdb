"""A step that exceeds its memory limit is made to fit, with the same result, or is refused at once."""

import dataclasses
import gc
import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_gpubackend
from keras_gpubackend.cli.models import Step
from keras_gpubackend.compiler import compile, fitting
from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.runtime import limits, selection, settings
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.driver import AllocationFailed
from keras_gpubackend.target import Options
from tests.support import skeletons
from tests.support.graphs import random


def convnet():
    x = inputs = keras.Input((16, 16, 8))
    for _ in range(8):
        x = layers.Dropout(0.2)(
            layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
        )
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling2D()(x)))


def transformer():
    x = inputs = keras.Input((32, 16))
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(64, activation="gelu")(x)))
    return keras.Model(inputs, layers.Dense(1)(x[:, 0]))


def lstm():
    return keras.Sequential([keras.Input((40, 4)), layers.LSTM(16), layers.Dense(1)])


def mlp():
    return keras.Sequential([keras.Input((8,)), *(layers.Dense(n, "tanh") for n in (512, 512, 512, 1))])


def made(build, rows=32):
    keras.utils.set_random_seed(0)
    model = build()
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    return model, random(rows, *model.input_shape[1:]), random(rows, 1)


def trained(build, rows=32):
    """Return the weights after four steps, the most memory that those held, and the planned figure."""
    device = skeletons.imitating("cpu-8")
    with selection.use_device(device):
        model, x, y = made(build, rows)
        before = counters.peak_device_bytes = counters.device_bytes - device.pool.live_bytes
        for _ in range(4):
            model.train_on_batch(x, y)
        held, program = keras_gpubackend.stats()["peak_device_bytes"] - before, program_of(model, x, y)
        return model.get_weights(), held, program.compile().peak_bytes(fitting.input_bytes(program.graph))


def program_of(model, x, y=None):
    return Step(model, x, y).trace()[0]


@pytest.mark.parametrize("build", [convnet, transformer, lstm])
def test_with_half_the_memory_training_stays_within_it_and_gives_the_same_weights(build, monkeypatch, caplog):
    roomy, wanted, planned = trained(build)
    assert planned == pytest.approx(wanted, rel=0.05) and not caplog.records
    monkeypatch.setenv("GPUBACKEND_MEMORY", f"{wanted // 2}B")
    weights, held, planned = trained(build)
    assert held <= wanted // 2 and planned == pytest.approx(held, rel=0.05)
    for ours, expected in zip(weights, roomy, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)
    [message] = caplog.messages
    assert re.fullmatch(r"To fit in memory, this step .* in place of .* more arithmetic\.", message)


@pytest.mark.parametrize("card", ["h100", "mali-g610"])
def test_recomputing_repeats_launches_and_never_reads_an_updated_weight(card):
    def deep():
        return keras.Sequential(
            [keras.Input((256,)), *(layers.Dense(256, "gelu") for _ in range(12)), layers.Dense(1)]
        )

    with selection.use_device(None):
        program = program_of(*made(deep, 4096))
    inputs, options = fitting.input_bytes(program.graph), Options(verifies=True, donations=program.donations)
    roomy = compile(program.graph, limits.published(card), (), options)
    limit = int(0.6 * roomy.peak_bytes(inputs))
    tight = compile(program.graph, limits.published(card), (), options._replace(memory=limit))
    assert (
        tight.peak_bytes(inputs) <= limit and tight.main.donations and not tight.main.footprint.is_in_blocks
    )
    work = [sum(launch.work for launch in x.main.launches()) for x in (roomy, tight)]
    assert work[0] < work[1] < 1.34 * work[0]  # That is one more forward pass.


def test_a_prediction_is_cut_by_rows(kernel_device, monkeypatch, caplog):
    model, x, _ = made(mlp, 4096)
    expected = model.predict_on_batch(x)
    monkeypatch.setenv("GPUBACKEND_MEMORY", "8 MB")
    with selection.use_device(skeletons.imitating("cpu-8")):
        np.testing.assert_allclose(made(mlp)[0].predict_on_batch(x), expected, atol=1e-5)
    assert "blocks of rows" in caplog.text


def test_a_temporary_beyond_the_largest_buffer_is_cut():
    profile = dataclasses.replace(limits.published("mali-g610"), max_buffer_bytes=2**21)
    with selection.use_device(None):
        program = program_of(*made(mlp, 4096))
    assert max(compile(program.graph, profile).main.scratch) <= 2**21


def test_a_step_that_cannot_fit_is_refused_before_any_work_and_names_a_batch_that_does(monkeypatch):
    with selection.use_device(skeletons.imitating("cpu-8")):
        model, x, y = made(convnet, 256)
        monkeypatch.setenv("GPUBACKEND_MEMORY", "4MB")
        before, launches = model.get_weights(), keras_gpubackend.stats()["launches"]
        with pytest.raises(OutOfMemoryError, match=r"at least .* only 4\.0 MB .* The most goes to") as caught:
            model.train_on_batch(x, y)
        assert keras_gpubackend.stats()["launches"] == launches
        assert all(map(np.array_equal, before, model.get_weights()))
        rows = int(re.search(r"from 256 to about (\d+)", str(caught.value))[1])
        del caught  # Its traceback holds the large batch on the device.
        gc.collect()
        assert np.isfinite(model.train_on_batch(x[:rows], y[:rows]))


def test_a_step_is_planned_again_if_another_program_holds_memory(monkeypatch, caplog):
    roomy, wanted, _ = trained(convnet)
    with selection.use_device(device := skeletons.imitating("cpu-8")):
        allocate = device.driver.allocate

        def scarce(nbytes):
            if device.pool.held_bytes + nbytes > 0.7 * wanted:
                raise AllocationFailed("another program")
            return allocate(nbytes)

        monkeypatch.setattr(device.driver, "allocate", scarce)
        model, x, y = made(convnet)
        for _ in range(4):
            model.train_on_batch(x, y)
        assert all(map(np.array_equal, roomy, model.get_weights())) and "recomputes" in caplog.text


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("3GB", 3e9),
        ("512 MiB", 2**29),
        (' "1.5 gb" ', 1.5e9),
        ("1,5GB", 1.5e9),
        ("2G", 2**31),
        ("3e9", 3e9),
        ("", 0),
    ],
)
def test_the_limit_is_read_as_people_write_it(text, count, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_MEMORY", text)
    assert settings.memory() == count


@pytest.mark.parametrize("text", ["4", "0.5", "50%", "1,024 MB", "-1GB", "lots"])
def test_an_unclear_limit_is_refused(text, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_MEMORY", text)
    with pytest.raises(ValueError, match=r"GPUBACKEND_MEMORY .* 3GB or 512 MiB"):
        settings.memory()
