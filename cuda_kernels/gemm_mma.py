"""What the GEMM of `skeletons/gemm/mma.py` does better with NVIDIA's own instructions.

Copies     With `async_copies`, `cp.async` brings tiles straight to shared memory, several iterations ahead.
Fragments  One `ldmatrix` loads four words of fragments. It can transpose halves, so they are not interleaved.
"""

import functools

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, ctype
from keras_gpubackend.skeletons.gemm import mma, mma_tiles, operand_tiles
from keras_gpubackend.skeletons.matrix_instruction import Fragment, Layout

from . import ptx


class TileLoader(mma_tiles.TileLoader):
    @property
    def interleaved(self) -> int:
        return 1 if self.itemsize == 2 else super().interleaved

    @property
    def is_async(self) -> bool:
        """`cp.async` copies at least four bytes, and cannot interleave them."""
        can_copy = self.interleaved == 1 and self.width * self.itemsize >= 4
        return self.body.target.profile.async_copies and can_copy

    def _address(self, *at: Index) -> str:
        return f"{ptx.shared_address(self.body, self.memory)} + {self.offset(*at)}"

    def load(self, registers: list[Expr], load: operand_tiles.Load, destination: tuple[Index, ...]) -> None:
        if not self.is_async:
            return super().load(registers, load, destination)
        body, size, first = self.body, self.width * self.itemsize, self.body.text(load.offset.first_lane)
        # A copy that is given no bytes reads nothing, so its source may lie outside the buffer.
        given = f"{body.let(load.guard, 'bool')} ? {load.length} * {self.itemsize} : 0"
        ptx.copy_async(body, self._address(*destination), f"{load.memory.pointer} + {first}", size, given)

    def fragments(self, stage: Index, layout: Layout, corners: list[tuple[Index, Index]]) -> list[Fragment]:
        body, address = self.body, functools.partial(self._address, stage)
        lane = body.local_id(self.workgroup) % ptx.WARP
        found = ptx.load_fragments(body, lane, layout, self.itemsize, corners, address, self.k_major)
        found = found or super().fragments(stage, layout, corners)
        return [[ptx.to_tf32(body, word) for word in x] for x in found] if self.itemsize == 4 else found


class Writer(mma.Writer):
    loader = TileLoader

    def allocate(self) -> Memory:
        return ptx.dynamic_shared(self.body, self.tiling.local_bytes, ctype(self.out.dtype))

    def wait(self) -> None:
        if any(x.is_async for x in self.loaders):
            ptx.commit_copies(self.body)
            ptx.wait_for_copies(self.body, self.tiling.stages - 2)
        super().wait()

    def drain(self) -> None:
        if any(x.is_async for x in self.loaders) and self.tiling.stages > 2:
            ptx.wait_for_copies(self.body, 0)
            self.body.barrier()
