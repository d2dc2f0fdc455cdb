"""What the tests of the GEMM on NVIDIA's, AMD's and Intel's matrix units share."""

from unittest import mock

import numpy as np

from keras_gpubackend.core import lax
from keras_gpubackend.skeletons.gemm import operands
from tests.support.graphs import check, random


def always_splitting():
    return mock.patch.object(operands, "_splitting_pays", lambda *_: True)


def matmuls_of(program):
    return [kernel for kernel in program.executable.kernels() if kernel.name.startswith("matmul")]


def uses_matrix_units(program):
    return any("mma" in kernel.name for kernel in matmuls_of(program))


def formats(program):
    """Return the formats that the program multiplies on matrix units."""
    uses = (use.partition(":") for kernel in matmuls_of(program) for use in kernel.uses)
    return {format for kind, _, format in uses if kind == "matmul_mma"}


def check_tiling(device, tiling, dtype, steps=2):
    """Span several tiles along M, N and K: once aligned, and once ragged with both operands transposed."""

    def function(a, b, c, d):
        return [lax.matmul(a, b), lax.matmul(lax.transpose(c, (1, 0)), lax.transpose(d, (1, 0)))]

    per_half = 2 if dtype == "int8" else 1
    m, k, n = tiling.block_m + 8, (steps * tiling.block_k + 8) * per_half, tiling.block_n + 8
    shapes = (m, k), (k, n), (k - 2, m - 1), (n - 3, k - 2)
    return check(device, function, *(random(*shape, dtype=dtype) for shape in shapes))


def check_ragged_rows(device, dtype):
    """Multiply corners of matrices with aligned rows. What lies beside them must not reach the result."""

    def function(a, b):
        return lax.matmul(lax.slice(a, (0, 0), (19, 45)), lax.slice(b, (0, 0), (45, 21)))

    a, b = random(19, 48, dtype=dtype), random(45, 32, dtype=dtype)
    a[:, 45:] = b[:, 21:] = 100 if dtype == "int8" else np.nan
    [kernel] = matmuls_of(check(device, function, a, b))
    assert "const uint4 *" in kernel.source and "const ushort *)(b" not in kernel.source
