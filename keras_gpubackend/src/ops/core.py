"""`keras.ops`' core: shapes, slices and scatters, with conversion and control flow re-exported."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# ruff: noqa: F401
from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import Shape, nominal, open_sizes
from keras_gpubackend.ir.open_sizes import formula
from keras_gpubackend.src.convert import as_indices, cast, convert_to_numpy, convert_to_tensor, is_tensor
from keras_gpubackend.src.ops.control import (
    associative_scan,
    cond,
    fori_loop,
    grad,
    map,
    remat,
    scan,
    switch,
    vectorized_map,
    while_loop,
)
from keras_gpubackend.src.ops.custom import custom_gradient
from keras_gpubackend.src.ops.numpy.arguments import integer

SCATTER_RATIO = 8  # `slice_update` scatters if one axis is at least this many times as long as the block's,
SCATTER_SIZE = 2**12  # and the tensor has this many elements. A smaller select costs no more than a launch.
_REDUCTIONS = {None: "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def shape(x: Any) -> Shape:
    return tuple(x.shape) if hasattr(x, "shape") else convert_to_tensor(x).shape


def stop_gradient(variable: Any) -> Any:
    if isinstance(variable, dict):
        return {key: stop_gradient(x) for key, x in variable.items()}
    if isinstance(variable, list | tuple):
        items = [stop_gradient(x) for x in variable]
        return items if isinstance(variable, list) else tuple(items)
    return None if variable is None else lax.stop_gradient(convert_to_tensor(variable))


def unstack(x: Any, num: int | None = None, axis: int = 0) -> list[Tensor]:
    x = convert_to_tensor(x)
    axis = lax.axis_of(axis, x.ndim)
    if num not in (None, x.shape[axis]):
        raise ValueError(f"[unstack] num is {num}, but axis {axis} of {x.shape} has another size.")
    return [lax.row(x, i, axis) for i in range(x.shape[axis])]


def slice(inputs: Any, start_indices: Any, shape: Any) -> Tensor:
    """A size of -1 takes the rest of the axis. The start is clamped so that the block fits, as on JAX."""
    x = convert_to_tensor(inputs)
    starts, sizes = _per_axis("slice", start_indices, x), _per_axis("slice", shape, x)
    sizes = [integer("slice", n) for n in sizes]
    sizes = [
        n - integer("slice", start) if size == -1 else size for n, start, size in zip(x.shape, starts, sizes)
    ]
    starts = _clamped_starts("slice", starts, sizes, x)
    known = [0 if isinstance(start, Tensor) else lax.position(start) for start in starts]
    x = lax.slice(x, known, [n if isinstance(s, Tensor) else m for s, n, m in zip(starts, x.shape, sizes)])
    for axis, start in enumerate(starts):
        if isinstance(start, Tensor):
            x = lax.take(x, lax.add(lax.iota(sizes[axis]), start), axis)
    return x


def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Tensor:
    x = convert_to_tensor(inputs)
    block = convert_to_tensor(updates, x.dtype)
    starts = _clamped_starts("slice_update", _per_axis("slice_update", start_indices, x), block.shape, x)
    if not block.size:
        return lax.identity(x)
    # Writing a few rows of many is a scatter, which a loop does in place. A select would touch every row.
    ratios = [nominal(n) / nominal(m) * (formula(m) != formula(n)) for n, m in zip(x.shape, block.shape)]
    if max(ratios, default=0) < SCATTER_RATIO or nominal(x.size) < SCATTER_SIZE:
        return _update_by_select(x, starts, block)
    axis = ratios.index(max(ratios))
    rows = lax.add(lax.iota(block.shape[axis]), starts[axis])
    if formula(block.size) != formula(math.prod(lax.replaced(x.shape, axis, rows.size))):
        block = _update_by_select(lax.take(x, rows, axis), lax.replaced(starts, axis, 0), block)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    table, updates = (lax.reshape(y, (outer, y.shape[axis], inner)) for y in (x, block))
    return lax.reshape(
        bind("scatter", table, lax.broadcast(rows, updates.shape[:2]), updates, op="set"), x.shape
    )


def _update_by_select(x: Tensor, starts: Sequence[Any], block: Tensor) -> Tensor:
    covered = Tensor.of(True)
    for axis, (start, size, n) in enumerate(zip(starts, block.shape, x.shape)):
        if formula(size) == formula(n):
            continue
        offsets = lax.sub(lax.iota(n), start)
        inside = lax.and_(lax.ge(offsets, 0), lax.lt(offsets, size))
        covered = lax.and_(covered, lax.reshape(inside, lax.replaced((1,) * x.ndim, axis, n)))
        if formula(size) == 1:  # Broadcasting stretches it.
            continue
        if isinstance(start, Tensor):
            block = lax.take(block, lax.minimum(lax.maximum(offsets, 0), size - 1), axis)
        else:
            block = lax.pad(
                block, [(start, n - start - size) if a == axis else (0, 0) for a in range(x.ndim)]
            )
    return lax.select(covered, block, x)


def scatter(indices: Any, values: Any, shape: Sequence[int]) -> Tensor:
    values = convert_to_tensor(values)
    zeros = lax.full([integer("scatter", n) for n in shape], 0, values.dtype)
    return scatter_update(zeros, indices, values, "add")


def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    """A negative index counts from the end, and one out of range is dropped."""
    if reduction not in _REDUCTIONS:
        raise ValueError(
            f"[scatter_update] Unsupported reduction {reduction!r}. Use one of {[*_REDUCTIONS]}."
        )
    x, indices = convert_to_tensor(inputs), as_indices(indices)
    if not indices.ndim or indices.shape[-1] > x.ndim:
        raise ValueError(
            f"[scatter_update] The last axis of indices holds a position in the inputs, so it needs at most "
            f"{x.ndim} entries. Got indices of shape {indices.shape} for inputs of shape {x.shape}."
        )
    depth, points = indices.shape[-1], indices.shape[:-1]
    rows, valid = lax.full(points, 0, "int32"), Tensor.of(True)
    for index, n in zip(unstack(indices, axis=-1), x.shape):
        index = _wrapped(index, n)
        valid = lax.and_(valid, lax.and_(lax.ge(index, 0), lax.lt(index, n)))
        rows = lax.add(lax.mul(rows, n), index)
    table = lax.reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:]))
    updates = lax.broadcast(convert_to_tensor(updates, x.dtype), (*points, *x.shape[depth:]))
    return lax.reshape(
        lax.scatter(_REDUCTIONS[reduction], table, lax.select(valid, rows, -1), updates), x.shape
    )


def _per_axis(op: str, values: Any, x: Tensor) -> list[Any]:
    """Return one entry for each axis of `x`: an int, or an int32 scalar tensor."""
    entries = unstack(values) if is_tensor(values) else list(values)
    if len(entries) != x.ndim:
        raise ValueError(f"[{op}] Needs one start and size for each axis of {x.shape}, got {len(entries)}.")
    return [
        n if isinstance(n, int) else int(n) if isinstance(n, np.generic) else lax.reshape(as_indices(n), ())
        for n in entries
    ]


def _clamped_starts(op: str, starts: Sequence[Any], sizes: Sequence[int], x: Tensor) -> list[Any]:
    if len(sizes) != x.ndim or not all(0 <= size <= n for size, n in zip(sizes, x.shape)):
        raise ValueError(f"[{op}] A block of shape {tuple(sizes)} does not fit into one of {x.shape}.")

    def clamped(start: Any, size: int, n: int) -> Any:
        if formula(size) == formula(n):
            return 0
        if isinstance(start, Tensor):
            return lax.minimum(lax.maximum(_wrapped(start, n), 0), n - size)
        return open_sizes.minimum(open_sizes.maximum(start + n if start < 0 else start, 0), n - size)

    return [clamped(*entry) for entry in zip(starts, sizes, x.shape)]


def _wrapped(index: Tensor, n: int) -> Tensor:
    return lax.select(lax.lt(index, 0), lax.add(index, n), index)
