"""`generate` and `stream` for a KerasHub model."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from keras.src.backend.common import in_stateless_scope

from keras_gpubackend.core import TracedValueError
from keras_gpubackend.core.trace import listeners
from keras_gpubackend.generation import text
from keras_gpubackend.generation.loop import Generation, Prefix
from keras_gpubackend.ir import Type
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.convert import convert_to_numpy, convert_to_tensor
from keras_gpubackend.src.generation import tracing
from keras_gpubackend.src.generation.stages import LengthJit, ModelStages, Tracer

NAMES = ("token_ids", "padding_mask")


class Generator:
    """A model's `generate_function`. It runs in stages where it can, and otherwise as one program."""

    def __init__(self, model: Any) -> None:
        self._model, self._whole = model, LengthJit(model.generate_step)
        self.prefixes: dict[str, Prefix] = {}

    @functools.cached_property
    def tracer(self) -> Tracer:
        return Tracer(self._model)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Without stop tokens among the arguments, a model's own default applies.
        given = [*args, *kwargs.values()]
        if not (len(given) == 1 and (staged := self.staged(inputs, *given))):
            return self._whole(inputs, *args, **kwargs)
        generation = Generation(*staged)
        for _ in generation.tokens():
            pass
        token_ids, mask = generation.result()
        dtype = convert_to_tensor(inputs["token_ids"]).dtype
        return dict(zip(NAMES, (convert_to_tensor(token_ids, dtype), convert_to_tensor(mask))))

    def staged(self, inputs: Any, stop_ids: Any) -> tuple[ModelStages, np.ndarray, np.ndarray] | None:
        """Return the stages for a call with its inputs on the host, or None if it must be one program."""
        is_watched = listeners.trace or listeners.tapes or in_stateless_scope()
        is_text = isinstance(inputs, dict) and {k for k, x in inputs.items() if x is not None} == {*NAMES}
        if is_watched or not (is_text and current_device() and _are_ids(stop_ids)):
            return None
        token_ids, mask = (convert_to_numpy(inputs[name]) for name in NAMES)
        if token_ids.ndim != 2 or mask.shape != token_ids.shape or token_ids.dtype.kind not in "iu":
            return None
        narrowed, mask = token_ids.astype(np.int32), mask if mask.dtype == bool else mask.astype(np.int32)
        if not (mask.size and mask.any(axis=1).all() and np.array_equal(narrowed, token_ids)):
            return None
        prompt_length = int(np.flatnonzero(mask.any(axis=0))[-1]) + 1
        stages = self.stages(Type(mask.shape, mask.dtype.name), stop_ids, prompt_length)
        return (stages, narrowed, mask) if stages else None

    def stages(self, mask: Type, stop_ids: Sequence[int] | None, prompt_length: int) -> ModelStages | None:
        model, (batch, max_length) = self._model, mask.shape
        # Only of KerasHub's own models do we know that a prompt may be read in chunks.
        methods = (
            getattr(model, name, None) for name in ("generate_step", "_build_cache", "call_with_cache")
        )
        if not all(getattr(x, "__module__", "").startswith("keras_hub.") for x in methods):
            return None
        if not (self._whole.is_traceable and max_length <= self.tracer.limit):
            return None
        try:
            layout = tracing.layout_of(model, batch, mask.dtype)
            return ModelStages(model, self.tracer, layout, mask, stop_ids, prompt_length) if layout else None
        except TracedValueError:  # The single program reports it, and then runs op by op.
            return None


def _are_ids(stop_ids: Any) -> bool:
    return stop_ids is None or (isinstance(stop_ids, list | tuple) and all(type(n) is int for n in stop_ids))


def compiling(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(make)
    def make_generate_function(model: Any) -> Any:
        if make(model) == model.generate_step and not model.run_eagerly:
            model.generate_function = Generator(model)
        return model.generate_function

    return make_generate_function


def stop_ids_of(tokenizer: Any) -> list[int]:
    """Return the tokens at which `generate` stops by default."""
    return [
        getattr(tokenizer, name) for name in ("end_token_id", "end_token2_id") if hasattr(tokenizer, name)
    ]


def stream(model: Any, prompt: str, max_length: int | None) -> Iterator[str]:
    preprocessor = model.preprocessor
    generator, stop_ids = model.make_generate_function(), stop_ids_of(preprocessor.tokenizer)
    inputs = preprocessor.generate_preprocess([prompt], sequence_length=max_length)
    if isinstance(generator, Generator) and (staged := generator.staged(inputs, stop_ids)):
        return text.stream(*staged, generator.prefixes, decoder_of(preprocessor))
    return (piece for piece in [model.generate(prompt, max_length, strip_prompt=True)] if piece)


def decoder_of(preprocessor: Any) -> text.Decode:
    def decode(tokens: list[int]) -> str:
        ids = np.array([tokens], np.int32)
        [result] = preprocessor.generate_postprocess(dict(zip(NAMES, (ids, np.ones_like(ids, bool)))))
        return str(result)

    return decode
