"""A step that runs again and again. tests/runtime/cuda/test_graphs.py has the same for CUDA."""

import dataclasses
import signal
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from keras_gpubackend.compiler.pipeline import compile
from keras_gpubackend.core import lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.errors import DeviceLostError, OutOfMemoryError
from keras_gpubackend.runtime import timeline
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.execution import plan_runner, replay, unroll
from keras_gpubackend.runtime.launch.gate import BoundKernel
from keras_gpubackend.runtime.launch.sequence import in_sequences
from keras_gpubackend.transforms.control import cond, scan, while_loop
from tests.support.graphs import run, trace
from tests.support.replay import (
    Chain,
    addresses_in_fit,
    assert_control_flow_is_replayed_right,
    assert_fit_has_two_sets_of_addresses,
)
from tests.support.rig import ADD, FLOAT, Growth, Layer, adder, in_own_process, reopen
from tests.support.skeletons import imitating

REPLAYED = replay.RUNS_BEFORE_REPLAY + 2  # After so many runs, both buffer sets are replayed.


@pytest.fixture
def gpu():
    """A CPU makes one kernel of a scan."""
    return imitating("mali-g610")


def python_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def test_fit_has_two_sets_of_addresses_and_the_results_of_direct_launches(kernel_device, monkeypatch):
    profile = dataclasses.replace(kernel_device.profile, exact_buffers=False)
    device = Device(kernel_device.label, kernel_device.driver, profile)
    weights = assert_fit_has_two_sets_of_addresses(device)
    monkeypatch.setattr(replay, "RUNS_BEFORE_REPLAY", 100)
    np.testing.assert_equal(addresses_in_fit(device, verbose=0)[1], weights)


def test_a_replayed_step_sets_no_argument_and_runs_no_python_for_a_launch(gpu):
    def calls(length):
        chain = Chain(gpu, length).step(REPLAYED)
        gpu.synchronize()
        grown, calls = Growth(), python_calls(chain.step)
        assert grown.launches == length + 1
        chain.check()
        return calls

    assert len(calls(7)) == len(long := calls(201))
    assert BoundKernel.set.__qualname__ not in long


def test_later_passes_of_a_while_set_no_argument(gpu):
    def count_up(x, last):
        def body(carries):
            [x], _ = scan(lambda c, _: ([lax.add(lax.flip(c[0], 0), 1)], []), carries[:1], [], 4)
            return [x, lax.add(carries[1], -1)]

        return while_loop(lambda carries: lax.gt(carries[1], 0), body, [x, last])[0]

    def arguments_set(passes):
        calls = python_calls(lambda: results.append(run(program, [x, np.int32(passes)])[0]))
        np.testing.assert_array_equal(results[-1], x + 4 * passes)
        return calls.count(BoundKernel.set.__qualname__)

    x, results = np.arange(4, dtype=FLOAT), []
    program = Program(trace(count_up, x, np.int32(0))[0], gpu)
    counts = list(map(arguments_set, [4] * (REPLAYED + 4) + [40]))
    assert counts[-1] <= max(counts[REPLAYED:-1])


def test_what_lies_inside_a_scans_branches_counts_towards_the_limit_on_unrolling(gpu):
    def branching(x, indices):
        def costly(y, length):
            return scan(lambda c, _: ([lax.add(lax.flip(c[0], 0), 1)], []), y, [], length)[0]

        return scan(
            lambda y, i: (cond(i[0], [lambda: costly(y, 9), lambda: costly(y, 3)]), []), [x], [indices], 50
        )[0]

    plan = compile(trace(branching, np.zeros(4, FLOAT), np.zeros(50, "int32"))[0], gpu.profile).main
    rolled, written_out = (len(list(unroll.unrolled(plan, room).launches())) for room in (500, 5000))
    assert rolled == len(list(plan.launches())) and 50 * 12 <= written_out <= 5000


def test_the_buffer_sets_keep_their_addresses_when_another_plan_takes_a_turn(gpu):
    chain, other = Chain(gpu).step(REPLAYED), Chain(gpu, 2)
    other.state = chain.state
    chain.state = None
    chain.state, other.state = other.step().state, None
    chain.expected += 2
    assert BoundKernel.set.__qualname__ not in python_calls(lambda: chain.step(3))
    chain.check()


def test_a_result_that_is_held_never_changes_and_the_step_goes_on_elsewhere(gpu):
    chain, held = Chain(gpu), []
    for count in range(12):
        if count % 3:
            held.append((chain.state, chain.expected))
        chain.step()
    for chain.state, chain.expected in held:
        chain.check()


@pytest.mark.parametrize("most_launches", [replay.MAX_UNROLLED, 8])
def test_scans_loops_branches_and_host_calls_are_replayed_right(gpu, most_launches, monkeypatch):
    monkeypatch.setattr(replay, "MAX_UNROLLED", most_launches)
    assert_control_flow_is_replayed_right(gpu)


@pytest.mark.parametrize("runs", [1, REPLAYED])
def test_a_step_follows_its_scratch_when_a_later_plan_makes_that_grow(gpu, runs):
    chain = Chain(gpu, size=256).step(runs)
    scratch = gpu.scratch([1024, 1024])
    before = [buffer.handle for buffer in scratch]
    assert set(gpu.scratch([4096, 4096])) == set(scratch)
    assert all(buffer.handle is not handle for buffer, handle in zip(scratch, before))
    chain.step(2).check()


def test_sync_mode_and_a_watcher_still_see_each_launch_of_a_replayed_step(gpu, monkeypatch):
    chain, seen = Chain(gpu).step(REPLAYED), []
    token = plan_runner.watcher.set(lambda plan, launch: nullcontext(seen.append(launch)))
    chain.step()
    plan_runner.watcher.reset(token)
    monkeypatch.setenv("GPUBACKEND_SYNC", "1")
    grown = Growth()
    chain.step()
    assert len(seen) == grown.syncs == chain.length + 1
    chain.check()


def test_a_step_that_has_run_is_not_compiled_again_when_another_lowers_the_profile():
    device, x = imitating("intel-hd630"), np.ones((3, 1000), FLOAT)
    program = Program(trace(lambda x: lax.sum(x, 1), x)[0], device)
    run(program, [x])
    executable = program.executable
    assert any(kernel.cooperative for kernel in executable.kernels())
    device.gate.lower_profile(4)
    for _ in range(REPLAYED):
        assert run(program, [x])[0].tolist() == [1000] * 3
    assert program.executable is executable and not device.replayed


def test_a_checked_step_is_checked_in_every_run(gpu, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_CHECK", "reference")
    chain, grown = Chain(gpu).step(REPLAYED), Growth()
    chain.step().check()
    assert grown.host_ops >= chain.length


@pytest.mark.parametrize(("limit", "value"), [("MAX_PLANS", 2), ("MAX_LAUNCHES", 15)])
def test_few_plans_are_replayed_at_once_and_they_seldom_change_places(gpu, limit, value, monkeypatch):
    monkeypatch.setattr(replay, limit, value)
    made = []
    monkeypatch.setattr(replay, "unrolled", lambda *args: made.append(1) or unroll.unrolled(*args))
    chains = [Chain(gpu) for _ in range(3)]
    for _ in range(100):
        for chain in chains:
            chain.step()
            assert len(gpu.replayed) <= 2
    assert len(gpu.replayed) == 2 and len(made) < 30
    for chain in chains:
        chain.check()


def test_a_long_replayed_step_keeps_the_queue_bounded(gpu, monkeypatch):
    chain, most, submit = Chain(gpu, 3001), [], gpu.timeline.submit
    monkeypatch.setattr(
        gpu.timeline, "submit", lambda: most.append(gpu.timeline.clock - gpu.timeline.done) or submit()
    )
    chain.step(REPLAYED).check()
    assert max(most) <= (timeline.BATCHES_IN_FLIGHT + 2) * timeline.BATCH_COMMANDS


def row_of_adders(device, kernels, items, work):
    """Return the sequences that add 1 to each of `items` once for each kernel, and where."""
    x, bound_kernels = device.upload(np.zeros(items, FLOAT)), []
    for kernel in kernels:
        bound_kernels.append(bound := device.prepare(kernel, items, work, "dense"))
        for position, value in enumerate((x, x, 1)):
            bound.set(position, value)
    sequences = list(in_sequences(bound_kernels, device.queue))

    def add():
        with device.running():
            for each in sequences:
                each.launch()
        return set(device.download(x, (items,), FLOAT))

    return add


def meet_each_fault():
    layer = Layer()

    device = reopen("mali-t628")
    limit = device.prepare(ADD, 1, 1, "").work_limit
    run, layer.most_items_in_a_flush = row_of_adders(device, [ADD] * 20, 100, limit * 3 // 10), 0
    assert run() == {20} and layer.most_items_in_a_flush == 300

    run, grown = row_of_adders(reopen(), [ADD, adder("wide", 64), ADD], 128, 0), Growth()
    assert run() == {3}
    layer.launch_group_limit = 32
    assert (run(), run(), grown.launches) == ({6}, {9}, 9)
    layer.launch_group_limit = 0

    chain = Chain(reopen("mali-g610")).step(REPLAYED)
    layer.launches_to_no_room = 3
    with pytest.raises(OutOfMemoryError, match="batch size"):
        chain.step()
    layer.no_room = 0
    chain.check()
    chain.step(3).check()
    del chain  # The layer is about to lose every device.

    for fault in ("commands_to_failure", "launches_to_loss"):
        run = row_of_adders(device := reopen(), list(map(adder, ("one", "two", "three"))), 4, 0)
        assert run() == {3}
        setattr(layer, fault, 2)
        with pytest.raises(DeviceLostError, match=r"in flight: one \(from dense\), two"):
            run()
        if fault == "commands_to_failure":
            device.driver.queue.finish()


def test_a_launch_sequence_keeps_to_the_watchdog_gets_over_refusals_and_names_the_kernels_of_a_fault(
    under_layer,
):
    under_layer(meet_each_fault)


def interrupt_replayed_steps():
    chain, rng = Chain(imitating("mali-g610"), 20).step(), np.random.default_rng(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(200):
        start = chain.device.download(chain.state, (4,), FLOAT)
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            while True:
                [chain.state] = chain.program.run([chain.state])
        except KeyboardInterrupt:
            pass
        [added] = set(chain.device.download(chain.state, (4,), FLOAT) - start)
        assert added >= 0 and added % 20 == 0


def test_ctrl_c_at_any_moment_leaves_a_replayed_steps_state_whole():
    in_own_process(interrupt_replayed_steps)
