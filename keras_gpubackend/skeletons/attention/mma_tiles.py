"""The matmuls inside the kernels of `flash.py` on matrix units, generated from a `MatrixInstruction`.

Sides    The rows that a work-group owns (see `tile_loop.py`) lie along the instruction's m. But where a
         lane's accumulators, or *sums*, all lie in one column, as on AMD's and Intel's units, the transposed
         product is computed. Then a lane has few rows, with many scores of each, so the softmax has little to
         keep and to exchange.
Tile     A subgroup owns whole fragments of rows. Where registers are short, several subgroups (`splits`)
         share those rows, and each takes a part of the scores' columns and of the result's head dimension.
Weights  They stay in registers if each lane holds the very elements that it needs for the second matmul.
         Otherwise they pass through shared memory.
Float32  Its matmuls are sums of three products of bfloat16 planes. `mma_loader.py` makes those.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.skeletons import matrix_instruction
from keras_gpubackend.skeletons.attention import fma_tiles
from keras_gpubackend.skeletons.attention.fma_tiles import QUAD, Block, Fragment
from keras_gpubackend.skeletons.attention.mma_loader import OCTET, Loader, Planes, unpacked
from keras_gpubackend.skeletons.gemm.common import round_up
from keras_gpubackend.skeletons.matrix_instruction import Layout, MatrixInstruction
from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

VARIANT = "attention_mma"
STEP = 16  # The fragments that are loaded together reach this far along k.
BATCH_WORDS = 16  # The registers for fragments of a streamed operand.
# The (owned, streamed) planes that are multiplied, by the number of planes. Plane 0 is the high one.
PRODUCTS = {1: [(0, 0)], 2: [(1, 0), (0, 1), (0, 0)]}
LOG2_E = literal(math.log2(math.e), "float32")
# An operand's fragments for one `STEP`: by plane, then along k, and then along m or n.
Operand = list[list[list[matrix_instruction.Fragment]]]


class Layouts(NamedTuple):
    """An instruction's layouts, by the parts that they play in attention."""

    owned: Layout
    streamed: Layout
    sums: Layout  # By (row, column) of the scores.


@dataclass(frozen=True)
class Tiling(fma_tiles.Tiling):
    instruction: MatrixInstruction
    prefetches: bool = False  # The next streamed blocks are loaded into registers.
    stages: int = 1  # The tiles for each streamed operand.
    resident: int = 1  # The work-groups that must fit in a compute unit's shared memory together.

    def oriented(self, pair: Sequence[Any]) -> Sequence[Any]:
        """Reorder a pair from (m, n) to (owned, streamed). That swaps it if the product is transposed."""
        return pair[::-1] if self.instruction.sums_shape[1] == 1 else pair

    @property
    def fragment_shape(self) -> Sequence[int]:
        """The rows and columns of the scores that one instruction computes."""
        return self.oriented(self.instruction.shape[:2])

    @property
    def lane_shape(self) -> Sequence[int]:
        """The rows and columns of those that one lane holds."""
        return self.oriented(self.instruction.sums_shape)

    @property
    def lanes_per_row(self) -> int:
        return self.fragment_shape[1] // self.lane_shape[1]

    @property
    def splits(self) -> int:
        return self.threads_per_row // self.lanes_per_row

    @functools.cached_property
    def layouts(self) -> Layouts:
        """The streamed operand's lines are reordered so that each lane's columns of the sums are adjacent."""
        (owned, streamed), c = self.oriented((self.instruction.a, self.instruction.b)), self.instruction.c
        is_interleaved = self.oriented(c.position(0, 1))[1] > 1  # The lanes of a row take turns.
        lanes, per_lane = self.lanes_per_row, self.lane_shape[1]

        def reordered(n: Any) -> Any:
            return n % lanes * per_lane + n // lanes if is_interleaved else n

        def streamed_position(lane: Any, i: int) -> tuple[Any, Any]:
            line, k = streamed.position(lane, i)
            return reordered(line), k

        def sums_position(lane: Any, i: int) -> tuple[Any, Any]:
            row, column = self.oriented(c.position(lane, i))
            return row, reordered(column)

        return Layouts(
            owned, streamed._replace(position=streamed_position), c._replace(position=sums_position)
        )

    @functools.cached_property
    def own_weights(self) -> list[tuple[int, int]] | None:
        """For each element of the second matmul's weight fragment, its (row, column) in the lane's scores.

        It is None if a lane needs another lane's weights, which must then pass through shared memory.
        """
        (owned, _, sums), (_, width), per_lane = self.layouts, self.fragment_shape, self.lane_shape[1]

        def sources(lane: int) -> list[tuple[int, int] | None]:
            held = {}
            for n, i in itertools.product(range(STEP // width), range(sums.elements)):
                row, column = sums.position(lane, i)
                held[row, n * width + column] = i // per_lane, n * per_lane + i % per_lane
            return [held.get(owned.position(lane, i)) for i in range(owned.elements)]

        first, *others = map(sources, range(self.instruction.lanes))
        is_own = self.splits == 1 and all(first) and all(x == first for x in others)
        return list(filter(None, first)) if is_own else None

    def padded(self, head_dim: int) -> int:
        """Return the columns of a tile. Each split gets whole fragments."""
        return round_up(head_dim, max(STEP, self.splits * self.fragment_shape[1]))

    def vector_width(self, head_dim: int) -> int:
        return min(self.lane_shape[1], QUAD)

    def accumulators(self, head_dim: int) -> int:
        return self.padded(head_dim) // self.threads_per_row

    def registers(
        self, owned: Sequence[int], streamed: Sequence[int], results: Sequence[int], mods: int
    ) -> int:
        """A compiler starts on many scores at once, so each of the `mods` costs a register for every two.

        Weights that are split into planes take a register each, beside their scores.
        """
        words = self.planes * self.block_n * sum(map(self.padded, streamed)) // 2
        scores = self.thread_m * self.thread_n
        extra = self.prefetches * words // self.workgroup + mods * scores // 2 + (self.planes > 1) * scores
        return super().registers(owned, streamed, results, mods) + extra

    def shared_bytes(self, owned: Sequence[int], streamed: Sequence[int]) -> int:
        shapes = [(self.block_m, self.padded(n)) for n in owned]
        shapes += [(self.stages * self.block_n, self.padded(n)) for n in streamed]
        shapes += [] if self.own_weights else [(self.block_m, self.block_n)]
        halves = self.planes * sum(rows * (columns + OCTET) for rows, columns in shapes)
        return 2 * halves + self.partials_bytes

    def shared_limit(self, profile: DeviceProfile) -> int:
        return profile.usable_local_bytes // self.resident

    def tiles(self, body: Body, owned: Sequence[Block], transposed: bool) -> "Tiles":
        return Tiles(body, self, owned, transposed)


def adapted(
    target: Target, instructions: Mapping[str, MatrixInstruction], dtype: str
) -> dict[str, Any] | None:
    """Return the fields of a `Tiling` for operands of `dtype`, or None if matrix units do not serve them."""
    peak, is_split = target.profile.peak, dtype == "float32"
    instruction = instructions.get("bfloat16" if is_split else dtype)
    if not instruction or VARIANT in target.profile.disabled:
        return None
    if is_split and (target.options.math == "exact" or peak.matrix_flops < len(PRODUCTS[2]) * peak.flops):
        return None
    return {"instruction": instruction, "planes": 1 + is_split}


class Tiles(fma_tiles.Tiles):
    kernel_name = VARIANT
    unroll = "#pragma nounroll"  # For the loops along k. Unrolled, they make OpenCL's compilers spill.
    tiling: Tiling

    def new_loader(self) -> Loader:
        return Loader(self)

    def allocate(self, owned: Sequence[Block]) -> None:
        tiling, sums, lanes = self.tiling, self.tiling.layouts.sums, self.tiling.instruction.lanes
        height, (lane_m, lane_n) = tiling.fragment_shape[0], tiling.lane_shape
        subgroup, self.lane = divmod(self.local_id, lanes)
        down, self.split = divmod(subgroup, tiling.splits)
        count = tiling.thread_m // lane_m
        self.tops = [(down * count + i) * height for i in range(count)]  # Each fragment's first row.
        self.rows = [top + sums.at(self.lane, i * lane_n)[0] for top in self.tops for i in range(lane_m)]
        self.columns = self._columns(tiling.block_n)
        self.x = self.split * tiling.lanes_per_row + sums.at(self.lane, 0)[1] // lane_n
        bits = (1 << bit for bit in range(lanes.bit_length() - 1))
        self.row_distances = [lane for lane in bits if sums.position(lane, 0)[0] == 0]
        self.row_distances += [lanes << bit for bit in range(tiling.splits.bit_length() - 1)]
        self.attributes, self.loader = tiling.instruction.attributes, self.new_loader()
        self.weights = [] if tiling.own_weights else self.loader.new_planes(tiling.block_m, tiling.block_n)
        self.owned: dict[Block, Planes] = {}
        for block in dict.fromkeys(owned):
            self.owned[block] = self.loader.new_planes(tiling.block_m, tiling.padded(block.head_dim))
            self.loader.copy(self.owned[block], block, tiling.block_m)

    def zeros(self, columns: int) -> Fragment:
        (lane_m, lane_n), result = self.tiling.lane_shape, []
        for _ in self.tops:
            fragments = [self.tiling.instruction.zeros(self.body) for _ in range(columns // lane_n)]
            result += [[x for c in fragments for x in c[i * lane_n :][:lane_n]] for i in range(lane_m)]
        return result

    def dims(self, head_dim: int) -> list[Index]:
        return self._columns(self.tiling.padded(head_dim))

    def _lefts(self, columns: int) -> list[Index]:
        """Return the first column of each of the subgroup's fragments, in a matrix of so many `columns`."""
        share = columns // self.tiling.splits
        return [self.split * share + j for j in range(0, share, self.tiling.fragment_shape[1])]

    def _columns(self, columns: int) -> list[Index]:
        first = self.tiling.layouts.sums.at(self.lane, 0)[1]
        return [left + first + j for left in self._lefts(columns) for j in range(self.tiling.lane_shape[1])]

    def begin_loop(self, blocks_at: Callable[[Index], list[Block]], start: object, stop: object) -> None:
        self.loader.begin_loop(blocks_at, start, stop)

    def begin_tile(self, streamed: Sequence[Block]) -> None:
        self.streamed = self.loader.begin_tile(streamed)

    def matmul(self, owned: Block, streamed: Block) -> Fragment:
        result, operand = (
            self.zeros(self.tiling.thread_n),
            functools.partial(self._owned_fragments, self.owned[owned]),
        )
        for sums, lefts in self._batches(result, self.tiling.block_n):
            for k in self._steps(round_up(owned.head_dim, STEP)):
                self._multiply(sums, operand(k), self.streamed[streamed.x], lefts, k, k_major=True)
        return result

    def accumulate(self, acc: Fragment, weights: Fragment, streamed: Block, are_small: bool) -> None:
        body, tiling = self.body, self.tiling
        operand = self._as_operand([self.loader.rounded(row, are_small) for row in weights])
        for totals, lefts in self._batches(acc, tiling.padded(streamed.head_dim)):
            # Matrix units truncate their sums, which over a long sequence would show in float32. So each
            # tile's sum starts from zero, and ordinary additions do the rest.
            sums = self.zeros(len(totals[0])) if tiling.planes > 1 else totals
            unrolled = map(Index, range(0, tiling.block_n, STEP))
            for k in unrolled if tiling.own_weights else self._steps(tiling.block_n):
                self._multiply(sums, operand(k), self.streamed[streamed.x], lefts, k, k_major=False)
            if sums is not totals:
                for total, x in zip(itertools.chain(*totals), itertools.chain(*sums)):
                    body.accumulate(total, x)

    def add_product(self, total: Expr, a: Expr, b: Expr) -> None:
        if self.tiling.planes == 1:
            return super().add_product(total, a, b)
        lefts, rights = zip(*(unpacked(word) for [word] in self.loader.rounded([a, b])))
        for i, j in PRODUCTS[2]:
            self.body.accumulate(total, lefts[i], rights[j])

    def exp(self, x: str) -> Expr:
        """The error of rounding the exponent is far below that of the weights' planes."""
        return self.body.snapshot(Expr(f"exp2(({x}) * {LOG2_E})", "float32"))

    def _steps(self, depth: int) -> Iterator[Index]:
        """Write a loop along k. Yields its variable."""
        self.body.line(self.unroll)
        with self.body.loop(0, depth, depth - STEP, STEP) as k:
            yield k

    def _batches(self, sums: Fragment, columns: int) -> Iterator[tuple[Fragment, list[Index]]]:
        """Cut `sums` into batches of columns. Yields each, and the first column of each of its fragments."""
        tiling, lefts, lane_n = self.tiling, self._lefts(columns), self.tiling.lane_shape[1]
        words = tiling.planes * tiling.layouts.streamed.elements // 2 * STEP // tiling.instruction.shape[2]
        count = max(BATCH_WORDS // words, 1)
        for j in range(0, len(lefts), count):
            yield [row[j * lane_n : (j + count) * lane_n] for row in sums], lefts[j : j + count]

    def _fragments(
        self, planes: Planes, layout: Layout, lines: list[Index], k: Index, k_major: bool = True
    ) -> Operand:
        depths = [k + step for step in range(0, STEP, self.tiling.instruction.shape[2])]
        corners = list(itertools.product(lines, depths))
        loaded = (self.loader.fragments(tile, layout, corners, k_major) for tile in planes)
        return [[fragments[step :: len(depths)] for step in range(len(depths))] for fragments in loaded]

    def _owned_fragments(self, planes: Planes, k: Index) -> Operand:
        return self._fragments(planes, self.tiling.layouts.owned, self.tops, k)

    def _as_operand(self, words: list[list[matrix_instruction.Fragment]]) -> Callable[[Index], Operand]:
        """Given the weights by row and plane, return a function from a k to their fragments."""
        body, tiling, (lane_m, lane_n) = self.body, self.tiling, self.tiling.lane_shape
        if not (sources := tiling.own_weights):
            body.barrier()
            for row, planes in zip(self.rows, words):
                for tile, plane in zip(self.weights, planes):
                    for j in range(0, tiling.thread_n, lane_n):
                        self.loader.write(tile, row, self.columns[j], plane[j // 2 : (j + lane_n) // 2])
            body.barrier()
            return functools.partial(self._owned_fragments, self.weights)

        def fragments(plane: int, k: int) -> list[matrix_instruction.Fragment]:
            tops, left = range(0, tiling.thread_m, lane_m), k // tiling.lanes_per_row
            return [[words[top + i][plane][(left + j) // 2] for i, j in sources[::2]] for top in tops]

        steps = range(0, STEP, tiling.instruction.shape[2])
        return lambda k: [
            [fragments(plane, k.constant + step) for step in steps] for plane in range(tiling.planes)
        ]

    def _multiply(
        self, sums: Fragment, owned: Operand, planes: Planes, lefts: list[Index], k: Index, k_major: bool
    ) -> None:
        """Add the product of `owned` and a `STEP` of the streamed `planes` to `sums`."""
        tiling, (lane_m, lane_n) = self.tiling, self.tiling.lane_shape
        streamed = self._fragments(planes, tiling.layouts.streamed, lefts, k, k_major)
        bands = [sums[i : i + lane_m] for i in range(0, len(sums), lane_m)]
        starts = range(0, len(sums[0]), lane_n)
        grid = [[[x for row in band for x in row[j : j + lane_n]] for j in starts] for band in bands]
        c = tiling.oriented((grid, list(zip(*grid))))[0]
        # All three kernels add a query's and a key's planes in one order, and so get the same scores.
        for own, other in (pair[::-1] if self.transposed else pair for pair in PRODUCTS[tiling.planes]):
            for operands in zip(owned[own], streamed[other]):
                tiling.instruction.multiply(self.body, tiling.workgroup, c, *tiling.oriented(operands))
