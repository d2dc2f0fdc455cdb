"""An executable on one device."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.plan_runner import PlanRunner
from keras_gpubackend.runtime.execution.replay import Replayer
from keras_gpubackend.target.executable import Executable


class _InvariantResults:
    """The results of a `before` plan and the buffers they came from. Executables of all shapes share them."""

    def __init__(self) -> None:
        self.sources: list[weakref.ref[Buffer]] | None = None
        self.results: list[Buffer] = []

    def is_from(self, sources: list[Buffer]) -> bool:
        return self.sources is not None and list(map(operator.call, self.sources)) == sources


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
        self._invariant_results = _InvariantResults()
        self._replayer = Replayer(self._main) if resident else None
        read = before.slots_used()
        self._used = [position for slot, position in enumerate(executable.invariant) if slot in read]

    def run(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Enqueue the executable. No argument is written to."""
        inputs = [*arguments, *self._invariants(arguments)] if self._before.plan.steps else list(arguments)
        buffers = inputs + (self._replayer.run(inputs) if self._replayer else self._call(self._main, inputs))
        return [buffers[place] for place in self.executable.outputs]

    def _invariants(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        sources, plan = [arguments[position] for position in self._used], self._before.plan
        if not self._invariant_results.is_from(sources):
            steps = [(launch.kernel.name, launch.arguments, launch.items) for launch in plan.launches()]
            key = self.device, repr((plan.inputs, plan.outputs, steps)), *plan.constants, *map(id, sources)
            kept = self._invariant_results = _SHARED_RESULTS.setdefault(key, _InvariantResults())
            if not kept.is_from(sources):
                kept.sources, kept.results = None, []
                inputs = [arguments[position] for position in self.executable.invariant]
                kept.results = self._call(self._before, inputs)
                kept.sources = list(map(weakref.ref, sources))
        return self._invariant_results.results

    def _call(self, runner: PlanRunner, inputs: list[Buffer]) -> list[Buffer]:
        """Run a plan with scratch of its own, and return its outputs."""
        outputs = list(map(self.device.allocate, runner.plan.outputs))
        runner.call(inputs, outputs, list(map(self.device.allocate, runner.plan.scratch)))
        return outputs
