"""The steps between attention's two products, and what each of its fused kernels computes.

Only the skeletons of attention make these composites. They are spelt out for their types, and for the
reference to check a kernel against.
"""

from typing import Any

from keras_gpubackend.composites.masked_matmul import masked_matmul
from keras_gpubackend.composites.registry import composite
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir.primitives.attention import LOWEST, MASKED, Pattern, by_role


def capped(scores: Tensor, pattern: Pattern) -> Tensor:
    return scores if pattern.cap is None else lax.tanh(scores / pattern.cap) * pattern.cap


def band(rows: Tensor, keys: int, pattern: Pattern) -> list[Tensor]:
    """Return the masks that follow from positions alone, for the queries in the column `rows`."""
    masks = [lax.le(lax.iota(keys), rows)] if pattern.is_causal else []
    if pattern.window is not None:
        masks.append(lax.lt(lax.abs(rows - lax.iota(keys)), pattern.window))
    return masks


def masked(scores: Tensor, biases: list[Tensor], masks: list[Tensor]) -> Tensor:
    for bias in biases:
        scores += bias
    for mask in masks:
        scores = lax.select(mask, scores, MASKED)
    return scores


def dropped(weights: Tensor, draws: list[Tensor], pattern: Pattern) -> Tensor:
    if not draws:
        return weights
    high, low, first = draws
    bits = lax.threefry(high, low, lax.add(first, lax.cast(lax.iota(weights.shape[3]), "uint32")))
    return lax.select(lax.le(bits, pattern.highest_kept), weights * (1 / pattern.keep), 0)


@composite(rereads=(0, 1, 2))
def _attention_forward(
    query: Tensor, key: Tensor, value: Tensor, factor: Tensor, *extras: Tensor, pattern: Pattern, tiling: Any
) -> list[Tensor]:
    """The result, and each query's `peak` and `share`: its weights are exp(scores - peak) * share.

    Folded into one number, the share would be lost beside a peak that a bias has made large.
    """
    scores = _scores(query, key, factor, extras, pattern)[1]
    peak = lax.maximum(lax.reduce("max", scores, 3, keepdims=True), LOWEST)
    powers = lax.exp(scores - peak)
    share = 1 / lax.sum(powers, 3, keepdims=True)
    if pattern.zeroes:
        share = lax.select(lax.eq(peak, MASKED), share * 0, share)
    weights = dropped(powers * share, by_role(extras)[2], pattern)
    attended = _summed(weights, _by_head(value, query), lax.ne(scores, MASKED), query.shape[2], value.dtype)
    return [lax.cast(attended, value.dtype), *(lax.reshape(x, scores.shape[:3]) for x in (peak, share))]


@composite(rereads=(0, 1, 2, 4))
def _attention_backward(*operands: Tensor, pattern: Pattern, tiling: Any, for_keys: bool) -> list[Tensor]:
    """The gradients of the keys and the values, or else of the queries and, given a bias, of the scores.

    A query's `mean` is that of its weights' gradients, by those weights: upstream times result, summed.
    """
    query, key, _, factor, upstream = operands[:5]
    allowed, weights, slopes, *of_scores = _slopes(*operands, pattern=pattern)
    if not for_keys:
        return [_of_query(slopes, allowed, query, key, factor), *of_scores]
    of_key, of_value = (
        _summed(_turned(left), _by_head(lines, query), _turned(allowed), key.shape[2], key.dtype)
        for left, lines in ((slopes, query), (weights, upstream))
    )
    return [lax.cast(x, key.dtype) for x in (of_key * factor, of_value)]


@composite(rereads=(1, 2))
def _attention_gradients(*operands: Tensor, pattern: Pattern, height: int, splits: int) -> list[Tensor]:
    """The gradients of the queries, the keys, the values and, given a bias, the scores.

    Those of keys and values are a float32 term for each split. The splits take the tiles of `height`
    queries in turn, and within a tile the heads that share a key.
    """
    query, key, _, factor, upstream, result, peak, share, *extras = operands
    (batch, queries, heads, _), groups, upstream = query.shape, key.shape[2], lax.at_least_float32(upstream)
    mean = lax.transpose(
        lax.sum(upstream * lax.at_least_float32(result) + (upstream - upstream), 3), (0, 2, 1)
    )
    allowed, weights, slopes, *of_scores = _slopes(*operands[:5], peak, share, mean, *extras, pattern=pattern)
    repeats = heads // groups
    turns = lax.div(lax.iota(queries, 3, 5), height) * repeats + lax.rem(lax.iota(heads, 2, 5), repeats)
    is_own = lax.eq(lax.rem(turns, splits), lax.iota(splits, 0, 5))

    def terms(left: Tensor, lines: Tensor) -> Tensor:
        left, lines, mask = (
            lax.reshape(lax.select(is_own, lax.expand_dims(x, 0), 0), (splits * batch, *x.shape[1:]))
            for x in (left, _by_head(lines, query), allowed)
        )
        summed = _summed(_turned(left), lines, _turned(mask), groups, "float32")
        return lax.reshape(summed, (splits, batch, *summed.shape[1:]))

    of_query = _of_query(slopes, allowed, query, key, factor)
    return [of_query, terms(slopes, query) * factor, terms(weights, upstream), *of_scores]


def _slopes(*operands: Tensor, pattern: Pattern) -> list[Tensor]:
    """Return the mask, the dropped weights, the scaled products' gradient and, given a bias, the scores'."""
    query, key, value, factor, upstream, *rest = operands
    (peak, share, mean), extras = (lax.expand_dims(x, 3) for x in rest[:3]), rest[3:]
    (biases, _, draws), (unbiased, scores) = by_role(extras), _scores(query, key, factor, extras, pattern)
    weights, upstream = lax.exp(scores - peak) * share, _by_head(upstream, query)
    slopes = dropped(lax.matmul(upstream, _turned(_by_head(value, query))), draws, pattern)
    slopes = of_scores = lax.select(lax.eq(scores, MASKED), 0, weights * (slopes - mean))
    if pattern.cap is not None:
        slopes = slopes * (1 - unbiased * unbiased / pattern.cap**2)
    return [lax.ne(scores, MASKED), dropped(weights, draws, pattern), slopes, *[of_scores] * len(biases)]


def _of_query(slopes: Tensor, allowed: Tensor, query: Tensor, key: Tensor, factor: Tensor) -> Tensor:
    summed = _summed(slopes, _by_head(key, query), allowed, query.shape[2], query.dtype)
    return lax.cast(summed * factor, query.dtype)


def _scores(query: Tensor, key: Tensor, factor: Tensor, extras: Any, pattern: Pattern) -> list[Tensor]:
    """Return them before the bias and the masks, and after."""
    scores = capped(lax.matmul(_by_head(query, query), _turned(_by_head(key, query))) * factor, pattern)
    biases, masks, _ = by_role(extras)
    return [
        scores,
        masked(scores, biases, masks + band(lax.iota(query.shape[1], 0, 2), key.shape[1], pattern)),
    ]


def _by_head(x: Tensor, query: Tensor) -> Tensor:
    """Return `x` in float32, as (batch, the query's heads, time, depth)."""
    (batch, length, groups, depth), heads = x.shape, query.shape[2]
    x = lax.expand_dims(lax.transpose(lax.at_least_float32(x), (0, 2, 1, 3)), 2)
    repeated = lax.broadcast(x, (batch, groups, heads // groups, length, depth))
    return lax.reshape(repeated, (batch, heads, length, depth))


def _turned(x: Tensor) -> Tensor:
    return lax.transpose(x, (0, 1, 3, 2))


def _summed(weights: Tensor, lines: Tensor, allowed: Tensor, groups: int, dtype: str) -> Tensor:
    """Return their product as (batch, time, groups, depth). Tensor cores round the weights to `dtype`."""
    product = masked_matmul(
        lax.at_least_float32(lax.cast(weights, dtype)), lines, lax.or_(allowed, lax.gt(weights, 0))
    )
    batch, heads, length, depth = product.shape
    grouped = lax.sum(lax.reshape(product, (batch, groups, heads // groups, length, depth)), 2)
    return lax.transpose(grouped, (0, 2, 1, 3))
