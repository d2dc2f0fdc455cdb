"""The compiled programs of one function, bounded by their memory."""

import itertools
import random
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from keras_gpubackend.runtime import host

MAX_BYTES = 2**30  # Or a quarter of the memory that the host could spare without them, if that is less.
MAX_STATES = 64  # Programs for one key. They differ in Python's state, so a look-up tries each in turn.


class Entry(Protocol):
    nbytes: int

    def is_current(self) -> bool: ...


E = TypeVar("E", bound=Entry)


class Programs(Generic[E]):
    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[E]] = {}  # The newest first.
        self._used_at: dict[E, int] = {}
        self._clock = itertools.count()

    def under(self, key: Hashable) -> list[E]:
        return self._by_key.get(key, [])

    def find(self, key: Hashable) -> E | None:
        entries = self.under(key)
        for entry in entries:
            if entry.is_current():
                self._used_at[entry] = next(self._clock)
                if entry is not entries[0]:
                    entries.sort(key=lambda other: other is not entry)
                return entry
        return None

    def add(self, key: Hashable, entry: E) -> None:
        """Of two programs drawn at random, the one used longer ago makes way.

        Always dropping the oldest of all would miss at every step of an epoch with one shape too many.
        """
        dropped = set(self.under(key)[MAX_STATES - 1 :])
        others = [other for other in list(self._used_at) if other not in dropped]
        now = next(self._clock)
        total, draws = sum(other.nbytes for other in others), random.Random(now)
        room = min(MAX_BYTES, (host.spare_bytes() + total) / 4) - entry.nbytes
        while others and total > room:
            older = min(draws.sample(others, min(2, len(others))), key=lambda x: self._used_at.get(x, 0))
            others.remove(older)
            dropped.add(older)
            total -= older.nbytes
        if dropped:
            self.drop(dropped.__contains__)
        self._by_key[key], self._used_at[entry] = [entry, *self.under(key)], now

    def drop(self, is_unwanted: Callable[[E], bool]) -> None:
        """The garbage collector may call this at any time, so it changes no list that is in use."""
        for key, entries in self._by_key.copy().items():
            if unwanted := list(filter(is_unwanted, entries)):
                self._by_key[key] = [entry for entry in entries if entry not in unwanted]
                for entry in unwanted:
                    self._used_at.pop(entry, None)
                if not self._by_key[key]:
                    del self._by_key[key]
