"""What the parity tables cannot say about the math, linear algebra and image ops."""

import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend.core import Trace
from keras_gpubackend.runtime.selection import use_device
from keras_gpubackend.src.ops.image import compute_homography_matrix


@pytest.fixture(autouse=True)
def on_the_reference():
    with use_device("reference"):
        yield


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("float32")


def nodes_of(function, *shapes):
    with Trace() as trace:
        results = function(*(trace.argument(shape, "float32") for shape in shapes))
        return list(trace.graph(results if isinstance(results, tuple) else [results])[0].walk())


@pytest.mark.parametrize("n", [2, 127, 128, 129, 4096, 67 * 71, 10007, 44100, 2**17])
def test_a_fourier_transform_of_any_length_is_accurate_to_float32(n):
    real, imag = normal(2, n)
    expected = np.fft.fft(real.astype("float64") + 1j * imag)

    actual = [part.numpy() for part in ops.fft((real, imag))]

    assert np.linalg.norm(actual[0] + 1j * actual[1] - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("n", [2**16, 65537, 2 * 10007])
def test_a_long_fourier_transform_takes_far_fewer_multiplications_than_its_definition(n):
    nodes = nodes_of(lambda real, imag: ops.fft((real, imag)), (n,), (n,))

    products = sum(x.outputs[0].size * x.inputs[0].shape[-1] for x in nodes if x.op == "matmul")

    assert 0 < products < 400 * n * np.log2(n)


@pytest.mark.parametrize("stride", [4, 16])
def test_istft_undoes_stft(stride):
    x, sizes = normal(2, 96), (16, stride, 16)

    restored = ops.istft(ops.stft(x, *sizes, window="hamming"), *sizes, window="hamming")

    np.testing.assert_allclose(restored, x, atol=2e-5)


def test_segment_prod_has_a_gradient():
    gradient = ops.grad(lambda x: ops.sum(ops.segment_prod(x, np.array([0, 1, 0, 0]), 2)))

    np.testing.assert_allclose(gradient(ops.array([2.0, 3.0, 0.0, 5.0])), [0, 1, 10, 0])


def test_segments_are_counted_from_the_ids_only_outside_a_compiled_function():
    assert ops.segment_sum(np.ones(3), np.array([0, 3, 0])).numpy().tolist() == [2, 0, 0, 1]
    with pytest.raises(TypeError, match="Pass `num_segments`"):
        nodes_of(ops.segment_sum, (3,), (3,))


@pytest.mark.parametrize("n", [3, 7])
@pytest.mark.parametrize("bad", [0, np.nan])
def test_a_bad_matrix_has_no_finite_inverse_and_spares_the_rest_of_its_batch(n, bad):
    result = ops.inv(np.stack([np.full((n, n), bad), 2 * np.eye(n)])).numpy()

    assert not np.isfinite(result[0]).any()
    np.testing.assert_array_equal(result[1], np.eye(n) / 2)


def test_cholesky_of_an_indefinite_matrix_raises_at_once_and_gives_nan_when_compiled():
    x = ops.array([[1.0, 2.0], [2.0, 1.0]])

    with pytest.raises(ValueError, match="not positive definite"):
        ops.cholesky(x)
    np.testing.assert_array_equal(keras_gpubackend.jit(ops.cholesky)(x), [[np.nan, 0], [np.nan, np.nan]])


def test_complex_results_are_refused_with_a_remedy():
    with pytest.raises(ValueError, match=r"complex eigenvalues.*numpy\.linalg\.eig"):
        ops.eig(np.array([[0.0, -1.0], [1.0, 0.0]]))
    with pytest.raises(TypeError, match="pair of real tensors"):
        ops.polar(np.ones(2), np.ones(2))


def test_eig_finds_real_vectors_for_a_repeated_eigenvalue():
    for x in (np.ones((n, n), "float32") for n in range(2, 17)):
        w, v = (y.numpy() for y in ops.eig(x))

        np.testing.assert_allclose(x @ v, v * w, atol=1e-5)
        np.testing.assert_allclose(np.linalg.norm(v, axis=0), 1, rtol=1e-5)


def full_svd_loss(x):
    u, s, vt = ops.svd(x)
    # The projection on the extra columns, unlike the columns themselves, is a function of x.
    rest = u[:, 3:] if x.shape[0] > 3 else ops.transpose(vt[3:])
    return ops.sum(ops.sin(rest @ ops.transpose(rest))) + ops.sum(s * s)


def eig_loss(x):
    w, v = ops.eig(x + np.diag([0, 8, 16]))
    return ops.sum(ops.sin(w)) + ops.sum(v**4)


@pytest.mark.parametrize(
    "loss, shape", [(full_svd_loss, (5, 3)), (full_svd_loss, (3, 5)), (eig_loss, (3, 3))]
)
def test_gradients_that_jax_lacks_agree_with_finite_differences(loss, shape):
    x, step = normal(*shape), 1e-2
    moves = step * np.eye(x.size, dtype="float32").reshape(-1, *shape)
    expected = [float(loss(ops.array(x + move)) - loss(ops.array(x - move))) / (2 * step) for move in moves]

    np.testing.assert_allclose(ops.ravel(ops.grad(loss)(ops.array(x))), expected, atol=2e-3)


def test_repeated_eigenvalues_have_a_gradient():
    gradient = ops.grad(lambda x: ops.sum(ops.eigh(x)[0]))(ops.eye(3))

    np.testing.assert_allclose(gradient, np.eye(3), atol=1e-6)


def test_only_systems_beyond_four_unknowns_are_solved_on_the_host():
    assert "host" not in {node.op for node in nodes_of(ops.inv, (2, 4, 4))}
    assert "host" in {node.op for node in nodes_of(ops.inv, (2, 5, 5))}


def test_a_perspective_transform_of_a_large_image_puts_the_corners_in_place():
    start = np.array([[0, 0], [1999, 0], [0, 1499], [1999, 1499]], "float32")
    end = start + 150 * normal(4, 2)

    matrix = np.append(compute_homography_matrix(start, end), 1).reshape(3, 3)

    moved = np.c_[end, np.ones(4)] @ matrix.T
    np.testing.assert_allclose(moved[:, :2] / moved[:, 2:], start, atol=2e-3)


def test_bfloat16_images_are_sampled_at_exact_positions():
    image = ops.cast(normal(1, 701, 1), "bfloat16")

    moved = ops.image.affine_transform(image, np.array([1, 0, 1, 0, 1, 0, 0, 0]))

    assert ops.all(moved[:, :-1] == image[:, 1:])


@pytest.mark.parametrize(
    "function",
    [
        ops.image.rgb_to_grayscale,
        lambda x: ops.image.resize(x, (3, 1)),
        lambda x: ops.image.scale_and_translate(x, x.shape, np.zeros(0), np.zeros(0), (), "linear"),
        lambda x: ops.linalg.matrix_power(x, 1),
    ],
)
def test_an_op_with_nothing_to_do_still_returns_a_new_tensor(function):
    x = ops.ones((2, 3, 1, 1))

    assert function(x) is not x
