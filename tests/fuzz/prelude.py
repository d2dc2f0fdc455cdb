"""The names that a fuzzed program may use, and running one."""

import math

import keras
import numpy as np
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend.core import Tensor
from keras_gpubackend.ir import dtypes
from keras_gpubackend.runtime.selection import use_device
from tests.support import random_graphs
from tests.support.graphs import random


def data(shape, dtype, seed, grid=False):
    """On a `grid` floats are multiples of a half, so they tie and fall on kinks."""
    x = random(*shape, dtype=dtype, seed=seed)
    return Tensor.of(np.round(x.astype("float32") * 2) / 2 if grid and dtype in dtypes.FLOATS else x, dtype)


def padded(shape, dtype, seed):
    """Return sequences in which a third of the steps are zeros, for a mask to skip. Tokens are 1 to 9."""
    x = data(shape, dtype, seed).numpy()
    x = np.abs(x) if dtype == "int32" else x
    x[random(*shape[:2], seed=seed + 1) > 0.43] = 0
    return Tensor.of(x, dtype)


def _weights(shape, seed):
    return random(*shape, seed=seed + 100) / math.sqrt(math.prod(shape[:-1]))


def variable(shape, dtype, seed):
    with use_device(None):
        return keras.Variable(Tensor.of(_weights(shape, seed), dtype), dtype=dtype)


def overwrite(weight, seed):
    with use_device(None):
        weight.assign(Tensor.of(_weights(weight.shape, seed), weight.dtype))


def with_gradients(function, weights):
    def differentiated(*arguments):
        floats = [x for x in arguments if x.dtype in dtypes.FLOATS]
        with keras_gpubackend.GradientTape() as tape:
            tape.watch(floats)
            results = function(*arguments)
        targets = [y for y in results if y.dtype in dtypes.FLOATS]
        return results + tape.gradient(targets, floats + weights, [ops.cos(y) for y in targets], "zero")

    return differentiated


def twice(layer, x):
    return layer(layer(x))


def _compiled(build, policy, optimizer, eagerly):
    """The model is built on the reference, so that no kernel is compiled for its initializers."""
    with use_device(None):
        keras.config.set_dtype_policy(policy)
        try:
            model = build()
        finally:
            keras.config.set_dtype_policy("float32")
        for seed, weight in enumerate(model.trainable_weights):
            overwrite(weight, seed)
        # Keras's first scale of 2^15 overflows in a small model, and then no step is taken.
        chosen = optimizer()
        chosen = keras.optimizers.LossScaleOptimizer(chosen, 8.0) if policy == "mixed_float16" else chosen
        model.compile(chosen, "mse", run_eagerly=eagerly)
        chosen.build(model.trainable_weights)
    return model


def names(eagerly=True):
    helpers = data, padded, variable, overwrite, with_gradients, twice
    return {
        **random_graphs.NAMES,
        **{helper.__name__: helper for helper in helpers},
        "keras": keras,
        "layers": layers,
        "ops": ops,
        "jit": (lambda function: function) if eagerly else keras_gpubackend.jit,
        "compiled": lambda *arguments: _compiled(*arguments, eagerly),
    }


def run(source, device, eagerly):
    """Return the arrays that the program reports."""
    results = []

    def report(values):
        results.extend(ops.convert_to_tensor(y).numpy() for y in values)

    with use_device(device):
        exec(compile(source, "<program>", "exec"), names(eagerly) | {"report": report})
    return results
