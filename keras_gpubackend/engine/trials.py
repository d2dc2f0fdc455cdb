"""Timing a candidate kernel against the one in use, on random data, for `tune` and for the autotuner."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.ir import Value, dtypes
from keras_gpubackend.runtime import host
from keras_gpubackend.runtime.build import progress
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.target.executable import Executable

# Noise only adds time. So the two take turns, and a candidate must twice beat the other's best time.
MARGIN = 0.97
LEAST_ROUNDS, ROUNDS = 3, 7
CLOSE_RATIOS = 0.7, 1.2  # Timing goes on past LEAST_ROUNDS only if the ratio of the times is in this range.
ROUND_SECONDS, MOST_REPEATS = 0.004, 64  # A short kernel is launched many times in a row.
PERIOD = 65_521  # Of the random data. It is a prime, so no two rows or columns are alike.

_seeds = itertools.count()


class Outcome(NamedTuple):
    seconds: float  # Of the kernel in use.
    candidate_seconds: float
    is_faster: bool
    differs: bool  # Only the results of a faster one are compared.

    @property
    def has_won(self) -> bool:
        return self.is_faster and not self.differs


def trial(
    device: Device,
    in_use: Executable,
    candidate: Executable,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    exact: bool = False,
) -> Outcome:
    """Time both, and compare their results bit for bit. With `exact`, the data make every sum exact.

    A candidate that does not build or fit raises, and leaves the device as it was.
    """
    with device.running(), _without_side_effects(device):
        needed = sum(int(x.nbytes) for x in (*inputs, *outputs, *outputs))
        if 2 * needed > min(device.pool.capacity - device.pool.live_bytes, host.spare_bytes()):
            raise OutOfMemoryError(f"A trial would take more than half of the memory that {device} has left.")
        # The data are new and the candidate goes first, so stale memory cannot hold the right results.
        rng = np.random.default_rng(next(_seeds))
        buffers = [device.upload(_random_data(rng, x, exact)) for x in inputs]
        new, old = (LoadedExecutable(x, device, resident=False) for x in (candidate, in_use))
        results = new.run(buffers)
        seconds, candidate_seconds = _time_both(old, new, buffers)
        is_faster = candidate_seconds < MARGIN * seconds
        differs = is_faster and not all(
            np.array_equal(_bytes(device, x, ours), _bytes(device, x, theirs))
            for x, ours, theirs in zip(outputs, results, old.run(buffers))
        )
    return Outcome(seconds, candidate_seconds, is_faster, differs)


@contextmanager
def _without_side_effects(device: Device) -> Iterator[None]:
    """A candidate that is refused lowers the profile, which would change the bits of later programs."""
    profile, counts = device.profile, (counters.launches, counters.syncs)
    token = progress.is_quiet.set(True)
    try:
        yield
    finally:
        progress.is_quiet.reset(token)
        device.profile, (counters.launches, counters.syncs) = profile, counts


def _random_data(rng: np.random.Generator, x: Value, exact: bool) -> np.ndarray:
    """Inexact floats are small and positive, so that fused roots give no NaN and few activations saturate."""
    low, high = (-1, 2) if exact else (0, 2 if x.dtype == "bool" else 128)  # Integers may be indices.
    is_inexact = x.dtype in dtypes.FLOATS and not exact
    values = rng.random(PERIOD, "float32") / 8 if is_inexact else rng.integers(low, high, PERIOD, "int8")
    return np.resize(values.astype(dtypes.NUMPY[x.dtype]), int(x.size))


def _bytes(device: Device, x: Value, buffer: Buffer) -> np.ndarray:
    return device.download(buffer, (int(x.nbytes),), dtypes.NUMPY["uint8"])


def _time_both(old: LoadedExecutable, new: LoadedExecutable, buffers: list[Buffer]) -> tuple[float, float]:
    """Return the best time of `old`, and the second best of `new`."""
    old.run(buffers)
    repeats = min(int(ROUND_SECONDS / seconds_of(old, buffers)) + 1, MOST_REPEATS)
    if repeats > 1:
        old, new = (_repeated(x, repeats, buffers) for x in (old, new))
    olds, news = list[float](), list[float]()
    for count in range(1, ROUNDS + 1):
        bisect.insort(olds, seconds_of(old, buffers) / repeats)
        bisect.insort(news, seconds_of(new, buffers) / repeats)
        if count >= LEAST_ROUNDS and (
            news[1] < CLOSE_RATIOS[0] * olds[0] or news[0] > CLOSE_RATIOS[1] * olds[0]
        ):
            break
    return olds[0], news[1]


def _repeated(once: LoadedExecutable, repeats: int, buffers: list[Buffer]) -> LoadedExecutable:
    """As in a step, the launches reach the driver in one call. Otherwise host overhead would dominate."""
    main = dataclasses.replace(once.executable.main, steps=once.executable.main.steps * repeats)
    loaded = LoadedExecutable(once.executable._replace(main=main), once.device, resident=False, replays=True)
    loaded.run(buffers)
    return loaded


def seconds_of(loaded: LoadedExecutable, buffers: list[Buffer]) -> float:
    return loaded.device.seconds(lambda: loaded.run(buffers))
