"""The ops whose result shape depends on the data. The host computes indices, and the device moves values."""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, bind_many, lax
from keras_gpubackend.core.labels import labelled
from keras_gpubackend.ir import dtypes
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.src.convert import as_indices, convert_to_tensor
from keras_gpubackend.src.ops.numpy.arguments import along, as_number, integer, known


def _on_host(op: str, x: Any) -> np.ndarray:
    values = known(op, x)
    counters.host_ops += 1
    return values


def nonzero(x: Any) -> tuple[Tensor, ...]:
    return tuple(map(Tensor.of, np.nonzero(_on_host("nonzero", x))))


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    x, axis = along(x, axis)
    n = x.shape[axis]
    if not isinstance(repeats, int) and convert_to_tensor(repeats).size != 1:
        return lax.take(x, Tensor.of(np.repeat(np.arange(n), _on_host("repeat", repeats))), axis)
    repeats = integer("repeat", repeats)
    copies = lax.broadcast(lax.expand_dims(x, axis + 1), lax.replaced(x.shape, axis, n, repeats))
    y = lax.reshape(copies, lax.replaced(x.shape, axis, n * repeats))
    return labelled(y, "repeat", x, axis=axis, repeats=repeats)


def bincount(x: Any, weights: Any = None, minlength: int = 0, sparse: bool = False) -> Tensor:
    """Counts along the last axis. A negative value counts as 0, as on JAX."""
    x = as_number(convert_to_tensor(x))
    weights = lax.full(x.shape, 1, "int32") if weights is None else as_number(convert_to_tensor(weights))
    if x.dtype in dtypes.FLOATS or x.ndim not in (1, 2) or weights.shape != x.shape:
        raise ValueError(
            "[bincount] Needs integers with one or two axes, and weights of their shape. "
            f"Got {x.dtype} of shape {x.shape}, and weights of shape {weights.shape}."
        )
    length = max(int(_on_host("bincount", x).max(initial=0)) + 1 if x.size else 0, minlength)
    rows = (math.prod(x.shape[:-1]), x.shape[-1])
    [counts] = bind_many(
        "scatter",
        lax.full((rows[0], length, 1), 0, weights.dtype),
        lax.reshape(lax.maximum(as_indices(x), 0), rows),
        lax.reshape(weights, (*rows, 1)),
        op="sum",
    )
    return lax.reshape(counts, (*x.shape[:-1], length))


@dataclasses.dataclass(frozen=True)
class _DistinctRows:
    """Computes `unique`'s index, inverse and counts for the rows of a matrix."""

    size: int | None

    def __call__(self, rows: np.ndarray) -> list[np.ndarray]:
        rows = dtypes.widened(rows)
        order = np.lexsort(rows.T[::-1]) if rows.size else np.arange(len(rows))
        is_new = np.ones(len(rows), bool)
        is_new[1:] = (rows[order[1:]] != rows[order[:-1]]).any(axis=1)  # So each NaN is distinct.
        inverse = np.empty_like(order)
        inverse[order] = np.cumsum(is_new) - 1
        first, counts = order[is_new], np.bincount(inverse)
        if self.size is not None:
            spare = (0, max(self.size - len(first), 0))
            first = np.pad(first[: self.size], spare, constant_values=first[0] if len(first) else 0)
            counts = np.pad(counts[: self.size], spare)
        return [first, inverse, counts]


def unique(
    x: Any,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """If `size` is given, the result is padded to it with `fill_value`, or else with the smallest element."""
    original = convert_to_tensor(x)
    x, position = along(original, axis)
    n, others = x.shape[position], lax.replaced(x.shape, position)
    rows = lax.stop_gradient(lax.reshape(lax.moveaxis(x, position, 0), (n, math.prod(others))))
    if size is None:
        first, inverse, counts = map(Tensor.of, _DistinctRows(None)(_on_host("unique", rows)))
    else:
        results = tuple(ir.Type((length,), "int32") for length in (size, n, size))
        first, inverse, counts = bind_many("host", rows, function=_DistinctRows(size), results=results)
    values = lax.take(x, first, position)
    if size is not None and fill_value is not None:
        found = lax.reshape(lax.gt(counts, 0), (size, *(1,) * len(others)))
        filled = lax.select(found, lax.moveaxis(values, position, 0), convert_to_tensor(fill_value, x.dtype))
        values = lax.moveaxis(filled, 0, position)
    inverse = lax.reshape(inverse, original.shape) if axis is None else inverse
    extras = [(return_index, first), (return_inverse, inverse), (return_counts, counts)]
    wanted = [result for is_wanted, result in extras if is_wanted]
    return (values, *wanted) if wanted else values
