"""The matrix product for GPUs with real local memory, in either dialect.

Layouts  Only the operands' index functions know strides and padding, so a convolution is this kernel as an
         implicit GEMM. Each operand is read along whichever of its axes is contiguous, as many as four
         elements at a time where that is aligned.
Tile     A group owns `height` x `span` results and walks the sum `depth` at a time. Local memory holds
         `stages` slabs of each operand, and the next is on its way while the oldest is multiplied, so one
         barrier a step is enough. A work-item keeps `rows` x `columns` sums. Where tiles are few, `slices`
         sets of work-items share each slab's depth. The sums leave through `epilogue`.
Edges    Rows beyond M and columns beyond N repeat the last ones, and are not stored. Beyond the end of the
         sum nothing is read, and the slabs hold zeros. Every work-item reaches every barrier.
"""

import itertools
from dataclasses import dataclass
from typing import ClassVar

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Memory, ctype, literal
from keras_gpubackend.ir import nominal
from keras_gpubackend.skeletons.gemm.common import Contraction, rounded
from keras_gpubackend.skeletons.gemm.epilogue import Epilogue
from keras_gpubackend.skeletons.gemm.operand_tiles import QUAD, Operand, TileLoader
from keras_gpubackend.target import LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile, Rates

BAND = 16  # Rows of tiles that are taken a column at a time, so that the tiles in flight share what L2 holds.


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    block_k: int
    thread_m: int
    thread_n: int
    slices: int = 1
    stages: int = 2
    # A work-item's sums come in runs of so many rows, between the others' runs, and so many adjacent columns.
    ROW_RUN: ClassVar[int] = QUAD
    COLUMN_RUN: ClassVar[int] = QUAD
    PADDING: ClassVar[int] = QUAD  # Of each row of staged sums, which spreads their stores over the banks.

    @property
    def threads_m(self) -> int:
        """The work-items down a column of the tile."""
        return self.block_m // self.thread_m

    @property
    def workgroup(self) -> int:
        return self.threads_m * (self.block_n // self.thread_n) * self.slices

    @property
    def step_bytes(self) -> int:
        """What a step reads from memory."""
        return 4 * self.block_k * (self.block_m + self.block_n)

    def fits(self, profile: DeviceProfile) -> bool:
        return self.workgroup <= profile.max_group and self.local_bytes <= self.room(profile)

    def room(self, profile: DeviceProfile) -> int:
        """Return the local memory that a group may have."""
        return profile.local_bytes

    def flops(self, peak: Rates) -> float:
        """Return the rate of the innermost loop, which also has to fill local memory and read it."""
        return peak.flops / (
            1 + 8 / self.block_m + 8 / self.block_n + 1.5 / self.thread_m + 1.5 / self.thread_n
        )

    def tile_words(self, size: int) -> int:
        return self.block_k * (size + QUAD)

    def staged_words(self, lines: int) -> int:
        return self.slices * lines * (self.block_n + self.PADDING)

    @property
    def local_bytes(self) -> int:
        slabs = self.stages * (self.tile_words(self.block_m) + self.tile_words(self.block_n))
        moments = 3 * QUAD * self.workgroup
        return 4 * max(slabs, self.staged_words(self.ROW_RUN * self.threads_m), moments)


class Writer:
    """The loop over slabs. A subclass may have other `slabs`, and replace the methods after `write`."""

    kind, slabs = "matmul", TileLoader

    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        self.body, self.tiling = body, (tiling := group.anchor.params["tiling"])
        # A recurrent step's tile takes the same columns of each gate. Three gates take the room of four.
        parts = group.anchor.params["columns"] // group.unit if group.unit else 1
        self.reach = reach = tiling.block_n >> (parts - 1).bit_length()
        self.product = product = Contraction(body, group, tiling.block_m, reach)
        product.place(self._in_bands(body.global_id(product.tiles * tiling.workgroup) // tiling.workgroup))
        m, unit, run, height = product.m, product.unit, product.a.shape[3], tiling.block_m
        self.top = body.named(product.down * height, rounded(m, height) - height, height)
        self.left = body.named(product.across * reach, rounded(unit, reach) - reach, reach)

        def in_a(row: Index, k: Index) -> Index:
            return product.in_a(row, Index(), Index()) + k

        def in_b(column: Index, k: Index) -> Index:
            return product.in_b(Index(), Index(), column) + k * product.b.shape[3]

        self.memory, inputs = self.allocate(), group.anchor.inputs
        a = Operand(product.a, in_a, m, self.top, height, height)
        b = Operand(product.b, in_b, unit, self.left, tiling.block_n, reach, parts)
        self.operands, base = [], 0  # Left and right in turn, of each plane.
        for x, operand in zip(inputs, itertools.cycle([a, b])):
            self.operands.append(
                self.slabs(
                    product, operand._replace(x=x), tiling.block_k, tiling.workgroup, self.memory, base
                )
            )
            base += tiling.stages * tiling.tile_words(operand.size) // (len(inputs) // 2)
        self.chunk = product.chunk * (run if product.a.shape[2] != 1 else 1)
        self.slice, local_id = divmod(body.local_id(tiling.workgroup), tiling.workgroup // tiling.slices)
        self.y, self.x = self.thread_coordinates(local_id)
        zero = literal(0, product.out.dtype)
        self.sums = [[body.snapshot(zero) for _ in range(tiling.thread_n)] for _ in range(tiling.thread_m)]

    def _in_bands(self, number: Index) -> Index:
        """Return the row-major number of the `number`th tile to start. A partial band goes by rows."""
        body, (down, across) = self.body, self.product.counts
        if nominal(across) <= BAND or nominal(down) < BAND:
            return number
        matrix, own = divmod(number, down * across)
        band, within = divmod(own, BAND * across)
        banded = (band * BAND + within % BAND) * across + within // BAND
        choice = f"{body.text(band)} < {body.text(down // BAND)} ? {body.text(banded)} : {body.text(own)}"
        return matrix * (down * across) + body.named(choice, down * across - 1)

    def write(self) -> LaunchConfig:
        body, tiling, total = self.body, self.tiling, self.operands[0].total
        start, stop = self.product.split * self.chunk, body.text(total)
        if self.chunk:
            stop = body.let(f"min({body.text(start + self.chunk)}, {stop})").text
        side, last = body.snapshot(literal(0, "int32")), tiling.stages - 1
        lead = last * tiling.block_k
        # Each turn fetches one slab and multiplies the oldest, so there are more turns than slabs.
        with body.loop(start, f"{stop} + {lead}", total + lead, tiling.block_k) as k:
            newest = body.named(body.snapshot(side), last)
            body.line(f"{side} = {side} == {last} ? 0 : {side} + 1;")
            self.fetch(newest, k, stop)
            with body.block(f"if ({body.text(k)} >= {body.text(start + lead)})"):
                self.multiply(body.named(body.snapshot(side), last))
            for operand in self.operands:
                operand.deposit(newest)
            self.wait()
        Epilogue(self).write()
        return self.product.launch_config(tiling.workgroup)._replace(kind=self.kind)

    def allocate(self) -> Memory:
        return self.body.local_array(ctype(self.product.out.dtype), self.tiling.local_bytes // 4)

    def fetch(self, side: Index, k: Index, stop: str) -> None:
        for operand in self.operands:
            operand.fetch(side, k, stop)

    def wait(self) -> None:
        """Wait until the oldest slabs are whole."""
        self.body.barrier()

    def thread_coordinates(self, local_id: Index) -> tuple[Index, Index]:
        """Return a work-item's (y, x). Four neighbours form a square, so pairs share each local read."""
        pair, odd = divmod(local_id, 2)
        y, x = divmod(pair, self.tiling.block_n // self.tiling.thread_n)
        return y * 2 + odd, x

    def row(self, y: Index, i: Index) -> Index:
        """A work-item's rows and columns come in quads, between the others', to avoid bank conflicts."""
        return i // QUAD * (self.tiling.threads_m * QUAD) + y * QUAD + i % QUAD

    def column(self, x: Index, j: Index) -> Index:
        return j // QUAD * (self.tiling.block_n // self.tiling.thread_n * QUAD) + x * QUAD + j % QUAD

    def multiply(self, side: Index) -> None:
        body, tiling, share = self.body, self.tiling, self.tiling.block_k // self.tiling.slices

        def fragment(slabs: TileLoader, starts: list[Index]) -> list[str]:
            places = [slabs.at(side, start, self.slice * share + k) + Index.lanes(QUAD) for start in starts]
            quads = [body.fetch(slabs.memory, place, slabs.dtype) for place in places]
            return [f"{quad}.{lane}" for quad in quads for lane in "xyzw"]

        body.line("#pragma unroll")
        with body.loop(0, share, share - 1) as k:
            lefts = fragment(
                self.operands[0], [self.row(self.y, Index(i)) for i in range(0, tiling.thread_m, QUAD)]
            )
            rights = fragment(
                self.operands[1], [self.column(self.x, Index(j)) for j in range(0, tiling.thread_n, QUAD)]
            )
            for x, line in zip(lefts, self.sums):
                body.line(" ".join(self.product.add(total, x, y) for total, y in zip(line, rights)))


def emit(body: Body, group: Group) -> LaunchConfig:
    return Writer(body, group).write()
