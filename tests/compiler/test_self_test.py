"""A faulty driver gives the reference's results and one warning, or a clear error."""

import dataclasses
import os
import re
import tempfile
import warnings
from unittest import mock

import numpy as np
import pytest
from keras import ops  # noqa: F401 - It defines attention.

import keras_gpubackend
from keras_gpubackend.codegen.target import Skeleton
from keras_gpubackend.compiler import compile, self_test
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.core import lax
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.errors import DeviceError, DeviceWarning
from keras_gpubackend.skeletons import maps
from tests.standin.harness import on_standin
from tests.support.graphs import check, random, trace
from tests.support.skeletons import profile_like

DESKTOP, MALI, CUDA = "amd-rx5500xt", "mali-g610", "cuda"
slow = pytest.mark.exhaustive


def opened(name, fault=("$^", "")):
    """Open a device as a new process would. Its compiler replaces the `fault`'s pattern in every source."""
    real = selection.open_device(CUDA if name == CUDA else "opencl")
    driver = mock.Mock(wraps=real.driver)
    for field in (
        "profile",
        "is_gpu",
        "max_groups",
        "has_watchdog",
        "overlaps_writes",
        "has_graphs",
        "build_threads",
    ):
        setattr(driver, field, getattr(real.driver, field))
    driver.version = f"{real.driver.version} with {fault}"
    driver.build = lambda source: real.driver.build(re.sub(*fault, source))
    driver.prebuild = lambda programs: (name for name in ())
    return Device(real.label, driver, None if name == CUDA else profile_like(driver.profile, name))


@pytest.fixture(autouse=True)
def own_outcomes(monkeypatch, tmp_path):
    selection.open_device("opencl")  # PoCL's own cache stays where it is.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def loss(device):
    """A dense layer with weights in float16, normalised, and its cross-entropy."""

    def function(x, weights):
        y = lax.matmul(x, lax.cast(weights, "float32"))
        y = lax.div(y, lax.sqrt(lax.sum(lax.mul(y, y), 1, keepdims=True)))
        return lax.log(lax.sum(lax.exp(y), 1))

    return check(device, function, random(24, 40), random(40, 128, dtype="float16"))


def warning_of(function, *arguments):
    """Return the one warning that the call gives, if any."""
    with warnings.catch_warnings(record=True, action="always", category=DeviceWarning) as caught:
        function(*arguments)
    messages = [str(warning.message) for warning in caught if warning.category is DeviceWarning]
    assert len(messages) <= 1
    return "".join(messages)


def meets_fault(name, pattern, replacement, expected):
    device = opened(name, (pattern, replacement))
    if expected.startswith("turned off"):
        assert f"({expected})" in warning_of(loss, device)
        assert not warning_of(loss, device)
    else:
        with pytest.raises(DeviceError, match=f"cannot compute this correctly.*{expected}"):
            loss(device)


# A load through a pointer to a vector, from one vector too far back.
ALIGNED_LOAD = r"= \(\*\(((?:__global )? *float4) \*\)\((b\d+) \+ ([^;]*)\)\);", r"= *(\1 *)(\2 + (\3 & ~4));"
OPENCL_FAULTS = [
    (DESKTOP, r"\bbarrier\(", "mem_fence(", "turned off: workgroup reductions, matmul"),
    (DESKTOP, *ALIGNED_LOAD, "turned off: vector loads"),
    (DESKTOP, "vstore_half_rte", "vstore_half_rtz", "turned off: half conversions"),
    (DESKTOP, r"\blog\(", "log2(", "turned off: built-in logarithms"),
    (DESKTOP, r"\bsqrt\(", "1.001f * sqrt(", r"sqrt \(float32\) gave wrong results"),
    (MALI, r"vload4\(0, ([^;]*)\);", r"vload4(0, \1).s1023;", "turned off: vector loads"),
    (MALI, r"return vload_half", "return 2 * vload_half", "turned off: half conversions"),
    (MALI, r"\bsqrt\(", "cbrt(", r"sqrt \(float32\) gave wrong results"),
    (MALI, r"\.lo\b", ".none", "turned off: vectors"),
    (MALI, r"(p\d+) \+= \d+;", r"\1 += 0;", "turned off: matmul"),
    pytest.param(MALI, r"vstore4\(", "no_such(", "turned off: vector loads", marks=slow),
    pytest.param(MALI, r"mul_hi\(", "min(", r"map \(float32\) gave wrong results", marks=slow),
    pytest.param(MALI, r"convert_uint4\(", "1 + convert_uint4(", "turned off: vectors", marks=slow),
    pytest.param(DESKTOP, r"\bmin\(", "no_such(", r"did not compile", marks=slow),
]
CUDA_FAULTS = [
    (r"__syncthreads\(\);", "", "turned off: workgroup reductions, matmul"),
    (*ALIGNED_LOAD, "turned off: vector loads"),
    (r'("=h"\(y\) : "f"\(x)', r"\1 * 0.9998f", "turned off: half conversions"),
    ("__shfl_xor_sync", "__shfl_up_sync", "turned off: shuffles"),
    (r"\blog\(", "log2(", r"log \(float32\) gave wrong results"),
]


@pytest.mark.parametrize(("name", "pattern", "replacement", "expected"), OPENCL_FAULTS)
def test_a_fault_of_an_opencl_driver_is_avoided_or_refused(name, pattern, replacement, expected):
    meets_fault(name, pattern, replacement, expected)


@pytest.mark.parametrize(("pattern", "replacement", "expected"), CUDA_FAULTS)
@on_standin()
def test_a_fault_of_a_cuda_driver_is_avoided_or_refused(pattern, replacement, expected):
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        meets_fault(CUDA, pattern, replacement, expected)


@pytest.mark.parametrize("name", [DESKTOP, MALI])
def test_a_sound_driver_gives_no_warning_and_a_warm_start_generates_no_case(name, monkeypatch):
    assert not warning_of(loss, opened(name))
    monkeypatch.setattr(self_test, "tests_of", None)
    before = keras_gpubackend.stats()["launches"]
    program = loss(device := opened(name))
    assert keras_gpubackend.stats()["launches"] - before == len(program.executable.main.steps)
    assert not device.profile.plain


def test_only_what_is_used_is_tested():
    device = opened(MALI, (r"\bsqrt\(", "cbrt("))
    assert not warning_of(check, device, lax.exp, random(99))


@pytest.mark.parametrize("name", ["cpu-8", "mali-t628", "mali-g610", "videocore-iv", "intel-hd630", "h100"])
def test_each_case_reaches_the_kind_of_kernel_that_it_is_for(name):
    is_cpu = name == "cpu-8"
    profile = (
        profile_like(selection.open_device("opencl").profile, name) if is_cpu else limits.published(name)
    )
    unused = {"generic", *(("merge", "segments") if is_cpu else ("heap",))}
    kinds = {kind for row in target_for(profile).skeletons.values() for kind in row.cases} - unused
    for kind in sorted(kinds):
        [trial] = self_test.trials([f"{kind}:float16"], profile, "default")
        assert kind in {use.split(":")[0] for kernel in trial.executable.kernels() for use in kernel.uses}


def test_a_skeleton_cannot_be_registered_without_a_case(monkeypatch):
    target = target_for(profile := limits.published(MALI))
    with pytest.raises(ValueError, match="skeleton for map has no case"):
        dataclasses.replace(target, skeletons={"map": Skeleton(maps.emit)})
    monkeypatch.setitem(target.skeletons, "map", Skeleton(maps.emit, cases=target.skeletons["reduce"].cases))
    with pytest.raises(ValueError, match="kind 'map' needs a self-test"):
        compile(trace(lax.exp, np.ones(3, "float32"))[0], profile)
