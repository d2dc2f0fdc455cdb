"""What the process has done, as `keras_gpubackend.stats()` reports it."""

from dataclasses import dataclass


@dataclass
class Counters:
    kernels_compiled: int = 0  # Cache hits are not counted.
    launches: int = 0
    host_ops: int = 0
    syncs: int = 0
    allocations: int = 0  # Calls to the driver's allocator.
    device_bytes: int = 0
    peak_device_bytes: int = 0


counters = Counters()
