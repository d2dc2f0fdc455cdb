"""`keras.name_scope` and `keras.device`."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from keras.src.backend.common.name_scope import name_scope as keras_name_scope

from keras_gpubackend import ir
from keras_gpubackend.runtime import selection

# The innermost scope that an exception has left, since this was last cleared. Keras replaces the exception.
failed_scope = ContextVar("failed_scope", default="")


class name_scope(keras_name_scope):
    """Also labels the nodes made inside it, so that errors and the profiler can name the layer."""

    def __enter__(self) -> "name_scope":
        super().__enter__()
        outer = ir.origin.get()
        if self._pop_on_exit:
            parent = outer if self.override_parent is None else self.override_parent
            ir.origin.set(f"{parent}/{self.name}" if parent else self.name)
        self._outer_origin = outer
        return self

    def __exit__(self, *exception: Any) -> None:
        if exception and exception[0] and not failed_scope.get():
            failed_scope.set(ir.origin.get())
        ir.origin.set(self._outer_origin)
        super().__exit__(*exception)


def device_scope(device_name: str) -> AbstractContextManager[Any]:
    """Takes "cpu", "gpu:1" and every name that `GPUBACKEND_DEVICE` does."""
    if not isinstance(device_name, str):
        raise ValueError(
            f"Invalid value for argument `device_name`. Expected a string like 'gpu:0', got {device_name!r}."
        )
    from keras.src.utils.backend_utils import in_grain_data_pipeline  # Keras imports us before this.

    # Keras asks for the CPU around each sample of a Grain pipeline, often in a worker. NumPy suits that.
    return selection.use_device(None if in_grain_data_pipeline() else device_name)
