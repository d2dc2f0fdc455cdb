"""Telling a wrong element from a rounding error.

No one tolerance does: a sum may cancel, and a last bit may decide a comparison, a sort or the rounding of a
half. So each element gets its own. The reference runs again with a few ulps of noise in every op that
a device may round differently, and an element may be off by a few times as much as that ever moves it. What
the noise never moves, such as most integers and halves, has to be equal.

Among many thousands of elements, each run of the noise moves a few that no earlier run has. A device
is allowed as many such surprises as the last runs still gave, and of their size.
"""

import functools
from unittest import mock

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.ir import dtypes

FLOATS = [dtypes.NUMPY[name] for name in dtypes.FLOATS]
NOISE = 2.0**-20  # Eight ulps or more.
SLACK = 4
# The noise crosses a threshold that the device crossed about every other time. Few programs need a second.
MOST_TRIALS = 64
NEGLIGIBLE = 4e-6  # Relative to the element, so far below a half's ulp.
# In a longer sum of like terms, one accumulator's roundings add up, though only until the sum becomes a tree.
SHORT_SUM, LONG_SUM = 128, 1024
SMALLEST = 1e-30  # A device may flush denormal numbers.

# These are exact on every device if their result fits a float32. If not, they may be contracted.
ROUNDED = ("add", "sub", "mul")
APPROXIMATE = "div sqrt rsqrt exp expm1 log log1p sin cos tanh logistic erf erfc pow"
SUMS = ("reduce", "cumulate", "scatter", "fold", "matmul")
CONVOLUTIONS = ("conv", "conv_input_gradient", "conv_kernel_gradient")


def _fineness(y):
    """Return the ulp of `y`'s arithmetic, in float32's."""
    return 2.0**-29 if y.dtype == "float64" else 1.0


def _error_scale(name, function, operands, y):
    """Return the size, for each element of `y`, that its rounding error is a few ulps of."""
    if name in ROUNDED:
        return np.abs(y) * (function(*(x.astype("longdouble") for x in operands)) != y)
    if name not in SUMS + CONVOLUTIONS:
        return np.abs(y)
    terms = function(*(np.abs(x) if x.dtype in FLOATS else x for x in operands))
    count = function(*(np.ones_like(x) if x.dtype in FLOATS else x for x in operands))
    terms = terms + np.abs(y) * (np.clip(count, SHORT_SUM, LONG_SUM) / SHORT_SUM - 1)
    # Winograd's method mixes in the errors of a window's neighbours.
    return terms[np.isfinite(terms)].max(initial=0) if name in CONVOLUTIONS else terms


def _noisy(name, exact, rng, /, *operands, **params):
    if operands[0].dtype not in FLOATS or params.get("op", "sum") not in ("sum", "prod"):
        return exact(*operands, **params)
    function, wide = functools.partial(exact, **params), [dtypes.widened(x) for x in operands]
    y = np.asarray(function(*wide))
    noise = rng.uniform(0.5, 1, y.shape) * rng.choice((-NOISE, NOISE), y.shape)
    moved = y + noise * _fineness(y) * _error_scale(name, function, wide, y)
    return np.where(np.isfinite(moved), moved, y).astype(y.dtype).astype(operands[0].dtype)


def with_noise(seed):
    rng, noisy = np.random.default_rng(seed), {}
    for name in *ROUNDED, *APPROXIMATE.split(), *SUMS, *CONVOLUTIONS:
        primitive = ir.PRIMITIVES[name]
        noisy[name] = primitive._replace(reference=functools.partial(_noisy, name, primitive.reference, rng))
    return mock.patch.dict(ir.PRIMITIVES, noisy)


def _distance(a, b):
    """NaN is equal to NaN, and infinitely far from any number."""
    if a.dtype.kind in "iu":  # Neighbours of 64 bits may be one float.
        return np.maximum(np.abs(a.astype("float64") - b), a != b)
    a, b = a.astype("float64"), b.astype("float64")
    with np.errstate(invalid="ignore"):
        distance = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(distance), np.inf, distance))


def _negligible(y):
    if y.dtype not in FLOATS:
        return np.zeros(y.shape)
    return SMALLEST + NEGLIGIBLE * _fineness(y) * np.abs(
        np.nan_to_num(y.astype("float64"), posinf=0, neginf=0)
    )


class Oracle:
    """Judges results against those of `reference`, a function that computes on the reference device."""

    def __init__(self, reference):
        self._reference, self._trials = reference, 0
        self.expected = reference()
        self._allowed = [_negligible(y) for y in self.expected]
        self._surprises = np.zeros((len(self.expected), 2))  # For each result: how many at once, and how far.

    def objection(self, results):
        """Return what is wrong with `results`, or None."""
        got, wanted = ([f"{y.dtype}{list(y.shape)}" for y in ys] for ys in (results, self.expected))
        if got != wanted:
            return f"the results are {', '.join(got)}, not {', '.join(wanted)}"
        for number, (actual, expected) in enumerate(zip(results, self.expected)):
            distance = _distance(actual, expected)
            while (wrong := distance > self._allowed[number]).any() and self._trials < MOST_TRIALS:
                self._try_noise()
            count, size = SLACK * self._surprises[number]
            if wrong.sum() > count or distance[wrong].max(initial=0) > size:
                at = tuple(map(int, np.unravel_index(np.where(wrong, distance, 0).argmax(), wrong.shape)))
                return (
                    f"result {number}, {got[number]}, has {wrong.sum()} wrong: {float(actual[at]):.8g} "
                    f"at {at} should be {float(expected[at]):.8g} within {self._allowed[number][at]:.2g}"
                )
        return None

    def _try_noise(self):
        self._trials += 1
        with with_noise(self._trials):
            results = self._reference()
        for number, (noisy, expected) in enumerate(zip(results, self.expected, strict=True)):
            moved = _distance(noisy, expected)
            if self._trials > MOST_TRIALS // 2:
                new = moved[moved > self._allowed[number]]
                self._surprises[number] = np.maximum(self._surprises[number], (new.size, new.max(initial=0)))
            # An index that moves at all may land anywhere.
            allowed = SLACK * moved if expected.dtype in FLOATS else np.where(moved, np.inf, 0)
            self._allowed[number] = np.maximum(self._allowed[number], allowed)
