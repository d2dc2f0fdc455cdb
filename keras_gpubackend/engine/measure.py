"""Measuring a device's arithmetic rate, bandwidth and launch overhead. The kernel cache stores them."""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress

from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.errors import BuildError, OutOfMemoryError
from keras_gpubackend.runtime.build.cache import digest
from keras_gpubackend.runtime.device import BoundKernel, Device
from keras_gpubackend.runtime.launch.sequence import in_sequences
from keras_gpubackend.target import Target
from keras_gpubackend.target.kernel import MAX_INDEX, Kernel
from keras_gpubackend.target.profile import Rates

# A timed launch grows until it takes this long: far above a launch's latency, and far below any watchdog.
LAUNCH_SECONDS = 0.01
MOST_GROWTH = 8  # From one size to the next.
REPEATS = 3
ROUNDS, UNROLLED = 32, 16  # A work-item runs ROUNDS of UNROLLED multiply-adds on each of its accumulators.
SIMULATED_BYTES = 2**12
WORD_BYTES = 16  # A work-item reads and writes a uint4.
EMPTY_LAUNCHES = 128


def add_rates_to_profile(device: Device) -> None:
    """Give the measured rates to the profile of a GPU with a watchdog. No other device needs them to run."""
    if device.profile.measured or not device.driver.has_watchdog or device.profile.exact_buffers:
        return
    try:
        measured = rates(device)
    except (BuildError, OutOfMemoryError):  # The step may still run. The next process tries again.
        measured = device.profile.peak
    device.profile = dataclasses.replace(device.profile, measured=measured)


def rates(device: Device, again: bool = False) -> Rates:
    """Return the real device's rates, even if it imitates another. They are cached, unless `again`."""
    cache, key = device.library.cache, "rates_" + digest(device.profile.name.encode())
    if not again and (found := cache.find(key)):
        with suppress(ValueError, TypeError):
            return Rates(**json.loads(found[1]))
    with device.running():
        measured = _measure(device)
        device.pool.collect()
        device.pool.trim(0)  # Free the large buffer of the bandwidth test.
    cache.store([key], json.dumps(dataclasses.asdict(measured)).encode())
    return measured


def _measure(device: Device) -> Rates:
    profile = device.driver.profile
    target, room = target_for(profile), (device.pool.capacity - device.pool.live_bytes) // 8
    size = min(target.policy.beyond_cache_bytes, device.profile.max_buffer_bytes, room)
    size = SIMULATED_BYTES if profile.exact_buffers else max(size, SIMULATED_BYTES)
    words = 1 << (size // WORD_BYTES).bit_length() - 1
    arithmetic, sweep = _arithmetic_kernel(target), _sweep_kernel(target)
    device.build([arithmetic, sweep])
    buffer = device.allocate(words * WORD_BYTES)

    def bind(kernel: Kernel, items: int) -> BoundKernel:
        bound = device.prepare(kernel, items, 0, "measuring the device")  # With zero work it is never split.
        for position, value in enumerate((buffer, words - 1, ROUNDS, 0.5)):
            bound.set(position, value)
        return bound

    def seconds(kernel: Kernel) -> Callable[[int], float]:
        return lambda items: device.seconds(bind(kernel, items).launch)

    item_flops = 2 * ROUNDS * UNROLLED * target.policy.accumulators * profile.vector_width
    flops = item_flops * _items_per_second(seconds(arithmetic), 1)
    bandwidth = 2 * WORD_BYTES * _items_per_second(seconds(sweep), words)
    # The empty launches are replayed, as those of a step are.
    empty = list(in_sequences([bind(sweep, 1) for _ in range(EMPTY_LAUNCHES)], device.queue))

    def launch_empty() -> None:
        for each in empty:
            each.launch()

    best = min(device.seconds(launch_empty) for _ in range(REPEATS))
    return Rates(flops, bandwidth, best / EMPTY_LAUNCHES)


def _items_per_second(seconds: Callable[[int], float], items: int) -> float:
    """Grow a launch from `items` until it is long enough to time, and return its best rate."""
    seconds(items)  # At the first launch a driver may finish compiling, and map the buffer.
    while True:
        taken = seconds(items)
        if taken >= LAUNCH_SECONDS:  # Unless something else held it up.
            taken = min(taken, *(seconds(items) for _ in range(REPEATS - 1)))
        if taken >= LAUNCH_SECONDS or 2 * items > MAX_INDEX // 2:
            return items / taken
        growth = min(max(1.25 * LAUNCH_SECONDS / taken, 1.5), MOST_GROWTH)
        items = min(int(items * growth) + 1, MAX_INDEX // 2)


def _arithmetic_kernel(target: Target) -> Kernel:
    """Chains of multiply-adds in which every lane differs, so that a compiler can leave none out."""
    width, sums = target.profile.vector_width, [f"s{n}" for n in range(target.policy.accumulators)]
    kind = f"float{width}" if width > 1 else "float"
    lanes = ", ".join(f"c * (i + {lane})" for lane in range(width))
    total = " + ".join(f"total.s{lane:x}" for lane in range(width)) if width > 1 else "total"
    lines = [
        f"{kind} start = ({kind})({lanes});",
        *(f"{kind} {name} = start + {n}.0f;" for n, name in enumerate(sums)),
        "for (int r = 0; r < rounds; r++) {",
        *[" ".join(f"{name} = {name} * c + c;" for name in sums)] * UNROLLED,
        "}",
        f"{kind} total = {' + '.join(sums)};",
        f"data[i & mask] = {total};",
    ]
    return _kernel(target, "arithmetic", "float", lines, target.group)


def _sweep_kernel(target: Target) -> Kernel:
    """Read and write back each word of the buffer, wrapping at its end. The contents do not matter."""
    lines = ["uint4 v = data[i & mask];", "v.x += i; v.y += i; v.z += i; v.w += i;", "data[i & mask] = v;"]
    return _kernel(target, "sweep", "uint4", lines, min(target.profile.max_group, 256))


def _kernel(target: Target, kind: str, element: str, lines: list[str], group: int) -> Kernel:
    dialect = target.dialect
    header = f"(int first, int end, {dialect.global_memory}{element} *data, int mask, int rounds, float c) {{"
    text = "\n  ".join([header, f"int i = first + {dialect.global_id};", "if (i >= end) return;", *lines])
    name = f"measure_{kind}_{digest(text.encode())[:20]}"
    return Kernel(
        name, f"{dialect.kernel} {name}{text}\n}}", (), ("buffer", "int32", "int32", "float32"), group
    )
