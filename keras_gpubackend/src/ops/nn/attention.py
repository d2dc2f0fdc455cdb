"""Scaled dot-product attention."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.core import Tensor, lax, replay
from keras_gpubackend.core.trace import Record
from keras_gpubackend.ir import PRIMITIVES, Shape, Typed, dtypes, is_dynamic
from keras_gpubackend.ir.dim import ceil_div, smaller
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.ir.primitives.attention import Pattern, by_role
from keras_gpubackend.src.convert import cast, promote
from keras_gpubackend.src.ops.nn.attention_passes import band, capped, dropped, masked
from keras_gpubackend.src.ops.nn.common import wide
from keras_gpubackend.src.ops.nn.probabilities import softmax
from keras_gpubackend.transforms.composite import composite
from keras_gpubackend.transforms.control import remat_map
from keras_gpubackend.transforms.gradient import partial_gradients, spread
from keras_gpubackend.transforms.masked import masked_matmul, sampled_matmul
from keras_gpubackend.transforms.rules import RULES, Gradients

# Longer sequences attend a block of queries at a time, so that memory grows only as the length does.
_MOST_QUERIES_AT_ONCE, _BLOCK = 256, 48
# From queries as (batch, heads, queries, depth), and the pairs that are allowed, if not all, to the scores.
Scoring = Callable[[Tensor, Tensor | None], Tensor]


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """Operands are (batch, time, heads, depth); `bias` and `mask` broadcast to (batch, heads, queries, keys).

    `flash_attention` changes nothing: the compiler chooses the kernels.
    """
    pattern = Pattern(is_causal=bool(is_causal), cap=attn_logits_soft_cap)
    return attend(query, key, value, bias, [] if mask is None else [mask], scale, pattern)


def attend(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    masks: Sequence[Any],
    scale: Any,
    pattern: Pattern,
    seed: Sequence[Tensor] = (),
) -> Tensor:
    """A query attends to the keys that all of `masks` allow. `seed` has the two words of dropout's key."""
    query, key, value = promote(query, key, value, also=float)
    _check_shapes(query, key, value)
    whole = query.shape[0], query.shape[2], query.shape[1], key.shape[1]
    real = dtypes.working_float(query.dtype)
    factor = cast(1 / math.sqrt(query.shape[3]) if scale is None else scale, real)
    extras = [] if bias is None else [_like_scores("bias", cast(bias, real), whole)]
    extras += _masks_and_draws(whole, masks, seed)
    return _attention(query, key, value, factor, *extras, pattern=pattern)[0]


def attend_by(
    score: Scoring,
    query: Tensor,
    value: Tensor,
    masks: Sequence[Any],
    pattern: Pattern,
    seed: Sequence[Tensor],
) -> Tensor:
    """As `attend`, with other scores than dot products."""
    extras = _masks_and_draws((query.shape[0], query.shape[2], query.shape[1], value.shape[1]), masks, seed)
    return _by_scores(score, query, value, extras, pattern, query.shape[1] > _MOST_QUERIES_AT_ONCE)


def _masks_and_draws(whole: Shape, masks: Sequence[Any], seed: Sequence[Tensor]) -> list[Tensor]:
    extras = [_like_scores("mask", cast(mask, "bool"), whole) for mask in masks]
    if seed:  # The counters are an operand, so that a part of the batch draws what it would in the whole.
        rows = lax.cast(lax.reshape(lax.iota(math.prod(whole[:3])), (*whole[:3], 1)), "uint32")
        extras += [*(lax.reshape(word, (1, 1, 1, 1)) for word in seed), lax.mul(rows, whole[3])]
    return extras


def _links(query: Typed, *operands: Typed, wanted: Sequence[bool] = (True,), **_: Any) -> list[Link]:
    """Along the batch. The gradient of what the batch shares is a sum, which only the decomposition shows."""
    axes = [0 if x.shape[:1] == query.shape[:1] else None for x in (query, *operands)]
    results = list(itertools.compress(axes, wanted))
    return [] if None in results else [(*axes, *results)]


@composite(links=_links)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, factor: Tensor, *extras: Tensor, pattern: Pattern
) -> list[Tensor]:
    """For the `extras` see `Pattern`."""
    queries, (keys, groups) = query.shape[1], key.shape[1:3]

    def score(query: Tensor, allowed: Tensor | None) -> Tensor:
        operands = _by_group(wide(query), groups), lax.transpose(wide(key), (0, 2, 3, 1))
        scores = (
            lax.matmul(*operands)
            if allowed is None
            else sampled_matmul(*operands, _by_group(allowed, groups))
        )
        return capped(lax.reshape(scores, (*query.shape[:3], keys)) * factor, pattern)

    # An open length always goes in blocks, so that every length has the same kernels.
    in_blocks = queries > _MOST_QUERIES_AT_ONCE or (is_dynamic(queries) and queries > 0)
    return [_by_scores(score, query, value, extras, pattern, in_blocks)]


def _by_group(x: Tensor, groups: int) -> Tensor:
    """The heads that share a key become more rows of one product, so keys and values are not repeated."""
    batch, heads, rows, columns = x.shape
    return lax.reshape(x, (batch, groups, heads // groups * rows, columns))


def _by_scores(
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
        weights = softmax(masked(score(query, allowed), biases, masks))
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


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    got = f"Got query {query.shape}, key {key.shape} and value {value.shape}."
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError(
            f"`dot_product_attention` only supports 4D inputs: (batch, time, heads, depth). {got}"
        )
    if (
        key.shape[:3] != value.shape[:3]
        or query.shape[::3] != key.shape[::3]
        or query.shape[2] % key.shape[2]
    ):
        raise ValueError(
            "[dot_product_attention] The key must match the value in batch, time and heads, match the query "
            f"in batch and depth, and have a number of heads that divides the query's. {got}"
        )


def _like_scores(name: str, x: Tensor, scores: Shape) -> Tensor:
    if x.ndim > 4 or any(n not in (1, m) for n, m in zip(x.shape[::-1], scores[::-1])):
        raise ValueError(
            f"[dot_product_attention] `{name}` of shape {x.shape} does not broadcast to "
            f"(batch, heads, queries, keys) = {scores}."
        )
    return lax.reshape(x, (1,) * (4 - x.ndim) + x.shape)
