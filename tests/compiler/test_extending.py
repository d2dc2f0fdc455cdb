"""The architecture page's two examples work as written, with no other change."""

import re
import textwrap

import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend import ir
from keras_gpubackend.codegen import elementwise
from keras_gpubackend.compiler import targets
from keras_gpubackend.core import bind
from keras_gpubackend.engine import self_test
from keras_gpubackend.ir.primitives import base
from keras_gpubackend.runtime.execution.known_answers import PASSED
from keras_gpubackend.transforms import rules
from tests.support import ROOT
from tests.support.graphs import check, random

PAGE = (ROOT / "docs" / "architecture.rst").read_text()


def blocks(title):
    section = PAGE.split(f"\n{title}\n")[1].split("\nAdding ")[0]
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
    monkeypatch.setattr(rules, "_PARTIALS", rules._PARTIALS | eval(f"{{{gradient}}}"))
    monkeypatch.setitem(rules.RULES, "sign", rules._by_operand)  # As importing the file does for each row.
    monkeypatch.setattr(elementwise, "FLOAT", elementwise.FLOAT | eval(f"{{{c}}}"))
    x = random(5, 37)
    gradients = keras_gpubackend.jit(
        lambda x: ops.vectorized_map(ops.grad(lambda row: row * bind("sign", row)), x)
    )
    np.testing.assert_array_equal(gradients(x), np.sign(x))
