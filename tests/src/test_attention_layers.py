"""Keras's attention layers compute what their own code does, in memory that is linear in the length."""

import contextlib
import itertools
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import GradientTape, jit
from keras_gpubackend.runtime.device import Device
from tests.support.graphs import assert_same, random

pytestmark = [
    pytest.mark.usefixtures("on_reference"),
    pytest.mark.filterwarnings("ignore:Layer .query. .* was passed an input with a mask"),
]

LAYERS = {
    "multi_head": lambda **options: layers.MultiHeadAttention(2, 4, 3, **options),
    "grouped": lambda **options: layers.GroupQueryAttention(4, 2, 1, **options),
}


@contextlib.contextmanager
def unpatched(cls):
    names = "_compute_attention", "_compute_attention_mask"
    with mock.patch.multiple(cls, **{name: getattr(cls, name).__wrapped__ for name in names}):
        yield


def step(layer, x, y, query_mask=None, **options):
    """Return the layer's result in training, and the gradients of its inputs."""
    x, y = map(ops.convert_to_tensor, (x, y))
    with GradientTape() as tape:
        tape.watch([x, y])
        result = layer(x, y, query_mask=query_mask, training=True, **options)
        loss = ops.sum(ops.sin(result))
    return [result, *tape.gradient(loss, [x, y])]


def results(kind, settings, queries, **options):
    keras.utils.set_random_seed(0)
    x, y = ops.convert_to_tensor(random(2, queries, 5)), random(2, 7, 5)
    keras.src.backend.set_keras_mask(x, options.get("query_mask"))  # MultiHeadAttention reads only this.
    return [z.numpy() for z in step(LAYERS[kind](**settings), x, y, **options)]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_masks_and_dropout_agree_with_keras_own_code(kind, dropout):
    for queries, window, causal in [(9, None, False), (9, None, True), (9, 3, False), (260, 200, True)]:
        padding = {
            "query_mask": ops.convert_to_tensor(random(2, queries, dtype="bool")),
            "value_mask": random(2, 7, dtype="bool"),
            "key_mask": random(2, 7, dtype="bool", seed=2),
        }
        explicit = [{"attention_mask": random(*shape, queries, 7, dtype="bool")} for shape in [(), (2, 2)]]
        for masks in [{}, padding, padding | explicit[0], explicit[1]]:
            case = kind, {"dropout": dropout, "sliding_window": window}, queries
            actual = results(*case, use_causal_mask=causal, **masks)
            with unpatched(type(LAYERS[kind]())):
                for pair in zip(actual, results(*case, use_causal_mask=causal, **masks), strict=True):
                    assert_same(*pair, label=f"{case} {causal} {list(masks)}")


def test_a_subclass_gets_a_whole_mask_and_keeps_what_it_overrides():
    class Inverted(layers.MultiHeadAttention):
        def _compute_attention(self, query, key, value, mask, *rest):
            return super()._compute_attention(query, key, value, ~mask, *rest)

    class Anticausal(layers.MultiHeadAttention):
        def _compute_causal_mask(self, query, value):
            return ~super()._compute_causal_mask(query, value)

    class Sharp(layers.MultiHeadAttention):
        def _masked_softmax(self, scores, mask):
            return super()._masked_softmax(9 * scores, mask)

    x, mask = random(2, 9, 5), random(2, 9, dtype="bool")
    for cls, run in itertools.product([Inverted, Anticausal, Sharp], [jit, lambda function: function]):
        layer = cls(2, 4, dropout=0.5)

        def call(x, layer=layer):
            return layer(x, x, value_mask=mask, use_causal_mask=True)

        with unpatched(layers.MultiHeadAttention):
            expected = call(x).numpy()
        assert_same(run(call)(x).numpy(), expected)


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "eager"])
@pytest.mark.parametrize(
    ("kind", "settings", "causal"),
    [("multi_head", {}, False), ("grouped", {"dropout": 0.1, "sliding_window": 99}, True)],
)
def test_with_padding_masks_no_matrix_of_scores_is_allocated(kernel_device, kind, settings, causal, compiled):
    length, layer = 2000, LAYERS[kind](**settings)
    x, mask = random(2, length, 5), np.arange(length) < np.c_[[length, length // 2]]

    def masked(x, mask):
        query = ops.copy(x)
        keras.src.backend.set_keras_mask(query, mask)
        return step(layer, query, x, mask, value_mask=mask, key_mask=mask, use_causal_mask=causal)

    layer.build(x.shape, x.shape)
    with mock.patch.object(Device, "allocate", autospec=True, side_effect=Device.allocate) as allocate:
        assert np.isfinite((jit(masked) if compiled else masked)(x, ops.convert_to_tensor(mask))[1]).all()
    assert x.nbytes <= max(call.args[1] for call in allocate.call_args_list) < length**2


SINGLE_HEADED = {
    "dot": lambda **options: layers.Attention(use_scale=True, **options),
    "concat": lambda **options: layers.Attention(use_scale=True, score_mode="concat", **options),
    "additive": layers.AdditiveAttention,
}


def single_headed_step(layer, inputs, **options):
    """Return the layer's result in training, and the gradients of its inputs and weights."""
    inputs = list(map(ops.convert_to_tensor, inputs))
    with GradientTape() as tape:
        tape.watch(inputs)
        result = layer(inputs, training=True, **options)
        loss = ops.sum(ops.sin(result))
    return [result, *tape.gradient(loss, [*inputs, *layer.trainable_weights])]


@pytest.mark.parametrize("kind", SINGLE_HEADED)
@pytest.mark.parametrize(
    ("queries", "dropout", "causal"), [(9, 0.0, False), (9, 0.3, True), (260, 0.3, True)]
)
def test_single_headed_layers_agree_with_keras_own_code(kind, queries, dropout, causal):
    inputs = [random(2, queries, 5), random(2, 7, 3), random(2, 7, 5)]

    def run(mask):
        layer = SINGLE_HEADED[kind](dropout=dropout, seed=1)
        layer.build([x.shape for x in inputs])
        layer.set_weights([random(*w.shape, seed=i) for i, w in enumerate(layer.weights)])
        return [x.numpy() for x in single_headed_step(layer, inputs, mask=mask, use_causal_mask=causal)]

    for mask in (None, [random(2, n, dtype="bool") for n in (queries, 7)]):
        with mock.patch.object(layers.Attention, "call", layers.Attention.call.__wrapped__):
            expected = run(mask)
        for pair in zip(run(mask), expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("kind", SINGLE_HEADED)
def test_single_headed_layers_keep_a_later_nan_from_earlier_queries_and_their_gradients(kind):
    query, value = random(2, 9, 5), random(2, 9, 5, seed=1)
    value[:, 6, 2] = np.nan
    for x in single_headed_step(SINGLE_HEADED[kind](), [query, value], use_causal_mask=True)[:2]:
        assert (np.isnan(x.numpy()).any(-1) == (np.arange(9) >= 6)).all()


@pytest.mark.parametrize("kind", ["dot", "additive"])
def test_single_headed_layers_allocate_no_matrix_of_scores(kernel_device, kind):
    length, layer = 2000, SINGLE_HEADED[kind]()
    x = random(1, length, 2)
    layer.build([x.shape] * 2)
    with mock.patch.object(Device, "allocate", autospec=True, side_effect=Device.allocate) as allocate:
        assert np.isfinite(jit(lambda x: single_headed_step(layer, [x, x], use_causal_mask=True))(x)[1]).all()
    assert x.nbytes <= max(call.args[1] for call in allocate.call_args_list) < length**2


def with_scores(kind, dropout, x, y, mask=None, dtype=None):
    """Return a causal layer's output and scores in training, and the gradients of its inputs through both."""
    keras.utils.set_random_seed(0)
    layer = (LAYERS | SINGLE_HEADED)[kind](dropout=dropout, seed=1, dtype=dtype)
    x, y = map(ops.convert_to_tensor, (x, y))
    options = {"use_causal_mask": True, "return_attention_scores": True, "training": True}
    with GradientTape() as tape:
        tape.watch([x, y])
        if kind in LAYERS:
            outputs = layer(x, y, value_mask=mask, **options)
        else:
            outputs = layer([x, y], mask=None if mask is None else [None, mask], **options)
        loss = sum(ops.sum(ops.sin(z)) for z in outputs)
    return [z.numpy() for z in (*outputs, *tape.gradient(loss, [x, y]))]


@pytest.mark.parametrize("kind", LAYERS | SINGLE_HEADED)
@pytest.mark.parametrize(("queries", "dropout"), [(9, 0.0), (260, 0.3)])
def test_returned_scores_agree_with_keras_own_code(kind, queries, dropout):
    case = kind, dropout, random(2, queries, 5), random(2, 7, 5, seed=1), np.arange(7) > np.c_[[-1, 2]]
    stock_call = mock.patch.object(layers.Attention, "call", layers.Attention.call.__wrapped__)
    with unpatched(type(LAYERS[kind]())) if kind in LAYERS else stock_call:
        expected = with_scores(*case)
    for pair in zip(with_scores(*case), expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("kind", ["multi_head", "dot"])
def test_returned_scores_have_the_compute_dtype(kind):
    output, scores, *_ = with_scores(kind, 0.0, random(1, 3, 5), random(1, 3, 5), dtype="mixed_float16")
    assert output.dtype == scores.dtype == np.float16


@pytest.mark.parametrize("kind", LAYERS | SINGLE_HEADED)
@pytest.mark.parametrize("padded", [False, True])
def test_with_returned_scores_a_masked_or_later_nan_reaches_no_other_position(kind, padded):
    x, y, mask = (
        random(2, 9, 5),
        random(2, 9, 5, seed=1),
        np.tile(np.arange(9) != 2, (2, 1)) if padded else None,
    )
    clean = with_scores(kind, 0.0, x, y, mask)
    y[:, [2, 6] if padded else 6, 1] = np.nan
    for actual, expected in zip(with_scores(kind, 0.0, x, y, mask)[:3], clean):
        assert_same(actual[..., :6, :], expected[..., :6, :])
        assert np.isnan(actual[..., 6:, :]).any(-1).all()


# A layer, the shapes of its query and its value, its mask's shape, and the place in the value that is masked.
OTHER_AXES = {
    "image": ({}, (2, 3, 4, 5), (2, 2, 3, 5), (2, 1, 1, 2, 3), np.s_[:, 1, 2]),
    "image, axes reversed": (
        {"attention_axes": (2, 1)},
        (2, 3, 4, 5),
        (2, 2, 3, 5),
        (4, 3, 3, 2),
        np.s_[:, 1, 2],
    ),
    "rows": ({"attention_axes": 2}, (2, 3, 4, 5), (2, 3, 6, 5), (2, 4, 6), np.s_[:, :, 5]),
    "columns": ({"attention_axes": 1}, (2, 3, 4, 5), (2, 6, 4, 5), (2, 4, 1, 6), np.s_[:, 5]),
    "one batch of queries": ({"dropout": 0.3}, (1, 4, 5), (3, 6, 5), (3, 4, 6), np.s_[:, 5]),
    "one batch of values": ({"dropout": 0.3}, (3, 4, 5), (1, 6, 5), (4, 6), np.s_[:, 5]),
    "dot, one batch of values": ("dot", (3, 4, 5), (1, 6, 5), (1, 6), np.s_[:, 5]),
    "dot, mask of pairs": ("dot", (3, 4, 5), (3, 6, 5), (3, 4, 6), np.s_[:, 5]),
    "additive, two batch axes": ("additive", (2, 3, 4, 5), (2, 1, 6, 5), (3, 6), np.s_[:, :, 5]),
}


@pytest.mark.parametrize("case", OTHER_AXES)
@pytest.mark.parametrize("wants_scores", [False, True])
def test_other_axes_and_broadcast_batches_agree_with_keras_and_keep_a_masked_nan_out(case, wants_scores):
    kind, query_shape, value_shape, mask_shape, hidden = OTHER_AXES[case]
    x, y, mask = random(*query_shape), random(*value_shape, seed=1), random(*mask_shape, dtype="bool")
    mask[(..., -1, -1) if "image" in case else (..., -1)] = False

    def run(y):
        keras.utils.set_random_seed(0)
        options = {"training": True, "return_attention_scores": wants_scores}
        with GradientTape() as tape:
            tape.watch(query := ops.convert_to_tensor(x))
            if isinstance(kind, dict):
                outputs = LAYERS["multi_head"](**kind)(query, y, attention_mask=mask, **options)
            else:
                outputs = SINGLE_HEADED[kind](dropout=0.3, seed=1)([query, y], mask=[None, mask], **options)
            loss = sum(ops.sum(ops.sin(z)) for z in keras.tree.flatten(outputs))
        return [z.numpy() for z in (*keras.tree.flatten(outputs), tape.gradient(loss, query))]

    stock_call = mock.patch.object(layers.Attention, "call", layers.Attention.call.__wrapped__)
    with unpatched(layers.MultiHeadAttention), stock_call:
        expected = run(y)
    y[hidden] = np.nan
    for pair in zip(run(y), expected, strict=True):
        assert_same(*pair)


def test_a_subclass_may_attend_to_numpy_arrays():
    layer, x = LAYERS["multi_head"](), random(2, 5, 2, 4)
    layer.build((2, 5, 3), (2, 5, 3))
    actual = layer._compute_attention(x, x, x, return_attention_scores=True, use_causal_mask=True)
    with unpatched(layers.MultiHeadAttention):
        expected = layer._compute_attention(x, x, x, return_attention_scores=True, use_causal_mask=True)
    for a, b in zip(actual, expected, strict=True):
        assert_same(a.numpy(), b.numpy())
