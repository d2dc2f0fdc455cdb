"""Lets a thread observe what Python code does with the values of dynamic dimensions."""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from keras_gpubackend.ir.dim import Dim

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("truediv", "pow", "divmod", "and", "or", "xor", "lshift", "rshift")
_CONVERSIONS = ("int", "float", "abs", "pos", "invert", "round", "ceil", "floor", "trunc", "format", "repr")

Compare = Callable[[Any, Any], bool]


class Observer(Protocol):
    """Each method is called straight from a method of `Dim`, so the observed code is two frames up."""

    def compared(self, compare: Compare, a: Dim, b: float, outcome: bool) -> None: ...

    def decayed(self, n: Dim, method: str) -> None:
        """The `method` of `int` has made a result of `n` that has no formula."""


current: ContextVar[Observer | None] = ContextVar("dim_observer", default=None)
_lock, _observers = threading.RLock(), 0  # The count is for all threads.


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """The methods that report are slow, so `Dim` has them only for this long. An inner observer wins."""
    global _observers
    with _lock:
        _observers += 1
        for name, method in _REPORTING.items():
            setattr(Dim, name, method)
    token = current.set(observer)
    try:
        yield
    finally:
        current.reset(token)
        with _lock:
            _observers -= 1
            for name in () if _observers else _REPORTING:
                delattr(Dim, name)


def _comparison(compare: Compare) -> Callable[..., Any]:
    def method(a: Dim, b: Any = 0) -> Any:  # `__bool__` passes no `b`.
        if not isinstance(b, int | float):
            return NotImplemented
        outcome = compare(int.__int__(a), int.__int__(b) if isinstance(b, Dim) else b)
        if observer := current.get():
            observer.compared(compare, a, b, outcome)
        return outcome

    return method


def _decay(name: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        for n in operands:
            if isinstance(n, Dim) and (observer := current.get()):
                observer.decayed(n, name)
        return getattr(int, name)(*operands)

    return method


_REPORTING = {
    **{f"__{name}__": _comparison(getattr(operator, name)) for name in _COMPARISONS},
    **{f"__{side}{name}__": _decay(f"__{side}{name}__") for name in _ARITHMETIC for side in ("", "r")},
    **{f"__{name}__": _decay(f"__{name}__") for name in _CONVERSIONS},
    "bit_length": _decay("bit_length"),
    "__bool__": _comparison(operator.ne),
}
