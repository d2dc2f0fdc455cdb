"""Lowering convolutions with so few filters that a product's tiles would be mostly empty.

Each tap along the window's last axes becomes a filter of its own, and their results are shifted and added.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from keras_gpubackend.ir import Shape, Value, is_dynamic, nominal
from keras_gpubackend.skeletons.lowering import Lowering

MOST_TAPS = 64  # Their sum is written out.
MOST_OVERLAP = 8  # Of strided windows, which cost the work of those in between.
WORTH_A_LAUNCH = 2**19  # Multiply-adds.


class FewFilters(NamedTuple):
    """The first `kept` axes of the window stay as they are. Its `x` comes padded."""

    build: Lowering
    x: Value
    kernel: Shape
    kept: int
    strides: Shape
    dilations: Shape

    @staticmethod
    def of(build: Lowering, x: Value, kernel: Shape, strides: Shape, dilations: Shape) -> FewFilters | None:
        *window, channels, filters = kernel
        groups = x.shape[-1] // channels
        each, taps = filters // groups, math.prod(window)
        if is_dynamic(*kernel) or channels == 1 < groups or nominal(x.size) * taps < WORTH_A_LAUNCH:
            return None
        if each > build.target.policy.few_filters:
            return None
        for kept in range(len(window)):
            moved, waste = math.prod(window[kept:]), math.prod(strides[kept:])
            growth = moved * each / channels  # From x to the results.
            if each == 1 and kept == len(window) - 1:  # The last resort, before a generic reduction.
                pays = growth <= 8 and (waste == 1 or taps > MOST_OVERLAP * math.prod(strides))
            else:
                pays = growth <= 2 and waste == 1
            if pays and 1 < moved <= MOST_TAPS:
                return FewFilters(build, x, kernel, kept, strides, dilations)
        return None

    @property
    def pads_upstream(self) -> bool:
        return True

    @property
    def _moved(self) -> Shape:
        return self.kernel[self.kept : -2]

    @property
    def _wider(self) -> Shape:
        window = *self.kernel[: self.kept], *(1 for _ in self._moved)
        return *window, self.kernel[-2], math.prod(self._moved) * self.kernel[-1]

    @property
    def _geometry(self) -> dict[str, Any]:
        strides = *self.strides[: self.kept], *(1 for _ in self._moved)
        return {"strides": strides, "padding": ((0, 0),) * len(strides), "dilations": self.dilations}

    @property
    def _parts(self) -> Shape:
        """The kernel as (kept taps, moved taps, channels, groups, filters of each)."""
        (channels, filters), groups = self.kernel[-2:], self.x.shape[-1] // self.kernel[-2]
        return (
            math.prod(self.kernel[: self.kept]),
            math.prod(self._moved),
            channels,
            groups,
            filters // groups,
        )

    def conv(self, kernel: Value) -> Value:
        build, groups = self.build, self._parts[3]
        wider = build.reshape(
            build.transpose(build.reshape(kernel, *self._parts), 0, 2, 3, 1, 4), *self._wider
        )
        y = build("conv", build.widened(self.x), build.widened(wider), **self._geometry)
        y = build.reshape(y, *y.shape[:-1], groups, y.shape[-1] // groups)
        for axis, count in enumerate(self._moved, 1 + self.kept):
            stride, dilation, shape = self.strides[axis - 1], self.dilations[axis - 1], list(y.shape)
            shape[axis], shape[-1] = (
                (shape[axis] - (count - 1) * dilation - 1) // stride + 1,
                shape[-1] // count,
            )
            starts, steps, parts = [0] * len(shape), [1] * len(shape), []
            for tap in range(count):
                starts[axis], starts[-1], steps[axis] = tap * dilation, tap * shape[-1], stride
                parts.append(build.slice(y, starts, tuple(shape), steps))
            y = functools.reduce(functools.partial(build, "add"), parts)
        return build.reshape(y, *y.shape[:-2], self.kernel[-1])

    def kernel_gradient(self, upstream: Value) -> Value:
        """Each tap's filters get the upstream, spaced out by the stride and shifted as their results were."""
        build, kept, (rows, taps, channels, groups, each) = self.build, self.kept, self._parts
        window, ones = (*(1,) * kept, *self._moved), (1,) * len(self.strides)
        margins = 0, *((k - 1) * d for k, d in zip(window, self.dilations)), 0
        whole = *upstream.shape[: 1 + kept], *self.x.shape[1 + kept : -1], self.kernel[-1]
        layout = {"starts": margins, "steps": (1, *ones[:kept], *self.strides[kept:], 1)}
        shape = tuple(n + margin for n, margin in zip(whole, margins))
        padded = build("pad", upstream, build.full((), 0, upstream.dtype), shape=shape, **layout)
        windows = build("unfold", padded, window=window, strides=ones, dilations=self.dilations)
        shifted = build.transpose(
            build.reshape(windows, math.prod(whole[:-1]), taps, groups, each), 0, 2, 1, 3
        )
        shifted = build.stored(build.widened(build.reshape(shifted, *whole[:-1], self._wider[-1])))
        total = build(
            "conv_kernel_gradient", build.widened(self.x), shifted, shape=self._wider, **self._geometry
        )
        total = build.reshape(total, rows, channels, groups, taps, each)
        flipped = build.slice(total, (0, 0, 0, taps - 1, 0), total.shape, (1, 1, 1, -1, 1))
        return build.reshape(build.transpose(flipped, 0, 3, 1, 2, 4), *self.kernel)
