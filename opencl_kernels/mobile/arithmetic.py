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
BYTE_DOTS = """#define BYTE_DOTS(x, y) \\
  (int4)(BYTE_DOT(x, y.s0), BYTE_DOT(x, y.s1), BYTE_DOT(x, y.s2), BYTE_DOT(x, y.s3))"""
