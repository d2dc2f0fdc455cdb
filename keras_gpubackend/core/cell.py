"""The storage behind a variable, which is the only mutable state."""

import operator

from keras_gpubackend import ir
from keras_gpubackend.core.tensor import Tensor
from keras_gpubackend.core.trace import listeners

array_of = operator.attrgetter("array")


class Cell:
    """Holds a tensor. A write replaces the tensor, so one that was read earlier never changes.

    A compiled step reuses the old tensor's memory only if nothing else holds it; see `ownership`.
    """

    freezes = 0  # Counts the changes to `trainable` in all cells, so that a program need not poll its own.

    def __init__(self, tensor: Tensor, trainable: bool = False) -> None:
        self.array = tensor.array
        self.array.realize()
        self.trainable = trainable

    def set_trainable(self, trainable: bool) -> None:
        self.trainable = trainable
        Cell.freezes += 1

    def read(self) -> Tensor:
        """Return the value as the current trace sees it, as a new tensor that interested tapes watch."""
        current = self._current()
        tensor = Tensor(current.value, current.trace)
        for tape in listeners.tapes:
            if self in tape.cells or (tape.watch_cells and self.trainable):
                tape.watch(tensor)
                tape.cells.setdefault(self, []).append(tensor)
        return tensor

    def write(self, tensor: Tensor) -> None:
        if listeners.trace:
            listeners.trace.writes[self] = tensor
        else:
            tensor.array.realize()
            self.array = tensor.array

    def _current(self) -> Tensor:
        trace = listeners.trace
        if trace is None:
            return Tensor(self.array)
        if self in trace.writes:
            return trace.writes[self]
        if self not in trace.reads:
            trace.reads[self] = Tensor(ir.Value(self.array.shape, self.array.dtype), trace)
        return trace.reads[self]
