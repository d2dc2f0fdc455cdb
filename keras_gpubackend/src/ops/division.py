"""Division for results that are then rounded or compared. OpenCL lets its own be 2.5 ulp off."""

from keras_gpubackend.core import Tensor, lax


def nearest_quotient(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Return the float nearest to a / b, however the device divides: a whole quotient comes out whole."""
    if any(isinstance(x, Tensor) and x.dtype == "float64" for x in (a, b)):  # Every device rounds it right.
        return lax.div(*(lax.cast(x, "float64") if isinstance(x, Tensor) else x for x in (a, b)))
    a, b = (lax.cast(x, "float32") if isinstance(x, Tensor) else Tensor.of(x, "float32") for x in (a, b))
    quotient = lax.div(a, b)
    remainder, b, q = map(lax.stop_gradient, (a, b, quotient))
    # Products of halves are exact, so they give a - q * b with or without a fused multiply-add.
    halves_of_b = _halves(b)
    for left in _halves(q):
        for right in halves_of_b:
            remainder = lax.sub(remainder, lax.mul(left, right))
    correction = lax.div(remainder, b)
    # A larger one comes of an overflow, a flushed denormal or a NaN.
    is_sound = lax.lt(lax.abs(correction), lax.mul(lax.abs(q), 2.0**-20))
    return lax.select(is_sound, lax.add(quotient, correction), quotient)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return two floats of at most 12 significant bits, which add up to `x`."""
    high = lax.bitcast(lax.and_(lax.bitcast(x, "int32"), -(2**12)), "float32")
    return high, lax.sub(x, high)
