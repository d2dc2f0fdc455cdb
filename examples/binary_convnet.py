"""Trains a binary convnet on Fashion-MNIST, with the training loop of binary_mlp.py.

KERAS_BACKEND=gpubackend python examples/binary_convnet.py
"""

import keras
from binary_mlp import main, normalized
from fashion_mnist import CLASSES
from keras import layers

from keras_gpubackend.layers import BinaryConv2D, BinaryDense


def block(filters, **options):
    """Pooling comes before the sign: the largest of four signs would nearly always be +1."""
    convolution = BinaryConv2D(filters, 3, padding="same", use_bias=False, **options)
    return [convolution, *normalized(layers.MaxPooling2D(), scale=False)]


def build_model(width=32):
    return keras.Sequential(
        [
            keras.Input((28, 28)),
            layers.Reshape((28, 28, 1)),
            layers.Rescaling(1, offset=-72),
            *block(width, binarize_input=False),
            *block(2 * width),
            layers.Flatten(),
            *normalized(BinaryDense(8 * width, use_bias=False), scale=False),
            *normalized(BinaryDense(len(CLASSES), use_bias=False)),
            layers.Softmax(),
        ]
    )


if __name__ == "__main__":
    main(build_model, __doc__, "binary_convnet", epochs=3)
