"""A faulty driver gives the reference's results and one warning, or a clear error."""

import dataclasses
import itertools
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest

import keras_gpubackend
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.targets import FEATURES, target_for
from keras_gpubackend.compiler.targets.opencl_kernels import desktop
from keras_gpubackend.core import bind, lax
from keras_gpubackend.engine import self_test
from keras_gpubackend.errors import DeviceError, DeviceLostError, DeviceWarning
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS, ELEMENTWISE
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC, SHORT_SUMS
from keras_gpubackend.runtime import limits, selection, settings
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.execution import known_answers
from keras_gpubackend.runtime.opencl import pocl_cache
from keras_gpubackend.skeletons import pointwise
from keras_gpubackend.target import Skeleton
from tests.standin.harness import on_standin
from tests.support import rig, skeletons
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
        "stack_bytes",
    ):
        setattr(driver, field, getattr(real.driver, field))
    driver.version = f"{real.driver.version} with {fault}"
    driver.build = lambda source: real.driver.build(re.sub(*fault, source))
    driver.prebuild = lambda programs: (name for name in ())
    return Device(real.label, driver, None if name == CUDA else profile_like(driver.profile, name))


@pytest.fixture(autouse=True)
def own_outcomes(monkeypatch, tmp_path):
    selection.open_device("opencl")  # This one keeps the usual cache.
    monkeypatch.setattr(settings, "cache_directory", lambda: tmp_path)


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


# A load through a pointer to a vector, from one vector too far back.
ALIGNED_LOAD = r"= \(\*\(((?:__global )? *float4) \*\)\((b\d+) \+ ([^;]*)\)\);", r"= *(\1 *)(\2 + (\3 & ~4));"
WRONG_ROOT = r"sqrt \(float32\) gave wrong results"
# Each has a pattern and its replacement, and then a list of what is given up, or else the error.
FAULTS = {
    (DESKTOP, "barrier"): (r"\bbarrier\(", "mem_fence(", ["workgroup reductions", "matmul"]),
    (DESKTOP, "vector load"): (*ALIGNED_LOAD, ["vector loads"]),
    (DESKTOP, "rounding to half"): ("vstore_half_rte", "vstore_half_rtz", ["native functions"]),
    (DESKTOP, "log"): (r"\blog\(", "log2(", ["built-in logarithms"]),
    (DESKTOP, "sqrt"): (r"\bsqrt\(", "1.001f * sqrt(", WRONG_ROOT),
    (MALI, "vector load"): (r"vload4\(0, ([^;]*)\);", r"vload4(0, \1).s1023;", ["vector loads"]),
    (MALI, "widening a half"): ("return vload_half", "return 2 * vload_half", ["native functions"]),
    (MALI, "sqrt"): (r"\bsqrt\(", "cbrt(", WRONG_ROOT),
    (MALI, "swizzle"): (r"\.lo\b", ".none", ["vectors"]),
    (MALI, "pointer step"): (r"(p\d+) \+= \d+;", r"\1 += 0;", ["matmul"]),
    (MALI, "min"): (r"\bmin\(", "max(", r"reduce \(float32\) gave wrong results"),
    (CUDA, "barrier"): (r"__syncthreads\(\);", "", ["workgroup reductions", "matmul"]),
    (CUDA, "vector load"): (*ALIGNED_LOAD, ["vector loads"]),
    (CUDA, "rounding to half"): (r'(cvt\.rn\.f16.*"f"\(x)', r"\1 * 0.9998f", ["native functions"]),
    (CUDA, "shuffle"): ("__shfl_xor_sync", "__shfl_up_sync", ["shuffles"]),
    (CUDA, "log"): (r"\blog\(", "log2(", r"log \(float32\) gave wrong results"),
}
MORE_FAULTS = {
    (DESKTOP, "min"): (r"\bmin\(", "no_such(", "did not compile"),
    (MALI, "vector store"): (r"vstore4\(", "no_such(", ["vector loads"]),
    (MALI, "mul_hi"): (r"mul_hi\(", "min(", r"map \(float32\) gave wrong results"),
    (MALI, "vector conversion"): (r"convert_uint4\(", "1 + convert_uint4(", ["vectors"]),
    (CUDA, "exp"): (r"expf\(", "exp2f(", ["native functions"]),
    (CUDA, "mul_hi"): ("__umulhi", "min", "The next process will"),
}


def meet(name, fault):
    pattern, replacement, expected = (FAULTS | MORE_FAULTS)[name, fault]
    device = opened(name, (pattern, replacement))
    if isinstance(expected, list):
        warning = warning_of(loss, device)
        assert re.findall("take the place of ([^;.]*)", warning) == expected, warning
        assert not warning_of(loss, device)
    else:
        with pytest.raises(DeviceError, match=f"self-test.*{expected}"):
            loss(device)


@on_standin()
def meet_on_standin(fault, cache):
    settings.cache_directory = lambda: Path(cache)
    meet(CUDA, fault)


@pytest.mark.parametrize(("name", "fault"), [*FAULTS, *(pytest.param(*x, marks=slow) for x in MORE_FAULTS)])
def test_a_drivers_fault_is_avoided_or_refused(name, fault, tmp_path):
    if name == CUDA:
        meet_on_standin(fault=fault, cache=str(tmp_path))
    else:
        meet(name, fault)


@pytest.mark.parametrize("name", [DESKTOP, MALI])
def test_a_sound_driver_gives_no_warning_and_a_warm_start_generates_no_case(name, monkeypatch):
    assert not warning_of(loss, opened(name))
    monkeypatch.setattr(self_test, "_tests", None)
    before = keras_gpubackend.stats()["launches"]
    program = loss(device := opened(name))
    assert keras_gpubackend.stats()["launches"] - before == len(program.executable.main.steps)
    assert not device.profile.disabled


def test_without_a_cache_a_process_still_tests_only_once(monkeypatch):
    monkeypatch.setattr(settings, "cache_directory", lambda: Path(__file__, "no folder"))
    check(device := opened(MALI), lax.exp, random(99))
    monkeypatch.setattr(self_test, "_tests", None)
    check(device, lax.exp, random(7, 5))


def test_only_what_is_used_is_tested():
    device = opened(MALI, (r"\bsqrt\(", "cbrt("))
    assert not warning_of(check, device, lax.exp, random(99))


@pytest.mark.parametrize("name", ["cpu-8", "mali-t628", "mali-g610", "videocore-iv", "intel-hd630", "h100"])
def test_each_case_reaches_the_kind_of_kernel_that_it_is_for(name):
    is_cpu = name == "cpu-8"
    profile = (
        profile_like(selection.open_device("opencl").profile, name) if is_cpu else limits.published(name)
    )
    unused = {"generic", *(("merge", "segments") if is_cpu else ("top_k",))}
    kinds = {kind for row in target_for(profile).skeletons.values() for kind in row.cases} - unused
    for kind in sorted(kinds):
        [test] = self_test.known_answers([f"{kind}:float16"], profile, "default")
        assert kind in {use.split(":")[0] for use in self_test.uses_of(test.executable.kernels())}


def test_a_skeleton_cannot_be_registered_without_a_case(monkeypatch):
    target = target_for(profile := limits.published(MALI))
    with pytest.raises(ValueError, match="skeleton for elementwise has no case"):
        dataclasses.replace(target, skeletons={"elementwise": Skeleton(pointwise.emit)})
    monkeypatch.setitem(
        target.skeletons, "elementwise", Skeleton(pointwise.emit, cases=target.skeletons["reduce"].cases)
    )
    with pytest.raises(ValueError, match="kind 'elementwise' needs a self-test"):
        compile(trace(lax.exp, np.ones(3, "float32"))[0], profile)


def losses(device):
    keras.utils.set_random_seed(0)
    with selection.use_device(device):
        x = keras.layers.Embedding(20, 32)(tokens := keras.Input((16,), dtype="int32"))
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(1, 32)(x, x))
        model = keras.Model(tokens, keras.layers.Dense(70, "softmax")(x))
        model.compile("adam", "sparse_categorical_crossentropy")
        batch = np.random.default_rng(0).integers(0, 20, (2, 4, 16))
        return [model.train_on_batch(*batch) for _ in range(3)]


def train(warning):
    def run():
        np.testing.assert_allclose(losses(selection.current_device()), losses(None), rtol=1e-4)

    assert re.fullmatch(warning, warning_of(run))


def in_new_process(function, *arguments, **variables):
    usual = {
        "XDG_CACHE_HOME": settings.cache_directory(),
        "GPUBACKEND_PROFILE": DESKTOP,
        "GPUBACKEND_DEVICE": "opencl",
        "POCL_CACHE_DIR": pocl_cache.root().parent,
    }
    call = f"import {__name__} as tests; tests.{function.__name__}(*{arguments})"
    done = rig.python("-c", call, **usual, **variables)
    assert done.returncode <= 0, done.stderr
    return done.returncode


def sum_rows(device):
    return check(device, lambda x: lax.sum(x, 1), random(3, 200))


def sum_with(barrier, warning):
    with barriers_as(barrier):
        assert re.fullmatch(warning, warning_of(sum_rows, selection.current_device()))


def barriers_as(text):
    dialect = dataclasses.replace(desktop.DIALECT, barrier=text)
    return mock.patch.object(desktop, "DIALECT", dialect)


def test_a_transformer_trains_right_with_faulty_barriers_and_no_pass_outlives_the_build_flags():
    assert in_new_process(sum_with, desktop.DIALECT.barrier, "") == 0
    warning = ".*reduce.*attention.*matmul.*"
    assert in_new_process(train, warning, POCL_EXTRA_BUILD_FLAGS="-Dbarrier=mem_fence") == 0


def test_a_kernel_that_kills_the_process_is_given_up_by_the_next():
    crash = "*(__global volatile int *)8 = 0;"
    assert in_new_process(sum_with, crash, "") < 0
    assert in_new_process(sum_with, crash, ".*reduce .* crashed.*workgroup reductions.*") == 0


SPIN = "{ volatile int spins = 1; while (spins) {} }"


def hang():
    known_answers.RUN_SECONDS = 2
    with pytest.raises(DeviceLostError, match=r"did not finish.*self-test"):
        sum_with(SPIN, "")


@slow
def test_a_kernel_that_never_ends_is_an_error_and_is_given_up_by_the_next_process():
    assert in_new_process(hang) == 0
    assert in_new_process(sum_with, SPIN, ".*reduce .* hung.*workgroup reductions.*") == 0


@pytest.mark.parametrize("has_child", [True, False])
def test_an_attempt_that_is_interrupted_or_under_way_elsewhere_condemns_nothing(has_child, monkeypatch):
    interrupt = mock.patch.object(known_answers.KnownAnswers, "run", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        sum_rows(opened(DESKTOP))
    if not has_child:
        monkeypatch.setattr(sys, "executable", "/no/such/python")
    with mock.patch.object(known_answers, "_in_child", wraps=known_answers._in_child) as in_child:
        assert not warning_of(sum_rows, opened(DESKTOP))
    assert in_child.call_count == 1


def test_a_pass_does_not_outlive_a_change_of_the_kernels(monkeypatch):
    sum_rows(opened(DESKTOP))
    monkeypatch.setattr(self_test, "_code_version", lambda: "another release")
    with barriers_as(""):
        assert "workgroup reductions" in warning_of(sum_rows, opened(DESKTOP))


def test_an_exported_file_carries_its_self_test(tmp_path):
    x, path = random(9, 12), tmp_path / "roots.kgpu"
    keras_gpubackend.export(lambda x: keras.ops.sqrt(x * x), path, x, profile=MALI)
    for launches in (2, 1):
        with selection.use_device(opened(MALI)):
            before = keras_gpubackend.stats()["launches"]
            np.testing.assert_allclose(keras_gpubackend.load(path)(x), abs(x), rtol=1e-6)
            assert keras_gpubackend.stats()["launches"] - before == launches
    with selection.use_device(opened(MALI, (r"\bsqrt\(", "cbrt("))):
        loaded = keras_gpubackend.load(path)
        for _ in range(2):
            with pytest.raises(DeviceError, match="self-test gave wrong results"):
                loaded(x)


def everything_but(device, *names):
    forms = {
        case.variant for row in target_for(device.profile).skeletons.values() for case in row.cases.values()
    }
    plain = {*forms, *FEATURES} - {"", *names}
    device.profile = dataclasses.replace(device.profile, disabled=tuple(plain))
    return device


@slow
@pytest.mark.parametrize("name", [DESKTOP, MALI, "cpu-8"])
def test_the_simplest_kernels_are_right_and_need_no_barrier(name):
    device = everything_but(skeletons.imitating(name))
    cases = [
        skeletons.row_reductions,
        skeletons.long_running_totals,
        skeletons.sorted_scatter,
        skeletons.largest,
    ]
    cases += [skeletons.products, skeletons.convolutions, skeletons.wide_depthwise, skeletons.gated_loops]
    cases += [skeletons.maps, skeletons.column_statistics, skeletons.fused_attention, skeletons.butterflies]
    for kernel in (kernel for case in cases for kernel in case(device).executable.kernels()):
        assert not kernel.cooperative and not kernel.name.startswith(("matmul", "attention", "depthwise"))


def test_a_binary_matmul_has_a_fallback_kernel_too():
    device = everything_but(skeletons.imitating(MALI))
    words = (random(*shape).view("uint32") for shape in ((1, 5, 2, 3), (1, 2, 3, 7)))
    [kernel] = check(device, lambda a, b: bind("hamming", a, b), *words).executable.kernels()
    assert kernel.name.startswith("reduce")


@slow
@pytest.mark.parametrize("name", [DESKTOP, MALI, "mali-t628", "videocore-iv"])
def test_a_sound_driver_passes_every_case_in_every_dtype(name, monkeypatch):
    device, computed = opened(name), ("float32", *dtypes.INTEGERS, "bool")
    uses = [f"elementwise:{dtype}" for dtype in dtypes.ALL] + [
        f"select:{dtype}:{dtype}" for dtype in computed
    ]
    for op, allowed in ELEMENTWISE.items():
        uses += [f"{op}:{x}:{'bool' if op in COMPARISONS else x}" for x in computed if x in allowed]
    uses += [f"cast:{a}:{b}" for a, b in itertools.permutations(computed, 2)]
    for a, b in itertools.permutations(dtypes.FLOATS + dtypes.INTEGERS, 2):
        uses += [f"bitcast:{a}:{b}"] * (dtypes.NUMPY[a].itemsize == dtypes.NUMPY[b].itemsize)
    uses += [f"matmul:{format}" for format in ARITHMETIC]
    uses += [f"{kind}:{dtype}" for kind in ("matvec", "depthwise") for dtype in dtypes.FLOATS]
    uses += [f"matvec:{dtype}" for dtype in dtypes.INTEGERS]
    uses += [f"attention{kind}:bfloat16" for kind in ("", "_dkdv", "_row") if name == DESKTOP]
    uses = [use for use in uses if not set(use.split(":")) & set(device.profile.missing_types)]
    assert not self_test.Tester(device, "default").run(uses)
    monkeypatch.setenv("GPUBACKEND_MATH", "fast")
    assert not self_test.Tester(device, "fast").run([f"matmul:{SHORT_SUMS}"])
