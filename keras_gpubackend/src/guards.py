"""Guards, as in TorchDynamo: a compiled program is reused only while the state that its trace read holds.

`key_of` tells static arguments apart. All other state is a list of reads, which `recording.py` collects.
Keras's objects report assignments, so a read of one is *hooked*: it is checked only after an assignment.
Any other read is *polled*: every call compares it by identity, in one loop that runs in C.
"""

import dataclasses
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

_ATOMS = frozenset({type(None), bool, int, str, bytes, range})
MISSING = object()

Reference = Callable[[], Any]
Getter = Callable[[Any, Any, Any], Any]  # Takes (owner, name, default), like `getattr` and `dict.get`.


class _Unhashed(list[Any]):
    """A part of a key that is compared but not hashed, because its item may be unhashable."""

    __hash__ = list.__len__  # type: ignore[assignment]


def key_of(x: Any) -> Any:
    """Return a snapshot of `x` that equals another only if no function could tell the two apart.

    Python's `==` is unsuitable: 0.0 equals -0.0, 1 equals True, NaN never equals NaN, and a mutated object
    equals itself. An object without value semantics is keyed by its identity, and is not kept alive.
    """
    kind = type(x)
    if kind in _ATOMS:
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


def is_immutable(x: Any) -> bool:
    """Say whether `x` can never change, so that any equal object can stand for it."""
    if type(x) in _ATOMS or isinstance(x, (float, complex, np.generic)):
        return True
    return isinstance(x, (tuple, frozenset)) and all(map(is_immutable, x))


def reference(x: Any, on_death: Callable[[Any], None] | None = None) -> Reference:
    """Return a weak reference where `x` allows one, so that a program does not keep its model alive."""
    try:
        return weakref.ref(x, on_death)
    except TypeError:
        return itertools.repeat(x).__next__


def _is_dead(held: Reference) -> bool:
    return type(held) is weakref.ref and held() is None


class Read(NamedTuple):
    """`get(owner(), name, MISSING)` gave `value()`. If there is a `key`, that is compared instead."""

    label: str  # Names the read in warnings, such as "Dropout.rate".
    get: Getter
    owner: Reference
    name: Any
    value: Reference
    key: Any

    def current(self) -> Any:
        return self.get(self.owner(), self.name, MISSING)

    def holds(self) -> bool:
        if _is_dead(self.owner):  # The owner was a temporary, or the read that led to it fails too.
            return True
        try:
            if self.key is not None:
                return bool(key_of(self.current()) == self.key)
            return self.current() is self.value() and not _is_dead(self.value)
        except Exception:  # The owner has changed so much that the read itself raises.
            return False


class GuardedDict(dict[str, Any]):
    """A layer's `__dict__`. It counts the writes through `vars(layer)`, which bypass `__setattr__`."""

    calls: Any = None  # `plain_calls.py` keeps its state here, where Keras neither tracks nor saves it.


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

    assignments = 0  # Counts assignments to Keras's objects. Hooked reads are checked when it has changed.
    names: set[str] = set()  # noqa: RUF012 - Only assignments to these attributes of hooked reads count.

    def __init__(self) -> None:
        # Not empty once a polled object has been collected, since its dead reference would pass for None.
        self.deaths: list[Any] = []
        self.nbytes = 0
        # Another trace may share these guards if it reads only these attributes, keyed by (id of the owner,
        # name). Each has its hooked read, or None if it needs no guard.
        self.covered: dict[tuple[int, str], Read | None] = {}
        self.keep([], [])

    def keep(self, hooked: Sequence[Read], polled: Sequence[Read]) -> None:
        self._hooked, self._checked_at = hooked, -1
        self._poll(polled)

    def changed(self) -> Read | None:
        """Return a read that no longer gives what the trace saw."""
        if (now := Guards.assignments) != self._checked_at:
            if read := _first_broken(self._hooked):
                return read
            self._checked_at = now
        getters, owners, names, defaults, values = self._columns
        try:
            found = map(operator.call, getters, map(operator.call, owners), names, defaults)
            if all(map(operator.is_, found, map(operator.call, values))) and not self.deaths:
                return None
        except Exception:  # `Read.holds` handles the same exception below.
            pass
        self.deaths.clear()
        if read := _first_broken(self._polled):
            self.deaths.append(None)
            return read
        # A number has been replaced by an equal one, or a temporary has been collected.
        alive = [read for read in self._polled if not _is_dead(read.owner)]
        self._poll([read._replace(value=reference(read.current())) if read.key else read for read in alive])
        return None

    def _poll(self, reads: Sequence[Read]) -> None:
        _, getters, owners, names, values, _ = zip(*reads) if reads else [()] * len(Read._fields)
        self._polled, self._columns = reads, (getters, owners, names, itertools.repeat(MISSING), values)


def _first_broken(reads: Sequence[Read]) -> Read | None:
    return next(itertools.filterfalse(Read.holds, reads), None)
