"""The epilogue of the tiled GEMM: from the accumulators, through shared memory, to global memory.

The accumulators are staged in the memory that held the operands' tiles, in rounds if they don't all fit. The
work-group then reads them back row by row, so stores are coalesced and the fused ops are emitted only once.
On the way it may reduce the tile's columns, combine the gates of a recurrent unit, or pack signs into words.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import divides, is_one
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.skeletons.gemm.common import GemmKernel
from keras_gpubackend.skeletons.gemm.operand_tiles import QUAD, Span
from keras_gpubackend.skeletons.reducers import State, Welford, reduction_of

MAX_UNROLLED_ROWS = 8
MAX_UNROLLED_OPERATIONS = 320  # For each lane. Beyond this, unrolling costs more to compile than it saves.

Result = tuple[Index, Index, Index]  # Its row, its column, and its offset in shared memory.


class ColumnSum:
    """One work-item's share of a reduction over the tile's rows: a sum, or the squares about the mean.

    For the latter it sums the differences from its first element, and their squares, which takes no division
    per element. The first element is as near the mean as any, so among so few elements little cancels.
    """

    def __init__(self, gemm: GemmKernel, member: Value, width: int) -> None:
        self.body, self.reduction = gemm.body, reduction_of(gemm.body, member)
        self.state = list(map(self.body.mutable, self.reduction.identity(width)))
        self.count = self.body.mutable(literal(0, "float32")) if isinstance(self.reduction, Welford) else None

    def _emit(self, op: str, *operands: Expr) -> Expr:
        return elementwise.emit(self.body, op, "bool" if op == "eq" else "float32", *operands)

    def add(self, position: Index, row: Index) -> None:
        body, emit = self.body, self._emit
        if not self.count:
            return self.reduction.update(self.state, self.reduction.element(position, row))
        x = body.splat(body.value(self.reduction.operand, position), position.width)
        count, first, total, squares = map(body.snapshot, (self.count, *self.state))
        first = emit("select", emit("eq", count, literal(0, "float32")), x, first)
        delta = emit("sub", x, first)
        updated = first, emit("add", total, delta), emit("add", squares, emit("mul", delta, delta))
        body.accumulate(self.count, "1.0f")
        for variable, value in zip(self.state, updated):
            body.assign(variable, value)

    def final_state(self) -> State:
        """Return the state in the form that the reduction merges: for squares, (count, mean, squares)."""
        if not self.count:
            return self.state
        emit, (count, first, total, squares) = self._emit, map(self.body.snapshot, (self.count, *self.state))
        shift = emit("div", total, emit("max", count, literal(1, "float32")))
        squares = emit("sub", squares, emit("mul", total, shift))
        return [self.body.splat(count, first.width), emit("add", first, shift), squares]


class Epilogue:
    """Each round stages the tile's next `staged_rows` rows in `memory`, and the work-group finishes them."""

    def __init__(self, gemm: GemmKernel, memory: Memory, rows: Span, columns: Span) -> None:
        self.gemm, self.body, self.memory, self.tiling = gemm, gemm.body, memory, (tiling := gemm.tiling)
        self.top, self.left, self.columns_per_gate = rows.first, columns.first, columns.per_gate
        self.pitch, self.staged_rows = tiling.block_n + tiling.PADDING, tiling.block_m
        while 4 * tiling.staged_words(self.staged_rows) > tiling.local_bytes:
            self.staged_rows //= 2
        self.is_elementwise = plain = not gemm.bit_packing and not gemm.group.gate_width
        has_vector_each = self.staged_rows * tiling.block_n >= QUAD * tiling.workgroup
        self.width = QUAD if plain and has_vector_each and divides(QUAD, gemm.n) else 1
        self.inputs = [x for x in gemm.epilogue_buffers() if self.body.is_loaded(x)] if plain else []

    def write(self, stage: Callable[[Index, int, int], None]) -> None:
        """`stage(first, count, pitch)` stores the accumulators of `count` rows of the tile in `memory`."""
        body, gemm, block_m, count = self.body, self.gemm, self.tiling.block_m, self.staged_rows
        sums = [ColumnSum(gemm, x, self.width) for x in gemm.column_sums]
        rounds = body.loop(0, block_m, block_m - count, count)
        with rounds if count < block_m else contextlib.nullcontext(Index()) as first:
            stage(first, count, self.pitch)
            body.barrier()
            for results in self._results(first, self.width, self._unrolled_rows()):
                self._finish(results, sums)
            body.barrier()
            if gemm.bit_packing:  # `_finish` has replaced each staged result by its shifted bit.
                for [(row, left, offset)] in self._results(first, WORD_BITS, 1):
                    word = body.mutable(literal(0, "uint32"))
                    with body.loop(0, WORD_BITS, WORD_BITS - 1) as bit:
                        body.accumulate(word, f"as_uint({body.read(self.memory, offset + bit)})")
                    gemm.finish_word(row, left, word)
                body.barrier()
        for column_sum in sums:
            self._finish_column(column_sum)

    def _unrolled_rows(self) -> int:
        """Return how many rows' loads a work-item issues together, since few warps hide their latency.

        They may take up to half of the registers that the staged accumulators have freed.
        """
        tiling, rows = self.tiling, MAX_UNROLLED_ROWS if self.is_elementwise else 1
        spare = tiling.thread_m * tiling.thread_n * self.staged_rows // tiling.block_m // 2
        while rows > 1 and (
            rows * self.width * max(len(self.inputs), 2) > spare
            or rows * self.body.group.cost > MAX_UNROLLED_OPERATIONS
            or rows * self.width * tiling.workgroup > self.staged_rows * tiling.block_n
        ):
            rows //= 2
        return rows

    def _results(self, first: Index, width: int, unroll: int) -> Iterator[list[Result]]:
        """Loop over this work-item's share of the round: `width` columns of `unroll` rows at a time."""
        body, m, n, staged = self.body, self.gemm.m, self.gemm.gate_width, self.staged_rows
        vectors, workgroup = self.columns_per_gate // width, self.tiling.workgroup
        threads_n = min(vectors, workgroup)
        threads_m, top = workgroup // threads_n, self.top + first
        y, x = divmod(body.local_id(workgroup), threads_n)
        is_whole = divides(self.tiling.block_m, m) and staged % (unroll * threads_m) == 0
        remaining = f"min({staged}, {body.text(m)} - {body.text(top)}) - {body.text(y)}"
        end = staged if is_whole else body.let(remaining)
        loops: list[tuple[object, object, int]] = [(0, end, unroll)]
        if unroll > 1 and not is_whole:  # A second loop takes the remainder, one row at a time.
            middle = body.let(f"max({end} + {threads_m - 1}, 0) & -{unroll * threads_m}")
            loops = [(0, middle, unroll), (middle, end, 1)]
        with body.loop(0, vectors, vectors - threads_n, threads_n) as vector:
            j = (vector + x) * width
            with body.when(f"{body.text(self.left + j)} < {body.text(n)}"):
                column = body.named(self.left + j, n - width, width)
                for start, stop, count in loops:
                    step = count * threads_m
                    with body.loop(start, stop, max(staged - step, 0), step) as base:
                        own = [base + y + number * threads_m for number in range(count)]
                        rows = (Index() if is_one(m) else body.named(top + i, m - 1) for i in own)
                        yield [(row, column, i * self.pitch + j) for row, i in zip(rows, own)]

    def _finish(self, results: list[Result], sums: list[ColumnSum]) -> None:
        body, gemm, lanes = self.body, self.gemm, Index.lanes(self.width)
        for row, column, _ in results:  # Load first, so that no load waits behind a store.
            for x in self.inputs:
                body.value(x, gemm.in_out(row, column + lanes))
        for row, column, offset in results:
            if body.group.gate_width:
                self._finish_gates(row, column, offset)
            elif bit := gemm.finish(row, column + lanes, self._total(offset + lanes)):
                body.write(self.memory, offset, f"as_{self.memory.element}({bit})")
            for column_sum in sums:
                column_sum.add(gemm.in_out(row, column + lanes), row)

    def _total(self, offset: Index) -> Expr:
        """Add up the slices. Adding zero turns -0.0 into 0.0, as a larger `block_k`'s padding would."""
        body, dtype, size = self.body, self.gemm.out.dtype, self.staged_rows * self.pitch
        terms = [body.fetch(self.memory, offset + i * size, dtype) for i in range(self.tiling.slices)]
        add = functools.partial(elementwise.emit, body, "add", dtype)
        return functools.reduce(add, terms, literal(0, dtype))

    def _finish_gates(self, row: Index, column: Index, offset: Index) -> None:
        """Each output's row consists of some gates. Compute this `column` of every gate."""
        body, gemm, width = self.body, self.gemm, self.gemm.gate_width

        def positions(size: int) -> list[Index]:
            gates = int(size // (gemm.m * width))
            return [(row * gates + gate) * width + column for gate in range(gates)]

        for gate, position in enumerate(positions(gemm.out.size)):
            body.scopes[-1][gemm.out, position] = self._total(offset + gate * self.columns_per_gate)
        for x in body.group.outputs:
            for position in positions(x.size):
                body.store_outputs([x], position)

    def _finish_column(self, column_sum: ColumnSum) -> None:
        """Merge the states of the work-items that have the same columns, as a tree, and store the result."""
        body, n, workgroup, width = self.body, self.gemm.n, self.tiling.workgroup, self.width
        reduction, state = column_sum.reduction, column_sum.final_state()
        local_id, lanes = body.local_id(workgroup), Index.lanes(width)
        threads_n = self.tiling.block_n // width
        state, gap = list(map(body.mutable, state)), body.name("d")
        starts = range(0, len(state) * workgroup * width, workgroup * width)
        with body.block(f"for (int {gap} = {workgroup // 2}; {gap} >= {threads_n}; {gap} /= 2)"):
            for start, x in zip(starts, state):
                body.write(self.memory, local_id * width + lanes + start, x)
            body.barrier()
            with body.when(f"{body.text(local_id)} < {gap}"):
                other = body.named(f"{body.text(local_id)} + {gap}", workgroup - 1) * width + lanes
                reduction.update(state, [body.fetch(self.memory, other + i, "float32") for i in starts])
            body.barrier()
        column = self.left + local_id * width
        with body.when(f"{body.text(local_id)} < {threads_n}", f"{body.text(column)} < {body.text(n)}"):
            position = self.gemm.tile_m * n + body.named(column, n - width, width) + lanes
            body.store(reduction.member, position, reduction.result(state))
