"""The skeleton for elementwise kernels, and the tiling of positions that other skeletons share with it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.ir import Dim, Shape, nominal
from keras_gpubackend.ir.dim import ceil_div, divides, is_one
from keras_gpubackend.skeletons.vectorization import CostModel, VectorLayout
from keras_gpubackend.target import LaunchConfig

SCALAR_BELOW = 65  # With fewer elements, vectors save less time than the extra loop takes to compile.


class Tiles(NamedTuple):
    """A matrix of positions. Each work-item takes one block of it, in vectors of `width` along the rows."""

    rows: int
    columns: int = 1
    block_rows: int = 1
    block_columns: int = 1
    width: int = 1
    period: int = 1  # As in `VectorLayout`.

    @staticmethod
    def over(body: Body, size: int, columns: int, weight: int = 1, width: int = 0) -> "Tiles":
        """Tile `size` positions in rows of `columns`. Each position is as much work as `weight` elements.

        Vectors have at most `width` lanes, by default the profile's vector width.
        """
        width = (width or body.target.profile.vector_width) if nominal(size) * weight >= SCALAR_BELOW else 1
        while width > 4 and width > nominal(columns) >= 4:
            width //= 2
        if nominal(columns) < width:
            columns = size  # Vectors cross the ends of short rows.
        if not body.target.policy.loops_over_blocks:
            return Tiles(size // columns, columns, 1, width, width)
        elements = max(body.target.policy.elements_per_item // weight, 1)
        block_columns = ceil_div(max(elements, 256), width) * width
        return Tiles(size // columns, columns, max(elements // nominal(columns), 1), block_columns, width)

    def for_views(self, body: Body, visit: Callable[[Body, Index], object], weight: int = 1) -> "Tiles":
        """Retile these positions to suit the views that `visit` reads, as `CostModel` judges."""
        size, default = self.rows * self.columns, self.layout
        if (best := CostModel(body, size, visit).cheapest(default)) is default:
            return self
        tiles = Tiles.over(body, size, best.columns, weight, best.width)
        return tiles._replace(block_columns=tiles.block_columns // best.step * best.step, period=best.period)

    @property
    def layout(self) -> VectorLayout:
        return VectorLayout(self.columns, self.width, self.period)

    @property
    def items(self) -> int:
        return ceil_div(self.rows, self.block_rows) * ceil_div(self.columns, self.block_columns)

    def corner(self, body: Body, item: Index) -> tuple[Index, Index, str]:
        """Return the first row and column of the work-item's block, and the end of its columns."""
        blocks = ceil_div(self.columns, self.block_columns)
        if not isinstance(self.columns, Dim) and blocks == 1:
            return item * self.block_rows, Index(), str(self.columns)
        i, j = (Index(), item) if is_one(self.rows) else divmod(item, blocks)
        left = j * self.block_columns
        return i * self.block_rows, left, body.minimum(left + self.block_columns, self.columns).text

    def each_row(self, body: Body, first: Index) -> Iterator[Index]:
        if is_one(self.rows):
            yield Index()
        elif is_one(self.block_rows):
            yield body.named(first, self.rows - 1)
        else:
            with body.loop(first, body.minimum(first + self.block_rows, self.rows), self.rows - 1) as row:
                yield row

    def positions(self, body: Body, item: Index) -> Iterator[Index]:
        """Open the loops over the work-item's block. The caller writes a loop's body after each yield."""
        (first, start, end), columns, width = self.corner(body, item), self.columns, self.width
        for row in self.each_row(body, first):
            if self.block_columns == width and divides(width, columns):  # One vector needs no loop.
                yield row * columns + body.named(start, columns - width, width) + Index.lanes(width)
            elif self.period > 1:
                yield from (row * columns + j for j in self.layout.periodic_loop(body, start, end))
            else:
                for _, j in body.overlapping_vector_loop(start, end, columns, width, self.block_columns):
                    yield row * columns + j


def shortest_row(shapes: list[Shape]) -> int:
    """Return the least size of a last axis, ignoring axes of size 1. A view may jump at its end."""
    return min((next((n for n in reversed(shape) if not is_one(n)), 1) for shape in shapes), key=nominal)


def emit(body: Body, group: Group) -> LaunchConfig:
    size = group.members[0].size
    columns = size if group.flat else shortest_row([x.shape for x in group.members])
    width = body.target.width(size, columns)
    if not group.flat or nominal(size) < SCALAR_BELOW or isinstance(size, Dim):
        tiles = Tiles.over(body, size, columns, width=width)
        tiles = tiles.for_views(body, lambda trial, position: trial.store_outputs(group.members, position))
    else:  # No index depends on the size, so we pass it as an argument, and one kernel serves every shape.
        unit = width if divides(width, size) else 1
        columns = Dim.named("size", size // unit) * unit
        tiles = Tiles.over(body, 2**20, 2**20, width=width)._replace(columns=columns)
    for position in tiles.positions(body, body.global_id(tiles.items)):
        body.store_outputs(group.members, position)
    return LaunchConfig("elementwise", tiles.items, size * group.cost)
