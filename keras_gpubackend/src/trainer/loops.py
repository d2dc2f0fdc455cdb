"""The loops over epochs and batches. The arguments are documented in Keras's `BaseTrainer`.

The trainer's helpers are functions, because a user's model may have private attributes of any name.
"""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from keras.src.backend import config
from keras.src.callbacks import CallbackList
from keras.src.optimizers import Optimizer
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.utils.traceback_utils import filter_traceback

from keras_gpubackend.src.convert import convert_to_numpy
from keras_gpubackend.src.distribution_lib import active_world
from keras_gpubackend.src.trainer.batches import Batches, map_leaves, no_data, on_host, upload
from keras_gpubackend.src.trainer.distributed_loops import DistributedBatches, DistributedCallbacks
from keras_gpubackend.src.trainer.logs import Logs, pack
from keras_gpubackend.src.trainer.predictions import Predictions
from keras_gpubackend.src.trainer.reporting import BatchReporter
from keras_gpubackend.src.trainer.steps import Steps, build_ahead, make_function, overrides


class Trainer(Steps):
    @filter_traceback
    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
    ) -> Any:
        self._assert_compile_called("fit")
        if (limit := config.max_epochs()) and limit < epochs:
            warnings.warn(f"Limiting epochs to {limit}", stacklevel=2)
            epochs = limit
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = array_slicing.train_validation_split(
                on_host((x, y, sample_weight)), validation_split
            )
        options = {"shuffle": shuffle, "class_weight": class_weight}
        batches = _batches(self, x, y, sample_weight, batch_size, steps_per_epoch, **options)
        callbacks = _start_loop(self, "train", batches, callbacks, verbose, epochs)
        self._eval_epoch_iterator: Batches | None = None
        self.stop_training = False
        callbacks.on_train_begin()
        logs: dict[str, Any] = {}
        try:
            for epoch in range(self._initial_epoch or initial_epoch, epochs):
                self.reset_metrics()
                callbacks.on_epoch_begin(epoch)
                logs = _run_epoch(self, "train", batches, callbacks)
                if validation_data is not None and self._should_eval(epoch, validation_freq):
                    size = validation_batch_size or batch_size
                    logs |= _validate(self, validation_data, size, validation_steps, callbacks)
                callbacks.on_epoch_end(epoch, logs)
                if self.stop_training:
                    break
        finally:
            self._eval_epoch_iterator = None
            if isinstance(self.optimizer, Optimizer) and self.optimizer.built and epochs > 0:
                self.optimizer.finalize_variable_values(self.trainable_weights)
        callbacks.on_train_end(logs=logs)
        return self.history

    @filter_traceback
    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        self._assert_compile_called("evaluate")
        is_validation = kwargs.pop("_use_cached_eval_dataset", False)
        if kwargs:
            raise ValueError(f"Arguments not recognized: {kwargs}")
        batches = self._eval_epoch_iterator if is_validation else None
        batches = batches or _batches(self, x, y, sample_weight, batch_size, steps)
        callbacks = _start_loop(self, "test", batches, callbacks, verbose)
        self.stop_evaluating = False
        callbacks.on_test_begin()
        self.reset_metrics()
        logs = _run_epoch(self, "test", batches, callbacks)
        callbacks.on_test_end(logs)
        return logs if return_dict else self._flatten_metrics_in_order(logs)

    @filter_traceback
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        batches = _batches(self, x, None, None, batch_size, steps)
        callbacks = _start_loop(self, "predict", batches, callbacks, verbose)
        self.stop_predicting = False
        callbacks.on_predict_begin()
        predictions, reporter = Predictions(), BatchReporter(callbacks, "predict", batches)
        for first_step, last_step, group in batches:
            reporter.begin(first_step)
            for batch in group:
                predictions.add(_step(self, "predict")(batch))
            reporter.end(last_step, functools.partial(predictions.as_logs, len(group)))
            if self.stop_predicting:
                break
        reporter.finish()
        if not predictions.batches:  # An empty input gives empty outputs of the right shapes.
            predictions.add(_step(self, "predict")(batches.peek()))
        outputs = predictions.joined()
        callbacks.on_predict_end()
        return outputs

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        self._assert_compile_called("train_on_batch")
        if class_weight is not None:
            if sample_weight is not None:
                raise ValueError(
                    "Arguments `sample_weight` and `class_weight` cannot be specified at the same time. "
                    "Multiply the classes' weights into `sample_weight`."
                )
            sample_weight = data_adapter_utils.class_weight_to_sample_weights(y, class_weight)
        return _on_batch(self, "train", (x, y, sample_weight), return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        self._assert_compile_called("test_on_batch")
        return _on_batch(self, "test", (x, y, sample_weight), return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        batch = _single_batch(self, "predict", x)
        return map_leaves(convert_to_numpy, _step(self, "predict")(batch))

    def _trace_on_batch(self, x: Any, y: Any = None) -> Any:
        """Return `Jit.trace` of the step that `train_on_batch` takes, or without `y` of a prediction."""
        phase = "predict" if y is None else "train"
        batch = _single_batch(self, phase, x, y)
        return _step(self, phase).trace(batch)


def _single_batch(model: Any, phase: str, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """Upload a batch and prepare its step. It is packed as `fit` packs it, so both share one program."""
    data = x, y, sample_weight
    if y is not None or sample_weight is None:
        data = data_adapter_utils.pack_x_y_sample_weight(*data)
    batch = upload(data, model)
    _prepare(model, phase, lambda: batch)
    return batch


def _on_batch(model: Any, phase: str, data: tuple[Any, Any, Any], return_dict: bool) -> Any:
    batch = _single_batch(model, phase, *data)
    model.reset_metrics()
    logs = dict(_step(model, phase)(batch))
    return logs if return_dict else model._flatten_metrics_in_order(logs)


def _batches(
    model: Any, x: Any, y: Any, sample_weight: Any, batch_size: int | None, steps: int | None, **options: Any
) -> Batches:
    options.update(model=model, batch_size=batch_size, steps_per_epoch=steps)
    make = functools.partial(DistributedBatches, world) if (world := active_world()) else Batches
    return make(x, y, sample_weight, steps_per_execution=model.steps_per_execution, **options)


def _prepare(model: Any, phase: str, first_batch: Any) -> None:
    build_ahead(model, phase, first_batch)
    getattr(model, f"make_{phase}_function")()


def _step(model: Any, phase: str) -> Any:
    """The loops look the step up for each batch, because a callback may compile the model again."""
    return getattr(model, f"{phase}_function") or make_function(model, phase)


def _start_loop(
    model: Any, phase: str, batches: Batches, callbacks: Any, verbose: int | str, epochs: int = 1
) -> CallbackList:
    """Get the model and the data ready for a loop, and return its callbacks."""
    if batches.num_batches == 0 and phase != "predict":
        raise no_data()
    peek = functools.cache(batches.peek)
    if phase != "predict" and batches.may_reshuffle and not getattr(model, f"{phase}_function"):
        *unbuilt, _optimizer = model._get_unbuilt_components()
        if any(unbuilt):  # JAX reads a batch to build them. Do so too, or seeded shuffles would differ.
            peek()
    _prepare(model, phase, peek)
    batches.reset()
    world = active_world()
    if isinstance(callbacks, DistributedCallbacks if world else CallbackList):
        return callbacks
    make = functools.partial(DistributedCallbacks, world, batches) if world else CallbackList
    return make(
        callbacks,
        add_history=phase == "train",
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=batches.num_batches,
    )


def _run_epoch(model: Any, phase: str, batches: Batches, callbacks: CallbackList) -> dict[str, Any]:
    """Take a step for each batch, and return the logs of the whole pass."""
    reporter = BatchReporter(callbacks, phase, batches)
    logs: Mapping[str, Any] = {}
    for first_step, last_step, group in batches:
        reporter.begin(first_step)
        for batch in group:
            logs = _step(model, phase)(batch)
        reporter.end(last_step, functools.partial(dict, logs))
        if model.stop_training if phase == "train" else model.stop_evaluating:
            break
    reporter.finish()
    # The last step's logs are the final metrics, unless an override or a callback may have changed them.
    if logs and not (
        reporter.wants_end or overrides(model, f"{phase}_step") or overrides(model, "compute_metrics")
    ):
        return dict(logs)
    results = dict(Logs(*pack(model.get_metrics_result())))
    return results if not logs or logs.keys() == results.keys() else dict(logs)


def _validate(
    model: Any, data: Any, batch_size: int | None, steps: int | None, callbacks: Any
) -> dict[str, Any]:
    x, y, sample_weight = data_adapter_utils.unpack_x_y_sample_weight(data)
    if model._eval_epoch_iterator is None:
        model._eval_epoch_iterator = _batches(model, x, y, sample_weight, batch_size, steps)
    logs = model.evaluate(  # Use the public method, which users may override.
        x=x,
        y=y,
        sample_weight=sample_weight,
        batch_size=batch_size,
        steps=steps,
        callbacks=callbacks,
        return_dict=True,
        _use_cached_eval_dataset=True,
    )
    return {f"val_{name}": value for name, value in logs.items()}
