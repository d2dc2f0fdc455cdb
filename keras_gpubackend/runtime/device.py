"""What every device offers to the layers above, whichever API drives it."""

import atexit
import ctypes
import dataclasses
import gc
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from keras_gpubackend.ir import Shape, Type, dtypes
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.counters import collectors
from keras_gpubackend.runtime.driver import AllocationFailed, Driver, DriverError
from keras_gpubackend.runtime.errors import DeviceLostError, OutOfMemoryError, ProfileChanged, in_bytes
from keras_gpubackend.runtime.kernel import Kernel
from keras_gpubackend.runtime.launcher import MAX_INDEX, Launcher
from keras_gpubackend.runtime.library import Library
from keras_gpubackend.runtime.pool import Buffer, Pool
from keras_gpubackend.runtime.profile import DESKTOP_GROUP, DeviceProfile
from keras_gpubackend.runtime.timeline import BATCH_COMMANDS, COPY, Timeline

__all__ = ["Buffer", "Device", "Launcher", "ProfileChanged"]

T = TypeVar("T")

KERNELS_NAMED = 12  # In the message of a fault.
AFTER_FORK = (
    "cannot be used in a forked process, because its driver was started before the fork. Start workers with "
    "multiprocessing's 'spawn' method, use threads, or keep the workers to NumPy."
)


class Device:
    """An open device. `profile` may be below the driver's own, to imitate another device."""

    def __init__(self, label: str, driver: Driver, profile: DeviceProfile | None = None) -> None:
        self.label = label  # Such as "opencl:0".
        self.driver = driver
        self.profile = self.first_profile = profile or driver.profile
        self.has_watchdog = driver.has_watchdog or self.profile.family == "mobile"
        self.timeline = Timeline(driver)
        self.pool = Pool(driver, self.profile, self.timeline)
        self.library = Library(driver, str(self))
        self._lock = threading.RLock()
        self._is_running = False
        self._unusable = ""  # Why.
        self._scratch: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._launchers: weakref.WeakSet[Launcher] = weakref.WeakSet()
        self._working_groups: dict[str, int] = {}
        collectors.append(self._collect)
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def __str__(self) -> str:
        return f"{self.label} ({self.profile.name})"

    # Memory.

    def check_size(self, shape: Shape, dtype: str) -> None:
        """Refuse a tensor beyond the largest allocation, or beyond the kernels' int32 indices."""
        size = math.prod(map(int, shape))
        nbytes = size * dtypes.NUMPY[dtype].itemsize
        if nbytes > self.profile.max_buffer_bytes:
            raise self._too_large(f"A {dtype} tensor of shape {tuple(map(int, shape))}", nbytes)
        if size > MAX_INDEX:
            raise OutOfMemoryError(
                f"A tensor of shape {tuple(map(int, shape))} has {size} elements, above the limit of "
                f"{MAX_INDEX} that 32-bit indices set. Lower the batch size, or split the tensor."
            )

    def allocate(self, nbytes: int) -> Buffer:
        nbytes = int(nbytes)
        if self._unusable or nbytes > self.profile.max_buffer_bytes:
            self._check_usable()
            raise self._too_large("A buffer", nbytes)
        with self._lock:
            try:
                return self.pool.take(nbytes)[0]
            except DriverError as error:
                return self._retry(error, nbytes, lambda: self.pool.take(nbytes)[0])

    def scratch(self, sizes: Sequence[int]) -> list[Buffer]:
        """Return distinct buffers of at least `sizes`, shared with all plans: valid only under `running`."""
        if self.profile.exact_buffers:
            return [self.allocate(size) for size in sizes]
        with self._lock:
            shared = sorted(self._scratch, key=lambda buffer: buffer.nbytes)
            chosen: dict[int, Buffer] = {}
            for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
                fit = next((i for i, buffer in enumerate(shared) if buffer.nbytes >= sizes[index]), None)
                chosen[index] = self.allocate(sizes[index]) if fit is None else shared.pop(fit)
            self._scratch.update(chosen.values())
            return [chosen[index] for index in range(len(sizes))]

    def upload(self, array: np.ndarray) -> Buffer:
        """Return a buffer with a row-major copy of `array`, which the caller may change at once."""
        self._check_usable()
        self.check_size(array.shape, dtypes.canonical(array.dtype))
        data = _bytes_of(np.ascontiguousarray(array))
        with self._lock:
            try:
                buffer = self._write(data)
            except DriverError as error:
                buffer = self._retry(error, data.size, lambda: self._write(data))
            if self.timeline.is_due:
                self._submit(wait=False)
            return buffer

    def overwrite(self, buffers: Sequence[Buffer], arrays: Sequence[np.ndarray]) -> None:
        """Fill a plan's own buffers, after all that was enqueued. Call this under `running`."""
        after = self.timeline.event_after(self.timeline.clock)
        for buffer, array in zip(buffers, arrays, strict=True):
            if array.size:
                self.driver.write(buffer.handle, _bytes_of(np.ascontiguousarray(array)), after)
                self.timeline.note_copy(0 if after is None else array.nbytes)

    def fetch(self, buffers: Sequence[Buffer], types: Sequence[Type]) -> list[np.ndarray]:
        """Download several buffers with one wait. Call this under `running`."""
        arrays = [np.empty(shape, dtypes.NUMPY[dtype]) for shape, dtype in types]
        for buffer, array in zip(buffers, arrays, strict=True):
            if array.size:
                self.driver.start_read(buffer.handle, _bytes_of(array))
                self.timeline.note_copy(0)
        self.timeline.drain()
        return arrays

    def download(self, buffer: Buffer, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Return a new array with the start of `buffer`, once all that was enqueued has run."""
        self._check_usable()
        array = np.empty(shape, dtype)
        if array.nbytes > buffer.nbytes:
            raise ValueError(f"A buffer of {buffer.nbytes} bytes does not hold {dtype} of shape {shape}.")
        if array.size:  # Without the lock, so that other threads go on enqueueing while this one waits.
            data, now = _bytes_of(array), self.timeline.clock
            self.timeline.count_wait(now)
            try:
                self.driver.activate()
                self.driver.read(buffer.handle, data)
            except DriverError as error:
                self._retry(error, data.size, lambda: self.driver.read(buffer.handle, data))
            self.timeline.reached(now)
        return array

    def relieve(self) -> None:
        """Give the driver back all the memory that can be spared."""
        with self._lock:
            gc.collect()
            self.synchronize()
            self.pool.collect()
            self.pool.trim(0)

    def _write(self, data: np.ndarray) -> Buffer:
        self.driver.activate()
        buffer, busy_until = self.pool.take(data.size, coldest=True)
        if data.size:
            after = self.timeline.event_after(busy_until)
            self.driver.write(buffer.handle, data, after)
            self.timeline.note_copy(0 if after is None else data.size)
        return buffer

    def _collect(self) -> None:
        with self._lock:
            if not self._unusable:
                self.driver.activate()
                self.pool.collect()

    # Launches.

    def build(self, kernels: Iterable[Kernel]) -> None:
        """Make the kernels ready: from memory, from the disk cache, or compiled together."""
        self._check_usable()
        try:
            self.library.build(kernels)
        except AllocationFailed as error:
            raise self.out_of_memory("a program", error) from None
        except DriverError as error:
            raise self.lose(error) from None

    def prepare(self, kernel: Kernel, items: int, work: int, origin: str) -> Launcher:
        """Pass a kernel through the launch gate. `work` estimates its operations, for watchdogs."""
        self.build([kernel])
        with self._lock:
            try:
                self.driver.activate()
                entry = self.driver.entry(self.library.module(kernel), kernel)
                launcher = Launcher(self, entry, kernel, int(items), int(work), origin)
            except AllocationFailed as error:
                raise self.out_of_memory(f"kernel {kernel.name}", error) from None
            except DriverError as error:
                raise self.lose(error) from None
            self._launchers.add(launcher)
            return launcher

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the device for a series of launches (reentrant), and flush them at the end."""
        with self._lock:
            self._check_usable()
            if self._is_running:
                yield
                return
            try:
                self._is_running = True
                self.timeline.batch_commands = 1 if settings.sync() else BATCH_COMMANDS
                self.driver.activate()
                self.pool.collect()
                yield
                self.submit()
                self.pool.age()
            except DriverError as error:
                raise self.lose(error) from None
            except KeyboardInterrupt:
                self.timeline.note_copy(0)  # In case it came between a launch and the note of it.
                raise
            finally:
                self._is_running = False

    def submit(self) -> None:
        """Start what has been enqueued."""
        self._submit(wait=settings.sync())

    def is_busy(self) -> bool:
        """Say whether a launch has yet to end. Call this under `running`."""
        return self.timeline.event_after(self.timeline.last_launch) is not None

    def synchronize(self) -> None:
        with self._lock:
            self._submit(wait=True)

    def _submit(self, wait: bool) -> None:
        self._check_usable()
        try:
            if wait:
                self.driver.activate()
                self.timeline.drain()
            else:
                self.timeline.submit()
        except DriverError as error:
            raise self.lose(error) from None

    def working_group(self, kernel: Kernel) -> int:
        return self._working_groups.get(kernel.name, kernel.group)

    def remember_group(self, kernel: Kernel, group: int) -> int:
        self._working_groups[kernel.name] = group
        return group

    def lower_profile(self, max_group: int) -> None:
        """Have later kernels generated for smaller groups; where tiles cannot be filled, for no tiles."""
        profile = dataclasses.replace(self.profile, max_group=min(max_group, self.profile.max_group))
        if profile.family == "desktop" and max_group < DESKTOP_GROUP:
            profile = dataclasses.replace(profile, family="mobile", vector_width=4, local_bytes=0)
        self.profile = profile

    # Faults.

    def out_of_memory(self, wanted: str, error: DriverError) -> OutOfMemoryError:
        used, total = self.pool.live_bytes, self.profile.memory_bytes
        return OutOfMemoryError(
            f"{self} is out of memory ({error}). Wanted: {wanted}. Free: at most {in_bytes(total - used)}, "
            f"with {in_bytes(used)} in use by this process. Lower the batch size, or use a smaller model."
        )

    def lose(self, error: DriverError, launching: str = "") -> DeviceLostError:
        """Give the device up after a fault. Only the first error tells the whole story."""
        if self._unusable:
            return DeviceLostError(f"{self} {self._unusable}")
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
        return DeviceLostError(
            f"{self} failed and is lost to this process: {error}. {suspects} Restart the process to go on."
        )

    def _too_large(self, what: str, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{what} needs {in_bytes(nbytes)} of memory, but the largest allocation on {self} is limited to "
            f"{in_bytes(self.profile.max_buffer_bytes)}. Lower the batch size, or split the tensor."
        )

    def _retry(self, error: DriverError, nbytes: int, call: Callable[[], T]) -> T:
        if isinstance(error, AllocationFailed):
            try:
                self.relieve()
                return call()
            except AllocationFailed as again:
                raise self.out_of_memory(in_bytes(nbytes), again) from None
            except DriverError as again:
                error = again
        raise self.lose(error) from None

    def _check_usable(self) -> None:
        if self._unusable:
            raise DeviceLostError(f"{self} {self._unusable}")

    def _abandon(self, reason: str) -> None:
        """Never release the driver's objects: each release could hang, or print a warning of its own."""
        if not self._unusable:
            self._unusable = reason
            kept: Any = [self, *self._launchers]
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
            self.driver.close(usable=False)

    def _forked(self) -> None:
        self._lock = threading.RLock()  # Its owner may be a thread that the fork left behind.
        self._abandon(AFTER_FORK)

    def _close(self) -> None:
        if not self._unusable:
            with suppress(DriverError):
                self.driver.close(usable=True)
                return
            self._abandon("was lost as the process ended.")


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
