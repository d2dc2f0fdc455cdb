"""Replacements for the methods of Keras's attention layers that take quadratic memory or spread a masked NaN.

The multi-head layers combine their masks into one of (queries, keys). For dropout, or to return the scores,
they also materialize the weights, and multiply masked values by zero. `Attention` and `AdditiveAttention`
always do both. `patches.py` installs these wrappers. Whatever a subclass overrides is left to Keras's code.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from keras_gpubackend.composites.attention import dot_scores
from keras_gpubackend.core import Tensor, current_trace, lax
from keras_gpubackend.core.trace import outside_traces
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.src.attention_axes import Folding
from keras_gpubackend.src.convert import cast, convert_to_tensor, promote
from keras_gpubackend.src.ops.nn.attention import attend, attend_unfused
from keras_gpubackend.src.ops.nn.common import wide
from keras_gpubackend.src.random.stream import Stream

Method = Callable[..., Any]


class CombinedMask(Tensor):
    """The mask that Keras would make, with its parts. It is computed only if other code reads it."""

    def __init__(self, join: Callable[[], Tensor], parts: list[Tensor], pattern: Pattern) -> None:
        self._join, self.parts, self.pattern = join, parts, pattern
        if current_trace():  # Record it now: unused nodes cost nothing, and the trace may end before a read.
            self._become(join())

    def _become(self, mask: Tensor) -> None:
        super().__init__(mask.value, mask.trace)

    def __getattr__(self, name: str) -> Any:
        if name in ("value", "trace", "shape", "dtype"):
            with outside_traces():
                self._become(self._join())
        return object.__getattribute__(self, name)


def wrap_attention_mask(owner: type, join: Method) -> Method:
    """Wrap `owner._compute_attention_mask`, so that it returns a `CombinedMask`."""
    signature = inspect.signature(join)

    @functools.wraps(join)
    def compute_attention_mask(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(layer, *args, **kwargs).arguments
        axes = {"query_mask": [-1], "value_mask": [-2], "key_mask": [-2], "attention_mask": []}
        masks = {name: given[name] for name in axes if given.get(name) is not None}
        window = getattr(layer, "_sliding_window", getattr(layer, "sliding_window", None))
        pattern = Pattern(is_causal=bool(given.get("use_causal_mask")), window=window)
        joined = functools.partial(join, layer, *args, **kwargs)
        has_one_part = masks.keys() <= {"attention_mask"} and pattern == Pattern()
        if has_one_part or _overrides(layer, owner, "_compute_causal_mask", "_compute_sliding_window_mask"):
            return joined()
        parts = [lax.expand_dims(cast(x, "bool"), *axes[name]) for name, x in masks.items()]
        return CombinedMask(joined, parts, pattern)

    return compute_attention_mask


def wrap_compute_attention(owner: type, original: Method) -> Method:
    """Wrap `owner._compute_attention`, so that masks and dropout become part of the attention op."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compute_attention(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(layer, *args, **kwargs).arguments
        query, key, value = given["query"], given["key"], given["value"]
        mask, dropout = given.get("attention_mask"), layer._dropout_layer
        has_dropout = getattr(layer, "_dropout", getattr(layer, "dropout", 0)) > 0
        wants_scores = given.get("return_attention_scores", getattr(layer, "_return_attention_scores", False))
        rank = len(query.shape)
        # That layer gives a fully masked query zeros.
        uses_softmax_layer = bool(has_dropout or wants_scores or rank != 4)
        axes = getattr(layer, "_attention_axes", (1,)) if uses_softmax_layer else (1,)
        if (
            not (uses_softmax_layer or isinstance(mask, CombinedMask))
            or not (axes and max(axes) < rank - 2 and rank == len(key.shape) == len(value.shape))
            or (uses_softmax_layer and not _has_stock_softmax(layer, owner, mask))
            or (wants_scores and layer._flash_attention)  # Keras refuses this.
        ):
            return original(layer, *args, **kwargs)
        if isinstance(mask, CombinedMask):
            parts, pattern = mask.parts, mask.pattern
        else:
            parts, pattern = [] if mask is None else [convert_to_tensor(mask)], Pattern()
        rate = dropout.rate if has_dropout and given.get("training") else 0
        pattern = pattern._replace(
            is_causal=pattern.is_causal or bool(given.get("use_causal_mask")),
            zero_masked_rows=uses_softmax_layer,
            keep=1 - float(rate),
        )
        mask_rank, pairs = max((x.ndim for x in parts), default=0), 2 * len(axes)
        scores_rank = rank - 1 + len(axes)
        if (parts and not pairs <= mask_rank <= scores_rank) or (
            len(axes) > 1 and (pattern.is_causal or pattern.window)
        ):  # Keras decides what these mean, and mostly refuses them.
            return original(layer, *args, **kwargs)
        # The parts broadcast against each other, and only then get the missing axes, such as the heads.
        missing = range(mask_rank - pairs, scores_rank - pairs)
        parts = [lax.expand_dims(x, *range(mask_rank - x.ndim), *missing) for x in parts]
        folding = Folding(axes, list(promote(query, key, value, also=float)), parts)
        (query, key, value), parts = folding.inputs()
        scale = getattr(layer, "_inverse_sqrt_key_dim", None) or layer._inverse_sqrt_head_dim
        seed = Stream.of(dropout.seed_generator) if pattern.keep < 1 else ()
        if not wants_scores:
            return folding.output(attend(query, key, value, None, parts, scale, pattern, seed)), None
        score = functools.partial(dot_scores, key, scale)
        output, weights, _ = attend_unfused(score, query, value, parts, pattern, seed, with_weights=True)
        return folding.output(output), folding.weights(cast(weights, output.dtype))

    return compute_attention


def wrap_attention_call(owner: type, original: Method) -> Method:
    """Wrap `Attention.call`, so that masks and dropout become part of the attention op."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(layer, *args, **kwargs).arguments
        inputs, masks = given["inputs"], given.get("mask")
        layer._validate_inputs(inputs, masks)
        query, value, key = promote(*inputs[:2], inputs[-1], also=float)
        query_mask, value_mask = (x if x is None else cast(x, "bool") for x in (masks or [None] * 2)[:2])
        is_causal = bool(given.get("use_causal_mask"))
        scoring = getattr(layer._calculate_scores, "__module__", "")
        if (
            not scoring.startswith("keras.src.layers.attention.")
            or _overrides(layer, owner, "_apply_scores", "_calculate_score_mask")
            or not query.ndim == key.ndim == value.ndim >= 3
            or (query.shape[-1], key.shape[-2]) != (key.shape[-1], value.shape[-2])
            or (value_mask is not None and not 2 <= value_mask.ndim <= query.ndim - is_causal)
            or not (isinstance(layer.dropout, int | float) and layer.dropout < 1)
        ):
            return original(layer, *args, **kwargs)
        keep = 1 - float(layer.dropout if given.get("training") else 0)
        pattern = Pattern(is_causal=is_causal, zero_masked_rows=True, keep=keep)
        seed = Stream.of(layer.seed_generator) if keep < 1 else ()
        parts = [] if value_mask is None else [_like_scores(value_mask, query.ndim, is_causal)]
        folding = Folding([query.ndim - 2], [lax.expand_dims(x, -2) for x in (query, key, value)], parts)
        (query, key, value), parts = folding.inputs()
        scale = 1 if layer.scale is None else cast(layer.scale, query.dtype)
        wants_scores, score = bool(given.get("return_attention_scores")), None
        if _overrides(layer, owner, "_calculate_scores"):  # It is `AdditiveAttention`.
            score = functools.partial(_additive, key, 1, scale)
        elif layer.score_mode == "concat":
            score = functools.partial(_additive, key, scale, convert_to_tensor(layer.concat_score_weight))
        elif wants_scores:
            score = functools.partial(dot_scores, key, wide(cast(scale, query.dtype)))
        if score:
            y, *weights = attend_unfused(score, query, value, parts, pattern, seed, wants_scores)
        else:  # The scale goes into the query, because the fused kernels have no gradient for theirs.
            y = attend(query * scale, key, value, None, parts, 1.0, pattern, seed)
        y = _without_heads(folding.output(y), -2)
        y = y if query_mask is None else lax.select(lax.expand_dims(query_mask, -1), y, 0)
        return (y, _without_heads(folding.weights(weights[1]), -3)) if wants_scores else y

    return call


def _like_scores(mask: Tensor, rank: int, is_causal: bool) -> Tensor:
    """Give `Attention`'s value mask the axes (*batch, heads, queries, keys), as Keras would align it."""
    mask = lax.expand_dims(mask, -2) if is_causal or mask.ndim == 2 else mask
    return lax.expand_dims(mask, *range(rank - mask.ndim), -3)


def _without_heads(x: Tensor, axis: int) -> Tensor:
    return lax.reshape(x, lax.replaced(x.shape, x.ndim + axis))


def _additive(key: Tensor, inner: Any, outer: Any, query: Tensor, allowed: Tensor | None) -> Tensor:
    """Return the scores sum(outer * tanh(inner * (query + key)))."""
    pairs = lax.expand_dims(query, 3) + lax.expand_dims(lax.transpose(key, (0, 2, 1, 3)), 2)
    if allowed is not None:  # Otherwise a masked pair's NaN would reach the gradients.
        pairs = lax.select(lax.expand_dims(allowed, 4), pairs, 0)
    return lax.sum(wide(lax.tanh(pairs * inner) * outer), 4)


def _has_stock_softmax(layer: Any, owner: type, mask: Any) -> bool:
    """Say whether the layer's softmax and dropout are as Keras made them, and its mask is boolean."""
    module, dropout = inspect.getmodule(owner), layer._dropout_layer
    return (
        (type(layer._softmax), type(dropout)) == (vars(module)["Softmax"], vars(module)["Dropout"])
        and not _overrides(layer, owner, "_masked_softmax")
        and dropout.noise_shape is None
        and isinstance(dropout.rate, int | float)
        and dropout.rate < 1
        and (mask is None or isinstance(mask, CombinedMask) or convert_to_tensor(mask).dtype == "bool")
    )


def _overrides(layer: Any, owner: type, *names: str) -> bool:
    return any(getattr(getattr(layer, name), "__func__", None) is not vars(owner)[name] for name in names)
