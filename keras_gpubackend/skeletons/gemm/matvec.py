"""Matmuls with at most `MAX_ROWS` rows (GEMV), as in a language model's step for one token, on GPUs.

Layouts  The kernel is memory-bound, so it reads each element of b once, in its stored format and order.
         Widening and dequantisation are fused into that read. Vectors run along b's contiguous axis.
Tile     If that axis is N, a work-item owns a vector of columns; if it is K, one column. With fast shared
         memory, several work-items share the sum over k. Matmuls of the same shape may share the loop.
Edges    An axis that is no multiple of the vector is read in scalars. Columns beyond N repeat the last ones.
"""

import itertools
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, ctype, literal
from keras_gpubackend.codegen.views import viewed
from keras_gpubackend.ir import Kind, Value, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.gemm.common import min_splits, node_of, round_up, widened
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.reducers import butterfly_exchange
from keras_gpubackend.target import WIDEST_LOAD, LaunchConfig, Target

MAX_ROWS = 4
FEW_SPLITS = 4  # The kernel that reads the result can add up this many splits, which saves a launch.
BLOCK_K = 8  # Each split has a multiple of this many terms.
BLOCK_N = 4 * WIDEST_LOAD  # The columns of a work-group. In halves that is 32 bytes, or one memory sector.


class Layout(NamedTuple):
    k_major: bool  # Whether b's contiguous axis is K, and not N.
    packed: int  # The number of values in one stored element, such as two int4 in a byte.


def lower(build: Lowering, a: Value, b: Value, *, layout: Layout) -> Value:
    """Return the splits of (batch, m, k) times (batch, k, n)."""
    (batch, k, n), target = map(nominal, b.shape), build.target
    splits = min(target.saturating_items * WIDEST_LOAD // (batch * n), k // 32)
    chunk = 0 if layout.k_major or _workgroup(target) else chunk_for(k, splits)
    return build("matvec", materialized(build, a), b, chunk=chunk, layout=layout)


def materialized(build: Lowering, a: Value) -> Value:
    """Every work-item reads all of `a`, so compute it once if it is an elementwise result."""
    node = viewed(a).node
    return build.stored(a) if node and node.kind is Kind.ELEMENTWISE else a


def chunk_for(k: int, splits: int) -> int:
    """Return the terms in each of at least `splits` splits, or 0 if the sum is not split."""
    splits = max(splits, min_splits(k))
    return round_up(ceil_div(k, splits), BLOCK_K) if splits > 1 else 0


def _workgroup(target: Target) -> int:
    """Return how many work-items share `BLOCK_N` columns through shared memory, or 0 if none can."""
    fits = target.profile.local_bytes >= 4 * WIDEST_LOAD * MAX_ROWS * target.group
    return target.group if target.policy.workgroup_reductions and fits and target.group >= 64 else 0


class Matvecs:
    """The matmuls of one kernel, which have the same shape. Each row of each has its own accumulators."""

    def __init__(self, body: Body) -> None:
        self.body, first = body, node_of(body)
        self.nodes = [x.node for x in body.group.members if x.node and x.op == "matvec"]
        self.layout, self.chunk = first.params["layout"], first.params["chunk"]
        [self.out], self.k = first.outputs, first.inputs[0].shape[2]
        self.splits, self.batches, self.m, self.n = self.out.shape
        self.rows = list(itertools.product(self.nodes, range(self.m)))

    def set_tile(self, block_n: int, workgroup: int = 1) -> tuple[Index, Index, object]:
        """Give each `workgroup` work-items `block_n` columns. Return the first, and k's start and stop."""
        body, tiles_n = self.body, ceil_div(self.n, block_n)
        items, work = self.splits * self.batches * tiles_n * workgroup, self.batches * self.k * self.n
        self.config = LaunchConfig("matvec", items, 2 * len(self.rows) * work, workgroup * (workgroup > 1))
        self.matrix, tile_n = divmod(body.global_id(items) // workgroup, tiles_n)
        split, self.batch = divmod(self.matrix, self.batches) if self.chunk else (Index(), self.matrix)
        start = split * self.chunk
        return tile_n * block_n, start, body.minimum(start + self.chunk, self.k) if self.chunk else self.k

    def accumulators(self, width: int) -> list[Expr]:
        return [self.body.mutable(self.body.splat(literal(0, self.out.dtype), width)) for _ in self.rows]

    def _element(self, x: Value, *at: Index) -> Expr:
        return widened(self.body, self.body.value(x, flatten([self.batch, *at], x.shape)), self.out.dtype)

    def load_a(self, k: Index) -> list[Expr]:
        return [self._element(node.inputs[0], Index(row), k) for node, row in self.rows]

    def multiply_add(self, accumulators: list[Expr], a: list[Expr], k: Index, column: Index) -> None:
        body = self.body
        for (node, _), total, x in zip(self.rows, accumulators, a):
            terms = total, x, self._element(node.inputs[1], k, column)
            lanes = zip(*(body.lanes(y, total.width) for y in terms)) if body.dialect.lanewise else [terms]
            for lane in lanes:
                body.accumulate(*lane)

    def finish(self, results: list[Expr], column: Index) -> None:
        for row in range(self.m):
            self.body.computed.update(zip((node.outputs[0] for node in self.nodes), results[row :: self.m]))
            self.body.store_outputs(self.body.group.members, (self.matrix * self.m + row) * self.n + column)


def reduce_lanes(body: Body, x: Expr, operator: str) -> Expr:
    """Combine the lanes of `x` as a tree, into a new mutable variable."""
    while x.width > 1 and not body.dialect.lanewise:
        half = x.width // 2
        upper = ", ".join(body.lane(x, lane) for lane in range(half, x.width))
        x = body.snapshot(Expr(f"{x}.lo {operator} ({ctype(x.dtype, half)})({upper})", x.dtype, half))
    return body.mutable(Expr(f" {operator} ".join(map(str, body.lanes(x, x.width))), x.dtype))


def emit(body: Body, group: Group) -> LaunchConfig:
    matvecs = Matvecs(body)
    (_k_major if matvecs.layout.k_major else _n_major)(body, matvecs)
    return matvecs.config


def _n_major(body: Body, matvecs: Matvecs) -> None:
    """In a work-group, `threads_k` work-items take turns along k for each vector of columns."""
    n, workgroup = matvecs.n, _workgroup(body.target)
    width = WIDEST_LOAD if divides(WIDEST_LOAD, n) else 1
    block_n = BLOCK_N if workgroup else width
    threads_n, threads_k = block_n // width, workgroup * width // block_n or 1
    left, start, stop = matvecs.set_tile(block_n, workgroup or 1)
    local_id = body.local_id(workgroup) if workgroup else Index()
    columns = body.clamp(left + local_id % threads_n * width, n - width, width) + Index.lanes(width)
    accumulators = matvecs.accumulators(width)
    first = body.named(start + local_id // threads_n, matvecs.k + threads_k)
    body.line("#pragma unroll 4")  # `first` is named before this, because the loop must follow directly.
    with body.loop(first, stop, matvecs.k - 1, threads_k) as k:
        matvecs.multiply_add(accumulators, matvecs.load_a(k), k, columns)
    if not workgroup:
        return matvecs.finish(accumulators, columns)
    arrays = [body.local_array(ctype(x.dtype), workgroup * width) for x in accumulators]
    for array, total in zip(arrays, accumulators):
        body.write(array, local_id * width + Index.lanes(width), total)
    body.barrier()
    with body.when(f"{body.text(local_id)} < min({block_n}, {body.text(n)} - {body.text(left)})"):
        totals = matvecs.accumulators(1)
        with body.loop(0, threads_k, threads_k - 1) as i:
            for array, total in zip(arrays, totals):
                body.accumulate(total, body.read(array, i * block_n + local_id))
        matvecs.finish(totals, body.named(left + local_id, n - 1))


def _k_major(body: Body, matvecs: Matvecs) -> None:
    """A work-group, which may be a single work-item, computes the dot products of one column."""
    k, width = matvecs.k, WIDEST_LOAD if divides(WIDEST_LOAD, matvecs.k) else 1
    workgroup = body.target.workgroup(nominal(k) // width)
    column, _, _ = matvecs.set_tile(1, workgroup)
    accumulators = matvecs.accumulators(width)
    local_id = body.local_id(workgroup) if workgroup > 1 else Index()
    body.line("#pragma unroll 4")
    with body.loop(local_id * width, k, k - width, workgroup * width) as i:
        at = body.named(i, k - width, width) + Index.lanes(width)
        matvecs.multiply_add(accumulators, matvecs.load_a(at), at, column)
    totals = [reduce_lanes(body, x, "+") for x in accumulators]
    for _, theirs in butterfly_exchange(body, totals, workgroup):
        for total, other in zip(totals, theirs):
            body.accumulate(total, other)
    with body.when(workgroup > 1 and f"{body.text(local_id)} == 0"):
        matvecs.finish(totals, column)
