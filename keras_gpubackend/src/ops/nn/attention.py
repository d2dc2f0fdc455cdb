"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.src.convert import cast, promote
from keras_gpubackend.src.ops.nn.common import wide
from keras_gpubackend.src.ops.nn.probabilities import softmax

# Finite, so that a query that may attend to nothing gets the mean of the values and not NaN.
_MASKED = -0.7 * float(np.finfo("float32").max)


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
    query, key, value = promote(query, key, value, also=float)
    _check_shapes(query, key, value)
    batch, queries, heads, depth = query.shape
    keys, groups = key.shape[1:3]
    # The heads that share a key become more rows of one product, so that keys and values are not repeated.
    rows = (batch, groups, heads // groups * queries)
    grouped = lax.reshape(lax.transpose(wide(query), (0, 2, 1, 3)), (*rows, depth))
    scores = lax.matmul(grouped, lax.transpose(wide(key), (0, 2, 3, 1)))
    scores = lax.reshape(scores, (batch, heads, queries, keys))
    scores = scores * cast(1 / math.sqrt(depth) if scale is None else scale, "float32")
    if attn_logits_soft_cap is not None:
        scores = lax.tanh(scores / attn_logits_soft_cap) * attn_logits_soft_cap
    if bias is not None:
        scores = scores + _like_scores("bias", cast(bias, "float32"), scores)
    if mask is not None:
        scores = lax.select(_like_scores("mask", cast(mask, "bool"), scores), scores, _MASKED)
    if is_causal:
        scores = lax.select(lax.le(lax.iota(keys, 3, 4), lax.iota(queries, 2, 4)), scores, _MASKED)
    weights = lax.reshape(lax.cast(softmax(scores), value.dtype), (*rows, keys))
    attended = lax.matmul(weights, lax.transpose(value, (0, 2, 1, 3)))
    return lax.transpose(lax.reshape(attended, (batch, heads, queries, value.shape[3])), (0, 2, 1, 3))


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


def _like_scores(name: str, x: Tensor, scores: Tensor) -> Tensor:
    if x.ndim > 4 or any(n not in (1, m) for n, m in zip(x.shape[::-1], scores.shape[::-1])):
        raise ValueError(
            f"[dot_product_attention] `{name}` of shape {x.shape} does not broadcast to "
            f"(batch, heads, queries, keys) = {scores.shape}."
        )
    return x
