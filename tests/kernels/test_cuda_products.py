"""Every tiling of the CUDA matrix product on the stand-in, and the self-test that guards tensor cores."""

import dataclasses
import itertools
import os
import tempfile
from unittest import mock

import pytest

import keras_gpubackend
from keras_gpubackend.compiler.targets import cuda_kernels
from keras_gpubackend.compiler.targets.cuda_kernels import tensor_product
from keras_gpubackend.core import lax
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.errors import DeviceLostError, DeviceWarning
from keras_gpubackend.skeletons import desktop_product
from tests.standin.harness import on_standin
from tests.support import skeletons
from tests.support.graphs import TOLERANCES, check, random


def card(**fields):
    """Open the card as a new process would."""
    driver = selection.open_device("cuda:0").driver
    return Device("cuda:0", driver, dataclasses.replace(driver.profile, **fields))


def uses_tensor_cores(program):
    return any(launch.kernel.name.startswith("matmul_mma") for launch in program.executable.main.launches())


def products_of(program):
    return [kernel for kernel in program.executable.kernels() if kernel.name.startswith("matmul")]


def multiply(device, dtype):
    return uses_tensor_cores(
        check(device, lax.matmul, random(9, 24, dtype=dtype), random(24, 7, dtype=dtype))
    )


def check_tiling(device, tiling, dtype, slabs=2):
    """More than one tile and slab each way: in vectors as they lie, and ragged with both transposed."""

    def function(a, b, c, d):
        return [lax.matmul(a, b), lax.matmul(lax.transpose(c, (1, 0)), lax.transpose(d, (1, 0)))]

    m, k, n = tiling.height + 8, slabs * tiling.depth + 8, tiling.span + 8
    shapes = (m, k), (k, n), (k - 2, m - 1), (n - 3, k - 2)
    return check(device, function, *(random(*shape, dtype=dtype) for shape in shapes))


@on_standin()
def test_each_tiling_in_float32_is_right():
    for tiling in cuda_kernels.product.TILINGS:
        with mock.patch.object(cuda_kernels, "TILINGS", [tiling]):
            check_tiling(card(), tiling, "float32")


@on_standin()
def test_each_tiling_and_convolutions_on_tensor_cores_are_right():
    device = card(tensor_cores=True)
    for tiling, dtype in zip(tensor_product.TILINGS, itertools.cycle(["float16", "bfloat16"])):
        with mock.patch.object(tensor_product, "TILINGS", [tiling]):
            assert uses_tensor_cores(check_tiling(device, tiling, dtype, tensor_product.MOST_STAGES))
    for channels, stride in ((8, 1), (3, 2)):
        program = skeletons.convolve(device, (2, 7, 6, channels), (3, 3, channels, 12), stride, "float16")
        assert [kernel.name[:10] for kernel in products_of(program)] == 3 * ["matmul_mma"]
    assert uses_tensor_cores(skeletons.column_statistics(device, 70, 40, "bfloat16"))
    assert len(products_of(skeletons.gated_loops(device, 35, 24, 4, "float16"))) == 3


@on_standin()
def test_slabs_are_copied_asynchronously_where_the_card_can_and_a_missing_wait_shows():
    tiling = tensor_product.TILINGS[3]
    for can in (True, False):
        program = check_tiling(card(tensor_cores=True, async_copies=can), tiling, "float16")
        assert any("cp.async.cg" in kernel.source for kernel in products_of(program)) == can
    hasty = mock.patch.object(tensor_product.Writer, "wait", desktop_product.Writer.wait)
    with hasty, pytest.raises(AssertionError, match="nan"):
        check_tiling(card(tensor_cores=True), tiling, "float16")


@on_standin(GPUBACKEND_MATH="fast")
def test_fast_math_multiplies_float32_as_tf32_once_the_self_test_has_passed():
    device = card()
    with mock.patch.dict(TOLERANCES, float32=1e-3):
        assert multiply(device, "float32") and device.profile.tensor_cores
        for tiling in (tensor_product.TILINGS[i] for i in (0, 4, 7)):
            with mock.patch.object(tensor_product, "TILINGS", [tiling]):
                assert uses_tensor_cores(check_tiling(device, tiling, "float32"))


@on_standin(STANDIN_CARDS="7.5")
def test_an_older_card_multiplies_halves_without_tensor_cores():
    assert not multiply(card(), "float16")


@on_standin()
def test_the_self_test_runs_at_the_first_product_of_halves_and_only_once():
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        device = card()
        assert not multiply(device, "float32") and device.profile.tensor_cores is None
        launches = [keras_gpubackend.stats()["launches"]]
        for opened in (device, card()):
            assert multiply(opened, "bfloat16")
            launches.append(keras_gpubackend.stats()["launches"])
        assert launches[1] - launches[0] > launches[2] - launches[1] == 1


@on_standin()
def test_tensor_cores_that_give_wrong_results_stay_off():
    piece = tensor_product.Slabs.piece
    wrong = mock.patch.object(tensor_product.Slabs, "piece", lambda *arguments: piece(*arguments)[::-1])
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"], wrong:
        for _ in range(2):
            with pytest.warns(DeviceWarning, match="stay off, because their self-test gave wrong results"):
                assert not multiply(card(), "float16")


@on_standin()
def multiply_with_misaligned_slabs(cache, first):
    os.environ["XDG_CACHE_HOME"], pointer = cache, tensor_product.Slabs._pointer
    tensor_product.Slabs._pointer = lambda *arguments: f"{pointer(*arguments)} + 2"
    if first:
        with pytest.raises(DeviceLostError, match="the tensor cores' self-test"):
            multiply(selection.open_device("cuda:0"), "float16")
    else:
        with pytest.warns(DeviceWarning, match="made the card fail"):
            assert not multiply(card(), "float16")


def test_a_self_test_that_loses_the_card_is_not_run_again(tmp_path):
    multiply_with_misaligned_slabs(cache=str(tmp_path), first=True)
    multiply_with_misaligned_slabs(cache=str(tmp_path), first=False)


@on_standin(GPUBACKEND_PROFILE="mali-t628")
def test_an_embedded_gpu_is_imitated_through_opencl_even_beside_a_card():
    with pytest.warns(DeviceWarning, match="cannot imitate mali-t628"):
        assert selection.current_device().profile.api == "opencl"
    multiply(selection.current_device(), "float32")


@on_standin()
def test_a_card_that_allows_only_small_groups_multiplies_and_sums():
    for group in (64, 32, 8):
        device = card(tensor_cores=True, max_group=group)
        assert not multiply(device, "float16")  # The tensor cores' tiles need 128.
        check(device, lambda x: lax.sum(x, 1), random(3, 200))
