"""3 x 3 convolutions by Winograd's minimal filtering, which trades multiplications for memory traffic.

A tile of results is A' [(G w G') * (B' x B)] A, where the product is a matmul over the channels at each
position of the transformed tile. Both gradients are that formula's adjoints, and share A dy A'.

With tiles of 2 x 2, each result is made of the inputs in its own window alone, so that is the default. In
larger tiles, and in the kernel's gradient, other inputs enter and cancel: a NaN or a huge value among them
does not, so those need GPUBACKEND_MATH=fast.

Its rounding errors are a few times a direct sum's. So terms that cancel exactly leave noise of either sign,
which would change which way a ReLU's gradient goes: training uses this for its backward pass only, and the
forward pass takes it in prediction.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from keras_gpubackend.ir import Shape, Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives import Padding
from keras_gpubackend.skeletons.lowering import Lowering

POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}  # For each side of a tile; infinity is the last point.
OPERATIONS_PER_ELEMENT = 28  # That a CPU does in the time of one float's trip to or from memory.
MOST_WEIGHTS = 2**22  # Elements of one transformed kernel.


@functools.cache
def _matrices(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return A, G and B' by Toom and Cook's construction, with the fractions moved into G."""
    points = POINTS[side]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([[math.prod(p - q for q in points if q != p)] for p in points] + [[1]])
    return evaluation(side), evaluation(3) / scales, np.round(np.linalg.inv(evaluation(side + 2)).T * scales)


class Winograd(NamedTuple):
    """One convolution, from `shape` to `results`, in tiles with `side` results each way."""

    build: Lowering
    shape: Shape
    results: Shape
    padding: Padding
    side: int

    @staticmethod
    def where_it_pays(
        build: Lowering,
        shape: Shape,
        kernel: Shape,
        dtype: str,
        *,
        strides: Shape,
        padding: Padding,
        dilations: Shape,
    ) -> Winograd | None:
        plain = strides == dilations == (1, 1) and kernel[:3] == (3, 3, shape[-1])
        allowed = build.target.policy.winograd and build.target.options.math != "exact"
        if not (plain and allowed and dtype == "float32") or is_dynamic(*shape[1:]):
            return None
        results = (shape[0], *(n + low + high - 2 for n, (low, high) in zip(shape[1:3], padding)), kernel[3])
        sides = POINTS if build.target.options.math == "fast" else [2]
        options = [Winograd(build, shape, results, padding, side) for side in sides]
        options = [o for o in options if o.positions * kernel[2] * kernel[3] <= MOST_WEIGHTS]
        best = min(options, key=Winograd._time, default=None)
        direct = 18 * nominal(math.prod(results)) * shape[3]
        return best if best and best._time() < 0.9 * direct else None

    @property
    def positions(self) -> int:
        return (self.side + 2) ** 2

    @property
    def grid(self) -> Shape:
        return self.shape[0], *(ceil_div(n, self.side) for n in self.results[1:3])

    def _time(self) -> int:
        tiles, channels, filters = nominal(math.prod(self.grid)), self.shape[3], self.results[3]
        moved = 2 * tiles * (channels + filters) + 2 * channels * filters
        return self.positions * (2 * tiles * channels * filters + OPERATIONS_PER_ELEMENT * moved)

    def conv(self, x: Value, kernel: Value) -> Value:
        build, (batch, down, across), side = self.build, self.grid, self.side
        products = build("matmul", self._from_input(x), self._from_kernel(kernel))
        tiles = build.reshape(
            self._back(_matrices(side)[0], products), side, side, *self.grid, self.results[3]
        )
        whole = batch, down * side, across * side, self.results[3]
        return build.slice(
            build.reshape(build.transpose(tiles, 2, 3, 0, 4, 1, 5), *whole), (0,) * 4, self.results
        )

    def input_gradient(self, upstream: Value, kernel: Value) -> tuple[Value, Shape]:
        """Return the gradient of each window of the input, and the sizes that they fold into."""
        build, size = self.build, self.side + 2
        transposed = self._from_kernel(build.transpose(kernel, 0, 1, 3, 2))
        windows = self._back(
            _matrices(self.side)[2], build("matmul", self._from_upstream(upstream), transposed)
        )
        windows = build.reshape(windows, size, size, *self.grid, self.shape[3])
        return build.transpose(windows, 2, 3, 4, 0, 1, 5), self._covered()

    def kernel_gradient(self, x: Value, upstream: Value) -> Value:
        left, right = self.build.transpose(self._from_input(x), 0, 2, 1), self._from_upstream(upstream)
        return self._back(_matrices(self.side)[1], self.build("matmul", left, right))

    def _covered(self) -> Shape:
        return tuple(n * self.side + 2 for n in self.grid[1:])

    def _from_input(self, x: Value) -> Value:
        starts = (0, *(low for low, _ in self.padding), 0)
        padded = self.build.pad(x, starts, (self.shape[0], *self._covered(), self.shape[3]))
        return self._from_tiles(_matrices(self.side)[2], padded)

    def _from_upstream(self, upstream: Value) -> Value:
        whole = (self.shape[0], *(n * self.side for n in self.grid[1:]), self.results[3])
        return self._from_tiles(_matrices(self.side)[0], self.build.pad(upstream, (0, 0, 0, 0), whole))

    def _from_tiles(self, matrix: np.ndarray, image: Value) -> Value:
        build, size = self.build, matrix.shape[1]
        tiles = build("unfold", image, window=(size, size), strides=(self.side,) * 2, dilations=(1, 1))
        planes = build.reshape(
            build.transpose(tiles, 3, 4, 0, 1, 2, 5), size, size, math.prod(self.grid), image.shape[3]
        )
        return self._forth(matrix, planes)

    def _from_kernel(self, kernel: Value) -> Value:
        return self._forth(_matrices(self.side)[1], kernel)

    def _forth(self, matrix: np.ndarray, planes: Value) -> Value:
        """Transform into one matrix for each position of a tile."""
        transformed = self.build("winograd", planes, matrix=tuple(map(tuple, matrix.tolist())))
        return self.build.reshape(transformed, self.positions, *planes.shape[2:])

    def _back(self, matrix: np.ndarray, products: Value) -> Value:
        """The adjoint of `_forth`."""
        planes = self.build.reshape(products, self.side + 2, self.side + 2, *products.shape[1:])
        return self.build("winograd", planes, matrix=tuple(map(tuple, matrix.T.tolist())))
