"""How many times GPU kernels read memory, and how many of those accesses a single work-item makes."""

import argparse
import functools

import keras
import numpy as np
import pytest

from keras_gpubackend.cli import models
from keras_gpubackend.compiler import compile
from keras_gpubackend.composites.top_k import top_k
from keras_gpubackend.core import Trace, lax
from keras_gpubackend.ir import Dim
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.src.variable import without_values
from tests.support import ROOT
from tests.support.accesses import most_accesses
from tests.support.graphs import check, random
from tests.support.skeletons import imitating

MOST_ACCESSES = 4096
H100 = limits.published("h100")


def planned(function, *types):
    with Trace() as traced:
        return compile(traced.graph(function(*(traced.argument(*x) for x in types)))[0], H100)


def softmax(x):
    weights = lax.exp(lax.sub(x, lax.reduce("max", x, 1, keepdims=True)))
    return lax.div(weights, lax.sum(weights, 1, keepdims=True))


@pytest.mark.parametrize(("profile", "length"), [("intel-hd630", 2051), ("amd-rx5500xt", 8192)])
def test_online_softmax_keeps_nan_and_infinity_in_their_rows(profile, length):
    x = random(7, length) * 5
    x[0, :-1], x[1], x[2, 70], x[3, 99], x[4] = -np.inf, -np.inf, np.inf, np.nan, np.arange(length) + 1e6
    assert len(check(imitating(profile), softmax, x).executable.main.steps) == 1


def test_a_wide_softmax_reads_its_rows_twice_and_a_cross_entropy_once(tmp_path):
    logits, labels, iterations = ((8192, 50257), "bfloat16"), ((8192,), "int32"), -(-50257 // 256)

    def accesses(function, *types):
        [count] = most_accesses(planned(lambda *xs: [function(*xs)], *types), tmp_path).values()
        return count // iterations

    assert accesses(keras.ops.softmax, logits) == 2 + 1  # The third access is the store.
    loss = functools.partial(keras.ops.sparse_categorical_crossentropy, from_logits=True)
    assert accesses(loss, labels, logits) == 1 + 1  # The second is the row's label, which a compiler hoists.


def test_bfloat16_logits_get_no_float32_copy_on_their_way_to_the_loss():
    def loss(labels, x, kernel, bias):
        logits = lax.add(lax.matmul(x, kernel), bias)
        return [keras.ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)]

    halves = [(shape, "bfloat16") for shape in ((8192, 768), (768, 50257), (50257,))]
    assert max(planned(loss, ((8192,), "int32"), *halves).main.scratch) < 3 * 8192 * 50257


def test_no_work_item_makes_a_long_serial_pass_over_a_large_tensor(tmp_path):
    def function(x, indices):
        totals = [lax.scatter(op, lax.full((10**6,), 0, x.dtype), indices, x) for op in ("sum", "set")]
        return [*totals, lax.reduce("argmax", x, 0), lax.cumulate("sum", x, 0), *top_k(x, k=50)]

    shape = (Dim.named("batch", 100_003) * 40,)
    most = most_accesses(planned(function, (shape, "float32"), (shape, "int32")), tmp_path)
    assert 100 < max(most.values()) <= MOST_ACCESSES, most


@pytest.mark.parametrize(
    "name",
    ["recommender"]
    + [
        pytest.param(name, marks=pytest.mark.exhaustive)
        for name in ("gpt2", "resnet50", "lstm512", "small_convnet")
    ],
)
def test_no_work_item_makes_a_long_serial_pass_in_the_gpu_workloads(name, tmp_path, request):
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    models.add_arguments(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([f"{ROOT}/benchmarks/gpu_workloads.py:{name}_train"])
    with selection.use_device(selection.REFERENCE), without_values():
        program, _ = models.step_of(models.load(arguments.model), arguments).trace()
    most = most_accesses(compile(program.graph, H100, program.invariant), tmp_path)
    assert max(most.values()) <= MOST_ACCESSES, {kernel: n for kernel, n in most.items() if n > MOST_ACCESSES}
