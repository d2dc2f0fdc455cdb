"""A graph that is compiled for a device when it first runs, with the settings and the tuning of that time."""

import contextlib
import functools
import logging
from collections.abc import Collection, Sequence

from keras_gpubackend import ir
from keras_gpubackend.compiler import fitting
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.compiler.templates import Templates
from keras_gpubackend.engine import measure, tuning_file
from keras_gpubackend.engine.autotuner import Autotuner
from keras_gpubackend.engine.self_test import compile_tested
from keras_gpubackend.errors import OutOfMemoryError, ProfileChanged
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.runtime.execution.plan_runner import watcher
from keras_gpubackend.runtime.execution.run import Run
from keras_gpubackend.target import Options
from keras_gpubackend.target.executable import Executable
from keras_gpubackend.target.profile import DeviceProfile

# After a failed allocation: the share of the known free memory to plan for, or else of what was asked.
SLACK, BACK_OFF = 0.95, 0.75


def current_options(profile: DeviceProfile) -> Options:
    checks, tuned = bool(settings.check()), functools.partial(tuning_file.choices, target_for(profile))
    memory = min(settings.memory() or profile.memory_bytes, profile.memory_bytes)
    chains = not (settings.sync() or watcher.get())  # Each wants to tell the layers apart.
    return Options(settings.math(), checks, checks or settings.verify(), tuned, chains=chains, memory=memory)


class Program:
    """`device` is None for the reference, which interprets the graph as it stands.

    `invariant` holds the positions of inputs that seldom change, such as the weights in prediction: what
    depends on them alone is kept until one of them is another buffer. For `resident` see `LoadedExecutable`.
    The programs of one function share `templates`, so that a new size is not compiled from scratch.
    """

    def __init__(
        self,
        graph: ir.Graph,
        device: Device | None,
        invariant: Collection[int] = (),
        resident: bool = True,
        donations: Collection[tuple[int, int]] = (),
        templates: Templates | None = None,
    ) -> None:
        self.graph, self.device, self.invariant, self._resident = graph, device, list(invariant), resident
        self._room = 0  # If not 0, the bytes to plan for, since a plan with more has failed to get them.
        self.donations, self.templates = tuple(donations), templates
        self.executable: Executable
        self._loaded: LoadedExecutable | Autotuner | None = None

    def compile(self) -> Executable:
        """Return the executable for the device as it is, without the tilings that long runs have found."""
        device = self.device
        assert device
        with device.running():
            measure.add_rates_to_profile(device)
            options = current_options(device.profile)._replace(
                recipes=self._resident, donations=self.donations
            )
            options = options._replace(memory=min(options.memory, self._room or options.memory))
            executable = compile_tested(self.graph, device, self.invariant, options, self.templates)
        if self._resident and executable.peak_bytes(fitting.input_bytes(self.graph)) > options.memory:
            raise fitting.too_large(self.graph, executable, options.memory, str(device))
        return executable

    def run(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """No argument is written to."""
        assert self.device
        with self.device.running():
            return self.start(arguments).results_on_copies(arguments)

    def start(self, arguments: Sequence[Buffer]) -> Run:
        """Do all that may fail, which precedes any write in place. Call this under `device.running()`."""
        device = self.device
        assert device
        try:
            return self._start(arguments)
        except OutOfMemoryError as error:
            if not (self._resident and self._loaded):
                raise
            message, before = str(error), (self._loaded, self.executable, self._room)
        # The exception is gone by now, and with it the buffers that its traceback held.
        while self._loaded:
            self._loaded, self._room = None, self._room_after_failure(device)
            with contextlib.suppress(OutOfMemoryError):
                return self._start(arguments)
        self._loaded, self.executable, self._room = before  # The memory may be free by the next call.
        raise OutOfMemoryError(message)

    def _start(self, arguments: Sequence[Buffer]) -> Run:
        while True:
            is_new = self._loaded is None
            try:
                self._loaded = self._loaded or self._load()
                run = self._loaded.start(arguments)
            except ProfileChanged:
                self._loaded = None
            else:
                if is_new and self._resident and (remedy := fitting.remedy(self.graph, self.executable)):
                    logging.getLogger("keras_gpubackend").warning(remedy)
                return run

    def _load(self) -> LoadedExecutable | Autotuner:
        assert self.device
        self.executable = self.compile()
        if self._resident:
            return Autotuner(self.executable, self.device)
        return LoadedExecutable(self.executable, self.device, resident=False)

    def _room_after_failure(self, device: Device) -> int:
        """Return what our other tensors leave free. If that was enough, another program holds memory."""
        inputs = fitting.input_bytes(self.graph)
        device.queue.free_spare_memory()
        left, wanted = device.pool.capacity - device.pool.live_bytes, self.executable.peak_bytes(0)
        # The slack is for the next batches, which are uploaded while the step runs.
        room = inputs + int(SLACK * left if left < wanted else BACK_OFF * wanted)
        return max(room - 1, 1)  # It is always below the plan that failed, so the attempts end.
