"""Loading a user's model for a command, and one step of it on random data."""

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_gpubackend.core import TracedValueError
from keras_gpubackend.core.array import Array
from keras_gpubackend.engine.program import Program
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.device import Device

BATCH_SIZE, LENGTH = 32, 128


def add_arguments(parser: argparse.ArgumentParser, default: str = "", predicts: bool = False) -> None:
    what = f"a .keras file, or FILE.py:FUNCTION that returns a model{default and f'; default: {default}'}"
    parser.add_argument("model", nargs="?" if default else None, help=what)
    parser.add_argument("--batch-size", type=positive(int), help=f"default: {BATCH_SIZE}")
    parser.add_argument("--length", type=positive(int), help=f"size of other None axes; default: {LENGTH}")
    if predicts:
        parser.set_defaults(predict=True)
    else:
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


def load(name: str) -> Any:
    """Return a model, or an object that has one as its attribute `model`."""
    file, _, function = name.rpartition(":") if ".py:" in name.lower() else (name, "", "")
    if not (path := Path(file).expanduser()).exists():
        raise ValueError(f"There is no file {path}. Give a file from model.save(), or FILE.py:FUNCTION.")
    keras = import_keras()
    if path.suffix.lower() == ".py":
        sys.path.insert(0, str(path.resolve().parent))  # As for a script, so that it finds its own modules.
        if not callable(make := runpy.run_path(str(path)).get(function.strip().removesuffix("()"))):
            raise ValueError(
                f"{name} names no function. Write {file}:FUNCTION, for one that returns a model."
            )
        if not isinstance(made := make(), keras.Model) and not isinstance(
            getattr(made, "model", 0), keras.Model
        ):
            raise ValueError(f"{name} returned {type(made).__name__}. It must return a keras.Model.")
        return made
    try:
        return keras.saving.load_model(path)
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = str(error).strip().split("\n")[0].partition(" Full object config")[0]
        raise ValueError(
            f"Cannot load {path}: {cause} It must be a .keras file of Keras's layers or ours. For layers of "
            "your own, give FILE.py:FUNCTION."
        ) from None


@dataclass
class Step:
    """Training if there are labels, else prediction."""

    model: Any
    x: Any
    y: Any = None

    @property
    def kind(self) -> str:
        return "prediction" if self.y is None else "training"

    def run(self) -> Any:
        if self.y is None:
            return self.model.predict_on_batch(self.x)
        return self.model.train_on_batch(self.x, self.y)

    def forget(self) -> None:
        """Drop the compiled step, so that the next run compiles it again."""
        self.model.train_function = self.model.predict_function = None

    def trace(self) -> tuple[Program, list[Array]]:
        """Return the step's program and its arguments. Nothing is compiled or run."""
        try:
            compiled, arguments, _ = self.model._trace_on_batch(self.x, self.y)
        except TracedValueError as error:
            raise ValueError(f"The step cannot be compiled. {error}") from None
        if compiled.program is None:
            raise ValueError("The model's results do not depend on its inputs, so it has no kernels.")
        return compiled.program, compiled.inputs(arguments)


def inputs_of(model: Any) -> Any:
    """Return the model's inputs as symbolic tensors, nested as it takes them."""
    keras = import_keras()
    if getattr(model, "inputs", None):
        return getattr(model, "_inputs_struct", model.inputs[0])
    if shapes := getattr(model, "_build_shapes_dict", None):  # A subclass that has been called.
        return keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor((None, *shape[1:])), next(iter(shapes.values()))
        )
    raise ValueError("The model does not say what its inputs are. Call it once, or wrap it in keras.Model.")


def step_of(model: Any, arguments: argparse.Namespace) -> Step:
    keras = import_keras()
    tree, rng, rows = keras.tree, np.random.default_rng(0), arguments.batch_size
    if not isinstance(model, keras.Model):  # A benchmark's workload.
        model, rows = model.model, rows or getattr(model, "batch_size", None)
    specs = inputs_of(model)

    def random_data(spec: Any) -> np.ndarray:
        shape = [
            spec.shape[0] or rows or BATCH_SIZE,
            *(n or arguments.length or LENGTH for n in spec.shape[1:]),
        ]
        # As integers these are 0 and 1, which are valid for any embedding table.
        return (rng.random(shape, "float32") * (1 if "float" in spec.dtype else 2)).astype(spec.dtype)

    x = tree.map_structure(random_data, specs)
    if arguments.predict or not model.compiled or model.loss is None or model.optimizer is None:
        return Step(model, x)
    # Cross-entropy with sparse labels wants one axis less than the output; other losses want its shape.
    outputs = model.compute_output_spec(tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype), x))
    losses = [
        str(getattr(loss, "__name__", getattr(loss, "name", loss))) for loss in tree.flatten(model.loss)
    ]
    flat = tree.flatten(outputs)
    sparse = ["sparse" in loss.lower() for loss in losses * (len(flat) // len(losses))]
    labels = [np.zeros(y.shape[: len(y.shape) - is_sparse], "float32") for y, is_sparse in zip(flat, sparse)]
    return Step(model, x, tree.pack_sequence_as(outputs, labels))
