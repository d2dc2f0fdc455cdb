"""Recurrent layers are one lean scan, and give what their cell gives in a Python loop."""

import collections

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import GradientTape, ir, jit
from keras_gpubackend.core import Trace
from keras_gpubackend.runtime.selection import use_device
from keras_gpubackend.src.rnn import rnn

pytestmark = pytest.mark.usefixtures("on_reference")
MASK = np.array([[1, 1, 0, 1, 0], [0, 0, 1, 1, 1], [1, 1, 1, 1, 1]], bool)


class ProjectingCell(layers.Layer):
    """Its output is no state, and has another size."""

    state_size, output_size = 3, 2

    def build(self, shape):
        self.inner, self.projection = layers.GRUCell(3, dropout=0.5), self.add_weight((3, 2))
        self.inner.build(shape)

    def call(self, x, states, training=False):
        h, states = self.inner(x, states, training=training)
        return h @ self.projection, states


def stacked(**options):
    return layers.RNN([layers.LSTMCell(4), layers.LSTMCell(3)], **options)


LAYERS = {
    "simple": lambda **options: layers.SimpleRNN(3, **options),
    "lstm": lambda **options: layers.LSTM(3, **options),
    "gru": lambda **options: layers.GRU(3, **options),
    "old gru": lambda **options: layers.GRU(3, reset_after=False, **options),
    "conv": lambda **options: layers.ConvLSTM1D(2, 3, padding="same", **options),
    "stacked": stacked,
    "custom": lambda **options: layers.RNN(ProjectingCell(), **options),
}


def sequences(name, batch=3, length=5):
    shape = (batch, length, 4, 2) if name == "conv" else (batch, length, 4)
    return ops.convert_to_tensor(np.random.default_rng(0).standard_normal(shape, "float32"))


def in_python(layer, x, mask):
    states, outputs, last = layer.get_initial_state(len(x)), [], 0.0
    for t in range(x.shape[1])[:: -1 if layer.go_backwards else 1]:

        def unless_masked(new, old, t=t):
            return new if mask is None else ops.where(mask[:, t].reshape(-1, *[1] * (new.ndim - 1)), new, old)

        output, new_states = layer.cell(x[:, t], states)
        states = keras.tree.map_structure(unless_masked, list(new_states), states)
        last = unless_masked(output, 0.0 if layer.zero_output_for_mask else last)
        outputs.append(last)
    return [ops.stack(outputs, 1) if layer.return_sequences else last, *states]


def with_gradients(function, layer, x):
    with GradientTape() as tape:
        tape.watch(x)
        results = keras.tree.flatten(function(x))
        loss = sum(ops.sum(ops.sin(y + 1)) for y in results)
    return results + tape.gradient(loss, [x, *layer.trainable_weights])


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (None, {}),
        (None, {"return_sequences": True, "go_backwards": True}),
        (MASK, {"go_backwards": True}),
        (MASK, {"return_sequences": True}),
        (MASK, {"return_sequences": True, "go_backwards": True, "zero_output_for_mask": True}),
    ],
)
@pytest.mark.parametrize("name", LAYERS)
def test_outputs_states_and_gradients_are_those_of_the_cell_in_a_python_loop(name, mask, options):
    layer, x = LAYERS[name](return_state=True, **options), sequences(name)
    layer.build(x.shape)
    found = jit(lambda x: with_gradients(lambda x: layer(x, mask=mask), layer, x))(x)
    assert_close(found, with_gradients(lambda x: in_python(layer, x, mask), layer, x))


def test_time_major_inputs_and_constants_reach_the_step():
    def step(x, states):
        total = states[0] + x * states[1]
        return total, [total]

    last, outputs, _ = rnn(step, ops.ones((3, 1)), [ops.zeros(1)], constants=[2.0], time_major=True)
    assert (last.numpy().tolist(), outputs.numpy().tolist()) == ([6], [[2], [4], [6]])


def test_a_cell_may_make_its_dropout_mask_during_the_first_step():
    layer, x = LAYERS["custom"](), sequences("custom")
    assert not np.allclose(layer(x), layer(x, training=True))


def training_graph(name, batch=3, length=5, **options):
    layer, shape = LAYERS[name](**options), sequences(name).shape
    layer.build(shape)
    with Trace() as trace:
        x = trace.argument(
            (ir.Dim.named("batch", batch), ir.Dim.named("time", length), *shape[2:]), "float32"
        )
        return trace.graph(with_gradients(lambda x: layer(x, training=True), layer, x))[0]


@pytest.mark.parametrize(
    ("name", "options", "forward_ops", "backward_ops"),
    [
        ("lstm", {}, {"matmul": 1}, {"matmul": 1}),
        ("lstm", {"dropout": 0.1, "recurrent_dropout": 0.1}, {"matmul": 4}, {"matmul": 4}),
        ("gru", {"return_sequences": True}, {"matmul": 1}, {"matmul": 1}),
        ("conv", {}, {"conv": 4}, {"conv_input_gradient": 4}),
    ],
)
def test_only_the_recurrent_matmuls_stay_in_the_loops(name, options, forward_ops, backward_ops):
    bodies = [node.params["body"] for node in training_graph(name, **options).nodes if node.op == "scan"]
    heavy = [collections.Counter(n.op for n in body.nodes if n.kind is ir.Kind.HEAVY) for body in bodies]
    assert heavy == [forward_ops, backward_ops]


def test_an_lstm_stacks_its_states_and_one_matmul_forwards_and_its_gates_backwards():
    forward, backward = (node for node in training_graph("lstm").nodes if node.op == "scan")
    assert sorted(y.shape for y in forward.outputs[2:]) == [(5, 3, 3), (5, 3, 3), (5, 3, 12)]
    assert [y.shape for y in backward.outputs[2:]] == [(5, 3, 12)]


def test_the_graph_is_the_same_for_any_batch_and_length_and_keeps_them_dynamic():
    small, large = training_graph("lstm"), training_graph("lstm", 37, 1000)
    assert [node.op for node in small.nodes] == [node.op for node in large.nodes]
    sizes = [n for node in large.nodes for y in node.outputs for n in y.shape]
    assert all(isinstance(n, ir.Dim) for n in sizes if n > 12)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n != "lstm")) for n in LAYERS]
)
def test_a_masked_layer_and_its_gradients_match_the_reference(device, name):
    with use_device("reference"):
        layer, x = LAYERS[name](return_sequences=True), sequences(name)
        layer.build(x.shape)

        def step(x, mask):
            return with_gradients(lambda x: layer(x, mask=mask), layer, x)

        expected = step(x, MASK)
    assert_close(jit(step)(x, MASK), expected)


@pytest.mark.parametrize("stacked", [False, True])
def test_an_unrolled_cell_of_the_users_runs_for_each_step_and_may_keep_their_tensors(stacked):
    class Remembering(layers.Layer):
        state_size = 2

        def call(self, x, states):
            history.append(x)
            y = states[0] + history[0] * len(history)
            return y, [y]

    layer = layers.RNN([Remembering()] if stacked else Remembering(), unroll=True, go_backwards=True)
    x = np.random.default_rng(0).standard_normal((3, 5, 2), dtype="float32")
    layer.build(x.shape)
    layer.supports_masking = True
    # Keras calls a stack once more beforehand, on the first step, to make its dropout masks.
    expected = x[:, 0 if stacked else -1] * (MASK[:, ::-1] @ (np.arange(1, 6) + stacked))[:, None]
    for call in (lambda x, mask: layer(x, mask=mask)), jit(lambda x, mask: layer(x, mask=mask)):
        history = []
        np.testing.assert_allclose(call(x, ops.convert_to_tensor(MASK)), expected, rtol=1e-5)


def test_keras_own_cells_stay_a_loop_when_asked_to_unroll():
    for cell in layers.LSTMCell(2), [layers.GRUCell(2), layers.SimpleRNNCell(2)]:
        layer = layers.RNN(cell, unroll=True)
        layer.build((3, 50, 2))
        with Trace() as trace:
            graph, _ = trace.graph([layer(trace.argument((3, 50, 2), "float32"))])
        assert [node.op for node in graph.nodes].count("scan") == 1
