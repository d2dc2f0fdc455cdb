"""Workloads sized for a desktop or data-centre card.

    compare.py gpubackend jax torch --suite benchmarks/gpu_workloads.py

`SHRINK=8` divides widths and batches, and keeps depths and lengths: the plan keeps its shape, and a CPU can
run it.
"""

import os
from types import SimpleNamespace

import keras
import numpy as np
from keras import layers, ops

SHRINK = int(os.environ.get("SHRINK", 1))
STEPS = 20 if SHRINK == 1 else 2
rng = np.random.default_rng(0)


def small(size: int) -> int:
    return max(size // SHRINK, 2)


def training(model: keras.Model, x: np.ndarray, y: np.ndarray) -> SimpleNamespace:
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return SimpleNamespace(model=model, x=x, y=y, batch_size=len(x) // STEPS)


def integers(high: int, batch: int, *shape: int) -> np.ndarray:
    return rng.integers(0, high, (batch * STEPS, *shape), dtype="int32")


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="random_normal")

    def call(self, x):
        return x + self.table


def gpt2_train(policy: str = "mixed_bfloat16") -> SimpleNamespace:
    """GPT-2 small at 8 x 1,024 tokens: tensor cores, attention and a wide softmax."""
    keras.config.set_dtype_policy(policy)
    vocabulary, heads, length = small(small(50_257)), small(12), 1024
    width = heads * 64
    tokens = keras.Input((length,), dtype="int32")
    table = layers.ReversibleEmbedding(vocabulary, width)
    x = Positions()(table(tokens))
    for _ in range(12):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(heads, 64)(h, h, use_causal_mask=True)
        h = layers.Dense(4 * width, activation="gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(h)
    model = keras.Model(tokens, table(layers.LayerNormalization()(x), reverse=True))
    return training(model, *(integers(vocabulary, small(8), length) for _ in range(2)))


def resnet50_train(policy: str = "mixed_bfloat16") -> SimpleNamespace:
    """ResNet-50 at a batch of 64: convolutions on tensor cores, and BatchNormalization's traffic."""
    keras.config.set_dtype_policy(policy)
    side, batch = max(small(224), 64), small(small(64))
    model = keras.applications.ResNet50(weights=None, input_shape=(side, side, 3), classifier_activation=None)
    return training(model, integers(256, batch, side, side, 3).astype("uint8"), integers(1000, batch))


def gpt2_float32() -> SimpleNamespace:
    return gpt2_train("float32")


def resnet50_float16() -> SimpleNamespace:
    return resnet50_train("mixed_float16")


def lstm512_train() -> SimpleNamespace:
    """An LSTM of 512 units over 200 steps: a long chain of small products."""
    stack = [layers.Embedding(small(20_000), small(256)), layers.LSTM(small(512)), layers.Dense(10)]
    model = keras.Sequential([keras.Input((200,), dtype="int32"), *stack])
    return training(model, integers(small(20_000), small(128), 200), integers(10, small(128)))


def recommender_train() -> SimpleNamespace:
    """A million embeddings at a batch of 8,192: gather and scatter."""
    items, batch = small(small(1_000_000)), small(8192)
    ids = keras.Input((20,), dtype="int32")
    x = ops.mean(layers.Embedding(items, 64)(ids), axis=1)
    model = keras.Model(ids, layers.Dense(10)(layers.Dense(256, activation="relu")(x)))
    return training(model, integers(items, batch, 20), integers(10, batch))


def small_convnet_train() -> SimpleNamespace:
    """The usual MNIST convnet: on a large card, only the cost of launching counts."""
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for filters in (32, 64):
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in (layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)):
        model.add(layer)
    batch = small(128)
    return training(model, rng.random((batch * STEPS, 28, 28, 1), dtype="float32"), integers(10, batch))
