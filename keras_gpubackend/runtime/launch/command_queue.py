"""A device's one command queue: its lock, when its work is submitted, and the handling of faults."""

import atexit
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from keras_gpubackend.errors import DeviceLostError, OutOfMemoryError, in_bytes
from keras_gpubackend.process import deferring_handlers, never_free, register_at_fork, uninterrupted
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.counters import collectors
from keras_gpubackend.runtime.driver import AllocationFailed, Driver, DriverError
from keras_gpubackend.runtime.memory.pool import Buffer, Pool
from keras_gpubackend.runtime.timeline import BATCH_COMMANDS, COPY, Timeline
from keras_gpubackend.target.profile import DeviceProfile

KERNELS_NAMED = 12  # In the message of a fault.
AFTER_FORK = (
    "cannot be used in a forked process, because its driver was started before the fork. Start workers with "
    "multiprocessing's 'spawn' method, use threads, or keep the workers to NumPy."
)


class CommandQueue:
    def __init__(self, name: str, driver: Driver, profile: DeviceProfile) -> None:
        self.name, self.driver, self.timeline = name, driver, Timeline(driver)
        self.pool = Pool(driver, profile, self.timeline)
        self.lock = threading.RLock()
        self.owners: weakref.WeakSet[Any] = weakref.WeakSet()  # These hold the driver's other objects.
        # By owner, the buffers that it can make again, such as its scratch. They go when memory runs out.
        self.evictable: weakref.WeakKeyDictionary[Any, list[Buffer]] = weakref.WeakKeyDictionary()
        self.unusable = ""  # The reason, if the device can no longer be used.
        self._is_running = False
        self.is_writing_in_place = False
        # If a run has failed after its first write in place, this function enqueues the rest of it.
        self.unfinished: Callable[[], None] | None = None
        collectors.append(self._collect)
        atexit.register(self._close)
        register_at_fork(after_in_child=self._forked)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Lock the device for several launches, and submit them at the end. This is reentrant."""
        with deferring_handlers(), self.lock:
            self.check()
            if self._is_running:
                self._finish_failed_run()
                yield
                return
            try:
                self._is_running = True
                self.timeline.batch_commands = 1 if settings.sync() else BATCH_COMMANDS
                self.driver.activate()
                self.pool.collect()
                self.pool.keep_to_limit()
                self._finish_failed_run()
                yield
                self.submit()
                self.pool.age()
            except DriverError as error:
                raise self.mark_lost(error) from None
            except KeyboardInterrupt:
                self.timeline.note_launches([COPY])  # A launch may have been enqueued but not yet counted.
                raise
            finally:
                self._is_running = False

    @contextmanager
    def writing_in_place(self) -> Iterator[None]:
        """Hold back Ctrl-C, all other signals, and other threads' downloads. Use this under `running`."""
        with uninterrupted():
            try:
                self.is_writing_in_place = True
                yield
            finally:
                self.is_writing_in_place = False

    def _finish_failed_run(self) -> None:
        if self.unfinished and not self.is_writing_in_place:
            with self.writing_in_place():
                self.unfinished()
                self.unfinished = None

    def submit(self, wait: bool | None = None) -> None:
        """Start the enqueued work. Call this under the lock. `wait` defaults to GPUBACKEND_SYNC."""
        self.check()
        try:
            if settings.sync() if wait is None else wait:
                self.driver.activate()
                self.timeline.drain()
            else:
                self.timeline.submit()
        except DriverError as error:
            raise self.mark_lost(error) from None

    def is_busy(self) -> bool:
        """Say whether a launch has yet to end. Call this under `running`."""
        return self.timeline.event_after(self.timeline.last_launch) is not None

    def synchronize(self) -> None:
        with deferring_handlers(), self.lock:
            self.submit(wait=True)

    def free_spare_memory(self) -> None:
        """Give the driver back all the memory that can be spared."""
        with self.lock:
            self.evictable.clear()
            gc.collect()
            self.synchronize()
            self.pool.collect()
            self.pool.trim(0)

    def _collect(self) -> None:
        with deferring_handlers(), self.lock:
            if not self.unusable:
                self.driver.activate()
                self.pool.collect()

    # Faults.

    @contextmanager
    def translating(self, wanted: str) -> Iterator[None]:
        """Convert the driver's errors to those of `errors.py`. `wanted` names what is being allocated."""
        self.check()
        try:
            yield
        except AllocationFailed as error:
            raise self.out_of_memory(wanted, error) from None
        except DriverError as error:
            raise self.mark_lost(error) from None

    def out_of_memory(self, wanted: str, error: DriverError) -> OutOfMemoryError:
        live = self.pool.live_bytes
        used, free = in_bytes(live), in_bytes(max(self.pool.capacity - live, 0))
        return OutOfMemoryError(
            f"{self.name} is out of memory ({error}). Wanted: {wanted}. Free: at most {free}, "
            f"with {used} in use by this process. Lower the batch size, or use a smaller model."
        )

    def mark_lost(self, error: DriverError, launching: str = "") -> DeviceLostError:
        """Stop using the device after a fault, and return the error. Only the first error has the details."""
        if self.unusable:
            return DeviceLostError(f"{self.name} {self.unusable}")
        commands = [*self.timeline.in_flight(), launching]
        names = list(dict.fromkeys(name for name in commands if name and name != COPY))
        self._abandon("was lost in an earlier fault. Restart the process.")
        if len(names) > KERNELS_NAMED:
            names[KERNELS_NAMED:] = [f"and {len(names) - KERNELS_NAMED} more"]
        if not names:
            suspects = "No kernel was in flight."
        elif settings.sync():
            suspects = f"The kernel at fault: {names[-1]}."
        else:
            suspects = (
                "Launches are asynchronous, so the cause may be any of the kernels in flight: "
                f"{', '.join(names)}. Set GPUBACKEND_SYNC=1 to find the one, and its layer."
            )
        cause = f"{self.name} failed, and this process can no longer use it: {error}."
        return DeviceLostError(f"{cause} {suspects} Restart the process to go on.")

    def retry(self, error: DriverError, nbytes: int, call: Callable[[], Any]) -> Any:
        """If `call` failed for lack of memory, free what can be spared and call it again."""
        if not isinstance(error, AllocationFailed):
            raise self.mark_lost(error) from None
        with self.translating(in_bytes(nbytes)):
            self.free_spare_memory()
            return call()

    def check(self) -> None:
        if self.unusable:
            raise DeviceLostError(f"{self.name} {self.unusable}")

    def _abandon(self, reason: str) -> None:
        """Never release the driver's objects: each release could hang, or print a warning of its own."""
        if not self.unusable:
            self.unusable = reason
            never_free([self, *self.owners])
            self.driver.close(usable=False)

    def _forked(self) -> None:
        self.lock = threading.RLock()  # A thread that does not exist in the child may hold the old one.
        self._abandon(AFTER_FORK)

    def _close(self) -> None:
        if not self.unusable:
            with suppress(DriverError):
                self.driver.close(usable=True)
                return
            self._abandon("was lost as the process ended.")
