"""Small matrices in a work-item's private memory, for kernels that chain several matmuls.

A block is padded to whole register tiles, so that neither a matmul nor a transpose has edge cases.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal
from keras_gpubackend.ir.dim import gcd
from keras_gpubackend.skeletons.gemm.common import round_up

ROWS = 8  # The number of rows in every register tile divides this.
SKIP = literal(-0.0, "float32")  # Negative zero marks a factor whose term the slow path of `matmul` omits.


class Block(NamedTuple):
    """The rows are `pitch` elements apart, which is a whole number of vectors of `width`."""

    body: Body
    memory: Memory
    rows: int
    pitch: int
    width: int
    dtype: str

    @staticmethod
    def of(body: Body, name: str, rows: int, columns: int, dtype: str = "float32") -> "Block":
        width = min(body.target.profile.vector_width, max(1 << (columns - 1).bit_length(), 4))
        rows, pitch = round_up(rows, ROWS) if rows > 1 else 1, round_up(columns, width)
        return Block(body, body.array(ctype(dtype), rows * pitch, name), rows, pitch, width, dtype)

    def get(self, row: Index | int, column: Index) -> Expr:
        return self.body.fetch(self.memory, column + row * self.pitch, self.dtype)

    def set(self, row: Index | int, column: Index, x: Expr) -> None:
        """True is stored as -1, as in a vector's lane."""
        text = f"-{x}" if x.dtype == "bool" and column.width == 1 else self.body.splat(x, column.width)
        self.body.write(self.memory, column + row * self.pitch, text)

    def fill(self, value: float) -> None:
        with self.body.loop(0, self.rows * self.pitch, self.rows * self.pitch, self.width) as i:
            self.set(0, i + Index.lanes(self.width), literal(value, self.dtype))

    def columns(self, count: int) -> Iterator[Index]:
        """Loop over exactly `count` columns, in the widest vectors that leave a short tail."""
        return self.body.vector_loop(Index(), count, count, max(gcd(count, self.width), 4))

    def transpose(self, source: "Block", rows: object, columns: object) -> None:
        """Set this block to the transpose of the first `rows` and `columns` of `source`."""
        body, side = self.body, min(self.width, source.width, ROWS)
        with body.loop(0, rows, source.rows, side) as i, body.loop(0, columns, source.pitch, side) as j:
            vectors = body.transposed([source.get(i + n, j + Index.lanes(side)) for n in range(side)])
            for n, vector in enumerate(vectors):
                self.set(j + n, i + Index.lanes(side), vector)

    def matmul(
        self,
        a: "Block",
        b: "Block",
        mkn: tuple[object, object, object],
        transpose_a: bool = False,
        beta: "bool | Block" = False,
        slow_if: Expr | None = None,
    ) -> None:
        """Set this block to a @ b + beta * self. As a block, `beta` has a factor for each row.

        If `slow_if` is true at run time, a slower loop omits the terms in which `a` or `beta` is `SKIP`.
        """
        body, width = self.body, self.width
        row_stride, k_stride = (1, a.pitch) if transpose_a else (a.pitch, 1)

        def emit(thread_m: int, vectors: int, skips: bool) -> None:
            def add(total: Expr, factor: Expr, x: object) -> None:
                with body.when(f"as_uint({factor}) != as_uint({SKIP})" if skips else ""):
                    body.accumulate(total, factor, x)

            with (
                body.loop(0, mkn[2], self.pitch, vectors * width) as j,
                body.loop(0, mkn[0], self.rows, thread_m) as i,
            ):
                columns = [Index.lanes(width) + v * width for v in range(vectors)]
                acc = [[body.mutable(literal(0, "float32", width)) for _ in columns] for _ in range(thread_m)]
                left, right = body.pointer_at(a.memory, i * row_stride), body.pointer_at(b.memory, j)
                body.line("#pragma nounroll")
                with body.loop(0, mkn[1], b.rows) as k:
                    ys = [body.fetch(right, k * b.pitch + column, "float32") for column in columns]
                    for r, totals in enumerate(acc):
                        x = body.fetch(left, k * k_stride + r * row_stride, "float32")
                        for total, y in zip(totals, ys):
                            add(total, x, y)
                for r, totals in enumerate(acc):
                    factor = beta.get(0, i + r) if isinstance(beta, Block) else None
                    for total, column in zip(totals, columns):
                        at = (i + r) * self.pitch + j + column
                        if factor:
                            add(total, factor, body.read(self.memory, at))
                        elif beta:
                            body.accumulate(total, body.read(self.memory, at))
                        body.write(self.memory, at, total)

        if not slow_if:
            return emit(*self.register_tile, skips=False)
        with body.when(slow_if):
            emit(1, 1, skips=True)
        with body.block("else"):
            emit(*self.register_tile, skips=False)

    @property
    def register_tile(self) -> tuple[int, int]:
        """The rows and vectors of the tile that divides the block and has the most multiply-adds per load."""
        registers = 16 if self.body.target.profile.vector_width == 8 else 32  # AVX2; AVX-512 and NEON.
        tiles = [
            (rows, vectors)
            for rows in (ROWS, ROWS // 2)
            for vectors in range(1, 6)
            if self.pitch % (vectors * self.width) == 0 and (rows + 1) * vectors < registers
        ]
        return max(tiles, key=lambda tile: math.prod(tile) / sum(tile))


def folded(body: Body, x: Expr, combine: str = "{} + {}") -> Expr:
    """Combine the lanes of `x` in a tree."""
    while x.width > 1:
        x = body.snapshot(Expr(combine.format(f"{x}.lo", f"{x}.hi"), x.dtype, x.width // 2))
    return x
