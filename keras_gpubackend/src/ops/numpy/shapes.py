"""Ops that rearrange the elements of one tensor."""

import math
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor, to_dtype
from keras_gpubackend.src.ops.numpy.arguments import Axes, axes_of, integers


def ndim(x: Any) -> int:
    return len(x.shape) if hasattr(x, "shape") else convert_to_tensor(x).ndim


def size(x: Any) -> int:
    return convert_to_tensor(x).size


def reshape(x: Any, newshape: Any) -> Tensor:
    return lax.reshape(convert_to_tensor(x), integers("reshape", newshape))


def ravel(x: Any) -> Tensor:
    x = convert_to_tensor(x)
    return lax.reshape(x, (x.size,))


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    x, axes = convert_to_tensor(x), integers("expand_dims", axis)
    return lax.expand_dims(x, *axes_of("expand_dims", axes, x.ndim + len(axes)))


def squeeze(x: Any, axis: Axes = None) -> Tensor:
    x = convert_to_tensor(x)
    axes = axes_of("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"[squeeze] Cannot squeeze axis={axis} of shape {x.shape}: its size is not 1.")
    return lax.reshape(x, [n for a, n in enumerate(x.shape) if n != 1 or a not in axes])


def broadcast_to(x: Any, shape: Any) -> Tensor:
    return lax.broadcast(convert_to_tensor(x), integers("broadcast_to", shape))


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    x = convert_to_tensor(x)
    return lax.transpose(x, range(x.ndim)[::-1] if axes is None else integers("transpose", axes))


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    x = convert_to_tensor(x)
    a, b = lax.axis_of(axis1, x.ndim), lax.axis_of(axis2, x.ndim)
    return lax.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    x = convert_to_tensor(x)
    sources, destinations = axes_of("moveaxis", source, x.ndim), axes_of("moveaxis", destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"[moveaxis] Needs one destination for each source, got {source} and {destination}.")
    moved, others = dict(zip(destinations, sources)), (a for a in range(x.ndim) if a not in sources)
    return lax.transpose(x, [moved[a] if a in moved else next(others) for a in range(x.ndim)])


def flip(x: Any, axis: Axes = None) -> Tensor:
    x = convert_to_tensor(x)
    axes = axes_of("flip", axis, x.ndim)
    starts = [n - 1 if a in axes else 0 for a, n in enumerate(x.shape)]
    return lax.slice(x, starts, x.shape, [-1 if a in axes else 1 for a in range(x.ndim)])


def rot90(array: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    x = convert_to_tensor(array)
    if x.ndim < 2:
        raise ValueError(f"[rot90] Input array must have at least 2 dimensions, got shape {x.shape}.")
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ValueError(f"[rot90] Invalid axes {axes}. Name two different dimensions.")
    rows, columns = axes
    flipped = flip(x, [(), (columns,), (rows, columns), (rows,)][k % 4])
    return swapaxes(flipped, rows, columns) if k % 2 else flipped


def tile(x: Any, repeats: Any) -> Tensor:
    x, repeats = convert_to_tensor(x), integers("tile", repeats)
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(repeats)) + repeats, shape))
    spaced = lax.reshape(x, [m for n in shape for m in (1, n)])
    return lax.reshape(lax.broadcast(spaced, sum(pairs, ())), [math.prod(pair) for pair in pairs])


def meshgrid(*x: Any, indexing: str = "xy") -> list[Tensor]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"[meshgrid] indexing must be 'xy' or 'ij', got {indexing!r}.")
    lines, axes = [ravel(line) for line in x], list(range(len(x)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [lines[axis].size for axis in axes]
    return [
        lax.broadcast(lax.reshape(line, lax.replaced((1,) * len(x), axis, line.size)), shape)
        for line, axis in zip(lines, axes)
    ]


def view(x: Any, dtype: Any = None) -> Tensor:
    """Reinterpret the little-endian bytes. A dtype of a different width changes the size of the last axis."""
    x = convert_to_tensor(x)
    dtype = to_dtype(dtype or x.dtype)
    if dtype == x.dtype:
        return lax.identity(x)
    old, new = (8 * dtypes.NUMPY[name].itemsize for name in (x.dtype, dtype))
    if old == new and "bool" not in (x.dtype, dtype):
        return lax.bitcast(x, dtype)
    if old != new and (not x.shape or x.shape[-1] * old % new):
        raise ValueError(
            f"[view] The last axis of {x.dtype} of shape {x.shape} does not divide into {dtype}. Reshape it."
        )
    bits = lax.cast(x, "uint8") if x.dtype == "bool" else lax.bitcast(x, f"uint{old}")
    if old != new:
        word = f"uint{max(old, new, 32)}"
        bits, count = lax.cast(bits, word), x.shape[-1] * old // new
        shifts = lax.cast(lax.mul(lax.iota(max(old, new) // min(old, new)), min(old, new)), word)
        if old > new:
            bits = lax.reshape(lax.shift_right(lax.expand_dims(bits, -1), shifts), (*x.shape[:-1], count))
        else:
            bits = lax.sum(lax.shift_left(lax.reshape(bits, (*x.shape[:-1], count, new // old)), shifts), -1)
        bits = lax.cast(bits, f"uint{new}")
    return lax.cast(bits, "bool") if dtype == "bool" else lax.bitcast(bits, dtype)
