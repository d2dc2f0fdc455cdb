"""A caching allocator for device memory, which reuses blocks by size class."""

import itertools
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from keras_gpubackend.process import trim_heap
from keras_gpubackend.runtime import settings
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.driver import AllocationFailed, Driver
from keras_gpubackend.runtime.timeline import Timeline
from keras_gpubackend.target.executable import size_class
from keras_gpubackend.target.profile import DeviceProfile

SPARE_BYTES = 2**25  # This much may stay idle for any length of time.
SWEEP_RUNS = 512  # Any more goes back to the driver once it has been idle for this many runs.
SPARE_BATCHES = 8  # Idle blocks of one size, so that uploads can overlap with a step.
CANDIDATES = 32  # Blocks tried for a batch. Trying all would be quadratic in a model's inputs and targets.

_versions = itertools.count()


@dataclass(slots=True, eq=False)
class Block:
    """One allocation from the driver, which successive buffers reuse."""

    handle: Any
    size_bin: tuple[int, bool]  # Its size, and whether it is for batches.
    number: int  # In the order of allocation.
    is_lent: bool = False


class Buffer:
    """Device memory. It returns to the device's pool when the last reference to it goes."""

    __slots__ = ("__weakref__", "block", "handle", "nbytes", "version")

    block: Block
    nbytes: int  # At least what was asked for.
    handle: Any  # The driver's object.
    version: int  # It identifies the contents, among those of all buffers.

    def mark_changed(self) -> None:
        self.version = next(_versions)


class Pool:
    """Call everything under the device's lock.

    Dropping a buffer only appends a weak reference to a queue, which `collect` reads later. So no Python
    runs at a release, where a Ctrl-C would be swallowed, and any thread may drop a buffer at any time.
    """

    def __init__(self, driver: Driver, profile: DeviceProfile, timeline: Timeline) -> None:
        self._driver, self._timeline = driver, timeline
        self._exact = profile.exact_buffers
        self._memory_bytes, self._largest = profile.memory_bytes, profile.max_buffer_bytes
        self.live_bytes = 0
        self.held_bytes = 0  # Live and idle.
        self._most_live_bytes = 0
        self._lent: dict[weakref.ref[Buffer], Block] = {}
        self._released: deque[weakref.ref[Buffer]] = deque()
        self._release = self._released.append
        # Each bin's idle blocks, oldest first, with the last clock time at which a launch could use each.
        self._idle: defaultdict[tuple[int, bool], dict[Block, int]] = defaultdict(dict)
        self._runs, self._swept_at = 0, 0

    @property
    def capacity(self) -> int:
        """The most that live and idle blocks may take together."""
        return min(self._memory_bytes, settings.memory() or self._memory_bytes)

    def keep_to_limit(self) -> None:
        """Free the idle blocks beyond GPUBACKEND_MEMORY, which a program may lower at any time."""
        if 0 < settings.memory() < self.held_bytes:
            self.trim(max(0, self.capacity - self.live_bytes))

    def take(self, nbytes: int) -> Buffer:
        """Return a buffer for kernels to write: the one released last, which is still in the caches."""
        if self._released:
            self.collect()
        idle = self._idle[size_bin := (self._size(nbytes), False)]
        return self._lend(idle.popitem()[0] if idle else self._allocate(size_bin))

    def take_again(self, block: Block) -> Buffer | None:
        """Return a buffer on this very block, if it is idle."""
        return None if self._idle[block.size_bin].pop(block, None) is None else self._lend(block)

    def take_for_upload(self, nbytes: int, is_batch: bool) -> tuple[Buffer, int]:
        """Return a buffer for the host to fill, and the time until which enqueued work may use it.

        Batches have blocks of their own and get the first that the running step cannot be using. So they go
        back and forth between two blocks, whatever else is idle.
        """
        if self._released:
            self.collect()
        idle, timeline = self._idle[size_bin := (self._size(nbytes), is_batch)], self._timeline
        busy_from = max(timeline.last_launch, timeline.done + 1)
        block = next(iter(idle), None)
        if block and idle[block] < busy_from:
            if is_batch:
                oldest = itertools.islice(idle, CANDIDATES)
                block = min((x for x in oldest if idle[x] < busy_from), key=lambda x: x.number)
        elif not block or (self._driver.overlaps_writes and len(idle) < SPARE_BATCHES):
            return self._lend(self._allocate(size_bin)), 0
        time = idle.pop(block)
        return self._lend(block), time

    def assign(self, buffer: Buffer, block: Block) -> None:
        """Give a buffer another buffer's block. The caller must complete the swap."""
        self._lent[weakref.ref(buffer)] = block
        buffer.block, buffer.handle, buffer.nbytes = block, block.handle, block.size_bin[0]

    def collect(self) -> None:
        """Reclaim the blocks of dropped buffers."""
        released, timeline = self._released, self._timeline
        # Where writes have a queue of their own, the next one need wait only for launches.
        now = timeline.last_launch if self._driver.overlaps_writes else timeline.clock
        while released:
            block = self._lent.pop(released.popleft())
            self.live_bytes -= block.size_bin[0]
            counters.device_bytes -= block.size_bin[0]
            block.is_lent = False
            self._idle[block.size_bin][block] = now
        if self._exact:
            self.trim(0)

    def age(self) -> None:
        """Note that a run has ended."""
        self._runs += 1
        if self._runs % SWEEP_RUNS == 0:
            self.trim(SPARE_BYTES, before=self._swept_at)
            self._swept_at, self._most_live_bytes = self._timeline.clock, self.live_bytes

    def settle(self) -> None:
        """Free what set-up, such as quantising a model, has left idle. A step reuses no more than is live."""
        self.collect()
        self.trim(self.live_bytes + SPARE_BYTES)
        trim_heap()

    def shrink(self) -> None:
        """Free nearly all idle memory, for a loop that will ask for none of it."""
        self.collect()
        if self.held_bytes - self.live_bytes > SPARE_BYTES:
            self.trim(0)
            trim_heap(interval=0)

    def trim(self, idle_bytes: int, before: float = float("inf")) -> None:
        """Free idle memory, oldest first, down to `idle_bytes`; but only what was released `before`."""
        if self.held_bytes - self.live_bytes <= idle_bytes:
            return
        blocks = [pair for idle in self._idle.values() for pair in idle.items()]
        for block, time in sorted(blocks, key=lambda pair: (pair[1], pair[0].size_bin)):
            if time >= before or self.held_bytes - self.live_bytes <= idle_bytes:
                break
            del self._idle[block.size_bin][block]
            self.held_bytes -= block.size_bin[0]
            if not self._idle[block.size_bin]:
                del self._idle[block.size_bin]
            self._driver.free(block.handle)

    def _size(self, nbytes: int) -> int:
        size = (nbytes or 1) if self._exact else size_class(nbytes)
        return nbytes if size > self._largest else size

    def _lend(self, block: Block) -> Buffer:
        buffer, size = Buffer(), block.size_bin[0]
        self._lent[weakref.ref(buffer, self._release)] = block
        buffer.block, buffer.handle, buffer.nbytes, block.is_lent = block, block.handle, size, True
        buffer.version = next(_versions)
        self.live_bytes += size
        counters.device_bytes += size
        if counters.device_bytes > counters.peak_device_bytes:
            counters.peak_device_bytes = counters.device_bytes
        return buffer

    def _allocate(self, size_bin: tuple[int, bool]) -> Block:
        size = size_bin[0]
        needed = self.live_bytes + size
        self._most_live_bytes = max(self._most_live_bytes, needed)
        # A step that repeats finds all its buffers again within twice its peak; other sizes are stale.
        limit = min(self.capacity, 2 * self._most_live_bytes + SPARE_BYTES)
        self._driver.activate()
        self.trim(max(0, limit - needed))
        if needed > self.capacity:
            source = "GPUBACKEND_MEMORY" if self.capacity < self._memory_bytes else "the device's profile"
            raise AllocationFailed(f"the limit of {source}")
        counters.allocations += 1
        memory = self._driver.allocate(size)
        self.held_bytes += size
        return Block(memory, size_bin, counters.allocations)
