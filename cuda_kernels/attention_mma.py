"""What the attention of `skeletons/attention/mma_tiles.py` does better with NVIDIA's own instructions.

Copies     With `async_copies`, `cp.async` brings the next blocks of halves into a second stage of the tiles.
Fragments  One `ldmatrix` loads four words of fragments, and transposes them where needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir import Value
from keras_gpubackend.skeletons.attention import flash, fma_tiles, mma_loader, mma_tiles
from keras_gpubackend.skeletons.attention.fma_tiles import Block
from keras_gpubackend.skeletons.attention.mma_loader import OCTET, Corner, Planes, SharedTile
from keras_gpubackend.skeletons.matrix_instruction import Fragment, Layout
from keras_gpubackend.target import Target

from . import ptx


class Loader(mma_loader.Loader):
    unroll_copies = "#pragma unroll 8"

    def allocate(self, nbytes: int) -> Memory:
        return ptx.dynamic_shared(self.body, nbytes)

    def address(self, tile: SharedTile, row: Index, column: Index) -> str:
        return (
            f"{ptx.shared_address(self.body, tile.memory)} + {self.body.text(tile.offset(row, column) * 2)}"
        )

    def packed(self, low: Expr, high: Expr) -> Expr:
        if self.body.target.profile.compute_capability < (8, 0):
            return super().packed(low, high)
        word = self.body.mutable(literal(0, "uint32"))
        text = f"cvt.rn.{ptx.TYPES[self.tiling.instruction.dtype]}x2.f32 %0, %1, %2;"
        self.body.line(f'asm("{text}" : "=r"({word}) : "f"({high}), "f"({low}));')
        return word

    def fragments(
        self, tile: SharedTile, layout: Layout, corners: Sequence[Corner], k_major: bool = True
    ) -> list[Fragment]:
        def address(line: Index, k: Index) -> str:
            return self.address(tile, *((line, k) if k_major else (k, line)))

        found = ptx.load_fragments(self.body, self.tiles.lane, layout, 2, corners, address, k_major)
        return found or super().fragments(tile, layout, corners, k_major)


class AsyncLoader(Loader):
    def copy(self, planes: Planes, block: Block, rows: int) -> None:
        if not self.is_aligned(block):
            return super().copy(planes, block, rows)
        body, [tile] = self.body, planes
        body.line("#pragma unroll")
        with self.tiles.cooperative_loop(rows, self.tiling.padded(block.head_dim), OCTET) as (row, d):
            to = self.element(tile, "uint4", row, d)
            with self.tiles.if_inside(block, row, d, OCTET) as position:
                memory, offset = self.source(block, position)
                ptx.copy_async(
                    body, self.address(tile, row, d), f"{memory.pointer} + {body.text(offset)}", 16, 16
                )
            body.line(f"else {to} = uint4{{}};")

    def begin_loop(self, blocks_at: Callable[[Index], list[Block]], start: object, stop: object) -> None:
        self._stage = self.body.mutable(literal(0, "int32"))
        self.body.barrier()  # An earlier pass of the main loop may still be reading the tiles.
        super().begin_loop(blocks_at, start, stop)

    def begin_tile(self, streamed: Sequence[Block]) -> dict[Value, Planes]:
        ptx.commit_copies(self.body)
        ptx.wait_for_copies(self.body, 0)
        self.body.barrier()
        current = self._current_stage()
        self.body.assign(self._stage, f"{self._stage} ^ 1")
        self.prefetch(streamed[0].start + self.tiling.block_n)
        return current

    def prefetch(self, start: object) -> None:
        for block in self.blocks_from(start):
            self.copy(self._current_stage()[block.x], block, self.tiling.block_n)

    def _current_stage(self) -> dict[Value, Planes]:
        row = self.body.named(self._stage, 1) * self.tiling.block_n
        return {x: [tile._replace(start=tile.offset(row, Index()))] for x, [tile] in self.streamed.items()}


class Tiles(mma_tiles.Tiles):
    unroll = "#pragma unroll"

    def new_loader(self) -> Loader:
        return AsyncLoader(self) if self.tiling.stages > 1 else Loader(self)

    def exp(self, x: str) -> Expr:
        """For 16-bit operands, flush a subnormal result to zero, which takes fewer instructions."""
        if self.tiling.planes > 1:
            return super().exp(x)
        power = self.body.mutable(literal(0, "float32"))
        self.body.line(
            f'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"({power}) : "f"(({x}) * {mma_tiles.LOG2_E}));'
        )
        return power


@dataclass(frozen=True)
class Tiling(mma_tiles.Tiling):
    def tiles(self, body: Body, owned: Sequence[Block], transposed: bool) -> Tiles:
        return Tiles(body, self, owned, transposed)


# These are (block_m, block_n, thread_m, thread_n). In `FOR_WIDE_HEADS`, several warps share a row.
TALL = (128, 64, 4, 16), (128, 32, 4, 8)
LARGE = (64, 64, 2, 16), (64, 32, 2, 8)
SMALL = (64, 16, 2, 4), (32, 32, 2, 8), (32, 16, 2, 4)
FOR_WIDE_HEADS = (64, 32, 2, 4), (32, 32, 2, 4), (32, 16, 2, 2), (16, 16, 2, 2)


def candidates(target: Target, dtype: str) -> flash.Candidates:
    """Return the tilings for tensor cores, where those serve `dtype`, and then those for multiply-adds."""
    plain = (fma_tiles.TILINGS, 96)
    if not (fields := mma_tiles.adapted(target, ptx.instructions(target.profile), dtype)):
        return [plain]
    is_async = target.profile.async_copies and fields["planes"] == 1
    common: dict[str, Any] = fields | {"stages": 1 + is_async, "prefetches": not is_async}

    def tilings(table: Sequence[tuple[int, int, int, int]], **changes: Any) -> list[Tiling]:
        return [Tiling(*sizes, **common | changes) for sizes in table]

    # Where two work-groups fit, one runs while the other waits.
    paired = tilings(TALL, resident=2)
    if fields["planes"] > 1:  # Each work-group splits every key, so height gains more than prefetching does.
        paired += tilings(TALL, resident=2, prefetches=False)
    best = paired + tilings(LARGE, resident=2) + tilings(TALL + LARGE + SMALL)
    wide = tilings(FOR_WIDE_HEADS, prefetches=False)
    registers = 160 if fields["planes"] == 1 else 144  # Split float32 has twice the fragments.
    return [(best, registers), (wide, registers), plain]
