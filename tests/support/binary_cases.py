"""The binary layers against NumPy, as functions of a device, so that checkers and stand-ins can run them."""

import itertools
from unittest import mock

import keras
import numpy as np

from keras_gpubackend import jit
from keras_gpubackend.layers import BinaryConv2D, BinaryDense
from keras_gpubackend.skeletons.gemm.common import GemmKernel

SIZES = {1: (3, 5), 31: (3, 1), 32: (1, 16), 33: (3, 37), 4099: (2, 3)}  # Rows and units, by row length.


def sign(x):
    return np.where(x >= 0, 1, -1)


def values(*shape, seed=0):
    """Numbers of either sign, among them both zeros."""
    rng = np.random.default_rng([seed, *shape])
    return rng.choice(np.float32([-1.5, -1, -0.25, -0.0, 0, 0.5, 1]), shape, p=[1 / 6] * 3 + [1 / 8] * 4)


def convolved(x, kernel, strides, padding, dilations):
    """With channels last."""
    spans = [(k - 1) * d + 1 for k, d in zip(kernel.shape, dilations)]
    if padding == "same":
        totals = [max((-(-n // s) - 1) * s + k - n, 0) for n, s, k in zip(x.shape[1:], strides, spans)]
        x = np.pad(x, [(0, 0), *((t // 2, t - t // 2) for t in totals), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    groups = x.shape[3] // kernel.shape[2]
    pairs = zip(np.split(windows, groups, 3), np.split(kernel, groups, 3))
    return np.concatenate([np.einsum("nhwcij,ijcf->nhwf", *pair) for pair in pairs], 3)


def expected(layer, x):
    kernel, bias = layer.get_weights()
    x = sign(x) if layer.binarize_input else x
    if isinstance(layer, BinaryDense):
        return x @ sign(kernel) + bias
    axis = 1 if layer.data_format == "channels_first" else 3
    y = convolved(np.moveaxis(x, axis, 3), sign(kernel), layer.strides, layer.padding, layer.dilation_rate)
    return np.moveaxis(y + bias, 3, axis)


def case(shape, *layers):
    """Return an input and a stack of layers, built, with weights from `values`."""
    x = values(*shape)
    for layer in layers:
        layer.kernel_initializer = layer.bias_initializer = lambda shape, dtype: values(*shape, seed=1)
        layer.build(shape)
        shape = layer.compute_output_shape(shape)
    return x, layers


def check(cases, every_layer=False):
    """Run all the cases as one program, so that their kernels are built together."""

    def through(inputs, apply):
        stages = [
            list(itertools.accumulate(layers, apply, initial=x)) for x, (_, layers) in zip(inputs, cases)
        ]
        return [y for outputs in stages for y in outputs[1 if every_layer else -1 :]]

    inputs = [x for x, _ in cases]
    results = jit(lambda inputs: through(inputs, lambda x, layer: layer(x)))(inputs)
    wanted = through(inputs, lambda x, layer: expected(layer, x).astype("float32"))
    for number, pair in enumerate(zip(map(keras.ops.convert_to_numpy, results), wanted, strict=True)):
        np.testing.assert_array_equal(*pair, f"result {number}", strict=True)


def rows(lengths=tuple(SIZES)):
    return [case((SIZES[k][0], k), BinaryDense(SIZES[k][1])) for k in lengths]


def padded():
    """The second layer's bits are packed by the first one's kernel."""
    first, second = BinaryConv2D(64, 3, padding="same"), BinaryConv2D(3, 2, strides=2, padding="same")
    return [case((2, 2, 3, 33), first, second)]


def geometries():
    first = {"data_format": "channels_first"}
    return [
        case((2, 3, 5, 70), BinaryDense(64), BinaryDense(33), BinaryDense(4)),
        case((70, 24), BinaryDense(64, binarize_input=False), BinaryDense(130)),
        case((2, 6, 5, 70), BinaryConv2D(6, (3, 2), groups=2, dilation_rate=(1, 2), padding="same")),
        case((2, 5, 7, 6), BinaryConv2D(4, 3, strides=(2, 1), **first), BinaryConv2D(2, 1, **first)),
        case((2, 2, 2, 200), BinaryConv2D(5, 3, padding="same")),  # More words than are written out.
        case((2, 5, 5, 4), BinaryConv2D(4, 5, groups=4, padding="same")),
        case((2, 8, 8, 64), BinaryConv2D(64, 3, padding="same", binarize_input=False)),  # Fit for Winograd.
    ]


def random_sizes(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return int(rng.choice(options))

    groups, stride = pick(1, 1, 2), pick(1, 1, 2, 3)
    conv = BinaryConv2D(
        groups * pick(1, 7, 16, 32, 65),
        (pick(1, 2, 3, 5), pick(1, 3, 4)),
        strides=stride,
        dilation_rate=pick(1, 2) if stride == 1 else 1,
        padding=rng.choice(["same", "valid"]).item(),
        groups=groups,
    )
    image = pick(1, 3), pick(9, 12), pick(7, 10), groups * pick(1, 31, 32, 33, 128, 600)
    length = pick(2, 63, 64, 65, 511, 513, 1280, 1281, 2048, 4099, 140_001)
    dense = BinaryDense(pick(1, 3, 8, 31, 32, 96, *[544, 1025] * (length < 2000)))
    return [case(image, conv, BinaryDense(3)), case((pick(1, 2, 17, 129), length), dense, BinaryDense(5))]


def check_edges(lengths=tuple(SIZES)):
    """Also see to it that some kernel packs its own results, whichever skeleton the device has."""
    with mock.patch.object(
        GemmKernel, "finish_word", autospec=True, side_effect=GemmKernel.finish_word
    ) as spy:
        check(rows(lengths) + padded())
    assert spy.called
