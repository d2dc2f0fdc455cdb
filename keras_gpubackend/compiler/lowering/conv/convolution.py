"""Lowering convolutions and their gradients to products of windows. The windows are a view, never a copy."""

import math
import operator
from typing import Any

from keras_gpubackend.compiler.lowering.conv import depthwise
from keras_gpubackend.compiler.lowering.conv.few_filters import FewFilters
from keras_gpubackend.compiler.lowering.conv.small_groups import Narrow
from keras_gpubackend.compiler.lowering.conv.winograd import Winograd
from keras_gpubackend.compiler.lowering.matmul import contract, narrowed, wide_contract
from keras_gpubackend.ir import Shape, Value, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.ir.primitives import Padding
from keras_gpubackend.ir.primitives.products import product_dtype
from keras_gpubackend.skeletons.lowering import Lowering

MOST_OVERLAP = 4  # From so many windows over each position, they would dwarf the result in memory.


def conv(build: Lowering, x: Value, kernel: Value, **geometry: Any) -> Value:
    if build.predicts and kernel in build.invariant and (fast := _by_winograd(build, x, kernel, **geometry)):
        return fast
    if depthwise.applies(build, x, x.shape[-1], kernel.shape):
        return depthwise.conv(build, x, kernel, **geometry)
    if narrow := _narrow(build, x, kernel.shape, **geometry):
        return narrowed(build, narrow.conv(kernel), x)
    if aligned := _aligned_channels(build, x, kernel.shape):
        x = _with_channels(build, x, -1, aligned)
        kernel = build.stored(_with_channels(build, kernel, -2, aligned))  # Once, if it is invariant.
    *window, channels, filters = kernel.shape
    groups, taps = x.shape[-1] // channels, math.prod(window)
    windows, outer = _windows(build, x, tuple(window), channels, **geometry)
    if _has_no_tiles(channels, filters, groups):
        left = build.reshape(build.widened(windows), math.prod(outer), taps, groups, 1)
        right = build.reshape(build.widened(kernel), taps, groups, filters // groups)
        return build.reshape(narrowed(build, build.sum(build("mul", left, right), [1]), x), *outer, filters)
    # Along the last spatial axis, neighbouring taps are neighbours in memory.
    run = channels * window[-1] if groups == geometry["dilations"][-1] == 1 else channels
    depth = taps * channels // run, run
    left = build.reshape(build.transpose(windows, 2, 0, 1, 3), groups, math.prod(outer), *depth)
    right = build.transpose(build.reshape(kernel, *depth, groups, filters // groups), 2, 0, 1, 3)
    return build.reshape(build.transpose(contract(build, left, right), 1, 0, 2), *outer, filters)


def _by_winograd(build: Lowering, x: Value, kernel: Value, **geometry: Any) -> Value | None:
    if not (fast := Winograd.where_it_pays(build, x.shape, kernel.shape, x.dtype, **geometry)):
        return None
    y, (*window, channels, filters) = fast.conv(x, kernel), kernel.shape
    if build.target.options.math == "fast":
        return y
    # The transforms subtract an infinity from itself, and overflow sooner than the direct sum does.
    windows, outer = _windows(build, x, tuple(window), channels, **geometry)
    rows, depth = math.prod(outer), math.prod(window) * channels
    operands = (y, rows, filters), (windows, rows, depth), (kernel, depth, filters)
    return build.reshape(build("repair", *(build.reshape(z, 1, m, n) for z, m, n in operands)), *y.shape)


def kernel_gradient(build: Lowering, x: Value, upstream: Value, *, shape: Shape, **geometry: Any) -> Value:
    is_fast = build.target.options.math == "fast"
    if is_fast and (fast := Winograd.where_it_pays(build, x.shape, shape, x.dtype, **geometry)):
        return fast.kernel_gradient(x, upstream)
    if depthwise.applies(build, x, x.shape[-1], shape):
        padded = build.pad(x, *_padded(x.shape, geometry["padding"]))
        if own := depthwise.kernel_gradient(
            build, padded, upstream, shape, geometry["strides"], geometry["dilations"]
        ):
            return own
    if narrow := _narrow(build, x, shape, **geometry):
        total = narrow.kernel_gradient(upstream)
        if narrow.pads_upstream:
            total = _repaired_kernel_gradient(build, total, x, upstream, **geometry)
        return narrowed(build, total, x)
    if aligned := _aligned_channels(build, x, shape):
        x, wider = _with_channels(build, x, -1, aligned), (*shape[:-2], aligned, shape[-1])
        return build.slice(
            kernel_gradient(build, x, upstream, shape=wider, **geometry), (0,) * len(shape), shape
        )
    *window, channels, filters = shape
    groups, taps = x.shape[-1] // channels, math.prod(window)
    windows, outer = _windows(build, x, tuple(window), channels, **geometry)
    if _has_no_tiles(channels, filters, groups):
        left = build.reshape(build.widened(windows), math.prod(outer), taps, groups, 1)
        right = build.reshape(build.widened(upstream), math.prod(outer), 1, groups, filters // groups)
        return build.reshape(narrowed(build, build.sum(build("mul", left, right), [0]), x), *shape)
    pointwise = taps == math.prod(geometry["strides"]) == 1
    depth = (1, math.prod(outer)) if pointwise else (math.prod(outer[:-1]), outer[-1])
    left = build.reshape(build.transpose(windows, 2, 1, 3, 0), groups, taps * channels, *depth)
    right = build.transpose(build.reshape(upstream, *depth, groups, filters // groups), 2, 0, 1, 3)
    return build.reshape(build.transpose(contract(build, left, right), 1, 0, 2), *shape)


def _repaired_kernel_gradient(
    build: Lowering, total: Value, x: Value, upstream: Value, **geometry: Any
) -> Value:
    """Zeros that were added to `upstream` have carried any NaN in `x` to taps that never meet it."""
    *window, channels, filters = total.shape
    windows, outer = _windows(build, x, tuple(window), channels, **geometry)
    groups, rows, depth = x.shape[-1] // channels, math.prod(window) * channels, math.prod(outer)
    left = build.reshape(build.transpose(windows, 2, 1, 3, 0), groups, rows, depth)
    fast, right = (
        build.transpose(build.reshape(z, n, groups, filters // groups), 1, 0, 2)
        for z, n in ((total, rows), (upstream, depth))
    )
    return build.reshape(build.transpose(build("repair", fast, left, right), 1, 0, 2), *total.shape)


def input_gradient(
    build: Lowering,
    upstream: Value,
    kernel: Value,
    *,
    shape: Shape,
    strides: Shape,
    padding: Padding,
    dilations: Shape,
) -> Value:
    geometry: dict[str, Any] = {"strides": strides, "padding": padding, "dilations": dilations}
    is_fast = build.target.options.math == "fast"
    if is_fast and (fast := Winograd.where_it_pays(build, shape, kernel.shape, kernel.dtype, **geometry)):
        windows, sizes = fast.input_gradient(upstream, kernel)
        return _folded(
            build, windows, shape, padding, sizes=sizes, strides=(fast.side,) * 2, dilations=dilations
        )
    if depthwise.applies(build, upstream, shape[-1], kernel.shape) and (
        own := depthwise.input_gradient(build, upstream, kernel, shape, **geometry)
    ):
        return own
    *window, channels, filters = kernel.shape
    groups, taps = shape[-1] // channels, math.prod(window)
    grouped = (taps, channels, groups, filters // groups)
    margins = tuple(
        ((k - 1) * d - low, (k - 1) * d - high) for k, d, (low, high) in zip(window, dilations, padding)
    )
    if math.prod(strides) == 1 and min(map(min, margins)) >= 0:
        # A convolution itself, with the kernel flipped and its two channel axes swapped.
        flipped = build.slice(build.reshape(kernel, *grouped), (taps - 1, 0, 0, 0), grouped, (-1, 1, 1, 1))
        swapped = build.reshape(build.transpose(flipped, 0, 3, 2, 1), *window, filters // groups, shape[-1])
        geometry["padding"] = margins
        return _by_winograd(build, upstream, swapped, **geometry) or build(
            "conv", upstream, swapped, **geometry
        )
    overlap = taps / math.prod(strides)
    # Folding has its vectors along the channels. It still beats phases that need several convolutions.
    is_thin = build.target.policy.vectorizes_channels and shape[-1] < build.target.profile.vector_width
    is_thin = is_thin and overlap > 1 and all(map(divides, strides, window))
    if (
        (overlap >= MOST_OVERLAP or is_thin)
        and filters != groups
        and all(1 in pair for pair in zip(strides, dilations))
    ):
        return _by_phases(build, upstream, kernel, shape, **geometry)
    # With strides most of that convolution would multiply zeros, so each window is computed and folded in.
    swapped = build.transpose(build.reshape(kernel, *grouped), 2, 3, 0, 1)
    rows = build.reshape(upstream, math.prod(upstream.shape[:-1]), groups, 1, filters // groups)
    if filters == groups:
        parts = build(
            "mul",
            build.widened(build.transpose(rows, 0, 2, 1, 3)),
            build.widened(build.transpose(swapped, 1, 2, 0, 3)),
        )
    else:
        right = build.reshape(swapped, groups, 1, filters // groups, taps * channels)
        # Where windows overlap, they are parts of one sum, which is rounded once.
        overlaps = any(k > s // math.gcd(s, d) for k, s, d in zip(window, strides, dilations))
        multiply = wide_contract if overlaps else contract
        parts = multiply(build, build.transpose(rows, 1, 0, 2, 3), right)
        parts = build.transpose(build.reshape(parts, groups, rows.shape[0], taps, channels), 1, 2, 0, 3)
    windows = build.reshape(parts, *upstream.shape[:-1], *window, shape[-1])
    sizes = _padded(shape, padding)[1][1:-1]
    total = _folded(build, windows, shape, padding, sizes=sizes, strides=strides, dilations=dilations)
    return narrowed(build, total, upstream)


def _has_no_tiles(channels: int, filters: int, groups: int) -> bool:
    """With a few filters for each channel there is no product to tile, and vectors run along the channels."""
    return channels == 1 < groups and filters < 8 * groups


def _by_phases(
    build: Lowering,
    upstream: Value,
    kernel: Value,
    shape: Shape,
    strides: Shape,
    padding: Padding,
    dilations: Shape,
) -> Value:
    """Positions that are a stride apart meet the same few taps. So an unstrided convolution gives such
    phases, as channels of its own, and a view interleaves them.

    Where a stride does not divide the window, the last phases have a tap fewer, and a convolution of their
    own: a tap of zero would spread a NaN.
    """
    *window, channels, filters = kernel.shape
    rank, groups, taps = len(window), shape[-1] // channels, list(map(ceil_div, window, strides))
    counts = [n + (k - 1) * d + (s > 1) for n, k, d, s in zip(upstream.shape[1:], taps, dilations, strides)]

    def convolved(part: Value, phases: Shape) -> Value:
        """`part` is the kernel as (taps, phases) for each axis, then (channels, filters)."""
        own = part.shape[: 2 * rank : 2]
        result = shape[0], *counts, groups, *phases, channels
        if not part.size:
            return build.full(result, 0, product_dtype(upstream, kernel))
        split = build.reshape(part, *part.shape[:-1], groups, filters // groups)
        starts, steps = [n for count in own for n in (count - 1, 0)], (-1, 1) * rank
        flipped = build.slice(split, (*starts, 0, 0, 0), split.shape, (*steps, 1, 1, 1))
        order = *range(0, 2 * rank, 2), 2 * rank + 2, 2 * rank + 1, *range(1, 2 * rank, 2), 2 * rank
        weights = build.reshape(
            build.transpose(flipped, *order), *own, filters // groups, math.prod(phases) * shape[-1]
        )
        margins = tuple(
            ((k - 1) * d, (most - 1) * d + (s > 1)) for k, most, d, s in zip(own, taps, dilations, strides)
        )
        y = build("conv", upstream, weights, strides=(1,) * rank, padding=margins, dilations=dilations)
        return build.reshape(y, *result)

    def joined(part: Value, phases: Shape) -> Value:
        """Split the next axis of the window by phase. The earlier ones have `phases`."""
        if (axis := len(phases)) == rank:
            return convolved(part, phases)
        (fewest, longer), stride, results = divmod(int(window[axis]), strides[axis]), strides[axis], []
        before, after = part.shape[: 2 * axis], part.shape[2 * axis + 1 :]
        for first, count, own in ((0, longer, fewest + 1), (longer, stride - longer, fewest)):
            if count:
                line = build.reshape(part, math.prod(before), window[axis], math.prod(after))
                line = build.slice(line, (0, first, 0), (line.shape[0], window[axis] - first, line.shape[2]))
                picked = build("unfold", line, window=(count,), strides=(stride,), dilations=(1,))
                results.append(joined(build.reshape(picked, *before, own, count, *after), (*phases, count)))
        return build("concatenate", *results, axis=rank + 2 + axis)

    y = joined(kernel, ())
    order = 0, *(axis for i in range(1, rank + 1) for axis in (i, i + rank + 1)), rank + 1, 2 * rank + 2
    padded = build.reshape(
        build.transpose(y, *order), shape[0], *map(operator.mul, counts, strides), shape[-1]
    )
    return build.slice(padded, _padded(shape, padding)[0], shape)


def _folded(build: Lowering, windows: Value, shape: Shape, padding: Padding, **geometry: Shape) -> Value:
    """Fold windows of a padded tensor into `shape`, without computing the padding."""
    taps, rank = build("spread", windows, **geometry), len(padding)
    starts = (0, *(low for low, _ in padding), *(0,) * (rank + 1))
    return build.sum(
        build.slice(taps, starts, (*shape[:-1], *taps.shape[rank + 1 :])), range(rank + 1, 2 * rank + 1)
    )


def _padded(shape: Shape, padding: Padding) -> tuple[Shape, Shape]:
    """Return where a tensor of `shape` starts once padded, and the padded shape."""
    widths = ((0, 0), *padding, (0, 0))
    return tuple(low for low, _ in widths), tuple(n + (low + high) for n, (low, high) in zip(shape, widths))


def _narrow(
    build: Lowering, x: Value, kernel: Shape, padding: Padding, **geometry: Shape
) -> Narrow | FewFilters | None:
    form = Narrow if Narrow.applies(build, x, kernel) else FewFilters
    return form.of(build, build.pad(x, *_padded(x.shape, padding)), kernel, **geometry)


def _aligned_channels(build: Lowering, x: Value, kernel: Shape) -> int:
    """Return the channels, if more, with which the target's product reads a window in whole vectors."""
    unit, channels = build.target.gemm(x.dtype).alignment, x.shape[-1]
    # Zeros must not double the work. A pointwise product pads for itself, where that is worth a launch.
    pays = channels == kernel[-2] and 2 * nominal(channels) > unit and math.prod(kernel[:-2]) > 1
    return ceil_div(channels, unit) * unit if pays and not divides(unit, channels) else 0


def _with_channels(build: Lowering, x: Value, axis: int, channels: int) -> Value:
    shape = list(x.shape)
    shape[axis] = channels
    return build.pad(x, (0,) * len(shape), shape)


def _windows(
    build: Lowering,
    x: Value,
    window: Shape,
    channels: int,
    *,
    strides: Shape,
    padding: Padding,
    dilations: Shape,
) -> tuple[Value, Shape]:
    """Return the windows as (positions, taps, groups, channels), and the shape of the positions."""
    padded, groups = build.pad(x, *_padded(x.shape, padding)), x.shape[-1] // channels
    windows = build("unfold", padded, window=window, strides=strides, dilations=dilations)
    outer = windows.shape[: 1 + len(window)]
    return build.reshape(windows, math.prod(outer), math.prod(window), groups, channels), outer


GRADIENTS = {"conv_input_gradient": input_gradient, "conv_kernel_gradient": kernel_gradient}
