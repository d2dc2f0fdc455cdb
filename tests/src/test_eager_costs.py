"""Eager ops take memory for their results alone, and a Python loop over positions builds few kernels."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend import GradientTape, jit
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.src.ops.math import reductions

rng = np.random.default_rng(0)
X = rng.standard_normal((24, 40), dtype="float32")


@pytest.fixture
def kernels(kernel_device, monkeypatch):
    """The names of the kernels asked for, whether or not a cache has them."""
    names, build = set(), kernel_device.library.build

    def noting(wanted):
        wanted = list(wanted)
        names.update(kernel.name for kernel in wanted)
        build(wanted)

    monkeypatch.setattr(kernel_device.library, "build", noting)
    return names


@pytest.fixture
def largest(kernel_device, monkeypatch):
    """The sizes of the buffers asked for."""
    sizes, allocate = [], Device.allocate
    monkeypatch.setattr(Device, "allocate", lambda self, n: sizes.append(int(n)) or allocate(self, n))
    return sizes


def updated(library, x, i):
    if library is ops:
        return ops.slice_update(x, (i, 1), x[:2, :5])
    x = x.copy()
    x[i : i + 2, 1:6] = x[:2, :5]
    return x


LOOPS = {
    "row": lambda library, x, i: library.tanh(x[i]),
    "rows": lambda library, x, i: x[i : i + 3] * x[i + 1 : i + 4],
    "column": lambda library, x, i: x[:, i] + 1,
    "columns": lambda library, x, i: library.sum(x[:, i : i + 16], 1),
    "backwards": lambda library, x, i: x[-i, i + 5 : i : -1],
    "prefix": lambda library, x, i: library.sum(x[:i], 0),
    "flat prefix": lambda library, x, i: library.reshape(x[:, :i], (-1,)) * 3,
    "pad": lambda library, x, i: library.pad(x, [(i, 0), (20 - i, i)]),
    "reflect": lambda library, x, i: library.pad(x, [(0, 0), (i, i)], "reflect"),
    "roll": lambda library, x, i: library.roll(x, i, 1) + x,
    "slice_update": updated,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_python_loop_over_positions_builds_a_few_kernels_for_all(kernels, name):
    x = ops.convert_to_tensor(X)
    for i in range(3, 19):
        np.testing.assert_allclose(LOOPS[name](ops, x, i), LOOPS[name](np, X, i), rtol=1e-5, atol=1e-5)
    assert 0 < len(kernels) <= 5


def test_such_a_loops_gradient_and_a_compiled_function_of_the_position_build_few_kernels(kernels):
    def function(x, i):
        with GradientTape() as tape:
            tape.watch(x)
            y = ops.sum(x[i] ** 2) + ops.sum(x[:, i])
        return tape.gradient(y, x)

    for call in function, jit(function):
        counts = []
        for i in range(1, 13):
            expected = np.zeros_like(X)
            expected[i] += 2 * X[i]
            expected[:, i] += 1
            np.testing.assert_allclose(call(ops.convert_to_tensor(X), i), expected, rtol=1e-5)
            counts.append(len(kernels))
        assert counts[-1] == counts[3]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "float32", "bfloat16"])
def test_isin_among_many_members_agrees_with_numpy(on_reference, dtype):
    odd = [np.nan, np.inf, -np.inf, -0.0] if "float" in dtype else [0]
    x = np.append(rng.integers(0, 250, 400), [0, *odd]).astype(dtype)
    members = np.append(rng.integers(20, 200, 150), odd).astype(dtype)
    for invert in False, True:
        expected = np.isin(x.astype("float32"), members.astype("float32"), invert=invert)
        np.testing.assert_array_equal(ops.isin(x, members, invert=invert), expected)


def test_ops_of_all_pairs_hold_no_more_than_their_operands_and_results(largest):
    n = 70_000  # Its square is beyond what a kernel can count.
    x, members = (rng.integers(0, 2 * n, n).astype("int32") for _ in range(2))
    edges = np.sort(members)
    np.testing.assert_array_equal(ops.isin(x, members), np.isin(x, members))
    np.testing.assert_array_equal(ops.digitize(x, edges), np.digitize(x, edges))
    np.testing.assert_array_equal(ops.multi_hot(x, 2 * n), np.bincount(x, minlength=2 * n) > 0)
    np.testing.assert_array_equal(ops.bincount(x), np.bincount(x))
    assert int(ops.sum(ops.histogram(x, n)[0])) == n
    assert max(largest) <= 16 * n


def test_the_pairs_of_a_broadcast_stay_out_of_memory_after_a_long_chain(largest):
    a, b = rng.random((300, 16), "float32"), rng.random((200, 16), "float32")
    x = ops.convert_to_tensor(a)
    for _ in range(30):
        x = x * 1.0
    expected = np.linalg.norm(a[:, None] - b, axis=-1)
    np.testing.assert_allclose(ops.cdist(x, b), expected, rtol=1e-5)
    assert max(largest) <= expected.nbytes


def test_pairs_beyond_the_largest_buffer_can_be_summed(kernel_device, monkeypatch):
    check, limit = Device.check_size, 1000

    def check_size(self, shape, dtype):
        assert np.prod(shape) <= limit
        check(self, shape, dtype)

    monkeypatch.setattr(Device, "check_size", check_size)
    x = ops.convert_to_tensor(X)
    np.testing.assert_allclose(ops.sum((x[:, None] - x) ** 2, -1), ((X[:, None] - X) ** 2).sum(-1), rtol=1e-5)


def test_cdist_takes_rows_in_blocks_where_the_gaps_are_too_many_to_count(on_reference, monkeypatch):
    a, b = rng.random((2, 11, 3), "float32"), rng.random((5, 3), "float32")

    def both():
        return ops.cdist(a, b), *ops.grad(lambda a, b: ops.sum(ops.cdist(a, b)), (0, 1))(a, b)

    whole, counts = both(), [keras_gpubackend.stats()["host_ops"]]
    both()
    counts.append(keras_gpubackend.stats()["host_ops"])
    monkeypatch.setattr(reductions, "MAX_DIFFERENCES", 4 * 2 * 5 * 3)
    keras.tree.map_structure(lambda x, y: np.testing.assert_allclose(x, y, 1e-5, 1e-5), both(), whole)
    assert keras_gpubackend.stats()["host_ops"] - counts[1] > 2 * (counts[1] - counts[0])
