"""What programs from other backends do: JAX's steps, Jacobians, printing, sparse data and conversions."""

import copy
import pickle
import traceback

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers, ops
from matplotlib.figure import Figure

from keras_gpubackend import GradientTape, debug_print, jit, value_and_grad
from tests.support.graphs import random

pytestmark = pytest.mark.usefixtures("on_reference")
both_ways = pytest.mark.parametrize("run", [lambda function: function, jit], ids=["eager", "compiled"])
X, Y = random(12, 3), random(12, 2)


@both_ways
def test_value_and_grad_takes_nested_arguments_several_positions_and_aux(run):
    def loss(weights, x, scale):
        return ops.sum(weights["a"][0] * x) ** 2 * scale, {"x": x}

    weights, x = {"a": [np.float32([1, 2]), None], "unused": np.float32(5)}, np.float32([3, 4])
    (value, aux), (by_weights, by_x) = run(value_and_grad(loss, (0, 1), has_aux=True))(weights, x, scale=2)
    assert (float(value), aux["x"].tolist(), by_x.tolist()) == (242, [3, 4], [44, 88])
    assert (by_weights["a"][0].tolist(), by_weights["a"][1], float(by_weights["unused"])) == (
        [132, 176],
        None,
        0,
    )
    assert float(run(value_and_grad(lambda x: value_and_grad(lambda x: x**3)(x)[1]))(np.float32(2))[1]) == 12


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, X, "scalar"),
        ({}, 1, "floats"),
        ({"has_aux": True}, 1.0, "pair"),
        ({"argnums": 1}, 1.0, "argnums"),
    ],
)
def test_value_and_grad_names_a_mistake(options, x, message):
    with pytest.raises(TypeError, match=message):
        value_and_grad(ops.square, **options)(x)


class Stateless(keras.Sequential):
    def loss_of(self, trainable, others, x, y):
        y_pred, others = self.stateless_call(trainable, others, x, training=True)
        return self.compute_loss(x, y, y_pred), others

    def train_step(self, state, data):
        trainable, others, slots, totals = state
        (loss, others), gradients = value_and_grad(self.loss_of, has_aux=True)(trainable, others, *data)
        trainable, slots = self.optimizer.stateless_apply(slots, gradients, trainable)
        totals = self.metrics[0].stateless_update_state(totals, loss)
        return {"loss": self.metrics[0].stateless_result(totals)}, (trainable, others, slots, totals)

    def test_step(self, state, data):
        loss = self.compute_loss(*data, self.stateless_call(*state[:2], data[0])[0])
        return {"loss": loss}, (*state[:2], self.metrics[0].stateless_update_state(state[2], loss))

    def predict_step(self, state, data):
        return self.stateless_call(*state, data)


def test_steps_with_jaxs_signature_do_what_the_default_ones_do(device):
    outcomes = []
    for kind in (keras.Sequential, Stateless):
        keras.utils.set_random_seed(0)
        model = kind(
            [
                layers.Dense(4, use_bias=False),
                layers.BatchNormalization(),
                layers.Dropout(0.2),
                layers.Dense(2),
            ]
        )
        model.compile(keras.optimizers.Adam(0.1), "mse")
        losses = model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]
        assert model.train_function.is_compiled
        outcomes.append(
            [losses, model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0), *model.weights]
        )
    for expected, actual in zip(*outcomes):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


class Inheriting(keras.Sequential):
    def train_step(self, state, data):
        return super().train_step(state, (data[0], 2 * data[1], data[2]))

    def test_step(self, state, data):
        return super().test_step(state, data=(data[0], 2 * data[1]))

    def predict_step(self, state, data):
        return super().predict_step(state, data)


class Hooked(keras.Sequential):
    def compute_loss_and_updates(self, trainable, others, totals, x, y, sample_weight, **options):
        return super().compute_loss_and_updates(trainable, others, totals, x, 2 * y, sample_weight, **options)


class Helped(keras.Sequential):
    def compute_loss_and_updates(self, trainable, others, x, y, training=False):
        raise AssertionError("A helper with other parameters is not the default steps' to call.")


def test_a_model_inherits_jaxs_steps_and_their_loss():
    outcomes = []
    for kind, y in (keras.Sequential, 2 * Y), (Inheriting, Y), (Hooked, Y), (Helped, 2 * Y):
        keras.utils.set_random_seed(0)
        dense = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")
        model = kind([layers.BatchNormalization(), layers.Dropout(0.2), dense])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "mse", metrics=["mae"])
        history = model.fit(X, y, sample_weight=X[:, 0] ** 2, batch_size=6, epochs=2, verbose=0).history
        assert model.train_function.is_compiled and "mae" in history
        loss = model.evaluate(X, y, verbose=0)[0]
        outcomes.append([history["loss"], loss, model.predict(X, verbose=0), *model.weights])
    for expected, *others in zip(*outcomes):
        np.testing.assert_allclose(others, [expected] * 3, rtol=1e-4, atol=1e-6)


def jax_gradient(model, x):
    import jax

    return jax.value_and_grad(lambda w: ops.sum(x @ w))(model.weights[0].value)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (jax_gradient, r"JAX.*test_porting.py:\d+: return jax.value.*keras_gpubackend.value_and_grad"),
        (lambda model, x: model(x).sum().backward(), "PyTorch.*GradientTape"),
        (lambda model, x: x.at[0].set(1), "JAX.*scatter_update"),
    ],
)
def test_a_step_that_calls_another_framework_is_told_the_line_and_what_to_write(step, message):
    class Custom(keras.Sequential):
        def train_step(self, data):
            return {"loss": step(self, data)}

    model = Custom([keras.Input((3,)), layers.Dense(1)])
    model.compile()
    with pytest.raises(TypeError, match="(?s)" + message):
        model.fit(X, verbose=0)


@both_ways
def test_jacobians(device, run):
    w, unused = keras.Variable(random(3, 2)), keras.Variable(1.0)

    def jacobians(x):
        with GradientTape(persistent=True) as tape:
            tape.watch(x := ops.convert_to_tensor(x))
            y = ops.tanh(x @ w)
        return tape.jacobian(y, {"w": w, "unused": unused}), tape.batch_jacobian(y, x)

    whole, by_rows = run(jacobians)(X)
    slopes = 1 - np.tanh(X @ w.numpy()) ** 2
    np.testing.assert_allclose(whole["w"], np.einsum("bo,bi,op->boip", slopes, X, np.eye(2)), 1e-4, 1e-6)
    np.testing.assert_allclose(by_rows, np.einsum("bo,io->boi", slopes, w.numpy()), 1e-4, 1e-6)
    assert whole["unused"] is None


@both_ways
def test_a_hessian_is_the_jacobian_of_a_gradient(run):
    def hessian(x):
        with GradientTape() as outer:
            outer.watch(x)
            with GradientTape() as inner:
                inner.watch(x)
                y = ops.sum(x**3) + x[0] * x[1]
            slope = inner.gradient(y, x)
        return outer.jacobian(slope, x)

    np.testing.assert_allclose(run(hessian)(ops.convert_to_tensor([1.0, 2.0])), [[6, 1], [1, 12]], 1e-5)


@both_ways
def test_prints_come_in_order_at_each_run_from_loops_and_taken_branches(device, run, capsys):
    @run
    def step(x):
        debug_print("x", {"is": x}, sep="=")
        with GradientTape() as tape:
            tape.watch(x)
            y = ops.scan(lambda y, _: (debug_print("y", y) or y * y, None), x, ops.zeros(2))[0]
        ops.cond(x > 2, lambda: debug_print("large") or x, lambda: x)
        return tape.gradient(y, x)

    assert [float(step(ops.convert_to_tensor(x))) for x in (2.0, 3.0)] == [32, 108]
    lines = capsys.readouterr().out.replace("array(", "").replace(", dtype=float32)", "").splitlines()
    assert lines == ["x={'is': 2.}", "y 2.0", "y 4.0", "x={'is': 3.}", "y 3.0", "y 9.0", "large"]


def test_a_layer_prints_in_each_step_of_fit(device, capsys):
    model = keras.Sequential(
        [keras.Input((3,)), layers.Lambda(lambda x: debug_print(x.shape[0], x.max()) or x), layers.Dense(2)]
    )
    model.compile("sgd", "mse")
    model.fit(X, Y, batch_size=6, shuffle=False, verbose=0)
    assert capsys.readouterr().out.splitlines() == [f"6 {x.max()!s}" for x in np.split(X, 2)]


def test_an_error_from_tracing_ends_at_the_users_line_and_names_the_layer():
    class Wrong(layers.Layer):
        def call(self, x):
            return x + ops.ones((5, 5))

    for call, named in (jit(lambda x: Wrong()(x)), "Wrong.call"), (jit(lambda x: x + ops.ones((5, 5))), ""):
        with pytest.raises(ValueError, match=f"(?s){named}.*broadcast") as raised:
            call(X)
        frames = traceback.extract_tb(raised.value.__traceback__)
        assert frames[-1].filename == __file__ and "ops.ones((5, 5))" in frames[-1].line
        assert sum(frame.filename != __file__ for frame in frames) <= 2


def test_sparse_inputs_and_layers_give_the_dense_result(device):
    numbers, ids = keras.Input((3,), sparse=True), keras.Input((2,), dtype="int32")
    codes = [layers.CategoryEncoding(4, mode, sparse=True)(ids) for mode in ("multi_hot", "count")]
    bins = layers.Discretization([0.0], output_mode="multi_hot", sparse=True)(numbers)
    model = keras.Model(
        [numbers, ids],
        layers.Dense(1, kernel_initializer="ones")(ops.concatenate([numbers, *codes, bins], 1)),
    )
    x = [scipy.sparse.csr_matrix(np.float32([[0, 5, 0], [-1, 0, 0]])), np.int32([[1, 1], [0, 3]])]
    for y in (model.predict(x, verbose=0), model.predict_on_batch(x), model(x)):
        np.testing.assert_array_equal(y, [[5 + 1 + 2 + 1], [-1 + 2 + 2 + 2]])
    with pytest.raises(ValueError, match="pad_sequences"):
        keras.Input((None,), ragged=True)


@pytest.mark.parametrize("make", [ops.convert_to_tensor, keras.Variable])
def test_tensors_and_variables_go_wherever_arrays_do(make):
    scalar, row = make(np.float32(1.5)), make(X[:, 0])
    assert (f"{scalar:.2f}", f"{scalar:>5}", float(scalar), int(scalar)) == ("1.50", "  1.5", 1.5, 1)
    assert (f"{scalar + 0}", str(row[:2] * 0)) == ("1.5", str(X[:2, 0] * 0))
    for same in (
        pickle.loads(pickle.dumps(row)),
        copy.copy(row),
        copy.deepcopy(row),
        np.from_dlpack(row),
        list(row),
    ):
        np.testing.assert_array_equal(same, X[:, 0])
    axes = Figure().subplots()
    np.testing.assert_array_equal(axes.plot(row, row)[0].get_ydata(), X[:, 0])
    np.testing.assert_array_equal(axes.imshow(make(X)).get_array(), X)
    np.testing.assert_array_equal(axes.scatter(row, row).get_offsets()[:, 0], X[:, 0])
    assert axes.hist(row)[0].sum() == len(X) and float(np.median(row)) == np.median(X[:, 0])
