"""The three steps that users may override, and how they become compiled functions."""

import functools
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import optree
from keras.src import tree
from keras.src.trainers.compile_utils import CompileMetrics
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight

from keras_gpubackend.core import Tensor, TracedValueError, current_trace
from keras_gpubackend.src.distribution_lib import active_world
from keras_gpubackend.src.foreign import foreign_call
from keras_gpubackend.src.jit import Jit, open_axes
from keras_gpubackend.src.plain_calls import eagerly
from keras_gpubackend.src.symbolic import compute_output_spec
from keras_gpubackend.src.tape import GradientTape
from keras_gpubackend.src.trainer import logs
from keras_gpubackend.src.trainer.batches import is_text
from keras_gpubackend.src.trainer.distributed_steps import DistributedStep
from keras_gpubackend.src.trainer.stateless import (
    StatelessSteps,
    either_form,
    forward,
    run_with_state,
    takes_state,
    update_metrics,
)


class Step:
    """A model's `train_step`, `test_step` or `predict_step` as a function of one batch."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name
        self._is_stateless = takes_state(model, name)
        self._compiled = Jit(self._run)
        self._compiled.__name__ = f"{type(model).__name__}.{name}"  # type: ignore[attr-defined]
        self._compiled.open_axes = functools.partial(open_axes, model)
        self._distributed: DistributedStep | None = None

    @property
    def is_compiled(self) -> bool:
        return not self._model.run_eagerly and self._compiled.is_traceable

    def __call__(self, batch: Any) -> Any:
        """Return the outputs of a prediction, or else the logs."""
        if world := active_world():
            self._distributed = self._distributed or DistributedStep(
                self._run, self._model, self._compiled, world
            )
            results = self._distributed.run(batch)
        else:
            has_text = not all(isinstance(x, Tensor) for x in optree.tree_leaves(batch, namespace="keras"))
            results = self._run(batch) if self._model.run_eagerly or has_text else self._compiled(batch)
        return results if self._name == "predict_step" else logs.Logs(*results)

    def trace(self, batch: Any) -> Any:
        return self._compiled.trace(batch)

    def _run(self, batch: Any) -> Any:
        try:
            with eagerly() if self._model.run_eagerly else nullcontext():
                if self._is_stateless:
                    results = run_with_state(self._model, self._name, batch)
                else:
                    results = getattr(self._model, self._name)(batch)
        except Exception as error:
            better = foreign_call(error)
            # A step that only hands values to another framework can still run op by op.
            if better and not (isinstance(error, TracedValueError) and "grad" not in str(better).lower()):
                raise better from error
            raise
        finally:
            if current_trace():
                self._model._clear_losses()  # They belong to the trace.
        return results if self._name == "predict_step" else logs.pack(results)


@Jit
def _reset_together(metrics: list[Any], variables: list[Any]) -> None:
    """`variables` is an argument so that a metric that has made new ones is traced again."""
    for metric in metrics:
        metric.reset_state()


class Steps(StatelessSteps):
    def __init__(self) -> None:
        super().__init__()
        self.train_function: Step | None = None
        self.test_function: Step | None = None
        self.predict_function: Step | None = None

    @either_form
    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        with GradientTape() as tape:
            y_pred = forward(self, x, training=True)
            loss = self._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=True)
            scaled_loss = loss if self.optimizer is None else self.optimizer.scale_loss(loss)
        if weights := self.trainable_weights:
            # As on JAX, a weight that the loss does not depend on has a gradient of zero, and still decays.
            self.optimizer.apply(tape.gradient(scaled_loss, weights, unconnected_gradients="zero"), weights)
        else:
            warnings.warn("The model has no trainable weights, so training changes nothing.", stacklevel=2)
        return update_metrics(self, loss, x, y, y_pred, sample_weight)

    @either_form
    def test_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        y_pred = forward(self, x, training=False)
        loss = self._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=False)
        return update_metrics(self, loss, x, y, y_pred, sample_weight)

    @either_form
    def predict_step(self, data: Any) -> Any:
        return forward(self, unpack_x_y_sample_weight(data)[0], training=False)

    def make_train_function(self, force: bool = False) -> Step:
        return make_function(self, "train", force)

    def make_test_function(self, force: bool = False) -> Step:
        return make_function(self, "test", force)

    def make_predict_function(self, force: bool = False) -> Step:
        return make_function(self, "predict", force)

    def reset_metrics(self) -> None:
        metrics = self.metrics
        parts = [part for m in metrics for part in (m.metrics if isinstance(m, CompileMetrics) else [m])]
        # Keras's own metrics only assign zeros, which a compiled function does without computing anything.
        if all(type(part).reset_state.__module__.startswith("keras.") for part in parts):
            _reset_together(metrics, [variable for metric in metrics for variable in metric.variables])
        else:
            super().reset_metrics()


def make_function(model: Any, phase: str, force: bool = False) -> Step:
    if force or getattr(model, f"{phase}_function") is None:
        setattr(model, f"{phase}_function", Step(model, f"{phase}_step"))
    return getattr(model, f"{phase}_function")


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(Steps, method)


def build_ahead(model: Any, phase: str, first_batch: Callable[[], Any]) -> None:
    """Make the weights, and for training the optimizer's state, before callbacks look for them.

    Losses and metrics are built by the step's own trace. So is everything where the step is overridden:
    such a model may have no `call`, or give its optimizer only some of the weights.
    """
    if getattr(model, f"{phase}_function") is not None:
        return
    if takes_state(model, f"{phase}_step"):  # All of its state must exist before it runs.
        if phase != "predict" or not model.built:
            model._symbolic_build(data_batch=first_batch())
        return
    is_custom = overrides(model, f"{phase}_step")
    if not all(layer.built for layer in model._flatten_layers()):
        if is_custom:
            return
        x = unpack_x_y_sample_weight(first_batch())[0]
        if any(map(is_text, tree.flatten(x))):
            return
        try:
            compute_output_spec(lambda x: forward(model, x, training=False), x)
        except TracedValueError:
            return  # The step will say so, and build the model op by op.
        except ValueError as error:
            if "create a variable while in a stateless scope" not in str(error):
                raise
            return  # Keras makes a stateful RNN's state from a value, which only the step's trace allows.
    if phase == "train" and not is_custom and model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
