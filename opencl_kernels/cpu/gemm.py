"""The GEMM for CPUs, blocked for the caches around a register tile, as in BLIS.

Layouts  An operand whose strides suit the inner loop is read in place. Any other (transposed, of a narrow
         type, or with a large stride) is packed into a private array, one block at a time.
Tile     A work-item owns `block_m` x `block_n` results, and sums them `block_k` terms at a time, in register
         tiles of `thread_m` x `thread_n`. A strip is one row of register tiles. As soon as a strip's sums are
         complete, the epilogue runs along its rows, which are still in the L1 cache.
Edges    Rows beyond M and columns beyond N repeat the last ones or are zeros, and are not stored.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal
from keras_gpubackend.codegen.views import are_consecutive
from keras_gpubackend.ir import Dim, Shape, Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, derived, divides, is_one
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.skeletons.gemm.common import GemmKernel, node_of, problem_of, round_up
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

MAX_STRIDE = 64  # In elements. Loads with a larger stride crowd into a few sets of the cache.
CACHE_LINE = 16  # The floats in a cache line.
SQUARE = 8  # The side of the squares that are transposed in registers.
SMALL_K, MANY_RESULTS = 128, 2**15
# tuning.json stores these names. They set thread_n in vectors, the largest block_m and block_n, block_k, and
# the number of terms in a split.
CHOICES = {
    "vectors": (1, 2, 3, 4),
    "tallest": (48, 132, 264),
    "widest": (64, 128, 256, 512),
    "depth": (128, 256, 512),
    "split": (256, 512, 1024, 2048),
}
# The autotuner tries these in order: the rank of a register tile, and the largest block_m and block_n.
ALTERNATIVES = ((0, 264, 256), (1, 264, 256), (0, 48, 256), (0, 264, 64), (2, 264, 256), (0, 132, 512))


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    thread_m: int
    thread_n: int
    width: int  # The lanes in a vector.
    is_block_k_fixed: bool = False  # Otherwise the kernel halves or doubles it, according to what it packs.


def vector_width(profile: DeviceProfile, n: int) -> int:
    """Return the device's vector width, or a smaller one if `n` columns would fill at most half of it."""
    width = profile.vector_width
    while width > 4 and width >= 2 * n:
        width //= 2
    return width


def schedule(
    profile: DeviceProfile,
    problem: GemmProblem,
    vectors: int = 0,
    tallest: int = 264,
    widest: int = 256,
    depth: int = 256,
    split: int = 1024,
) -> GemmSchedule:
    """With the default `CHOICES`, a block of each operand and the partial sums fit an L2 cache together."""
    batch, m, runs, run, n = map(nominal, problem[:5])
    k, cores, width = runs * run, profile.compute_units, vector_width(profile, n)
    tiles = _register_tiles(profile, problem, width, vectors)
    # Whether b is packed once, ahead of the kernel. Over many rows, packing it block by block costs little,
    # so a second copy of large weights is not worth its memory.
    if problem.invariant:
        prepacks = m <= 3 * tallest or batch > 1 or k * n <= 2**18
    else:
        prepacks = m > 3 * tallest and k * n * batch <= 2**22
    chunk = 0
    if k > 2048 and batch * m * n <= 2**17 and not problem.invariant:  # A weight gradient has few, long sums.
        chunk = max(split // run, 1) if runs > 1 else split
        chunk //= 2 if k < 2 * cores * split else 1
    matrices = batch * (ceil_div(runs if runs > 1 else run, chunk) if chunk else 1)
    block = _block(problem, cores, matrices, tiles[0], prepacks, (tallest, widest))
    return GemmSchedule(Tiling(*block, depth, *tiles[0], width), chunk, tiles[0][1] * prepacks)


def alternatives(body: Body) -> list[Tiling]:
    """Return other register tiles and blocks of results. `block_k` stays, because it decides the rounding."""
    writer, problem, profile, found = _Writer(body), problem_of(body), body.target.profile, []
    own, matrices = writer.tiling, nominal(writer.splits * writer.batches)
    tiles = _register_tiles(profile, problem, own.width)
    for rank, tallest, widest in ALTERNATIVES:
        tile = tiles[rank]
        is_prepacked = writer.b_stride == own.thread_n and divides(tile[1], writer.b.shape[3])
        block = _block(problem, profile.compute_units, matrices, tile, is_prepacked, (tallest, widest))
        if not writer.bit_packing or block[1] % WORD_BITS == 0:
            found.append(Tiling(*block, writer.max_block_k, *tile, own.width, is_block_k_fixed=True))
    return found


def _block(
    problem: GemmProblem, cores: int, matrices: int, tile: Shape, is_prepacked: bool, largest: Shape
) -> tuple[int, int]:
    """Return `block_m` and `block_n` for a register `tile`. `largest` limits each of them."""
    (batch, m, runs, run, n), (thread_m, thread_n) = map(nominal, problem[:5]), tile
    # Packing b in the kernel pays only over many rows. Without it, the results should fit a near cache.
    k, block_n = runs * run, _even_part(n, largest[1], thread_n)
    block_m = min(max(max(k, 64) * 96 // block_n, 4 * thread_m), largest[0]) if is_prepacked else largest[0]
    busy = cores if batch * m * n * k > 2**17 else 1
    if (tiles := matrices * ceil_div(m, block_m)) < 2 * busy and (not is_prepacked or n >= m):
        block_n = _even_part(n, ceil_div(n, round_up(ceil_div(n, block_n) * tiles, busy) // tiles), thread_n)
    return round_up(block_m if isinstance(problem.rows, Dim) else min(block_m, m), thread_m), block_n


def _register_tiles(
    profile: DeviceProfile, problem: GemmProblem, width: int, vectors: int = 0
) -> list[tuple[int, int]]:
    """Return the best (thread_m, thread_n) for each number of vectors, or for `vectors`, best first."""
    m, n = nominal(problem.rows), nominal(problem.columns)
    registers = 16 if profile.vector_width == 8 else 32  # AVX2 has 16; AVX-512 and NEON have 32.

    def time(tile: tuple[int, int]) -> float:
        r, v = tile  # Its rows and vectors.
        padded_m = m if isinstance(problem.rows, Dim) else round_up(m, r)
        # Two multiply-adds and two loads issue in each cycle, and a multiply-add takes four or five.
        cycles = max(r * v, r + v, 10) + 0.3 * (r + v) + 1
        cycles += (r * v + v + 1 == registers) / 2  # With no register to spare, compilers spill.
        return padded_m / r * ceil_div(n, v * width) * cycles

    tiles = [(r, v) for r in range(1, 9) for v in range(1, 9) if r * v + min(v, r * 2) + 1 <= registers]
    best: dict[int, tuple[int, int]] = {}
    for r, v in sorted(tiles, key=time):
        if v == vectors if vectors else v <= 4 or r == 1:
            best.setdefault(v, (r, v * width))
    return list(best.values())


def has_short_epilogue(group: Group) -> bool:
    """Say whether the epilogue is short enough to be unrolled over the accumulators."""
    return group.cost <= 8 and all(x.dtype == "float32" for x in group.members)


def _even_part(n: int, most: int, unit: int) -> int:
    """Return a multiple of `unit`, about `most` or less, that cuts `n` into nearly equal parts."""
    return round_up(ceil_div(n, ceil_div(n, most)), unit)


def _balanced_block_m(tiling: Tiling, shape: Shape, cores: int) -> int:
    """Lower `block_m` until the cores get equal shares. With dynamic dimensions it is a kernel argument."""
    splits, batch, m, n = shape
    others = splits * batch * ceil_div(n, tiling.block_n)
    tiles = derived(_tiles_per_block, m, others, tiling.block_m, tiling.thread_m, cores)
    return (Dim.named("tiles", tiles) if is_dynamic(*shape) else tiles) * tiling.thread_m


def _tiles_per_block(m: int, other_blocks: int, block_m: int, thread_m: int, cores: int) -> int:
    parts = ceil_div(m, block_m)
    while other_blocks * parts % cores and other_blocks * parts < 16 * cores and m >= 2 * parts * thread_m:
        parts += 1
    return ceil_div(ceil_div(m, parts), thread_m)


class _Range(NamedTuple):
    """`size` positions from `start`, on an axis of length `extent`. `size` is C, and at most `max_size`."""

    start: Index
    size: str
    max_size: int
    extent: int
    # For one of several blocks of K, these are C conditions: it is not the first, and it is the last.
    is_later: str = ""
    is_last: str = ""

    def fits(self, size: int) -> bool:
        return not isinstance(self.max_size, Dim) and self.max_size <= size


class _Writer(GemmKernel):
    """`i` and `j` are a register tile's offsets in the block. A block of K is two ranges, `runs` by `run`."""

    def __init__(self, body: Body) -> None:
        node = node_of(body)
        tiling: Tiling = node.params["tiling"]
        block_m = _balanced_block_m(tiling, node.outputs[0].shape, body.target.profile.compute_units)
        super().__init__(body, block_m, tiling.block_n)
        self.set_tile(body.global_id(self.tiles))
        self.rows = self._part(self.tile_m, block_m, self.m)
        self.columns = self._part(self.tile_n, tiling.block_n, self.n)
        self.own_runs = self._split_part(self.runs, 1, self.runs != 1)
        self.own_run = self._split_part(self.run, CACHE_LINE, self.runs == 1)
        self._choose_packing()

    def _split_part(self, extent: int, unit: int, is_split_axis: bool) -> _Range:
        """Return this split's part of an axis of K. The parts are even, so that the cores end together."""
        if not (self.chunk and is_split_axis):
            return _Range(Index(), self.body.text(extent), extent, extent)
        units = derived(ceil_div, extent, self.splits * unit)
        size = (Dim.named("units", units) if is_dynamic(extent) else int(units)) * unit
        return self._part(self.split, size, extent)

    def _part(self, number: Index, size: int, extent: int) -> _Range:
        body = self.body
        if not is_dynamic(extent, size) and size >= extent:
            return _Range(Index(), body.text(extent), extent, extent)
        start = body.named(number * size, extent - 1, size)
        rest = f"min({body.text(size)}, {body.text(extent)} - {body.text(start)})"
        return _Range(start, body.text(size) if divides(size, extent) else body.let(rest).text, size, extent)

    @contextlib.contextmanager
    def _blocks(self, whole: _Range, size: int) -> Iterator[_Range]:
        if whole.fits(size):
            yield whole
            return
        with self.body.loop(0, whole.size, whole.max_size - 1, size) as i:
            text, is_exact = self.body.text(i), divides(size, whole.max_size) and divides(size, whole.extent)
            count = str(size if is_exact else self.body.minimum(size, f"{whole.size} - {text}"))
            yield _Range(whole.start + i, count, size, whole.extent, text, f"{text} + {size} >= {whole.size}")

    def _each(self, part: _Range, width: int = 1) -> Iterator[tuple[Index, Index]]:
        """Loop over `part` in vectors of `width`. Yields the offset in it and the position on the axis."""
        if is_one(part.extent):
            yield Index(), Index()
            return
        extent = part.extent if part.start.is_multiple_of(width) else Dim.named("ragged", part.extent)
        # A block of a split may be shorter than a vector, whatever the extent.
        block = part.max_size if len(part.start.terms) <= 1 else 1
        for _, offset in self.body.overlapping_vector_loop(Index(), part.size, extent, width, block):
            if part.start == Index():
                yield offset, offset
            else:
                first, lanes = part.start + offset.first_lane, offset.width
                step = lanes if first.is_multiple_of(lanes) else 1
                yield offset, self.body.named(first, part.extent - lanes, step) + Index.lanes(lanes)

    def _each_k(self, runs: _Range, run: _Range, width: int = 1) -> Iterator[tuple[Index, Index, Index]]:
        """Loop over a block of K. Yields the offset in the block, the run, and the position in the run."""
        for run_offset, r in self._each(runs):
            for offset, k in self._each(run, width):
                yield run_offset * self.run_length + offset, r, k

    def _each_panel(self) -> Iterator[Index]:
        """Loop over the block's columns, in panels as wide as the register tile."""
        block_n, thread_n = self.tiling.block_n, self.tiling.thread_n
        with self.body.loop(0, self.columns.size, block_n - thread_n, thread_n) as j:
            yield j

    def _first_column(self, j: Index, n: int) -> Index:
        thread_n = self.tiling.thread_n
        return self.body.named(self.columns.start + j, round_up(n, thread_n) - thread_n, thread_n)

    def _offset(self, x: Value, position: Index) -> Index | None:
        """Return the offset of `x` in its buffer, if it has one that needs no conversion."""
        found = self.body.address(x, position)
        return found[1] if found and found[0].dtype == self.out.dtype else None

    def _pointer(self, x: Value, position: Index) -> Memory:
        found = self.body.address(x, position)
        assert found
        return self.body.pointer_at(self.body.memory(found[0]), found[1])

    def _choose_packing(self) -> None:
        """Set each operand's stride along k, which is None if the kernel packs it, and `max_block_k`."""
        m, tiling = self.m, self.tiling
        row, r, k = (Index.variable(x, n - 1) for x, n in zip(("row", "run", "k"), self.a.shape[1:]))
        in_a = self._offset(self.a, self.in_a(row, r, k))
        if (stride := in_a.stride("k") if in_a else None) is None:  # It is packed in its order in memory.
            self.a_k_major = is_one(m) or not are_consecutive(self.a, Index(), Index(self.runs * self.run))
        else:
            self.a_k_major = nominal(abs(stride)) <= MAX_STRIDE
        self.a_stride = stride if self.a_k_major else None
        self.b_stride, self.b_vectors = self._strides_in_b(r, k)
        if self.b_stride and nominal(abs(self.b_stride)) > MAX_STRIDE and nominal(m) > 2 * tiling.thread_m:
            self.b_stride = None
        block_k = tiling.block_k if self.a_k_major and self.b_stride is not None else tiling.block_k // 2
        if self.a_stride is not None and self.b_stride is not None:  # No copy needs room in the cache.
            block_k *= 2
        self.max_block_k = tiling.block_k if tiling.is_block_k_fixed else block_k

    def _strides_in_b(self, r: Index, k: Index) -> tuple[int | None, list[int]]:
        """Return b's stride along k and the offsets of a register tile's vectors, if those are constant.

        The vectors are not adjacent where b was packed for a narrower tile.
        """
        n, width, thread_n = self.b.shape[3], self.tiling.width, self.tiling.thread_n
        if not divides(thread_n, n):
            return None, []
        first, starts = Index.variable("panel", n // thread_n - 1) * thread_n, range(0, thread_n, width)
        whole = self._offset(self.b, self.in_b(r, k, first + Index.lanes(thread_n)))
        if whole and whole.lane_stride == 1:
            return whole.stride("k"), list(starts)
        first += Index.lanes(width)
        found = [x for v in starts if (x := self._offset(self.b, self.in_b(r, k, first + v)))]
        if not found or found[0].lane_stride != 1 or any(x.terms != found[0].terms for x in found):
            return None, []
        return found[0].stride("k"), [(x - found[0]).constant for x in found]

    def write(self) -> LaunchConfig:
        body, tiling, element, most = self.body, self.tiling, ctype(self.out.dtype), self.max_block_k
        # A block of K is `run_length` terms of each of `count` runs.
        self.run_length, count = most, 1
        if not isinstance(self.run, Dim):
            self.run_length = _even_part(self.run, most, 1 if self.run <= most else 16)
            count = min(max(most // self.run, 1), nominal(self.runs))
        self.block_k = count * self.run_length
        # With a single block of K, no partial sum outlives its strip.
        is_single = self.own_runs.fits(count) and self.own_run.fits(self.run_length)
        rows = tiling.thread_m if is_single else tiling.block_m
        self.sums = body.array(element, rows * tiling.block_n, "sums")
        if self.a_stride is None:
            self.packed_a = body.array(element, (tiling.block_m + tiling.width) * self.block_k, "packed_a")
        if self.b_stride is None:
            self.packed_b = body.array(element, self.block_k * tiling.block_n, "packed_b")

        with self._blocks(self.own_runs, count) as runs, self._blocks(self.own_run, self.run_length) as run:
            if self.a_stride is None:
                self._pack_a(runs, run)
            if self.b_stride is None:
                self._pack_b(runs, run)
            with body.loop(0, self.rows.size, tiling.block_m - tiling.thread_m, tiling.thread_m) as i:
                self._strip(i, runs, run)
        return self.launch_config()

    def _strip(self, i: Index, runs: _Range, run: _Range) -> None:
        """Sum a strip over one block of K. After the last block, run the epilogue on its rows."""
        body, tiling = self.body, self.tiling
        blocked = [axis for axis in (runs, run) if axis.is_later]
        top, is_last = i * tiling.block_n if blocked else Index(), [axis.is_last for axis in blocked]
        from_registers = not blocked and self._unrolls_epilogue()
        for j in self._each_panel():
            left = self._first_column(j, self.n)
            with body.when(*is_last):
                self._prefetch(self.in_out(self.rows.start + i, left))
            tile = self._register_tile(i, j, left, runs, run)
            if from_registers:
                self._finish_tile(i, left, tile)
            else:
                self._save_tile(tile, top + j, " | ".join(axis.is_later for axis in blocked))
        if from_registers:
            return
        count = f"min({tiling.thread_m}, {self.rows.size} - {body.text(i)})"
        with body.when(*is_last), body.loop(0, count, tiling.thread_m - 1) as r:
            row = Index() if is_one(self.m) else body.named(self.rows.start + i + r, self.m - 1)
            start = top + r * tiling.block_n
            if self.bit_packing:
                return self.finish_words(row, *self.columns[:2], tiling.width, self.sums, start)
            for j, column in self._each(self.columns, tiling.width):
                self.finish(row, column, body.fetch(self.sums, start + j, self.out.dtype))

    def _unrolls_epilogue(self) -> bool:
        """Say whether the epilogue runs straight on the accumulators, which pays if K is small."""
        matters = nominal(self.out.size) >= MANY_RESULTS and nominal(self.runs * self.run) <= SMALL_K
        is_simple = (
            has_short_epilogue(self.group) and not self.bit_packing and divides(self.tiling.thread_n, self.n)
        )
        return matters and is_simple

    def _finish_tile(self, i: Index, left: Index, tile: list[list[Expr]]) -> None:
        body, width = self.body, self.tiling.width
        with contextlib.ExitStack() as guards:
            for r, accumulators in enumerate(tile):
                if r and not divides(len(tile), self.m):
                    guards.enter_context(body.when(f"{body.text(i + r)} < {self.rows.size}"))
                for v, total in enumerate(accumulators):
                    self.finish(self.rows.start + i + r, left + v * width + Index.lanes(width), total)

    def _prefetch(self, corner: Index) -> None:
        """Prefetch what the epilogue will read and write for one register tile, while that is summed."""
        body, tiling, first = self.body, self.tiling, self.body.let(self.body.text(corner))
        with body.loop(0, tiling.thread_m, tiling.thread_m - 1) as r:
            for x, column in itertools.product(
                self.epilogue_buffers(), range(0, tiling.thread_n, CACHE_LINE)
            ):
                body.line(f"PREFETCH({body.memory(x).pointer} + {first} + {body.text(r * self.n + column)});")

    def _in_packed_a(self, i: Index, k: Index) -> Index:
        return i * self.block_k + k if self.a_k_major else k * (self.tiling.block_m + self.tiling.width) + i

    def _pack_a(self, runs: _Range, run: _Range) -> None:
        body, tiling, rows, block_k = self.body, self.tiling, self.rows, self.block_k
        if self.a_k_major:
            loops = ((row, at) for row in self._each(rows) for at in self._each_k(runs, run, tiling.width))
        else:
            loops = ((row, at) for at in self._each_k(runs, run) for row in self._each(rows, tiling.width))
        for (i, row), (offset, r, k) in loops:
            x = self.element(self.a, self.in_a(row, r, k))
            body.write(self.packed_a, self._in_packed_a(i, offset), x)
        if not divides(tiling.thread_m, rows.extent):  # Fill the last register tile with rows of zeros.
            end = f"({rows.size} + {tiling.thread_m - 1}) / {tiling.thread_m} * {tiling.thread_m}"
            with body.loop(rows.size, end, tiling.block_m) as i, body.loop(0, block_k, block_k) as k:
                body.write(self.packed_a, self._in_packed_a(i, k), 0)

    def _pack_b(self, runs: _Range, run: _Range) -> None:
        """Copy a block of b into the layout [panel][k][thread_n], reading it in its order in memory."""
        body, width, thread_n, n = self.body, self.tiling.width, self.tiling.thread_n, self.b.shape[3]
        if are_consecutive(self.b, Index(), Index(1)):
            loops = ((j, at) for at in self._each_k(runs, run) for j in self._each_panel())
        elif are_consecutive(self.b, Index(), Index(n)) and nominal(run.extent) >= 4 * SQUARE:
            return self._pack_transposed_b(runs, run)
        else:
            loops = ((j, at) for j in self._each_panel() for at in self._each_k(runs, run))
        lanes, is_ragged = Index.lanes(width), not divides(thread_n, n)
        for j, (offset, r, k) in loops:
            left, start = self._first_column(j, n), offset * thread_n + j * self.block_k
            rest = body.let(f"{body.text(n)} - {body.text(left)}")
            with body.when(is_ragged and f"{rest} >= {thread_n}"):
                for v in range(0, thread_n, width):
                    position = self.in_b(r, k, body.named(left + v, n - width, width) + lanes)
                    body.write(self.packed_b, start + v + lanes, self.element(self.b, position))
            if is_ragged:
                with body.block("else"):
                    for v in range(0, thread_n, width):
                        body.write(self.packed_b, start + v + lanes, literal(0, self.out.dtype, width))
                    for c, column in self._each(_Range(left, rest.text, thread_n, n), width):
                        body.write(self.packed_b, start + c, self.element(self.b, self.in_b(r, k, column)))

    def _pack_transposed_b(self, runs: _Range, run: _Range) -> None:
        """Pack a b whose contiguous axis is K, by transposing squares. The last column repeats beyond N."""
        body, thread_n, side = self.body, self.tiling.thread_n, min(self.tiling.width, SQUARE)
        for j in self._each_panel():
            with body.loop(0, thread_n, thread_n - side, side) as v:
                first = body.text(self.columns.start + j + v)
                columns = [body.clamp(f"{first} + {c}", self.b.shape[3] - 1) for c in range(side)]
                for offset, r, k in self._each_k(runs, run, side):
                    square = [self.element(self.b, self.in_b(r, k, column)) for column in columns]
                    corner = j * self.block_k + offset.first_lane * thread_n + v + Index.lanes(side)
                    rows = body.transposed(square) if k.width > 1 else [body.packed(square)]
                    for nth, row in enumerate(rows):
                        body.write(self.packed_b, corner + nth * thread_n, row)

    def _register_tile(self, i: Index, j: Index, left: Index, runs: _Range, run: _Range) -> list[list[Expr]]:
        """The micro-kernel: sum one register tile over one block of K, and return its accumulators."""
        body, dtype, m, (*_, thread_m, thread_n, width, _) = self.body, self.out.dtype, self.m, self.tiling
        bounded = body.named if divides(thread_m, m) else body.clamp
        rows = [bounded(self.rows.start + i + n, m - 1) for n in range(thread_m) if self.a_stride is not None]
        zeros = [literal(0, dtype, width)] * (thread_n // width)
        tile = [list(map(body.mutable, zeros)) for _ in range(thread_m)]
        first = body.named(run.start, run.extent - 1) if run.start.terms else run.start
        for run_offset, r in self._each(runs):
            start, a_stride, b_stride = run_offset * self.run_length, self.a_stride, self.b_stride
            if a_stride is None:
                block = body.pointer_at(self.packed_a, self._in_packed_a(i, start))
                a = [(block, self._in_packed_a(Index(n), Index())) for n in range(thread_m)]
                a_stride = self._in_packed_a(Index(), Index(1)).constant
            else:
                a = [(self._pointer(self.a, self.in_a(row, r, first)), Index()) for row in rows]
            if b_stride is None:
                b = body.pointer_at(self.packed_b, j * self.block_k + start * thread_n)
                b_stride, vectors = thread_n, list(range(0, thread_n, width))
            else:
                b, vectors = self._pointer(self.b, self.in_b(r, first, left)), self.b_vectors
            body.line("#pragma unroll 4")
            with body.loop(0, run.size, self.run_length - 1) as k:
                ys = [body.fetch(b, k * b_stride + v + Index.lanes(width), dtype) for v in vectors]
                for (memory, offset), accumulators in zip(a, tile):
                    x = body.fetch(memory, offset + k * a_stride, dtype)
                    for total, y in zip(accumulators, ys):
                        body.accumulate(total, x, y)
        return tile

    def _save_tile(self, tile: list[list[Expr]], corner: Index, is_later: str) -> None:
        """Write a register tile to the partial sums. If the C condition `is_later` holds, add it to them."""
        body, block_n, width = self.body, self.tiling.block_n, self.tiling.width
        offsets = {
            total: corner + (row * block_n + v * width) + Index.lanes(width)
            for row, accumulators in enumerate(tile)
            for v, total in enumerate(accumulators)
        }
        if is_later:
            with body.when(is_later):
                for total, offset in offsets.items():
                    body.accumulate(total, body.read(self.sums, offset))
        for total, offset in offsets.items():
            body.write(self.sums, offset, total)


SKELETON = GemmSkeleton(schedule, lambda body, _: _Writer(body).write(), CHOICES, alternatives=alternatives)
