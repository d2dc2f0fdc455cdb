"""Online autotuning: between its runs, a long-running program tries other tilings for its costliest kernels.

No result changes (see `retiling`). A trial comes before a run, so Ctrl-C during it leaves the weights intact.
"""

import collections
import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

from keras_gpubackend.compiler.planning import retiling
from keras_gpubackend.engine import trials, tuning_file
from keras_gpubackend.engine.tuning_file import KernelProgress
from keras_gpubackend.errors import (
    BuildError,
    DeviceLostError,
    DeviceWarning,
    OutOfMemoryError,
    ProfileChanged,
)
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.runtime.execution.plan_runner import watcher
from keras_gpubackend.runtime.execution.replay import RUNS_BEFORE_REPLAY
from keras_gpubackend.runtime.execution.run import Run
from keras_gpubackend.target.executable import Control, Executable, Launch, Plan

SHARE = 0.05  # Tuning may take this share of the elapsed time.
WARM_UP_RUNS, WARM_UP_SECONDS = 16, 5.0
TRIAL_SECONDS = 1.0  # The least that a trial is expected to take, including its build.
LONGEST_GAP_SECONDS = 30.0  # A longer gap between runs is a pause, which must not earn a burst of trials.
LEAST_COST = 0.003  # A kernel with a smaller share of a run is left alone.
OPERATIONS_PER_BYTE = 16  # A device does roughly this many operations in the time it takes to move a byte.
WHILE_ITERATIONS = 16  # A guess at the trip count of a `while`.


class Budget:
    """The time that all of a process's programs have run for, and that their tuning has taken."""

    def __init__(self) -> None:
        self.elapsed = self.spent = 0.0
        self._expected, self._last = TRIAL_SECONDS, monotonic()

    def tick(self, counts: bool = True) -> float:
        """Return the seconds since the last call."""
        last, self._last = self._last, monotonic()
        gap = min(self._last - last, LONGEST_GAP_SECONDS) * counts
        self.elapsed += gap
        return gap

    def allows(self, extra_seconds: float = 0) -> bool:
        """Say whether there is time for a trial as long as the longest so far."""
        return self.spent + self._expected + extra_seconds <= SHARE * self.elapsed

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = monotonic()
        try:
            yield
        finally:
            seconds = monotonic() - start
            self.spent, self._expected = self.spent + seconds, max(seconds, self._expected)


budget = Budget()


@functools.cache
def _unsaved(path: Path, section: str) -> dict[str, KernelProgress]:
    """Return what this process has found for a device, and could not write."""
    return {}


class Autotuner:
    """A resident `LoadedExecutable`, with the tilings that runs have found for its kernels."""

    def __init__(self, executable: Executable, device: Device) -> None:
        self._untuned, self._device = executable, device
        self._runs, self._seconds, self._settling_runs = 0, 0.0, 0
        self._launches: dict[str, Launch] = {}  # The costliest launch of each kernel.
        self._shares: dict[str, float] = collections.defaultdict(float)  # Of a run's estimated time.
        steps = list(_with_counts(executable.main))
        launches = [(step, count) for step, count in steps if isinstance(step, Launch)]
        self._cost = sum(count * _cost(launch) for launch, count in launches) or 1
        for launch, count in sorted(launches, key=lambda pair: _cost(pair[0])):
            if launch.recipe:
                self._launches[launch.kernel.name] = launch
                self._shares[launch.kernel.name] += count * _cost(launch) / self._cost
        # All ranks of a distributed run would wait for the trials of each.
        is_alone = not any(isinstance(step, Control) and step.op == "collective" for step, _ in steps)
        self._candidates_left = [
            name for name, share in self._shares.items() if share >= LEAST_COST and is_alone
        ]
        self._winners: dict[str, str] = {}
        self.loaded = self._with_new_winners() or LoadedExecutable(executable, device)

    def run(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        return self.start(arguments).results_on_copies(arguments)

    def start(self, arguments: Sequence[Buffer]) -> Run:
        if (
            self._candidates_left
            and settings.tune()
            and not (settings.check() or settings.sync() or watcher.get())
        ):
            self._seconds += budget.tick(counts=self._runs > 1)  # The first run builds the kernels.
            self._runs += 1
            if self._runs > WARM_UP_RUNS and self._seconds >= WARM_UP_SECONDS and budget.allows():
                self._run_one_trial()
        if not self._settling_runs:
            return self.loaded.start(arguments)
        self._settling_runs -= 1
        with budget.spending():
            return self.loaded.start(arguments)

    def _run_one_trial(self) -> None:
        with budget.spending():
            progress = self._progress()
            # The first alternative is the likeliest to win, so move on to other kernels quickly.
            name = max(
                self._candidates_left, key=lambda name: self._shares[name] / (1 + progress[name].tried) ** 3
            )
        kernel_seconds = self._seconds / self._runs * _cost(self._launches[name]) / self._cost
        if not budget.allows(2 * trials.ROUNDS * kernel_seconds):
            return
        self._device.synchronize()  # Earlier runs own this wait, and any fault that it reports.
        with budget.spending():
            try:
                self._try_next(name, progress[name])
            except DeviceLostError as error:
                note = "The autotuner was trying a tiling, which it will skip. GPUBACKEND_TUNE=0 disables it."
                raise DeviceLostError(f"{error} {note}") from None
            if loaded := self._with_new_winners():  # Another program or process may have found them.
                self.loaded, self._settling_runs = (
                    loaded,
                    RUNS_BEFORE_REPLAY + 2,
                )  # Until it is replayed again.

    def _try_next(self, name: str, progress: KernelProgress) -> None:
        launch = self._launches[name]
        tilings = retiling.alternatives(launch)
        if progress.tried >= len(tilings):
            self._candidates_left.remove(name)
            return
        label, progress = list(tilings)[progress.tried], progress._replace(tried=progress.tried + 1)
        self._save(name, progress)  # Save first, so that a candidate can crash a process only once.
        try:
            old, inputs, outputs = retiling.standalone(launch, tilings.get(progress.tiling))
            new, _, _ = retiling.standalone(launch, tilings[label])
            has_won = new != old and trials.trial(self._device, old, new, inputs, outputs).has_won
        except DeviceLostError:
            raise
        except Exception:  # Whatever is wrong with a candidate, the user's run does not need it.
            return
        if has_won:
            self._save(name, progress._replace(won=progress.won + 1, tiling=label))

    def _progress(self) -> dict[str, KernelProgress]:
        section, saved = tuning_file.section(self._device.profile), tuning_file.current().kernels
        unsaved = _unsaved(tuning_file.path(), section)
        return {
            name: tuning_file.most_advanced(
                unsaved.get(name, KernelProgress()), saved.get((section, name), KernelProgress())
            )
            for name in self._launches
        }

    def _save(self, name: str, progress: KernelProgress) -> None:
        unsaved = _unsaved(tuning_file.path(), tuning_file.section(self._device.profile))
        unsaved[name] = progress
        with suppress(ValueError):  # As with the cache of kernels, a run works without the disk.
            tuning_file.write(self._device.profile, kernels=unsaved)
            unsaved.clear()

    def _with_new_winners(self) -> LoadedExecutable | None:
        found = self._progress() if self._launches else {}
        winners = {name: progress.tiling for name, progress in found.items() if progress.tiling}
        if winners == self._winners:
            return None
        profile, loaded = self._device.profile, None
        try:
            loaded = LoadedExecutable(retiling.retiled(self._untuned, winners), self._device)
        except OutOfMemoryError:
            return None
        except (BuildError, ProfileChanged) as error:  # The file may be from before a change of driver.
            self._device.profile = profile
            message = f"The tilings in {tuning_file.path()} are not used. Delete it to tune again. {error}"
            warnings.warn(message, DeviceWarning, stacklevel=1)
        self._winners = winners
        return loaded


def _with_counts(plan: Plan, count: int = 1) -> Iterator[tuple[Launch | Control, int]]:
    """Yield every step, with roughly how often one run executes it."""
    for step in plan.steps:
        yield step, count
        if isinstance(step, Control):
            iterations = WHILE_ITERATIONS if step.op == "while" else int(step.params.get("length", 1))
            for body in step.plans:
                yield from _with_counts(body, count * iterations)


def _cost(launch: Launch) -> int:
    return launch.work + OPERATIONS_PER_BYTE * launch.bytes_moved
