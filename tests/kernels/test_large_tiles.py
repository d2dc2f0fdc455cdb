"""Which tiles a large GEMM gets on NVIDIA's cards, and that the widest tiles and loads are right."""

from unittest import mock

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.lowering.conv import convolution
from keras_gpubackend.compiler.targets import cuda_kernels
from keras_gpubackend.core import lax
from keras_gpubackend.runtime import limits
from keras_gpubackend.target import GemmProblem, Target
from tests.kernels.test_cuda_gemm import card, matmuls_of
from tests.standin.harness import on_standin
from tests.support import skeletons
from tests.support.graphs import check, random


def schedule(m, k, n, dtype="bfloat16"):
    problem = GemmProblem(1, m, 1, k, n, dtype, invariant=False, transposed=False)
    return cuda_kernels.gemm.SKELETON.schedule(limits.published("h100"), problem)


@pytest.mark.parametrize(
    "m, k, n, results",
    [
        (8192, 8192, 8192, 128 * 256),
        (8192, 3072, 768, 128 * 128),  # The largest tiles would leave the second wave half empty.
        (2**17, 576, 64, 128 * 64),
    ],
)
def test_the_largest_tiles_are_chosen_where_they_fill_the_card(m, k, n, results):
    tiling, chunk, _ = schedule(m, k, n)
    assert (tiling.block_m * tiling.block_n, chunk) == (results, 0)


def test_a_long_sum_is_split_for_accuracy_sooner_in_float32_than_in_halves():
    assert 0 < schedule(8192, 8192, 8192, "float32").chunk <= 4096
    assert 0 < schedule(8192, 2**16, 8192).chunk <= 2**14


@on_standin()
def test_the_largest_tiles_sum_their_columns():
    for tiling in cuda_kernels.gemm.MMA_TILINGS[:2]:
        with mock.patch.object(cuda_kernels.gemm, "MMA_TILINGS", [tiling]):
            [kernel] = matmuls_of(skeletons.column_statistics(card(), 261, 260, "bfloat16"))
            assert kernel.group == 256


@on_standin()
def test_a_convolution_of_three_channels_is_right_when_they_are_padded_to_four():
    with mock.patch.object(convolution, "WORTH_PADDING", 0):
        skeletons.convolve(card(), (2, 9, 8, 3), (3, 3, 3, 16), 2, "float16")


def test_a_large_convolution_of_an_rgb_image_has_no_narrow_loads():
    x, kernel = ir.Value((32, 128, 128, 3), "float16"), ir.Value((3, 3, 3, 32), "float16")
    y = ir.apply("conv", x, kernel, strides=(1, 1), padding=((1, 1), (1, 1)), dilations=(1, 1))
    kernels = compile(ir.Graph([x, kernel], [y]), limits.published("h100")).kernels()
    [source] = [kernel.source for kernel in kernels if kernel.name.startswith("matmul")]
    assert '"n"(8)' in source and "const ushort *)" not in source


@on_standin()
def test_an_argmax_down_columns_takes_vectors_and_finds_the_first_maximum_or_nan():
    x = np.round(random(7, 72))
    x[[2, 5], 3] = np.nan
    with mock.patch.object(Target, "saturating_items", 1):
        program = check(card(), lambda x: [lax.reduce(op, x, 0) for op in ("argmax", "argmin")], x)
    assert all("float4" in kernel.source for kernel in program.executable.kernels())
