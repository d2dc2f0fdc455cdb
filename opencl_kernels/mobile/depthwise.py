"""The variant of the depthwise kernels for mobile GPUs: it reads through pointers, and saves registers."""

from collections.abc import Callable, Iterator

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir import Value, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.depthwise import Reader, Variant

from . import registers
from .operands import STEP, Cursor, widened


class _PointerReader(Reader):
    """Loads at constant offsets from a pointer that advances with the loop. `x` must be row-major."""

    def __init__(self, body: Body, x: Value, lanes: int, offset_at: Callable[[Index], Index]) -> None:
        super().__init__(body, x, lanes, offset_at)
        self.cursor = Cursor(body, without_reshapes(x), offset_at(Index.variable(STEP, x.size)), Index())

    def read(self, step: Index, column: int, unroll: int = 1) -> Expr:
        stored = self.cursor.read([column * self.x.shape[-1]], Index.lanes(self.lanes), unroll)
        return widened(self.body, stored)

    def advance(self, unroll: int) -> None:
        self.cursor.advance(unroll)


def _strip_length(body: Body, width: int, taps: int, spacing: int) -> int:
    """Of the lengths that fit in registers beside a row of the kernel, return the one that loads least."""
    longest = (10 if registers.is_scalar(body.target.profile) else 7) - taps
    lengths = range(spacing, max(longest, spacing) + 1, spacing)
    return min(lengths, key=lambda n: ceil_div(nominal(width), n) * (n + taps))


def _each_column(body: Body, width: int, taps: int) -> Iterator[tuple[Index, int]]:
    unroll = 4 if registers.is_scalar(body.target.profile) and taps <= 4 else 2 if taps <= 5 else 1
    return registers.turns(body, Index(), width, width, unroll)


SKELETONS = Variant(
    _strip_length,
    _PointerReader,
    registers.loop,
    registers.unrolled_steps,
    _each_column,
    registers.each_accumulator,
).skeletons()
