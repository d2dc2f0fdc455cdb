"""Reading operands in whole vectors, at constant offsets from pointers that the loop advances.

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
from keras_gpubackend.skeletons.gemm.common import GemmKernel

from .registers import WIDTH

STEP = "step"  # The name of the index variable that stands for the loop's position along k.


def widened(body: Body, x: Expr) -> Expr:
    """Convert elements from their stored type to the type in which they are multiplied."""
    if storage_type(x.dtype) == ctype(x.dtype):
        return x
    if x.dtype not in NARROW_FLOATS:  # Even an unsigned integer is summed as signed.
        return body.let(body.convert(x, "int", x.width), "int32", x.width)
    return body.call(
        f"from_{x.dtype}", x.dtype, body.let(body.convert(x, "uint", x.width), "uint32", x.width)
    )


class Cursor:
    """A pointer into `x` at `offset`, whose variable `STEP` starts at `start` and advances with a loop."""

    def __init__(self, body: Body, x: Value, offset: Index, start: Index) -> None:
        self.body, self.dtype, memory = body, x.dtype, body.memory(x)
        self.stride = offset.stride(STEP) or 0
        # A whole aligned vector may be loaded for one element, and it must not pass the buffer's end.
        whole = math.gcd(WIDTH, factors(x.size)[0])
        first = offset.first_lane.substitute(STEP, start)
        self.memory = body.pointer_at(memory._replace(alignment=whole), first)

    def advance(self, steps: int) -> None:
        self.body.line(f"{self.memory.pointer} += {self.body.text(self.stride * steps)};")

    def read(self, distances: Sequence[int], lanes: Index, steps: int) -> Expr:
        """Return the unconverted elements at `sum(distances) + lanes`, in a loop that advances by `steps`.

        Elements that lie in the same aligned vector share one load.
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
    """A tile's rows of a, or its columns of b, along one run of K that the loop enters at `start`.

    Each of `positions` depends on `STEP`, may have a lane for each of several rows or columns, and gets a
    cursor. If a view makes the strides vary there are no cursors, and every address is computed afresh.
    """

    def __init__(self, gemm: GemmKernel, x: Value, positions: list[Index], start: Index) -> None:
        self.gemm, self.x, self.positions = gemm, x, positions
        found = [address for position in positions if (address := gemm.body.address(x, position))]
        strides = [(offset.stride(STEP), offset.lane_stride) for _, offset in found]
        is_strided = bool(strides) and not any(None in pair for pair in strides)
        self.stride_k, self.stride_mn = pair = [n or 0 for n in strides[0]] if is_strided else [0, 0]
        self.cursors = [Cursor(gemm.body, *address, start) for address in found if is_strided]
        starts = [offset.first_lane.substitute(STEP, Index()) for _, offset in found]
        has_vectors = any(is_one(near) and divides(WIDTH, far) for near, far in (pair, pair[::-1]))
        # Whether the loads are whole aligned vectors, along either axis.
        self.is_aligned = has_vectors and all(first.is_multiple_of(WIDTH) for first in starts)

    def stored(self, mn: int, width: int, ahead: int, unroll: int) -> Expr:
        """Return `width` rows or columns from `mn` on, unconverted, for step `ahead` of `unroll`."""
        which, lane = divmod(mn, self.positions[0].width)
        distances = lane * self.stride_mn, ahead * self.stride_k
        return self.cursors[which].read(distances, Index.lanes(width) * self.stride_mn, unroll)

    def value(self, mn: int, width: int, k: Index, ahead: int, unroll: int) -> Expr:
        """Return the same elements ready to be multiplied. The iteration starts at `k`."""
        if self.cursors:
            return splat(widened(self.gemm.body, self.stored(mn, width, ahead, unroll)), width)
        which, lane = divmod(mn, self.positions[0].width)
        position = self.positions[which].substitute(LANE, Index.lanes(width) + lane)
        return self.gemm.element(self.x, position.substitute(STEP, k + ahead))
