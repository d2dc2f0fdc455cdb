"""Lowering a matmul with a few rows to `matvec`, which reads its right operand as that is stored."""

import functools

from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.views import is_plain_view, source_position
from keras_gpubackend.ir import Dim, Kind, Value, nominal
from keras_gpubackend.ir.dim import is_one
from keras_gpubackend.skeletons.gemm import matvec
from keras_gpubackend.skeletons.lowering import Lowering

LARGE = 2**16  # A matrix of fewer elements stays in a near cache, and a packed copy of it costs nothing.
MAX_K = 2**15  # The most terms that are summed along one column without split-K.
MAX_NODES = 200  # The search through an operand's expression stops after this many.
STEP = 4  # A step of this many values always reaches another stored element, however they are packed.


def try_lower(build: Lowering, a: Value, b: Value) -> Value | None:
    """Return (batch, m, k) times (batch, k, n) in 32 bits, or None if the tiled GEMM would be faster."""
    (batch, m, k), n = a.shape, b.shape[2]
    is_large = nominal(k) * nominal(n) >= LARGE
    if isinstance(m, Dim) or m > matvec.MAX_ROWS or min(nominal(k), nominal(n)) < 32:
        return None
    layout = _layout(b)
    if nominal(k) > MAX_K or not (is_large or (m == 1 and not is_one(batch) and not layout.k_major)):
        return None
    lower = build.target.skeletons["matvec"].lower
    assert lower
    splits = lower(build, a, b, layout=layout)
    count = splits.shape[0]
    if isinstance(count, Dim) or count > matvec.FEW_SPLITS:
        return build.sum(splits, [0])
    parts = [build.slice(splits, (i, 0, 0, 0), (1, batch, m, n)) for i in range(count)]
    return build.reshape(functools.reduce(functools.partial(build, "add"), parts), batch, m, n)


def _layout(b: Value) -> matvec.Layout:
    """Find the strides of the largest buffer that `b` is computed from, by tracing a few positions to it."""
    n = b.shape[2]
    waiting = [(b, [Index(i) for i in (0, 1, n, STEP, STEP * n)], (1, 1))]
    ends = []
    for x, positions, packed in waiting:
        node = x.node
        if node is None or len(waiting) > MAX_NODES:
            ends.append((x, positions, packed))
        elif is_plain_view(x):
            waiting.append((node.inputs[0], [source_position(node, at) for at in positions], packed))
        elif node.kind is Kind.ELEMENTWISE and not node.primitive.lowered:
            waiting += [(y, positions, packed) for y in node.inputs]
        elif node.op == "concatenate" and x.shape[axis := node.params["axis"]] == len(node.inputs) <= STEP:
            coordinates, part = [unflatten(at, x.shape) for at in positions], node.inputs[0]
            step_n, step_k = (
                len(node.inputs) if at[axis] != coordinates[0][axis] else 1 for at in coordinates[1:3]
            )
            waiting.append((part, [flatten(at, part.shape) for at in coordinates], (step_n, step_k)))
        elif not node.primitive.is_gather:
            ends.append((x, positions, packed))
    if not ends:
        return matvec.Layout(False, 1)
    _, positions, packed = max(ends, key=lambda end: nominal(end[0].nbytes))
    step_n, step_k = (abs(nominal((at - positions[0]).constant)) for at in positions[3:])
    count = packed[step_k < step_n]
    return matvec.Layout(step_k < step_n, count if STEP % count == 0 else 1)
