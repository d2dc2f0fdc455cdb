"""Tracking the work in flight on a device, to bound it and to name the kernels after a fault."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.driver import Driver

# A queue that is never drained grows until memory runs out. These let the host stay a few steps ahead.
BATCH_COMMANDS = 256
BATCHES_IN_FLIGHT = 8
STAGED_BYTES = 2**26
COPY = "a copy"


class Batch(NamedTuple):
    end: int  # The clock after its last command.
    event: Any
    commands: list[str]
    staged_bytes: int


class Timeline:
    """Commands are launches and copies. The clock counts them as they are enqueued.

    Call everything under the device's lock, except `count_wait` and `reached`.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.clock = 0
        self.last_launch = 0
        self.items = 0  # The work-items of all launches so far. It tells how far a failed run has come.
        self.done = 0  # The commands up to here are known to have run.
        self.commands: list[str] = []  # The labels of the commands that are not yet submitted.
        self.staged_bytes = 0
        self._unflushed_work = 0
        self.batch_commands = BATCH_COMMANDS
        self._awaited = 0
        self._batches: deque[Batch] = deque()

    def note_copy(self, staged_bytes: int) -> None:
        self.clock += 1
        self.commands.append(COPY)
        self.staged_bytes += staged_bytes

    def note_launches(self, labels: Sequence[str]) -> None:
        self.commands += labels
        self.last_launch = self.clock = self.clock + len(labels)

    def note_work(self, work: int, limit: int) -> None:
        """Call this before a launch. A watchdog times a whole flush, so flush before `limit` is passed."""
        if self._unflushed_work and self._unflushed_work + work > limit:
            self.driver.mark()
            self._unflushed_work = 0
        self._unflushed_work += work

    @property
    def is_due(self) -> bool:
        return len(self.commands) >= self.batch_commands or self.staged_bytes > STAGED_BYTES

    def submit(self) -> None:
        """Start the commands enqueued so far; wait for the oldest if too many are in flight."""
        batches = self._batches
        self._close_batch()
        # A full queue is half emptied, so that the host then enqueues several runs with its caches warm.
        most = BATCHES_IN_FLIGHT // 2 if len(batches) > BATCHES_IN_FLIGHT else BATCHES_IN_FLIGHT
        while len(batches) > most or (
            len(batches) > 2 and sum(batch.staged_bytes for batch in batches) > STAGED_BYTES
        ):
            self._retire()

    def drain(self) -> None:
        self._close_batch()
        if self._batches:
            self.count_wait(self.last_launch)
            self.driver.wait(self._batches[-1].event)
            self.reached(self.clock)
            self._batches.clear()

    def event_after(self, time: int) -> Any | None:
        """Return an event that comes no earlier than `time`, or None if that time has passed."""
        if time <= self.done:
            return None
        if not self._batches or self._batches[-1].end < time:
            self._close_batch()
        batch = next(batch for batch in self._batches if batch.end >= time)
        if not self.driver.is_done(batch.event):
            return batch.event
        self.reached(batch.end)
        return None

    def wait_until(self, time: int) -> None:
        self.event_after(time)
        while self.done < time:
            self._retire()

    def count_wait(self, time: int) -> None:
        if min(time, self.last_launch) > self._awaited:
            self._awaited = time
            counters.syncs += 1

    def reached(self, time: int) -> None:
        if time > self.done:
            self.done = time

    def in_flight(self) -> list[str]:
        """Return the commands that may not have ended, oldest first."""
        commands = [name for batch in list(self._batches) for name in batch.commands] + self.commands
        return commands[max(0, len(commands) - (self.clock - self.done)) :]

    def _close_batch(self) -> None:
        if self.commands:
            self._batches.append(Batch(self.clock, self.driver.mark(), self.commands, self.staged_bytes))
            self.commands, self.staged_bytes, self._unflushed_work = [], 0, 0

    def _retire(self) -> None:
        oldest = self._batches[0]
        if oldest.end > self.done and not self.driver.is_done(oldest.event):
            self.count_wait(oldest.end)
            self.driver.wait(oldest.event)
        self.reached(oldest.end)
        self._batches.popleft()
