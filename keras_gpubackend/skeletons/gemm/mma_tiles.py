"""The tiles of a GEMM's operand in shared memory, laid out for matrix instructions.

A tile keeps its operand's type and contiguous axis. A *line* is a row of the tile along that axis. Lines
longer than 128 bytes are cut, and the pieces at the same place in every line are stored as one *panel*.
Instead of being padded, the lines have their 16-byte chunks XOR-swizzled, so that those which are read
together are in different banks.

A fragment's word holds neighbours along k. So where k is not the contiguous axis, as many lines as fill a
word are interleaved on their way to shared memory. Intel calls that the VNNI layout.
"""

import functools
from collections.abc import Iterator, Sequence

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.gemm import operand_tiles
from keras_gpubackend.skeletons.matrix_instruction import CHUNK, MOVES, Fragment, Layout

BANKS = 128  # Shared memory's 32 banks of four bytes repeat after this many bytes.


class TileLoader(operand_tiles.TileLoader):
    loads_partial_vectors = True
    # If true, an `if` skips a load outside the operand. If false, it reads the first vector and discards it.
    branches = True

    @functools.cached_property
    def itemsize(self) -> int:
        return dtypes.NUMPY[self.x.dtype].itemsize

    @property
    def interleaved(self) -> int:
        """The number of the operand's lines that make one line of the tile."""
        return 1 if self.k_major else 4 // self.itemsize

    @property
    def max_width(self) -> int:
        return CHUNK // (self.itemsize * self.interleaved)

    def panel(self, length: int) -> tuple[int, int]:
        """For lines of `length` elements, return the bytes of a panel's line and of a swizzled part."""
        # One chunk of each of eight lines is read at once; where words lie along mn, two of each of four.
        has_words_along_mn = not self.k_major and self.interleaved * self.itemsize == 4
        return min(length * self.itemsize, BANKS), 2 * CHUNK if has_words_along_mn else CHUNK

    def offset(self, stage: Index, mn: Index, k: Index) -> str:
        """Return C for an element's offset in shared memory, in bytes."""
        size, text, count = self.span.size, self.body.text, self.interleaved
        line, along = (mn, k) if self.k_major else (k // count, mn * count + k % count)
        lines, length = (size, self.block_k) if self.k_major else (self.block_k // count, size * count)
        pitch, unit = self.panel(length)
        panel, along = divmod(along * self.itemsize, pitch)
        start = stage * (lines * length * self.itemsize) + (panel * lines + line) * pitch + 4 * self.base
        if unit == pitch:
            return text(start + along)
        return f"{text(start)} + ({text(along)} ^ {text(line // (BANKS // pitch) % (pitch // unit) * unit)})"

    def _element(self, ctype: str, stage: Index, mn: Index, k: Index) -> str:
        cast = functools.partial(self.body.dialect.pointer_cast.format, space=self.memory.space)
        return f"*{cast(type=ctype)}({cast(type='uchar')}{self.memory.pointer} + {self.offset(stage, mn, k)})"

    def allocate_registers(self) -> list[list[Expr]]:
        """Each vector has a variable for its raw bits. If it is masked, another counts the valid bits."""
        count = self.interleaved * ceil_div(self.vectors, self.interleaved * self.workgroup)
        initial = [] if self.is_async else [self._zeros()] + [literal(0, "int32")] * self._is_masked
        return [list(map(self.body.mutable, initial)) for _ in range(count)]

    @property
    def _is_masked(self) -> bool:
        return self._ends_within_k or not self.branches

    @property
    def _ends_within_k(self) -> bool:
        return self.k_major and self._is_ragged

    def _zeros(self) -> Expr:
        return self._words([literal(0, "uint32")] * ceil_div(self.width * self.itemsize, 4))

    def _words(self, words: Sequence[object]) -> Expr:
        return Expr(
            self.body.vector("uint", words) if len(words) > 1 else str(words[0]), "uint32", len(words)
        )

    def _own_vectors(self) -> Iterator[tuple[list[Expr], Index, Index]]:
        """A work-item copies all the vectors that are interleaved with each other, one after the other."""
        if (count := self.interleaved) == 1:
            yield from super()._own_vectors()
            return
        body, total = self.body, self.vectors // count
        for i in range(len(self.in_flight) // count):
            number = body.local_id(self.workgroup) + i * self.workgroup
            with body.when((i + 1) * self.workgroup > total and f"{body.text(number)} < {total}"):
                line, along = divmod(number, self.span.size // self.width)
                for j, registers in enumerate(self.in_flight[i * count : (i + 1) * count]):
                    yield registers, along * self.width, line * count + j

    def load(self, registers: list[Expr], load: operand_tiles.Load, destination: tuple[Index, ...]) -> None:
        body, vector, offset = self.body, registers[0], self.body.text(load.offset.first_lane)
        ctype = f"const {MOVES[self.width * self.itemsize]}"
        cast = body.dialect.pointer_cast.format(space=load.memory.space, type=ctype)
        if self._is_masked:
            body.assign(registers[1], f"{load.guard} ? {load.length} * {8 * self.itemsize} : 0")
        if not self.branches:
            return body.assign(vector, f"*{cast}({load.memory.pointer} + ({registers[1]} ? {offset} : 0))")
        body.assign(vector, self._zeros())
        with body.when(load.guard):
            body.assign(vector, f"*{cast}({load.memory.pointer} + {offset})")

    def _masked(self, vector: Expr, bits: Expr | None = None) -> Expr:
        """Keep the first `bits` of a vector. That waits for its load, so it is left until the store."""
        if not bits:
            return vector
        if not self._ends_within_k:
            return self.body.snapshot(vector._replace(text=f"{bits} ? {vector} : {self._zeros()}"))
        words = []
        for i, word in enumerate(self.body.lanes(vector, vector.width)):
            count = f"max({bits} - {32 * i}, 0)"
            words.append(f"{bits} >= {32 * i + 32} ? {word} : {word} & ((1u << {count}) - 1u)")
        return self.body.snapshot(self._words(words))

    def store_tile(self, stage: Index) -> None:
        vectors: list[tuple[Expr, Index, Index]] = []
        for registers, mn, k in () if self.is_async else self._own_vectors():
            vectors.append((self._masked(*registers), mn, k))
            if len(vectors) == self.interleaved:
                element = self._element(
                    MOVES[self.width * self.itemsize * len(vectors)], stage, *vectors[0][1:]
                )
                self.body.line(f"{element} = {self._interleave([x for x, _, _ in vectors])};")
                vectors.clear()

    def _interleave(self, vectors: list[Expr]) -> Expr:
        """Return the words of which the ith holds the ith element of each of `vectors`."""
        if len(vectors) == 1:
            return vectors[0]
        bits = 8 * self.itemsize

        def field(x: Expr, i: int) -> str:
            word, shift = divmod(i * bits, 32)
            return f"({self.body.lane(x, word) if x.width > 1 else x} >> {shift} & {2**bits - 1:#x}u)"

        words = ((f"{field(x, i)} << {j * bits}" for j, x in enumerate(vectors)) for i in range(self.width))
        return self._words([" | ".join(fields) for fields in words])

    def fragments(self, stage: Index, layout: Layout, corners: list[tuple[Index, Index]]) -> list[Fragment]:
        """Load this work-item's fragments of the matrices that start at each (mn, k) of `corners`."""
        instruction = self.gemm.tiling.instruction
        lane = self.body.local_id(self.workgroup) % instruction.lanes

        def fragment(top: Index, start: Index) -> Fragment:
            def element(ctype: str, mn: Index, k: Index) -> str:
                return self._element(ctype, stage, top + mn, start + k)

            return instruction.read(self.body, layout, lane, element, self.k_major, self.interleaved)

        return [fragment(*corner) for corner in corners]
