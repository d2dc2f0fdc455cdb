"""Scaled dot-product attention and its gradient, as two matmuls and a softmax."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.composites.masked_matmul import masked_matmul, sampled_matmul
from keras_gpubackend.composites.registry import composite
from keras_gpubackend.composites.softmax import softmax
from keras_gpubackend.core import Tensor, lax, replay
from keras_gpubackend.core.trace import Record
from keras_gpubackend.ir import PRIMITIVES, Typed, is_dynamic
from keras_gpubackend.ir.dim import ceil_div, smaller
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.ir.primitives.attention import Pattern, ScoreMod
from keras_gpubackend.transforms.control import remat_map
from keras_gpubackend.transforms.gradient import partial_gradients, spread
from keras_gpubackend.transforms.rules import RULES, Gradients

# Longer sequences attend one block of queries at a time, so that memory is linear in the length.
MAX_UNBLOCKED_QUERIES, _BLOCK = 256, 48
# Returns the scores, given queries as (batch, heads, queries, head_dim) and the mask of the scores, if any.
Scoring = Callable[[Tensor, Tensor | None], Tensor]


def _links(query: Typed, *operands: Typed, wanted: Sequence[bool] = (True,), **_: Any) -> list[Link]:
    """Link the batch axes, unless a shared operand's gradient is wanted: that is a sum over the batch."""
    axes = [0 if x.shape[:1] == query.shape[:1] else None for x in (query, *operands)]
    results = list(itertools.compress(axes, wanted))
    return [] if None in results else [(*axes, *results)]


@composite(links=_links)
def attention(
    query: Tensor, key: Tensor, value: Tensor, scale: Tensor, *extras: Tensor, pattern: Pattern
) -> list[Tensor]:
    """`Pattern` describes the `extras`."""
    queries, score = query.shape[1], functools.partial(dot_scores, key, scale)
    # A dynamic length always goes in blocks, so that every length has the same kernels.
    in_blocks = queries > MAX_UNBLOCKED_QUERIES or (is_dynamic(queries) and queries > 0)
    return unfused_attention(score, query, value, extras, pattern, in_blocks)[:1]


def dot_scores(key: Tensor, scale: Any, query: Tensor, allowed: Tensor | None) -> Tensor:
    keys, groups = key.shape[1:3]
    a = _by_group(lax.at_least_float32(query), groups)
    b = lax.transpose(lax.at_least_float32(key), (0, 2, 3, 1))
    dots = lax.matmul(a, b) if allowed is None else sampled_matmul(a, b, _by_group(allowed, groups))
    return lax.reshape(dots, (*query.shape[:3], keys)) * scale


def _by_group(x: Tensor, groups: int) -> Tensor:
    """Stack the heads that share a key head as rows of one matmul, so keys and values are not repeated."""
    batch, heads, rows, columns = x.shape
    return lax.reshape(x, (batch, groups, heads // groups * rows, columns))


def unfused_attention(
    score: Scoring, query: Tensor, value: Tensor, extras: Sequence[Tensor], pattern: Pattern, in_blocks: bool
) -> list[Tensor]:
    """Return the output and, unless it works `in_blocks`, the softmax weights before and after dropout."""
    (batch, queries, heads, head_dim), (keys, groups) = query.shape, value.shape[1:3]

    def attend(query: Tensor, positions: Tensor) -> list[Tensor]:
        """`query` holds the queries at `positions`, as (batch, heads, queries, head_dim)."""
        own = [lax.take(x, positions, 2) if in_blocks and x.shape[2] != 1 else x for x in extras]
        mod = ScoreMod(pattern, lax, own, lax.expand_dims(positions, 1), lax.iota(keys))
        masks, shape = mod.conditions(), (*query.shape[:3], keys)
        allowed = lax.broadcast(functools.reduce(lax.and_, masks), shape) if masks else None
        weights = softmax(mod.mask(mod.cap_and_bias(score(query, allowed))[0], masks), (3,))
        if pattern.zero_masked_rows and allowed is not None:
            weights = lax.select(allowed, weights, 0)
        dropped = lax.cast(mod.dropout(weights)[0], value.dtype)
        a, b = _by_group(dropped, groups), lax.transpose(value, (0, 2, 1, 3))
        if allowed is None:
            output = lax.matmul(a, b)
        else:  # A fully masked query may have a weight for every value.
            output = masked_matmul(a, b, lax.or_(_by_group(allowed, groups), lax.gt(a, 0)))
        return [lax.reshape(output, (*query.shape[:3], value.shape[3])), weights, dropped]

    if not in_blocks:
        output, *weights = attend(lax.transpose(query, (0, 2, 1, 3)), lax.iota(queries))
        return [lax.transpose(output, (0, 2, 1, 3)), *weights]
    block = smaller(queries, _BLOCK)
    blocks = ceil_div(queries, block)
    padded = lax.pad(query, [(0, 0), (0, blocks * block - queries), (0, 0), (0, 0)])
    stacked = lax.transpose(lax.reshape(padded, (batch, blocks, block, heads, head_dim)), (1, 0, 3, 2, 4))
    positions = lax.reshape(lax.minimum(lax.iota(blocks * block), queries - 1), (blocks, block))
    [output] = remat_map(lambda *xs: attend(*xs)[:1], [stacked, positions])
    joined = lax.reshape(lax.transpose(output, (1, 0, 3, 2, 4)), (*padded.shape[:3], value.shape[3]))
    return [lax.slice_axis(joined, 1, 0, queries)]


@composite(links=_links)
def attention_vjp(*operands: Tensor, pattern: Pattern, wanted: tuple[bool, ...]) -> list[Tensor]:
    """Return the `wanted` gradients, given attention's inputs and then the gradient of its output."""
    *inputs, d_output = operands
    decomposition = PRIMITIVES["attention"].decomposition
    assert decomposition
    forward = functools.partial(replay, decomposition(*inputs, pattern=pattern))
    return [x for x in partial_gradients(forward, inputs, [d_output], wanted) if x is not None]


def _gradient(record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
    gradients = attention_vjp(*record.inputs, *cotangents, **record.params, wanted=tuple(wanted))
    return spread(gradients, wanted)


RULES["attention"] = _gradient
