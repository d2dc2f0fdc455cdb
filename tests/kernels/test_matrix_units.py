"""The GEMM on AMD's and Intel's matrix units, with their instructions emulated, and which devices get it."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.targets.opencl_kernels import amd, intel
from keras_gpubackend.core import lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.errors import DeviceWarning
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.target import Options
from tests.support import skeletons
from tests.support.graphs import check, random, run, trace
from tests.support.matrix_units import (
    always_splitting,
    check_ragged_rows,
    check_tiling,
    formats,
    uses_matrix_units,
)

# Each generation's target, and the profile that it is tested under.
UNITS = {
    "rdna3": (amd, "rx-7900xtx"),
    "rdna4": (amd, "rx-7900xtx"),
    "xmx8": (intel, "arc-a770"),
    "xmx16": (intel, "arc-a770"),
}
DTYPES = "float16", "bfloat16", "int8"
ROCM, ARC = (limits.known_devices()[key] for key in ("rx-7900xtx", "arc-a770"))


def emulating(unit, **fields):
    real = selection.open_device("opencl")
    if real.driver.profile.family != "cpu":
        pytest.skip("Only a CPU emulates matrix instructions.")
    profile = limits.imitate(real.driver.profile, UNITS[unit][1])
    return Device(real.label, real.driver, dataclasses.replace(profile, matrix_unit=unit, **fields))


def each_tiling():
    quick = {("rdna3", 3), ("rdna4", 4), ("xmx8", 6), ("xmx16", 4)}
    rows = [(unit, i) for unit, (x, _) in UNITS.items() for i, row in enumerate(x.TILINGS) if row.planes == 1]
    cases = [(*row, dtype) for row, dtype in zip(rows, itertools.cycle(DTYPES))]
    return [x if x[:2] in quick else pytest.param(*x, marks=pytest.mark.exhaustive) for x in cases]


@pytest.mark.parametrize("unit, number, dtype", each_tiling())
def test_each_tiling_is_right(unit, number, dtype):
    target, device = UNITS[unit][0], skeletons.trusted(emulating(unit))
    with mock.patch.object(target, "TILINGS", [tiling := target.TILINGS[number]]):
        assert formats(check_tiling(device, tiling, dtype)) == {dtype}


@pytest.mark.exhaustive
@pytest.mark.parametrize("unit", ["rdna3", "xmx8"])
def test_convolutions_and_fused_epilogues_are_right(unit):
    device = skeletons.trusted(emulating(unit))
    for channels, stride in ((8, 1), (3, 2)):
        program = skeletons.convolve(device, (2, 7, 6, channels), (3, 3, channels, 12), stride, "float16")
        assert formats(program) == {"float16"}
    assert uses_matrix_units(skeletons.column_statistics(device, 70, 40, "bfloat16"))
    assert uses_matrix_units(skeletons.gated_loops(device, 35, 24, 4, "float16"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tiling", [x for x in intel.TILINGS if x.planes == 2], ids=lambda x: f"{x.workgroup}"
)
def test_each_tiling_for_split_float32_is_right(tiling):
    with mock.patch.object(intel, "TILINGS", [tiling]), always_splitting():
        assert formats(check_tiling(skeletons.trusted(emulating("xmx8")), tiling, "float32")) == {
            "three products"
        }


def test_rows_that_end_within_a_vector_are_read_in_vectors_and_masked():
    check_ragged_rows(skeletons.trusted(emulating("xmx8")), "float16")


def test_split_float32_is_within_2e_5_of_float64():
    graph, (a, b) = trace(lax.matmul, random(37, 1000), random(1000, 28, seed=1))
    with always_splitting():
        [actual] = run(program := Program(graph, skeletons.trusted(emulating("xmx8"))), [a, b])
    exact = a.astype("float64") @ b.astype("float64")
    assert formats(program) == {"three products"}
    assert np.linalg.norm(actual - exact) < 2e-5 * np.linalg.norm(exact)


@pytest.mark.exhaustive
def test_a_wrong_layout_fails_the_self_test_and_multiply_adds_take_over(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def with_sums_of_rdna4(dtype):
        instruction, registers = right(dtype)
        return dataclasses.replace(instruction, c=amd.GENERATIONS["rdna4"](dtype)[0].c), registers

    right, pair = amd.GENERATIONS["rdna3"], [random(24, 24, dtype="float16")] * 2
    assert uses_matrix_units(check(emulating("rdna3"), lax.matmul, *pair))
    monkeypatch.setitem(amd.GENERATIONS, "rdna3", with_sums_of_rdna4)
    with pytest.warns(DeviceWarning, match=r"matmul_mma \(float16\) gave wrong results"):
        assert not uses_matrix_units(check(emulating("rdna3", name="another card"), lax.matmul, *pair))


@pytest.mark.parametrize(
    "report, unit, subgroup",
    [
        (ROCM, "rdna3", 32),
        (ROCM | {"name": "gfx1201", "driver_version": "3652.0 (PAL,LC)"}, "rdna4", 32),
        (ROCM | {"name": "gfx1030"}, "", 32),
        (ROCM | {"wavefront_width": 64}, "", 32),
        (ROCM | {"driver_version": "3452.0 (HSA1.1,LC)"}, "", 32),
        (ROCM | {"name": "gfx900", "driver_version": "3240.6 (PAL,HSAIL)"}, "", 1),
        (ROCM | {"name": "AMD Radeon RX 7900 XTX (radeonsi, navi31)", "driver_version": "24.2.8"}, "", 1),
        (ARC, "xmx8", 8),
        (ARC | {"sub_group_sizes": [16, 32]}, "xmx16", 8),
        (ARC | {"sub_group_sizes": []}, "", 8),
        (ARC | {"name": "Mesa Intel(R) Arc(tm) A770 Graphics (DG2)", "extensions": "cl_khr_fp16"}, "", 1),
    ],
)
def test_only_a_driver_that_can_build_the_instructions_gets_them(report, unit, subgroup):
    profile, pair = limits.profile_of(report), [ir.Value((256, 256), "float16") for _ in range(2)]
    assert (profile.matrix_unit, profile.subgroup, profile.peak.matrix_flops > 0) == (
        unit,
        subgroup,
        bool(unit),
    )
    kernels = compile(ir.Graph(pair, [ir.apply("matmul", *pair)]), profile).kernels()
    assert any("mma" in kernel.name for kernel in kernels) == bool(unit)


def test_a_gpu_that_imitates_another_vendor_gets_neither_its_shuffles_nor_its_matrix_units():
    for real, wanted in (("rx-7900xtx", "arc-a770"), ("arc-a770", "rx-7900xtx")):
        profile = limits.imitate(limits.published(real), wanted)
        assert (profile.matrix_unit, profile.subgroup, profile.amd_builtins) == ("", 1, False)


@pytest.mark.parametrize(
    "key, dtype, math, expected",
    [
        ("arc-a770", "float32", "default", True),
        ("arc-a770", "float32", "fast", True),
        ("arc-a770", "float32", "exact", False),
        ("rx-7900xtx", "float32", "default", False),  # Its matrix units are only twice as fast.
        *((key, "int8", "default", True) for key in ("rx-7900xtx", "arc-a770", "tesla-t4", "h100")),
    ],
)
def test_a_large_matmul_takes_the_matrix_units_where_that_pays(key, dtype, math, expected):
    pair = [ir.Value((2048, 2048), dtype) for _ in range(2)]
    executable = compile(
        ir.Graph(pair, [ir.apply("matmul", *pair)]), limits.published(key), (), Options(math)
    )
    assert any("mma" in kernel.name for kernel in executable.kernels()) == expected
