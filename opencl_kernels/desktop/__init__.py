"""For GPUs with fast local memory: coalesced loads, tiled GEMM and fused attention."""

import dataclasses
import functools

from keras_gpubackend.skeletons import SHARED, cases
from keras_gpubackend.skeletons.attention import flash, fma_tiles
from keras_gpubackend.skeletons.gemm import heuristics, tiled
from keras_gpubackend.target import GemmSkeleton, Target
from keras_gpubackend.target.policy import desktop_policy
from keras_gpubackend.target.profile import DeviceProfile

from .. import dialect

DIALECT = dataclasses.replace(
    dialect.DIALECT,
    # OpenCL contracts only within an expression, but a compiler that also serves CUDA or HIP must be told.
    preamble=dialect.DIALECT.preamble
    + """
INLINE float multiply(float a, float b) {
#pragma OPENCL FP_CONTRACT OFF
  return a * b;
}""",
    multiply="multiply({0}, {1})",
    lanewise=True,
    # Every desktop GPU converts halves, though NVIDIA's and Apple's drivers list no cl_khr_fp16.
    instructions=dialect.HALF_CONVERSIONS,
    shuffle="intel_sub_group_shuffle_xor({value}, {distance}u)",
)

# The number of registers differs widely between vendors, so the largest tile is a modest one.
TILINGS = (
    tiled.Tiling(block_m=128, block_n=64, block_k=8, thread_m=8, thread_n=4),
    tiled.Tiling(block_m=64, block_n=64, block_k=16, thread_m=4, thread_n=4),
    *heuristics.SMALL_TILINGS[1:],
    *heuristics.SLICED_TILINGS,
)
GEMM = GemmSkeleton(
    functools.partial(heuristics.choose, TILINGS),
    tiled.emit,
    heuristics.CHOICES,
    is_tiled=True,
    alternatives=functools.partial(heuristics.alternatives, TILINGS),
)
# Of Intel's 128 registers, half may hold accumulators.
ATTENTION_TILINGS = fma_tiles.TILINGS, 64
ATTENTION = flash.skeletons(lambda target, dtype: [ATTENTION_TILINGS])
SKELETONS = SHARED | cases.gemm_skeleton(cases.TILED_GEMM) | cases.tested_by(cases.ATTENTION, ATTENTION)


def target(profile: DeviceProfile) -> Target:
    spelling = dataclasses.replace(
        DIALECT, subgroup=profile.subgroup, byte_dot=dialect.BYTE_DOT * profile.integer_dot
    )
    return Target(profile, desktop_policy(profile.unified_memory), spelling, SKELETONS, {"": GEMM})
