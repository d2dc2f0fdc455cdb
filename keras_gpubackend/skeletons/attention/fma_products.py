"""The products inside attention's kernels, by multiply-adds, for GPUs with real local memory.

Layouts  Operands are (batch, time, heads, depth), read through their index functions. A *line* is one
         position of one head. Slabs of lines come into local memory as float32, a chunk of the depth at a
         time, so that their size does not depend on the depth.
Tile     A group owns `height` lines of one side, and walks the other side `span` lines at a time. A work-item
         has a *grid* of `rows` x `columns` of that tile, and for its rows a share of the depth of each sum.
Edges    Beyond the last line and the depth, slabs hold zeros. Every work-item reaches every barrier.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.target.profile import DeviceProfile

QUAD = 4  # The floats in 128 bits. Also the padding of a slab's lines, which spreads them over the banks.
ROLLED = "#pragma unroll 2"  # Unrolled whole, a loop's reads all move to its top, and AMD's compiler spills.
ZERO = literal(0, "float32")
Grid = list[list[Expr]]


class Lines(NamedTuple):
    """The lines of one head of `x`, from `first` on."""

    x: Value
    batch: Index
    head: Index
    first: Index

    @property
    def depth(self) -> int:
        return self.x.shape[3]

    def position(self, line: Index, d: Index) -> Index:
        return flatten([self.batch, line, self.head, d], self.x.shape)


class Tiling(NamedTuple):
    height: int
    span: int
    rows: int
    columns: int

    @property
    def across(self) -> int:
        """The work-items that share a row, which are neighbours."""
        return self.span // self.columns

    @property
    def workgroup(self) -> int:
        return self.height // self.rows * self.across

    def width(self, depth: int) -> int:
        """Return how many of a work-item's sums for a row are neighbours."""
        return next((n for n in (1, 2) if depth <= n * self.across), QUAD)

    def share(self, depth: int) -> int:
        """Return the sums that a work-item keeps for one row of a result."""
        return ceil_div(depth, self.width(depth) * self.across) * self.width(depth)

    def local_bytes(self, own: Sequence[int], other: Sequence[int]) -> int:
        """Given the depths of each side's operands. At most."""
        return 4 * ((self.height + self.span) * (self.span + QUAD) + self.height * (self.across + 1))

    def room(self, profile: DeviceProfile) -> int:
        """Return the local memory that a group may have."""
        return profile.local_bytes

    def tiles(self, body: Body, own: Sequence[Lines]) -> "Tiles":
        return Tiles(body, self, own)


class Tiles:
    """A subclass may multiply in another way, and replace the methods from `allocate` on."""

    kind = "attention"

    def __init__(self, body: Body, tiling: Tiling, own: Sequence[Lines]) -> None:
        self.body, self.tiling, self.member = body, tiling, body.local_id(tiling.workgroup)
        self.y, self.x = divmod(self.member, tiling.across)
        self._partial: Memory | None = None
        self.allocate(own)

    def zeros(self, columns: int) -> Grid:
        return [[self.body.snapshot(ZERO) for _ in range(columns)] for _ in range(self.tiling.rows)]

    def over_rows(self, combine: str, values: list[Expr]) -> None:
        """Replace each of `values` by that of its whole row. There must be a barrier between two calls."""
        body, across = self.body, self.tiling.across
        if body.dialect.subgroup >= across:
            for x in values:
                for bit in range(across.bit_length() - 1):
                    other = body.dialect.shuffle.format(value=x, distance=1 << bit)
                    body.line(f"{x} = {combine.format(x, other)};")
            return
        self._partial = partial = self._partial or body.local_array(
            "float", self.tiling.height * (across + 1)
        )
        for row, x in zip(self.rows, values):
            body.write(partial, row * (across + 1) + self.x, x)
        body.barrier()
        for row, x in zip(self.rows, values):
            body.line(f"{x} = {body.read(partial, row * (across + 1))};")
            with body.loop(1, across, across - 1) as i:
                body.line(f"{x} = {combine.format(x, body.read(partial, row * (across + 1) + i))};")

    @contextlib.contextmanager
    def pieces(self, count: int, chunk: int, width: int) -> Iterator[tuple[Index, Index]]:
        """Share out `count` lines of `chunk` elements. Gives the line and the start of a piece of `width`."""
        body, workgroup, total = self.body, self.tiling.workgroup, count * chunk // width
        with body.loop(0, total, (total - 1) // workgroup * workgroup, workgroup) as turn:
            number = turn + self.member
            with body.block(f"if ({body.text(number)} < {total})" if total % workgroup else ""):
                line, piece = divmod(number, chunk // width)
                yield line, piece * width

    @contextlib.contextmanager
    def inside(self, lines: Lines, line: Index, d: Index, width: int = 1) -> Iterator[Index]:
        """A block for a piece that lies within the operand. Gives its position."""
        body, length = self.body, lines.x.shape[1]
        at, limits = body.text(lines.first + line), ((lines.first + line, length), (d, lines.depth))
        test = " && ".join(f"{body.text(i)} < {body.text(n)}" for i, n in limits if not i.is_below(n))
        with body.block(f"if ({test or 1})"):
            place = d if d.is_below(lines.depth) else body.named(d, lines.depth - width, width)
            yield lines.position(body.named(at, length - 1), place + Index.lanes(width))

    def allocate(self, own: Sequence[Lines]) -> None:
        tiling = self.tiling
        self.rows = [self.y + i * (tiling.height // tiling.rows) for i in range(tiling.rows)]
        self.columns = [self.x + j * tiling.across for j in range(tiling.columns)]
        self.pitch = tiling.span + QUAD
        self.left, self.right = (self.body.local_array("float", n * self.pitch) for n in tiling[:2])

    def depths(self, depth: int) -> list[Index]:
        """Return where in a result's line each of a work-item's sums belongs."""
        width, across = self.tiling.width(depth), self.tiling.across
        return [
            self.x * width + (j // width * width * across + j % width)
            for j in range(self.tiling.share(depth))
        ]

    def begin(self, lines_at: Callable[[Index], list[Lines]], start: object, stop: object) -> None:
        """Start a walk over the other side, whose lines from any position on are `lines_at` it."""

    def advance(self, others: Sequence[Lines]) -> None:
        """Start a tile, whose lines of the other side are `others`."""

    def product(self, own: Lines, other: Lines) -> Grid:
        """Return the dot product of each of the one's lines with each of the other's."""
        body, tiling, grid = self.body, self.tiling, self.zeros(self.tiling.columns)
        for start in range(0, own.depth, tiling.span):
            chunk = min(tiling.span, ceil_div(own.depth - start, QUAD) * QUAD)
            body.barrier()
            self._stage(self.left, own, tiling.height, start, chunk)
            self._stage(self.right, other, tiling.span, start, chunk)
            body.barrier()
            body.line(ROLLED)
            with body.loop(0, chunk, chunk - QUAD, QUAD) as d:
                lefts = [self._fetch(self.left, row, d, QUAD) for row in self.rows]
                for j, column in enumerate(self.columns):
                    right = self._fetch(self.right, column, d, QUAD)
                    for line, left in zip(grid, lefts):
                        body.line(" ".join(f"{line[j]} += {a} * {b};" for a, b in zip(left, right)))
        return grid

    def accumulate(self, sums: Grid, weights: Grid, other: Lines) -> None:
        """Add the lines of `other` to each row of `sums`, by that row's `weights`."""
        body, tiling, width = self.body, self.tiling, self.tiling.width(other.depth)
        for j in range(0, len(sums[0]), width):
            body.barrier()
            for row, line in zip(self.rows, weights if j == 0 else ()):
                for column, weight in zip(self.columns, line):
                    body.write(self.left, row * self.pitch + column, weight)
            self._stage(self.right, other, tiling.span, j * tiling.across, width * tiling.across)
            body.barrier()
            body.line(ROLLED)
            with body.loop(0, tiling.span, tiling.span - QUAD, QUAD) as column:
                lefts = [self._fetch(self.left, row, column, QUAD) for row in self.rows]
                for k in range(QUAD):
                    right = self._fetch(self.right, column + k, self.x * width, width)
                    for line, left in zip(sums, lefts):
                        body.line(
                            " ".join(f"{total} += {left[k]} * {b};" for total, b in zip(line[j:], right))
                        )

    def complete(self, sums: Grid) -> None:
        """Bring together what other work-items hold of `sums`. There must be a barrier before."""

    def exp(self, x: str) -> Expr:
        return self.body.call("exp", "float32", self.body.snapshot(Expr(x, "float32")))

    def _stage(self, slab: Memory, lines: Lines, count: int, start: int, chunk: int) -> None:
        body, width = self.body, 1 if lines.depth % QUAD else QUAD
        body.line(ROLLED)
        with self.pieces(count, chunk, width) as (line, d):
            piece = body.snapshot(body.splat(ZERO, width))
            with self.inside(lines, line, d + start, width) as position:
                body.line(f"{piece} = {body.splat(body.value(lines.x, position), width)};")
            body.write(slab, line * self.pitch + d + Index.lanes(width), piece)

    def _fetch(self, slab: Memory, line: Index, place: Index, width: int) -> list[str]:
        x = self.body.fetch(slab, line * self.pitch + place + Index.lanes(width), "float32")
        return [f"{x}.{lane}" for lane in "xyzw"[:width]] if width > 1 else [x.text]


# The last three fit 64 work-items and 16 KiB, which is the least that makes a device a desktop one.
TILINGS = tuple(
    Tiling(height=across * rows, span=across * QUAD, rows=rows, columns=QUAD)
    for across in (16, 8)
    for rows in (4, 2, 1)
)
