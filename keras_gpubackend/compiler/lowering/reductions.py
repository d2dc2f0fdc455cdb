"""Lowering reductions and running totals: long ones become trees."""

import itertools
import math
import operator

from keras_gpubackend.codegen.group import Domain
from keras_gpubackend.compiler.lowering import column_sums
from keras_gpubackend.ir import Dim, Node, Shape, Value, dtypes, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import Target

CHAIN = 512  # The most terms that one accumulator adds up before the sum becomes a tree.
LONGEST_CHAIN = 4096  # The same where a tagged extent is far above its nominal size. The error nears 1e-4.


def reduce(build: Lowering, x: Value, *, op: str, axes: Shape) -> Value | None:
    """Cut a long reduction into chunks: for its accuracy, and so that a few results occupy many cores."""
    if total := column_sums.by_tiles(build, x, op=op, axes=axes):
        return total
    domain, target = Domain.of(Node("reduce", [x], {"op": op, "axes": axes})), build.target
    length, policy = nominal(domain.length), target.policy
    if policy.loops_over_blocks:
        chunk = _whole_rows(x.shape, axes, CHAIN * 16) if domain.reduced[-1] else CHAIN
    else:
        workgroup = target.workgroup(length) if domain.reduced[-1] else 1
        idle = nominal(x.size) // length * workgroup < target.saturating_items
        chunk = (
            workgroup
            * (CHAIN // 16 if idle else CHAIN)
            * (target.profile.vector_width if domain.reduced[-1] else 1)
        )
    is_short = length <= 2 * chunk or (domain.is_rows and length <= policy.longest_serial_row)
    if is_short and not (op == "sum" and x.dtype in dtypes.FLOATS and _chain(domain, target) > LONGEST_CHAIN):
        is_long_row = 0 < policy.online_softmax_from <= length and domain.is_rows
        scores = _softmax_operand(x, axes) if op == "sum" and is_long_row else None
        return build("reduce", scores, op="sum_exp", axes=axes) if scores else None
    if op.startswith("arg"):
        return None if policy.loops_over_blocks else _find(build, x, op, axes[0], chunk)
    wide = x if x.dtype == "bool" else build.widened(x)
    partial = build("partial_reduce", wide, op=op, axes=axes, chunk=chunk)
    return build.cast(build("reduce", partial, op=op, axes=(0,)), x.dtype)


def _chain(domain: Domain, target: Target) -> int:
    """Return the terms of one accumulator at the real sizes. Accuracy is worth a kernel's build."""
    lanes = target.workgroup(nominal(domain.length)) * target.profile.vector_width
    return int(domain.length) // (lanes if domain.reduced[-1] else 1)


def _whole_rows(shape: Shape, axes: Shape, about: int) -> int:
    """Return a chunk that has whole rows of the last `axes`, along which a CPU's vectors can then run."""
    ends = list(itertools.accumulate((shape[axis] for axis in sorted(axes)[:0:-1]), operator.mul))
    fixed = [n for n in ends if not isinstance(n, Dim) and n > 1]
    row = max((n for n in fixed if n <= about), default=min((n for n in fixed if n <= 16 * about), default=1))
    unit = math.lcm(row, 16) if row * 16 <= about else row
    return max(about // unit, 1) * unit


def _softmax_operand(x: Value, axes: Shape) -> Value | None:
    """Return y, if `x` is exp(y - max y) along `axes`. Its sum then need not wait for the maximum."""
    difference = x.node.inputs[0].node if x.node and x.op == "exp" and x.dtype == "float32" else None
    if not difference or difference.op != "sub":
        return None
    scores, peaks = difference.inputs
    column = peaks.node.inputs[0] if peaks.node and peaks.op == "broadcast" else peaks
    peak, kept = without_reshapes(column).node, tuple(1 if a in axes else n for a, n in enumerate(x.shape))
    is_peak = peak and peak.op == "reduce" and peak.params == {"op": "max", "axes": axes}
    return scores if peak and is_peak and peak.inputs[0] is scores and column.shape == kept else None


def _find(build: Lowering, x: Value, op: str, axis: int, chunk: int) -> Value:
    """The first extreme lies in the first chunk whose own is as good, so only that one is searched."""
    length, others = x.shape[axis], [other for other in range(len(x.shape)) if other != axis]
    count = x.size // length
    extremes = build("partial_reduce", x, op=op.removeprefix("arg"), axes=(axis,), chunk=chunk)
    which = build("reduce", extremes, op=op, axes=(0,))
    start = build("mul", build.reshape(which, count, 1), build.full((), chunk, "int32"))
    places = build("min", build("add", start, build("iota", size=chunk)), build.full((), length - 1, "int32"))
    lines = build.reshape(build.transpose(x, *others, axis), count, length)
    within = build("reduce", build.take(lines, places), op=op, axes=(1,))
    return build.reshape(build("add", build.reshape(start, count), within), *which.shape)


def cumulate(build: Lowering, x: Value, *, op: str, axis: int, reverse: bool) -> Value | None:
    """A long line is cut into blocks, each of which then takes in the total of those before it."""
    length = x.shape[axis]
    if nominal(length) <= 2 * CHAIN:
        return None
    outer, inner, blocks = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), ceil_div(length, CHAIN)
    lines = build.reshape(x if x.dtype not in dtypes.FLOATS else build.widened(x), outer, length, inner)
    neutral = dtypes.identity(op, lines.dtype)
    padded = build.reshape(
        build.pad(lines, (0, 0, 0), (outer, blocks * CHAIN, inner), neutral), outer, blocks, CHAIN, inner
    )
    within = build("cumulate", padded, op=op, axis=2, reverse=reverse)
    totals = build.slice(within, (0, 0, 0 if reverse else CHAIN - 1, 0), (outer, blocks, 1, inner))
    totals = build("cumulate", totals, op=op, axis=1, reverse=reverse)
    others = build.slice(totals, (0, int(reverse), 0, 0), (outer, blocks - 1, 1, inner))
    earlier = build.pad(others, (0, int(not reverse), 0, 0), totals.shape, neutral)
    joined = build({"sum": "add", "prod": "mul"}.get(op, op), within, earlier)
    result = build.slice(build.reshape(joined, outer, blocks * CHAIN, inner), (0, 0, 0), lines.shape)
    return build.cast(build.reshape(result, *x.shape), x.dtype)
