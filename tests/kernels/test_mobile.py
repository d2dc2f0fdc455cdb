"""The skeletons for mobile GPUs, on the OpenCL device that is here."""

import dataclasses
import re

import numpy as np
import pytest

from keras_gpubackend import reference
from keras_gpubackend.compiler.pipeline import compile
from keras_gpubackend.core import bind, bind_many, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.runtime import limits
from keras_gpubackend.runtime.launch.gate import count_chunks
from tests.support import attention
from tests.support.graphs import check, check_each, random, run, trace
from tests.support.oclgrind import simulated
from tests.support.skeletons import convolve, imitating

OTHER_MALIS = ("mali-t628", "mali-t628-2core", "mali-g71", "mali-g52", "panfrost-g57")


@pytest.fixture(
    params=[
        "mali-g610",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("mali-t860", *OTHER_MALIS)),
    ]
)
def mali(request):
    return imitating(request.param)


def kinds(program):
    return [launch.kernel.name.rpartition("_")[0] for launch in program.executable.main.launches()]


def sources(program):
    return "\n".join(text for k in program.executable.kernels() for text in (*k.helpers, k.source))


@pytest.mark.parametrize(
    ("shape", "window", "dtype", "geometry"),
    [
        ((2, 6, 15, 8), (3, 3), "float16", {}),
        ((1, 9, 13, 5), (5, 4), "float32", {"strides": (3, 2), "padding": ((2, 1), (5, 3))}),
        ((2, 7, 9, 4), (3, 2), "float32", {"dilations": (2, 3), "padding": ((7, 6), (1, 4))}),
        ((2, 19, 12), (7,), "float32", {"strides": (2,), "padding": ((3, 3),), "dilations": (1,)}),
    ],
)
def test_a_depthwise_convolution_and_its_gradients_have_skeletons(mali, shape, window, dtype, geometry):
    program = convolve(mali, shape, (*window, 1, shape[-1]), 1, dtype, **geometry)
    assert sorted(x for x in kinds(program) if "depthwise" in x) == ["depthwise"] * 2 + ["depthwise_gradient"]


def test_padding_joins_a_depthwise_convolution_and_still_meets_an_infinite_weight(mali):
    def function(x, kernel):
        padded = lax.pad(x, [(0, 0), (2, 1), (0, 1), (0, 0)])
        y = bind("conv", padded, kernel, strides=(2, 2), padding=((0, 0), (1, 0)), dilations=(1, 1))
        return lax.minimum(y, 6)

    kernel = random(3, 3, 1, 8)
    kernel[0, 1, 0, 2] = kernel[2, 0, 0, 5] = np.inf
    with np.errstate(invalid="ignore"):
        assert kinds(check(mali, function, random(1, 6, 9, 8), kernel)) == ["depthwise"]


def test_matmuls_are_right_whichever_way_their_rows_are_read(mali):
    """This covers overlapping last tiles, rows that are copied to align them, and a column-major operand."""
    shapes = [((9, 44), (44, 12)), ((263, 251), (251, 65)), ((3, 5), (5, 6))]
    check_each(mali, lax.matmul, [(random(*a), random(*b)) for a, b in shapes])

    def function(a, b, heads):
        merged = lax.reshape(lax.transpose(heads, (1, 0, 2)), (5, 12))  # Its stride along k varies.
        return [
            lax.tanh(lax.matmul(lax.transpose(a, (1, 0)), b)),
            lax.matmul(merged, lax.transpose(a, (1, 0))),
        ]

    check(mali, function, random(13, 12), random(13, 9), random(2, 5, 6))


@pytest.mark.parametrize("length", [300, 304])
def test_split_k_starts_at_a_whole_iteration_of_midgards_longest_loop(length):
    def function(a, b):
        return lax.matmul(lax.transpose(a, (1, 0)), b)

    assert (
        kinds(check(imitating("mali-t860"), function, random(length, 8), random(length, 4)))[-1] == "reduce"
    )


def test_one_kernel_serves_a_batch_of_fewer_rows_than_a_tile_and_one_of_more(mali):
    programs = [
        check(mali, lax.matmul, random(m, 200), random(200, 664), tags=["batch"]) for m in (1, 3, 4, 7)
    ]
    assert len(set(map(sources, programs))) == 1 and "? 200 : 0" in sources(programs[0])


def test_int8_takes_the_dot_product_where_the_device_lists_one(mali):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, shape, "int8") for shape in ((19, 37), (37, 21)))
    a[0], b[:, 0] = -128, -128
    assert ("arm_dot" in sources(check(mali, lax.matmul, a, b))) == mali.profile.name.endswith("g610")


def test_only_fast_math_sums_in_halves_and_then_stays_within_a_hundredth(mali, monkeypatch):
    a, b = (np.abs(random(*shape, dtype="float16")) for shape in ((13, 2092), (2092, 10)))
    assert "halves" not in sources(check(mali, lax.matmul, a, b))
    monkeypatch.setenv("GPUBACKEND_MATH", "fast")
    graph, arrays = trace(lax.matmul, a, b)
    [actual], [expected] = run(program := Program(graph, mali), arrays), reference.run(graph, arrays)
    np.testing.assert_allclose(actual, expected, rtol=2e-3)  # One long sum of halves would be 10% short.
    assert ("halves" in sources(program)) == mali.profile.half_arithmetic


def test_a_convolution_declares_its_work_group_and_has_no_array_or_unaligned_load(mali):
    program = convolve(mali, (2, 7, 7, 3), (3, 3, 3, 8), 1)
    matmuls = [kernel.source for kernel in program.executable.kernels() if kernel.name.startswith("matmul")]
    assert len(matmuls) == 3
    for source in matmuls:
        assert "reqd_work_group_size(64" in source and not re.search(r"vload|float\d* \w+\[", source)


def test_logarithms_and_powers_without_tables_are_accurate_and_keep_every_special_case(mali):
    special = [0, 0.5, 1, 2, 3, 8, 9, 10, 0.999, 2.5, 127, 1000, 2**24 + 2, 3e38, np.inf, np.nan]
    special = np.float32([*special, *np.negative(special, dtype="float32")])
    sizes = np.concatenate([np.geomspace(2e-38, 3e38, 300), np.linspace(0, 3, 700), special])
    bases, exponents = (x.ravel() for x in np.meshgrid(special, special))

    def function(x, bases, exponents):
        return [*(bind(op, x) for op in ("log", "log1p", "expm1")), bind("pow", bases, exponents)]

    graph, arrays = trace(function, np.float32([*sizes, *-sizes]), bases, exponents)
    with np.errstate(all="ignore"):
        expected = reference.run(graph, arrays)
    actual = run(program := Program(graph, mali), arrays)
    for got, wanted, tolerance in zip(actual, expected, (1e-6, 1e-6, 1e-6, 1e-5)):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=2e-38)
    assert actual[3][(bases == 10) & (exponents == 2)] == 100
    assert not re.search(r"\b(log|pow)\(", sources(program))


def test_midgard_takes_fewer_lanes_for_gates_of_a_ragged_width():
    """With four, Mesa's compiler spills an LSTM's step of 70 units."""

    def step(z, cell):
        i, f, g, o = (lax.slice_axis(z, 1, 70 * gate, 70) for gate in range(4))
        new = lax.add(lax.mul(bind("logistic", f), cell), lax.mul(bind("logistic", i), lax.tanh(g)))
        return [new, lax.mul(bind("logistic", o), lax.tanh(new)), lax.neg(cell)]

    assert "float4" not in sources(check(imitating("mali-t860"), step, random(5, 280), random(5, 70)))


def forward(*sizes, **options):
    """Return a case of attention without its gradients."""
    function, *arrays = attention.case(*sizes, **options)
    return (lambda *xs: function(*xs)[:1]), *arrays


def biased():
    """Some rows of the bias start with -inf, lie far below zero, or have only -inf before the diagonal."""
    bias = random(1, 2, 37, 55)
    bias[..., -1, :17], bias[..., 3, :], bias[..., 5, :6] = -np.inf, -1e9, -np.inf
    return forward(37, 55, (13, 7), batch=2, bias=bias, is_causal=True)


ATTENTION_CASES = {
    "plain": lambda: forward(41, 55, (64, 64), (3, 3)),
    "causal": lambda: forward(59, 39, (32, 32), (4, 2), dtype="float16", is_causal=True),
    "padded": lambda: forward(
        35, 23, (8, 12), (4, 2), 2, "bfloat16", attention.padding(2, 35, 23), is_causal=True
    ),
    "biased": biased,
    "window": lambda: forward(
        9, 31, batch=2, masks=attention.padding(2, 9, 31), window=20, zero_masked_rows=True
    ),
    "few_keys": lambda: forward(9, 3, (1, 1), masks=attention.padding(1, 9, 3), is_causal=True),
    "one_key": lambda: forward(9, 1, (4, 4), (1, 1)),
}
QUICK = {("plain", "mali-g610"), ("biased", "mali-t628"), ("window", "videocore-iv")}


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        pytest.param(name, profile, marks=[pytest.mark.exhaustive] * ((name, profile) not in QUICK))
        for name in ATTENTION_CASES
        for profile in ("mali-g610", "mali-t628", "videocore-iv")
    ],
)
def test_fused_attention_agrees_with_the_reference_and_uses_no_local_memory(name, profile):
    program = attention.check(imitating(profile), *ATTENTION_CASES[name]())
    assert attention.kinds(program.executable) == ["attention"]
    assert not re.search("__local|barrier", sources(program))


def test_only_a_gpu_with_scalar_registers_has_room_for_dropout_and_a_soft_cap():
    case = forward(9, 23, masks=attention.padding(1, 9, 23), keep=0.7, soft_cap=3.0)
    assert attention.kinds(attention.check(imitating("mali-g610"), *case).executable) == ["attention"]
    assert not attention.kinds(planned("mali-t860", *case))


@pytest.mark.parametrize("profile", ["mali-g610", pytest.param("mali-t628", marks=pytest.mark.exhaustive)])
def test_one_attention_kernel_serves_every_length_and_batch_of_a_size_class(profile):
    def function(x):
        scale, pattern = lax.full((), 0.3, "float32"), Pattern(is_causal=True)
        return bind_many("attention", x, lax.neg(x), x, scale, pattern=pattern)

    first, second = (
        attention.check(imitating(profile), function, random(*sizes, 2, 8), tags=["batch", "time"])
        for sizes in ((2, 21), (3, 30))
    )
    assert attention.kinds(first.executable) == ["attention"] and sources(first) == sources(second)


def planned(profile, function, *arrays, **fields):
    return compile(trace(function, *arrays)[0], dataclasses.replace(limits.published(profile), **fields))


@pytest.mark.parametrize(("profile", "launches"), [("mali-g610", 1), ("mali-t860", 2)])
def test_a_vision_transformers_attention_writes_no_scores_and_can_be_split_for_a_watchdog(profile, launches):
    executable = planned(profile, *forward(197, 197, (64, 64), (12, 12), batch=8))
    *_, last = found = list(executable.main.launches())
    assert len(found) == launches and sum(x.bytes_moved for x in found) < 2 * 4 * 8 * 12 * 197**2
    assert count_chunks(last.kernel.group, last.items, last.work, limits.published("mali-t860")) > 1


def test_attention_stays_unfused_where_that_is_faster_or_the_self_test_has_failed():
    def is_fused(profile, case, **fields):
        return bool(attention.kinds(planned(profile, *case, **fields)))

    vision = forward(197, 197, (64, 64), (12, 12))
    assert is_fused("mali-g610", vision)
    assert not is_fused("mali-g610", vision, disabled=("attention",))
    assert not is_fused("adreno-650", vision)  # Its memory is too slow for its arithmetic.
    assert not is_fused("mali-g610", attention.case(197, 197, (64, 64), (12, 12)))
    assert not is_fused("mali-g610", forward(197, 197, (128, 128), (12, 12)))
    assert not is_fused("mali-g610", forward(16, 197, (64, 64), (1, 1)))
    assert not is_fused("mali-g610", forward(1, 64, (64, 64), (12, 12)))


def simulate(profile):
    function, *arrays = forward(9, 23, masks=attention.padding(1, 9, 23), is_causal=True)
    arrays[1][0, 5], arrays[2][0, 5] = np.nan, np.nan
    assert attention.kinds(attention.check(simulated(profile), function, *arrays).executable) == ["attention"]


@pytest.mark.parametrize("profile", ["mali-g610", pytest.param("mali-t628", marks=pytest.mark.exhaustive)])
def test_fused_attention_has_no_bad_access_or_uninitialised_read(oclgrind, profile):
    assert not oclgrind(simulate, profile)[1][:3000]
