"""Loops update their carries in place, and a transposed convolution does not store its windows."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend import ir
from keras_gpubackend.compiler import compile
from keras_gpubackend.runtime import limits
from keras_gpubackend.target.executable import executed
from tests.support import skeletons
from tests.support.graphs import check, random, trace


def row(i, table, x):
    return ops.slice_update(table, (i * 3, 0), ops.slice(x, (i, 0), (1, 37)))


def from_itself(i, table, x):
    """The update reads the table twice: as its destination, and to compute the new block."""
    block = ops.slice(table, (i, 2), (2, 5)) + ops.slice(x, (i, 0), (2, 5))
    return ops.slice_update(table, (i + 1, 3), block)


def twice(i, table, x):
    table = ops.scatter_update(table, [[i], [i]], x[:2], "add")
    return ops.slice_update(table, (i + 1, 0), ops.slice(table, (i, 0), (1, 37)) * 2)


def old_read_after_the_new(i, table, x):
    new = row(i, table, x)
    return ops.slice_update(new, (i + 20, 0), ops.slice(new * table, (i * 3, 0), (1, 37)))


def fori(write):
    return lambda table, x: [ops.fori_loop(0, 5, lambda i, table: write(i, table, x), table), table + 1]


def while_(write):
    return lambda table, x: list(
        ops.while_loop(lambda i, _: i < 5, lambda i, t: (i + 1, write(i, t, x)), (0, table))
    )


@pytest.mark.parametrize(("profile", "loop"), [("cpu-8", fori), ("mali-t628", fori), ("intel-hd630", while_)])
def test_a_table_that_a_loop_updates_is_correct_and_its_initial_value_survives(profile, loop, monkeypatch):
    def every(*operands):
        return [
            y for write in (row, from_itself, twice, old_read_after_the_new) for y in loop(write)(*operands)
        ]

    monkeypatch.setenv("GPUBACKEND_CHECK", "reference")
    check(skeletons.imitating(profile), every, random(130, 37), random(6, 37))


def test_each_core_updates_its_own_rows_of_a_batch_of_tables(device):
    def fill(cache, x):
        return ops.fori_loop(
            0, 4, lambda i, c: ops.slice_update(c, (0, i + 1, 0), c[:, :1] + ops.sum(c, 1, True)), cache
        )

    check(device, fill, random(5, 40, 3), random(1), tags=["batch"])


@pytest.mark.parametrize("write", [row, from_itself, twice])
@pytest.mark.parametrize("loop", [fori, while_])
def test_a_step_moves_the_same_bytes_whatever_the_tables_size(loop, write):
    def moved(rows):
        graph, _ = trace(loop(write), np.zeros((rows, 37), "float32"), random(6, 37))
        [body] = [
            step.plans[0]
            for step in compile(graph, limits.published("mali-g610")).main.steps
            if hasattr(step, "plans")
        ]
        return sum(launch.bytes_moved for launch, _ in executed(body.steps))

    assert moved(1000) == moved(100_000) < 3000


def test_the_gradient_passes_through_a_table_that_a_loop_fills(device):
    gradient = ops.grad(lambda table, x: ops.sum(fori(from_itself)(table, x)[0] ** 2), argnums=(0, 1))
    arrays = random(130, 37), random(6, 37)
    with keras.device("reference"):
        expected = [y.numpy() for y in gradient(*arrays)]
    for actual, wanted in zip(keras_gpubackend.jit(gradient)(*arrays), expected):
        np.testing.assert_allclose(actual.numpy(), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("window", "strides"), [((12, 12), (2, 2)), ((5, 5), (2, 2)), ((31,), (3,)), ((4, 4, 4), (2, 2, 2))]
)
def test_a_transposed_convolution_needs_scratch_only_about_the_size_of_its_result(window, strides):
    sizes, ones = (64,) * len(window), (1,) * len(window)
    x, kernel = ir.Value((8, *sizes, 4), "float32"), ir.Value((*window, 16, 4), "float32")
    shape = (8, *(63 * s + k for s, k in zip(strides, window)), 16)
    y = ir.apply(
        "conv_input_gradient",
        x,
        kernel,
        shape=shape,
        strides=strides,
        padding=((0, 0),) * len(ones),
        dilations=ones,
    )
    assert sum(compile(ir.Graph([x, kernel], [y]), limits.published("h100")).main.scratch) < 1.5 * y.nbytes
