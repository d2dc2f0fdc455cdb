"""No kernel of the workloads for large GPUs spills registers, by NVIDIA's, AMD's and Intel's compilers."""

import argparse
import dataclasses
import functools

import keras
import pytest

from keras_gpubackend import ir
from keras_gpubackend.cli import models, plan
from keras_gpubackend.compiler import compile
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.src.variable import without_values
from keras_gpubackend.target.kernel import program_source
from tests.standin import harness
from tests.support import ROOT, spills

pytestmark = pytest.mark.exhaustive

WORKLOADS = ["gpt2_train", "resnet50_train", "lstm512_train", "recommender_train", "small_convnet_train"]
WORKLOADS += ["resnet50_float16"]
RX_7900, A770 = limits.published("rx-7900xtx"), limits.published("arc-a770")
# A T4, an H100, an RTX 50, an RX 6800, an RX 7900 and an Arc A770: the profile for each, and its compiler.
CARDS = {
    "sm_75": (limits.published("tesla-t4"), spills.on_nvidia),
    "sm_90": (limits.published("h100"), spills.on_nvidia),
    "sm_120": (
        dataclasses.replace(limits.published("rtx-4060"), compute_capability=(12, 0)),
        spills.on_nvidia,
    ),
    "gfx1030": (dataclasses.replace(limits.published("amd-rx5500xt"), compute_units=60), spills.on_amd),
    "gfx1100": (RX_7900, spills.on_amd),
    "acm-g10": (A770, spills.on_intel),
}
# For each generation of matrix unit: a profile, what lists a card's machine code, and the instruction in it.
UNITS = {
    "gfx1100": (RX_7900, spills.amd_listing, "v_wmma_"),
    "gfx1200": (dataclasses.replace(RX_7900, matrix_unit="rdna4"), spills.amd_listing, "v_wmma_"),
    "acm-g10": (A770, spills.intel_listing, " dpas.8x8"),
    "pvc": (dataclasses.replace(A770, matrix_unit="xmx16"), spills.intel_listing, " dpas.8x8"),
}


@pytest.fixture
def card(request):
    if request.param.startswith("sm_"):
        harness.require_toolkit()
    elif not (spills.has_amd() if request.param.startswith("gfx") else spills.has_intel()):
        pytest.skip("Its compiler is missing. `make test-spills` installs it.")
    return request.param


@functools.cache
def program_of(name):
    plan.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([f"{ROOT}/benchmarks/gpu_workloads.py:{name}"])
    try:
        with selection.use_device(selection.REFERENCE), without_values():
            return models.step_of(models.load(arguments.model), arguments).trace()[0]
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("card", CARDS, indirect=True)
@pytest.mark.parametrize("name", WORKLOADS)
def test_no_kernel_spills(name, card):
    (profile, spilled), program = CARDS[card], program_of(name)
    roomy = dataclasses.replace(profile, memory_bytes=2**36, max_buffer_bytes=2**36)
    kernels = compile(program.graph, roomy, program.invariant).kernels()
    found = spilled(program_source(kernels), card)
    assert not {kernel.name: found[kernel.name] for kernel in kernels if found[kernel.name]}


@pytest.mark.parametrize("card", UNITS, indirect=True)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_a_matmul_compiles_to_matrix_instructions(dtype, card):
    (profile, listing, instruction), pair = UNITS[card], [ir.Value((2048, 2048), dtype) for _ in range(2)]
    kernels = compile(ir.Graph(pair, [ir.apply("matmul", *pair)]), profile).kernels()
    assert instruction in listing(program_source(kernels), card)


@pytest.mark.parametrize("card", ["gfx1100"], indirect=True)
def test_a_reduction_compiles_to_amds_shuffles(card):
    x = ir.Value((64, 4096), "float32")
    kernels = compile(ir.Graph([x], [ir.apply("reduce", x, op="argmax", axes=(1,))]), RX_7900).kernels()
    assert "swizzle(SWAP,16)" in spills.amd_listing(program_source(kernels), card)


@pytest.mark.parametrize("card", ["gfx1030", "acm-g10"], indirect=True)
def test_a_spill_is_detected(card):
    each = " ".join
    source = f"""__kernel void hungry(__global float *x, int n) {{
        x += get_global_id(0);
        {each(f"float v{j} = x[{j} * n];" for j in range(320))}
        while (n--) {{ {each(f"v{j} *= v{(j + 1) % 320};" for j in range(320))} }}
        x[0] = v0;
    }}"""
    assert CARDS[card][1](source, card)["hungry"] > 0
