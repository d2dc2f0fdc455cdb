"""One token of a language model reads each weight once, as it is stored, and updates its cache in place."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend.codegen import kernels
from keras_gpubackend.compiler import compile
from keras_gpubackend.core import lax
from keras_gpubackend.runtime import limits
from keras_gpubackend.runtime.selection import use_device
from keras_gpubackend.target.executable import executed
from tests.support import skeletons
from tests.support.graphs import check, random, trace

pytestmark = pytest.mark.usefixtures("on_reference")
WIDTH, LENGTH = 256, 24
FORMATS = ["float32", "bfloat16", "int8", "int4"]


class Decoder(keras.Model):
    """It keeps its cache as KerasHub's models do: sliced by layer and kind, updated, and stacked again."""

    def __init__(self, format, depth=2):
        super().__init__(dtype=(dtype := format if "float" in format else "float32"))
        self.embedding = layers.ReversibleEmbedding(300, WIDTH, embeddings_initializer="normal", dtype=dtype)
        self.blocks = [layers.Dense(2 * WIDTH, dtype=dtype) for _ in range(depth)]
        for layer in (self.embedding, *self.blocks):
            layer.build((None, WIDTH))
            if format != dtype:
                layer.quantize(format)

    def step(self, i, token, cache, _):
        x, caches = self.embedding(token), []
        for number, block in enumerate(self.blocks):
            new = ops.split(block(x), 2, axis=2)
            key, value = (ops.slice_update(cache[:, number][:, n], (0, i, 0), new[n]) for n in range(2))
            x += ops.softmax(x @ ops.swapaxes(key, 1, 2)) @ value
            caches.append(ops.stack([key, value], 1))
        logits = ops.cast(self.embedding(x, reverse=True), "float32")
        return i + 1, (token * 7 + 1) % 300, ops.stack(caches, 1), logits

    def call(self, token):
        cache = ops.zeros((len(token), len(self.blocks), 2, LENGTH, WIDTH), self.compute_dtype)
        first = 0, token, cache, ops.zeros((len(token), 1, 300))
        return ops.while_loop(lambda i, *_: i < 3, self.step, first)[2:]


def executable_for(model, profile):
    compiled = keras_gpubackend.jit(model.call).trace(np.int32([[5]]))[0]
    return compile(compiled.program.graph, profile, compiled.invariant)


@pytest.mark.parametrize("format", FORMATS)
def test_a_token_moves_little_more_than_the_stored_weights_and_keeps_no_copy_of_them(format):
    model = Decoder(format)
    stored, cache = sum(w.numpy().nbytes for w in model.weights), 2 * 2 * LENGTH * WIDTH * 4
    for name in ("h100", "mali-g610"):
        executable = executable_for(model, limits.published(limits.known_device(name)))
        [loop] = [step for step in executable.main.steps if hasattr(step, "plans")]
        assert sum(x.bytes_moved for x, _ in executed(loop.plans[0].steps)) < 1.3 * stored + 1.5 * cache
        assert not executable.before.outputs and sum(executable.main.scratch) < stored / 4 + 3 * cache


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_agrees_with_the_reference(kernel_device, format):
    keras.utils.set_random_seed(0)
    model, token = Decoder(format), np.int32([[5]])
    actual = keras_gpubackend.jit(model.call)(token)
    with use_device(None):
        expected = model.call(ops.convert_to_tensor(token))
    for got, wanted in zip(*([y.numpy().astype("float32") for y in ys] for ys in (actual, expected))):
        # A rounding to 8 bits, of a bfloat16 or of an int8 activation, may fall the other way.
        assert np.linalg.norm(got - wanted) < (1e-2 if format in FORMATS[1:3] else 1e-5) * np.linalg.norm(
            wanted
        )


@pytest.mark.parametrize(
    ("profile", "sizes"),
    [
        ("cpu-4", (2, 134, 34)),
        ("cpu-8", (3, 64, 2054)),
        ("cpu-16", (4, 162, 96)),
        ("mali-g610", (3, 132, 38)),
        ("intel-hd630", (2, 1028, 36)),
    ],
)
def test_matmuls_with_a_few_rows_at_aligned_and_ragged_sizes(profile, sizes):
    skeletons.few_row_matmuls(skeletons.imitating(profile), *sizes)


def test_a_batch_of_matmuls_with_one_row_takes_any_length(kernel_device):
    def attend(values, weights):
        return lax.matmul(lax.reshape(weights, (3, 1, values.shape[0])), lax.transpose(values, (1, 0, 2)))

    names = set()
    for length in (33, 40, 61):
        program = check(kernel_device, attend, random(length, 3, 36), random(3, length), tags=["length"])
        names |= {kernel.name for kernel in program.executable.kernels()}
    assert len(names) == len(program.executable.kernels()) and any("matvec" in name for name in names)


def test_a_scan_whose_carry_is_concatenated_from_its_own_parts(device):
    def step(state, x):
        return ops.concatenate([state[40:] + x, state[:40] * 2]), ops.sum(state[3])

    check(device, lambda *xs: list(ops.scan(step, *xs)), random(80, 64), random(3, 64))


def test_repeated_blocks_are_generated_once(monkeypatch):
    generated, generate, counts = [], kernels.generate, []
    monkeypatch.setattr(kernels, "generate", lambda *args: generated.append(1) or generate(*args))
    for depth in (3, 9):
        graph, _ = trace(
            lambda x, *ws: [x := ops.softmax(x @ w + 0.25) for w in ws], *[random(9, 9)] * (1 + depth)
        )
        compile(graph, limits.published(limits.known_device("h100")))
        counts.append(len(generated))
    assert counts[1] == 2 * counts[0]


def test_idle_memory_from_the_set_up_is_freed_when_a_step_is_first_run():
    with use_device(device := skeletons.imitating("cpu-8")):
        float(ops.sum(ops.cumsum(ops.ones((4096, 4096)), axis=0)))
        assert device.pool.held_bytes >= 2**26
        keras_gpubackend.jit(ops.square)(random(9))
    assert device.pool.held_bytes < 2**25
