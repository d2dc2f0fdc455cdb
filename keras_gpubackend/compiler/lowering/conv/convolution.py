"""Choosing an algorithm for a convolution and its gradients.

The default is an implicit GEMM, which is a matmul over an im2col view that is never copied.
"""

import math
import operator
from typing import Any

from keras_gpubackend.compiler.lowering.conv import depthwise, few_filters, small_groups, winograd
from keras_gpubackend.compiler.lowering.conv.problem import ConvProblem
from keras_gpubackend.compiler.lowering.matmul import contract, narrowed, wide_contract
from keras_gpubackend.ir import Shape, Value, dtypes, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.ir.primitives.contractions import matmul_dtype
from keras_gpubackend.skeletons.lowering import Lowering

MAX_OVERLAP = 4  # With this many windows over each position, storing them would take far too much memory.
MATRIX_CHANNELS = 4  # With matrix units, a convolution's channels are padded to a multiple of this,
WORTH_PADDING = 2**28  # if it has this many multiply-adds.


def forward(build: Lowering, x: Value, kernel: Value, **params: Any) -> Value:
    conv = ConvProblem(x.dtype, x.shape, kernel.shape, **params)
    if build.predicts and kernel in build.invariant and (y := _by_winograd(build, x, kernel, **params)):
        return y
    if depthwise.applies(build, conv):
        return depthwise.forward(build, conv, x, kernel)
    if rewrite := small_groups.choose(build, conv, x) or few_filters.choose(build, conv, x):
        return narrowed(build, rewrite.forward(kernel), x)
    if channels := _aligned_channels(build, conv):
        x, params = _with_channels(build, conv, x, channels, params)
        kernel = build.stored(_pad_axis(build, kernel, -2, channels))  # An invariant kernel is padded once.
        conv = ConvProblem(x.dtype, x.shape, kernel.shape, **params)
    windows = conv.im2col(build, x)
    if _is_too_small_for_gemm(conv):
        y = _multiply_and_sum(build, windows, kernel, (conv.taps, conv.groups, conv.group_filters), axis=1)
        return build.reshape(y, *conv.output_shape)
    # K is split into runs that are contiguous in memory, as adjacent taps of the last spatial axis may be.
    run = conv.channels * conv.window[-1] if conv.groups == conv.dilations[-1] == 1 else conv.channels
    k = conv.taps * conv.channels // run, run
    left = build.reshape(build.transpose(windows, 2, 0, 1, 3), conv.groups, conv.positions, *k)
    return _ungrouped(build, contract(build, left, _grouped(build, conv, kernel, *k)), conv.output_shape)


def _by_winograd(build: Lowering, x: Value, kernel: Value, **params: Any) -> Value | None:
    conv = ConvProblem(x.dtype, x.shape, kernel.shape, **params)
    if not (algorithm := winograd.choose(build, conv)):
        return None
    y = algorithm.forward(x, kernel)
    if build.target.options.math == "fast":
        return y
    # The transforms subtract an infinity from itself, and overflow sooner than the direct sum does.
    m, n, k = conv.positions, conv.filters, conv.taps * conv.channels
    operands = (y, m, n), (conv.im2col(build, x), m, k), (kernel, k, n)
    return build.reshape(build("repair", *(build.reshape(z, 1, *shape) for z, *shape in operands)), *y.shape)


def kernel_gradient(build: Lowering, x: Value, upstream: Value, *, shape: Shape, **params: Any) -> Value:
    conv = ConvProblem(x.dtype, x.shape, shape, **params)
    if build.target.options.math == "fast" and (algorithm := winograd.choose(build, conv)):
        return algorithm.kernel_gradient(x, upstream)
    if depthwise.applies(build, conv) and (gradient := depthwise.kernel_gradient(build, conv, x, upstream)):
        return gradient
    m = conv.taps * conv.channels

    def operands(*k: int) -> tuple[Value, Value]:
        left = build.reshape(build.transpose(conv.im2col(build, x), 2, 1, 3, 0), conv.groups, m, *k)
        return left, _grouped(build, conv, upstream, *k)

    if rewrite := small_groups.choose(build, conv, x) or few_filters.choose(build, conv, x):
        gradient = rewrite.kernel_gradient(upstream)
        if rewrite.pads_upstream:  # Those zeros carry a NaN in `x` to taps that never meet it.
            repaired = build("repair", _grouped(build, conv, gradient, m), *operands(conv.positions))
            gradient = _ungrouped(build, repaired, shape)
        return narrowed(build, gradient, x)
    if channels := _aligned_channels(build, conv):
        x, params = _with_channels(build, conv, x, channels, params)
        wider = (*conv.window, channels, conv.filters)
        return build.slice(
            kernel_gradient(build, x, upstream, shape=wider, **params), [0] * len(shape), shape
        )
    if _is_too_small_for_gemm(conv):
        grouped = conv.positions, 1, conv.groups, conv.group_filters
        return build.reshape(_multiply_and_sum(build, conv.im2col(build, x), upstream, grouped, 0), *shape)
    is_pointwise = conv.taps == math.prod(conv.strides) == 1
    k = (1, conv.positions) if is_pointwise else (math.prod(conv.output_shape[:-2]), conv.output_shape[-2])
    return _ungrouped(build, contract(build, *operands(*k)), shape)


def input_gradient(build: Lowering, upstream: Value, kernel: Value, *, shape: Shape, **params: Any) -> Value:
    conv = ConvProblem(kernel.dtype, shape, kernel.shape, **params)
    if build.target.options.math == "fast" and (algorithm := winograd.choose(build, conv)):
        tiles = algorithm.input_gradient(upstream, kernel)
        return _col2im(build, conv, tiles, algorithm.covered_sizes, (algorithm.tile,) * 2)
    if depthwise.applies(build, conv) and (dx := depthwise.input_gradient(build, conv, upstream, kernel)):
        return dx
    window, strides, dilations = conv.window, conv.strides, conv.dilations
    groups, taps, filters = conv.groups, conv.taps, conv.group_filters
    weights = build.reshape(kernel, taps, conv.channels, groups, filters)
    padding = tuple(
        ((k - 1) * d - low, (k - 1) * d - high) for k, d, (low, high) in zip(window, dilations, conv.padding)
    )
    if math.prod(strides) == 1 and min(map(min, padding)) >= 0:
        # The gradient is itself a convolution, with the kernel flipped and its two channel axes swapped.
        flipped = build.slice(weights, (taps - 1, 0, 0, 0), weights.shape, (-1, 1, 1, 1))
        weights = build.reshape(build.transpose(flipped, 0, 3, 2, 1), *window, filters, shape[-1])
        params["padding"] = padding
        return _by_winograd(build, upstream, weights, **params) or build("conv", upstream, weights, **params)
    overlap = taps / math.prod(strides)
    # col2im vectorizes along the channels. With few of them, phases are faster if one convolution gives all.
    few_channels = build.target.policy.vectorizes_channels and shape[-1] < build.target.profile.vector_width
    prefers_phases = few_channels and overlap > 1 and all(map(divides, strides, window))
    if (overlap >= MAX_OVERLAP or prefers_phases) and filters != 1 and not conv.has_strided_dilation:
        return _by_phases(build, conv, upstream, kernel)
    # With strides that convolution would mostly multiply zeros. So compute each window, then apply col2im.
    weights = build.transpose(weights, 2, 3, 0, 1)
    rows = build.reshape(upstream, math.prod(upstream.shape[:-1]), groups, 1, filters)
    if filters == 1:
        left = build.widened(build.transpose(rows, 0, 2, 1, 3))
        windows = build("mul", left, build.widened(build.transpose(weights, 1, 2, 0, 3)))
    else:
        right = build.reshape(weights, groups, 1, filters, taps * conv.channels)
        # Overlapping windows are terms of one sum, which must be rounded only once.
        overlaps = any(k > s // math.gcd(s, d) for k, s, d in zip(window, strides, dilations))
        windows = (wide_contract if overlaps else contract)(build, build.transpose(rows, 1, 0, 2, 3), right)
        windows = build.transpose(build.reshape(windows, *windows.shape[:2], taps, conv.channels), 1, 2, 0, 3)
    windows = build.reshape(windows, *upstream.shape[:-1], *window, shape[-1])
    return narrowed(build, _col2im(build, conv, windows, conv.padded_shape[1:-1], strides), upstream)


def _by_phases(build: Lowering, conv: ConvProblem, upstream: Value, kernel: Value) -> Value:
    """Compute the input's gradient as a sub-pixel convolution.

    A phase is the positions that lie a stride apart, and so meet the same taps. An unstrided convolution
    computes the phases as channels, and a view interleaves them. If a stride does not divide the window, the
    last phases have one tap fewer. They get a separate convolution, since a zero tap would spread a NaN.
    """
    window, strides, dilations = conv.window, conv.strides, conv.dilations
    rank, (batch, *_, channels) = len(window), conv.input_shape
    margins = [(ceil_div(k, s) - 1) * d + (s > 1) for k, d, s in zip(window, dilations, strides)]
    sizes = list(map(operator.add, upstream.shape[1:], margins))

    def convolve(part: Value, phases: Shape) -> Value:
        """`part` is a piece of the kernel, with (taps, phases) for each axis and then (channels, filters)."""
        taps, result = part.shape[: 2 * rank : 2], (batch, *sizes, conv.groups, *phases, conv.channels)
        if not part.size:
            return build.full(result, 0, matmul_dtype(upstream, kernel))
        split = build.reshape(part, *part.shape[:-1], conv.groups, conv.group_filters)
        starts, steps = [n for count in taps for n in (count - 1, 0)], (-1, 1) * rank
        flipped = build.slice(split, (*starts, 0, 0, 0), split.shape, (*steps, 1, 1, 1))
        order = *range(0, 2 * rank, 2), 2 * rank + 2, 2 * rank + 1, *range(1, 2 * rank, 2), 2 * rank
        weights = build.transpose(flipped, *order)
        weights = build.reshape(weights, *taps, conv.group_filters, math.prod(phases) * channels)
        padding = tuple(((k - 1) * d, margin) for k, d, margin in zip(taps, dilations, margins))
        y = build("conv", upstream, weights, strides=(1,) * rank, padding=padding, dilations=dilations)
        return build.reshape(y, *result)

    def split_axis(part: Value, phases: Shape) -> Value:
        """Split the next axis of the window by phase. The earlier axes are already split into `phases`."""
        if (axis := len(phases)) == rank:
            return convolve(part, phases)
        (fewest, longer), stride, results = divmod(int(window[axis]), strides[axis]), strides[axis], []
        before, after = part.shape[: 2 * axis], part.shape[2 * axis + 1 :]
        for first, count, taps in ((0, longer, fewest + 1), (longer, stride - longer, fewest)):
            if count:
                line = build.reshape(part, math.prod(before), window[axis], math.prod(after))
                line = build.slice(line, (0, first, 0), (line.shape[0], window[axis] - first, line.shape[2]))
                line = build("unfold", line, window=(count,), strides=(stride,), dilations=(1,))
                line = build.reshape(line, *before, taps, count, *after)
                results.append(split_axis(line, (*phases, count)))
        return build("concatenate", *results, axis=rank + 2 + axis)

    order = 0, *(axis for i in range(1, rank + 1) for axis in (i, i + rank + 1)), rank + 1, 2 * rank + 2
    interleaved = build.transpose(split_axis(kernel, ()), *order)
    padded = build.reshape(interleaved, batch, *map(operator.mul, sizes, strides), channels)
    return build.slice(padded, conv.pad_starts, conv.input_shape)


def _col2im(build: Lowering, conv: ConvProblem, windows: Value, sizes: Shape, strides: Shape) -> Value:
    """Sum overlapping windows into the padded input of `sizes`, but compute only its unpadded part."""
    taps, rank = build("spread", windows, sizes=sizes, strides=strides, dilations=conv.dilations), len(sizes)
    starts, shape = conv.pad_starts + (0,) * rank, conv.input_shape[:-1] + taps.shape[rank + 1 :]
    return build.sum(build.slice(taps, starts, shape), range(rank + 1, 2 * rank + 1))


def _grouped(build: Lowering, conv: ConvProblem, x: Value, *rows: int) -> Value:
    """View `x`, whose last axis is the filters, as (groups, *rows, filters of one group)."""
    split = build.reshape(x, *rows, conv.groups, conv.group_filters)
    return build.transpose(split, len(rows), *range(len(rows)), len(rows) + 1)


def _ungrouped(build: Lowering, matrices: Value, shape: Shape) -> Value:
    return build.reshape(build.transpose(matrices, 1, 0, 2), *shape)


def _is_too_small_for_gemm(conv: ConvProblem) -> bool:
    """Groups of one channel and a few filters fill no tile. A reduction vectorizes across the groups."""
    return conv.channels == 1 < conv.groups and conv.group_filters < 8


def _multiply_and_sum(build: Lowering, windows: Value, other: Value, shape: Shape, axis: int) -> Value:
    terms = build("mul", build.widened(windows), build.reshape(build.widened(other), *shape))
    return narrowed(build, build.sum(terms, [axis]), other)


def _aligned_channels(build: Lowering, conv: ConvProblem) -> int:
    """Return the channels to pad to, so that the GEMM loads whole vectors, or 0 if that does not pay."""
    alignment, channels = build.target.gemm(conv.dtype).alignment, conv.input_shape[-1]
    is_large = nominal(conv.positions * conv.taps * channels * conv.filters) >= WORTH_PADDING
    if build.target.profile.peak.matrix_flops and conv.dtype in dtypes.FLOATS and is_large:
        alignment = MATRIX_CHANNELS  # Matrix units multiply the zeros in less time than narrow loads take.
    # Padding must not double the work. A 1 x 1 convolution is a plain matmul, which pads by its own rule.
    pays = conv.groups == 1 and 2 * nominal(channels) > alignment and conv.taps > 1
    return ceil_div(channels, alignment) * alignment if pays and not divides(alignment, channels) else 0


def _with_channels(
    build: Lowering, conv: ConvProblem, x: Value, channels: int, params: dict[str, Any]
) -> tuple[Value, dict[str, Any]]:
    """Return `x` padded to `channels`, and the parameters with which to convolve that."""
    if not build.target.gemm(conv.dtype).is_tiled:
        return _pad_axis(build, x, -1, channels), params
    # This GEMM would read through the padding, one element at a time. The copy gets the window's padding too.
    padded = build.pad(x, conv.pad_starts, (*conv.padded_shape[:-1], channels))
    return build.stored(padded), params | {"padding": ((0, 0),) * len(conv.window)}


def _pad_axis(build: Lowering, x: Value, axis: int, size: int) -> Value:
    shape = list(x.shape)
    shape[axis] = size
    return build.pad(x, (0,) * len(shape), shape)
