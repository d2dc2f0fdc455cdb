"""The tiled GEMM on tensor cores, by `mma.sync` with float32 accumulators, for halves and for TF32.

The main loop, the epilogue and the edges are those of `skeletons.gemm.tiled`.

Layouts  A shared-memory tile keeps its operand's type and contiguous axis, and `ldmatrix` transposes it where
         needed. It is cut into panels whose lines have at most 128 bytes. Instead of being padded, the lines
         have their 16-byte chunks XOR-swizzled, so that those which are read together are in different banks.
Copies   With `async_copies`, `cp.async` brings tiles straight to shared memory, several iterations ahead.
Tile     A warp owns 8 * `thread_m` x 4 * `thread_n` results, as fragments of 16 x 8. The warps alternate
         along M, 16 rows at a time. In each 8 x 8, lane l has row l / 4, and column l % 4 * 2 and the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives.lowered import THREE_PRODUCTS, TWO_PRODUCTS
from keras_gpubackend.skeletons.gemm import operand_tiles, tiled
from keras_gpubackend.target.profile import DeviceProfile, Rates

from . import ptx
from .ptx import MOVES, WARP

CHUNK, BANKS = 16, 128  # In bytes: a row of one of `ldmatrix`'s matrices, and one word of every bank.
FRAGMENT_SIZE = 16  # The rows or columns that one `ldmatrix` loads.
SPLIT_FLOAT32 = (TWO_PRODUCTS, THREE_PRODUCTS)
# The first compute capability whose `mma.sync` takes each format. float32 goes as TF32.
FIRST_CAPABILITY = {"float16": (7, 5), **dict.fromkeys(("bfloat16", "float32", *SPLIT_FLOAT32), (8, 0))}


@dataclass(frozen=True)
class Tiling(tiled.Tiling):
    itemsize: int = 2
    planes: int = 1  # Each operand's tiles in a stage: two where float32 is split into a high and a low part.
    FRAGMENT: ClassVar[int] = 2
    PADDING: ClassVar[int] = 8

    @property
    def step_bytes(self) -> int:
        return 4 * self.tile_words(self.block_m + self.block_n)

    def fits(self, profile: DeviceProfile) -> bool:
        """This kernel's shared memory is dynamic, which has a higher limit."""
        return self.workgroup <= profile.max_group and self.local_bytes <= profile.usable_local_bytes

    def flops(self, peak: Rates) -> float:
        return 0.6 * peak.matrix_flops * 2 / self.itemsize / (1 + 1 / self.thread_m + 2 / self.thread_n)

    def tile_words(self, size: int) -> int:
        return self.planes * size * self.block_k * self.itemsize // 4


def tilings(table: Sequence[Tiling], profile: DeviceProfile, format: str) -> Iterator[Tiling]:
    """Yield the tilings of `table` that the device's tensor cores can run for operands of `format`."""
    if format not in FIRST_CAPABILITY or profile.compute_capability < FIRST_CAPABILITY[format]:
        return
    for tiling in () if "matmul_mma" in profile.disabled else table:
        if format == "float32":  # A tile has the same number of bytes whatever its type.
            tiling = replace(tiling, block_k=tiling.block_k // 2, itemsize=4)
        elif format in SPLIT_FLOAT32:
            tiling = replace(tiling, block_k=max(tiling.block_k // 2, 32, 16 * tiling.slices), planes=2)
        # More than two stages need asynchronous copies, and must leave room for a second block.
        room = profile.usable_local_bytes // 2 if profile.async_copies else 0
        while tiling.stages > 2 and tiling.local_bytes > room:
            tiling = replace(tiling, stages=tiling.stages - 1)
        if tiling.fits(profile):
            yield tiling


class TileLoader(operand_tiles.TileLoader):
    @property
    def itemsize(self) -> int:
        return dtypes.NUMPY[self.x.dtype].itemsize

    @property
    def max_width(self) -> int:
        return CHUNK // self.itemsize

    @property
    def is_async(self) -> bool:
        """`cp.async` copies at least four bytes."""
        return self.body.target.profile.async_copies and self.width * self.itemsize >= 4

    def offset(self, stage: Index, mn: Index, k: Index) -> str:
        """Return C for an element's offset in shared memory, in bytes."""
        size, text = self.span.size, self.body.text
        line, along = (mn, k) if self.k_major else (k, mn)
        lines, length = (size, self.block_k) if self.k_major else (self.block_k, size)
        pitch = min(length * self.itemsize, BANKS)
        panel, along = divmod(along * self.itemsize, pitch)
        start = stage * (lines * length * self.itemsize) + (panel * lines + line) * pitch + 4 * self.base
        # One chunk of each of eight lines is read at once; where TF32 is transposed, two of each of four.
        unit = CHUNK if self.k_major or self.itemsize == 2 else 2 * CHUNK
        return f"{text(start)} + ({text(along)} ^ {text(line // (BANKS // pitch) % (pitch // unit) * unit)})"

    def _address(self, *at: Index) -> str:
        return f"{ptx.shared_address(self.body, self.memory)} + {self.offset(*at)}"

    def _element(self, ctype: str, *at: Index) -> str:
        return f"*({ctype} *)((uchar *){self.memory.pointer} + {self.offset(*at)})"

    def registers(self) -> list[Expr]:
        if self.is_async:
            return []
        name = self.body.name("mut")
        self.body.line(f"{MOVES[self.width * self.itemsize]} {name} = {{}};")
        return [Expr(name, "uint32")]

    def load(self, registers: list[Expr], load: operand_tiles.Load, destination: tuple[Index, ...]) -> None:
        body, size, first = self.body, self.width * self.itemsize, self.body.text(load.offset.first_lane)
        if self.is_async:
            inside = body.let(load.guard, "bool")
            source = f"{load.memory.pointer} + ({inside} ? {first} : 0)"
            given = f"{inside} ? {load.length} * {self.itemsize} : 0"
            return ptx.copy_async(body, self._address(*destination), source, size, given)
        body.assign(registers[0], "{}")
        with body.when(load.guard):
            body.assign(registers[0], f"*(const {MOVES[size]} *)({load.memory.pointer} + {first})")

    def store(self, registers: list[Expr], destination: tuple[Index, ...]) -> None:
        self.body.line(f"{self._element(MOVES[self.width * self.itemsize], *destination)} = {registers[0]};")

    def fragment(self, stage: Index, mn: Index, k: Index, is_b: bool) -> list[Expr]:
        """Load 16 rows or columns by two chunks of k, as four matrices in the order that `mma.sync` takes."""
        body, lane = self.body, self.body.local_id(self.workgroup) % WARP

        def corner(matrix: Index) -> tuple[Index, Index]:
            half_mn, half_k = divmod(matrix, 2)[:: 1 if is_b else -1]
            return mn + half_mn * 8, k + half_k * self.max_width

        if self.k_major or self.itemsize == 2:
            (top, start), line = corner(lane // 8), lane % 8
            address = self._address(stage, *((top + line, start) if self.k_major else (top, start + line)))
            words = ptx.load_matrices(body, address, transposed=not self.k_major)
        else:  # `ldmatrix` can only transpose 16-bit elements.
            corners = [corner(Index(matrix)) for matrix in range(4)]
            own = [(stage, top + lane // 4, start + lane % 4) for top, start in corners]
            words = [body.mutable(Expr(self._element("uint", *at), "uint32")) for at in own]
        for word in words if self.itemsize == 4 else ():
            body.line(f'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"({word}) : "f"(as_float({word})));')
        return words


class Writer(tiled.Writer):
    kind, loader = "matmul_mma", TileLoader
    loaders: list[TileLoader]  # type: ignore[assignment]

    def allocate(self) -> Memory:
        return ptx.dynamic_shared(self.body, self.tiling.local_bytes)

    def start_loads(self, stage: Index, k: Index, stop: str) -> None:
        """No asynchronous copy may start beyond K, because it could land on what the epilogue has staged."""
        with self.body.when(any(x.is_async for x in self.loaders) and f"{self.body.text(k)} < {stop}"):
            super().start_loads(stage, k, stop)

    def wait(self) -> None:
        if any(x.is_async for x in self.loaders):
            ptx.commit_copies(self.body)
            ptx.wait_for_copies(self.body, self.tiling.stages - 2)
        super().wait()

    def thread_coordinates(self, local_id: Index) -> tuple[Index, Index]:
        warp, lane = divmod(local_id, WARP)
        warp_m, warp_n = divmod(warp, self.tiling.block_n // (4 * self.tiling.thread_n))
        return warp_m * 8 + lane // 4, warp_n * 4 + lane % 4

    def row(self, y: Index, i: Index) -> Index:
        return i // 2 * (2 * self.tiling.threads_m) + y // 8 * FRAGMENT_SIZE + i % 2 * 8 + y % 8

    def column(self, j: Index) -> Index:
        return self.x // 4 * (4 * self.tiling.thread_n) + j // 2 * 8 + self.x % 4 * 2 + j % 2

    def multiply(self, stage: Index) -> None:
        tiling, a_planes, b_planes = self.tiling, self.loaders[::2], self.loaders[1::2]
        mma_k, slice_k = 2 * a_planes[0].max_width, tiling.block_k // tiling.slices
        columns = [
            self.x // 4 * (4 * tiling.thread_n) + j for j in range(0, 4 * tiling.thread_n, FRAGMENT_SIZE)
        ]
        for k in (self.slice * slice_k + k for k in range(0, slice_k, mma_k)):
            b = [[word for j in columns for word in x.fragment(stage, j, k, is_b=True)] for x in b_planes]
            for i in range(0, tiling.thread_m, 2):
                a = [x.fragment(stage, self.row(self.y // 8 * 8, Index(i)), k, is_b=False) for x in a_planes]
                for plane_a, plane_b in self.arithmetic.planes:
                    for j in range(0, tiling.thread_n, 2):
                        four = [total for row in self.accumulators[i : i + 2] for total in row[j : j + 2]]
                        ptx.mma(self.body, self.a.dtype, four, a[plane_a], b[plane_b][j : j + 2])
