"""A Keras 3 backend for OpenCL and CUDA devices.

Keras imports this package while it is half loaded, so nothing here imports Keras or `.src` until asked.
"""

import importlib
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from keras_gpubackend import process

if TYPE_CHECKING:
    from keras_gpubackend.exported import load
    from keras_gpubackend.src.api import GradientTape, debug_print, export, jit, kernel, value_and_grad

__version__ = "0.1.0"
__all__ = [
    "GradientTape",
    "debug_print",
    "export",
    "jit",
    "kernel",
    "layers",
    "load",
    "stats",
    "stream",
    "value_and_grad",
]


def stats() -> dict[str, int]:
    """Return the process's counters: kernels built, launches, host ops, waits, allocations and bytes held."""
    # Like the names below, this is looked up on each use, since `keras.config.set_backend` reloads us.
    from keras_gpubackend.runtime.counters import snapshot

    return snapshot()


def stream(model: Any, prompt: str, max_length: int | None = None) -> Iterator[str]:
    """Yield the pieces of `model.generate(prompt, max_length, strip_prompt=True)` as they are made.

    `model` is a KerasHub causal language model, or a loaded file of one. The model keeps its cache, so a
    prompt that starts as the last one did reads only what is new.
    """
    from keras_gpubackend.exported.language_model import LanguageModel

    if not isinstance(prompt, str):
        raise TypeError(f"stream takes one prompt as a str, not a {type(prompt).__name__}. Call it for each.")
    if not (max_length is None or (isinstance(max_length, numbers.Integral) and max_length > 0)):
        raise ValueError(f"max_length must be a positive number of tokens or None, not {max_length!r}.")
    max_length = max_length and int(max_length)
    if isinstance(model, LanguageModel):
        return model.stream(prompt, max_length)
    if not hasattr(getattr(model, "preprocessor", None), "generate_preprocess"):
        raise TypeError(
            "stream needs a KerasHub causal language model with its preprocessor, or a loaded file of one. "
            f"Got {model!r}. Make the model with keras_hub.models.CausalLM.from_preset."
        )
    return importlib.import_module("keras_gpubackend.src.generation.generator").stream(
        model, prompt, max_length
    )


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module("keras_gpubackend.layers")
    if name == "load":
        return importlib.import_module("keras_gpubackend.exported").load
    if name in __all__:
        importlib.import_module("keras")  # Keras must be the first to import `.src`.
        return getattr(importlib.import_module("keras_gpubackend.src.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


process.install_import_hook()
