"""Generates tokens by running a few small programs, the *stages*, on a KV cache that grows with the text.

With `cache` a list of buffers, `carries` the sampler's other loop variables, and `inputs` the token ids and
their padding mask, the stages are:

prefill  (cache, inputs, start) -> cache. It reads one chunk of the prompt.
begin    (cache, inputs) -> (cache, carries, status). It runs the sampler up to its loop.
decode   (cache, carries, inputs) -> (cache, carries, status). It is one iteration of that loop.
widen    cache -> cache of the next capacity.
resume   (carries of the previous capacity, inputs) -> carries.
end      (cache, carries, inputs) -> (token ids, padding mask).

A status is three integers: whether to go on, the next position, and the first row's latest token.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.ir import Type
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.run import Run

# Each capacity and each chunk size has programs of its own, so there are few of them.
CAPACITIES = tuple(32 * 4**n for n in range(12))
CHUNKS = (32, 128, 512)
FIRST_CAPACITY = 512  # A reply gets room for this many tokens at once, unless `max_length` is less.
LEAST_ROOM = 32  # The positions that are left for a reply, before the cache has to grow.
PREVIOUS = "previous"
STATUS = Type((3,), "int32")


class Stage(NamedTuple):
    name: str
    capacity: int
    chunk: int = 0


class Program(NamedTuple):
    """It serves one call of `generate`. `run` may overwrite the cache that it is given."""

    run: Callable[[list[Buffer]], list[Buffer]]
    results: Sequence[Type]


class Stages(abc.ABC):
    """The programs of one model and sampler, for one batch size and one set of stop tokens."""

    device: Device
    capacities: Sequence[int]
    stop_ids: Sequence[int] | None
    parts: int  # The buffers of the cache in the sampler's loop.
    reads_in_chunks = True  # If not, the whole prompt is one chunk.
    has_loop = True  # If not, `end` follows `prefill` and does all the sampling.
    is_incremental = True  # A token is final once it is sampled. That is not so in beam search.
    length: int | None = None  # Of the inputs that the sampler sees, if it is not the cache's capacity.

    @abc.abstractmethod
    def program(self, stage: Stage) -> Program: ...

    @abc.abstractmethod
    def cache_bytes(self, capacity: int) -> Sequence[int]: ...

    def version(self, stage: Stage) -> Any:
        """Return something that compares unequal once `stage` would compute other results."""
        return None

    def chunks(self, capacity: int) -> list[int]:
        sizes = CHUNKS if self.reads_in_chunks else [CHUNKS[0] << n for n in range(capacity.bit_length())]
        return sorted({min(n, capacity) for n in sizes})

    def first_capacity(self, prompt: int, max_length: int) -> int:
        least = min(max_length, max(FIRST_CAPACITY, prompt + LEAST_ROOM)) if self.has_loop else max_length
        return next(n for n in self.capacities if n >= least)


class Prefix(NamedTuple):
    """A cache that holds `tokens`, and is valid for as long as `stage` has that `version`."""

    tokens: list[int]
    cache: list[Buffer]
    capacity: int
    stage: Stage
    version: Any


def run_in_place(
    start: Callable[[list[Buffer]], Run], arguments: list[Buffer], weights: list[Buffer], device: Device
) -> list[Buffer]:
    """Run a program on a cache that nothing else holds. Call this under `device.running()`."""
    run = start(arguments + weights)
    # Layers that share their keys get one buffer from the stage before, but each updates its own.
    holders = Counter(map(id, arguments))
    donated = [x if holders[id(x)] == 1 else device.copy(x) for x in map(arguments.__getitem__, run.donated)]
    with device.queue.writing_in_place():
        results = run.results(donated)
        if donated:
            run.finish(())
    return results


class Generation:
    """One call of `generate`. `token_ids` and `padding_mask` are (batch, max_length).

    `prefixes` holds the cache of the previous call, if any. This call takes it, and leaves its own there.
    """

    def __init__(
        self,
        stages: Stages,
        token_ids: np.ndarray,
        padding_mask: np.ndarray,
        prefixes: dict[str, Prefix] | None = None,
    ) -> None:
        self._stages, self._device = stages, stages.device
        self._token_ids, self._mask = token_ids, padding_mask
        self._prefixes = prefixes if stages.is_incremental and stages.reads_in_chunks else None
        self._program = functools.cache(stages.program)
        self._max_length = token_ids.shape[1]
        self.prompt_length = int(np.flatnonzero(padding_mask.any(axis=0))[-1]) + 1
        self._capacity = stages.first_capacity(self.prompt_length, self._max_length)
        self._cache: list[Buffer] = []
        self._carries: list[Buffer] = []

    def tokens(self) -> Generator[int, None, None]:
        """Run the sampler's loop, and yield the first row's token after each iteration."""
        cached = self._take_prefix()
        stage = Stage("prefill", self._capacity, self._stages.chunks(self._capacity)[0])
        version = self._prefixes is not None and self._stages.version(stage)
        self._prefill(cached)
        self._inputs = self._uploaded(self._stages.length or self._capacity)
        if not self._stages.has_loop:
            return
        known = self._token_ids[0, : self.prompt_length].tolist()
        goes_on, position, _ = self._advance("begin", self._cache)
        with self._device.running():
            self._device.pool.shrink()  # An earlier call may have left a larger cache.
        try:
            while goes_on and position < self._max_length:
                if position == self._capacity:
                    self._widen()
                    self._inputs = self._uploaded(self._stages.length or self._capacity)
                    self._carries = self._run("resume", self._carries + self._inputs)
                goes_on, position, token = self._advance("decode", self._cache + self._carries)
                known[position - 1 : position] = [token]
                yield token
        except GeneratorExit:  # The caller has stopped between two iterations, so the cache is whole.
            pass
        if self._prefixes is not None:
            filled = max(self.prompt_length, position - 1)  # The latest token has not been read yet.
            self._prefixes[PREVIOUS] = Prefix(known[:filled], self._cache, self._capacity, stage, version)

    def result(self) -> list[np.ndarray]:
        """Return the token ids and their padding mask, once `tokens` has ended."""
        program = self._program(Stage("end", self._capacity))
        with self._device.running():
            results = program.run(self._cache + self._carries + self._inputs)
            token_ids, mask = (x[:, : self._max_length] for x in self._device.fetch(results, program.results))
        rest = self._token_ids[:, token_ids.shape[1] :]  # Every row has stopped before these positions.
        return [np.hstack([token_ids, rest]), np.pad(mask, [(0, 0), (0, rest.shape[1])])]

    def _take_prefix(self) -> int:
        """Start with the previous call's cache or an empty one. Returns how many tokens it already holds."""
        stages, wanted = self._stages, self._capacity
        if prefix := self._prefixes and self._prefixes.pop(PREVIOUS, None):  # No two calls may share it.
            pairs = zip(prefix.tokens, self._token_ids[0, : self.prompt_length].tolist())
            shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            # Without a whole chunk to gain, a prompt gets exactly the arithmetic that `generate` gives it.
            if shared >= CHUNKS[0] and stages.version(prefix.stage) == prefix.version:
                self._cache, self._capacity = prefix.cache, prefix.capacity
                while self._capacity < wanted:
                    self._widen()
                return shared
        del prefix
        sizes, device = stages.cache_bytes(wanted), self._device
        with device.running():  # The layers' parts are alike, and a copy on the device is the faster.
            zeros = {n: device.upload(np.zeros(n, np.uint8)) for n in set(sizes)}
            self._cache = [device.copy(zeros[n]) for n in sizes]
        return 0

    def _prefill(self, start: int) -> None:
        sizes, inputs = self._stages.chunks(self._capacity), self._uploaded(self._capacity)
        chunks = list(_chunks(start, self.prompt_length, sizes, self._capacity))
        if not self._stages.reads_in_chunks:
            chunks = [(0, next(n for n in sizes if n >= self.prompt_length))]
        elif self._prefixes is not None and not start and all(size > sizes[0] for _, size in chunks):
            chunks.insert(0, (0, sizes[0]))  # The next turn is short, and should not wait for a compilation.
        for first, size in chunks:
            position = self._device.upload(np.array(first, np.int32))
            self._cache = self._run("prefill", [*self._cache, *inputs, position], size)

    def _advance(self, name: str, state: list[Buffer]) -> list[int]:
        with self._device.running():
            *state, status = self._run(name, state + self._inputs)
            parts = self._stages.parts
            self._cache, self._carries = state[:parts], state[parts:]
            return self._device.fetch([status], [STATUS])[0].tolist()

    def _widen(self) -> None:
        self._capacity = next(n for n in self._stages.capacities if n > self._capacity)
        self._cache = self._run("widen", self._cache)

    def _run(self, name: str, arguments: list[Buffer], chunk: int = 0) -> list[Buffer]:
        program = self._program(Stage(name, self._capacity, chunk))
        with self._device.running():
            return program.run(arguments)

    def _uploaded(self, length: int) -> list[Buffer]:
        """Return the inputs, cut or padded to `length`. A stop token in the padding would end the loop."""
        padding = next(n for n in itertools.count() if n not in (self._stages.stop_ids or ()))
        widths = (0, 0), (0, max(length - self._max_length, 0))
        pairs = (self._token_ids, padding), (self._mask, 0)
        return [self._device.upload(np.pad(x[:, :length], widths, constant_values=n)) for x, n in pairs]


def _chunks(start: int, end: int, sizes: Sequence[int], capacity: int) -> Iterator[tuple[int, int]]:
    """Yield the start and size of chunks that cover a range. A size is used if most of it is needed."""
    while start < end:
        size = max((n for n in sizes if end - start > 0.6 * n), default=sizes[0])
        yield min(start, capacity - size), size  # At the end of the cache, some tokens are read again.
        start += size
