"""For Intel's GPUs with XMX engines, under Intel's own driver: the desktop kernels, with DPAS."""

from keras_gpubackend.skeletons.gemm import mma
from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import matrix_units
from .dpas import GENERATIONS, instructions

# A fragment of c is 8 x 1 accumulators. Each work-item has 128 registers, in subgroups of either size.
TILINGS = (
    mma.Tiling(block_m=128, block_n=128, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=128, block_n=64, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=64, block_n=64, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=32, block_n=32, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=64, block_n=16, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=16, block_n=64, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=32, block_n=32, block_k=64, thread_m=8, thread_n=2, slices=4),
)


def serves(profile: DeviceProfile) -> bool:
    return profile.family == "desktop" and profile.matrix_unit in GENERATIONS


def target(profile: DeviceProfile) -> Target:
    return matrix_units.target(profile, instructions(profile), TILINGS)
