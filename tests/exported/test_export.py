"""An exported file gives what the model or the function gave, without Keras."""

import json
import pickle
import runpy
import types
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend import cli
from keras_gpubackend.layers import BinaryDense
from keras_gpubackend.runtime import selection
from keras_gpubackend.src import exporting
from tests.standin import harness
from tests.support import ROOT, rig
from tests.support.graphs import random

pytestmark = pytest.mark.usefixtures("on_reference")
BARE = ROOT / "tests" / "exported" / "bare.py"


def convnet():
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(5, 3), layers.BatchNormalization(), layers.ReLU()]
    model = keras.Sequential(
        [keras.Input((6, 6, 3), dtype="uint8"), *stack, layers.Flatten(), layers.Dense(4)]
    )
    model.set_weights([np.abs(random(*w.shape, seed=n)) / 3 for n, w in enumerate(model.weights)])
    return model, np.random.default_rng(0).integers(0, 256, (3, 6, 6, 3), "uint8")


class Controlled(layers.Layer):
    def build(self, shape):
        self.gate = self.add_weight((2,), "ones")

    def call(self, x):
        doubled = ops.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (0, x))[1]
        return ops.cond(ops.sum(self.gate) > 0, lambda: doubled @ ops.eye(x.shape[1]), lambda: x)


def branching():
    tokens, extra = keras.Input((5,), dtype="int32", name="tokens"), keras.Input((3,), name="extra")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    sequence = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, x))
    score = Controlled()(layers.Concatenate()([layers.LSTM(3)(x), extra]))
    model = keras.Model({"tokens": tokens, "extra": extra}, {"score": score, "rest": [sequence, extra]})
    return model, {"tokens": np.arange(10).reshape(2, 5) % 9, "extra": random(2, 3).astype("float64")}


def narrow():
    stack = [layers.Dense(32), BinaryDense(6), layers.Dense(3, dtype="mixed_bfloat16")]
    model = keras.Sequential([keras.Input((8,), batch_size=2), *stack])
    stack[0].quantize("int8")
    return model, random(2, 8)


def assert_all_close(actual, expected):
    keras.tree.assert_same_structure(actual, expected)
    for got, wanted in zip(*map(keras.tree.flatten, (actual, expected))):
        wanted = np.asarray(wanted, "float32")
        assert got.shape == wanted.shape and np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted)


def run_bare(folder, calls, python=rig.python):
    for name, each in calls.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(each))
    done = python(BARE, folder)
    assert done.returncode == 0, done.stderr
    return {name: pickle.loads((folder / f"{name}.out").read_bytes()) for name in calls}


def assert_files_predict(folder, cases, profile):
    for name, (model, _) in cases.items():
        with selection.use_device(None if profile else "opencl"):
            keras_gpubackend.export(model, folder / f"{name}.kgpu", profile=profile)
    python = harness.python if profile == "jetson-orin" else rig.python
    results = run_bare(folder, {name: [[x]] for name, (_, x) in cases.items()}, python)
    for name, (model, x) in cases.items():
        assert_all_close(results[name][0], model.predict(x, verbose=0))


@pytest.mark.parametrize(
    "profile", [None, "mali-t628", pytest.param("jetson-orin", marks=pytest.mark.exhaustive)]
)
def test_models_of_every_kind_predict_without_keras(tmp_path, profile):
    kinds = (convnet, branching, narrow) if profile != "mali-t628" else (convnet,)
    assert_files_predict(tmp_path, {kind.__name__: kind() for kind in kinds}, profile)


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", [None, "mali-g610", "mali-t628", "jetson-orin"])
@pytest.mark.parametrize("name", ["mobilenet_predict", "resnet50_predict", "lstm_train", "transformer_train"])
def test_the_benchmarks_models_predict_without_keras(tmp_path, name, profile):
    work = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))[name]()
    if name.endswith("predict"):  # With the initial variances, the images would hardly reach the logits.
        for layer in work.model._flatten_layers():
            layer.momentum = 0.0
        work.model(work.x[:2], training=True)
    assert_files_predict(tmp_path, {name: (work.model, work.x[1 : 2 + name.endswith("train")])}, profile)


def test_a_models_file_takes_any_number_of_rows_and_holds_no_raw_statistics(tmp_path):
    (model, x), path = convnet(), tmp_path / "model.kgpu"
    keras_gpubackend.export(model, path, x, profile="mali-t628")
    assert model.layers[2].moving_variance.numpy().tobytes() not in path.read_bytes()
    with selection.use_device("opencl"):
        loaded = keras_gpubackend.load(path)
    for rows in (0, 1, 7, 67):
        batch = np.resize(x, (rows, *x.shape[1:]))
        assert_all_close(loaded(batch), model(batch).numpy())


def test_a_fixed_batch_size_is_padded(tmp_path):
    model, path = (
        keras.Sequential([keras.Input((3,), batch_size=4), layers.Dense(2)]),
        tmp_path / "model.kgpu",
    )
    with selection.use_device("opencl"):
        keras_gpubackend.export(model, path)
        actual = keras_gpubackend.load(path)(x := random(6, 3))
    assert_all_close(actual, x @ model.get_weights()[0])


def rows_of(x):
    return ops.shape(x)[0]


DEPENDS_ON_THE_BATCH = {
    "matching": lambda x: x @ ops.transpose(x),
    "centring": lambda x: x - ops.mean(x, 0),
    "reversing": lambda x: x[::-1],
    "rolling": lambda x: ops.roll(x, 1, 0),
    "running sum": lambda x: ops.cumsum(x, 0),
    "first rows": lambda x: x[:40],
    "doubled rows": lambda x: ops.concatenate([x, -x]),
    "transposing": ops.transpose,
    "squeezing": ops.squeeze,
    "count": lambda x: x / rows_of(x),
    "count of ones": lambda x: x * ops.sum(ops.ones_like(x)),
    "count in an array": lambda x: x * np.full(100, len(x), "float32")[:4],
    "count in a loop": lambda x: ops.fori_loop(0, 2, lambda _, y: y / rows_of(x), x),
    "position": lambda x: x + ops.arange(rows_of(x), dtype="float32")[:, None],
    "any row's branch": lambda x: ops.cond(ops.max(x) > 1, lambda: x, lambda: -x),
    "noise": lambda x, seed=keras.random.SeedGenerator(0): keras.random.dropout(x, 0.5, seed=seed),  # noqa: B008
    "constant": lambda x: ops.ones(4),
}
TREATS_ROWS_ALONE = {
    "flattening": lambda x: ops.reshape(x, (-1,)),
    "zeros": lambda x: [ops.zeros((rows_of(x), 2)), x + ops.zeros_like(x)],
    "class token": lambda x: ops.concatenate([ops.tile(ops.ones((1, 2)), (rows_of(x), 1)), x], 1),
    "sorting": lambda x: [ops.sort(x), *ops.top_k(x, 2), ops.argmax(x, 1)],
    "lookup": lambda x: ops.take(ops.arange(9.0), ops.cast(x, "int32")),
    "resizing": lambda x: ops.image.resize(ops.reshape(x, (-1, 2, 2, 1)), (5, 3)),
    "pooling": lambda x: ops.max_pool(ops.conv_transpose(x[..., None], ops.ones((3, 2, 1)), 2), 2),
    "spectrum": lambda x: ops.rfft(ops.softmax(x)),
}


def model_of(function):
    class Wrapper(keras.Model):
        def call(self, x):
            return function(x)

    return Wrapper()


@pytest.mark.parametrize("name", [*DEPENDS_ON_THE_BATCH, *TREATS_ROWS_ALONE])
def test_a_batch_is_split_only_if_that_changes_no_result(name):
    added = []
    writer = types.SimpleNamespace(header={}, add=lambda rows, *_: added.append(rows))
    exporting._add_model(writer, model_of((DEPENDS_ON_THE_BATCH | TREATS_ROWS_ALONE)[name]), (random(3, 4),))
    assert added == ([3] if name in DEPENDS_ON_THE_BATCH else [1, 2, 3, 4, 8, 16, 32])


def test_a_model_that_mixes_rows_needs_an_example_and_takes_only_its_shapes(kernel_device, tmp_path):
    left, right = keras.Input((4,)), keras.Input((4,))
    model, path = keras.Model([left, right], ops.argmax(left @ ops.transpose(right), -1)), tmp_path / "m"
    with pytest.raises(ValueError, match=r"rest of its batch.*Pass an example"):
        keras_gpubackend.export(model, path)
    x = np.eye(4, dtype="float32")
    keras_gpubackend.export(model, path, x[:3], x[::-1])
    loaded = keras_gpubackend.load(path)
    assert loaded(x[:3], x[::-1]).tolist() == [3, 2, 1]
    with pytest.raises(ValueError, match=r"takes \(3, 4\)"):
        loaded(x, x)


def test_a_stateful_subclass_carries_its_state_from_call_to_call(kernel_device, tmp_path):
    model, x = model_of(gru := layers.GRU(3, stateful=True)), random(2, 5, 4)
    model.gru = gru
    keras_gpubackend.export(model, tmp_path / "m", x)
    loaded = keras_gpubackend.load(tmp_path / "m")
    with selection.use_device(None):
        for _ in range(2):
            assert_all_close(loaded(x), model.predict_on_batch(x))


def test_a_training_step_learns_as_its_function_does_across_a_save_and_a_load(kernel_device, tmp_path):
    stack = [layers.Dense(8, "relu", trainable=False), layers.Dropout(0.3), layers.Dense(2)]
    model, optimizer = keras.Sequential([keras.Input((5,)), *stack]), keras.optimizers.Adam(0.05)

    @keras_gpubackend.jit
    def step(batch, scale):
        with keras_gpubackend.GradientTape() as tape:
            loss = ops.mean(ops.square(model(batch["x"], training=True) - batch["y"])) * scale
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss, "loss", ops.zeros(2)

    batch, path = {"x": random(6, 5), "y": np.ones((6, 2), "float32")}, tmp_path / "step.kgpu"
    keras_gpubackend.export(step, path, batch, 2)
    losses = []
    for _ in range(2):
        loaded = keras_gpubackend.load(path)
        losses += [loaded(batch, 2)[0] for _ in range(10)]
        loaded.save(path)
    np.testing.assert_allclose(losses, [float(step(batch, 2)[0]) for _ in range(20)], rtol=1e-5)
    assert losses[-1] < losses[0] / 2 and loaded(batch, 2)[1] == "loss"
    with pytest.raises(ValueError, match=r"arguments\[1\] was 2 at export"):
        loaded(batch, 3)


def test_what_needs_the_host_is_refused_by_its_layers_name(tmp_path):
    model = keras.Sequential([keras.Input((3, 3)), layers.Lambda(lambda x: ops.qr(x)[0], name="factor")])
    with pytest.raises(ValueError, match=r"in layer '.*factor' runs on the host"):
        keras_gpubackend.export(model, tmp_path / "model.kgpu", profile="mali-g610")
    assert not list(tmp_path.iterdir())


def test_open_shapes_need_an_example(tmp_path):
    with pytest.raises(ValueError, match="Pass an example"):
        keras_gpubackend.export(
            keras.Sequential([keras.Input((None, 3)), layers.Dense(2)]), tmp_path / "m", profile="h100"
        )


def test_the_command_writes_a_file_for_a_device_that_is_not_here(tmp_path, capsys):
    convnet()[0].save(model := tmp_path / "model.keras")
    assert cli.main(["export", str(model), str(tmp_path / "model.kgpu"), "--profile", "Mali-G610"]) == 0
    assert "uint8 (rows, 6, 6, 3)" in capsys.readouterr().out and (tmp_path / "model.kgpu").exists()
    assert cli.main(["export", str(model), str(model), "--profile", "mali-g610"]) == 1
    assert cli.main(["export", str(model), str(tmp_path / "no" / "file"), "--profile", "mali-g610"]) == 1


def test_plan_describes_a_file_and_build_leaves_no_kernel_for_later(tmp_path, capsys, kernel_device):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, "softsign")])
    keras_gpubackend.export(model, path := str(tmp_path / "model.kgpu"))
    assert cli.main(["plan", path]) == 0
    assert "It takes x: float32 (rows, 3).\nIt gives y: float32 (rows, 2)." in capsys.readouterr().out
    loaded = keras_gpubackend.load(path)
    loaded.build()
    with mock.patch.object(kernel_device, "build", side_effect=AssertionError):
        assert_all_close(loaded(random(63, 3)), loaded(random(63, 3)[::-1])[::-1])


def test_plan_gives_the_device_and_the_cost_of_a_file_as_json(tmp_path, capsys):
    model, x = branching()
    keras_gpubackend.export(model, path := str(tmp_path / "model.kgpu"), x, profile="mali-g610")
    assert cli.main(["plan", path, "--json"]) == 0
    about = json.loads(capsys.readouterr().out)
    assert "G610" in about["device"] and about["api"] == "opencl"
    assert {"name": "x['tokens']", "dtype": "int32", "shape": ["rows", 5]} in about["arguments"]
    assert [y["name"] for y in about["results"]] == ["y['score']", "y['rest'][0]", "y['rest'][1]"]
    first, *_, last = about["variants"]
    assert (
        (first["rows"], last["rows"]) == (1, 32) and first["flops"] < last["flops"] and first["floor_ms"] > 0
    )
    assert cli.main(["plan", str(tmp_path / "missing.kgpu")]) == 1


@pytest.mark.parametrize("format", ["tf_saved_model", "openvino", "litert"])
def test_kerass_own_export_points_to_ours_and_to_the_way_round(tmp_path, format):
    with pytest.raises(NotImplementedError, match=r"format='onnx'.*LiteRT.*keras_gpubackend.export"):
        convnet()[0].export(tmp_path / "exported", format=format)


@pytest.mark.exhaustive
def test_the_example_classifies_and_learns_on_the_board(tmp_path):
    examples = ROOT / "examples"
    assert rig.python(examples / "export_on_laptop.py", tmp_path, "--steps", "200").returncode == 0
    lines = rig.python(examples / "export_on_board.py", tmp_path).stdout.splitlines()
    plain, mirrored, tuned = (float(line.split()[-1]) for line in lines)
    assert plain > 0.75 and tuned > mirrored + 0.05
