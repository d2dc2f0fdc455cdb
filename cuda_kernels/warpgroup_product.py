"""The matrix product of halves on Hopper's tensor cores, by `wgmma`, which reads shared memory itself.

Layouts  As in `tensor_product`. A descriptor tells the instruction where a slab lies and how it is swizzled.
Tile     A warpgroup of four warps multiplies 64 rows at a time by the tile's whole span. Its sums lie in its
         registers as those of `mma.sync` do.
Order    The instruction is asynchronous, so a slab's multiplication starts before the next copy does. With
         `pending` 1 it is also still running at the barrier, and its stage is filled a step later.
"""

from dataclasses import dataclass

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.codegen.target import Geometry
from keras_gpubackend.runtime.profile import Rates

from . import ptx, tensor_product
from .tensor_product import BANKS, PIECE, Slabs

WARPGROUP_ROWS = 64
SWIZZLES = {128: 1, 64: 2, 32: 3}  # The descriptor's code for each width of a line, in bytes.


@dataclass(frozen=True)
class Tiling(tensor_product.Tiling):
    pending: int = 0  # The slabs whose multiplication may still be running when the next one's starts.

    @property
    def ahead(self) -> int:
        return self.stages - 1 - self.pending

    def flops(self, peak: Rates) -> float:
        return 0.8 * peak.matrix_flops / (1 + 16 / self.span)


class Writer(tensor_product.Writer):
    kind = "matmul_wgmma"

    def write(self) -> Geometry:
        self._pin_sums()
        return super().write()

    def step(self, newest: Index, oldest: Index, k: Index, stop: str, has_oldest: str) -> None:
        with self.body.block(f"if ({has_oldest})"):
            self.multiply(oldest)
        self.fetch(newest, k, stop)
        self.deposit(newest)
        self._wait_for_sums(self.tiling.pending)

    def finish(self) -> None:
        if self.tiling.pending:
            self._wait_for_sums(0)
            self.body.line(self.body.dialect.barrier)  # The other warpgroup may still be reading the slabs.
        self._pin_sums()
        super().finish()

    def publish(self) -> None:
        ptx.instruction(self.body, "fence.proxy.async.shared::cta")
        super().publish()

    def multiply(self, side: Index) -> None:
        body, tiling, kind = self.body, self.tiling, ptx.TYPES[self.product.a.dtype]
        lefts, rights, count = self.operands[::2], self.operands[1::2], 2 * tiling.columns
        text = (
            f"wgmma.mma_async.sync.aligned.m64n{tiling.span}k16.f32.{kind}.{kind} "
            f"{ptx.registers(0, count)}, %{count}, %{count + 1}, 1, 1, 1, %{count + 2}, %{count + 3}"
        )
        transposed = ptx.operands("n", [int(not x.along_k) for x in self.operands[:2]])
        ptx.instruction(body, "wgmma.fence.sync.aligned")
        for k in map(Index, range(0, tiling.depth, PIECE)):
            for i in range(0, tiling.rows, 2):
                top = self.y // 32 * WARPGROUP_ROWS + i * tiling.seats
                upper, lower = self.sums[i : i + 2]
                sums = [x for j in range(0, len(upper), 2) for x in (*upper[j : j + 2], *lower[j : j + 2])]
                for first, second in self.product.arithmetic.planes:
                    a = self._descriptor(lefts[first], side, top, k)
                    b = self._descriptor(rights[second], side, Index(), k)
                    inputs = f"{ptx.operands('l', [a, b])}, {transposed}"
                    ptx.instruction(body, text, ptx.operands("+f", sums), inputs)
        ptx.instruction(body, "wgmma.commit_group.sync.aligned")

    def _descriptor(self, slabs: Slabs, side: Index, outer: Index, k: Index) -> str:
        """Return C for the descriptor of a slab from `outer` and `k` on. Its fields count 16 bytes."""
        next_panel, next_eight_lines = (0 if slabs.along_k else slabs.depth * BANKS), 8 * slabs.pitch
        fields = SWIZZLES[slabs.pitch] << 62 | next_eight_lines // 16 << 32 | next_panel // 16 << 16
        start: Expr = ptx.shared_address(self.body, self.memory)
        return f"{fields:#x}ull | ({start} + {slabs.offset(side, outer, k, swizzled=False)}) >> 4"

    def _pin_sums(self) -> None:
        """Stop the compiler from moving a write or a read of the sums to where an instruction has them."""
        for line in self.sums:
            self.body.line(f'asm volatile("" : {ptx.operands("+f", line)} : : "memory");')

    def _wait_for_sums(self, pending: int) -> None:
        ptx.instruction(self.body, "wgmma.wait_group.sync.aligned %0", inputs=f'"n"({pending})')


def _tiling(height: int, span: int, warpgroups: int, stages: int, pending: int) -> Tiling:
    rows = height // (32 * warpgroups)
    return Tiling(height, span, depth=64, rows=rows, columns=span // 4, stages=stages, pending=pending)


TILINGS = (
    _tiling(128, 256, 2, stages=4, pending=1),
    _tiling(128, 128, 2, stages=3, pending=0),
    _tiling(128, 64, 2, stages=4, pending=0),
    _tiling(64, 128, 1, stages=3, pending=0),
    _tiling(64, 64, 1, stages=4, pending=0),
)
