"""Kernels generated for other devices' profiles and limits, run on the OpenCL device that is present."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.driver import BuildFailed
from keras_gpubackend.target.kernel import program_source
from tests.cases import crashes
from tests.support import ROOT, skeletons
from tests.support.opencl_1_1 import only_opencl_1_1  # noqa: F401 - It applies to every test here.
from tests.support.skeletons import imitating


def profiles(by_default, others):
    rest = [pytest.param(name, marks=pytest.mark.exhaustive) for name in others if name not in by_default]
    return [*by_default, *rest]


@pytest.fixture
def imitated(profile, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_DEVICE", "opencl")
    monkeypatch.setenv("GPUBACKEND_PROFILE", profile)
    monkeypatch.setenv("GPUBACKEND_STRICT", "1")
    assert selection.current_device().profile.name.endswith(profile)


def assert_kernel_tests_pass(*options):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.opencl_1_1", *options]
    done = subprocess.run(
        [*command, Path(__file__).with_name("test_kernels.py")],
        env=inherited | {"GPUBACKEND_DEVICE": "opencl"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("profile", profiles(["mali-t628"], ["intel-hd630", "mali-g610", "videocore-iv"]))
def test_the_kernel_tests_pass_as_opencl_c_1_1(imitated):
    assert_kernel_tests_pass()


@pytest.mark.parametrize(
    "profile", profiles(["mali-t628", "videocore-iv", "amd-rx5500xt"], limits.known_devices())
)
def test_the_five_crash_regression_cases_pass(imitated):
    for case in crashes.CASES:
        case(small=True)


@pytest.mark.parametrize("profile", ["videocore-iv", "adreno-304", "vivante-gc7000l"])
def test_a_kernel_keeps_within_256_bytes_of_arguments(profile):
    assert imitating(profile).profile.argument_bytes == 256
    assert_kernel_tests_pass(f"--like={profile}", "-k", "more_operands")


@pytest.mark.parametrize("profile", ["cpu-4", "cpu-16"])
def test_a_part_of_the_kernel_tests_passes_with_the_vectors_of_neon_and_of_avx_512(profile):
    skeletons.run_all(imitating(profile))
    chosen = "(views and shape1) or (any_axes and bool) or (own_functions and exp) or 67-259-65"
    assert_kernel_tests_pass(f"--like={profile}", "-k", chosen)


@pytest.mark.parametrize(
    "statement",
    [
        "long y;",
        "x[0] = convert_double2(0).x;",
        "vstore_half(0.0f, 0, x);",
        "x[0] *= 0.1;",
        "x[1L] = 0;",
        "f();",
    ],
)
def test_what_an_old_driver_would_refuse_is_refused_here(statement):
    function = "static void f(void) {}" * (statement == "f();")  # `static` came with 1.2.
    with pytest.raises(BuildFailed):
        imitating("mali-t628").driver.build(
            f"{function} __kernel void k(__global float *x) {{ {statement} }}"
        )


def test_a_layers_name_never_reaches_kernel_source(monkeypatch):
    def launched(name):
        device, seen = imitating("mali-t628"), []
        prepare = device.prepare
        monkeypatch.setattr(device, "prepare", lambda *launch: seen.append(launch) or prepare(*launch))
        with selection.use_device(device):
            model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, name=name)], name=f"{name}s")
            model.compile("sgd", "mse", metrics=[keras.metrics.MeanAbsoluteError(name=name)])
            model.fit(np.ones((4, 5)), np.ones((4, 3)), verbose=0)
        assert any(name in origin for *_, origin in seen)  # The name does reach error messages.
        return {program_source([kernel]) for kernel, *_ in seen}

    monkeypatch.setenv("GPUBACKEND_STRICT", "1")
    assert launched('"); }\n#error {0} %s $x \\ é\0') == launched("plain")
