"""No kernel of the workloads for large GPUs spills registers, by NVIDIA's, AMD's and Intel's compilers."""

import argparse
import dataclasses
import functools

import keras
import pytest

from keras_gpubackend.cli import models, plan
from keras_gpubackend.compiler import compile
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.src.variable import without_values
from keras_gpubackend.target.kernel import program_source
from tests.standin import harness
from tests.support import ROOT, spills

pytestmark = pytest.mark.exhaustive

WORKLOADS = ["gpt2_train", "resnet50_train", "lstm512_train", "recommender_train", "small_convnet_train"]
INTEL = dataclasses.replace(limits.published("intel-hd630"), subgroup=limits.INTEL_SUBGROUP)
# A T4, an H100, an RX 6800 and an Arc A770: the profile that each is planned with, and its compiler.
CARDS = {
    "sm_75": (limits.published("tesla-t4"), spills.on_nvidia),
    "sm_90": (limits.published("h100"), spills.on_nvidia),
    "gfx1030": (dataclasses.replace(limits.published("amd-rx5500xt"), compute_units=60), spills.on_amd),
    "acm-g10": (dataclasses.replace(INTEL, compute_units=512), spills.on_intel),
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
