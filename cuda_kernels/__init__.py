"""CUDA C++ without headers: the dialect, and the matrix product for NVIDIA cards."""

from keras_gpubackend.codegen.target import Dialect, Target
from keras_gpubackend.runtime.profile import DeviceProfile
from opencl_kernels import cpu_product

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
)


def target(profile: DeviceProfile) -> Target:
    return Target(profile, DIALECT, cpu_product.SKELETON)
