"""A new size reuses an earlier compilation, and gets exactly the executable that a fresh one would give."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import ir, jit
from keras_gpubackend.compiler import pipeline, templates
from keras_gpubackend.compiler.lowering import lower
from keras_gpubackend.compiler.planning import retiling
from keras_gpubackend.ir import Dim
from keras_gpubackend.ir.assumptions import Assumptions, Resize
from keras_gpubackend.ir.dim import derived, gcd
from keras_gpubackend.ir.dim_observer import observing
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.target import Options


@pytest.fixture
def compilations(monkeypatch):
    monkeypatch.setattr(pipeline, "_outline", spy := mock.Mock(wraps=pipeline._outline))
    return spy


def profile_of(name):
    return selection.open_device("opencl:0").profile if name == "cpu" else limits.published(name)


def attention(x):
    return layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))


def recurrence(x):
    return layers.LSTM(8, return_sequences=True)(x)


def normalized(x):
    return layers.BatchNormalization()(layers.Dense(16)(x))


def steps(block, lengths):
    tokens = keras.Input((None,), dtype="int32")
    model = keras.Model(tokens, layers.Dense(3)(block(layers.Embedding(50, 16)(tokens))))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return [model._trace_on_batch(*[np.ones((8, n), "int32")] * 2)[0].program for n in lengths]


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(
    ("block", "name"),
    [
        (attention, "cpu"),
        (recurrence, "a100"),
        (normalized, "mali-g52"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [(attention, "a100"), (recurrence, "cpu"), (normalized, "a100"), (normalized, "cpu")]
        ),
    ],
)
def test_a_third_length_gets_the_executable_of_a_fresh_compilation(compilations, block, name):
    profile, shared = profile_of(name), templates.Templates()
    for step in steps(block, (70, 71, 77)):
        options = Options(verifies=True, recipes=True, donations=step.donations)
        reused = pipeline.compile(step.graph, profile, step.invariant, options, shared)
    assert compilations.call_count == 2
    fresh = pipeline.compile(step.graph, profile, step.invariant, options)
    assert templates._facts(reused) == templates._facts(fresh)
    tunable = [(x.kernel.name, retiling.alternatives(x)) for x in fresh.main.launches() if x.recipe]
    winners = {name: list(others)[-1] for name, others in tunable if others}
    retiled = [templates._facts(retiling.retiled(x, winners)) for x in (reused, fresh)]
    assert retiled[0] == retiled[1] and (not winners or retiled[0] != templates._facts(fresh))


def test_python_may_do_anything_with_a_size(kernel_device, compilations):
    def function(library, x):
        n = x.shape[0]
        y = library.sum(x * x.shape[0] ** 0.5, axis=0) / np.prod(x.shape) + 3.0 * (n // 4) + 7.0
        return library.tanh(y) if n == 13 else y

    compiled, rng = jit(lambda x: function(ops, x)), np.random.default_rng(0)
    for n in range(5, 40):
        x = rng.random((n, 3), "float32")
        np.testing.assert_allclose(compiled(x), function(np, x), rtol=1e-5)
    assert compilations.call_count < 12


def check_scaled_by(monkeypatch, factor):
    """Make the lowering of a sum multiply it by `factor(size)`, and check that argument at several sizes."""

    def expand(build, x, **params):
        [total] = build.unexpanded("reduce", x, **params)
        return build("mul", total, build.full((), factor(x.shape[0]), "float32"))

    monkeypatch.setitem(lower._EXPANSIONS, "reduce", expand)
    profile, shared = limits.published("mali-g52"), templates.Templates()
    for n in (10, 11, 12, 13, 20, 21, 22):
        x = ir.Value((Dim.named("batch", n),), "float32")
        graph = ir.Graph([x], [ir.apply("reduce", x, op="sum", axes=(0,))])
        [launch] = pipeline.compile(graph, profile, templates=shared).main.steps
        assert factor(n) in launch.arguments


@pytest.mark.parametrize(
    ("factor", "count"),
    [
        (lambda n: 3 * n + 1, 2),
        (lambda n: derived(int.bit_length, n), 2),
        (lambda n: 3 if n < 15 else 5, 3),
        (lambda n: 3 * int(n), 7),
        (lambda n: 3 * gcd(n, 12), 7),
        (
            lambda n: 1.5 * n,
            7,
        ),  # Nothing can record this, so it is the comparison of two sizes that finds it.
    ],
)
def test_a_pass_may_do_anything_with_a_size(monkeypatch, compilations, factor, count):
    check_scaled_by(monkeypatch, factor)
    assert compilations.call_count <= count + 1


@pytest.mark.parametrize(
    "use",
    [
        int,
        float,
        abs,
        str,
        "{:d}".format,
        lambda n: n / 2,
        lambda n: 1 << n,
        lambda n: n * 0.5,
        lambda n: n & 3,
    ],
)
def test_a_use_that_loses_the_formula_holds_for_one_size_alone(use):
    n = Dim.named("batch", 5)
    with observing(assumed := Assumptions([])):
        assert use(n) == use(5)
    assert [Resize({n.symbols[0]: size}, {}).satisfies(assumed) for size in (5, 9)] == [True, False]
    assert "__eq__" not in vars(Dim)


def test_observers_of_sizes_nest_and_hear_only_their_own_thread():
    n, outer, inner = ir.Dim.named("batch", 5), Assumptions(()), Assumptions(())
    with observing(outer), ThreadPoolExecutor(1) as threads:
        with observing(inner):
            assert n > 1
        assert threads.submit(lambda: n > 2).result() and n > 3
    assert [[b for _, _, (b, _) in x.comparisons] for x in (inner, outer)] == [[1], [3]]
    assert "__gt__" not in vars(ir.Dim)
