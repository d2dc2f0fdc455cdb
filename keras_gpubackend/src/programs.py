"""The cache of one function's compiled programs, which is bounded by their memory."""

import itertools
import random
from collections.abc import Callable, Hashable
from typing import Any

from keras.src.backend.common import global_state

from keras_gpubackend.core import Cell
from keras_gpubackend.runtime import host
from keras_gpubackend.src.guards import Guards
from keras_gpubackend.transforms.compiled import Compiled

MAX_BYTES = 2**30  # The cache also takes at most a quarter of the memory that the host could spare.
MAX_STATES = 64  # The most programs for one key. Only their guards differ, so a look-up tries each in turn.
NODE_BYTES = 2**11  # The host memory for each node of a graph, with its part of the plan and the launchers.


def _global_seed() -> Cell | None:
    generator = global_state.get_global_attribute("global_seed_generator")
    return generator and generator.state.cell


class Entry:
    """One compiled program, with the conditions under which it can be reused."""

    def __init__(self, compiled: Compiled, results: Any, guards: Guards, objects: list[Any]) -> None:
        self.compiled, self.results, self.guards = compiled, results, guards
        self.objects = objects  # The entry is dropped when one of these static arguments is collected.
        nodes = sum(1 for _ in compiled.program.graph.walk()) if compiled.program else 0
        captured = compiled.inputs([])[: -len(compiled.reads) or None]
        self.nbytes = NODE_BYTES * (nodes + 8) + guards.nbytes + sum(4 * x.size for x in captured)
        self._trainable, self._checked_at = [cell.trainable for cell in compiled.reads], -1
        self._seed = seed if (seed := _global_seed()) in compiled.writes else None

    def is_current(self) -> bool:
        if self._seed and self._seed is not _global_seed():  # `set_random_seed` makes a new generator.
            return False
        if (now := Cell.freezes) != self._checked_at:
            if self._trainable != [cell.trainable for cell in self.compiled.reads]:
                return False
            self._checked_at = now
        return not self.guards.changed()


class Programs:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[Entry]] = {}  # Each list starts with the entry used last.
        self._used_at: dict[Entry, int] = {}
        self._clock = itertools.count()

    def under(self, key: Hashable) -> list[Entry]:
        return self._by_key.get(key, [])

    def find(self, key: Hashable) -> Entry | None:
        entries = self.under(key)
        for entry in entries:
            if entry.is_current():
                self._used_at[entry] = next(self._clock)
                if entry is not entries[0]:
                    entries.sort(key=lambda other: other is not entry)
                return entry
        return None

    def add(self, key: Hashable, entry: Entry) -> None:
        """Evict the less recently used of two random programs, until `entry` fits.

        Strict LRU would miss at every step of an epoch that has one shape more than the cache holds.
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

    def drop(self, is_unwanted: Callable[[Entry], bool]) -> None:
        """The garbage collector may call this at any time, so it changes no list that is in use."""
        for key, entries in self._by_key.copy().items():
            if unwanted := list(filter(is_unwanted, entries)):
                self._by_key[key] = [entry for entry in entries if entry not in unwanted]
                for entry in unwanted:
                    self._used_at.pop(entry, None)
                if not self._by_key[key]:
                    del self._by_key[key]
