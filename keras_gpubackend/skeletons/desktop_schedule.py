"""Choosing the tiles of a desktop GPU's matrix product, and how to split its sum."""

from collections.abc import Sequence
from dataclasses import replace

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.target import Product, Schedule
from keras_gpubackend.ir import nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.ir.primitives.lowered import BITS
from keras_gpubackend.runtime.profile import DeviceProfile
from keras_gpubackend.skeletons.desktop_product import Tiling
from keras_gpubackend.skeletons.product import chunk_for, rounded

# Round figures for comparing schedules, in cycles of a compute unit. None has been measured.
LAUNCH = 5000
SLAB = 400  # The wait for one slab from memory.
BYTES_PER_CYCLE = 10
SHORTEST_SPLIT = 256  # Of the sum.


# These fit 64 work-items and 16 KiB, which is the least that makes a device a desktop one.
SMALL_TILINGS = (
    Tiling(height=64, span=64, depth=8, rows=8, columns=8),
    Tiling(height=32, span=32, depth=16, rows=4, columns=4),
    Tiling(height=64, span=16, depth=16, rows=4, columns=4),
    Tiling(height=16, span=64, depth=16, rows=4, columns=4),
    Tiling(height=128, span=8, depth=8, rows=4, columns=4),
)
# For a long sum with few results, where they save the launch that would add up its splits.
SLICED_TILINGS = (
    Tiling(height=32, span=32, depth=32, rows=4, columns=4, slices=4),
    Tiling(height=32, span=16, depth=64, rows=4, columns=4, slices=8),
)
# For a card that has refused even those.
LAST_RESORTS = tuple(Tiling(height=side, span=side, depth=8, rows=4, columns=4) for side in (16, 4))

CHOICES: dict[str, tuple[int, ...]] = {
    "height": (16, 32, 64, 128),
    "span": (16, 32, 64, 128),
    "groups_per_unit": (1, 2, 4, 8),
}


def choose(
    tilings: Sequence[Tiling],
    profile: DeviceProfile,
    product: Product,
    height: int = 0,
    span: int = 0,
    groups_per_unit: int = 2,
) -> Schedule:
    """Take the tiling, and the splits of the sum, that should end soonest.

    Tilings with the `height` and `span` asked for come first.
    """
    usable = _fitting(tilings, profile) or _fitting(SMALL_TILINGS, profile) or _fitting(LAST_RESORTS, profile)
    if product.dtype == BITS and nominal(product.columns) % WORD_BITS == 0:
        usable = [t for t in usable if t.span % WORD_BITS == 0] or usable  # It can pack its signs into words.
    busy = 128 * groups_per_unit * profile.compute_units  # The work-items that fill the device.

    def splits(t: Tiling) -> set[int]:
        k = nominal(product.runs) * nominal(product.run)
        filling = min(busy // (t.workgroup * _tiles(t, product)), k // SHORTEST_SPLIT)
        return {1, max(filling // 2, 1), max(filling, 1)}

    def rank(pair: tuple[Tiling, int]) -> tuple[int, float]:
        t, count = pair
        return (t.height != height) + (t.span != span), _cycles(t, count, profile, product, busy)

    best, count = min(((t, count) for t in usable for count in sorted(splits(t))), key=rank)
    return Schedule(best, chunk_for(product, count, best.depth, best.slices))


def alternatives(tilings: Sequence[Tiling], body: Body) -> list[Tiling]:
    """Return those of `tilings` that give the same bits as the one in use, in the order of their cost."""
    group, profile = body.group, body.target.profile
    assert group.anchor
    params, (a, _), [result] = group.anchor.params, group.anchor.inputs, group.anchor.outputs
    own, (splits, batch, m, n) = params["tiling"], result.shape
    # Each result's terms are added one after another, whatever these are. Any other field may decide bits.
    free = {"height", "span", "depth", "rows", "columns", "stages"}
    if own.slices > 1:  # Each slice takes its share of every slab.
        free -= {"depth"}
    reductions = [x for x in group.members if x.primitive.reduces]
    sums_columns = any(x.primitive.lowered for x in reductions)
    if sums_columns:  # These decide which rows a work-item adds up, and in what order.
        free -= {"height", "rows", "columns"}

    def is_alike(t: Tiling) -> bool:
        fits = t.workgroup % t.span == 0 if sums_columns else not reductions or t.span % WORD_BITS == 0
        return fits and replace(t, **{name: getattr(own, name) for name in free}) == own

    product = Product(batch, m, *a.shape[2:], n, params["format"], invariant=False, transposed=False)
    return sorted(
        filter(is_alike, _fitting(tilings, profile)),
        key=lambda t: _cycles(t, nominal(splits), profile, product, 256 * profile.compute_units),
    )


def _fitting(tilings: Sequence[Tiling], profile: DeviceProfile) -> list[Tiling]:
    return [t for t in tilings if t.workgroup <= profile.max_group and t.local_bytes <= profile.local_bytes]


def _tiles(t: Tiling, product: Product) -> int:
    batch, m, _, _, n = map(nominal, product[:5])
    return batch * ceil_div(m, t.height) * ceil_div(n, t.span)


def _cycles(t: Tiling, splits: int, profile: DeviceProfile, product: Product, busy: int) -> float:
    batch, m, runs, run, n = map(nominal, product[:5])
    k, units, tiles = runs * run, profile.compute_units, _tiles(t, product)
    loads = 8 / t.height + 8 / t.span + 1 / t.rows + 1 / t.columns  # Beside each multiply-add.
    idle = max(busy / (tiles * splits * t.workgroup), 1)
    work = tiles * t.height * t.span * rounded(k, t.depth) * (1 + 2 * loads) * idle / (units * t.RATE)
    waits = ceil_div(k, splits * t.depth) * SLAB / (t.stages - 1)
    # In a loop a split also costs the step its fusion, and the host its time for more launches.
    summing = LAUNCH * (8 if product.in_loop else 1) + 8 * splits * batch * m * n / (units * BYTES_PER_CYCLE)
    return max(work, waits) + (splits > 1) * summing
