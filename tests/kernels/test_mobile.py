"""The skeletons for mobile GPUs, on the OpenCL device that is here."""

import re

import numpy as np
import pytest

from keras_gpubackend import reference
from keras_gpubackend.core import bind, lax
from keras_gpubackend.engine.program import Program
from tests.support.graphs import check, check_each, random, run, trace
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
