"""C for the packed arithmetic of mobile GPUs: float16 multiply-adds and int8 dot products.

Each has a fallback with the same results, for a device that only imitates such a GPU.
"""

# Accumulators of four float16. The operands come as raw bits.
HALF_SUMS = """#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half4 halves;
#define HALF_TERM(sum, x, y) sum += as_half(x) * as_half4(y)
#else
typedef float4 halves;
#define WIDE(x) from_float16_x1(x)
#define ROUNDED(x) from_float16_x1(to_float16_x1(x))
__attribute__((noinline)) float4 rounded_term(float4 sum, ushort x, ushort4 y) {
  sum += WIDE(x) * (float4)(WIDE(y.s0), WIDE(y.s1), WIDE(y.s2), WIDE(y.s3));
  return (float4)(ROUNDED(sum.s0), ROUNDED(sum.s1), ROUNDED(sum.s2), ROUNDED(sum.s3));
}
#define HALF_TERM(sum, x, y) sum = rounded_term(sum, x, y)
#endif
#define WIDENED(x) (float4)((float)x.s0, (float)x.s1, (float)x.s2, (float)x.s3)"""

# The dot products of the four signed bytes of one word with those of each of four words.
BYTE_DOTS = """#if defined(cl_arm_integer_dot_product_int8)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define BYTE_DOT(x, y) arm_dot(as_char4(x), as_char4(y))
#elif defined(cl_khr_integer_dot_product) && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
#define BYTE_DOT(x, y) dot_4x8packed_ss_int(as_uint(x), as_uint(y))
#else
#define BYTE(x, place) (as_int(as_uint(x) << (24 - 8 * place)) >> 24)
#define BYTE_DOT(x, y) (BYTE(x, 0) * BYTE(y, 0) + BYTE(x, 1) * BYTE(y, 1) + BYTE(x, 2) * BYTE(y, 2) \\
  + BYTE(x, 3) * BYTE(y, 3))
#endif
#define BYTE_DOTS(x, y) (int4)(BYTE_DOT(x, y.s0), BYTE_DOT(x, y.s1), BYTE_DOT(x, y.s2), BYTE_DOT(x, y.s3))"""
