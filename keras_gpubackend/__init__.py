"""A Keras 3 backend for OpenCL and CUDA devices.

Keras imports this package while it is half loaded, so nothing here imports Keras or `.src` until asked.
"""

import importlib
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
    "value_and_grad",
]


def stats() -> dict[str, int]:
    """Return the process's counters: kernels built, launches, host ops, waits, allocations and bytes held."""
    # Like the names below, this is looked up on each use, since `keras.config.set_backend` reloads us.
    from keras_gpubackend.runtime.counters import snapshot

    return snapshot()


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
