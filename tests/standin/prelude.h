// What NVRTC gives a header-free kernel, for g++. It is NVRTC that refuses what is not CUDA.
#include "executor.h"

#define __global__
#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))

#define threadIdx standin_thread()
#define blockIdx standin_block()
#define blockDim standin_block_size()
#define gridDim standin_grid_size()
#define warpSize 32
#define __syncthreads() standin_barrier(__LINE__)
#define STANDIN_SHARED(name, alignment)                \
    name##_type& name = *(name##_type*)standin_shared( \
        __COUNTER__, #name, sizeof(name##_type), max(alignment, alignof(name##_type)))

typedef __SIZE_TYPE__ size_t;

#define VECTORS(name, T)                                             \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };               \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };         \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }       \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(short, short)
VECTORS(ushort, unsigned short) VECTORS(char, signed char) VECTORS(uchar, unsigned char)

template <class T> inline T __ldg(const T* address) { return *address; }

// Bits.
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __dp4a(int a, int b, int total) {
  for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
  return total;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }

// Mathematics, from the C library, which is at least as exact as CUDA's.
#define UNARY(name)                                                   \
    extern "C" float name##f(float) noexcept;                         \
    extern "C" double name(double) noexcept;                          \
    inline float name(float x) { return name##f(x); }
#define BINARY(name)                                                  \
    extern "C" float name##f(float, float) noexcept;                  \
    extern "C" double name(double, double) noexcept;                  \
    inline float name(float x, float y) { return name##f(x, y); }
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(logb)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc) UNARY(lgamma) UNARY(tgamma)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(rint) UNARY(nearbyint)
BINARY(pow) BINARY(atan2) BINARY(fmod) BINARY(remainder) BINARY(hypot) BINARY(copysign) BINARY(nextafter)
BINARY(fmin) BINARY(fmax) BINARY(fdim)
extern "C" float ldexpf(float, int) noexcept, frexpf(float, int*) noexcept;
#define fmaf __builtin_fmaf
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float ldexp(float x, int exponent) { return ldexpf(x, exponent); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T> inline T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> inline bool isnan(T x) { return __builtin_isnan(x); }
template <class T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <class T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> inline bool signbit(T x) { return __builtin_signbit(x); }
template <class T> inline auto abs(T x) { return x < 0 ? -x : +x; }
template <class A, class B> inline auto min(A a, B b) {
    decltype(a + b) x = a, y = b;
    return y < x || x != x ? y : x;
}
template <class A, class B> inline auto max(A a, B b) {
    decltype(a + b) x = a, y = b;
    return y > x || x != x ? y : x;
}
inline float abs(float x) { return fabsf(x); }

// These round once and are never contracted into a multiply-add.
__attribute__((noipa)) inline float __fmul_rn(float a, float b) { return a * b; }
__attribute__((noipa)) inline double __dmul_rn(double a, double b) { return a * b; }
__attribute__((noipa)) inline float __fadd_rn(float a, float b) { return a + b; }
__attribute__((noipa)) inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0 : a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline int __float2int_rz(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x < -0x1p31f ? -0x7fffffff - 1 : int(x);
}
inline unsigned __float2uint_rz(float x) { return !(x > 0) ? 0 : x >= 0x1p32f ? ~0u : unsigned(x); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }

// Warps.
#define SHUFFLE(name, kind)                                                                                 \
    template <class T> inline auto name(unsigned mask, T value, int operand, int width = 32) {              \
        unsigned word = __builtin_bit_cast(unsigned, +value);                                               \
        return __builtin_bit_cast(decltype(+value), standin_shuffle(mask, word, kind, operand, width));     \
    }
SHUFFLE(__shfl_sync, SHUFFLE_INDEX) SHUFFLE(__shfl_up_sync, SHUFFLE_UP)
SHUFFLE(__shfl_down_sync, SHUFFLE_DOWN) SHUFFLE(__shfl_xor_sync, SHUFFLE_XOR)
inline unsigned __ballot_sync(unsigned mask, int vote) { return standin_ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return standin_ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return standin_ballot(mask, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { standin_ballot(mask, false); }

// Inline PTX, named after the instruction, with the operands in its order.
inline void ptx_cvt_f32_f16(float& out, unsigned short half) { out = standin_half_to_float(half); }
inline void ptx_cvt_rn_f16_f32(unsigned short& out, float value) { out = standin_float_to_half(value); }
inline void ptx_cvt_rn_bf16_f32(unsigned short& out, float value) {
    unsigned bits = __float_as_uint(value), kept = bits >> 16, dropped = bits & 0xffff;
    out = value != value ? 0x7fff : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}
inline void ptx_ex2_approx_ftz_f32(float& out, float value) { out = value < -126 ? 0 : exp2f(value); }
#define PAIR(type)                                                                                          \
    inline void ptx_cvt_rn_##type##x2_f32(unsigned& out, float upper, float lower) {                        \
        unsigned short high, low;                                                                           \
        ptx_cvt_rn_##type##_f32(high, upper), ptx_cvt_rn_##type##_f32(low, lower);                          \
        out = unsigned(high) << 16 | low;                                                                   \
    }
PAIR(f16) PAIR(bf16)
#define MMA(type, bfloat)                                                                                   \
    inline void ptx_mma_sync_aligned_m16n8k16_row_col_f32_##type##_##type##_f32(                            \
        float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,     \
        unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {                                 \
        float sums[] = {c0, c1, c2, c3};                                                                    \
        standin_mma(bfloat, sums, a0, a1, a2, a3, b0, b1);                                                  \
        d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];                                             \
    }
MMA(f16, false) MMA(bf16, true)
inline void ptx_mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(  // The first half of m16n8k16.
    float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned b0, float c0, float c1, float c2,
    float c3) {
    ptx_mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(d0, d1, d2, d3, a0, a1, 0, 0, b0, 0, c0, c1, c2, c3);
}
inline void ptx_mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32(
    int& d0, int& d1, int& d2, int& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1,
    int c0, int c1, int c2, int c3) {
    int sums[] = {c0, c1, c2, c3};
    standin_mma_s8(sums, a0, a1, a2, a3, b0, b1);
    d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}
inline void ptx_mma_sync_aligned_m8n8k16_row_col_s32_s8_s8_s32(  // The first quarter of m16n8k32.
    int& d0, int& d1, unsigned a0, unsigned b0, int c0, int c1) {
    int unused;
    ptx_mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32(d0, d1, unused, unused, a0, 0, 0, 0, b0, 0, c0, c1, 0, 0);
}
inline size_t __cvta_generic_to_shared(const void* pointer) { return (const char*)pointer - standin_shared_window(); }
inline size_t __cvta_generic_to_global(const void* pointer) { return (size_t)pointer; }
inline void ptx_cvt_rna_tf32_f32(unsigned& out, float value) {  // Ties go away from zero.
    out = value != value ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & ~0x1fffu;
}
inline void ptx_mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(
    float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
    unsigned b1, float c0, float c1, float c2, float c3) {
    float sums[] = {c0, c1, c2, c3};
    standin_mma_tf32(sums, a0, a1, a2, a3, b0, b1);
    d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}
inline void ptx_cp_async_ca_shared_global(unsigned to, size_t from, int bytes, int given) {
    standin_copy_async(standin_shared_window() + to, (char*)from, bytes, given);
}
#define ptx_cp_async_cg_shared_global ptx_cp_async_ca_shared_global
#define ptx_cp_async_commit_group standin_commit_copies
#define ptx_cp_async_wait_group standin_wait_for_copies
#define LDMATRIX(name, transposed)                                                                          \
    inline void ptx_ldmatrix_sync_aligned_m8n8_##name##_shared_b16(                                         \
        unsigned& r0, unsigned& r1, unsigned& r2, unsigned& r3, unsigned address) {                         \
        uint4 row = *(const uint4*)(standin_shared_window() + address);                                       \
        standin_ldmatrix(transposed, &row.x);                                                               \
        r0 = row.x, r1 = row.y, r2 = row.z, r3 = row.w;                                                     \
    }
LDMATRIX(x4, false) LDMATRIX(x4_trans, true)

#undef VECTORS
#undef UNARY
#undef BINARY
#undef SHUFFLE
#undef PAIR
#undef MMA
#undef LDMATRIX
