"""`keras.distribution` before any job runs."""

import dataclasses
import os
import sys

import keras
import pytest

from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.src import distribution_lib
from keras_gpubackend.target.profile import DeviceProfile
from tests.support.rig import listed


def test_without_a_launcher_there_is_one_process_and_mpi_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    keras.distribution.initialize()
    assert keras.distribution.DataParallel().num_processes == 1
    with pytest.raises(ValueError, match=r"process 0 of 1.*mpirun"):
        keras.distribution.initialize(num_processes=4)


def test_a_job_without_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(ImportError, match=r"keras-gpubackend\[mpi\]"):
        keras.distribution.initialize()


def test_model_parallel_is_refused_and_not_left_set():
    mesh = keras.distribution.DeviceMesh((1, 1), ["batch", "model"], ["cpu:0"])
    parallel = keras.distribution.ModelParallel(layout_map=keras.distribution.LayoutMap(mesh))
    with pytest.raises(NotImplementedError, match=r"no ModelParallel.*DataParallel"):
        keras.distribution.set_distribution(parallel)
    assert keras.distribution.distribution() is None


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", ["cuda:0", "cuda:1", "opencl:3", "cuda:0"]),
        ("cuda", ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]),
        ("opencl:2", ["opencl:2"] * 4),
        ("reference", ["reference"] * 4),
    ],
)
def test_the_ranks_on_a_machine_take_its_gpus_in_turn_and_none_twice(setting, expected, monkeypatch):
    def discover(api):
        names = ["Tesla K80"] * 2 + ["CPU", "Radeon"] * (api == "opencl")
        card = dataclasses.replace(limits.published("tesla-k80"), api=api)
        profiles = [card if n == "Tesla K80" else DeviceProfile(n) for n in names]
        drivers = [listed(profile, is_gpu=profile.name != "CPU") for profile in profiles]
        return [selection.Found(f"{api}:{index}", driver) for index, driver in enumerate(drivers)], ""

    monkeypatch.setattr(selection, "discover", discover)
    for local_rank, label in enumerate(expected):
        monkeypatch.setenv("GPUBACKEND_DEVICE", setting)
        distribution_lib._take_device(local_rank)
        assert os.environ["GPUBACKEND_DEVICE"] == label
