"""Depthwise convolutions and their gradients for GPUs, and the parts that the CPU's kernels share with them.

Layouts  x is (batch, height, width, channels) and the kernel is (rows, taps, channels). Adjacent work-items
         take adjacent channels, four each if the channels are a multiple of four.
Tile     A work-item accumulates a strip of adjacent outputs while it loops over the kernel's rows. It loads
         each input once, for all the outputs that use it. In the kernel's gradient, it accumulates one row of
         the kernel over the image rows of one split.
Edges    The loop skips the rows that are padding. Only the loads that may be in the padding are checked.
         The gradient's x is already padded.
"""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal, splat
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.target import WIDEST_LOAD, LaunchConfig, Skeleton

MAX_ACCUMULATORS = 36  # The floats of the kernel's gradient that a work-item may keep in registers.
ZERO = literal(0, "float32")

Load = Callable[[int], Expr]  # Loads one vector, given its column or tap.
Vector = list[Expr]  # Adjacent channels: one C vector, or scalars if the dialect has no vector arithmetic.


def _vector(body: Body, x: Expr, lanes: int) -> Vector:
    return body.lanes(x, lanes) if body.dialect.lanewise else [splat(x, lanes)]


def _zeros(body: Body, lanes: int) -> Vector:
    return list(map(body.mutable, _vector(body, ZERO, lanes)))


def _accumulate(body: Body, total: Vector, left: Iterable[object], right: Vector) -> None:
    for operands in zip(total, left, right):
        body.accumulate(*operands)


def _packed(body: Body, x: Vector) -> Expr:
    return body.packed(list(map(body.freeze, x))) if len(x) > 1 else x[0]


class Axis(NamedTuple):
    """A `depthwise` node's parameters along one axis. Element i of x lies at `start` + i * `spacing`."""

    start: int
    spacing: int
    stride: int
    dilation: int


class Strip:
    """The `length` adjacent outputs of a `depthwise` node that a work-item accumulates at once.

    `choose_length` takes the output's width, the taps in a row of the kernel, and the horizontal spacing.
    """

    def __init__(self, body: Body, lanes: int, choose_length: Callable[[Body, int, int, int], int]) -> None:
        node = body.group.anchor
        assert node
        self.body, self.lanes, (self.x, self.kernel), [self.y] = body, lanes, node.inputs, node.outputs
        self.vertical, horizontal = map(Axis, *(node.params[f"{name}s"] for name in Axis._fields))
        (start, spacing, stride, dilation), (rows, taps, _) = horizontal, self.kernel.shape
        self.horizontal, self.length = horizontal, choose_length(body, self.y.shape[3], taps, spacing)
        self.pitch = self.length * stride // spacing  # The columns of x from one strip to the next.
        self.work = 2 * self.y.size * rows * taps // (self.vertical.spacing * spacing)
        # The outputs and taps that use each column of x. Column 0 lies `halo` columns left of the strip.
        self.halo, phase = (start, 0) if spacing == 1 else divmod(start, spacing)
        self.uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for output, tap in itertools.product(range(self.length), range(taps)):
            column, remainder = divmod(output * stride + tap * dilation - phase, spacing)
            if not remainder:
                self.uses[column].append((output, tap))

    def is_inside(self, column: Index) -> bool:
        return column.is_at_least(0) and column.is_below(self.x.shape[2])

    def add_column(self, sums: list[Vector], left: Index, column: int, read_x: Load, weight: Load) -> None:
        """Load one input of the strip at column `left` of x, and add it to each output that uses it."""
        body, lanes, position = self.body, self.lanes, left + (column - self.halo)
        if self.is_inside(position):
            x = _vector(body, read_x(column), lanes)
        else:
            x = _zeros(body, lanes)
            with body.when(f"(uint){body.text(position)} < {body.text(self.x.shape[2])}"):
                for variable, loaded in zip(x, _vector(body, read_x(column), lanes)):
                    body.assign(variable, loaded)
        for output, tap in self.uses[column]:
            _accumulate(body, sums[output], x, _vector(body, weight(tap), lanes))

    def store(self, total: Expr, *at: Index) -> None:
        """Run the epilogue for the output at (image, row, column, channels)."""
        self.body.computed[self.y] = total
        self.body.store_outputs(self.body.group.members, flatten([Index(), *at], self.y.shape))


class Reader:
    """Loads vectors of `x` in a loop, some columns to the right of where `offset_at` puts each step.

    This one computes each address from the step, so it can read through a view such as padding.
    """

    def __init__(self, body: Body, x: Value, lanes: int, offset_at: Callable[[Index], Index]) -> None:
        self.body, self.x, self.lanes, self.offset_at = body, x, lanes, offset_at

    def read(self, step: Index, column: int, unroll: int = 1) -> Expr:
        offset = self.offset_at(step) + column * self.x.shape[-1]
        return self.body.value(self.x, offset + Index.lanes(self.lanes))

    def advance(self, unroll: int) -> None:
        """Note the end of an iteration that took `unroll` steps."""


@contextlib.contextmanager
def _rolled_loop(body: Body, start: object, stop: object, high: int, step: int = 1) -> Iterator[Index]:
    body.line("#pragma nounroll")
    with body.loop(start, stop, high, step) as i:
        yield i


def _two_at_a_time(body: Body, width: int, taps: int) -> Iterator[tuple[Index, int]]:
    return ((i.first_lane, i.width) for i in body.vector_loop(Index(), width, width, 2))


def _unrolled(body: Body, group: Group, sums: Sequence[Expr]) -> Iterator[tuple[Index, Expr]]:
    return ((Index(number), total) for number, total in enumerate(sums))


class Variant(NamedTuple):
    """What differs between kinds of GPU. The defaults are for a desktop GPU."""

    strip_length: Callable[..., int] = lambda body, width, taps, spacing: ceil_div(4, spacing) * spacing
    reader: type[Reader] = Reader
    loop: Callable[..., Any] = _rolled_loop  # Opens a loop that must not be unrolled.
    # Counts through the loads of one iteration, and may put scheduling barriers between them.
    each_load: Callable[..., Iterable[int]] = lambda body, group, counter, count: range(count)
    # Loops along an image row for the kernel's gradient. It yields the column and the unroll factor.
    each_column: Callable[[Body, int, int], Iterable[tuple[Index, int]]] = _two_at_a_time
    # Yields each accumulator with its number, for the epilogue. That may be a loop in C, or be unrolled.
    each_accumulator: Callable[[Body, Group, Sequence[Expr]], Iterable[tuple[Index, Expr]]] = _unrolled

    def skeletons(self) -> dict[str, Skeleton]:
        emitters = {"depthwise": _convolve, "depthwise_gradient": _kernel_gradient}
        return {op: Skeleton(functools.partial(emit, self)) for op, emit in emitters.items()}


def _convolve(variant: Variant, body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    _, batch, height, width, channels = group.anchor.outputs[0].shape
    lanes = WIDEST_LOAD if divides(WIDEST_LOAD, channels) else 1
    strip = Strip(body, lanes, variant.strip_length)
    x, kernel, (_, spacing, _, dilation) = strip.x, strip.kernel, strip.vertical
    grid = batch, height, ceil_div(width, strip.length), channels // lanes
    image, row, strip_index, vector = unflatten(body.global_id(math.prod(grid)), grid)
    channel, left = vector * lanes, strip_index * strip.pitch

    first, end, top = _rows_inside(body, strip, row)
    initial = _padding_terms(variant, body, strip, channel, first, end)
    sums = [list(map(body.mutable, initial)) for _ in range(strip.length)]

    def x_offset(step: Index) -> Index:
        x_row = image * x.shape[1] + top + step * dilation
        return (x_row * x.shape[2] + left - strip.halo) * channels + channel

    def kernel_offset(step: Index) -> Index:
        return (first + step * spacing) * kernel.shape[1] * channels + channel

    inputs = variant.reader(body, x, lanes, x_offset)
    weights = variant.reader(body, kernel, lanes, kernel_offset)
    with variant.loop(body, first, end, kernel.shape[0] - 1, spacing) as kernel_row:
        step, columns = (kernel_row - first) // spacing, sorted(strip.uses)
        read_x, weight = functools.partial(inputs.read, step), functools.partial(weights.read, step)
        for i in variant.each_load(body, group, kernel_row, len(columns)):
            strip.add_column(sums, left, columns[i], read_x, weight)
        inputs.advance(1)
        weights.advance(1)

    for number, total in variant.each_accumulator(body, group, [_packed(body, x) for x in sums]):
        column = strip_index * strip.length + number
        with body.when(not divides(strip.length, width) and f"{body.text(column)} < {body.text(width)}"):
            strip.store(total, image, row, body.named(column, width - 1), channel + Index.lanes(lanes))
    return LaunchConfig("depthwise", math.prod(grid), strip.work)


def _rows_inside(body: Body, strip: Strip, row: Index) -> tuple[Index, Expr, Index]:
    """For an output row, return the range of kernel rows that lie over x, and the first one's row of x."""
    (start, spacing, stride, dilation), height, rows = strip.vertical, strip.x.shape[1], strip.kernel.shape[0]
    gap = body.let(body.text(row * -stride + start))  # How far below the window's top x starts.
    if spacing == 1:
        first = body.divided(f"max({gap}, 0) + {dilation - 1}", "/", dilation)
    else:
        remainder = body.divided(f"{spacing - 1} - {gap}", "%", spacing)
        first = f"{gap} > 0 ? {gap} : {spacing - 1} - {remainder}"
    first = body.let(first).text
    reach = f"max({gap} + {body.text((height - 1) * spacing + dilation)}, 0)"
    end = body.minimum(body.divided(reach, "/", dilation), rows)
    top = body.divided(f"{first} * {dilation} - {gap}", "/", spacing)
    return Index.variable(first, rows), end, Index.variable(top, height - 1)


def _padding_terms(
    variant: Variant, body: Body, strip: Strip, channel: Index, first: Index, end: Expr
) -> Vector:
    """Return the sum over the rows that the loop skips: zero, or NaN if a weight there is not finite."""
    total, (rows, taps, channels) = _zeros(body, strip.lanes), strip.kernel.shape
    if strip.vertical.spacing == 1:
        with (
            body.when(f"{body.text(first)} > 0 || {end} < {rows}"),
            variant.loop(body, 0, rows * taps, rows * taps - 1) as tap,
            body.when(f"{body.text(tap)} < {body.text(first * taps)} || {body.text(tap)} >= {end} * {taps}"),
        ):
            weight = body.value(strip.kernel, tap * channels + channel + Index.lanes(strip.lanes))
            _accumulate(body, total, itertools.repeat("0.0f"), _vector(body, weight, strip.lanes))
    return total


def _kernel_gradient(variant: Variant, body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (x, upstream), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (splits, rows, taps, channels), (batch, height, width, _) = y.shape, upstream.shape
    (stride_y, stride_x), (dilation_y, dilation_x) = params["strides"], params["dilations"]
    lanes = WIDEST_LOAD if divides(WIDEST_LOAD, channels) and taps * WIDEST_LOAD <= MAX_ACCUMULATORS else 1
    grid, chunk = (splits, rows, channels // lanes), params["chunk"]
    split, kernel_row, vector = unflatten(body.global_id(math.prod(grid)), grid)
    c, sums = vector * lanes, [_zeros(body, lanes) for _ in range(taps)]
    stop = body.minimum(split * chunk + chunk, batch * height)
    with variant.loop(body, split * chunk, stop, batch * height - 1) as image_row:
        image, row = divmod(image_row, height)
        x_row = row * stride_y + kernel_row * dilation_y
        xs = variant.reader(body, x, lanes, lambda i: flatten([image, x_row, i * stride_x, c], x.shape))
        dys = variant.reader(body, upstream, lanes, lambda i: flatten([image, row, i, c], upstream.shape))
        for column, unroll in variant.each_column(body, width, taps):
            terms = itertools.product(range(unroll), range(taps))
            for distance, i, tap in sorted((i * stride_x + tap * dilation_x, i, tap) for i, tap in terms):
                value = _vector(body, xs.read(column, distance, unroll), lanes)
                _accumulate(body, sums[tap], value, _vector(body, dys.read(column, i, unroll), lanes))
            xs.advance(unroll)
            dys.advance(unroll)
    for number, total in variant.each_accumulator(body, group, [_packed(body, x) for x in sums]):
        body.computed[y] = total
        body.store_outputs(
            group.members, flatten([split, kernel_row, number, c + Index.lanes(lanes)], y.shape)
        )
    return LaunchConfig("depthwise_gradient", math.prod(grid), 2 * upstream.size * rows * taps)


SKELETONS = Variant().skeletons()
