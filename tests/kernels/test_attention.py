"""The fused attention kernels: on a CPU, as for desktop GPUs, under Oclgrind, and on the CUDA stand-in."""

import dataclasses
import re

import keras
import numpy as np
import pytest
from keras import ops

from keras_gpubackend import GradientTape
from keras_gpubackend.compiler.pipeline import compile
from keras_gpubackend.core import bind_many, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir.primitives.attention import Pattern, ScoreMod
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.cuda.nvrtc import Nvrtc
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.skeletons.attention import fma_tiles
from keras_gpubackend.target import Options
from keras_gpubackend.target.kernel import program_source
from keras_gpubackend.transforms.gradient import vjp
from tests.standin import build, harness
from tests.standin.harness import on_standin
from tests.support import skeletons, spills
from tests.support.attention import case, check, compare, kinds, padding
from tests.support.graphs import random, run, trace
from tests.support.oclgrind import simulated

FUSED = ["attention", "attention_dkdv", "attention_dq"]
ON_MATRIX_UNITS = [kind.replace("attention", "attention_mma") for kind in FUSED]


def causal(dtype="float32", depth=64):
    return case(131, 139, (depth, depth), (1, 1), dtype=dtype, is_causal=True)


def padded(dtype="float32"):
    return case(75, 133, (24, 40), (4, 2), 2, dtype, padding(2, 75, 133), is_causal=True)


def biased(dtype="float32"):
    """Some rows of the bias start with -inf, lie far below zero, or have only -inf before the diagonal."""
    bias = random(1, 2, 70, 131)
    bias[..., -1, :65], bias[..., 3, :], bias[..., 5, :6] = -np.inf, -1e9, -np.inf
    return case(70, 131, (13, 7), batch=2, dtype=dtype, bias=bias, is_causal=True, soft_cap=3.0)


def dropped(dtype="float32"):
    options = {"masks": padding(2, 35, 70), "window": 20, "zero_masked_rows": True, "keep": 0.7}
    return case(35, 70, (70, 9), batch=2, dtype=dtype, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def planned(profile, function, *arrays, tags=()):
    return compile(trace(function, *arrays, tags=tags)[0], limits.published(profile))


def card(**fields):
    """Return the CUDA stand-in with one multiprocessor, so that small cases take the large tiles."""
    driver = selection.open_device("cuda:0").driver
    return skeletons.trusted(
        Device("cuda:0", driver, dataclasses.replace(driver.profile, compute_units=1, **fields))
    )


@pytest.mark.parametrize("make", [slow(causal), slow(padded), biased, slow(dropped)])
def test_attention_and_its_gradients_are_three_kernels_that_agree_with_the_reference(make):
    device = skeletons.imitating("intel-hd630")
    device.profile = dataclasses.replace(device.profile, compute_units=1)
    assert kinds(check(device, *make()).executable) == FUSED


def one_head():
    """The cores split its query blocks, and the last blocks of queries and of keys are partial."""
    return case(517, 70, (20, 8), (1, 1), is_causal=True)


def in_halves():
    return padded("bfloat16")


@pytest.mark.parametrize(
    ("make", "width"),
    [
        (biased, 8),
        (padded, 4),
        (dropped, 16),
        (one_head, 8),
        *(slow(make, width) for make in (causal, biased, in_halves, one_head) for width in (4, 16)),
    ],
)
def test_on_a_cpu_attention_and_its_gradients_are_two_kernels(make, width):
    program = check(skeletons.imitating(f"cpu-{width}"), *make())
    assert kinds(program.executable) == ["attention", "attention_dqkv"]


@pytest.mark.parametrize("operand", range(4))
def test_a_nan_beyond_the_diagonal_reaches_what_it_does_in_the_reference(operand):
    function, *arrays = case(70, 70, (4, 4), (2, 2), is_causal=True)
    arrays[operand if operand < 3 else -3][0, 66 if operand in (1, 2) else 3, 1, 2] = np.nan
    check(skeletons.imitating("cpu-8"), function, *arrays)


@pytest.mark.parametrize("profile", ["cpu-8", "intel-hd630"])
def test_an_infinite_output_gradient_makes_the_same_nans_as_unfused_attention(profile):
    function, *arrays = case(9, 11, (4, 4), (1, 1))
    arrays[3][0, 2, 0, 1] = np.inf
    check(skeletons.imitating(profile), function, *arrays)


@pytest.mark.parametrize("profile", ["cpu-8", "intel-hd630"])
def test_fused_and_unfused_attention_cap_a_score_to_the_same_bits(profile):
    """With one key of one element there is no sum to reorder, and `row_max` is the score."""
    pattern, device = Pattern(soft_cap=3.0), skeletons.imitating(profile)
    tiling = 32 if profile == "cpu-8" else fma_tiles.TILINGS[-1]

    def scores(query, key, scale):
        fused = bind_many("attention_forward", query, key, key, scale, pattern=pattern, tiling=tiling)[1]
        unfused = ScoreMod(pattern, lax, [], None, None).cap_and_bias(query * key * scale)[0]
        return [ops.ravel(fused), ops.ravel(unfused)]

    graph, arrays = trace(scores, 3 * random(1, 64, 1, 1), random(1, 1, 1, 1), np.asarray(0.7, "float32"))
    np.testing.assert_array_equal(*run(Program(graph, device), arrays))


def simulate(name):
    device = simulated("intel-hd630")
    device.profile = dataclasses.replace(device.profile, compute_units=1)
    small = case(33, 9, (5, 3), bias=random(33, 9), masks=padding(1, 33, 9), keep=0.5, is_causal=True)
    assert kinds(check(device, *(globals()[name]() if name else small)).executable) == FUSED


@pytest.mark.exhaustive  # The test of every skeleton already has a small case.
@pytest.mark.parametrize("name", ["", "dropped"])
def test_the_kernels_have_no_bad_access_race_or_uninitialised_read(oclgrind, name):
    assert not oclgrind(simulate, name)[1][:3000]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("padded", "bfloat16"),
        *(slow(name, "float16") for name in ("causal", "biased", "dropped")),
        *(slow(name, "float32") for name in ("padded", "biased", "dropped")),
    ],
)
@on_standin(STANDIN_CARDS="9.0")
def test_the_cuda_kernels_agree_with_the_reference_and_use_tensor_cores(name, dtype):
    assert kinds(check(card(), *globals()[name](dtype)).executable) == ON_MATRIX_UNITS


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@on_standin(STANDIN_CARDS="7.5")
def test_turing_has_tensor_cores_only_for_float16(dtype):
    program = check(card(), *padded(dtype))
    assert kinds(program.executable) == (ON_MATRIX_UNITS if dtype == "float16" else FUSED)


@pytest.mark.exhaustive
@on_standin(STANDIN_CARDS="9.0")
def test_warps_share_the_rows_of_a_wide_head():
    program = check(card(), *case(35, 37, (264, 264), (1, 1), dtype="bfloat16"))
    assert kinds(program.executable) == ON_MATRIX_UNITS


@on_standin(STANDIN_CARDS="9.0")
def test_float32_on_tensor_cores_is_accurate_and_keeps_its_special_values():
    """There is no mask, so there is no slow path that could mend a wrong NaN."""
    graph, arrays = trace(*case(19, 21, (12, 8), (1, 1)))
    program, largest = Program(graph, card()), np.finfo("float32").max

    def compare_at(*operands):
        compare(program, graph, [*operands, *arrays[4:]])

    def with_element(x, number):
        return np.where(np.arange(x.size).reshape(x.shape) == 27, np.float32(number), x)

    query, key, value, d_output = arrays[:4]
    compare_at(query, key, value, d_output)
    compare_at(query * 1e-30, key * 1e30, value * 1e-25, d_output * 1e25)
    compare_at(query, key, with_element(value, largest), d_output * 1e-9)
    compare_at(np.abs(query), with_element(key, -np.inf), value, d_output)  # That key gets no weight.
    compare_at(query, key, with_element(value, np.inf), d_output)
    compare_at(with_element(query, np.nan), key, value, d_output)
    assert kinds(program.executable) == ON_MATRIX_UNITS


@pytest.mark.parametrize(
    ("profile", "dtype", "math", "expected"),
    [
        ("a100", "float32", "default", ON_MATRIX_UNITS),
        ("a100", "float32", "exact", FUSED),
        ("a100", "bfloat16", "exact", ON_MATRIX_UNITS),
        ("tesla-t4", "float16", "default", ON_MATRIX_UNITS),
        ("tesla-t4", "bfloat16", "default", FUSED),
        ("rx-7900xtx", "float16", "default", ON_MATRIX_UNITS),
        ("rx-7900xtx", "float32", "default", FUSED),  # Its units are only twice as fast as multiply-adds.
        ("arc-a770", "float32", "default", ON_MATRIX_UNITS),
    ],
)
def test_matrix_units_are_used_where_they_are_allowed_and_faster(profile, dtype, math, expected):
    graph, _ = trace(*case(9, 9, dtype=dtype))
    assert kinds(compile(graph, limits.published(profile), (), Options(math))) == expected


def test_float32_is_split_in_all_three_kernels_or_in_none():
    """An Arc has room for the split forward kernel at this size, but not for the split dK/dV kernel."""
    assert kinds(planned("arc-a770", *case(9, 9, (128, 128)))) == FUSED


@pytest.mark.exhaustive
@pytest.mark.parametrize("operand", range(4))
@on_standin(STANDIN_CARDS="9.0")
def test_on_tensor_cores_a_nan_in_float32_does_not_pass_the_diagonal(operand):
    function, *arrays = case(35, 35, (8, 8), (1, 1), is_causal=True)
    arrays[operand][0, 30 if operand in (1, 2) else 3, 0, 2] = np.nan
    assert kinds(check(card(), function, *arrays).executable) == ON_MATRIX_UNITS


def aligned(dtype):
    return case(37, 41, (24, 8), (1, 1), dtype=dtype)


@pytest.mark.parametrize(
    ("profile", "unit", "make", "dtype"),
    [
        ("rx-7900xtx", "rdna3", aligned, "float16"),
        slow("rx-7900xtx", "rdna3", padded, "bfloat16"),
        slow("rx-7900xtx", "rdna4", dropped, "float16"),
        slow("arc-a770", "xmx8", padded, "float16"),
        slow("arc-a770", "xmx8", biased, "float32"),
        slow("arc-a770", "xmx16", aligned, "bfloat16"),
    ],
)
def test_the_kernels_for_amd_and_intel_agree_with_the_reference_when_emulated(profile, unit, make, dtype):
    device = skeletons.imitating(profile)
    device.profile = dataclasses.replace(device.profile, compute_units=1, matrix_unit=unit)
    assert kinds(check(device, *make(dtype)).executable) == ON_MATRIX_UNITS


def source_for(profile, make, dtype):
    """Return the three kernels, with the large tiles that a device of one compute unit takes."""
    executable = compile(
        trace(*make(dtype))[0], dataclasses.replace(limits.published(profile), compute_units=1)
    )
    assert kinds(executable) == ON_MATRIX_UNITS
    return program_source([kernel for kernel in executable.kernels() if kernel.name.startswith("attention")])


def wide(dtype):
    return causal(dtype, 128)


@pytest.mark.parametrize(
    ("profile", "architecture", "dtype"),
    [
        ("h100", "sm_90", "bfloat16"),
        slow("h100", "sm_90", "float32"),
        slow("h100", "sm_120", "float32"),
        slow("tesla-t4", "sm_75", "float16"),
    ],
)
@pytest.mark.parametrize("make", [causal, *map(slow, (padded, biased, dropped, wide))])
def test_no_kernel_spills(profile, architecture, dtype, make):
    harness.require_toolkit()
    source = source_for(profile, make, dtype)
    log = Nvrtc(build.nvrtc(13)).compile(source, architecture, "--ptxas-options=-v")[1]
    print(re.findall(r"Used (\d+) registers", log))
    assert set(re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)) == {("0", "0")}


@pytest.mark.exhaustive
@pytest.mark.skipif(not (spills.has_amd() and spills.has_intel()), reason="`make test-spills` installs them.")
@pytest.mark.parametrize("make", [causal, dropped])
def test_the_compilers_of_amd_and_intel_use_matrix_instructions_and_spill_nothing(make):
    for_amd, for_intel = (source_for(profile, make, "float16") for profile in ("rx-7900xtx", "arc-a770"))
    assert "v_wmma_" in spills.amd_listing(for_amd, "gfx1100")
    assert " dpas.8x8" in spills.intel_listing(for_intel, "acm-g10")
    assert {*spills.on_amd(for_amd, "gfx1100").values(), *spills.on_intel(for_intel, "acm-g10").values()} == {
        0
    }


@pytest.mark.parametrize("profile", ["h100", "amd-rx5500xt"])
def test_a_layer_with_padding_a_causal_mask_and_dropout_writes_no_scores_to_memory(profile):
    layer, length = keras.layers.MultiHeadAttention(2, 16, dropout=0.1), 4096
    x, mask = random(2, length, 8), random(2, length, dtype="bool")
    layer.build(x.shape, x.shape)

    def step(x, mask):
        def forward(x):
            return [layer(x, x, value_mask=mask, use_causal_mask=True, training=True)]

        results, pull_back = vjp(forward, x)
        return [*results, *pull_back(results)]

    executable = planned(profile, step, x, mask)
    assert kinds(executable) == (ON_MATRIX_UNITS if profile == "h100" else FUSED)
    assert sum(launch.bytes_moved for launch in executable.main.launches()) < 2 * length**2


def test_a_new_length_or_batch_of_the_same_size_class_builds_no_kernel():
    def names(batch, length):
        def function(x):
            results, pull_back = vjp(lambda x: [ops.dot_product_attention(x, x, x, is_causal=True)], x)
            return [*results, *pull_back(results)]

        executable = planned("h100", function, random(batch, length, 2, 8), tags=["batch", "time"])
        assert kinds(executable) == ON_MATRIX_UNITS
        return [kernel.name for kernel in executable.kernels()]

    assert names(1, 129) == names(3, 301) == names(5, 1000)


def test_vectorized_map_stays_fused_and_second_derivatives_are_right():
    def attend(x):
        return ops.dot_product_attention(x, ops.cos(x), x, is_causal=True)

    def function(xs):
        with GradientTape() as outer:
            outer.watch(xs)
            with GradientTape() as inner:
                inner.watch(xs)
                loss = ops.sum(ops.square(ops.vectorized_map(attend, xs)))
            gradient = inner.gradient(loss, xs)
            penalty = ops.sum(ops.square(gradient))
        return [penalty, outer.gradient(penalty, xs)]

    xs, step = 0.5 * random(2, 1, 9, 1, 4), 2e-3 * random(2, 1, 9, 1, 4, seed=1)
    assert set(kinds(planned("h100", function, xs))) == set(ON_MATRIX_UNITS)
    with selection.use_device("reference"):
        (above, _), (below, _), (_, gradient) = (function(ops.array(xs + n * step)) for n in (1, -1, 0))
        np.testing.assert_allclose(above - below, 2 * np.sum(gradient.numpy() * step), rtol=1e-2)


def test_cases_that_the_fused_kernels_do_not_support_are_decomposed():
    def scaled(x, scale):
        return vjp(lambda scale: [ops.dot_product_attention(x, x, x, scale=scale)], scale)[1]([x])

    assert not kinds(planned("h100", *case(1, 300)))
    assert not kinds(planned("h100", scaled, random(1, 9, 1, 4), random()))
    assert not kinds(planned("mali-g610", *case(9, 9)))


@pytest.mark.parametrize(
    "options",
    [
        {"keys": 700, "depths": (64, 64), "heads": (4, 2), "batch": 2, "dtype": "bfloat16", "soft_cap": 3.0},
        {"keys": 5, "depths": (4, 20), "is_causal": True, "masks": [np.arange(5) > 0], "keep": 0.7},
    ],
)
def test_one_query_takes_one_kernel(options):
    program = check(skeletons.imitating("intel-hd630"), *case(1, **options))
    assert kinds(program.executable) == ["attention_row"]
