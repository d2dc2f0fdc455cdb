"""A run of an executable, which is divided at its first write in place."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from keras_gpubackend.errors import DeviceError, OutOfMemoryError, ProfileChanged
from keras_gpubackend.runtime.device import Buffer
from keras_gpubackend.runtime.execution.plan_runner import PlanRunner

UNFINISHED = "The step has begun to update its variables, and will end when the device is next used."

Assignment = tuple[object, str, object]  # The arguments of `setattr`.


def assign_atomically(assignments: Iterable[Assignment]) -> None:
    """Set all the attributes in one call into C. Python handles Ctrl-C only between bytecodes."""
    collections.deque(itertools.starmap(setattr, assignments), maxlen=0)


class Run:
    """A run that is enqueued up to its first write to a donated argument. Until then it can be abandoned.

    `donated` lists the positions of those arguments. The run holds none of their buffers, so that its caller
    can tell whether anything else does. Go on with it under the `device.running()` in which it was started.
    """

    def __init__(
        self, runner: PlanRunner, direct: PlanRunner, buffers: list[Any], outputs: list[int]
    ) -> None:
        self._runner, self._direct, self._buffers, self._outputs = runner, direct, buffers, outputs
        self.donated: list[int] = []
        for source, destination in runner.plan.donations:
            self.donated.append(source)
            buffers[source] = buffers[destination] = None

    def results(self, donated: Sequence[Buffer] = ()) -> list[Buffer]:
        """Accept the buffers to overwrite, and return the results. If there are any, `finish` must follow."""
        buffers = self._buffers
        for (source, destination), buffer in zip(self._runner.plan.donations, donated, strict=True):
            buffers[source] = buffers[destination] = buffer
            buffer.mark_changed()
        return list(map(buffers.__getitem__, self._outputs))

    def results_on_copies(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Finish the run without writing to any of its `arguments`."""
        if not self.donated:
            return list(map(self._buffers.__getitem__, self._outputs))
        results = self.results([self._runner.device.copy(arguments[position]) for position in self.donated])
        self._runner.finish(self._buffers)
        return results

    def finish(self, commit: Iterable[Assignment]) -> None:
        """Make the assignments that publish the results, and enqueue the rest. Use `writing_in_place`.

        The old values cannot be had back. So if a launch fails, the queue keeps the launches that are left,
        and enqueues them before anything else can use the device.
        """
        queue = self._runner.device.queue
        start = queue.timeline.items

        def resume() -> None:
            _explained(self._direct.resume, self._buffers, queue.timeline.items - start)

        assign_atomically(itertools.chain([(queue, "unfinished", resume)], commit))
        _explained(self._runner.finish, self._buffers)
        queue.unfinished = None


def _explained(enqueue: Callable[..., None], *arguments: Any) -> None:
    try:
        enqueue(*arguments)
    except ProfileChanged as error:  # It is too late to compile again.
        raise DeviceError(f"{error} The driver accepted it before. {UNFINISHED}") from None
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{error} {UNFINISHED}") from None
