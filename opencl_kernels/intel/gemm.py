"""The GEMM of `skeletons/gemm/mma.py`, with tiles that Intel's subgroups read in blocks.

A tile's panels are one fragment wide and are not swizzled, so each fragment's matrix is contiguous. Where its
lines run across the lanes, one block read loads it. Otherwise each lane's own elements are adjacent.
"""

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.skeletons.gemm import mma, mma_tiles
from keras_gpubackend.skeletons.matrix_instruction import Fragment, Layout

# A fragment of c is 8 x 1 accumulators. Of a work-item's 128 registers, 64 accumulators would spill.
TILINGS = (
    mma.Tiling(block_m=128, block_n=128, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=128, block_n=64, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=64, block_n=64, block_k=32, thread_m=16, thread_n=2),
    mma.Tiling(block_m=32, block_n=32, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=64, block_n=16, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=16, block_n=64, block_k=32, thread_m=8, thread_n=1),
    mma.Tiling(block_m=32, block_n=32, block_k=64, thread_m=8, thread_n=2, slices=4),
    # Split float32 holds two planes of b in registers, so there is room for only one column of fragments.
    mma.Tiling(block_m=128, block_n=128, block_k=32, thread_m=32, thread_n=1, planes=2),
    mma.Tiling(block_m=128, block_n=64, block_k=32, thread_m=32, thread_n=1, planes=2),
    mma.Tiling(block_m=64, block_n=64, block_k=32, thread_m=16, thread_n=1, planes=2),
    mma.Tiling(block_m=32, block_n=32, block_k=32, thread_m=8, thread_n=1, planes=2),
    mma.Tiling(block_m=32, block_n=32, block_k=64, thread_m=8, thread_n=2, slices=4, planes=2),
)


class TileLoader(mma_tiles.TileLoader):
    branches = False  # Intel's compiler would wait for each load within its branch.

    def panel(self, length: int) -> tuple[int, int]:
        pitch = mma.STEP_BYTES if self.k_major else 4 * self.gemm.tiling.instruction.lanes
        return pitch, pitch

    def fragments(self, stage: Index, layout: Layout, corners: list[tuple[Index, Index]]) -> list[Fragment]:
        if self.k_major != (layout is self.gemm.tiling.instruction.a):
            return super().fragments(stage, layout, corners)
        words = layout.elements * self.itemsize // 4
        element = "uint" if words == 8 else "ushort"
        blocks = (self._read_block(element, f"&{self._element(element, stage, *at)}") for at in corners)
        vectors = [self.body.snapshot(Expr(f"as_uint{words}({block})", "uint32", words)) for block in blocks]
        return [self.body.lanes(vector, words) for vector in vectors]

    def _read_block(self, element: str, pointer: str) -> str:
        """Return C for eight elements, of which the ith is `pointer[i * lanes + lane]`."""
        instruction = self.gemm.tiling.instruction
        if not instruction.is_emulated:
            name = f"intel_sub_group_block_read{'_us' * (element == 'ushort')}8"
            self.body.helpers[
                f"{element}8 __attribute__((overloadable)) {name}(const __local {element} *p);"
            ] = None
            return f"{name}({pointer})"
        lanes = instruction.lanes
        elements = [f"({pointer})[{i * lanes} + get_local_id(0) % {lanes}]" for i in range(8)]
        return self.body.vector(element, elements)


class Writer(mma.Writer):
    loader = TileLoader
