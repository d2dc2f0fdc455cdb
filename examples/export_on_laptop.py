"""Trains the Fashion-MNIST convnet, and writes the folder that export_on_board.py needs.

KERAS_BACKEND=gpubackend python examples/export_on_laptop.py FOLDER --profile mali-g610
"""

import argparse
from pathlib import Path

import keras
import numpy as np
from fashion_mnist import BATCH_SIZE, build_model, load_data
from keras import ops

import keras_gpubackend

BOARD_BATCH = 20


def fine_tuning_step(model):
    """Return a step that classifies a batch and then learns from it, in the last layer only."""
    weights = model.layers[-1].weights

    @keras_gpubackend.jit
    def step(images, labels, rate):
        with keras_gpubackend.GradientTape() as tape:
            probabilities = model(images)
            loss = ops.mean(keras.losses.sparse_categorical_crossentropy(labels, probabilities))
        for weight, gradient in zip(weights, tape.gradient(loss, weights)):
            weight.assign_sub(rate * gradient)
        return ops.argmax(probabilities, axis=1)

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--profile", default="mali-g610", help="the board's GPU")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    (x, y), (x_test, y_test) = load_data()
    model, count = build_model(args.steps), args.steps * BATCH_SIZE
    model.fit(x[:count], y[:count], batch_size=BATCH_SIZE, verbose=2)

    args.folder.mkdir(parents=True, exist_ok=True)
    images, labels = x_test[:BOARD_BATCH], y_test[:BOARD_BATCH]
    keras_gpubackend.export(model, args.folder / "classify.kgpu", images, profile=args.profile)
    step = fine_tuning_step(model)
    rate = np.array(0, "float32")  # A Python number would become a constant in the file.
    keras_gpubackend.export(step, args.folder / "learn.kgpu", images, labels, rate, profile=args.profile)
    np.savez(args.folder / "camera.npz", images=x_test[:2000], labels=y_test[:2000])
    print(f"Copy {args.folder} to the board.")


if __name__ == "__main__":
    main()
