"""Depthwise convolutions and their gradients for embedded GPUs.

Layouts  Operands are row-major. Vectors run along the channels if those are a multiple of four, and
         neighbouring work-items take neighbouring channels.
Tile     A work-item has a strip of neighbouring results, and loops over the kernel's rows: each input that it
         loads serves every result of the strip that it lies under. For the kernel's gradient it has one row
         of the kernel, and loops along the rows of its split.
Edges    The loop leaves out the rows that are padding, and only loads at a strip's ends have a condition.
         The gradient's x comes padded.
"""

import math
from collections.abc import Iterable
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Value, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import ceil_div, divides, is_never_negative
from keras_gpubackend.skeletons.depthwise import columns_under
from keras_gpubackend.target import LaunchConfig, Skeleton

from . import registers
from .operands import STEP, Cursor, widened
from .registers import WIDTH, is_scalar


def _strip(body: Body, width: int, taps: int, spacing: int) -> int:
    """Return the results in a strip: what fits in registers beside a row of the kernel, and wastes least."""
    most = (10 if is_scalar(body.target.profile) else 7) - taps
    lengths = range(spacing, max(most, spacing) + 1, spacing)
    return min(lengths, key=lambda n: ceil_div(nominal(width), n) * (n + taps))


def _read(cursor: Cursor, distance: int, width: int, steps: int = 1) -> Expr:
    return widened(cursor.body, cursor.read([distance], Index.lanes(width), steps))


def _cursor(body: Body, x: Value, at: Iterable[Index]) -> Cursor:
    return Cursor(body, without_reshapes(x), flatten(at, x.shape), Index())


def convolve(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (x, kernel), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (_, batch, height, width, channels), taps = y.shape, kernel.shape[1]
    spacing, stride = params["spacings"][1], params["strides"][1]
    lanes, strip = WIDTH if divides(WIDTH, channels) else 1, _strip(body, width, taps, spacing)
    counts = batch, height, ceil_div(width, strip), channels // lanes
    items = math.prod(counts)
    image, row, which, vector = unflatten(body.global_id(items), counts)
    channel, left = vector * lanes, which * (strip * stride // spacing)

    users, shift = columns_under(strip, taps, params)
    first, end, top = _kernel_rows(body, row, x.shape[1], kernel.shape[0], params)
    padding = _padding_terms(body, kernel, channel, lanes, first, end, params["spacings"][0])
    sums = [body.snapshot(padding) for _ in range(strip)]
    step, rows = Index.variable(STEP, kernel.shape[0]), params["spacings"][0]
    corner = (
        (image * x.shape[1] + top + step * params["dilations"][0]) * x.shape[2] + left - shift
    ) * channels
    inputs = Cursor(body, without_reshapes(x), corner + channel, Index())
    weights = Cursor(
        body, without_reshapes(kernel), (first + step * rows) * taps * channels + channel, Index()
    )
    with registers.loop(body, first, end, kernel.shape[0] - 1, rows) as counter:
        columns = list(users)
        for number in registers.in_stretches(body, group, counter, len(columns)):
            column, place = columns[number], left + (columns[number] - shift)
            if place.is_at_least(0) and is_never_negative(x.shape[2] - 1 - place.high):
                value = _read(inputs, column * channels, lanes)
            else:
                value = body.snapshot(literal(0, "float32", lanes))
                with body.block(f"if ((uint){body.text(place)} < {body.text(x.shape[2])})"):
                    body.line(f"{value} = {_read(inputs, column * channels, lanes)};")
            for result, tap in users[column]:
                body.line(f"{sums[result]} += {value} * {_read(weights, tap * channels, lanes)};")
        inputs.advance(1)
        weights.advance(1)

    for nth, total in registers.each_sum(body, group, sums):
        column_of_y = which * strip + nth
        tests = [] if divides(strip, width) else [f"{body.text(column_of_y)} < {body.text(width)}"]
        with registers.only_if(body, tests):
            at = [Index(), image, row, body.named(column_of_y, width - 1), channel + Index.lanes(lanes)]
            body.bound[y] = total
            body.finish(group.members, flatten(at, y.shape))
    work = 2 * y.size * kernel.shape[0] * taps // (rows * spacing)
    return LaunchConfig("depthwise", items, work)


def _kernel_rows(
    body: Body, row: Index, height: int, taps: int, params: dict[str, Any]
) -> tuple[Index, Expr, Index]:
    """Return the first of the kernel's rows that lies over x, the end of those, and that first row of x."""
    start, spacing, stride, dilation = (
        params[name][0] for name in ("starts", "spacings", "strides", "dilations")
    )
    above = body.let(body.text(row * -stride + start))  # How far x starts below the window.
    if spacing == 1:
        first = body.divided(f"max({above}, 0) + {dilation - 1}", "/", dilation)
    else:
        rest = body.divided(f"{spacing - 1} - {above}", "%", spacing)
        first = f"{above} > 0 ? {above} : {spacing - 1} - {rest}"
    first = body.let(first).text
    reach = f"max({above} + {body.text((height - 1) * spacing + dilation)}, 0)"
    end = body.let(f"min({body.divided(reach, '/', dilation)}, {taps})")
    top = body.divided(f"{first} * {dilation} - {above}", "/", spacing)
    return Index.variable(first, taps), end, Index.variable(top, height - 1)


def _padding_terms(
    body: Body, kernel: Value, channel: Index, lanes: int, first: Index, end: Expr, spacing: int
) -> Expr:
    """Return the sum over the rows that the loop leaves out: zero, or NaN if a weight there is not finite."""
    total, (rows, taps, channels) = body.snapshot(literal(0, "float32", lanes)), kernel.shape
    if spacing == 1:
        with (
            body.block(f"if ({body.text(first)} > 0 || {end} < {rows})"),
            registers.loop(body, 0, rows * taps, rows * taps - 1) as tap,
            body.block(
                f"if ({body.text(tap)} < {body.text(first * taps)} || {body.text(tap)} >= {end} * {taps})"
            ),
        ):
            body.line(
                f"{total} += 0.0f * {body.value(kernel, tap * channels + channel + Index.lanes(lanes))};"
            )
    return total


def kernel_gradient(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (x, upstream), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (splits, rows, taps, channels), (batch, height, width, _) = y.shape, upstream.shape
    strides, dilations, chunk = params["strides"], params["dilations"], params["chunk"]
    lanes = WIDTH if divides(WIDTH, channels) else 1
    items = splits * rows * (channels // lanes)
    split, row, vector = unflatten(body.global_id(items), (splits, rows, channels // lanes))
    channel, step = vector * lanes, Index.variable(STEP, width - 1)
    sums = [body.snapshot(literal(0, "float32", lanes)) for _ in range(taps)]
    most = 4 if is_scalar(body.target.profile) and taps <= 4 else 2 if taps <= 5 else 1  # Steps in a turn.
    stop = body.let(f"min({body.text(split * chunk + chunk)}, {body.text(batch * height)})")
    with registers.loop(body, split * chunk, stop, batch * height - 1) as line:
        image, top = divmod(line, height)
        at = [image, top * strides[0] + row * dilations[0], step * strides[1], channel]
        inputs, gradients = _cursor(body, x, at), _cursor(body, upstream, [image, top, step, channel])
        for _, depth in registers.turns(body, Index(), width, width, most):
            pairs = [
                (ahead * strides[1] + tap * dilations[1], ahead, tap)
                for ahead in range(depth)
                for tap in range(taps)
            ]
            for column, ahead, tap in sorted(pairs):
                value = _read(inputs, column * channels, lanes, depth)
                body.line(f"{sums[tap]} += {value} * {_read(gradients, ahead * channels, lanes, depth)};")
            inputs.advance(depth)
            gradients.advance(depth)
    for nth, total in registers.each_sum(body, group, sums):
        body.bound[y] = total
        body.finish(group.members, flatten([split, row, nth, channel + Index.lanes(lanes)], y.shape))
    return LaunchConfig("depthwise_gradient", items, 2 * upstream.size * rows * taps)


SKELETONS = {"depthwise": Skeleton(convolve), "depthwise_gradient": Skeleton(kernel_gradient)}
