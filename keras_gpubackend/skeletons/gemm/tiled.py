"""The tiled GEMM, for GPUs with fast shared memory (OpenCL calls it local memory), in either dialect.

Layouts   Each operand is loaded along its contiguous axis, in vectors of up to four where they are aligned.
Tile      A work-group owns `block_m` x `block_n` results, and a work-item `thread_m` x `thread_n` of them.
Pipeline  Shared memory holds `stages` tiles of each operand, each `block_k` deep. The newest is loaded while
          the oldest is multiplied, so one barrier per iteration is enough.
Sliced-K  Where tiles are few, `slices` sets of work-items each take a part of every `block_k`. The epilogue
          adds up their accumulators.
Edges     Rows beyond M and columns beyond N repeat the last ones, and are not stored. Beyond K nothing is
          loaded, and the tiles hold zeros. Every work-item reaches every barrier.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Memory, ctype, literal
from keras_gpubackend.ir import nominal
from keras_gpubackend.skeletons.gemm.common import GemmKernel, node_of, round_up
from keras_gpubackend.skeletons.gemm.epilogue import Epilogue
from keras_gpubackend.skeletons.gemm.operand_tiles import QUAD, Span, TileLoader
from keras_gpubackend.target import LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile, Rates

GROUP_M = 16  # Tiles start column by column within bands of this many rows of tiles, for reuse in L2.


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    block_k: int
    thread_m: int
    thread_n: int
    slices: int = 1
    stages: int = 2
    # A work-item's accumulators are FRAGMENT x FRAGMENT squares, interleaved with those of the others.
    FRAGMENT: ClassVar[int] = QUAD
    PADDING: ClassVar[int] = QUAD  # The epilogue pads its rows by this many words, to avoid bank conflicts.

    @property
    def threads_m(self) -> int:
        """The number of work-items along M."""
        return self.block_m // self.thread_m

    @property
    def workgroup(self) -> int:
        return self.threads_m * (self.block_n // self.thread_n) * self.slices

    @property
    def step_bytes(self) -> int:
        """The bytes that one iteration of the main loop loads."""
        return 4 * self.block_k * (self.block_m + self.block_n)

    def fits(self, profile: DeviceProfile) -> bool:
        return self.workgroup <= profile.max_group and self.local_bytes <= profile.local_bytes

    def flops(self, peak: Rates) -> float:
        """Estimate the rate of the main loop, which also has to fill shared memory and read it."""
        return peak.flops / (
            1 + 8 / self.block_m + 8 / self.block_n + 1.5 / self.thread_m + 1.5 / self.thread_n
        )

    def tile_words(self, size: int) -> int:
        """Return the 32-bit words in one stage of an operand, whose `size` is `block_m` or `block_n`."""
        return self.block_k * (size + QUAD)

    def staged_words(self, rows: int) -> int:
        return self.slices * rows * (self.block_n + self.PADDING)

    @property
    def local_bytes(self) -> int:
        """The same memory serves the main loop, then the epilogue's rounds, then the column sums."""
        tiles = self.stages * (self.tile_words(self.block_m) + self.tile_words(self.block_n))
        column_sums = 3 * QUAD * self.workgroup  # A count, a mean and a sum of squares.
        return 4 * max(tiles, self.staged_words(self.FRAGMENT * self.threads_m), column_sums)


class Writer(GemmKernel):
    """Writes the kernel. The tensor-core kernel overrides `loader`, and the methods from `allocate` on."""

    kind, loader = "matmul", TileLoader

    def __init__(self, body: Body) -> None:
        node, gate_width = node_of(body), body.group.gate_width
        tiling = node.params["tiling"]
        # A recurrent step's tile takes the same columns of each gate. Three gates take the room of four.
        gates = node.params["columns"] // gate_width if gate_width else 1
        block_m, per_gate = tiling.block_m, tiling.block_n >> (gates - 1).bit_length()
        super().__init__(body, block_m, per_gate)
        self.set_tile(self._swizzled(body.global_id(self.tiles * tiling.workgroup) // tiling.workgroup))
        top = body.named(self.tile_m * block_m, round_up(self.m, block_m) - block_m, block_m)
        left = body.named(self.tile_n * per_gate, round_up(self.gate_width, per_gate) - per_gate, per_gate)

        def in_a(row: Index, k: Index) -> Index:
            return self.in_a(row, Index(), Index()) + k

        def in_b(column: Index, k: Index) -> Index:
            return self.in_b(Index(), Index(), column) + k * self.b.shape[3]

        self.rows = Span(in_a, self.m, top, block_m, block_m)
        self.columns = Span(in_b, self.gate_width, left, tiling.block_n, per_gate, gates)
        self.memory, self.loaders, base = self.allocate(), [], 0
        # The inputs are a and b. Where `operands.py` has split float32, a second a and b follow them.
        for x, span in zip(node.inputs, itertools.cycle([self.rows, self.columns])):
            self.loaders.append(self.loader(self, x, span, self.memory, base))
            base += tiling.stages * tiling.tile_words(span.size) // (len(node.inputs) // 2)
        self.slice, local_id = divmod(body.local_id(tiling.workgroup), tiling.workgroup // tiling.slices)
        self.y, self.x = self.thread_coordinates(local_id)
        self.declare_accumulators()

    def _swizzled(self, group_id: Index) -> Index:
        """Return the row-major number of a work-group's tile. A last, partial band goes row by row."""
        body, tiles_m, tiles_n = self.body, self.tiles_m, self.tiles_n
        if nominal(tiles_n) <= GROUP_M or nominal(tiles_m) < GROUP_M:
            return group_id
        matrix, own = divmod(group_id, tiles_m * tiles_n)
        band, within = divmod(own, GROUP_M * tiles_n)
        moved = (band * GROUP_M + within % GROUP_M) * tiles_n + within // GROUP_M
        is_whole = f"{body.text(band)} < {body.text(tiles_m // GROUP_M)}"
        choice = f"{is_whole} ? {body.text(moved)} : {body.text(own)}"
        return matrix * (tiles_m * tiles_n) + body.named(choice, tiles_m * tiles_n - 1)

    def write(self) -> LaunchConfig:
        body, tiling, total = self.body, self.tiling, self.runs * self.run
        split_k = self.chunk * (self.run if self.runs != 1 else 1)  # The terms in each split, or 0 for all.
        start, stop = self.split * split_k, body.text(total)
        if split_k:
            stop = body.minimum(start + split_k, stop).text
        last, lead = tiling.stages - 1, (tiling.stages - 1) * tiling.block_k

        @contextlib.contextmanager
        def loading(stage: Index, k: Index) -> Iterator[None]:
            """Fill `stage` with the tiles at `k`. The `with` block runs while the loads are in flight."""
            for loader in self.loaders:
                loader.start_loads(stage, k, stop)
            yield
            for loader in self.loaders:
                loader.store_tile(stage)
            self.wait()

        # The pipeline is filled by a loop of its own, and loads beyond K are masked instead of skipped. That
        # leaves no branch in the main loop, so the compiler hoists the addresses and interleaves the loads.
        body.line("#pragma unroll 1")
        with body.loop(0, last, last - 1) as first, loading(first, start + first * tiling.block_k):
            pass
        stage = body.mutable(literal(last, "int32"))
        body.line("#pragma unroll 1")
        with body.loop(start, stop, total, tiling.block_k) as k:
            newest = body.named(body.snapshot(stage), last)
            body.assign(stage, f"{stage} == {last} ? 0 : {stage} + 1")
            with loading(newest, k + lead):
                self.multiply(body.named(body.snapshot(stage), last))
        self.drain()
        Epilogue(self, self.memory, self.rows, self.columns).write(self._stage_accumulators)
        return self.launch_config(tiling.workgroup)._replace(kind=self.kind)

    def _stage_accumulators(self, first: Index, count: int, pitch: int) -> None:
        """Store `count` rows from row `first` on. Registers cannot be indexed, so each round has a branch."""
        body, tiling, width = self.body, self.tiling, self.tiling.FRAGMENT
        per_round = count // tiling.threads_m
        for start in range(0, tiling.thread_m, per_round):
            with body.when(f"{body.text(first)} == {start * tiling.threads_m}"):
                for i, own in enumerate(self.accumulators[start : start + per_round]):
                    row = self.slice * count + self.row(self.y, Index(i))
                    for j in range(0, len(own), width):
                        offset = row * pitch + self.column(Index(j)) + Index.lanes(width)
                        body.write(self.memory, offset, body.vector(self.memory.element, own[j : j + width]))

    def allocate(self) -> Memory:
        return self.body.local_array(ctype(self.out.dtype), self.tiling.local_bytes // 4)

    def declare_accumulators(self) -> None:
        zeros = [literal(0, self.out.dtype)] * self.tiling.thread_n
        self.accumulators = [list(map(self.body.mutable, zeros)) for _ in range(self.tiling.thread_m)]

    def wait(self) -> None:
        """Wait until the oldest stage is complete."""
        self.body.barrier()

    def drain(self) -> None:
        """Wait for any asynchronous copies, since the epilogue reuses the stages' memory."""

    def thread_coordinates(self, local_id: Index) -> tuple[Index, Index]:
        """Return a work-item's (y, x). Four neighbours form a square, so pairs read the same shared words."""
        pair, odd = divmod(local_id, 2)
        y, x = divmod(pair, self.tiling.block_n // self.tiling.thread_n)
        return y * 2 + odd, x

    def row(self, y: Index, i: Index) -> Index:
        """Return where a work-item's row `i` is in the tile. Interleaved fragments avoid bank conflicts."""
        return i // QUAD * (self.tiling.threads_m * QUAD) + y * QUAD + i % QUAD

    def column(self, j: Index) -> Index:
        return j // QUAD * (self.tiling.block_n // self.tiling.thread_n * QUAD) + self.x * QUAD + j % QUAD

    def multiply(self, stage: Index) -> None:
        """For each k of this slice, add the outer product of a column of a and a row of b."""
        body, tiling, slice_k = self.body, self.tiling, self.tiling.block_k // self.tiling.slices

        def read(loader: TileLoader, starts: list[Index]) -> list[str]:
            offsets = [loader.at(stage, mn, self.slice * slice_k + k) + Index.lanes(QUAD) for mn in starts]
            vectors = [body.fetch(self.memory, offset, self.out.dtype) for offset in offsets]
            return [f"{vector}.{lane}" for vector in vectors for lane in "xyzw"]

        body.line("#pragma unroll")
        with body.loop(0, slice_k, slice_k - 1) as k:
            a = read(self.loaders[0], [self.row(self.y, Index(i)) for i in range(0, tiling.thread_m, QUAD)])
            b = read(self.loaders[1], [self.column(Index(j)) for j in range(0, tiling.thread_n, QUAD)])
            for i, j in itertools.product(range(tiling.thread_m), range(tiling.thread_n)):
                self.multiply_add(self.accumulators[i][j], a[i], b[j])


def emit(body: Body, group: Group) -> LaunchConfig:
    return Writer(body).write()
