"""Matmuls on CPUs that read b once, in its stored format, with no packed copy of it.

They serve up to `FEW_ROWS` rows, which are memory-bound, and more rows if b is quantized or a copy of it
would cost too much time or memory. Products of int8 use the CPU's dot products, on words of four terms.

Tile     A work-item owns `block_m` x `block_n` results, which stay in a private array until the epilogue.
N-major  K is cut into slabs of `depth` rows, which end where a quantization group does, and a slab into
         panels as wide as the register tile. A few rows of a use each vector of b as it is decoded. For more,
         the panel is decoded into the L1 cache, and each strip of `thread_m` rows reads it there. Meanwhile
         the next slab is prefetched. A group's scale is applied to the tile's sums.
K-major  Vectors run along K, and their lanes are added up at the end. The columns of a tile lie far apart,
         so that each is a sequential stream that the next tile continues.
Edges    The last panel is moved back to end at N. Rows and columns beyond the ends repeat the last ones.
         Along K, a vector that is incomplete or that crosses a group is summed one term at a time.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal
from keras_gpubackend.codegen.views import viewed
from keras_gpubackend.ir import Dim, Value, dtypes, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.gemm import matvec
from keras_gpubackend.skeletons.gemm.common import node_of, round_up, widened
from keras_gpubackend.skeletons.gemm.matvec import FEW_ROWS
from keras_gpubackend.skeletons.gemm.weights import (
    WORD,
    Layout,
    Weights,
    has_words,
    largest_source,
    load_words,
    reduce_lanes,
    transposed_bytes,
)
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton

from . import byte_dots

MIN_PARALLEL_WORK = 2**16  # Fewer multiply-adds end before a second core wakes.
SHORT_ROWS = 32
MAX_BLOCK_M, MAX_BLOCK_N = 132, 2048
MAX_RESULTS = 2**16  # So many partial sums stay in the L2 cache.
CACHE_LINE = 64
CACHED_BYTES = 2**15  # A larger matrix is prefetched.
BYTES_AHEAD, COLUMNS_AHEAD = 1024, 8  # How far a K-major kernel prefetches weights, and their scales.
GROUP = 32  # The usual sizes of quantization groups are multiples of this.

Tile = list[list[Expr]]  # A vector for each row and each part of the columns.


def lower(build: Lowering, a: Value, b: Value, *, layout: Layout) -> Value | None:
    (batch, m, k), n = a.shape, b.shape[2]
    has_few_rows, has_bytes = matvec.has_rows(a, FEW_ROWS), a.dtype == "int8"
    # A GEMM packs b: once if that is invariant, and otherwise at each run, which a short prompt cannot repay.
    is_short = matvec.has_rows(a, SHORT_ROWS) and not viewed(b).node and not isinstance(k, Dim)
    spares_copy = not layout.k_major and (build.has_large_weights if b in build.invariant else is_short)
    if not (has_few_rows or has_bytes or layout.is_quantized or spares_copy):
        return None
    chunk = 0
    if layout.k_major:
        a = matvec.in_decoding_order(build, a if has_bytes else build.widened(a), layout)
    elif isinstance(n, Dim):
        return None
    elif has_few_rows and nominal(batch * m * k * n) >= MIN_PARALLEL_WORK:
        # Split-K gives each core whole rows of b, which are contiguous.
        cores = ceil_div(build.target.profile.compute_units, nominal(batch) * ceil_div(n, MAX_BLOCK_N))
        chunk = matvec.chunk_for(nominal(k), min(cores, matvec.FEW_SPLITS), GROUP)
    if has_bytes:
        a = build.stored(a)
    elif layout.k_major or not has_few_rows:
        a = matvec.materialized(build, a)
    return build("matvec", a, b, chunk=chunk, layout=layout)


class _Writer:
    """What the kernels for both layouts share. `i` and `j` are offsets in the work-item's block."""

    width: int  # The lanes in a vector.
    terms: int  # The terms in a lane: four if it is a word of int8, and otherwise one.

    def __init__(self, body: Body) -> None:
        self.body, node = body, node_of(body)
        (self.a, self.b), [self.out] = node.inputs, node.outputs
        self.layout, self.chunk, self.dtype = node.params["layout"], node.params["chunk"], self.out.dtype
        (self.splits, self.batches, self.m, self.n), self.k = self.out.shape, self.a.shape[2]
        self.has_few_rows = matvec.has_rows(self.a, FEW_ROWS)
        self.registers = 16 if body.target.profile.vector_width == 8 else 32  # AVX2 has 16.
        stored = largest_source(self.b, [], body)[0]
        self.bits = 8 * nominal(stored.nbytes) // nominal(stored.size) // self.layout.packed  # Of one weight.
        self.prefetches = body.is_loaded(stored) and nominal(stored.nbytes) > CACHED_BYTES

    def choose_terms(self, k: Index, column: Index) -> None:
        """Use words if both operands have them, b at every position like this one."""
        fits = self.width in byte_dots.WIDTHS and has_words(self.body, self.a, self.b, k, column, self.width)
        self.terms = WORD if fits else 1
        if fits:
            self.body.helpers[byte_dots.definitions(self.width)] = None

    def strip_height(self, most: int) -> int:
        """Return `thread_m`, so that few rows of the last strip are wasted."""
        if isinstance(self.m, Dim) or self.m <= most:
            return most if isinstance(self.m, Dim) else self.m
        return min(range(most, most // 2, -1), key=lambda rows: ceil_div(self.m, rows) * (rows + 0.5))

    def set_block(self, thread_m: int, thread_n: int, most_m: int, most_n: int) -> None:
        """Cut the results into even blocks, as many for each core, and take this work-item's."""
        body, m, n = self.body, self.m, nominal(self.n)
        matrices, cores = nominal(self.splits * self.batches), body.target.profile.compute_units
        cores = cores if nominal(self.a.size) * n >= MIN_PARALLEL_WORK else 1

        def blocks(rows: int) -> tuple[int, int, int]:
            """Return the busiest core's work and the size of a block. Decoding b costs about four rows."""
            rows = round_up(rows, thread_m)
            others, tiles_n = (
                matrices * ceil_div(nominal(m), rows),
                ceil_div(n, min(most_n, MAX_RESULTS // rows)),
            )
            columns = round_up(ceil_div(n, round_up(tiles_n, ceil_div(cores, others))), thread_n)
            return ceil_div(others * ceil_div(n, columns), cores) * (rows + 4) * columns, rows, columns

        parts = [1] if self.has_few_rows or isinstance(m, Dim) else [1, 2]
        most_m, self.thread_m = most_m if isinstance(m, Dim) else min(most_m, m), thread_m
        _, self.max_block_m, self.block_n = min(blocks(ceil_div(most_m, count)) for count in parts)
        tiles_n, tiles_m = ceil_div(self.n, self.block_n), ceil_div(m, self.max_block_m)
        block_m = round_up(ceil_div(m, tiles_m), thread_m)
        items = self.splits * self.batches * tiles_n * tiles_m
        self.config = LaunchConfig("matvec", items, 2 * self.a.size * self.n)
        rest, tile_m = divmod(body.global_id(items), tiles_m)
        self.matrix, tile_n = divmod(rest, tiles_n)
        self.split, batch = divmod(self.matrix, self.batches) if self.chunk else (Index(), self.matrix)
        self.weights = Weights(body, self.b, self.layout, batch, self.dtype)
        self.top, self.left = tile_m * block_m, tile_n * self.block_n
        self.rows = (
            m if self.has_few_rows else body.minimum(block_m, f"{body.text(m)} - {body.text(self.top)}")
        )
        self.right = body.minimum(self.left + self.block_n, self.n)

    @contextlib.contextmanager
    def each_strip(self) -> Iterator[Index]:
        if self.max_block_m == self.thread_m:
            yield Index()
            return
        with self.body.loop(0, self.rows, self.max_block_m - self.thread_m, self.thread_m) as i:
            yield i

    def row(self, i: Index) -> Index:
        is_inside = self.has_few_rows and self.m == self.max_block_m
        return i if is_inside else self.body.clamp(self.top + i, self.m - 1)

    def load_a(self, row: Index, k: Index, width: int, terms: int = 1) -> Expr:
        """Read `width` lanes of `terms` each from `k` on, unless `k` has lanes of its own."""
        body, position = self.body, flatten([self.weights.batch, row, k], self.a.shape)
        if terms == 1:
            return body.splat(widened(body, body.value(self.a, position), self.dtype), width)
        return body.let(f"biased_x{self.width}({load_words(body, self.a, position, width)})", "int32", width)

    def zeros(self, count: int, width: int = 0) -> list[Expr]:
        return [self.body.mutable(literal(0, self.dtype, width or self.width)) for _ in range(count)]

    def multiply_add(self, tile: Tile, a: Iterable[Expr], b: list[Expr]) -> None:
        """`a` is loaded row by row, or the compiler would keep all of it in registers and spill the tile."""
        for totals, x in zip(tile, a):
            for total, y in zip(totals, b):
                if self.terms > 1 and y.width > 1:
                    self.body.assign(
                        total, f"add_dots_x{y.width}({total}, {self.body.splat(x, y.width)}, {y})"
                    )
                else:
                    self.body.accumulate(total, x, y)

    def add_excess(self, excess: list[Expr], b: list[Expr]) -> None:
        """Sum what the bias of a's words adds to the results; see `byte_dots`."""
        for total, y in zip(excess, b):
            self.body.assign(total, f"add_excess_x{y.width}({total}, {y})")

    def prefetch(self, k: Index, column: Index, offset: object) -> None:
        """Prefetch what lies `offset` bytes after this element of b. That may be beyond its end."""
        stored, [at], _ = largest_source(self.b, [self.weights.position(k, column)], self.body)
        self._prefetch(stored, at, offset)

    def prefetch_parameters(self, k: Index, column: Index, count: int) -> None:
        """Prefetch the scales and zero points of `count` columns, if those are adjacent."""
        for stored, at in self.weights.parameters(k, column) if self.prefetches else ():
            for offset in range(0, count * dtypes.NUMPY[stored.dtype].itemsize, CACHE_LINE):
                self._prefetch(stored, at, offset)

    def _prefetch(self, stored: Value, at: Index, offset: object) -> None:
        body = self.body
        address = f"{body.memory(stored).pointer} + {body.text(at)}"
        body.line(f"PREFETCH((__global const char *)({address}) + {body.text(offset)});")

    def finish(self, i: Index, results: Memory, start: Index) -> None:
        """Run the epilogue on one row of the block, which lies in `results` from `start` on."""
        body = self.body
        first = (self.matrix * self.m + self.row(i)) * self.n
        for column in body.vector_loop(self.left, self.right, self.n, self.width):
            body.computed[self.out] = body.fetch(results, start + column - self.left, self.dtype)
            body.store_outputs(body.group.members, first + column)


class _Slab(NamedTuple):
    """`depth` rows of b, or words of rows, from `first` on."""

    first: Index
    depth: Expr


class _NMajor(_Writer):
    """`sums` holds each panel's vectors as they are in the register tile, so its columns may be permuted."""

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        n, is_small = self.n, self.registers == 16
        has_pairs = is_small and not matvec.has_rows(self.a, 2) and self.a.dtype != "int8"
        self.vectors = max(2, self.layout.packed) if has_pairs else 4
        self.width = min(body.target.profile.vector_width, 1 << (n // self.vectors).bit_length() - 1)
        self.thread_n = self.vectors * self.width
        self.step_n = math.gcd(n, self.thread_n)
        self.choose_terms(
            Index.variable("k", self.k - 1), Index.variable("n", n - self.thread_n, self.step_n)
        )
        most = 2 if is_small and self.vectors == 4 else 6
        self.set_block(self.strip_height(most), self.thread_n, MAX_BLOCK_M, MAX_BLOCK_N)
        # Decoding needs registers too, beside the tile's.
        decodes = self.layout.is_quantized or self.terms > 1
        self.is_staged = not matvec.has_rows(self.a, most * 2 // 3 if decodes else most)
        # Each slab loads its scales and updates `sums`, but the next one must fit in the cache beside it.
        rows = 32 if self.layout.is_quantized or self.is_staged else 4 if matvec.has_rows(self.a, 1) else 8
        rows = rows if matvec.has_rows(self.a, SHORT_ROWS) else 64
        self.depth = rows if self.terms == 1 else rows // 2

    def write(self) -> None:
        body, element, size = self.body, ctype(self.dtype), self.max_block_m * self.block_n
        self.sums = body.array(element, size, "sums")
        self.slab_of_a = body.array(element, self.max_block_m * self.depth, "slab_of_a")
        if self.is_staged:
            self.panel = body.array(element, self.depth * self.thread_n, "panel")
        used = f"({self.rows} + {self.thread_m - 1}) / {self.thread_m} * {self.thread_m}"
        for offset in body.vector_loop(Index(), f"{used} * {self.block_n}", size, self.width):
            body.write(self.sums, offset, literal(0, self.dtype, self.width))
        start = self.split * self.chunk
        stop = body.minimum(start + self.chunk, self.k) if self.chunk else body.text(self.k)
        next_k = body.mutable(Expr(body.text(start), "int32"))
        with body.block(f"while ({next_k} < {stop})"):
            first = body.named(next_k, self.k - self.terms, self.terms)
            slab = _Slab(first, self._depth(first, stop))
            body.accumulate(next_k, slab.depth, self.terms)
            with body.loop(0, used, self.max_block_m - 1) as i:
                self._copy_a(i, slab)
            for j, column in self._each_panel():
                self._multiply_panel(slab, j, column)
        line = body.array(element, self.thread_n + self.block_n, "line")
        with body.loop(0, self.rows, self.max_block_m - 1) as i:
            for j, column in self._each_panel():
                self._unpermute(i * self.block_n + j, line, column - self.left + self.thread_n)
            self.finish(i, line, Index(self.thread_n))

    def _each_panel(self) -> Iterator[tuple[Index, Index]]:
        """Loop over the block's panels. Yields each one's offset in `sums`, and its first column."""
        body, thread_n = self.body, self.thread_n
        with body.loop(0, f"{self.right} - {body.text(self.left)}", self.block_n - thread_n, thread_n) as j:
            yield j, self._first_column(j)

    def _first_column(self, j: Index) -> Index:
        """The index counts in `step_n`, so that dividing it among the values of a byte costs nothing."""
        unit = self.step_n
        return (
            self.body.clamp(f"{self.body.text(self.left + j)} / {unit}", (self.n - self.thread_n) // unit)
            * unit
        )

    def _depth(self, first: Index, stop: object) -> Expr:
        """Return the depth of the slab that starts at `first`. It ends where a quantization group does."""
        body, width = self.body, self.width
        most = body.minimum(self.depth, f"({stop} - {body.text(first)}) / {self.terms}")
        if not self.weights.tables:
            return most
        same = body.mutable(literal(0, "int32"))
        for step in (width, 1):
            with body.block(f"for (; {same} < {most}; {same} += {step})"):
                start = body.named(f"{body.text(first)} + {same}", self.k - 1)
                with body.when(self.weights.is_mixed(first, start, step, width)):
                    body.line("break;")
        return body.minimum(same, most)

    def _copy_a(self, i: Index, slab: _Slab) -> None:
        body, terms, row = self.body, self.terms, self.row(i)

        def copy(at: Index) -> None:
            k = body.named(slab.first + at.first_lane * terms, self.k - at.width * terms, terms)
            x = self.load_a(row, k + Index.lanes(at.width) if terms == 1 else k, at.width, terms)
            body.write(self.slab_of_a, i * self.depth + at, x)

        if self.depth < self.width:
            with body.loop(0, slab.depth, self.depth - 1) as at:
                return copy(at)
        for at in body.vector_loop(Index(), slab.depth, Dim.named("ragged", self.depth), self.width):
            copy(at)

    def _multiply_panel(self, slab: _Slab, j: Index, column: Index) -> None:
        body, terms, thread_n = self.body, self.terms, self.thread_n
        columns, lanes = self.layout.parts(column, self.width, self.vectors), self._lanes()
        excess = self.zeros(self.vectors if terms > 1 else 0)

        self.prefetch_parameters(body.clamp(slab.first + self.depth, self.k - 1), column, thread_n)

        def decode(step: Index) -> list[Expr]:
            k = body.named(slab.first + step * terms, self.k - terms, terms)
            if terms == 1:
                return [self.weights.load(k, at, slab.first, scaled=False) for at in columns]
            positions = (self.weights.position(k + r, column) for r in range(WORD))
            b = transposed_bytes(body, [load_words(body, self.b, at, self.width) for at in positions])
            self.add_excess(excess, b)
            return b

        if self.is_staged:
            with body.loop(0, slab.depth, self.depth - 1) as step:
                for at, y in zip(lanes, decode(step)):
                    body.write(self.panel, step * thread_n + at, y)
        scales = [self.weights.scale(at, slab.first) for at in columns]
        with self.each_strip() as i:
            tile = [self.zeros(self.vectors) for _ in range(self.thread_m)]
            strip, lines = body.pointer_at(self.slab_of_a, i * self.depth), self._lines(i)
            body.line("#pragma unroll 2")
            with body.loop(0, slab.depth, self.depth - 1) as step:
                if self.is_staged:
                    b = [body.fetch(self.panel, step * thread_n + at, self.dtype) for at in lanes]
                else:
                    b = decode(step)
                a = (body.fetch(strip, step + r * self.depth, self.dtype) for r in range(self.thread_m))
                self.multiply_add(tile, a, b)
                for row, line in lines if self.prefetches else ():
                    self.prefetch(
                        slab.first, self.left, self._ahead(j, step * terms + row) + line * CACHE_LINE
                    )
            for r, totals in enumerate(tile):
                for v, total in enumerate(totals):
                    term = f"{total} * {scales[v]}" if scales[v] else total
                    term = f"{total} - {excess[v]}" if excess else term
                    at = (i + r) * self.block_n + j + lanes[v]
                    body.write(self.sums, at, f"{body.read(self.sums, at)} + {term}")

    def _ahead(self, j: Index, row: Index) -> Index:
        """Return what to prefetch at this row of the panel `j`, in bytes from the start of the slab.

        A slab of whole rows is contiguous, and memory is fastest if it is asked for in order.
        """
        rows, row_bytes = self.depth * self.terms, self.n * self.bits // 8
        panel, panel_bytes = j // self.thread_n, self.thread_n * self.bits // 8
        if self.block_n >= self.n:
            return (panel * rows + row) * panel_bytes + rows * row_bytes
        return (row + rows) * row_bytes + panel * panel_bytes

    def _lanes(self) -> list[Index]:
        return [Index.lanes(self.width) + v * self.width for v in range(self.vectors)]

    def _lines(self, i: Index) -> list[tuple[Index, Index]]:
        """Return the row and the cache line of each prefetch in a step. The strips divide them up."""
        per_row = ceil_div(self.thread_n * self.bits, 8 * CACHE_LINE)
        count, strips = self.terms * per_row, ceil_div(nominal(self.m), self.thread_m)
        each = ceil_div(count, strips)
        first = self.body.clamp(i // self.thread_m * each, count - each) if each < count else Index()
        return [divmod(first + line, per_row) for line in range(each)]

    def _unpermute(self, offset: Index, line: Memory, start: Index) -> None:
        """Copy a panel's row from `sums` to `line`, in the order of the columns."""
        body, width, ways = self.body, self.width, max(self.terms, self.layout.packed)
        vectors = [body.fetch(self.sums, offset + at, self.dtype) for at in self._lanes()]
        for v, at in enumerate(self._lanes()):
            parts = vectors[v - v % ways :]
            places = (divmod(v % ways * width + lane, ways) for lane in range(width))
            ordered = body.vector(ctype(self.dtype), [body.lane(parts[part], lane) for lane, part in places])
            body.write(line, start + at, ordered if ways > 1 else vectors[v])


class _KMajor(_Writer):
    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self.width, per_lane = (
            body.target.profile.vector_width,
            WORD if self.a.dtype == "int8" else self.layout.packed,
        )
        if (
            self.width > 4
            and not divides(self.width * per_lane, self.k)
            and divides(self.width * per_lane // 2, self.k)
        ):
            self.width //= 2
        size = self.width * WORD
        self.choose_terms(Index.variable("k", self.k - size, size), Index.variable("n", self.n - 1))
        self.block_k = self.width * max(self.terms, self.layout.packed)
        thread_m = self.strip_height(self.registers // 8)
        self.thread_n = 4 if self.registers == 32 or thread_m == 1 else 3
        self.set_block(
            thread_m, self.thread_n * self.width, 2 * FEW_ROWS, MAX_BLOCK_N // 2 if self.has_few_rows else 256
        )

    def write(self) -> None:
        body = self.body
        results = body.array(ctype(self.dtype), self.max_block_m * self.block_n, "results")
        self.run_ends = self._find_runs() if self.weights.tables and not isinstance(self.k, Dim) else None
        spacing = body.let(f"({self.right} - {body.text(self.left)} + {self.thread_n - 1}) / {self.thread_n}")
        with body.loop(0, spacing, self.block_n // self.thread_n - 1) as j:
            offsets = [
                body.named(f"{body.text(j)} + {c} * {spacing}", self.block_n - 1)
                for c in range(self.thread_n)
            ]
            columns = [body.clamp(self.left + offset, self.n - 1) for offset in offsets]
            for column in columns:
                self.prefetch_parameters(Index(), body.clamp(column + COLUMNS_AHEAD, self.n - 1), 1)
            with self.each_strip() as i:
                for r, totals in enumerate(
                    self._dot_products([self.row(i + r) for r in range(self.thread_m)], columns)
                ):
                    for offset, total in zip(offsets, totals):
                        body.write(results, (i + r) * self.block_n + offset, total)
        with body.loop(0, self.rows, self.max_block_m - 1) as i:
            self.finish(i, results, i * self.block_n)

    def _find_runs(self) -> Memory:
        """For each whole block of k, note where its run of blocks ends, or its own start if it is mixed."""
        body, size, blocks = self.body, self.block_k, self.k // self.block_k
        ends = body.array("int", blocks + 1, "ends")
        body.write(ends, Index(blocks), blocks * size)
        with body.loop(0, blocks, blocks - 1) as back:
            block = body.named(f"{blocks - 1} - {body.text(back)}", blocks - 1)
            first = block * size
            is_last, is_mixed = (
                self.weights.is_mixed(first, *x, self.width) for x in ((first + size, 1), (first, size))
            )
            end = f"{is_last} ? {body.text(first + size)} : {body.read(ends, block + 1)}"
            body.write(ends, block, f"{is_mixed} ? {body.text(first)} : {end}")
        return ends

    def _dot_products(self, rows: list[Index], columns: list[Index]) -> list[list[str]]:
        body, k, size, weights = self.body, self.k, self.block_k, self.weights
        vectors = [self.zeros(len(columns)) for _ in rows]
        excess, is_ragged = self.zeros(len(columns) if self.terms > 1 else 0), not divides(size, k)
        scalars = [self.zeros(len(columns), 1) for _ in rows]

        def add_vectors(start: object, stop: object, first: Index | None) -> None:
            scales = [weights.scale(column, first) for column in columns] if first and len(rows) == 1 else []
            tile = [self.zeros(len(columns))] if any(scales) else vectors
            with body.loop(f"{body.text(start)} / {size}", f"{stop} / {size}", k // size - 1) as block:
                at = block * size
                if self.terms > 1:
                    b = [
                        load_words(body, self.b, weights.position(at, column), self.width)
                        for column in columns
                    ]
                    self.add_excess(excess, b)
                    self.multiply_add(vectors, (self.load_a(row, at, self.width, WORD) for row in rows), b)
                for part in self.layout.parts(at, self.width, self.layout.packed) if self.terms == 1 else ():
                    b = [weights.load(part, column, first or part, tile is vectors) for column in columns]
                    self.multiply_add(tile, (self.load_a(row, part, self.width) for row in rows), b)
                for column in columns if self.prefetches else ():
                    self.prefetch(at, column, BYTES_AHEAD)
            for total, own, scale in zip(vectors[0], tile[0], filter(None, scales)):
                body.accumulate(total, own, scale)

        def add_scalars(start: object, stop: object) -> None:
            with body.loop(start, stop, k - 1) as at:
                b = [weights.load(at, column, at) for column in columns]
                self.multiply_add(scalars, [self.load_a(row, at, 1) for row in rows], b)

        if self.run_ends:
            next_k = body.mutable(literal(0, "int32"))
            with body.block(f"while ({next_k} < {k})"):
                first = body.named(next_k, k - 1, size)
                end = body.fetch(self.run_ends, first // size, "int32")
                add_vectors(first, end, first)
                body.assign(next_k, end)
                with body.when(f"{end} == {body.text(first)}"):
                    body.assign(next_k, body.minimum(first + size, k))
                    add_scalars(first, next_k)
        else:
            whole = body.let(f"{body.text(k)} & -{size}")
            add_vectors(0, whole, None)
            if is_ragged:
                add_scalars(whole, k)
        for totals in vectors if excess else ():
            for total, own in zip(totals, excess):
                body.accumulate(total, f"-{own}")
        return [
            [f"{reduce_lanes(body, x, '+')} + {y}" for x, y in zip(*pair)] for pair in zip(vectors, scalars)
        ]


def emit(body: Body, group: Group) -> LaunchConfig:
    writer = (_KMajor if node_of(body).params["layout"].k_major else _NMajor)(body)
    writer.write()
    return writer.config


SKELETON = Skeleton(emit, lower)
