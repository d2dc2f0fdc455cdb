"""Eigenvalues, singular values and the ops built on them. In vjp rules, `x_bar` is the cotangent of `x`."""

from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor, promote
from keras_gpubackend.src.ops.linalg import lapack
from keras_gpubackend.src.ops.linalg.matrices import (
    diagonal_matrix,
    float_matrices,
    on_host,
    split,
    symmetric,
    transposed,
)
from keras_gpubackend.src.ops.linalg.solvers import solution
from keras_gpubackend.transforms.gradient import with_gradient
from keras_gpubackend.transforms.rules import Gradients


def _epsilon(x: Tensor) -> float:
    return float(np.finfo(dtypes.working_float(x.dtype)).eps)


def eigh(x: Any) -> tuple[Tensor, Tensor]:
    x, dtype = float_matrices("eigh", x, square=True)
    x = symmetric(x)
    w, v = with_gradient(on_host(np.linalg.eigh, [x], [x.shape[-1:], x.shape[-2:]]), [x], _eigh_gradient)
    return lax.cast(w, dtype), lax.cast(v, dtype)


def _eigh_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    (w_bar, v_bar), (w, v) = cotangents, outputs
    return [v @ (diagonal_matrix(w_bar) + _divide_no_nan(transposed(v) @ v_bar, _gaps(w))) @ transposed(v)]


def eig(x: Any) -> tuple[Tensor, Tensor]:
    """The results are real. A matrix with complex eigenvalues raises an error."""
    x, dtype = float_matrices("eig", x, square=True)
    w, v = with_gradient(on_host(lapack.eig, [x], [x.shape[-1:], x.shape[-2:]]), [x], _eig_gradient)
    return lax.cast(w, dtype), lax.cast(v, dtype)


def _eig_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    (w_bar, v_bar), (w, v) = cotangents, outputs
    across = v_bar - v * lax.sum(v * v_bar, -2, keepdims=True)  # The vectors keep their length.
    inner = diagonal_matrix(w_bar) + _divide_no_nan(transposed(v) @ across, _gaps(w))
    return [solution(transposed(v), inner @ transposed(v))]


def _gaps(w: Tensor) -> Tensor:
    """Return w[j] - w[i] at (i, j)."""
    return lax.expand_dims(w, -2) - lax.expand_dims(w, -1)


def _divide_no_nan(x: Tensor, divisor: Tensor) -> Tensor:
    """Give 0 where the divisor is 0, so that a loss on repeated eigenvalues alone still has a gradient."""
    is_zero = lax.eq(divisor, 0)
    return lax.select(is_zero, 0, x / lax.select(is_zero, 1, divisor))


def svd(x: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    x, dtype = float_matrices("svd", x)
    m, n = x.shape[-2:]
    k = min(m, n)
    if not compute_uv:
        values = on_host(np.linalg.svd, [x], [(k,)], compute_uv=False)
        return lax.cast(with_gradient(values, [x], _singular_values_gradient)[0], dtype)
    shapes = [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)]
    factors = on_host(np.linalg.svd, [x], shapes, full_matrices=full_matrices)
    return tuple(lax.cast(y, dtype) for y in with_gradient(factors, [x], _svd_gradient))


def _singular_values_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    u, _, vt = svd(inputs[0], full_matrices=False)
    return [(u * lax.expand_dims(cotangents[0], -2)) @ vt]


def _svd_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    (u_bar, s_bar, vt_bar), (u, s, vt) = cotangents, outputs
    if u.shape[-2] >= vt.shape[-1]:
        return [_tall_svd_gradient(u, s, vt, u_bar, s_bar, vt_bar)]
    flipped = _tall_svd_gradient(
        transposed(vt), s, transposed(u), transposed(vt_bar), s_bar, transposed(u_bar)
    )
    return [transposed(flipped)]


def _tall_svd_gradient(
    u: Tensor, s: Tensor, vt: Tensor, u_bar: Tensor, s_bar: Tensor, vt_bar: Tensor
) -> Tensor:
    (u, rest), (u_bar, rest_bar) = split(u, -1, s.shape[-1]), split(u_bar, -1, s.shape[-1])
    by_column, by_row = lax.expand_dims(s, -2), lax.expand_dims(s, -1)
    left, right = transposed(u) @ u_bar, vt @ transposed(vt_bar)
    rotation = (left - transposed(left)) * by_column + by_row * (right - transposed(right))
    result = u @ (diagonal_matrix(s_bar) + _divide_no_nan(rotation, _gaps(s) * (by_column + by_row)))
    if u.shape[-2] > u.shape[-1]:
        outside = u_bar - u @ left
        if rest.shape[-1]:  # The extra columns of a full U are assumed to rotate no more than they must.
            outside = outside - rest @ (transposed(rest_bar) @ u)
        result = result + _divide_no_nan(outside, by_column)
    return result @ vt


def matrix_rank(x: Any, tol: Any = None) -> Tensor:
    x, _ = float_matrices("matrix_rank", x)
    s = svd(x, compute_uv=False)
    cutoff = _largest(s) * (max(x.shape[-2:]) * _epsilon(x)) if tol is None else _per_matrix(tol, s)
    return lax.sum(lax.cast(lax.gt(s, cutoff), "int32"), -1)


def pinv(x: Any, rcond: Any = None) -> Tensor:
    x, dtype = float_matrices("pinv", x)
    u, s, vt = svd(lax.stop_gradient(x), full_matrices=False)
    cutoff = _largest(s) * _per_matrix(10 * max(x.shape[-2:]) * _epsilon(x) if rcond is None else rcond, s)
    kept = lax.select(lax.le(s, cutoff), 0, s)
    inverse = transposed(_divide_no_nan(u, lax.expand_dims(kept, -2)) @ vt)
    return lax.cast(with_gradient([inverse], [x], _pinv_gradient)[0], dtype)


def _pinv_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    """Golub and Pereyra's formula, which holds wherever the rank stays the same."""
    [cotangent], [p], [a] = cotangents, outputs, inputs
    if a.shape[-2] < a.shape[-1]:  # The matmuls below are ordered for a tall A, to avoid an m x m result.
        [flipped] = _pinv_gradient([transposed(cotangent)], [transposed(p)], [transposed(a)])
        return [None if flipped is None else transposed(flipped)]
    pt, cotangent_t = transposed(p), transposed(cotangent)
    left, right = cotangent_t @ (p @ pt), pt @ (p @ cotangent_t)
    return [left - a @ (p @ left) + right - right @ (p @ a) - pt @ (cotangent @ pt)]


def lstsq(a: Any, b: Any, rcond: Any = None) -> Tensor:
    a, b = promote(a, b, also=float)
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise ValueError(f"[lstsq] Needs shapes (m, n) and (m,) or (m, k), got {a.shape} and {b.shape}.")
    rcond = convert_to_tensor(
        max(a.shape) * _epsilon(a) if rcond is None else rcond, dtypes.working_float(a.dtype)
    )
    inverse = pinv(lax.at_least_float32(a), lax.select(lax.lt(rcond, 0), _epsilon(a), rcond))
    return lax.cast(inverse @ lax.at_least_float32(b), a.dtype)


def _largest(s: Tensor) -> Tensor:
    return lax.slice_axis(s, -1, 0, min(s.shape[-1], 1))


def _per_matrix(x: Any, like: Tensor) -> Tensor:
    return lax.expand_dims(convert_to_tensor(x, like.dtype), -1)
