"""Lowering a matmul to `matvec`, which reads its right operand once, as that is stored."""

import functools

from keras_gpubackend.ir import Dim, Kind, Value, nominal
from keras_gpubackend.ir.assumptions import scalar_key
from keras_gpubackend.ir.dim import is_one
from keras_gpubackend.skeletons.gemm import matvec
from keras_gpubackend.skeletons.gemm.weights import MAX_DEPTH, layout_of
from keras_gpubackend.skeletons.lowering import Lowering

LARGE = 2**16  # A matrix of fewer elements stays in a near cache, and a packed copy of it costs nothing.
MAX_K = 2**15  # The most terms that are summed along one column without split-K.


def try_lower(build: Lowering, a: Value, b: Value) -> Value | None:
    """Return (batch, m, k) times (batch, k, n) in 32 bits, or None if the tiled GEMM would be faster."""
    (batch, m, k), n = a.shape, b.shape[2]
    is_large = nominal(k) * nominal(n) >= LARGE
    if (
        min(nominal(k), nominal(n)) < 32
        or nominal(k) > MAX_K
        or not (is_large or (is_one(m) and not is_one(batch)))
    ):
        return None
    layout, lower = layout_of(b), build.target.skeletons["matvec"].lower
    assert lower
    if layout.k_major and not is_large:
        return None
    b = _with_merged_constants(build, b) if layout.is_quantized else b
    if not (splits := lower(build, a, b, layout=layout)):
        return None
    count = splits.shape[0]
    if isinstance(count, Dim) or count > matvec.FEW_SPLITS:
        return build.sum(splits, [0])
    parts = [build.slice(splits, (i, 0, 0, 0), (1, batch, m, n)) for i in range(count)]
    return build.reshape(functools.reduce(functools.partial(build, "add"), parts), batch, m, n)


def _with_merged_constants(build: Lowering, b: Value) -> Value:
    """Merge the equal scalars in b's expression, so that its scales and zero points share their indices."""
    scalars: dict[object, Value] = {}

    @functools.cache
    def merged(x: Value, depth: int) -> Value:
        if x.known is not None and not x.shape:
            return scalars.setdefault(scalar_key(x.known), x)
        node = x.node
        if not (node and depth) or node.kind not in (Kind.ELEMENTWISE, Kind.VIEW) or node.primitive.lowered:
            return x
        inputs = tuple(merged(y, depth - 1) for y in node.inputs)
        return x if inputs == node.inputs else build(node.op, *inputs, **node.params)

    return merged(b, MAX_DEPTH)
