"""The matrix product for CPUs: out[m, n] = sum over k of a[m, k] * b[k, n].

Layouts  Only the operands' index functions know strides, so a convolution and both its gradients are this
         kernel too. An operand that suits the inner loop is read where it lies. Any other (transposed,
         narrow, far apart) is staged in private memory, a block at a time.
Tile     A work-item owns `height` x `span` results. It sums them `depth` elements at a time, in register
         tiles of `rows` x `vectors` vectors. A strip of tiles goes across the span; when its sums are whole,
         the fused maps run along its rows, while those are still in the nearest cache.
Edges    A tile's rows beyond M repeat the last row or are zeros; so do its columns beyond N. Neither is
         stored.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal, splat
from keras_gpubackend.codegen.views import are_neighbours
from keras_gpubackend.ir import Dim, Shape, Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, divides, is_one
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.skeletons.gemm.common import Contraction, rounded
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

NEAR = 64  # Elements. Rows further apart than this crowd into a few sets of the cache.
LINE = 16  # The floats in a line of the cache.
SQUARE = 8  # The side of what is transposed in registers.
SHORT_SUM, MANY_RESULTS = 128, 2**15
CHOICES = {
    "vectors": (1, 2, 3, 4),
    "tallest": (48, 132, 264),
    "widest": (64, 128, 256, 512),
    "depth": (128, 256, 512),
    "split": (256, 512, 1024, 2048),
}
# What a long run tries, in this order: the rank of a register tile, `tallest` and `widest`.
ALTERNATIVES = ((0, 264, 256), (1, 264, 256), (0, 48, 256), (0, 264, 64), (2, 264, 256), (0, 132, 512))


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    thread_m: int
    thread_n: int
    width: int
    is_depth_fixed: bool = False  # Else a block is half or twice as deep, by what is staged.

    @property
    def vectors(self) -> int:
        return self.thread_n // self.width


def schedule(
    profile: DeviceProfile,
    product: GemmProblem,
    vectors: int = 0,
    tallest: int = 264,
    widest: int = 256,
    depth: int = 256,
    split: int = 1024,
) -> GemmSchedule:
    """By default a block of each operand and the sums fit a second-level cache together.

    `split` is the length of the parts of a long sum that different work-items take.
    """
    batch, m, runs, run, n = map(nominal, product[:5])
    k, cores = runs * run, profile.compute_units
    width = profile.vector_width
    while width > 4 and width >= 2 * n:
        width //= 2
    tiles = _register_tiles(profile, product, width)
    rows, vectors = next((r, v) for r, v in tiles if (v == vectors if vectors else v <= 4 or r == 1))
    panel = vectors * width
    # Over many rows staging costs little, so a packed copy is not worth the memory of large weights.
    is_tall = m > 3 * tallest
    packs = (
        not is_tall or batch > 1 or k * n <= 2**18
        if product.invariant
        else is_tall and k * n * batch <= 2**22
    )
    chunk = 0
    if k > 2048 and batch * m * n <= 2**17 and not product.invariant:  # A kernel's gradient: few, long sums.
        chunk = max(split // run, 1) if runs > 1 else split
        chunk //= 2 if k < 2 * cores * split else 1
    matrices = batch * (ceil_div(runs if runs > 1 else run, chunk) if chunk else 1)
    block = _block(product, cores, matrices, rows, panel, packs, tallest, widest)
    return GemmSchedule(Tiling(*block, depth, rows, panel, width), chunk, panel * packs)


def alternatives(body: Body) -> list[Tiling]:
    """Return other register tiles and blocks of results. The blocks of the sum, which decide bits, stay."""
    writer, profile = _Writer(body, body.group), body.target.profile
    own, depth, (splits, batch, m, n) = writer.tiling, writer.choose_staging(), writer.out.shape
    runs, run = writer.a.shape[2:]
    product = GemmProblem(batch, m, runs, run, n, writer.format, invariant=False, transposed=False)
    best_rows: dict[int, int] = {}
    for rows, vectors in _register_tiles(profile, product, own.width):
        if vectors <= 4 or rows == 1:
            best_rows.setdefault(vectors, rows)
    tiles = [(rows, vectors) for vectors, rows in best_rows.items()]
    found = []
    for rank, tallest, widest in ALTERNATIVES:
        rows, vectors = tiles[rank]
        is_packed = writer.b_step == own.thread_n and divides(vectors * own.width, writer.b.shape[3])
        sizes = profile.compute_units, nominal(splits * batch), rows, vectors * own.width
        height, span = _block(product, *sizes, is_packed, tallest, widest)
        if not writer.packs or span % WORD_BITS == 0:
            found.append(
                Tiling(height, span, depth, rows, vectors * own.width, own.width, is_depth_fixed=True)
            )
    return found


def _block(
    product: GemmProblem,
    cores: int,
    matrices: int,
    rows: int,
    panel: int,
    packs: bool,
    tallest: int,
    widest: int,
) -> tuple[int, int]:
    """Return the height and the span of a work-item's results."""
    batch, m, runs, run, n = map(nominal, product[:5])
    # Staging b pays only over many rows. Otherwise the results should stay in a near cache until stored.
    k, span = runs * run, _even_part(n, widest, panel)
    height = min(max(max(k, 64) * 96 // span, 4 * rows), tallest) if packs else tallest
    busy = cores if batch * m * n * k > 2**17 else 1
    if (tiles := matrices * ceil_div(m, height)) < 2 * busy and (not packs or n >= m):
        span = _even_part(n, ceil_div(n, rounded(ceil_div(n, span) * tiles, busy) // tiles), panel)
    return rounded(height if isinstance(product.rows, Dim) else min(height, m), rows), span


def _register_tiles(profile: DeviceProfile, product: GemmProblem, width: int) -> list[tuple[int, int]]:
    """Return the rows and vectors that fit the registers, by what they waste on edges and on loads."""
    m, n = nominal(product.rows), nominal(product.columns)
    registers = 16 if profile.vector_width == 8 else 32  # AVX2 has 16; AVX-512 and NEON have 32.

    def time(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        height = m if isinstance(product.rows, Dim) else rounded(m, rows)
        # Two multiply-adds and two loads start each cycle, and a sum is free again after four or five.
        cycles = max(rows * vectors, rows + vectors, 10) + 0.3 * (rows + vectors) + 1
        cycles += (rows * vectors + vectors + 1 == registers) / 2  # With none to spare, compilers spill.
        return height / rows * ceil_div(n, vectors * width) * cycles

    tiles = [(r, v) for r in range(1, 9) for v in range(1, 9) if r * v + min(v, r * 2) + 1 <= registers]
    return sorted(tiles, key=time)


def is_light(group: Group) -> bool:
    """Say whether the fused maps are few enough to be written out for each sum in registers."""
    return group.cost <= 8 and all(x.dtype == "float32" for x in group.members)


def _even_part(n: int, most: int, unit: int) -> int:
    """Return a multiple of `unit`, about `most` or less, that cuts `n` into nearly equal parts."""
    return rounded(ceil_div(n, ceil_div(n, most)), unit)


def _balanced_height(tiling: Tiling, shape: Shape, cores: int) -> int:
    """Return the rows for each work-item that give every core an equal share. It may be an argument."""
    splits, batch, m, n = map(int, shape)
    others, parts = splits * batch * ceil_div(n, tiling.block_n), ceil_div(m, tiling.block_m)
    while others * parts % cores and others * parts < 16 * cores and m >= 2 * parts * tiling.thread_m:
        parts += 1
    tiles = ceil_div(ceil_div(m, parts), tiling.thread_m)
    return (Dim.named("tiles", tiles) if is_dynamic(*shape) else tiles) * tiling.thread_m


class _Range(NamedTuple):
    """`size` positions of an axis of `extent`, from `start`; `size` is C, and at most `most`."""

    start: Index
    size: str
    most: int
    extent: int
    # For one of several blocks: C that is not 0 after the first, and C that is not 0 in the last.
    is_later: str = ""
    is_last: str = ""

    def fits(self, size: int) -> bool:
        return not isinstance(self.most, Dim) and self.most <= size


class _Writer(Contraction):
    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        self.tiling: Tiling = group.anchor.params["tiling"]
        height = _balanced_height(
            self.tiling, group.anchor.outputs[0].shape, body.target.profile.compute_units
        )
        super().__init__(body, group, height, self.tiling.block_n)
        self.place(body.global_id(self.tiles))
        self.rows = self._part(self.down, height, self.m)
        self.columns = self._part(self.across, self.tiling.block_n, self.n)
        (runs, run), chunk = self.a.shape[2:], self.chunk
        self.runs = self._share(runs, 1) if chunk and runs != 1 else self._whole(runs)
        self.run = self._share(run, LINE) if chunk and runs == 1 else self._whole(run)

    def _whole(self, extent: int) -> _Range:
        return _Range(Index(), self.body.text(extent), extent, extent)

    def _share(self, extent: int, unit: int) -> _Range:
        """Return this work-item's part of a split sum. The parts are even, so that the cores end together."""
        units = ceil_div(int(extent), int(self.out.shape[0]) * unit)
        return self._part(
            self.split, (Dim.named("units", units) if is_dynamic(extent) else units) * unit, extent
        )

    def _part(self, number: Index, size: int, extent: int) -> _Range:
        if not is_dynamic(extent, size) and size >= extent:
            return self._whole(extent)
        start = self.body.named(number * size, extent - 1, size)
        left = f"min({self.body.text(size)}, {self.body.text(extent)} - {self.body.text(start)})"
        return _Range(
            start, self.body.text(size) if divides(size, extent) else self.body.let(left).text, size, extent
        )

    @contextlib.contextmanager
    def _blocks(self, whole: _Range, size: int) -> Iterator[_Range]:
        if whole.fits(size):
            yield whole
            return
        with self.body.loop(0, whole.size, whole.most - 1, size) as i:
            text = self.body.text(i)
            exact = divides(size, whole.most) and divides(size, whole.extent)
            count = str(size) if exact else self.body.let(f"min({size}, {whole.size} - {text})").text
            yield _Range(whole.start + i, count, size, whole.extent, text, f"{text} + {size} >= {whole.size}")

    def _each(self, part: _Range, width: int = 1) -> Iterator[tuple[Index, Index]]:
        """Loop over `part`. Yields (offset in it, position)."""
        if is_one(part.extent):
            yield Index(), Index()
            return
        aligned = part.start.is_multiple_of(width)
        extent = part.extent if aligned else Dim.named("ragged", part.extent)
        # A block of a split may be shorter than a vector, whatever the extent.
        block = part.most if len(part.start.terms) <= 1 else 1
        for _, offset in self.body.cover(Index(), part.size, extent, width, block):
            if part.start == Index():
                yield offset, offset
            else:
                first, lanes = part.start + offset.first_lane, offset.width
                step = lanes if first.is_multiple_of(lanes) else 1
                yield offset, self.body.named(first, part.extent - lanes, step) + Index.lanes(lanes)

    def _pointer(self, x: Value, position: Index) -> Memory:
        found = self.body.address(x, position)
        assert found
        return self.body.advanced(self.body.memory(found[0]), found[1])

    def choose_staging(self) -> int:
        """Set each operand's stride along k, or None if it is staged. Return the depth of a block."""
        (_, m, runs, run), n, panel = self.a.shape, self.b.shape[3], self.tiling.thread_n
        row, r, k = (
            Index.variable("row", m - 1),
            Index.variable("run", runs - 1),
            Index.variable("k", run - 1),
        )
        in_a = self.offset(self.a, self.in_a(row, r, k))
        self.a_step = in_a.stride("k") if in_a else None
        if self.a_step is None:  # It is copied in the order in which it lies in memory.
            self.a_by_rows = is_one(m) or not are_neighbours(self.a, Index(), Index(runs * run))
        else:
            self.a_by_rows = nominal(abs(self.a_step)) <= NEAR
        if not self.a_by_rows:
            self.a_step = None
        self.b_step, self.b_gaps = self._strides_in_b(r, k) if divides(panel, n) else (None, [])
        if self.b_step and nominal(abs(self.b_step)) > NEAR and nominal(m) > 2 * self.tiling.thread_m:
            self.b_step = None
        if self.tiling.is_depth_fixed:
            return self.tiling.block_k
        depth = (
            self.tiling.block_k if self.a_by_rows and self.b_step is not None else self.tiling.block_k // 2
        )
        # If nothing is staged, no copies need room in the cache.
        return depth * 2 if self.a_step is not None and self.b_step is not None else depth

    def _strides_in_b(self, r: Index, k: Index) -> tuple[int | None, list[int]]:
        """Return b's stride along k, and how far each vector of a tile lies from the first, if those are
        fixed. The vectors are apart where b was packed for a narrower tile."""
        n, width, panel = self.b.shape[3], self.tiling.width, self.tiling.thread_n
        first = Index.variable("panel", n // panel - 1) * panel
        whole = self.offset(self.b, self.in_b(r, k, first + Index.lanes(panel)))
        if whole and whole.lane_stride == 1:
            return whole.stride("k"), list(range(0, panel, width))
        first += Index.lanes(width)
        found = [x for v in range(0, panel, width) if (x := self.offset(self.b, self.in_b(r, k, first + v)))]
        if not found or found[0].lane_stride != 1 or any(x.terms != found[0].terms for x in found):
            return None, []
        return found[0].stride("k"), [(x - found[0]).constant for x in found]

    def write(self) -> LaunchConfig:
        body, tiling, element = self.body, self.tiling, ctype(self.out.dtype)
        runs, run = self.a.shape[2:]
        depth = self.choose_staging()
        self.length = depth if isinstance(run, Dim) else _even_part(run, depth, 1 if run <= depth else 16)
        together = 1 if isinstance(run, Dim) else min(max(depth // run, 1), nominal(runs))
        self.pitch = together * self.length
        # With a single block, no sum outlives its strip.
        height = (
            tiling.thread_m if self.runs.fits(together) and self.run.fits(self.length) else tiling.block_m
        )
        self.sums = body.array(element, height * tiling.block_n, "sums")
        if self.a_step is None:
            self.left = body.array(element, (tiling.block_m + tiling.width) * self.pitch, "left")
        if self.b_step is None:
            self.right = body.array(element, self.pitch * tiling.block_n, "right")

        with self._blocks(self.runs, together) as runs_now, self._blocks(self.run, self.length) as run_now:
            if self.a_step is None:
                self._stage_left(runs_now, run_now)
            if self.b_step is None:
                self._stage_right(runs_now, run_now)
            with body.loop(0, self.rows.size, tiling.block_m - tiling.thread_m, tiling.thread_m) as i:
                self._strip(i, runs_now, run_now)
        return self.launch_config()

    def _strip(self, i: Index, runs: _Range, run: _Range) -> None:
        """Sum the tiles from row `i` over one block, and after the last block finish their rows."""
        body, tiling, panel = self.body, self.tiling, self.tiling.thread_n
        cut = [block for block in (runs, run) if block.is_later]
        top = i * tiling.block_n if cut else Index()
        if_last = f"if ({' && '.join(block.is_last for block in cut)})" if cut else ""
        at_once = not (cut or self.packs) and divides(panel, self.n) and self._is_short
        with body.loop(0, self.columns.size, tiling.block_n - panel, panel) as j:
            start = body.named(self.columns.start + j, rounded(self.n, panel) - panel, panel)
            with body.block(if_last):
                self._prefetch(self.in_out(self.rows.start + i, start))
            tile = self._tile(i, j, start, runs, run)
            if at_once:
                self._finish_tile(i, start, tile)
            else:
                self._keep(tile, top + j, " | ".join(block.is_later for block in cut))
        if at_once:
            return
        count = f"min({tiling.thread_m}, {self.rows.size} - {body.text(i)})"
        with body.block(if_last), body.loop(0, count, tiling.thread_m - 1) as r:
            row = Index() if is_one(self.m) else body.named(self.rows.start + i + r, self.m - 1)
            line = top + r * tiling.block_n
            if self.packs:
                self.finish_row(row, *self.columns[:2], tiling.width, self.sums, line)
                return
            for j, column in self._each(self.columns, tiling.width):
                self.finish(row, column, body.fetch(self.sums, line + j, self.out.dtype))

    @property
    def _is_short(self) -> bool:
        """Say whether the sums take little longer than the maps, whose text is worth repeating."""
        is_large = nominal(self.out.size) >= MANY_RESULTS
        return is_large and nominal(self.a.shape[2] * self.a.shape[3]) <= SHORT_SUM and is_light(self.group)

    def _finish_tile(self, i: Index, left: Index, tile: list[list[Expr]]) -> None:
        body, width = self.body, self.tiling.width
        with contextlib.ExitStack() as rows:
            for r, line in enumerate(tile):
                if r and not divides(len(tile), self.m):
                    rows.enter_context(body.block(f"if ({body.text(i + r)} < {self.rows.size})"))
                for v, total in enumerate(line):
                    self.finish(self.rows.start + i + r, left + v * width + Index.lanes(width), total)

    def _prefetch(self, corner: Index) -> None:
        """Have what the fused maps read and write for one tile fetched while the tile is summed."""
        body, tiling = self.body, self.tiling
        first = body.let(body.text(corner))
        with body.loop(0, tiling.thread_m, tiling.thread_m - 1) as r:
            for x, column in itertools.product(self.streams(), range(0, tiling.thread_n, LINE)):
                body.line(f"PREFETCH({body.memory(x).pointer} + {first} + {body.text(r * self.n + column)});")

    def _stage(self, array: Memory, offset: Index, x: Value, position: Index) -> None:
        self.body.write(array, offset, splat(self.element(x, position), offset.width))

    def _in_left(self, i: Index, depth: Index) -> Index:
        tiling = self.tiling
        return i * self.pitch + depth if self.a_by_rows else depth * (tiling.block_m + tiling.width) + i

    def _stage_left(self, runs: _Range, run: _Range) -> None:
        body, tiling, rows = self.body, self.tiling, self.rows

        def depths(width: int) -> Iterator[tuple[Index, Index, Index]]:
            for r, which in self._each(runs):
                for d, k in self._each(run, width):
                    yield r * self.length + d, which, k

        if self.a_by_rows:
            places = ((row, depth) for row in self._each(rows) for depth in depths(tiling.width))
        else:
            places = ((row, depth) for depth in depths(1) for row in self._each(rows, tiling.width))
        for (i, row), (depth, which, k) in places:
            self._stage(self.left, self._in_left(i, depth), self.a, self.in_a(row, which, k))
        if not divides(tiling.thread_m, rows.extent):
            end = f"({rows.size} + {tiling.thread_m - 1}) / {tiling.thread_m} * {tiling.thread_m}"
            with body.loop(rows.size, end, tiling.block_m) as i, body.loop(0, self.pitch, self.pitch) as d:
                body.write(self.left, self._in_left(i, d), 0)

    def _stage_right(self, runs: _Range, run: _Range) -> None:
        """Copy a block of b into panels, in the order in which it lies in memory."""
        body, width, panel, n = self.body, self.tiling.width, self.tiling.thread_n, self.b.shape[3]

        def lines() -> Iterator[tuple[Index, Index, Index]]:
            for r, which in self._each(runs):
                for d, k in self._each(run):
                    yield (r * self.length + d) * panel, which, k

        def panels() -> Iterator[Index]:
            with body.loop(0, self.columns.size, self.tiling.block_n - panel, panel) as j:
                yield j

        if are_neighbours(self.b, Index(), Index(1)):
            places = ((j, line) for line in lines() for j in panels())
        elif are_neighbours(self.b, Index(), Index(n)) and nominal(run.extent) >= 4 * SQUARE:
            self._transpose_right(runs, run)
            return
        else:
            places = ((j, line) for j in panels() for line in lines())
        for j, (line, which, k) in places:
            start, line = (
                body.named(self.columns.start + j, rounded(n, panel) - panel, panel),
                line + j * self.pitch,
            )
            left = body.let(f"{body.text(n)} - {body.text(start)}")
            with body.block("" if divides(panel, n) else f"if ({left} >= {panel})"):
                for v in range(0, panel, width):
                    column = body.named(start + v, n - width, width) + Index.lanes(width)
                    self._stage(
                        self.right, line + v + Index.lanes(width), self.b, self.in_b(which, k, column)
                    )
            if not divides(panel, n):
                with body.block("else"):
                    for v in range(0, panel, width):
                        body.write(
                            self.right, line + v + Index.lanes(width), literal(0, self.out.dtype, width)
                        )
                    for c, column in self._each(_Range(start, left.text, panel, n), width):
                        self._stage(self.right, line + c, self.b, self.in_b(which, k, column))

    def _transpose_right(self, runs: _Range, run: _Range) -> None:
        """Copy a block of a b that lies along the sum, a square at a time. The last column fills a panel."""
        body, panel, n, side = (
            self.body,
            self.tiling.thread_n,
            self.b.shape[3],
            min(self.tiling.width, SQUARE),
        )
        with (
            body.loop(0, self.columns.size, self.tiling.block_n - panel, panel) as j,
            body.loop(0, panel, panel - side, side) as v,
        ):
            first = body.text(self.columns.start + j + v)
            columns = [body.named(f"min({first} + {c}, {body.text(n - 1)})", n - 1) for c in range(side)]
            for r, which in self._each(runs):
                for d, k in self._each(run, side):
                    found = [self.element(self.b, self.in_b(which, k, column)) for column in columns]
                    corner = j * self.pitch + (r * self.length + d.first_lane) * panel + v + Index.lanes(side)
                    for nth, line in enumerate(
                        body.transposed(found) if k.width > 1 else [body.packed(found)]
                    ):
                        body.write(self.right, corner + nth * panel, line)

    def _tile(self, i: Index, j: Index, start: Index, runs: _Range, run: _Range) -> list[list[Expr]]:
        """Sum one register tile over one block."""
        body, tiling, dtype = self.body, self.tiling, self.out.dtype
        m, width, lanes = self.rows.extent, tiling.width, Index.lanes(tiling.width)
        rows = []
        for n in range(0 if self.a_step is None else tiling.thread_m):
            text = body.text(self.rows.start + i + n)
            rows.append(
                body.named(text if divides(tiling.thread_m, m) else f"min({text}, {body.text(m - 1)})", m - 1)
            )
        zero = literal(0, dtype, width)
        sums = [[body.snapshot(zero) for _ in range(tiling.vectors)] for _ in range(tiling.thread_m)]
        first = body.named(run.start, run.extent - 1) if run.start.terms else run.start
        gaps = range(0, tiling.thread_n, width) if self.b_step is None else self.b_gaps
        for r, which in self._each(runs):
            if self.a_step is None:
                block = body.advanced(self.left, self._in_left(i, r * self.length))
                left = [(block, self._in_left(Index(n), Index())) for n in range(tiling.thread_m)]
                a_step = self._in_left(Index(), Index(1)).constant
            else:
                left = [(self._pointer(self.a, self.in_a(row, which, first)), Index()) for row in rows]
                a_step = self.a_step
            if self.b_step is None:
                right, b_step = (
                    body.advanced(self.right, j * self.pitch + r * self.length * tiling.thread_n),
                    tiling.thread_n,
                )
            else:
                right, b_step = self._pointer(self.b, self.in_b(which, first, start)), self.b_step
            body.line("#pragma unroll 4")
            with body.loop(0, run.size, self.length - 1) as d:
                vectors = [body.fetch(right, d * b_step + gap + lanes, dtype) for gap in gaps]
                for (memory, offset), line in zip(left, sums):
                    x = body.fetch(memory, offset + d * a_step, dtype)
                    body.line(" ".join(f"{total} += {x} * {y};" for total, y in zip(line, vectors)))
        return sums

    def _keep(self, tile: list[list[Expr]], corner: Index, adds: str) -> None:
        """Put a tile into the sums; if `adds`, on top of those of the earlier blocks."""
        body, tiling = self.body, self.tiling
        places = [
            (total, corner + (row * tiling.block_n + v * tiling.width) + Index.lanes(tiling.width))
            for row, line in enumerate(tile)
            for v, total in enumerate(line)
        ]
        if adds:
            with body.block(f"if ({adds})"):
                for total, offset in places:
                    body.line(f"{total} += {body.read(self.sums, offset)};")
        for total, offset in places:
            body.write(self.sums, offset, total)


SKELETON = GemmSkeleton(
    schedule, lambda body, group: _Writer(body, group).write(), CHOICES, alternatives=alternatives
)
