"""Depthwise convolutions and their gradients for CPUs.

Layouts  Vectors run along the channels. x may be any plain view, which is how convolutions with a few
         filters in each group come here too: see `compiler/lowering/conv/depthwise.py`.
Tile     A strip of neighbouring results stays in registers over the kernel's rows, and each input that is
         loaded serves every result that it lies under. The kernel's gradient keeps one row of the kernel
         there, along one row of the image.
Edges    The last vector and the last strip step back over the ones before. The gradient's x comes padded.
"""

import contextlib
import math
from collections.abc import Iterator

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal, splat
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.depthwise import columns_under
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import LaunchConfig, Skeleton

from .gemm import LINE, is_light

MOST_SUMS = 2**13  # Of the kernel's gradient, in one work-item: they stay in the nearest cache.
CACHED = 2**18  # Bytes.
TURN = 4  # Positions in each turn of its loop.


def _lanes(body: Body, channels: int) -> int:
    return min(body.target.profile.vector_width, 1 << channels.bit_length() - 1)


@contextlib.contextmanager
def _vectors(body: Body, first: Index, count: int, channels: int) -> Iterator[tuple[Index, Index]]:
    """Loop over `count` channels. Gives the offset among them, and the channels."""
    lanes = _lanes(body, channels)
    unit = math.gcd(lanes, channels)  # As a factor, it shows which lanes share a group.
    with body.loop(0, count, count - 1, lanes) as i:
        start = f"min({body.text(first + i)}, {channels - lanes}) / {unit}"
        yield (
            i + Index.lanes(lanes),
            body.named(start, (channels - lanes) // unit) * unit + Index.lanes(lanes),
        )


def _element(body: Body, x: Value, *at: Index) -> Expr:
    return splat(body.value(x, flatten(at, x.shape)), at[-1].width)


def _strip(body: Body, width: int, taps: int, spacing: int) -> int:
    """Return the results in a strip: what fits in registers beside the weights, and wastes least."""
    most = 7 if body.target.profile.vector_width == 8 else 8
    lengths = range(spacing, max(most, spacing) + 1, spacing)
    fitting = [n for n in lengths if n <= nominal(width)] or lengths
    return min(fitting, key=lambda n: ceil_div(nominal(width), n) * (n + 3))


def convolve(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (x, kernel), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (_, batch, height, width, channels), (rows, taps, _) = y.shape, kernel.shape
    (above, _), (gap, spacing), (down, stride), (apart, _) = (
        params[name] for name in ("starts", "spacings", "strides", "dilations")
    )
    strip, lanes = _strip(body, width, taps, spacing), _lanes(body, channels)
    strips, each = (
        ceil_div(width, strip),
        max(2 * body.target.policy.elements_per_item // (strip * channels), 1),
    )
    tiles = Tiles(batch * height, strips, max(each // nominal(strips), 1), each, 1)
    steps_back = spacing == 1 and not is_dynamic(width)

    users, shift = columns_under(strip, taps, params)

    def add_row(sums: list[Expr], image: Index, top: Index, left: Index, row: Index, channel: Index) -> None:
        for column in users:
            place = left + (column - shift)
            if place.is_at_least(0) and place.is_below(x.shape[2]):
                value = _element(body, x, image, top, place, channel)
            else:
                value = body.snapshot(literal(0, "float32", lanes))
                with body.block(f"if ((uint){body.text(place)} < {body.text(x.shape[2])})"):
                    inside = body.named(place, x.shape[2] - 1)
                    body.line(f"{value} = {_element(body, x, image, top, inside, channel)};")
            for result, tap in users[column]:
                body.line(f"{sums[result]} += {value} * {_element(body, kernel, row, Index(tap), channel)};")

    ahead = strip * stride // spacing  # The columns of x from one strip to the next.

    def prefetch(corner: Index, offset: Index) -> None:
        """No CPU foresees a strip's reads, so each vector asks for its share of the next strip's."""
        if (found := body.address(x, corner)) and nominal(x.nbytes) > CACHED:
            first = body.let(body.text(found[1] + offset.first_lane * ahead))
            for line in range(0, ahead * lanes, LINE):
                body.line(f"PREFETCH({body.memory(found[0]).pointer} + {first} + {line});")

    def finish(total: Expr, *at: Index) -> None:
        body.bound[y] = total
        body.finish(group.members, flatten([Index(), *at], y.shape))

    results = body.array("float", strip * lanes, "sums")
    first_line, first_strip, end = tiles.corner(body, body.global_id(tiles.items))
    for line in tiles.each_row(body, first_line):
        image, y_row = divmod(line, height)
        with (
            body.loop(first_strip, end, strips - 1) as which,
            _vectors(body, Index(), channels, channels) as (offset, channel),
        ):
            corner = which * strip
            if steps_back:
                corner = body.named(f"min({body.text(corner)}, {width - strip})", width - strip)
            sums = [body.snapshot(literal(0, "float32", lanes)) for _ in range(strip)]
            with body.loop(0, rows, rows - 1) as row:
                place = y_row * down + row * apart - above
                if gap > 1 or not (place.is_at_least(0) and place.is_below(x.shape[1])):
                    text = body.text(place)
                    with body.block(
                        f"if ((uint){text} >= {body.text((x.shape[1] - 1) * gap + 1)} || {text} % {gap})"
                    ):
                        if gap == 1:  # Padding times a weight that is not finite is NaN.
                            weights = (
                                _element(body, kernel, row, Index(tap), channel) for tap in range(taps)
                            )
                            nothing = body.let(" + ".join(f"0.0f * {w}" for w in weights), "float32", lanes)
                            body.line(" ".join(f"{total} += {nothing};" for total in sums))
                        body.line("continue;")
                    place = body.named(f"{text} / {gap}", x.shape[1] - 1)
                add_row(sums, image, place, corner * stride // spacing, row, channel)
                prefetch(
                    flatten([image, place, corner * stride // spacing + ahead, Index()], x.shape), offset
                )
            is_whole = steps_back or divides(strip, width)
            if is_whole and is_light(group):
                for nth, total in enumerate(sums):
                    finish(total, image, y_row, corner + nth, channel)
                continue
            for nth, total in enumerate(sums):
                body.write(results, Index.lanes(lanes) + nth * lanes, total)
            count = strip if is_whole else f"min({strip}, {body.text(width)} - {body.text(corner)})"
            with body.loop(0, count, strip - 1) as i:
                total = body.fetch(results, i * lanes + Index.lanes(lanes), "float32")
                finish(total, image, y_row, body.named(corner + i, width - 1), channel)
    return LaunchConfig("depthwise", tiles.items, 2 * y.size * rows * taps // (gap * spacing))


def kernel_gradient(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (x, upstream), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (splits, rows, taps, channels), (batch, height, width, _) = y.shape, upstream.shape
    (down, stride), (apart, dilation), chunk = params["strides"], params["dilations"], params["chunk"]
    lanes = _lanes(body, channels)
    vectors = ceil_div(channels, lanes)
    span = ceil_div(vectors, ceil_div(rows * taps * channels, MOST_SUMS)) * lanes
    while 0 < channels % span < lanes:  # A last block of less than a vector would step back into another's.
        span += lanes
    counts = splits, ceil_div(channels, span)
    split, block = unflatten(body.global_id(math.prod(counts)), counts)
    totals, zero = body.array("float", rows * taps * span, "sums"), literal(0, "float32", lanes)
    with body.loop(0, rows * taps * span, rows * taps * span - lanes, lanes) as i:
        body.write(totals, i + Index.lanes(lanes), zero)

    def own_vectors() -> contextlib.AbstractContextManager[tuple[Index, Index]]:
        return _vectors(body, block * span, span, channels)

    stop = body.let(f"min({body.text(split * chunk + chunk)}, {body.text(batch * height)})")
    with body.loop(split * chunk, stop, batch * height - 1) as line:
        image, top = divmod(line, height)
        with own_vectors() as (slot, channel), body.loop(0, rows, rows - 1) as row:
            copies = ceil_div(TURN, taps)  # A sum is free again only after some cycles.
            sums = [[body.snapshot(zero) for _ in range(copies)] for _ in range(taps)]
            for step in body.sweep(Index(), width, width, TURN):
                for ahead in range(step.width):
                    place = step.first_lane + ahead
                    gradient = _element(body, upstream, image, top, place, channel)
                    for tap, each in enumerate(sums):
                        at = image, top * down + row * apart, place * stride + tap * dilation, channel
                        body.line(f"{each[ahead % copies]} += {_element(body, x, *at)} * {gradient};")
            for tap, each in enumerate(sums):
                offset = (row * taps + tap) * span + slot
                body.write(totals, offset, " + ".join(map(str, [body.read(totals, offset), *each])))
    with body.loop(0, rows * taps, rows * taps - 1) as tap_, own_vectors() as (slot, channel):
        body.bound[y] = body.fetch(totals, tap_ * span + slot, "float32")
        body.finish(group.members, (split * (rows * taps) + tap_) * channels + channel)
    return LaunchConfig("depthwise_gradient", math.prod(counts), 2 * upstream.size * rows * taps)


SKELETONS = {"depthwise": Skeleton(convolve), "depthwise_gradient": Skeleton(kernel_gradient)}
