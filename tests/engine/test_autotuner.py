"""A long run tunes itself. The clock is a script, so no test depends on speed."""

import dataclasses
import itertools
import threading
from contextlib import nullcontext
from unittest import mock

import keras
import pytest

import keras_gpubackend
from keras_gpubackend.compiler.planning import retiling
from keras_gpubackend.core import lax
from keras_gpubackend.distribution.partition import BatchShards, partition
from keras_gpubackend.engine import autotuner, trials, tuning_file
from keras_gpubackend.engine.program import Program
from keras_gpubackend.errors import BuildError, DeviceLostError, DeviceWarning
from keras_gpubackend.runtime import host, selection
from keras_gpubackend.runtime.execution.plan_runner import watcher
from tests.distribution.test_partition import ThreadWorld
from tests.support.graphs import random, run, trace
from tests.support.skeletons import imitating

RUN_SECONDS, LONG = 0.1, 800  # So many runs leave time for every trial.


class Script:
    """A kernel is twice as fast as the one that was first timed before it."""

    def __init__(self):
        self.now, self.trials, self.trial_seconds = 0.0, [], 0.5
        self._trial, self._order = trials.trial, {}

    def trial(self, *arguments):
        self.now += self.trial_seconds
        self.trials.append(self.now)
        return self._trial(*arguments)

    def seconds_of(self, loaded, buffers):
        return 0.5 ** self._order.setdefault(loaded.executable.main.steps[0].kernel.name, len(self._order))


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    script, every = Script(), retiling.alternatives
    monkeypatch.delenv("GPUBACKEND_TUNE")
    monkeypatch.setattr(tuning_file, "path", lambda: tmp_path / "cache/tuning.json")
    monkeypatch.setattr(autotuner, "monotonic", lambda: script.now)
    monkeypatch.setattr(autotuner, "budget", autotuner.Budget())
    monkeypatch.setattr(trials, "trial", script.trial)
    monkeypatch.setattr(trials, "seconds_of", script.seconds_of)
    monkeypatch.setattr(retiling, "alternatives", lambda x: dict(itertools.islice(every(x).items(), 2)))
    return script


class Step:
    def __init__(self, script, device=None, function=lambda x, w: lax.tanh(lax.matmul(x, w))):
        self.graph, self.arrays = trace(function, random(24, 40), random(40, 32), tags=["batch"])
        self.script, self.program = script, Program(self.graph, device or imitating("mali-g610"))

    def repeat(self, count=LONG, seconds=RUN_SECONDS):
        """Run it, and return its one result."""
        results = set()
        for _ in range(count):
            results.add(run(self.program, self.arrays)[0].tobytes())
            self.script.now += seconds
        [result] = results
        return result

    def is_tuned(self):
        launched = []
        token = watcher.set(lambda plan, launch: launched.append(launch.kernel) or nullcontext())
        self.repeat(1)
        watcher.reset(token)
        return launched != self.program.executable.kernels()


def spoil_candidates(monkeypatch, spoiled):
    alone = retiling.standalone

    def with_fault(launch, tiling=None):
        executable, *values = alone(launch, tiling)
        if tiling:
            [step] = executable.main.steps
            executable.main.steps = [step._replace(kernel=spoiled(step.kernel))]
        return executable, *values

    monkeypatch.setattr(retiling, "standalone", with_fault)


def edited(old, new):
    def edit(kernel):
        assert old in kernel.source
        name = f"{kernel.name}_{new.encode().hex()[-40:]}"
        source = kernel.source.replace(old, new).replace(kernel.name, name)
        return dataclasses.replace(kernel, name=name, source=source)

    return edit


def test_fit_ends_with_other_kernels_and_the_same_bits(script, monkeypatch):
    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            script.now += 2

    def weights():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(32, "tanh", use_bias=False)])
        model.compile("adam", "mse")
        with selection.use_device(imitating("cpu-8")):
            model.fit(random(240, 40), random(240, 32), 24, epochs=4, callbacks=[Clock()], verbose=0)
        return model.get_weights()[0].tobytes()

    monkeypatch.setattr(autotuner, "SHARE", 1)
    monkeypatch.setenv("GPUBACKEND_TUNE", "0")
    untuned = weights()
    assert not tuning_file.path().exists()
    monkeypatch.setenv("GPUBACKEND_TUNE", "1")
    assert weights() == untuned
    assert any(progress.won for progress in tuning_file.read().kernels.values())


def test_a_later_process_starts_with_the_winner_and_repeats_no_trial(script, monkeypatch):
    first = Step(script)
    expected = first.repeat()
    assert first.is_tuned() and len(script.trials) == 2
    autotuner._unsaved.cache_clear()
    later = Step(script)
    assert later.is_tuned() and later.repeat() == expected and len(script.trials) == 2
    monkeypatch.setenv("GPUBACKEND_CHECK", "reference")  # It checks the kernel that runs.
    assert Step(script).is_tuned()


def test_a_winner_does_not_serve_the_same_matmul_fused_otherwise(script):
    Step(script).repeat()
    assert not Step(script, function=lambda x, w: lax.neg(lax.matmul(x, w))).is_tuned()


def test_trials_keep_within_their_share_at_every_moment(script):
    script.trial_seconds = 1
    Step(script).repeat()
    assert len(script.trials) == 2
    assert all(count <= 0.05 * end for count, end in enumerate(script.trials, 1))


def test_a_trial_that_overruns_is_paid_for_and_a_pause_earns_little(script):
    script.trial_seconds, step = 10, Step(script)
    step.repeat()
    step.repeat(1, seconds=3600)
    step.repeat()
    assert len(script.trials) == 1
    step.repeat(5 * LONG)
    assert len(script.trials) == 2


def test_a_step_that_seldom_repeats_is_left_alone(script):
    Step(script).repeat(10, seconds=1000)
    assert not tuning_file.path().exists()


@pytest.mark.parametrize("setting", ["TUNE=0", "SYNC=1", "CHECK=nan"])
def test_some_settings_turn_it_off(script, monkeypatch, setting):
    monkeypatch.setenv(*f"GPUBACKEND_{setting}".split("="))
    Step(script).repeat()
    assert not tuning_file.path().exists()


def test_a_run_under_the_profiler_is_not_tuned(script):
    step = Step(script)
    assert not any(step.is_tuned() for _ in range(LONG)) and not tuning_file.path().exists()


def test_a_step_that_other_ranks_wait_for_is_not_tuned(script):
    step = Step(script, function=lambda x, w: lax.sum(lax.tanh(lax.matmul(x, w)), 0))
    own, _ = partition(step.graph, BatchShards((12, 12), (0,)), ThreadWorld(0, 1, {}, threading.Condition()))
    step.program, step.arrays[0] = Program(own, step.program.device), step.arrays[0][:12]
    step.repeat()
    assert any(x.recipe for x in step.program.executable.main.launches()) and not tuning_file.path().exists()


@pytest.mark.parametrize(
    "spoiled",
    [
        edited("if (item >= end)", "no C"),
        edited("if (item >= end)", "if (item >= 0)"),
        edited("(float4)(0.0f)", "(float4)(1e-8f)"),
        lambda kernel: dataclasses.replace(kernel, group=2**20, states_group=True),
        lambda kernel: 1 / 0,
    ],
    ids=["does not build", "writes nothing", "rounds otherwise", "is refused", "is not generated"],
)
def test_a_bad_candidate_costs_only_its_time(script, monkeypatch, spoiled):
    spoil_candidates(monkeypatch, spoiled)
    step = Step(script)
    profile = step.program.device.profile
    step.repeat()
    assert not step.is_tuned() and step.program.device.profile == profile
    assert [*tuning_file.read().kernels.values()] == [(2, 0, "")]


def test_no_trial_takes_the_last_of_the_memory(script, monkeypatch):
    step = Step(script)
    step.repeat(5)
    monkeypatch.setattr(host, "spare_bytes", lambda: 20_000)
    allocations = keras_gpubackend.stats()["allocations"]
    step.repeat()
    assert script.trials and not step.is_tuned() and keras_gpubackend.stats()["allocations"] == allocations


def test_trials_count_as_no_launches_and_keep_no_memory(script):
    step = Step(script)
    step.repeat(1)
    before = keras_gpubackend.stats()
    step.repeat()
    after = keras_gpubackend.stats()
    assert script.trials and after["launches"] - before["launches"] == LONG
    assert after["device_bytes"] <= before["device_bytes"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, DeviceLostError])
def test_a_trial_that_ends_the_run_is_not_repeated(script, error):
    step = Step(script)
    expected = step.repeat(1)
    with mock.patch.object(trials, "seconds_of", side_effect=error), pytest.raises(error):
        step.repeat()
    assert [*tuning_file.read().kernels.values()] == [(1, 0, "")]
    assert step.repeat() == expected and len(script.trials) == 2


def test_winners_serve_the_process_if_the_cache_cannot_be_written(script):
    tuning_file.path().parent.write_text("A file is in the folder's place.")
    Step(script).repeat()
    later = Step(script)
    assert later.is_tuned() and later.repeat() and len(script.trials) == 2


def test_a_winner_that_no_longer_builds_gives_way_to_the_default(script):
    expected, later = Step(script).repeat(), Step(script)
    with (
        mock.patch.object(retiling, "retiled", side_effect=BuildError("The driver is new.")),
        pytest.warns(DeviceWarning, match="tuning.json are not used"),
    ):
        assert later.repeat(1) == expected
    assert not later.is_tuned()


def test_threads_that_share_a_step_get_the_same_bits_while_it_is_tuned(script):
    step, results = Step(script), []
    threads = [threading.Thread(target=lambda: results.append(step.repeat())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [step.repeat(1)] * 3 and step.is_tuned()


@pytest.mark.parametrize(
    ("times", "wins"),
    [([0.96] * 7, True), ([0.98] * 7, False), ([0.5, *[1] * 6], False), ([3, 3, 0.5, 0.5], True)],
)
def test_a_candidate_must_win_by_a_margin_twice(script, monkeypatch, times, wins):
    step, times = Step(script), iter(times)
    [launch] = step.program.compile().main.launches()
    (old, *values), (new, *_) = retiling.standalone(launch), retiling.standalone(launch)
    monkeypatch.setattr(trials, "seconds_of", lambda x, _: next(times) if x.executable is new else 1)
    outcome = trials.trial(step.program.device, old, new, *values)
    assert outcome.has_won == wins
