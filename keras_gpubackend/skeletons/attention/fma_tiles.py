"""The matmuls inside the kernels of `flash.py`, by fused multiply-adds.

Layouts  Operands are (batch, time, heads, head_dim), and are read through their index functions. A row is one
         position of one head. Blocks of rows are loaded into shared-memory tiles as float32, a chunk of the
         head dimension at a time, so that the size of a tile does not depend on the head dimension.
Tile     A work-group computes `block_m` x `block_n` scores at a time. A work-item holds a `thread_m` x
         `thread_n` fragment of them, and for those rows the accumulators of a part of the head dimension.
Edges    Beyond the last row and the head dimension, tiles hold zeros. Every work-item reaches every barrier.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, Memory
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.attention.common import ZERO
from keras_gpubackend.target.profile import DeviceProfile

QUAD = 4  # The floats in 128 bits. A tile's rows are also padded by this much, to avoid bank conflicts.
# In a fully unrolled loop all the loads move to the top, and then AMD's compiler spills registers.
UNROLL_TWICE = "#pragma unroll 2"
Fragment = list[list[Expr]]  # The part of a matrix that one work-item holds in registers.


class Block(NamedTuple):
    """The rows of one head of `x`, from `start` on."""

    x: Value
    batch: Index
    head: Index
    start: Index

    @property
    def head_dim(self) -> int:
        return self.x.shape[3]

    def position(self, time: Index, d: Index) -> Index:
        return flatten([self.batch, time, self.head, d], self.x.shape)


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    thread_m: int
    thread_n: int
    _: KW_ONLY
    planes: int = 1  # It is 2 if matrix units take each float32 as two bfloat16 numbers.

    @property
    def threads_per_row(self) -> int:
        return self.block_n // self.thread_n

    @property
    def workgroup(self) -> int:
        return self.block_m // self.thread_m * self.threads_per_row

    def vector_width(self, head_dim: int) -> int:
        """Return how many of a work-item's accumulators for a row are adjacent in the result."""
        return next((n for n in (1, 2) if head_dim <= n * self.threads_per_row), QUAD)

    def accumulators(self, head_dim: int) -> int:
        """Return how many accumulators a work-item keeps for one row of a result."""
        width = self.vector_width(head_dim)
        return ceil_div(head_dim, width * self.threads_per_row) * width

    def registers(
        self, owned: Sequence[int], streamed: Sequence[int], results: Sequence[int], mods: int
    ) -> int:
        """Return the registers for a work-item's parts of matrices, given the matrices' head dimensions.

        `mods` counts the biases, the masks, the soft cap and dropout.
        """
        return self.thread_m * (sum(map(self.accumulators, results)) + len(owned) * self.thread_n)

    @property
    def partials_bytes(self) -> int:
        """The shared memory in which the work-items of a row combine their values, if they cannot shuffle."""
        return 4 * self.block_m * (self.threads_per_row + 1)

    def shared_bytes(self, owned: Sequence[int], streamed: Sequence[int]) -> int:
        """Return the most shared memory that a work-group uses, given its operands' head dimensions."""
        return 4 * (self.block_m + self.block_n) * (self.block_n + QUAD) + self.partials_bytes

    def shared_limit(self, profile: DeviceProfile) -> int:
        return profile.local_bytes

    def tiles(self, body: Body, owned: Sequence[Block], transposed: bool) -> "Tiles":
        """If the tiles are `transposed`, the keys are `owned`."""
        return Tiles(body, self, owned, transposed)


class Tiles:
    """Writes the matmuls. A subclass that multiplies in another way overrides the methods from `allocate`."""

    kernel_name, attributes = "attention", ""  # As in `LaunchConfig`.
    conditions: Callable[[Index], list[Expr]]  # For the first row to attend to a column. The loop sets it.

    def __init__(self, body: Body, tiling: Tiling, owned: Sequence[Block], transposed: bool) -> None:
        self.body, self.tiling, self.local_id = body, tiling, body.local_id(tiling.workgroup)
        self.y, self.x = divmod(self.local_id, tiling.threads_per_row)
        # The ids of the work-items that share a row differ in these bits.
        self.row_distances = [1 << bit for bit in range(tiling.threads_per_row.bit_length() - 1)]
        self.transposed = transposed
        self._partials: Memory | None = None
        self.allocate(owned)

    def zeros(self, columns: int) -> Fragment:
        return [[self.body.mutable(ZERO) for _ in range(columns)] for _ in range(self.tiling.thread_m)]

    def reduce_rows(self, combine: str, values: list[Expr]) -> None:
        """Reduce each of `values` over the work-items of its row. Two calls need a barrier between them."""
        body, threads = self.body, self.tiling.threads_per_row
        if all(distance < body.dialect.subgroup for distance in self.row_distances):
            for x in values:
                for distance in self.row_distances:
                    body.assign(x, combine.format(x, body.dialect.shuffle.format(value=x, distance=distance)))
            return
        pitch = threads + 1
        self._partials = partials = self._partials or body.local_array("float", self.tiling.block_m * pitch)
        for row, x in zip(self.rows, values):
            body.write(partials, row * pitch + self.x, x)
        body.barrier()
        for row, x in zip(self.rows, values):
            body.assign(x, body.read(partials, row * pitch))
            with body.loop(1, threads, threads - 1) as i:
                body.assign(x, combine.format(x, body.read(partials, row * pitch + i)))

    @contextlib.contextmanager
    def cooperative_loop(self, rows: int, columns: int, width: int) -> Iterator[tuple[Index, Index]]:
        """Spread a tile over the work-group in vectors of `width`. Yields a vector's row and first column."""
        body, workgroup, count = self.body, self.tiling.workgroup, rows * columns // width
        with body.loop(0, count, (count - 1) // workgroup * workgroup, workgroup) as first:
            number = first + self.local_id
            with body.when(f"{body.text(number)} < {count}" if count % workgroup else ""):
                row, vector = divmod(number, columns // width)
                yield row, vector * width

    @contextlib.contextmanager
    def if_inside(self, block: Block, row: Index, d: Index, width: int = 1) -> Iterator[Index]:
        """Open an `if`, which an `else` may follow, for a vector within the operand. Yields its position."""
        body, length = self.body, block.x.shape[1]
        time, limits = body.text(block.start + row), ((block.start + row, length), (d, block.head_dim))
        tests = [f"{body.text(i)} < {body.text(n)}" for i, n in limits if not i.is_below(n)]
        with body.when(*tests or ["1"]):
            column = d if d.is_below(block.head_dim) else body.named(d, block.head_dim - width, width)
            yield block.position(body.named(time, length - 1), column + Index.lanes(width))

    def allocate(self, owned: Sequence[Block]) -> None:
        """Declare the shared-memory tiles, and set the `rows` and `columns` of the work-item's fragment."""
        tiling = self.tiling
        self.rows = [self.y + i * (tiling.block_m // tiling.thread_m) for i in range(tiling.thread_m)]
        self.columns = [self.x + j * tiling.threads_per_row for j in range(tiling.thread_n)]
        self.pitch = tiling.block_n + QUAD
        self.left, self.right = (
            self.body.local_array("float", n * self.pitch) for n in (tiling.block_m, tiling.block_n)
        )

    def dims(self, head_dim: int) -> list[Index]:
        """Return where along the head dimension each of a work-item's accumulators belongs."""
        width, count = self.tiling.vector_width(head_dim), self.tiling.accumulators(head_dim)
        stride = width * self.tiling.threads_per_row
        return [self.x * width + (j // width * stride + j % width) for j in range(count)]

    def begin_loop(self, blocks_at: Callable[[Index], list[Block]], start: object, stop: object) -> None:
        """Prepare for the main loop. `blocks_at` returns the streamed operands' blocks from a given row."""

    def begin_tile(self, streamed: Sequence[Block]) -> None:
        """Prepare for one iteration of the main loop, which uses these blocks."""

    def matmul(self, owned: Block, streamed: Block) -> Fragment:
        """Return owned @ streamed.T, as for the scores."""
        body, tiling, result = self.body, self.tiling, self.zeros(self.tiling.thread_n)
        for start in range(0, owned.head_dim, tiling.block_n):
            chunk = min(tiling.block_n, ceil_div(owned.head_dim - start, QUAD) * QUAD)
            body.barrier()
            self._load_tile(self.left, owned, tiling.block_m, start, chunk)
            self._load_tile(self.right, streamed, tiling.block_n, start, chunk)
            body.barrier()
            body.line(UNROLL_TWICE)
            with body.loop(0, chunk, chunk - QUAD, QUAD) as d:
                lefts = [self._read(self.left, row, d, QUAD) for row in self.rows]
                for j, column in enumerate(self.columns):
                    right = self._read(self.right, column, d, QUAD)
                    for totals, left in zip(result, lefts):
                        for a, b in zip(left, right):
                            body.accumulate(totals[j], a, b)
        return result

    def accumulate(self, acc: Fragment, weights: Fragment, streamed: Block, are_small: bool) -> None:
        """Write acc += weights @ streamed. `are_small` promises that no weight overflows bfloat16."""
        body, tiling, width = self.body, self.tiling, self.tiling.vector_width(streamed.head_dim)
        threads = tiling.threads_per_row
        for j in range(0, len(acc[0]), width):
            body.barrier()
            for row, row_weights in zip(self.rows, weights if j == 0 else ()):
                for column, weight in zip(self.columns, row_weights):
                    body.write(self.left, row * self.pitch + column, weight)
            self._load_tile(self.right, streamed, tiling.block_n, j * threads, width * threads)
            body.barrier()
            body.line(UNROLL_TWICE)
            with body.loop(0, tiling.block_n, tiling.block_n - QUAD, QUAD) as column:
                lefts = [self._read(self.left, row, column, QUAD) for row in self.rows]
                for k in range(QUAD):
                    right = self._read(self.right, column + k, self.x * width, width)
                    for totals, left in zip(acc, lefts):
                        for total, b in zip(totals[j:], right):
                            body.accumulate(total, left[k], b)

    def add_product(self, total: Expr, a: Expr, b: Expr) -> None:
        """Add one term of a dot product to `total`, rounding `a` and `b` as `matmul` does."""
        self.body.accumulate(total, a, b)

    def reduce_accumulators(self, acc: Fragment) -> None:
        """Add the partial sums of `acc` that other work-items hold. A barrier must come before this."""

    def exp(self, x: str) -> Expr:
        return self.body.call("exp", "float32", self.body.snapshot(Expr(x, "float32")))

    def _load_tile(self, tile: Memory, block: Block, rows: int, start: int, chunk: int) -> None:
        body, width = self.body, 1 if block.head_dim % QUAD else QUAD
        body.line(UNROLL_TWICE)
        with self.cooperative_loop(rows, chunk, width) as (row, d):
            vector = body.mutable(body.splat(ZERO, width))
            with self.if_inside(block, row, d + start, width) as position:
                body.assign(vector, body.splat(body.value(block.x, position), width))
            body.write(tile, row * self.pitch + d + Index.lanes(width), vector)

    def _read(self, tile: Memory, row: Index, column: Index, width: int) -> list[Expr]:
        x = self.body.fetch(tile, row * self.pitch + column + Index.lanes(width), "float32")
        return self.body.lanes(x, width)


# The last three fit in 64 work-items and 16 KiB, which is the least that any desktop GPU has.
TILINGS = tuple(
    Tiling(block_m=threads * thread_m, block_n=threads * QUAD, thread_m=thread_m, thread_n=QUAD)
    for threads in (16, 8)
    for thread_m in (4, 2, 1)
)
