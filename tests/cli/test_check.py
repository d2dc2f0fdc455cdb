"""`check` and GPUBACKEND_CHECK name the layer of a wrong kernel, and of the first NaN."""

import dataclasses
import hashlib
import re

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend import cli
from keras_gpubackend.codegen import kernels
from keras_gpubackend.compiler.lowering import lower
from keras_gpubackend.core import array
from keras_gpubackend.reference.check import WrongResultError
from keras_gpubackend.runtime import selection
from tests.support import skeletons
from tests.support.graphs import random

MODEL = f"{__file__}:small_model"


class Root(layers.Layer):
    def call(self, x):
        return ops.sqrt(x)


def small_model(middle=None):
    middle = middle or layers.Dense(40, "tanh", name="middle")
    stack = [
        layers.Dense(37, name="front"),
        middle,
        layers.BatchNormalization(),
        layers.Dense(3, name="head"),
    ]
    model = keras.Sequential([keras.Input((20,)), *stack], name="net")
    model.compile("adam", "mse")
    return model


def not_a_model():
    return 3


@pytest.fixture
def wrong_tanh(monkeypatch):
    """As a driver might, get one function wrong by a hundredth."""
    assemble = kernels.assemble

    def spoiled(part, target):
        kernel = assemble(part, target)
        helpers = tuple(re.sub(r"(tanh_x\d+\(\w+ x\) {)", r"\1 x *= 1.01f;", h) for h in kernel.helpers)
        name = f"{kernel.name[:-20]}{hashlib.sha256(repr((kernel.name, helpers)).encode()).hexdigest()[:20]}"
        return dataclasses.replace(
            kernel, name=name, source=kernel.source.replace(kernel.name, name), helpers=helpers
        )

    monkeypatch.setattr(kernels, "assemble", spoiled)
    yield
    array._program.cache_clear()


def rows(output):
    return {name: verdict for verdict, name in re.findall(r"e[-+]\d\d  (ok|WRONG) +(.+)", output)}


def test_check_passes_a_model_with_a_layer_of_its_own_and_lists_each_layer(kernel_device, capsys):
    assert cli.main(["check", MODEL]) == 0
    found = rows(capsys.readouterr().out)
    assert {"net/front", "net/middle", "net/head", "(the whole step)"} <= set(found)
    assert set(found.values()) == {"ok"}


def test_check_names_the_layer_of_a_wrong_kernel_and_no_other(kernel_device, wrong_tanh, capsys):
    assert cli.main(["check", MODEL, "--predict"]) == 1
    found = rows(capsys.readouterr().out)
    assert [found[f"net/{name}"] for name in ("front", "middle", "head")] == ["ok", "WRONG", "ok"]


def test_check_sees_a_fault_of_the_compiler_that_every_kernel_is_true_to(kernel_device, monkeypatch, capsys):
    monkeypatch.setitem(lower._EXPANSIONS, "tanh", lambda build, x: build("erf", x))
    assert cli.main(["check", MODEL, "--predict"]) == 1
    assert [name for name, verdict in rows(capsys.readouterr().out).items() if verdict != "ok"] == [
        "(the whole step)"
    ]


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_wrong_kernel_stops_fit_and_leaves_the_weights(kernel_device, wrong_tanh, monkeypatch, eagerly):
    model = small_model()
    model.run_eagerly, before = eagerly, model.get_weights()
    monkeypatch.setenv("GPUBACKEND_CHECK", "Reference")
    with pytest.raises(WrongResultError, match=r"of layer '(net/)?middle'"):
        model.fit(random(32, 20), random(32, 3), verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("how", ["compiled", "eager", "on the host", "reference"])
def test_the_first_nan_stops_fit_and_names_its_layer(device, monkeypatch, how):
    monkeypatch.setenv("GPUBACKEND_CHECK", "nan")
    monkeypatch.setenv("GPUBACKEND_STRICT", str(how != "on the host"))
    with selection.use_device(None if how == "reference" else device):
        model = small_model(Root(name="root"))
        model.run_eagerly = how in ("eager", "on the host")
        with pytest.raises(FloatingPointError, match=r"`sqrt` of layer '(net/)?root' made a NaN"):
            model.fit(random(32, 20), random(32, 3), verbose=0)


def test_a_nan_in_a_loop_is_found_but_not_one_that_was_given_or_never_taken(device, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_CHECK", "nan")
    countdown = keras_gpubackend.jit(lambda x: ops.scan(lambda c, _: (c - 1, ops.log(c)), x, length=3)[1])
    assert np.isnan(countdown(np.float32([np.nan, 5]))).sum() == 3
    with pytest.raises(FloatingPointError, match="`log` made an infinity"):
        countdown(np.float32([2, 5]))
    with pytest.raises(FloatingPointError, match="made a NaN"):
        keras_gpubackend.jit(ops.sparse_categorical_crossentropy)(
            np.int32([1, 7]), np.ones((2, 3), "float32")
        )
    guarded = keras_gpubackend.jit(lambda x: ops.cond(x > 0, lambda: ops.log(x), lambda: x))
    assert float(guarded(np.float32(-1))) == -1


@pytest.mark.parametrize("profile", ["cpu-8", "mali-t628", "intel-hd630"])
def test_no_right_skeleton_is_taken_for_wrong(profile, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_CHECK", "reference")
    before = keras_gpubackend.stats()["host_ops"]
    skeletons.run_all(skeletons.imitating(profile))
    assert keras_gpubackend.stats()["host_ops"] > before + 100


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (__file__, "names no function"),
        (f"{__file__}:absent", "names no function"),
        (f"{__file__}:not_a_model", "returned int"),
        ("absent.py:f", "no file"),
    ],
)
def test_what_is_no_model_is_named(kernel_device, name, message, capsys):
    assert cli.main(["check", name]) == 1
    assert message in capsys.readouterr().err
