"""Lowering reductions and prefix scans. Long ones become trees."""

import itertools
import math
import operator

from keras_gpubackend.codegen.group import Domain
from keras_gpubackend.compiler.lowering import column_sums
from keras_gpubackend.ir import Dim, Node, Shape, Value, dtypes, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.lowering import Lowering

CHUNK = 512  # The most terms that one accumulator adds up before the sum becomes a tree.
MAX_TERMS = 4096  # The limit when a dynamic dimension far exceeds its nominal size. The error nears 1e-4.


def reduce(build: Lowering, x: Value, *, op: str, axes: Shape) -> Value | None:
    """Split a long reduction into chunks, for accuracy and so that a few outputs can occupy many cores."""
    if total := column_sums.lower_by_tiles(build, x, op=op, axes=axes):
        return total
    domain, target = Domain.of(Node("reduce", [x], {"op": op, "axes": axes})), build.target
    length, policy = nominal(domain.length), target.policy
    if policy.loops_over_blocks:
        chunk = _whole_rows(x.shape, axes, CHUNK * 16) if domain.reduced[-1] else CHUNK
    else:
        workgroup = target.workgroup(length) if domain.reduced[-1] else 1
        idle = nominal(x.size) // length * workgroup < target.saturating_items
        lanes = target.profile.vector_width if domain.reduced[-1] else 1
        chunk = workgroup * lanes * (CHUNK // 16 if idle else CHUNK)
    is_short = length <= 2 * chunk or (domain.reduces_whole_rows and length <= policy.longest_serial_row)
    # Accuracy is worth building a new kernel, so this goes by the real length and not the nominal one.
    accumulators = target.workgroup(length) * target.profile.vector_width if domain.reduced[-1] else 1
    rounds_badly = op == "sum" and x.dtype in dtypes.FLOATS and domain.length // accumulators > MAX_TERMS
    if is_short and not rounds_badly:
        is_long_row = 0 < policy.online_softmax_from <= length and domain.reduces_whole_rows
        scores = _softmax_operand(x, axes) if op == "sum" and is_long_row else None
        return build("reduce", scores, op="sum_exp", axes=axes) if scores else None
    if op.startswith("arg"):
        return None if policy.loops_over_blocks else _arg_reduce(build, x, op, axes[0], chunk)
    wide = x if x.dtype == "bool" else build.widened(x)
    partial = build("partial_reduce", wide, op=op, axes=axes, chunk=chunk)
    return build.cast(build("reduce", partial, op=op, axes=(0,)), x.dtype)


def _whole_rows(shape: Shape, axes: Shape, about: int) -> int:
    """Return a chunk size near `about` that covers whole rows of the last `axes`, so a CPU can vectorize."""
    ends = list(itertools.accumulate((shape[axis] for axis in sorted(axes)[:0:-1]), operator.mul))
    fixed = [n for n in ends if not isinstance(n, Dim) and n > 1]
    row = max((n for n in fixed if n <= about), default=min((n for n in fixed if n <= 16 * about), default=1))
    unit = math.lcm(row, 16) if row * 16 <= about else row
    return max(about // unit, 1) * unit


def _softmax_operand(x: Value, axes: Shape) -> Value | None:
    """Return y if `x` is exp(y - max y) along `axes`. Its sum can then be computed as in online softmax."""
    difference = x.node.inputs[0].node if x.node and x.op == "exp" and x.dtype == "float32" else None
    if not difference or difference.op != "sub":
        return None
    scores, shift = difference.inputs
    row_max = shift.node.inputs[0] if shift.node and shift.op == "broadcast" else shift
    node, kept = without_reshapes(row_max).node, tuple(1 if a in axes else n for a, n in enumerate(x.shape))
    is_max = node and node.op == "reduce" and node.params == {"op": "max", "axes": axes}
    return scores if node and is_max and node.inputs[0] is scores and row_max.shape == kept else None


def _arg_reduce(build: Lowering, x: Value, op: str, axis: int, chunk: int) -> Value:
    """Find the first chunk that contains the maximum or minimum, and then search only that chunk."""
    length, others = x.shape[axis], [other for other in range(len(x.shape)) if other != axis]
    count = x.size // length
    extremes = build("partial_reduce", x, op=op.removeprefix("arg"), axes=(axis,), chunk=chunk)
    best = build("reduce", extremes, op=op, axes=(0,))
    start = build("mul", build.reshape(best, count, 1), build.full((), chunk, "int32"))
    span = build("min", build("add", start, build("iota", size=chunk)), build.full((), length - 1, "int32"))
    lines = build.reshape(build.transpose(x, *others, axis), count, length)
    within = build("reduce", build.take(lines, span), op=op, axes=(1,))
    return build.reshape(build("add", build.reshape(start, count), within), *best.shape)


def cumulate(build: Lowering, x: Value, *, op: str, axis: int, reverse: bool) -> Value | None:
    """Scan a long axis in blocks, and then combine each block with the total of those before it."""
    length = x.shape[axis]
    if nominal(length) <= 2 * CHUNK:
        return None
    outer, inner, blocks = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), ceil_div(length, CHUNK)
    lines = build.reshape(x if x.dtype not in dtypes.FLOATS else build.widened(x), outer, length, inner)
    identity = dtypes.identity(op, lines.dtype)
    padded = build.pad(lines, (0, 0, 0), (outer, blocks * CHUNK, inner), identity)
    blocked = build.reshape(padded, outer, blocks, CHUNK, inner)
    within = build("cumulate", blocked, op=op, axis=2, reverse=reverse)
    totals = build.slice(within, (0, 0, 0 if reverse else CHUNK - 1, 0), (outer, blocks, 1, inner))
    totals = build("cumulate", totals, op=op, axis=1, reverse=reverse)
    others = build.slice(totals, (0, int(reverse), 0, 0), (outer, blocks - 1, 1, inner))
    earlier = build.pad(others, (0, int(not reverse), 0, 0), totals.shape, identity)
    joined = build({"sum": "add", "prod": "mul"}.get(op, op), within, earlier)
    result = build.slice(build.reshape(joined, *padded.shape), (0, 0, 0), lines.shape)
    return build.cast(build.reshape(result, *x.shape), x.dtype)
