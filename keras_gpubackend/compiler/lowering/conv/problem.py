"""The shapes of one convolution, which it shares with its two gradients."""

import math

from keras_gpubackend.ir import Shape, Value
from keras_gpubackend.ir.primitives import Padding
from keras_gpubackend.ir.primitives.views import window_counts
from keras_gpubackend.skeletons.lowering import Lowering


class ConvProblem:
    """The input is (batch, *sizes, groups * channels), and the kernel is (*window, channels, filters).

    A tap is one position in the window. `filters` counts those of all the groups.
    """

    def __init__(
        self, dtype: str, x: Shape, kernel: Shape, strides: Shape, padding: Padding, dilations: Shape
    ) -> None:
        self.dtype, self.input_shape, self.kernel_shape = dtype, x, kernel
        self.strides, self.padding, self.dilations = strides, padding, dilations
        self.window, (self.channels, self.filters) = kernel[:-2], kernel[-2:]
        self.taps, self.groups = math.prod(self.window), x[-1] // self.channels
        self.group_filters = self.filters // self.groups
        self.pad_starts = 0, *(low for low, _ in padding), 0
        self.padded_shape = x[0], *(n + (low + high) for n, (low, high) in zip(x[1:], padding)), x[-1]
        self.output_sizes = window_counts(self.padded_shape[1:-1], self.window, strides, dilations)
        self.output_shape = x[0], *self.output_sizes, self.filters
        self.positions = math.prod(self.output_shape[:-1])

    @property
    def has_strided_dilation(self) -> bool:
        return not all(1 in pair for pair in zip(self.strides, self.dilations))

    def padded(self, build: Lowering, x: Value) -> Value:
        return build.pad(x, self.pad_starts, self.padded_shape)

    def im2col(self, build: Lowering, x: Value) -> Value:
        """Return a view of the windows of `x`, as (output positions, taps, groups, channels)."""
        params = {"window": self.window, "strides": self.strides, "dilations": self.dilations}
        windows = build("unfold", self.padded(build, x), **params)
        return build.reshape(windows, self.positions, self.taps, self.groups, self.channels)
