"""What the process has done, as `keras_gpubackend.stats()` reports it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Counters:
    kernels_compiled: int = 0  # Cache hits are not counted.
    launches: int = 0
    host_ops: int = 0
    syncs: int = 0  # Waits for launches that nobody had waited for.
    allocations: int = 0  # Calls to the driver's allocator.
    device_bytes: int = 0  # In buffers that are in use. It lags behind their release, until a `snapshot`.
    peak_device_bytes: int = 0


counters = Counters()
collectors: list[Callable[[], None]] = []  # Each takes back one device's released buffers.


def snapshot() -> dict[str, int]:
    for collect in collectors:
        collect()
    return dict(vars(counters))
