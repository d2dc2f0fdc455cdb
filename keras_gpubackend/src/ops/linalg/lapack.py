"""The linear algebra that runs on the host, on stacks of float64 matrices."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Arrays = Sequence[np.ndarray]


class Routine(NamedTuple):
    """Calls one of `numpy.linalg`'s functions, or of those below. A matrix on which it fails gives NaN."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    shapes: tuple[tuple[int, ...], ...]  # The shapes of the results for one matrix.

    def __call__(self, *operands: np.ndarray) -> Arrays:
        batch = operands[0].shape[:-2]
        stacks = [x.reshape(math.prod(batch), *x.shape[-2:]).astype(np.float64) for x in operands]
        results = [np.full((math.prod(batch), *shape), np.nan) for shape in self.shapes]

        def compute(chosen: np.ndarray) -> None:
            computed = self.function(*(x[chosen] for x in stacks), **dict(self.options))
            for result, values in zip(results, computed if len(results) > 1 else [computed]):
                result[chosen] = values

        # LAPACK's iterations may never end on a matrix that is not finite.
        finite = np.flatnonzero(np.isfinite(stacks[0]).all(axis=(1, 2)))
        with np.errstate(all="ignore"):
            try:
                compute(finite)
            except np.linalg.LinAlgError:
                for one in finite[:, None]:
                    with contextlib.suppress(np.linalg.LinAlgError):
                        compute(one)
            return [y.reshape(batch + y.shape[1:]).astype(operands[0].dtype) for y in results]

    def __str__(self) -> str:
        return self.function.__name__


def cofactors(a: np.ndarray) -> np.ndarray:
    """Use the singular values, so that this works for singular matrices too."""
    u, s, vt = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[:, None, :]).prod(axis=-1)
    return np.sign(np.linalg.det(u @ vt))[:, None, None] * (u * others[:, None, :]) @ vt


def eig(a: np.ndarray) -> Arrays:
    values, vectors = np.linalg.eig(a)
    if np.iscomplexobj(values):
        if (abs(values.imag) > np.finfo(np.float32).eps * abs(values).max(axis=-1, keepdims=True)).any():
            raise ValueError(
                "[eig] The matrix has complex eigenvalues, and the gpubackend backend has no complex "
                "tensors. Use eigh for a symmetric matrix, or numpy.linalg.eig outside the model."
            )
        # Rounding split a double eigenvalue into a conjugate pair. These two real vectors span its plane.
        vectors = vectors.real + vectors.imag
        vectors /= np.linalg.norm(vectors, axis=-2, keepdims=True)
    return values.real, vectors


def lu(a: np.ndarray) -> Arrays:
    """Return the packed factors, LAPACK's row swaps, and the row of `a` that each row came from."""
    count, rows, columns = a.shape
    each, order = np.arange(count), np.tile(np.arange(rows), (count, 1))
    swaps = np.empty((count, min(rows, columns)), int)
    for k in range(min(rows, columns)):
        swaps[:, k] = best = k + abs(a[:, k:, k]).argmax(axis=1)
        for x in (a, order):
            x[each, k], x[each, best] = x[each, best], x[each, k]
        pivot = a[:, k, k, None]
        a[:, k + 1 :, k] /= np.where(pivot == 0, 1, pivot)
        a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, None, k, k + 1 :]
    return a, swaps, order
