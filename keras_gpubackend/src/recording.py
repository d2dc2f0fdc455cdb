"""Finds the Python state that a trace reads, without modifying any of the user's classes.

Hooks in Keras's base classes report every assignment, and every attribute read during a trace. Other objects
have no hooks, so a search finds their state. It starts from the function, its arguments and the reported
attributes, and follows all items of containers and each global, closure cell or attribute that the user's
bytecode names.
"""

import array
import functools
import marshal
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from keras_gpubackend.core import Cell, Tensor, current_trace
from keras_gpubackend.src import patches
from keras_gpubackend.src.bytecode import names_in
from keras_gpubackend.src.guards import (
    MISSING,
    Getter,
    GuardedDict,
    Guards,
    Read,
    is_immutable,
    key_of,
    reference,
)
from keras_gpubackend.src.variable import Variable

_KERAS = frozenset({"keras", "keras_hub"})
# The search does not enter the code of these packages.
_LIBRARIES = (_KERAS | sys.stdlib_module_names) - {"__main__"} | {
    *("keras_gpubackend", "numpy", "scipy", "pandas", "optree", "tensorflow", "jax", "jaxlib", "torch")
}
# Keras tracks the call in progress here. An eager call changes these, which must not invalidate a trace.
_BOOKKEEPING = frozenset({"_called", "_losses", "_loss_ids", "_losses_override", "_inbound_nodes"})
# These classes only describe a model. They have many instances, and changing one affects no result.
_STRUCTURE = frozenset({"KerasTensor", "KerasHistory", "Tracker", "InputSpec", "DTypePolicy"})
# These special methods can give a trace a value although no bytecode names them.
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or"
_IMPLICIT = frozenset(
    f"__{name}__"
    for name in (
        "call get getattr getattribute getitem missing iter next len contains bool int float index array "
        f"enter exit neg lt le gt ge {_OPERATORS} r{_OPERATORS.replace(' ', ' r')}"
    ).split()
)
MAX_POLLED_ITEMS = 32  # A longer container of numbers and strings is compared as one serialized string.
_UNSET, _NO_VALUE = key_of(MISSING), reference(None)
READ_BYTES = 500  # An estimate of the memory that one `Read` takes.


class Recordings:
    """The traces of one function. Those for different sizes usually read the same state, and share guards."""

    def __init__(self) -> None:
        self._arguments: Any = None  # The key of the last trace's static arguments.
        self._guards: Callable[[], Guards | None] = _NO_VALUE  # They may hold on to what those refer to.

    @contextmanager
    def recording(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Iterator["_Recorder"]:
        """Yield a recorder, whose `guards` on exit hold all that this thread read while it traced."""
        outer = _thread.recorder
        try:
            _thread.recorder = None
            key = key_of([function, *arguments])
            recorder = _Recorder([function, *arguments], self._guards() if key == self._arguments else None)
            with patches.observing_reads(_keras_classes(), _on_read):
                _thread.recorder = recorder
                yield recorder
            _thread.recorder = None
            recorder.finish()
            self._arguments, self._guards = key, weakref.ref(recorder.guards)
        finally:
            _thread.recorder = outer


class _Recorder:
    """The search is put off for as long as the `earlier` guards cover each read, which may be to the end."""

    def __init__(self, roots: list[Any], earlier: Guards | None) -> None:
        self.guards, self._roots, self._earlier = Guards(), roots, earlier
        self._unguarded: dict[tuple[int, str], None] = {}
        self._put_off: list[tuple[Any, str]] = []
        self.hooked: dict[tuple[int, str], Read | None] = {}  # Keyed by (id of a Keras object, name).
        self._polled: dict[tuple[int, Any], Read] = {}
        self._pending: list[tuple[Any, str, bool]] = []
        self._visited: dict[tuple[int, bool], Any] = {}  # Keeps the objects alive, so no id is reused.
        self._namespaces: list[tuple[Any, str]] = []  # Their attributes in `_names` are polled.
        self._names = set(_IMPLICIT)  # The attributes that the user's code names.
        self._used: set[str] = set()
        self._size_only: dict[str, list[tuple[Any, str]]] = {}  # Followed only if more than the size is used.
        self._inherited: set[tuple[type, str]] = set()  # The class attributes that have been read.
        self._is_reflective = False
        if not (earlier and earlier.covered and not earlier.changed()):
            self._catch_up()

    def note_read(self, owner: Any, name: str) -> None:
        """Note the first read of an attribute of one of Keras's objects."""
        if self._earlier:
            covered, place = self._earlier.covered, (id(owner), name)
            if place in covered and ((read := covered[place]) is None or read.owner() is owner):
                self.hooked[place] = read
            elif (
                vars(owner).get(name, MISSING) is None
            ):  # The trace may yet reset it, as an RNN does its mask.
                self.hooked[place] = _hooked_read(owner, name)
            else:
                self._catch_up()
        if self._earlier:
            self._put_off.append((owner, name))
        else:
            self._add_read(owner, name)

    def _catch_up(self) -> None:
        self._earlier = None
        self.search(*self._roots)
        for owner, name in self._put_off:
            if self.hooked.get((id(owner), name)) or _is_unguarded(owner, name):  # It is not assigned since.
                self._add_read(owner, name)

    def search(self, *roots: Any) -> None:
        self._pending += [(x, type(x).__name__, False) for x in roots]
        while self._pending:
            x, label, is_private = self._pending.pop()
            if not is_immutable(x) and (id(x), is_private) not in self._visited:
                self._visited[id(x), is_private] = x
                with suppress(Exception):  # For example, a weak proxy raises once its object has gone.
                    self._visit(x, label, is_private)

    def _add_read(self, owner: Any, name: str) -> None:
        self.hooked[id(owner), name] = None
        if (id(owner), False) not in self._visited:
            self.search(owner)
        if name == "__dict__" and not _is_library(type(owner)) and self._used & {"vars", "__dict__"}:
            self._add_namespace(owner, type(owner).__name__)
            self.search()
        if _is_unguarded(owner, name):
            self._unguarded[id(owner), name] = None
            return
        kind, value = type(owner), vars(owner).get(name, MISSING)
        try:
            self.hooked[id(owner), name] = read = _hooked_read(owner, name)
        except RecursionError:  # The value contains itself.
            return
        label = read.label
        Guards.names.add(name)
        # Layers and variables are too many to poll: that adds a sixth to a small network's call.
        is_few = not isinstance(vars(owner), GuardedDict) and not isinstance(owner, Variable)
        is_setting = is_few and value is not MISSING and _is_public(name)
        is_users = name in self._names and not _is_library(kind)
        if (is_setting or is_users) and not callable(getattr(kind, name, None)):
            self._poll_attribute(owner, name, label)  # A write through `__dict__` passes by our hook.
        elif value is not MISSING and not is_immutable(value):
            self._follow(value, name, label, is_private=not _is_public(name) and name not in self._names)
        if value is MISSING and (kind, name) not in self._inherited:
            self._inherited.add((kind, name))
            self._poll_class(kind, name, label)
        if self._pending:
            self.search()

    def finish(self) -> None:
        if earlier := self._earlier:
            is_covered = all(x is earlier.covered.get(place) for place, x in self.hooked.items() if x)
            if is_covered and not earlier.changed():
                self.guards = earlier
                return
            self._catch_up()
        is_complete = True
        # Drop the reads of state that the trace itself changed, such as a call counter, or every trace would
        # be stale at once. But do guard an object that the trace cached for later calls, such as a mask.
        for place, read in list(self._polled.items()):
            if not read.holds():
                del self._polled[place]
                is_complete = False
                with suppress(Exception):
                    if read.value() in (None, MISSING) and _may_be_cache(read.current()):
                        self._poll(read.get, read.owner(), read.name, read.label)
        for owner, label in self._namespaces:
            for name in self._named(owner, self._names):
                if _may_be_cache(vars(owner)[name]) and (id(owner), name) not in self._visited:
                    self._poll_attribute(owner, name, f"{label}.{name}")
        self.search()
        names = frozenset(self._names)
        for owner, label in self._namespaces:  # A new attribute may appear, or shadow one of the class.
            self._poll_summary(owner, lambda x: names.intersection(vars(x)), f"an attribute of {label}")
        hooked = {place: read for place, read in self.hooked.items() if read and read.holds()}
        self.guards.keep(list(hooked.values()), list(self._polled.values()))
        self.guards.covered = {**self._unguarded, **hooked} if is_complete else {}
        self.guards.nbytes += READ_BYTES * (len(hooked) + len(self._polled))

    # Reads.

    def _poll(self, get: Getter, owner: Any, name: Any, label: str, follow: bool = True) -> None:
        if (place := (id(owner), name)) not in self._polled:
            value, note_death = get(owner, name, MISSING), self.guards.deaths.append
            key = key_of(value) if is_immutable(value) else None
            held = reference(owner, note_death), name, reference(value, note_death)
            self._polled[place] = Read(label, get, *held, key)
            self._visited[place] = owner
            if follow:
                self._follow(value, name, label)

    def _poll_attribute(self, owner: Any, name: str, label: str) -> None:
        is_plain = not isinstance(owner, type) and not hasattr(getattr(type(owner), name, None), "__get__")
        self._poll(getattr if is_plain and name in vars(owner) else _get_own, owner, name, label)

    def _poll_summary(self, owner: Any, summary: Callable[[Any], Any], label: str) -> None:
        expected = summary(owner)
        self._poll(lambda x, *_: summary(x) == expected, owner, summary, label)

    def _follow(self, x: Any, name: Any, label: str, is_private: bool = False) -> None:
        """Code that takes only the length of a data set does not depend on its elements."""
        if name in self._size_only and name not in self._used and isinstance(x, np.ndarray | list | dict):
            self._size_only[name].append((x, label))
            self._poll_summary(x, _array_type if isinstance(x, np.ndarray) else len, label)
        else:
            self._pending.append((x, label, is_private))

    def _poll_class(self, kind: type, name: str, label: str) -> None:
        for base in kind.__mro__:
            if name in vars(base) and not _is_library(base):
                self._poll(_get_own, base, name, label)
        inherited = getattr(kind, name, MISSING)
        is_method = isinstance(inherited, types.FunctionType)
        if (is_method and not _is_library(inherited)) or (
            not name.startswith("_")
            and (
                (is_method and (name == "call" or not _is_library(kind)))
                or not (callable(inherited) or hasattr(inherited, "__get__"))
            )
        ):  # The user may have patched it into one of Keras's classes.
            self._poll(getattr, kind, name, label)

    # The search.

    def _visit(self, x: Any, label: str, is_private: bool) -> None:
        """Keras does not change its private containers in place, but may keep a user's objects there."""
        kind = type(x)
        if isinstance(x, Tensor | Cell) or (_package(kind) in _KERAS and kind.__name__ in _STRUCTURE):
            return
        if not _is_library(kind):
            self._pending += [(base, base.__name__, False) for base in kind.__mro__]
        if isinstance(x, np.ndarray) or (_package(kind) == "pandas" and hasattr(kind, "__array__")):
            self._visit_array(x, label)
        elif isinstance(x, bytearray | memoryview | array.array):
            self._poll_summary(x, bytes, label)
        elif isinstance(x, tuple | frozenset) or (is_private and isinstance(x, list | set | dict)):
            self._pending += [
                (item, label, is_private) for item in (x.values() if isinstance(x, dict) else x)
            ]
        elif isinstance(x, dict | types.MappingProxyType | list | deque | set):
            self._visit_container(x, label)
        elif isinstance(x, types.FunctionType):
            self._visit_function(x)
        elif isinstance(x, _keras_classes()):
            if any("__getattribute__" in vars(base) and not _is_library(base) for base in kind.__mro__):
                self._add_namespace(x, kind.__name__)  # Its reads may never reach our hook.
        elif isinstance(x, type):
            self._pending += [(base, base.__name__, False) for base in x.__bases__]
            if not _is_library(x):
                self._add_namespace(x, x.__name__)
        elif isinstance(x, types.ModuleType):
            if not _is_library(x) and "-packages" not in str(vars(x).get("__file__")):
                self._add_namespace(x, x.__name__)
        else:
            self._visit_object(x, label, is_private)
        if isinstance(x, dict | list | tuple) and not _is_library(kind) and hasattr(x, "__dict__"):
            self._add_namespace(x, kind.__name__)

    def _visit_object(self, x: Any, label: str, is_private: bool) -> None:
        kind, package = type(x), _package(type(x))
        own = vars(x) if kind.__dictoffset__ else {}
        if parts := next((names for wrapper, names in _WRAPPERS.items() if isinstance(x, wrapper)), None):
            self._pending += [(getattr(x, name), label, False) for name in parts]
        elif package in _KERAS and kind.__name__ == "Node":  # One call in a functional model.
            self._pending.append(((x.arguments.args, x.arguments.kwargs), label, True))
        elif package == "keras_gpubackend" or (_is_library(kind) and "__wrapped__" in own):
            self._pending += [(item, label, False) for item in own.values() if callable(item)]
        elif any(_package(base) in _KERAS for base in kind.__mro__):  # Such as a regularizer or a schedule.
            for name in own if _is_library(kind) else filter(_is_public, own):
                self._poll_attribute(x, name, f"{kind.__name__}.{name}")
            if not _is_library(kind):
                self._add_namespace(x, kind.__name__)
                for base in filter(_is_library, kind.__mro__):  # Keras may call any method that it overrides.
                    methods = filter(_is_public, vars(base).keys() - {"get_config", "from_config"})
                    self._pending += [(getattr(kind, name), label, False) for name in methods]
        elif isinstance(x, weakref.ref):
            self._pending.append((x(), label, is_private))
        elif not (is_private and _is_library(kind)):
            for base in kind.__mro__:
                for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                    if isinstance(slot, types.MemberDescriptorType):
                        self._poll(getattr, x, name, f"{kind.__name__}.{name}")
            if isinstance(x, Mapping) and package == "collections":
                self._pending += [(item, label, False) for item in own.values()]
            if kind.__dictoffset__:
                self._add_namespace(x, kind.__name__)

    def _visit_array(self, x: Any, label: str) -> None:
        if isinstance(x, np.ndarray) and _is_frozen(x):
            return
        if "_mask" in getattr(x, "__dict__", ()):  # `x` is a masked array.
            self._poll(_get_own, x, "_mask", label)
        array_type, data = _array_type(x), bytes(_bytes_of(x))
        self.guards.nbytes += len(data)
        # `startswith` compares the array's buffer directly, which `==` does not.
        self._poll(
            lambda x, *_: _array_type(x) == array_type and data.startswith(_bytes_of(x)), x, _bytes_of, label
        )

    def _visit_container(self, x: Any, label: str) -> None:
        is_mapping = isinstance(x, Mapping)
        if len(x) > MAX_POLLED_ITEMS and not any(
            isinstance(y, np.ndarray) for y in (x.values() if is_mapping else x)
        ):
            with suppress(ValueError):  # The container holds objects that cannot be serialized.
                self.guards.nbytes += len(_serialized(x))
                return self._poll_summary(x, _serialized, label)
        if isinstance(x, set):
            self._pending += [(item, label, False) for item in x]
            return self._poll_summary(x, key_of, label)
        self._poll_summary(x, list if is_mapping else len, label)
        get: Getter = _get_item if not is_mapping else dict.get if isinstance(x, dict) else type(x).get
        for place in list(x) if is_mapping else range(len(x)):
            self._poll(get, x, place, f"{label}[{place!r}]")

    def _visit_function(self, function: types.FunctionType) -> None:
        code, label = function.__code__, function.__name__
        cells = dict(enumerate(code.co_freevars))
        # `__module__` would mislead, because a decorator copies it from the function that it wraps.
        if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
            self._pending += [(_get_cell(function, position, None), label, True) for position in cells]
            return
        names = names_in(code)
        self._used |= names.used
        for name in names.size_only:
            self._size_only.setdefault(name, [])
        for name in names.used & self._size_only.keys():
            self._pending += [(x, where, False) for x, where in self._size_only.pop(name)]
        for name in names.globals & function.__globals__.keys():
            self._poll(dict.get, function.__globals__, name, f"the global {name}")
        for position, name in cells.items():
            self._poll(_get_cell, function, position, f"the variable {name}", follow=False)
            self._follow(_get_cell(function, position, None), name, name)
        self._poll(getattr, function, "__code__", f"the code of {label}", follow=False)
        self._pending += [(x, label, False) for x in (function.__defaults__, function.__kwdefaults__)]
        self._pending += [(sys.modules.get(name), name, False) for name in names.modules]
        new = names.attributes - self._names
        self._names |= new
        becomes_reflective = names.is_reflective and not self._is_reflective
        self._is_reflective |= names.is_reflective
        for owner, where in self._namespaces if new or becomes_reflective else ():
            self._poll_named(owner, where, new)
        if vars(function):
            self._add_namespace(function, label)

    def _add_namespace(self, owner: Any, label: str) -> None:
        """Poll each attribute of `owner` that the user's code names, also in code that is found later."""
        self._namespaces.append((owner, label))
        self._poll_named(owner, label, self._names)

    def _poll_named(self, owner: Any, label: str, names: Iterable[str]) -> None:
        for name in self._named(owner, names):
            self._poll_attribute(owner, name, f"{label}.{name}")

    def _named(self, owner: Any, names: Iterable[str]) -> list[str]:
        own = vars(owner).keys()
        is_record = _package(type(owner)) in ("types", "argparse") or not _is_library(type(owner))
        if self._is_reflective and is_record and not isinstance(owner, (type, *_keras_classes())):
            return list(own)
        return list(own & names)


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _package(x: Any) -> str:
    """Return the package of a class, a function or a module."""
    return str(x.__name__ if isinstance(x, types.ModuleType) else x.__module__).partition(".")[0]


def _is_library(x: Any) -> bool:
    return _package(x) in _LIBRARIES


def _is_public(name: str) -> bool:
    """`_fn_kwargs` counts as public, because users change the options of a loss or a metric there."""
    return not name.startswith("_") or name == "_fn_kwargs"


def _hooked_read(owner: Any, name: str) -> Read:
    value, label = vars(owner).get(name, MISSING), sys.intern(f"{type(owner).__name__}.{name}")
    return Read(
        label, _get_own, reference(owner), name, _NO_VALUE, _UNSET if value is MISSING else key_of(value)
    )


def _is_unguarded(owner: Any, name: str) -> bool:
    return name in _BOOKKEEPING or name.startswith("__") or _is_value(owner, name)


def _is_value(owner: Any, name: str) -> bool:
    """`Variable._value` is a property for the variable's cell, of which no trace keeps the value."""
    return name == "_value" and issubclass(type(owner), Variable)


def _may_be_cache(x: Any) -> bool:
    """Say whether `x` is an object that a trace may have created for reuse by later calls."""
    if isinstance(x, list | tuple | dict):
        return bool(x) and all(map(_may_be_cache, x.values() if isinstance(x, dict) else x))
    return not (is_immutable(x) or isinstance(x, Tensor | int) or x is MISSING)


def _is_frozen(x: Any) -> bool:
    return not isinstance(x, np.ndarray) or (not x.flags.writeable and _is_frozen(x.base))


def _array_type(x: Any) -> Any:
    return x.shape, getattr(x, "dtype", None)


def _bytes_of(x: Any) -> Any:
    flat = np.asarray(x).ravel()
    return repr(flat.tolist()).encode() if flat.dtype.hasobject else flat.view(np.uint8).data


def _serialized(x: Any) -> bytes:
    """Use version 2 of marshal's format, because later versions depend on reference counts."""
    return marshal.dumps(dict(x) if isinstance(x, Mapping) else list(x), 2)


def _get_own(owner: Any, name: str, default: Any) -> Any:
    return vars(owner).get(name, default)


def _get_item(owner: Any, position: int, default: Any) -> Any:
    return owner[position]


def _get_cell(function: Any, position: int, default: Any) -> Any:
    try:
        return function.__closure__[position].cell_contents
    except ValueError:  # The variable has no value yet.
        return default


# The observers that `patches.py` calls from Keras's base classes.


class _Thread(threading.local):
    recorder: _Recorder | None = None


_thread = _Thread()


@functools.cache
def _keras_classes() -> tuple[Any, ...]:
    """Return the base classes of Keras's stateful objects. The first call hooks their assignments."""
    from keras.src.saving.keras_saveable import KerasSaveable  # Keras imports its backend before this.

    for base in KerasSaveable, Variable:
        patches.observe_assignments(base, _on_assignment)
    return KerasSaveable, Variable


def _on_assignment(owner: Any, name: str, *value: Any) -> None:
    """A deletion passes no value."""
    if not _is_value(owner, name):
        Guards.assignments += name in Guards.names or any(isinstance(x, _keras_classes()) for x in value)
    if recorder := _thread.recorder:
        read = recorder.hooked.get((id(owner), name))
        was_unset = read and read.key in (key_of(None), _UNSET)
        fills_cache = value and was_unset and (is_immutable(*value) or _may_be_cache(*value))
        if current_trace() and not fills_cache:
            recorder.hooked[id(owner), name] = None
        else:  # A layer is being built or fills a cache, so a later read of this needs a guard.
            recorder.hooked.pop((id(owner), name), None)


def _on_read(owner: Any, name: str) -> None:
    recorder = _thread.recorder
    if recorder and (id(owner), name) not in recorder.hooked and current_trace():
        _thread.recorder = None  # The recorder's own reads do not count.
        try:
            recorder.note_read(owner, name)
        finally:
            _thread.recorder = recorder
