"""Collects the outputs of `predict`."""

from typing import Any

import numpy as np
import optree

from keras_gpubackend.core import Tensor
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_numpy
from keras_gpubackend.src.trainer.batches import map_leaves

# Outputs stay on the device, so that it never waits for the host, until they reach one of these limits.
WAITING_BYTES = 2**24
WAITING_BATCHES = 32


class Predictions:
    def __init__(self) -> None:
        self.batches: list[Any] = []
        self._downloaded = 0
        self._waiting_bytes = 0

    def add(self, outputs: Any) -> None:
        self.batches.append(outputs)
        tensors = [x for x in optree.tree_leaves(outputs, namespace="keras") if isinstance(x, Tensor)]
        self._waiting_bytes += sum(x.size * dtypes.NUMPY[x.dtype].itemsize for x in tensors)
        if self._waiting_bytes > WAITING_BYTES or len(self.batches) - self._downloaded >= WAITING_BATCHES:
            self.download()

    def download(self) -> None:
        waiting = slice(self._downloaded, None)
        self.batches[waiting] = [map_leaves(convert_to_numpy, outputs) for outputs in self.batches[waiting]]
        self._downloaded, self._waiting_bytes = len(self.batches), 0

    def joined(self, start: int = 0) -> Any:
        """Return the batches from `start` on as one structure of NumPy arrays."""
        self.download()
        return map_leaves(_join, *self.batches[start:])

    def as_logs(self, count: int) -> dict[str, Any]:
        """Return the last `count` batches, as callbacks get them."""
        return {"outputs": self.joined(-count)}


def _join(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts) if parts[0].ndim else np.stack(parts)
