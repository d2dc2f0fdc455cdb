"""The neural-network ops at the edges of float32, and the shape of their backward passes.

`parity/cases_nn.py` compares their ordinary values and gradients with JAX's.
"""

import itertools
from collections import Counter

import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend.core import Trace
from keras_gpubackend.runtime.selection import use_device


@pytest.fixture
def reference():
    with use_device("reference"):
        yield


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype="float32")


def compiled(function, *arrays):
    results = keras_gpubackend.jit(function)(*map(ops.convert_to_tensor, arrays))
    return [ops.convert_to_numpy(result) for result in results]


RAMPS = [
    ops.relu,
    ops.softplus,
    ops.silu,
    ops.hard_silu,
    ops.sparse_plus,
    ops.gelu,
    lambda x: ops.gelu(x, False),
]


def test_saturated_activations_have_exact_values_and_derivatives(device):
    x = np.float32([30, 89, 110, 1e4, 1e13, 1e30, -30, -89, -110, -1e4, -1e13, -1e30, np.nan])
    functions = [*RAMPS, lambda x: ops.elu(x) + ops.cast(x < 0, "float32"), lambda x: -ops.log_sigmoid(-x)]
    values, slopes = compiled(
        lambda x: [ops.stack([f(x) for f in functions]), ops.stack([ops.grad(f)(x) for f in functions])], x
    )
    for value, slope in zip(values, slopes):
        np.testing.assert_allclose(value, np.maximum(x, 0), rtol=1e-6, atol=1e-7)
        np.testing.assert_allclose(slope[:-1], x[:-1] > 0, rtol=1e-6, atol=1e-7)


def test_statistics_are_right_when_the_mean_is_large(device):
    x = normal(3, 1001) + 1e4
    exact = x.astype("float64")
    standard = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    mean, variance, normalized = compiled(lambda x: [*ops.moments(x, [1]), ops.layer_normalization(x)], x)
    np.testing.assert_allclose(mean, exact.mean(1), rtol=1e-6)
    np.testing.assert_allclose(variance, exact.var(1), rtol=1e-4)
    np.testing.assert_allclose(normalized, standard, atol=5e-3)  # The mean itself is rounded to 1e-3.


@pytest.mark.parametrize("from_logits", [False, True])
def test_a_label_out_of_range_gives_nan_in_its_own_row(device, from_logits):
    [loss] = compiled(
        lambda labels, scores: [ops.sparse_categorical_crossentropy(labels, scores, from_logits)],
        np.int32([0, 5, -1, 4, 2**31 - 1]),
        np.full((5, 5), 0.2, "float32"),
    )
    np.testing.assert_allclose(loss, np.log(5) * np.array([1, np.nan, np.nan, 1, np.nan]), rtol=1e-6)


def test_a_class_masked_with_minus_infinity_does_not_spoil_the_loss(reference):
    logits = ops.convert_to_tensor([[0, -np.inf, 0]])

    def loss(logits):
        return ops.sparse_categorical_crossentropy([2], logits, from_logits=True)

    np.testing.assert_allclose(loss(logits), [np.log(2)], rtol=1e-6)
    np.testing.assert_array_equal(ops.grad(loss)(logits), [[0.5, 0, -0.5]])


def test_max_pooling_keeps_nan_and_never_picks_its_padding(device):
    x = np.float32([-5, -7, -6, np.nan, -9, -8, -9]).reshape(1, 7, 1)

    def pool(x):
        return ops.max_pool(x, 3, 2, "same")

    pooled, gradient = compiled(lambda x: [pool(x), ops.grad(pool)(x)], x)
    np.testing.assert_array_equal(pooled.ravel(), [-5, np.nan, np.nan, -8])
    np.testing.assert_array_equal(gradient.ravel(), [1, 0, 0, 2, 0, 1, 0])


def test_attention_in_float16_survives_scores_beyond_its_range(reference):
    x = (normal(1, 5, 2, 64) * 100).astype("float16")  # Each query matches its own key by far the best.
    np.testing.assert_array_equal(ops.dot_product_attention(x, x, x), x)


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_transposed_convolutions_of_every_geometry_spread_each_input(reference, padding):
    from keras.src.backend.common.backend_utils import compute_conv_transpose_padding_args_for_jax as margins

    x = normal(1, 4, 1)
    for size, stride, dilation, extra in itertools.product([1, 2, 3, 4], [1, 2, 3], [1, 2], [None, 0, 1, 4]):
        kernel = normal(size, 1, 1)
        spread, taps = np.zeros(3 * stride + 1), np.zeros((size - 1) * dilation + 1)
        spread[::stride], taps[::dilation] = x.ravel(), kernel.ravel()
        widths = margins(x.shape, kernel.shape, stride, padding, extra, dilation)
        y = ops.conv_transpose(x, kernel, stride, padding, extra, dilation_rate=dilation)
        np.testing.assert_allclose(y[0, :, 0], np.convolve(np.pad(spread, widths), taps, "valid"), atol=1e-6)


def test_a_convolution_compiles_when_its_window_is_as_long_as_the_batch(device):
    def slopes(x, kernel):  # Both leading axes are dynamic, so the output's length is 6 - batch.
        return ops.grad(ops.conv, argnums=(0, 1))(x, kernel)

    x_slope, kernel_slope = compiled(slopes, np.ones((2, 5, 3), "float32"), np.ones((2, 3, 7), "float32"))
    np.testing.assert_array_equal(x_slope, np.broadcast_to(np.c_[[7, 14, 14, 14, 7]], (2, 5, 3)))
    np.testing.assert_array_equal(kernel_slope, np.full((2, 3, 7), 8))


def test_ctc_agrees_with_a_count_of_every_alignment(reference):
    logits = normal(1, 5, 3)
    probabilities = np.exp(logits[0]) / np.exp(logits[0]).sum(1, keepdims=True)
    totals = Counter()
    for alignment in itertools.product(range(3), repeat=5):
        path = tuple(label for label, _ in itertools.groupby(alignment) if label)
        totals[path] += probabilities[range(5), alignment].prod()
    paths = np.int32([[*path, *[-1] * (5 - len(path))] for path, _ in totals.most_common()])
    expected = np.log([total for _, total in totals.most_common()])

    decoded, scores = ops.ctc_decode(logits, [5], "beam_search", beam_width=40, top_paths=len(paths))
    losses = ops.ctc_loss(paths, logits.repeat(len(paths), 0), (paths > 0).sum(1), [5] * len(paths))

    np.testing.assert_array_equal(decoded[:, 0], paths)
    np.testing.assert_allclose(scores[0], expected, rtol=1e-5)
    np.testing.assert_allclose(losses, -expected, rtol=1e-5)


def test_a_ctc_target_too_long_for_its_input_has_a_large_finite_loss(reference):
    def loss(logits):
        return ops.ctc_loss([[1, 1, 2]], logits, [3], [3])

    logits = ops.convert_to_tensor(normal(1, 3, 4))
    assert 9e4 < float(loss(logits)[0]) < 2e5
    assert np.isfinite(ops.grad(loss)(logits)).all()


@pytest.mark.parametrize(
    "normalize",
    [ops.layer_normalization, lambda x: ops.batch_normalization(x, *ops.moments(x, [0]), -1)],
    ids=["layer", "batch"],
)
def test_a_normalization_sums_its_data_twice_forwards_and_twice_backwards(normalize):
    with Trace() as trace:
        x, weights = trace.argument((11, 13), "float32"), trace.argument((11, 13), "float32")
        graph, _ = trace.graph([ops.grad(lambda x: normalize(x) * weights)(x)])
    assert sum(node.op == "reduce" and node.inputs[0].shape == x.shape for node in graph.walk()) == 4


def test_ops_accept_an_empty_batch_and_never_return_their_input(reference):
    x, kernel = ops.zeros((0, 4, 4, 3)), ops.ones((1, 1, 3, 3))
    for function in [
        *RAMPS,
        ops.softmax,
        ops.layer_normalization,
        lambda x: ops.conv(x, kernel),
        lambda x: ops.conv_transpose(x, kernel),
        lambda x: ops.max_pool(x, 1),
        lambda x: ops.average_pool(x, 3, 1, "same"),
        lambda x: ops.adaptive_max_pool(x, 4),
        lambda x: ops.depth_to_space(ops.space_to_depth(x, 2), 2),
        lambda x: ops.dot_product_attention(x, x, x),
    ]:
        y = function(x)
        assert y is not x and y.shape == ops.grad(function)(x).shape == x.shape


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ops.conv(x, normal(3, 3, 2, 4)), "channels"),
        (lambda x: ops.conv(x, normal(7, 7, 3, 4)), "does not fit"),
        (lambda x: ops.conv(x, normal(3, 3, 3, 4), strides=(1, 2, 3)), "`strides` must be"),
        (lambda x: ops.max_pool(x, 2, padding="full"), "'same' or 'valid'"),
        (lambda x: ops.sparse_categorical_crossentropy(x, x), "categorical_crossentropy"),
        (lambda x: ops.dot_product_attention(x, x, x, mask=np.ones((4, 4), bool)), "`mask` of shape"),
    ],
)
def test_bad_arguments_are_named(reference, call, message):
    with pytest.raises(ValueError, match=message):
        call(ops.ones((2, 5, 5, 3)))


def test_overlapping_windows_of_a_transposed_convolution_are_rounded_once(device):
    kernel = np.zeros((3, 2, 2), "float16")
    kernel[0, :, 0], kernel[2] = -2048, (2048, 1)  # No float16 is 2049.
    y = keras_gpubackend.jit(lambda x, k: ops.conv_transpose(x, k, 2))(np.ones((1, 2, 2), "float16"), kernel)
    assert y.numpy()[0, 2].tolist() == [1, 1]
