"""The discrete Fourier transform: a composite whose gradient is another such transform.

The decomposition computes a short transform as one matmul. A longer one is split by the Cooley-Tukey
algorithm or, if its length has no small factor, turned into a convolution by Bluestein's algorithm. The
twiddle factors are computed in float64 and rounded once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.composites.registry import composite
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.core.trace import Record, current_trace
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.ir.primitives.lowered import roots_of_unity
from keras_gpubackend.transforms.gradient import or_zeros
from keras_gpubackend.transforms.rules import RULES, Gradients

Parts = Sequence[Tensor]  # A real part in float32 or float64, and perhaps an imaginary one.

# Up to this length one matmul is cheaper than two and the pass over memory between them.
MAX_DIRECT = 128
# The largest factor that one stage splits off; a stage costs this many complex multiplications per element.
MAX_RADIX = 64


def dft(z: Parts, axis: int, n: int, bins: int, parts: int = 2) -> list[Tensor]:
    """Return the first `bins` of the DFT of `z`, zero-padded to `n`. With `parts=1`, only the real part."""
    return _dft(*z, axis=lax.axis_of(axis, z[0].ndim), n=int(n), bins=bins, parts=parts)


def _links(*z: ir.Typed, axis: int, parts: int, **_: Any) -> list[Link]:
    return [(other,) * (len(z) + parts) for other in range(len(z[0].shape)) if other != axis]


@composite(links=_links, any_rank=True)
def _dft(*z: Tensor, axis: int, n: int, bins: int, parts: int) -> list[Tensor]:
    *batch, given = (rows := each(lax.moveaxis, z, axis, -1))[0].shape
    rows = each(lax.reshape, rows, (math.prod(batch), int(given)))
    radix = max(r for r in range(1, min(MAX_RADIX, math.isqrt(n)) + 1) if n % r == 0)
    if n <= MAX_DIRECT or not given:
        spectrum = _direct(rows, n, int(bins), parts)
    elif radix > 1:
        spectrum = _cooley_tukey(rows, radix, n // radix, int(bins), parts)
    else:
        spectrum = _bluestein(rows, n, int(bins))[:parts]
    return each(lax.moveaxis, each(lax.reshape, spectrum, (*batch, bins)), -1, axis)


def _gradient(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    """The transform's matrix is symmetric, so its adjoint is its conjugate."""
    axis, z = record.params["axis"], record.inputs
    given = or_zeros(cotangents, record.outputs)[: 1 + (cotangents[-1] is not None)]
    return [*_conjugate(dft(_conjugate(given), axis, record.params["n"], z[0].shape[axis], len(z)))]


RULES["dft"] = _gradient


def _direct(z: Parts, n: int, bins: int, parts: int) -> Parts:
    roots = roots_of_unity(np.outer(np.arange(z[0].shape[1]), np.arange(bins)), n)
    blocks = [[roots.real, roots.imag][:parts], [-roots.imag, roots.real][:parts]][: len(z)]
    both = lax.matmul(lax.concatenate(z, 1), _constant(np.block(blocks), z[0].dtype))
    return [lax.slice_axis(both, 1, part * bins, bins) for part in range(parts)]


def _cooley_tukey(z: Parts, rows: int, columns: int, bins: int, parts: int) -> Parts:
    count, filled, wanted = z[0].shape[0], ceil_div(z[0].shape[1], columns), ceil_div(bins, rows)
    z = dft(
        each(lax.reshape, each(pad_or_truncate, z, filled * columns), (count, filled, columns)), 1, rows, rows
    )
    z = _times(z, roots_of_unity(np.outer(np.arange(rows), np.arange(columns)), rows * columns))
    z = dft(each(lax.moveaxis, z, 1, 2), 1, columns, wanted, parts)
    return each(pad_or_truncate, each(lax.reshape, z, (count, wanted * rows)), bins)


def _bluestein(z: Parts, n: int, bins: int) -> Parts:
    given, k = z[0].shape[1], np.arange(n)
    size, chirp = 1 << (given + bins - 2).bit_length(), roots_of_unity(k * k, 2 * n)
    kernel = np.zeros(size, complex)
    kernel[k[:bins]], kernel[-k[:given]] = chirp[:bins].conj(), chirp[:given].conj()
    z = _times(dft(_times(z, chirp[:given]), 1, size, size), np.fft.fft(kernel) / size)
    # Swapping the parts before and after a transform inverts it.
    return _times(dft(z[::-1], 1, size, bins)[::-1], chirp[:bins])


def each(function: Callable[..., Tensor], z: Parts, *arguments: Any) -> list[Tensor]:
    return [function(x, *arguments) for x in z]


def pad_or_truncate(x: Tensor, n: int) -> Tensor:
    """Truncate the last axis to `n`, or pad it with zeros."""
    if x.shape[-1] >= n:
        return lax.slice_axis(x, -1, 0, n)
    return lax.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n - x.shape[-1])])


def _conjugate(z: Parts) -> Parts:
    return [z[0], *map(lax.neg, z[1:])]


def _times(z: Parts, factors: np.ndarray) -> Parts:
    c, s = _constant(factors.real, z[0].dtype), _constant(factors.imag, z[0].dtype)
    real, imag = lax.mul(z[0], c), lax.mul(z[0], s)
    return [lax.sub(real, lax.mul(z[1], s)), lax.add(imag, lax.mul(z[1], c))] if z[1:] else [real, imag]


def _constant(values: np.ndarray, dtype: str) -> Tensor:
    """Return a constant in the graph, since a decomposition cannot capture a tensor."""
    return Tensor(ir.constant(values, dtype), current_trace())
