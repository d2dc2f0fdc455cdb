"""CUDA C++ without headers, with the OpenCL names that the skeletons use."""

from keras_gpubackend.target import Dialect

# This defines OpenCL's scalar names. OpenCL's `char` is always signed, but CUDA's is unsigned on a Jetson.
PREAMBLE = """typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
#define char signed char
__device__ __forceinline__ uint popcount(uint x) { return __popc(x); }
__device__ __forceinline__ uint mul_hi(uint a, uint b) { return __umulhi(a, b); }
__device__ __forceinline__ float as_float(uint x) { return __uint_as_float(x); }
__device__ __forceinline__ float as_float(int x) { return __int_as_float(x); }
__device__ __forceinline__ uint as_uint(float x) { return __float_as_uint(x); }
__device__ __forceinline__ int as_int(float x) { return __float_as_int(x); }
__device__ __forceinline__ uint as_uint(uint x) { return x; }
__device__ __forceinline__ uint as_uint(int x) { return (uint)x; }
__device__ __forceinline__ int as_int(uint x) { return (int)x; }
__device__ __forceinline__ int as_int(int x) { return x; }"""

INT64_PREAMBLE = """typedef long long i64;
typedef unsigned long long u64;
__device__ __forceinline__ i64 as_i64(i64 x) { return x; }
__device__ __forceinline__ i64 as_i64(u64 x) { return (i64)x; }
__device__ __forceinline__ u64 as_u64(i64 x) { return (u64)x; }
__device__ __forceinline__ u64 as_u64(u64 x) { return x; }"""
FLOAT64_PREAMBLE = """__device__ __forceinline__ i64 as_i64(double x) { return __double_as_longlong(x); }
__device__ __forceinline__ u64 as_u64(double x) { return (u64)__double_as_longlong(x); }
__device__ __forceinline__ double as_double(double x) { return x; }
__device__ __forceinline__ double as_double(i64 x) { return __longlong_as_double(x); }
__device__ __forceinline__ double as_double(u64 x) { return __longlong_as_double((i64)x); }
__device__ __forceinline__ double multiply_doubles(double a, double b) { return __dmul_rn(a, b); }"""

CONVERSIONS = {
    "from_float16": """
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"((ushort)x));
  return y;""",
    # From compute capability 8.0, converting a pair is four times as fast as converting one number.
    "to_float16": """
#if __CUDA_ARCH__ >= 800
  uint y;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(0.0f), "f"(x));
#else
  ushort y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
#endif
  return y;""",
    "to_bfloat16": """
#if __CUDA_ARCH__ >= 800
  uint y;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(0.0f), "f"(x));
  return y;
#else
  uint a = as_uint(x);
  return x != x ? 0x7fc0u : (a + 0x7fffu + (a >> 16 & 1u)) >> 16;
#endif""",
}
# CUDA's own functions are within two units in the last place, and need no exact division.
FUNCTIONS = {
    "exp": "\n  return expf(x);",
    "tanh": "\n  return tanhf(x);",
    "erf": "\n  return erff(x);",
    "logistic": "\n  return __fdividef(1.0f, 1.0f + expf(-x));",
}

BYTE_DOT = """#if __CUDA_ARCH__ >= 610
#define BYTE_DOT(x, y) __dp4a(x, y, 0)
#else
#define BYTE(x, place) ((int)(char)((x) >> 8 * place))
#define BYTE_DOT(x, y) (BYTE(x, 0) * BYTE(y, 0) + BYTE(x, 1) * BYTE(y, 1) + BYTE(x, 2) * BYTE(y, 2) \\
  + BYTE(x, 3) * BYTE(y, 3))
#endif"""

DIALECT = Dialect(
    preamble=PREAMBLE,
    kernel='extern "C" __global__ void',
    function="__device__ inline ",
    cold_function="__device__ __noinline__ ",
    global_memory="",
    local_memory="__shared__",
    restrict="__restrict__",
    global_id="(int)(blockIdx.x * blockDim.x + threadIdx.x)",
    local_id="(int)threadIdx.x",
    barrier="__syncthreads();",
    int64_preamble=INT64_PREAMBLE,
    float64_preamble=FLOAT64_PREAMBLE,
    vector="make_{type}{width}({lanes})",
    lane="{value}.{letter}",
    load="",
    store="",
    aligned="(*({type}{width} *)({pointer}))",
    pointer_cast="({type} *)",
    lanewise=True,
    instructions=CONVERSIONS | FUNCTIONS,
    byte_dot=BYTE_DOT,
    multiply="__fmul_rn({0}, {1})",
    shuffle="__shfl_xor_sync(0xffffffffu, {value}, {distance})",
    # Unless told that one block is enough, ptxas spills a few registers to fit another on a multiprocessor.
    workgroup_kernel='extern "C" __global__ void __launch_bounds__({workgroup}, 1)',
)
