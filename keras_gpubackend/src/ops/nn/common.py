"""Helpers that the neural-network ops share."""

from collections.abc import Sequence

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape

Axes = int | Sequence[int] | None


wide = lax.at_least_float32


def axes_of(axes: Axes, ndim: int) -> Shape:
    """Return `axes` sorted and counted from the front. None means all."""
    listed = range(ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    return tuple(sorted(lax.axis_of(axis, ndim) for axis in listed))


def clip(x: Tensor, low: float, high: float) -> Tensor:
    return lax.minimum(lax.maximum(x, low), high)


def is_position(indices: Tensor, size: int, axis: int) -> Tensor:
    """Return the bool one-hot code of `indices`, along a new `axis`."""
    positions = lax.cast(lax.iota(size, axis, indices.ndim + 1), indices.dtype)
    return lax.eq(lax.expand_dims(indices, axis), positions)
