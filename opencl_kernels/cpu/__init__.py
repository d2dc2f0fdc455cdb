"""For CPUs: one work-item loops over a block, in vectors of the device's width."""

import dataclasses

from keras_gpubackend.ir.primitives.lowered import BITS
from keras_gpubackend.skeletons import SHARED, cases
from keras_gpubackend.target import Case, Policy, Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import dialect
from . import attention, depthwise, fourier, gemm, hamming, matvec, sort, top_k

POLICY = Policy(
    group=1,
    items_per_unit=4,
    elements_per_item=4096,  # This hides the cost of starting a work-item, and leaves items for every core.
    shuffled_loads=4,
    cheap_private_arrays=True,
    free_widening=False,
    fuses_scans=True,
    chains_launches=True,
    sample_bytes_per_unit=3 * 2**18,  # About a core's own cache, and enough work to be worth its launch.
    longest_serial_row=0,
    sorts_scatters=False,
    winograd=True,
    vectorizes_channels=True,
    few_filters=3,
    depthwise_width=15,
    depthwise_min_channels=4,  # The narrowest vector.
    accumulators=12,
    beyond_cache_bytes=2**28,
)

# PoCL's vloadn, vstoren and convert_ go lane by lane, and leave it to the optimiser to join the lanes
# again, which is slow to compile and does not always happen. Clang has direct ways to say the same.
# OpenCL's own prefetch may be a no-op, and Clang's is only for compilers that go straight to machine code.
_TYPES = ("float", "int", "uint", "short", "ushort", "char", "uchar")
DIALECT = dataclasses.replace(
    dialect.DIALECT,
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
    private_array=" __attribute__((aligned(64)))",
    selects_bounds=True,
    aligned="",
    load="LOAD({space}, {type}, {width}, {pointer})",
    store="STORE({space}, {type}, {width}, {pointer}, {value})",
    convert="CONVERT({type}, {width}, {value})",
)
ATTENTION_CASES = {
    "attention": cases.ATTENTION["attention"],
    "attention_row": cases.ATTENTION["attention_row"],
    "attention_dqkv": cases.ATTENTION["attention_dkdv"],
}
SKELETONS = (
    SHARED
    | cases.REGISTER_GEMM
    | cases.tested_by(SHARED["matvec"].cases, {"matvec": matvec.SKELETON})
    | cases.tested_by({"heap": SHARED["top_k"].cases["top_k"]}, {"top_k": top_k.SKELETON})
    | cases.tested_by(ATTENTION_CASES, attention.SKELETONS)
    | cases.tested_by(cases.depthwise_cases((3, 3)), depthwise.SKELETONS)
    | cases.tested_by({"fourier": Case(cases.fourier, "fourier")}, fourier.SKELETONS)
    | cases.tested_by({"sort": Case(cases.sort)}, sort.SKELETONS)
)


def target(profile: DeviceProfile) -> Target:
    # PoCL compiles an entry point's own statements three times, but a function that it calls only once.
    # Without the width, Clang splits AVX-512 vectors in two on Intel's cores.
    outlined = f"__attribute__((noinline, min_vector_width({32 * profile.vector_width}))) "
    spelling = dataclasses.replace(DIALECT, outlined_function=outlined)
    return Target(profile, POLICY, spelling, SKELETONS, {"": gemm.SKELETON, BITS: hamming.SKELETON})
