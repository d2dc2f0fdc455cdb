"""A plan that runs again and again: at the same addresses, and with no Python for each launch."""

import operator
from dataclasses import dataclass, field

from keras_gpubackend.errors import BuildError, OutOfMemoryError, ProfileChanged
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.device import Buffer
from keras_gpubackend.runtime.execution.plan_runner import PlanRunner, watcher
from keras_gpubackend.runtime.execution.unroll import unrolled
from keras_gpubackend.runtime.memory.pool import Block

PLAIN_RUNS = 2  # In these the driver refuses what it will, and a shape that was a one-off has gone.
MAX_UNROLLED = 2**13  # Launches. Each takes a kernel object or a graph's node, so longer scans stay loops.
# Of the plans that are replayed on one device. The one that ran longest ago makes way.
MAX_PLANS = 32
MAX_LAUNCHES = 2**15

_block, _is_lent = operator.attrgetter("block"), operator.attrgetter("is_lent")


@dataclass
class _Side:
    """One set of addresses: where its outputs were last time, and a runner with its arguments set to them."""

    blocks: list[Block] = field(default_factory=list)
    runner: PlanRunner | None = None

    def count_in_use(self) -> int:
        return sum(map(_is_lent, self.blocks))


class Replayer:
    """Runs take turns on two sides, because each step's outputs are the next one's inputs.

    No result depends on that. Memory that is still held is passed over, and the arguments are set anew.
    """

    def __init__(self, runner: PlanRunner) -> None:
        self._plain, self._device = runner, runner.device
        self._scratch = runner.device.scratch(runner.plan.scratch)
        self._sides = [_Side(), _Side()]  # The last one first.
        self._is_checked = any(launch.meaning for launch in runner.plan.launches())
        self._runs, self._plain_runs, self._last_run = 0, PLAIN_RUNS, 0

    def run(self, inputs: list[Buffer]) -> list[Buffer]:
        device, sides = self._device, self._sides
        device.pool.collect()
        # Another plan, such as that of an epoch's last batch, may have taken the other side's turn.
        if sides[1].count_in_use() <= sides[0].count_in_use():
            sides.reverse()
        outputs = device.allocate_again(self._plain.plan.outputs, sides[0].blocks)
        sides[0].blocks = list(map(_block, outputs))
        self._runner(sides[0]).call(inputs, outputs, self._scratch)
        self._runs, self._last_run = self._runs + 1, device.timeline.clock
        return outputs

    def _runner(self, side: _Side) -> PlanRunner:
        if self._runs < self._plain_runs or self._is_checked or settings.sync() or watcher.get():
            return self._plain
        if side.runner is None:
            plan = unrolled(self._plain.plan, MAX_UNROLLED)
            self._make_way(sum(1 for _ in plan.launches()))
            try:
                side.runner = PlanRunner(plan, self._device, self._plain.tables, replays=True)
            except (BuildError, OutOfMemoryError, ProfileChanged):  # The plain runner has its kernels.
                self._stop_replaying()
        return side.runner or self._plain

    def _make_way(self, launches: int) -> None:
        others = {x: count for x, count in self._device.replayed.items() if x is not self}
        for other in sorted(others, key=lambda x: x._last_run):
            if len(others) < MAX_PLANS and launches + sum(others.values()) <= MAX_LAUNCHES:
                break
            other._stop_replaying()
            del others[other]
        self._device.replayed[self] = launches

    def _stop_replaying(self) -> None:
        """It then waits ever longer, so that plans which keep making way for each other cost little."""
        self._device.replayed.pop(self, None)
        self._runs, self._plain_runs = 0, 4 * self._plain_runs
        for side in self._sides:
            side.runner = None
