"""Lowering convolutions that have so few filters that a GEMM's tiles would be mostly empty.

This is the kn2row method: each tap along the window's last axes becomes a filter of its own, and the results
of those filters are shifted and added.
"""

import functools
import math
from typing import Any

from keras_gpubackend.compiler.lowering.conv.problem import ConvProblem
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.skeletons.lowering import Lowering

MAX_TAPS = 64  # The sum over the moved taps is unrolled.
MIN_OVERLAP = 8  # Strides are ignored, which wastes work. That pays only if more windows than this overlap.
MIN_MULTIPLY_ADDS = 2**19  # The multiply-adds below which the extra launch costs more than it saves.


class FewFilters:
    """The first `kept` axes of the window stay in it. The taps along the other axes move to the filters."""

    pads_upstream = True

    def __init__(self, build: Lowering, conv: ConvProblem, x: Value, kept: int) -> None:
        self.build, self.conv, self.x, self.kept = build, conv, conv.padded(build, x), kept
        self.moved = conv.window[kept:]
        ones, moved_taps = (1,) * len(self.moved), math.prod(self.moved)
        self.factored = conv.taps // moved_taps, moved_taps, conv.channels, conv.groups, conv.group_filters
        # The kernel's shape and the parameters of the convolution that replaces `conv`.
        self.wide_kernel = *conv.window[:kept], *ones, conv.channels, moved_taps * conv.filters
        strides, padding = conv.strides[:kept] + ones, ((0, 0),) * len(conv.window)
        self.params: dict[str, Any] = {"strides": strides, "padding": padding, "dilations": conv.dilations}

    def forward(self, kernel: Value) -> Value:
        build, conv = self.build, self.conv
        kernel = build.transpose(build.reshape(kernel, *self.factored), 0, 2, 3, 1, 4)
        kernel = build.reshape(kernel, *self.wide_kernel)
        y = build("conv", build.widened(self.x), build.widened(kernel), **self.params)
        y = build.reshape(y, *y.shape[:-1], conv.groups, y.shape[-1] // conv.groups)
        for axis, taps in enumerate(self.moved, 1 + self.kept):
            shape, starts, steps, parts = list(y.shape), [0] * len(y.shape), [1] * len(y.shape), []
            shape[axis], shape[-1] = conv.output_shape[axis], shape[-1] // taps
            steps[axis] = conv.strides[axis - 1]
            for tap in range(taps):
                starts[axis], starts[-1] = tap * conv.dilations[axis - 1], tap * shape[-1]
                parts.append(build.slice(y, starts, shape, steps))
            y = functools.reduce(functools.partial(build, "add"), parts)
        return build.reshape(y, *conv.output_shape)

    def kernel_gradient(self, upstream: Value) -> Value:
        """Each tap's filters get `upstream`, dilated by the stride and shifted as their results were."""
        build, conv, kept = self.build, self.conv, self.kept
        kept_taps, taps, channels, groups, filters = self.factored
        window, ones = (1,) * kept + self.moved, (1,) * len(conv.window)
        margins = 0, *((k - 1) * d for k, d in zip(window, conv.dilations)), 0
        outer = *upstream.shape[: 1 + kept], *self.x.shape[1 + kept : -1]
        layout = {"starts": margins, "steps": (1, *ones[:kept], *conv.strides[kept:], 1)}
        shape = tuple(n + margin for n, margin in zip((*outer, conv.filters), margins))
        padded = build("pad", upstream, build.full((), 0, upstream.dtype), shape=shape, **layout)
        windows = build("unfold", padded, window=window, strides=ones, dilations=conv.dilations)
        shifted = build.transpose(build.reshape(windows, math.prod(outer), taps, groups, filters), 0, 2, 1, 3)
        shifted = build.stored(build.widened(build.reshape(shifted, *outer, self.wide_kernel[-1])))
        x = build.widened(self.x)
        total = build("conv_kernel_gradient", x, shifted, shape=self.wide_kernel, **self.params)
        total = build.reshape(total, kept_taps, channels, groups, taps, filters)
        flipped = build.slice(total, (0, 0, 0, taps - 1, 0), total.shape, (1, 1, 1, -1, 1))
        return build.reshape(build.transpose(flipped, 0, 3, 1, 2, 4), *conv.kernel_shape)


def choose(build: Lowering, conv: ConvProblem, x: Value) -> FewFilters | None:
    filters, work = conv.group_filters, nominal(math.prod(conv.padded_shape)) * conv.taps
    if is_dynamic(*conv.kernel_shape) or conv.channels == 1 < conv.groups or work < MIN_MULTIPLY_ADDS:
        return None
    if filters > build.target.policy.few_filters:
        return None
    for kept in range(len(conv.window)):
        moved_taps, is_strided = math.prod(conv.window[kept:]), math.prod(conv.strides[kept:]) > 1
        growth = moved_taps * filters / conv.channels  # The size of the results to be added, relative to x.
        if filters == 1 and kept == len(conv.window) - 1:  # The only alternative is a generic reduction.
            pays = growth <= 8 and (not is_strided or conv.taps > MIN_OVERLAP * math.prod(conv.strides))
        else:
            pays = growth <= 2 and not is_strided
        if pays and 1 < moved_taps <= MAX_TAPS:
            return FewFilters(build, conv, x, kept)
    return None
