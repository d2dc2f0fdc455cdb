"""How the sums of a desktop product's tile leave it, through the local memory where the slabs were.

The fused maps are so written once, and their stores are coalesced. On the way the tile's columns may be
summed, a map may read all the gates of a recurrent unit, or signs may be packed into words.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir.dim import divides, is_one
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.skeletons.gemm.common import Contraction
from keras_gpubackend.skeletons.gemm.operand_tiles import QUAD
from keras_gpubackend.skeletons.reductions import Reduction, Squares, State, reduction_of

MOST_ROWS_AT_ONCE = 8
MOST_UNROLLED_OPERATIONS = 320  # For each lane. Beyond this, unrolling costs more to compile than it saves.


class Writer(Protocol):
    """A tile whose sums are complete, and which of them this work-item has: see `desktop_product`."""

    body: Body
    product: Contraction
    memory: Memory
    tiling: Any
    reach: int
    top: Index
    left: Index
    slice: Index
    y: Index
    x: Index
    sums: list[list[Expr]]

    def row(self, y: Index, i: Index) -> Index: ...

    def column(self, x: Index, j: Index) -> Index: ...


class Result(NamedTuple):
    row: Index
    column: Index
    place: Index  # Among the staged sums.


class ColumnSum:
    """What one work-item gathers of a reduction down its columns."""

    def __init__(self, body: Body, reduction: Reduction, width: int) -> None:
        self.body, self.reduction, self.state = body, reduction, reduction.start(width)

    def add(self, position: Index, row: Index) -> None:
        self.reduction.update(self.state, self.reduction.element(position, row))

    def gathered(self) -> State:
        return self.state


class ColumnSquares(ColumnSum):
    """Sums the differences from the first element, and their squares, which takes no division for each.

    The first element is as near the mean as any, so among a work-item's few elements little cancels.
    """

    def __init__(self, body: Body, reduction: Reduction, width: int) -> None:
        super().__init__(body, reduction, width)
        self.count = body.snapshot(literal(0, "float32"))

    def _emit(self, op: str, *operands: Expr) -> Expr:
        return elementwise.emit(self.body, op, "bool" if op == "eq" else "float32", *operands)

    def add(self, position: Index, row: Index) -> None:
        body, emit = self.body, self._emit
        x = body.splat(body.value(self.reduction.operand, position), position.width)
        count, first, total, squares = map(body.snapshot, (self.count, *self.state))
        first = emit("select", emit("eq", count, literal(0, "float32")), x, first)
        apart = emit("sub", x, first)
        updated = first, emit("add", total, apart), emit("add", squares, emit("mul", apart, apart))
        body.line(
            " ".join(
                [f"{self.count} += 1.0f;", *(f"{old} = {new};" for old, new in zip(self.state, updated))]
            )
        )

    def gathered(self) -> State:
        emit, (count, first, total, squares) = self._emit, map(self.body.snapshot, (self.count, *self.state))
        step = emit("div", total, emit("max", count, literal(1, "float32")))
        squares = emit("sub", squares, emit("mul", total, step))
        return [self.body.splat(count, first.width), emit("add", first, step), squares]


class Epilogue:
    """Each round stages the next `lines` rows of the tile, and the group finishes those."""

    def __init__(self, writer: Writer) -> None:
        self.writer, self.body, self.product, self.stage = writer, writer.body, writer.product, writer.memory
        self.tiling = tiling = writer.tiling
        self.pitch, self.lines = tiling.block_n + tiling.PADDING, tiling.block_m
        while 4 * tiling.staged_words(self.lines) > tiling.local_bytes:
            self.lines //= 2
        is_plain = not self.product.packs and not self.body.group.unit
        fills = self.lines * tiling.block_n >= QUAD * tiling.workgroup  # Every work-item gets a vector.
        self.width = QUAD if is_plain and fills and divides(QUAD, self.product.n) else 1
        self.streams = [x for x in self.product.streams() if self.body.is_loaded(x)] if is_plain else []

    def write(self) -> None:
        body, product, height = self.body, self.product, self.tiling.block_m
        sums = [
            (ColumnSquares if isinstance(reduction, Squares) else ColumnSum)(body, reduction, self.width)
            for reduction in (reduction_of(body, x) for x in product.column_sums)
        ]
        rounds = body.loop(0, height, height - self.lines, self.lines)
        with rounds if self.lines < height else contextlib.nullcontext(Index()) as first:
            self._stage(first)
            body.barrier()
            for results in self._results(first, self.width, self._rows_at_once()):
                self._finish(results, sums)
            body.barrier()
            if product.packs:  # Each word's terms have taken the places of their results.
                for [(row, left, place)] in self._results(first, WORD_BITS, 1):
                    word = body.snapshot(literal(0, "uint32"))
                    with body.loop(0, WORD_BITS, WORD_BITS - 1) as bit:
                        body.line(f"{word} += as_uint({body.read(self.stage, place + bit)});")
                    product.finish_word(row, left, word)
                body.barrier()
        for each in sums:
            self._finish_column(each.reduction, each.gathered())

    def _rows_at_once(self) -> int:
        """Return the rows whose loads a work-item starts together, as a block has few warps to hide them.

        They take up to half of the registers that the sums have left.
        """
        tiling, rows = self.tiling, MOST_ROWS_AT_ONCE
        if self.product.packs or self.body.group.unit:
            return 1
        spare = tiling.thread_m * tiling.thread_n * self.lines // tiling.block_m // 2
        while rows > 1 and (
            rows * self.width * max(len(self.streams), 2) > spare
            or rows * self.body.group.cost > MOST_UNROLLED_OPERATIONS
            or rows * self.width * tiling.workgroup > self.lines * tiling.block_n
        ):
            rows //= 2
        return rows

    def _stage(self, first: Index) -> None:
        body, writer, tiling, run = self.body, self.writer, self.tiling, self.tiling.COLUMN_RUN
        batch = self.lines // tiling.threads_m
        for start in range(0, tiling.thread_m, batch):
            with body.block(f"if ({body.text(first)} == {start * tiling.threads_m})"):
                for i, sums in enumerate(writer.sums[start : start + batch]):
                    line = writer.slice * self.lines + writer.row(writer.y, Index(i))
                    for j in range(0, len(sums), run):
                        place = line * self.pitch + writer.column(writer.x, Index(j)) + Index.lanes(run)
                        body.write(self.stage, place, body.vector(self.stage.element, sums[j : j + run]))

    def _results(self, first: Index, step: int, at_once: int) -> Iterator[list[Result]]:
        """Loop over this work-item's staged results: `step` columns of `at_once` rows at a time."""
        body, product, writer, workgroup = self.body, self.product, self.writer, self.tiling.workgroup
        across = writer.reach // step
        abreast = min(across, workgroup)
        stride, top = workgroup // abreast, writer.top + first
        y, x = divmod(body.local_id(workgroup), abreast)
        is_whole = divides(self.tiling.block_m, product.m) and self.lines % (at_once * stride) == 0
        left_over = f"min({self.lines}, {body.text(product.m)} - {body.text(top)}) - {body.text(y)}"
        end = self.lines if is_whole else body.let(left_over)
        loops: list[tuple[object, object, int]] = [(0, end, at_once)]
        if at_once > 1 and not is_whole:
            middle = body.let(f"max({end} + {stride - 1}, 0) & -{at_once * stride}")
            loops = [(0, middle, at_once), (middle, end, 1)]
        with body.loop(0, across, across - abreast, abreast) as turn:
            offset = (turn + x) * step
            with body.block(f"if ({body.text(writer.left + offset)} < {body.text(product.unit)})"):
                column = body.named(writer.left + offset, product.unit - step, step)
                for start, stop, count in loops:
                    with body.loop(start, stop, max(self.lines - count * stride, 0), count * stride) as line:
                        lines = [line + y + number * stride for number in range(count)]
                        rows = (
                            Index() if is_one(product.m) else body.named(top + i, product.m - 1)
                            for i in lines
                        )
                        yield [Result(row, column, i * self.pitch + offset) for row, i in zip(rows, lines)]

    def _finish(self, results: list[Result], sums: list[ColumnSum]) -> None:
        body, product, lanes = self.body, self.product, Index.lanes(self.width)
        for row, column, _ in results:  # The body remembers these, so no later load waits behind a store.
            for x in self.streams:
                body.value(x, product.in_out(row, column + lanes))
        for row, column, place in results:
            if body.group.unit:
                self._finish_unit(row, column, place)
            elif term := product.finish(row, column + lanes, self._total(place + lanes)):
                body.write(self.stage, place, f"as_{self.stage.element}({term})")
            for each in sums:
                each.add(product.in_out(row, column + lanes), row)

    def _total(self, place: Index) -> Expr:
        """Adding zero turns a sum of -0.0 into 0.0, as the zeros that pad a deeper slab would."""
        body, dtype = self.body, self.product.out.dtype
        slices = range(0, self.tiling.slices * self.lines * self.pitch, self.lines * self.pitch)
        terms = [body.fetch(self.stage, place + offset, dtype) for offset in slices]
        return functools.reduce(
            functools.partial(elementwise.emit, body, "add", dtype), terms, literal(0, dtype)
        )

    def _finish_unit(self, row: Index, column: Index, place: Index) -> None:
        """Each member's row is some parts of `unit` columns. Compute this column of them all."""
        body, product, unit = self.body, self.product, self.product.unit

        def positions(size: int) -> list[Index]:
            parts = int(size) // int(product.m * unit)
            return [(row * parts + part) * unit + column for part in range(parts)]

        for part, position in enumerate(positions(product.out.size)):
            body.scopes[-1][product.out, position] = self._total(place + part * self.writer.reach)
        for x in body.group.outputs:
            for position in positions(x.size):
                body.finish([x], position)

    def _finish_column(self, reduction: Reduction, state: State) -> None:
        """A work-item has kept to its columns throughout. Those with the same ones now merge as a tree."""
        body, product, workgroup, width = self.body, self.product, self.tiling.workgroup, self.width
        me, lanes, abreast = body.local_id(workgroup), Index.lanes(width), self.tiling.block_n // width
        state, distance = list(map(body.snapshot, state)), body.name("d")
        starts = range(0, len(state) * workgroup * width, workgroup * width)
        with body.block(f"for (int {distance} = {workgroup // 2}; {distance} >= {abreast}; {distance} /= 2)"):
            for start, x in zip(starts, state):
                body.write(self.stage, me * width + lanes + start, x)
            body.barrier()
            with body.block(f"if ({body.text(me)} < {distance})"):
                other = body.named(f"{body.text(me)} + {distance}", workgroup - 1) * width + lanes
                reduction.update(
                    state, [body.fetch(self.stage, other + start, "float32") for start in starts]
                )
            body.barrier()
        column = self.writer.left + me * width
        with body.block(f"if ({body.text(me)} < {abreast} && {body.text(column)} < {body.text(product.n)})"):
            place = product.down * product.n + body.named(column, product.n - width, width) + lanes
            body.store(reduction.member, place, reduction.result(state))
