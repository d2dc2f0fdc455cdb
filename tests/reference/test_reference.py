"""The reference is the oracle for the kernels, so it is checked against definitions written out here."""

import math

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import contractions
from keras_gpubackend.reference import evaluate

pytestmark = pytest.mark.filterwarnings("error")
NAN, INF = np.nan, np.inf


def one(op, /, *arrays, **params):
    [result] = evaluate(op, arrays, params)
    [declared] = ir.primitives.infer(op, [ir.Type(x.shape, x.dtype.name) for x in arrays], params)
    assert isinstance(result, np.ndarray) and (result.shape, result.dtype.name) == declared
    return result


def array(data, dtype="float32"):
    return np.array(data, dtypes.NUMPY[dtype])


@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_each_elementwise_op_returns_an_array_of_the_declared_type_without_warning(shape):
    binary = [
        "pow",
        "atan2",
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "max",
        "min",
        "eq",
        "ne",
        "lt",
        "le",
        "and",
        "or",
        "xor",
        "shift_left",
        "shift_right",
    ]
    for op, allowed in ir.primitives.ELEMENTWISE.items():
        for dtype in allowed:
            one(op, *[np.zeros(shape, dtypes.NUMPY[dtype])] * (3 if "threefry" in op else 1 + (op in binary)))


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_casts_and_heavy_ops_return_the_declared_type(dtype):
    x, indices = np.ones((2, 3, 3), dtypes.NUMPY[dtype]), array([[0, 5], [1, 1]], "int32")
    for target in dtypes.ALL:
        assert one("cast", x, dtype=target).all()
    one("argsort", x)
    windows = one("unfold", x, window=(2,), strides=(1,), dilations=(1,))
    for op in ("max", "min") if dtype == "bool" else ("max", "min", "sum", "prod"):
        one("reduce", x, op=op, axes=(0, 1, 2))
        one("scatter", x, indices, one("gather", x, indices), op=op)
    if dtype != "bool":
        one("cumulate", x, op="sum", axis=1, reverse=True)
        one("fold", windows, sizes=(3,), strides=(1,), dilations=(1,))
        assert (one("matmul", x, x) == 3).all()
        assert (one("conv", x, x, strides=(1,), padding=((0, 0),), dilations=(1,)) == 6).all()


@pytest.mark.parametrize("name", ["erf", "erfc", "lgamma"])
def test_special_functions_are_accurate_to_the_last_place(name):
    x = array([*np.linspace(-8.99, 8.99, 1000), 1e-20, 1, 1.0001, 2.0001, 1e20, INF])
    np.testing.assert_allclose(one(name, x), [getattr(math, name)(v) for v in x.tolist()], rtol=1.2e-7)


@pytest.mark.parametrize(
    ("op", "dtype", "operands", "expected"),
    [
        ("div", "int32", [[7, -7, 7, 7], [2, 2, -2, 0]], [3, -3, -3, 0]),
        ("rem", "int32", [[7, -7, 7, 7], [2, 2, -2, 0]], [1, -1, 1, 0]),
        ("shift_left", "int8", [[1, 1, 1], [7, 8, -1]], [-128, 0, 0]),
        ("shift_right", "int32", [[-8, -8, 8], [1, 32, -1]], [-4, -1, 0]),
        ("round", "float32", [[0.5, 1.5, -2.5]], [0, 2, -2]),
        ("max", "bfloat16", [[NAN, 1], [1, NAN]], [NAN, NAN]),
        ("logistic", "float32", [[-INF, 0, INF]], [0, 0.5, 1]),
        ("threefry", "uint32", [0, 0, 0], 0x6B200159 ^ 0x99BA4EFE),  # Random123's known answer.
        ("threefry_left", "uint32", [0, 0, 0], 0x6B200159),
    ],
)
def test_elementwise_edges(op, dtype, operands, expected):
    found = one(op, *(array(x, dtype) for x in operands))
    np.testing.assert_array_equal(found.astype("float64"), expected)


def test_floats_saturate_into_integers():
    assert one("cast", array([NAN, INF, -1e10, -1.9]), dtype="int32").tolist() == [0, 2**31 - 1, -(2**31), -1]


def test_a_long_sum_along_an_outer_axis_keeps_its_precision():
    found = one("reduce", np.full((10**6, 2), 0.1, "float32"), op="sum", axes=(0,))
    np.testing.assert_allclose(found, 1e5, rtol=1e-6)


def test_nan_wins_an_argmin_and_sorts_last():
    x = array([2, NAN, 1, 1])
    assert one("reduce", x, op="argmin", axes=(0,)) == 1
    assert one("argsort", x).tolist() == [2, 3, 0, 1]


def test_indices_out_of_range_read_nan_and_write_nothing():
    x, indices = array([[[1], [2]]]), array([[1, -1, 1, 2]], "int32")
    np.testing.assert_array_equal(one("gather", x, indices).ravel(), [2, NAN, 2, NAN])
    assert one("scatter", x, indices, array([[[5], [6], [7], [8]]]), op="set").ravel().tolist() == [1, 7]


@pytest.mark.parametrize("chunk", [1, 150, 2**18])
def test_a_grouped_convolution_and_its_adjoints_follow_the_definition(chunk, monkeypatch):
    monkeypatch.setattr(contractions, "CHUNK_ELEMENTS", chunk)
    rng = np.random.default_rng(0)
    x, kernel, upstream = (rng.random(s, "float32") for s in [(3, 7, 5, 4), (3, 2, 2, 6), (3, 3, 6, 6)])
    geometry = {"strides": (2, 1), "padding": ((1, 0), (2, 1)), "dilations": (1, 2)}
    padded = np.pad(x, [(0, 0), *geometry["padding"], (0, 0)])
    y, of_padded, of_kernel = np.zeros_like(upstream), np.zeros_like(padded), np.zeros_like(kernel)
    for i, j, f, p, q, c in np.ndindex(*y.shape[1:], *kernel.shape[:3]):
        at = slice(None), 2 * i + p, j + 2 * q, f // 3 * 2 + c
        y[:, i, j, f] += padded[at] * kernel[p, q, c, f]
        of_padded[at] += upstream[:, i, j, f] * kernel[p, q, c, f]
        of_kernel[p, q, c, f] += padded[at] @ upstream[:, i, j, f]

    np.testing.assert_allclose(one("conv", x, kernel, **geometry), y, 1e-5)
    of_x = one("conv_input_gradient", upstream, kernel, shape=x.shape, **geometry)
    np.testing.assert_allclose(of_x, of_padded[:, 1:, 2:-1], 1e-5)
    found = one("conv_kernel_gradient", x, upstream, shape=kernel.shape, **geometry)
    np.testing.assert_allclose(found, of_kernel, 1e-5)


def test_a_host_function_that_breaks_its_declared_shape_is_refused():
    params = {"function": lambda x: [x], "results": (ir.Type((3,), "float32"),)}
    with pytest.raises(ValueError, match="declared to return"):
        evaluate("host", [array([1, 2])], params)
