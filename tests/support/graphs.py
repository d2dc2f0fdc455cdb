"""Running one function of tensors on a device and on the reference. Needs no Keras."""

import numpy as np

from keras_gpubackend import ir, reference
from keras_gpubackend.core import Trace, array
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir import dtypes

# A narrow float's sum may round to the neighbour of the reference's: one unit in the last place.
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}


def random(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtype in dtypes.FLOATS:
        return np.asarray(rng.standard_normal(shape)).astype(dtypes.NUMPY[dtype])
    return np.asarray(rng.integers(0, 2, shape) if dtype == "bool" else rng.integers(-9, 10, shape)).astype(
        dtype
    )


def trace(function, *arrays, tags=()):
    """`tags` names the leading axes of the first array, as the trainer names the batch and time."""
    with Trace() as traced:
        shapes = [x.shape for x in arrays]
        if tags:
            shapes[0] = (*map(ir.Dim.named, tags, shapes[0]), *shapes[0][len(tags) :])
        results = function(*(traced.argument(s, dtypes.canonical(x.dtype)) for s, x in zip(shapes, arrays)))
        graph, captured = traced.graph(results if isinstance(results, list | tuple) else [results])
    return graph, [*arrays, *(x.numpy() for x in captured)]


def run(program, arrays):
    return [y.numpy() for y in array.run(program, [array.Array.on_host(x) for x in arrays])]


def assert_same(actual, expected, label=""):
    """Integers are equal. Floats are close, against the largest of them, with NaN and infinity in place."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    name = dtypes.canonical(expected.dtype)
    if name not in dtypes.FLOATS:
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    actual, expected = actual.astype("float64"), expected.astype("float64")
    tolerance, scale = TOLERANCES.get(name, 0), np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, err_msg=label)


def check(device, function, *arrays, tags=(), invariant=()):
    """Assert that the compiled `function` agrees with the reference, and return the program."""
    graph, arrays = trace(function, *arrays, tags=tags)
    program = Program(graph, device, invariant)
    for number, pair in enumerate(zip(run(program, arrays), reference.run(graph, arrays), strict=True)):
        assert_same(*pair, label=f"output {number}")
    return program


def check_each(device, function, cases):
    """Check `function` on each tuple of arrays, as one graph, so that its kernels are built together."""

    def together(*tensors):
        tensors, results = iter(tensors), []
        for case in cases:
            result = function(*(next(tensors) for _ in case))
            results += result if isinstance(result, list) else [result]
        return results

    return check(device, together, *(x for case in cases for x in case))
