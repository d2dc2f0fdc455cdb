"""The matmuls inside FlashAttention on tensor cores, for float16 and bfloat16 from sm_80.

Layouts  They are as in `skeletons/attention/fma_tiles.py`, but shared-memory tiles hold whole rows, in 16
         bits. The owned blocks are loaded once. The streamed ones are double-buffered, one tile ahead.
Tile     A warp owns 8 * `thread_m` rows. In each 8 x 8 matrix, lane l holds row l / 4, and column l % 4 * 2
         and the next. `mma.sync` takes its left operand in that layout too, so weights stay in registers.
Edges    Beyond the last row and the head dimension, tiles hold zeros.
"""

from collections.abc import Callable, Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.attention import fma_tiles
from keras_gpubackend.skeletons.attention.fma_tiles import Block, Fragment
from keras_gpubackend.target.profile import DeviceProfile

from . import ptx

MMA_K = 16  # The depth of one `mma.sync` on halves.
OCTET = 8  # The halves in 128 bits.


def _padded(head_dim: int) -> int:
    return ceil_div(head_dim, MMA_K) * MMA_K


def _pitch(head_dim: int) -> int:
    """The extra padding puts the eight rows of an `ldmatrix` in different banks."""
    return _padded(head_dim) + OCTET


class Tiling(fma_tiles.Tiling):
    def vector_width(self, head_dim: int) -> int:
        return 2

    def accumulators(self, head_dim: int) -> int:
        return _padded(head_dim) // self.threads_per_row

    def shared_bytes(self, owned: Sequence[int], streamed: Sequence[int]) -> int:
        return 2 * (self.block_m * sum(map(_pitch, owned)) + 2 * self.block_n * sum(map(_pitch, streamed)))

    def shared_limit(self, profile: DeviceProfile) -> int:
        return profile.usable_local_bytes

    def tiles(self, body: Body, owned: Sequence[Block]) -> "Tiles":
        return Tiles(body, self, owned)


class Tiles(fma_tiles.Tiles):
    kernel_name = "attention_mma"

    def allocate(self, owned: Sequence[Block]) -> None:
        self.dtype, self.warp_row = owned[0].x.dtype, self.y // 8 * (8 * self.tiling.thread_m)
        self.rows = [self.warp_row + self.y % 8 + 8 * i for i in range(self.tiling.thread_m)]
        self.columns = self.dims(self.tiling.block_n)
        self.owned = {block: self._new_tile(block, self.tiling.block_m) for block in dict.fromkeys(owned)}
        for block, tile in self.owned.items():
            self._copy_to_tile(tile, block, self.tiling.block_m)

    def begin_loop(self, blocks_at: Callable[[Index], list[Block]], start: object, stop: object) -> None:
        body, self._blocks_at, self._stop, rows = self.body, blocks_at, stop, 2 * self.tiling.block_n
        self._buffers = {block.x: self._new_tile(block, rows) for block in dict.fromkeys(blocks_at(Index()))}
        self._stage = body.mutable(literal(0, "int32"))
        body.barrier()  # An earlier pass of the main loop may still be reading the buffers.
        self._prefetch(body.snapshot(Expr(body.text(start), "int32")))

    def begin_tile(self, streamed: Sequence[Block]) -> None:
        body = self.body
        if body.target.profile.async_copies:
            ptx.commit_copies(body)
            ptx.wait_for_copies(body, 0)
        body.barrier()
        self.streamed = {block: self._current_buffer(block) for block in streamed}
        body.assign(self._stage, f"{self._stage} ^ 1")
        self._prefetch(streamed[0].start + self.tiling.block_n)

    def _current_buffer(self, block: Block) -> Memory:
        both, words = self._buffers[block.x], self.tiling.block_n * _pitch(block.head_dim) // 2
        return both._replace(pointer=f"({both.pointer} + {self.body.snapshot(self._stage)} * {words})")

    def _prefetch(self, start: object) -> None:
        body, block_n, length = self.body, self.tiling.block_n, self._blocks_at(Index())[0].x.shape[1]
        with body.when(f"{body.text(start)} < {body.text(self._stop)}"):
            blocks = self._blocks_at(body.named(start, (ceil_div(length, block_n) - 1) * block_n, block_n))
            for block in dict.fromkeys(blocks):
                self._copy_to_tile(self._current_buffer(block), block, block_n)

    def matmul(self, owned: Block, streamed: Block) -> Fragment:
        result, head_dim = self.zeros(self.tiling.thread_n), owned.head_dim
        self.body.line("#pragma unroll")
        with self.body.loop(0, _padded(head_dim), _padded(head_dim) - MMA_K, MMA_K) as d:
            rows = (self.warp_row + 8 * i for i in range(0, len(result), 2))
            lefts = [self._ldmatrix(self.owned[owned], head_dim, row, d, True) for row in rows]
            for j in range(0, self.tiling.thread_n, 4):
                right = self._ldmatrix(self.streamed[streamed], head_dim, Index(4 * j), d, False)
                self._mma(result, j, lefts, right)
        return result

    def accumulate(self, acc: Fragment, weights: Fragment, streamed: Block) -> None:
        tile, head_dim = self.streamed[streamed], streamed.head_dim
        for k in range(0, self.tiling.thread_n, 4):
            lefts = [
                [self._packed(*row[at : at + 2]) for at in (k, k + 2) for row in weights[i : i + 2]]
                for i in range(0, len(weights), 2)
            ]
            for j in range(0, len(acc[0]), 4):
                right = self._ldmatrix(tile, head_dim, Index(4 * k), Index(4 * j), True, transposed=True)
                self._mma(acc, j, lefts, right)

    def exp(self, x: str) -> Expr:
        """Use the hardware's approximate exp2, whose error is far below the rounding of a half."""
        power = self.body.mutable(literal(0, "float32"))
        self.body.line(f'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"({power}) : "f"(({x}) * 1.44269504f));')
        return power

    def _new_tile(self, block: Block, rows: int) -> Memory:
        return ptx.dynamic_shared(self.body, 2 * rows * _pitch(block.head_dim))

    def _copy_to_tile(self, tile: Memory, block: Block, rows: int) -> None:
        body, pitch, width = self.body, _pitch(block.head_dim), OCTET if self._is_aligned(block) else 1
        element = ptx.MOVES[2 * width]
        body.line("#pragma unroll" if width > 1 else fma_tiles.UNROLL_TWICE)
        with self.cooperative_loop(rows, _padded(block.head_dim), width) as (row, d):
            to = f"({element} *)((ushort *){tile.pointer} + {body.text(row * pitch + d)})"
            with self.if_inside(block, row, d, width) as position:
                if width == OCTET and (found := body.address(block.x, position)):
                    source = f"{body.memory(found[0]).pointer} + {body.text(found[1].first_lane)}"
                    if body.target.profile.async_copies:
                        ptx.copy_async(body, self._address(tile, row * pitch + d), source, 16, 16)
                    else:
                        body.line(f"*{to} = *(const uint4 *)({source});")
                else:
                    bits = body.call(f"to_{block.x.dtype}", "uint32", body.value(block.x, position))
                    body.line(f"*{to} = {bits};")
            body.line(f"else *{to} = {element}{{}};")

    def _is_aligned(self, block: Block) -> bool:
        """Say whether the block is in memory as aligned vectors of 128 bits."""
        if block.head_dim % OCTET:
            return False
        time = Index.variable("time", block.x.shape[1] - 1)
        d = Index.variable("d", block.head_dim - OCTET, OCTET) + Index.lanes(OCTET)
        if not (found := self.body.address(block.x, block.position(time, d))):
            return False
        stored, at = found  # Its size matters, because it may be one step's slice of a loop's stacked buffer.
        return divides(OCTET, stored.size) and at.lane_stride == 1 and at.first_lane.is_multiple_of(OCTET)

    def _ldmatrix(
        self, tile: Memory, head_dim: int, row: Index, d: Index, rows_first: bool, transposed: bool = False
    ) -> list[Expr]:
        """Load 16 x 16 elements as four 8 x 8 matrices. Each lane gives the address of one matrix's row.

        The matrices come in the order in which `mma` wants its adjacent registers, so none has to be moved.
        """
        matrix, matrix_row = divmod(self.local_id % ptx.WARP, 8)
        down, right = divmod(matrix, 2)[:: -1 if rows_first else 1]
        offset = (row + down * 8 + matrix_row) * _pitch(head_dim) + d + right * 8
        return ptx.load_matrices(self.body, self._address(tile, offset), transposed)

    def _address(self, tile: Memory, offset: Index) -> str:
        return f"{ptx.shared_address(self.body, tile)} + {self.body.text(offset * 2)}"

    def _packed(self, low: Expr, high: Expr) -> Expr:
        """Round two floats to halves in one register."""
        word = self.body.mutable(literal(0, "uint32"))
        text = f"cvt.rn.{ptx.TYPES[self.dtype]}x2.f32 %0, %1, %2;"
        self.body.line(f'asm("{text}" : "=r"({word}) : "f"({high}), "f"({low}));')
        return word

    def _mma(self, acc: Fragment, j: int, lefts: list[list[Expr]], right: list[Expr]) -> None:
        """Accumulate into 16 columns, of which a work-item holds the four from `j` on in each of its rows."""
        for i, left in enumerate(lefts):
            for half in (0, 1):
                totals = [x for row in acc[2 * i : 2 * i + 2] for x in row[j + 2 * half :][:2]]
                ptx.mma(self.body, self.dtype, totals, left, right[2 * half :][:2])


_SIZES = (128, 64, 4), (64, 64, 2), (64, 32, 2), (64, 16, 2), (32, 32, 2), (32, 16, 2)
TILINGS = tuple(Tiling(block_m, block_n, thread_m, block_n // 4) for block_m, block_n, thread_m in _SIZES)
