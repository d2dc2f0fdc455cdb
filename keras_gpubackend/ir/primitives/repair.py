"""Recomputes the non-finite results of a fast matmul, which may have multiplied infinity by zero padding."""

import numpy as np

from keras_gpubackend.ir.dtypes import widened
from keras_gpubackend.ir.primitives.base import Kind, Type, Typed, primitive
from keras_gpubackend.ir.primitives.contractions import CHUNK_ELEMENTS


def _repair(y: np.ndarray, a: np.ndarray, b: np.ndarray, *masks: np.ndarray) -> np.ndarray:
    result, places = y.copy(), np.argwhere(~np.isfinite(widened(y)))
    step = CHUNK_ELEMENTS // a.shape[2] + 1
    for start in range(0, len(places), step):
        batch, row, column = places[start : start + step].T
        terms = widened(a[batch, row]) * widened(b[batch, :, column])
        for mask in masks:
            terms = np.where(mask[batch, row], terms, 0)
        result[batch, row, column] = terms.sum(1)
    return result


@primitive(
    Kind.HEAVY,
    reference=_repair,
    links=lambda *operands: [(0,) * (len(operands) + 1)],
    has_epilogue=True,
    lowered=True,
)
def repair(y: Typed, a: Typed, b: Typed, *masks: Typed) -> Type:
    """`y` where it is finite, and elsewhere (batch, m, k) times (batch, k, n), summed term by term.

    `masks` have the shape of `a`. An element of `a` is left out of the sums where any of them is false.
    """
    return Type(y.shape, y.dtype)
