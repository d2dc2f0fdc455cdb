"""Our float32 matmul and ResNet-50's convolutions, beside NumPy's OpenBLAS in the same run.

    env -u OPENBLAS_CORETYPE KERAS_BACKEND=gpubackend python benchmarks/products.py

Operands are on the device already. A convolution counts the operations of the direct method, whichever is
used, and includes its padding; its weights are packed beforehand, as in prediction.
"""

import time
from collections import Counter

import keras
import numpy as np
from keras import ops

import keras_gpubackend
from keras_gpubackend.cli.timing import seconds_for
from keras_gpubackend.runtime.selection import current_device

BATCH, TURNS = 8, 5


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def seconds(function, *arguments):
    time.sleep(0.3)  # OpenBLAS's threads spin for a while after their work, on the same cores.
    return seconds_for(lambda: function(*arguments), current_device(), least=0.6)


def resnet_convolutions():
    """Return how often each convolution occurs: (input shape, kernel shape, strides, padding)."""
    model = keras.applications.ResNet50(weights=None)
    convolutions = [layer for layer in model.layers if isinstance(layer, keras.layers.Conv2D)]
    return Counter((c.input.shape[1:], c.kernel.shape, c.strides, c.padding) for c in convolutions)


def convolution_cost(shape, kernel_shape, strides, padding):
    """Return the operations and the seconds."""
    x, kernel = ops.convert_to_tensor(random(BATCH, *shape)), keras.Variable(random(*kernel_shape))
    convolve = keras_gpubackend.jit(lambda x: ops.conv(x, kernel, strides, padding))
    return 2 * convolve(x).size * np.prod(kernel_shape[:3]), seconds(convolve, x)


def main():
    print(current_device())
    for n in (1024, 2048):
        a, b = random(n, n), random(n, n)
        tensors = [ops.convert_to_tensor(x) for x in (a, b)]
        # In turns, so that a slow spell of the machine falls on both.
        turns = [(seconds(ops.matmul, *tensors), seconds(np.matmul, a, b)) for _ in range(TURNS)]
        ours, blas = 2 * n**3 / np.min(turns, axis=0)
        print(f"matmul {n}: {ours / 1e9:.0f} GFLOPS, OpenBLAS {blas / 1e9:.0f}, ratio {ours / blas:.2f}")
    operations, total = sum(n * np.array(convolution_cost(*c)) for c, n in resnet_convolutions().items())
    rate = operations / total
    print(f"ResNet-50's convolutions: {rate / 1e9:.0f} GFLOPS, {rate / blas:.2f} of OpenBLAS at 2048")


if __name__ == "__main__":
    main()
