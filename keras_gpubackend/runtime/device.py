"""What every device offers to the layers above, whichever API drives it: memory and kernels."""

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.ir import Shape, Type, dtypes
from keras_gpubackend.process import deferring_handlers
from keras_gpubackend.runtime.build.library import Library
from keras_gpubackend.runtime.driver import Driver, DriverError
from keras_gpubackend.runtime.launch.command_queue import CommandQueue
from keras_gpubackend.runtime.launch.gate import BoundKernel, Gate
from keras_gpubackend.runtime.memory.pool import Block, Buffer
from keras_gpubackend.runtime.memory.scratch import Scratch
from keras_gpubackend.runtime.timeline import COPY
from keras_gpubackend.target.kernel import Kernel
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.target.sizes import check_size, too_large

WAIT_FOR_UPLOAD_BYTES = 2**21  # On a CPU, staging more than this takes cores from the kernels, so we wait.


class Device:
    """An open device, such as "opencl:0". A `profile` with lower limits imitates another device."""

    def __init__(self, label: str, driver: Driver, profile: DeviceProfile | None = None) -> None:
        self.label, self.driver, profile = label, driver, profile or driver.profile
        self.queue = queue = CommandQueue(f"{label} ({profile.name})", driver, profile)
        self.timeline, self.pool = queue.timeline, queue.pool
        self.running, self.submit, self.is_busy = queue.running, queue.submit, queue.is_busy
        self.synchronize = queue.synchronize
        self.gate = Gate(queue, profile)
        self.library = Library(driver, queue.name)
        self._scratch = Scratch(queue.pool)
        # Each `Replayer` that is replaying on this device, with its number of launches.
        self.replayed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        queue.owners.add(self)

    def __str__(self) -> str:
        return self.queue.name

    @property
    def profile(self) -> DeviceProfile:
        return self.gate.profile

    @profile.setter
    def profile(self, profile: DeviceProfile) -> None:
        self.gate.profile = profile

    def check_size(self, shape: Shape, dtype: str) -> None:
        check_size(self.profile, shape, dtype)

    def allocate(self, nbytes: int) -> Buffer:
        nbytes = int(nbytes)
        if self.queue.unusable or nbytes > self.profile.max_buffer_bytes:
            self.queue.check()
            raise too_large(self.profile, "A buffer", nbytes)
        with self.queue.lock:
            try:
                return self.pool.take(nbytes)
            except DriverError as error:
                return self.queue.retry(error, nbytes, lambda: self.pool.take(nbytes))

    def allocate_again(self, sizes: Sequence[int], blocks: Sequence[Block]) -> list[Buffer]:
        """Return buffers that reuse `blocks`, or new ones where those are busy. Call this under `running`."""
        found = list(map(self.pool.take_again, blocks))
        return [buffer or self.allocate(size) for size, buffer in itertools.zip_longest(sizes, found)]

    def scratch(self, sizes: Sequence[int]) -> list[Buffer]:
        """Return distinct buffers of at least `sizes`. All plans share them, so use them under `running`."""
        if self.profile.exact_buffers:
            return [self.allocate(size) for size in sizes]
        with self.queue.lock, self.queue.translating("scratch memory"):
            with suppress(OutOfMemoryError):
                return self._scratch.lend(sizes, self.allocate)
            # The failure has made the other plans drop their scratch, but the attempt itself still held it.
            return self._scratch.lend(sizes, self.allocate)

    def upload(self, array: np.ndarray, is_batch: bool = False) -> Buffer:
        """Return a buffer with a row-major copy of `array`, which the caller may change at once.

        `is_batch` says that one step reads the array, and that more arrays of its size will follow.
        """
        self.queue.check()
        self.check_size(array.shape, dtypes.canonical(array.dtype))
        data = _bytes_of(np.ascontiguousarray(array))
        with deferring_handlers(), self.queue.lock:
            try:
                buffer = self._write(data, is_batch)
            except DriverError as error:
                buffer = self.queue.retry(error, data.size, lambda: self._write(data, is_batch))
            if self.timeline.is_due:
                self.submit(wait=False)
            return buffer

    def copy(self, buffer: Buffer) -> Buffer:
        """Return a new buffer with the contents of `buffer`. Call this under `running`."""
        result = self.allocate(nbytes := buffer.nbytes)
        enqueue = functools.partial(self.driver.copy, result.handle, buffer.handle, nbytes)
        try:
            enqueue()
        except DriverError as error:
            self.queue.retry(error, nbytes, enqueue)
        self.timeline.note_launches([COPY])  # As after a launch, an upload must wait before it reuses either.
        return result

    def overwrite(self, buffers: Sequence[Buffer], arrays: Sequence[np.ndarray]) -> None:
        """Fill a plan's own buffers, after all enqueued work. Call this under `running`."""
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
        """Return a new array with the start of `buffer`, once all enqueued work has run."""
        self.queue.check()
        if self.queue.is_writing_in_place or self.queue.unfinished:
            with self.running():  # The buffer may be in the middle of an update. This waits for the rest.
                pass
        array = np.empty(shape, dtype)
        if array.nbytes > buffer.nbytes:
            raise ValueError(f"A buffer of {buffer.nbytes} bytes does not hold {dtype} of shape {shape}.")
        if array.size:  # This takes no lock, so that other threads can enqueue while this one waits.
            data, now = _bytes_of(array), self.timeline.clock
            self.timeline.count_wait(now)
            with deferring_handlers():
                try:
                    self.driver.activate()
                    self.driver.read(buffer.handle, data)
                except DriverError as error:
                    self.queue.retry(error, data.size, lambda: self.driver.read(buffer.handle, data))
            self.timeline.reached(now)
        return array

    def _write(self, data: np.ndarray, is_batch: bool) -> Buffer:
        self.driver.activate()
        buffer, busy_until = self.pool.take_for_upload(data.size, is_batch)
        if data.size:
            after = self.timeline.event_after(busy_until)
            if after is not None and self.profile.family == "cpu" and data.size >= WAIT_FOR_UPLOAD_BYTES:
                self.timeline.wait_until(busy_until)
                after = None
            self.driver.write(buffer.handle, data, after)
            self.timeline.note_copy(0 if after is None else data.size)
        return buffer

    def seconds(self, enqueue: Callable[[], object]) -> float:
        """Return the time that `enqueue` and its launches take on an idle device."""
        self.synchronize()
        start = time.perf_counter()
        enqueue()
        self.synchronize()
        return time.perf_counter() - start

    def build(self, kernels: Iterable[Kernel]) -> None:
        """Make the kernels ready: from memory, from the disk cache, or compiled together."""
        with self.queue.translating("a program"):
            self.library.build(kernels)

    def prepare(self, kernel: Kernel, items: int, work: int, origin: str) -> BoundKernel:
        """Bind a kernel to `items` work-items. `work` estimates its operations, to stay within a watchdog."""
        self.build([kernel])
        with self.queue.lock, self.queue.translating(f"kernel {kernel.name}"):
            self.driver.activate()
            return BoundKernel(self.gate, self.library.entry(kernel), kernel, int(items), int(work), origin)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
