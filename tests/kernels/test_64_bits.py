"""float64, int64 and uint64 in each general skeleton, on each family of devices."""

import dataclasses

import numpy as np
import pytest

from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.lowering import matmul
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.core import lax
from keras_gpubackend.engine import self_test
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import COMPARISONS, ELEMENTWISE
from keras_gpubackend.runtime import limits
from keras_gpubackend.runtime.execution.known_answers import PASSED
from keras_gpubackend.target.kernel import program_source
from tests.standin import harness
from tests.support import skeletons
from tests.support.graphs import check, random, run, trace
from tests.support.spills import on_nvidia


@pytest.fixture(params=["cpu-8", "mali-g610", "intel-hd630"])
def family(request):
    """The host's OpenCL device has 64-bit types, so it can imitate a mobile GPU that has them too."""
    device = skeletons.imitating(request.param)
    device.profile = dataclasses.replace(device.profile, missing_types=())
    return device


@pytest.mark.parametrize("dtype", ["float64", "int64", pytest.param("uint64", marks=pytest.mark.exhaustive)])
def test_every_general_skeleton_agrees_with_the_reference(family, dtype):
    skeletons.general_skeletons(family, dtype)


def test_a_matmul_with_too_many_terms_for_one_kernel_is_split(kernel_device, monkeypatch):
    monkeypatch.setattr(matmul, "MAX_TERMS", 100)
    check(kernel_device, lax.matmul, random(3, 4, 5, dtype="float64"), random(3, 5, 4, dtype="float64"))


def test_scalar_built_in_functions_keep_all_64_bits():
    """The call is alone in its program, so that no other makes PoCL's build fall back on the full header."""
    x = random(37, dtype="float64")
    [y] = run(Program(trace(lax.cos, x)[0], skeletons.imitating("amd-rx5500xt")), [x])
    np.testing.assert_allclose(y, np.cos(x), rtol=1e-14)


def test_a_large_float64_matmul_compiles():
    x = np.broadcast_to(np.float64(0), (2048, 2048))
    assert compile(trace(lax.matmul, x, x)[0], limits.published("a100")).kernels()


def test_a_tiled_matmul_keeps_its_kernel_beside_64_bit_elementwise_ops():
    def kernels(function, dtype):
        graph, _ = trace(function, random(64, 64, dtype=dtype), random(64, 64))
        return {x.name for x in compile(graph, limits.published("intel-hd630")).kernels()}

    def between_casts(a, b):
        return lax.exp(lax.cast(lax.matmul(lax.cast(a, "float32"), b), "float64"))

    assert kernels(lax.matmul, "float32") < kernels(between_casts, "float64")


def test_float64_constants_are_passed_as_arguments(kernel_device):
    def kernels(number):
        program = check(kernel_device, lambda x: lax.mul(x, number), random(70, dtype="float64"))
        return [x.name for x in program.executable.kernels()]

    assert kernels(1 / 3) == kernels(-1e300)


def uses(profile, dtype):
    """Return every `Kernel.uses` entry that `dtype` can give. Floats are sorted by integer keys."""
    kinds = {kind for row in target_for(profile).for_64_bits.skeletons.values() for kind in row.cases}
    kinds -= {"user", "generic", "merge" if dtype == "float64" else "repair"}  # Only floats have NaNs.
    ops = [op for op, allowed in ELEMENTWISE.items() if dtype in allowed]
    return {
        *(f"{kind}:{dtype}" for kind in kinds),
        *(f"{op}:{dtype}:{'bool' if op in COMPARISONS else dtype}" for op in ops),
        *(f"cast:{a}:{b}" for other in ("float32", "int32") for a, b in ((dtype, other), (other, dtype))),
    }


@pytest.mark.parametrize("dtype", ["float64", "int64", pytest.param("uint64", marks=pytest.mark.exhaustive)])
def test_the_self_test_runs_each_kind_of_kernel_and_op_in_the_type_that_is_used(dtype):
    device = skeletons.imitating("intel-hd630")
    wanted = uses(device.profile, dtype)
    tests = self_test.known_answers(wanted, device.profile, "default")
    assert wanted <= {use for test in tests for use in self_test.uses_of(test.executable.kernels())}
    assert [test.run(device) for test in tests] == [PASSED] * len(tests)


def test_nvrtc_compiles_each_kind_of_kernel_and_op():
    harness.require_toolkit()
    profile = limits.published("h100")
    tests = self_test.known_answers(
        set().union(*(uses(profile, x) for x in dtypes.TYPES_64_BIT)), profile, "default"
    )
    kernels = {kernel.name: kernel for test in tests for kernel in test.executable.kernels()}
    assert kernels.keys() <= on_nvidia(program_source(list(kernels.values())), "sm_90").keys()
