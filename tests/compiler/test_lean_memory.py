"""A training step holds little memory by default: by its order of launches, and by what it keeps."""

import functools

import keras
import numpy as np
import pytest
from keras import layers

from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.fusion import epilogue_recomputation, materialization
from keras_gpubackend.compiler.planning import planner
from keras_gpubackend.engine.program import Program
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.src.variable import without_values
from tests.support import skeletons
from tests.support.graphs import random, run

H100 = limits.published("h100")


def traced(shape, *blocks, optimizer="adam"):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape[1:])
    model = keras.Model(x, functools.reduce(lambda x, block: block(x), blocks, x))
    model.compile(optimizer, "mse")
    return model._trace_on_batch(*[np.resize(random(40, shape[1]), shape)] * 2)


def planned(profile, shape, *blocks, **options):
    """Return the plan of a training step, which is never run."""
    with selection.use_device(selection.REFERENCE), without_values():
        return compile(traced(shape, *blocks, **options)[0].program.graph, profile).main


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "lamb"])
@pytest.mark.parametrize("profile", ["h100", "mali-g610"])
def test_each_weight_is_updated_before_the_backward_pass_goes_on(profile, optimizer):
    blocks = [layers.Dense(1024, use_bias=False, name=f"dense_{i}") for i in range(5)]

    plan = planned(limits.published(profile), (64, 1024), *blocks, optimizer=optimizer)

    launches = list(plan.launches())
    first_layer_gradient = max(i for i, x in enumerate(launches) if "dense_0" in x.origin and x.work > 2**26)
    large = [i for i, x in enumerate(launches) if optimizer[:4] in x.origin and x.bytes_moved > 2**23]
    assert sum(i < first_layer_gradient for i in large) >= len(large) * 3 // 5 > 0


def test_a_residual_relu_keeps_only_its_mask():
    """On tensor cores the next matmul keeps its own copy, so nothing else needs the float32 result."""

    def block(x):
        return keras.ops.relu(x + layers.Dense(512, use_bias=False)(x))

    plan = planned(H100, (8192, 512), *[block] * 16)

    assert plan.scratch.count(8192 * 512) >= 8
    assert plan.scratch.count(8192 * 512 * 4) < 8


def test_an_activation_is_computed_again_from_its_input_which_is_kept_anyway():
    def scratch(depth):
        return sum(planned(H100, (8192, 64), *[layers.Dense(64, "silu") for _ in range(depth)]).scratch)

    # Each layer keeps the activation's input and result, but not the sigmoid.
    assert scratch(14) - scratch(12) <= 2 * 2.1 * (8192 * 64 * 4)


def feed_forward(width):
    def block(x):
        hidden = layers.Dense(2 * width, "gelu")(layers.LayerNormalization()(x))
        return x + layers.Dense(width)(hidden)

    return block


def test_a_backward_epilogue_writes_a_matmuls_operand_again_in_no_further_launch(monkeypatch):
    lean = planned(H100, (8192, 1024), *[feed_forward(1024)] * 6)
    monkeypatch.setattr(planner, "recompute_in_epilogues", lambda fusion, graph: {})
    roomy = planned(H100, (8192, 1024), *[feed_forward(1024)] * 6)

    assert len(lean.steps) == len(roomy.steps)
    assert sum(lean.scratch) <= sum(roomy.scratch) - 3 * (8192 * 2048 * 4)


def test_what_is_computed_again_changes_no_bit(monkeypatch):
    device = skeletons.imitating("intel-hd630")
    with selection.use_device(selection.REFERENCE):
        blocks = [feed_forward(16), layers.ReLU()] * 4
        compiled, arguments, _ = traced((40, 16), *blocks)
        graph, arrays = compiled.program.graph, [x.numpy() for x in compiled.inputs(arguments)]
    roomy = run(Program(graph, device), arrays)
    found, recompute = [], planner.recompute_in_epilogues
    monkeypatch.setattr(materialization, "KEPT_SIZE", 1)
    monkeypatch.setattr(epilogue_recomputation, "LARGE_BYTES", 1)
    monkeypatch.setattr(
        planner, "recompute_in_epilogues", lambda *x: found.append(recompute(*x)) or found[-1]
    )

    lean = run(Program(graph, device), arrays)

    assert len(found[-1]) >= 3
    for actual, expected in zip(lean, roomy, strict=True):
        np.testing.assert_array_equal(actual, expected)
