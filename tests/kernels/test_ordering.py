"""Sorts, top_k, long argmaxes and large scatters, at sizes that take the fast path of each device family."""

import numpy as np
import pytest

from keras_gpubackend.compiler import compile
from keras_gpubackend.composites.top_k import top_k
from keras_gpubackend.core import bind, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.runtime import limits
from tests.support.graphs import check, check_each, random, run, trace
from tests.support.skeletons import imitating

GPUS = ["mali-g610", "intel-hd630"]
FAMILIES = ["cpu-8", *GPUS]


def kinds(profile, function, *arrays, tags=()):
    executable = compile(trace(function, *arrays, tags=tags)[0], limits.published(profile))
    return [launch.kernel.name.split("_")[0] for launch in executable.main.launches()]


def awkward(length):
    """Return rows with ties, with NaN, with both zeros, with only -inf, and with the maximum at the end."""
    x = np.round(random(6, length) * 3)
    x[1, [5, length // 2, -1]] = np.nan
    x[2], x[3], x[4] = -np.inf, np.arange(length), np.where(x[4] > 0, 0.0, -0.0)
    return x


@pytest.mark.parametrize("profile", FAMILIES)
def test_top_k_is_stable_with_nan_largest(profile):
    x = awkward(1031)
    graph, arrays = trace(lambda x: [top_k(x, k=k)[0] for k in (0, 5, 1031)], x)
    expected = np.lexsort((-np.nan_to_num(x), ~np.isnan(x)))
    for found in run(Program(graph, imitating(profile)), arrays):
        np.testing.assert_array_equal(found, expected[:, : found.shape[1]])


@pytest.mark.parametrize("profile", ["cpu-8", "mali-g610"])
def test_top_k_of_integers_and_of_a_dynamic_length_with_fewer_blocks_than_k(profile):
    x = np.int32([-(2**31), 2**31 - 1, 0])[random(1025, dtype="int32") % 3]
    check(imitating(profile), lambda x: top_k(x, k=300), x, tags=["time"])


def test_top_k_sorts_a_small_part_of_a_long_row():
    graph, _ = trace(lambda x: top_k(x, k=5), x := np.zeros((16, 250_000), "float32"))
    launches = compile(graph, limits.published("h100")).main.launches()
    assert sum(launch.bytes_moved for launch in launches) < 1.2 * x.nbytes


@pytest.mark.parametrize("profile", GPUS)
def test_a_sort_of_several_multiway_passes_is_stable(profile):
    check_each(imitating(profile), lax.argsort, [(awkward(300),), (random(1, 5003, dtype="int32"),)])


@pytest.mark.parametrize(
    "profile", ["cpu-16", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("cpu-4", "cpu-8"))]
)
def test_a_cpu_sorts_short_and_long_rows_stably_in_one_launch(profile):
    extremes = np.int32([-(2**31), 2**31 - 1, 0, 256])[random(19, 300, dtype="int32") % 4]
    floats = awkward(9), awkward(31), random(1, 70_001), awkward(300)
    for x in (*floats, extremes, extremes.view("uint32")[:, :20], random(2, 200, dtype="bool")):
        assert len(check(imitating(profile), lax.argsort, x).executable.main.steps) == 1


def test_a_cpu_sorts_every_length_of_a_size_class_with_one_kernel():
    programs = [
        check(imitating("cpu-8"), lax.argsort, awkward(n), tags=["batch", "time"]) for n in (7, 64, 65)
    ]
    assert len({kernel.name for program in programs for kernel in program.executable.kernels()}) == 1


@pytest.mark.parametrize("profile", GPUS)
def test_a_long_argmax_is_split_and_still_finds_the_first_maximum(profile):
    def function(x):
        return [lax.reduce("argmax", x, 1), lax.reduce("argmin", lax.transpose(x, (1, 0)), 0)]

    assert len(check(imitating(profile), function, awkward(20_011)).executable.main.steps) > 2


@pytest.mark.parametrize("profile", GPUS)
@pytest.mark.parametrize(
    ("op", "dtype", "columns"), [("sum", "float32", 8), ("set", "int8", 3), ("max", "bool", 4)]
)
def test_many_indices_are_sorted_and_their_segments_combined(profile, op, dtype, columns):
    indices = random(2, 701, dtype="int32") * 3
    indices[0, 100:600], indices[1, :2] = 7, (2**31 - 1, -(2**31))
    operands = random(2, 23, columns, dtype=dtype), indices, random(2, 701, columns, dtype=dtype)
    if dtype == "float32":
        operands[2][0, 650] = np.nan  # It stays in its own row, whichever block it is summed in.
    program = check(imitating(profile), lambda *xs: bind("scatter", *xs, op=op), *operands)
    assert any(kernel.name.startswith("segments") for kernel in program.executable.kernels())


def test_one_long_segment_is_summed_as_a_tree():
    operands = np.zeros((3, 1), "float32"), np.ones(40_009, "int32"), np.full((40_009, 1), 0.1, "float32")
    # A sequential sum would be off by 4e-4.
    check(imitating("intel-hd630"), lambda *xs: lax.scatter("sum", *xs), *operands)


def test_an_embeddings_gradient_and_update_take_four_launches_or_for_few_indices_two():
    def step(indices, table, row):
        rows = lax.broadcast(row, (*indices.shape, 64))
        return lax.sub(table, lax.scatter("sum", lax.zeros_like(table), indices, rows))

    def launches(*shape):
        operands = np.zeros(shape, "int32"), random(999, 64), random(64)
        return kinds("jetson-orin", step, *operands, tags=["batch"])

    assert launches(1024, 20) == launches(129, 20) == ["merge", "merge", "reduce", "segments"]
    assert launches(32) == launches(2, 20) == ["scatter", "elementwise"]


@pytest.mark.parametrize("profile", ["mali-g610", "h100"])
def test_a_new_batch_size_builds_no_kernel_for_a_sorted_scatter_or_a_top_k(profile):
    def function(x):
        indices = lax.cast(x, "int32")
        return [
            lax.scatter("sum", lax.full((99,), 0, x.dtype), indices, x),
            *top_k(lax.reshape(x, (-1,)), k=7),
        ]

    def names(batch):
        graph, _ = trace(function, np.zeros((batch, 20), "float32"), tags=["batch"])
        return {kernel.name for kernel in compile(graph, limits.published(profile)).kernels()}

    assert names(33) == names(50) == names(64)
