"""Choosing the rows along which a CPU's vectors run.

A view jumps at the ends of its rows, and a vector that may lie across such an end is loaded lane by lane. So
a skeleton has each way of cutting its positions into rows tried on its expression, and takes the cheapest.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory
from keras_gpubackend.ir import Dim, Graph, Value, nominal
from keras_gpubackend.ir.dim import are_same, ceil_div, divides

FEWEST = 2**12  # Elements. Any way of reading fewer is over before the search would be.
# In cycles, roughly: a lane at a known distance from the first, any other lane, and the start of a row.
STRIDED, SCATTERED, ROW = 1, 4, 4
UNROLLED = 8  # A compiler writes so short a row out, and then knows where each element comes from.


class Sweep(NamedTuple):
    """Rows of `columns`, in vectors of `width` that each start at a multiple of `period`."""

    columns: int
    width: int
    period: int = 1

    @property
    def step(self) -> int:
        """With a period, such as an image's three channels, each lane always has the same one."""
        return self.width // self.period * self.period

    def periods(self, body: Body, start: Index, stop: object) -> Iterator[Index]:
        """Loop over vectors a `step` apart, and then over what is left."""
        period, width = self.period, self.width
        first, each = body.named(start // period, self.columns // period - 1), self.step // period
        room = f"max({body.text(stop)} - {body.text(start)} - {width - self.step}, 0)"
        count = body.let(f"{room} / {self.step}")
        with body.loop(0, count, self.columns // self.step) as i:
            yield body.named(first + i * each, (self.columns - width) // period) * period + Index.lanes(width)
        with body.loop(f"{body.text(start)} + {count} * {self.step}", stop, self.columns - 1) as rest:
            yield rest


class _Trial(Body):
    """Counts the cycles that go into moving lanes one by one."""

    lost = 0.0

    def read(self, memory: Memory, offset: Index) -> str:
        if offset.width > 1 and offset.lane_stride != 1 and not self.shuffles(offset):
            self.lost += self.share * offset.width * (SCATTERED if offset.lane_stride is None else STRIDED)
        return memory.pointer

    def write(self, memory: Memory, offset: Index, text: object) -> None:
        self.lost += offset.width * STRIDED * (offset.width > 1 and offset.lane_stride != 1)

    def lane_by_lane(self, x: Value, position: Index) -> Expr:
        self.lost += self.share * 2 * SCATTERED * position.width
        return Expr("lanes", x.dtype, position.width)


class Search(NamedTuple):
    """Among the sweeps over `size` positions, at a vector of which `visit` does what the kernel will."""

    body: Body
    size: int
    visit: Callable[[Body, Index], object]

    def lost(self, sweep: Sweep) -> float:
        """Return the cycles in which each vector's lanes are moved one by one."""
        body, (columns, width, period) = self.body, sweep
        if width == 1:
            return 0
        trial, aligned = _Trial(body.target, body.group, body.per_step), 1
        if period == 1 and (divides(width, columns) or are_same([columns], [self.size])):
            aligned = width
        column = Index.variable("column", (columns - width) // period, aligned) * period
        self.visit(
            trial, Index.variable("row", self.size // columns - 1) * columns + column + Index.lanes(width)
        )
        return trial.lost

    def cycles(self, sweep: Sweep, lost: float | None = None) -> float:
        """Return the time for each position."""
        columns, work = nominal(sweep.columns), 2 + len(self.body.group.inputs) + self.body.group.cost / 2
        vectors, tail = ceil_div(columns, sweep.step), sweep.width // 2 if sweep.period > 1 else 0
        return (vectors * (work + (self.lost(sweep) if lost is None else lost)) + tail * work + ROW) / columns

    def cheapest(self, usual: Sweep, within: int = 0) -> Sweep:
        """Rows that are not the `usual` ones divide `within`, too."""
        body, group = self.body, self.body.group
        is_large = max(nominal(x.size) for x in (*group.inputs, *group.members)) >= FEWEST
        if group.flat or not (body.target.policy.shuffled_loads and is_large):
            return usual
        lost = self.lost(usual)
        if not lost and usual.width == body.target.profile.vector_width:
            return usual
        best, least = usual, self.cycles(usual, lost)
        for sweep in sorted(_others(body, self.size, within), key=lambda sweep: self.cycles(sweep, 0)):
            if self.cycles(sweep, 0) < least and (cycles := self.cycles(sweep)) < least:
                best, least = sweep, cycles
        return best


def _others(body: Body, size: int, within: int) -> Iterator[Sweep]:
    widest = body.target.profile.vector_width
    shapes = {node.outputs[0].shape for node in Graph(body.group.inputs, body.group.members).nodes}
    ends = (n for shape in shapes for n in itertools.accumulate(reversed(shape), operator.mul))
    rows = sorted(
        {n for n in ends if not isinstance(n, Dim) and n > 1 and divides(n, size) and within % n == 0}
    )
    for columns in rows:
        yield from (Sweep(columns, width) for width in (16, 8, 4) if width <= min(columns, widest))
        if columns <= UNROLLED:
            yield Sweep(columns, 1)
        for period in rows:
            if period < widest <= columns // 4 and columns % period == 0:
                yield Sweep(columns, widest, period)
