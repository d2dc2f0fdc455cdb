"""No shape of a large matmul, convolution or gradient falls back to the slow generic reduction."""

import itertools
import random

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.compiler import compile
from keras_gpubackend.core import Trace, bind, lax
from keras_gpubackend.ir import Dim
from keras_gpubackend.runtime import limits
from keras_gpubackend.target import Options
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.transforms.gradient import vjp
from tests.support import graphs, skeletons

GPUS = ["mali-t628", "mali-g610", "intel-hd630", "h100"]
# Channels, filters and groups.
LAYERS = [(c, f, 1) for c in (1, 2, 3, 40) for f in (1, 2, 3, 24)]
LAYERS += [(3, 3, 3), (32, 32, 32), (16, 32, 16), (32, 32, 8), (48, 48, 16), (64, 2, 2)]
WINDOWS = [(3,), (31,), (1, 1), (3, 3), (5, 5), (7, 7), (3, 3, 3)]
GRID = list(itertools.product(LAYERS, WINDOWS, [(1, 1), (2, 1), (1, 2)]))  # The last is (stride, dilation).


def profile_of(name):
    if name in GPUS:
        return limits.published(name)
    return DeviceProfile(name=name, family="cpu", vector_width=int(name[4:]), compute_units=2)


def generic(profile, function, *shapes):
    """Return the generic kernels of `function` and its gradients."""
    with Trace() as traced:
        results, pull_back = vjp(
            lambda *xs: [function(*xs)], *(traced.argument(s, "float32") for s in shapes)
        )
        upstream = traced.argument(results[0].shape, "float32")
        graph = traced.graph([*results, *pull_back([upstream])])[0]
    return [x.name for x in compile(graph, profile_of(profile)).kernels() if x.name.startswith("generic")]


def convolution(profile, layer, window, steps):
    (channels, filters, groups), (stride, dilation), rank = layer, steps, len(window)
    geometry = {"strides": (stride,) * rank, "dilations": (dilation,) * rank}
    geometry["padding"] = tuple((k // 2 * dilation,) * 2 for k in window)
    shape = (
        Dim.named("batch", 8 if rank == 1 else 2),
        *{1: (4000,), 2: (96, 100), 3: (24, 20, 28)}[rank],
        channels,
    )
    kernel = *window, channels // groups, filters
    return generic(profile, lambda x, w: bind("conv", x, w, **geometry), shape, kernel)


def is_known_to_be_slow(profile, layer, window, steps):
    """The manual lists these slow cases. An input gradient has its channels and filters swapped."""
    (fewer, more), groups = sorted(layer[:2]), layer[2]
    if profile not in GPUS:
        return False
    if fewer == groups > 1:  # Depthwise.
        return len(window) == 3 or ("mali" in profile and window[-1] > 7)
    return fewer == 1 and window[-1] > 8 * more


@pytest.mark.parametrize("count", [25, pytest.param(len(GRID), marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("profile", ["cpu-4", "cpu-8", "cpu-16", *GPUS])
def test_no_convolution_uses_the_generic_reduction(profile, count):
    cases = [
        case for case in random.Random(profile).sample(GRID, count) if not is_known_to_be_slow(profile, *case)
    ]
    assert not [case for case in cases if convolution(profile, *case)]


@pytest.mark.parametrize("profile", ["cpu-8", "mali-g610", "h100"])
def test_no_matmul_uses_the_generic_reduction(profile):
    sizes = [x for x in itertools.product([1, 2, 3, 1500], repeat=3) if x.count(1500) > 1]
    cases = [((m, k), (k, n)) for m, k, n in sizes] + [((9000, n, n), (9000, n, n)) for n in (3, 4, 5, 17)]
    assert not [case for case in cases if generic(profile, lax.matmul, *case)]


def test_a_matmul_written_as_a_sum_uses_the_generic_reduction():
    assert generic("cpu-8", lambda a, b: lax.sum(lax.mul(a, b), 1), (200, 200, 1), (1, 200, 200))


@pytest.mark.parametrize(
    ("shape", "window", "dtype", "geometry"),
    [
        ((2, 6, 15, 8), (5, 5), "float16", {}),
        ((1, 9, 13, 5), (5, 4), "float32", {"strides": (3, 2), "padding": ((2, 1), (5, 3))}),
        ((2, 7, 19, 4), (3, 7), "float32", {"dilations": (2, 3), "padding": ((7, 6), (1, 4))}),
        ((2, 45, 8), (31,), "float32", {"strides": (1,), "padding": ((15, 15),), "dilations": (1,)}),
    ],
)
def test_a_desktop_gpu_has_skeletons_for_large_depthwise_windows(shape, window, dtype, geometry):
    device = skeletons.imitating("intel-hd630")
    program = skeletons.convolve(device, shape, (*window, 1, shape[-1]), 1, dtype, **geometry)
    assert sum(x.kernel.name.startswith("depthwise") for x in program.executable.main.launches()) == 3


def test_a_desktop_depthwise_kernel_multiplies_padding_by_an_infinite_weight():
    def function(x, kernel):
        return bind("conv", x, kernel, strides=(1, 1), padding=((2, 2), (1, 1)), dilations=(1, 1))

    kernel = graphs.random(5, 3, 1, 8)
    kernel[0, 1, 0, 2] = kernel[4, 0, 0, 5] = np.inf
    with np.errstate(invalid="ignore"):
        program = graphs.check(
            skeletons.imitating("intel-hd630"), function, graphs.random(1, 6, 9, 8), kernel
        )
    assert [x.name.split("_")[0] for x in program.executable.kernels()] == ["depthwise"]


def test_matmuls_of_tiny_matrices_and_of_transposed_operands_are_correct(device):
    def function(a, b, tall, vector, wide):
        transposed = [lax.transpose(x, (1, 0)) for x in (tall, wide)]
        return [lax.matmul(a, b), lax.matmul(transposed[0], vector), lax.matmul(tall, transposed[1])]

    shapes = (70, 3, 4), (70, 4, 2), (1100, 45), (1100, 1), (37, 45)
    graphs.check(device, function, *(graphs.random(*shape) for shape in shapes), tags=["batch"])


@pytest.mark.parametrize("card", ["h100", "rx-7900xtx", "mali-g610"])
def test_split_k_goes_by_the_real_length_when_that_far_exceeds_the_nominal_one(card):
    length = Dim.named("batch", 1000) * 9 if card == "mali-g610" else Dim.named("batch", 128) * 49
    a, b = ir.Value((2048, length), "float32"), ir.Value((length, 2048), "float32")
    passes = {}
    options = Options("exact", observe=passes.__setitem__)
    compile(ir.Graph([a, b], [ir.apply("matmul", a, b)]), limits.published(card), (), options)
    [gemm] = [node for node in passes["lowered"].nodes if node.op == "contract"]
    assert gemm.outputs[0].shape[0] > 1
