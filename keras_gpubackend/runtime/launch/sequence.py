"""Launches in a row, which reach the driver in one call and the timeline in one note."""

from collections.abc import Iterable, Iterator

from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.driver import Replay
from keras_gpubackend.runtime.launch.command_queue import CommandQueue
from keras_gpubackend.runtime.launch.gate import BoundKernel
from keras_gpubackend.runtime.timeline import BATCH_COMMANDS


class LaunchSequence:
    """Once the driver has turned one of its launches down, they all pass the gate one by one again."""

    def __init__(self, bound_kernels: list[BoundKernel], queue: CommandQueue) -> None:
        self._bound_kernels, self._queue = bound_kernels, queue
        self._labels = [bound.label for bound in bound_kernels]
        self._work = sum(bound.work for bound in bound_kernels)
        self._work_limit = max(bound.work_limit for bound in bound_kernels)
        self._replay: Replay | None = queue.driver.replay(
            [x for each in bound_kernels if (x := each.single_call())]
        )

    def launch(self) -> None:
        for bound in self._bound_kernels[self._enqueue(self._replay) if self._replay else 0 :]:
            bound.launch()

    def _enqueue(self, replay: Replay) -> int:
        """Return how many of the launches are done with."""
        timeline = self._queue.timeline
        if self._work_limit:
            timeline.note_work(self._work, self._work_limit)
        count, error = replay()
        if count:
            counters.launches += count
            timeline.note_launches(self._labels[:count])
        if count < len(self._bound_kernels):
            self._replay = None
        if error:
            self._bound_kernels[count].launch_in_chunks(error)
        elif timeline.is_due:
            self._queue.submit()
        return count + bool(error)


def in_sequences(
    bound_kernels: Iterable[BoundKernel], queue: CommandQueue
) -> Iterator[BoundKernel | LaunchSequence]:
    """Join neighbours, up to a watchdog's work and a batch of commands. One cut into parts stays alone."""
    rows: list[list[BoundKernel]] = []
    work = 0
    for bound in bound_kernels:
        work += bound.work
        if (
            not (rows and rows[-1][-1].single_call() and bound.single_call())
            or 0 < bound.work_limit < work
            or (len(rows[-1]) == BATCH_COMMANDS and not queue.driver.has_graphs)
        ):
            rows.append([])
            work = bound.work
        rows[-1].append(bound)
    return (LaunchSequence(row, queue) if len(row) > 1 else row[0] for row in rows)
