"""Lowering depthwise convolutions and their gradients to the depthwise skeletons."""

import math

from keras_gpubackend.codegen.views import is_plain_view
from keras_gpubackend.compiler.lowering.conv.problem import ConvProblem
from keras_gpubackend.compiler.lowering.matmul import narrowed
from keras_gpubackend.ir import Shape, Value, dtypes, is_dynamic, nominal
from keras_gpubackend.ir.builder import number, without_reshapes
from keras_gpubackend.ir.dim import are_same
from keras_gpubackend.skeletons.gemm.common import MAX_SERIAL_TERMS
from keras_gpubackend.skeletons.lowering import Lowering


def has_skeleton(build: Lowering, conv: ConvProblem) -> bool:
    is_offered = build.target.offers("depthwise") and conv.taps >= build.target.policy.depthwise_min_taps
    return is_offered and conv.dtype in dtypes.FLOATS and not is_dynamic(*conv.kernel_shape)


def applies(build: Lowering, conv: ConvProblem) -> bool:
    policy, is_depthwise = build.target.policy, conv.channels == 1 < conv.groups and len(conv.window) <= 2
    fits = conv.filters >= policy.depthwise_min_channels and conv.window[-1] <= policy.depthwise_width
    return is_depthwise and fits and has_skeleton(build, conv)


def forward(build: Lowering, conv: ConvProblem, x: Value, kernel: Value) -> Value:
    starts, node = conv.pad_starts[1:-1], x.node
    if node and node.op == "pad" and number(node.inputs[1]) == 0 and set(node.params["steps"]) == {1}:
        inner = node.inputs[0]
        if are_same([inner.shape[0], inner.shape[-1]], [x.shape[0], x.shape[-1]]):  # Merge the two paddings.
            x, starts = inner, tuple(a + b for a, b in zip(starts, node.params["starts"][1:]))
    x = _repeat_channels(build, x, conv.filters)
    steps = {"spacings": (1, 1), "strides": conv.strides, "dilations": conv.dilations}
    return narrowed(build, _depthwise(build, x, kernel, conv.output_sizes, starts, **steps), x)


def input_gradient(build: Lowering, conv: ConvProblem, upstream: Value, kernel: Value) -> Value | None:
    """The gradient is a convolution, with the flipped kernel, of `upstream` dilated by the strides."""
    window, shape = conv.window, conv.input_shape
    starts = tuple((k - 1) * d - low for k, d, (low, _) in zip(window, conv.dilations, conv.padding))
    if conv.has_strided_dilation or is_dynamic(*starts):
        return None
    last_tap, backwards = [k - 1 for k in window], [-1] * len(window)
    flipped = build.slice(kernel, (*last_tap, 0, 0), kernel.shape, (*backwards, 1, 1))
    steps = {"spacings": conv.strides, "strides": (1, 1), "dilations": conv.dilations}
    per_filter = _depthwise(build, upstream, flipped, shape[1:-1], starts, **steps)
    total = build.sum(build.reshape(per_filter, *shape, per_filter.shape[-1] // shape[-1]), [len(shape)])
    return narrowed(build, total, upstream)


def kernel_gradient(build: Lowering, conv: ConvProblem, x: Value, upstream: Value) -> Value | None:
    if nominal(upstream.shape[-2]) > MAX_SERIAL_TERMS and not build.target.policy.loops_over_blocks:
        return None
    image = _as_image(build, _repeat_channels(build, conv.padded(build, x), conv.filters))
    window, strides, dilations = map(_as_2d, (conv.window, conv.strides, conv.dilations))
    total = split_k_gradient(build, image, _as_image(build, upstream), window, strides, dilations)
    return build.reshape(narrowed(build, total, x), *conv.kernel_shape)


def split_k_gradient(
    build: Lowering, x: Value, upstream: Value, window: Shape, strides: Shape, dilations: Shape
) -> Value:
    """Return the kernel's gradient as (*window, channels) in float32. Each split sums some image rows."""
    (batch, height, width, channels), target = map(nominal, upstream.shape), build.target
    per_row = 1 if target.policy.loops_over_blocks else window[0] * channels // target.profile.vector_width
    chunk = min(batch * height * per_row // (4 * target.saturating_items), MAX_SERIAL_TERMS // width)
    chunk = max(chunk, 1, target.policy.depthwise_terms_per_tap * math.prod(window) // width)
    params = {"window": window, "strides": strides, "dilations": dilations}
    return build.sum(build("depthwise_gradient", x, upstream, chunk=chunk, **params), [0])


def _depthwise(
    build: Lowering, x: Value, kernel: Value, sizes: Shape, starts: Shape, **steps: Shape
) -> Value:
    weights = _contiguous(build, build.reshape(kernel, *_as_2d(kernel.shape[:-2]), x.shape[-1]))
    params = {name: _as_2d(each) for name, each in (steps | {"sizes": sizes}).items()}
    y = build("depthwise", _as_image(build, x), weights, starts=_as_2d(starts, 0), **params)
    return build.reshape(y, x.shape[0], *sizes, x.shape[-1])


def _repeat_channels(build: Lowering, x: Value, filters: int) -> Value:
    """Repeat each channel once for each of its filters."""
    copies = build.broadcast(build.reshape(x, *x.shape, 1), (*x.shape, filters // x.shape[-1]))
    return build.reshape(copies, *x.shape[:-1], filters) if filters > x.shape[-1] else x


def _as_2d(sizes: Shape, default: int = 1) -> Shape:
    """A sequence is treated as an image with one row."""
    return (default, *sizes)[-2:]


def _as_image(build: Lowering, x: Value) -> Value:
    return _contiguous(build, build.reshape(x, x.shape[0], *_as_2d(x.shape[1:-1]), x.shape[-1]))


def _contiguous(build: Lowering, x: Value) -> Value:
    """Copy a strided view into a row-major buffer. Any other operand is materialized anyway."""
    return build.stored(x) if is_plain_view(without_reshapes(x)) else x
