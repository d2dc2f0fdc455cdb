"""Joining, splitting, padding and rolling."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.src.convert import convert_to_tensor, promote
from keras_gpubackend.src.ops.numpy.arguments import Axes, along, integer, integers, span
from keras_gpubackend.src.ops.numpy.shapes import ndim, ravel


def _parts(op: str, xs: Any) -> list[Tensor]:
    if len(xs) == 0:
        raise ValueError(f"[{op}] Needs at least one tensor.")
    return promote(*xs)


def concatenate(xs: Sequence[Any], axis: int | None = 0) -> Tensor:
    parts = _parts("concatenate", xs)
    return lax.concatenate([ravel(x) for x in parts], 0) if axis is None else lax.concatenate(parts, axis)


def append(x1: Any, x2: Any, axis: int | None = None) -> Tensor:
    return concatenate([x1, x2], axis)


def stack(x: Sequence[Any], axis: int = 0) -> Tensor:
    return lax.stack(_parts("stack", x), axis)


def hstack(xs: Sequence[Any]) -> Tensor:
    parts = [x if x.shape else ravel(x) for x in _parts("hstack", xs)]
    return lax.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


def vstack(xs: Sequence[Any]) -> Tensor:
    return lax.concatenate(
        [x if x.ndim > 1 else lax.reshape(x, (1, x.size)) for x in _parts("vstack", xs)], 0
    )


def column_stack(xs: Sequence[Any]) -> Tensor:
    parts = _parts("column_stack", xs)
    return lax.concatenate([x if x.ndim > 1 else lax.reshape(x, (x.size, 1)) for x in parts], 1)


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x = convert_to_tensor(x)
    n = x.shape[lax.axis_of(axis, x.ndim)]
    if isinstance(indices_or_sections, list | tuple) or ndim(indices_or_sections):
        bounds = itertools.pairwise([None, *integers("split", indices_or_sections), None])
        return [lax.slice_axis(x, axis, *span(slice(start, stop), n)) for start, stop in bounds]
    sections = integer("split", indices_or_sections)
    if sections <= 0 or n % sections:
        raise ValueError(
            f"[split] An axis of {n} has no equal division into {sections} sections. Use array_split."
        )
    return [lax.slice_axis(x, axis, i * (n // sections), n // sections) for i in range(sections)]


def array_split(x: Any, indices_or_sections: int, axis: int = 0) -> list[Tensor]:
    x = convert_to_tensor(x)
    n = x.shape[lax.axis_of(axis, x.ndim)]
    sizes = [(n + i) // indices_or_sections for i in range(indices_or_sections - 1, 0, -1)]
    return split(x, list(itertools.accumulate(sizes)), axis)


def _pairs(values: Any, count: int) -> list[list[Any]]:
    """Broadcast a value, a pair or a list of pairs to one (before, after) for each of `count` axes."""

    def spread(items: Any, n: int) -> list[Any]:
        items = list(items) if isinstance(items, list | tuple) or ndim(items) else [items]
        if len(items) not in (1, n):
            raise ValueError(
                f"[pad] Needs one (before, after) pair, or one for each of {count} axes: {values}."
            )
        return items * n if len(items) == 1 else items

    first = values[0] if isinstance(values, list | tuple) and values else None
    nested = isinstance(first, list | tuple) or (np.ndim(first) if first is not None else ndim(values) > 1)
    return [spread(pair, 2) for pair in spread(values if nested else [values], count)]


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    if mode != "constant" and constant_values is not None:
        raise ValueError(
            f"[pad] Argument `constant_values` can only be provided when `mode == 'constant'`, got {mode!r}."
        )
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"[pad] The mode must be constant, edge, reflect, symmetric or wrap, got {mode!r}.")
    widths = [integers("pad", pair) for pair in _pairs(pad_width, x.ndim)] if x.shape else []
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError(f"[pad] The widths {pad_width} must not be negative. Slice to crop.")
    fill = 0 if constant_values is None else constant_values
    if mode == "constant" and not isinstance(fill, list | tuple) and not ndim(fill):
        return lax.pad(x, widths, convert_to_tensor(fill, x.dtype))
    source, x = x, lax.identity(x)
    for axis, ((before, after), fills) in enumerate(zip(widths, _pairs(fill, x.ndim))):
        if before == after == 0:
            continue
        if mode != "constant" and x.shape[axis] == 0:
            raise ValueError(f"[pad] Axis {axis} of shape {x.shape} is empty, so the mode must be constant.")
        if mode == "constant":
            x = _pad_with(x, axis, before, after, [convert_to_tensor(value, x.dtype) for value in fills])
        elif mode == "edge" or x.shape[axis] == 1:
            x = _pad_with(
                x, axis, before, after, [lax.slice_axis(x, axis, i, 1) for i in (0, x.shape[axis] - 1)]
            )
        else:
            x = _pad_with_copies(x, axis, before, after, mode)
    return labelled(x, "pad", source, widths=tuple(widths), mode=mode)


def _pad_with(x: Tensor, axis: int, before: int, after: int, ends: list[Tensor]) -> Tensor:
    left, right = (
        lax.broadcast(end, lax.replaced(x.shape, axis, n)) for end, n in zip(ends, (before, after))
    )
    return lax.concatenate([left, x, right], axis)


def _pad_with_copies(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """Pad in the reflect, symmetric or wrap mode, adding at most one copy of `x` to each side at a time."""
    skip = int(mode == "reflect")
    reach = x.shape[axis] - skip
    while before or after:
        low, high, n = min(before, reach), min(after, reach), x.shape[axis]
        if mode == "wrap":
            left, right = (reach - low, low, 1), (n - reach, high, 1)
        else:
            left, right = (low - 1 + skip, low, -1), (n - 1 - skip, high, -1)
        x = lax.concatenate([lax.slice_axis(x, axis, *left), x, lax.slice_axis(x, axis, *right)], axis)
        before, after = before - low, after - high
    return x


def roll(x: Any, shift: Any, axis: Axes = None) -> Tensor:
    x = convert_to_tensor(x)
    if axis is None:
        return lax.reshape(roll(ravel(x), shift, 0), x.shape)
    shifts = list(shift) if isinstance(shift, list | tuple) or ndim(shift) else [shift]
    axes = integers("roll", axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"[roll] Needs one shift for each axis, got shift={shift} and axis={axis}.")
    x = lax.identity(x)
    for amount, a in zip(shifts * len(axes) if len(shifts) == 1 else shifts, itertools.cycle(axes)):
        x = _roll_axis(*along(x, a), amount)
    return x


def _roll_axis(x: Tensor, axis: int, shift: Any) -> Tensor:
    n = x.shape[axis]
    if n == 0:
        return x
    if isinstance(shift, int | np.integer):
        tail = integer("roll", shift) % n
        return lax.concatenate(
            [lax.slice_axis(x, axis, n - tail, tail), lax.slice_axis(x, axis, 0, n - tail)], axis
        )
    back = lax.sub(n, lax.rem(convert_to_tensor(shift, "int32"), n))
    return lax.take(x, lax.rem(lax.add(lax.iota(n), back), n), axis)
