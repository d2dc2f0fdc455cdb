"""Lowering what needs its elements in order: sorts, and on a GPU scatters."""

from keras_gpubackend.ir import Value, dtypes, nominal
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.merge import ascending, sort, sort_keys

FEW_INDICES = 512  # Up to here every work-item may read them all, which saves the launches of a sort.
BLOCK = 128  # The terms of each total in the tree over a scatter's sorted updates,
MOST_BLOCKS = 192  # and the totals that its top may have.


def argsort(build: Lowering, x: Value) -> Value:
    return ascending(build, sort_keys(build, x))


def scatter(build: Lowering, x: Value, indices: Value, updates: Value, *, op: str) -> Value | None:
    if x.dtype in dtypes.FLOATS and x.dtype != "float32" and op in ("sum", "prod"):
        wide = build("scatter", build.widened(x), indices, build.widened(updates), op=op)
        return build.cast(wide, x.dtype)
    count = nominal(indices.shape[1])
    if build.target.is_cpu or count <= FEW_INDICES or not build.target.offers("segment_reduce"):
        return None
    keys, order = sort(build, indices)
    terms, totals = build("gather", updates, order), list[Value]()
    while op != "set" and count > MOST_BLOCKS * BLOCK ** len(totals):
        terms = build("partial_reduce", terms, op=op, axes=(0 if totals else 1,), chunk=BLOCK)
        totals.append(terms)
    return build("segment_reduce", x, keys, order, updates, *totals, op=op, block=BLOCK)
