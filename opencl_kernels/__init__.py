"""OpenCL C 1.1: the dialect, and the matrix product for each class of device."""

import dataclasses
import functools

from keras_gpubackend.ir.primitives.lowered import BITS, BYTES, SHORT_SUMS
from keras_gpubackend.skeletons import SHARED, cases
from keras_gpubackend.skeletons.attention import flash, fma_products
from keras_gpubackend.skeletons.gemm import heuristics, tiled
from keras_gpubackend.target import Case, Dialect, ProductSkeleton, Target
from keras_gpubackend.target.profile import DeviceProfile

from .cpu import attention as cpu_attention
from .cpu import depthwise as cpu_depthwise
from .cpu import fourier, sort
from .cpu import gemm as cpu_product
from .cpu import hamming as cpu_hamming
from .mobile import depthwise, functions
from .mobile import gemm as mobile_product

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
DESKTOP_DIALECT = dataclasses.replace(
    DIALECT,
    # OpenCL contracts only within an expression, but a compiler that also serves CUDA or HIP must be told.
    preamble=DIALECT.preamble
    + """
INLINE float multiply(float a, float b) {
#pragma OPENCL FP_CONTRACT OFF
  return a * b;
}""",
    multiply="multiply({0}, {1})",
    lanewise=True,
    shuffle="intel_sub_group_shuffle_xor({value}, {distance}u)",
)

# PoCL's vloadn, vstoren and convert_ go lane by lane, and leave it to the optimiser to join the lanes
# again, which is slow to compile and does not always happen. Clang has direct ways to say the same.
# OpenCL's own prefetch may be a no-op, and Clang's is only for compilers that go straight to machine code.
_TYPES = ("float", "int", "uint", "short", "ushort", "char", "uchar")
CPU_DIALECT = dataclasses.replace(
    DIALECT,
    preamble=f"""#ifdef __clang__
#define LOOSE(t, n) typedef t##n loose_##t##n __attribute__((aligned(sizeof(t))));
{" ".join(f"LOOSE({t}, {n})" for t in _TYPES for n in (2, 4, 8, 16))}
#define LOAD(space, t, n, p) (*(space const loose_##t##n *)(p))
#define STORE(space, t, n, p, x) *(space loose_##t##n *)(p) = (x)
#define CONVERT(t, n, x) __builtin_convertvector(x, t##n)
#else
#define LOAD(space, t, n, p) vload##n(0, p)
#define STORE(space, t, n, p, x) vstore##n(x, 0, p)
#define CONVERT(t, n, x) convert_##t##n(x)
#endif
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p), 0, 2)
#else
#define PREFETCH(p)
#endif""",
    function="",
    aligned="",
    load="LOAD({space}, {type}, {width}, {pointer})",
    store="STORE({space}, {type}, {width}, {pointer}, {value})",
    convert="CONVERT({type}, {width}, {value})",
)

# These are in every OpenCL, and unlike a cast to `half` may not flush denormals. Mesa makes one instruction
# of each, but only lane by lane: a vload_half4 goes through memory.
HALF_CONVERSIONS = {
    "from_float16": "\n  ushort bits = (ushort)x;\n  return vload_half(0, (half *)&bits);",
    "to_float16": "\n  ushort bits;\n  vstore_half_rte(x, 0, (half *)&bits);\n  return bits;",
}

# Registers differ widely between vendors, so the largest tile is a modest one.
DESKTOP_TILINGS = (
    tiled.Tiling(height=128, span=64, depth=8, rows=8, columns=4),
    tiled.Tiling(height=64, span=64, depth=16, rows=4, columns=4),
    *heuristics.SMALL_TILINGS[1:],
    *heuristics.SLICED_TILINGS,
)
DIALECTS = {"cpu": CPU_DIALECT, "mobile": DIALECT, "desktop": DESKTOP_DIALECT}
DESKTOP_PRODUCT = ProductSkeleton(
    functools.partial(heuristics.choose, DESKTOP_TILINGS),
    tiled.emit,
    heuristics.CHOICES,
    is_tiled=True,
    alternatives=functools.partial(heuristics.alternatives, DESKTOP_TILINGS),
)
PRODUCTS = {
    "cpu": {"": cpu_product.SKELETON, BITS: cpu_hamming.SKELETON},
    "mobile": {"": mobile_product.SKELETON},
    "desktop": {"": DESKTOP_PRODUCT},
}
# Of Intel's 128 registers, half may hold sums.
ATTENTION = flash.skeletons(lambda profile, dtype: [(fma_products.TILINGS, 64)])
CPU_ATTENTION_CASES = {
    "attention": cases.ATTENTION["attention"],
    "attention_gradients": cases.ATTENTION["attention_keys"],
}
REGISTER_PRODUCT = cases.product_skeleton(cases.product_case("matmul", 37, 168, 40, chunk=128))
SKELETONS = {
    "cpu": SHARED
    | REGISTER_PRODUCT
    | cases.tested_by(CPU_ATTENTION_CASES, cpu_attention.SKELETONS)
    | cases.tested_by(cases.depthwise_cases((3, 3)), cpu_depthwise.SKELETONS)
    | cases.tested_by({"fourier": Case(cases.fourier, "fourier")}, fourier.SKELETONS)
    | cases.tested_by({"sort": Case(cases.sort)}, sort.SKELETONS),
    "mobile": SHARED | REGISTER_PRODUCT | cases.tested_by(cases.depthwise_cases((3, 3)), depthwise.SKELETONS),
    "desktop": SHARED
    | cases.product_skeleton(cases.product_case("matmul", 72, 104, 72, chunk=64, height=64, span=64))
    | cases.tested_by(cases.ATTENTION, ATTENTION),
}


def target(profile: DeviceProfile) -> Target:
    dialect = DIALECTS[profile.family]
    if dialect.shuffle:
        dialect = dataclasses.replace(dialect, subgroup=profile.subgroup)
    # Every desktop GPU converts halves, though NVIDIA's and Apple's drivers list no cl_khr_fp16.
    if profile.family == "desktop" or (profile.family == "mobile" and profile.half_arithmetic):
        dialect = dataclasses.replace(dialect, instructions=HALF_CONVERSIONS)
    if profile.generation or "built-in logarithms" in profile.plain:
        dialect = dataclasses.replace(dialect, ops=functions.OPS)
    if profile.generation == "midgard":  # Mesa has no instruction from a condition to a byte, nor finds one.
        bit = "as_uint{width}({value} ? (float{width})(1.0f) : (float{width})(0.0f)) >> 29"
        dialect = dataclasses.replace(dialect, stored_bool=bit)
    products = PRODUCTS[profile.family]
    if profile.family == "mobile":
        native = {SHORT_SUMS: profile.half_arithmetic, BYTES: profile.integer_dot}
        products = products | {format: mobile_product.SKELETON for format in native if native[format]}
    return Target(profile, dialect, SKELETONS[profile.family], products)
