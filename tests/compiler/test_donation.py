"""Outputs that take their inputs' buffers have the same bits as those that get buffers of their own."""

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.compiler.pipeline import compile
from keras_gpubackend.compiler.planning import donation, retiling
from keras_gpubackend.compiler.verify import InvariantError
from keras_gpubackend.core import bind_many, lax
from keras_gpubackend.runtime import limits
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.target import Options
from keras_gpubackend.target.executable import Control
from keras_gpubackend.transforms.control import scan
from tests.support.graphs import random, trace
from tests.support.skeletons import imitating

FIRST = Options(verifies=True, recipes=True, donations=((0, 0),))


def transposed(x):
    return lax.transpose(x, (1, 0))


def on_host(x):
    return bind_many("host", x, function=lambda x: [x + 1], results=(ir.Type(x.shape, x.dtype),))[0]


def dense(w, x, g):
    """As in a backward pass, the update comes first, but another kernel still needs the old value."""
    return [w - lax.matmul(transposed(x), g), lax.matmul(g, transposed(w))]


def old_and_new(w, x, g):
    new = w - lax.matmul(transposed(x), g)
    return [new, lax.matmul(new, transposed(w))]


def then_a_scan(w, rows):
    new = w * 3
    return [
        new,
        *scan(lambda c, row: ([lax.matmul(c[0], new) + row[0]], []), [lax.sum(rows, 0)], [rows], 3)[0],
    ]


# Each has the function, its operands, and whether it needs a copy. No size is a multiple of a vector.
CASES = {
    "flat": (lambda w, g: [w * 3 - g], [(7, 37), (7, 37)], False),
    "view": (lambda w, g: [w * 3 - transposed(g)], [(7, 37), (37, 7)], False),
    "gemm": (dense, [(19, 37), (23, 19), (23, 37)], False),
    "column sum": (lambda w, g: [w - lax.sum(g, 0)], [(5, 37), (40, 5, 37)], False),
    "replaced": (lambda w, g: [g * 2, lax.sum(w, 1)], [(7, 37), (7, 37)], False),
    "then a scan": (then_a_scan, [(21, 21), (3, 9, 21)], False),
    "own transpose": (lambda w: [w + transposed(w)], [(21, 21)], True),
    "own operand": (lambda w: [w - lax.matmul(w, w)], [(21, 21)], True),
    "own row sum": (lambda w: [w / lax.sum(w * w, 1, keepdims=True)], [(3, 131)], True),
    "old and new": (old_and_new, [(19, 37), (23, 19), (23, 37)], True),
}


def outputs(executable, graph, arrays, device):
    with device.running():
        buffers = list(map(device.upload, arrays))
        started = LoadedExecutable(executable, device, resident=False).start(buffers)
        with device.queue.writing_in_place():
            results = started.results([buffers[position] for position in started.donated])
            started.finish([])
    assert (results[0] is buffers[0]) == bool(executable.main.donations)
    return [device.download(b, y.shape, np.dtype(y.dtype)) for b, y in zip(results, graph.outputs)]


def check(name, profile):
    function, shapes, is_copied = CASES[name]
    graph, arrays = trace(function, *(random(*shape, seed=i) for i, shape in enumerate(shapes)))
    device = imitating(profile)
    plain, donating = (compile(graph, device.profile, (), x) for x in (Options(), FIRST))
    assert donating.main.donations and not donating.main.own_outputs().get(len(arrays))
    assert (sum(donating.main.scratch) > sum(plain.main.scratch)) <= is_copied
    np.testing.assert_equal(outputs(donating, graph, arrays, device), outputs(plain, graph, arrays, device))


@pytest.mark.parametrize("name", CASES)
def test_an_update_in_place_has_the_same_bits(name):
    check(name, "cpu-16")


@pytest.mark.parametrize("profile", ["mali-g610", "intel-hd630"])
@pytest.mark.parametrize(
    "name",
    [x if x in ("gemm", "then a scan") else pytest.param(x, marks=pytest.mark.exhaustive) for x in CASES],
)
def test_so_it_has_on_a_gpu(name, profile):
    check(name, profile)


def test_another_tiling_updates_in_place_too_but_its_trial_does_not():
    device, (graph, arrays) = (
        imitating("mali-g610"),
        trace(dense, random(19, 37), random(23, 19), random(23, 37)),
    )
    executable = compile(graph, device.profile, (), FIRST)
    writer = executable.main.steps[executable.main.first_write_in_place()]
    label, tiling = next(iter(retiling.alternatives(writer).items()))
    tuned = retiling.retiled(executable, {writer.kernel.name: label})
    assert tuned.kernels() != executable.kernels()
    np.testing.assert_equal(outputs(tuned, graph, arrays, device), outputs(executable, graph, arrays, device))
    trial, inputs, _ = retiling.standalone(writer, tiling)
    assert len(inputs) == 3 and trial.main.slots_used() == {0, 1, 2, 3}


def planned(function, *shapes, options=FIRST):
    return compile(
        trace(function, *(random(*x) for x in shapes))[0], limits.published("h100"), (), options
    ).main


def test_no_two_restrict_pointers_of_a_kernel_alias():
    plan = planned(*CASES["gemm"][:1], *CASES["gemm"][1])
    [pair] = plan.donations
    for launch in plan.launches():
        assert not set(pair) <= set(launch.arguments[: launch.kernel.parameters.count("buffer")])


def test_a_host_op_comes_before_the_first_write_in_place_or_else_nothing_is_donated():
    plan = planned(lambda w, x: [w * 3, on_host(x)], (9, 9), (5,))
    [host] = [number for number, step in enumerate(plan.steps) if isinstance(step, Control)]
    assert plan.donations and host < plan.first_write_in_place()
    assert not planned(lambda w: [new := w * 3, on_host(new)], (9, 9)).donations


def test_an_input_that_is_returned_or_checked_is_not_donated():
    assert not planned(lambda w: [w * 3, w], (9, 9)).donations
    assert not planned(lambda w: [w * 3], (9, 9), options=FIRST._replace(checks=True)).donations


def test_the_verifier_finds_a_read_of_a_donated_input_after_its_update(monkeypatch):
    monkeypatch.setattr(donation, "_depend_on", lambda clusters, other: False)
    monkeypatch.setattr(donation, "run_before", lambda clusters, later: None)
    with pytest.raises(InvariantError, match="read after it is updated in place"):
        planned(old_and_new, (19, 37), (23, 19), (23, 37))
