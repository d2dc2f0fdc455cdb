"""The binary layers: exact on every kind of device, trained straight through, and the same on JAX."""

import importlib
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend import cli, reference
from keras_gpubackend.cli import tune
from keras_gpubackend.compiler import compile
from keras_gpubackend.core import bind
from keras_gpubackend.engine import tuning_file
from keras_gpubackend.layers import BinaryConv2D, BinaryDense
from keras_gpubackend.runtime import selection
from tests.standin.harness import kernels_run, on_standin
from tests.support import binary_cases
from tests.support.binary_cases import case, expected, sign, values
from tests.support.graphs import trace
from tests.support.jax_process import on_jax
from tests.support.oclgrind import simulated
from tests.support.opencl_1_1 import only_opencl_1_1  # noqa: F401 - It holds for every test here.
from tests.support.skeletons import imitating

pytestmark = pytest.mark.usefixtures("on_reference")
PROFILES = ["cpu-8", "cpu-16", "mali-t628", "intel-hd630"]
MORE_PROFILES = [
    pytest.param(p, marks=pytest.mark.exhaustive) for p in ("cpu-4", "mali-g610", "videocore-iv")
]
ON_CUDA = on_standin(GPUBACKEND_DEVICE="cuda:0", GPUBACKEND_STRICT="1")


def test_hamming_counts_the_bits_that_differ():
    a = np.uint32([[[[0b1011, 2**31]], [[0, 0]]]])
    b = np.uint32([[[[0b1011, 0b0110, 2**32 - 1], [2**31, 0, 2**32 - 1]]]])
    assert reference.evaluate("hamming", [a, b], {})[0].tolist() == [[[0, 4, 60], [4, 2, 64]]]
    with pytest.raises(ValueError, match=r"\[hamming\] Needs uint32"):
        trace(lambda a, b: bind("hamming", a, b), a, b[:, :, :1])


def test_the_reference_equals_numpy():
    binary_cases.check(binary_cases.rows() + binary_cases.padded() + binary_cases.geometries())


def test_every_geometry_equals_numpy(device):
    binary_cases.check(binary_cases.geometries())


@pytest.mark.parametrize("profile", PROFILES + MORE_PROFILES)
def test_any_length_of_row_and_same_padding_equal_numpy(profile):
    with selection.use_device(imitating(profile)):
        binary_cases.check_edges()


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", PROFILES + MORE_PROFILES)
def test_other_sizes_equal_numpy(profile):
    with selection.use_device(imitating(profile)):
        binary_cases.check(binary_cases.geometries(), every_layer=True)
        for seed in range(3):
            binary_cases.check(binary_cases.random_sizes([seed, *profile.encode()]))


@ON_CUDA
def test_cuda_equals_numpy():
    binary_cases.check_edges()
    assert kernels_run()


@pytest.mark.exhaustive
@ON_CUDA
def test_cuda_equals_numpy_at_other_sizes():
    binary_cases.check(binary_cases.geometries() + binary_cases.random_sizes(1))


def run_simulated(profiles, lengths):
    for profile in profiles:
        with selection.use_device(simulated(profile)):
            binary_cases.check_edges(lengths)


@pytest.mark.parametrize(
    ("profiles", "lengths"),
    [
        (["cpu-8", "mali-t628", "intel-hd630"], [33]),
        pytest.param([*PROFILES, "mali-g610"], list(binary_cases.SIZES), marks=pytest.mark.exhaustive),
    ],
    ids=["some", "all"],
)
def test_oclgrind_finds_no_fault(oclgrind, profiles, lengths):
    assert not (findings := oclgrind(run_simulated, profiles, lengths)[1]), findings


def small_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((4, 4, 2)),
            BinaryConv2D(5, 3, padding="same", binarize_input=False, bias_initializer="uniform"),
            keras.layers.Rescaling(1 / 4),
            BinaryConv2D(6, 3, strides=2, padding="same", bias_initializer="uniform"),
            keras.layers.Rescaling(1 / 8),
            keras.layers.Flatten(),
            BinaryDense(3, bias_initializer="uniform"),
        ]
    )


def predict_and_train(path):
    model, x = keras.saving.load_model(path), values(6, 4, 4, 2)
    before = model.predict_on_batch(x)
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.train_on_batch(x, values(6, 3))
    return before, model.get_weights()


def test_a_saved_model_predicts_and_trains_on_jax_as_it_does_here(device, tmp_path):
    model = small_model()
    model.save(path := tmp_path / "binary.keras")
    (ours, our_weights), (theirs, their_weights) = predict_and_train(path), on_jax(predict_and_train, path)
    np.testing.assert_array_equal(ours, theirs)
    for initial, actual, wanted in zip(model.get_weights(), our_weights, their_weights, strict=True):
        assert np.any(actual != initial)
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)


def test_a_fresh_process_loads_the_layers_with_keras_alone(tmp_path):
    model = small_model()
    model.save(tmp_path / "binary.keras")
    np.save(tmp_path / "x.npy", x := values(2, 4, 4, 2))
    program = """import sys; sys.modules["tensorflow"] = None  # It is slow to import.
import keras, numpy as np, os
os.chdir(sys.argv[1])
np.save("y.npy", keras.saving.load_model("binary.keras")(np.load("x.npy")))"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), model(x))


def test_profile_and_tune_take_a_saved_binary_model(kernel_device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tuning_file, "path", lambda: tmp_path / "tuning.json")
    keras.Sequential([keras.Input((2048,)), BinaryDense(256, name="signs")]).save("binary.keras")
    monkeypatch.setattr(tune, "search", lambda searches, _: next(searches[0].steps()))
    assert cli.main(["profile", "binary.keras"]) == cli.main(["tune", "binary.keras"]) == 0
    out, errors = capsys.readouterr()
    assert "signs" in out and " bits " in out and "other results" not in errors


def test_gradients_pass_straight_through_signs_from_minus_one_to_one():
    (x, [layer]), upstream = case((5, 40), BinaryDense(7)), values(5, 7)
    kernel, inputs = layer.get_weights()[0], ops.convert_to_tensor(x)
    with keras_gpubackend.GradientTape() as tape:
        tape.watch(inputs)
        loss = ops.sum(layer(inputs) * upstream)
    of_inputs, of_kernel = tape.gradient(loss, [inputs, layer.kernel])
    np.testing.assert_array_equal(of_inputs, upstream @ sign(kernel).T * (np.abs(x) <= 1))
    np.testing.assert_array_equal(of_kernel, sign(x).T @ upstream * (np.abs(kernel) <= 1))


@pytest.mark.parametrize(("constraint", "lowest"), [(None, -1), ("non_neg", 0)])
def test_training_clips_the_kernel_after_the_users_constraint(constraint, lowest):
    layers = BinaryConv2D(4, 2, kernel_constraint=constraint), BinaryDense(3, kernel_constraint=constraint)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3, 3, 5)), layers[0], keras.layers.Rescaling(0.1), layers[1]])
    model = keras.models.clone_model(model)  # Through the configs.
    model.compile(keras.optimizers.SGD(1e4), "mse")
    model.train_on_batch(values(4, 3, 3, 5), values(4, 2, 2, 3))
    assert [(kernel.min(), kernel.max()) for kernel in model.get_weights()[::2]] == [(lowest, 1)] * 2


def test_infinities_nan_integers_and_no_rows_have_signs_too(device):
    _, [layer] = case((1, 5), BinaryDense(2))
    for x in np.float32([[np.inf, -np.inf, np.nan, -0.0, -1e-30]]), np.uint8([[0, 1, 2, 200, 255]]):
        np.testing.assert_array_equal(layer(x), expected(layer, x))
    assert layer(np.zeros((0, 5))).shape == (0, 2)


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_narrow_floats_round_only_the_result(policy):
    layer, x = BinaryDense(3, use_bias=False, kernel_initializer="ones", dtype=policy), np.ones((2, 4099))
    wanted = np.full((2, 3), 4099).astype(layer.compute_dtype)
    np.testing.assert_array_equal(ops.convert_to_numpy(layer(x)), wanted, strict=True)


def test_the_layers_work_in_loops_under_vectorized_map_and_on_images_of_any_size():
    x, [layer] = case((3, 2, 4, 5, 33), BinaryDense(4))
    for mapped in ops.map, ops.vectorized_map:
        np.testing.assert_array_equal(mapped(layer, x), expected(layer, x))
    model = keras.Sequential([keras.Input((None, None, 33)), BinaryConv2D(4, 3, strides=2, padding="same")])
    for images in x[0], x[1, :, :3, :2]:
        np.testing.assert_array_equal(model.predict_on_batch(images), expected(model.layers[0], images))


def test_quantizing_is_refused():
    with pytest.raises(ValueError, match="cannot be quantized"):
        BinaryDense(3, dtype="int8_from_float32").build((1, 4))
    with pytest.raises(NotImplementedError):
        case((1, 4), BinaryDense(3))[1][0].quantize("int8")


def test_weights_are_packed_once_for_prediction_and_again_when_they_change(kernel_device):
    x, [layer] = case((6, 64), BinaryDense(8))
    model = keras.Sequential([keras.Input((64,)), layer])

    def launches(x):
        before = keras_gpubackend.stats()["launches"]
        np.testing.assert_array_equal(model.predict_on_batch(x), expected(layer, x))
        return keras_gpubackend.stats()["launches"] - before

    assert launches(x) > launches(x) == 2  # One packs the inputs, and one multiplies.
    built = keras_gpubackend.stats()["kernels_compiled"]
    assert launches(x[:5]) == 2
    layer.kernel.assign(-layer.get_weights()[0])
    assert launches(x) > 2 and keras_gpubackend.stats()["kernels_compiled"] == built


@pytest.mark.parametrize("profile", PROFILES)
def test_packing_fuses_with_the_elementwise_ops_and_the_matmul_before_it(profile):
    layers = [
        keras.layers.Activation("tanh"),
        BinaryDense(64),
        keras.layers.BatchNormalization(),
        BinaryDense(8),
    ]
    graph, arrays = trace(keras.Sequential([keras.Input((96,)), *layers]), values(50, 96), tags=["batch"])
    invariant = range(len(arrays), len(graph.inputs))
    plan = compile(graph, imitating(profile).profile, invariant).main
    assert [launch.kernel.name.split("_")[0] for launch in plan.launches()] == ["reduce", "matmul", "matmul"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    keras.utils.set_random_seed(0)
    return importlib.import_module


@pytest.mark.parametrize(("name", "width"), [("binary_mlp", 32), ("binary_convnet", 4)])
def test_the_examples_learn(example, name, width):
    images, labels = np.random.default_rng(0).integers(0, 256, (10, 28, 28)), np.arange(10)
    model = example(name).build_model(width)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.fit(images, labels, epochs=15, verbose=0).history["accuracy"][-1] >= 0.9


def classify(path, images):
    return keras.saving.load_model(path).predict(images, batch_size=200, verbose=0).argmax(axis=1)


@pytest.mark.exhaustive
def test_the_mlp_reaches_85_percent_and_jax_gives_its_answers(device, example, tmp_path, monkeypatch):
    mlp, path = example("binary_mlp"), tmp_path / "mlp.keras"
    monkeypatch.setattr(sys, "argv", ["binary_mlp.py", "--model", str(path)])
    mlp.main(mlp.build_model, "", "binary_mlp", epochs=5)
    images, labels = mlp.load_data()[1]
    answers = classify(path, images)
    assert np.mean(answers == labels) >= 0.85
    np.testing.assert_array_equal(answers, on_jax(classify, path, images))
