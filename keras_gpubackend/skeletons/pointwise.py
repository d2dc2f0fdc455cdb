"""The skeleton for elementwise work, and the tiles of positions that other skeletons share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.ir import Dim, Shape, nominal
from keras_gpubackend.ir.dim import ceil_div, divides, is_one
from keras_gpubackend.skeletons.vectorization import Search, Sweep
from keras_gpubackend.target import LaunchConfig

SCALAR_BELOW = 65  # Up to here vectors save less time than a second loop takes to compile.


class Tiles(NamedTuple):
    """`rows` x `columns` positions, of which a work-item takes `height` x `span`, in vectors of `width`."""

    rows: int
    columns: int
    height: int
    span: int
    width: int
    period: int = 1  # As in `Sweep`.

    @staticmethod
    def over(body: Body, size: int, columns: int, weight: int = 1, width: int = 0) -> "Tiles":
        """Cover `size` positions whose last axis has `columns`; each stands for `weight` elements.

        Vectors have `width` lanes at most, or else the profile's.
        """
        width = (width or body.target.profile.vector_width) if nominal(size) * weight >= SCALAR_BELOW else 1
        while width > 4 and width > nominal(columns) >= 4:
            width //= 2
        if nominal(columns) < width:
            columns = size  # Vectors cross the ends of short rows.
        if not body.target.policy.loops_over_blocks:
            return Tiles(size // columns, columns, 1, width, width)
        elements = max(body.target.policy.elements_per_item // weight, 1)
        span = ceil_div(max(elements, 256), width) * width
        return Tiles(size // columns, columns, max(elements // nominal(columns), 1), span, width)

    def for_views(self, body: Body, visit: Callable[[Body, Index], object], weight: int = 1) -> "Tiles":
        """Return the tiles of these positions that suit what `visit` reads: see `sweeps`."""
        size, usual = self.rows * self.columns, self.sweep
        if (best := Search(body, size, visit).cheapest(usual)) is usual:
            return self
        tiles = Tiles.over(body, size, best.columns, weight, best.width)
        return tiles._replace(span=tiles.span // best.step * best.step, period=best.period)

    @property
    def sweep(self) -> Sweep:
        return Sweep(self.columns, self.width, self.period)

    @property
    def spans(self) -> int:
        return ceil_div(self.columns, self.span)

    @property
    def items(self) -> int:
        return ceil_div(self.rows, self.height) * self.spans

    def corner(self, body: Body, item: Index) -> tuple[Index, Index, str]:
        """Return the item's first row, its first column, and the end of its columns."""
        if not isinstance(self.columns, Dim) and self.spans == 1:
            return item * self.height, Index(), str(self.columns)
        block, part = (Index(), item) if is_one(self.rows) else divmod(item, self.spans)
        end = body.let(f"min({body.text(part * self.span + self.span)}, {body.text(self.columns)})")
        return block * self.height, part * self.span, end.text

    def each_row(self, body: Body, first: Index) -> Iterator[Index]:
        if is_one(self.rows):
            yield Index()
        elif is_one(self.height):
            yield body.named(first, self.rows - 1)
        else:
            end = body.let(f"min({body.text(first + self.height)}, {body.text(self.rows)})")
            with body.loop(first, end, self.rows - 1) as row:
                yield row

    def positions(self, body: Body, item: Index) -> Iterator[Index]:
        """Open the loops over the item's positions; the caller writes their body once for each yield."""
        first, start, end = self.corner(body, item)
        for row in self.each_row(body, first):
            if self.span == self.width and divides(self.width, self.columns):  # One vector, and no loop.
                column = body.named(start, self.columns - self.width, self.width)
                yield row * self.columns + column + Index.lanes(self.width)
                continue
            if self.period > 1:
                columns = self.sweep.periods(body, start, end)
                yield from (row * self.columns + column for column in columns)
                continue
            for _, column in body.cover(start, end, self.columns, self.width, self.span):
                yield row * self.columns + column


def last_extent(shapes: list[Shape]) -> int:
    """Return the length of the shortest rows, at whose ends a view may jump."""
    return min((next((n for n in reversed(shape) if not is_one(n)), 1) for shape in shapes), key=nominal)


def emit(body: Body, group: Group) -> LaunchConfig:
    size = group.members[0].size
    columns = size if group.flat else last_extent([x.shape for x in group.members])
    width = body.target.width(size, columns)
    if not group.flat or nominal(size) < SCALAR_BELOW or isinstance(size, Dim):
        tiles = Tiles.over(body, size, columns, width=width)
        tiles = tiles.for_views(body, lambda trial, position: trial.finish(group.members, position))
    else:  # Nothing depends on the size, so it is an argument and one kernel serves every shape.
        unit = width if divides(width, size) else 1
        tiles = Tiles.over(body, 2**20, 2**20, width=width)._replace(
            columns=Dim.named("size", size // unit) * unit
        )
    for position in tiles.positions(body, body.global_id(tiles.items)):
        body.finish(group.members, position)
    return LaunchConfig("elementwise", tiles.items, size * group.cost)
