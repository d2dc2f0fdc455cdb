"""Whatever a compiled program depends on, a change of it gives what running op by op gives."""

import dataclasses
import gc
import math
import types
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.src.saving.keras_saveable import KerasSaveable

from keras_gpubackend import jit
from keras_gpubackend.core import array
from keras_gpubackend.engine.program import Program
from keras_gpubackend.src import guards

pytestmark = pytest.mark.usefixtures("on_reference")
rng = np.random.default_rng(0)
X, Y = rng.standard_normal((6, 4), dtype="float32"), rng.standard_normal((6, 4), dtype="float32")


def counted(function):
    runs = []
    return jit(lambda *args: runs.append(1) or function(*args)), runs


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: (2, (x,)),
        lambda x: frozenset([x]),
        lambda x: {x},
        lambda x: {x: None},
        lambda x: slice(x),
        lambda x: Frozen((x,)),
        lambda x: types.SimpleNamespace(value=x),
    ],
    ids=["bare", "tuple", "frozenset", "set", "dict key", "slice", "dataclass", "namespace"],
)
def test_static_values_that_python_calls_equal_get_a_program_each(wrap):
    function, runs = counted(repr)
    values = [0.0, -0.0, 0, False, 1, True, 1.0, 1 + 0j]
    for value in values * 2:
        assert function(wrap(value)) == repr(wrap(value))
    assert len(runs) == len(values)


def test_nan_is_one_static_value_and_a_zero_keeps_its_sign():
    divide, runs = counted(lambda x, by: x / by)
    results = [float(divide(np.float32(1), by)) for by in (0.0, -0.0, float("nan"), float("nan"))]
    np.testing.assert_array_equal(results, [math.inf, -math.inf, math.nan, math.nan])
    assert len(runs) == 3


def test_the_order_of_a_dict_counts():
    first = jit(lambda table: next(iter(table.values())))
    one, two = np.float32(1), np.float32(2)
    assert [float(first(table)) for table in ({"a": one, "b": two}, {"b": two, "a": one})] == [1, 2]


class Plain:
    def __init__(self, factor):
        self.factor = factor


@dataclasses.dataclass
class Record:
    factor: object


@dataclasses.dataclass(unsafe_hash=True)
class Hashed:
    factor: object


@dataclasses.dataclass(slots=True)
class Slots:
    factor: object


@pytest.mark.parametrize("kind", [Plain, Record, Hashed, Slots, types.SimpleNamespace])
def test_a_static_argument_that_was_changed_is_traced_again(kind):
    options = kind(factor=[2.0])
    scale, runs = counted(lambda x, options: x * options.factor[0])
    results = [float(scale(np.float32(1), options)) for _ in range(2)]
    options.factor = [3.0]
    results.append(float(scale(np.float32(1), options)))
    options.factor[0] = 4.0
    results.append(float(scale(np.float32(1), options)))
    assert results == [2, 2, 3, 4] and len(runs) == 3


def test_state_that_a_trace_does_not_read_or_changes_itself_costs_no_trace():
    class Camera:
        frames = traces = 0

        @jit
        def look(self, x):
            self.traces += 1
            return x + 1

    camera = Camera()
    for camera.frames in range(4):
        camera.look(X), camera.look(X[:2])
    assert camera.traces == 2
    assert "__getattribute__" not in {*vars(Camera), *vars(KerasSaveable), *vars(keras.Variable)}


class Stack(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.extras, self.scales = layers.Dense(4), [], {"out": 1.0}
        self.traces = Plain(0)

    def call(self, x):
        self.traces.factor += 1
        self.last = x = self.dense(x)
        for extra in self.extras:
            x = extra(x)
        self.add_loss(ops.mean(x) * 0.1)
        return (self.last * 0 + x) * self.scales["out"] + getattr(self, "shift", 0)


def add_lora(model):
    model.dense.enable_lora(2)
    model.dense.lora_kernel_b.assign(np.ones((2, 4)))


SPARE = layers.Rescaling(3.0)
CHANGES = {
    "lora": add_lora,
    "a quantised layer": lambda model: model.dense.quantize("int8"),
    "an activation": lambda model: setattr(model.dense, "activation", ops.tanh),
    "another layer": lambda model: setattr(model, "dense", layers.Dense(4)),
    "an appended layer": lambda model: model.extras.append(SPARE),
    "an entry of a dict": lambda model: model.scales.update({"out": 2.0}),
    "a new attribute": lambda model: setattr(model, "shift", 1.0),
    "a new weight": lambda model: setattr(model, "shift", keras.Variable(1.0, trainable=False)),
    "a dtype policy": lambda model: setattr(model.dense, "dtype_policy", "mixed_bfloat16"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("how", ["predict", "closure", "argument"])
def test_a_change_of_a_frozen_model_shows_in_its_next_prediction(change, how):
    model = Stack()
    model(X)
    model.trainable = False
    call = jit(lambda model, x: model(x))
    predict = {
        "predict": model.predict_on_batch,
        "closure": jit(lambda x: model(x)),
        "argument": lambda x: call(model, x),
    }[how]
    before = [np.array(predict(X)) for _ in range(2)][-1]
    model._tracker.unlock()  # Keras refuses new state in a built layer.
    CHANGES[change](model)
    after = np.array(predict(X), "float32")
    np.testing.assert_allclose(after, np.array(model(X), "float32"), rtol=1e-5, atol=1e-6)
    assert not np.array_equal(before, after)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[0], "rate", 0.0),
        lambda model: setattr(model.layers[1].kernel, "regularizer", keras.regularizers.L2(1.0)),
        lambda model: setattr(model.layers[1].kernel, "constraint", keras.constraints.NonNeg()),
        lambda model: setattr(model.layers[1], "activity_regularizer", keras.regularizers.L1(1.0)),
        lambda model: setattr(model.optimizer, "clipvalue", 0.01),
        lambda model: setattr(model.loss, "delta", 0.1),
    ],
    ids=["dropout", "regularizer", "constraint", "added loss", "optimizer", "loss"],
)
def test_a_change_between_steps_trains_as_op_by_op(change):
    class Clipped(keras.Loss):
        delta = 1.0

        def call(self, y, y_pred):
            return keras.losses.huber(y, y_pred, self.delta)

    ends = []
    for eagerly, changes in [(True, True), (False, True), (False, False)]:
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(4)])
        model.compile(keras.optimizers.SGD(0.5), Clipped(), run_eagerly=eagerly)
        for step in range(3):
            if step == 2 and changes:
                change(model)
            model.train_on_batch(X, Y)
        ends.append(model.get_weights()[0])
    np.testing.assert_allclose(ends[1], ends[0], rtol=1e-4, atol=1e-6)
    assert not np.allclose(ends[1], ends[2], atol=1e-3)


def test_an_unchanged_model_is_not_traced_again_whatever_else_happens_to_it():
    model = Stack()
    model.compile("adam", "mse", metrics=["mae"])
    note = keras.callbacks.LambdaCallback(on_batch_end=lambda step, logs: setattr(model, "step", step))
    counts = []
    for _ in range(3):
        model(X)
        before = model.traces.factor
        model.scales["out"], model.dense.trainable = float("1"), True
        model.fit(X, Y, 4, epochs=2, validation_data=(X, Y), callbacks=[note], verbose=0)
        model.predict(X, verbose=0)
        counts.append(model.traces.factor - before)
    assert counts == [5, 0, 0]


def test_a_warm_call_looks_at_no_attribute_of_each_layer(monkeypatch):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.BatchNormalization()(layers.Dense(4)(inputs)) + inputs)
    model.compile("adam", "mse")
    looks, holds = [], guards.Read.holds
    for step in range(4):
        if step == 3:
            monkeypatch.setattr(guards.Read, "holds", lambda read: looks.append(read.name) or holds(read))
        model.train_on_batch(X, Y), model.predict_on_batch(X)
    assert not looks


def test_switching_between_two_states_keeps_both_programs_and_endless_change_is_named():
    layer = layers.Rescaling(1.0)
    function, runs = counted(lambda x: layer(x))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for layer.scale in (2.0, 3.0) * 10:
            np.testing.assert_allclose(function(X), X * layer.scale)
    assert len(runs) == 2
    with pytest.warns(UserWarning, match=r"Rescaling\.scale changes.*keras\.Variable") as caught:
        for layer.scale in range(4, 20):
            function(X)
    assert len(caught) == 1


def test_guards_keep_no_model_alive():
    call, model = jit(lambda model, x: model(x)), Stack()
    call(model, X)
    storage = weakref.ref(model.dense.kernel.cell)
    del model
    gc.collect(), gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    ("name", "value"), [("epsilon", 0.1), ("floatx", "float16"), ("image_data_format", "channels_first")]
)
def test_a_change_of_keras_config_is_traced_again(name, value):
    def body(x):
        pooled = ops.max_pool(ops.reshape(x, (1, 2, 2, 6)), 2)
        return ops.sum(pooled) + ops.sum(ops.binary_crossentropy(x * 0, x * 0 + 1)) + ops.ones(()) / 3

    function, old = jit(body), getattr(keras.config, name)()
    before = float(function(X))
    getattr(keras.config, f"set_{name}")(value)
    try:
        assert before != float(function(X)) == pytest.approx(float(body(ops.convert_to_tensor(X))), 1e-6)
    finally:
        getattr(keras.config, f"set_{name}")(old)


@pytest.mark.parametrize("setting", ["GPUBACKEND_MATH=exact", "GPUBACKEND_CHECK=nan"])
def test_a_change_of_a_setting_gives_other_programs_compiled_and_eager(kernel_device, monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.delenv(name, raising=False)
    made = []
    monkeypatch.setattr(
        array, "Program", lambda *args, **options: made.append(1) or Program(*args, **options)
    )
    array._program.cache_clear()
    function, runs = counted(ops.exp)
    for step in range(4):
        if step == 2:
            monkeypatch.setenv(name, value)
        np.testing.assert_allclose(function(X), ops.exp(X))
    assert len(runs) == len(made) == 2


def test_eager_loops_that_differ_only_in_a_zeros_sign_are_two_programs(device):
    results = [ops.fori_loop(0, 1, lambda _, x, by=by: x / by, ops.ones(2)) for by in (0.0, -0.0)]
    np.testing.assert_array_equal(results, [[math.inf] * 2, [-math.inf] * 2])
