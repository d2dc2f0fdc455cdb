"""Steps with the JAX backend's signature, `step(self, state, data)`, and the methods that they inherit."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from keras.src import tree
from keras.src.backend.common.stateless_scope import StatelessScope
from keras.src.trainers.data_adapters.data_adapter_utils import unpack_x_y_sample_weight
from keras.src.trainers.trainer import BaseTrainer

from keras_gpubackend.core import Tensor
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.derivatives import value_and_grad

# For each step, the lists of variables whose values are its state.
_WEIGHTS = "trainable_variables", "non_trainable_variables"
_STATE = {
    "train_step": (*_WEIGHTS, "optimizer.variables", "metrics_variables"),
    "test_step": (*_WEIGHTS, "metrics_variables"),
    "predict_step": _WEIGHTS,
}


def takes_state(model: Any, name: str) -> bool:
    """Say whether the step takes a state, or is a default that must call an overridden stateless loss."""
    step, loss = getattr(model, name), model.compute_loss_and_updates
    if not hasattr(step, "takes_either"):
        return _required_count(step) > 1
    # With other parameters the method is a helper of the model's own steps, as in Keras's guide.
    is_hook = _required_count(loss) == 6 or inspect.getfullargspec(loss).varargs is not None
    is_inherited = getattr(loss, "__func__", None) is StatelessSteps.compute_loss_and_updates
    return name != "predict_step" and is_hook and not is_inherited


def _required_count(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


def run_with_state(model: Any, name: str, batch: Any) -> Any:
    """Give the step its variables' values, and assign those that it returns."""
    variables = operator.attrgetter(*_STATE[name])(model)
    old = tuple([convert_to_tensor(variable) for variable in each] for each in variables)
    results, new = getattr(model, name)(tuple(map(list, old)), batch)
    if name == "predict_step":  # It returns only the variables that are not trainable.
        new = old[0], new
    if list(map(len, new)) != list(map(len, old)):
        raise ValueError(f"{name} must return (results, state), with a state like the one it was given.")
    for variable, before, after in zip(*map(itertools.chain.from_iterable, (variables, old, new))):
        if after is not before:
            variable.assign(after)
    return results


def either_form(step: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Let a default step also take `(state, data)`, which a stateless override passes to `super()`."""

    @functools.wraps(step)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        has_state = len(args) + len(kwargs) == 3
        return (getattr(StatelessSteps, step.__name__) if has_state else step)(*args, **kwargs)

    chosen.takes_either = True  # type: ignore[attr-defined]
    return chosen


def _values(scope: StatelessScope, variables: Sequence[Any]) -> list[Tensor]:
    return [scope.get_current_value(variable) for variable in variables]


class StatelessSteps(BaseTrainer):
    def compute_loss_and_updates(
        self,
        trainable_variables: Any,
        non_trainable_variables: Any,
        metrics_variables: Any,
        x: Any,
        y: Any,
        sample_weight: Any,
        training: bool = False,
        optimizer_variables: Any = None,
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """Return the loss to differentiate, and (the unscaled loss, predictions, and the new values of the
        non-trainable variables and of the metrics' variables)."""
        mapping = [
            *zip(self.trainable_variables, trainable_variables),
            *zip(self.non_trainable_variables, non_trainable_variables),
            *zip(self.metrics_variables, metrics_variables),
            *(zip(self.optimizer.variables, optimizer_variables) if optimizer_variables else ()),
        ]
        with StatelessScope(mapping, collect_losses=True) as scope:
            y_pred = forward(self, x, training)
            loss = self._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=training)
            scaled = self.optimizer.scale_loss(loss) if training and self.optimizer is not None else loss
        updates = _values(scope, self.non_trainable_variables), _values(scope, self.metrics_variables)
        return scaled, (loss, y_pred, *updates)

    def train_step(self, state: Any, data: Any) -> Any:
        weights, non_trainable, optimizer_state, metrics = state
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        (_, (loss, y_pred, non_trainable, metrics)), gradients = value_and_grad(
            self.compute_loss_and_updates, has_aux=True
        )(
            weights,
            non_trainable,
            metrics,
            x,
            y,
            sample_weight,
            training=True,
            optimizer_variables=optimizer_state,
        )
        weights, optimizer_state = self.optimizer.stateless_apply(optimizer_state, gradients, weights)
        logs, metrics = self._update_metrics_variables(metrics, loss, x, y, y_pred, sample_weight)
        return logs, (weights, non_trainable, optimizer_state, metrics)

    def test_step(self, state: Any, data: Any) -> Any:
        weights, non_trainable, metrics = state
        x, y, sample_weight = unpack_x_y_sample_weight(data)
        _, (loss, y_pred, non_trainable, metrics) = self.compute_loss_and_updates(
            weights, non_trainable, metrics, x, y, sample_weight, training=False
        )
        logs, metrics = self._update_metrics_variables(metrics, loss, x, y, y_pred, sample_weight)
        return logs, (weights, non_trainable, metrics)

    def predict_step(self, state: Any, data: Any) -> Any:
        options = {"training": False} if self._call_has_training_arg else {}
        return self.stateless_call(*state, unpack_x_y_sample_weight(data)[0], **options)

    def _update_metrics_variables(self, metrics_variables: Any, *batch: Any) -> tuple[Any, list[Tensor]]:
        """Steps that are copied from the JAX backend call this method, so it has the same name here."""
        with StatelessScope(list(zip(self.metrics_variables, metrics_variables))) as scope:
            logs = update_metrics(self, *batch)
        return logs, _values(scope, self.metrics_variables)


def forward(model: Any, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def update_metrics(
    model: Any, loss: Tensor, x: Any, y: Any, y_pred: Any, sample_weight: Any
) -> dict[str, Any]:
    first = next(leaf for leaf in tree.flatten(x) if leaf is not None)
    model._loss_tracker.update_state(loss, sample_weight=first.shape[0])
    return model.compute_metrics(x, y, y_pred, sample_weight)
