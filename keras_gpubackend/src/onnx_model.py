"""Traces a model's prediction, and writes it as ONNX under the model's own names."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from keras.src import tree
from keras.src.backend.common import KerasTensor, global_state
from keras.src.export.export_utils import get_input_signature
from keras.src.layers import InputSpec

from keras_gpubackend import __version__, ir
from keras_gpubackend.core import Cell, Tensor, Trace, lax
from keras_gpubackend.core.labels import labelling
from keras_gpubackend.core.trace import outside_traces
from keras_gpubackend.ir import open_sizes
from keras_gpubackend.onnx_export import file, fusion
from keras_gpubackend.onnx_export.graph import Graph
from keras_gpubackend.onnx_export.layout import View
from keras_gpubackend.onnx_export.operators import LABELS, OPERATORS
from keras_gpubackend.onnx_export.translation import Translator, variable_for
from keras_gpubackend.process import gc_paused
from keras_gpubackend.runtime import selection
from keras_gpubackend.src import open_axes
from keras_gpubackend.src.convert import convert_to_tensor, is_array, to_dtype
from keras_gpubackend.src.open_axes import refusal
from keras_gpubackend.transforms.prune import pruned

OLDEST_OPSET, DEFAULT_OPSET, FLOAT8_OPSET = 13, 18, 19


def write(
    model: Any, path: str | os.PathLike[str], input_signature: Any = None, opset_version: int | None = None
) -> None:
    opset, newest = opset_version, onnx.defs.onnx_opset_version()
    if not (opset is None or (isinstance(opset, int) and OLDEST_OPSET <= opset <= newest)):
        raise ValueError(f"opset_version must be an int from {OLDEST_OPSET} to {newest}, got {opset!r}.")
    prediction = _Prediction(model, _signature(model, input_signature), opset)
    batches, lengths = (
        [n for x in prediction.inputs for n in x.shape[part] if isinstance(n, str)]
        for part in (slice(1), slice(1, None))
    )
    with selection.use_device(None), outside_traces(), gc_paused():
        graph = open_axes.proven(prediction.translated, batches, lengths)
    if demoted := sorted({node.op for node in graph.walk() if node.is_demoted}):
        warnings.warn(
            f"The file computes {', '.join(demoted)} in float32, as ONNX Runtime has no float64 for that.",
            stacklevel=3,
        )
    fusion.fuse(graph)
    names = [*prediction.input_names, *prediction.output_names]
    file.write(Path(path).expanduser(), graph, prediction.opset, model.name, names, __version__)


def _signature(model: Any, given: Any) -> list[Any]:
    """Return the model's arguments, with a shape and a dtype in the place of each tensor."""
    if given is None:
        specs = getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)
        return get_input_signature(model) if specs is None else [specs]

    def spec_of(x: Any) -> Any:
        if is_array(x) or isinstance(x, KerasTensor):  # As in Keras, an example leaves the batch open.
            shape = (None, *x.shape[1:])[: len(x.shape)]
            return InputSpec(dtype=to_dtype(x.dtype), shape=shape, name=getattr(x, "name", None))
        if getattr(x, "shape", None) is None or getattr(x, "dtype", None) is None:
            raise TypeError(
                f"input_signature needs tensors, or keras.InputSpec with a shape and a dtype. Got {x!r}."
            )
        return x

    return tree.map_structure(spec_of, list(given) if isinstance(given, list | tuple) else [given])


def _names(structure: Any, own: Sequence[str | None], default: str) -> list[str]:
    """Name each leaf after its keys if it is in a dict, and else by its `own` name or by its position."""
    paths = [path for path, leaf in tree.flatten_with_path(structure) if leaf is not None]
    own = own if len(own) == len(paths) else [None] * len(paths)
    names = []
    for position, (path, name) in enumerate(zip(paths, own)):
        first_key = next((i for i, key in enumerate(path) if isinstance(key, str)), len(path))
        names.append(".".join(map(str, path[first_key:])) or name or f"{default}_{position}")
    return names


class _Prediction:
    def __init__(self, model: Any, signature: list[Any], opset: int | None) -> None:
        self._model, self._signature = model, signature
        self.opset = opset or 0  # By default the first trace chooses it.
        self._functional = getattr(model, "_functional", None) or model
        self._arrays: dict[Any, np.ndarray] = {}  # Each weight is downloaded once.
        specs = [x for x in tree.flatten(signature) if x is not None]
        declared = [x.name for x in getattr(self._functional, "_inputs", ())]
        declared = declared if len(declared) == len(specs) else [None] * len(specs)
        own = [getattr(x, "name", None) or name for x, name in zip(specs, declared)]
        self.input_names, self.output_names = _names(signature, own, "input"), list[str]()
        self.inputs: list[Any] = []  # In their shapes, an open axis is its name.
        for number, (x, name) in enumerate(zip(specs, self.input_names)):
            stem = name if self.input_names.count(name) == 1 else f"{name}_{number}"
            names = [f"{stem}_axis{axis}" if number or axis else "batch" for axis in range(len(x.shape))]
            shape: Any = tuple(axis if n is None else int(n) for n, axis in zip(x.shape, names))
            self.inputs.append(ir.Type(shape, to_dtype(x.dtype)))

    def translated(self, sizes: dict[str, tuple[str, int]]) -> Graph:
        dims = {axis: open_sizes.named(*named) for axis, named in sizes.items()}
        inputs = [variable_for(ir.Type(tuple(dims.get(n, n) for n in x.shape), x.dtype)) for x in self.inputs]
        with labelling(), Trace() as trace:
            tensors = (
                lax.cast(trace.argument(x.shape or (), x.dtype.name), spec.dtype)
                for x, spec in zip(inputs, self.inputs)
            )
            arguments = tree.map_structure(
                lambda spec: None if spec is None else next(tensors), self._signature
            )
            results = self._model(
                *arguments, **{"training": False} if self._model._call_has_training_arg else {}
            )
            graph, captured = trace.graph(
                [convert_to_tensor(y) for y in tree.flatten(results) if y is not None]
            )
        self.output_names = _names(results, getattr(self._functional, "output_names", ()), "output")
        has_float8 = any(y.dtype.startswith("float8") for node in graph.walk() for y in node.outputs)
        self.opset = self.opset or (FLOAT8_OPSET if has_float8 else DEFAULT_OPSET)
        t = Translator(inputs, self.opset, OPERATORS, LABELS)
        operands = [View.of(x, x.shape or ()) for x in inputs] + [
            View.constant(x.array.numpy()) for x in captured
        ]
        operands += [self._value(t, cell, trace.writes.get(cell)) for cell in trace.reads]
        translated = t.finish(t.inline(pruned(graph), operands))
        translated.prune()
        if node := next((node for node in translated.walk() if node.refusal), None):
            # State belongs to the first layer that reads it.
            readers = (x.origin for x in translated.walk() if any(y is node.outputs[0] for y in x.inputs))
            raise refusal(node.origin or next(readers, ""), node.refusal)
        return translated

    def _value(self, t: Translator, cell: Cell, written: Tensor | None) -> View:
        """Return a variable as the file sees it. `written` is what the prediction assigns to it."""
        if written is None:
            if cell.array not in self._arrays:
                self._arrays[cell.array] = cell.array.numpy()
            return View.constant(self._arrays[cell.array])
        generator = global_state.get_global_attribute("global_seed_generator")
        variables = [*self._model.variables, *([generator.state] if generator else [])]
        if any(
            x.cell is cell and x.name == "seed_generator_state" for x in variables
        ):  # Each run draws anew.
            [seed] = t.node("RandomUniform", [], ["float32"], shape=[2], high=2.0**24)
            return View.of(t.cast(seed, "uint32"), (2,))
        reason = "it keeps state between calls, which a file cannot. Make the state an input and an output"
        [state] = t.refused(reason, [cell.array.dtype])
        return View.of(state, cell.array.shape)
