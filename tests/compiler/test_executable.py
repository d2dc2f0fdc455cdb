"""An executable is plain data, and the verifier catches faulty passes."""

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.lowering import lower
from keras_gpubackend.compiler.planning import memory, planner
from keras_gpubackend.compiler.verify import InvariantError
from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.runtime.execution.loaded_executable import LoadedExecutable
from keras_gpubackend.target import Options
from keras_gpubackend.target.executable import Executable
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.transforms import control
from tests.support import skeletons
from tests.support.graphs import random, trace


def everything(x, weights):
    """Use hoisted work, a constant array, scalars that JSON cannot spell, and each kind of control flow."""
    table = lax.mul(lax.cast(lax.iota(9), "float32"), -0.0)
    h = lax.add(lax.matmul(x, lax.tanh(weights)), lax.add(table, Tensor.of(np.arange(9.0))))
    [h], _ = control.scan(lambda hs, _: ([lax.tanh(lax.matmul(hs[0], weights))], []), [h], [], 3)
    [h] = control.while_loop(
        lambda hs: lax.lt(lax.sum(lax.abs(hs[0])), 500), lambda hs: [lax.mul(hs[0], 1.7)], [h]
    )
    index = lax.cast(lax.lt(lax.sum(h), 0), "int32")
    [y] = control.cond(index, [lambda: [lax.matmul(h, weights)], lambda: [lax.neg(h)]])
    return [y, lax.select(lax.lt(x, 0), x, np.nan), x]


@pytest.mark.parametrize("profile", ["cpu-8", "mali-t628"])
def test_an_executable_gives_the_same_bits_after_a_round_trip_through_json(profile):
    device = skeletons.imitating(profile)
    graph, arrays = trace(everything, random(5, 9), random(9, 9), tags=["batch"])
    executable = compile(graph, device.profile, [1])
    copy = Executable.from_json(executable.to_json())
    assert copy == executable == compile(graph, device.profile, [1]) and copy.before.steps

    def bits(executable):
        with device.running():
            buffers = LoadedExecutable(executable, device).run(list(map(device.upload, arrays)))
        return [device.download(buffer, (5, 9), np.dtype("uint32")) for buffer in buffers]

    np.testing.assert_equal(bits(copy), bits(executable))


def test_an_executable_that_calls_the_host_cannot_be_serialized():
    graph, _ = trace(
        lambda x: bind("host", x, function=np.sort, results=(ir.Type((3,), "float32"),)), random(3)
    )
    with pytest.raises(ValueError, match="runs on the host"):
        compile(graph, DeviceProfile()).to_json()


def verify():
    def chain(x):
        return lax.cumulate("sum", lax.add(y := lax.cumulate("max", x, 0), lax.cumulate("min", y, 1)), 0)

    compile(trace(chain, random(4, 4), tags=["batch"])[0], DeviceProfile(), (), Options(verifies=True))


def with_swapped_dims(build, x, **params):
    [y] = build.unexpanded("cumulate", x, **params)
    y.shape = y.shape[::-1]
    return y


@pytest.mark.parametrize(
    ("op", "expansion", "message"),
    [
        ("cumulate", with_swapped_dims, "does not give"),
        ("cumulate", lambda build, x, **_: ir.Value(x.shape, x.dtype), "neither an input nor computed"),
        ("add", lambda build, a, b: build.unexpanded("matmul", a, b), "has no skeleton"),
        ("add", lambda build, a, b: build.unexpanded("add", a, build.sum(b, [0])), "broadcasts implicitly"),
    ],
)
def test_the_verifier_finds_a_faulty_pass(monkeypatch, op, expansion, message):
    verify()
    monkeypatch.setitem(lower._EXPANSIONS, op, expansion)
    with pytest.raises(InvariantError, match=message):
        verify()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda buffers, sizes: (dict.fromkeys(buffers, 0), sizes), "while its buffer holds <cumulate"),
        (lambda buffers, sizes: (buffers, [size - 1 for size in sizes]), "has only 63 bytes"),
    ],
)
def test_the_verifier_finds_a_faulty_memory_plan(monkeypatch, corrupt, message):
    assign = memory.assign_buffers
    monkeypatch.setattr(memory, "assign_buffers", lambda steps, reuse: corrupt(*assign(steps, reuse)))
    with pytest.raises(InvariantError, match=message):
        verify()


def test_the_verifier_finds_a_read_before_its_write(monkeypatch):
    schedule = planner.schedule
    monkeypatch.setattr(planner, "schedule", lambda *arguments, **_: list(schedule(*arguments))[::-1])
    with pytest.raises(InvariantError, match="holds nothing"):
        verify()
