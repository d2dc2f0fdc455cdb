"""What `fit`, `evaluate` and `predict` compute, checked against NumPy."""

import copy
import inspect
import threading
import warnings

import keras
import numpy as np
import pytest
from keras import callbacks, layers, ops

from keras_gpubackend import GradientTape
from keras_gpubackend.core import TracedValueError
from keras_gpubackend.errors import DeviceLostError

pytestmark = pytest.mark.usefixtures("on_reference")
rng = np.random.default_rng(0)
X, Y = rng.standard_normal((22, 3), dtype="float32"), rng.standard_normal((22, 1), dtype="float32")
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in (0, 8, 16)]
QUIET = {"verbose": 0, "shuffle": False}


def linear(*before, model_class=keras.Sequential, optimizer=None, **options):
    """A model whose kernel starts as ones and follows `descend`."""
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = model_class([keras.Input((3,)), *before, dense])
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **options)
    return model


def descend(batches, kernel=1.0, rate=0.1):
    kernel = np.broadcast_to(kernel, (3, 1))
    for x, y, *weights in batches:
        error = (x @ kernel - y) * (weights[0][:, None] if weights else 1)
        kernel = kernel - rate * 2 * x.T @ error / len(x)
    return kernel


def assert_kernel(model, expected):
    np.testing.assert_allclose(model.layers[-1].kernel, expected, rtol=1e-4, atol=1e-6)


class Rows(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


class Spy(layers.Layer):
    """Notes the shape of its input each time its Python runs."""

    def __init__(self):
        super().__init__()
        self.__dict__["shapes"] = []

    def call(self, x):
        self.shapes.append(x.shape)
        return x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_fit_evaluate_and_predict_handle_a_last_partial_batch(device, options):
    model = linear(metrics=["mae"], **options)
    history = model.fit(X, Y, batch_size=8, epochs=2, validation_data=(X, Y), **QUIET).history

    kernel = descend(BATCHES * 2)
    assert_kernel(model, kernel)
    expected = [np.mean((X @ kernel - Y) ** 2), np.mean(abs(X @ kernel - Y))]
    np.testing.assert_allclose([history["val_loss"][1], history["val_mae"][1]], expected, rtol=1e-4)
    np.testing.assert_allclose(model.evaluate(X, Y, batch_size=8, verbose=0), expected, rtol=1e-4)
    np.testing.assert_allclose(model.predict(X, batch_size=8, verbose=0), X @ kernel, atol=1e-5)


@pytest.mark.parametrize(
    "data",
    [
        lambda: {"x": X.astype("float64"), "y": Y.astype("float64"), "batch_size": 8},
        lambda: {"x": np.asfortranarray(X), "y": Y[:, 0], "batch_size": 8},
        lambda: {"x": ops.convert_to_tensor(X), "y": ops.convert_to_tensor(Y), "batch_size": 8},
        lambda: {"x": (batch for batch in BATCHES)},
        lambda: {"x": ((ops.convert_to_tensor(x), y) for x, y in BATCHES * 2), "steps_per_epoch": 3},
        lambda: {"x": Rows()},
    ],
    ids=["float64", "strided", "tensors", "generator", "generator of tensors", "PyDataset"],
)
def test_every_kind_of_data_trains_alike(data):
    model = linear()
    model.fit(**data(), **QUIET)
    assert_kernel(model, descend(BATCHES))


def test_an_epoch_takes_no_more_batches_from_a_generator_than_it_uses():
    taken = []
    batches = (taken.append(step) or BATCHES[step % 3] for step in range(100))
    listener = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    model = linear()
    model.fit(batches, steps_per_epoch=2, epochs=3, callbacks=[listener], **QUIET)
    assert len(taken) == 6
    assert_kernel(model, descend(BATCHES * 2))


def test_sample_and_class_weights_scale_the_gradient():
    labels = (Y > 0).astype("float32")
    weights = np.where(labels[:, 0], 3, 0.5).astype("float32")
    for options in ({"sample_weight": weights}, {"class_weight": {0: 0.5, 1: 3}}):
        model = linear()
        model.fit(X, labels, **options, **QUIET)
        model.train_on_batch(X, labels, **options)
        assert_kernel(model, descend([(X, labels, weights)] * 2))


def test_dict_inputs_and_outputs_keep_their_names():
    inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((1,), name="b")}
    model = keras.Model(inputs, {"sum": inputs["a"] + inputs["b"], "copy": layers.Identity()(inputs["b"])})
    model.compile(loss={"sum": "mse", "copy": "mae"})
    x = {"b": Y, "a": X}

    np.testing.assert_allclose(model.predict(x, batch_size=8, verbose=0)["sum"], X + Y)
    logs = model.evaluate(x, {"sum": X, "copy": 0 * Y}, verbose=0, return_dict=True)
    parts = {"sum_loss": np.mean(Y**2), "copy_loss": np.mean(abs(Y))}
    assert logs == pytest.approx({**parts, "loss": sum(parts.values())}, rel=1e-5)


def test_on_batch_methods_report_their_own_batch_alone():
    model = linear(metrics=["mae"])
    for step, (x, y) in enumerate(BATCHES):
        error = x @ descend(BATCHES[:step]) - y
        expected = pytest.approx([np.mean(error**2), np.mean(abs(error))], rel=1e-4)
        assert model.test_on_batch(x, y) == expected
        assert model.train_on_batch(x, y) == expected


def test_a_model_is_traced_once_for_each_batch_size_whatever_method_trains_it():
    spy = Spy()
    model = linear(spy, metrics=["mae"])
    model.fit(X, Y, batch_size=8, epochs=2, verbose=0)
    model.fit(X, Y, batch_size=8, verbose=0)
    model.train_on_batch(*BATCHES[0])
    assert spy.shapes == [(8, 3), (6, 3)]


def test_a_model_without_an_input_has_its_weights_when_training_begins():
    model = keras.Sequential([layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    seen = []
    begin = callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.extend([model.built, model.optimizer.built])
    )
    model.fit((batch for batch in BATCHES), callbacks=[begin], **QUIET)
    assert seen == [True, True]
    assert_kernel(model, descend(BATCHES))


def test_callbacks_get_numbers_change_the_rate_and_stop_training():
    model, losses = linear(), []

    def on_end(batch, logs):
        losses.append(logs["loss"])
        model.optimizer.learning_rate = 0.02
        model.stop_training = batch == 1

    model.fit(X, Y, 8, epochs=5, callbacks=[callbacks.LambdaCallback(on_train_batch_end=on_end)], **QUIET)
    assert [type(loss) for loss in losses] == [float, float]
    assert_kernel(model, descend(BATCHES[1:2], descend(BATCHES[:1]), rate=0.02))


def test_predict_gives_callbacks_each_execution_as_arrays():
    seen = []
    listener = callbacks.LambdaCallback(on_predict_batch_end=lambda batch, logs: seen.append(logs["outputs"]))
    outputs = linear(steps_per_execution=2).predict(X, batch_size=8, callbacks=[listener], verbose=0)
    assert [len(part) for part in seen] == [16, 6]
    np.testing.assert_array_equal(np.concatenate(seen), outputs)


@pytest.mark.parametrize("verbose", [1, 2])
def test_the_progress_bar_ends_at_the_length_of_a_generator(capsys, verbose):
    history = linear().fit((batch for batch in BATCHES * 9), shuffle=False, verbose=verbose).history
    last_line = capsys.readouterr().out.strip().splitlines()[-1]
    assert "27/27" in last_line and f"loss: {history['loss'][0]:.4f}" in last_line


def test_freezing_thawing_and_compiling_anew_make_the_step_stale():
    first = layers.Dense(3, use_bias=False, kernel_initializer="identity")
    model = linear(first)
    model.optimizer.build(model.trainable_weights)
    first.trainable = False
    model.train_on_batch(*BATCHES[0])
    np.testing.assert_array_equal(first.kernel, np.eye(3))

    model.compile(keras.optimizers.SGD(0.02), "mse")
    model.train_on_batch(*BATCHES[0])
    assert_kernel(model, descend(BATCHES[:1], descend(BATCHES[:1]), rate=0.02))

    first.trainable = True
    model.compile("sgd", "mse")
    model.train_on_batch(*BATCHES[0])
    thawed = first.kernel.numpy()
    first.trainable = False
    model.train_on_batch(*BATCHES[0])
    assert not np.array_equal(thawed, np.eye(3))
    np.testing.assert_array_equal(first.kernel, thawed)


def test_predict_follows_a_layer_added_later():
    model = linear()
    before = model.predict_on_batch(X)
    model.add(layers.Rescaling(2.0))
    np.testing.assert_allclose(model.predict_on_batch(X), 2 * before)


def test_a_stateful_rnn_carries_its_state_from_batch_to_batch():
    rnn = layers.SimpleRNN(1, None, kernel_initializer="ones", recurrent_initializer="ones", stateful=True)
    model = keras.Sequential([keras.Input((3, 1), batch_size=2), rnn])
    sums = model.predict(np.ones((6, 3, 1)), batch_size=2, verbose=0)
    np.testing.assert_array_equal(sums[:, 0], [3, 3, 6, 6, 9, 9])
    rnn.reset_state()
    np.testing.assert_array_equal(model.predict_on_batch(np.ones((2, 3, 1))), [[3], [3]])


def test_added_losses_and_regularizers_count_and_leave_no_traced_tensor_behind():
    model = linear(layers.ActivityRegularization(l2=0.5))
    model.layers[-1].kernel.regularizer = keras.regularizers.L1(2.0)
    expected = np.mean((X.sum(1, keepdims=True) - Y) ** 2) + 0.5 * np.sum(X**2) / len(X) + 6
    assert model.test_on_batch(X, Y) == pytest.approx(expected, rel=1e-5)
    assert [float(loss) for loss in model.losses] == [6]


def test_accumulated_gradients_and_their_moving_average_are_written_from_branches(device):
    optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
    model = linear(optimizer=optimizer)
    model.fit(X[:16], Y[:16], batch_size=8, epochs=2, **QUIET)
    assert_kernel(model, descend([(X[:16], Y[:16])] * 2))

    model = linear(optimizer=keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
    model.fit(X[:16], Y[:16], batch_size=8, **QUIET)
    assert_kernel(model, (descend(BATCHES[:1]) + descend(BATCHES[:2])) / 2)


def test_loss_scaling_skips_a_step_that_overflows():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=4.0)
    model = linear(optimizer=optimizer)
    model.train_on_batch(BATCHES[0][0], np.full((8, 1), np.inf))
    model.train_on_batch(*BATCHES[0])
    assert float(optimizer.dynamic_scale) == 2
    assert_kernel(model, descend(BATCHES[:1]))


def test_a_layer_without_supports_jit_is_traced_all_the_same():
    spy = Spy()
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.RandomRotation(0.1), spy, layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((6, 4, 4, 1)), np.ones((6, 4, 4, 1)), batch_size=2, verbose=0)
    assert len(spy.shapes) == 1


def test_an_overridden_step_logs_tensors_of_any_type_and_shape(device):
    class Custom(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with GradientTape() as tape:
                loss = ops.mean((self(x) - y) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            large = self.optimizer.iterations + (2**24 + 2)
            nested = {"row": ops.cast(x[0], "float16"), "positive": loss > 0}
            return {"large": large, "nested": nested, "plain": 1.5, "rate": self.optimizer.learning_rate}

    model = linear(model_class=Custom)
    logs = {name: values[0] for name, values in model.fit(X, Y, 8, **QUIET).history.items()}
    np.testing.assert_array_equal(logs.pop("row"), X[16].astype("float16"))
    assert logs == {"large": 2**24 + 5, "positive": 1, "plain": 1.5, "rate": np.float32(0.1)}
    assert_kernel(model, descend(BATCHES))


class Branching(layers.Layer):
    def call(self, x):
        return x if ops.max(x) < 100 else -x


def test_a_step_that_branches_in_python_runs_op_by_op_after_one_warning():
    model = linear(Branching())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, Y, batch_size=8, epochs=2, **QUIET)
    [warning] = caught
    assert f"{__file__}:{inspect.getsourcelines(Branching.call)[1] + 1}" in str(warning.message)
    assert int(model.optimizer.iterations) == 6
    assert_kernel(model, descend(BATCHES * 2))


def test_strict_mode_refuses_such_a_step_unless_it_is_run_eagerly(monkeypatch):
    monkeypatch.setenv("GPUBACKEND_STRICT", "1")
    with pytest.raises(TracedValueError, match="run_eagerly=True"):
        linear(Branching()).fit(X, Y, verbose=0)
    model = linear(Branching(), run_eagerly=True)
    model.fit(X, Y, batch_size=8, **QUIET)
    assert_kernel(model, descend(BATCHES))


def test_an_op_whose_shape_depends_on_values_makes_the_step_run_op_by_op():
    count = layers.Lambda(lambda x: x * 0 + ops.shape(ops.nonzero(x)[0])[0], output_shape=(3,))
    with pytest.warns(UserWarning, match="ops.nonzero"):
        np.testing.assert_array_equal(linear(count).predict_on_batch(np.eye(3)), [[9]] * 3)


@pytest.mark.parametrize("verbose", [0, 1])
def test_a_fault_met_while_reading_the_logs_is_not_swallowed(monkeypatch, verbose):
    def lost(self):
        raise DeviceLostError("The device is lost.")

    model = linear()
    model.train_on_batch(X, Y)
    monkeypatch.setattr("keras_gpubackend.core.Tensor.numpy", lost)
    for method in (model.fit, model.evaluate):
        with pytest.raises(DeviceLostError):
            method(X, Y, verbose=verbose)


def test_an_interrupted_fit_leaves_a_model_that_saves_and_goes_on(tmp_path):
    def interrupted():
        yield from BATCHES[:2]
        raise KeyboardInterrupt

    model = linear()
    with pytest.raises(KeyboardInterrupt):
        model.fit(interrupted(), **QUIET)
    model.save(tmp_path / "model.keras")
    for twin in (keras.saving.load_model(tmp_path / "model.keras"), copy.deepcopy(model), model):
        twin.train_on_batch(*BATCHES[2])
        assert_kernel(twin, descend(BATCHES))


def test_threads_predict_at_once(device):
    model, results = linear(), {}

    def predict(factor):
        results[factor] = model.predict(factor * X, batch_size=2, verbose=0)

    threads = [threading.Thread(target=predict, args=[factor]) for factor in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for factor in range(4):
        np.testing.assert_allclose(results[factor], factor * X.sum(1, keepdims=True), atol=1e-5)


def test_no_samples_predict_no_rows_and_cannot_be_fitted():
    model = linear()
    assert model.predict(X[:0], verbose=0).shape == (0, 1)
    with pytest.raises(ValueError, match="empty"):
        model.fit(X[:0], Y[:0])


def test_bad_data_gets_an_error_that_names_the_cause_and_harms_nothing():
    model = linear()
    with pytest.raises(ValueError, match=r"\(None, 3\).*\(22, 2\)|value 3.*\(22, 2\)"):
        model.fit(X[:, :2], Y, verbose=0)
    with pytest.raises((TypeError, ValueError), match=r"strings|str"):
        model.train_on_batch(X.astype(str), Y)
    model.fit(X, Y, batch_size=8, **QUIET)
    assert_kernel(model, descend(BATCHES))


def test_a_label_or_a_token_out_of_range_gives_nan(device):
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(4, 3), layers.Flatten()])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = [
        model.test_on_batch(np.array([[0], [x]]), np.array([0, y])) for x, y in [(3, 2), (4, 2), (3, 3)]
    ]
    assert list(np.isnan(losses)) == [False, True, True]


def test_a_model_may_use_any_private_name_that_keras_leaves_free(on_reference):
    class Regressor(keras.Sequential):
        _batches = _prepare = _start = _validate = _measure = 0

        def _forward(self):
            raise AssertionError("The trainer called the user's own helper.")

        _step = _run_epoch = _forward

    model, x = Regressor([keras.Input((2,)), keras.layers.Dense(1)]), np.ones((4, 2), "float32")
    model.compile("sgd", "mse")
    losses = model.fit(x, x[:, :1], epochs=2, validation_data=(x, x[:, :1]), verbose=0).history["val_loss"]
    assert losses[1] < losses[0]
    np.testing.assert_array_equal(model.predict(x, verbose=0), model.predict_on_batch(x))
