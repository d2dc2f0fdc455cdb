"""Choosing the tiles of a desktop GPU's matrix product, and how to split its sum."""

from collections.abc import Sequence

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
    batch, m, runs, run, n = map(nominal, product[:5])
    k, units = runs * run, profile.compute_units
    busy = 128 * groups_per_unit * units  # The work-items that fill the device.
    # In a loop a split also costs the step its fusion, and the host its time for more launches.
    launch = LAUNCH * (8 if product.in_loop else 1)

    def tiles(t: Tiling) -> int:
        return batch * ceil_div(m, t.height) * ceil_div(n, t.span)

    def splits(t: Tiling) -> set[int]:
        filling = min(busy // (t.workgroup * tiles(t)), k // SHORTEST_SPLIT)
        return {1, max(filling // 2, 1), max(filling, 1)}

    def cycles(t: Tiling, splits: int) -> float:
        loads = 8 / t.height + 8 / t.span + 1 / t.rows + 1 / t.columns  # Beside each multiply-add.
        idle = max(busy / (tiles(t) * splits * t.workgroup), 1)
        work = tiles(t) * t.height * t.span * rounded(k, t.depth) * (1 + 2 * loads) * idle / (units * t.RATE)
        waits = ceil_div(k, splits * t.depth) * SLAB / (t.stages - 1)
        summing = launch + 8 * splits * batch * m * n / (units * BYTES_PER_CYCLE)
        return max(work, waits) + (splits > 1) * summing

    def fitting(some: Sequence[Tiling]) -> list[Tiling]:
        return [t for t in some if t.workgroup <= profile.max_group and t.local_bytes <= profile.local_bytes]

    usable = fitting(tilings) or fitting(SMALL_TILINGS) or fitting(LAST_RESORTS)
    if product.dtype == BITS and n % WORD_BITS == 0:  # So that a tile can pack its own signs into words.
        usable = [t for t in usable if t.span % WORD_BITS == 0] or usable
    best, count = min(
        ((t, count) for t in usable for count in sorted(splits(t))),
        key=lambda pair: ((pair[0].height != height) + (pair[0].span != span), cycles(*pair)),
    )
    return Schedule(best, chunk_for(product, count, best.depth, best.slices))
