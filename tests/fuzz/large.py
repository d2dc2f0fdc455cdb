"""Sizes past the thresholds at which schedules change, and a budget that keeps such programs quick.

A list of thresholds would go stale, so the sizes are spread evenly over the powers of two.
"""

import contextlib
import math
from unittest import mock

from keras_gpubackend import ir, reference
from keras_gpubackend.ir import dtypes

FEWEST, MOST = 2**12, 2**20  # The elements of an argument.
LARGEST = 2 * MOST  # Of any result.
OVERHEAD = 3000  # An op takes the reference as long as so many elements do.
TERMS_PER_ELEMENT = 16  # Likewise for the terms of a product.


def extent(rng, least, most):
    return _ragged_or_round(rng, least * (most / least) ** rng.random())


def _ragged_or_round(rng, about):
    """Half are odd, and so fit no vector or tile. The others reach the paths that need whole ones."""
    unit = rng.choice((2, 4, 8, 16, 64, 10))
    return int(about) | 1 if rng.random() < 0.5 or about < unit else int(about) // unit * unit


def shape(rng, rank, most=MOST):
    """One axis often has nearly all the elements, as in a few long rows or in many short ones."""
    size = extent(rng, FEWEST, most)
    shares = [rng.random() ** 2 for _ in range(rank)]
    sizes = [size ** (share / sum(shares)) for share in shares]
    return [rng.randint(1, 8) if n < 4 else _ragged_or_round(rng, n) for n in sizes]


class TooCostly(ValueError):
    pass


@contextlib.contextmanager
def budget(elements):
    """Have the reference refuse, before it computes it, an op that would take the total past `elements`."""
    evaluate = reference.evaluate

    def metered(op, arrays, params):
        nonlocal elements
        operands = [ir.Value(x.shape, dtypes.canonical(x.dtype)) for x in arrays]
        size = sum(y.size for y in ir.apply_many(op, *operands, **params))
        elements -= OVERHEAD + size
        if ir.PRIMITIVES[op].multiplies:  # For a matmul this root is m k n.
            elements -= math.sqrt(size * math.prod(x.size for x in operands)) / TERMS_PER_ELEMENT
        if elements < 0 or size > 4 * LARGEST:
            raise TooCostly
        return evaluate(op, arrays, params, metered)

    with mock.patch.object(reference, "evaluate", metered):
        yield
