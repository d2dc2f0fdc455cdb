"""Depthwise convolutions and their gradients for desktop GPUs, and the strips that every family's have.

Neighbouring work-items take neighbouring vectors of channels. Each has a strip of results, so that an input
which it loads serves every one that it lies under; for the kernel's gradient, it has one row of the kernel.
"""

import math
from collections import defaultdict
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.gemm.common import rounded
from keras_gpubackend.target import WIDEST_LOAD, LaunchConfig, Skeleton

STRIP, MOST_SUMS = 4, 36


def columns_under(
    strip: int, taps: int, params: dict[str, Any]
) -> tuple[dict[int, list[tuple[int, int]]], int]:
    """Return the results and taps that use each column of x, and how far left of the strip those start."""
    start, spacing, stride, dilation = (
        params[name][1] for name in ("starts", "spacings", "strides", "dilations")
    )
    users, (shift, phase) = defaultdict(list), (start, 0) if spacing == 1 else divmod(start, spacing)
    for result in range(strip):
        for tap in range(taps):
            column, between = divmod(result * stride + tap * dilation - phase, spacing)
            if not between:
                users[column].append((result, tap))
    return dict(sorted(users.items())), shift


def _zeros(body: Body, lanes: int) -> list[Expr]:
    return [body.snapshot(literal(0, "float32")) for _ in range(lanes)]


def _read(body: Body, x: Value, *at: Index) -> list[Expr]:
    return body.lanes(body.value(x, flatten(at, x.shape)), at[-1].width)


def _add(body: Body, sums: list[Expr], xs: list[Expr], ys: list[Expr]) -> None:
    body.line(" ".join(f"{total} += {x} * {y};" for total, x, y in zip(sums, xs, ys)))


def _finish(body: Body, y: Value, sums: list[Expr], *at: Index) -> None:
    body.bound[y] = body.packed(sums) if len(sums) > 1 else sums[0]
    body.finish(body.group.members, flatten(at, y.shape))


def convolve(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (x, kernel), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (_, batch, height, width, channels), (rows, taps, _) = y.shape, kernel.shape
    (above, _), (gap, spacing), (down, stride), (apart, _) = (
        params[name] for name in ("starts", "spacings", "strides", "dilations")
    )
    lanes, strip = WIDEST_LOAD if divides(WIDEST_LOAD, channels) else 1, rounded(STRIP, spacing)
    counts = batch, height, ceil_div(width, strip), channels // lanes
    image, y_row, which, vector = unflatten(body.global_id(math.prod(counts)), counts)
    channel, (users, shift) = vector * lanes + Index.lanes(lanes), columns_under(strip, taps, params)
    sums = [_zeros(body, lanes) for _ in range(strip)]
    body.line("#pragma nounroll")
    with body.loop(0, rows, rows - 1) as row:
        place = body.let(body.text(y_row * down + row * apart - above))
        is_row = body.let(f"(uint){place} < {body.text((x.shape[1] - 1) * gap + 1)}", "bool")
        if gap > 1:
            body.line(f"if (!{is_row} || {place} % {gap}) continue;")
        top = body.named(f"{place} / {gap}", x.shape[1] - 1)
        for column, pairs in users.items():
            left, values = (
                body.text(which * (strip * stride // spacing) + column - shift),
                _zeros(body, lanes),
            )
            with body.block(f"if ({is_row} && (uint){left} < {body.text(x.shape[2])})"):
                found = _read(body, x, image, top, body.named(left, x.shape[2] - 1), channel)
                body.line(" ".join(f"{value} = {one};" for value, one in zip(values, found)))
            for result, tap in pairs:
                _add(body, sums[result], values, _read(body, kernel, row, Index(tap), channel))
    for nth, total in enumerate(sums):
        right = body.text(which * strip + nth)
        with body.block("" if divides(strip, width) else f"if ({right} < {body.text(width)})"):
            _finish(body, y, total, Index(), image, y_row, body.named(right, width - 1), channel)
    return LaunchConfig("depthwise", math.prod(counts), 2 * y.size * rows * taps // (gap * spacing))


def kernel_gradient(body: Body, group: Group) -> LaunchConfig:
    """Its x comes padded."""
    assert group.anchor
    (x, upstream), [y], params = group.anchor.inputs, group.anchor.outputs, group.anchor.params
    (splits, rows, taps, channels), (batch, height, width, _) = y.shape, upstream.shape
    (down, stride), (apart, dilation), chunk = params["strides"], params["dilations"], params["chunk"]
    lanes = WIDEST_LOAD if divides(WIDEST_LOAD, channels) and taps * WIDEST_LOAD <= MOST_SUMS else 1
    counts = splits, rows, channels // lanes
    split, row, vector = unflatten(body.global_id(math.prod(counts)), counts)
    channel, sums = vector * lanes + Index.lanes(lanes), [_zeros(body, lanes) for _ in range(taps)]
    stop = body.let(f"min({body.text(split * chunk + chunk)}, {body.text(batch * height)})")
    with body.loop(split * chunk, stop, batch * height - 1) as line:
        image, top = divmod(line, height)
        for step in body.sweep(Index(), width, width, STRIP // 2):
            for place in (step.first_lane + ahead for ahead in range(step.width)):
                gradient = _read(body, upstream, image, top, place, channel)
                for tap, total in enumerate(sums):
                    at = image, top * down + row * apart, place * stride + tap * dilation, channel
                    _add(body, total, _read(body, x, *at), gradient)
    for tap, total in enumerate(sums):
        _finish(body, y, total, split, row, Index(tap), channel)
    return LaunchConfig("depthwise_gradient", math.prod(counts), 2 * upstream.size * rows * taps)


SKELETONS = {"depthwise": Skeleton(convolve), "depthwise_gradient": Skeleton(kernel_gradient)}
