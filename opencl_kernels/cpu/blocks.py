"""Small matrices in a work-item's private memory, for kernels that chain several products.

A block is padded to whole register tiles, so that neither a product nor a transposition has edges.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal
from keras_gpubackend.skeletons.gemm.common import rounded

ROWS = 8  # The rows of every register tile divide this.
ABSENT = literal(-0.0, "float32")  # A factor that a careful product leaves out, with whatever it multiplies.


class Block(NamedTuple):
    """`rows` lie `pitch` apart, which is a whole number of vectors of `width`."""

    body: Body
    memory: Memory
    rows: int
    pitch: int
    width: int
    dtype: str

    @staticmethod
    def of(body: Body, name: str, rows: int, columns: int, dtype: str = "float32") -> "Block":
        width = min(body.target.profile.vector_width, max(1 << (columns - 1).bit_length(), 4))
        rows, pitch = rounded(rows, ROWS) if rows > 1 else 1, rounded(columns, width)
        return Block(body, body.array(ctype(dtype), rows * pitch, name), rows, pitch, width, dtype)

    def get(self, row: Index, column: Index) -> Expr:
        return self.body.fetch(self.memory, row * self.pitch + column, self.dtype)

    def set(self, row: Index, column: Index, x: Expr) -> None:
        """A bool is kept as a vector's lane has it."""
        text = f"-{x}" if x.dtype == "bool" and column.width == 1 else self.body.splat(x, column.width)
        self.body.write(self.memory, row * self.pitch + column, text)

    def fill(self, value: float) -> None:
        with self.body.loop(0, self.rows * self.pitch, self.rows * self.pitch, self.width) as i:
            self.set(Index(), i + Index.lanes(self.width), literal(value, self.dtype))

    def columns(self, count: int) -> Iterator[Index]:
        """Loop over the first `count` columns and no padding, in the widest vectors that leave few over."""
        return self.body.sweep(Index(), count, count, max(math.gcd(count, self.width), 4))

    def transpose(self, source: "Block", rows: object, columns: object) -> None:
        """Take in so many of the `rows` and `columns` of `source`."""
        body, side = self.body, min(self.width, source.width, ROWS)
        with body.loop(0, rows, source.rows, side) as i, body.loop(0, columns, source.pitch, side) as j:
            lines = body.transposed([source.get(i + n, j + Index.lanes(side)) for n in range(side)])
            for n, line in enumerate(lines):
                self.set(j + n, i + Index.lanes(side), line)

    def multiply(
        self,
        left: "Block",
        right: "Block",
        sizes: tuple[object, object, object],
        transposed: bool = False,
        adds: "bool | Block" = False,
        is_careful: Expr | None = None,
    ) -> None:
        """Become `left`, or its transpose, times `right`. The `sizes` are the rows, depth and columns.

        If it `adds`, that is on top of what it holds; if that is a block, times its factor for each row.
        Where `is_careful` holds, a slower loop leaves out the factors in both that are `ABSENT`.
        """
        if is_careful:
            with self.body.block(f"if ({is_careful})"):
                self._multiply(left, right, sizes, transposed, adds, careful=True)
        with self.body.block("else") if is_careful else contextlib.nullcontext():
            self._multiply(left, right, sizes, transposed, adds, careful=False)

    def _multiply(
        self,
        left: "Block",
        right: "Block",
        sizes: tuple[object, object, object],
        transposed: bool,
        adds: "bool | Block",
        careful: bool,
    ) -> None:
        def unless_absent(factor: Expr) -> str:
            return f"if (as_uint({factor}) != as_uint({ABSENT})) " * careful

        body, width = self.body, self.width
        height, vectors = (1, 1) if careful else self.register_tile
        down, along = (1, left.pitch) if transposed else (left.pitch, 1)
        with (
            body.loop(0, sizes[2], self.pitch, vectors * width) as j,
            body.loop(0, sizes[0], self.rows, height) as i,
        ):
            columns = [Index.lanes(width) + v * width for v in range(vectors)]
            sums = [[body.snapshot(literal(0, "float32", width)) for _ in columns] for _ in range(height)]
            a, b = body.advanced(left.memory, i * down), body.advanced(right.memory, j)
            body.line("#pragma nounroll")
            with body.loop(0, sizes[1], right.rows) as k:
                ys = [body.fetch(b, k * right.pitch + column, "float32") for column in columns]
                for r, line in enumerate(sums):
                    x = body.fetch(a, k * along + r * down, "float32")
                    terms = (f"{unless_absent(x)}{total} += {x} * {y};" for total, y in zip(line, ys))
                    body.line(" ".join(terms))
            for r, line in enumerate(sums):
                factor = adds.get(Index(), i + r) if isinstance(adds, Block) else None
                for total, column in zip(line, columns):
                    at = (i + r) * self.pitch + j + column
                    if factor:
                        body.line(
                            f"{unless_absent(factor)}{total} += {body.read(self.memory, at)} * {factor};"
                        )
                    elif adds:
                        body.line(f"{total} += {body.read(self.memory, at)};")
                    body.write(self.memory, at, total)

    @property
    def register_tile(self) -> tuple[int, int]:
        """The rows and vectors that divide the block, and make the most of each load."""
        registers = 16 if self.body.target.profile.vector_width == 8 else 32  # AVX2; AVX-512 and NEON.
        tiles = [
            (rows, vectors)
            for rows in (ROWS, ROWS // 2)
            for vectors in range(1, 6)
            if self.pitch % (vectors * self.width) == 0 and (rows + 1) * vectors < registers
        ]
        return max(tiles, key=lambda tile: math.prod(tile) / sum(tile))
