"""Choosing elements: by condition, by index and by order."""

import math
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.src.convert import convert_to_tensor, promote
from keras_gpubackend.src.ops.numpy.arguments import along, integers, positions
from keras_gpubackend.src.ops.numpy.arithmetic import clip
from keras_gpubackend.src.ops.numpy.counting import nonzero

MAX_COMPARED = 128  # Comparing each element with this many costs less than a sort and a binary search.


def where(condition: Any, x1: Any = None, x2: Any = None) -> Any:
    if x1 is None and x2 is None:
        return nonzero(condition)
    return bind("select", lax.cast(convert_to_tensor(condition), "bool"), *promote(x1, x2))


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    if len(condlist) != len(choicelist):
        raise ValueError(f"[select] Got {len(condlist)} conditions for {len(choicelist)} choices.")
    result, *choices = promote(default, *choicelist)
    for condition, choice in zip(condlist[::-1], choices[::-1]):
        result = where(condition, choice, result)
    return result


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """An index out of range gives NaN, so that a wrong token id shows in the loss."""
    x, axis = along(x, axis)
    indices = convert_to_tensor(indices)
    y = lax.take(x, positions("take", indices, x.shape[axis]), axis)
    return labelled(y, "take", x, indices, axis=axis)


def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    x, axis = along(x, axis)
    indices = positions("take_along_axis", indices, x.shape[axis])
    if indices.ndim != x.ndim:
        raise ValueError(
            f"[take_along_axis] x and indices need the same number of dimensions, got shapes {x.shape} and "
            f"{indices.shape}. Use expand_dims, or take."
        )
    return lax.take_along_axis(x, indices, axis)


def argsort(x: Any, axis: int | None = -1) -> Tensor:
    return lax.argsort(*along(x, axis))


def sort(x: Any, axis: int | None = -1) -> Tensor:
    x, axis = along(x, axis)
    return lax.take_along_axis(x, lax.argsort(x, axis), axis)


def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    """Search by bisection, finding one bit of each answer at a time. NaN sorts last."""
    sequence, values = promote(sorted_sequence, values)
    if sequence.ndim != 1:
        raise ValueError(
            f"[searchsorted] `searchsorted` only supports 1-D sorted sequences, got shape {sequence.shape}. "
            "Use keras.ops.vectorized_map for more."
        )
    if side not in ("left", "right"):
        raise ValueError(f"[searchsorted] side must be 'left' or 'right', got {side!r}.")

    def precedes(a: Tensor, b: Tensor) -> Tensor:
        return lax.and_(lax.eq(a, a), lax.not_(lax.ge(a, b)))

    passed = lax.full(values.shape, 0, "int32")
    for bit in reversed(range(sequence.size.bit_length())):
        last = lax.add(passed, 2**bit - 1)
        probe = lax.take(sequence, last)
        ahead = precedes(probe, values) if side == "left" else lax.not_(precedes(values, probe))
        passed = lax.select(lax.and_(ahead, lax.lt(last, sequence.size)), lax.add(last, 1), passed)
    return passed


def isin(x1: Any, x2: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    x, members = promote(x1, x2)
    members = lax.reshape(members, (members.size,))
    if min(x.size, members.size) <= MAX_COMPARED:
        found = lax.reduce("max", lax.eq(lax.expand_dims(x, -1), members), -1)
    else:
        members = sort(lax.stop_gradient(members))
        found = lax.eq(lax.take(members, lax.minimum(searchsorted(members, x), members.size - 1)), x)
    return lax.not_(found) if invert else found


def digitize(x: Any, bins: Any) -> Tensor:
    bins = convert_to_tensor(bins)
    if bins.ndim != 1 or bins.size < 2:
        return searchsorted(bins, x, "right")
    rising = lax.reshape(lax.le(*(lax.slice_axis(bins, 0, i, 1) for i in (0, bins.size - 1))), ())
    passed = searchsorted(lax.select(rising, bins, lax.flip(bins, 0)), x, "right")
    return lax.select(rising, passed, lax.sub(bins.size, passed))


def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    """An index out of range is clipped, as on JAX."""
    indices, shape = convert_to_tensor(indices), integers("unravel_index", shape)
    total = math.prod(shape)
    left = clip(positions("unravel_index", indices, total), 0, total - 1)
    coordinates = []
    for n in reversed(shape):
        coordinates.append(lax.cast(lax.rem(left, n), indices.dtype))
        left = lax.div(left, n)
    return tuple(reversed(coordinates))
