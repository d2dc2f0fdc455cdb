"""A user's own kernel is an op like any other."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend import jit, kernel, value_and_grad
from keras_gpubackend.runtime.selection import use_device
from tests.support import skeletons
from tests.support.graphs import check, random

X = random(5, 301)


def cube(source="y[i] = x[i] * x[i] * x[i];", **options):
    return kernel(source, lambda x: {"y": (x.shape, x.dtype)}, lambda x: x**3, **options)


row_extremes = kernel(
    """
    int best = 0;
    for (int j = 1; j < x_shape1; j++)
      if (x[i * x_shape1 + j] > x[i * x_shape1 + best]) best = j;
    where[i] = best;
    if (x_size == 0) return;
    most[i] = x[i * x_shape1 + best] * scale[0];
    """,
    outputs=lambda x, scale: {"where": (x.shape[:1], "int32"), "most": (x.shape[:1], "float32")},
    reference=lambda x, scale: (x.argmax(1), x.max(1) * scale),
)


def test_a_kernel_runs_eagerly_compiled_vectorised_and_with_its_gradient(device):
    op, before = (
        cube(gradient=lambda x, y, upstream: 3 * x * x * upstream),
        keras_gpubackend.stats()["launches"],
    )
    np.testing.assert_allclose(op(X[0, :3]), X[0, :3] ** 3, rtol=1e-6)
    assert (keras_gpubackend.stats()["launches"] > before) == (device is not None)
    np.testing.assert_allclose(ops.vectorized_map(op, X), X**3, rtol=1e-6)
    slope = jit(value_and_grad(lambda x: ops.sum(op(2 * x.T))))(X)[1]
    np.testing.assert_allclose(slope, 24 * X**2, rtol=1e-5)
    assert op(X.astype("float16")).dtype == "float16" and op(X[:0]).shape == (0, 301)


@pytest.mark.parametrize("profile", ["mali-t628", "intel-hd630"])
def test_several_inputs_and_outputs_of_which_one_is_unused(profile):
    def function(x):
        return [*row_extremes(x + 1, scale=2.0), row_extremes(ops.flip(x, 0), x[0, 0])[0]]

    check(skeletons.imitating(profile), function, X, tags=["batch"])


def test_a_kernel_trains_in_a_layer_and_builds_nothing_for_another_batch(device):
    op = cube(gradient=lambda x, y, upstream: 3 * x * x * upstream)
    losses = []
    for function in (lambda x: x**3, op):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), keras.layers.Lambda(function)])
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        losses.append([model.train_on_batch(X[:, :4], X[:, 4:6]) for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-4)
    before = keras_gpubackend.stats()["kernels_compiled"]
    model.train_on_batch(X[:3, :4], X[:3, 4:6])
    assert keras_gpubackend.stats()["kernels_compiled"] == before


def test_the_check_finds_a_kernel_that_differs_from_its_reference(kernel_device, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_CHECK", "reference")
    cube()(X).numpy()
    with pytest.raises(Exception, match=r"user_.*reference"):
        cube("y[i] = x[i] * x[i];")(X).numpy()


def test_mistakes_are_named():
    with use_device("opencl"):
        with pytest.raises(Exception, match=r"(?s)could not build.*undeclared"):
            cube("y[i] = z[i];")(X).numpy()
        with pytest.raises(ValueError, match="no source for opencl"):
            cube({"cuda": "y[i] = 0;"})(X).numpy()
    with use_device(None), pytest.raises(ValueError, match="has no gradient"):
        value_and_grad(lambda x: ops.sum(cube()(x)))(X)
    with pytest.raises(ValueError, match="distinct names"):
        kernel("", lambda x: {"x": (x.shape, x.dtype)}, abs)(X)
