"""`extract_patches` and `reconstruct_patches` copy elements, so a NaN reaches only its own copies."""

import numpy as np
import pytest
from keras import ops

from keras_gpubackend import GradientTape, jit

GEOMETRIES = [
    ((2, 6, 7, 3), (2, 3), {}),
    ((6, 7, 3), (3, 3), {"strides": 2, "padding": "same"}),
    ((1, 2, 6, 7), (2, 2), {"strides": 1, "dilation_rate": 2, "data_format": "channels_first"}),
    ((1, 4, 5, 4, 2), (2, 3, 2), {"strides": 1}),
]


def with_nan(shape, position):
    x = np.ones(shape, "float32")
    x.flat[position] = np.nan
    return x


@pytest.mark.parametrize(("shape", "size", "options"), GEOMETRIES)
def test_a_nan_reaches_only_its_copies_in_the_patches_and_in_the_gradient(device, shape, size, options):
    @jit
    def patches_and_gradient(x, cotangent):
        with GradientTape() as tape:
            tape.watch(x)
            patches = ops.image.extract_patches(x, size, **options)
        return patches, tape.gradient(patches, x, cotangent)

    # Each element holds its own position plus one, so the patches of these show what they copy.
    numbered = np.arange(1, np.prod(shape) + 1, dtype="float32").reshape(shape)
    sources = np.array(ops.image.extract_patches(numbered, size, **options)) - 1
    source = int(sources.flat[middle := sources.size // 2 + 1])
    assert source >= 0
    patches, gradient = patches_and_gradient(with_nan(shape, source), with_nan(sources.shape, middle))
    np.testing.assert_array_equal(np.isnan(patches), sources == source)
    assert np.flatnonzero(np.isnan(gradient)).tolist() == [source]


@pytest.mark.parametrize(("strides", "padding"), [(1, "valid"), (2, "same")])
def test_an_image_with_a_nan_comes_back_from_its_overlapping_patches(device, strides, padding):
    x = with_nan((2, 7, 6, 3), 50) * np.random.default_rng(0).random((2, 7, 6, 3), "float32")
    patches = ops.image.extract_patches(x, 3, strides, padding=padding)
    again = ops.image.reconstruct_patches(patches, 3, (7, 6), strides, padding)
    np.testing.assert_allclose(again, x, rtol=1e-6)
