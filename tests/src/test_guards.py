"""State that no class reports: other objects, containers, arrays, classes, globals and closure cells."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import jit

pytestmark = pytest.mark.usefixtures("on_reference")
X = np.ones((2, 3), "float32")
GAIN = 1.0


@dataclasses.dataclass
class Options:
    temperature: float = 1.0
    inner: object = None

    @property
    def doubled(self):
        return 2 * self.temperature


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


class Forwarding:
    def __init__(self):
        self._data = {"gain": 1.0}

    def __getattr__(self, name):
        return self._data[name] if name == "gain" else object.__getattribute__(self, name)


def make_layer(state, read):
    class Base(layers.Layer):
        gain = 1.0

        def call(self, x):
            return x * read(self)

    class Reader(Base):
        def call(self, x):
            return super().call(x)

    layer = Reader()
    layer.state = state
    return layer


def cached_mask(layer):
    if layer.state is None:
        layer.state = np.ones(3, "float32")
    return layer.state


def cached_gain(layer):
    layer.state = layer.state or 1.0
    return layer.state


def counting(layer):
    layer.state["calls"] += 1
    return layer.state["gain"]


def put(owner, key, value=3.0):
    owner[key] = value


def set_on_state(name):
    return lambda layer: setattr(layer.state, name, 3.0)


# The layer's state, what its `call` reads, and a change.
STATES = {
    "array": (lambda: np.ones(3), lambda s: s.state, lambda s: s.state.put(1, 0)),
    "array's base": (
        lambda: np.broadcast_to(np.ones(1), 3),
        lambda s: s.state,
        lambda s: put(s.state.base, 0),
    ),
    "array in a tuple": (lambda: (np.ones(3),), lambda s: s.state[0], lambda s: put(s.state[0], 1)),
    "array made by call": (lambda: None, cached_mask, lambda s: put(s.state, 1)),
    "array, also measured": (lambda: np.ones(3), lambda s: s.state / len(s.state), lambda s: put(s.state, 1)),
    "number made by call": (lambda: None, cached_gain, lambda s: setattr(s, "state", 3.0)),
    "masked array": (
        lambda: np.ma.ones(3),
        lambda s: s.state.filled(0),
        lambda s: put(s.state, 0, np.ma.masked),
    ),
    "bytes": (lambda: bytearray([1]), lambda s: s.state[0], lambda s: put(s.state, 0, 3)),
    "loss's option": (
        lambda: keras.losses.Huber(0.1),
        lambda s: s.state(X, 3 * X),
        lambda s: put(s.state._fn_kwargs, "delta"),
    ),
    "length": (lambda: [1], lambda s: len(s.state), lambda s: s.state.append(1)),
    "field": (Options, lambda s: s.state.temperature, set_on_state("temperature")),
    "property": (Options, lambda s: s.state.doubled, set_on_state("temperature")),
    "computed name": (
        Options,
        lambda s: getattr(s.state, "TEMPERATURE".lower()),
        set_on_state("temperature"),
    ),
    "added field": (Options, lambda s: getattr(s.state, "extra", 1.0), set_on_state("extra")),
    "nested field": (
        lambda: Options(inner=[{"a": Options()}]),
        lambda s: s.state.inner[0]["a"].temperature,
        lambda s: setattr(s.state.inner[0]["a"], "temperature", 3.0),
    ),
    "object set to None": (
        lambda: Options(inner=Options()),
        lambda s: 2.0 if s.state.inner else 1.0,
        lambda s: setattr(s.state, "inner", None),
    ),
    "slot": (Slotted, lambda s: s.state.gain, set_on_state("gain")),
    "__getattr__": (Forwarding, lambda s: s.state.gain, lambda s: put(s.state._data, "gain")),
    "namespace": (lambda: types.SimpleNamespace(gain=1.0), lambda s: s.state.gain, set_on_state("gain")),
    "long list": (lambda: [1.0] * 99, lambda s: s.state[70], lambda s: put(s.state, 70)),
    "deque": (lambda: collections.deque([1.0]), lambda s: s.state[0], lambda s: s.state.appendleft(3.0)),
    "set": (lambda: {1}, lambda s: 1.0 + (2 in s.state), lambda s: s.state.add(2)),
    "beside a counter": (lambda: {"calls": 0, "gain": 1.0}, counting, lambda s: put(s.state, "gain")),
    "partial": (
        lambda: functools.partial(np.sum, np.ones(3)),
        lambda s: s.state(),
        lambda s: put(s.state.args[0], 0),
    ),
    "class": (lambda: 0, lambda s: s.gain, lambda s: setattr(type(s), "gain", 3.0)),
    "base class": (lambda: 0, lambda s: type(s).gain, lambda s: setattr(type(s).__base__, "gain", 3.0)),
    "method": (lambda: 0, lambda s: 1.0, lambda s: setattr(type(s).__base__, "call", lambda _, x: x * 3)),
    "deleted": (lambda: 2.0, lambda s: getattr(s, "state", 1.0), lambda s: delattr(s, "state")),
    "__dict__": (lambda: 1.0, lambda s: s.state, lambda s: vars(s).update(state=3.0)),
    "read by vars": (lambda: 1.0, lambda s: vars(s)["state"], lambda s: setattr(s, "state", 3.0)),
    "global": (lambda: 0, lambda s: GAIN, lambda s: globals().update(GAIN=GAIN + 1)),
}


@pytest.mark.parametrize("name", STATES)
def test_predict_sees_a_change_as_an_eager_call_does(name):
    make, read, change = STATES[name]
    model = keras.Sequential([layer := make_layer(make(), read)])
    model.built = layer.built = True
    before = [model.predict_on_batch(X) for _ in range(2)][-1]
    assert len(model.predict_function._compiled._entries._used_at) == 1
    change(layer)
    np.testing.assert_array_equal(after := model.predict_on_batch(X), model(X))
    assert not np.array_equal(before, after)


def test_a_functional_models_constant_and_a_lambdas_closure_are_seen():
    mask, shift, inputs = np.ones(3, "float32"), 0.0, keras.Input((3,))
    model = keras.Model(inputs, layers.Lambda(lambda x: x + shift)(ops.multiply(inputs, mask)))
    results = [model.predict_on_batch(X)[0, 0]]
    mask[0] = 2
    results.append(model.predict_on_batch(X)[0, 0])
    shift = 5.0
    assert [*results, model.predict_on_batch(X)[0, 0]] == [1, 2, 7]


def test_a_regularizers_factor_and_a_schedules_rate_are_seen():
    penalty, schedule = keras.regularizers.L2(1.0), keras.optimizers.schedules.ExponentialDecay(0.0, 1, 1.0)
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer=penalty)
    model = keras.Sequential([keras.Input((3,)), dense])
    model.compile(keras.optimizers.SGD(schedule), "mse")
    losses = [model.train_on_batch(X, X[:, :1] * 3) for _ in range(2)]
    penalty.l2 = 2.0
    assert [*losses, model.train_on_batch(X, X[:, :1] * 3)] == [3, 3, 6]
    schedule.initial_learning_rate = 0.125
    model.train_on_batch(X, X[:, :1] * 3)
    np.testing.assert_array_equal(dense.kernel, [[0.5]] * 3)


def test_a_data_set_that_is_only_measured_and_a_read_only_array_are_not_compared():
    data, table = np.ones((10**5, 3)), np.ones(10**5)
    table.flags.writeable = False
    function = jit(lambda x: x * table[0] / len(data) * data.shape[1])
    function(X)
    [entry] = function._entries._used_at
    assert entry.guards.nbytes < 10**5


def test_no_class_of_the_users_is_changed_and_a_mixins_methods_run():
    class Mixin:
        def __setattr__(self, name, value):
            super().__setattr__(name, min(value, 1.0) if name == "rate" else value)

        def __getattribute__(self, name):
            return 2 * super().__getattribute__(name) if name == "rate" else super().__getattribute__(name)

    class Mixed(layers.Layer, Mixin):
        pass

    def members():
        return [dict(vars(kind)) for kind in (Mixin, Mixed, Options)]

    layer, before = Mixed(), members()
    function = jit(lambda options: (layer.rate * options.temperature, members() == before))
    for layer.rate, expected in [(5.0, 2), (0.25, 0.5), (7.0, 2)]:
        assert function(Options()) == (expected, True)


def test_an_argument_that_its_own_closure_holds_is_not_kept_alive():
    class Owner:
        def __init__(self):
            self.gain, self.scale = 2.0, lambda x: x * self.gain

    call, owner = jit(lambda owner, x: owner.scale(x)), Owner()
    np.testing.assert_array_equal(call(owner, X), 2 * X)
    gone = weakref.ref(owner)
    del owner
    gc.collect()
    assert gone() is None and not call._entries._used_at


@pytest.mark.parametrize(
    "write",
    [lambda own: put(own, "scale"), lambda own: own.update(scale=3.0), lambda own: own.__ior__({"scale": 3})],
)
def test_a_write_through_the_dict_of_a_built_in_layer_is_seen_without_polling(write):
    model = keras.Sequential([keras.Input((3,)), layer := layers.Rescaling(2.0)])
    own = vars(layer)
    for _ in range(2):
        np.testing.assert_array_equal(model.predict_on_batch(X), 2 * X)
    [entry] = model.predict_function._compiled._entries._used_at
    assert all(read.owner() is not layer for read in entry.guards._polled)
    write(own)
    np.testing.assert_array_equal(model.predict_on_batch(X), 3 * X)


@pytest.mark.parametrize("write", [object.__setattr__, lambda x, name, value: vars(x).update({name: value})])
def test_a_write_to_an_optimizer_that_passes_by_setattr_is_seen(write):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0, clipvalue=0.25), "mae")
    model.train_on_batch(X, 9 * X[:, :1])
    write(model.optimizer, "clipvalue", 0.5)
    model.train_on_batch(X, 9 * X[:, :1])
    np.testing.assert_array_equal(model.weights[0], np.full((3, 1), 0.75))


class Sized(layers.Layer):
    """It reads `late` and `optional` only at some sizes."""

    def __init__(self):
        super().__init__()
        self.gain, self.options, self.late, self.optional = 1.0, Options(), Options(), None

    def call(self, x):
        y = x * self.gain * self.options.temperature
        if x.shape[0] == 6:
            y = y * self.late.temperature
        return y * (self.optional or 1.0) if x.shape[0] == 7 else y


def test_the_traces_of_other_sizes_share_their_guards():
    call = jit(Sized())
    for n in (2, 3, 4, 5):
        call(np.ones((n, 3), "float32"))
    *_, earlier, last = call._entries._used_at
    assert earlier.guards is last.guards


@pytest.mark.parametrize("before_the_trace", [False, True])
@pytest.mark.parametrize(
    ("size", "change"),
    [
        (5, lambda layer: setattr(layer, "gain", 3.0)),
        (5, lambda layer: setattr(layer.options, "temperature", 3.0)),
        (6, lambda layer: setattr(layer.late, "temperature", 3.0)),
        (6, lambda layer: setattr(layer.options, "temperature", 3.0)),
        (7, lambda layer: setattr(layer, "optional", 3.0)),
    ],
)
def test_a_later_size_guards_all_that_it_reads(size, change, before_the_trace):
    call, x = jit(layer := Sized()), np.ones((size, 3), "float32")
    for n in (2, 3, 4) if before_the_trace else (2, 3, 4, size):
        call(np.ones((n, 3), "float32"))
    change(layer)
    np.testing.assert_array_equal(call(x), 3 * x)
