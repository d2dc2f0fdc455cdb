"""Lowering convolutions that have so few filters per group that a CPU's vectors would be mostly empty.

Each becomes a depthwise convolution over a view of the input. The view has one channel for each filter, and
one row for each input channel and each tap that the depthwise window does not cover. If even all the filters
cannot fill a vector, several adjacent outputs are packed into the channels too.
"""

import math

from keras_gpubackend.compiler.lowering.conv import depthwise
from keras_gpubackend.compiler.lowering.conv.problem import ConvProblem
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import ceil_div, divides, gcd
from keras_gpubackend.skeletons.lowering import Lowering

MAX_WEIGHTS = 2**17  # The kernel's gradient may be accumulated on a work-item's stack.


class SmallGroups:
    """The view `image` is (output rows, `rows`, columns, `channels`). Each column holds `pack` outputs."""

    def __init__(self, build: Lowering, conv: ConvProblem, x: Value) -> None:
        self.build, self.conv, x = build, conv, conv.padded(build, x)
        policy, lanes = build.target.policy, build.target.profile.vector_width
        (*outer, width, filters), window, strides = conv.output_shape, conv.window, conv.strides
        self.pack = pack = lanes // gcd(lanes, filters) if filters < policy.depthwise_min_channels else 1
        self.output = math.prod(outer), width, filters
        self.padded_output = math.prod(outer), ceil_div(width, pack) * pack, filters
        self.pads_upstream = not divides(pack, width)
        self.taps, self.params = 1, {"strides": (1, 1), "dilations": (1, 1)}
        if pack > 1:
            extra = (self.padded_output[1] - width) * strides[-1]
            x = build.pad(x, (0,) * len(x.shape), (*x.shape[:-2], x.shape[-2] + extra, x.shape[-1]))
        elif window[-1] <= policy.depthwise_width:  # The depthwise window covers the kernel's last axis.
            self.taps = window[-1]
            self.params = {"strides": (1, strides[-1]), "dilations": (1, conv.dilations[-1])}
            window, strides = (*window[:-1], 1), (*strides[:-1], 1)
        windows = build("unfold", x, window=window, strides=strides, dilations=conv.dilations)
        self.rows, self.channels = math.prod(window) * conv.channels, pack * filters
        columns = windows.shape[len(window)] // pack
        leading = self.output[0], columns, pack, math.prod(window), conv.groups
        split = build.reshape(windows, *leading, 1, conv.channels)
        repeated = build.broadcast(split, (*leading, conv.group_filters, conv.channels))
        image = build.transpose(repeated, 0, 3, 6, 1, 2, 4, 5)
        self.image = build.reshape(image, self.output[0], self.rows, columns, self.channels)

    def forward(self, kernel: Value) -> Value:
        build, conv = self.build, self.conv
        weights = build.reshape(kernel, self.rows // conv.channels, self.taps, conv.channels, 1, conv.filters)
        weights = build.broadcast(weights, (*weights.shape[:3], self.pack, conv.filters))
        weights = build.reshape(build.transpose(weights, 0, 2, 1, 3, 4), self.rows, self.taps, self.channels)
        layout = {"sizes": (1, self.padded_output[1] // self.pack), "starts": (0, 0), "spacings": (1, 1)}
        y = build("depthwise", self.image, build.stored(weights), **layout, **self.params)
        y = build.slice(build.reshape(y, *self.padded_output), (0, 0, 0), self.output)
        return build.reshape(y, *conv.output_shape)

    def kernel_gradient(self, upstream: Value) -> Value:
        build, conv, (lines, width, filters) = self.build, self.conv, self.padded_output
        upstream = build.pad(build.reshape(upstream, *self.output), (0, 0, 0), self.padded_output)
        upstream = build.reshape(upstream, lines, 1, width // self.pack, self.channels)
        total = depthwise.split_k_gradient(build, self.image, upstream, (self.rows, self.taps), **self.params)
        total = build.reshape(total, self.rows // conv.channels, conv.channels, self.taps, self.pack, filters)
        return build.reshape(build.transpose(build.sum(total, [3]), 0, 2, 1, 3), *conv.kernel_shape)


def choose(build: Lowering, conv: ConvProblem, x: Value) -> SmallGroups | None:
    policy, lanes, per_group = build.target.policy, build.target.profile.vector_width, conv.group_filters
    if not (policy.vectorizes_channels and depthwise.has_skeleton(build, conv)):
        return None
    # A vector of the view must hold whole groups, and come from a few contiguous loads and a shuffle.
    whole_groups = gcd(conv.filters, lanes) % per_group == 0
    can_shuffle = whole_groups and conv.channels <= policy.shuffled_loads * per_group
    fills_vectors = per_group < min(lanes, conv.filters) and conv.filters >= policy.depthwise_min_channels
    is_one_large_filter = conv.filters == 1 and conv.taps > 9
    pays = conv.channels == per_group == 1 or (can_shuffle and (fills_vectors or is_one_large_filter))
    return SmallGroups(build, conv, x) if pays and math.prod(conv.kernel_shape) <= MAX_WEIGHTS else None
