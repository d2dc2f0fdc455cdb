"""A device whose division is inexact and which flushes denormals, as OpenCL allows, through the layer."""

import numpy as np

from keras_gpubackend.runtime import selection
from tests.support.rig import FLOAT, Layer, reopen

INF_NAN, ROUND_TO_NEAREST = 2, 4


def computed(device, function, *arrays):
    import keras_gpubackend

    with selection.use_device(device):
        return [np.asarray(y) for y in keras_gpubackend.jit(function)(*arrays)]


def decisions(wholes, divisors, ramp, image, corners):
    """Ops in which a quotient decides between two results that are far apart."""
    from keras import ops

    ranks = [
        percentile(ramp, q, method=method)
        for percentile in (ops.percentile, ops.nanpercentile)
        for q, method in ((25.0, "lower"), (75.0, "higher"))
    ]
    scales, shifts = ramp[1:3] * 0 + 1, ramp[1:3] * 0 + 0.5
    return [
        *ranks,
        ops.linspace(0, ramp[-1] * 3, 9, dtype="int32"),
        ops.histogram(ramp, 4)[0],
        ops.floor_divide(wholes * divisors, divisors),
        ops.mod(wholes * divisors, divisors),
        ops.round(ramp * 10 + 5, -1),
        ops.round(ramp * 0.1251, 2),
        ops.sparsemax(ramp[:2]) > 0,
        ops.image.resize(image, (3, 10), "nearest"),
        ops.image.scale_and_translate(image, image.shape, scales, shifts, (0, 1), "linear") > 0,
        ops.image.scale_and_translate(image, image.shape, scales, -shifts, (0, 1), "linear") > 0,
        ops.image.perspective_transform(image, corners + 0.5, corners, "nearest"),
        ops.image.perspective_transform(image, corners, corners + 0.5, "nearest"),
    ]


def divide_badly():
    from keras import ops

    layer, rng = Layer(), np.random.default_rng(0)
    a, b = (rng.standard_normal((2, 4096)) * 2.0 ** rng.integers(-30, 30, (2, 4096))).astype(FLOAT)
    a[:7], b[:7] = [0, -0.0, 1, np.inf, np.nan, 0, 5], [3, 3, 0, 2, 1, 0, np.inf]
    with np.errstate(all="ignore"):
        quotients = a / b

    layer.skew = 1
    device = reopen()
    assert device.profile.exact_division and device.profile.denormals
    np.testing.assert_array_equal(computed(device, lambda a, b: [a / b], a, b)[0], quotients)

    inputs = (
        np.float32([7, 2**22 + 1, -(2**23) + 3, 2**24 - 1]),
        np.float32([3, 3, 2, 0.25]),
        np.arange(9, dtype=FLOAT),
        np.arange(1, 26, dtype=FLOAT).reshape(5, 5, 1),
        np.float32([[0, 0], [4, 0], [0, 4], [4, 4]]),
    )
    expected = computed(None, decisions, *inputs)
    np.testing.assert_array_equal(expected[4], np.arange(9) * 3)
    np.testing.assert_array_equal(expected[6], inputs[0])
    tiny = np.uint32([0, 1, 1, 5, 2**31 + 1, 2**31 + 5, 2**31, 7]).view(FLOAT)
    layer.float_config = INF_NAN | ROUND_TO_NEAREST
    for layer.skew in (-1, 1):
        device = reopen()
        assert not device.profile.exact_division and not device.profile.denormals
        [plain] = computed(device, lambda a, b: [a / b], a, b)
        np.testing.assert_array_equal(plain, quotients)
        assert np.signbit(plain[:2]).tolist() == [False, True]
        for number, pair in enumerate(zip(computed(device, decisions, *inputs), expected, strict=True)):
            np.testing.assert_array_equal(*pair, err_msg=f"result {number}, skew {layer.skew}")

    x, towards = tiny.repeat(8), np.tile(tiny, 8)
    doubled, after = computed(device, lambda x, y: [x + x, ops.nextafter(x, y)], x, towards)
    assert not doubled.any()
    np.testing.assert_array_equal(after.view("uint32"), np.nextafter(x, towards).view("uint32"))


def test_exact_division_is_asked_for_where_offered_and_no_op_depends_on_it_or_on_denormals(under_layer):
    under_layer(divide_badly)
