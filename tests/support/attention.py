"""Compares attention and its gradients on a device with the reference, at sizes that no tile divides."""

import os

import numpy as np

import keras_gpubackend  # noqa: F401 - It must come before Keras.
from keras_gpubackend import reference
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.transforms.gradient import vjp
from tests.support import graphs
from tests.support.graphs import random

# The reference rounds the weights and their gradients to a half type too, but in other places.
TOLERANCES = {"float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}
SPLIT_TOLERANCE = 2e-5  # The relative L2 error of float32 that matrix units multiply as bfloat16 planes.


def case(
    queries, keys, depths=(5, 3), heads=(2, 1), batch=1, dtype="float32", masks=(), bias=None, **pattern
):
    """Return a function and its arrays. `masks` are arrays, and `bias` is an array or None."""
    os.environ.setdefault("KERAS_BACKEND", "gpubackend")
    import keras  # noqa: F401 - This loads the backend, which the other skeletons' cases do not need.

    from keras_gpubackend.src.ops.nn.attention import attend

    shapes = [(queries, heads[0], depths[0]), *((keys, heads[1], depth) for depth in depths)]
    arrays = [random(batch, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    arrays += [] if bias is None else [bias]

    d_output = random(batch, queries, heads[0], depths[1], dtype=dtype, seed=9)

    def function(*tensors):
        floats, (d_output, high, low, *masks) = tensors[: len(arrays)], tensors[len(arrays) :]
        seed = (high, low) if "keep" in pattern else ()

        def forward(query, key, value, bias=None):
            return [attend(query, key, value, bias, masks, None, Pattern(**pattern), seed)]

        results, pull_back = vjp(forward, *floats)
        return [*results, *pull_back([d_output])]

    return function, *arrays, d_output, *map(np.asarray, np.uint32([7, 2**31 + 9])), *masks


def check(device, function, *arrays, tags=()):
    """Assert that `function` agrees with the reference, and return the program."""
    graph, arrays = graphs.trace(function, *arrays, tags=tags)
    compare(program := Program(graph, device), graph, arrays)
    return program


def compare(program, graph, arrays):
    results, dtype = graphs.run(program, arrays), graph.inputs[0].dtype
    is_split = dtype == "float32" and "attention_mma" in kinds(program.executable)
    for number, pair in enumerate(zip(results, reference.run(graph, arrays), strict=True)):
        actual, expected = (x.astype("float64") for x in pair)
        is_finite, label = np.isfinite(expected), f"output {number}"
        if is_split:
            np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite], err_msg=label)
            error = np.linalg.norm(actual[is_finite] - expected[is_finite])
            assert error <= SPLIT_TOLERANCE * np.linalg.norm(expected[is_finite]), label
        else:
            tolerance, scale = TOLERANCES[dtype], np.abs(expected[is_finite]).max(initial=0)
            np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=label)


def kinds(executable):
    """Return the names of its attention kernels without their hashes, sorted."""
    names = [launch.kernel.name for launch in executable.main.launches()]
    return sorted(name.rsplit("_", 1)[0] for name in names if name.startswith("attention"))


def padding(batch, queries, keys):
    """Return a query mask and a key mask, which leave fully masked queries at both ends."""
    rows, columns = random(batch, 1, queries, 1, dtype="bool"), random(batch, 1, 1, keys, dtype="bool")
    rows[0, 0, 1:-2], columns[0, ..., :1] = True, True
    rows[0, 0, 0], rows[0, 0, -2:] = True, False
    rows[-1, 0, 2] = False
    return rows, columns
