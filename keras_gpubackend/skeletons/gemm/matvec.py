"""Matmuls with at most `FEW_ROWS` rows (GEMV), as in a language model's step for one token, on GPUs.

Layouts  The kernel is memory-bound, so it reads b once, in its stored format and order. Widening and
         dequantization are fused into that read, and int8 is multiplied in words of four terms where the
         device has an instruction for it. Vectors run along b's contiguous axis.
Tile     If that axis is N, a work-item owns a vector of stored columns; if it is K, one column. With fast
         shared memory, several work-items share the sum over k. Matmuls of the same shape may share the loop.
         A work-item has up to `MAX_ROWS` rows. Its neighbours take the others, and find b in the cache.
Edges    An axis that is no multiple of the vector is read in scalars. Rows and columns beyond the ends repeat
         the last ones. A block of k that crosses a quantization group is summed one term at a time.
"""

import contextlib
import itertools
from collections.abc import Iterator

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, ctype, literal
from keras_gpubackend.codegen.views import viewed
from keras_gpubackend.ir import Dim, Kind, Value, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.gemm.common import min_splits, node_of, round_up, widened
from keras_gpubackend.skeletons.gemm.weights import (
    WORD,
    Layout,
    Weights,
    has_words,
    load_words,
    reduce_lanes,
    transposed_bytes,
)
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.reducers import butterfly_exchange
from keras_gpubackend.target import WIDEST_LOAD, LaunchConfig, Target

FEW_ROWS = 16
MAX_ROWS = 4
FEW_SPLITS = 4  # The kernel that reads the result can add up this many splits, which saves a launch.
BLOCK_K = 8  # Each split has a multiple of this many terms, and they look up their group together.
BLOCK_N = 4 * WIDEST_LOAD  # The columns of a work-group. In halves that is 32 bytes, or one memory sector.


def has_rows(a: Value, most: int) -> bool:
    """Say whether the left operand has a static number of rows, up to `most`."""
    return not isinstance(a.shape[1], Dim) and a.shape[1] <= most


def lower(build: Lowering, a: Value, b: Value, *, layout: Layout) -> Value | None:
    """Return the splits of (batch, m, k) times (batch, k, n)."""
    (batch, k, n), target = map(nominal, b.shape), build.target
    # A tiled GEMM reads a plain b once too, and has matrix units. It would need a dequantized copy.
    if not has_rows(a, MAX_ROWS if target.gemm("").is_tiled and not layout.is_quantized else FEW_ROWS):
        return None
    splits = min(target.saturating_items * WIDEST_LOAD * layout.packed // (batch * n), k // 32)
    chunk = 0 if layout.k_major or _workgroup(target) else chunk_for(k, splits)
    a = build.stored(a) if a.dtype == "int8" else materialized(build, in_decoding_order(build, a, layout))
    return build("matvec", a, b, chunk=chunk, layout=layout)


def in_decoding_order(build: Lowering, a: Value, layout: Layout) -> Value:
    """If b's bytes hold several terms, return `a` as a view of a copy with the even ones first, and so on."""
    (batch, m, k), packed = a.shape, layout.packed
    if not layout.k_major or packed == 1:
        return a
    parted = build.transpose(build.reshape(a, batch, m, k // packed, packed), 0, 1, 3, 2)
    return build.reshape(build.transpose(build.stored(parted), 0, 1, 3, 2), batch, m, k)


def materialized(build: Lowering, a: Value) -> Value:
    """Every work-item reads all of `a`, so compute it once if it is an elementwise result."""
    node = viewed(a).node
    return build.stored(a) if node and node.kind is Kind.ELEMENTWISE and node.op != "store" else a


def chunk_for(k: int, splits: int, unit: int = BLOCK_K) -> int:
    """Return the terms in each of at least `splits` splits, or 0 if the sum is not split."""
    splits = max(splits, min_splits(k))
    return round_up(ceil_div(k, splits), unit) if splits > 1 else 0


def _workgroup(target: Target) -> int:
    """Return how many work-items share `BLOCK_N` columns through shared memory, or 0 if none can."""
    fits = target.profile.local_bytes >= 4 * WIDEST_LOAD * MAX_ROWS * target.group
    return target.group if target.policy.workgroup_reductions and fits and target.group >= 64 else 0


class _Matvecs:
    """The matmuls of one kernel, which have the same shape. Each row of each has its own accumulators."""

    def __init__(self, body: Body) -> None:
        self.body, first = body, node_of(body)
        self.nodes = [x.node for x in body.group.members if x.node and x.op == "matvec"]
        self.layout, self.chunk = first.params["layout"], first.params["chunk"]
        [self.out], self.k = first.outputs, first.inputs[0].shape[2]
        self.splits, self.batches, self.m, self.n = self.out.shape
        most = body.target.policy.dequantizing_rows if self.layout.is_quantized else MAX_ROWS
        self.tiles_m = ceil_div(self.m, most)
        self.thread_m = ceil_div(self.m, self.tiles_m)

    def use_words(self, k: Index, column: Index, width: int) -> bool:
        """Say whether to multiply words, given any position at which b would be read."""
        body, definition = self.body, self.body.dialect.byte_dot
        operands = (node.inputs for node in self.nodes)
        if not definition or not all(has_words(body, a, b, k, column, width) for a, b in operands):
            return False
        body.helpers[definition] = None
        return True

    def set_tile(self, block_n: int, workgroup: int = 1) -> tuple[Index, Index, object]:
        """Give each `workgroup` work-items `block_n` columns. Return the first, and k's start and stop."""
        body, tiles_n = self.body, ceil_div(self.n, block_n)
        items = self.splits * self.batches * tiles_n * self.tiles_m * workgroup
        work = 2 * len(self.nodes) * self.batches * self.m * self.k * self.n
        self.config = LaunchConfig("matvec", items, work, workgroup * (workgroup > 1))
        tile, tile_m = divmod(body.global_id(items) // workgroup, self.tiles_m)
        self.matrix, tile_n = divmod(tile, tiles_n)
        split, self.batch = divmod(self.matrix, self.batches) if self.chunk else (Index(), self.matrix)
        self.weights = [
            Weights(body, x.inputs[1], self.layout, self.batch, self.out.dtype) for x in self.nodes
        ]
        self.top = tile_m * self.thread_m if self.tiles_m > 1 else Index()
        rows = (self.top + row for row in range(self.thread_m))
        self.rows = [row if row.is_below(self.m) else body.clamp(row, self.m - 1) for row in rows]
        start = split * self.chunk
        return tile_n * block_n, start, body.minimum(start + self.chunk, self.k) if self.chunk else self.k

    def accumulators(self, width: int) -> list[Expr]:
        zero = literal(0, self.out.dtype)
        return [
            self.body.mutable(self.body.splat(zero, width)) for _ in itertools.product(self.nodes, self.rows)
        ]

    def _in_a(self) -> Iterator[tuple[Value, Weights, Index]]:
        """For each accumulator, yield its operands and the position at which its row of a starts."""
        for (node, weights), row in itertools.product(zip(self.nodes, self.weights), self.rows):
            yield node.inputs[0], weights, flatten([self.batch, row, Index()], node.inputs[0].shape)

    def multiply_add(self, accumulators: list[Expr], k: Index, column: Index, first: Index) -> None:
        """Add the terms at `k`, which is in the same quantization group as `first`."""
        body = self.body
        for (a, weights, start), total in zip(self._in_a(), accumulators):
            terms = (
                total,
                widened(body, body.value(a, start + k), total.dtype),
                weights.load(k, column, first),
            )
            lanes = zip(*(body.lanes(y, total.width) for y in terms)) if body.dialect.lanewise else [terms]
            for lane in lanes:
                body.accumulate(*lane)

    def add_dots(self, accumulators: list[Expr], k: Index, column: Index) -> None:
        """Add a word of terms from `k` on to each lane. The lanes are words along K, or else four columns."""
        body, width, b = self.body, accumulators[0].width, {}
        for weights in self.weights:
            if self.layout.k_major:
                b[weights] = body.lanes(
                    load_words(body, weights.b, weights.position(k, column), width), width
                )
            else:
                rows = [load_words(body, weights.b, weights.position(k + i, column), 1) for i in range(WORD)]
                b[weights] = transposed_bytes(body, rows)
        for (a, weights, start), total in zip(self._in_a(), accumulators):
            words = body.lanes(load_words(body, a, start + k, width if self.layout.k_major else 1), width)
            for lane, x, y in zip(body.lanes(total, width), words, b[weights]):
                body.accumulate(lane, f"BYTE_DOT({x}, {y})")

    @property
    def has_groups(self) -> bool:
        return any(weights.tables for weights in self.weights)

    def is_mixed(self, first: Index, count: int) -> str:
        """Return C that is true unless `count` terms from `first` on are in one group of each matmul."""
        return " | ".join(str(x.is_mixed(first, first, count, WIDEST_LOAD)) for x in self.weights if x.tables)

    def finish(self, results: list[Expr], column: Index) -> None:
        body, outputs = self.body, [node.outputs[0] for node in self.nodes]
        for i, row in enumerate(self.rows):
            with body.when(not (self.top + i).is_below(self.m) and f"{body.text(self.top + i)} < {self.m}"):
                body.computed.update(zip(outputs, results[i :: self.thread_m]))
                body.store_outputs(body.group.members, (self.matrix * self.m + row) * self.n + column)


def emit(body: Body, group: Group) -> LaunchConfig:
    matvecs = _Matvecs(body)
    (_k_major if matvecs.layout.k_major else _n_major)(body, matvecs)
    return matvecs.config


@contextlib.contextmanager
def _unrolled(body: Body, start: Index, stop: object, high: int, step: int = 1) -> Iterator[Index]:
    """The ends are named before the pragma, because the loop must follow it directly."""
    start, stop = body.named(start, start.high, start.gcd(step)), body.text(stop)
    body.line("#pragma unroll 4")
    with body.loop(start, stop, high, step) as i:
        yield i


def _n_major(body: Body, matvecs: _Matvecs) -> None:
    """In a work-group, `threads_k` work-items take turns along k for each vector of stored columns."""
    n, k, workgroup = matvecs.n, matvecs.k, _workgroup(body.target)
    parts = matvecs.layout.packed if divides(WIDEST_LOAD * matvecs.layout.packed, n) else 1
    width = WIDEST_LOAD if divides(WIDEST_LOAD, n) else 1
    block_n, thread_n = (BLOCK_N if workgroup else width) * parts, width * parts
    threads_n, threads_k = block_n // thread_n, workgroup * thread_n // block_n or 1
    left, start, stop = matvecs.set_tile(block_n, workgroup or 1)
    local_id = body.local_id(workgroup) if workgroup else Index()
    column = body.clamp(left // thread_n + local_id % threads_n, n // thread_n - 1) * thread_n
    columns = matvecs.layout._replace(packed=parts).parts(column, width, parts)
    accumulators, turn = [matvecs.accumulators(width) for _ in columns], local_id // threads_n

    def add(at: Index, first: Index) -> None:
        for own, part in zip(accumulators, columns):
            matvecs.multiply_add(own, at, part, first)

    if width == WORD and matvecs.use_words(Index.variable("k", k - 1), column, 1):
        with _unrolled(body, start + turn * WORD, stop, k - WORD, threads_k * WORD) as at:
            matvecs.add_dots(accumulators[0], at, column)
    elif matvecs.layout.is_quantized:
        with body.loop(start + turn * BLOCK_K, stop, k - 1, threads_k * BLOCK_K) as block:
            end = body.minimum(block + BLOCK_K, stop)
            count = body.let(f"({matvecs.is_mixed(block, BLOCK_K) or 0}) ? 1 : {BLOCK_K}")
            with body.block(f"for (int run = {body.text(block)}; run < {end}; run += {count})"):
                first = body.named("run", k - 1)
                for weights, part in itertools.product(matvecs.weights, columns):
                    weights.load(first, part, first)  # The loop reuses the scales and zero points of this.
                with _unrolled(body, first, body.minimum(f"run + {count}", end), k - 1) as at:
                    add(at, first)
    else:
        with _unrolled(body, start + turn, stop, k - 1, threads_k) as at:
            add(at, at)
    if not workgroup:
        for own, part in zip(accumulators, columns):
            matvecs.finish(own, part)
        return
    arrays = [body.local_array(ctype(x.dtype), workgroup * width) for x in accumulators[0]]
    for part, own in enumerate(accumulators):
        if part:
            body.barrier()
        for array, total in zip(arrays, own):
            body.write(array, local_id * width + Index.lanes(width), total)
        body.barrier()
        with body.when(f"{body.text(local_id * parts)} < min({block_n}, {body.text(n)} - {body.text(left)})"):
            totals = matvecs.accumulators(1)
            with body.loop(0, threads_k, threads_k - 1) as i:
                for array, total in zip(arrays, totals):
                    body.accumulate(total, body.read(array, i * (block_n // parts) + local_id))
            matvecs.finish(totals, body.named(left + local_id * parts + part, n - 1))


def _k_major(body: Body, matvecs: _Matvecs) -> None:
    """A work-group, which may be a single work-item, computes the dot products of one column."""
    k, packed = matvecs.k, matvecs.layout.packed
    width = WIDEST_LOAD if divides(WIDEST_LOAD * packed, k) else 1
    step = width * packed
    workgroup = body.target.workgroup(nominal(k) // step)
    column, _, _ = matvecs.set_tile(1, workgroup)
    words = WIDEST_LOAD if workgroup == 1 and divides(WIDEST_LOAD * WORD, k) else 1
    if uses_words := matvecs.use_words(Index.variable("k", k - words * WORD, words * WORD), column, words):
        width, step = words, words * WORD
    accumulators = matvecs.accumulators(width)
    local_id = body.local_id(workgroup) if workgroup > 1 else Index()
    with _unrolled(body, local_id * step, k, k - step, workgroup * step) as i:
        first = body.named(f"{body.text(i)} / {step}", k // step - 1) * step
        if matvecs.has_groups:
            with body.when(matvecs.is_mixed(first, step)):
                lanes = [body.lanes(x, width)[0] for x in accumulators]
                with body.loop(first, first + step, k - 1) as at:
                    matvecs.multiply_add(lanes, at, column, at)
                body.line("continue;")
        if uses_words:
            matvecs.add_dots(accumulators, first, column)
        for at in () if uses_words else matvecs.layout.parts(first, width, packed):
            matvecs.multiply_add(accumulators, at, column, first)
    totals = [reduce_lanes(body, x, "+") for x in accumulators]
    for _, theirs in butterfly_exchange(body, totals, workgroup):
        for total, other in zip(totals, theirs):
            body.accumulate(total, other)
    with body.when(workgroup > 1 and f"{body.text(local_id)} == 0"):
        matvecs.finish(totals, column)
