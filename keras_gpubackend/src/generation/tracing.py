"""Cuts the stages that `generation/loop.py` runs out of a model's own `generate_step`.

Each function is traced on flat lists of tensors, and first takes the model and what is static about the call.
A stage after the prompt pass gets `unread` in place of that pass's cache and hidden states. If its results
depend on those two scalars, the sampler needs more than the stage is given.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keras.src import tree

from keras_gpubackend.core import Tensor, Trace, current_trace, lax
from keras_gpubackend.ir import Dim, Shape
from keras_gpubackend.src.convert import cast, convert_to_tensor
from keras_gpubackend.src.generation.cache import CacheLayout
from keras_gpubackend.src.generation.hooks import SAMPLER, Done, Hook, diverted
from keras_gpubackend.src.ops import core as ops

Tensors = Sequence[Tensor]


class Call(NamedTuple):
    stop_ids: tuple[int, ...] | None
    capacity: int
    keeps_hidden: bool  # The prompt's hidden states are the last part of the cache, until the loop begins.


def layout_of(model: Any, batch: int, mask_dtype: str = "bool") -> CacheLayout | None:
    """Return the layout of the cache, or None if `generate_step` does not start with a usual prompt pass."""

    def prompt_pass(_: Hook, arguments: dict[str, Any]) -> None:
        is_usual = arguments.get("token_ids") is inputs[0] and {"cache", "cache_update_index"} <= {*arguments}
        raise Done(CacheLayout(arguments["cache"], length) if is_usual else None)

    with Trace() as trace:
        length = Dim.named("length", 2)
        inputs = [trace.argument((batch, length), dtype) for dtype in ("int32", mask_dtype)]
        layout = diverted(model, _named(inputs), None, prompt_pass=prompt_pass)
    return layout if isinstance(layout, CacheLayout) else None


def prefill(
    model: Any, call: Call, chunk: int, in_chunks: bool, cache: Tensors, inputs: Tensors, start: Tensor
) -> Tensors:
    """Unless the prompt is read `in_chunks`, the model makes a cache as long as the one chunk."""
    layout, batch = _layout(model, inputs), inputs[0].shape[0]

    def prompt_pass(call_with_cache: Hook, arguments: dict[str, Any]) -> None:
        if in_chunks:
            parts, tokens = (
                cache[: len(cache) - call.keeps_hidden],
                ops.slice(inputs[0], (0, start), (batch, chunk)),
            )
            arguments |= {"token_ids": tokens, "cache": layout.join(parts), "cache_update_index": start}
        _, hidden, updated = call_with_cache(**arguments)
        kept = [ops.slice_update(cache[-1], (0, start, 0), hidden)] if call.keeps_hidden else []
        raise Done([*map(_placed, layout.split(updated), cache), *kept])

    given = inputs if in_chunks else [lax.slice_axis(x, 1, 0, chunk) for x in inputs]
    return diverted(model, _named(given), None, prompt_pass=prompt_pass)


def begin(model: Any, call: Call, cache: Tensors, inputs: Tensors, unread: Tensors) -> tuple[Tensors, Any]:
    """Also return the module of the sampler's loop, or None if the loop cannot be taken apart."""
    layout, trace = _layout(model, inputs), current_trace()

    def loop(cond: Hook, body: Hook, variables: Any) -> None:
        assert trace
        # Each later stage repeats what precedes the loop, so that must change no variable.
        raise Done(([], None) if trace.writes else (_state(layout, cond, variables), body.__module__))

    found = _after_prompt(model, call, cache, inputs, unread, loop)
    return found if isinstance(found, tuple) else ([], None)


def decode(model: Any, call: Call, state: Tensors, inputs: Tensors, unread: Tensors) -> Tensors:
    layout = _layout(model, inputs)

    def loop(cond: Hook, body: Hook, initial: Any) -> None:
        raise Done(_state(layout, cond, body(*_variables(layout, state, initial))))

    return _after_prompt(model, call, [], inputs, unread, loop)


def widen(model: Any, call: Call, cache: Tensors) -> Tensors:
    types = _layout(model, cache).types(call.capacity)
    return [_placed(x, lax.full((x.shape[0], *y.shape[1:]), 0, x.dtype)) for x, y in zip(cache, types)]


def resume(model: Any, call: Call, carries: Tensors, inputs: Tensors) -> Tensors:
    def loop(cond: Hook, body: Hook, initial: Any) -> None:
        raise Done(list(map(_placed, carries, _carries(initial))))

    return _after_prompt(model, call, [], inputs, [Tensor.of(0.0)] * 2, loop)


def end(model: Any, call: Call, has_loop: bool, state: Tensors, inputs: Tensors, unread: Tensors) -> Tensors:
    """Without a loop to take apart, the `state` is the prompt's cache, and this runs the whole sampler."""
    layout = _layout(model, inputs)
    loop = (lambda cond, body, initial: _variables(layout, state, initial)) if has_loop else None
    outputs = _after_prompt(model, call, [] if has_loop else state, inputs, unread, loop)
    return [outputs["token_ids"], outputs["padding_mask"]]


def is_incremental(loop: str | None) -> bool:
    return loop == SAMPLER


def hidden_shape(model: Any, batch: int, length: int) -> Shape:
    return batch, length, model.backbone.hidden_dim


def _after_prompt(
    model: Any, call: Call, cache: Tensors, inputs: Tensors, unread: Tensors, loop: Hook | None
) -> Any:
    """Run `generate_step` as if its prompt pass had made `cache`, or else one that must not be read."""
    layout = _layout(model, inputs)

    def filled(x: Tensor, shape: Shape, dtype: str) -> Tensor:
        return lax.broadcast(cast(x, dtype), shape)

    def prompt_pass(*_: Any) -> tuple[None, Tensor, Any]:
        parts = list(cache) or [filled(unread[0], *type_) for type_ in layout.types(call.capacity)]
        hidden = filled(unread[1], hidden_shape(model, *inputs[0].shape), model.compute_dtype)
        if cache and call.keeps_hidden:
            kept = lax.slice_axis(parts.pop(), 1, 0, min(call.capacity, hidden.shape[1]))
            hidden = _placed(kept, lax.zeros_like(hidden))
        return None, hidden, layout.join(parts)

    hooks = {"prompt_pass": prompt_pass} | ({"loop": loop} if loop else {})
    return diverted(model, _named(inputs), call.stop_ids, **hooks)


def _layout(model: Any, inputs: Tensors) -> CacheLayout:
    layout = layout_of(model, inputs[0].shape[0])
    assert layout
    return layout


def _named(inputs: Tensors) -> dict[str, Tensor]:
    return dict(zip(("token_ids", "padding_mask"), inputs))


def _carries(variables: Any) -> list[Tensor]:
    prompt, _, *rest = variables
    return list(map(convert_to_tensor, tree.flatten([prompt, *rest])))


def _state(layout: CacheLayout, cond: Hook, variables: Any) -> list[Tensor]:
    """Return the cache, the carries and the status."""
    prompt, cache, index = variables[:3]
    numbers = cond(*variables), index, ops.slice(prompt, (0, index - 1), (1, 1))
    status = lax.concatenate([lax.reshape(cast(x, "int32"), (1,)) for x in numbers], 0)
    return [*layout.split(cache), *_carries(variables), status]


def _variables(layout: CacheLayout, state: Tensors, like: Any) -> tuple[Any, ...]:
    """Return the loop's variables, given the cache and the carries."""
    count = len(_carries(like))
    prompt, *rest = tree.pack_sequence_as([like[0], *like[2:]], state[-count:])
    return prompt, layout.join(state[:-count]), *rest


def _placed(x: Tensor, larger: Tensor) -> Tensor:
    return x if x.shape == larger.shape else ops.slice_update(larger, [0] * x.ndim, x)
