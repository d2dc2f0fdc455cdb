"""Trains a generative adversarial network on Fashion-MNIST, and saves a picture of what it draws.

    KERAS_BACKEND=gpubackend python examples/gan.py

The model overrides `train_step` as it would on TensorFlow, with `keras_gpubackend.GradientTape`. Both
networks and both optimizers run in one compiled step.
"""

import argparse
import sys
from pathlib import Path

import keras
import numpy as np
from fashion_mnist import load_data
from keras import layers, ops

from keras_gpubackend import GradientTape

LATENT = 32
GRID = 12  # Images along each side of the picture.


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential(
            [
                keras.Input((LATENT,)),
                layers.Dense(7 * 7 * 32, activation="leaky_relu"),
                layers.Reshape((7, 7, 32)),
                layers.Conv2DTranspose(16, 4, strides=2, padding="same", activation="leaky_relu"),
                layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="tanh"),
            ]
        )
        self.discriminator = keras.Sequential(
            [
                keras.Input((28, 28, 1)),
                layers.Conv2D(16, 4, strides=2, padding="same", activation="leaky_relu"),
                layers.Conv2D(32, 4, strides=2, padding="same", activation="leaky_relu"),
                layers.Flatten(),
                layers.Dense(1),
            ]
        )
        self.generator_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5)
        self.discriminator_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5)
        self.seeds = keras.random.SeedGenerator()
        self.generator_loss = keras.metrics.Mean(name="generator_loss")
        self.discriminator_loss = keras.metrics.Mean(name="discriminator_loss")

    @property
    def metrics(self):
        """`fit` resets these at the start of each epoch."""
        return [self.generator_loss, self.discriminator_loss]

    def train_step(self, images):
        noise = keras.random.normal((ops.shape(images)[0], LATENT), seed=self.seeds)
        with GradientTape(persistent=True) as tape:
            real, fake = self.discriminator(images), self.discriminator(self.generator(noise))
            discriminator_loss = ops.mean(ops.softplus(-real) + ops.softplus(fake))
            generator_loss = ops.mean(ops.softplus(-fake))
        for network, optimizer, loss, tracker in [
            (self.discriminator, self.discriminator_optimizer, discriminator_loss, self.discriminator_loss),
            (self.generator, self.generator_optimizer, generator_loss, self.generator_loss),
        ]:
            optimizer.apply(tape.gradient(loss, network.trainable_weights), network.trainable_weights)
            tracker.update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}


def main():
    from matplotlib.image import imsave

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--picture", type=Path, default=Path("gan.png"))
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    (images, _), _ = load_data()
    model = GAN()
    model.compile(optimizer=None)
    verbose = 1 if sys.stdout.isatty() else 2
    model.fit(
        images[..., None].astype("float32") / 127.5 - 1, batch_size=60, epochs=args.epochs, verbose=verbose
    )

    drawn = model.generator.predict(keras.random.normal((GRID * GRID, LATENT)), verbose=0)[..., 0]
    imsave(args.picture, np.block([list(row) for row in np.split(drawn, GRID)]), cmap="gray_r")
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
