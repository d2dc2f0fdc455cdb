"""Reading operands through pointers that advance, in whole vectors at constant offsets.

A Mali compiler spends a dozen instructions on an address that it must compute from an index.
"""

import math
from collections.abc import Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.functions import NARROW_FLOATS, suffix
from keras_gpubackend.codegen.index import LANE, Index
from keras_gpubackend.codegen.source import Expr, Memory, ctype, splat, storage_type
from keras_gpubackend.ir import Dim, Value
from keras_gpubackend.ir.dim import divides, factors, is_one
from keras_gpubackend.skeletons.gemm.common import Contraction

from .registers import WIDTH

STEP = "step"  # The name of the position along a sum.


def widened(body: Body, x: Expr) -> Expr:
    """Return elements as they are multiplied, given as they are stored."""
    if storage_type(x.dtype) == ctype(x.dtype):
        return x
    if x.dtype not in NARROW_FLOATS:  # Even an unsigned one is summed as signed.
        return body.let(body.convert(x, "int", x.width), "int32", x.width)
    return body.call(
        f"from_{x.dtype}", x.dtype, body.let(body.convert(x, "uint", x.width), "uint32", x.width)
    )


class Cursor:
    """A pointer into `x` at `offset`, whose variable `STEP` starts at `start` and advances with a loop."""

    def __init__(self, body: Body, x: Value, offset: Index, start: Index) -> None:
        self.body, self.dtype, memory = body, x.dtype, body.memory(x)
        self.stride = offset.stride(STEP) or 0
        # A load may take a whole aligned vector for one element's sake, so that must not pass the end.
        whole = math.gcd(WIDTH, factors(x.size)[0])
        first = offset.first_lane.substitute(STEP, start)
        self.memory = body.advanced(memory._replace(alignment=whole), first)

    def advance(self, steps: int) -> None:
        self.body.line(f"{self.memory.pointer} += {self.body.text(self.stride * steps)};")

    def read(self, distances: Sequence[int], lanes: Index, steps: int) -> Expr:
        """Return elements as they are stored, in a loop that advances by so many `steps`.

        They lie at the sum of `distances` and `lanes`. Those in one aligned vector share its load.
        """
        body, width, offset = self.body, lanes.width, lanes + sum(distances)
        moves = [self.stride * steps, *(n for n in distances if isinstance(n, Dim))]
        size = math.gcd(self.memory.alignment, *(factors(n)[0] for n in moves))
        memory = self.memory._replace(alignment=size)
        first = sum(n for n in distances if not isinstance(n, Dim)) % size
        if size == 1 or width > 1:
            return self._loaded(memory, offset)
        whole = self._loaded(memory, offset - first + Index.lanes(size))
        return Expr(body.lane(whole, first), self.dtype)

    def _loaded(self, memory: Memory, offset: Index) -> Expr:
        body, text = self.body, self.body.read(memory, offset)
        if not (name := body.recall(text)):
            name = body.scopes[-1][text] = body.name()
            body.line(f"{memory.element}{suffix(offset.width)} {name} = {text};")
        return Expr(name, self.dtype, offset.width)


class Operand:
    """A tile's rows of a, or its columns of b, along a run: its lines.

    Each of `positions` depends on `STEP`, may have lanes for several lines, and gets a cursor. If a view
    makes the steps uneven there are none, and each address is computed afresh.
    """

    def __init__(self, product: Contraction, x: Value, positions: list[Index]) -> None:
        self.product, self.x, self.positions = product, x, positions
        self.found = [found for position in positions if (found := product.body.address(x, position))]
        strides = [(offset.stride(STEP), offset.lane_stride) for _, offset in self.found]
        self.is_even = bool(strides) and not any(None in pair for pair in strides)
        self.along, self.across = (n or 0 for n in strides[0]) if self.is_even else (0, 0)
        self.cursors: list[Cursor] = []

    @property
    def is_aligned(self) -> bool:
        """Say whether its loads are whole vectors, along the lines or across them."""
        starts = [offset.first_lane.substitute(STEP, Index()) for _, offset in self.found]
        return all(start.is_multiple_of(WIDTH) for start in starts) and any(
            is_one(near) and divides(WIDTH, far)
            for near, far in ((self.along, self.across), (self.across, self.along))
        )

    def open(self, start: Index) -> None:
        self.cursors = [Cursor(self.product.body, *found, start) for found in self.found if self.is_even]

    def stored(self, line: int, width: int, ahead: int, depth: int) -> Expr:
        """Return `width` lines as they are in memory, so many steps `ahead` in a turn of `depth`."""
        which, lane = divmod(line, self.positions[0].width)
        distances = lane * self.across, ahead * self.along
        return self.cursors[which].read(distances, Index.lanes(width) * self.across, depth)

    def value(self, line: int, width: int, k: Index, ahead: int, depth: int) -> Expr:
        """Return the same as they are multiplied. The turn starts at `k`."""
        if self.is_even:
            return splat(widened(self.product.body, self.stored(line, width, ahead, depth)), width)
        which, lane = divmod(line, self.positions[0].width)
        position = self.positions[which].substitute(LANE, Index.lanes(width) + lane)
        return self.product.element(self.x, position.substitute(STEP, k + ahead))
