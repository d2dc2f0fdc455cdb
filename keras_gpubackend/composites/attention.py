"""Scaled dot-product attention and its gradient, as matrix products and a softmax."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.composites.attention_passes import band, capped, dropped, masked
from keras_gpubackend.composites.masked_matmul import masked_matmul, sampled_matmul
from keras_gpubackend.composites.registry import composite
from keras_gpubackend.composites.softmax import softmax
from keras_gpubackend.core import Tensor, lax, replay
from keras_gpubackend.core.trace import Record
from keras_gpubackend.ir import PRIMITIVES, Typed, is_dynamic
from keras_gpubackend.ir.dim import ceil_div, smaller
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.ir.primitives.attention import Pattern, by_role
from keras_gpubackend.transforms.control import remat_map
from keras_gpubackend.transforms.gradient import partial_gradients, spread
from keras_gpubackend.transforms.rules import RULES, Gradients

# Longer sequences attend a block of queries at a time, so that memory grows only as the length does.
MOST_QUERIES_AT_ONCE, _BLOCK = 256, 48
# From queries as (batch, heads, queries, depth), and the pairs that are allowed, if not all, to the scores.
Scoring = Callable[[Tensor, Tensor | None], Tensor]


def _links(query: Typed, *operands: Typed, wanted: Sequence[bool] = (True,), **_: Any) -> list[Link]:
    """Along the batch. The gradient of what the batch shares is a sum, which only the decomposition shows."""
    axes = [0 if x.shape[:1] == query.shape[:1] else None for x in (query, *operands)]
    results = list(itertools.compress(axes, wanted))
    return [] if None in results else [(*axes, *results)]


@composite(links=_links)
def attention(
    query: Tensor, key: Tensor, value: Tensor, factor: Tensor, *extras: Tensor, pattern: Pattern
) -> list[Tensor]:
    """For the `extras` see `Pattern`."""
    queries, (keys, groups) = query.shape[1], key.shape[1:3]

    def score(query: Tensor, allowed: Tensor | None) -> Tensor:
        operands = (
            _by_group(lax.at_least_float32(query), groups),
            lax.transpose(lax.at_least_float32(key), (0, 2, 3, 1)),
        )
        scores = (
            lax.matmul(*operands)
            if allowed is None
            else sampled_matmul(*operands, _by_group(allowed, groups))
        )
        return capped(lax.reshape(scores, (*query.shape[:3], keys)) * factor, pattern)

    # An open length always goes in blocks, so that every length has the same kernels.
    in_blocks = queries > MOST_QUERIES_AT_ONCE or (is_dynamic(queries) and queries > 0)
    return [by_scores(score, query, value, extras, pattern, in_blocks)]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """The heads that share a key become more rows of one product, so keys and values are not repeated."""
    batch, heads, rows, columns = x.shape
    return lax.reshape(x, (batch, groups, heads // groups * rows, columns))


def by_scores(
    score: Scoring, query: Tensor, value: Tensor, extras: Sequence[Tensor], pattern: Pattern, in_blocks: bool
) -> Tensor:
    (batch, queries, heads, depth), (keys, groups) = query.shape, value.shape[1:3]

    def attend(query: Tensor, positions: Tensor) -> list[Tensor]:
        """For the queries at `positions`, which are laid out as (batch, heads, queries, depth)."""

        def own(x: Tensor) -> Tensor:
            return lax.take(x, positions, 2) if in_blocks and x.shape[2] != 1 else x

        biases, masks, draws = by_role(list(map(own, extras)))
        masks += band(lax.expand_dims(positions, 1), keys, pattern)
        allowed = (
            lax.broadcast(functools.reduce(lax.and_, masks), (*query.shape[:3], keys)) if masks else None
        )
        weights = softmax(masked(score(query, allowed), biases, masks), (3,))
        if pattern.zeroes and allowed is not None:
            weights = lax.select(allowed, weights, 0)
        weights = _by_group(lax.cast(dropped(weights, draws, pattern), value.dtype), groups)
        values = lax.transpose(value, (0, 2, 1, 3))
        if allowed is None:
            attended = lax.matmul(weights, values)
        else:  # A fully masked query may have weights for all the values.
            attended = masked_matmul(weights, values, lax.or_(_by_group(allowed, groups), lax.gt(weights, 0)))
        return [lax.reshape(attended, (*query.shape[:3], value.shape[3]))]

    if not in_blocks:
        return lax.transpose(attend(lax.transpose(query, (0, 2, 1, 3)), lax.iota(queries))[0], (0, 2, 1, 3))
    block = smaller(queries, _BLOCK)
    blocks = ceil_div(queries, block)
    padded = lax.pad(query, [(0, 0), (0, blocks * block - queries), (0, 0), (0, 0)])
    stacked = lax.transpose(lax.reshape(padded, (batch, blocks, block, heads, depth)), (1, 0, 3, 2, 4))
    positions = lax.minimum(lax.iota(blocks * block), queries - 1)
    [attended] = remat_map(attend, [stacked, lax.reshape(positions, (blocks, block))])
    joined = lax.reshape(lax.transpose(attended, (1, 0, 3, 2, 4)), (*padded.shape[:3], value.shape[3]))
    return lax.slice_axis(joined, 1, 0, queries)


@composite(links=_links)
def _attention_gradient(*operands: Tensor, pattern: Pattern, wanted: tuple[bool, ...]) -> list[Tensor]:
    """The operands are attention's, and then the upstream. The results are the `wanted` gradients."""
    *inputs, upstream = operands
    decomposition = PRIMITIVES["attention"].decomposition
    assert decomposition
    again = functools.partial(replay, decomposition(*inputs, pattern=pattern))
    return [x for x in partial_gradients(again, inputs, [upstream], wanted) if x is not None]


def _gradient(record: Record, upstreams: Gradients, wanted: Sequence[bool]) -> Gradients:
    return spread(
        _attention_gradient(*record.inputs, *upstreams, **record.params, wanted=tuple(wanted)), wanted
    )


RULES["attention"] = _gradient
