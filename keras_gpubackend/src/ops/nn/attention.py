"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.composites.attention import MAX_UNBLOCKED_QUERIES, Scoring, attention, unfused_attention
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.ir.open_sizes import is_open
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.src.convert import cast, promote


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
    """Operands are (batch, time, heads, head_dim).

    `bias` and `mask` broadcast to (batch, heads, queries, keys). `flash_attention` changes nothing, because
    the compiler chooses the kernels.
    """
    pattern = Pattern(is_causal=bool(is_causal), soft_cap=attn_logits_soft_cap)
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
    """A query attends to the keys that all `masks` allow. `seed` is dropout's random key, as two words."""
    query, key, value = promote(query, key, value, also=float)
    _check_shapes(query, key, value)
    shape = query.shape[0], query.shape[2], query.shape[1], key.shape[1]
    real = dtypes.working_float(query.dtype)
    scale = cast(1 / math.sqrt(query.shape[3]) if scale is None else scale, real)
    extras = [] if bias is None else [_like_scores("bias", cast(bias, real), shape)]
    extras += _masks_and_dropout(shape, masks, seed)
    return attention(query, key, value, scale, *extras, pattern=pattern)[0]


def attend_unfused(
    score: Scoring, query: Tensor, value: Tensor, masks: Any, pattern: Pattern, seed: Any, with_weights: bool
) -> list[Tensor]:
    """Attend by any function `score`. `with_weights` also returns the weights before and after dropout."""
    extras = _masks_and_dropout((query.shape[0], query.shape[2], query.shape[1], value.shape[1]), masks, seed)
    in_blocks = not with_weights and query.shape[1] > MAX_UNBLOCKED_QUERIES and not is_open(query.shape[1])
    return unfused_attention(score, query, value, extras, pattern, in_blocks)


def _masks_and_dropout(shape: Shape, masks: Sequence[Any], seed: Sequence[Tensor]) -> list[Tensor]:
    extras = [_like_scores("mask", cast(mask, "bool"), shape) for mask in masks]
    if seed:  # The counters are an operand, so a shard of the batch drops what it would in the full batch.
        rows = lax.cast(lax.reshape(lax.iota(math.prod(shape[:3])), (*shape[:3], 1)), "uint32")
        extras += [*(lax.reshape(word, (1, 1, 1, 1)) for word in seed), lax.mul(rows, shape[3])]
    return extras


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    got = f"Got query {query.shape}, key {key.shape} and value {value.shape}."
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValueError(
            f"`dot_product_attention` only supports 4D inputs: (batch, time, heads, depth). {got}"
        )
    sizes_match = key.shape[:3] == value.shape[:3] and key.shape[::3] == query.shape[::3]
    if not sizes_match or query.shape[2] % key.shape[2]:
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
