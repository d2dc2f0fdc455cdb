"""What every device offers to the layers above."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from keras_gpubackend.ir import Shape
from keras_gpubackend.runtime.kernel import Kernel
from keras_gpubackend.runtime.profile import DeviceProfile


class ProfileChanged(Exception):
    """A cooperative kernel was refused and the device has lowered its profile: compile again."""


class Buffer:
    """Device memory. It returns to the device's pool when the last reference to it goes."""

    nbytes: int  # At least what was asked for.
    handle: Any  # The driver's object.


class Launcher:
    """A kernel with its range, which keeps its arguments from one launch to the next."""

    def set(self, position: int, value: Any) -> None:
        """Set the argument at `position` of `Kernel.parameters`: a Buffer (not kept alive) or a number."""
        raise NotImplementedError

    def launch(self) -> None:
        """Enqueue the kernel. All work on a device runs in the order in which it was enqueued."""
        raise NotImplementedError


class Device:
    label: str  # Such as "opencl:0".
    profile: DeviceProfile

    def running(self) -> AbstractContextManager[None]:
        """Hold the device for a series of launches (reentrant), and flush them at the end."""
        raise NotImplementedError

    def check_size(self, shape: Shape, dtype: str) -> None:
        """Refuse a tensor beyond the largest allocation, or beyond the kernels' int32 indices."""
        raise NotImplementedError

    def allocate(self, nbytes: int) -> Buffer:
        raise NotImplementedError

    def upload(self, array: np.ndarray) -> Buffer:
        """Return a buffer with a row-major copy of `array`, which the caller may change at once."""
        raise NotImplementedError

    def download(self, buffer: Buffer, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Return a new array with the start of `buffer`, once all that was enqueued has run."""
        raise NotImplementedError

    def synchronize(self) -> None:
        raise NotImplementedError

    def build(self, kernels: Iterable[Kernel]) -> None:
        """Make the kernels ready: from memory, from the disk cache, or compiled together."""
        raise NotImplementedError

    def prepare(self, kernel: Kernel, items: int, work: int, origin: str) -> Launcher:
        """Pass a built kernel through the launch gate. `work` estimates its operations, for watchdogs."""
        raise NotImplementedError
