"""The GEMM for mobile GPUs. It uses no shared memory, which there is no faster than global memory.

Layouts  b is packed into panels unless its rows already are whole vectors. a is read in vectors along its
         rows or down its columns, whichever is aligned, and is padded where that pays.
Tile     A work-item keeps `thread_m` x `thread_n` accumulators in registers, as vectors of four. Consecutive
         work-items go down `group_m` tiles and then across, so that both operands are reused from the cache.
float16  With GPUBACKEND_MATH=fast, the terms of one iteration are multiplied and summed in float16.
Edges    The last tile moves up to overlap the one above, or repeats the last row. Columns beyond N are the
         panels' zero padding. None of those results is stored, so the main loop has no bounds check.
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
from keras_gpubackend.skeletons.gemm import common
from keras_gpubackend.skeletons.gemm.common import GemmKernel, min_splits, node_of, round_up
from keras_gpubackend.target import GemmProblem, GemmSchedule, GemmSkeleton, LaunchConfig
from keras_gpubackend.target.profile import DeviceProfile

from .. import dialect
from . import arithmetic, registers
from .operands import STEP, Operand
from .registers import WIDTH

SMALL_K = 32  # Up to this K, one work-item computes all of a word's tiles sooner than a launch would start.
MANY_ROWS = 64  # From this M on, a 16-bit b is widened beforehand, if widening takes an instruction per lane.
WORTH_TWO_LOOPS = 2**17  # A b this large gets a second main loop, for a batch with fewer rows than a tile.
MAX_UNROLL = 16  # The most steps of k in one iteration, unless they are summed in float16.
MAX_HALF_TERMS = 32  # The most terms that are summed in float16.
COSTLY_EPILOGUE = 40  # An epilogue with more operations runs on scalars, to leave the registers to the tile.

# These are the largest (thread_m, thread_n) that Mesa's compilers keep in registers.
VECTOR_TILE = 4, 4
SCALAR_TILES = {"": (4, 8), SHORT_SUMS: (6, 4), BYTES: (4, 4)}

# tuning.json stores these names. They set thread_m, thread_n in vectors, group_m, and the number of
# work-items that hide a shader core's memory latency.
CHOICES = {"rows": (1, 2, 4, 8), "vectors": (1, 2, 4), "band": (1, 4, 16), "items_per_unit": (32, 128, 512)}


class Tiling(NamedTuple):
    thread_m: int
    thread_n: int
    group_m: int
    block_n: int  # If the epilogue packs bits, a work-item computes this many columns, tile after tile.

    def within(self, m: int) -> "Tiling":
        """Shrink the tiling for a matmul with few rows."""
        group_m = self.group_m if m > (self.group_m - 1) * self.thread_m else 1
        return self._replace(thread_m=min(self.thread_m, m), group_m=group_m)


def schedule(
    profile: DeviceProfile,
    problem: GemmProblem,
    rows: int = 0,
    vectors: int = 0,
    band: int = 4,
    items_per_unit: int = 128,
) -> GemmSchedule:
    batch, m, runs, run, n = map(nominal, problem[:5])
    (thread_m, thread_n), k = _largest_tile(profile, problem.dtype), runs * run
    thread_m = rows or thread_m
    thread_n = vectors * WIDTH or (thread_n if n > 32 or round_up(n, WIDTH) % thread_n == 0 else WIDTH)
    tiles_m, saturating = batch * ceil_div(m, thread_m), profile.compute_units * items_per_unit
    block_n = WORD_BITS if tiles_m * ceil_div(n, WORD_BITS) >= saturating or k <= SMALL_K else thread_n
    chunk = _chunk(problem, min(saturating // (tiles_m * ceil_div(n, thread_n)), k // 128))
    packs = not divides(thread_n, problem.columns) or (problem.transposed and (problem.invariant or m > 16))
    may_be_few = problem.invariant and factors(problem.rows)[0] == 1  # Then the weights' bytes count most.
    widens_slowly = registers.is_scalar(profile) and problem.dtype in NARROW_FLOATS
    packs |= widens_slowly and m >= MANY_ROWS and not may_be_few
    return GemmSchedule(Tiling(thread_m, thread_n, band, block_n).within(m), chunk, thread_n * packs)


def _chunk(problem: GemmProblem, splits: int) -> int:
    """Return the `chunk` for about so many `splits`, or for more if accuracy needs them."""
    runs, run = nominal(problem.runs), nominal(problem.run)
    longest = 2 * common.MAX_SERIAL_TERMS  # Launches are slow here, so a sum may be twice the usual length.
    if (splits := max(splits, min_splits(runs * run, 2))) > 1:
        unroll = MAX_HALF_TERMS if problem.dtype == SHORT_SUMS else MAX_UNROLL  # A split is whole iterations.
        return ceil_div(runs, splits) if problem.runs != 1 else round_up(ceil_div(run, splits), unroll)
    if problem.runs * problem.run > longest:  # The actual K is long, and accuracy is worth a build.
        return longest if problem.runs == 1 else ceil_div(longest, run)
    return 0


def alternatives(body: Body) -> list[Tiling]:
    """Return the default tiling and its neighbours. All of them add each result's terms in the same order."""
    (a, b), params = node_of(body).inputs, node_of(body).params
    own, (m, n) = params["tiling"], _largest_tile(body.target.profile, params["format"])
    tiles = [(m, n), (2 * m, n), (m, 2 * n), (m // 2, n), (m, WIDTH)]
    if params["format"] == SHORT_SUMS:  # The tile then decides which terms are summed in float16.
        tiles = [own[:2]]
    tiles = [tile for tile in tiles if divides(tile[1], b.shape[3])]  # No tile may read beyond b.
    shapes = [(*tile, 4) for tile in tiles] + [(*tile, group_m) for tile in tiles[:1] for group_m in (16, 1)]
    return [Tiling(*shape, own.block_n).within(nominal(a.shape[1])) for shape in shapes]


def _largest_tile(profile: DeviceProfile, format: str) -> tuple[int, int]:
    return SCALAR_TILES.get(format, SCALAR_TILES[""]) if registers.is_scalar(profile) else VECTOR_TILE


class Rows(NamedTuple):
    """The `size` rows of a tile, from `first` on. Those before `top` belong to the tile above."""

    top: Index
    first: Index
    size: int
    are_strided: bool  # They have a constant stride in a's memory, so one pointer serves them all.

    def indices(self, body: Body, m: int) -> list[Index]:
        if self.are_strided:
            return [self.first + Index.lanes(self.size)]
        rows = [self.top + r for r in range(self.size)]
        return rows if divides(self.size, m) else [body.clamp(row, m - 1) for row in rows]

    def guards(self, body: Body, r: Index, m: int) -> list[str]:
        """Return the conditions under which the tile stores its row `r`."""
        if divides(self.size, m):
            return []
        may_overrun = not self.are_strided or self.may_exceed(m)
        bounds = [(">=", self.top)] * self.are_strided + [("<", m)] * may_overrun
        return [f"{body.text(self.first + r)} {relation} {body.text(bound)}" for relation, bound in bounds]

    def may_exceed(self, m: int) -> bool:
        """Say whether a dynamic M may have too few rows for the one pointer to serve."""
        return self.are_strided and factors(m)[0] < self.size


def _has_strided_rows(body: Body, thread_m: int) -> bool:
    a, n = node_of(body).inputs[0], node_of(body).params["columns"]
    m, k = a.shape[1], a.shape[2] * a.shape[3]
    at = [Index.variable(f"axis{axis}", size - 1) for axis, size in enumerate(a.shape)]
    step = thread_m if divides(thread_m, m) else 1
    at[1] = Index.variable("top", m - thread_m, step) + Index.lanes(thread_m)
    found = body.address(a, flatten(at, a.shape))
    has_rows = factors(m)[0] >= thread_m or nominal(k * n) >= WORTH_TWO_LOOPS
    return has_rows and found is not None and found[1].lane_stride is not None


def emit(body: Body, group: Group) -> LaunchConfig:
    thread_m, thread_n, group_m, block_n = node_of(body).params["tiling"]
    block_n = block_n if any(x.primitive.reduces for x in group.members) else thread_n
    if not (are_strided := _has_strided_rows(body, thread_m)):
        thread_m -= thread_m // 3  # A pointer for each row takes as many registers as these rows would.
    gemm = GemmKernel(body, thread_m * group_m, block_n)
    number, within = divmod(body.global_id(gemm.tiles * group_m), group_m)
    gemm.set_tile(number)
    m, n, tile_m = gemm.m, gemm.n, gemm.tile_m * group_m + within
    top = first = body.named(tile_m * thread_m, round_up(m, thread_m) - thread_m, thread_m)
    if group_m > 1 and not divides(thread_m * group_m, m):
        body.line(f"if ({body.text(top)} >= {body.text(m)}) return;")
    if are_strided and not divides(thread_m, m):
        first = body.named(f"max(min({body.text(top)}, {body.text(m - thread_m)}), 0)", m - thread_m)
    rows = Rows(top, first, thread_m, are_strided)
    left = body.named(gemm.tile_n * block_n, round_up(n, block_n) - block_n, block_n)
    if not gemm.bit_packing:
        _tile(gemm, rows, left)
    else:
        words = [body.mutable(literal(0, "uint32")) for _ in range(thread_m)]
        with registers.loop(body, 0, block_n, block_n - thread_n, thread_n) as j:
            _tile(gemm, rows, left + j, words)
        for r, word in registers.each_accumulator(body, group, words):
            with body.when(*rows.guards(body, r, m)):
                gemm.finish_word(body.named(first + r, m - 1), left, word)
    return gemm.launch_config()._replace(items=gemm.tiles * group_m)


def _tile(gemm: GemmKernel, rows: Rows, left: Index, words: Sequence[Expr] = ()) -> None:
    """Sum one tile and run its epilogue. If that packs bits, each row's are added to its entry of `words`."""
    body, m, n, thread_n = gemm.body, gemm.m, gemm.n, gemm.tiling.thread_n
    columns, vectors = left + Index.lanes(thread_n), thread_n // WIDTH
    accumulators = [body.mutable(literal(0, gemm.out.dtype, WIDTH)) for _ in range(rows.size * vectors)]
    if gemm.format == BYTES:
        body.helpers.update(dict.fromkeys([dialect.BYTE_DOT, arithmetic.BYTE_DOTS]))
    # Of two main loops, one runs zero times. As two branches they would take more registers.
    if enough := f"{body.text(m)} >= {rows.size}" if rows.may_exceed(m) else "":
        few = Rows(Index(), Index(), rows.size - 1, are_strided=False)
        _main_loop(gemm, few, columns, accumulators, f"!({enough})", is_rare=True)
    _main_loop(gemm, rows, columns, accumulators, enough, is_rare=False)

    is_costly = gemm.group.cost > COSTLY_EPILOGUE and registers.is_scalar(body.target.profile)
    in_vectors = divides(WIDTH, n) and (bool(words) or not is_costly)
    for number, total in registers.each_accumulator(body, gemm.group, accumulators):
        r, v = divmod(number, vectors)
        for lane, result in [(Index(), total)] if in_vectors else registers.each_lane(body, total):
            column, guards = left + v * WIDTH + lane, rows.guards(body, r, m)
            with body.when(*guards, not divides(thread_n, n) and f"{body.text(column)} < {body.text(n)}"):
                column = body.named(column, n - result.width, result.width) + Index.lanes(result.width)
                bits = gemm.finish(body.named(rows.first + r, m - 1), column, result)
                for i, word in enumerate(words):
                    with body.when(f"{body.text(r)} == {i}"):
                        body.accumulate(word, " + ".join(body.lane(bits, lane) for lane in range(WIDTH)))


def _main_loop(
    gemm: GemmKernel, rows: Rows, columns: Index, accumulators: list[Expr], condition: str, is_rare: bool
) -> None:
    """Add this split's terms to `accumulators`, if `condition` holds. A loop that `is_rare` is kept short."""
    body, vectors, step = gemm.body, columns.width // WIDTH, Index.variable(STEP, gemm.run - 1)
    for run, start, stop in _runs(gemm, condition):
        a = Operand(gemm, gemm.a, [gemm.in_a(row, run, step) for row in rows.indices(body, gemm.m)], start)
        b = Operand(gemm, gemm.b, [gemm.in_b(run, step, columns)], start)
        in_halves = gemm.format == SHORT_SUMS and not is_rare and bool(a.cursors and b.stride_mn)
        most = min(_unroll(a, in_halves), WIDTH) if is_rare else _unroll(a, in_halves)
        for k, unroll in registers.turns(body, start, stop, gemm.run, most):
            totals = _half_accumulators(body, len(accumulators)) if in_halves else accumulators
            for ahead in registers.unrolled_steps(body, gemm.group, k, unroll):
                for v, r in itertools.product(range(vectors), range(rows.size)):
                    if in_halves:
                        y, x = b.stored(v * WIDTH, WIDTH, ahead, unroll), a.stored(r, 1, ahead, unroll)
                        body.line(f"HALF_TERM({totals[r * vectors + v]}, {x}, {y});")
                    else:
                        y, x = b.value(v * WIDTH, WIDTH, k, ahead, unroll), a.value(r, 1, k, ahead, unroll)
                        gemm.multiply_add(totals[r * vectors + v], x, y)
            for total, half in zip(accumulators, totals) if in_halves else ():
                body.accumulate(total, f"WIDENED({half})")
            for cursor in a.cursors + b.cursors:
                cursor.advance(unroll)


def _unroll(a: Operand, in_halves: bool) -> int:
    """Return the steps of k in one iteration: enough to use a's whole vectors and to pay for the pointers."""
    is_scalar = registers.is_scalar(a.gemm.body.target.profile)
    if not a.is_aligned:
        return 2 if is_scalar else 1
    if in_halves:
        return MAX_HALF_TERMS if is_scalar else 2 * WIDTH
    if is_one(a.stride_mn):  # Read down its columns, a needs one vector at a time however long the iteration.
        return 2 * WIDTH if is_scalar else MAX_UNROLL
    has_room = is_scalar and a.gemm.b.dtype not in NARROW_FLOATS
    return 2 * WIDTH if has_room and len(a.cursors) > 1 else WIDTH


def _half_accumulators(body: Body, count: int) -> list[Expr]:
    for name in ("from_float16", "to_float16"):
        body.define(defined_as(name, body.dialect.instructions[name]))
    body.helpers[arithmetic.HALF_SUMS] = None
    totals = [Expr(body.name("mut"), "float16", WIDTH) for _ in range(count)]  # `mutable` has no halves.
    body.line(f"halves {', '.join(f'{total} = (halves)(0)' for total in totals)};")
    return totals


def _runs(gemm: GemmKernel, condition: str) -> Iterator[tuple[Index, Index, object]]:
    """Loop over this split's runs. Yields each with the start and the stop of k within it."""
    body, start = gemm.body, gemm.split * gemm.chunk
    stop: object = gemm.run if gemm.runs == 1 else gemm.runs
    if gemm.chunk:
        stop = body.minimum(start + gemm.chunk, stop)
    if condition:
        stop = body.let(f"{condition} ? {body.text(stop)} : 0")
    if gemm.runs == 1:
        yield Index(), start, stop
    else:
        with registers.loop(body, start, stop, gemm.runs - 1) as run:
            yield run, Index(), gemm.run


SKELETON = GemmSkeleton(schedule, emit, CHOICES, alignment=WIDTH, alternatives=alternatives)
