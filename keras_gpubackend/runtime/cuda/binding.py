"""What the runtime asks of a Python binding of CUDA's driver API.

A binding is a module with `cards() -> list[Card]`; an `ImportError` says that it is missing or does not suit
the driver. Each method but `replay` is one call of the driver, and raises the errors of
`runtime.driver`. All work names its stream.
"""

import ctypes
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gpubackend.runtime.driver import LaunchCall, Replay

LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
NON_BLOCKING = 1  # A stream that other libraries' work on the default stream does not hold up.
DISABLE_TIMING = 2  # The cheapest kind of event.


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


def driver_version() -> tuple[int, int]:
    """Return the newest CUDA that the driver supports, by ctypes, since it decides the binding."""
    version = ctypes.c_int()
    library().cuDriverGetVersion(ctypes.byref(version))
    return divmod(version.value // 10, 100)


class Card(ABC):
    """One card. The methods below `activate` need that call first, in each thread. Waits release the GIL.

    Streams, events and pinned memory last as long as the process. Device memory is its address.
    """

    name: str
    memory_bytes: int
    has_graphs = False

    @abstractmethod
    def attribute(self, name: str) -> int:
        """Return CU_DEVICE_ATTRIBUTE_`name`."""

    @abstractmethod
    def open(self) -> None:
        """Retain the primary context, which is the one that other libraries in this process share."""

    def close(self) -> None:  # noqa: B027 - Only PyCUDA has state of its own.
        """Let the process end quietly, without waiting or raising."""

    @abstractmethod
    def activate(self) -> None:
        """Make the context current in this thread. If that fails, so does the next call, with the reason."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def free(self, memory: int) -> None: ...

    @abstractmethod
    def pinned(self, nbytes: int) -> np.ndarray: ...

    @abstractmethod
    def upload(self, memory: int, data: np.ndarray, stream: Any) -> None: ...

    @abstractmethod
    def download(self, memory: int, data: np.ndarray, stream: Any) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: Any) -> None: ...

    @abstractmethod
    def stream(self) -> Any: ...

    @abstractmethod
    def synchronize(self, stream: Any) -> None: ...

    @abstractmethod
    def event(self) -> Any: ...

    @abstractmethod
    def record(self, event: Any, stream: Any) -> None: ...

    @abstractmethod
    def wait_in_stream(self, event: Any, stream: Any) -> None:
        """Make the stream's later work wait for the event. The host does not."""

    @abstractmethod
    def is_done(self, event: Any) -> bool: ...

    @abstractmethod
    def wait(self, event: Any) -> None: ...

    @abstractmethod
    def load(self, image: bytes) -> Any:
        """Return the module of a cubin, or of PTX that ends in a zero."""

    @abstractmethod
    def unload(self, module: Any) -> None: ...

    @abstractmethod
    def function(self, module: Any, name: str, arguments: bytearray, shared_bytes: int) -> tuple[Any, int]:
        """Return a kernel and its largest block.

        Each launch passes the latest contents of `arguments`, and `shared_bytes` of dynamic shared memory.
        """

    @abstractmethod
    def launch(self, function: Any, groups: int, group: int, stream: Any) -> None: ...

    @abstractmethod
    def replay(self, launches: Sequence[LaunchCall], stream: Any) -> Replay:
        """See `Driver.replay`. The entries are `CudaEntry` objects."""
