"""Every tiling that the autotuner may choose gives results that are bit-identical to the default's."""

import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest

from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.planning import retiling
from keras_gpubackend.compiler.targets.opencl_kernels import desktop
from keras_gpubackend.core import bind, lax
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.skeletons.gemm import heuristics
from keras_gpubackend.skeletons.gemm.tiled import Tiling
from keras_gpubackend.target import Options
from tests.support.graphs import random, trace
from tests.support.skeletons import imitating


def dense(dtype="float32", m=37, k=700, n=48):
    """On a CPU, the default K takes several blocks."""
    operands = (random(*shape, dtype=dtype) for shape in ((m, k), (k, n), (n,)))
    return trace(lambda x, w, b: lax.tanh(lax.mul(lax.matmul(x, w), b)), *operands, tags=["batch"])


def convolution():
    geometry = {"strides": (1, 1), "padding": ((1, 1), (1, 0)), "dilations": (1, 1)}

    def three(x, kernel):
        y = bind("conv", x, kernel, **geometry)
        back = bind("conv_input_gradient", y, kernel, shape=x.shape, **geometry)
        return [y, back, bind("conv_kernel_gradient", x, y, shape=kernel.shape, **geometry)]

    return trace(three, random(9, 17, 18, 20), random(3, 2, 20, 24), tags=["batch"])


def with_column_sums():
    def function(x, w):
        return [y := lax.matmul(x, w), lax.sum(y, 0)]

    return trace(function, random(150, 40), random(40, 72))


def bits(device, executable, graph, arrays):
    with device.running():
        buffers = LoadedExecutable(executable, device, resident=False).run(list(map(device.upload, arrays)))
    sizes = [int(y.nbytes) for y in graph.outputs]
    return [device.download(y, (size,), np.dtype("uint8")).tobytes() for y, size in zip(buffers, sizes)]


def check_alternatives(profile, graph, arrays, invariant=(), choices=None, most=None, math="default"):
    """Check that the alternatives give the same bits, and return those that have other kernels."""
    device = imitating(profile)
    unsliced = {"height": 64, "span": 64} if device.profile.family == "desktop" else {}
    options = Options(math, tuned=lambda *_: choices or unsliced, recipes=True)
    executable = compile(graph, device.profile, invariant, options)
    labels = {x.kernel.name: [*retiling.alternatives(x)] for x in executable.main.launches() if x.recipe}
    others = [
        retiling.retiled(executable, {name: own[turn] for name, own in labels.items() if turn < len(own)})
        for turn in range(max(map(len, labels.values())))[:most]
    ]
    expected = bits(device, executable, graph, arrays)
    for other in others:
        assert bits(device, other, graph, arrays) == expected
    return [other for other in others if other.kernels() != executable.kernels()]


@pytest.mark.parametrize("profile", ["cpu-8", "mali-g610", "intel-hd630"])
def test_the_first_alternatives_give_the_same_bits(profile):
    assert check_alternatives(profile, *dense(k=700 if profile == "cpu-8" else 70), most=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", ["cpu-4", "cpu-8", "cpu-16", "mali-t628", "mali-g610", "intel-hd630"])
@pytest.mark.parametrize(
    ("case", "invariant"),
    [
        (functools.partial(dense, m=301, k=203, n=77), ()),
        (functools.partial(dense, "float16", 130, 150, 96), [1]),
        (convolution, ()),
    ],
)
def test_all_alternatives_give_the_same_bits(profile, case, invariant):
    assert check_alternatives(profile, *case(), invariant)


def test_short_sums_in_float16_keep_their_tile():
    assert check_alternatives("mali-g610", *dense("float16", 40, 64, 16), math="fast", most=1)


def test_a_wider_tile_reads_weights_that_were_packed_for_a_narrow_one_in_place():
    [wider] = check_alternatives("cpu-16", *dense(n=128), [1], {"vectors": 1}, most=1)
    [launch] = wider.main.launches()
    assert "packed_b" not in "".join(launch.kernel.helpers)


def test_with_fused_column_sums_only_tilings_that_keep_their_order_are_alternatives():
    own = Tiling(block_m=32, block_n=32, block_k=16, thread_m=4, thread_n=4)
    changes = {"block_n": 64, "block_k": 8}, {"block_m": 64}, {"thread_m": 8}, {"thread_n": 8}, {"slices": 2}
    tilings = [dataclasses.replace(own, **change) for change in changes]
    skeleton = desktop.GEMM._replace(
        schedule=functools.partial(heuristics.choose, [own]),
        alternatives=functools.partial(heuristics.alternatives, tilings),
    )
    with mock.patch.object(desktop, "GEMM", skeleton):
        assert len(check_alternatives("intel-hd630", *with_column_sums())) == 1


def test_a_tiling_that_is_no_alternative_is_ignored():
    executable = compile(dense()[0], imitating("cpu-8").profile, (), Options(recipes=True))
    [launch] = executable.main.launches()
    other_blocks = next(iter(retiling.alternatives(launch).values()))._replace(block_k=64)
    assert retiling.retiled(executable, {launch.kernel.name: repr(other_blocks)}) == executable
