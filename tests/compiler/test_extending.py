"""The examples in the contributors' pages work as written, with no other change."""

import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend import ir
from keras_gpubackend.codegen import elementwise
from keras_gpubackend.compiler import targets
from keras_gpubackend.compiler.targets import opencl_kernels
from keras_gpubackend.core import bind
from keras_gpubackend.engine import self_test
from keras_gpubackend.ir.primitives import base
from keras_gpubackend.runtime.execution.known_answers import PASSED
from keras_gpubackend.transforms import rules
from tests.support import ROOT, skeletons
from tests.support.graphs import check, random

FOLDER = ROOT / "docs/contributing"
PAGES = (FOLDER / "architecture.rst").read_text() + (FOLDER / "extending.rst").read_text()


def blocks(title):
    section = PAGES.split(f"\n{title}\n")[1].split("\nAdding ")[0]
    return [textwrap.dedent(block) for block in re.findall(r"::\n\n((?:    .*\n|\n)+)", section)]


@pytest.mark.parametrize(("axis", "is_fused"), [(-1, True), (0, False)])
def test_a_fused_kernel_is_one_file_and_one_row(kernel_device, monkeypatch, axis, is_fused):
    exec(blocks("Adding a fused kernel")[0], file := {})
    monkeypatch.setitem(targets.target_for(kernel_device.profile).skeletons, "unit_rms", file["SKELETON"])
    program = check(kernel_device, lambda x: ops.rms_normalization(ops.tanh(x), axis=axis), random(5, 37))
    kernels = program.executable.kernels()
    assert any("rms_" in kernel.source for kernel in kernels) == is_fused
    assert len(kernels) == 1 or not is_fused
    [test] = self_test.known_answers(["rms:float32"], kernel_device.profile, "default")
    assert test.run(kernel_device) == PASSED


def test_a_primitive_is_three_files(device, monkeypatch):
    facts, gradient, c = blocks("Adding a primitive")
    monkeypatch.setitem(ir.PRIMITIVES, "sign", None)  # So that it is taken out again.
    exec(facts, {**vars(base), "np": np})
    monkeypatch.setattr(rules, "_OPERAND_VJPS", rules._OPERAND_VJPS | eval(f"{{{gradient}}}"))
    monkeypatch.setitem(rules.RULES, "sign", rules._by_operand)  # As importing the file does for each row.
    monkeypatch.setattr(elementwise, "FLOAT", elementwise.FLOAT | eval(f"{{{c}}}"))
    x = random(5, 37)
    gradients = keras_gpubackend.jit(
        lambda x: ops.vectorized_map(ops.grad(lambda row: row * bind("sign", row)), x)
    )
    np.testing.assert_array_equal(gradients(x), np.sign(x))


@pytest.fixture
def adreno_folder(tmp_path, monkeypatch):
    (tmp_path / "adreno").mkdir()
    (tmp_path / "adreno/__init__.py").write_text(blocks("Adding a kind of GPU")[0])
    monkeypatch.setattr(opencl_kernels, "__path__", [*opencl_kernels.__path__, str(tmp_path)])
    monkeypatch.setattr(opencl_kernels, "folders", opencl_kernels.folders.__wrapped__)


def test_a_kind_of_gpu_is_one_folder(adreno_folder):
    x, kernel = random(2, 24, 24, 128), random(3, 3, 128, 128) / 34  # Results of about 1.

    def gradient(x, kernel):
        return ops.grad(lambda x: ops.tanh(ops.conv(x, kernel, padding="same")))(x)

    for name, group, has_winograd in ("adreno-650", 128, True), ("mali-g610", 64, False):
        kernels = check(skeletons.imitating(name), gradient, x, kernel).executable.kernels()
        assert {each.group for each in kernels} == {group}
        assert any("winograd:float32" in each.uses for each in kernels) == has_winograd


def test_attention_compiles_for_any_target_without_keras_or_a_driver():
    script = """
import sys
import keras_gpubackend.composites
from keras_gpubackend.compiler import compile
from keras_gpubackend.ir import Graph, Value, apply_many
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.runtime import limits

inputs = [Value(shape, "float32") for shape in 3 * [(2, 256, 4, 64)] + [()]]
graph = Graph(inputs, apply_many("attention", *inputs, pattern=Pattern()))
for name in "h100", "intel-hd630":
    [kernel] = compile(graph, limits.published(name)).kernels()
    assert kernel.name.startswith("attention")
assert not {"keras", "pyopencl", "cuda"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
