"""Prologue and epilogue fusion in a desktop GPU's GEMM: padding, column sums, and recurrent steps."""

import dataclasses
import functools
from unittest import mock

import keras
import numpy as np
import pytest

from keras_gpubackend import reference
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.targets.opencl_kernels import desktop
from keras_gpubackend.core import bind, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.skeletons.gemm import heuristics
from keras_gpubackend.target.executable import Launch
from tests.support import skeletons
from tests.support.graphs import check, random, run, trace

H100 = limits.published("h100")


@pytest.fixture(scope="module")
def device():
    return skeletons.imitating("intel-hd630")


def kinds(plan):
    return [step.kernel.name.rsplit("_", 1)[0] for step in plan.steps if isinstance(step, Launch)]


def loops(executable):
    return [kinds(step.plans[0]) for step in executable.main.steps if not isinstance(step, Launch)]


@pytest.mark.parametrize(
    ("rows", "length", "passes", "workgroup"),
    [(512, 25, 2, 32), (256, 98, 2, 128), (8192, 98, 2, 32), (512, 64, 1, False), (8192, 64, 1, 32)],
)
def test_passes_over_few_rows_get_a_work_item_for_each_element(rows, length, passes, workgroup):
    def function(x):
        return [lax.sum(lax.sub(x, lax.sum(x, 1, keepdims=True)) if passes > 1 else x, 1)]

    [kernel] = compile(trace(function, random(rows, length))[0], H100).kernels()
    assert (kernel.cooperative and kernel.group) == workgroup


def training_step(x, *layers):
    """Return the graph of a step that changes the weights by their gradients, and its arguments."""
    with selection.use_device(selection.REFERENCE):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        compiled, arguments, _ = model._trace_on_batch(x, random(len(x), *model.output_shape[1:]))
        return compiled.program.graph, [array.numpy() for array in compiled.inputs(arguments)]


def assert_step_is_right(device, graph, arrays):
    for actual, expected in zip(run(Program(graph, device), arrays), reference.run(graph, arrays)):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "tiling",
    [
        pytest.param(tiling, marks=() if number in (0, 7) else pytest.mark.exhaustive)
        for number, tiling in enumerate([*desktop.TILINGS, *heuristics.LAST_RESORTS])
    ],
)
def test_each_tiling_fuses_column_sums_and_recurrent_gates(device, tiling):
    only = desktop.GEMM._replace(schedule=functools.partial(heuristics.choose, [tiling]))
    with mock.patch.object(desktop, "GEMM", only):
        program = skeletons.column_statistics(device, 2 * tiling.block_m + 3, tiling.block_n + 4)
        written = program.executable.main.steps[0].kernel.source.count("__global float *")
        assert written == (4 if tiling.workgroup > 1 else 1)  # The result, two sums and the squares.
        program = skeletons.gated_loops(device, tiling.block_m + 1, tiling.block_n // 2 + 4, gates=4)
        assert loops(program.executable) == 2 * [["matmul"]]


def test_the_tiles_variance_is_right_about_a_large_mean_and_keeps_nan_and_infinity_in_their_columns(device):
    def function(a, b, offsets):
        y = lax.matmul(a, b) + offsets
        centred = y - lax.div(lax.sum(y, 0, keepdims=True), y.shape[0])
        return [y, lax.sum(centred * centred, 0)]

    offsets = np.full((1001, 8), 1e4, "float32")
    offsets[0, 1], offsets[500, 2], offsets[1000, 3] = 0, np.nan, np.inf
    graph, arrays = trace(function, random(1001, 2), random(2, 8), offsets, tags=["batch"])
    y, squares = run(program := Program(graph, device), arrays)

    assert kinds(program.executable.main) == ["matmul", "reduce"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(squares, y.var(0, "float64") * len(y), rtol=2e-4)


def test_padding_with_zeros_is_never_stored(device):
    def function(fill, x, kernel):
        padded = lax.pad(x, [(0, 0), (2, 0), (0, 1), (0, 0)], fill)
        return bind("conv", padded, kernel, strides=(1, 2), padding=((1, 1), (1, 1)), dilations=(2, 1))

    for fill, expected in ((0, ["matmul"]), (1, ["elementwise", "matmul"])):
        operands = random(2, 5, 6, 4), random(3, 3, 4, 7)
        program = check(device, functools.partial(function, fill), *operands, tags=["batch"])
        assert kinds(program.executable.main) == expected


def test_batch_normalization_reads_its_input_once_per_pass_and_in_16_bits(device):
    def block(dtype):
        for _ in range(2):
            yield keras.layers.Conv2D(64 if dtype else 8, 3, padding="same", use_bias=False, dtype=dtype)
            yield keras.layers.BatchNormalization(dtype=dtype)
            yield keras.layers.ReLU(dtype=dtype)

    assert_step_is_right(device, *training_step(random(3, 7, 5, 3), *block(None)))
    graph, _ = training_step(random(64, 32, 32, 8), *block("mixed_bfloat16"))
    launches = list(compile(graph, H100).main.launches())
    halves = 64 * 32 * 32 * 64 * 2
    # The first convolution writes its result; its statistics are merged; and one kernel normalises it.
    first, normalize, *_ = (x.bytes_moved / halves for x in launches if x.bytes_moved > halves / 2)
    assert first < 1.25 and normalize == pytest.approx(2, abs=0.01)
    assert sum(x.bytes_moved for x in launches) < 32 * halves


@pytest.mark.filterwarnings("ignore:.*with a mask attached")  # Keras's own: the layer uses it, then drops it.
@pytest.mark.parametrize(
    "layers",
    [
        lambda units: [keras.layers.LSTM(units)],
        lambda units: [keras.layers.Masking(), keras.layers.GRU(units, return_sequences=True)],
        pytest.param(
            lambda units: [keras.layers.GRU(units, go_backwards=True)], marks=pytest.mark.exhaustive
        ),
        pytest.param(lambda units: [keras.layers.SimpleRNN(units)], marks=pytest.mark.exhaustive),
        pytest.param(
            lambda units: [keras.layers.Masking(), keras.layers.LSTM(units, return_sequences=True)],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_recurrent_step_is_one_launch_forward_and_one_backward(device, layers):
    x = random(3, 4, 5)
    x[1, 2:] = 0
    assert_step_is_right(device, *training_step(x, *layers(6)))
    graph, _ = training_step(random(128, 4, 5), *layers(512))
    for profile in (H100, limits.published("amd-rx5500xt")):
        assert loops(compile(graph, profile)) == 2 * [["matmul"]]


def test_small_kernels_that_wait_for_nothing_share_the_first_launch():
    def chain(x, *weights):
        return functools.reduce(lambda y, w: lax.matmul(y, lax.cast(w, "bfloat16")), weights, x)

    graph, _ = trace(chain, random(256, 128, dtype="bfloat16"), *3 * [random(128, 128)])
    assert kinds(compile(graph, H100).main) == ["several", *3 * ["matmul_mma"]]


def test_batches_of_2_and_1024_get_different_kernels_on_a_large_gpu_but_not_on_a_cpu():
    def kernels(profile, batch):
        graph, _ = trace(lax.matmul, random(batch, 512), random(512, 2048), tags=["batch"])
        return tuple(kernel.name for kernel in compile(graph, profile).kernels())

    assert kernels(H100, 2) == kernels(H100, 7) != kernels(H100, 1000) == kernels(H100, 1024)
    cpu = dataclasses.replace(H100, api="opencl", family="cpu", vector_width=8, compute_units=2)
    assert kernels(cpu, 2) == kernels(cpu, 1024)


def test_tile_sums_and_rotated_loops_share_their_kernels_within_a_size_class():
    def kernels(batch):
        layers = (
            keras.layers.Conv1D(8, 3, padding="same"),
            keras.layers.BatchNormalization(),
            keras.layers.GRU(8),
        )
        graph, _ = training_step(random(batch, 6, 4), *layers)
        return {kernel.name for kernel in compile(graph, H100).kernels()}

    assert kernels(9) == kernels(128)
