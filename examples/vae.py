"""Trains a variational autoencoder on Fashion-MNIST, and saves a picture of its latent plane.

    KERAS_BACKEND=gpubackend python examples/vae.py

The model overrides `train_step` as it would on TensorFlow, with `keras_gpubackend.GradientTape`.
"""

import argparse
import sys
from pathlib import Path

import keras
import numpy as np
from fashion_mnist import load_data
from keras import layers, ops

from keras_gpubackend import GradientTape

LATENT = 2
GRID = 12  # Images along each side of the picture.


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential(
            [
                keras.Input((28, 28)),
                layers.Flatten(),
                layers.Dense(256, activation="relu"),
                layers.Dense(2 * LATENT),
            ]
        )
        self.decoder = keras.Sequential(
            [
                keras.Input((LATENT,)),
                layers.Dense(256, activation="relu"),
                layers.Dense(28 * 28),
                layers.Reshape((28, 28)),
            ]
        )
        self.seeds = keras.random.SeedGenerator()
        self.reconstruction = keras.metrics.Mean(name="reconstruction")
        self.divergence = keras.metrics.Mean(name="divergence")

    @property
    def metrics(self):
        """`fit` resets these at the start of each epoch."""
        return [self.reconstruction, self.divergence]

    def train_step(self, images):
        with GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(images), 2, axis=1)
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            logits = self.decoder(mean + ops.exp(log_variance / 2) * noise)
            reconstruction = ops.sum(ops.binary_crossentropy(images, logits, from_logits=True), axis=(1, 2))
            divergence = ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, axis=1) / 2
            loss = ops.mean(reconstruction + divergence)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.reconstruction.update_state(reconstruction)
        self.divergence.update_state(divergence)
        return {metric.name: metric.result() for metric in self.metrics}


def main():
    from matplotlib.image import imsave

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--picture", type=Path, default=Path("vae.png"))
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    (images, _), _ = load_data()
    model = VAE()
    model.compile("adam")
    verbose = 1 if sys.stdout.isatty() else 2
    model.fit(images.astype("float32") / 255, batch_size=100, epochs=args.epochs, verbose=verbose)

    plane = np.stack(np.meshgrid(*2 * [np.linspace(-2, 2, GRID)]), axis=-1).reshape(-1, LATENT)
    decoded = ops.convert_to_numpy(ops.sigmoid(model.decoder(plane)))
    imsave(args.picture, np.block([list(row) for row in np.split(decoded, GRID)]), cmap="gray_r")
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
