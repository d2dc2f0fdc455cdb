"""The special functions that NumPy lacks. They work in float64, so that float32 results are rounded well.

These formulas are not accurate enough for float64 operands, which use the standard library's functions.
"""

import functools
import math

import numpy as np

ERFC_VANISHES = 11.0  # From here on erfc is 0 in float32.


@functools.cache
def erfc_fit() -> np.polynomial.Polynomial:
    """Fit h in erfc(x) = exp(-x * (x + h)), as a polynomial in 4 / (4 + x), to the standard library's erfc.

    This form keeps the relative error of erf small near 0, and that of erfc in the tail.
    """

    def h(points: np.ndarray) -> np.ndarray:
        return np.array([-math.log(math.erfc(x)) / x - x for x in 4 / points - 4])

    domain = [4 / (4 + ERFC_VANISHES), 1]
    return np.polynomial.Chebyshev.interpolate(h, 14, domain).convert(domain, np.polynomial.Polynomial)


def _log_erfc_of_abs(x: np.ndarray) -> np.ndarray:
    size = np.minimum(np.abs(x, dtype=np.float64), ERFC_VANISHES)
    return -size * (size + erfc_fit()(4 / (4 + size)))


def erf(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float64:
        return np.vectorize(math.erf, [np.float64])(x)
    return np.copysign(np.expm1(_log_erfc_of_abs(x)), x).astype(np.float32)


def erfc(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float64:
        return np.vectorize(math.erfc, [np.float64])(x)
    tail = np.exp(_log_erfc_of_abs(x))
    return np.where(x < 0, 2 - tail, tail).astype(np.float32)


def _lgamma_or_infinity(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # A pole, or a result beyond float64.
        return math.inf


def lgamma(x: np.ndarray) -> np.ndarray:
    """Evaluate Stirling's series at x + 8, apply the recurrence back to x, and reflect for negative x."""
    if x.dtype == np.float64:
        return np.vectorize(_lgamma_or_infinity, [np.float64])(x)
    x = x.astype(np.float64)
    positive = np.where(x < 0, 1 - x, x)
    z = positive + 8
    w = 1 / (z * z)
    series = (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w * (1 / 1680 - w / 1188)))) / z
    result = (z - 0.5) * np.log(z) - z + math.log(2 * math.pi) / 2 + series
    result = result - np.log(math.prod(positive + shift for shift in range(8)))
    reflected = np.log(math.pi / np.abs(np.sin(math.pi * (x - np.rint(x))))) - result
    return np.select([np.isinf(x), (x == 1) | (x == 2), x < 0], [np.inf, 0, reflected], result).astype("f4")
