"""Diagonals, triangles, and matrices built from vectors."""

from typing import Any

from keras.src.backend.config import floatx

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import cast, convert_to_tensor, promote
from keras_gpubackend.src.ops.numpy import reductions
from keras_gpubackend.src.ops.numpy.arguments import as_number, integer
from keras_gpubackend.src.ops.numpy.arithmetic import multiply, power
from keras_gpubackend.src.ops.numpy.shapes import moveaxis, ravel


def _diagonal_numbers(op: str, rows: Any, columns: Any) -> Tensor:
    """Return column minus row at each position: 0 on the main diagonal, and positive above it."""
    rows = integer(op, rows)
    return lax.sub(lax.iota(rows if columns is None else integer(op, columns)), lax.iota(rows, 0, 2))


def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    return cast(lax.eq(_diagonal_numbers("eye", N, M), convert_to_tensor(k, "int32")), dtype or floatx())


def identity(n: Any, dtype: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Tensor:
    return cast(lax.le(_diagonal_numbers("tri", N, M), convert_to_tensor(k, "int32")), dtype or floatx())


def _triangle(op: str, keeps: Any, x: Any, k: Any) -> Tensor:
    x = convert_to_tensor(x)
    if x.ndim < 2:
        raise ValueError(f"[{op}] Needs at least two dimensions, got shape {x.shape}.")
    return lax.select(keeps(_diagonal_numbers(op, *x.shape[-2:]), convert_to_tensor(k, "int32")), x, 0)


def tril(x: Any, k: Any = 0) -> Tensor:
    return _triangle("tril", lax.le, x, k)


def triu(x: Any, k: Any = 0) -> Tensor:
    return _triangle("triu", lax.ge, x, k)


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(rows - row, columns - column), 0)
    flat = lax.reshape(x, (*batch, rows * columns))
    return lax.slice_axis(flat, -1, row * columns + column, count, columns + 1)


def diag(x: Any, k: int = 0) -> Tensor:
    x = convert_to_tensor(x)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"[diag] Needs a vector or a matrix, got shape {x.shape}. Use diagonal or diagflat.")
    row = lax.pad(x, [(max(k, 0), max(-k, 0))])
    return lax.select(eye(row.size, k=k, dtype="bool"), row, 0)


def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1)


def outer(x1: Any, x2: Any) -> Tensor:
    return multiply(lax.expand_dims(ravel(x1), 1), ravel(x2))


def kron(x1: Any, x2: Any) -> Tensor:
    a, b = promote(x1, x2)
    a_shape, b_shape = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    a = lax.reshape(a, [m for n in a_shape for m in (n, 1)])
    b = lax.reshape(b, [m for n in b_shape for m in (1, n)])
    return lax.reshape(multiply(a, b), [n * m for n, m in zip(a_shape, b_shape)])


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    x = as_number(convert_to_tensor(x))
    exponents = lax.cast(lax.iota(x.size if N is None else N), x.dtype)
    return power(lax.expand_dims(x, 1), exponents if increasing else lax.flip(exponents, 0))


def cross(
    x1: Any, x2: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = (lax.moveaxis(x, source, -1) for x, source in zip(promote(x1, x2), (axisa, axisb)))
    sizes = a.shape[-1], b.shape[-1]
    if not set(sizes) <= {2, 3}:
        raise ValueError(
            f"[cross] Needs 2 or 3-dimensional vectors, got {sizes[0]} and {sizes[1]} components."
        )

    def component(x: Tensor, i: int) -> Tensor:
        is_given = i % 3 < x.shape[-1]
        return (
            lax.reshape(lax.slice_axis(x, -1, i % 3, 1), x.shape[:-1]) if is_given else Tensor.of(0, x.dtype)
        )

    parts = [lax.sub(*(lax.mul(component(a, i + j), component(b, i - j)) for j in (1, -1))) for i in range(3)]
    return parts[2] if sizes == (2, 2) else lax.stack(parts, axisc)
