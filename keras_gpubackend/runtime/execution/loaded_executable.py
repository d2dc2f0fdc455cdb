"""An executable on one device."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.plan_runner import PlanRunner
from keras_gpubackend.runtime.execution.replay import Replayer
from keras_gpubackend.runtime.execution.run import Run
from keras_gpubackend.target.executable import Executable

_version = operator.attrgetter("version")


class _InvariantResults:
    """Owns a `before` plan's results in `queue.evictable`. Executables of all shapes share them."""

    def __init__(self, versions: list[int] | None) -> None:
        self.versions = versions  # Of the buffers that they come from.


_SHARED_RESULTS: weakref.WeakValueDictionary[Any, _InvariantResults] = weakref.WeakValueDictionary()


class LoadedExecutable:
    """An executable whose kernels are built. Create it and run it under `device.running()`.

    `resident` says that it will run many times, so it gets a `Replayer`. With `replays`, even its first run
    enqueues its launches as a `LaunchSequence`.
    """

    def __init__(
        self, executable: Executable, device: Device, resident: bool = True, replays: bool = False
    ) -> None:
        self.executable, self.device = executable, device
        device.build(executable.kernels())
        if resident:
            device.pool.settle()
        before, main = executable.before, executable.main
        self._before, self._main = PlanRunner(before, device), PlanRunner(main, device, replays=replays)
        self._invariant_results = _InvariantResults(None)
        self._replayer = Replayer(self._main) if resident else None
        self._own_outputs, self._needs_dry_run = main.own_outputs(), bool(main.donations)
        read = before.slots_used()
        self._used = [position for slot, position in enumerate(executable.invariant) if slot in read]

    def run(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Enqueue the executable. No argument is written to."""
        return self.start(arguments).results_on_copies(arguments)

    def start(self, arguments: Sequence[Buffer]) -> Run:
        """Allocate all that a run needs, and enqueue it up to its first write in place."""
        inputs = [*arguments, *self._invariants(arguments)] if self._before.plan.steps else list(arguments)
        plan, allocate = self._main.plan, self.device.allocate
        if self._replayer:
            runner, outputs, scratch = self._replayer.next_run()
        else:
            runner, outputs = self._main, list(map(allocate, self._own_outputs.values()))
            scratch = list(map(allocate, plan.scratch))
        if plan.donations:
            by_slot = dict(zip(self._own_outputs, outputs)) | {y: inputs[x] for x, y in plan.donations}
            outputs = list(map(by_slot.__getitem__, range(plan.inputs, plan.inputs + len(plan.outputs))))
        if self._needs_dry_run:
            self._main.dry_run(inputs + outputs + scratch)
            self._needs_dry_run = False
        runner.call(inputs, outputs, scratch)
        if self._replayer:
            self._replayer.count_run()
        return Run(runner, self._main, inputs + outputs + scratch, self.executable.outputs)

    def _invariants(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        versions, plan = list(map(_version, map(arguments.__getitem__, self._used))), self._before.plan
        if self._invariant_results.versions != versions:
            steps = [(launch.kernel.name, launch.arguments, launch.items) for launch in plan.launches()]
            key = self.device, repr((plan.inputs, plan.outputs, steps)), *plan.constants, *versions
            self._invariant_results = _SHARED_RESULTS.setdefault(key, _InvariantResults(versions))
        evictable, allocate = self.device.queue.evictable, self.device.allocate
        if (results := evictable.get(self._invariant_results)) is None:
            inputs = [arguments[position] for position in self.executable.invariant]
            results = list(map(allocate, plan.outputs))
            self._before.call(inputs, results, list(map(allocate, plan.scratch)))
            evictable[self._invariant_results] = results
        return results
