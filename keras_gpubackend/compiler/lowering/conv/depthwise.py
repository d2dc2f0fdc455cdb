"""Lowering depthwise convolutions and their gradients to a target's own skeletons for them."""

import math

from keras_gpubackend.codegen.views import is_plain_view
from keras_gpubackend.compiler.lowering.matmul import narrowed
from keras_gpubackend.ir import Shape, Value, dtypes, is_dynamic, nominal
from keras_gpubackend.ir.builder import number, without_reshapes
from keras_gpubackend.ir.dim import are_same
from keras_gpubackend.ir.primitives import Padding
from keras_gpubackend.ir.primitives.views import window_counts
from keras_gpubackend.skeletons.gemm.common import LONGEST_SUM
from keras_gpubackend.skeletons.lowering import Lowering


def is_available(build: Lowering, x: Value, kernel: Shape) -> bool:
    return (
        build.target.offers("depthwise")
        and x.dtype in dtypes.FLOATS
        and not is_dynamic(*kernel)
        and math.prod(kernel[:-2]) >= build.target.policy.depthwise_min_taps
    )


def applies(build: Lowering, x: Value, channels: int, kernel: Shape) -> bool:
    """Say whether each of so many `channels` has filters of its own, in at most two dimensions."""
    *window, inputs, filters = kernel
    return (
        is_available(build, x, kernel)
        and inputs == 1 < channels
        and filters >= build.target.policy.depthwise_min_channels
        and len(window) <= 2
        and window[-1] <= build.target.policy.depthwise_width
    )


def conv(
    build: Lowering, x: Value, kernel: Value, strides: Shape, padding: Padding, dilations: Shape
) -> Value:
    padded = tuple(n + (low + high) for n, (low, high) in zip(x.shape[1:-1], padding))
    sizes = window_counts(padded, kernel.shape[:-2], strides, dilations)
    starts = tuple(low for low, _ in padding)
    if (
        (node := x.node)
        and x.op == "pad"
        and number(node.inputs[1]) == 0
        and set(node.params["steps"]) == {1}
    ):
        inner = node.inputs[0]
        if are_same([inner.shape[0], inner.shape[-1]], [x.shape[0], x.shape[-1]]):  # It is more padding.
            x, starts = inner, tuple(a + b for a, b in zip(starts, node.params["starts"][1:]))
    x = _repeated(build, x, kernel.shape[-1])
    return narrowed(
        build, _depthwise(build, x, kernel, sizes, starts, (1,) * len(sizes), strides, dilations), x
    )


def input_gradient(
    build: Lowering,
    upstream: Value,
    kernel: Value,
    shape: Shape,
    strides: Shape,
    padding: Padding,
    dilations: Shape,
) -> Value | None:
    """It is a convolution, with the kernel flipped, of `upstream` spaced out by the strides."""
    if not all(1 in pair for pair in zip(strides, dilations)):
        return None
    window, ones = kernel.shape[:-2], (1,) * len(strides)
    flipped = build.slice(
        kernel, (*(k - 1 for k in window), 0, 0), kernel.shape, (*(-1 for _ in window), 1, 1)
    )
    starts = tuple((k - 1) * d - low for k, d, (low, _) in zip(window, dilations, padding))
    if is_dynamic(*starts):
        return None
    each = _depthwise(build, upstream, flipped, shape[1:-1], starts, strides, ones, dilations)
    total = build.sum(build.reshape(each, *shape, each.shape[-1] // shape[-1]), [len(shape)])
    return narrowed(build, total, upstream)


def kernel_gradient(
    build: Lowering, padded: Value, upstream: Value, shape: Shape, strides: Shape, dilations: Shape
) -> Value | None:
    if nominal(upstream.shape[-2]) > LONGEST_SUM and not build.target.policy.loops_over_blocks:
        return None
    x, upstream = _image(build, _repeated(build, padded, shape[-1])), _image(build, upstream)
    total = summed(build, x, upstream, _pair(shape[:-2]), _pair(strides), _pair(dilations))
    return build.reshape(narrowed(build, total, padded), *shape)


def summed(
    build: Lowering, x: Value, upstream: Value, window: Shape, strides: Shape, dilations: Shape
) -> Value:
    """Return the gradient of a kernel of `window`, as (*window, channels) in float32."""
    (batch, height, width, channels), target = map(nominal, upstream.shape), build.target
    per_row = 1 if target.policy.loops_over_blocks else window[0] * channels // target.profile.vector_width
    items = batch * height * per_row
    chunk = max(min(items // (4 * target.saturating_items), LONGEST_SUM // width), 1)
    chunk = max(chunk, target.policy.depthwise_terms_per_tap * math.prod(window) // width)
    geometry = {"window": window, "strides": strides, "dilations": dilations}
    return build.sum(build("depthwise_gradient", x, upstream, chunk=chunk, **geometry), [0])


def _depthwise(build: Lowering, x: Value, kernel: Value, sizes: Shape, starts: Shape, *steps: Shape) -> Value:
    weights = _in_order(build, build.reshape(kernel, *_pair(kernel.shape[:-2]), x.shape[-1]))
    geometry = dict(zip(("spacings", "strides", "dilations"), map(_pair, steps)))
    y = build("depthwise", _image(build, x), weights, sizes=_pair(sizes), starts=_pair(starts, 0), **geometry)
    return build.reshape(y, x.shape[0], *sizes, x.shape[-1])


def _repeated(build: Lowering, x: Value, filters: int) -> Value:
    """Repeat each channel for each of its filters."""
    copies = build.broadcast(build.reshape(x, *x.shape, 1), (*x.shape, filters // x.shape[-1]))
    return build.reshape(copies, *x.shape[:-1], filters) if filters > x.shape[-1] else x


def _pair(sizes: Shape, missing: int = 1) -> Shape:
    """A sequence is an image of one row."""
    return (missing, *sizes)[-2:]


def _image(build: Lowering, x: Value) -> Value:
    return _in_order(build, build.reshape(x, x.shape[0], *_pair(x.shape[1:-1]), x.shape[-1]))


def _in_order(build: Lowering, x: Value) -> Value:
    """Return `x` such that it will lie in row-major order. Anything but a plain view gets a buffer anyway."""
    return build.stored(x) if is_plain_view(without_reshapes(x)) else x
