"""OpenCL C 1.1, as every folder of this package starts from it."""

from keras_gpubackend.target import Dialect

DIALECT = Dialect(
    # AMD's compiler calls a function that is not marked, through a stack in memory.
    preamble="""#if defined(__clang__) && !defined(SIMULATED)
#define INLINE __attribute__((always_inline))
#else
#define INLINE
#endif""",
    kernel="__kernel void",
    function="INLINE ",
    global_memory="__global ",
    local_memory="__local",
    restrict="restrict",
    global_id="(int)get_global_id(0)",
    local_id="(int)get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    int64_preamble="""typedef long i64;
typedef ulong u64;
#define as_i64 as_long
#define as_u64 as_ulong""",
    float64_preamble="""#pragma OPENCL EXTENSION cl_khr_fp64 : enable
double multiply_doubles(double a, double b) {
#pragma OPENCL FP_CONTRACT OFF
  return a * b;
}""",
    workgroup_kernel="__kernel __attribute__((reqd_work_group_size({workgroup}, 1, 1))) void",
    aligned="(*({space} {type}{width} *)({pointer}))",  # Compilers split a vloadn, which need not be aligned.
)

# These are in every OpenCL, and unlike a cast to `half` may not flush denormals. Mesa makes one instruction
# of each, but only lane by lane: a vload_half4 goes through memory.
HALF_CONVERSIONS = {
    "from_float16": "\n  ushort bits = (ushort)x;\n  return vload_half(0, (half *)&bits);",
    "to_float16": "\n  ushort bits;\n  vstore_half_rte(x, 0, (half *)&bits);\n  return bits;",
}

# The dot product of the four signed bytes of two words. The fallback is for a device that imitates a GPU.
BYTE_DOT = """#if defined(cl_arm_integer_dot_product_int8) && !defined(SIMULATED)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define BYTE_DOT(x, y) arm_dot(as_char4(x), as_char4(y))
#elif defined(cl_khr_integer_dot_product) && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
#define BYTE_DOT(x, y) dot_4x8packed_ss_int(as_uint(x), as_uint(y))
#else
#define BYTE(x, place) (as_int(as_uint(x) << (24 - 8 * place)) >> 24)
#define BYTE_DOT(x, y) (BYTE(x, 0) * BYTE(y, 0) + BYTE(x, 1) * BYTE(y, 1) + BYTE(x, 2) * BYTE(y, 2) \\
  + BYTE(x, 3) * BYTE(y, 3))
#endif"""
