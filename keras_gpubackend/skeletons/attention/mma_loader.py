"""How attention's operands reach matrix units: through tiles in shared memory, and from there as fragments.

Layouts  A tile holds whole rows of one head, in 16 bits. Its rows are padded, so that those which are read
         together are in different banks. Beyond the last row and the head dimension it holds zeros.
Float32  On its way to a tile it is split into two bfloat16 *planes*, as `gemm/operands.py` defines them.
Copies   The owned blocks are copied once. If the tiling `prefetches`, the next streamed blocks wait in
         registers while the current ones are multiplied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir import Value, dtypes
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.attention.common import ZERO
from keras_gpubackend.skeletons.attention.fma_tiles import QUAD, UNROLL_TWICE, Block
from keras_gpubackend.skeletons.matrix_instruction import MOVES, Fragment, Layout

OCTET = 8  # The halves in 128 bits. A tile's rows are also padded by this much.
LARGEST_BFLOAT16 = literal(dtypes.LARGEST_BFLOAT16, "float32")
Corner = tuple[Index, Index]  # Where a fragment's matrix starts: along m or n, and along k.


class SharedTile(NamedTuple):
    """One plane of a block, in shared memory. `start` and `pitch` count halves."""

    memory: Memory
    start: Index
    pitch: int

    def offset(self, row: Index, column: Index) -> Index:
        return self.start + row * self.pitch + column


Planes = list[SharedTile]


def unpacked(word: Expr) -> tuple[str, str]:
    """Return C for the two bfloat16 numbers in `word`, as floats."""
    return f"as_float({word} << 16)", f"as_float({word} & 0xffff0000u)"


class Loader:
    unroll_copies = UNROLL_TWICE

    def __init__(self, tiles: Any) -> None:
        self.tiles, self.body, self.tiling = tiles, tiles.body, tiles.tiling

    def allocate(self, nbytes: int) -> Memory:
        return self.body.local_array("uint", nbytes // 4)

    def new_planes(self, rows: int, columns: int) -> Planes:
        pitch = columns + OCTET
        memory = self.allocate(2 * self.tiling.planes * rows * pitch)
        return [SharedTile(memory, Index(plane * rows * pitch), pitch) for plane in range(self.tiling.planes)]

    def element(self, tile: SharedTile, ctype: str, row: Index, column: Index) -> str:
        """Return an lvalue for the `ctype` that starts at an element of `tile`."""
        return self._at(tile.memory, ctype, tile.offset(row, column))

    def _at(self, memory: Memory, ctype: str, halves: Index, qualifier: str = "") -> str:
        cast = self.body.dialect.pointer_cast
        to_type, to_halves = (cast.format(space=memory.space, type=qualifier + x) for x in (ctype, "ushort"))
        return f"*{to_type}({to_halves}{memory.pointer} + {self.body.text(halves)})"

    # From global memory to tiles.

    def copy(self, planes: Planes, block: Block, rows: int) -> None:
        self.body.line(self.unroll_copies)
        with self.tiles.cooperative_loop(rows, self.tiling.padded(block.head_dim), self._width(block)) as at:
            registers = self._new_registers(block)
            self._load(registers, block, *at)
            self._store(registers, planes, *at)

    def begin_loop(self, blocks_at: Callable[[Index], list[Block]], start: object, stop: object) -> None:
        """Prepare for the main loop. `blocks_at` returns the streamed operands' blocks from a given row."""
        self._blocks_at, self._stop = blocks_at, stop
        self.streamed: dict[Value, Planes] = {}
        self._in_flight: dict[Value, list[list[Expr]]] = {}
        for block in dict.fromkeys(blocks_at(Index())):
            rows, columns = self.tiling.stages * self.tiling.block_n, self.tiling.padded(block.head_dim)
            self.streamed[block.x] = self.new_planes(rows, columns)
            if self.tiling.prefetches and (block.x.dtype == "float32" or self.is_aligned(block)):
                count = ceil_div(rows * columns // self._width(block), self.tiling.workgroup)
                self._in_flight[block.x] = [self._new_registers(block) for _ in range(count)]
        self.prefetch(self.body.snapshot(Expr(self.body.text(start), "int32")))

    def begin_tile(self, streamed: Sequence[Block]) -> dict[Value, Planes]:
        """Return the tiles of these blocks, which the whole work-group may read."""
        self.body.barrier()
        for block in dict.fromkeys(streamed):
            if block.x not in self._in_flight:
                self.copy(self.streamed[block.x], block, self.tiling.block_n)
            for registers, row, d in self._prefetched(block):
                self._store(registers, self.streamed[block.x], row, d)
        self.prefetch(streamed[0].start + self.tiling.block_n)
        self.body.barrier()
        return self.streamed

    def prefetch(self, start: object) -> None:
        for block in self.blocks_from(start) if self._in_flight else ():
            for registers, row, d in self._prefetched(block):
                self._load(registers, block, row, d)

    def blocks_from(self, start: object) -> Iterator[Block]:
        """Yield the streamed blocks that begin at `start`, within an `if` that the main loop reaches them."""
        body, block_n, length = self.body, self.tiling.block_n, self._blocks_at(Index())[0].x.shape[1]
        with body.when(f"{body.text(start)} < {body.text(self._stop)}"):
            first = body.named(start, (ceil_div(length, block_n) - 1) * block_n, block_n)
            yield from dict.fromkeys(self._blocks_at(first))

    def _prefetched(self, block: Block) -> Iterator[tuple[list[Expr], Index, Index]]:
        """Yield the registers, the row and the first column of each vector that this work-item prefetches."""
        body, tiling, width = self.body, self.tiling, self._width(block)
        per_row = tiling.padded(block.head_dim) // width
        for i, registers in enumerate(self._in_flight.get(block.x, ())):
            number, count = self.tiles.local_id + i * tiling.workgroup, tiling.block_n * per_row
            with body.when(not number.is_below(count) and f"{body.text(number)} < {count}"):
                yield registers, number // per_row, number % per_row * width

    def is_aligned(self, block: Block) -> bool:
        """Say whether the block is in memory as aligned vectors of eight halves, which need no conversion."""
        if block.head_dim % OCTET or block.x.dtype == "float32":
            return False
        time = Index.variable("time", block.x.shape[1] - 1)
        d = Index.variable("d", block.head_dim - OCTET, OCTET) + Index.lanes(OCTET)
        if not (found := self.body.address(block.x, block.position(time, d))):
            return False
        stored, at = found  # Its size matters, because it may be one step's slice of a loop's stacked buffer.
        return divides(OCTET, stored.size) and at.lane_stride == 1 and at.first_lane.is_multiple_of(OCTET)

    def source(self, block: Block, position: Index) -> tuple[Memory, Index]:
        """Return the buffer and the offset of a vector of an aligned block."""
        found = self.body.address(block.x, position)
        assert found
        return self.body.memory(found[0]), found[1].first_lane

    def _width(self, block: Block) -> int:
        return OCTET if self.is_aligned(block) else QUAD

    def _new_registers(self, block: Block) -> list[Expr]:
        """Declare the variables for one vector: four words of aligned halves, or else four floats."""
        body, width = self.body, 1 if block.head_dim % QUAD else QUAD
        zero = literal(0, "uint32") if self.is_aligned(block) else ZERO
        return [body.mutable(body.splat(zero, width)) for _ in range(QUAD // width)]

    def _load(self, registers: list[Expr], block: Block, row: Index, d: Index) -> None:
        body = self.body
        for i, x in enumerate(registers):
            body.assign(x, body.splat(literal(0, x.dtype), x.width))
            with self.tiles.if_inside(block, row, d + i, self._width(block) // len(registers)) as position:
                if x.dtype == "uint32":
                    memory, offset = self.source(block, position)
                    body.assign(x, self._at(memory, "uint4", offset, "const "))
                else:
                    body.assign(x, body.splat(body.value(block.x, position), x.width))

    def _store(self, registers: list[Expr], planes: Planes, row: Index, d: Index) -> None:
        lanes = [lane for x in registers for lane in self.body.lanes(x, x.width)]
        for tile, words in zip(planes, [lanes] if lanes[0].dtype == "uint32" else self.rounded(lanes)):
            self.write(tile, row, d, words)

    def write(self, tile: SharedTile, row: Index, column: Index, words: Sequence[Expr]) -> None:
        value = self.body.vector("uint", words) if len(words) > 1 else words[0]
        self.body.line(f"{self.element(tile, MOVES[4 * len(words)], row, column)} = {value};")

    # From floats to halves.

    def rounded(self, floats: Sequence[Expr], are_small: bool = False) -> list[Fragment]:
        """Return the words of each plane of `floats`. `are_small` promises that none overflows bfloat16."""
        body, pairs = self.body, list(zip(floats[::2], floats[1::2]))
        if self.tiling.planes == 1:
            return [[self.packed(*pair) for pair in pairs]]
        highs, lows = [], []
        for pair in pairs:
            tops, wholes = (pair, pair) if are_small else zip(*map(self._without_overflow, pair))
            highs.append(high := self.packed(*tops))
            rests = (body.let(f"{x} - {part}", "float32") for x, part in zip(wholes, unpacked(high)))
            lows.append(self.packed(*rests))
        return [highs, lows]

    def _without_overflow(self, x: Expr) -> list[Expr]:
        """Return what to round to the high part of `x`, and what to subtract that from for the low part."""
        body, infinity = self.body, literal(float("inf"), "float32")
        is_huge = body.let(f"fabs({x}) > {LARGEST_BFLOAT16}", "bool")
        masks = f"(fabs({x}) == {infinity} ? 0xbfff0000u : 0xffff0000u)", "0xffffff00u"
        return [body.let(f"{is_huge} ? as_float(as_uint({x}) & {mask}) : {x}", "float32") for mask in masks]

    def packed(self, low: Expr, high: Expr) -> Expr:
        """Round two floats to halves in one word."""
        low, high = (self.body.call(f"to_{self.tiling.instruction.dtype}", "uint32", x) for x in (low, high))
        return self.body.let(f"{low} | {high} << 16", "uint32")

    # From tiles to fragments.

    def fragments(
        self, tile: SharedTile, layout: Layout, corners: Sequence[Corner], k_major: bool = True
    ) -> list[Fragment]:
        """Load a fragment for each of `corners`. If the tile is not `k_major`, its rows go along k."""

        def fragment(top: Index, start: Index) -> Fragment:
            def element(ctype: str, line: Index, k: Index) -> str:
                return self.element(tile, ctype, *(top + line, start + k)[:: 1 if k_major else -1])

            return self.tiling.instruction.read(self.body, layout, self.tiles.lane, element, k_major)

        return [fragment(*corner) for corner in corners]
