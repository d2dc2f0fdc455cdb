"""The matrix product on tensor cores by `mma.sync`, with sums in float32: halves, and float32 as TF32.

Layouts  As in `desktop_product`, whose loop this is. A slab keeps its operand's type and lies as that does;
         `ldmatrix` transposes it where need be. It is cut into panels whose lines have at most 128 bytes and
         no padding. Instead their 16-byte chunks are swizzled, so that the lines which are read together lie
         in different banks.
Copies   With `async_copies`, `cp.async` brings slabs straight to shared memory, several steps ahead.
Tile     A warp owns 8 * `rows` x 4 * `columns` results, as pieces of 16 x 8 for `mma.sync`. The warps take
         turns down the tile, 16 rows at a time. Within each 8 x 8, lane l has row l / 4, and column
         l % 4 * 2 and the next.
Edges    As in `desktop_product`.
"""

import contextlib
from dataclasses import dataclass
from typing import ClassVar

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir import dtypes
from keras_gpubackend.skeletons.gemm import operand_tiles, tiled
from keras_gpubackend.target.profile import DeviceProfile, Rates

from . import ptx
from .ptx import MOVES, WARP

CHUNK, BANKS = 16, 128  # In bytes: a row of one of `ldmatrix`'s matrices, and one word of every bank.
PIECE = 16


@dataclass(frozen=True)
class Tiling(tiled.Tiling):
    itemsize: int = 2
    planes: int = 1  # The slabs that each operand has in a stage: two where float32 is split.
    ROW_RUN: ClassVar[int] = 2
    COLUMN_RUN: ClassVar[int] = 2
    PADDING: ClassVar[int] = 8

    @property
    def step_bytes(self) -> int:
        return 4 * self.tile_words(self.block_m + self.block_n)

    def room(self, profile: DeviceProfile) -> int:
        return profile.usable_local_bytes

    def flops(self, peak: Rates) -> float:
        return 0.6 * peak.matrix_flops * 2 / self.itemsize / (1 + 1 / self.thread_m + 2 / self.thread_n)

    def tile_words(self, size: int) -> int:
        return self.planes * size * self.block_k * self.itemsize // 4


class TileLoader(operand_tiles.TileLoader):
    @property
    def itemsize(self) -> int:
        return dtypes.NUMPY[self.x.dtype].itemsize

    @property
    def widest(self) -> int:
        return CHUNK // self.itemsize

    @property
    def is_async(self) -> bool:
        """`cp.async` moves no less than a word."""
        return self.body.target.profile.async_copies and self.width * self.itemsize >= 4

    @property
    def reads_past_ends(self) -> bool:
        return self.is_async

    @property
    def pitch(self) -> int:
        """The bytes in a panel's line."""
        return min((self.depth if self.along_k else self.size) * self.itemsize, BANKS)

    def offset(self, side: Index, outer: Index, k: Index) -> str:
        """Return C for the byte of shared memory at which an element lies."""
        line, place, lines = (outer, k, self.size) if self.along_k else (k, outer, self.depth)
        pitch, text = self.pitch, self.body.text
        panel, place = divmod(place * self.itemsize, pitch)
        start = (
            side * (self.size * self.depth * self.itemsize) + (panel * lines + line) * pitch + 4 * self.base
        )
        # A chunk of each of eight lines is read at once; where TF32 is transposed, two of each of four.
        unit = CHUNK if self.along_k or self.itemsize == 2 else 2 * CHUNK
        return f"{text(start)} + ({text(place)} ^ {text(line // (BANKS // pitch) % (pitch // unit) * unit)})"

    def _address(self, *place: Index) -> str:
        return f"{ptx.shared_address(self.body, self.memory)} + {self.offset(*place)}"

    def _element(self, ctype: str, *place: Index) -> str:
        return f"*({ctype} *)((uchar *){self.memory.pointer} + {self.offset(*place)})"

    def registers(self) -> list[Expr]:
        if self.is_async:
            return []
        name = self.body.name()
        self.body.line(f"{MOVES[self.width * self.itemsize]} {name} = {{}};")
        return [Expr(name, "uint32")]

    def request(self, registers: list[Expr], read: operand_tiles.Read, place: tuple[Index, ...]) -> None:
        body, size, first = self.body, self.width * self.itemsize, self.body.text(read.offset.first_lane)
        if registers:
            body.line(f"{registers[0]} = {{}};")
            source = f"*(const {MOVES[size]} *)({read.memory.pointer} + {first})"
            body.line(f"if ({read.guard}) {registers[0]} = {source};")
            return
        inside = body.let(read.guard, "bool")
        source = f"{read.memory.pointer} + ({inside} ? {first} : 0)"
        given = f"{inside} ? {read.length} * {self.itemsize} : 0"
        ptx.copy_async(body, self._address(*place), source, size, given)

    def deposit(self, side: Index) -> None:
        if not self.is_async:
            super().deposit(side)

    def write(self, registers: list[Expr], place: tuple[Index, ...]) -> None:
        self.body.line(f"{self._element(MOVES[self.width * self.itemsize], *place)} = {registers[0]};")

    def piece(self, side: Index, outer: Index, k: Index, k_first: bool) -> list[Expr]:
        """Read 16 rows or columns by two chunks of the sum, as four matrices.

        They come in the order of the registers that `mma` takes, which is `k_first` for its right operand.
        """
        body, lane = self.body, self.body.local_id(self.workgroup) % WARP

        def corner(matrix: Index) -> tuple[Index, Index]:
            across, along = divmod(matrix, 2)[:: 1 if k_first else -1]
            return outer + across * 8, k + along * self.widest

        if self.along_k or self.itemsize == 2:
            (top, start), line = corner(lane // 8), lane % 8
            address = self._address(side, *((top + line, start) if self.along_k else (top, start + line)))
            words = ptx.load_matrices(body, address, transposed=not self.along_k)
        else:  # `ldmatrix` transposes only halves.
            words = [body.snapshot(literal(0, "uint32")) for _ in range(4)]
            for word, (top, start) in zip(words, (corner(Index(matrix)) for matrix in range(4))):
                body.line(f"{word} = {self._element('uint', side, top + lane // 4, start + lane % 4)};")
        for word in words if self.itemsize == 4 else ():
            body.line(f'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"({word}) : "f"(as_float({word})));')
        return words


class Writer(tiled.Writer):
    kind, slabs = "matmul_mma", TileLoader
    operands: list[TileLoader]  # type: ignore[assignment]

    @property
    def is_async(self) -> bool:
        return any(x.is_async for x in self.operands)

    def allocate(self) -> Memory:
        return ptx.dynamic_shared(self.body, self.tiling.local_bytes)

    def fetch(self, side: Index, k: Index, stop: str) -> None:
        """No copy starts past the end, where it could land among the staged sums."""
        body = self.body
        with body.block(f"if ({body.text(k)} < {stop})") if self.is_async else contextlib.nullcontext():
            super().fetch(side, k, stop)

    def wait(self) -> None:
        if self.is_async:
            ptx.commit_copies(self.body)
            ptx.wait_for_copies(self.body, self.tiling.stages - 2)
        super().wait()

    def thread_coordinates(self, local_id: Index) -> tuple[Index, Index]:
        warp, lane = divmod(local_id, WARP)
        down, across = divmod(warp, self.tiling.block_n // (4 * self.tiling.thread_n))
        return down * 8 + lane // 4, across * 4 + lane % 4

    def row(self, y: Index, i: Index) -> Index:
        return i // 2 * (2 * self.tiling.threads_m) + y // 8 * PIECE + i % 2 * 8 + y % 8

    def column(self, x: Index, j: Index) -> Index:
        return x // 4 * (4 * self.tiling.thread_n) + j // 2 * 8 + x % 4 * 2 + j % 2

    def multiply(self, side: Index) -> None:
        body, tiling, dtype = self.body, self.tiling, self.product.a.dtype
        lefts, rights = self.operands[::2], self.operands[1::2]
        left = self.x // 4 * (4 * tiling.thread_n)
        step, share = 2 * lefts[0].widest, tiling.block_k // tiling.slices
        for k in (self.slice * share + k for k in range(0, share, step)):
            columns = range(0, 4 * tiling.thread_n, PIECE)
            b = [[word for j in columns for word in x.piece(side, left + j, k, True)] for x in rights]
            for i in range(0, tiling.thread_m, 2):
                a = [x.piece(side, self.row(self.y // 8 * 8, Index(i)), k, False) for x in lefts]
                for first, second in self.product.arithmetic.planes:
                    for j in range(0, tiling.thread_n, 2):
                        sums = [total for line in self.sums[i : i + 2] for total in line[j : j + 2]]
                        ptx.mma(body, dtype, sums, a[first], b[second][j : j + 2])


# For halves. Two blocks of 128 threads fit a multiprocessor whatever their registers.
TILINGS = (
    Tiling(block_m=128, block_n=128, block_k=32, thread_m=8, thread_n=16, stages=4),
    Tiling(block_m=128, block_n=64, block_k=32, thread_m=8, thread_n=8, stages=4),
    Tiling(block_m=64, block_n=64, block_k=32, thread_m=4, thread_n=8, stages=4),
    Tiling(block_m=32, block_n=32, block_k=32, thread_m=2, thread_n=4, stages=4),
    Tiling(block_m=64, block_n=16, block_k=32, thread_m=2, thread_n=4, stages=4),
    Tiling(block_m=16, block_n=64, block_k=32, thread_m=2, thread_n=4, stages=4),
    Tiling(block_m=32, block_n=32, block_k=64, thread_m=2, thread_n=8, slices=4, stages=4),
    Tiling(block_m=32, block_n=16, block_k=128, thread_m=4, thread_n=4, slices=8, stages=4),
)
