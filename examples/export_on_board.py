"""Classifies with the files from export_on_laptop.py, and then fine-tunes on mirrored images.

    python examples/export_on_board.py FOLDER

It needs no Keras.
"""

import sys
from pathlib import Path

import numpy as np

import keras_gpubackend

BATCH = 20  # The batch size with which the training step was exported.


def main(folder):
    camera = np.load(folder / "camera.npz")
    images, labels = camera["images"], camera["labels"]
    classify = keras_gpubackend.load(folder / "classify.kgpu")
    print(f"accuracy {np.mean(classify(images).argmax(axis=1) == labels):.3f}")

    learn = keras_gpubackend.load(folder / "learn.kgpu")
    batches = list(zip(images[:, :, ::-1].reshape(-1, BATCH, 28, 28), labels.reshape(-1, BATCH)))
    training, held_out = batches[::2], batches[1::2]

    def accuracy():
        return np.mean([learn(x, y, 0.0) == y for x, y in held_out])

    print(f"mirrored {accuracy():.3f}")
    for x, y in training * 3:
        learn(x, y, 0.05)
    print(f"mirrored and fine-tuned {accuracy():.3f}")
    learn.save(folder / "learn.kgpu")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
