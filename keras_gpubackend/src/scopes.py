"""`keras.name_scope` and `keras.device`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from keras.src.backend.common import name_scope as keras_scopes

from keras_gpubackend import ir


class name_scope(keras_scopes.name_scope):
    """Also labels the nodes made inside it, so that faults and profiles can name the layer."""

    def __enter__(self) -> "name_scope":
        super().__enter__()
        outer = ir.origin.get()
        if self._pop_on_exit:
            parent = outer if self.override_parent is None else self.override_parent
            ir.origin.set(f"{parent}/{self.name}" if parent else self.name)
        self._outer_origin = outer
        return self

    def __exit__(self, *exception: Any) -> None:
        ir.origin.set(self._outer_origin)
        super().__exit__(*exception)


def device_scope(device_name: str) -> AbstractContextManager[Any]:
    return nullcontext()
