import contextlib
import os

import pytest

from tests.support.libraries import need

os.environ.update(KERAS_BACKEND="gpubackend", _GPUBACKEND_VERIFY="1", GPUBACKEND_TUNE="0")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or ONNX Runtime reports its use over the network.

import keras_gpubackend  # noqa: F401 - It must come before Keras.
from keras_gpubackend.runtime import selection, settings
from keras_gpubackend.runtime.opencl import builders
from tests.support import promises, skeletons

pytest_plugins = ["tests.support.oclgrind"]
builders.IDLE_SECONDS = 3600  # A later test will build again.


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked exhaustive")
    parser.addoption("--like", help="run the `device` tests on OpenCL as this profile, or as cpu-WIDTH")
    parser.addoption("--promises", action="store_true", help="have their kernels assert each promise")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", device_names(), indirect=True)


def device_names():
    """Return the device that GPUBACKEND_DEVICE names, or else all that are present."""
    if settings.device():
        return [settings.device()]
    return [found.label for found in selection.list_devices()] or ["opencl:0"]  # Which fails, saying why.


@pytest.fixture
def device(request, monkeypatch):
    """Run the test on each device, in strict mode. The threads and processes that it starts follow."""
    monkeypatch.setenv("GPUBACKEND_DEVICE", request.param)
    monkeypatch.setenv("GPUBACKEND_STRICT", "1")
    like = request.config.getoption("--like")
    with selection.use_device(skeletons.imitating(like)) if like else contextlib.nullcontext():
        device, parameters = selection.current_device(), request.node.callspec.params
        if device and (dtype := str(parameters.get("dtype"))) in device.profile.missing_types:
            pytest.skip(f"{device} has no {dtype}.")
        asserts = request.config.getoption("--promises")
        with promises.asserting() if asserts else contextlib.nullcontext([]) as broken:
            yield device and skeletons.trusted(device)
    assert not broken, f"Kernels broke their promises: {broken}"


@pytest.fixture
def kernel_device(device):
    """`device`, for a test that counts kernels, launches or memory."""
    if device is None:
        pytest.skip("The reference device has no kernels.")
    return device


@pytest.fixture
def on_reference(request, monkeypatch):
    """Run a test that asks for no `device` on the reference, where it has no kernels to wait for."""
    if "device" not in request.fixturenames:
        monkeypatch.setenv("GPUBACKEND_DEVICE", "reference")
        monkeypatch.delenv("GPUBACKEND_STRICT", raising=False)


@pytest.fixture
def with_hub():
    need("keras_hub")
