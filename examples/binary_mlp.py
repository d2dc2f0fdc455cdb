"""Trains a binary MLP on Fashion-MNIST, saves it, and checks that the saved model gives the same answers.

    KERAS_BACKEND=gpubackend python examples/binary_mlp.py

Every weight in its matmuls is +1 or -1, and so is every input except the pixels. It runs on any backend.
"""

import argparse
import math
import time
from pathlib import Path

import keras
import numpy as np
from fashion_mnist import CLASSES, load_data
from keras import layers

from keras_gpubackend.layers import BinaryDense

BATCH_SIZE = 200


def normalized(layer, **options):
    """Normalize the layer's large sums into the range where the next sign has a gradient."""
    return [layer, layers.BatchNormalization(momentum=0.9, **options)]


def build_model(width=512):
    return keras.Sequential(
        [
            keras.Input((28, 28)),
            layers.Flatten(),
            # The pixels stay integers, so the first layer's sums are exact in any order.
            layers.Rescaling(1, offset=-72),
            *normalized(BinaryDense(width, use_bias=False, binarize_input=False), scale=False),
            *normalized(BinaryDense(width, use_bias=False), scale=False),
            *normalized(BinaryDense(len(CLASSES), use_bias=False)),
            layers.Softmax(),
        ]
    )


def main(build_model, description, name, epochs):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--model", type=Path, default=Path(f"{name}.keras"), help="where to save it")
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = load_data()
    model = build_model()
    rate = keras.optimizers.schedules.CosineDecay(1e-2, args.epochs * math.ceil(len(x) / BATCH_SIZE))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    start = time.perf_counter()
    model.fit(x, y, batch_size=BATCH_SIZE, epochs=args.epochs, verbose=2)
    print(f"trained in {time.perf_counter() - start:.0f} s")

    model.save(args.model)
    answers, saved_answers = (
        each.predict(x_test, batch_size=BATCH_SIZE, verbose=0).argmax(axis=1)
        for each in (model, keras.saving.load_model(args.model))
    )
    print(f"saved {args.model}, which agrees on {np.sum(answers == saved_answers)} of {len(answers)} images")
    print(f"test accuracy {np.mean(answers == y_test):.3f}")


if __name__ == "__main__":
    main(build_model, __doc__, "binary_mlp", epochs=5)
