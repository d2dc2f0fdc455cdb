"""Trains a small convnet on Fashion-MNIST, and saves a picture of its curves and some predictions.

    KERAS_BACKEND=gpubackend python examples/fashion_mnist.py

This is an ordinary Keras program: it runs on any backend.
"""

import argparse
import gzip
import math
import sys
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

DEBIAN_COPY = Path("/usr/share/datasets/fashion-mnist")  # The package dataset-fashion-mnist.
CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
BATCH_SIZE = 100
HELD_OUT = 5000  # Training images kept for validation. The test set is used once, at the end.


def load_data():
    """Return (x_train, y_train), (x_test, y_test), with images of 28 x 28 bytes."""
    if not DEBIAN_COPY.is_dir():
        return keras.datasets.fashion_mnist.load_data()

    def read(name, header_bytes):
        return np.frombuffer(
            gzip.decompress((DEBIAN_COPY / name).read_bytes()), np.uint8, offset=header_bytes
        )

    return [
        (
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28),
            read(f"{part}-labels-idx1-ubyte.gz", 8),
        )
        for part in ("train", "t10k")
    ]


def build_model(steps):
    model = keras.Sequential(
        [
            keras.Input((28, 28)),
            layers.Rescaling(1 / 255),
            layers.Reshape((28, 28, 1)),
            layers.Conv2D(16, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.25),
            layers.Dense(len(CLASSES), activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(4e-3, steps))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def save_picture(path, history, images, labels, probabilities):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    top, bottom = figure.subfigures(2)
    epochs = range(1, len(history["loss"]) + 1)
    for axes, name in zip(top.subplots(1, 2), ("loss", "accuracy")):
        axes.plot(epochs, history[name], "o-", label="training")
        axes.plot(epochs, history[f"val_{name}"], "o-", label="validation")
        axes.set(title=name.capitalize(), xlabel="epoch", xticks=epochs)
        axes.grid(alpha=0.3)
        axes.legend()
    bottom.suptitle("The first test images, with the model's answers")
    for axes, image, label, row in zip(bottom.subplots(2, 9).flat, images, labels, probabilities):
        answer = row.argmax()
        title = f"{CLASSES[answer]} {row[answer]:.0%}" + ("" if answer == label else f"\nis {CLASSES[label]}")
        axes.imshow(image, cmap="gray_r")
        axes.set_title(title, fontsize=9, color="black" if answer == label else "firebrick")
        axes.set_axis_off()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--picture", type=Path, default=Path("fashion_mnist.png"))
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = load_data()
    model = build_model(steps=args.epochs * math.ceil((len(x) - HELD_OUT) / BATCH_SIZE))
    start = time.perf_counter()
    history = model.fit(
        x[:-HELD_OUT],
        y[:-HELD_OUT],
        batch_size=BATCH_SIZE,
        epochs=args.epochs,
        validation_data=(x[-HELD_OUT:], y[-HELD_OUT:]),
        verbose=1 if sys.stdout.isatty() else 2,
    ).history
    seconds = time.perf_counter() - start

    probabilities = model.predict(x_test, batch_size=BATCH_SIZE, verbose=0)
    save_picture(args.picture, history, x_test, y_test, probabilities)
    print(f"saved {args.picture}")
    print(f"trained in {seconds:.0f} s")
    print(f"test accuracy {np.mean(probabilities.argmax(axis=1) == y_test):.3f}")


if __name__ == "__main__":
    main()
