"""The plans that the compiler makes: fusion, buffer reuse, hoisting, fused scans and index ranges."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_gpubackend import ir
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Source
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.lowering.batch_sharding import shard_body
from keras_gpubackend.core import Tensor, Trace, array, bind, bind_many, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.target.profile import DeviceProfile
from tests.support.graphs import check, random, run, trace

CPU = DeviceProfile(
    family="cpu", vector_width=8, compute_units=2, argument_bytes=1024, max_buffer_bytes=2**34
)
SAME = {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilations": (1, 1)}


def compiled(function, *shapes, tags=(), invariant=()):
    return compile(trace(function, *(np.zeros(s, "float32") for s in shapes), tags=tags)[0], CPU, invariant)


def kinds(plan):
    return [launch.kernel.name.split("_")[0] for launch in plan.launches()]


def test_a_bias_and_an_activation_are_fused_into_the_matmuls_epilogue():
    plan = compiled(lambda x, w, b: lax.tanh(lax.add(lax.matmul(x, w), b)), (33, 17), (17, 65), (65,)).main
    assert (kinds(plan), plan.scratch) == (["matmul"], [])


def test_a_sum_after_a_matmul_is_a_second_kernel_and_says_why():
    plan = compiled(lambda a, b: lax.sum(lax.matmul(a, b), 1), (33, 17), (17, 65)).main
    assert kinds(plan) == ["matmul", "reduce"]
    assert "need a kernel each" in plan.refusals[0]


def test_softmax_is_one_kernel_with_no_temporaries():
    def softmax(x):
        e = lax.exp(lax.sub(x, lax.reduce("max", x, 1, keepdims=True)))
        return lax.div(e, lax.sum(e, 1, keepdims=True))

    plan = compiled(softmax, (300, 1000)).main
    assert (kinds(plan), plan.scratch) == (["reduce"], [])


def test_small_unrelated_work_shares_a_launch():
    assert kinds(compiled(lambda *xs: [lax.exp(x) for x in xs], (3,), (5, 7), (100,)).main) == ["several"]


@pytest.mark.parametrize("most", [64, 128, 255])
def test_no_kernel_has_more_arguments_than_the_driver_takes(most):
    profile = dataclasses.replace(CPU, argument_bytes=4096, max_arguments=most)

    def many(*xs):
        scaled = [lax.mul(x, 3 + n) for n, x in enumerate(xs)]
        return [*scaled, functools.reduce(lambda y, n: lax.sub(n + 0.25, y), range(300), xs[0])]

    graph, _ = trace(many, *(np.zeros(2 + n % 50, "float32") for n in range(200)))
    counts = [len(launch.kernel.parameters) + 2 for launch in compile(graph, profile).main.launches()]
    assert most * 0.8 < max(counts) <= most


@pytest.mark.parametrize("family", ["mobile", "desktop"])
def test_a_gpus_helper_functions_are_marked_for_inlining(family):
    profile = DeviceProfile(family=family, vector_width=1 + 3 * (family == "mobile"), max_group=256)
    graph, _ = trace(lambda a, b: [lax.tanh(a), lax.cast(b, "float16")], random(300), random(3))
    [launch] = compile(graph, profile).main.launches()
    preamble, *functions = dict.fromkeys(launch.kernel.helpers)
    assert "#define INLINE __attribute__((always_inline))" in preamble
    assert len(functions) > 3 and all(function.startswith("INLINE ") for function in functions)


def test_a_chain_of_layers_reuses_two_buffers():
    def chain(x, w):
        for _ in range(8):
            x = lax.tanh(lax.matmul(x, w))
        return x

    assert len(compiled(chain, (64, 64), (64, 64)).main.scratch) == 2


def test_a_deep_graph_compiles_without_recursion(device):
    def deep(x):
        for _ in range(1500):
            x = lax.sub(1.5, x)
        return x

    check(device, deep, np.float32([1, 2, 3]))


def test_batch_sizes_share_their_kernels():
    def step(x, kernel):
        y = bind("conv", x, kernel, **SAME)
        mean = lax.div(lax.sum(y, (0, 1, 2)), x.shape[0])
        return bind("conv_kernel_gradient", x, lax.sub(y, mean), shape=kernel.shape, **SAME)

    def names(batch):
        plan = compiled(step, (batch, 8, 8, 16), (3, 3, 16, 32), tags=["batch"]).main
        return tuple(launch.kernel.name for launch in plan.launches())

    assert len({names(batch) for batch in (3, 8, 16, 17, 32, 144, 1000)}) == 1


def test_the_forward_pass_uses_winograd_only_in_inference():
    def plan(invariant):
        return compiled(
            lambda x, k: bind("conv", x, k, **SAME), (8, 16, 16, 64), (3, 3, 64, 64), invariant=invariant
        ).main

    assert "winograd" in kinds(plan([1]))
    assert "winograd" not in kinds(plan([]))

    def saliency(x, k):  # The weights are invariant here too.
        return bind("conv_input_gradient", bind("conv", x, k, **SAME), k, shape=x.shape, **SAME)

    launches = kinds(compiled(saliency, (8, 16, 16, 64), (3, 3, 64, 64), invariant=[1]).main)
    assert launches.index("matmul") < launches.index("winograd")


def test_hoisted_work_reruns_only_when_its_input_buffer_changes(device):
    x, first, second = random(5, 40), random(40, 40), random(40, 40, seed=1)
    program = Program(trace(lambda x, w: lax.matmul(x, lax.tanh(w)), x, first)[0], device, invariant=[1])

    def launches(weights):
        before = counters.launches
        [y] = array.run(program, [array.Array.on_host(x), weights])
        np.testing.assert_allclose(y.numpy(), x @ np.tanh(weights.numpy()), atol=1e-4)
        return counters.launches - before

    weights = array.Array.on_host(first)
    cold, warm = launches(weights), launches(weights)
    assert warm < cold == launches(array.Array.on_host(second))


def rnn_step(function, batch):
    with Trace() as traced:
        h, row = (traced.argument((ir.Dim.named("batch", batch), 6), "float32") for _ in range(2))
        y = function(lax.add(h, row), traced.argument((6, 6), "float32"))
        return traced.graph([lax.tanh(y), y])[0]


ROW_STEPS = {  # Both axes have size 6, so the compiler cannot tell them apart by size.
    "matmul": (True, lambda h, w: lax.matmul(h, w)),
    "centred": (True, lambda h, w: lax.sub(h, lax.sum(h, 1, keepdims=True))),
    "over_the_batch": (False, lambda h, w: lax.sub(h, lax.sum(h, 0, keepdims=True))),
    "flipped": (False, lambda h, w: lax.flip(h, 0)),
    "cumsum": (False, lambda h, w: lax.cumulate("sum", h, 0)),
    "iota": (False, lambda h, w: lax.add(h, lax.cast(lax.iota(h.shape[0], 0, 2), "float32"))),
    "static_rows": (True, lambda h, w: lax.add(h, w)),
    "mixed_by_a_matmul": (False, lambda h, w: lax.add(h, lax.matmul(w, h))),
    "transposed": (False, lambda h, w: lax.add(h, lax.transpose(h, (1, 0)))),
}


@pytest.mark.parametrize("name", ROW_STEPS)
def test_a_loop_is_sharded_only_if_its_rows_are_independent(device, name):
    independent, function = ROW_STEPS[name]
    body = rnn_step(function, 6)
    assert bool(shard_body(body, 6, 3, carries=1)) == independent

    def loop(h, rows, w):
        return bind_many("scan", h, rows, w, body=body, length=3, carries=1, sequences=1, reverse=False)

    check(device, loop, random(6, 6), random(3, 6, 6), random(6, 6, seed=1) / 3)


@pytest.mark.parametrize("batch", [2, 3, 7, 131])
def test_a_loop_is_one_kernel_on_a_cpu_for_any_number_of_rows(device, batch):
    body = rnn_step(ROW_STEPS["matmul"][1], batch)

    def loop(h, rows, w):
        return bind_many("scan", h, rows, w, body=body, length=4, carries=1, sequences=1, reverse=True)

    arrays = random(batch, 6), random(4, batch, 6), random(6, 6, seed=1) / 3
    check(device, loop, *arrays)
    [scan] = [
        x for x in compiled(loop, *(x.shape for x in arrays)).main.launches() if "scan" in x.kernel.name
    ]
    assert scan.items == {2: 1, 3: 2, 7: 2, 131: 4}[batch]


def test_an_output_that_is_an_input_needs_no_kernel(device):
    before, x = counters.launches, random(4, 5)
    graph, arrays = trace(lambda x: [lax.reshape(x, (20,)), x], x)
    flat, same = run(Program(graph, device), arrays)
    assert counters.launches == before and (flat == x.ravel()).all() and (same == x).all()


def test_a_view_beyond_32_bit_indices_compiles_if_they_cancel_and_is_refused_if_not():
    def plan(function, *shapes):
        inputs = [ir.Value(shape, "float32") for shape in shapes]
        return compile(ir.Graph(inputs, [function(*inputs)]), CPU).main

    windows_of_3e9 = plan(lambda x, k: ir.apply("conv", x, k, **SAME), (100, 224, 224, 64), (3, 3, 64, 8))
    assert "matmul" in kinds(windows_of_3e9)
    with pytest.raises(MemoryError, match="32-bit indices"):
        plan(
            lambda x, y: ir.apply("reduce", ir.apply("sub", x, y), op="sum", axes=(0, 1)),
            (70_000, 1),
            (70_000,),
        )


@pytest.mark.parametrize("family", ["cpu", "mobile", "desktop"])
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("view", ["plain", "transposed", "regrouped", "padded"])
def test_no_index_of_a_huge_temporary_overflows_unnoticed(family, axes, view, monkeypatch):
    def function(x, y):
        gaps = lax.abs(lax.sub(x, y))
        views = {"transposed": lax.transpose(gaps, (1, 0)), "regrouped": lax.reshape(gaps, (-1, 1000))}
        views["padded"] = lax.reshape(lax.pad(lax.reshape(gaps, (-1,)), [(1000, 0)]), (-1, 1000))
        return lax.sum(views.get(view, gaps), axes)

    highest, text = [], Source.text
    monkeypatch.setattr(
        Source, "text", lambda self, x: [text(self, x), highest.append(getattr(x, "high", 0))][0]
    )
    profile = dataclasses.replace(
        CPU, family=family, vector_width=1 if family == "desktop" else 4, max_group=64
    )
    try:
        compile(trace(function, random(47_000, 1), random(47_000), tags=["batch"])[0], profile)
    except MemoryError as error:
        assert "32-bit indices" in str(error) and (view not in ("plain", "transposed") or len(axes) == 2)
    else:
        assert max(highest) < 2**31


def test_a_shape_error_names_the_op_and_its_operand():
    with pytest.raises(ValueError, match=r"\[reshape\].*\(7,\).*float32 of shape \(2, 3\)"):
        lax.reshape(Tensor.of(np.zeros((2, 3))), (7,))


def evaluated(index, values):
    def atom(a):
        if a.of is None:
            return values[a.name]
        inner = evaluated(a.of, values)
        assert inner >= 0, "C would round the other way"
        result = divmod(inner, a.by)[a.name == "%"]
        assert result <= a.high and result % a.step == 0
        return result

    return index.constant + sum(c * atom(a) for a, c in index.terms.items())


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.integers(-24, 24),
    st.integers(-9, 9),
    st.integers(-40, 40),
    st.lists(st.integers(1, 16), min_size=2, max_size=4),
)
def test_index_arithmetic_agrees_with_python(a, b, constant, shape):
    index = Index.variable("i", 8, 4) * a + Index.variable("j", 2) * b + Index.lanes(4) + constant
    coordinates = unflatten(index, tuple(shape))
    for i, j, lane in itertools.product((0, 4, 8), range(3), range(4)):
        values, number = {"i": i, "j": j, "lane": lane}, i * a + j * b + lane + constant
        assert evaluated(flatten(coordinates, shape), values) == number or shape[0] == 1
        if 0 <= number < math.prod(shape):
            assert [evaluated(c, values) for c in coordinates] == list(np.unravel_index(number, shape))
