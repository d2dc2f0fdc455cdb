"""Each row of the table gives the reference's results on ONNX Runtime."""

import zlib

import numpy as np
import pytest
from keras import ops

from keras_gpubackend import ir
from keras_gpubackend.core import bind, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import ELEMENTWISE
from keras_gpubackend.onnx_export.operators import OPERATORS
from tests.onnx_export.support import error, exported_function
from tests.parity.table import all_cases
from tests.support import primitive_cases
from tests.support.graphs import random

pytestmark = pytest.mark.filterwarnings("ignore:The file computes")

PRIMITIVE_CASES = primitive_cases.DIFFERENTIABLE | primitive_cases.OTHERS
# ONNX leaves a NaN in a reduction to the runtime, and an index out of range is an error. The manual says so.
DEFINED_OTHERWISE = ("max 3", "argmax 3", "argmin 3", "take out of range", "take integers out of range")


def assert_agrees(function, *arrays, tolerance=1e-5):
    expected = function(*map(ops.convert_to_tensor, arrays))
    expected = expected if isinstance(expected, list) else [expected]
    actual = exported_function(function, *arrays)(arrays)
    assert [error(a, b.numpy()) <= tolerance for a, b in zip(actual, expected, strict=True)] == [True] * len(
        actual
    )


def test_every_primitive_and_composite_has_a_row():
    traced = {name for name, x in ir.PRIMITIVES.items() if not x.lowered and x.kind is not ir.Kind.MARKER}
    assert traced - {"product"} == set(OPERATORS)  # Only the tuner makes that one.


@pytest.mark.parametrize("name", [name for name in PRIMITIVE_CASES if name != "host"])
def test_a_primitive_gives_the_results_of_the_reference(name):
    function, *shapes = PRIMITIVE_CASES[name]
    rng = np.random.default_rng(0)
    assert_agrees(function, *(primitive_cases.values(rng, shape).astype("float32") for shape in shapes))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_integers_wrap_shift_and_divide_by_zero_as_on_a_device(dtype):
    low, high = dtypes.extremes(dtype)
    values = np.array([0, 1, 2, 7, 31, 40, 100, -1, -3, low, high]).astype(dtype)
    a, b = np.meshgrid(values, values)
    unary = ("neg", "abs", "not")
    names = [name for name, allowed in ELEMENTWISE.items() if dtype in allowed and "threefry" not in name]
    assert_agrees(lambda a, b: [bind(name, *(a, b)[: 2 - (name in unary)]) for name in names], a, b)


def test_casts_saturate_and_bits_are_read_exactly():
    x = np.float32([0, -0.0, 1e-42, -0.9, 1.5, 127.9, 300, -300, 3e9, -3e9, 2**-126, 1e38, np.inf, -np.inf])
    types = "bool", "int8", "uint8", "int32", "uint32", "int64"
    assert_agrees(lambda x: [lax.cast(x, dtype) for dtype in types], np.append(x, np.float32("nan")))
    assert_agrees(
        lambda x, bits: [lax.bitcast(x, "int32"), lax.bitcast(bits, "float32")],
        x,
        x.view("int32"),
        tolerance=0,
    )


@pytest.mark.parametrize("shape", [(1, 0, 3), (2, 1, 0)])
def test_empty_tensors(shape):
    assert_agrees(
        lambda x, y: [ops.sum(x, 1), ops.concatenate([ops.ravel(x), y]), x + 1], random(*shape), random(2)
    )


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.exhaustive] * bool(zlib.crc32(name.encode()) % 6))
        for name, case in all_cases().items()
        if case.compiles and case.inputs and case.name not in DEFINED_OTHERWISE
    ],
)
def test_an_op_of_keras_and_its_gradient_are_exported_unless_they_run_on_the_host(case):
    def function(*tensors):
        values, gradients = case.values_and_gradients(*tensors)
        return [*values, *gradients]

    try:
        assert_agrees(function, *case.arrays(), tolerance=max(case.tolerance, 1e-4))
    except ValueError as refusal:
        assert "runs on the host" in str(refusal)
        assert case.table == "linalg" or case.name.startswith(("logdet", "slogdet", "unique"))
