"""A slice of the fuzzer's programs, and that the fuzzer notices what it should."""

import os
import signal
import time

import numpy as np
import pytest

from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Source
from tests.fuzz import prelude, programs
from tests.fuzz.__main__ import line
from tests.fuzz.oracle import Oracle
from tests.fuzz.shrink import shrink
from tests.fuzz.worker import FINDINGS, UNKNOWN, Outcome, Program, Worker

SLICE = 15


@pytest.mark.parametrize("first", range(0, 4 * SLICE, SLICE))
def test_random_programs_agree_with_the_reference(first):
    with Worker() as worker:
        outcomes = {seed: worker.run(seed) for seed in range(first, first + SLICE)}
    found = [
        f"{y.program.source}\n# {line(seed, y)}" for seed, y in outcomes.items() if y.verdict in FINDINGS
    ]
    assert not found, "\n\n".join(found)
    assert sum(y.verdict == "invalid" for y in outcomes.values()) <= 1


def test_a_program_depends_on_its_seed_alone():
    forwards = [programs.generate(seed) for seed in range(12)]
    assert [programs.generate(seed) for seed in reversed(range(12))] == forwards[::-1]
    assert len(set(forwards)) == 12


def oracle_of(expression, dtype="float32"):
    source = f"x = data((33, 17), {dtype!r}, seed=0)\nreport([{expression}])"
    return Oracle(lambda: prelude.run(source, None, eagerly=True))


@pytest.mark.parametrize(
    ("expression", "dtype", "spoil"),
    [
        ("ops.softmax(x @ ops.transpose(x) / 17)", "float32", lambda y: y * 1.001),
        ("x * x + x", "float16", lambda y: np.nextafter(y, np.float16(99))),
        ("ops.argsort(ops.tanh(x))", "float32", lambda y: y + 1),
        ("ops.exp(x)", "float32", lambda y: np.nan),
    ],
)
def test_one_wrong_element_is_noticed(expression, dtype, spoil):
    oracle = oracle_of(expression, dtype)
    y = oracle.expected[0].copy()
    assert oracle.objection([y]) is None
    y[20, 5] = spoil(y[20, 5])
    assert "has 1 wrong" in oracle.objection([y])


def test_another_order_of_summation_is_no_fault_though_it_flips_signs():
    oracle = oracle_of("ops.sign(ops.sum(x - ops.mean(x, 1, keepdims=True), 1))")
    x = prelude.data((33, 17), "float32", seed=0).numpy()
    signs = np.sign(np.cumsum(x - x.mean(1, keepdims=True), 1)[:, -1])
    assert (signs != oracle.expected[0]).any()
    assert oracle.objection([signs]) is None


def test_one_element_counted_twice_in_a_long_sum_is_noticed():
    source = "report([ops.sum(data((7, 5000), 'float32', seed=0))])"
    oracle = Oracle(lambda: prelude.run(source, None, eagerly=True))
    assert "has 1 wrong" in oracle.objection([oracle.expected[0] + np.float32(0.5)])


def judged(expression, guard):
    source = f"report([jit(lambda x: {expression})(data((7, 5000), 'float32', seed=0))])"
    return programs.judge(Program("function", "cpu-16", guard, False, source))


def test_a_false_promise_is_reported_with_its_place(monkeypatch):
    assert judged("ops.sum(x)", "asserts") == ("ok", "")
    monkeypatch.setattr(Index, "gcd", lambda self, n: n)  # Every loop now claims an aligned start.
    verdict, reason = judged("ops.sum(x)", "asserts")
    assert verdict == "broken" and "the multiple of 16 at skeletons/reductions.py" in reason


@pytest.mark.parametrize(
    ("access", "verdict", "reason"),
    [("read", "wrong", "nan at (6, 4999)"), ("write", "broken", "past the end")],
)
def test_an_access_past_a_buffer_meets_poison(monkeypatch, access, verdict, reason):
    exact = getattr(Source, access)

    def astray(self, memory, offset, *text):
        if access == "write":  # Afterwards the results are all as they should be.
            exact(self, memory, Index.lanes(offset.width) + 7 * 5000, *text)
        return exact(self, memory, offset + (access == "read"), *text)

    monkeypatch.setattr(Source, access, astray)
    found = judged("-x", "poison")
    assert found[0] == verdict and reason in found[1]


def misbehave(connection):
    while True:
        job = connection.recv()
        connection.send(UNKNOWN._replace(source=job))
        if job == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600 * (job == "hang"))
        connection.send(Outcome(UNKNOWN, "ok", ""))


def test_a_crash_or_a_hang_is_reported_with_its_program_and_the_run_goes_on():
    with Worker(misbehave) as worker:
        crash, after_crash = worker.run("crash"), worker.run("")
        hang, after_hang = worker.run("hang", timeout=0.5), worker.run("")
    assert (crash.verdict, crash.reason, crash.program.source) == ("crash", "SIGKILL", "crash")
    assert (hang.verdict, after_crash.verdict, after_hang.verdict) == ("hang", "ok", "ok")


def test_shrinking_keeps_only_the_step_at_fault():
    source = "def f(x):\n    v0 = a(x)\n    v1 = bad(v0)\n    v2 = b(x)\n    return [v1, v2]\nreport(f)"
    shrunk = shrink(source, lambda text: "bad" in text)
    assert shrunk == "def f(x):\n    v0 = x\n    v1 = bad(v0)\n    return [v1]\nreport(f)"
