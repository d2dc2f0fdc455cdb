"""A cost model that chooses how a CPU's loops are vectorized.

A view is contiguous only within its rows, and a vector that may cross the end of a row is gathered lane by
lane. So we dry-run the kernel's loads with each candidate row length and width, and take the cheapest.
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

MIN_ELEMENTS = 2**12  # A kernel with fewer elements runs in less time than the search would take.
STRIDED, GATHERED, ROW_START = 1, 4, 4  # Rough cycles: per lane of a strided or gathered load, and per row.
UNROLLED = 8  # The C compiler unrolls a row this short, and then knows the address of each element.


class VectorLayout(NamedTuple):
    """A loop over rows of `columns`, in vectors of `width` that each start at a multiple of `period`."""

    columns: int
    width: int
    period: int = 1  # With 3 for an RGB image, for example, a lane always holds the same channel.

    @property
    def step(self) -> int:
        return self.width // self.period * self.period

    def periodic_loop(self, body: Body, start: Index, stop: object) -> Iterator[Index]:
        """Loop over overlapping vectors that are `step` apart, and then over the scalar tail."""
        period, width = self.period, self.width
        first, each = body.named(start // period, self.columns // period - 1), self.step // period
        length = f"max({body.text(stop)} - {body.text(start)} - {width - self.step}, 0)"
        count = body.let(f"{length} / {self.step}")
        with body.loop(0, count, self.columns // self.step) as i:
            yield body.named(first + i * each, (self.columns - width) // period) * period + Index.lanes(width)
        with body.loop(f"{body.text(start)} + {count} * {self.step}", stop, self.columns - 1) as tail:
            yield tail


class _DryRun(Body):
    """A kernel body that is thrown away. It counts the cycles spent on moving lanes one by one."""

    penalty = 0.0

    def read(self, memory: Memory, offset: Index) -> str:
        if offset.width > 1 and offset.lane_stride != 1 and not self.shuffle_pattern(offset):
            cycles = GATHERED if offset.lane_stride is None else STRIDED
            self.penalty += self.frequency * offset.width * cycles
        return memory.pointer

    def write(self, memory: Memory, offset: Index, text: object) -> None:
        self.penalty += offset.width * STRIDED * (offset.width > 1 and offset.lane_stride != 1)

    def lane_by_lane(self, x: Value, position: Index) -> Expr:
        self.penalty += self.frequency * 2 * GATHERED * position.width
        return Expr("lanes", x.dtype, position.width)


class CostModel(NamedTuple):
    """Compares the layouts of a loop over `size` positions. `visit` writes the loop's body for one vector."""

    body: Body
    size: int
    visit: Callable[[Body, Index], object]

    def penalty(self, layout: VectorLayout) -> float:
        """Return the cycles per vector that are spent on moving its lanes one by one."""
        body, (columns, width, period) = self.body, layout
        if width == 1:
            return 0
        is_aligned = period == 1 and (divides(width, columns) or are_same([columns], [self.size]))
        column = Index.variable("column", (columns - width) // period, width if is_aligned else 1) * period
        position = Index.variable("row", self.size // columns - 1) * columns + column + Index.lanes(width)
        self.visit(trial := _DryRun(body.target, body.group, body.per_step), position)
        return trial.penalty

    def cycles(self, layout: VectorLayout, penalty: float | None = None) -> float:
        """Return the estimated cycles per position."""
        penalty = self.penalty(layout) if penalty is None else penalty
        columns, work = nominal(layout.columns), 2 + len(self.body.group.inputs) + self.body.group.cost / 2
        vectors, tail = ceil_div(columns, layout.step), layout.width // 2 if layout.period > 1 else 0
        return (vectors * (work + penalty) + tail * work + ROW_START) / columns

    def cheapest(self, default: VectorLayout, chunk: int = 0) -> VectorLayout:
        """Return `default`, or a cheaper layout whose row length divides `chunk`."""
        body, group = self.body, self.body.group
        is_large = max(nominal(x.size) for x in (*group.inputs, *group.members)) >= MIN_ELEMENTS
        if group.flat or not (body.target.policy.shuffled_loads and is_large):
            return default
        penalty = self.penalty(default)
        if not penalty and default.width == body.target.profile.vector_width:
            return default
        best, least = default, self.cycles(default, penalty)
        for layout in sorted(self._candidates(chunk), key=lambda layout: self.cycles(layout, 0)):
            if self.cycles(layout, 0) < least and (cycles := self.cycles(layout)) < least:
                best, least = layout, cycles
        return best

    def _candidates(self, chunk: int) -> Iterator[VectorLayout]:
        group, widest = self.body.group, self.body.target.profile.vector_width
        shapes = {node.outputs[0].shape for node in Graph(group.inputs, group.members).nodes}
        strides = (n for shape in shapes for n in itertools.accumulate(reversed(shape), operator.mul))
        static = {n for n in strides if not isinstance(n, Dim) and n > 1}
        lengths = sorted(n for n in static if divides(n, self.size) and chunk % n == 0)
        for columns in lengths:
            yield from (VectorLayout(columns, width) for width in (16, 8, 4) if width <= min(columns, widest))
            if columns <= UNROLLED:
                yield VectorLayout(columns, 1)
            for period in lengths:
                if self.body.may_repeat and period < widest <= columns // 4 and columns % period == 0:
                    yield VectorLayout(columns, widest, period)
