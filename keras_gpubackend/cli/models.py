"""Loading a user's model for `profile` and `tune`, and one step of it on made-up data."""

import argparse
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.device import Device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch-size", type=positive(int), default=32, help="default: 32")
    parser.add_argument("--length", type=positive(int), default=128, help="of other open axes; default: 128")
    parser.add_argument("--predict", action="store_true", help="predict, even if the model is compiled")


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    return number


def device_with_kernels() -> Device:
    if (device := selection.current_device()) is None:
        raise ValueError(
            "The reference device has no kernels. Run `python -m keras_gpubackend doctor` to find a device."
        )
    return device


def import_keras() -> Any:
    os.environ.update(KERAS_BACKEND="gpubackend", KERAS_ALLOW_UNOFFICIAL_BACKEND="1")
    keras = importlib.import_module("keras")
    importlib.import_module("keras_gpubackend.layers")  # Keras imports no package to load a layer.
    return keras


def load(path: Path) -> Any:
    if not path.expanduser().exists():
        raise ValueError(f"There is no file {path}. Save a model with model.save('model.keras').")
    try:
        return import_keras().saving.load_model(path.expanduser())
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = str(error).strip().split("\n")[0].partition(" Full object config")[0]
        raise ValueError(
            f"Cannot load {path}: {cause} It must be a .keras file of Keras's layers or ours."
        ) from None


def step_of(model: Any, arguments: argparse.Namespace) -> tuple[str, Callable[[], Any]]:
    """Return what the step is, and the step: training if the model has a loss, else prediction."""
    keras = import_keras()
    tree, rng = keras.tree, np.random.default_rng(0)
    if not getattr(model, "inputs", None):
        raise ValueError(
            "The model does not say what its inputs are. Wrap it in keras.Model(inputs, outputs)."
        )

    def made_up(spec: Any) -> np.ndarray:
        shape = [spec.shape[0] or arguments.batch_size, *(n or arguments.length for n in spec.shape[1:])]
        return rng.random(shape).astype(spec.dtype)  # As integers these are 0, which any table has a row for.

    x = tree.map_structure(made_up, getattr(model, "_inputs_struct", model.inputs[0]))
    if arguments.predict or not model.compiled or model.loss is None or model.optimizer is None:
        return "prediction", lambda: model.predict_on_batch(x)
    # Cross-entropy with sparse labels wants one axis less than the output; other losses want its shape.
    outputs = model.compute_output_spec(tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype), x))
    losses = [
        str(getattr(loss, "__name__", getattr(loss, "name", loss))) for loss in tree.flatten(model.loss)
    ]
    flat = tree.flatten(outputs)
    sparse = ["sparse" in loss.lower() for loss in losses * (len(flat) // len(losses))]
    labels = [np.zeros(y.shape[: len(y.shape) - is_sparse], "float32") for y, is_sparse in zip(flat, sparse)]
    y = tree.pack_sequence_as(outputs, labels)
    return "training", lambda: model.train_on_batch(x, y)
