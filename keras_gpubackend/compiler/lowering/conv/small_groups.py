"""Lowering convolutions with a few filters in each group, which would leave a CPU's vectors mostly empty.

Each becomes a depthwise convolution of a view. The view has one channel for each filter, and one row for
each term of a result that the kernel's last axis does not account for. Where even all the filters are too
few, neighbouring results count as channels too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from keras_gpubackend.compiler.lowering.conv import depthwise
from keras_gpubackend.ir import Shape, Value
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.ir.primitives.views import window_counts
from keras_gpubackend.skeletons.lowering import Lowering

MOST_WEIGHTS = 2**17  # Their gradient may be on a work-item's stack.


class Narrow(NamedTuple):
    """`image` is (lines, terms, columns, channels). Of a line's `results`, `together` make one position."""

    build: Lowering
    image: Value
    kernel: Shape
    results: Shape
    together: int
    taps: int
    geometry: dict[str, Shape]

    @staticmethod
    def applies(build: Lowering, x: Value, kernel: Shape) -> bool:
        (inputs, filters), width = kernel[-2:], build.target.profile.vector_width
        policy = build.target.policy
        if not (policy.vectorizes_channels and depthwise.is_available(build, x, kernel)):
            return False
        outputs = filters // (x.shape[-1] // inputs)
        is_shuffled = math.gcd(filters, width) % outputs == 0 and inputs <= policy.shuffled_loads * outputs
        fills = outputs < min(width, filters) and filters >= policy.depthwise_min_channels and is_shuffled
        is_thin = filters == 1 and is_shuffled and math.prod(kernel[:-2]) > 9
        return math.prod(kernel) <= MOST_WEIGHTS and (fills or inputs == outputs == 1 or is_thin)

    @staticmethod
    def of(build: Lowering, x: Value, kernel: Shape, strides: Shape, dilations: Shape) -> Narrow:
        """`x` comes padded."""
        *window, inputs, filters = kernel
        groups, width = x.shape[-1] // inputs, build.target.profile.vector_width
        sizes = window_counts(x.shape[1:-1], tuple(window), strides, dilations)
        results = x.shape[0], *sizes, filters
        together = (
            width // math.gcd(width, filters) if filters < build.target.policy.depthwise_min_channels else 1
        )
        taps = 1
        geometry: dict[str, Shape] = {"strides": (1, 1), "dilations": (1, 1)}
        if together > 1:
            more = (ceil_div(sizes[-1], together) * together - sizes[-1]) * strides[-1]
            x = build.pad(x, (0,) * len(x.shape), (*x.shape[:-2], x.shape[-2] + more, x.shape[-1]))
        elif window[-1] <= build.target.policy.depthwise_width:
            taps, geometry = window[-1], {"strides": (1, strides[-1]), "dilations": (1, dilations[-1])}
            window, strides = [*window[:-1], 1], (*strides[:-1], 1)
        windows = build("unfold", x, window=tuple(window), strides=strides, dilations=dilations)
        lines, terms = math.prod(results[:-2]), math.prod(window)
        columns = windows.shape[len(window)] // together
        split = build.reshape(windows, lines, columns, together, terms, groups, 1, inputs)
        repeated = build.broadcast(split, (*split.shape[:5], filters // groups, inputs))
        image = build.transpose(repeated, 0, 3, 6, 1, 2, 4, 5)
        image = build.reshape(image, lines, terms * inputs, columns, together * filters)
        return Narrow(build, image, kernel, results, together, taps, geometry)

    @property
    def pads_upstream(self) -> bool:
        return not divides(self.together, self.results[-2])

    @property
    def _line(self) -> Shape:
        """The results of a line, with those that fill its last position."""
        return (
            self.image.shape[0],
            ceil_div(self.results[-2], self.together) * self.together,
            self.results[-1],
        )

    def conv(self, kernel: Value) -> Value:
        build, (inputs, filters), (lines, length, _) = self.build, self.kernel[-2:], self._line
        rows, channels = self.image.shape[1::2]
        weights = build.reshape(kernel, rows // inputs, self.taps, inputs, 1, filters)
        weights = build.broadcast(weights, (*weights.shape[:3], self.together, filters))
        weights = build.reshape(build.transpose(weights, 0, 2, 1, 3, 4), rows, self.taps, channels)
        y = build(
            "depthwise",
            self.image,
            build.stored(weights),
            sizes=(1, length // self.together),
            starts=(0, 0),
            spacings=(1, 1),
            **self.geometry,
        )
        y = build.slice(build.reshape(y, *self._line), (0, 0, 0), (lines, *self.results[-2:]))
        return build.reshape(y, *self.results)

    def kernel_gradient(self, upstream: Value) -> Value:
        build, (inputs, filters), (lines, length, _) = self.build, self.kernel[-2:], self._line
        rows, channels = self.image.shape[1::2]
        upstream = build.pad(build.reshape(upstream, lines, *self.results[-2:]), (0, 0, 0), self._line)
        upstream = build.reshape(upstream, lines, 1, length // self.together, channels)
        total = depthwise.summed(build, self.image, upstream, (rows, self.taps), **self.geometry)
        total = build.sum(
            build.reshape(total, rows // inputs, inputs, self.taps, self.together, filters), [3]
        )
        return build.reshape(build.transpose(total, 0, 2, 1, 3), *self.kernel)
