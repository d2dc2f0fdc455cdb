"""Scalar log, log1p, expm1 and pow without lookup tables.

Mesa's versions read tables in constant memory, and take hundreds of instructions and more registers than
Midgard has. Ours have a relative error below 1e-6. For pow with an exponent y above 8, it is below y * 1e-6.
"""

from keras_gpubackend.codegen.functions import definitions

# log(1 + f) is 2 atanh(s), for f from sqrt(1/2) - 1 to sqrt(2) - 1.
_NEAR_ONE = """float log_near_one(float f) {
  float s = f / (2.0f + f), z = s * s;
  return f - s * (f - z * (0.666666667f + z * (0.4f + z * (0.285714286f + z * 0.222222222f))));
}"""

# Splits a positive x into 2^n * m, with m near 1, and returns n and log(m).
_PARTS = """float2 log_parts(float x) {
  int scaled = x < 1.17549435e-38f;
  int bits = as_int(scaled ? x * 8388608.0f : x) - 0x3f3504f3;
  float factor = as_float((bits & 0x7fffff) + 0x3f3504f3);
  return (float2)((float)((bits >> 23) - (scaled ? 23 : 0)), log_near_one(factor - 1.0f));
}"""

_LOG = """float own_log(float x) {
  float2 parts = log_parts(as_float(as_uint(x) & 0x7fffffffu));
  float y = x <= 3.40282347e38f ? parts.s0 * 0.693147181f + parts.s1 : x;
  return x == 0.0f ? as_float(0xff800000u) : x < 0.0f ? as_float(0x7fc00000u) : y;
}"""

_LOG1P = """float own_log1p(float x) {
  return (x > -0.29f) & (x < 0.41f) ? log_near_one(x) : own_log(1.0f + x);
}"""

_EXPM1 = """float own_expm1(float x) {
  float p = 8.33333333e-3f + x * (1.38888889e-3f + x * (1.98412698e-4f + x * 2.48015873e-5f));
  p = x + x * x * (0.5f + x * (0.166666667f + x * (4.16666667e-2f + x * p)));
  return (x > -0.5f) & (x < 0.5f) ? p : exp_x1(x) - 1.0f;
}"""

# Small integer powers use repeated multiplication, so that 10 ** 2 is exactly 100. Otherwise y is split into
# high and low bits, whose products with the exponent of x are exact.
_POW = """float own_pow(float x, float y) {
  float size = as_float(as_uint(x) & 0x7fffffffu), infinity = as_float(0x7f800000u), result = 1.0f;
  int whole = y == rint(y), odd = whole & (y * 0.5f != rint(y * 0.5f));
  if (whole & (y >= 0.0f) & (y <= 8.0f)) {
    for (int count = (int)y; count > 0; count--) result *= x;
    return result;
  }
  float2 parts = log_parts(size);
  float high = as_float(as_uint(y) & 0xfffff000u);
  float first = high * parts.s0, rest = (y - high) * parts.s0 + y * parts.s1 * 1.44269504f;
  float n = rint(first + rest);
  int exponent = n < -160.0f ? -160 : n < 160.0f ? (int)n : 160, part = exponent >> 1;
  result = exp_x1((first - n + rest) * 0.693147181f);
  result = result * as_float((part + 127) << 23) * as_float((exponent - part + 127) << 23);
  if ((size == 0.0f) | (size == infinity) | !((n > -160.0f) & (n < 160.0f)))
    result = size == 1.0f ? 1.0f : (size > 1.0f) == (y > 0.0f) ? infinity : 0.0f;
  if ((x != x) | (y != y) & (x != 1.0f) | (x < 0.0f) & (size != infinity) & !whole)
    return as_float(0x7fc00000u);
  return odd & (as_int(x) < 0) ? -result : result;
}"""

_EXP = definitions("exp", 1)
OPS = {
    "log": (_NEAR_ONE, _PARTS, _LOG),
    "log1p": (_NEAR_ONE, _PARTS, _LOG, _LOG1P),
    "expm1": (*_EXP, _EXPM1),
    "pow": (*_EXP, _NEAR_ONE, _PARTS, _POW),
}
