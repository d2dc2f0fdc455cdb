"""Depthwise convolutions and their gradients for CPUs.

Layouts  Vectors run along the channels. x may be any strided view, which is how convolutions with a few
         filters per group use these kernels too: see `compiler/lowering/conv/small_groups.py`.
Tile     A strip of adjacent outputs stays in registers over the kernel's rows, as on a GPU. The kernel's
         gradient keeps one row of the kernel in registers, along one row of the image.
Edges    The last vector and the last strip overlap the ones before. The gradient's x is already padded.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal, splat
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, divides, gcd
from keras_gpubackend.skeletons.depthwise import Strip
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import LaunchConfig, Skeleton

from .gemm import CACHE_LINE, has_short_epilogue

MAX_ACCUMULATORS = 2**13  # The floats of the kernel's gradient in one work-item, which must stay in L1.
CACHED_BYTES = 2**18  # An input up to this size stays in cache, and needs no prefetching.
UNROLL = 4  # The columns in one iteration of the gradient's loop.


def _lanes(body: Body, channels: int) -> int:
    return min(body.target.profile.vector_width, 1 << channels.bit_length() - 1)


@contextlib.contextmanager
def _channel_loop(body: Body, first: Index, count: int, channels: int) -> Iterator[tuple[Index, Index]]:
    """Loop over `count` channels from `first`. Yield each vector's offset from `first`, and its channels."""
    lanes = _lanes(body, channels)
    unit = gcd(lanes, channels)  # As an explicit factor, it shows which lanes are in the same group.
    with body.loop(0, count, count - 1, lanes) as i:
        clamped = body.minimum(first + i, channels - lanes)
        start = body.named(f"{clamped} / {unit}", (channels - lanes) // unit)
        yield i + Index.lanes(lanes), start * unit + Index.lanes(lanes)


def _load(body: Body, x: Value, *at: Index) -> Expr:
    return splat(body.value(x, flatten(at, x.shape)), at[-1].width)


def _strip_length(body: Body, width: int, taps: int, spacing: int) -> int:
    """Of the lengths that fit in registers beside the weights, return the one that wastes least."""
    longest = 7 if body.target.profile.vector_width == 8 else 8
    lengths = range(spacing, max(longest, spacing) + 1, spacing)
    fitting = [n for n in lengths if n <= nominal(width)] or lengths
    return min(fitting, key=lambda n: ceil_div(nominal(width), n) * (n + 3))


def convolve(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    _, batch, height, width, channels = group.anchor.outputs[0].shape
    strip = Strip(body, lanes := _lanes(body, channels), _strip_length)
    x, kernel, length, horizontal = strip.x, strip.kernel, strip.length, strip.horizontal
    (rows, taps, _), strips = kernel.shape, ceil_div(width, length)
    per_item = max(2 * body.target.policy.elements_per_item // (length * channels), 1)
    tiles = Tiles(batch * height, strips, max(per_item // nominal(strips), 1), per_item, 1)
    overlaps_last = horizontal.spacing == 1 and not is_dynamic(width)

    def input_row(sums: list[Expr], row: Index, kernel_row: Index, channel: Index) -> Index:
        """Return the row of x under `kernel_row`. The C goes on to the next iteration if there is none."""
        start, spacing, stride, dilation = strip.vertical
        position = row * stride + kernel_row * dilation - start
        if spacing == 1 and position.is_at_least(0) and position.is_below(x.shape[1]):
            return position
        text = body.text(position)
        with body.when(f"(uint){text} >= {body.text((x.shape[1] - 1) * spacing + 1)} || {text} % {spacing}"):
            if spacing == 1:  # Padding times a weight that is not finite is NaN.
                weights = (_load(body, kernel, kernel_row, Index(tap), channel) for tap in range(taps))
                zero_or_nan = body.let(" + ".join(f"0.0f * {w}" for w in weights), "float32", lanes)
                for total in sums:
                    body.accumulate(total, zero_or_nan)
            body.line("continue;")
        return body.named(f"{text} / {spacing}", x.shape[1] - 1)

    def add_row(sums: list[Expr], image: Index, row: Index, left: Index, kernel_row: Index, c: Index) -> None:
        def read_x(column: int) -> Expr:
            at = left + (column - strip.halo)
            inside = at if strip.is_inside(at) else body.named(at, x.shape[2] - 1)
            return _load(body, x, image, row, inside, c)

        def weight(tap: int) -> Expr:
            return _load(body, kernel, kernel_row, Index(tap), c)

        for column in sorted(strip.uses):
            strip.add_column([[total] for total in sums], left, column, read_x, weight)

    def prefetch(next_strip: Index, offset: Index) -> None:
        """Hardware prefetchers miss this pattern, so each vector prefetches its share of the next strip."""
        if (found := body.address(x, next_strip)) and nominal(x.nbytes) > CACHED_BYTES:
            first = body.let(body.text(found[1] + offset.first_lane * strip.pitch))
            for line in range(0, strip.pitch * lanes, CACHE_LINE):
                body.line(f"PREFETCH({body.memory(found[0]).pointer} + {first} + {line});")

    staged = body.array("float", length * lanes, "sums")
    first_row, first_strip, end = tiles.corner(body, body.global_id(tiles.items))
    for image_row in tiles.each_row(body, first_row):
        image, row = divmod(image_row, height)
        with (
            body.loop(first_strip, end, strips - 1) as strip_index,
            _channel_loop(body, Index(), channels, channels) as (offset, channel),
        ):
            column = strip_index * length
            if overlaps_last:
                column = body.clamp(column, width - length)
            left = column * horizontal.stride // horizontal.spacing
            sums = [body.mutable(literal(0, "float32", lanes)) for _ in range(length)]
            with body.loop(0, rows, rows - 1) as kernel_row:
                x_row = input_row(sums, row, kernel_row, channel)
                add_row(sums, image, x_row, left, kernel_row, channel)
                prefetch(flatten([image, x_row, left + strip.pitch, Index()], x.shape), offset)
            is_full = overlaps_last or divides(length, width)
            if is_full and has_short_epilogue(
                group
            ):  # A short epilogue is unrolled, and any other is a loop.
                for i, total in enumerate(sums):
                    strip.store(body.freeze(total), image, row, column + i, channel)
                continue
            for i, total in enumerate(sums):
                body.write(staged, Index.lanes(lanes) + i * lanes, total)
            count = length if is_full else body.minimum(length, f"{body.text(width)} - {body.text(column)}")
            with body.loop(0, count, length - 1) as j:
                total = body.fetch(staged, j * lanes + Index.lanes(lanes), "float32")
                strip.store(total, image, row, body.named(column + j, width - 1), channel)
    return LaunchConfig("depthwise", tiles.items, strip.work)


def kernel_gradient(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (x, upstream), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (splits, rows, taps, channels), (batch, height, width, _) = y.shape, upstream.shape
    (stride_y, stride_x), (dilation_y, dilation_x) = params["strides"], params["dilations"]
    lanes, chunk = _lanes(body, channels), params["chunk"]
    block = ceil_div(ceil_div(channels, lanes), ceil_div(rows * taps * channels, MAX_ACCUMULATORS)) * lanes
    while 0 < channels % block < lanes:  # A last block shorter than a vector would overlap the one before.
        block += lanes
    grid = splits, ceil_div(channels, block)
    split, block_index = unflatten(body.global_id(math.prod(grid)), grid)
    totals, zero = body.array("float", rows * taps * block, "sums"), literal(0, "float32", lanes)
    with body.loop(0, rows * taps * block, rows * taps * block - lanes, lanes) as i:
        body.write(totals, i + Index.lanes(lanes), zero)

    own_channels = functools.partial(_channel_loop, body, block_index * block, block, channels)
    stop = body.minimum(split * chunk + chunk, batch * height)
    with body.loop(split * chunk, stop, batch * height - 1) as image_row:
        image, row = divmod(image_row, height)
        with own_channels() as (slot, channel), body.loop(0, rows, rows - 1) as kernel_row:
            x_row = row * stride_y + kernel_row * dilation_y
            copies = ceil_div(UNROLL, taps)  # Independent accumulators hide the latency of a multiply-add.
            sums = [[body.mutable(zero) for _ in range(copies)] for _ in range(taps)]
            for step in body.vector_loop(Index(), width, width, UNROLL):
                for ahead in range(step.width):
                    column = step.first_lane + ahead
                    dy = _load(body, upstream, image, row, column, channel)
                    for tap, partials in enumerate(sums):
                        value = _load(body, x, image, x_row, column * stride_x + tap * dilation_x, channel)
                        body.accumulate(partials[ahead % copies], value, dy)
            for tap, partials in enumerate(sums):
                offset = (kernel_row * taps + tap) * block + slot
                body.write(totals, offset, " + ".join(map(str, [body.read(totals, offset), *partials])))
    with body.loop(0, rows * taps, rows * taps - 1) as i, own_channels() as (slot, channel):
        body.computed[y] = body.fetch(totals, i * block + slot, "float32")
        body.store_outputs(group.members, (split * (rows * taps) + i) * channels + channel)
    return LaunchConfig("depthwise_gradient", math.prod(grid), 2 * upstream.size * rows * taps)


SKELETONS = {"depthwise": Skeleton(convolve), "depthwise_gradient": Skeleton(kernel_gradient)}
