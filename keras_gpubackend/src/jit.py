"""`jit`: from a Python function with nested arguments to a cache of compiled programs."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import traceback
import types
import warnings
import weakref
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

from keras_gpubackend.core import Cell, Tensor, TracedValueError
from keras_gpubackend.core.array import Array
from keras_gpubackend.core.trace import listeners, outside_traces
from keras_gpubackend.ir import Dim
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.interrupts import deferring_handlers
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.convert import convert_to_tensor, is_array, to_device
from keras_gpubackend.src.guards import Guards, key_of
from keras_gpubackend.src.programs import Programs
from keras_gpubackend.src.recording import recording
from keras_gpubackend.transforms.compiled import Compiled, Place, Tagger

NODE_BYTES = 2**11  # The host's memory for each node of a graph, with its share of the plan and launchers.
PATIENCE = 8  # Traces for changes of one attribute, after which the user is told.

_NOT_ARRAYS = (KerasVariable, KerasTensor, type, str, bytes)  # Though they have an `__array__`.


class _Slot(NamedTuple):
    """Stands for a tensor in a flattened structure."""

    masked: bool


class _Tree(NamedTuple):
    spec: Any
    keys: Any  # Of its dicts. `spec` ignores their order, and takes 1 for True.


def _split(structure: Any, convert: Callable[[Any], Tensor]) -> tuple[list[Tensor], list[Any], Any]:
    """Return the tensors in `structure`, each followed by its mask; the leaves without them; the tree."""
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


def _join(tensors: list[Tensor], leaves: list[Any], tree: Any) -> Any:
    remaining = iter(tensors)

    def filled(slot: _Slot) -> Tensor:
        x = next(remaining)
        if slot.masked:
            x._keras_mask = next(remaining)  # type: ignore[attr-defined]
        return x

    return tree.spec.unflatten([filled(x) if type(x) is _Slot else x for x in leaves])


def outline(structure: Any, stand_in: Callable[[int], Any]) -> Any:
    """Return `structure` with `stand_in(n)` in the place of a compiled function's nth tensor."""
    return outline_of(*_split(structure, convert_to_tensor)[1:], stand_in)


def outline_of(leaves: list[Any], tree: Any, stand_in: Callable[[int], Any]) -> Any:
    places = itertools.accumulate((type(x) is _Slot and 1 + x.masked for x in leaves), initial=0)
    return tree.spec.unflatten([stand_in(n) if type(x) is _Slot else x for x, n in zip(leaves, places)])


def _global_seed() -> Cell | None:
    generator = global_state.get_global_attribute("global_seed_generator")
    return generator and generator.state.cell


class _Entry:
    """One compiled program, with what must hold for it to be reused."""

    def __init__(self, compiled: Compiled, results: Any, guards: Guards, objects: list[Any]) -> None:
        self.compiled, self.results, self.guards = compiled, results, guards
        self.objects = objects  # References to the static arguments, with which the entry goes.
        nodes = sum(1 for _ in compiled.program.graph.walk()) if compiled.program else 0
        captured = compiled.inputs([])[: -len(compiled.reads) or None]
        self.nbytes = NODE_BYTES * (nodes + 8) + guards.nbytes + sum(4 * x.size for x in captured)
        self._trainable = [cell.trainable for cell in compiled.reads]
        self._seed = seed if (seed := _global_seed()) in compiled.writes else None

    def is_current(self) -> bool:
        if self._seed and self._seed is not _global_seed():  # `set_random_seed` makes a new generator.
            return False
        return (
            self._trainable == [cell.trainable for cell in self.compiled.reads] and not self.guards.changed()
        )


class Jit:
    """A function that is traced and compiled for each new kind of arguments. See `api.jit`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.context: Any = None  # Whatever else the trace depends on, for the owner to set.
        self.open_axes: Collection[Place] = ()
        self.is_traceable = True
        self._entries: Programs[_Entry] = Programs()
        self._changes: Counter[str] = Counter()
        self._tagger = Tagger()
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Jit, (self.function,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A trace, a tape or a stateless scope has to see each op and variable, so the body joins it.
        is_watched = listeners.trace or listeners.tapes or in_stateless_scope()
        tensors, leaves, tree = _split((args, kwargs), convert_to_tensor if is_watched else to_device)
        is_symbolic = any(isinstance(x, KerasTensor) for x in leaves)
        if not (is_watched or is_symbolic) and (self.is_traceable or settings.strict()):
            with deferring_handlers(outside_traces), self._lock:
                if entry := self._entry(tensors, leaves, tree):
                    return _join(entry.compiled([x.array for x in tensors]), *entry.results)
        args, kwargs = _join(tensors, leaves, tree)
        return self.function(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> tuple[Compiled, list[Array], Any]:
        """Return what a call would run, its arguments, and the structure of its results. Nothing runs."""
        tensors, leaves, tree = _split((args, kwargs), to_device)
        entry = self._compile(tensors, leaves, tree)
        return entry.compiled, [x.array for x in tensors], entry.results

    @filter_traceback
    def _entry(self, tensors: list[Tensor], leaves: list[Any], tree: Any) -> _Entry | None:
        autocast = get_autocast_scope()
        key = (
            *[(x.shape, x.dtype) for x in tensors],
            *[x if type(x) is _Slot else key_of(x) for x in leaves],
            tree,
            self.context,
            current_device(),
            settings.strict(),
            settings.math(),
            settings.check(),
            config.floatx(),
            config.epsilon(),
            config.image_data_format(),
            autocast and autocast.dtype,
            getattr(global_state.get_global_attribute("current_call_ctx"), "training", None),
        )
        if entry := self._entries.find(key):
            return entry
        try:
            self._count_change(key)
            entry = self._compile(tensors, leaves, tree)
        except TracedValueError as error:
            if settings.strict():
                raise
            self.is_traceable = False
            _warn_of_fallback(error, getattr(self, "__name__", "The function"))
            return None
        self._entries.add(key, entry)
        return entry

    def _compile(self, tensors: list[Tensor], leaves: list[Any], tree: Any) -> _Entry:
        results: list[Any] = []

        def on_flat(arguments: list[Tensor]) -> list[Tensor]:
            args, kwargs = _join(arguments, leaves, tree)
            returned = optree.tree_map(_plain, self.function(*args, **kwargs), namespace="keras")
            outputs, *structure = _split(returned, convert_to_tensor)
            results.extend(structure)
            return outputs

        with recording(self.function, leaves) as guards:
            compiled = self._build(on_flat, tensors)
        by_identity = [x for x in leaves if key_of(x)[0] == id(x)]
        return _Entry(compiled, results, guards, list(map(self._watch, by_identity)))

    def _count_change(self, key: Any) -> None:
        if read := next((entry.guards.changed() for entry in self._entries.under(key)), None):
            self._changes[read.label] += 1
            if self._changes[read.label] == PATIENCE:
                warnings.warn(
                    f"{getattr(self, '__name__', 'A function')} is traced again each time that {read.label} "
                    "changes, which is slow. Keep that value in a keras.Variable, and assign to it.",
                    stacklevel=5,
                )

    def _build(self, function: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> Compiled:
        return Compiled(function, self._tagger.tag(tensors, self.open_axes), current_device())

    def _watch(self, x: Any) -> Any:
        """Drop the programs for `x` when it goes, so that a compiled method does not keep its object."""

        def forget(gone: weakref.ref[Any]) -> None:
            self._entries.drop(lambda entry: any(held is gone for held in entry.objects))

        try:
            return weakref.ref(x, forget)
        except TypeError:
            return x


def _plain(x: Any) -> Any:
    """A variable is returned as its value at the end of the call, and an extent without its tag."""
    if isinstance(x, KerasVariable):
        return x.value
    return int(x) if isinstance(x, Dim) else x


def _warn_of_fallback(error: TracedValueError, name: str) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    ours, theirs = (
        tuple(os.path.dirname(sys.modules[package].__file__ or "") + os.sep for package in packages)
        for packages in (("keras_gpubackend", "optree"), ("keras", "numpy"))
    )
    # The innermost line of the user's own code; failing that, of Keras's.
    line = max(
        frames[::-1], key=lambda f: (not f.filename.startswith(ours), not f.filename.startswith(theirs))
    )
    warnings.warn(
        f"{name} cannot be compiled, so it runs op by op, which is slower. It needs the value of a tensor at "
        f"{line.filename}:{line.lineno}:\n    {line.line}\nUse keras.ops.cond, where or while_loop to act on "
        "values, or compile the model with run_eagerly=True to accept this.",
        stacklevel=5,
    )
