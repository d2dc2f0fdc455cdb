"""Helpers for stacks of matrices, and for calling the host."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, bind_many, lax
from keras_gpubackend.src.convert import floating
from keras_gpubackend.src.ops.linalg.lapack import Routine


def float_matrices(op: str, x: Any, square: bool = False) -> tuple[Tensor, str]:
    """Return `x` in float32 or float64, and the dtype that the results should have."""
    x = floating(x)
    if x.ndim < 2:
        raise ValueError(f"[{op}] Expected input to have rank >= 2, but its shape is {x.shape}.")
    if square and x.shape[-1] != x.shape[-2]:
        raise ValueError(f"[{op}] Expected a square matrix, but its shape is {x.shape}.")
    return lax.at_least_float32(x), x.dtype


def on_host(
    function: Callable[..., Any], operands: Sequence[Tensor], shapes: Sequence[ir.Shape], **options: Any
) -> list[Tensor]:
    """Apply `function` to operands with the same batch shape. `shapes` are its results' for one matrix."""
    results = tuple(ir.Type((*operands[0].shape[:-2], *shape), operands[0].dtype) for shape in shapes)
    routine = Routine(function, tuple(options.items()), tuple(map(ir.to_static, shapes)))
    return bind_many("host", *map(lax.stop_gradient, operands), function=routine, results=results)


def transposed(x: Tensor) -> Tensor:
    return lax.moveaxis(x, -1, -2)


def symmetric(x: Tensor) -> Tensor:
    return (x + transposed(x)) * 0.5


def eye(rows: int, columns: int, dtype: str = "float32") -> Tensor:
    return lax.cast(lax.eq(lax.iota(rows, 0, 2), lax.iota(columns, 1, 2)), dtype)


def tril(x: Tensor, offset: int = 0) -> Tensor:
    return lax.select(lax.le(lax.iota(x.shape[-1], 1, 2), lax.iota(x.shape[-2], 0, 2) + offset), x, 0)


def triu(x: Tensor) -> Tensor:
    return transposed(tril(transposed(x)))


def diagonal_matrix(values: Tensor) -> Tensor:
    return lax.select(eye(values.shape[-1], values.shape[-1], "bool"), lax.expand_dims(values, -1), 0)


def split(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the first `count` rows or columns, and the rest."""
    return lax.slice_axis(x, axis, 0, count), lax.slice_axis(x, axis, count, x.shape[axis] - count)
