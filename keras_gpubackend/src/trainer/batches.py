"""From the user's data to batches on the device."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import optree
from keras.src.backend import config
from keras.src.trainers.data_adapters import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from keras_gpubackend.core import Tensor
from keras_gpubackend.src.convert import to_device, to_dtype


def map_leaves(function: Any, *structures: Any) -> Any:
    """Keras's `tree.map_structure` without its checks, which cost more than a small batch's step."""
    return optree.tree_map(function, *structures, namespace="keras")


def on_host(data: Any) -> Any:
    """Download the tensors among a data set's arrays: they are cut into batches on the host."""
    return map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, data)


def is_text(x: Any) -> bool:
    """Text stays as it is, for the lookup layers that hand it to TensorFlow."""
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "USO":
        return isinstance(x, str | bytes) or getattr(getattr(x, "dtype", None), "name", "") == "string"
    return x.dtype.kind != "O" or (x.size > 0 and isinstance(x.flat[0], str | bytes))


def upload(batch: Any) -> Any:
    return map_leaves(_upload, batch)


def _upload(x: Any, dtype: str | None = None) -> Any:
    if hasattr(x, "toarray"):  # SciPy's sparse matrices; one batch of them is small enough.
        x = x.toarray()
    return x if is_text(x) else to_device(x, dtype)


class Batches(EpochIterator):
    """Each epoch yields (first step, last step, batches) with up to `steps_per_execution` batches."""

    _convert = staticmethod(_upload)

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> None:
        super().__init__(on_host(x), on_host(y), on_host(sample_weight), **options)
        self._groups: Iterator[list[Any]] = iter(())
        self._last_step = 0
        self._prepared: list[list[Any]] = []

    def __next__(self) -> tuple[int, int, list[Any]]:
        first_step, self._last_step, self._groups = next(self._epoch_iterator)
        with self.catch_stop_iteration():
            return first_step, self._last_step, self._prepared.pop() if self._prepared else next(self._groups)
        raise StopIteration

    def prepare_next(self) -> None:
        """Get the epoch's next batches ready. Call this before waiting for the device."""
        if not self._prepared and (self.num_batches is None or self._last_step + 1 < self.num_batches):
            self._prepared = list(itertools.islice(self._groups, 1))

    def reset(self) -> None:
        super().reset()
        self._prepared = []

    def peek(self) -> Any:
        """Return the first batch without using it up. An empty array is its own first batch."""
        if self.num_batches == 0 and isinstance(self.data_adapter, ArrayDataAdapter):
            return upload(self.data_adapter._inputs)
        for batch in self._uploaded():
            return batch
        raise no_data()

    def _get_iterator(self) -> Iterator[list[Any]]:
        batches = self._uploaded()
        while group := list(itertools.islice(batches, self.steps_per_execution)):
            yield group

    def _uploaded(self) -> Iterator[Any]:
        adapter = self.data_adapter
        if type(adapter) is ArrayDataAdapter:
            arrays = optree.tree_leaves(adapter._inputs, namespace="keras")
            if all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in arrays):
                return adapter._get_iterator(self._upload_rows, adapter._inputs)
        return map(functools.partial(map_leaves, self._convert), adapter.get_numpy_iterator())

    def _upload_rows(self, array: np.ndarray, indices: Any) -> Any:
        """Keras would first copy the whole array to `floatx`, in each epoch."""
        return self._convert(array[indices], to_dtype(config.floatx()) if array.dtype.kind == "f" else None)


def no_data() -> ValueError:
    return ValueError("The dataset is empty. Pass data that holds at least one sample.")
