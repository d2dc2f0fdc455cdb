"""Replaying a plan that runs many times: at fixed addresses, and with no Python for each launch."""

import operator
from dataclasses import dataclass, field

from keras_gpubackend.errors import BuildError, OutOfMemoryError, ProfileChanged
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.device import Buffer
from keras_gpubackend.runtime.execution.plan_runner import PlanRunner, watcher
from keras_gpubackend.runtime.execution.unroll import unrolled
from keras_gpubackend.runtime.memory.pool import Block

RUNS_BEFORE_REPLAY = 2  # By then the driver has refused any launch that it will, and the shape has recurred.
MAX_UNROLLED = 2**13  # Launches. Each takes a kernel object or a graph's node, so longer scans stay loops.
# These limit the plans that are replayed on one device. The least recently run plan is evicted.
MAX_PLANS = 32
MAX_LAUNCHES = 2**15

_block, _is_lent = operator.attrgetter("block"), operator.attrgetter("is_lent")


@dataclass
class _BufferSet:
    """The memory of one run's outputs, and a runner whose kernels' arguments point to it."""

    blocks: list[Block] = field(default_factory=list)
    runner: PlanRunner | None = None

    def count_in_use(self) -> int:
        return sum(map(_is_lent, self.blocks))


class Replayer:
    """Runs alternate between two sets of buffers, because each step's outputs are the next step's inputs.

    This is only an optimization. If the user still holds a buffer, the run gets another and sets it anew.
    """

    def __init__(self, runner: PlanRunner) -> None:
        self._direct, self._device = runner, runner.device
        self._output_sizes = list(runner.plan.own_outputs().values())
        self._buffer_sets = [_BufferSet(), _BufferSet()]  # The most recently used set comes first.
        self._is_checked = any(launch.meaning for launch in runner.plan.launches())
        self._runs, self._runs_before_replay, self._last_run = 0, RUNS_BEFORE_REPLAY, 0

    def next_run(self) -> tuple[PlanRunner, list[Buffer], list[Buffer]]:
        """Return the runner for the next run, the outputs that need buffers of their own, and the scratch."""
        device, buffer_sets = self._device, self._buffer_sets
        device.pool.collect()
        if (scratch := device.queue.evictable.get(self)) is None:
            scratch = device.queue.evictable[self] = device.scratch(self._direct.plan.scratch)
        # Another plan, such as that of an epoch's last batch, may have changed which set is free.
        if buffer_sets[1].count_in_use() <= buffer_sets[0].count_in_use():
            buffer_sets.reverse()
        outputs = device.allocate_again(self._output_sizes, buffer_sets[0].blocks)
        buffer_sets[0].blocks = list(map(_block, outputs))
        return self._runner(buffer_sets[0]), outputs, scratch

    def count_run(self) -> None:
        self._runs, self._last_run = self._runs + 1, self._device.timeline.clock

    def _runner(self, buffer_set: _BufferSet) -> PlanRunner:
        if self._runs < self._runs_before_replay or self._is_checked or settings.sync() or watcher.get():
            return self._direct
        if buffer_set.runner is None:
            plan = unrolled(self._direct.plan, MAX_UNROLLED)
            self._evict_others(sum(1 for _ in plan.launches()))
            try:
                buffer_set.runner = PlanRunner(plan, self._device, self._direct.tables, replays=True)
            except (BuildError, OutOfMemoryError, ProfileChanged):  # The direct runner still works.
                self._stop_replaying()
        return buffer_set.runner or self._direct

    def _evict_others(self, launches: int) -> None:
        others = {x: count for x, count in self._device.replayed.items() if x is not self}
        for other in sorted(others, key=lambda x: x._last_run):
            if len(others) < MAX_PLANS and launches + sum(others.values()) <= MAX_LAUNCHES:
                break
            other._stop_replaying()
            del others[other]
        self._device.replayed[self] = launches

    def _stop_replaying(self) -> None:
        """Back off exponentially, so that plans which keep evicting each other cost little."""
        self._device.replayed.pop(self, None)
        self._runs, self._runs_before_replay = 0, 4 * self._runs_before_replay
        for buffer_set in self._buffer_sets:
            buffer_set.runner = None
