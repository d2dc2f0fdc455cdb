"""CUDA C++ without headers: the dialect, and the matrix product for NVIDIA cards."""

import functools

from keras_gpubackend.codegen import desktop_product
from keras_gpubackend.codegen.target import Dialect, ProductSkeleton, Target
from keras_gpubackend.runtime.profile import DeviceProfile

# OpenCL's words for scalars. Its `char` is signed on every host; CUDA's is unsigned on a Jetson.
PREAMBLE = """typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
#define char signed char
__device__ __forceinline__ float as_float(uint x) { return __uint_as_float(x); }
__device__ __forceinline__ float as_float(int x) { return __int_as_float(x); }
__device__ __forceinline__ uint as_uint(float x) { return __float_as_uint(x); }
__device__ __forceinline__ int as_int(float x) { return __float_as_int(x); }
__device__ __forceinline__ uint as_uint(uint x) { return x; }
__device__ __forceinline__ uint as_uint(int x) { return (uint)x; }
__device__ __forceinline__ int as_int(uint x) { return (int)x; }
__device__ __forceinline__ int as_int(int x) { return x; }"""

DIALECT = Dialect(
    preamble=PREAMBLE,
    kernel='extern "C" __global__ void',
    function="__device__ inline ",
    global_memory="",
    local_memory="__shared__",
    restrict="__restrict__",
    global_id="(int)(blockIdx.x * blockDim.x + threadIdx.x)",
    local_id="(int)threadIdx.x",
    barrier="__syncthreads();",
    load="(*(const {type}{width} *)({pointer}))",  # The one use of vectors, and known to be aligned.
    shuffle="__shfl_xor_sync(0xffffffffu, {value}, {distance})",
    warp=32,
)

TILINGS = (
    desktop_product.Tiling(height=128, span=128, depth=8, rows=8, columns=8),
    desktop_product.Tiling(height=128, span=64, depth=8, rows=8, columns=8),
    desktop_product.Tiling(height=128, span=32, depth=8, rows=8, columns=4),
    *desktop_product.SMALL_TILINGS,
)


def target(profile: DeviceProfile) -> Target:
    # A block on the small Tegras has 32768 registers, too few for 256 threads with 8 x 8 sums each.
    tilings = TILINGS[1:] if profile.compute_capability in ((5, 3), (6, 2)) else TILINGS
    schedule = functools.partial(desktop_product.choose, tilings)
    return Target(profile, DIALECT, ProductSkeleton(schedule, desktop_product.emit))
