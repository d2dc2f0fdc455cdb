"""`jit`: traces a Python function with nested arguments, and caches the compiled programs."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import traceback
import types
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import optree
from keras.src.backend import config
from keras.src.backend.common import (
    KerasTensor,
    KerasVariable,
    get_autocast_scope,
    global_state,
    in_stateless_scope,
)
from keras.src.utils.traceback_utils import filter_traceback

from keras_gpubackend.compiler.templates import Templates
from keras_gpubackend.core import Tensor, TracedValueError
from keras_gpubackend.core.array import Array
from keras_gpubackend.core.trace import listeners, outside_traces
from keras_gpubackend.ir import Dim
from keras_gpubackend.process import deferring_handlers
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.convert import convert_to_tensor, is_array, to_device
from keras_gpubackend.src.guards import key_of, reference
from keras_gpubackend.src.programs import Entry, Programs
from keras_gpubackend.src.recording import Recordings
from keras_gpubackend.transforms.compiled import ArgumentAxis, Compiled, DynamicAxes

RETRACE_WARNING = 8  # The user is warned when changes of one attribute have caused this many traces.

_NOT_ARRAYS = (KerasVariable, KerasTensor, type, str, bytes)  # These may have an `__array__` too.


class _Slot(NamedTuple):
    """Stands for a tensor in a flattened structure."""

    masked: bool


class _Tree(NamedTuple):
    spec: Any
    keys: Any  # The keys of all dicts, because `spec` ignores their order and confuses 1 with True.


def _flatten(structure: Any, convert: Callable[[Any], Tensor]) -> tuple[list[Tensor], list[Any], Any]:
    """Return the tensors (each followed by its mask), all leaves with slots for the tensors, and the tree."""
    keys: list[Any] = []

    def note_keys(x: Any) -> bool:
        if isinstance(x, dict):
            keys.append(tuple(x))
        return False

    leaves, spec = optree.tree_flatten(structure, note_keys, namespace="keras")
    tensors = []
    for position, x in enumerate(leaves):
        if isinstance(x, Tensor) or (is_array(x) and not isinstance(x, _NOT_ARRAYS)):
            mask = getattr(x, "_keras_mask", None)
            tensors += [convert(x)] if mask is None else [convert(x), convert(mask)]
            leaves[position] = _Slot(mask is not None)
    return tensors, leaves, _Tree(spec, key_of(keys))


def _unflatten(tensors: list[Tensor], leaves: list[Any], tree: Any) -> Any:
    remaining = iter(tensors)

    def filled(slot: _Slot) -> Tensor:
        x = next(remaining)
        if slot.masked:
            x._keras_mask = next(remaining)  # type: ignore[attr-defined]
        return x

    return tree.spec.unflatten([filled(x) if type(x) is _Slot else x for x in leaves])


def outline(structure: Any, placeholder: Callable[[int], Any]) -> Any:
    """Return `structure` with its nth flattened tensor replaced by `placeholder(n)`."""
    return outline_of(*_flatten(structure, convert_to_tensor)[1:], placeholder)


def outline_of(leaves: list[Any], tree: Any, placeholder: Callable[[int], Any]) -> Any:
    places = itertools.accumulate((type(x) is _Slot and 1 + x.masked for x in leaves), initial=0)
    return tree.spec.unflatten([placeholder(n) if type(x) is _Slot else x for x, n in zip(leaves, places)])


def settings_key() -> tuple[Any, ...]:
    """Return the global settings that a trace or its compilation may depend on."""
    autocast = get_autocast_scope()
    return (
        current_device(),
        settings.strict(),
        settings.math(),
        settings.check(),
        config.floatx(),
        config.x64_mode(),
        config.epsilon(),
        config.image_data_format(),
        autocast and autocast.dtype,
    )


def open_axes(model: Any) -> set[ArgumentAxis]:
    """Return the axes that the model's `Input`s leave as None. They are compiled as dynamic dimensions."""
    inputs: Any = getattr(getattr(model, "_functional", model), "_inputs", None)
    shapes = [x.shape for x in optree.tree_leaves(inputs, namespace="keras") if isinstance(x, KerasTensor)]
    return {(i, axis) for i, shape in enumerate(shapes) for axis, n in enumerate(shape) if n is None}


class Jit:
    """A function that is traced and compiled for each new kind of arguments. See `api.jit`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.context: Any = None  # A subclass may add to the cache key here.
        self.open_axes: Callable[[], Collection[ArgumentAxis]] = tuple  # It is asked at each trace.
        self.is_traceable = True
        self._entries = Programs()
        self._changes: Counter[str] = Counter()
        self._tagger, self._templates, self._recordings = DynamicAxes(), Templates(), Recordings()
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Jit, (self.function,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # An enclosing trace, tape or stateless scope must see each op and variable, so the body runs inline.
        is_watched = listeners.trace or listeners.tapes or in_stateless_scope()
        tensors, leaves, tree = _flatten((args, kwargs), convert_to_tensor if is_watched else to_device)
        is_symbolic = any(isinstance(x, KerasTensor) for x in leaves)
        if not (is_watched or is_symbolic) and (self.is_traceable or settings.strict()):
            with deferring_handlers(outside_traces), self._lock:
                if entry := self._entry(tensors, leaves, tree):
                    return _unflatten(entry.compiled([x.array for x in tensors]), *entry.results)
        args, kwargs = _unflatten(tensors, leaves, tree)
        return self.function(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> tuple[Compiled, list[Array], Any]:
        """Return what a call would run, its arguments, and the structure of its results. Nothing runs."""
        tensors, leaves, tree = _flatten((args, kwargs), to_device)
        entry = self._compile(tensors, leaves, tree)
        return entry.compiled, [x.array for x in tensors], entry.results

    def compiled_for(self, /, *args: Any) -> tuple[Compiled, Any]:
        """Like `trace`, but from the cache if possible. Only the types of the tensors matter."""
        with deferring_handlers(outside_traces), self._lock:
            entry = self._entry(*_flatten((args, {}), convert_to_tensor), is_strict=True)
        assert entry
        return entry.compiled, entry.results

    @filter_traceback
    def _entry(
        self, tensors: list[Tensor], leaves: list[Any], tree: Any, is_strict: bool = False
    ) -> Entry | None:
        key = (
            *[(x.shape, x.dtype) for x in tensors],
            *[x if type(x) is _Slot else key_of(x) for x in leaves],
            tree,
            self.context,
            settings_key(),
            getattr(global_state.get_global_attribute("current_call_ctx"), "training", None),
        )
        if entry := self._entries.find(key):
            return entry
        try:
            self._count_change(key)
            entry = self._compile(tensors, leaves, tree)
        except TracedValueError as error:
            if is_strict or settings.strict():
                raise
            self.is_traceable = False
            _warn_of_fallback(error, getattr(self, "__name__", "The function"))
            return None
        self._entries.add(key, entry)
        return entry

    def _compile(self, tensors: list[Tensor], leaves: list[Any], tree: Any) -> Entry:
        results: list[Any] = []

        def on_flat(arguments: list[Tensor]) -> list[Tensor]:
            args, kwargs = _unflatten(arguments, leaves, tree)
            returned = optree.tree_map(_as_result, self.function(*args, **kwargs), namespace="keras")
            outputs, *structure = _flatten(returned, convert_to_tensor)
            results.extend(structure)
            return outputs

        with self._recordings.recording(self.function, leaves) as recorder:
            compiled = self._build(on_flat, tensors)
        by_identity = [x for x in leaves if key_of(x)[0] == id(x)]
        return Entry(compiled, results, recorder.guards, list(map(self._watch, by_identity)))

    def _count_change(self, key: Any) -> None:
        if read := next((entry.guards.changed() for entry in self._entries.under(key)), None):
            self._changes[read.label] += 1
            if self._changes[read.label] == RETRACE_WARNING:
                warnings.warn(
                    f"{getattr(self, '__name__', 'A function')} is traced again each time that {read.label} "
                    "changes, which is slow. Keep that value in a keras.Variable, and assign to it.",
                    stacklevel=5,
                )

    def _build(self, function: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> Compiled:
        types = self._tagger.tag(tensors, self.open_axes())
        return Compiled(function, types, current_device(), self._templates)

    def _watch(self, x: Any) -> Any:
        """Drop the programs for `x` when it is collected. A compiled method must not keep its object."""
        return reference(x, lambda gone: self._entries.drop(lambda y: any(z is gone for z in y.objects)))


def _as_result(x: Any) -> Any:
    """A variable is returned as its value at the end of the call, and a dynamic dimension as an int."""
    if isinstance(x, KerasVariable):
        return x.value
    return int(x) if isinstance(x, Dim) else x


def _warn_of_fallback(error: TracedValueError, name: str) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    ours, theirs = (
        tuple(os.path.dirname(sys.modules[package].__file__ or "") + os.sep for package in packages)
        for packages in (("keras_gpubackend", "optree"), ("keras", "numpy"))
    )
    # Blame the innermost line of the user's code or, if there is none, of Keras's.
    line = max(
        frames[::-1], key=lambda f: (not f.filename.startswith(ours), not f.filename.startswith(theirs))
    )
    warnings.warn(
        f"{name} cannot be compiled, so it runs op by op, which is slower. It needs the value of a tensor at "
        f"{line.filename}:{line.lineno}:\n    {line.line}\nUse keras.ops.cond, where or while_loop to act on "
        "values, or compile the model with run_eagerly=True to accept this.",
        stacklevel=5,
    )
