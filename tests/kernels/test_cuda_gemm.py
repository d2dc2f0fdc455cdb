"""Every tiling of the CUDA GEMM on the stand-in, and the self-test that guards tensor cores."""

import dataclasses
import itertools
import os
import tempfile
from unittest import mock

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.targets import cuda_kernels
from keras_gpubackend.compiler.targets.cuda_kernels import attention_mma, gemm_mma
from keras_gpubackend.core import lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.errors import DeviceLostError, DeviceWarning
from keras_gpubackend.ir import dtypes
from keras_gpubackend.runtime import limits, peaks, selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.skeletons.gemm import operands, tiled
from keras_gpubackend.target import Options
from tests.standin.harness import on_standin
from tests.support import attention, skeletons
from tests.support.graphs import TOLERANCES, check, random, run, trace
from tests.support.matrix_units import (
    always_splitting,
    check_ragged_rows,
    check_tiling,
    formats,
    matmuls_of,
    uses_matrix_units,
)


def card(**fields):
    """Open the card with these limits, and without the self-test, which would replace a wrong kernel."""
    driver = selection.open_device("cuda:0").driver
    return skeletons.trusted(Device("cuda:0", driver, dataclasses.replace(driver.profile, **fields)))


def multiply(device, dtype):
    return uses_matrix_units(
        check(device, lax.matmul, random(9, 24, dtype=dtype), random(24, 7, dtype=dtype))
    )


@on_standin()
def test_each_tiling_in_float32_is_right():
    for tiling in cuda_kernels.gemm.TILINGS:
        with mock.patch.object(cuda_kernels.gemm, "TILINGS", [tiling]):
            check_tiling(card(), tiling, "float32")


@on_standin()
def test_each_tiling_and_convolutions_on_tensor_cores_are_right():
    device = card()
    for tiling, dtype in zip(cuda_kernels.gemm.MMA_TILINGS, itertools.cycle(["float16", "bfloat16"])):
        with mock.patch.object(cuda_kernels.gemm, "MMA_TILINGS", [tiling]):
            assert uses_matrix_units(check_tiling(device, tiling, dtype, tiling.stages))
    for channels, stride in ((8, 1), (3, 2)):
        program = skeletons.convolve(device, (2, 7, 6, channels), (3, 3, channels, 12), stride, "float16")
        assert [kernel.name[:10] for kernel in matmuls_of(program)] == 3 * ["matmul_mma"]
    assert uses_matrix_units(skeletons.column_statistics(device, 70, 40, "bfloat16"))
    assert len(matmuls_of(skeletons.gated_loops(device, 35, 24, 4, "float16"))) == 3


@on_standin()
def test_tiles_are_copied_asynchronously_where_the_card_can_and_a_missing_wait_shows():
    tiling = cuda_kernels.gemm.MMA_TILINGS[6]
    for can in (True, False):
        program = check_tiling(card(async_copies=can), tiling, "float16")
        assert any("cp.async.cg" in kernel.source for kernel in matmuls_of(program)) == can
    without_waits = mock.patch.object(gemm_mma.Writer, "wait", tiled.Writer.wait)
    with without_waits, pytest.raises(AssertionError, match="nan"):
        check_tiling(card(), tiling, "float16")


@on_standin(GPUBACKEND_MATH="fast")
def test_fast_math_multiplies_float32_as_tf32():
    device = card()
    with mock.patch.dict(TOLERANCES, float32=1e-3):
        assert multiply(selection.current_device(), "float32")  # After its self-test.
        for tiling in (cuda_kernels.gemm.MMA_TILINGS[i] for i in (0, 7, 10)):
            with mock.patch.object(cuda_kernels.gemm, "MMA_TILINGS", [tiling]):
                assert uses_matrix_units(check_tiling(device, tiling, "float32"))


@on_standin(STANDIN_CARDS="7.5")
def test_turing_multiplies_float16_on_its_tensor_cores_and_bfloat16_without():
    assert uses_matrix_units(check_tiling(card(), cuda_kernels.gemm.MMA_TILINGS[5], "float16"))
    assert not multiply(card(), "bfloat16")


@on_standin(STANDIN_CARDS="7.5")
def test_turing_reads_rows_that_end_within_a_vector_in_vectors_and_masks_them():
    for dtype in ("float16", "int8"):
        check_ragged_rows(card(), dtype)


def check_int8():
    for tiling in cuda_kernels.gemm.MMA_TILINGS[-3::2]:
        with mock.patch.object(cuda_kernels.gemm, "MMA_TILINGS", [tiling]):
            assert formats(check_tiling(card(), tiling, "int8")) == {"int8"}


@on_standin()
def test_int8_is_multiplied_on_tensor_cores():
    check_int8()


@on_standin(STANDIN_CARDS="7.5")
def test_int8_is_multiplied_on_the_tensor_cores_of_turing():
    check_int8()


def test_a_turing_card_without_tensor_cores_has_no_matrix_instructions():
    t4 = limits.published("tesla-t4")
    for name, has_them in (("NVIDIA GeForce GTX 1660 Ti", False), ("NVIDIA T600", False), ("Tesla T4", True)):
        profile = dataclasses.replace(t4, peak=peaks.of_nvidia(name, (7, 5), 24, 1500))
        assert bool(cuda_kernels.ptx.instructions(profile)) == has_them


@on_standin()
def test_float32_is_split_into_bfloat16_with_little_error():
    def function(a, b, half):
        wide = lax.cast(half, "float32")
        transposed = lax.transpose(wide, (1, 0))
        return [lax.matmul(*pair) for pair in ((a, b), (wide, b), (a, transposed), (wide, transposed))]

    with always_splitting(), mock.patch.dict(TOLERANCES, float32=2e-5):
        program = check(card(), function, random(72, 136), random(136, 72), random(72, 136, dtype="bfloat16"))
        assert formats(program) == {"three products", "two products", "bfloat16"}
        assert formats(skeletons.convolve(card(), (2, 7, 6, 8), (3, 3, 8, 12), 1)) == {"three products"}


@on_standin(STANDIN_CARDS="8.0")
def test_a_matmul_of_split_float32_has_the_infinities_and_nans_of_float32():
    numbers = [np.inf, -np.inf, np.nan, 0, 1, -1.7, 3.4028e38, 1e-30, 700.3]
    a = np.zeros((len(numbers), 8), "float32")
    a[:, 3] = numbers

    def function(a, half):
        return [lax.matmul(x, lax.transpose(a, (1, 0))) for x in (a, lax.cast(half, "float32"))]

    graph, arrays = trace(function, a, a.astype(dtypes.NUMPY["bfloat16"]))
    with always_splitting(), np.errstate(all="ignore"):
        results = run(program := Program(graph, card()), arrays)
        for actual, left in zip(results, arrays):
            np.testing.assert_allclose(actual, np.outer(left[:, 3].astype("float32"), a[:, 3]), rtol=3e-5)
    assert formats(program) == {"three products", "two products"}


@pytest.mark.parametrize(
    "card_id, math, size, splits",
    [
        ("h100", "default", 2048, True),
        ("a100", "default", 2048, True),
        ("h100", "exact", 2048, False),
        ("h100", "default", 64, False),  # It would take longer to split than to multiply.
        ("rtx-4060", "default", 2048, False),  # Its tensor cores are only twice as fast.
        ("tesla-t4", "default", 2048, False),
    ],
)
def test_float32_takes_the_tensor_cores_only_where_that_pays(card_id, math, size, splits):
    pair = [ir.Value((size, size), "float32") for _ in range(2)]
    executable = compile(
        ir.Graph(pair, [ir.apply("matmul", *pair)]), limits.published(card_id), (), Options(math)
    )
    assert any("mma" in kernel.name for kernel in executable.kernels()) == splits


@on_standin()
def test_rows_of_odd_length_are_copied_to_an_aligned_pitch_and_read_in_vectors():
    def function(a, b):
        return [lax.matmul(a, b), lax.matmul(lax.transpose(a, (1, 0)), a)]

    with mock.patch.object(operands, "WORTH_ALIGNING", 0):
        program = check(card(), function, random(37, 75, dtype="float16"), random(75, 29, dtype="float16"))
    assert all("cp.async.cg" in x.source and "cp.async.ca" not in x.source for x in matmuls_of(program))


@pytest.mark.exhaustive
@on_standin()
def test_the_self_test_disables_wrong_kernel_variants_one_by_one():
    fragments, packed = gemm_mma.TileLoader.fragments, attention_mma.Loader.packed
    reversed_ = mock.patch.object(
        gemm_mma.TileLoader, "fragments", lambda *a: [words[::-1] for words in fragments(*a)]
    )
    swapped = mock.patch.object(attention_mma.Loader, "packed", lambda self, a, b: packed(self, b, a))
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"], reversed_, swapped:
        device = selection.open_device("cuda:0")
        with pytest.warns(DeviceWarning, match=r"matmul_mma \(float16\) gave wrong results"):
            assert not multiply(device, "float16")
        with pytest.warns(DeviceWarning, match=r"attention_mma \(float16\) gave wrong results"):
            program = attention.check(device, *attention.case(9, 9, dtype="float16"))
        assert attention.kinds(program.executable) == ["attention", "attention_dkdv", "attention_dq"]
        assert device.profile.disabled == ("attention_mma", "matmul_mma")


@on_standin()
def multiply_with_misaligned_tiles(cache, first):
    os.environ["XDG_CACHE_HOME"], pointer = cache, gemm_mma.TileLoader._address
    gemm_mma.TileLoader._address = lambda *arguments: f"{pointer(*arguments)} + 2"
    if first:
        with pytest.raises(DeviceLostError, match="This was the self-test"):
            multiply(selection.open_device("cuda:0"), "float16")
    else:
        with pytest.warns(DeviceWarning, match="matmul_mma .* made it fail"):
            assert not multiply(selection.open_device("cuda:0"), "float16")


def test_a_kernel_variant_that_crashes_the_gpu_is_disabled_by_the_next_process(tmp_path):
    multiply_with_misaligned_tiles(cache=str(tmp_path), first=True)
    multiply_with_misaligned_tiles(cache=str(tmp_path), first=False)


@on_standin(GPUBACKEND_PROFILE="mali-t628")
def test_a_mobile_gpu_is_imitated_through_opencl_even_beside_a_card():
    with pytest.warns(DeviceWarning, match="cannot imitate mali-t628"):
        assert selection.current_device().profile.api == "opencl"
    multiply(selection.current_device(), "float32")


@on_standin()
def test_a_card_that_allows_only_small_work_groups_multiplies_and_sums():
    for group in (64, 32, 8):
        device = card(max_group=group)
        assert not multiply(device, "float16")  # The tensor cores' tiles need 128.
        check(device, lambda x: lax.sum(x, 1), random(3, 200))
