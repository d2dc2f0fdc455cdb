"""What a new length or a larger batch costs in kernels and in memory."""

import gc

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend.compiler import compile
from keras_gpubackend.composites.attention import MAX_UNBLOCKED_QUERIES
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.launch.private_memory import private_bytes
from tests.support.graphs import assert_same, random

BLOCKS = {
    "lstm": lambda x: layers.LSTM(16, return_sequences=True)(x),
    "attention": lambda x: layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True)
    ),
}


def sequence_model(block):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 16))
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(BLOCKS[block](inputs))))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def step(model, batch, length):
    return model.train_on_batch(random(batch, length, 16), random(batch, 1))


@pytest.mark.parametrize("block", BLOCKS)
def test_new_lengths_need_at_most_ten_more_kernels_and_train_as_the_reference_does(
    device, block, monkeypatch
):
    names, prepare = set(), device.prepare  # A warm cache would hide the builds from stats().
    monkeypatch.setattr(
        device, "prepare", lambda kernel, *rest: names.add(kernel.name) or prepare(kernel, *rest)
    )
    model, lengths = sequence_model(block), [12, *range(13, 32), 1000]
    losses = [step(model, 4, lengths[0])]
    first = len(names)
    losses += [step(model, 4, length) for length in lengths[1:]]
    assert len(names) - first <= 10
    with selection.use_device("reference"):
        model = sequence_model(block)
        np.testing.assert_allclose(losses, [step(model, 4, length) for length in lengths], rtol=1e-3)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(("batch", "length"), [(40, 100), (4, 1000)])
def test_ten_times_the_data_takes_at_most_eleven_times_the_memory(device, block, batch, length):
    def held(*sizes):
        gc.collect()
        model, before = sequence_model(block), keras_gpubackend.stats()["device_bytes"]
        step(model, *sizes)
        return keras_gpubackend.stats()["device_bytes"] - before

    assert held(batch, length) <= 11 * held(4, 100)


def test_attention_in_blocks_of_queries_equals_plain_ops():
    queries = MAX_UNBLOCKED_QUERIES + 5
    arrays = [
        random(2, queries, 4, 5),
        random(2, 37, 2, 5),
        random(2, 37, 2, 5, seed=1),
        random(4, queries, 37),
    ]
    mask = random(2, 1, queries, 37, dtype="bool")

    def in_blocks(*tensors):
        return ops.sin(ops.dot_product_attention(*tensors, mask=mask, is_causal=True))

    def plain(query, key, value, bias):
        scores = ops.einsum("bqhd,bkhd->bhqk", query, ops.repeat(key, 2, 2)) / 5**0.5 + bias
        weights = ops.softmax(ops.where(np.tril(mask), scores, -1e30))
        return ops.sin(ops.einsum("bhqk,bkhd->bqhd", weights, ops.repeat(value, 2, 2)))

    def results(attend):
        tensors = list(map(ops.convert_to_tensor, arrays))
        return [attend(*tensors), *ops.grad(attend, argnums=(0, 1, 2, 3))(*tensors)]

    with selection.use_device("reference"):
        for actual, expected in zip(results(in_blocks), results(plain), strict=True):
            assert_same(actual.numpy(), expected.numpy())


def test_the_pieces_of_a_large_split_share_kernels():
    with selection.use_device(None):
        traced = keras_gpubackend.jit(lambda x: ops.split(x, 128, 1)).trace(np.ones((64, 2048), "float32"))
    assert len(compile(traced[0].graph(), limits.published("mali-g610")).kernels()) <= 16


def test_a_depthwise_gradient_splits_an_odd_channel_count_to_bound_private_memory(kernel_device):
    def gradient(x, kernel):
        return ops.grad(lambda k: ops.sum(ops.depthwise_conv(x, k)))(kernel)

    x, function = random(1, 15, 15, 97), keras_gpubackend.jit(gradient)
    np.testing.assert_allclose(function(x, x[0, ..., None]), x[0, ..., None], rtol=1e-6)
    wide = np.ones((1, 15, 15, 10_001), "float32")
    executable = compile(function.trace(wide, wide[0, ..., None])[0].graph(), kernel_device.profile)
    assert max(map(private_bytes, executable.kernels())) < 2**17
