"""A graph that is compiled for a device when it first runs, with the settings and the tuning of that time."""

import functools
from collections.abc import Collection, Sequence

from keras_gpubackend import ir
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.engine import measure, tuning_file
from keras_gpubackend.engine.autotuner import Autotuner
from keras_gpubackend.engine.self_test import compile_tested
from keras_gpubackend.errors import ProfileChanged
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.runtime.execution.run import Run
from keras_gpubackend.target import Options
from keras_gpubackend.target.executable import Executable
from keras_gpubackend.target.profile import DeviceProfile


def current_options(profile: DeviceProfile) -> Options:
    checks, tuned = bool(settings.check()), functools.partial(tuning_file.choices, target_for(profile))
    return Options(settings.math(), checks, checks or settings.verify(), tuned)


class Program:
    """`device` is None for the reference, which interprets the graph as it stands.

    `invariant` holds the positions of inputs that seldom change, such as the weights in prediction: what
    depends on them alone is kept until one of them is another buffer. For `resident` see `LoadedExecutable`.
    """

    def __init__(
        self,
        graph: ir.Graph,
        device: Device | None,
        invariant: Collection[int] = (),
        resident: bool = True,
        donations: Collection[tuple[int, int]] = (),
    ) -> None:
        self.graph, self.device, self.invariant, self._resident = graph, device, list(invariant), resident
        self.donations = tuple(donations)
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
            return compile_tested(self.graph, device, self.invariant, options)

    def run(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """No argument is written to."""
        assert self.device
        with self.device.running():
            return self.start(arguments).results_on_copies(arguments)

    def start(self, arguments: Sequence[Buffer]) -> Run:
        """Do all that may fail, which precedes any write in place. Call this under `device.running()`."""
        device = self.device
        assert device
        while True:
            try:
                if self._loaded is None:
                    self.executable = self.compile()
                    if self._resident:
                        self._loaded = Autotuner(self.executable, device)
                    else:
                        self._loaded = LoadedExecutable(self.executable, device, resident=False)
                return self._loaded.start(arguments)
            except ProfileChanged:
                self._loaded = None
