"""3 x 3 convolutions by Winograd's minimal filtering, which trades multiplications for memory traffic.

An output tile is A' [(G w G') * (B' x B)] A, where ' transposes, and * is a matmul over the channels at each
point of the transformed tile. Both gradients are adjoints of that formula, and they share A dy A'.

In F(2 x 2, 3 x 3), each output depends only on the inputs in its own window, so that is the default. In
larger tiles and in the kernel's gradient, other inputs enter the sum and cancel again. A NaN or a huge value
does not cancel, so those need GPUBACKEND_MATH=fast.

The rounding error is a few times that of a direct sum. Terms that should cancel exactly leave noise of either
sign, which would flip a ReLU's gradient. So the forward pass uses this method only in inference.
"""

import functools
import math

import numpy as np

from keras_gpubackend.compiler.lowering.conv.problem import ConvProblem
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.lowering import Lowering

POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}  # The interpolation points for each tile size, and infinity.
OPERATIONS_PER_ELEMENT = 28  # A CPU does this many operations in the time it takes to load or store a float.
MAX_WEIGHTS = 2**22  # The elements of one transformed kernel.


@functools.cache
def _matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return A, G and B' by the Toom-Cook construction, with the fractions moved into G."""
    points = POINTS[tile]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([[math.prod(p - q for q in points if q != p)] for p in points] + [[1]])
    return evaluation(tile), evaluation(3) / scales, np.round(np.linalg.inv(evaluation(tile + 2)).T * scales)


class Winograd:
    """F(`tile` x `tile`, 3 x 3) for one convolution. `cost` estimates its time, counted in operations."""

    def __init__(self, build: Lowering, conv: ConvProblem, tile: int) -> None:
        self.build, self.conv, self.tile, self.points = build, conv, tile, (tile + 2) ** 2
        self.a, self.g, self.b_t = _matrices(tile)
        self.grid = conv.input_shape[0], *(ceil_div(n, tile) for n in conv.output_sizes)
        self.padded_output = self.grid[0], *(n * tile for n in self.grid[1:]), conv.filters
        self.covered_sizes = tuple(n * tile + 2 for n in self.grid[1:])  # The input that the tiles read.
        tiles, weights = nominal(math.prod(self.grid)), conv.channels * conv.filters
        moved = 2 * tiles * (conv.channels + conv.filters) + 2 * weights
        self.cost = self.points * (2 * tiles * weights + OPERATIONS_PER_ELEMENT * moved)

    def forward(self, x: Value, kernel: Value) -> Value:
        build = self.build
        tiles = self._adjoint(self.a, self._transform_input(x), self._transform(self.g, kernel))
        tiles = build.reshape(tiles, self.tile, self.tile, *self.grid, self.conv.filters)
        padded = build.reshape(build.transpose(tiles, 2, 3, 0, 4, 1, 5), *self.padded_output)
        return build.slice(padded, (0,) * 4, self.conv.output_shape)

    def input_gradient(self, upstream: Value, kernel: Value) -> Value:
        """Return the gradient of each tile of the input. The tiles overlap, and the caller sums them."""
        build, weights = self.build, self._transform(self.g, self.build.transpose(kernel, 0, 1, 3, 2))
        tiles = self._adjoint(self.b_t, self._transform_upstream(upstream), weights)
        tiles = build.reshape(tiles, *tiles.shape[:2], *self.grid, self.conv.channels)
        return build.transpose(tiles, 2, 3, 4, 0, 1, 5)

    def kernel_gradient(self, x: Value, upstream: Value) -> Value:
        left = self.build.transpose(self._transform_input(x), 0, 2, 1)
        return self._adjoint(self.g, left, self._transform_upstream(upstream))

    def _transform_input(self, x: Value) -> Value:
        shape = x.shape[0], *self.covered_sizes, x.shape[3]
        return self._transform_tiles(self.b_t, self.build.pad(x, self.conv.pad_starts, shape))

    def _transform_upstream(self, upstream: Value) -> Value:
        return self._transform_tiles(self.a, self.build.pad(upstream, (0,) * 4, self.padded_output))

    def _transform_tiles(self, matrix: np.ndarray, image: Value) -> Value:
        build, size = self.build, matrix.shape[1]
        tiles = build("unfold", image, window=(size, size), strides=(self.tile,) * 2, dilations=(1, 1))
        tiles = build.transpose(tiles, 3, 4, 0, 1, 2, 5)
        return self._transform(matrix, build.reshape(tiles, size, size, math.prod(self.grid), image.shape[3]))

    def _transform(self, matrix: np.ndarray, tiles: Value) -> Value:
        """Apply `matrix` along the first two axes. The result has one matrix for each point of a tile."""
        transformed = self.build("winograd", tiles, matrix=tuple(map(tuple, matrix.tolist())))
        return self.build.reshape(transformed, self.points, *tiles.shape[2:])

    def _adjoint(self, matrix: np.ndarray, left: Value, right: Value) -> Value:
        """Multiply two transformed operands at each point, and apply the adjoint of `_transform`."""
        y = self.build("matmul", left, right)
        tiles = self.build.reshape(y, self.tile + 2, self.tile + 2, *y.shape[1:])
        return self.build("winograd", tiles, matrix=tuple(map(tuple, matrix.T.tolist())))


def choose(build: Lowering, conv: ConvProblem) -> Winograd | None:
    """Return the cheapest tile size's algorithm, if it is clearly faster than the direct convolution."""
    mode = build.target.options.math
    allowed = build.target.policy.winograd and mode != "exact" and conv.dtype == "float32"
    fits = conv.window == (3, 3) and conv.strides == conv.dilations == (1, 1) and conv.groups == 1
    if not (allowed and fits) or is_dynamic(*conv.input_shape[1:]):
        return None
    options = [Winograd(build, conv, tile) for tile in (POINTS if mode == "fast" else [2])]
    options = [x for x in options if x.points * conv.channels * conv.filters <= MAX_WEIGHTS]
    best = min(options, key=lambda x: x.cost, default=None)
    direct = 18 * nominal(math.prod(conv.output_shape)) * conv.channels
    return best if best and best.cost < 0.9 * direct else None
