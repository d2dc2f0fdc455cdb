"""Rematerialization: dropping activations in the forward pass, and recomputing them when needed.

This works on the scheduled launches, not on the graph. A value is recomputed by launching its kernel again on
the same operands, so it has the same bits, dropout draws the same mask, and nothing is fused or built anew.
A launch that updates a variable is never repeated.

A buffer holds one value at a time. So for each size, a plan needs as many buffers of at least that size as
there are such values live at once, and its memory is the sum of those counts over all sizes. The search is
greedy: each round drops the values that lower that sum the most for the least extra time.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_gpubackend.compiler.planning import memory
from keras_gpubackend.compiler.planning.draft import Draft
from keras_gpubackend.ir import Value
from keras_gpubackend.target.executable import Footprint, executed, size_class
from keras_gpubackend.target.profile import Rates

MAX_EXTRA_TIME = 2  # The search gives up before a step would take more than three times as long.
PATIENCE = 12  # It also gives up after this many rounds without a lower peak.
SMALL_SHARE = 2**-11  # A value below this share of the peak is kept, however long that takes.
ROUND_SHARE = 0.15  # The most of the peak that one round drops, since each choice changes the others' costs.
CUTOFF = 0.3  # Nor does a round take a value whose score is below this share of the best.
TEMPERATURE = 0.1  # Steps whose count is within about this share of the largest also weigh on the peak.
NEGLIGIBLE_TIME = 2**-9  # A recomputation that takes less than this share of the step is never undone.
MAX_CHAIN = 64  # The most launches that are repeated for one value.


class Constraints(NamedTuple):
    is_temporary: Callable[[Value], bool]  # Other values, such as inputs and outputs, always have a buffer.
    overwrites: Mapping[Value, Value]  # It maps each value that is written in place to the one it destroys.
    aliases: Mapping[Value, Value]  # It maps a value to the one whose buffer it shares.


def rematerialize(
    drafts: list[Draft], rules: Constraints, budget: int, rates: Rates
) -> tuple[list[Draft], Footprint]:
    """Return steps whose scratch buffers take at most `budget` bytes, or else the smallest ones found."""
    first = _Schedule(drafts, rules, rates)
    best = first if first.total_bytes <= budget else _search(first, budget)
    work = sum(launch.work * times for launch, times in executed(draft.step for draft in drafts))
    live = [
        (x, best.drafts[uses[0]].step.origin)
        for x, uses in best.uses.items()
        if uses[0] <= best.summit <= uses[-1]
    ]
    return best.drafts, Footprint(first.peak, work, recomputes=best is not first, live=live)


def _search(schedule: _Schedule, budget: int) -> _Schedule:
    best = schedule
    small, longest = int(schedule.peak * SMALL_SHARE), (1 + MAX_EXTRA_TIME) * sum(schedule.seconds)
    goal, stale = budget, 0
    while stale < PATIENCE and sum(schedule.seconds) <= longest:
        if schedule.peak <= goal:
            if (excess := schedule.scratch_bytes() - budget) <= 0:
                return _thinned(schedule, budget)
            goal = schedule.peak - excess  # Buffers are not filled perfectly, so aim lower.
        position, dropped = schedule.choose(goal, small)
        if not dropped:
            break
        schedule = schedule.without(position, dropped, small)
        best, stale = (schedule, 0) if schedule.peak < best.peak else (best, stale + 1)
    return best


def _thinned(schedule: _Schedule, budget: int) -> _Schedule:
    """Undo the recomputations that later choices have made unnecessary, the costliest first."""
    repeats = [(seconds, x.written[0]) for seconds, x in zip(schedule.seconds, schedule.drafts) if x.original]
    for seconds, result in sorted(repeats, key=lambda pair: -pair[0]):
        if seconds < NEGLIGIBLE_TIME * sum(schedule.seconds):
            break
        other = schedule.keeping(result)
        if other and other.peak <= budget and other.scratch_bytes() <= budget:
            schedule = other
    return schedule


class _Schedule:
    """A list of steps, with the live range of each temporary. A position is an index into that list."""

    def __init__(self, drafts: list[Draft], rules: Constraints, rates: Rates) -> None:
        self.drafts, self._rules, self._rates = drafts, rules, rates
        self.seconds = [draft.seconds(rates) for draft in drafts]
        self.uses: dict[Value, list[int]] = defaultdict(list)  # The first of a value's positions writes it.
        self._destroyed_at: dict[Value, int] = {}
        for position, draft in enumerate(drafts):
            for x in self._temporaries(draft):
                self.uses[x].append(position)
            destroyed = (rules.overwrites[y] for y in draft.written if y in rules.overwrites)
            self._destroyed_at.update(dict.fromkeys(destroyed, position))
        self._sizes = {x: size_class(int(x.nbytes)) for x in self.uses}
        self.total_bytes = sum(self._sizes.values())
        # `_counts[i, position]` is the number of live values that are as large as the ith size, or larger.
        sizes = sorted({0, *self._sizes.values()})
        self._rank, self._increments = {size: i for i, size in enumerate(sizes)}, np.diff(sizes, prepend=0)
        changes = np.zeros((len(sizes), len(drafts) + 1), "int64")
        for x, uses in self.uses.items():
            changes[self._rank[self._sizes[x]], uses[0]] += 1
            changes[self._rank[self._sizes[x]], uses[-1] + 1] -= 1
        self._counts = changes.cumsum(axis=1)[::-1].cumsum(axis=0)[::-1]
        self.peak = int(self._increments @ self._counts.max(axis=1))
        self.summit = int((self._increments @ self._counts).argmax())  # Where the most bytes are live.
        in_place = {*rules.overwrites, *rules.aliases, *rules.aliases.values()}
        self._is_repeatable = [x.is_repeatable and in_place.isdisjoint(x.written) for x in drafts]

    def _temporaries(self, draft: Draft) -> list[Value]:
        owners = (self._rules.aliases.get(x, x) for x in draft.values)
        return list(filter(self._rules.is_temporary, owners))

    def scratch_bytes(self) -> int:
        _, sizes = memory.assign_buffers(list(map(self._temporaries, self.drafts)), reuse=True)
        return sum(map(size_class, sizes))

    def _may_recompute(self, x: Value, position: int, small: int) -> bool:
        """Say whether the launch that makes `x` may run again at `position`, before its weights change."""
        if self._sizes.get(x, 0) <= small or not self._is_repeatable[first := self.uses[x][0]]:
            return False
        return all(self._destroyed_at.get(y, position) >= position for y in self.drafts[first].values)

    @functools.cached_property
    def _pressure(self) -> np.ndarray:
        """For each size, the running total of how much one more such value at each step raises the peak.

        This is the gradient of the peak, with a softmax over the steps in place of each maximum.
        """
        most = self._counts.max(axis=1, keepdims=True)
        weights = np.exp((self._counts - most) / np.maximum(TEMPERATURE * most, 0.5))
        weights *= self._increments[:, None] / weights.sum(axis=1, keepdims=True)
        return weights.cumsum(axis=0).cumsum(axis=1)

    def _relief(self, x: Value, start: int, stop: int) -> float:
        """Estimate the memory that is saved if `x` is not live between two steps."""
        pressure = self._pressure[self._rank[self._sizes[x]]]
        return pressure[stop - 1] - pressure[start]

    def choose(self, goal: int, small: int) -> tuple[int, list[Value]]:
        """Return a position, and the values to drop there."""
        # The results of one launch that are next needed by one step are dropped together, at one price.
        siblings = defaultdict(list)
        for x, uses in self.uses.items():
            for start, stop in itertools.pairwise(uses):
                if self._relief(x, start, stop) > small and self._may_recompute(x, stop, small):
                    siblings[uses[0], start, stop].append(x)
        gaps = []
        for (_, start, stop), values in siblings.items():
            seconds, held = self._price(values[0], stop, small)
            if (saved := sum(self._relief(x, start, stop) for x in values) - held) > 0:
                gaps.append((saved / seconds, saved, values, start, stop))
        gaps.sort(key=lambda gap: -gap[0])
        wanted, dropped, first, last = min(self.peak - goal, ROUND_SHARE * self.peak), [], 0, len(self.drafts)
        for score, saved, values, start, stop in gaps:
            if wanted <= 0 or score < CUTOFF * gaps[0][0]:
                break
            if max(first, start) < min(last, stop):  # All the gaps of one round share a position.
                first, last, wanted = max(first, start), min(last, stop), wanted - saved
                dropped += values
        return first, dropped

    def _price(self, x: Value, stop: int, small: int) -> tuple[float, float]:
        """Return the time to recompute `x` for the step `stop`, and the memory held for that purpose."""
        repeated, extended = [self.uses[x][0]], set()
        for step in repeated:
            for operand in self.drafts[step].operands:
                owner = self._rules.aliases.get(operand, operand)
                if len(repeated) > MAX_CHAIN:
                    return math.inf, math.inf
                if owner not in self.uses or self.uses[owner][-1] >= stop:
                    continue
                if not self._may_recompute(operand, stop, small):
                    extended.add(owner)
                elif self.uses[operand][0] not in repeated:
                    repeated.append(self.uses[operand][0])
        held = sum(self._relief(y, self.uses[y][-1], stop) for y in extended)
        return sum(self.seconds[step] for step in repeated), held

    def keeping(self, result: Value) -> _Schedule | None:
        """Return the steps with `result` kept from an earlier run of its launch, if there is one."""
        position = self.uses[result][0] if result in self.uses else 0
        repeat = self.drafts[position]
        earlier = [x for x in self.drafts[:position] if x.first_result is repeat.first_result]
        if not earlier:
            return None
        kept = dict(zip(repeat.written, earlier[-1].written))
        later = [draft.renamed(kept, {}) for draft in self.drafts[position + 1 :]]
        return _Schedule(self._without_unused(self.drafts[:position] + later), self._rules, self._rates)

    def without(self, after: int, dropped: Collection[Value], small: int) -> _Schedule:
        """Return the steps with the `dropped` values forgotten `after` a step, and recomputed on demand."""
        drafts, forgotten = self.drafts[: after + 1], set(dropped)
        copies: dict[Value, Value] = {}

        def is_missing(x: Value, position: int) -> bool:
            is_dead = x in self.uses and self.uses[x][-1] < position
            is_gone = x in forgotten or (is_dead and self._may_recompute(x, position, small))
            return is_gone and x not in copies

        def append(draft: Draft, position: int, is_repeat: bool) -> None:
            for x in draft.operands:
                assert self._destroyed_at.get(x, position) >= position, (
                    "A repeat would read an updated weight."
                )
                if is_missing(x, position):
                    append(self.drafts[self.uses[x][0]], position, True)
            fresh = {y: Value(y.shape, y.dtype) for y in draft.written if is_repeat}
            # A repeat's other results are discarded, unless they are missing too.
            copies.update({y: copy for y, copy in fresh.items() if is_missing(y, position)})
            drafts.append((draft.repeated() if is_repeat else draft).renamed(copies, fresh))

        for position in range(after + 1, len(self.drafts)):
            append(self.drafts[position], position, False)
        return _Schedule(self._without_unused(drafts), self._rules, self._rates)

    def _without_unused(self, drafts: Sequence[Draft]) -> list[Draft]:
        """Remove the launches whose results were all dropped before anything read them."""
        needed, kept = set[Value](), []
        for draft in reversed(drafts):
            is_private = all(
                self._rules.is_temporary(y) and y not in self._rules.aliases for y in draft.written
            )
            if not (draft.is_repeatable and is_private and needed.isdisjoint(draft.written)):
                needed.update(draft.operands)
                kept.append(draft)
        return kept[::-1]
