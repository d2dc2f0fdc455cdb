"""Batches and callbacks for a data-parallel loop, which all ranks of a job run together."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras.src import callbacks as keras_callbacks
from keras.src.callbacks import BackupAndRestore, CallbackList
from keras.src.distribution import distribution_lib
from keras.src.random.seed_generator import global_seed_generator
from keras.src.utils import file_utils

from keras_gpubackend.distribution.world import World
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.trainer import distributed_steps
from keras_gpubackend.src.trainer.batches import Batches, upload
from keras_gpubackend.src.trainer.distributed_steps import count_rows, synchronize_model, to_numpy, with_rows

# These write files or to the screen, and so run on rank 0 alone.
WRITERS = (
    keras_callbacks.BackupAndRestore,
    keras_callbacks.CSVLogger,
    keras_callbacks.ModelCheckpoint,
    keras_callbacks.OrbaxCheckpoint,
    keras_callbacks.ProgbarLogger,
    keras_callbacks.RemoteMonitor,
    keras_callbacks.TensorBoard,
)


class DistributedBatches(Batches):
    """The batches stay on the host, and the step uploads this rank's rows."""

    _convert = staticmethod(to_numpy)

    def __init__(self, world: World, *data: Any, **options: Any) -> None:
        self._world, self._is_per_rank = world, distributed_steps.has_data_per_rank()
        distribution = distribution_lib.distribution()
        try:  # Otherwise Keras's adapters would give whole batches to the ranks round-robin.
            distribution_lib.set_distribution(None)
            super().__init__(*data, **options)
        finally:
            distribution_lib.set_distribution(distribution)
        self._count_batches()

    def reset(self) -> None:
        super().reset()
        self._count_batches()

    def prepare_next(self) -> None:
        """Fetching a batch may wait for the other ranks, so all must do it at the same point."""

    def peek(self) -> Any:
        return upload(super().peek(), self._model)

    def skip_epochs(self, count: int) -> None:
        """Keras seeds an epoch's shuffle with the number of epochs that the adapter has seen."""
        if hasattr(self.data_adapter, "_epoch"):
            self.data_adapter._epoch += count

    def _count_batches(self) -> None:
        if self._is_per_rank:
            counts = self._world.gather("the start of a data set", self.data_adapter.num_batches)
            self._num_batches = None if None in counts else max(counts)

    def _get_iterator(self) -> Iterator[list[Any]]:
        batches = self._until_all_end(self._uploaded()) if self._is_per_rank else self._uploaded()
        while group := list(itertools.islice(batches, self.steps_per_execution)):
            yield group

    def _until_all_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A rank whose data has ended goes on with batches of no rows."""
        for batch in itertools.chain(batches, itertools.repeat(None)):
            ended = self._world.gather("the next batch", batch is None)
            if all(ended):
                return
            if any(ended):
                empty = None if batch is None else with_rows(batch, count_rows(batch)[1], lambda x: x[:0])
                empty = self._world.gather("the next batch", empty)[ended.index(False)]
                batch = empty if batch is None else batch
            yield batch


class DistributedCallbacks(CallbackList):
    """Synchronizes the ranks around the user's callbacks: all see rank 0's logs, and stop together."""

    def __init__(self, world: World, batches: Any, callbacks: Any, **options: Any) -> None:
        self._world, self._batches = world, batches
        super().__init__(callbacks.callbacks if type(callbacks) is CallbackList else callbacks, **options)
        if world.rank:
            self.callbacks: list[Any] = [x for x in self.callbacks if not isinstance(x, WRITERS)]
        self._backups = [x.backup_dir for x in self.callbacks if isinstance(x, BackupAndRestore)]
        device = current_device()
        kinds = world.gather("the start of a loop", device and (device.profile.name, device.driver.version))
        self._devices_match = len(set(kinds)) == 1

    def _configure_async_dispatch(self, callbacks: Any) -> None:
        """A callback on another thread could stop one rank a step later than the others."""

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        epoch = self.model._initial_epoch = self._from_rank_0("the start of fit", self.model._initial_epoch)
        if epoch:
            self._batches.skip_epochs(epoch)
            self._restore_seeds(epoch)
        synchronize_model(self._world, "the start of fit", self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        self._synchronize_flag("stop_training")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_test_batch_end(batch, logs)
        self._synchronize_flag("stop_evaluating")

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_predict_batch_end(batch, logs)
        self._synchronize_flag("stop_predicting")

    def on_test_end(self, logs: Any = None) -> None:
        logs.update(self._from_rank_0("the end of evaluate", logs))
        super().on_test_end(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self._from_rank_0("the end of an epoch", logs))
        if not self._devices_match:  # Each device has updated its own copy, and they drift in the last bits.
            distributed_steps.synchronized.clear()
            synchronize_model(self._world, "the end of an epoch", self.model)
        self._save_seeds(epoch + 1)
        super().on_epoch_end(epoch, logs)
        self._synchronize_flag("stop_training")

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        synchronize_model(self._world, "the end of fit", self.model)  # Also waits for rank 0's files.

    def _from_rank_0(self, topic: str, value: Any) -> Any:
        return self._world.gather(topic, value)[0]

    def _synchronize_flag(self, flag: str) -> None:
        setattr(self.model, flag, any(self._world.gather(f"the check of {flag}", getattr(self.model, flag))))

    # A backup holds no random state, without which a resumed run would draw other dropout masks.

    def _seeds(self) -> list[Any]:
        weights = set(map(id, self.model.weights))
        seeds = [variable for variable in self.model.variables if id(variable) not in weights]
        return [*seeds, global_seed_generator().state]

    def _save_seeds(self, epoch: int) -> None:
        for directory in self._backups:
            if not file_utils.exists(directory):
                file_utils.makedirs(directory)
            np.savez(data := io.BytesIO(), *(seed.numpy() for seed in self._seeds()))
            with file_utils.File(_seeds_path(directory, epoch), "wb") as file:
                file.write(data.getvalue())
            if file_utils.exists(stale := _seeds_path(directory, epoch - 3)):
                file_utils.remove(stale)

    def _restore_seeds(self, epoch: int) -> None:
        for directory in self._backups:
            if file_utils.exists(path := _seeds_path(directory, epoch)):
                with file_utils.File(path, "rb") as file:
                    for seed, value in zip(self._seeds(), np.load(file).values(), strict=True):
                        seed.assign(value)


def _seeds_path(directory: str, epoch: int) -> str:
    return str(file_utils.join(directory, f"seeds_{epoch}.npz"))
