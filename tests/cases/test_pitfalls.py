"""For each case of cases/pitfalls.py, in its order, a test of the whole kind of fault."""

import contextlib
import gc
import multiprocessing
import os
import warnings

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import GradientTape, jit, stats
from tests.cases.pitfalls import assert_close, linear_model, normal, sgd_step, sigmoid

pytestmark = pytest.mark.usefixtures("device")


def check(function, arrays, expected, tolerance=1e-4):
    """Compile `function` and compare each of its results."""
    for index, (result, wanted) in enumerate(zip(jit(function)(*arrays), expected, strict=True)):
        try:
            assert_close(result, wanted, tolerance)
        except AssertionError as error:
            raise AssertionError(f"result {index}: {error}") from None


def test_each_activation_follows_each_kind_of_matmul_and_leaves_its_input_intact():
    x, kernel, bias = normal(3, 9, 5), normal(5, 5), normal(5)
    activations = {"relu": lambda z: np.maximum(z, 0), "relu6": lambda z: z.clip(0, 6), "tanh": np.tanh}

    def function(x, kernel, bias):
        products = [
            x @ kernel,
            ops.conv(x, kernel[None]),
            ops.conv_transpose(x, ops.transpose(kernel)[None]),
            ops.depthwise_conv(x, kernel[:1, :, None]),
        ]
        sums = [product + bias for product in products]
        return [*sums, *(getattr(ops, name)(z) for z in sums for name in activations)]

    sums = [*[x @ kernel + bias] * 3, x * kernel[0] + bias]
    check(function, [x, kernel, bias], [*sums, *(f(z) for z in sums for f in activations.values())])


def test_any_axis_may_be_longer_than_65536():
    n = 65_541
    x, small, rows = normal(n, 2), normal(2, 3), np.int32([0, 65_535, 65_536, n - 1])
    x[-1] = 9

    def function(x, small, rows):
        wide = ops.transpose(x)
        products = [x @ small, ops.transpose(small) @ wide, wide @ x / n, x[:, None, :] @ x[:, :, None]]
        return [*products, ops.argmax(wide, axis=1), ops.take(x, rows, axis=0), ops.max_pool(x[None], 2)]

    products = [x @ small, small.T @ x.T, x.T @ x / n, x[:, None, :] @ x[:, :, None]]
    pooled = x[:-1].reshape(1, -1, 2, 2).max(2)
    check(function, [x, small, rows], [*products, [n - 1, n - 1], x[rows], pooled])


def test_each_source_of_noise_draws_anew_in_each_step_and_its_gradient_follows():
    noisy = [layers.Dropout(0.5), layers.Dropout(0.5, seed=1), layers.SpatialDropout1D(0.5)]
    noisy += [layers.GaussianDropout(0.5), lambda x, training: x * keras.random.uniform(x.shape)]

    @jit
    def step(x):
        with GradientTape(persistent=True) as tape:
            tape.watch(x)
            outputs = [layer(x, training=True) for layer in noisy]
        return outputs, [tape.gradient(y, x) for y in outputs]

    draws = set()
    for _ in range(3):
        for output, gradient in zip(*step(np.ones((2, 2, 64), "float32"))):
            np.testing.assert_allclose(gradient, output, rtol=1e-6)
            draws.add(output.numpy().tobytes())
    assert len(draws) == 3 * len(noisy)


def test_nan_survives_wherever_it_stands_in_whatever_takes_an_extreme():
    x = np.where(np.eye(37), np.nan, normal(37, 37)).astype("float32")
    long = normal(20_011)
    long[-3] = np.nan

    def function(x, long):
        pooled = ops.max_pool(x[:, :36, None], 3)[..., 0]
        bounded = [ops.relu6(x), ops.hard_tanh(x), ops.leaky_relu(x), x * 0]
        reduced = [ops.softmax(x), ops.max(x, axis=1), ops.argmax(x, axis=1), ops.max(long), ops.min(long)]
        return [pooled, *bounded, *reduced]

    bounded = [x.clip(0, 6), x.clip(-1, 1), np.where(x < 0, 0.2 * x, x), x * 0]
    reduced = [np.full(x.shape, np.nan), np.full(37, np.nan), np.arange(37), np.nan, np.nan]
    check(function, [x, long], [x[:, :36].reshape(37, 12, 3).max(2), *bounded, *reduced], 1e-6)


def test_a_python_scalar_on_either_side_takes_the_type_of_each_tensor():
    names = ["int8", "uint8", "int16", "uint32", "float16", "bfloat16", "float32"]
    arrays = [np.array([1, 3, 4]).astype(getattr(ml_dtypes, name, name)) for name in names]

    def mixed(x):
        return [x + 2, 9 - x, x * 0.5, 6 / x, x > 2.5, 3 <= x]  # noqa: SIM300

    for name, results in zip(names, jit(lambda arrays: [mixed(x) for x in arrays])(arrays)):
        real = name if "float" in name else "float32"
        assert [result.dtype for result in results] == [name, name, real, real, "bool", "bool"]
        for result, expected in zip(results, mixed(np.array([1.0, 3, 4]))):
            assert_close(result, expected, 1e-6)


def test_pooling_of_any_rank_and_format_ignores_the_padding():
    shapes = [(2, 7, 3), (2, 3, 5, 4), (1, 3, 4, 5, 2)]
    formats = ["channels_last", "channels_first", "channels_last"]

    def function(*arrays):
        pools = [(ops.average_pool, 1), (ops.average_pool, 2), (ops.max_pool, 2)]
        return [pool(x, 3, step, "same", form) for x, form in zip(arrays, formats) for pool, step in pools]

    # Counting a border of zeros would lift either kind of pool above this constant.
    for result in jit(function)(*(np.full(shape, -2, "float32") for shape in shapes)):
        np.testing.assert_allclose(result, np.full(result.shape, -2), rtol=1e-6)


def test_every_way_of_changing_weights_reaches_every_compiled_step(tmp_path):
    x, y, path = normal(8, 5), normal(8, 1), tmp_path / "saved.weights.h5"
    model, saved = linear_model(5, 0.1)
    [weight], forward = model.weights, jit(model)
    model.train_on_batch(x, y)
    model.set_weights([saved])
    model.save_weights(path)
    changes = [
        (lambda: weight.assign(2 * saved), 2 * saved),
        (lambda: jit(weight.assign)(3 * saved), 3 * saved),
        (lambda: model.load_weights(path), saved),
        (lambda: model.set_state_tree({"trainable_variables": tree_of(-saved)}), -saved),
    ]

    def tree_of(value):
        return keras.tree.map_structure(lambda _: value, model.get_state_tree()["trainable_variables"])

    for change, kernel in changes:
        change()
        assert_close(model.predict_on_batch(x), x @ kernel)
        assert_close(forward(x), x @ kernel)
        assert_close(model.test_on_batch(x, y), np.mean((x @ kernel - y) ** 2))
        model.train_on_batch(x, y)
        assert_close(model.predict_on_batch(x), x @ sgd_step(kernel, x, y, 0.1))


def test_nothing_that_a_compiled_call_took_or_gave_changes_afterwards():
    state = keras.Variable(np.zeros(300, "float32"))

    @jit
    def step(x):
        before = state.value
        return [before, state.assign_add(x), x, x[::-1], ops.ones(300)]

    x, held, total = np.empty(300, "float32"), [], np.zeros(300)
    for _ in range(6):
        x[:] = normal(300)
        held += zip(step(x), [total, total + x, x.copy(), x[::-1].copy(), np.ones(300)])
        total = total + x
        held.append((state.value, total))
        ops.convert_to_numpy(held[-2][0])[:] = 7
    for result, expected in held:
        assert_close(result, expected)


def test_hundreds_of_variables_outputs_and_logs_fit_in_one_step():
    class Many(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [self.add_weight(shape=(3,), initializer="ones") for _ in range(150)]

        def train_step(self, x):
            with GradientTape() as tape:
                stacked = ops.stack(list(self.parts))
                loss = ops.sum(stacked * x)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {f"part {index:03}": part[0] for index, part in enumerate(self.parts)}

    model, x = Many(), normal(150, 3)
    model.compile(keras.optimizers.SGD(1.0))
    logs = model.train_on_batch(x, return_dict=True)
    assert_close(np.stack(model.get_weights()), 1 - x)
    assert_close(np.array(list(logs.values())), 1 - x[:, 0])


@pytest.mark.parametrize("cell", [layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell])
def test_a_longer_sequence_makes_no_larger_step_for_any_cell_in_either_direction(cell):
    calls = []

    class Counted(cell):
        def call(self, inputs, states, training=False):
            calls.append(1)
            return super().call(inputs, states, training=training)

    model = keras.Sequential([keras.Input((None, 2)), layers.RNN(Counted(3), go_backwards=True)])
    model.compile("sgd", "mse")
    counts = []
    for length in (5, 300):
        calls.clear()
        assert np.isfinite(model.train_on_batch(normal(2, length, 2), normal(2, 3)))
        counts.append(len(calls))
    assert 0 < counts[1] == counts[0] < 5


def test_no_way_of_calling_a_model_in_a_loop_keeps_memory():
    x, y = normal(8, 5), normal(8, 1)
    model, _ = linear_model(5, 1e-3)
    forward = jit(model)

    def loop(rounds):
        for _ in range(rounds):
            model.fit(x, y, validation_data=(x, y), verbose=0)
            model.predict(x, verbose=0)
            with GradientTape() as tape:
                loss = ops.sum(forward(x))
            tape.gradient(loss, model.weights)[0].numpy()
            forward(x).numpy()
        gc.collect()
        return stats()["device_bytes"], len(gc.get_objects())

    # The plain call is compiled in the fourth round, and then takes a few more to be replayed.
    (held, objects), (later_held, later_objects) = loop(12), loop(40)
    assert later_held == held
    assert later_objects - objects < 40


def doubled_in_a_worker(scope):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with keras.device(scope) if scope else contextlib.nullcontext():
            return ops.ones((200, 200)) * 2, [str(warning.message) for warning in caught]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("scope", [None, "cpu"])
def test_a_forked_worker_computes_with_numpy_and_says_so_unless_it_asked_for_the_cpu(device, scope):
    assert float(ops.sum(ops.ones((200, 200)))) == 40000
    with multiprocessing.get_context("fork").Pool(1) as workers:
        doubled, messages = workers.apply_async(doubled_in_a_worker, [scope]).get(120)

    assert_close(doubled, np.full((200, 200), 2))
    assert ["with NumPy" in message for message in messages] == [True] * bool(device and not scope)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_drop_a_model_and_its_parent_goes_on():
    x, y = normal(8, 5), normal(8, 1)
    held = dict(zip(("model", "kernel"), linear_model(5, 0.1)))
    held["model"].train_on_batch(x, y)

    def drop():
        held.clear()
        gc.collect()
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=drop, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    held["model"].train_on_batch(x, y)
    assert_close(held["model"].weights[0], sgd_step(sgd_step(held["kernel"], x, y, 0.1), x, y, 0.1))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_long_sum_of_narrow_floats_is_kept_in_float32(dtype):
    x = np.random.default_rng(0).uniform(20, 40, (2, 4096)).astype(dtype)
    exact, weights = x.astype("float64"), np.full((4096, 1, 1), 2**-12, dtype)

    def function(x, weights):
        windows = [ops.average_pool(x[..., None], 4096), ops.conv(x[..., None], weights)]
        spread = [ops.var(x, axis=1), ops.std(x, axis=1)]
        return [*(y[:, 0, 0] for y in windows), *spread, ops.cumsum(x / 4096, axis=1)[:, -1]]

    check(
        function,
        [x, weights],
        [exact.mean(1), exact.mean(1), exact.var(1), exact.std(1), exact.mean(1)],
        1e-2,
    )


def test_a_border_is_untouched_by_what_came_before_it_in_any_op_that_has_one():
    x, kernel = normal(2, 6, 3), normal(3, 3, 1)

    def function(x, kernel):
        y = ops.cos(x) + 2  # Not zero at zero.
        updated = ops.slice_update(ops.zeros((2, 8, 3)), (0, 1, 0), y)
        windows = [ops.depthwise_conv(y, kernel, padding="same"), ops.max_pool(-y, 3, 1, "same")]
        return [updated, *windows, ops.tril(y), ops.grad(lambda x: ops.exp(x[:, 1::2]))(x)]

    y = np.cos(x) + 2
    padded, lowest = (np.pad(y, ((0, 0), (1, 1), (0, 0)), constant_values=fill) for fill in (0, np.inf))
    depthwise = sum(padded[:, i : i + 6] * kernel[i, :, 0] for i in range(3))
    pooled = -np.min([lowest[:, i : i + 6] for i in range(3)], axis=0)
    check(
        function,
        [x, kernel],
        [padded, depthwise, pooled, np.tril(y), np.exp(x) * (np.arange(6) % 2)[:, None]],
    )


def test_activations_and_losses_and_their_gradients_stay_finite_far_from_zero():
    x = np.float32([[15, 50, 90, 200, 1e4, 1e8, -15, -50, -90, -200, -1e4, -1e8]])
    wide = x.astype("float64")
    exact = {
        keras.activations.mish: wide * np.tanh(np.logaddexp(0, wide)),
        lambda x: ops.gelu(x, approximate=False): np.maximum(wide, 0),
        ops.log_sigmoid: -np.logaddexp(0, -wide),
        ops.celu: np.maximum(wide, 0) + np.expm1(np.minimum(wide, 0)),
        ops.softmax: wide == 1e8,
        ops.log_softmax: wide - 1e8,
        lambda x: ops.logaddexp(x, -x): abs(wide),
        lambda x: ops.binary_crossentropy(ops.ones_like(x), x, from_logits=True): np.logaddexp(0, -wide),
    }
    check(lambda x: [function(x) for function in exact], [x], exact.values())
    gradients = jit(lambda x: [ops.grad(function)(x) for function in exact])(x)
    assert np.isfinite([gradient.numpy() for gradient in gradients]).all()
    assert_close(gradients[2], sigmoid(-wide))
