"""For AMD's GPUs under AMD's own driver: the desktop kernels, with shuffles, and with WMMA from RDNA 3 on."""

import dataclasses

from keras_gpubackend.skeletons.gemm import mma
from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import desktop, matrix_units
from .wmma import GENERATIONS, instructions

# `ds_swizzle` moves 32 bits within each 32 lanes. Its constant holds the lane's xor mask from bit 10 on, and
# its and mask in the lowest five bits.
SHUFFLE = "SHUFFLE_XOR({value}, {distance})"
SHUFFLE_MACRO = """
#define SHUFFLE_XOR(x, distance) \\
  __builtin_astype(__builtin_amdgcn_ds_swizzle(as_int(x), (distance) << 10 | 31), __typeof__(x))"""

# A fragment of c is 8 x 1 accumulators. RDNA gives each work-item up to 256 registers.
TILINGS = (
    mma.Tiling(block_m=128, block_n=128, block_k=32, thread_m=32, thread_n=2),
    mma.Tiling(block_m=128, block_n=64, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=64, block_n=64, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=32, block_n=32, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=64, block_n=16, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=16, block_n=64, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=32, block_n=32, block_k=64, thread_m=8, thread_n=1, slices=2),
)
# Two lanes share a row. Where more work-items do, they are in several waves.
ATTENTION = (
    matrix_units.AttentionTable(
        [(128, 32, 2, 16), (64, 32, 1, 16), (64, 32, 1, 8), (32, 32, 1, 8)], 128, prefetches=True
    ),
    matrix_units.AttentionTable([(16, 32, 1, 8), (16, 16, 1, 8)], 144),
)


def serves(profile: DeviceProfile) -> bool:
    return profile.family == "desktop" and (profile.amd_builtins or profile.matrix_unit in GENERATIONS)


def target(profile: DeviceProfile) -> Target:
    base = matrix_units.target(profile, instructions(profile), TILINGS, ATTENTION)
    preamble = desktop.DIALECT.preamble + SHUFFLE_MACRO
    return dataclasses.replace(
        base, dialect=dataclasses.replace(base.dialect, preamble=preamble, shuffle=SHUFFLE)
    )
