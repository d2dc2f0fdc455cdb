"""Top-p sampling that sorts only the likeliest tokens, unless the nucleus is larger than those."""

import functools
from collections.abc import Callable
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src import ops, random
from keras_gpubackend.src.convert import convert_to_tensor

CANDIDATES = 256


def wrap_get_next_token(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wrap the method of `TopPSampler`. Each rank gets the same noise, so a seed gives the same tokens."""

    @functools.wraps(original)
    def get_next_token(sampler: Any, probabilities: Any) -> Any:
        if sampler.k is not None or probabilities.shape[1] < 8 * CANDIDATES:
            return original(sampler, probabilities)
        ranked, tokens = _ranked(convert_to_tensor(probabilities), sampler.p)
        mass_before = lax.slice_axis(
            lax.pad(ops.numpy.cumsum(ranked, 1), [(0, 0), (1, 0)]), 1, 0, ranked.shape[1]
        )
        in_nucleus = lax.or_(lax.le(mass_before, sampler.p), lax.eq(lax.iota(ranked.shape[1]), 0))
        rank = random.categorical(lax.log(lax.select(in_nucleus, ranked, 0)), 1, seed=sampler.seed_generator)
        return ops.numpy.ravel(ops.numpy.take_along_axis(tokens, rank, 1))

    return get_next_token


def _ranked(probabilities: Tensor, p: float) -> list[Tensor]:
    """Return the probabilities in falling order and their tokens. Those outside the nucleus may be zero."""
    vocabulary, best = probabilities.shape[1], ops.math.top_k(probabilities, CANDIDATES)
    return ops.core.cond(
        ops.numpy.all(lax.gt(lax.sum(best[0], 1), p * 1.001)),  # The margin covers the sums' rounding.
        lambda: [lax.pad(x, [(0, 0), (0, vocabulary - CANDIDATES)]) for x in best],
        lambda: list(ops.math.top_k(probabilities, vocabulary)),
    )
