"""A device is measured once, safely, and with no effect on a result."""

import dataclasses

import numpy as np
import pytest

from keras_gpubackend.engine import measure
from keras_gpubackend.engine.program import Program
from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.ir import Graph, Value, apply
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.target.kernel import MAX_INDEX
from keras_gpubackend.target.profile import Rates
from tests.standin.harness import on_standin
from tests.support.rig import FLOAT, Growth, fresh_device, reopen


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Return a function that opens a device with a watchdog, as a new process would."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(measure, "LAUNCH_SECONDS", 1e-4)

    def open_gpu(key="mali-t628"):
        device = fresh_device()
        device.driver.profile = device.profile = limits.imitate(device.profile, key)
        device.driver.has_watchdog = True
        device.profile = dataclasses.replace(device.profile, max_buffer_bytes=2**16)  # A quick sweep.
        return device

    return open_gpu


@pytest.mark.parametrize("key", ["mali-t628", "videocore-iv", "rx-7900xtx"])
def test_a_gpu_is_measured_once_and_gets_its_memory_back(gpu, key):
    measure.add_rates_to_profile(first := gpu(key))
    assert first.profile.measured != first.profile.peak and first.pool.held_bytes == 0
    assert min(dataclasses.astuple(first.profile.measured)[:3]) > 0
    grown = Growth()
    measure.add_rates_to_profile(later := gpu(key))
    assert (later.profile.measured, grown.launches) == (first.profile.measured, 0)
    assert measure.rates(later, again=True) == measure.rates(first) != first.profile.measured


def test_a_device_without_a_watchdog_is_not_measured_unasked():
    device, grown = reopen("mali-t628"), Growth()
    device.driver.has_watchdog = False
    measure.add_rates_to_profile(device)
    assert (device.profile.measured, grown.launches) == (None, 0)


def test_a_gpu_with_no_room_to_be_measured_goes_by_its_theoretical_rates(gpu, monkeypatch):
    def refuse(nbytes):
        raise OutOfMemoryError

    monkeypatch.setattr(device := gpu(), "allocate", refuse)
    measure.add_rates_to_profile(device)
    assert device.profile.rates == device.profile.peak
    assert measure.rates(gpu()) != device.profile.peak  # They were not stored as measured.


@pytest.mark.parametrize("rate", [1e5, 1e8, 1e10, 1e11])  # From a VideoCore's sums to an H100's memory.
@pytest.mark.parametrize("hiccup", range(6))
def test_a_launch_grows_until_it_shows_the_rate_and_never_nears_a_watchdog(rate, hiccup):
    sizes = []

    def seconds(items):
        sizes.append(items)
        return 3e-4 + items / rate + (len(sizes) == hiccup + 1) * 0.5

    assert measure._items_per_second(seconds, 1) == pytest.approx(rate, 0.06)
    assert max(sizes) <= min(MAX_INDEX, 0.02 * rate) and sum(sizes) / rate < 0.1


@pytest.mark.parametrize("key", ["mali-g610", "rx-7900xtx"])
def test_no_measurement_changes_a_bit(key):
    rng, results, launches = np.random.default_rng(0), [], []
    arrays = [rng.standard_normal(shape, FLOAT) for shape in ((530, 700), (700, 250))]
    inputs = [Value(array.shape, "float32") for array in arrays]
    graph = Graph(inputs, [apply("matmul", *inputs)])
    for measured in (Rates(1e14, 1e12, 1e-6), Rates(1e8, 1e9, 1e-3)):
        device = reopen(key)
        device.profile = dataclasses.replace(device.profile, measured=measured)
        program, buffers = Program(graph, device), list(map(device.upload, arrays))
        program.run(buffers)
        grown = Growth()
        results.append(device.download(*program.run(buffers), (530, 250), FLOAT).tobytes())
        launches.append(grown.launches)
    assert results[0] == results[1] and launches[0] < launches[1]


@on_standin()
def test_a_cuda_card_is_measured_by_the_same_kernels():
    assert min(dataclasses.astuple(measure.rates(selection.current_device(), again=True))[:3]) > 0
