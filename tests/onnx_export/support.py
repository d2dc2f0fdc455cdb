"""Exports a model, checks the file, and runs it on ONNX Runtime."""

import tempfile
from collections import Counter
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime

from keras_gpubackend.runtime.selection import use_device

TOLERANCE = 1e-3  # Relative L2 error.


class Exported:
    def __init__(self, model, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            model.export(path, format="onnx", verbose=False, **options)
            onnx.checker.check_model(path, full_check=True)
            self.model, self.size, self.graph = model, path.stat().st_size, onnx.load(path).graph
            self.session = session_of(path)
        self.operators = Counter(node.op_type for node in self.graph.node)

    def __call__(self, x):
        """Return the results for `x`, which is nested as the model takes it, in a flat list."""
        arrays = [y.astype("float32") if y.dtype.name == "bfloat16" else y for y in keras.tree.flatten(x)]
        return self.session.run(None, dict(zip((y.name for y in self.graph.input), arrays, strict=True)))

    def error(self, x):
        """Return the largest relative error of a result, against `predict` on the reference."""
        with use_device("reference"):
            expected = keras.tree.flatten(self.model.predict_on_batch(x))
        return max(error(*pair) for pair in zip(self(x), expected, strict=True))

    def check(self, *inputs, tolerance=TOLERANCE):
        for x in inputs:
            assert self.error(x) <= tolerance
        return self


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def error(actual, expected):
    expected = np.asarray(expected)
    dtype = "float32" if expected.dtype.name.startswith(("bfloat", "float8")) else expected.dtype
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    if actual.dtype.kind != "f":
        return 0 if np.array_equal(actual, expected) else np.inf
    actual, expected, finite = actual.astype("float64"), expected.astype("float64"), np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    # Where the true result is zero, all that either side computes is rounding noise.
    distance = np.linalg.norm(actual[finite] - expected[finite]) / max(np.linalg.norm(expected[finite]), 1e-2)
    return np.inf if np.isnan(distance) else distance


class Function(keras.Model):
    """A model whose call is `function(*inputs)`, in a layer named "custom"."""

    def __init__(self, function):
        super().__init__(name="custom", autocast=False)
        self.function = function

    def call(self, inputs):
        return self.function(*inputs)


def exported_function(function, *arrays, open_axes=(), **options):
    """Export `function` for arguments like `arrays`, in each of which the `open_axes` are open."""
    specs = [
        keras.InputSpec(
            dtype=x.dtype.name, shape=[None if axis in open_axes else n for axis, n in enumerate(x.shape)]
        )
        for x in arrays
    ]
    return Exported(Function(function), input_signature=[specs], **options)
