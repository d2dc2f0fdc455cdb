"""Choosing the tiles of a desktop GPU's matrix product, and how to split its sum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.ir import Dim, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC, BITS
from keras_gpubackend.skeletons.gemm.common import fewest_splits
from keras_gpubackend.skeletons.gemm.tiled import Tiling
from keras_gpubackend.target import GemmProblem, GemmSchedule
from keras_gpubackend.target.profile import DeviceProfile

SHORTEST_SPLIT = 128  # Of the sum.
SPLIT_MARGIN = 1.25  # A split costs memory and fused column sums, so an optional one must clearly pay.
SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 44, 64, 88, 128, 256, 512)
# Estimates for one multiprocessor of a recent card. None has been measured.
UNIT_FLOPS = 5e11
UNIT_REGISTERS, UNIT_WORK_ITEMS = 2**16, 2048
UNIT_BANDWIDTH = 4e10  # From the level 2 cache, in bytes a second.
SLAB_SECONDS = 5e-7  # The wait for one slab from memory.
TILE_SECONDS = 2e-6  # The latency of starting a tile and of finishing it.
RESULT_SECONDS = 1e-10  # What a multiprocessor spends on each result after the sum.

# These fit 64 work-items and 16 KiB, which is the least that makes a device a desktop one.
SMALL_TILINGS = (
    Tiling(block_m=64, block_n=64, block_k=8, thread_m=8, thread_n=8),
    Tiling(block_m=32, block_n=32, block_k=16, thread_m=4, thread_n=4),
    Tiling(block_m=64, block_n=16, block_k=16, thread_m=4, thread_n=4),
    Tiling(block_m=16, block_n=64, block_k=16, thread_m=4, thread_n=4),
    Tiling(block_m=128, block_n=8, block_k=8, thread_m=4, thread_n=4),
)
# For a long sum with few results, where they save the launch that would add up its splits.
SLICED_TILINGS = (
    Tiling(block_m=32, block_n=32, block_k=32, thread_m=4, thread_n=4, slices=4),
    Tiling(block_m=32, block_n=16, block_k=64, thread_m=4, thread_n=4, slices=8),
)
# For a card that has refused even those.
LAST_RESORTS = tuple(
    Tiling(block_m=side, block_n=side, block_k=8, thread_m=4, thread_n=4) for side in (16, 4)
)

CHOICES: dict[str, tuple[int, ...]] = {
    "height": (16, 32, 64, 128),
    "span": (16, 32, 64, 128),
    "groups_per_unit": (1, 2, 4, 8),
}


def choose(
    tilings: Sequence[Tiling],
    profile: DeviceProfile,
    product: GemmProblem,
    height: int = 0,
    span: int = 0,
    groups_per_unit: int = 2,
) -> GemmSchedule:
    """Take the tiling, and the splits of the sum, that should end soonest.

    Tilings with the `height` and `span` asked for come first.
    """
    usable = _fitting(tilings, profile) or _fitting(SMALL_TILINGS, profile) or _fitting(LAST_RESORTS, profile)
    if product.dtype == BITS and nominal(product.columns) % WORD_BITS == 0:
        usable = [
            t for t in usable if t.block_n % WORD_BITS == 0
        ] or usable  # It can pack its signs into words.
    typical, actual = _sized(product, nominal), _sized(product, int)

    def fastest(t: Tiling, sizes: GemmProblem) -> tuple[float, int]:
        length = sizes.runs * sizes.run
        # Whether a sum is too long to stay whole goes by its real length: accuracy is worth a build.
        least = max(
            fewest_splits(length, t.slices), min(fewest_splits(actual.runs * actual.run, t.slices), 2)
        )
        # Beyond the groups that fill the device a few times over, a split only adds work.
        most = min(length // SHORTEST_SPLIT, 4 * groups_per_unit * _units(profile) // _tiles(t, sizes))
        is_nominal = sizes is typical and is_dynamic(product.batch, product.rows, product.columns)
        counts = [least, *(count for count in SPLITS if least < count <= most)]
        margin = SPLIT_MARGIN if fewest_splits(actual.runs * actual.run, 1) == 1 else 1
        return min((_seconds(t, n, profile, sizes, is_nominal) * margin ** (n > 1), n) for n in counts)

    best = min(usable, key=lambda t: ((t.block_m != height) + (t.block_n != span), fastest(t, typical)))
    if fastest(best, typical)[1] == 1:
        return GemmSchedule(best)
    unit, axis = (best.block_k, "run") if product.runs == 1 else (1, "runs")

    def steps(sizes: GemmProblem) -> int:
        return ceil_div(getattr(sizes, axis), fastest(best, sizes)[1] * unit)

    if not is_dynamic(*product[:5]):
        return GemmSchedule(best, steps(typical) * unit)
    # The chunk is then an argument, so it can suit today's sizes, and the kernel still serves their class.
    return GemmSchedule(best, Dim.like(steps(typical), steps(actual)) * unit)


def alternatives(tilings: Sequence[Tiling], body: Body) -> list[Tiling]:
    """Return those of `tilings` that give the same bits as the one in use, in the order of their cost."""
    group, profile = body.group, body.target.profile
    assert group.anchor
    params, (a, *_), [result] = group.anchor.params, group.anchor.inputs, group.anchor.outputs
    own, (splits, batch, m, n) = params["tiling"], result.shape
    # Each result's terms are added one after another, whatever these are. Any other field may decide bits.
    free = {"block_m", "block_n", "block_k", "thread_m", "thread_n", "stages"}
    if own.slices > 1:  # Each slice takes its share of every slab.
        free -= {"block_k"}
    reductions = [x for x in group.members if x.primitive.reduces]
    sums_columns = any(x.primitive.lowered for x in reductions)
    if sums_columns:  # These decide which rows a work-item adds up, and in what order.
        free -= {"block_m", "thread_m", "thread_n"}

    def is_alike(t: Tiling) -> bool:
        fits = t.workgroup % t.block_n == 0 if sums_columns else not reductions or t.block_n % WORD_BITS == 0
        return (
            fits and type(t) is type(own) and replace(t, **{name: getattr(own, name) for name in free}) == own
        )

    batch, m, runs, run, n = map(nominal, (batch, m, *a.shape[2:], n))
    product = GemmProblem(batch, m, runs, run, n, params["format"], invariant=False, transposed=False)
    return sorted(
        filter(is_alike, _fitting(tilings, profile)),
        key=lambda t: _seconds(t, nominal(splits), profile, product, is_nominal=True),
    )


def _fitting(tilings: Sequence[Tiling], profile: DeviceProfile) -> list[Tiling]:
    return [t for t in tilings if t.fits(profile)]


def _sized(product: GemmProblem, size: Callable[[int], int]) -> GemmProblem:
    batch, rows, runs, run, columns = map(size, product[:5])
    return product._replace(batch=batch, rows=rows, runs=runs, run=run, columns=columns)


def _tiles(t: Tiling, product: GemmProblem) -> int:
    return product.batch * ceil_div(product.rows, t.block_m) * ceil_div(product.columns, t.block_n)


def _units(profile: DeviceProfile) -> int:
    """Return the device's multiprocessors. What OpenCL's drivers count as compute units differs too much."""
    return profile.compute_units if profile.api == "cuda" else math.ceil(profile.peak.flops / UNIT_FLOPS)


def _seconds(t: Tiling, splits: int, profile: DeviceProfile, product: GemmProblem, is_nominal: bool) -> float:
    """Estimate a product's time. If its sizes are nominal, the last wave of groups counts as half full."""
    peak, units, results = profile.peak, _units(profile), product.batch * product.rows * product.columns
    slabs, groups = ceil_div(product.runs * product.run, splits * t.block_k), _tiles(t, product) * splits
    operations = 2 * t.block_m * t.block_n * t.block_k * len(ARITHMETIC[product.dtype].planes)
    step = max(operations * units / t.flops(peak), t.step_bytes / UNIT_BANDWIDTH)
    busy = slabs * step + t.block_m * t.block_n * t.slices * RESULT_SECONDS
    alone = TILE_SECONDS + busy + slabs * max(SLAB_SECONDS / (t.stages - 1) - step, 0)
    registers = t.workgroup * (t.thread_m * t.thread_n + 64)
    resident = min(UNIT_REGISTERS // registers, UNIT_WORK_ITEMS // t.workgroup)
    resident = max(min(resident, profile.usable_local_bytes // t.local_bytes), 1)

    def waves(width: int) -> float:
        return max(groups / width + 0.5, 1) if is_nominal else ceil_div(groups, width)

    # In a loop a split also costs the step its fusion.
    summing = peak.launch_seconds * (16 if product.in_loop else 2) + 8 * splits * results / peak.bandwidth
    return max(waves(units) * busy, waves(units * resident) * alone) + (splits > 1) * summing
