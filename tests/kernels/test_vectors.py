"""Vectorized loads and stores on GPUs, and conversions of narrow floats by hardware instructions."""

import re

import numpy as np
import pytest

from keras_gpubackend.compiler import compile
from keras_gpubackend.core import Trace, bind_many, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir import dtypes
from keras_gpubackend.runtime import limits
from keras_gpubackend.target import Target
from keras_gpubackend.target.kernel import program_source
from tests.support import random_graphs
from tests.support.graphs import random, run, trace
from tests.support.skeletons import imitating


def source(profile, function, *arrays, tags=()):
    graph, _ = trace(function, *arrays, tags=tags)
    return program_source(compile(graph, limits.published(profile)).kernels())


def test_vectors_are_accessed_by_pointer_casts_only_where_they_are_known_to_be_aligned():
    def function(x, row):
        return [lax.add(x, row), lax.sum(x, 0), lax.reduce("max", x, 1)]

    aligned = source("mali-g610", function, random(9, 24), random(24), tags=["batch"])
    assert "float4 *)" in aligned and "vload" not in aligned and "vstore" not in aligned
    ragged = source("mali-g610", lax.add, random(9, 22), random(22), tags=["batch"])
    assert ragged.count("vload4") == ragged.count("vstore4") == 1
    assert ragged.count("float4 *)") == 1  # Only the broadcast row is aligned.


@pytest.mark.parametrize("size", [132, 134])
def test_a_row_of_a_loops_stacked_buffer_is_aligned_only_if_its_size_is_whole_vectors(size):
    def function(rows):
        with Trace() as traced:
            body, _ = traced.graph([lax.neg(traced.argument((size,), "float32"))])
        return bind_many("scan", rows, body=body, length=3, carries=0, sequences=1, reverse=False)

    text = source("mali-g610", function, random(3, size))
    accesses = [line for line in text.splitlines() if re.search(r"\(b\d \+ s\d \* ", line)]
    assert accesses and all(("float4 *)" in line) == (size % 4 == 0) for line in accesses)


@pytest.mark.parametrize(
    ("profile", "instruction"),
    [("mali-t860", "vstore_half_rte"), ("apple-m1", "vstore_half_rte"), ("tesla-t4", "cvt.rn.f16.f32")],
)
def test_float16_is_converted_by_an_instruction_where_the_gpu_has_one(profile, instruction):
    assert instruction in source(profile, lax.exp, random(99, dtype="float16"))
    assert "half" not in source("videocore-iv", lax.exp, random(99, dtype="float16"))


def test_hardware_conversions_match_numpy_bit_for_bit():
    halves = np.arange(2**16, dtype=np.uint16).view(dtypes.NUMPY["float16"])
    with np.errstate(all="ignore"):
        ties = halves[:-1].astype("float32") / 2 + halves[1:].astype("float32") / 2
        floats = np.concatenate(
            [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [65520]], dtype="float32"
        )
        expected = [halves.astype("float32"), floats.astype("float16"), halves * halves + halves]
    graph, arrays = trace(
        lambda h, f: [lax.cast(h, "float32"), lax.cast(f, "float16"), lax.add(lax.mul(h, h), h)],
        halves,
        floats,
    )
    for actual, wanted in zip(run(Program(graph, imitating("mali-g610")), arrays), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("profile", ["h100", "amd-rx5500xt"])
def test_a_desktop_gpu_moves_large_tensors_in_vectors_and_small_or_ragged_ones_in_scalars(profile):
    def function(x):
        return [lax.sub(x, lax.reduce("max", x, 1, keepdims=True)), lax.sum(lax.exp(x), 0)]

    def accesses(*shape):
        text = source(profile, function, np.zeros(shape, "float16"))
        return len(re.findall(r"ushort4 \*\)\(b", text)), len(re.findall(r"\(uint\)\(b\d+\[", text))

    assert accesses(8192, 2048) == (4, 0)
    assert accesses(8192, 2047)[0] == accesses(8, 2048)[0] == 0


def test_reductions_use_subgroup_shuffles_where_the_device_has_them():
    sources = [source(name, lambda x: lax.sum(x, 1), random(9, 999)) for name in ("intel-hd630", "apple-m1")]
    assert [text.count("sub_group_shuffle_xor") for text in sources] == [3, 0]


def test_random_graphs_agree_with_the_reference_in_a_desktop_gpus_vectors(monkeypatch):
    monkeypatch.setattr(Target, "saturating_items", 1)
    random_graphs.check(imitating("amd-rx5500xt"), 15, unfused=False)
