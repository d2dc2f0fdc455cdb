"""The GEMM for NVIDIA GPUs: its tilings, for multiply-adds and for tensor cores."""

from keras_gpubackend.skeletons.gemm import heuristics, mma, tiled
from keras_gpubackend.target.profile import DeviceProfile

from . import gemm_mma, ptx

# With at most 128 threads, two blocks fit an SM however many registers they use, and one fits the limit of a
# small Tegra. 256 threads with 8 x 8 accumulators take 147 registers each, and spill if held to 128.
TILINGS = (
    tiled.Tiling(block_m=128, block_n=128, block_k=8, thread_m=8, thread_n=16),
    tiled.Tiling(block_m=128, block_n=64, block_k=8, thread_m=8, thread_n=8),
    tiled.Tiling(block_m=128, block_n=32, block_k=8, thread_m=8, thread_n=4),
    *heuristics.SMALL_TILINGS,
    *heuristics.SLICED_TILINGS,
)
# For tensor cores and 16-bit operands. The largest tiles have 256 threads and an SM to themselves, so nothing
# hides their epilogues, but they read a quarter less from L2 than 128 x 128 does.
MMA_TILINGS = (
    mma.Tiling(block_m=128, block_n=256, block_k=32, thread_m=8, thread_n=16, stages=4),
    mma.Tiling(block_m=256, block_n=128, block_k=32, thread_m=8, thread_n=16, stages=4),
    mma.Tiling(block_m=128, block_n=128, block_k=32, thread_m=8, thread_n=16, stages=4),
    mma.Tiling(block_m=128, block_n=64, block_k=32, thread_m=8, thread_n=8, stages=4),
    mma.Tiling(block_m=64, block_n=128, block_k=32, thread_m=8, thread_n=8, stages=4),
    mma.Tiling(block_m=64, block_n=64, block_k=32, thread_m=4, thread_n=8, stages=4),
    mma.Tiling(block_m=32, block_n=32, block_k=32, thread_m=2, thread_n=4, stages=4),
    mma.Tiling(block_m=64, block_n=16, block_k=32, thread_m=2, thread_n=4, stages=4),
    mma.Tiling(block_m=16, block_n=64, block_k=32, thread_m=2, thread_n=4, stages=4),
    mma.Tiling(block_m=32, block_n=32, block_k=64, thread_m=2, thread_n=8, slices=4, stages=4),
    mma.Tiling(block_m=32, block_n=16, block_k=128, thread_m=4, thread_n=4, slices=8, stages=4),
)


def tilings(profile: DeviceProfile, format: str) -> list[tiled.Tiling]:
    return [*mma.tilings(MMA_TILINGS, ptx.instructions(profile), profile, format), *TILINGS]


SKELETON = mma.skeleton(tilings, gemm_mma.Writer)
