"""Lowering a product with a few rows to `matvec`, which reads its right operand as that is stored."""

import functools

from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.views import is_plain_view, source_position
from keras_gpubackend.ir import Dim, Kind, Value, nominal
from keras_gpubackend.ir.dim import is_one
from keras_gpubackend.skeletons.gemm import matvec
from keras_gpubackend.skeletons.gemm.matvec import Layout
from keras_gpubackend.skeletons.lowering import Lowering

LARGE = 2**16  # Elements. A smaller matrix stays in a near cache, and a packed copy of it costs nothing.
LONGEST_LINE = 2**15  # The terms that are summed along one column without a tree.
MOST_NODES = 200  # Of an operand's expression that are looked at.
STEP = 4  # From one stored element to another, however many codes share one.


def product(build: Lowering, a: Value, b: Value) -> Value | None:
    """Return (batch, m, k) times (batch, k, n) in 32 bits, or None if tiles would do better."""
    (batch, m, k), n = a.shape, b.shape[2]
    is_large = nominal(k) * nominal(n) >= LARGE
    if isinstance(m, Dim) or m > matvec.MOST_ROWS or min(nominal(k), nominal(n)) < 32:
        return None
    layout = _layout(b)
    if nominal(k) > LONGEST_LINE or not (is_large or (m == 1 and not is_one(batch) and not layout.along_sum)):
        return None
    lower = build.target.skeletons["matvec"].lower
    assert lower
    splits = lower(build, a, b, layout=layout)
    count = splits.shape[0]
    if isinstance(count, Dim) or count > matvec.FEW_SPLITS:
        return build.sum(splits, [0])
    parts = [build.slice(splits, (i, 0, 0, 0), (1, batch, m, n)) for i in range(count)]
    return build.reshape(functools.reduce(functools.partial(build, "add"), parts), batch, m, n)


def _layout(b: Value) -> Layout:
    """Follow a few positions down to the largest buffer that `b` is computed from."""
    n = b.shape[2]
    waiting = [(b, [Index(i) for i in (0, 1, n, STEP, STEP * n)], (1, 1))]
    ends = []
    for x, places, phases in waiting:
        node = x.node
        if node is None or len(waiting) > MOST_NODES:
            ends.append((x, places, phases))
        elif is_plain_view(x):
            waiting.append((node.inputs[0], [source_position(node, at) for at in places], phases))
        elif node.kind is Kind.ELEMENTWISE and not node.primitive.lowered:
            waiting += [(y, places, phases) for y in node.inputs]
        elif node.op == "concatenate" and x.shape[axis := node.params["axis"]] == len(node.inputs) <= STEP:
            coordinates, part = [unflatten(at, x.shape) for at in places], node.inputs[0]
            across, along = (
                len(node.inputs) if at[axis] != coordinates[0][axis] else 1 for at in coordinates[1:3]
            )
            waiting.append((part, [flatten(at, part.shape) for at in coordinates], (across, along)))
        elif not node.primitive.looks_up:
            ends.append((x, places, phases))
    if not ends:
        return Layout(False, 1)
    _, places, phases = max(ends, key=lambda end: nominal(end[0].nbytes))
    across, along = (abs(nominal((at - places[0]).constant)) for at in places[3:])
    count = phases[along < across]
    return Layout(along < across, count if STEP % count == 0 else 1)
