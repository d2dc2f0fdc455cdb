"""Keras's attention layers, without what makes their memory grow with the square of the length.

Those with heads join their masks into one of (queries, keys), and with dropout they spell attention out.
`Attention` and `AdditiveAttention` always do both. `patches.py` wraps the methods that do so. Whatever a
subclass has changed is left to Keras's own code.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from keras_gpubackend.core import Tensor, current_trace, lax
from keras_gpubackend.core.trace import outside_traces
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.src.convert import cast, convert_to_tensor, promote
from keras_gpubackend.src.ops.nn.attention import attend, attend_unfused
from keras_gpubackend.src.ops.nn.common import wide
from keras_gpubackend.src.random.stream import Stream

Method = Callable[..., Any]


class JoinedMask(Tensor):
    """The mask that Keras would make, with its parts. It is computed only if something else looks at it."""

    def __init__(self, join: Callable[[], Tensor], parts: list[Tensor], pattern: Pattern) -> None:
        self._join, self.parts, self.pattern = join, parts, pattern
        if current_trace():  # Unused nodes cost nothing, and later another trace may be the current one.
            self._become(join())

    def _become(self, mask: Tensor) -> None:
        super().__init__(mask.value, mask.trace)

    def __getattr__(self, name: str) -> Any:
        if name in ("value", "trace", "shape", "dtype"):
            with outside_traces():
                self._become(self._join())
        return object.__getattribute__(self, name)


def keeping_parts(owner: type, join: Method) -> Method:
    """Wrap `owner._compute_attention_mask`."""
    signature = inspect.signature(join)

    @functools.wraps(join)
    def compute_attention_mask(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(layer, *args, **kwargs).arguments
        axes = {"query_mask": [-1], "value_mask": [-2], "key_mask": [-2], "attention_mask": []}
        masks = {name: given[name] for name in axes if given.get(name) is not None}
        window = getattr(layer, "_sliding_window", getattr(layer, "sliding_window", None))
        pattern = Pattern(is_causal=bool(given.get("use_causal_mask")), window=window)
        joined = functools.partial(join, layer, *args, **kwargs)
        is_alone = masks.keys() <= {"attention_mask"} and pattern == Pattern()
        if is_alone or _overrides(layer, owner, "_compute_causal_mask", "_compute_sliding_window_mask"):
            return joined()
        parts = [lax.expand_dims(cast(x, "bool"), *axes[name]) for name, x in masks.items()]
        return JoinedMask(joined, parts, pattern)

    return compute_attention_mask


def in_one_op(owner: type, spelt_out: Method) -> Method:
    """Wrap `owner._compute_attention`."""
    signature = inspect.signature(spelt_out)

    @functools.wraps(spelt_out)
    def compute_attention(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(layer, *args, **kwargs).arguments
        query, mask, dropout = given["query"], given.get("attention_mask"), layer._dropout_layer
        has_dropout = getattr(layer, "_dropout", getattr(layer, "dropout", 0)) > 0
        if (
            not (has_dropout or isinstance(mask, JoinedMask))
            or given.get("return_attention_scores", getattr(layer, "_return_attention_scores", False))
            or len(query.shape) != 4
            or (has_dropout and not _has_plain_weights(layer, owner, mask))
        ):
            return spelt_out(layer, *args, **kwargs)
        if isinstance(mask, JoinedMask):
            parts, pattern = mask.parts, mask.pattern
        else:
            parts, pattern = [] if mask is None else [convert_to_tensor(mask)], Pattern()
        # The parts broadcast against each other, and only then get an axis for the heads.
        rank = max([3, *(x.ndim for x in parts)])
        parts = [lax.expand_dims(x, *range(rank - x.ndim)) for x in parts]
        parts = [lax.expand_dims(x, 1) if rank == 3 else x for x in parts]
        rate = dropout.rate if has_dropout and given.get("training") else 0
        pattern = pattern._replace(
            is_causal=pattern.is_causal or bool(given.get("use_causal_mask")),
            zero_masked_rows=has_dropout,
            keep=1 - float(rate),
        )
        scale = getattr(layer, "_inverse_sqrt_key_dim", None) or layer._inverse_sqrt_head_dim
        seed = Stream.of(dropout.seed_generator) if pattern.keep < 1 else ()
        return attend(query, given["key"], given["value"], None, parts, scale, pattern, seed), None

    return compute_attention


def without_scores(owner: type, spelt_out: Method) -> Method:
    """Wrap `owner.call`, of `Attention`."""
    signature = inspect.signature(spelt_out)

    @functools.wraps(spelt_out)
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(layer, *args, **kwargs).arguments
        inputs, masks = given["inputs"], given.get("mask")
        layer._validate_inputs(inputs, masks)
        query, value, key = promote(*inputs[:2], inputs[-1], also=float)
        query_mask, value_mask = (x if x is None else cast(x, "bool") for x in (masks or [None] * 2)[:2])
        scoring = getattr(layer._calculate_scores, "__module__", "")
        if (
            given.get("return_attention_scores")
            or not scoring.startswith("keras.src.layers.attention.")
            or _overrides(layer, owner, "_apply_scores", "_calculate_score_mask")
            or not query.ndim == key.ndim == value.ndim == 3
            or (query.shape[::2], key.shape[:2]) != (key.shape[::2], value.shape[:2])
            or (value_mask is not None and value_mask.ndim != 2)
            or not (isinstance(layer.dropout, int | float) and layer.dropout < 1)
        ):
            return spelt_out(layer, *args, **kwargs)
        keep = 1 - float(layer.dropout if given.get("training") else 0)
        pattern = Pattern(is_causal=bool(given.get("use_causal_mask")), zero_masked_rows=True, keep=keep)
        seed = Stream.of(layer.seed_generator) if keep < 1 else ()
        parts = [] if value_mask is None else [lax.expand_dims(value_mask, 1, 2)]
        query, key, value = (lax.expand_dims(x, 2) for x in (query, key, value))
        scale = 1 if layer.scale is None else cast(layer.scale, query.dtype)
        if _overrides(layer, owner, "_calculate_scores"):  # It is `AdditiveAttention`.
            y = attend_unfused(
                functools.partial(_additive, key, 1, scale), query, value, parts, pattern, seed, False
            )[0]
        elif layer.score_mode == "concat":
            score = functools.partial(_additive, key, scale, convert_to_tensor(layer.concat_score_weight))
            y = attend_unfused(score, query, value, parts, pattern, seed, False)[0]
        else:  # The fused kernels have no gradient in their own scale.
            y = attend(query * scale, key, value, None, parts, 1.0, pattern, seed)
        y = lax.reshape(y, (*y.shape[:2], y.shape[3]))
        return y if query_mask is None else lax.select(lax.expand_dims(query_mask, -1), y, 0)

    return call


def _additive(key: Tensor, inner: Any, outer: Any, query: Tensor, allowed: Tensor | None) -> Tensor:
    """Return the scores sum(outer * tanh(inner * (query + key)))."""
    pairs = lax.expand_dims(query, 3) + lax.expand_dims(lax.transpose(key, (0, 2, 1, 3)), 2)
    if allowed is not None:  # Or a masked pair's NaN would reach the gradients.
        pairs = lax.select(lax.expand_dims(allowed, 4), pairs, 0)
    return lax.sum(wide(lax.tanh(pairs * inner) * outer), 4)


def _has_plain_weights(layer: Any, owner: type, mask: Any) -> bool:
    """Say whether the layer's softmax and dropout are as Keras made them, and its mask is of bools."""
    module, dropout = inspect.getmodule(owner), layer._dropout_layer
    return (
        (type(layer._softmax), type(dropout)) == (vars(module)["Softmax"], vars(module)["Dropout"])
        and not _overrides(layer, owner, "_masked_softmax")
        and getattr(layer, "_attention_axes", (1,)) == (1,)
        and dropout.noise_shape is None
        and isinstance(dropout.rate, int | float)
        and dropout.rate < 1
        and (mask is None or isinstance(mask, JoinedMask) or convert_to_tensor(mask).dtype == "bool")
    )


def _overrides(layer: Any, owner: type, *names: str) -> bool:
    return any(getattr(getattr(layer, name), "__func__", None) is not vars(owner)[name] for name in names)
