"""Linear systems, inverses and determinants."""

from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir.primitives import broadcast_shapes
from keras_gpubackend.src.convert import convert_to_tensor, promote
from keras_gpubackend.src.ops.linalg import lapack
from keras_gpubackend.src.ops.linalg.matrices import eye, float_matrices, on_host, transposed, tril, triu
from keras_gpubackend.transforms.gradient import with_gradient
from keras_gpubackend.transforms.rules import Gradients

# Systems up to this size, such as geometric transforms, are solved on the device to avoid a sync.
MAX_ON_DEVICE = 4


def solve(a: Any, b: Any) -> Tensor:
    """`b` is a stack of vectors if it has one axis fewer than `a`, or just one."""
    a, b = promote(a, b, also=float)
    a, dtype = float_matrices("solve", a, square=True)
    is_vector = b.ndim in (1, a.ndim - 1)
    columns = lax.cast(lax.expand_dims(b, -1) if is_vector else b, a.dtype)
    if columns.ndim < 2 or columns.shape[-2] != a.shape[-1]:
        raise ValueError(f"[solve] `b` needs one row for each row of `a`, but got {a.shape} and {b.shape}.")
    x = solution(a, columns)
    return lax.cast(lax.reshape(x, x.shape[:-1]) if is_vector else x, dtype)


def solve_triangular(a: Any, b: Any, lower: bool = False) -> Tensor:
    a, b = promote(a, b, also=float)
    if not lower:
        return solve(triu(a), b)
    # On an upper triangle, elimination swaps no rows and is back substitution. Flip a lower one to get that.
    axis = -1 if b.ndim in (1, a.ndim - 1) else -2
    return lax.flip(solve(lax.flip(lax.flip(tril(a), -1), -2), lax.flip(b, axis)), axis)


def inv(a: Any) -> Tensor:
    a, dtype = float_matrices("inv", a, square=True)
    return lax.cast(solution(a, eye(a.shape[-2], a.shape[-1], a.dtype)), dtype)


def cholesky_inverse(a: Any, upper: bool = False) -> Tensor:
    a, dtype = float_matrices("cholesky_inverse", a, square=True)
    identity = lax.broadcast(eye(a.shape[-2], a.shape[-1], a.dtype), a.shape)
    inverse = solve_triangular(a if upper else transposed(a), identity)
    return lax.cast(inverse @ transposed(inverse), dtype)


def solution(a: Tensor, b: Tensor) -> Tensor:
    """Return x with a @ x = b, for matrices whose leading axes broadcast."""
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (lax.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    if a.shape[-1] <= MAX_ON_DEVICE:
        x = _eliminate(lax.stop_gradient(a), lax.stop_gradient(b))
    else:
        [x] = on_host(np.linalg.solve, [a, b], [b.shape[-2:]])
    return with_gradient([x], [a, b], _solution_gradient)[0]


def over_transposed(b: Tensor, a: Tensor) -> Tensor:
    """Return b times the inverse of a's transpose."""
    return transposed(solution(a, transposed(b)))


def _eliminate(a: Tensor, b: Tensor) -> Tensor:
    """Gauss-Jordan elimination with partial pivoting."""
    n, system = a.shape[-1], lax.concatenate([a, b], -1)
    row = lax.iota(n, -2, 2)
    for k in range(n):
        candidates = lax.select(lax.ge(row, k), lax.abs(lax.slice_axis(system, -1, k, 1)), -1)
        is_pivot = lax.eq(row, lax.reduce("argmax", candidates, -2, keepdims=True))
        pivot_row = lax.sum(lax.select(is_pivot, system, 0), -2, keepdims=True)
        unit_row = pivot_row / lax.slice_axis(pivot_row, -1, k, 1)
        system = lax.select(is_pivot, lax.slice_axis(system, -2, k, 1), system)
        system = lax.select(lax.eq(row, k), unit_row, system - lax.slice_axis(system, -1, k, 1) * unit_row)
    return lax.slice_axis(system, -1, n, b.shape[-1])


def _solution_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    b_gradient = solution(transposed(inputs[0]), cotangents[0])
    return [-(b_gradient @ transposed(outputs[0])), b_gradient]


def det(a: Any) -> Tensor:
    a, dtype = float_matrices("det", a, square=True)
    return lax.cast(with_gradient(on_host(np.linalg.det, [a], [()]), [a], _det_gradient)[0], dtype)


def _det_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    cofactors = on_host(lapack.cofactors, inputs, [inputs[0].shape[-2:]])
    return [lax.expand_dims(cotangents[0], -1, -2) * with_gradient(cofactors, inputs, _cofactors_gradient)[0]]


def _cofactors_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    [cotangent], [cofactors], inverse = cotangents, outputs, transposed(inv(inputs[0]))
    trace = lax.sum(cotangent * cofactors, (-2, -1), keepdims=True)
    return [trace * inverse - cofactors @ transposed(cotangent) @ inverse]


def slogdet(x: Any) -> tuple[Tensor, Tensor]:
    a, dtype = float_matrices("slogdet", x, square=True)
    sign, log = on_host(np.linalg.slogdet, [a], [(), ()])
    return lax.cast(sign, dtype), lax.cast(with_gradient([log], [a], _logdet_gradient)[0], dtype)


def _logdet_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    return [lax.expand_dims(cotangents[0], -1, -2) * transposed(inv(inputs[0]))]


def matrix_power(a: Any, n: int) -> Tensor:
    a = inv(a) if n < 0 else convert_to_tensor(a)
    if n == 0:
        return lax.broadcast(eye(a.shape[-2], a.shape[-1], a.dtype), a.shape)
    power = lax.identity(a)
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ a if bit == "1" else power @ power
    return power
