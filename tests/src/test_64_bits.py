"""64-bit types as users meet them, and NumPy's 64-bit data in models that have no use for those."""

import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend import jit
from keras_gpubackend.errors import DeviceError
from keras_gpubackend.runtime.selection import use_device
from tests.support import jax_process, skeletons
from tests.support.libraries import need

pytestmark = pytest.mark.usefixtures("on_reference")
IDS = 7 + np.arange(4) * 2**32


@pytest.fixture
def x64_off():
    keras.config.set_x64_mode("off")
    yield
    keras.config.set_x64_mode("explicit_x64")


@pytest.fixture
def without_64_bits(monkeypatch):
    """A device that has neither doubles nor longs, with no op left to the host for being small."""
    monkeypatch.setenv("GPUBACKEND_STRICT", "1")
    with use_device(device := skeletons.imitating("adreno-304")):
        assert len(device.profile.missing_types) == 3
        yield


def test_timestamps_reach_a_float_input_unwrapped(device):
    times = 1_700_000_000_000 + np.arange(8).reshape(8, 1) * 30 * 86_400_000
    model = keras.Sequential([keras.Input((1,)), layers.Identity()])
    np.testing.assert_array_equal(model.predict(times, verbose=0), times.astype("float32"))
    np.testing.assert_array_equal(model(times), times.astype("float32"))


def test_ids_that_differ_above_32_bits_take_their_own_rows(device):
    inputs, table = keras.Input((), dtype="int64"), np.arange(1009, dtype="float32")[:, None]
    model = keras.Model(inputs, layers.Embedding(1009, 1, weights=table)(ops.mod(inputs, 1009)))
    np.testing.assert_array_equal(model.predict(IDS, verbose=0), table[IDS % 1009])


def test_an_id_that_does_not_fit_an_int32_input_is_refused(device):
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(9, 1)])
    for call in (model, model.predict_on_batch):
        with pytest.raises(OverflowError, match="does not fit int32"):
            call(IDS)


def test_an_index_above_32_bits_is_out_of_range():
    x, first = ops.arange(9.0), [True, False, False, False]
    np.testing.assert_array_equal(~np.isnan(ops.take(x, IDS)), first)
    np.testing.assert_array_equal(~np.isnan(x[IDS.astype("uint64")]), first)
    np.testing.assert_array_equal(ops.sum(ops.one_hot(IDS, 9), 1), first)
    np.testing.assert_array_equal(
        ~np.isnan(ops.sparse_categorical_crossentropy(IDS, ops.ones((4, 9)))), first
    )
    assert ops.scatter(IDS[:, None], ops.ones(4), (9,))[7] == ops.segment_sum(ops.ones(4), IDS, 9)[7] == 1


def test_a_float64_layer_computes_in_float64(device):
    dense, x = layers.Dense(1, kernel_initializer="ones", dtype="float64"), np.array([[1e8 + 1, -1e8]])
    np.testing.assert_array_equal(dense(x), [[1.0]], strict=True)
    np.testing.assert_array_equal(jit(dense)(x), [[1.0]], strict=True)
    model = keras.Sequential([keras.Input((2,), dtype="float64"), dense])
    model.compile(loss=keras.losses.MeanAbsoluteError(dtype="float64"))
    assert model.predict(x, verbose=0) == model.predict_on_batch(x) == 1
    assert model.evaluate(x, np.array([1 + 2.0**-40]), verbose=0) == 2.0**-40
    assert pickle.loads(pickle.dumps(dense(x))).dtype == "float64"


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda x: x < 256, [True] * 3),
        (lambda x: ops.equal(x, -1), [False] * 3),
        (lambda x: x + 256, [256, 300, 511]),
        (lambda x: ops.clip(x, -1, 300), [0, 44, 255]),
        (lambda x: ops.where(x > 0, x, -1), [-1, 44, 255]),
        (lambda x: ops.cast(x, "int32") * 2**40, [0, 44 * 2**40, 255 * 2**40]),
        (lambda x: ops.convert_to_tensor([5 * 2**30, 1]), [5 * 2**30, 1]),
        (lambda x: ops.convert_to_tensor([2**64 - 1, 2**63]), [2**64 - 1, 2**63]),
        (lambda x: ops.arange(2**40, 2**40 + 2), [2**40, 2**40 + 1]),
        (lambda x: ops.round(ops.convert_to_tensor([2**60 + 9, -25, 35]), -1), [2**60 + 4, -20, 40]),
    ],
)
def test_a_python_number_is_never_wrapped(compute, expected):
    assert compute(ops.convert_to_tensor([0, 44, 255], "uint8")).tolist() == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.full((2,), -1, "uint8"),
        lambda: ops.convert_to_tensor([1, 300], "int8"),
        lambda: ops.convert_to_tensor(2**64),
        lambda: ops.ones(2, "uint64") > -1,
    ],
)
def test_a_python_number_that_no_type_at_hand_holds_is_refused(make):
    with pytest.raises(OverflowError, match="does not fit"):
        make()


def test_numpys_float64_does_not_widen_a_tensor():
    x = ops.ones(3)
    assert (x / np.sqrt(3)).dtype == ops.add(x, np.ones(3)).dtype == "float32"
    assert (ops.ones(3, "uint8") / np.float64(255)).dtype == (ops.arange(3) / np.prod([2])).dtype == "float32"
    assert (x + ops.convert_to_tensor(np.ones(3))).dtype == ops.add(np.ones(3), 1).dtype == "float64"


def test_with_the_mode_off_types_are_narrowed_but_no_integer_is_wrapped(x64_off):
    assert [ops.array(np.ones(2, x)).dtype for x in ("int64", "float64")] == ["int32", "float32"]
    assert ops.ones(2, "float64").dtype == "float32"
    with pytest.raises(OverflowError, match="explicit_x64"):
        ops.array(IDS)


def test_a_mode_that_the_user_chose_is_kept():
    program = "import keras_gpubackend, keras; assert keras.config.x64_mode() == 'off'"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"KERAS_X64_MODE": "off"}, check=True)


def test_random_samples_have_all_their_bits():
    uniform = np.array(keras.random.uniform((50,), dtype="float64", seed=1))
    assert (uniform != uniform.astype("float32")).all()
    integers = np.array(keras.random.randint((4000,), -(2**62), 2**63, "int64", seed=1))
    assert integers.min() >= -(2**62)
    assert abs((integers < 0).mean() - 1 / 3) < 0.03 and abs((integers % 2).mean() - 1 / 2) < 0.03


class Tokens(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.dense = layers.Embedding(9, 2, mask_zero=True), layers.Dense(3)
        self.positions = ops.convert_to_tensor(np.linspace(0, 1, 200).reshape(100, 2))

    def call(self, inputs):
        x = self.embedding(inputs["ids"]) + ops.cast(self.positions[:4], "float32")
        return self.dense(ops.sum(x, 1) + inputs["extra"])


def test_numpys_default_types_need_no_64_bits_of_the_device(without_64_bits):
    rng = np.random.default_rng(0)
    x, y = {"ids": rng.integers(9, size=(6, 4)), "extra": rng.random((6, 2))}, rng.integers(3, size=6)
    with use_device(None):
        expected = (model := Tokens())(x)
    np.testing.assert_allclose(model(x), expected, atol=1e-5)
    before = keras_gpubackend.stats()["host_ops"]
    np.testing.assert_allclose(jit(model)(x), expected, atol=1e-5)
    model.compile("sgd", loss := keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    found = model.fit(x, y, sample_weight=np.ones(6), verbose=0).history["loss"]
    assert keras_gpubackend.stats()["host_ops"] == before
    with use_device(None):
        np.testing.assert_allclose(found, [loss(y, expected)], rtol=1e-5)


def test_a_device_without_a_type_names_the_layer_and_the_remedy(without_64_bits):
    with use_device(None):
        model = keras.Sequential([keras.Input((2,)), layers.Dense(1, dtype="float64", name="precise")])
    for call in (model, model.predict_on_batch):
        with pytest.raises(ValueError, match=r"precise' needs float64.*the dtype float32.*set_x64_mode"):
            call(np.ones((3, 2)))


def test_a_file_needs_64_bits_only_if_it_computes_in_them(tmp_path):
    x, ids, path = np.array([[1e8 + 1, -1e8]]), np.array([1]), tmp_path / "file.kgpu"
    with use_device(skeletons.imitating("adreno-304")):
        keras_gpubackend.export(lambda x, ids: ops.take(ops.cast(x, "float32"), ids), path, x, ids)
        assert keras_gpubackend.load(path)(x, ids) == -1e8
    with use_device(skeletons.imitating("intel-hd630")):
        keras_gpubackend.export(ops.sum, path, x)
        assert keras_gpubackend.load(path)(x) == 1
    with use_device(skeletons.imitating("apple-m1")), pytest.raises(DeviceError, match="float_bits of 64"):
        keras_gpubackend.load(path)


def test_float64_attention_keeps_its_digits(device):
    """JAX is no oracle here, since its softmax is float32."""
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 5, 1, 3))
    bias = np.sin(np.arange(25)).reshape(5, 5)
    powers = np.tril(np.exp(query[0, :, 0] @ key[0, :, 0].T / np.sqrt(3) + bias))
    found = jit(ops.dot_product_attention)(query, key, value, bias, is_causal=True)
    np.testing.assert_allclose(found[0, :, 0], powers / powers.sum(1)[:, None] @ value[0, :, 0], rtol=1e-12)


def second_derivatives(x, weights):
    """Return a network's output, its gradient in the input, and the gradients of a penalty on that."""
    if keras.backend.backend() == "jax":
        jax_process.enable_x64()
    with_dtype = {"dtype": "float64"}
    model = keras.Sequential(
        [
            keras.Input((5, 2), **with_dtype),
            layers.Conv1D(3, 2, activation="gelu", **with_dtype),
            layers.LayerNormalization(**with_dtype),
            layers.SimpleRNN(3, **with_dtype),
            layers.Dense(2, activation="softmax", **with_dtype),
        ],
    )
    weights = [
        ops.array(w[: np.prod(v.shape)].reshape(v.shape), "float64") for w, v in zip(weights, model.weights)
    ]

    def output(x, *weights):
        return model.stateless_call(weights, model.non_trainable_variables, x)[0][:, 0]

    def results(*arguments):
        slope = ops.grad(lambda *arguments: ops.sum(output(*arguments)))
        penalty = ops.grad(lambda *arguments: ops.sum(slope(*arguments) ** 2), tuple(range(len(arguments))))
        return [output(*arguments), slope(*arguments), *penalty(*arguments)]

    compiled = sys.modules["jax"].jit if keras.backend.backend() == "jax" else jit
    return [np.array(y) for y in compiled(results)(ops.array(x, "float64"), *weights)]


def test_a_float64_network_with_second_derivatives_agrees_with_jax(device):
    need("jax")
    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((4, 5, 2)), rng.standard_normal((9, 12))
    expected = jax_process.on_jax(second_derivatives, *arguments)
    for ours, theirs in zip(second_derivatives(*arguments), expected, strict=True):
        assert ours.dtype == theirs.dtype == "float64"
        assert np.linalg.norm(ours - theirs) < 1e-10 * np.linalg.norm(theirs)
