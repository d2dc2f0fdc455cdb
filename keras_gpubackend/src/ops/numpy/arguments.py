"""Parses the arguments that NumPy accepts in several forms, such as sizes, axes, indices and slices."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, TracedValueError, bind, lax
from keras_gpubackend.core.size_tensors import sizes_in
from keras_gpubackend.ir import Shape, Value, dtypes
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.open_sizes import maximum, minimum
from keras_gpubackend.src.convert import as_indices, convert_to_tensor, floating

Axes = int | Sequence[int] | None


def known(op: str, x: Any) -> np.ndarray:
    """Return the concrete values of `x`, which the shape of `op`'s result depends on."""
    x = convert_to_tensor(x)
    if isinstance(x.value, Value):
        if (sizes := sizes_in(x.value)) is not None:
            return sizes
        raise TracedValueError(
            f"[{op}] The shape of the result depends on the values of {x}, which are not known while a "
            "function is being compiled. Give sizes as Python ints, keep the shape fixed by masking with "
            "keras.ops.where, or compile with run_eagerly=True."
        )
    return x.numpy()


def integer(op: str, n: Any) -> int:
    """Return a size or a position as an int. A dynamic dimension stays dynamic."""
    if isinstance(n, int):
        return n
    return operator.index(n if isinstance(n, np.integer) else known(op, n).item())


def integers(op: str, sizes: Any) -> Shape:
    """Return one int, a sequence of them or a tensor of them as a tuple."""
    if isinstance(sizes, int):
        return (sizes,)
    if isinstance(sizes, tuple | list | range):
        return tuple([n if isinstance(n, int) else integer(op, n) for n in sizes])
    return integers(op, known(op, sizes).tolist() if np.ndim(sizes) else [sizes])


def axes_of(op: str, axis: Axes, ndim: int) -> Shape:
    """Return distinct axes counted from the front; None stands for all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([lax.axis_of(a, ndim) for a in integers(op, axis)])
    if len(set(axes)) < len(axes):
        raise ValueError(f"[{op}] Name each axis once. Got axis={axis} for {ndim} dimensions.")
    return axes


def along(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """Return the tensor and the axis to work along. With no axis, or for a scalar, flatten the tensor."""
    x = convert_to_tensor(x)
    if axis is None or not x.shape:
        x, axis = lax.reshape(x, (x.size,)), axis or 0
    return x, lax.axis_of(axis, x.ndim)


widened = lax.at_least_float32


def as_number(x: Tensor) -> Tensor:
    return lax.cast(x, "int32") if x.dtype == "bool" else x


def float_op(primitive: str) -> Callable[[Any], Tensor]:
    """Return the op that converts its argument to a float and applies `primitive`."""
    return lambda x: bind(primitive, floating(x))


def positions(op: str, indices: Any, size: int) -> Tensor:
    """Return int32 indices into an axis of `size`, negative ones counted from its end."""
    indices = convert_to_tensor(indices)
    if indices.dtype in dtypes.FLOATS and indices.size:
        raise TypeError(f"[{op}] Indices must be integers, got {indices.dtype}. Cast them to int32.")
    signed, indices = indices.dtype in dtypes.SIGNED, as_indices(indices)
    return lax.select(lax.lt(indices, 0), lax.add(indices, size), indices) if signed else indices


def span(item: slice, size: int) -> tuple[int, int, int]:
    """Return the start, count and step of a slice. Unlike `slice.indices`, this keeps dynamic dimensions."""
    step = 1 if item.step is None else integer("slice", item.step)
    if step == 0:
        raise ValueError("The step of a slice must not be zero.")
    if item.start is None and item.stop is None and step == 1:
        return 0, size, 1
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: int) -> int:
        if given is None:
            return default
        position = integer("slice", given)
        return maximum(position + size, low) if position < 0 else minimum(position, high)

    if step > 0:
        start = bound(item.start, low)
        return start, maximum(ceil_div(bound(item.stop, high) - start, step), 0), step
    start = bound(item.start, high)
    return start, maximum(ceil_div(start - bound(item.stop, low), -step), 0), step
