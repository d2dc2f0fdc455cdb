"""The samplers' distributions. `parity/cases_nn.py` checks the bits that they share with JAX."""

import math

import keras
import numpy as np
import pytest
from keras import ops, random

import keras_gpubackend
from keras_gpubackend.runtime.selection import use_device

stats = pytest.importorskip("scipy.stats")

COUNT = 20_000
# The Kolmogorov distance that a true sample exceeds once in a million.
DISTANCE = math.sqrt(math.log(2e6) / (2 * COUNT))


@pytest.fixture
def reference():
    with use_device("reference"):
        yield


def assert_follows(sample, distribution):
    """Compare the distribution functions at the percentiles, which suits discrete distributions too."""
    sample = ops.convert_to_numpy(sample).astype("float64")
    assert sample.shape == (COUNT,) and np.isfinite(sample).all()
    points = distribution.ppf(np.linspace(0.01, 0.99, 99))
    points = points[(points == 0) | (np.abs(points) > 1e-30)]  # Smaller values underflow in float32.
    observed = np.searchsorted(np.sort(sample), points, side="right") / COUNT
    assert np.abs(observed - distribution.cdf(points)).max() < DISTANCE


@pytest.mark.parametrize("alpha", [0.02, 0.5, 1, 2.5, 1e3, 1e9])
def test_gamma_is_right_for_any_shape_parameter(reference, alpha):
    assert_follows(random.gamma((COUNT,), alpha, seed=1), stats.gamma(alpha))


@pytest.mark.parametrize("alpha, beta", [(0.5, 0.5), (0.05, 3), (2, 7), (1e6, 3e6)])
def test_beta_is_right_for_any_shape_parameters(reference, alpha, beta):
    assert_follows(random.beta((COUNT,), alpha, beta, seed=2), stats.beta(alpha, beta))


def test_beta_is_a_number_when_both_gammas_underflow(reference):
    sample = ops.convert_to_numpy(random.beta((COUNT,), 1e-4, 3e-4, seed=3))
    assert abs(sample.mean() - 0.25) < 0.015


@pytest.mark.parametrize(
    "n, p", [(1, 0.3), (7, 0.9), (19, 0.5), (20, 0.5), (300, 0.8), (1e9, 5e-9), (1e7, 0.3)]
)
def test_binomial_is_right_for_any_count(reference, n, p):
    assert_follows(random.binomial((COUNT,), n, p, seed=4), stats.binom(int(n), p))


def test_binomial_is_exact_where_the_outcome_is_certain(reference):
    sample = random.binomial((5,), [0, 50, 50, 50, -1], [0.5, 0, 1, 1.5, 0.5], seed=5)
    np.testing.assert_array_equal(sample, [0, 0, 50, np.nan, np.nan])


@pytest.mark.parametrize(
    "low, high, dtype",
    [(-3, 4, "int32"), (0, 256, "uint8"), (-(2**30), 2**31, "int32"), (0, 2**32, "uint32")],
)
def test_randint_covers_its_range_evenly(reference, low, high, dtype):
    sample = ops.convert_to_numpy(random.randint((COUNT,), low, high, dtype, seed=6))
    assert sample.dtype == dtype and low <= sample.min() and int(sample.max()) < high
    assert_follows(sample, stats.randint(low, high))
    if high - low > 1000:  # From 32 bits, 3 * 2**30 values would come in the proportions 2, 1, 1.
        assert_follows((sample.astype("int64") - low) % 3, stats.randint(0, 3))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_uniform_never_rounds_up_to_one(reference, dtype):
    assert 0.99 < float(ops.max(random.uniform((COUNT,), dtype=dtype, seed=7))) < 1


def test_shuffle_makes_every_order_equally_likely(reference):
    rows = ops.convert_to_numpy(random.shuffle(np.tile([0, 1, 2], (COUNT, 1)), axis=1, seed=8))
    assert (np.sort(rows) == [0, 1, 2]).all()
    assert_follows(np.unique(rows, axis=0, return_inverse=True)[1].ravel(), stats.randint(0, 6))


def test_the_gradient_of_a_gamma_sample_holds_its_quantile_fixed(reference):
    alpha = np.repeat(np.float32([0.1, 0.7, 1, 3, 40, 2000]), 50)

    def sample(alpha):
        return random.gamma(alpha.shape, alpha, seed=9)

    wide = alpha.astype("float64")
    quantiles = stats.gamma.cdf(ops.convert_to_numpy(sample(alpha)).astype("float64"), wide)
    ahead, behind = (stats.gamma.ppf(quantiles, wide * (1 + step)) for step in (1e-6, -1e-6))
    slope = ops.grad(sample)(ops.convert_to_tensor(alpha))
    np.testing.assert_allclose(slope, (ahead - behind) / (2e-6 * wide), rtol=2e-4, atol=1e-30)


def test_every_sampler_is_a_kernel_and_draws_afresh_in_a_compiled_function(device):
    seed, shape = keras.random.SeedGenerator(10), (COUNT, 2)

    @keras_gpubackend.jit
    def draw(pair):
        return [
            random.uniform(shape, 0.0, pair, seed=seed),
            random.normal(shape, pair, 2.0, seed=seed),
            random.truncated_normal(shape, 0.0, pair, seed=seed),
            random.randint(shape, 0, ops.cast(pair, "int32"), seed=seed),
            random.gamma(shape, pair / 10, seed=seed),
            random.beta(shape, pair, 2.0, seed=seed),
            random.binomial(shape, pair, 0.4, seed=seed),
        ]

    pair = ops.convert_to_tensor([5.0, 60.0])
    first, host_ops = draw(pair), keras_gpubackend.stats()["host_ops"]
    second = draw(pair)
    assert keras_gpubackend.stats()["host_ops"] == host_ops or device is None
    first, second = ([ops.convert_to_numpy(sample) for sample in samples] for samples in (first, second))
    assert all(np.mean(a != b) > 0.5 for a, b in zip(first, second))
    for column, n in enumerate([5, 60]):
        expected = [stats.uniform(0, n), stats.norm(n, 2), stats.truncnorm(-2, 2, 0, n), stats.randint(0, n)]
        expected += [stats.gamma(n / 10), stats.beta(n, 2), stats.binom(n, 0.4)]
        for sample, distribution in zip(second, expected, strict=True):
            assert_follows(sample[:, column], distribution)


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda: random.normal((None, 3)), "known sizes"),
        (lambda: random.normal((3,), dtype="int32"), "floating-point dtype"),
        (lambda: random.gamma((3,), [1.0, 2.0]), r"`alpha` of shape \(2,\) does not broadcast"),
        (lambda: random.uniform((3,), seed=ops.ones(3)), "seed must be"),
    ],
)
def test_an_error_names_the_bad_argument(reference, draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
