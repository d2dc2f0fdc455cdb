import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend.runtime.selection import use_device
from tests.support.libraries import need

from . import oracle, slices
from .table import all_cases, wide_cases

SLICE = slices.chosen()
# Where the true result is zero, all that either side computes is rounding noise.
NOISE = 1e-6
# In JAX's x64 mode their positions and counts are int64. Keras's explicit mode, which is ours, keeps int32.
INDEX_OPS = (
    "argmax argmin nanargmax nanargmin argsort nonzero bincount unique ndim size ctc_decode while_loop"
)


def cases(table, only_slice=None):
    return [
        pytest.param(
            case, id=case.id, marks=[] if only_slice in (None, slices.of(case)) else [pytest.mark.exhaustive]
        )
        for case in table.values()
    ]


@pytest.fixture(scope="session")
def answers(request, tmp_path_factory):
    """JAX's answers to the cases that this test run selected."""
    need("jax")
    tests = [item for item in request.session.items if "answers" in item.fixturenames]
    cache = getattr(request.config, "cache", None)
    folder = cache.mkdir("parity") if cache else tmp_path_factory.mktemp("parity")
    return oracle.answers([item.callspec.params["case"] for item in tests], folder)


def assert_agrees(what, tensor, expected, tolerance):
    actual = ops.convert_to_numpy(tensor)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    actual, expected = actual.astype("float64"), expected.astype("float64")
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=what)
    error, size = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    allowed = tolerance * size if size > NOISE else NOISE
    assert error <= allowed, f"{what} is off by {error:.2g} in {size:.2g}:\n{actual}\nJAX:\n{expected}"


def _gives_indices(case):
    return case.name.split()[0] in INDEX_OPS.split()


def check(case, answer, compiled):
    assert not isinstance(answer, str), f"The case fails on JAX:\n{answer}"
    function = keras_gpubackend.jit(case.values_and_gradients) if compiled else case.values_and_gradients
    results = function(*map(ops.convert_to_tensor, case.arrays()))
    for kind, tensors, arrays in zip(("value", "gradient"), results, answer, strict=True):
        for index, (tensor, expected) in enumerate(zip(tensors, arrays, strict=True)):
            if case.is_wide and (tensor.dtype, expected.dtype) == ("int32", "int64") and _gives_indices(case):
                expected = expected.astype("int32")
            assert_agrees(f"{kind} {index}", tensor, expected, case.tolerance)


@pytest.mark.parametrize("case", cases(all_cases()) + cases(wide_cases(), SLICE))
def test_the_reference_agrees_with_jax(case, answers):
    with use_device("reference"):
        check(case, answers[case.id], compiled=False)
        if case.compiles:
            check(case, answers[case.id], compiled=True)


@pytest.mark.parametrize("case", cases(all_cases(), SLICE) + cases(wide_cases(), "none"))
def test_kernels_agree_with_jax(case, answers, device):
    print(f"PARITY_SLICE={slices.of(case)}")
    check(case, answers[case.id], compiled=case.compiles)
