"""Watches a trace that the user did not ask for, and stops it before it does anything that they could notice.

Python's profiling hook sees each function before it runs. So no list of safe layers is needed: a `Lambda`, a
custom activation, an overridden method and a mock are all found in the same way, and none of them has run.
"""

import sys
import types
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keras_gpubackend.core import Tape, Tensor
from keras_gpubackend.core.trace import listeners, outside_traces
from keras_gpubackend.src.guards import MISSING, key_of

_IMPURE = {"__main__", "unittest", "logging", "random", "warnings", "pdb", "bdb", "queue"}
# Keras asks TensorFlow, if it is loaded, whether `tf.data` is tracing.
_PACKAGES = {"keras", "keras_hub", "keras_gpubackend", "numpy", "ml_dtypes", "optree", "tensorflow"}
_PACKAGES |= sys.stdlib_module_names - _IMPURE


class Noticeable(BaseException):
    """Compiling this call would change what it does. Keras's `except Exception` must not catch that."""


def is_library_code(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    """A `Lambda` that was loaded from a file runs in one of Keras's modules, so the file counts too."""
    module, file = str(namespace.get("__name__")), code.co_filename
    if module.startswith("namedtuple_"):
        return True
    is_generated = file.startswith("<frozen") or (file == "<string>" and code.co_name.startswith("__"))
    is_in_module = is_generated or file == namespace.get("__file__")
    return is_in_module and module.partition(".")[0] in _PACKAGES and not module.endswith("_test")


class RepeatableWarnings:
    """Stands for `warnings` in the modules of Keras that warn at every call, as of a mask that is dropped."""

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        supervisor = next((tape for tape in listeners.tapes if isinstance(tape, Supervisor)), None)
        if supervisor is None or stacklevel != 1 or options:
            return warnings.warn(message, category, stacklevel + 1, **options)
        caller = sys._getframe(1)
        place = caller.f_code.co_filename, caller.f_lineno, caller.f_globals["__name__"]
        registry = caller.f_globals.setdefault("__warningregistry__", {})
        supervisor.warnings.append((message, category or UserWarning, *place, registry))

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)


class Supervisor(Tape):
    """Within `with supervisor.watching():`, collects what the trace does to layers, and then undoes it."""

    def __init__(self) -> None:
        super().__init__()
        self.classes: dict[type, None] = {}  # Of the layers that were called.
        self.losses: list[tuple[Any, list[Tensor]]] = []  # Each layer that added losses, with those.
        self.warnings: list[tuple[Any, ...]] = []  # The arguments of `warn_explicit` for each.
        # The eager tensors that the trace used. Only those that something else holds stay here.
        self.constants: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._loss_counts: dict[int, tuple[Any, int]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._harmless: set[types.CodeType] = set()
        self._has_stopped = False

    def note(
        self, op: str, inputs: tuple[Tensor, ...], params: dict[str, Any], outputs: list[Tensor]
    ) -> None:
        for x in inputs:
            if x.trace is None:
                self.constants[id(x)] = x

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with self, _profiling(self._on_event):
                yield
        finally:
            self._undo()
        if self._has_stopped:  # Something has swallowed the exception, or an attribute has changed.
            raise Noticeable

    @staticmethod
    @contextmanager
    def suspended() -> Iterator[None]:
        """Let a signal handler run in the middle of the trace."""
        with _profiling(None), outside_traces():
            yield

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "call":
            if frame.f_code not in self._harmless and not self._allows(frame):
                self._stop()
        elif event == "c_call" and (function is warnings.warn or function is print):
            self._stop()

    def _stop(self) -> None:
        self._has_stopped = True
        raise Noticeable

    def _allows(self, frame: types.FrameType) -> bool:
        code = frame.f_code
        if not is_library_code(code, frame.f_globals):
            return False
        name = code.co_qualname
        if name == "AugMix._is_tracing":  # It draws other random numbers when it is traced.
            return False
        if name == "Layer.__call__":
            layer = frame.f_locals["self"]
            self.classes[type(layer)] = None
            return not getattr(layer, "run_eagerly", False) and layer._calibration_capture is None
        if name == "Layer.add_loss":
            layer = frame.f_locals["self"]
            self._loss_counts.setdefault(id(layer), (layer, len(layer._losses)))
        elif name in ("Layer.__setattr__", "Layer.__delattr__"):
            layer, attribute = frame.f_locals["self"], frame.f_locals["name"]
            self._attributes.setdefault((id(layer), attribute), (layer, vars(layer).get(attribute, MISSING)))
        else:
            self._harmless.add(code)
        return True

    def _undo(self) -> None:
        for layer, count in self._loss_counts.values():
            self.losses.append((layer, layer._losses[count:]))
            del layer._losses[count:]
        for (_, name), (layer, before) in self._attributes.items():
            now = vars(layer).get(name, MISSING)
            if now is not before and key_of(now) != key_of(before):
                self._has_stopped = True
                if before is MISSING:
                    del vars(layer)[name]
                else:
                    vars(layer)[name] = before


@contextmanager
def _profiling(hook: Any) -> Iterator[None]:
    outer: Any = sys.getprofile()
    try:
        sys.setprofile(hook)
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):  # `cProfile` installs itself from C.
            outer.enable()
