"""Conversion, variables, scopes, shape inference and the core ops."""

import copy
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend import GradientTape, ir, jit
from keras_gpubackend.runtime import selection
from keras_gpubackend.src.convert import promote

pytestmark = pytest.mark.usefixtures("on_reference")
output_spec = keras.src.backend.compute_output_spec


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, "int32"),
        (1.0, "float32"),
        (True, "bool"),
        ([[1, 2.5]], "float32"),
        ([], "float32"),
        (range(3), "int32"),
        (np.arange(3), "int64"),
        (np.ones(2, "uint64"), "uint64"),
        (np.float64(2), "float64"),
        (2**40, "int64"),
        (np.ones(2, "float16"), "float16"),
        (np.arange(3, dtype=">i4"), "int32"),
        (np.array([1, 2.5], object), "float64"),
        (ir.Dim.named("batch", 7), "int32"),
    ],
)
def test_arrays_keep_their_type_and_pythons_numbers_take_32_bits(value, dtype):
    tensor = ops.convert_to_tensor(value)
    assert tensor.dtype == dtype
    np.testing.assert_array_equal(tensor, np.asarray(value))
    assert ops.cast(value, "float64").dtype == "float64"


def test_a_tensor_shares_no_memory_with_the_arrays_around_it():
    source = np.ones(3, "float32")
    tensor = ops.convert_to_tensor(source)
    source[0] = ops.convert_to_numpy(tensor)[1] = keras.Variable(tensor).numpy()[2] = 5
    np.testing.assert_array_equal(tensor, [1, 1, 1])


def test_a_list_that_holds_tensors_keeps_their_gradients():
    w = keras.Variable(2.0)
    with GradientTape() as tape:
        matrix = ops.convert_to_tensor([[w, 1], [w * w, np.float32(3)]])
    np.testing.assert_array_equal(matrix, [[2, 1], [4, 3]])
    assert float(tape.gradient(matrix, w)) == 5


def test_python_numbers_are_weak_and_numpy_scalars_are_not():
    half, small = np.ones(1, "float16"), np.ones(1, "int8")
    cases = [(half, 2.0), (small, 2), (small, 2.0), (half, np.float32(2)), (True, 2), (small, half)]
    expected = ["float16", "int8", "float32", "float32", "int32", "float16"]
    assert [{x.dtype for x in promote(*case)} for case in cases] == [{dtype} for dtype in expected]


@pytest.mark.parametrize(
    ("value", "options", "error", "remedy"),
    [
        (["a"], {}, TypeError, "TextVectorization"),
        ([1j], {}, TypeError, "pair of real"),
        ([[1], [1, 2]], {}, ValueError, "pad_sequences"),
        ([1], {"ragged": True}, ValueError, "pad_sequences"),
        (None, {}, ValueError, "Pass numbers"),
        (2**40, {"dtype": "int32"}, OverflowError, "wider dtype"),
    ],
)
def test_what_cannot_be_a_tensor_is_refused_with_the_way_round(value, options, error, remedy):
    with pytest.raises(error, match=remedy):
        ops.convert_to_tensor(value, **options)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_variable_is_independent(duplicate):
    original = keras.Variable([1.0, 2.0], trainable=False, name="original")
    twin = duplicate(original)
    twin.assign_add(1.0)
    twin.trainable = True
    with GradientTape() as tape:
        y = original * twin

    np.testing.assert_array_equal(y, [2, 6])
    assert twin.name == "original"
    assert [gradient is None for gradient in tape.gradient(y, [original, twin])] == [True, False]


def test_an_array_on_the_left_of_a_variable_gives_a_tensor():
    assert ops.is_tensor(np.ones(2, "float32") * keras.Variable([1.0, 2.0]))


def test_ops_are_labelled_with_the_path_of_their_layer():
    origins = []
    spy = layers.Lambda(lambda x: origins.append(ir.origin.get()) or x, output_shape=(2,), name="spy")
    keras.Sequential([spy], name="outer")(np.ones((1, 2)))
    assert (origins[-1], ir.origin.get()) == ("outer/spy", "")


def test_a_device_scope_chooses_the_device_and_names_those_present():
    with keras.device("CPU:0"):
        device = selection.current_device()
        assert device is None or not device.driver.is_gpu
    with pytest.raises(ValueError, match="reference"), keras.device("gpu:99"):
        pass
    for name in keras.distribution.list_devices():
        with keras.device(name):
            assert float(ops.sum(ops.ones(3))) == 3


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x, (None, None, 83)),
        (lambda x: ops.reshape(x, (-1, 83)), (None, 83)),
        (lambda x: ops.sum(x, axis=(0, 1)), (83,)),
        (lambda x: ops.zeros((int(x.shape[1]) + 1, 89)), (None, 89)),
        (lambda x: x[:, : x.shape[1] % 2], (None, None, 83)),
        (lambda x: x + ops.repeat(x[:, ::2], 2, axis=1), (None, None, 83)),
        (lambda x: x + ops.ones((20, 83))[: x.shape[1]], (None, None, 83)),
    ],
)
def test_shape_inference_finds_the_unknown_sizes_without_computing(function, shape):
    before = keras_gpubackend.stats()
    assert output_spec(function, keras.KerasTensor((None, None, 83))).shape == shape
    assert keras_gpubackend.stats() == before


def test_shape_inference_changes_no_variable_and_survives_a_python_branch():
    count = keras.Variable(0.0)

    def function(x):
        count.assign_add(1.0)
        return x[:, :2] if ops.sum(x) > 0 else x[:, 2:]

    assert output_spec(function, keras.KerasTensor((None, 4))).shape == (None, 2)
    assert float(count) == 0


def test_a_sublayer_built_by_shape_inference_sees_none():
    class Outer(layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    outer = Outer()
    outer(keras.Input((None, 3)))
    assert tuple(outer.dense.get_build_config()["input_shape"]) == (None, None, 3)


def test_blocks_are_read_and_written_at_known_and_computed_starts(device):
    x, block = np.arange(60, dtype="float32").reshape(3, 4, 5), -np.ones((1, 2, 5), "float32").cumsum(1)

    def both(x, starts):
        return ops.slice(x, starts, (1, 2, 5)), ops.slice_update(x, starts, block)

    computed = jit(both)
    for starts, (i, j) in [((1, 1, 0), (1, 1)), ((-1, -3, 0), (2, 1)), ((9, 3, 2), (2, 2))]:
        expected = x.copy()
        expected[i : i + 1, j : j + 2] = block
        for read, written in (computed(x, np.array(starts)), computed(x, starts)):
            np.testing.assert_array_equal(read, x[i : i + 1, j : j + 2])
            np.testing.assert_array_equal(written, expected)


def test_a_block_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"\(5,\) does not fit"):
        ops.slice(ops.ones(3), (0,), (5,))


def test_scatters_combine_equal_positions_and_drop_those_out_of_range(device):
    x, updates = np.full((2, 3, 2), 2, "float32"), np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
    indices = np.array([[0, 1], [-1, -1], [0, 1], [0, 3]])
    combiners = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

    @jit
    def scattered(x, indices, updates):
        results = {name: ops.scatter_update(x, indices, updates, reduction=name) for name in combiners}
        return results, ops.scatter(indices, updates, x.shape), ops.scatter_update(x, indices, updates)

    results, summed, replaced = scattered(x, indices, updates)
    for name, combine in combiners.items():
        expected = x.copy()
        combine.at(expected, tuple(indices[:3].T), updates[:3])
        np.testing.assert_array_equal(results[name], expected)
    np.testing.assert_array_equal(summed, results["add"].numpy() - 2)
    np.testing.assert_array_equal(replaced.numpy()[[0, 1, 1], [1, 2, 0]], [[5, 6], [3, 4], [2, 2]])


def test_training_imports_no_other_framework():
    script = """
import sys
class WithoutJax:  # Keras itself imports JAX where it can.
    def find_spec(self, name, *_):
        if name == "jax":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, WithoutJax())
import keras_gpubackend, keras, numpy as np
x = keras.Input((2,))
model = keras.Model(x, keras.layers.Dense(1)(x + x))
model.compile("adam", "mse")
model.fit(np.ones((4, 2)), np.ones(4), validation_split=0.5)
model.predict(np.ones((4, 2)))
assert not {"tensorflow", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8", "bool"])
def test_dlpack_hands_over_a_copy_both_ways(device, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    for source in ops.transpose(ops.convert_to_tensor(values.T)), keras.Variable(values, dtype=dtype):
        for options in {}, {"device": "cpu"}, {"copy": True}:
            taken = np.from_dlpack(source, **options)
            np.testing.assert_array_equal(taken, values, strict=True)
            taken[...] = 0
        with pytest.raises(BufferError, match="only hand over a copy"):
            np.from_dlpack(source, copy=False)
    given = values.copy()
    takers = ops.convert_to_tensor, ops.convert_to_numpy, keras_gpubackend.jit(lambda x: x)
    taken = [take(OnlyDLPack(given[:, ::-1])) for take in takers]
    given[...] = 0
    for result in taken:
        np.testing.assert_array_equal(np.array(result), values[:, ::-1], strict=True)


def test_dlpack_names_the_way_round_a_dtype_that_it_cannot_carry():
    with pytest.raises(BufferError, match=r"bfloat16.*float32"):
        np.from_dlpack(ops.ones(2, "bfloat16"))
