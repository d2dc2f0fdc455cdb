"""Running kernels against known answers on a device, once. The outcome is cached beside the kernels.

A faulty driver may crash or hang the process. So an attempt is noted before it starts, and whoever finds such
a note makes the next attempt in a child process, with a time limit. The note alone is no failure: it may be
from a Ctrl-C, or from another process that is testing right now.
"""

import io
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_gpubackend.ir import Type
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.cache import digest
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.errors import BuildError, DeviceLostError
from keras_gpubackend.runtime.executable import Executable
from keras_gpubackend.runtime.loaded import Loaded

PASSED, WRONG, NOT_BUILT = "passed", "gave wrong results", "did not compile"
LOST, CRASHED, HUNG = FATAL = "made the device fail", "crashed the process", "did not finish"
STARTED = "started"  # The note of an attempt. That of one in a child process goes on with its time.
CHILD_SECONDS = 120  # To open the device, build a few kernels and run them, on a slow and busy board.


class Trial(NamedTuple):
    """An executable with the bytes of its inputs, and the bounds within which each output must lie."""

    executable: Executable
    inputs: list[np.ndarray]
    lows: list[np.ndarray]
    highs: list[np.ndarray]

    def to_bytes(self) -> bytes:
        """The bytes depend on nothing else, so their digest names the trial."""
        file, text = io.BytesIO(), np.frombuffer(self.executable.to_json().encode(), np.uint8)
        for array in (text, *self.inputs, *self.lows, *self.highs):
            np.save(file, array)
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "Trial":
        file = io.BytesIO(data)
        executable = Executable.from_json(np.load(file).tobytes().decode())
        counts = executable.main.inputs - len(executable.before.outputs), *[len(executable.outputs)] * 2
        return Trial(executable, *([np.load(file) for _ in range(count)] for count in counts))

    def run(self, device: Device) -> str:
        """Return `PASSED`, `WRONG` or `NOT_BUILT`."""
        with device.running(), device.queue.translating("the self-test's buffers"):
            try:
                loaded = Loaded(self.executable, device, resident=False)
                outputs = loaded.run(list(map(device.upload, self.inputs)))
            except BuildError:
                return NOT_BUILT
            results = device.fetch(outputs, [Type(x.shape, x.dtype.name) for x in self.lows])
        is_right = all(
            ((low <= y) & (y <= high) | (y != y) & (low != low)).all()
            for y, low, high in zip(results, self.lows, self.highs)
        )
        return PASSED if is_right else WRONG


class Outcomes:
    """The outcomes of trials on one device. If it `repeats`, it does not trust those of earlier runs."""

    def __init__(self, device: Device, repeats: bool = False) -> None:
        self._device, self._cache, self._repeats = device, device.library.cache, repeats
        self._known: dict[str, str] = {}

    def of(self, trials: Sequence[Trial]) -> list[str]:
        """Return the outcome of each. Those that have to run are built together."""
        keyed = [(f"trial_{digest(trial.to_bytes())}", trial) for trial in trials]
        new = {key: trial for key, trial in keyed if key not in self._known}
        safe = [] if self._is_dangerous() else [key for key in new if self._is_safe(self._note(key))]
        if safe:
            self._device.synchronize()  # An earlier kernel's fault is not a trial's.
            self._cache.store(safe, STARTED.encode())
            with suppress(BuildError):  # The trial at fault will fail again by itself.
                self._device.build(kernel for key in safe for kernel in new[key].executable.kernels())
        for key, trial in new.items():
            self._known[key] = self._here(key, trial) if key in safe else self._carefully(key, trial)
        return [self._known[key] for key, _ in keyed]

    def _note(self, key: str) -> str:
        found = self._cache.find(key)
        return found[1].decode() if found else ""

    def _keep(self, key: str, note: str) -> str:
        self._cache.store([key], note.encode())
        return note

    def _is_safe(self, note: str) -> bool:
        """Say whether a trial with this note is to run in this process."""
        return not note or (self._repeats and note in (PASSED, WRONG, NOT_BUILT))

    def _is_dangerous(self) -> bool:
        """The trials that follow a fatal one are looking for its cause, and so will meet it again."""
        return any(outcome in FATAL for outcome in self._known.values())

    def _here(self, key: str, trial: Trial) -> str:
        try:
            return self._keep(key, trial.run(self._device))
        except DeviceLostError as error:
            self._keep(key, LOST)
            raise DeviceLostError(
                f"{error} This happened in the self-test, so the next process will avoid the kernel at fault."
            ) from None
        except Exception:  # Such as a lack of memory, which says nothing of the kernels.
            self._keep(key, "")
            raise

    def _carefully(self, key: str, trial: Trial) -> str:
        note = self._note(key)
        if note and not (note.startswith(STARTED) or self._repeats):
            return note
        since = note.removeprefix(STARTED) if note.startswith(STARTED) else ""
        if since and time.time() - float(since) > 2 * CHILD_SECONDS and not self._repeats:
            return self._keep(key, CRASHED)  # Not even the parent of that child lived to tell.
        self._keep(key, f"{STARTED}{since or time.time()}")
        try:
            outcome = _in_child(trial, self._device)
        except KeyboardInterrupt:
            self._keep(key, STARTED)
            raise
        return self._keep(key, outcome) if outcome else self._here(key, trial)


def _in_child(trial: Trial, device: Device) -> str:
    """Return the outcome, or nothing if no child could make the attempt, as on a card in exclusive mode."""
    if hasattr(sys, "frozen") or not Path(sys.executable or "").name.lower().startswith("python"):
        return ""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((device.label, device.profile, trial.to_bytes())),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            timeout=CHILD_SECONDS,
        )
        output, ending = child.stdout, CRASHED
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", HUNG
    except OSError:
        return ""
    # A driver may print lines of its own.
    lines = [line for line in output.decode(errors="replace").splitlines() if line.startswith("trial: ")]
    last = lines[-1].removeprefix("trial: ") if lines else ""
    return ending if last == STARTED else last


def _child() -> None:
    label, profile, data = pickle.load(sys.stdin.buffer)
    opened, outcome = selection.open_device(label), ""
    assert opened
    print(f"trial: {STARTED}", flush=True)
    try:
        outcome = Trial.from_bytes(data).run(Device(label, opened.driver, profile))
    except DeviceLostError:
        outcome = LOST
    finally:
        print(f"\ntrial: {outcome}", flush=True)


if __name__ == "__main__":
    _child()
