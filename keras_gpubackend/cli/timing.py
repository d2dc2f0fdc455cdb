"""Timing work on a device."""

import time
from collections.abc import Callable

from keras_gpubackend.runtime.device import Device


def seconds_for(work: Callable[[], object], device: Device, least: float = 0.06) -> float:
    """Return the time per call after a warm-up: the best of three rounds that last `least` in total."""

    def each(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        device.synchronize()
        return (time.perf_counter() - start) / calls

    each(1)
    calls = int(least / 3 / each(1)) + 1
    return min(each(calls) for _ in range(3))
