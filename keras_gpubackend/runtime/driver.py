"""The thin layer that OpenCL and CUDA each implement. Pools, caches, checks and messages lie above it.

An API is a module with `discover() -> list[Driver]`, in the order of its labels, which raises `Unavailable`
if it has no device. Memory, modules and events are the API's own objects. Every method raises only the
errors of this module. A work-group is what CUDA calls a block, and a work-item is a thread.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.target.kernel import Kernel
from keras_gpubackend.target.profile import DeviceProfile


class DriverError(Exception):
    """A call failed. Unless it is one of the subclasses, the device counts as lost."""


class Unavailable(DriverError):
    """An API or a device cannot be used on this machine. The message gives the remedy."""


class HalfInstalled(Unavailable):
    """An API is partly installed, so a user who did not choose a device is told why it was skipped."""


class AllocationFailed(DriverError):
    """No memory is left. Drivers that allocate lazily say so at a write or a launch."""


class LaunchRefused(DriverError):
    """Nothing was enqueued, because the work-group needs more than the device has."""


class BuildFailed(DriverError):
    """The message is the compiler's log."""


class Entry(ABC):
    """The driver's kernel object. It keeps its arguments from launch to launch.

    Every kernel's arguments 0 and 1 are `first` and `end`, the range of its work-items. These are the hottest
    calls, so an implementation may replace them with the API's bound methods.
    """

    max_group: int  # This kernel's own limit, which may be below the device's.

    @abstractmethod
    def set_memory(self, index: int, memory: Any, /) -> None:
        """Set a pointer. The memory is not kept alive."""

    @abstractmethod
    def set_scalar(self, index: int, data: bytes, /) -> None:
        """Set a scalar from its four bytes."""

    @abstractmethod
    def launch(self, groups: int, group: int) -> None:
        """Enqueue `groups` work-groups of `group` work-items each, with the current arguments."""


class LaunchCall(NamedTuple):
    """A launch that takes one call of the driver, because it is not split into chunks."""

    entry: Any
    groups: int
    group: int


# A function that enqueues launches in order until one fails. It returns their count, and the error, if any.
Replay = Callable[[], tuple[int, DriverError | None]]


class Driver(ABC):
    """One device. Until `open` it has only been queried.

    Calls come from any thread, after `activate` there. `build`, `load`, `read` and `wait` may overlap with
    each other and with the rest, and should release the GIL; the rest come one at a time.
    """

    profile: DeviceProfile
    version: str  # Of the driver and its compiler. A compiled image depends only on this and the profile.
    is_gpu: bool = True
    platform_number: int = 0  # Among those of its API. Several platforms may list one card.
    is_third_party: bool = False  # It is not the GPU maker's own driver, as Mesa is not.
    pci_address: tuple[int, int, int] | None = None  # Its domain, bus and device, if the driver tells.
    max_groups: int = 2**31 - 1  # In one launch.
    stack_bytes: int = 0  # Of the CPU thread that runs a work-group. A GPU's driver checks the stack itself.
    has_watchdog: bool = False  # Long launches are killed, so they are split into chunks.
    overlaps_writes: bool = False  # Writes have a queue of their own, which runs beside the kernels.
    has_graphs: bool = False  # A replay is one command, however many launches it holds.
    build_threads: int = 1  # How many calls of `build` are worth running in parallel.
    doubts: tuple[str, ...] = ()  # The queries that failed or gave absurd values, so that defaults are used.

    @abstractmethod
    def open(self) -> None:
        """Make the context and the queue, or raise `Unavailable`."""

    def activate(self) -> None:  # noqa: B027 - OpenCL has no current context.
        """Make the device current in this thread."""

    @abstractmethod
    def close(self, usable: bool) -> None:
        """Let the process end quietly. If not `usable` (lost, or after a fork), nothing may wait or warn."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Return `nbytes` of memory; at least one."""

    @abstractmethod
    def free(self, memory: Any) -> None:
        """Give memory back, once the enqueued work is done with it."""

    @abstractmethod
    def write(self, memory: Any, data: np.ndarray, after: Any | None) -> None:
        """Copy `data` (flat uint8, not empty) for later launches to read, without waiting for earlier ones.

        The caller may change `data` at once. Earlier launches may use the memory until the event `after`;
        if that is None, none does.
        """

    @abstractmethod
    def read(self, memory: Any, data: np.ndarray) -> None:
        """Wait for all enqueued work, then fill `data` (flat uint8, not empty)."""

    def start_read(self, memory: Any, data: np.ndarray) -> None:
        """As `read`, but `data` need not be filled until the event of the next `mark` completes."""
        self.read(memory, data)

    @abstractmethod
    def copy(self, destination: Any, source: Any, nbytes: int) -> None:
        """Enqueue a copy within the device, in order with the launches."""

    @abstractmethod
    def mark(self) -> Any:
        """Submit all enqueued work, and return an event for its end."""

    @abstractmethod
    def is_done(self, event: Any) -> bool:
        """Say whether the event has completed; raise if the work before it failed."""

    @abstractmethod
    def wait(self, event: Any) -> None:
        """Block until the event has completed; raise if the work before it failed."""

    def prebuild(self, programs: Sequence[Sequence[Kernel]]) -> Generator[str, None, None]:
        """Have other processes compile these ahead of `build`, and yield each finished kernel's name."""
        yield from ()

    @abstractmethod
    def build(self, source: str) -> tuple[Any, bytes]:
        """Compile a program. Return its module, and the image from which `load` gets it again fastest."""

    @abstractmethod
    def load(self, image: bytes) -> Any:
        """Return the module of a cached image, or raise `BuildFailed`."""

    @abstractmethod
    def entry(self, module: Any, kernel: Kernel) -> Entry:
        """Return a new entry for a kernel, which keeps the module alive; or raise `BuildFailed`."""

    @abstractmethod
    def replay(self, launches: Sequence[LaunchCall]) -> Replay:
        """Return a function that enqueues these with their latest arguments, with no Python per launch."""
