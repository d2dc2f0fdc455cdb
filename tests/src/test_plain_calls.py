"""A repeated `layer(x)` is compiled, and nobody can tell: each scenario runs with and without that."""

import contextlib
import copy
import cProfile
import gc
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import GradientTape, stats
from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.src import plain_calls
from keras_gpubackend.transforms import taped

pytestmark = [pytest.mark.usefixtures("on_reference"), pytest.mark.filterwarnings("ignore::UserWarning")]

CALLS = 6
REPLAYS = CALLS - plain_calls.EAGER_CALLS


def data(step, *shape):
    return np.random.default_rng(step).standard_normal(shape or (4, 5, 3), dtype="float32")


def tokens(step):
    return np.random.default_rng(step).integers(0, 3, (4, 5)) + np.eye(1, 5, dtype=int)


def mlp(*middle, **options):
    stack = [layers.Dense(4, **options), *middle, layers.Dense(2)]
    return keras.Sequential([keras.Input((5, 3)), *stack])


@pytest.fixture
def replayed(monkeypatch):
    """The class of the layer in each call that was replayed."""
    classes, finish = [], plain_calls._Replay.finish

    def noting(replay, request, tensors):
        classes.append(type(request.layer).__name__)
        return finish(replay, request, tensors)

    monkeypatch.setattr(plain_calls._Replay, "finish", noting)
    return classes


def described(x):
    mask = getattr(x, "_keras_mask", None)
    return (x.dtype, np.array(x), mask if mask is None else np.array(mask)) if ops.is_tensor(x) else x


def assert_unnoticed(make, use, calls=CALLS, tolerance=1e-6):
    """Compare what `use(layer, step)` returns, and the layer's state, with those of an eager run."""
    runs = []
    for scope in plain_calls.eagerly, contextlib.nullcontext:
        keras.utils.set_random_seed(0)
        layer, seen = make(), []
        with scope():
            for step in range(calls):
                results = use(layer, step), layer.losses, [v.value for v in layer.variables]
                seen.append(keras.tree.map_structure(described, results))
        runs.append(seen)
    keras.tree.assert_same_structure(*runs)
    for expected, found in zip(*map(keras.tree.flatten, runs)):
        if isinstance(expected, np.ndarray):
            np.testing.assert_allclose(found.astype(float), expected.astype(float), tolerance, tolerance)
        else:
            assert found == expected


def gradients(layer, step, **options):
    x = ops.convert_to_tensor(data(step))
    with GradientTape() as tape:
        tape.watch(x)
        y = keras.tree.flatten(layer(x, **options))[0]
        loss = ops.sum(ops.cast(y, "float32") ** 2) + sum(layer.losses)
    watched = [v.name for v in tape.watched_variables()]
    found = tape.gradient(loss, [x, *layer.trainable_weights])
    for weight, gradient in zip(layer.trainable_weights, found[1:]):
        if gradient is not None:
            weight.assign_sub(0.01 * gradient)
    return y, found, watched


def two_heads():
    x = keras.Input((5, 3))
    return keras.Model(x, [layers.Dense(2)(x), {"other": layers.Dense(1)(x)}, x])


MODELS = {
    "dropout": lambda: mlp(layers.Dropout(0.5), layers.GaussianNoise(1.0)),
    "moving averages": lambda: mlp(layers.BatchNormalization()),
    "losses": lambda: mlp(layers.ActivityRegularization(0.1), activity_regularizer="l2"),
    "mixed precision": lambda: mlp(activation="gelu", dtype="mixed_bfloat16"),
    "recurrent dropout": lambda: layers.Bidirectional(layers.GRU(2, dropout=0.3, recurrent_dropout=0.3)),
    "masks": lambda: mlp(layers.Masking(), layers.LSTM(3, return_sequences=True)),
    "unused and passed outputs": two_heads,
    "identity": layers.Identity,
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_results_random_bits_losses_and_updates_are_the_eager_ones(replayed, name, training):
    assert_unnoticed(MODELS[name], lambda layer, step: layer(data(step), training=training), tolerance=0)
    assert len(replayed) == REPLAYS


@pytest.mark.parametrize("name", MODELS)
def test_a_tape_gives_the_eager_gradients_and_watches_the_same_variables(replayed, name):
    assert_unnoticed(MODELS[name], lambda layer, step: gradients(layer, step, training=True), tolerance=1e-5)
    assert len(replayed) == REPLAYS


def test_on_a_device_a_call_and_its_gradient_are_one_program_each(kernel_device, replayed):
    assert_unnoticed(MODELS["dropout"], lambda x, step: gradients(x, step, training=True), tolerance=1e-4)
    model, x = mlp(layers.BatchNormalization()), data(0)
    for _ in range(CALLS):
        model(x)
    model.predict_on_batch(x)
    counts = [stats()]
    for call in model, model.predict_on_batch:
        call(x)
        counts.append(stats())
    ours, theirs = np.diff([count["launches"] for count in counts])
    assert ours == theirs and counts[1]["host_ops"] == counts[0]["host_ops"]


def test_calls_that_numpy_would_compute_build_no_kernels_until_there_are_many(kernel_device, monkeypatch):
    monkeypatch.delenv("GPUBACKEND_STRICT")
    small, deep = mlp(), mlp(*(layers.Dense(4) for _ in range(taped.MAX_HOST_OPS)))
    before, x = stats()["launches"], data(0)
    for _ in range(plain_calls.EAGER_CALLS + taped.RUNS_ON_HOST):
        small(x), (expected := deep(x))
    small(x)
    assert stats()["launches"] == before
    np.testing.assert_allclose(deep(x), expected, 1e-4, 1e-6)
    assert stats()["launches"] > before


def test_second_derivatives_and_jacobians_pass_through_a_replay(replayed):
    def use(model, step):
        x = ops.convert_to_tensor(data(step))
        with GradientTape() as outer:
            with GradientTape(persistent=True) as inner:
                inner.watch(x)
                y = model(x)
            penalty = ops.sum(inner.gradient(y, x) ** 2)
        return outer.gradient(penalty, model.weights, unconnected_gradients="zero"), inner.jacobian(y, x)

    assert_unnoticed(lambda: mlp(activation="tanh"), use, tolerance=1e-5)
    assert len(replayed) == REPLAYS


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(layers.SpectralNormalization(layers.Dense(3))),
        lambda: layers.LSTM(2, stateful=True),
    ],
)
def test_a_layer_that_assigns_what_it_computes_with_keeps_its_gradient(make):
    assert_unnoticed(make, lambda layer, step: gradients(layer, step, training=True), tolerance=1e-5)


def test_a_tape_may_watch_a_tensor_that_a_layer_holds():
    def use(layer, step):
        with GradientTape() as tape:
            tape.watch(layer.mean)
            y = layer(data(step))
        return tape.gradient(y, layer.mean)

    def make():
        layer = layers.Normalization(mean=[1.0, 2, 3], variance=[1.0, 4, 9])
        layer.build((4, 5, 3))
        return layer

    assert_unnoticed(make, use)


def test_a_replay_may_be_part_of_a_custom_gradient():
    def use(model, step):
        function = ops.custom_gradient(lambda x: (model(x), lambda upstream: ops.ones_like(x)))
        with GradientTape() as tape:
            y = function(ops.convert_to_tensor(data(step)))
        return tape.gradient(y, model.weights)

    assert_unnoticed(mlp, use)


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(4, 6, mask_zero=True, activity_regularizer="l1")
        self.attention, self.dropout = layers.MultiHeadAttention(2, 3), layers.Dropout(0.5)
        self.norm, self.pool = layers.BatchNormalization(), layers.GlobalAveragePooling1D()

    def call(self, x):
        x = self.embedding(x)
        y = self.dropout(self.attention(x, x), training=True)  # Keras hands this on to the next layer.
        return x, self.pool(self.norm(self.norm(y)))


def test_the_layers_of_a_users_model_are_compiled_one_by_one_and_share_masks_and_context(replayed):
    assert_unnoticed(Encoder, lambda model, step: model(tokens(step)), tolerance=0)
    assert {"Embedding", "MultiHeadAttention", "BatchNormalization"} <= set(replayed)


def test_a_mask_argument_is_attached_to_the_input_and_an_input_is_returned_as_itself(replayed):
    def use(model, step):
        x = ops.convert_to_tensor(data(step))
        outputs = model(x, mask=ops.convert_to_tensor(tokens(step) > 0))
        return x, outputs, outputs[-1] is x

    assert_unnoticed(two_heads, use)
    assert len(replayed) == REPLAYS


def test_a_dict_that_a_layer_writes_to_is_still_written_to():
    def use(layer, step):
        given = {"images": ops.convert_to_tensor(data(step, 2, 4, 4, 3))}
        return layer(given) is given, given

    assert_unnoticed(layers.RandomFlip, use)


def test_augmix_which_draws_differently_in_a_trace_keeps_its_random_bits():
    def make():
        return layers.AugMix((0, 1), num_chains=1, chain_depth=1, all_ops=False)

    assert_unnoticed(make, lambda layer, step: layer(abs(data(step, 1, 4, 4, 3))))


def noting(notes):
    return lambda x: notes.append(np.array(x).sum()) or x


class Noting(layers.Layer):
    def __init__(self, note):
        super().__init__()
        self.note, self.state_size = note, 4

    def call(self, x, states=None):
        return self.note(x) if states is None else (self.note(x), states)

    def compute_output_shape(self, shape):
        return shape


USERS_CODE = {
    "layer": lambda note: mlp(layers.ActivityRegularization(1.0), Noting(note)),
    "lambda": lambda note: mlp(layers.Lambda(note, output_shape=(5, 4))),
    "activation": lambda note: mlp(activation=note),
    "regularizer": lambda note: mlp(activity_regularizer=lambda x: ops.sum(note(x))),
    "mock": lambda note: mlp(activation=mock.Mock(wraps=note)),
}


@pytest.mark.parametrize("name", USERS_CODE)
def test_users_code_runs_once_in_each_call_and_sees_values(replayed, name):
    notes = []
    assert_unnoticed(lambda: USERS_CODE[name](noting(notes)), lambda x, step: x(data(step)), calls=2 * CALLS)
    assert notes[: 2 * CALLS] == notes[2 * CALLS :] and "Sequential" not in replayed and "Dense" in replayed


def test_a_lambda_from_a_file_is_users_code_too(replayed):
    config = layers.Lambda(lambda x: x * 2).get_config()
    layer = layers.Lambda.from_config(config, safe_mode=False)
    for step in range(CALLS):
        layer(data(step))
    assert not replayed


def test_a_trace_that_is_stopped_leaves_no_tensor_in_a_layer():
    def make():
        return layers.LSTM(2, recurrent_dropout=0.5, activation=lambda x: ops.tanh(x))

    assert_unnoticed(make, lambda layer, step: layer(data(step), training=True))


def doubled(method):
    return lambda *args, **kwargs: 2 * method(*args, **kwargs)


CHANGES = {
    "attribute": lambda model, patch: setattr(model.layers[1], "rate", 0.9),
    "frozen": lambda model, patch: setattr(model, "trainable", False),
    "activation": lambda model, patch: setattr(model.layers[0], "activation", ops.tanh),
    "regularizer": lambda model, patch: setattr(model.layers[0].activity_regularizer, "l2", 3.0),
    "added layer": lambda model, patch: model.add(layers.Dense(3)),
    "weights": lambda model, patch: model.set_weights([x + 1 for x in model.get_weights()]),
    "lora": lambda model, patch: model.layers[0].enable_lora(2, b_initializer="ones"),
    "quantized": lambda model, patch: model.quantize("int8"),
    "policy": lambda model, patch: setattr(model.layers[0], "dtype_policy", "mixed_float16"),
    "own call": lambda model, patch: setattr(model.layers[0], "call", doubled(model.layers[0].call)),
    "class's call": lambda model, patch: patch(layers.Dense, "call", doubled(layers.Dense.call)),
    "class's __call__": lambda model, patch: patch(layers.Dense, "__call__", doubled(layers.Dense.__call__)),
    "private method": lambda model, patch: patch(
        layers.BatchNormalization, "_moments", lambda self, x, mask: (ops.zeros(4), ops.ones(4))
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(replayed, name):
    def make():
        patches.undo()
        return mlp(layers.Dropout(0.1), layers.BatchNormalization(), activity_regularizer="l2")

    def use(model, step):
        if step == CALLS:
            CHANGES[name](model, patches.setattr)
        return model(data(step), training=True)

    with pytest.MonkeyPatch.context() as patches:
        assert_unnoticed(make, use, calls=3 * CALLS)
    assert len(replayed) >= REPLAYS


def test_an_attribute_that_changes_at_every_call_causes_few_traces(monkeypatch):
    traces, layer = mock.Mock(wraps=plain_calls._Replay), layers.Dropout(0.5)
    monkeypatch.setattr(plain_calls, "_Replay", traces)
    for step in range(100):
        layer.rate = 0.1 + step / 200
        layer(data(0), training=True)
    assert traces.call_count == 5


def test_a_warning_is_given_at_every_call(replayed):
    model = keras.Sequential([layers.Masking(), layers.Conv1D(1, 1)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(data(0))
        caught.clear()
        for step in range(2 * CALLS):
            model(data(step))
    assert ["does not support masking" in str(x.message) for x in caught] == [True] * 2 * CALLS
    assert len({(x.category, x.filename, x.lineno) for x in caught}) == 1 and "Sequential" in replayed
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="does not support masking"):
        warnings.simplefilter("error")
        model(data(0))


def test_an_error_that_depends_on_values_is_still_raised():
    x = keras.Input((2, 2))
    model, good = keras.Model(x, ops.cholesky(x)), np.eye(2, dtype="float32")[None]
    for _ in range(2 * CALLS):
        model(good)
    with pytest.raises(ValueError, match="positive definite"):
        model(-good)


def test_a_program_that_fails_leaves_the_call_to_eager_mode(monkeypatch):
    monkeypatch.setattr(taped.Taped, "__call__", mock.Mock(side_effect=OutOfMemoryError("No room.")))
    assert_unnoticed(MODELS["moving averages"], lambda model, step: model(data(step), training=True))
    assert taped.Taped.__call__.called


def test_run_eagerly_turns_it_off_for_a_model_its_parts_and_its_steps(replayed):
    class Outer(keras.Model):
        def predict_step(self, x):
            return inner(x)

    inner, outer = mlp(), Outer()
    outer.run_eagerly = True
    outer.predict(data(0, CALLS, 5, 3), batch_size=1, verbose=0)
    whole = keras.Sequential([inner])
    for step in range(CALLS):
        whole(data(step))
    assert len(replayed) == REPLAYS
    inner.compile(run_eagerly=True)
    for step in range(4 * CALLS):
        whole(data(step)), inner(data(step))
    assert len(replayed) == REPLAYS


def test_a_compiled_layer_can_be_copied_and_is_freed(replayed):
    model = mlp()
    for step in range(CALLS):
        gradients(model, step)
    np.testing.assert_array_equal(copy.deepcopy(model)(data(0)), model(data(0)))
    held = weakref.ref(model.weights[0].cell)
    del model
    gc.collect()
    assert replayed and held() is None


def test_threads_may_share_a_layer(replayed):
    model = mlp()
    expected = [model.predict_on_batch(data(step)) for step in range(40)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(model, map(data, range(40)))), expected)
    assert replayed


def test_a_profiler_keeps_running(replayed):
    model = mlp()
    with cProfile.Profile() as profile:
        hook = sys.getprofile()
        for step in range(CALLS):
            model(data(step))
        assert sys.getprofile() is hook
    assert len(replayed) == REPLAYS and profile.getstats()
