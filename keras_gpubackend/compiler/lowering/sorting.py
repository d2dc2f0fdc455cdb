"""Lowering sorts, and scatters, which must apply their updates in a fixed order."""

from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.ir import Value, nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.gemm.common import MAX_SERIAL_TERMS
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.merge_sort import ascending, sort, sort_keys

FEW_INDICES = 512  # Up to this count every work-item reads all the indices, which is cheaper than a sort.
BLOCK = 128  # The fan-in of the reduction tree over a scatter's sorted updates.
MAX_BLOCKS = 192  # The most partial results at the top of that tree.


def argsort(build: Lowering, x: Value) -> Value:
    return ascending(build, sort_keys(build, x))


def scatter(build: Lowering, x: Value, indices: Value, updates: Value, *, op: str) -> Value | None:
    if x.dtype in NARROW_FLOATS and op in ("sum", "prod"):
        wide = build("scatter", build.widened(x), indices, build.widened(updates), op=op)
        return build.cast(wide, x.dtype)
    count = nominal(indices.shape[1])
    if not build.target.policy.sorts_scatters:
        return _sum_in_chunks(build, x, indices, updates) if (op, x.dtype) == ("sum", "float32") else None
    if count <= FEW_INDICES or not build.target.offers("segment_reduce"):
        return None
    keys, order = sort(build, indices)
    terms, totals = build("gather", updates, order), list[Value]()
    while op != "set" and count > MAX_BLOCKS * BLOCK ** len(totals):
        terms = build("partial_reduce", terms, op=op, axes=(0 if totals else 1,), chunk=BLOCK)
        totals.append(terms)
    return build("segment_reduce", x, keys, order, updates, *totals, op=op, block=BLOCK)


def _sum_in_chunks(build: Lowering, x: Value, indices: Value, updates: Value) -> Value | None:
    """Scatter each chunk of many updates into a table of its own, and sum those as a tree.

    A chunk has at least as many updates as the table has rows, so the tables are no larger than the updates.
    """
    (batch, rows, columns), count = x.shape, indices.shape[1]
    chunk = max(MAX_SERIAL_TERMS, nominal(rows))
    if nominal(count) <= 2 * chunk:
        return None
    chunks = ceil_div(count, chunk)
    indices = build.reshape(build.pad(indices, (0, 0), (batch, chunks * chunk), -1), batch * chunks, chunk)
    updates = build.pad(updates, (0, 0, 0), (batch, chunks * chunk, columns))
    zeros = build.full((batch * chunks, rows, columns), 0, x.dtype)
    tables = build("scatter", zeros, indices, build.reshape(updates, *indices.shape, columns), op="sum")
    return build("add", x, build.sum(build.reshape(tables, batch, chunks, rows, columns), [1]))
