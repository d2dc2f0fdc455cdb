"""Known-answer tests: running kernels on a device once, against the reference's results. Outcomes are cached.

A faulty driver may crash the process. So each attempt is noted in the cache before it starts, and a process
that finds such a note makes the next attempt in a child process. The note alone does not mean a failure: it
may be left from a Ctrl-C, or belong to another process that is testing right now.
"""

import dataclasses
import io
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from keras_gpubackend.errors import BuildError, DeviceLostError
from keras_gpubackend.ir import Type
from keras_gpubackend.runtime import host, selection
from keras_gpubackend.runtime.build.cache import digest
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.driver import DriverError
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.target.executable import Executable
from keras_gpubackend.target.kernel import Kernel

PASSED, WRONG, NOT_BUILT = "passed", "gave wrong results", "did not compile"
LOST, CRASHED = FATAL = "hung the device or made it fail", "crashed or hung the process"
STARTED = "started"  # The note of an attempt. For one in a child process, the start time follows.
DOUBTED = "doubted"  # This key is in a device's cache if `doctor` has found a fault in the device.
RUN_SECONDS = 20  # For kernels that should take milliseconds.
CHILD_SECONDS = 300  # To open the device, build them and run them, on a slow and busy board.
POLL_SECONDS = 0.001
SPARE_BYTES = 2**15

_is_tested: weakref.WeakKeyDictionary[Device, bool] = weakref.WeakKeyDictionary()


def is_tested(device: Device) -> bool:
    """Every GPU is tested. A CPU is trusted, unless it imitates a device or has failed under `doctor`."""
    if device not in _is_tested:
        imitates = device.profile.name != device.driver.profile.name
        _is_tested[device] = device.driver.is_gpu or imitates or bool(_read(device, DOUBTED))
    return _is_tested[device]


def doubt(device: Device) -> None:
    """Invalidate every `pass_key` of the device, and test it from now on, even if it is a CPU."""
    _write(device, DOUBTED, os.urandom(8).hex())


def pass_key(device: Device, subject: str) -> str:
    """Return the cache key that records a pass, so that a later run need not even generate the tests."""
    return "passed_" + digest(f"{subject} {_read(device, DOUBTED)}".encode())


class KnownAnswers(NamedTuple):
    """An executable with the bytes of its inputs, and its expected outputs."""

    executable: Executable
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    tolerances: np.ndarray  # The relative and the absolute one for each output.

    def to_bytes(self) -> bytes:
        """The bytes depend on nothing else, so their digest names the test."""
        file, text = io.BytesIO(), np.frombuffer(self.executable.to_json().encode(), np.uint8)
        for array in (text, self.tolerances, *self.outputs, *self.inputs):
            np.save(file, array)
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> "KnownAnswers":
        file, arrays = io.BytesIO(data), []
        while file.tell() < len(data):
            arrays.append(np.load(file))
        text, tolerances, *rest = arrays
        executable, count = Executable.from_json(text.tobytes().decode()), len(tolerances)
        return KnownAnswers(executable, rest[count:], rest[:count], tolerances)

    def run(self, device: Device) -> str:
        """Return `PASSED`, `WRONG` or `NOT_BUILT`, or raise `DeviceLostError`."""
        # Pad each buffer, so that a kernel that overruns one gives a wrong result instead of a crash.
        main, inputs = self.executable.main, [np.pad(x, (0, SPARE_BYTES)) for x in self.inputs]
        outputs, scratch = ([size + SPARE_BYTES for size in sizes] for sizes in (main.outputs, main.scratch))
        executable = self.executable._replace(
            main=dataclasses.replace(main, outputs=outputs, scratch=scratch)
        )
        with device.running(), device.queue.translating("the self-test's buffers"):
            try:
                loaded = LoadedExecutable(executable, device, resident=False)
                buffers = loaded.run(list(map(device.upload, inputs)))
            except BuildError:
                return NOT_BUILT
            _wait(device)
            results = device.fetch(buffers, [Type(y.shape, y.dtype.name) for y in self.outputs])
        is_right = all(
            np.allclose(result, expected, rtol, atol, equal_nan=True)
            for result, expected, (rtol, atol) in zip(results, self.outputs, self.tolerances)
        )
        return PASSED if is_right else WRONG


def _wait(device: Device) -> None:
    """Wait for the launches by polling, since a driver's own wait has no time limit."""
    is_simulated = device.profile.exact_buffers
    # Kernels on a CPU are slow whenever the machine is busy, so count only CPU time there.
    clock = time.monotonic if device.driver.is_gpu and not is_simulated else time.process_time
    deadline = clock() + (CHILD_SECONDS if is_simulated else RUN_SECONDS)
    while True:
        is_late = clock() > deadline  # Check this first, in case the process is suspended in between.
        if not device.is_busy():
            return
        if is_late:
            raise DriverError("a kernel did not finish")
        time.sleep(POLL_SECONDS)


class Outcomes:
    """The outcomes of tests on one device. With `repeats`, outcomes from earlier runs are ignored."""

    def __init__(self, device: Device, repeats: bool = False) -> None:
        self._device, self._repeats = device, repeats
        self._known: dict[str, str] = {}

    def of(self, tests: Sequence[KnownAnswers], upcoming: Iterable[Kernel] = ()) -> list[str]:
        """Return the outcome of each. Tests that must run are built in parallel with `upcoming`."""
        device, keyed = self._device, [(f"outcome_{digest(test.to_bytes())}", test) for test in tests]
        new = {key: test for key, test in keyed if key not in self._known}
        if safe := [key for key in new if self._is_safe(_read(device, key))]:
            device.synchronize()  # A test must not be blamed for an earlier kernel's fault.
            device.library.cache.store(safe, STARTED.encode())
            # A test that does not compile will fail again by itself.
            with suppress(BuildError), device.queue.translating("a program"):
                device.library.build([x for key in safe for x in new[key].executable.kernels()], upcoming)
        for key, test in new.items():
            self._known[key] = (
                self._run_in_process(key, test) if key in safe else self._cached_or_run_in_child(key, test)
            )
        return [self._known[key] for key, _ in keyed]

    def _is_safe(self, note: str) -> bool:
        """Say whether a test with this note is to run in this process."""
        if any(outcome in FATAL for outcome in self._known.values()):
            return False  # The following tests search for the cause of a crash, so they will crash too.
        return not note or (self._repeats and note in (PASSED, WRONG, NOT_BUILT))

    def _run_in_process(self, key: str, test: KnownAnswers) -> str:
        try:
            return _write(self._device, key, test.run(self._device))
        except DeviceLostError as error:
            _write(self._device, key, LOST)
            raise DeviceLostError(
                f"{error} This was the self-test. The next process will try to avoid the kernel at fault."
            ) from None
        except Exception:  # An error such as a lack of memory says nothing about the kernels.
            _write(self._device, key, "")
            raise

    def _cached_or_run_in_child(self, key: str, test: KnownAnswers) -> str:
        device = self._device
        note = "" if self._repeats else _read(device, key)
        if note and not note.startswith(STARTED):
            return note
        since = float(note.removeprefix(STARTED) or time.time())
        if time.time() - since > 2 * CHILD_SECONDS:
            return _write(device, key, CRASHED)  # The child's attempt crashed its parent or the machine too.
        _write(device, key, f"{STARTED}{since}")
        try:
            outcome = _in_child(test, device)
        except KeyboardInterrupt:
            _write(device, key, STARTED)
            raise
        return _write(device, key, outcome) if outcome else self._run_in_process(key, test)


def _read(device: Device, key: str) -> str:
    found = device.library.cache.find(key)
    return found[1].decode() if found else ""


def _write(device: Device, key: str, note: str) -> str:
    device.library.cache.store([key], note.encode())
    return note


def _in_child(test: KnownAnswers, device: Device) -> str:
    """Return the outcome, or nothing if no child could make the attempt, as on a card in exclusive mode."""
    if not host.can_start_python():
        return ""
    try:
        output = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((device.label, device.profile, test.to_bytes())),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            timeout=CHILD_SECONDS,
        ).stdout
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
    except OSError:
        return ""
    # A driver may print lines of its own.
    lines = [line for line in output.decode(errors="replace").splitlines() if line.startswith("outcome: ")]
    return lines[-1].removeprefix("outcome: ") if lines else ""


def _child() -> None:
    """Print `CRASHED` first, which stands if the process dies, and then the real outcome."""
    label, profile, data = pickle.load(sys.stdin.buffer)
    opened, outcome = selection.open_device(label), ""
    assert opened
    print(f"\noutcome: {CRASHED}", flush=True)
    try:
        outcome = KnownAnswers.from_bytes(data).run(Device(label, opened.driver, profile))
    except DeviceLostError:
        outcome = LOST
    finally:
        print(f"\noutcome: {outcome}", flush=True)
        os._exit(0)  # A driver with a kernel that never ends may not let a process exit.


if __name__ == "__main__":
    _child()
