"""The Python state that a trace depends on, so that its program is used only while that state holds.

Static arguments are told apart by `key_of`. All other state is a list of reads, which `recording.py` makes.
A read of one of Keras's objects is checked only after an assignment to such an object. Any other is polled
at each call, by identity and in one loop in C.
"""

import dataclasses
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

_PLAIN = frozenset({type(None), bool, int, str, bytes, range})
MISSING = object()

Reference = Callable[[], Any]
Getter = Callable[[Any, Any, Any], Any]  # Of an owner, a name and a default, as `getattr` and `dict.get` are.


class _Unhashed(list[Any]):
    """A part of a key that is compared but not hashed, since its item may have no hash."""

    __hash__ = list.__len__  # type: ignore[assignment]


def key_of(x: Any) -> Any:
    """Return a snapshot of `x` that equals another only if no function could tell the two apart.

    Python's own `==` would take 0.0 for -0.0 and 1 for True, never NaN for NaN, and a changed object for
    what it was. An object that has no value is known by its identity, and is not kept alive.
    """
    kind = type(x)
    if kind in _PLAIN:
        return kind, x
    if kind is object:  # Such as `MISSING`.
        return id(x), x
    if isinstance(x, (float, complex, np.generic, bytearray)):
        return kind, repr(x)
    if isinstance(x, (tuple, list)):
        return kind, *map(key_of, x)
    if isinstance(x, dict):
        return kind, *map(key_of, x.items())
    if isinstance(x, (set, frozenset)):
        return kind, frozenset(map(key_of, x))
    if kind is slice:
        return kind, key_of((x.start, x.stop, x.step))
    if kind is types.MethodType:
        return x.__func__, key_of(x.__self__)
    if kind is types.SimpleNamespace:
        return kind, key_of(vars(x))
    has_value = kind.__eq__ is not object.__eq__ and not hasattr(kind, "__array__")
    if dataclasses.is_dataclass(kind) and (
        (has_value and isinstance(x, Hashable)) or not hasattr(x, "__dict__")
    ):
        return kind, *(key_of(getattr(x, field.name)) for field in dataclasses.fields(x))
    if has_value and isinstance(x, Hashable):
        return kind, x
    try:
        return id(x), _Unhashed([weakref.ref(x)])
    except TypeError:
        return id(x), _Unhashed([x])


def is_value(x: Any) -> bool:
    """Say whether `x` can never change, so that an equal object is as good as itself."""
    if type(x) in _PLAIN or isinstance(x, (float, complex, np.generic)):
        return True
    return isinstance(x, (tuple, frozenset)) and all(map(is_value, x))


def reference(x: Any, on_death: Callable[[Any], None] | None = None) -> Reference:
    """Return a weak reference where `x` allows one, so that a program does not keep its model alive."""
    try:
        return weakref.ref(x, on_death)
    except TypeError:
        return itertools.repeat(x).__next__


def _is_dead(held: Reference) -> bool:
    return type(held) is weakref.ref and held() is None


class Read(NamedTuple):
    """`get(owner(), name, MISSING)` gave `value()`, or if there is a `key`, something with that `key_of`."""

    label: str  # For people, such as "Dropout.rate".
    get: Getter
    owner: Reference
    name: Any
    value: Reference
    key: Any

    def now(self) -> Any:
        return self.get(self.owner(), self.name, MISSING)

    def holds(self) -> bool:
        if _is_dead(self.owner):  # It was a temporary, or else the read that led to it has changed.
            return True
        try:
            if self.key is not None:
                return bool(key_of(self.now()) == self.key)
            return self.now() is self.value() and not _is_dead(self.value)
        except Exception:  # The state is no longer of the kind that can be read in this way.
            return False


class GuardedDict(dict[str, Any]):
    """A layer's `__dict__`. It counts the writes through `vars(layer)`, which bypass `__setattr__`."""


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    def write(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            Guards.assignments += 1

    return write


for _name in ("__setitem__", "__delitem__", "__ior__", "update", "setdefault", "pop", "popitem", "clear"):
    setattr(GuardedDict, _name, _counted(getattr(dict, _name)))


class Guards:
    """The reads of one trace."""

    assignments = 0  # To Keras's objects, so far. While it stands still, the announced reads need no look.
    names: set[str] = set()  # noqa: RUF012 - Of all announced reads; no other assignment counts.

    def __init__(self) -> None:
        self.deaths: list[Any] = []  # Of the polled reads' objects. A dead reference would pass for None.
        self.nbytes = 0
        self.keep([], [])

    def keep(self, announced: Sequence[Read], polled: Sequence[Read]) -> None:
        self._announced, self._checked_at = announced, -1
        self._poll(polled)

    def changed(self) -> Read | None:
        """Return a read that no longer gives what the trace saw."""
        if (now := Guards.assignments) != self._checked_at:
            if read := _first_broken(self._announced):
                return read
            self._checked_at = now
        getters, owners, names, defaults, values = self._columns
        try:
            found = map(operator.call, getters, map(operator.call, owners), names, defaults)
            if all(map(operator.is_, found, map(operator.call, values))) and not self.deaths:
                return None
        except Exception:  # `holds` meets it too.
            pass
        self.deaths.clear()
        if read := _first_broken(self._polled):
            self.deaths.append(None)
            return read
        # A number has been replaced by an equal one, or a temporary has died.
        alive = [read for read in self._polled if not _is_dead(read.owner)]
        self._poll([read._replace(value=reference(read.now())) if read.key else read for read in alive])
        return None

    def _poll(self, reads: Sequence[Read]) -> None:
        _, getters, owners, names, values, _ = zip(*reads) if reads else [()] * len(Read._fields)
        self._polled, self._columns = reads, (getters, owners, names, itertools.repeat(MISSING), values)


def _first_broken(reads: Sequence[Read]) -> Read | None:
    return next(itertools.filterfalse(Read.holds, reads), None)
