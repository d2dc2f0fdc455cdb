"""Sampling at computed coordinates, and the geometric transforms made of it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import broadcast_shapes
from keras_gpubackend.src import random
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.image.filters import gaussian
from keras_gpubackend.src.ops.image.layout import Images, check_choice, narrowed, positions, rounded
from keras_gpubackend.src.ops.image.resizing import matmul_along
from keras_gpubackend.src.ops.nn.common import clip

_ORDERS = {"nearest": 0, "bilinear": 1}
# Beyond this radius the integral of a Gaussian stands for the sum of its samples, to within 1e-5.
_SUMMED_RADIUS = 32


def _wrap(index: Tensor, n: int) -> Tensor:
    remainder = lax.rem(index, n)
    return lax.select(lax.lt(remainder, 0), remainder + n, remainder)


def _mirror(index: Tensor, n: int) -> Tensor:
    """... c b | a b c | b a ..."""
    phase = _wrap(index, max(2 * n - 2, 1))
    return lax.minimum(phase, lax.sub(2 * n - 2, phase))


def _reflect(index: Tensor, n: int) -> Tensor:
    """... b a | a b c | c b ..."""
    phase = _wrap(index, 2 * n)
    return lax.minimum(phase, lax.sub(2 * n - 1, phase))


def _clamp(index: Tensor, n: int) -> Tensor:
    return clip(index, 0, n - 1)


# How each fill mode brings an index into [0, n).
_FILL_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": _clamp,
    "nearest": _clamp,
    "wrap": _wrap,
    "mirror": _mirror,
    "reflect": _reflect,
}


class Neighbour(NamedTuple):
    """A grid line next to a coordinate."""

    offset: Tensor  # Its index times the stride of its axis.
    inside: Tensor
    weight: Tensor | float


def map_coordinates(
    inputs: Any, coordinates: Any, order: int, fill_mode: str = "constant", fill_value: Any = 0.0
) -> Tensor:
    x = convert_to_tensor(inputs)
    coordinates = convert_to_tensor(coordinates, dtypes.working_float(x.dtype))
    if coordinates.shape[:1] != (x.ndim,):
        raise ValueError(
            "The first axis of `coordinates` must be the same as the rank of `inputs`. "
            f"Got shapes {coordinates.shape} and {x.shape}."
        )
    if coordinates.ndim < 2:
        raise ValueError(
            f"Invalid coordinates rank: expected at least rank 2. Got shape {coordinates.shape}."
        )
    check_choice("order", order, _ORDERS.values())
    points = [lax.slice_axis(coordinates, 0, axis, 1) for axis in range(x.ndim)]
    samples = _sample(lax.expand_dims(x, 0, -1), points, order, fill_mode, fill_value)
    return lax.reshape(samples, coordinates.shape[1:])


def _sample(x: Tensor, points: Sequence[Tensor], order: int, fill_mode: str, fill_value: Any) -> Tensor:
    """Interpolate (batch, *sizes, channels). `points` has one (batch or 1, ...) tensor per axis."""
    check_choice("fill_mode", fill_mode, _FILL_MODES)
    batch, *sizes, channels = x.shape
    shape = (batch, *broadcast_shapes(*(p.shape for p in points))[1:])
    rows = lax.reshape(x, (batch, math.prod(sizes), channels))
    fill = convert_to_tensor(fill_value, x.dtype)
    neighbours = [
        _neighbours(point, sizes[axis], math.prod(sizes[axis + 1 :]), order, fill_mode)
        for axis, point in enumerate(points)
    ]
    terms = []
    for corner in itertools.product(*neighbours):
        offsets, inside, weights = zip(*corner)
        index = lax.broadcast(functools.reduce(lax.add, offsets), shape)
        pixel = bind("gather", rows, lax.reshape(index, (batch, math.prod(shape[1:]))))
        pixel = lax.reshape(pixel, (*shape, channels))
        if fill_mode == "constant":
            pixel = lax.select(lax.expand_dims(functools.reduce(lax.and_, inside), -1), pixel, fill)
        if order == 0:
            return pixel
        terms.append(lax.expand_dims(functools.reduce(lax.mul, weights), -1) * lax.at_least_float32(pixel))
    return narrowed(functools.reduce(lax.add, terms), x.dtype)


def _neighbours(coordinate: Tensor, n: int, stride: int, order: int, fill_mode: str) -> list[Neighbour]:
    def at(position: Tensor, weight: Tensor | float) -> Neighbour:
        index = lax.cast(position, "int32")
        folded = _FILL_MODES[fill_mode](index, n)
        return Neighbour(lax.mul(folded, stride), lax.eq(folded, index), weight)

    fixed = lax.stop_gradient(coordinate)
    if order == 0:
        return [at(rounded(fixed), 1)]
    below = lax.floor(fixed)
    fraction = coordinate - below
    return [at(below, 1 - fraction), at(below + 1, fraction)]


def _warp(given: Images, y: Tensor, x: Tensor, interpolation: str, fill_mode: str, fill_value: Any) -> Tensor:
    check_choice("interpolation", interpolation, _ORDERS)
    if y.shape[0] not in (1, given.batch.shape[0]):
        raise ValueError(
            f"Got {y.shape[0]} transforms for {given.batch.shape[0]} images. Pass one, or one for each image."
        )
    return given.restore(_sample(given.batch, [y, x], _ORDERS[interpolation], fill_mode, fill_value))


def _grid(given: Images) -> tuple[Tensor, Tensor]:
    """Return y and x, which broadcast to (batch, height, width)."""
    return positions(given.batch.shape[1], 1, 3), positions(given.batch.shape[2], 2, 3)


def _coefficients(transform: Tensor) -> list[Tensor]:
    """Split transforms into their 8 numbers, each of shape (batch, 1, 1)."""
    rows = lax.reshape(transform, (transform.size // 8, 8, 1))
    return [lax.slice_axis(rows, 1, i, 1) for i in range(8)]


def affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: Any = 0,
    data_format: str | None = None,
) -> Tensor:
    """The last two numbers of a transform count as 0, as Keras documents for all backends but TensorFlow."""
    given = Images(images, data_format)
    transform = convert_to_tensor(transform, dtypes.working_float(given.dtype))
    if transform.ndim not in (1, 2):
        raise ValueError(
            f"Invalid transform rank: expected rank 1 for one or 2 for a batch. Got shape {transform.shape}."
        )
    if transform.shape[-1] != 8:
        raise ValueError(
            f"Invalid transform shape: expected the last dimension to be 8. Got {transform.shape}."
        )
    (a0, a1, a2, b0, b1, b2, _, _), (y, x) = _coefficients(transform), _grid(given)
    return _warp(given, b0 * x + b1 * y + b2, a0 * x + a1 * y + a2, interpolation, fill_mode, fill_value)


def perspective_transform(
    images: Any,
    start_points: Any,
    end_points: Any,
    interpolation: str = "bilinear",
    fill_value: Any = 0,
    data_format: str | None = None,
) -> Tensor:
    given = Images(images, data_format)
    matrix = compute_homography_matrix(start_points, end_points, dtypes.working_float(given.dtype))
    a0, a1, a2, b0, b1, b2, c0, c1 = _coefficients(matrix)
    y, x = _grid(given)
    depth = c0 * x + c1 * y + 1
    y, x = (b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth
    return _warp(given, y, x, interpolation, "constant", fill_value)


def compute_homography_matrix(start_points: Any, end_points: Any, dtype: str = "float32") -> Tensor:
    """Return the first 8 entries of the matrix, ending in 1, that takes the end points to the start points.

    It gives a point the barycentric coordinates in the first three start points that it has in the first
    three end points, each scaled so that the fourth points meet as well.
    """
    start, end = convert_to_tensor(start_points, dtype), convert_to_tensor(end_points, dtype)
    for name, points in ("start_points", start), ("end_points", end):
        if points.shape[-2:] != (4, 2) or points.ndim > 3:
            raise ValueError(f"Invalid {name} shape: expected (4, 2) or (batch, 4, 2). Got {points.shape}.")
    if start.shape != end.shape:
        raise ValueError(f"start_points and end_points must have the same shape: {start.shape}, {end.shape}.")
    batch = start.shape[:-2]
    corners, _, start_areas = _triangle(start)
    _, sides, end_areas = _triangle(end)
    scaled = corners * (start_areas / end_areas)
    matrix = lax.reshape(lax.matmul(lax.moveaxis(scaled, -1, -2), sides), (*batch, 9))
    return lax.slice_axis(matrix, -1, 0, 8) / lax.slice_axis(matrix, -1, 8, 1)


def _triangle(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each of the first three points, return a row of each of three tensors.

    They hold the point as (x, y, 1), the line through the other two, and twice the area that those two
    enclose with the fourth point.
    """
    corners, fourth = lax.slice_axis(points, -2, 0, 3), lax.slice_axis(points, -2, 3, 1)
    twice = lax.concatenate([corners, corners], -2)
    p, q = lax.slice_axis(twice, -2, 1, 3), lax.slice_axis(twice, -2, 2, 3)
    (px, py), (dx, dy), (fx, fy) = (
        [lax.slice_axis(v, -1, axis, 1) for axis in (0, 1)] for v in (p, q - p, fourth - p)
    )
    homogeneous = lax.pad(corners, [(0, 0)] * (points.ndim - 1) + [(0, 1)], 1)
    return homogeneous, lax.concatenate([-dy, dx, px * dy - py * dx], -1), dx * fy - dy * fx


def elastic_transform(
    images: Any,
    alpha: Any = 20.0,
    sigma: Any = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: Any = 0.0,
    seed: Any = None,
    data_format: str | None = None,
) -> Tensor:
    given = Images(images, data_format)
    alpha, sigma = convert_to_tensor(alpha, "float32"), convert_to_tensor(sigma, "float32")
    noise = random.normal(given.batch.shape[:3], dtype="float32", seed=seed)
    for axis in (1, 2):
        noise = matmul_along(noise, axis, _blur_matrix(noise.shape[axis], sigma))
    # One field moves both coordinates, as on JAX.
    shift, (y, x) = noise * (sigma * alpha), _grid(given)
    return _warp(given, y + shift, x + shift, interpolation, fill_mode, fill_value)


def _blur_matrix(n: int, sigma: Tensor) -> Tensor:
    """Return a Gaussian blur, truncated at 3 sigma, as a matrix: a traced sigma gives no kernel width."""
    radius, sigma = lax.floor(sigma * 3), lax.maximum(sigma, 1e-3)

    def truncated(offsets: Tensor) -> Tensor:
        return lax.select(lax.le(lax.abs(offsets), radius), gaussian(offsets, sigma), 0)

    summed = lax.sum(truncated(positions(2 * _SUMMED_RADIUS + 1) - _SUMMED_RADIUS))
    integral = lax.erf((radius + 0.5) / (sigma * math.sqrt(2))) * sigma * math.sqrt(2 * math.pi)
    total = lax.select(lax.le(radius, _SUMMED_RADIUS), summed, integral)
    return truncated(positions(n, 0, 2) - positions(n, 1, 2)) / total
