"""What the process has done, as `keras_gpubackend.stats()` reports it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Counters:
    kernels_compiled: int = 0  # Cache hits are not counted.
    launches: int = 0
    host_ops: int = 0
    syncs: int = 0  # Waits for the device, not counting those with no new launch to wait for.
    allocations: int = 0  # Calls to the driver's allocator.
    device_bytes: int = (
        0  # Of the buffers in use. Released buffers may still count until the next `snapshot`.
    )
    peak_device_bytes: int = 0


counters = Counters()
collectors: list[Callable[[], None]] = []  # Each function reclaims one device's released buffers.


def snapshot() -> dict[str, int]:
    for collect in collectors:
        collect()
    return dict(vars(counters))
