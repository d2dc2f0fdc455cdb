"""What each fused attention kernel computes, in tensor ops.

Only attention's skeletons make these composites. The definitions give the types of their results, and let
the reference check a kernel. `attention_dq` and `attention_dkdv` are a GPU's two backward kernels, and
`attention_dqkv` is the CPU's single one.
"""

from typing import Any

from keras_gpubackend.composites.masked_matmul import masked_matmul, transposed
from keras_gpubackend.composites.registry import composite
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir.primitives.attention import LOWEST, MASKED, Pattern, ScoreMod, of_kind


@composite(rereads=(0, 1, 2))
def _attention_forward(*operands: Tensor, pattern: Pattern, tiling: Any) -> list[Tensor]:
    """Return the output, `row_max` and `inv_sum`. The weights are exp(scores - row_max) * inv_sum.

    The two are not folded into one logsumexp, which would lose the sum when a bias makes `row_max` large.
    """
    query, key, value, scale, *extras = operands
    mod, scores, _ = _scores(query, key, scale, extras, pattern)
    row_max = lax.maximum(lax.reduce("max", scores, 3, keepdims=True), LOWEST)
    unnormalized = lax.exp(scores - row_max)
    inv_sum = 1 / lax.sum(unnormalized, 3, keepdims=True)
    if pattern.zero_masked_rows:
        inv_sum = lax.select(lax.eq(row_max, MASKED), inv_sum * 0, inv_sum)
    [weights] = mod.dropout(unnormalized * inv_sum)
    output = _matmul(weights, _by_head(value, query), lax.ne(scores, MASKED), query.shape[2], value.dtype)
    return [lax.cast(output, value.dtype), *(lax.reshape(x, scores.shape[:3]) for x in (row_max, inv_sum))]


@composite(rereads=(0, 1, 2, 4))
def _attention_dq(*operands: Tensor, pattern: Pattern, tiling: Any) -> list[Tensor]:
    """Return dQ and, given a bias, d_scores. `_recomputed` names the operands."""
    query, key, _, scale = operands[:4]
    allowed, _, d_dots, *d_scores = _recomputed(*operands, pattern=pattern)
    d_query = _matmul(d_dots, _by_head(key, query), allowed, query.shape[2], query.dtype)
    return [lax.cast(d_query * scale, query.dtype), *d_scores]


@composite(rereads=(0, 1, 2, 4))
def _attention_dkdv(*operands: Tensor, pattern: Pattern, tiling: Any) -> list[Tensor]:
    query, key, _, scale, d_output = operands[:5]
    allowed, weights, d_dots = map(transposed, _recomputed(*operands, pattern=pattern)[:3])
    d_key = _matmul(d_dots, _by_head(query, query), allowed, key.shape[2], key.dtype)
    d_value = _matmul(weights, _by_head(d_output, query), allowed, key.shape[2], key.dtype)
    return [lax.cast(x, key.dtype) for x in (d_key * scale, d_value)]


@composite(rereads=(1, 2))
def _attention_dqkv(*operands: Tensor, pattern: Pattern, tiling: int, splits: int) -> list[Tensor]:
    """Return dQ, dK, dV and, given a bias, d_scores. In place of `delta` it takes the forward output.

    dK and dV are float32 partial sums, one for each split. The blocks of `tiling` queries are dealt to the
    splits round-robin, with the heads that share a key head varying fastest.
    """
    query, key, _, scale, d_output, _, _, output = operands[:8]
    (batch, queries, heads, _), groups, wide = query.shape, key.shape[2], lax.at_least_float32(d_output)
    delta = lax.transpose(lax.sum(wide * lax.at_least_float32(output) + (wide - wide), 3), (0, 2, 1))
    operands, repeats = (*operands[:7], delta, *operands[8:]), heads // groups
    allowed, weights, d_dots = map(transposed, _recomputed(*operands, pattern=pattern)[:3])
    block = lax.div(lax.iota(queries, 3, 5), tiling) * repeats + lax.rem(lax.iota(heads, 2, 5), repeats)
    in_split = lax.eq(lax.rem(block, splits), lax.iota(splits, 0, 5))

    def by_split(x: Tensor, is_own: Tensor) -> Tensor:
        return lax.reshape(lax.select(is_own, lax.expand_dims(x, 0), 0), (splits * batch, *x.shape[1:]))

    def partial_sums(a: Tensor, b: Tensor) -> Tensor:
        a, mask = (by_split(x, transposed(in_split)) for x in (a, allowed))
        sums = _matmul(a, by_split(_by_head(b, query), in_split), mask, groups, "float32")
        return lax.reshape(sums, (splits, batch, *sums.shape[1:]))

    d_query, *d_scores = _attention_dq(*operands, pattern=pattern, tiling=tiling)
    return [d_query, partial_sums(d_dots, query) * scale, partial_sums(weights, d_output), *d_scores]


def _recomputed(*operands: Tensor, pattern: Pattern) -> list[Tensor]:
    """Return the mask, the weights after dropout, the gradient of scale * Q @ K.T, and a bias's d_scores."""
    query, key, value, scale, d_output, *rest = operands
    (row_max, inv_sum, delta), extras = (lax.expand_dims(x, 3) for x in rest[:3]), rest[3:]
    mod, scores, tanh = _scores(query, key, scale, extras, pattern)
    weights, allowed = lax.exp(scores - row_max) * inv_sum, lax.ne(scores, MASKED)
    d_dropped = lax.matmul(_by_head(d_output, query), transposed(_by_head(value, query)))
    dropped, d_weights = mod.dropout(weights, d_dropped)
    d_scores = lax.select(allowed, weights * (d_weights - delta), 0)
    return [allowed, dropped, mod.cap_gradient(d_scores, tanh), *[d_scores] * len(of_kind(extras, "float"))]


def _scores(query: Tensor, key: Tensor, scale: Tensor, extras: Any, pattern: Pattern) -> tuple[Any, ...]:
    """Return the `ScoreMod`, the masked scores, and the soft cap's tanh."""
    mod = ScoreMod(pattern, lax, extras, lax.iota(query.shape[1], 0, 2), lax.iota(key.shape[1]))
    dots = lax.matmul(_by_head(query, query), transposed(_by_head(key, query)))
    scores, tanh = mod.cap_and_bias(dots * scale)
    return mod, mod.mask(scores, mod.conditions()), tanh


def _by_head(x: Tensor, query: Tensor) -> Tensor:
    """Return `x` in float32, as (batch, the query's heads, time, head_dim)."""
    (batch, length, groups, head_dim), heads = x.shape, query.shape[2]
    x = lax.expand_dims(lax.transpose(lax.at_least_float32(x), (0, 2, 1, 3)), 2)
    repeated = lax.broadcast(x, (batch, groups, heads // groups, length, head_dim))
    return lax.reshape(repeated, (batch, heads, length, head_dim))


def _matmul(weights: Tensor, x: Tensor, allowed: Tensor, groups: int, dtype: str) -> Tensor:
    """Return weights @ x as (batch, time, groups, head_dim). Tensor cores round the weights to `dtype`."""
    y = masked_matmul(lax.at_least_float32(lax.cast(weights, dtype)), x, lax.or_(allowed, lax.gt(weights, 0)))
    batch, heads, length, head_dim = y.shape
    grouped = lax.sum(lax.reshape(y, (batch, groups, heads // groups, length, head_dim)), 2)
    return lax.transpose(grouped, (0, 2, 1, 3))
