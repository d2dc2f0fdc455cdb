"""Real MPI jobs, against the same scenarios in one process."""

import functools
import pickle
import sys

import keras
import numpy as np
import pytest

from keras_gpubackend.runtime import selection
from tests.distribution import scenarios
from tests.distribution.jobs import SIDE_BY_SIDE, launch, need_mpi, script, two_machines
from tests.support import ROOT

AS_ONE_PROCESS = (
    "training",
    "inference",
    "masked_sequences",
    "data_sets",
    "own_rows",
    "custom_step",
    "eager",
    "stopping",
)


def alone(name, folder=None):
    with selection.use_device("reference"):
        return getattr(scenarios, name)(0, 1, folder)


def results_of(done, folder, size):
    assert done.returncode == 0, done.stdout + done.stderr
    return [pickle.loads((folder / f"results_{rank}").read_bytes()) for rank in range(size)]


def assert_close(actual, expected, tolerance=1e-4, label=""):
    compare = functools.partial(
        np.testing.assert_allclose, rtol=0, atol=tolerance, equal_nan=False, err_msg=label
    )
    for got, wanted in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert np.shape(got) == np.shape(wanted), label
        compare(got, wanted)


@pytest.fixture(autouse=True)
def _with_mpi(monkeypatch):
    need_mpi()
    monkeypatch.delenv("GPUBACKEND_STRICT", raising=False)


@pytest.mark.parametrize(
    ("size", "names"),
    [
        pytest.param(2, ("training", "own_rows"), id="2"),
        pytest.param(3, AS_ONE_PROCESS, id="3"),
    ],
)
def test_ranks_compute_only_their_shard_and_match_a_single_process(size, names, tmp_path):
    """One job runs all of it, because starting one costs more than the scenarios do."""
    others = "work", "dropout", "writing", "other_thread"
    done = launch(*SIDE_BY_SIDE, "-n", size, *script(tmp_path, *names, *others))
    ranks = results_of(done, tmp_path, size)

    for name in names:
        expected = alone(name)
        for results in ranks:
            assert_close(results[name], expected, label=name)
            assert_close(results[name], ranks[0][name], tolerance=0, label=name)

    images, sequences, one_row = alone("work")
    assert min(images, sequences, one_row) > 0
    for rank, results in enumerate(ranks):
        assert results["work"] == [images / size, sequences / size, 0 if rank else one_row]
        assert len({row.tobytes() for row in results["dropout"]}) == size
        assert_close(*results["writing"], tolerance=0)
        assert "Only the main thread" in results["other_thread"][0]
    assert {path.name for path in tmp_path.glob("*.*")} == {"0.keras", "0.csv"}
    assert done.stdout.count("loss:") == 1


def test_ranks_on_a_device_and_on_the_reference_end_with_one_set_of_weights(kernel_device, tmp_path):
    program = script(tmp_path, "training")
    on_device = "env", f"GPUBACKEND_DEVICE={kernel_device.label}", "GPUBACKEND_STRICT=1"
    done = launch(*SIDE_BY_SIDE, "-n", 1, *program, ":", "-n", 1, *on_device, *program)
    first, second = results_of(done, tmp_path, 2)
    assert_close(second["training"], alone("training"))
    assert_close(first, second, tolerance=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [2, 3])
def test_every_scenario_matches_a_single_process_on_a_device(kernel_device, size, tmp_path):
    done = launch(*SIDE_BY_SIDE, "-n", size, *script(tmp_path, *AS_ONE_PROCESS), device=kernel_device.label)
    for results in results_of(done, tmp_path, size):
        for name in AS_ONE_PROCESS:
            assert_close(results[name], alone(name), label=name)


def test_two_machines_train_over_tcp_and_resume_after_a_rank_is_killed(tmp_path):
    with two_machines(tmp_path) as machines:
        killed = launch(*machines.mpirun, *script(tmp_path, "killed"))
        assert killed.returncode != 0
        assert "signal 9" in killed.stdout + killed.stderr
        before = machines.packets_sent()
        done = launch(*machines.mpirun, *script(tmp_path, "unbroken", "training", "work"))
        ranks = results_of(done, tmp_path, 2)
        assert machines.packets_sent() - before > 100

    unbroken = alone("unbroken", tmp_path / "alone")
    later_epochs = {name: values[1:] for name, values in unbroken["history"].items()}
    for results in ranks:
        assert_close(results["training"], alone("training"))
        assert_close(results["unbroken"], {"history": later_epochs, "weights": unbroken["weights"]})
        assert 2 * results["work"][0] == alone("work")[0]


@pytest.mark.parametrize(
    ("scenario", "messages"),
    [
        ("raising", ["Rank 1 of 2", "FileNotFoundError", "labels.csv"]),
        ("leaving", ["Rank 1 ended its program, while rank 0 was waiting"]),
        pytest.param(
            "straying", ["out of step", "rank 1 is at Sequential.predict_step"], marks=pytest.mark.exhaustive
        ),
        pytest.param("recovering", ["Rank 1 failed in a step", "no room"], marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_its_message(scenario, messages, tmp_path):
    done = launch(*SIDE_BY_SIDE, "-n", 2, *script(tmp_path, scenario))
    assert done.returncode != 0
    assert [message for message in messages if message not in done.stderr] == [], done.stderr


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param([], id="alone", marks=pytest.mark.exhaustive),
        pytest.param([*SIDE_BY_SIDE, "-n", 2], id="mpirun"),
    ],
)
def test_the_example_learns_with_and_without_a_launcher(launcher, tmp_path):
    example = ROOT / "examples" / "distributed.py"
    done = launch(*launcher, sys.executable, example, "--rows=640", "--epochs=2", f"--folder={tmp_path}")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Test accuracy") == 1
    assert float(done.stdout.split()[-1]) > 0.8
    assert (tmp_path / "model.keras").exists()
