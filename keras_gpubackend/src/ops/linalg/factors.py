"""The Cholesky, QR and LU factorisations. In the vjp rules, `x_bar` is the cotangent of `x`."""

from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, current_trace, lax
from keras_gpubackend.src.ops.linalg import lapack
from keras_gpubackend.src.ops.linalg.matrices import (
    eye,
    float_matrices,
    on_host,
    split,
    symmetric,
    transposed,
    tril,
    triu,
)
from keras_gpubackend.src.ops.linalg.solvers import over_transposed, solution
from keras_gpubackend.transforms.gradient import with_gradient
from keras_gpubackend.transforms.rules import Gradients


def cholesky(a: Any, upper: bool = False) -> Tensor:
    """A matrix that is not positive definite raises an error, or in a compiled function gives NaN."""
    a, dtype = float_matrices("cholesky", a, square=True)
    a = symmetric(a)
    [factor] = with_gradient(on_host(np.linalg.cholesky, [a], [a.shape[-2:]]), [a], _cholesky_gradient)
    if current_trace() is None and lax.reduce("max", lax.ne(factor, factor)):
        raise ValueError("The matrix is not positive definite. Add a small multiple of the identity to it.")
    return lax.cast(transposed(tril(factor)) if upper else tril(factor), dtype)


def _cholesky_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    upper = transposed(outputs[0])
    product = upper @ cotangents[0]
    return [over_transposed(solution(upper, (tril(product) + tril(product, -1)) * 0.5), upper)]


def qr(x: Any, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"[qr] Unknown mode {mode!r}. Expected one of {{'reduced', 'complete'}}.")
    x, dtype = float_matrices("qr", x)
    m, n = x.shape[-2:]
    k = min(m, n) if mode == "reduced" else m
    q, r = with_gradient(on_host(np.linalg.qr, [x], [(m, k), (k, n)], mode=mode), [x], _qr_gradient)
    return lax.cast(q, dtype), lax.cast(r, dtype)


def _qr_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    (q_bar, r_bar), (q, r), [a] = cotangents, outputs, inputs
    m, n = a.shape[-2:]
    if m < n:  # The first m columns fix Q; the rest of R is Q's transpose times the rest of A.
        r_bar, rest_bar = split(r_bar, -1, m)
        q_bar = q_bar + split(a, -1, m)[1] @ transposed(rest_bar)
        return [lax.concatenate([_thin_qr_gradient(q, split(r, -1, m)[0], q_bar, r_bar), q @ rest_bar], -1)]
    if q.shape[-1] > n:
        q, r, r_bar = split(q, -1, n)[0], split(r, -2, n)[0], split(r_bar, -2, n)[0]
        q_bar, rest_bar = split(q_bar, -1, n)
        q_bar = q_bar + _completion_gradient(q, rest_bar)
    return [_thin_qr_gradient(q, r, q_bar, r_bar)]


def _thin_qr_gradient(q: Tensor, r: Tensor, q_bar: Tensor, r_bar: Tensor) -> Tensor:
    inner = r @ transposed(r_bar) - transposed(q_bar) @ q
    return over_transposed(q_bar + q @ (tril(inner) + transposed(tril(inner, -1))), r)


def _completion_gradient(q: Tensor, cotangent: Tensor) -> Tensor:
    """Householder's method completes Q with the last columns of I, minus D Z^T.

    Here D = I - Q, and Z is D's bottom rows times the inverse of its top square.
    """
    d = eye(q.shape[-2], q.shape[-1]) - q
    top, bottom = split(d, -2, q.shape[-1])
    z = over_transposed(bottom, transposed(top))
    bottom_bar = over_transposed(transposed(cotangent) @ d, top)
    return cotangent @ z + lax.concatenate([-(transposed(z) @ bottom_bar), bottom_bar], -2)


def lu_factor(x: Any) -> tuple[Tensor, Tensor]:
    x, dtype = float_matrices("lu_factor", x)
    m, n = x.shape[-2:]
    packed, swaps, order = on_host(lapack.lu, [x], [(m, n), (min(m, n),), (m,)])
    permutation = lax.cast(lax.eq(lax.expand_dims(order, -1), lax.cast(lax.iota(m), x.dtype)), x.dtype)
    [packed] = with_gradient([packed], [x, permutation], _lu_gradient)
    return lax.cast(packed, dtype), lax.cast(swaps, "int32")


def _lu_gradient(cotangents: Any, outputs: Any, inputs: Any) -> Gradients:
    [cotangent], [packed], (_, permutation) = cotangents, outputs, inputs
    m, n = packed.shape[-2:]
    # Both factors are made square, with ones on the added part of the diagonal.
    lower = tril(packed, -1) @ eye(n, m) + eye(m, m)
    upper = eye(n, m) @ triu(packed) + (eye(n, n) - eye(n, m) @ eye(m, n))
    inner = tril(transposed(lower) @ cotangent, -1) + triu(cotangent @ transposed(upper))
    return [transposed(permutation) @ over_transposed(solution(transposed(lower), inner), upper), None]
