"""How a training step's time and device memory grow at ten times the batch or the length.

KERAS_BACKEND=gpubackend python benchmarks/growth.py
"""

import gc

import keras
import numpy as np
from keras import layers

import keras_gpubackend
from keras_gpubackend.cli.timing import seconds_for
from keras_gpubackend.runtime.selection import current_device

BATCH, LENGTH, WIDTH = 16, 100, 64
BLOCKS = {
    "LSTM": lambda x: layers.LSTM(WIDTH, return_sequences=True)(x),
    "attention": lambda x: layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x)),
}


def cost(block, batch, length):
    """Return the seconds of a step, and the bytes that the model holds for it."""
    gc.collect()
    before = keras_gpubackend.stats()["device_bytes"]
    inputs = keras.Input((None, WIDTH))
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(block(inputs))))
    model.compile("adam", "mse")
    x, y = np.random.default_rng(0).random((batch, length, WIDTH), "float32"), np.zeros((batch, 1), "float32")
    seconds = seconds_for(lambda: model.train_on_batch(x, y), current_device(), least=1.0)
    return np.array([seconds, keras_gpubackend.stats()["device_bytes"] - before])


def main():
    print(f"{current_device()}, against a batch of {BATCH} and a length of {LENGTH}")
    for name, block in BLOCKS.items():
        base = cost(block, BATCH, LENGTH)
        for axis, sizes in (("batch", (10 * BATCH, LENGTH)), ("length", (BATCH, 10 * LENGTH))):
            time, memory = cost(block, *sizes) / base
            print(f"{name}, 10 x the {axis}: {time:.1f} x the time, {memory:.1f} x the memory")


if __name__ == "__main__":
    main()
