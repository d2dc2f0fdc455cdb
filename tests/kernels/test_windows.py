"""A NaN, an infinity or a huge value reaches only the results whose definitions name it, on any device."""

import numpy as np
import pytest
from keras import ops

from keras_gpubackend import reference
from keras_gpubackend.compiler.lowering.conv import few_filters
from keras_gpubackend.engine.program import Program
from keras_gpubackend.transforms.gradient import vjp
from tests.kernels.test_attention import card
from tests.standin.harness import on_standin
from tests.support import attention, graphs, skeletons
from tests.support.graphs import random
from tests.support.oclgrind import simulated

PROFILES = ["cpu-16", "mali-g610", "intel-hd630"]


def linear(op, shape, *constants, **options):
    return (lambda x: op(x, *constants, **options)), shape


def convolution(op, shape, kernel, *arguments, **options):
    return (lambda x, weights: op(x, weights, *arguments, **options)), shape, kernel


def translation(x):
    scale, shift = np.float32([1.5, 0.75]), np.float32([0.3, -0.4])
    return ops.image.scale_and_translate(x, (1, 12, 7, 2), scale, shift, (1, 2), "linear")


# Each function is linear in its first operand, or selects from it. The operands' shapes follow it.
CASES = {
    "winograd": convolution(ops.conv, (4, 15, 16, 128), (3, 3, 128, 128), padding="same"),
    "strided": convolution(ops.conv, (1, 11, 12, 3), (3, 3, 3, 5), 2),
    "dilated": convolution(ops.conv, (2, 19, 4), (3, 4, 5), dilation_rate=3),
    "few_filters": convolution(ops.conv, (1, 9, 11, 24), (3, 3, 24, 1), padding="same"),
    "few_filters_strided": convolution(ops.conv, (1, 15, 16, 8), (7, 7, 8, 1), 2),
    "one_channel": convolution(ops.conv, (1, 6, 21, 1), (3, 5, 1, 1)),
    "grouped": convolution(ops.conv, (1, 5, 10, 12), (2, 3, 2, 12)),
    "depthwise": convolution(ops.depthwise_conv, (1, 9, 12, 8), (5, 4, 8, 1), 2, "same"),
    "transposed": convolution(ops.conv_transpose, (1, 5, 6, 4), (3, 3, 2, 4), 2),
    "transposed_overlapping": convolution(ops.conv_transpose, (1, 4, 5, 4), (7, 8, 3, 4), (2, 3), "same"),
    "transposed_with_gaps": convolution(ops.conv_transpose, (1, 4, 5, 4), (2, 9, 3, 4), (3, 1)),
    "max_pool": linear(ops.max_pool, (1, 9, 8, 3), 3, 2, "same"),
    "average_pool": linear(ops.average_pool, (1, 9, 8, 3), 5, 1, "same"),
    "adaptive_pool": linear(ops.adaptive_average_pool, (1, 9, 8, 3), (4, 3)),
    "unfold": linear(ops.unfold, (1, 2, 7, 8), 3, padding=1, stride=2),
    "blur": linear(ops.image.gaussian_blur, (1, 7, 9, 3)),
    "correlate": convolution(ops.correlate, (37,), (5,), "full"),
    "upsampling": linear(ops.image.resize, (1, 5, 6, 2), (15, 12)),
    "downsampling": linear(ops.image.resize, (1, 21, 70, 1), (8, 9), "bicubic", antialias=True),
    "translation": (translation, (1, 8, 9, 2)),
    "running_sum": linear(ops.cumsum, (2, 67), 1),
}
# The other cases run only on a CPU, unless the run is exhaustive.
EVERYWHERE = {"few_filters", "transposed_overlapping", "upsampling"}


def with_gradients(function):
    def both(d_output, *operands):
        results, pull_back = vjp(lambda *xs: [function(*xs)], *operands)
        return [*results, *pull_back([d_output])]

    return both


def places(x, rng):
    """Return the index of the first element, of the last, and of a random one."""
    return [0, x.size - 1, rng.integers(x.size)]


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        pytest.param(name, profile, marks=[pytest.mark.exhaustive] * (i > 0 and name not in EVERYWHERE))
        for name in CASES
        for i, profile in enumerate(PROFILES)
    ],
)
def test_an_outlier_changes_only_what_a_small_change_in_its_place_does(name, profile, monkeypatch):
    """The results that depend on an element are found with a finite change, which zero padding cannot spread.

    A convolution's own padding is part of its definition, so for a kernel's gradient the reference judges.
    """
    monkeypatch.setattr(few_filters, "MIN_MULTIPLY_ADDS", 0)
    (function, *shapes), rng = CASES[name], np.random.default_rng(0)
    operands = [random(*shape) for shape in shapes]
    d_output = random(*graphs.trace(function, *operands)[0].outputs[0].shape, seed=1)
    graph, arrays = graphs.trace(with_gradients(function), d_output, *operands)
    program = Program(graph, skeletons.imitating(profile))
    clean, exact = graphs.run(program, arrays), reference.run(graph, arrays)
    for pair in zip(clean, exact, strict=True):
        graphs.assert_same(*pair)
    for number in (0, 1):  # The output's gradient, and the input.
        for place in places(arrays[number], rng):

            def planted(value, number=number, place=place):
                changed = [x.copy() for x in arrays]
                changed[number].flat[place] = value
                return changed

            reach = [x != y for x, y in zip(reference.run(graph, planted(1e9)), exact)]
            for value in (np.nan, np.inf, 1e30):
                results, expected = graphs.run(program, planted(value)), reference.run(graph, planted(value))
                label = f"{value} at {place} of operand {number}"
                for found, before, inside in zip(results[:2], clean, reach):
                    graphs.assert_same(found[~inside], before[~inside], label)
                for pair in zip(results, expected):
                    graphs.assert_same(*pair, label)


def test_by_default_winograd_keeps_to_its_windows_in_prediction_too():
    x, kernel = random(4, 15, 16, 128), random(3, 3, 128, 128)
    x[0, :5], x[1, 3, 4, 5], x[2, 4, 3, 2], x[3, 5, 5, 7] = 0, np.nan, np.inf, -3e38
    kernel[:, :, 7] /= 100
    graph, arrays = graphs.trace(CASES["winograd"][0], x, kernel)
    program = Program(graph, skeletons.imitating("cpu-16"), invariant=[1])
    [y], [expected] = graphs.run(program, arrays), reference.run(graph, arrays)
    assert any(kernel.name.startswith("winograd") for kernel in program.executable.kernels())
    assert not y[0, :4].any()
    graphs.assert_same(y[3, 4:7, 4:7], expected[3, 4:7, 4:7])
    y[3, 4:7, 4:7] = expected[3, 4:7, 4:7] = 0
    graphs.assert_same(y, expected)


LENGTH = 70
PATTERNS = {
    "causal": {"is_causal": True},
    "window": {
        "window": 9,
        "soft_cap": 3.0,
        "keep": 0.7,
        "zero_masked_rows": True,
        "masks": [np.c_[:LENGTH] != 38],
    },
    "padded": {"is_causal": True, "masks": [np.arange(LENGTH) % 37 > 1], "bias": random(LENGTH, LENGTH)},
}


def check_attention(device, name, dtype="float32", gradients=True):
    """Compare the reach of an outlier in each operand with that of the pairs which the masks allow."""
    options, (rows, columns) = PATTERNS[name], np.indices((LENGTH, LENGTH))
    allowed = (abs(rows - columns) < options.get("window", LENGTH)) & options.get("masks", [True])[0]
    allowed &= (rows >= columns) | ("is_causal" not in options)
    averages = ~allowed.any(1, keepdims=True) & (
        "zero_masked_rows" not in options
    )  # It averages every value.
    function, *arrays = attention.case(LENGTH, LENGTH, (8, 4), (2, 1), dtype=dtype, **options)
    graph, arrays = graphs.trace(function if gradients else lambda *xs: function(*xs)[:1], *arrays)
    program, tolerance = Program(graph, device), 4 * attention.TOLERANCES[dtype]
    clean = graphs.run(program, arrays)
    for number in (0, 1, 2, 3 + ("bias" in options)):  # Query, key, value and d_output.
        for time in (0, 38, 66):
            queries = {1: allowed, 2: allowed | averages}.get(number, rows == columns)[:, time]
            reach = queries, queries, allowed[queries].any(0), (allowed | averages)[queries].any(0)
            for value in (np.nan, np.inf, 3e38):
                planted = [x.copy() for x in arrays]
                planted[number][0, time, 0, 1] = value
                results, label = graphs.run(program, planted), f"{value} at {time} of operand {number}"
                for found, before, inside in zip(results, clean, reach):
                    found, before = (x[0, ~inside].astype("float32") for x in (found, before))
                    np.testing.assert_allclose(found, before, tolerance, tolerance, False, label)
                if np.isnan(value):  # Whether a gradient passes a dropped NaN is not defined.
                    for pair in zip(results[: 1 if "keep" in options else 4], reference.run(graph, planted)):
                        np.testing.assert_array_equal(*map(np.isnan, pair), label)
    return program


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        pytest.param(name, profile, marks=[pytest.mark.exhaustive] * (name != "padded" and i > 0))
        for name in PATTERNS
        for i, profile in enumerate(PROFILES)
    ],
)
def test_attention_takes_nothing_from_a_masked_pair(name, profile):
    check_attention(skeletons.imitating(profile), name)


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        pytest.param(name, profile, marks=[pytest.mark.exhaustive] * (name != "padded" or i > 0))
        for name in PATTERNS
        for i, profile in enumerate(["mali-g610", "mali-t628", "videocore-iv"])
        if i == 0 or name == "causal"  # The other patterns do not fit in the registers of a vector GPU.
    ],
)
def test_attention_on_a_mobile_gpu_takes_nothing_from_a_masked_pair_when_it_is_fused(name, profile):
    program = check_attention(skeletons.imitating(profile), name, gradients=False)
    assert attention.kinds(program.executable) == ["attention"]


@pytest.mark.parametrize("name", ["causal", pytest.param("padded", marks=pytest.mark.exhaustive)])
@on_standin()
def test_attention_on_tensor_cores_takes_nothing_from_a_masked_pair(name):
    check_attention(card(), name, "bfloat16")


@pytest.mark.parametrize("profile", PROFILES)
def test_one_query_takes_nothing_from_the_unused_part_of_a_cache(profile):
    query, cache = random(2, 1, 2, 8), random(2, 40, 1, 8)
    cache[:, 25:] = np.nan

    def decode(query, cache):
        return ops.dot_product_attention(query, cache, cache, mask=np.arange(cache.shape[1]) < 25)

    graph, arrays = graphs.trace(decode, query, cache)
    [expected] = reference.run(*graphs.trace(decode, query, cache[:, :25]))
    graphs.assert_same(*graphs.run(Program(graph, skeletons.imitating(profile)), arrays), expected)


def simulate(profile):
    device = simulated(profile)
    skeletons.repairs(device)
    function, *arrays = attention.case(9, 11, heads=(2, 1), masks=attention.padding(1, 9, 11), is_causal=True)
    arrays[1][0, 5], arrays[2][0, 5] = np.nan, np.nan
    attention.check(device, function, *arrays)


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", ["cpu-8", "intel-hd630"])
def test_the_slow_paths_have_no_bad_access_race_or_uninitialised_read(oclgrind, profile):
    assert not oclgrind(simulate, profile)[1][:3000]
