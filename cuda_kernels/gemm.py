"""The matrix product for NVIDIA cards: which of its kernels a product gets, and with which tiles."""

from collections.abc import Iterator
from dataclasses import replace

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.primitives.lowered import THREE_PRODUCTS, TWO_PRODUCTS
from keras_gpubackend.skeletons.gemm import heuristics, tiled
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

from . import gemm_mma, operands

# With at most 128 threads, two blocks fit a multiprocessor whatever their registers, and one fits the limit
# of a small Tegra. 256 threads with 8 x 8 sums take 147 registers each, and spill if held to 128.
TILINGS = (
    tiled.Tiling(block_m=128, block_n=128, block_k=8, thread_m=8, thread_n=16),
    tiled.Tiling(block_m=128, block_n=64, block_k=8, thread_m=8, thread_n=8),
    tiled.Tiling(block_m=128, block_n=32, block_k=8, thread_m=8, thread_n=4),
    *heuristics.SMALL_TILINGS,
    *heuristics.SLICED_TILINGS,
)
SPLIT = (TWO_PRODUCTS, THREE_PRODUCTS)
# The first compute capability whose `mma.sync` takes each format. Float32 goes as TF32.
FIRST_CAPABILITY = {"float16": (7, 5), **dict.fromkeys(("bfloat16", "float32", *SPLIT), (8, 0))}


def tensor_tilings(profile: DeviceProfile, format: str) -> Iterator[gemm_mma.Tiling]:
    """Yield the tilings of the card's tensor cores for operands of `format`."""
    if format not in FIRST_CAPABILITY or profile.compute_capability < FIRST_CAPABILITY[format]:
        return
    for tiling in () if "matmul_mma" in profile.disabled else gemm_mma.TILINGS:
        if format == "float32":  # A slab has the same bytes whatever its type.
            tiling = replace(tiling, block_k=tiling.block_k // 2, itemsize=4)
        elif format in SPLIT:
            tiling = replace(tiling, block_k=max(tiling.block_k // 2, 32, 16 * tiling.slices), planes=2)
        # Stages beyond two take asynchronous copies, and must leave room for a second block.
        room = profile.usable_local_bytes // 2 if profile.async_copies else 0
        while tiling.stages > 2 and tiling.local_bytes > room:
            tiling = replace(tiling, stages=tiling.stages - 1)
        if tiling.fits(profile):
            yield tiling


def prepare(build: Lowering, a: Value, b: Value, product: GemmProblem) -> tuple[list[Value], str]:
    return operands.for_tensor_cores(
        build, a, b, product, lambda x: any(tensor_tilings(build.target.profile, x))
    )


def schedule(profile: DeviceProfile, product: GemmProblem, **choices: int) -> GemmSchedule:
    is_allowed = product.dtype != "float32" or product.math == "fast"  # TF32 keeps 10 bits of 23.
    tilings = list(tensor_tilings(profile, product.dtype)) if is_allowed else []
    return heuristics.choose(tilings or TILINGS, profile, product, **choices)


def alternatives(body: Body) -> list[tiled.Tiling]:
    assert body.group.anchor
    tilings = tensor_tilings(body.target.profile, body.group.anchor.params["format"])
    return heuristics.alternatives([*TILINGS, *tilings], body)


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    has_mma = isinstance(group.anchor.params["tiling"], gemm_mma.Tiling)
    return (gemm_mma if has_mma else tiled).Writer(body, group).write()


SKELETON = GemmSkeleton(
    schedule, emit, heuristics.CHOICES, is_tiled=True, alternatives=alternatives, prepare=prepare
)
