"""What Oclgrind, a simulator of OpenCL, finds in our kernels, and how many loads it counts in them."""

import dataclasses
import functools
import re
from unittest import mock

import pytest

from keras_gpubackend.codegen import kernels
from keras_gpubackend.compiler.targets.opencl_kernels import desktop
from keras_gpubackend.core import bind, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.skeletons import SHARED
from keras_gpubackend.skeletons.gemm import heuristics
from tests.support import random_graphs, skeletons
from tests.support.graphs import check, random, run, trace
from tests.support.oclgrind import simulated


def run_skeletons(profile):
    print(*(kernel.source for kernel in skeletons.run_all(simulated(profile))))


@pytest.mark.parametrize("profile", skeletons.PROFILES)
def test_no_skeleton_has_a_bad_access_a_race_or_an_uninitialised_read(oclgrind, profile):
    sources, findings = oclgrind(run_skeletons, profile)
    assert not findings[:3000]
    kinds = {*SHARED, "matmul", "several", "scan", "segments", "heap"} - {
        "segment_reduce",
        "top_k",
        "partial_reduce",
        "contract",
        "user_kernel",
        "depthwise_gradient",
    }
    kinds -= {"segments", "merge"} if profile.startswith("cpu") else {"heap", "winograd", "scan"}
    kinds |= {"sort", "fourier"} if profile.startswith("cpu") else set()
    assert kinds <= set(re.findall(r"\b([a-z]+)_(?:part_)?[0-9a-f]{20}\b", sources))
    assert bool(re.search(r"void reduce_.*\n( .*\n)*? .*get_local_id", sources)) == (profile == "intel-hd630")
    assert "depthwise_gradient_" in sources


def run_tilings():
    device, skeleton = simulated("intel-hd630"), desktop.GEMM
    for tiling in desktop.TILINGS:
        only = skeleton._replace(schedule=functools.partial(heuristics.choose, [tiling]))
        with mock.patch.object(desktop, "GEMM", only):
            length = tiling.block_k + 4  # This uses both pipeline stages.
            check(device, lax.matmul, random(tiling.block_m - 1, length), random(length, tiling.block_n - 1))


def test_no_desktop_tiling_has_a_bad_access_or_a_race(oclgrind):
    assert not oclgrind(run_tilings)[1][:3000]


def run_graphs(profile, count):
    random_graphs.check(simulated(profile), count, unfused=False)


@pytest.mark.parametrize(
    ("profile", "count"),
    [
        ("cpu-8", 15),
        ("cpu-16", 30),
        ("mali-t628", 30),
        ("intel-hd630", 15),
        *(pytest.param(profile, 200, marks=pytest.mark.exhaustive) for profile in skeletons.PROFILES),
    ],
)
def test_no_random_graph_has_a_bad_access_or_a_race(oclgrind, profile, count):
    assert not oclgrind(run_graphs, profile, count)[1][:3000]


def run_with_fault(pattern, replacement):
    """Inject a fault into the kernels that match, as the planner emits them. Their scratch has 84 bytes."""
    assemble = kernels.assemble

    def inject(part, target):
        kernel = assemble(part, target)
        return dataclasses.replace(kernel, source=re.sub(pattern, replacement, kernel.source))

    def function(x, y):
        return [lax.sum(lax.cumulate("sum", x, 0), 1), lax.sum(y, 1)]

    graph, arrays = trace(function, random(3, 7), random(1, 128))
    with mock.patch.object(kernels, "assemble", inject):
        run(Program(graph, simulated("intel-hd630")), arrays)


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected"),
    [
        (r"(void reduce_.*{)", r"\1 b0 += 1;", r"Invalid read of size 4 .*\s+Kernel: reduce_"),
        (r"(void cumulate_.*{)", r"\1 b1 += 1;", r"Invalid write of size 4 .*\s+Kernel: cumulate_"),
        (r"(void cumulate_.*{)", r"\1 if (get_global_id(0) == 6) return;", "Uninitialized value"),
        (r"barrier\(\w+\);", "", "data race"),
    ],
    ids=["read_overrun", "write_overrun", "unwritten_scratch", "no_barrier"],
)
def test_a_fault_in_a_planned_kernel_is_found(oclgrind, pattern, replacement, expected):
    assert re.search(expected, oclgrind(run_with_fault, pattern, replacement)[1])


SAME = {"strides": (1, 1), "padding": ((1, 1), (1, 1)), "dilations": (1, 1)}
MATMULS = {  # Each has 256 x 256 results; the last number is K.
    "matmul": (lax.matmul, (256, 256), (256, 256), 256),
    "convolution": (functools.partial(bind, "conv", **SAME), (1, 16, 16, 32), (3, 3, 32, 256), 288),
}


def run_matmul(profile, name, whole):
    (function, *shapes, _), device = MATMULS[name], simulated(profile)
    device.driver._options = b"-w"  # Optimised, as on a device.
    graph, arrays = trace(function, *(random(*shape, seed=seed) for seed, shape in enumerate(shapes)))
    if whole:
        program = check(device, function, *arrays)
    else:
        run(program := Program(graph, device), arrays)
    for launch in program.executable.main.launches():
        print(f"Groups of {launch.kernel.name}: {-(-launch.items // launch.kernel.group)}")


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", MATMULS)
@pytest.mark.parametrize(
    ("profile", "most"), [("mali-t628", 0.55), ("mali-g610", 0.55), ("intel-hd630", 0.07)]
)
def test_a_matmul_loads_few_floats_for_each_multiply_add(oclgrind, profile, most, name, whole):
    """Every kernel counts, padding too. Unless `whole`, the first and last groups stand for all."""
    output, _ = oclgrind(
        run_matmul, profile, name, whole, options=["--inst-counts", *["--quick"] * (not whole)]
    )
    groups = {kernel: int(count) for kernel, count in re.findall(r"Groups of (\w+): (\d+)", output)}
    histograms = re.findall(r"executed for kernel '(\w+)':\n(.*?)\n\n", output.replace(",", ""), re.S)
    assert sorted(kernel for kernel, _ in histograms) == sorted(groups)
    floats = 0
    for kernel, histogram in histograms:
        plain = sum(map(int, re.findall(r"load global \((\d+) bytes\)", histogram))) // 4
        # A vloadn is counted as a call. In its mangled name, AS1 is global memory.
        calls = re.findall(r"(\d+) - call _Z\d+vload(\d+)\w*AS1", histogram)
        share = 1 if whole else min(2 / groups[kernel], 1)
        floats += (plain + sum(int(count) * int(width) for count, width in calls)) / share
    ratio = floats / (256 * 256 * MATMULS[name][-1])
    print(f"{profile}, {name}: {ratio:.4f}")
    assert most / 4 < ratio <= most  # No tiling loads less than the lower bound, so it checks the counting.
