"""Turns the user's data into batches on the device."""

import contextvars
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
import optree
from keras.src.backend import config
from keras.src.trainers.data_adapters import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from keras_gpubackend.core import Tensor
from keras_gpubackend.ir import dtypes
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.convert import to_device, to_dtype, to_host

PREFETCH_BYTES = 2**20  # A smaller batch is gathered in about the time that a thread takes to start.


def map_leaves(function: Any, *structures: Any) -> Any:
    """Keras's `tree.map_structure` without its checks, which cost more than a small batch's step."""
    return optree.tree_map(function, *structures, namespace="keras")


def on_host(data: Any) -> Any:
    """Download the tensors among a data set's arrays: they are sliced into batches on the host."""
    return map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, data)


def is_text(x: Any) -> bool:
    """Text stays as it is, for the lookup layers that hand it to TensorFlow."""
    if not isinstance(x, np.ndarray):
        return isinstance(x, str | bytes) or getattr(getattr(x, "dtype", None), "name", "") == "string"
    return x.dtype.kind in "US" or (x.dtype.kind == "O" and x.size > 0 and isinstance(x.flat[0], str | bytes))


def upload(batch: Any, model: Any = None) -> Any:
    return map_leaves(functools.partial(_upload, takes_float64=lambda: _takes_float64(model)), batch)


def _upload(x: Any, takes_float64: Callable[[], bool]) -> Any:
    if isinstance(x, Tensor) or is_text(x):
        return x
    array = to_host(x)
    return to_device(array, "float32" if array.dtype == np.float64 and not takes_float64() else None)


def _takes_float64(model: Any) -> bool:
    """float64 is merely NumPy's default, so a step gets it only if a layer or an input has that dtype."""
    layers = model._flatten_layers() if model is not None else ()
    return config.floatx() == "float64" or any(layer.dtype == "float64" for layer in layers)


class Batches(EpochIterator):
    """Each epoch yields (first step, last step, batches) with up to `steps_per_execution` batches."""

    def __init__(
        self, x: Any, y: Any = None, sample_weight: Any = None, model: Any = None, **options: Any
    ) -> None:
        self._model, self._takes_float64 = model, functools.cache(functools.partial(_takes_float64, model))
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

    @property
    def may_reshuffle(self) -> bool:
        """Say whether each pass that is started may change the order of the next."""
        return not isinstance(self.data_adapter, ArrayDataAdapter)

    def peek(self) -> Any:
        """Return the first batch without using it up. An empty array is its own first batch."""
        if self.num_batches == 0 and isinstance(self.data_adapter, ArrayDataAdapter):
            return upload(self.data_adapter._inputs, self._model)
        for batch in self._uploaded(prefetch=False):
            return batch
        raise no_data()

    def _get_iterator(self) -> Iterator[list[Any]]:
        batches = self._uploaded()
        # No local variable holds a group, or the last one would stay on the device until garbage collection.
        yield from iter(lambda: list(itertools.islice(batches, self.steps_per_execution)), [])

    def _uploaded(self, prefetch: bool = True) -> Iterator[Any]:
        """Arrays are prefetched on a GPU, which leaves the CPU's cores free. A user's own iterator never is:
        its code may depend on its thread, or on what the callbacks have done."""
        adapter, device = self.data_adapter, current_device()
        are_arrays = type(adapter) is ArrayDataAdapter
        if are_arrays and all(map(_is_numeric, optree.tree_leaves(adapter._inputs, namespace="keras"))):
            batches = adapter._get_iterator(self._rows, adapter._inputs)
        else:
            batches = adapter.get_numpy_iterator()
        if prefetch and are_arrays and device and device.driver.is_gpu:
            batches = _prefetched(batches, self.steps_per_epoch)
        return map(functools.partial(map_leaves, self._convert), batches)

    def _convert(self, x: Any) -> Any:
        return _upload(x, self._takes_float64)

    def _rows(self, array: np.ndarray, indices: Any) -> np.ndarray:
        """Return rows to upload. Keras would first copy the whole array to `floatx`, each epoch."""
        is_kept = array.dtype.kind != "f" or (array.dtype == np.float64 and self._takes_float64())
        return np.ascontiguousarray(array[indices], None if is_kept else dtypes.NUMPY[to_dtype(None)])


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "biuf"


def _prefetched(batches: Iterator[Any], epoch_steps: int | None) -> Iterator[Any]:
    """Gather the batch after each large one on another thread, but none across the end of an epoch."""
    following: Callable[[], Any]
    following = gather = functools.partial(next, batches, None)
    for count in itertools.count(1):
        if (batch := following()) is None:
            return
        size = sum(getattr(x, "nbytes", 0) for x in optree.tree_leaves(batch, namespace="keras"))
        is_last = epoch_steps and count % epoch_steps == 0
        following = gather if size < PREFETCH_BYTES or is_last else _in_thread(gather)
        yield batch


def _in_thread(work: Callable[[], Any]) -> Callable[[], Any]:
    """Start `work` and return a function that waits for it. There is no pool for a loop to leave behind."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=contextvars.copy_context().run, args=[run], name="next batch").start()
    except RuntimeError:  # No more threads are allowed.
        return work
    return future.result


def no_data() -> ValueError:
    return ValueError("The dataset is empty. Pass data that holds at least one sample.")
