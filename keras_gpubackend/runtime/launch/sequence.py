"""Consecutive launches that reach the driver in one call, and are recorded in the timeline together."""

import itertools
from collections.abc import Iterable, Iterator

from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.driver import Replay
from keras_gpubackend.runtime.launch.command_queue import CommandQueue
from keras_gpubackend.runtime.launch.gate import BoundKernel
from keras_gpubackend.runtime.timeline import BATCH_COMMANDS


class LaunchSequence:
    """If the driver ever refuses one of the launches, they are all launched one by one from then on."""

    def __init__(self, bound_kernels: list[BoundKernel], queue: CommandQueue) -> None:
        self._bound_kernels, self._queue = bound_kernels, queue
        self._labels = [bound.label for bound in bound_kernels]
        self._items = list(itertools.accumulate((bound.items for bound in bound_kernels), initial=0))
        self._work = sum(bound.work for bound in bound_kernels)
        self._work_limit = max(bound.work_limit for bound in bound_kernels)
        self._replay: Replay | None = queue.driver.replay(
            [x for each in bound_kernels if (x := each.single_call())]
        )

    def launch(self) -> None:
        for bound in self._bound_kernels[self._enqueue(self._replay) if self._replay else 0 :]:
            bound.launch()

    def _enqueue(self, replay: Replay) -> int:
        """Return how many of the launches have been enqueued."""
        timeline = self._queue.timeline
        if self._work_limit:
            timeline.note_work(self._work, self._work_limit)
        count, error = replay()
        if count:
            timeline.items += self._items[count]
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
    """Join consecutive launches, within a watchdog's limit and a batch's size. A split launch stays alone."""
    sequences: list[list[BoundKernel]] = []
    work = 0
    for bound in bound_kernels:
        work += bound.work
        if (
            not (sequences and sequences[-1][-1].single_call() and bound.single_call())
            or 0 < bound.work_limit < work
            or (len(sequences[-1]) == BATCH_COMMANDS and not queue.driver.has_graphs)
        ):
            sequences.append([])
            work = bound.work
        sequences[-1].append(bound)
    return (LaunchSequence(each, queue) if len(each) > 1 else each[0] for each in sequences)
