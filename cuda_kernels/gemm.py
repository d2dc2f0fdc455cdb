"""The GEMM for NVIDIA GPUs: whether a matmul runs on tensor cores, and which tilings it may have."""

import functools

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.skeletons.gemm import heuristics, tiled
from keras_gpubackend.skeletons.gemm.common import node_of
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

from . import gemm_mma, operands

# With at most 128 threads, two blocks fit an SM however many registers they use, and one fits the limit of a
# small Tegra. 256 threads with 8 x 8 accumulators take 147 registers each, and spill if held to 128.
TILINGS = (
    tiled.Tiling(block_m=128, block_n=128, block_k=8, thread_m=8, thread_n=16),
    tiled.Tiling(block_m=128, block_n=64, block_k=8, thread_m=8, thread_n=8),
    tiled.Tiling(block_m=128, block_n=32, block_k=8, thread_m=8, thread_n=4),
    *heuristics.SMALL_TILINGS,
    *heuristics.SLICED_TILINGS,
)
# For tensor cores and 16-bit operands. Two blocks of 128 threads fit an SM however many registers they use.
MMA_TILINGS = (
    gemm_mma.Tiling(block_m=128, block_n=128, block_k=32, thread_m=8, thread_n=16, stages=4),
    gemm_mma.Tiling(block_m=128, block_n=64, block_k=32, thread_m=8, thread_n=8, stages=4),
    gemm_mma.Tiling(block_m=64, block_n=64, block_k=32, thread_m=4, thread_n=8, stages=4),
    gemm_mma.Tiling(block_m=32, block_n=32, block_k=32, thread_m=2, thread_n=4, stages=4),
    gemm_mma.Tiling(block_m=64, block_n=16, block_k=32, thread_m=2, thread_n=4, stages=4),
    gemm_mma.Tiling(block_m=16, block_n=64, block_k=32, thread_m=2, thread_n=4, stages=4),
    gemm_mma.Tiling(block_m=32, block_n=32, block_k=64, thread_m=2, thread_n=8, slices=4, stages=4),
    gemm_mma.Tiling(block_m=32, block_n=16, block_k=128, thread_m=4, thread_n=4, slices=8, stages=4),
)


def mma_tilings(profile: DeviceProfile, format: str) -> list[gemm_mma.Tiling]:
    return list(gemm_mma.tilings(MMA_TILINGS, profile, format))


def schedule(profile: DeviceProfile, problem: GemmProblem, **choices: int) -> GemmSchedule:
    is_allowed = problem.dtype != "float32" or problem.math == "fast"  # TF32 keeps 10 bits of 23.
    tilings = mma_tilings(profile, problem.dtype) if is_allowed else []
    return heuristics.choose(tilings or TILINGS, profile, problem, **choices)


def alternatives(body: Body) -> list[tiled.Tiling]:
    tilings = mma_tilings(body.target.profile, node_of(body).params["format"])
    return heuristics.alternatives([*TILINGS, *tilings], body)


def emit(body: Body, group: Group) -> LaunchConfig:
    has_mma = isinstance(node_of(body).params["tiling"], gemm_mma.Tiling)
    return (gemm_mma if has_mma else tiled).Writer(body).write()


prepare = functools.partial(operands.for_tensor_cores, tilings=mma_tilings, fallback=TILINGS[0])
SKELETON = GemmSkeleton(
    schedule, emit, heuristics.CHOICES, is_tiled=True, alternatives=alternatives, prepare=prepare
)
