"""The matrix product for embedded GPUs, whose local memory is no faster than the rest.

Layouts  Only the operands' index functions know strides, so convolutions are this kernel too. b is packed
         into panels unless its rows already are whole vectors. a is read in vectors along its rows or down
         its columns, whichever way they are aligned, and is padded where that pays.
Tile     A work-item keeps `rows` x `vectors` vectors of four sums in registers. Neighbours go down a `band`
         of such tiles and then across, so a group reuses both operands from the cache.
Halves   Under GPUBACKEND_MATH=fast the terms of one turn of the loop are multiplied and summed in float16.
Edges    The last tile steps back over the one above, or repeats the last row. Columns beyond N are the
         panels' zeros. None of those is stored, so the main loop has no condition.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.functions import NARROW_FLOATS, defined_as
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import nominal
from keras_gpubackend.ir.dim import ceil_div, divides, factors, is_one
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.ir.primitives.lowered import BYTES, SHORT_SUMS
from keras_gpubackend.skeletons.gemm.common import Contraction, chunk_for, rounded
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

from . import arithmetic, registers
from .operands import STEP, Operand
from .registers import WIDTH

ITEMS_PER_UNIT = 128  # That hide a shader core's memory latency.
SHORT_SUM = 32  # A word's tiles of this depth, even one after another, should end sooner than a launch would.
MANY_ROWS = 64  # From here on, b's halves are converted once, if that takes an instruction for each lane.
WORTH_TWO_LOOPS = 2**17  # Elements of b, for a second loop in case a batch has fewer rows than a tile.
LONGEST_TURN = 16  # Steps, but for sums in halves.
COSTLY_FINISH = 40  # Fused maps of more operations take one result at a time beside a wide tile.
HALF_TERMS = 32  # The most that are added up in float16.

# Tiles, as rows and vectors: the largest that Mesa's compilers keep in registers.
VECTOR_TILE = 4, 1
SCALAR_TILES = {"": (4, 2), SHORT_SUMS: (6, 1), BYTES: (4, 1)}

CHOICES = {"rows": (1, 2, 4, 8), "vectors": (1, 2, 4), "band": (1, 4, 16), "items_per_unit": (32, 128, 512)}


class Tiling(NamedTuple):
    thread_m: int
    thread_n: int
    group_m: int
    block_n: int  # The columns that a work-item may take, a tile after another, if it packs its results.


def schedule(
    profile: DeviceProfile,
    product: GemmProblem,
    rows: int = 0,
    vectors: int = 0,
    band: int = 4,
    items_per_unit: int = ITEMS_PER_UNIT,
) -> GemmSchedule:
    batch, m, runs, run, n = map(nominal, product[:5])
    is_scalar, (height, width) = registers.is_scalar(profile), _largest_tile(profile, product.dtype)
    rows, vectors = rows or height, vectors or (width if n > 32 or ceil_div(n, WIDTH) % width == 0 else 1)
    panel, words = vectors * WIDTH, batch * ceil_div(m, rows) * ceil_div(n, WORD_BITS)
    span = WORD_BITS if words >= profile.compute_units * items_per_unit or runs * run <= SHORT_SUM else panel
    tiling = _within(m, Tiling(rows, panel, band, span))
    items = batch * ceil_div(m, tiling.thread_m) * ceil_div(n, panel)
    splits = min(profile.compute_units * items_per_unit // items, runs * run // 128)
    packs = not divides(panel, product.columns) or (product.transposed and (product.invariant or m > 16))
    may_be_few = product.invariant and factors(product.rows)[0] == 1  # Then the weights' bytes count most.
    packs |= is_scalar and product.dtype in NARROW_FLOATS and m >= MANY_ROWS and not may_be_few
    unit = HALF_TERMS if product.dtype == SHORT_SUMS else LONGEST_TURN  # A split starts with a whole turn.
    chunk = chunk_for(product, splits, unit, 2)  # Launches are dear, so a sum may be twice the usual length.
    return GemmSchedule(tiling, chunk, panel if packs else 0)


def alternatives(body: Body) -> list[Tiling]:
    """Return the usual tile and its neighbours. Each result's terms are added in order, whatever the tile."""
    assert body.group.anchor
    (a, b), params = body.group.anchor.inputs, body.group.anchor.params
    own, (rows, vectors) = params["tiling"], _largest_tile(body.target.profile, params["format"])
    tiles = [(rows, vectors), (2 * rows, vectors), (rows, 2 * vectors), (rows // 2, vectors), (rows, 1)]
    if params["format"] == SHORT_SUMS:  # There the tile decides which terms are added up in float16.
        tiles = [(own.thread_m, own.thread_n // WIDTH)]
    tiles = [(r, v) for r, v in tiles if divides(v * WIDTH, b.shape[3])]  # No tile may read beyond b.
    shapes = [(*tile, 4) for tile in tiles] + [(*tile, band) for tile in tiles[:1] for band in (16, 1)]
    return [_within(nominal(a.shape[1]), Tiling(r, v * WIDTH, band, own.block_n)) for r, v, band in shapes]


def _largest_tile(profile: DeviceProfile, format: str) -> tuple[int, int]:
    return SCALAR_TILES.get(format, SCALAR_TILES[""]) if registers.is_scalar(profile) else VECTOR_TILE


def _within(m: int, tiling: Tiling) -> Tiling:
    """Cut a tiling down for a product with few rows."""
    rows, _, band, _ = tiling
    return tiling._replace(thread_m=min(rows, m), group_m=band if m > (band - 1) * rows else 1)


class Rows(NamedTuple):
    """The `height` rows of a tile, from `first` on. Those before `top` belong to the tile above."""

    top: Index
    first: Index
    height: int
    are_even: bool  # Evenly spaced in a's memory, so one pointer serves them all.

    @staticmethod
    def fitting(product: Contraction, most: int) -> tuple[int, bool]:
        """Return the rows in a tile, and whether they are even. Pointers for each take a row's registers."""
        (batch, m, runs, run), is_whole = product.a.shape, divides(most, product.m)
        at = [Index.variable(f"axis{axis}", n - 1) for axis, n in enumerate((batch, m, runs, run))]
        at[1] = Index.variable("top", m - most, most if is_whole else 1) + Index.lanes(most)
        found = product.body.address(product.a, flatten(at, product.a.shape))
        has_rows = factors(m)[0] >= most or nominal(runs * run * product.n) >= WORTH_TWO_LOOPS
        if has_rows and found and found[1].lane_stride is not None:
            return most, True
        return most - most // 3, False

    def lines(self, body: Body, m: int) -> list[Index]:
        if self.are_even:
            return [self.first + Index.lanes(self.height)]
        rows = [self.top + r for r in range(self.height)]
        if divides(self.height, m):
            return rows
        return [body.named(f"min({body.text(row)}, {body.text(m - 1)})", m - 1) for row in rows]

    def tests(self, body: Body, r: Index, m: int) -> list[str]:
        """Return the conditions under which the tile stores its row `r`."""
        if divides(self.height, m):
            return []
        bounds = [(">=", self.top)] * self.are_even + [("<", m)] * (not self.are_even or self.may_be_few(m))
        return [f"{body.text(self.first + r)} {relation} {body.text(bound)}" for relation, bound in bounds]

    def may_be_few(self, m: int) -> bool:
        return self.are_even and factors(m)[0] < self.height


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    height, thread_n, band, span = group.anchor.params["tiling"]
    vectors = thread_n // WIDTH
    span = span if any(x.primitive.reduces for x in group.members) else vectors * WIDTH
    height, are_even = Rows.fitting(Contraction(body, group, height, span), height)
    product = Contraction(body, group, height * band, span)
    tile_of_band, within = divmod(body.global_id(product.tiles * band), band)
    product.place(tile_of_band)
    m, n, panel = product.m, product.n, vectors * WIDTH
    top = first = body.named((product.down * band + within) * height, rounded(m, height) - height, height)
    if band > 1 and not divides(height * band, m):
        body.line(f"if ({body.text(top)} >= {body.text(m)}) return;")
    if are_even and not divides(height, m):
        first = body.named(f"max(min({body.text(top)}, {body.text(m - height)}), 0)", m - height)
    rows = Rows(top, first, height, are_even)
    left = body.named(product.across * span, rounded(n, span) - span, span)
    if not product.packs:
        _finish(product, rows, left, _sums(product, rows, left, vectors))
    else:
        words = [body.snapshot(literal(0, "uint32")) for _ in range(height)]
        with registers.loop(body, 0, span, span - panel, panel) as j:
            _finish(product, rows, left + j, _sums(product, rows, left + j, vectors), words)
        for r, word in registers.each_sum(body, group, words):
            with registers.only_if(body, rows.tests(body, r, m)):
                product.finish_word(body.named(first + r, m - 1), left, word)
    return product.launch_config()._replace(items=product.tiles * band)


def _sums(product: Contraction, rows: Rows, left: Index, vectors: int) -> list[Expr]:
    """Return a tile's vectors of sums, row by row."""
    body, columns = product.body, left + Index.lanes(vectors * WIDTH)
    sums = [body.snapshot(literal(0, product.out.dtype, WIDTH)) for _ in range(rows.height * vectors)]
    if product.format == BYTES:
        body.helpers[arithmetic.BYTE_DOTS] = None
    if rows.may_be_few(product.m):  # One of two loops runs. As two branches they would take more registers.
        enough = f"{body.text(product.m)} >= {rows.height}"
        _add_terms(
            product, Rows(Index(), Index(), rows.height - 1, False), columns, sums, f"!({enough})", True
        )
        _add_terms(product, rows, columns, sums, enough)
    else:
        _add_terms(product, rows, columns, sums)
    return sums


def _add_terms(
    product: Contraction,
    rows: Rows,
    columns: Index,
    sums: list[Expr],
    condition: str = "",
    is_spare: bool = False,
) -> None:
    """A spare loop is seldom the one that runs, so it is kept short."""
    body, vectors = product.body, columns.width // WIDTH
    for run, start, stop in _runs(product, condition):
        step = Index.variable(STEP, product.a.shape[3] - 1)
        a = Operand(product, product.a, [product.in_a(row, run, step) for row in rows.lines(body, product.m)])
        b = Operand(product, product.b, [product.in_b(run, step, columns)])
        in_halves = (
            product.format == SHORT_SUMS and not is_spare and a.is_even and b.is_even and b.across != 0
        )
        a.open(start)
        b.open(start)
        most = min(_depth(a, in_halves), WIDTH) if is_spare else _depth(a, in_halves)
        for k, depth in registers.turns(body, start, stop, product.a.shape[3], most):
            totals = _short_sums(body, len(sums)) if in_halves else sums
            for ahead in registers.in_stretches(body, product.group, k, depth):
                for v, r in itertools.product(range(vectors), range(rows.height)):
                    total = totals[r * vectors + v]
                    if in_halves:
                        y, x = b.stored(v * WIDTH, WIDTH, ahead, depth), a.stored(r, 1, ahead, depth)
                        body.line(f"HALF_TERM({total}, {x}, {y});")
                    else:
                        y, x = b.value(v * WIDTH, WIDTH, k, ahead, depth), a.value(r, 1, k, ahead, depth)
                        body.line(product.add(total, x, y))
            if in_halves:
                body.line(" ".join(f"{total} += WIDENED({part});" for total, part in zip(sums, totals)))
            for cursor in a.cursors + b.cursors:
                cursor.advance(depth)


def _depth(a: Operand, in_halves: bool) -> int:
    """Return the steps in a turn of the main loop: enough to use a's vectors, and to pay for the pointers."""
    is_scalar = registers.is_scalar(a.product.body.target.profile)
    if not a.is_aligned:
        return 2 if is_scalar else 1
    if in_halves:
        return HALF_TERMS if is_scalar else 2 * WIDTH
    if is_one(a.across):  # Down its columns a needs one vector at a time, however long the turn.
        return 2 * WIDTH if is_scalar else LONGEST_TURN
    has_room = is_scalar and a.product.b.dtype not in NARROW_FLOATS
    return 2 * WIDTH if has_room and len(a.cursors) > 1 else WIDTH


def _short_sums(body: Body, count: int) -> list[Expr]:
    for name in ("from_float16", "to_float16"):
        body.helpers[body.dialect.function + defined_as(name, body.dialect.instructions[name])] = None
    body.helpers[arithmetic.HALF_SUMS] = None
    sums = [Expr(body.name(), "float16", WIDTH) for _ in range(count)]
    body.line(f"halves {', '.join(f'{total} = (halves)(0)' for total in sums)};")
    return sums


def _runs(product: Contraction, condition: str) -> Iterator[tuple[Index, Index, object]]:
    """Loop over this split's runs. Yields the run, and the start and the end of its part of that."""
    body, (runs, run) = product.body, product.a.shape[2:]
    start = product.split * product.chunk
    stop: object = run if runs == 1 else runs
    if product.chunk:
        stop = body.let(f"min({body.text(start + product.chunk)}, {body.text(stop)})")
    if condition:
        stop = body.let(f"{condition} ? {body.text(stop)} : 0")
    if runs == 1:
        yield Index(), start, stop
    else:
        with registers.loop(body, start, stop, runs - 1) as which:
            yield which, Index(), run


def _finish(
    product: Contraction, rows: Rows, left: Index, sums: list[Expr], words: Sequence[Expr] = ()
) -> None:
    """Run the fused maps on a tile. If its results are packed, add each row's bits to its word."""
    body, m, n, vectors = product.body, product.m, product.n, len(sums) // rows.height
    is_costly = product.group.cost > COSTLY_FINISH and registers.is_scalar(body.target.profile)
    in_vectors = divides(WIDTH, n) and (bool(words) or not is_costly)
    for number, total in registers.each_sum(body, product.group, sums):
        r, v = divmod(number, vectors)
        for lane, result in [(Index(), total)] if in_vectors else registers.each_lane(body, total):
            column, tests = left + v * WIDTH + lane, rows.tests(body, r, m)
            if not divides(vectors * WIDTH, n):
                tests.append(f"{body.text(column)} < {body.text(n)}")
            with registers.only_if(body, tests):
                place = body.named(column, n - result.width, result.width) + Index.lanes(result.width)
                terms = product.finish(body.named(rows.first + r, m - 1), place, result)
                for i, word in enumerate(words):
                    bits = " + ".join(body.lane(terms, lane) for lane in range(WIDTH))
                    body.line(f"if ({body.text(r)} == {i}) {word} += {bits};")


SKELETON = GemmSkeleton(schedule, emit, CHOICES, alignment=WIDTH, alternatives=alternatives)
