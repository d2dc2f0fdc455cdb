"""Computing a wide matmul with its loss, or any large temporary, in blocks of rows."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend import reference
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.lowering import row_blocks
from keras_gpubackend.compiler.targets.opencl_kernels import cpu
from keras_gpubackend.core import lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir import Kind
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.src.variable import without_values
from tests.support import skeletons
from tests.support.graphs import assert_same, random, run, trace

H100 = limits.published("h100")
CROSSENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture
def small_is_wide(monkeypatch):
    monkeypatch.setattr(row_blocks, "WIDE_SIZE", 1)
    monkeypatch.setattr(row_blocks, "MIN_BLOCK_ROWS", 1)


def largest(graph):
    return max(y.nbytes for x in graph.nodes if x.kind in (Kind.HEAVY, Kind.ELEMENTWISE) for y in x.outputs)


def language_model(batch, length, vocabulary, width, head="tied", dtype=None, **options):
    """Return the graph of a training step, and a function that gives its arguments."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((length if length % 2 == 0 else None,), dtype="int32")
    table = layers.ReversibleEmbedding(vocabulary, width, mask_zero=head == "masked", dtype=dtype)
    x = layers.Dense(width, activation="tanh", dtype=dtype)(table(tokens))
    activation = "softmax" if head == "softmax" else None
    y = table(x, reverse=True) if head == "tied" else layers.Dense(vocabulary, activation, dtype=dtype)(x)
    model = keras.Model(tokens, y)
    model.compile(**{"optimizer": keras.optimizers.SGD(1.0), "loss": CROSSENTROPY} | options)
    x, y = np.random.default_rng(0).integers(0, 9, (2, batch, length), "int32")
    compiled, arguments, _ = model._trace_on_batch(x, y)
    return compiled.program.graph, lambda: [array.numpy() for array in compiled.inputs(arguments)]


def shifted(labels, logits):
    return keras.losses.sparse_categorical_crossentropy(labels[:, 1:], logits[:, :-1], from_logits=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"head": "masked", "metrics": ["sparse_categorical_accuracy"]},
        {"head": "softmax", "loss": "sparse_categorical_crossentropy"},
        {"head": "dense", "dtype": "mixed_float16"},
        {"head": "dense", "loss": shifted},
    ],
    ids=["tied", "mask and accuracy", "probabilities", "loss scaling", "shifted labels"],
)
@pytest.mark.parametrize("length", [12, 11], ids=["static", "dynamic"])
def test_a_loss_in_blocks_gives_the_same_step(small_is_wide, options, length):
    with selection.use_device(selection.REFERENCE):
        graph, arguments = language_model(5, length, 50, 4, **options)
        arrays = arguments()

    split = row_blocks.split_wide_matmuls(graph)

    assert largest(split) <= 0.4 * largest(graph)
    tolerance = 1e-3 if "dtype" in options else 1e-6
    for actual, expected in zip(reference.run(split, arrays), reference.run(graph, arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_the_kernels_of_a_loss_in_blocks_are_right(small_is_wide, device):
    with selection.use_device(selection.REFERENCE):
        graph, arguments = language_model(3, 11, 50, 4, head="dense", metrics=["accuracy"])
        arrays = arguments()

    assert row_blocks.split_wide_matmuls(graph) is not graph
    for actual, expected in zip(run(Program(graph, device), arrays), reference.run(graph, arrays)):
        assert_same(actual, expected)


@pytest.mark.parametrize("lengths", [(1024, 1024), (1023, 777)], ids=["static", "dynamic"])
def test_wide_logits_never_exist_whole_and_another_batch_builds_no_kernels(lengths):
    def executable(batch, length):
        with selection.use_device(selection.REFERENCE), without_values():
            graph, _ = language_model(batch, length, 50_000, 64, "dense", metrics=["accuracy"])
        return compile(graph, H100)

    first, second = executable(8, lengths[0]), executable(3, lengths[1])

    logits = 8 * 1024 * 50_000 * 4
    assert max(first.main.scratch) <= logits / 4 and sum(first.main.scratch) < logits
    assert {x.name for x in first.kernels()} == {x.name for x in second.kernels()}


def test_a_result_that_is_needed_whole_is_not_split(small_is_wide):
    def normalized(x, w):
        return (logits := ops.matmul(x, w)) / ops.sum(logits * logits)

    for function in (ops.matmul, normalized, lambda x, w: ops.max(normalized(x, w), 1)):
        graph, _ = trace(function, random(16, 2), random(2, 40))
        assert row_blocks.split_wide_matmuls(graph) is graph


@pytest.mark.parametrize("max_bytes", [20_000, 7_000])
def test_a_prediction_is_split_until_its_temporaries_are_within_the_limit(device, max_bytes):
    def predict(x, first, second):
        hidden = ops.relu(ops.conv(x, first, padding="same"))
        return ops.mean(ops.conv(ops.max_pool(hidden, 2), second), (1, 2))

    graph, arrays = trace(predict, random(7, 10, 10, 1), random(3, 3, 1, 16), random(3, 3, 16, 4), tags=["b"])

    split = row_blocks.split_rows(graph, max_bytes)

    assert largest(split) <= max_bytes < largest(graph)
    assert_same(*run(Program(split, device), arrays), *reference.run(graph, arrays))


def test_the_blocks_of_a_half_precision_sum_are_added_before_they_are_rounded(device):
    def gram(x):
        wide = lax.broadcast(x, (8, 64)) + lax.full((8, 64), 0, "bfloat16")
        return ops.matmul(ops.ones((1, 8), "bfloat16"), wide)

    # The first block's sum is 257, which bfloat16 cannot hold.
    graph, arrays = trace(
        gram, np.array([[256, 1, 0, 0, -256, 0, 0, 0]]).T.astype(random(1, dtype="bfloat16").dtype)
    )

    split = row_blocks.split_rows(graph, 8 * 64)

    assert split is not graph
    np.testing.assert_array_equal(run(Program(split, device), arrays)[0].astype("float32"), 1)


def test_a_region_that_mixes_its_rows_is_searched_once_and_left_alone(monkeypatch):
    def normalized(x, kernel):
        for _ in range(6):
            x = ops.conv(x, kernel, padding="same")
            x = ops.relu(x - ops.mean(x, (0, 1, 2)))
        return x

    graph, _ = trace(normalized, random(4, 6, 6, 8), random(3, 3, 8, 8))
    searches, ancestors = [], row_blocks._Dataflow.ancestors
    monkeypatch.setattr(row_blocks._Dataflow, "ancestors", lambda *x: searches.append(x) or ancestors(*x))

    assert row_blocks.split_rows(graph, 1000) is graph
    assert len(searches) == 1


def residual_network(head):
    keras.utils.set_random_seed(0)
    images = keras.Input((12, 10, 3))
    x = layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same", activation="relu")(images))
    scale = layers.Conv2D(16, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = x + layers.DepthwiseConv2D(3, padding="same")(x * scale)
    return keras.Model(images, head(x))


HEADS = {
    "small": lambda x: layers.Dense(3)(layers.Flatten()(layers.Conv2D(4, 3, 2)(x))),
    "large and small": lambda x: [ops.tanh(x), ops.max(x, axis=(1, 2))],
    "across the batch": lambda x: x - ops.mean(x, axis=0),
    "batch last": lambda x: ops.transpose(x),
    "large weights": lambda x: layers.Dense(64)(layers.Flatten()(x)),
}


def prediction(model, rows):
    compiled, arguments, _ = model._trace_on_batch(random(rows, 12, 10, 3))
    return compiled.program.graph, [x.numpy() for x in compiled.inputs(arguments)]


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("rows", [2, 10, 16])
def test_large_images_are_predicted_one_at_a_time_where_they_are_independent(head, rows):
    graph, arrays = prediction(residual_network(HEADS[head]), rows)
    looped = row_blocks.loop_over_samples(graph, 4096)
    assert any(node.op == "scan" for node in looped.nodes) == (head in ("small", "large and small"))
    for pair in zip(reference.run(looped, arrays), reference.run(graph, arrays), strict=True):
        assert_same(*pair)


@pytest.mark.usefixtures("on_reference")
def test_small_images_and_training_are_not_looped_over():
    model = residual_network(HEADS["small"])
    model.compile("sgd", "mse")
    step = model._trace_on_batch(random(4, 12, 10, 3), random(4, 3))[0].program.graph
    assert row_blocks.loop_over_samples(step, 4096) is step
    graph, _ = prediction(model, 64)
    assert row_blocks.loop_over_samples(graph, 8192) is graph


@pytest.mark.usefixtures("on_reference")
def test_a_cpu_loops_over_any_number_of_images_with_the_same_kernels(monkeypatch):
    monkeypatch.setattr(cpu, "POLICY", dataclasses.replace(cpu.POLICY, sample_bytes_per_unit=2048))
    device, model, names = skeletons.imitating("cpu-8"), residual_network(HEADS["small"]), []
    for rows in (3, 7):
        graph, arrays = prediction(model, rows)
        program = Program(graph, device, invariant=range(1, len(arrays)))
        assert_same(*run(program, arrays), *reference.run(graph, arrays))
        names.append({kernel.name for kernel in program.executable.kernels()})
    assert names[0] == names[1] and any(name.startswith("scan") for name in names[0])
