"""Lowering of top-k, which returns the indices of the k largest elements of each row.

The k blocks of a row with the largest maxima contain its k largest elements, so only those blocks are sorted.
If k is a large part of the row, the whole row is sorted.
"""

import math
from collections.abc import Callable

from keras_gpubackend.ir import Value, dtypes, is_dynamic, nominal
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.merge_sort import ascending, sort, sort_keys

SHORT_ROW, SHORTEST_BLOCK = 256, 4  # For shorter rows or blocks, a GPU might as well sort the whole row.
LONGEST_BLOCK = 1024  # On a mobile GPU, a single work-item reads each block.


def lower(
    select: Callable[[Lowering, Value, int], Value], build: Lowering, x: Value, *, k: int
) -> Value | None:
    """Flatten `x` to a matrix, and let `select` find the indices in each of its rows."""
    if not k:
        return None
    rows = build.reshape(x, x.size // x.shape[-1], x.shape[-1])
    return build.reshape(select(build, rows, k), *x.shape[:-1], k)


def by_sorting(build: Lowering, x: Value, k: int) -> Value:
    return build.slice(ascending(build, build("not", sort_keys(build, x))), (0, 0), (x.shape[0], k))


def by_blocks(build: Lowering, x: Value, k: int) -> Value:
    rows, length = x.shape
    x = build.widened(x)  # Not every narrow float has an infinity to pad with.
    lowest = dtypes.extremes(x.dtype)[0]
    balanced = math.isqrt(nominal(length) // nominal(k))  # This gives as many blocks as candidates.
    if nominal(length) <= SHORT_ROW or balanced < SHORTEST_BLOCK:
        return by_sorting(build, x, k)
    block = min(1 << balanced.bit_length() - 1, LONGEST_BLOCK)
    maxima = build.transpose(build("partial_reduce", x, op="max", axes=(1,), chunk=block), 1, 0)
    if is_dynamic(length, k):  # There may be fewer than k blocks.
        maxima = build.pad(maxima, (0, 0), (rows, maxima.shape[1] + k), lowest)
    # Put the chosen blocks back in the row's order, so that ties go to the lowest index.
    blocks, _ = sort(build, by_sorting(build, maxima, k))
    starts = build("mul", build.reshape(blocks, rows, k, 1), build.full((), block, "int32"))
    indices = build.reshape(build("add", starts, build("iota", size=block)), rows, k * block)
    inside = build("lt", indices, build.full((), length, "int32"))
    candidates = build("select", inside, build.take(x, indices), build.full((), lowest, x.dtype))
    return build.take(indices, by_sorting(build, candidates, k))
