"""What a program that runs for long meets: signal handlers, ignored children, and caches that go away."""

import functools
import os
import shutil
import signal
import subprocess
import threading
import types

import numpy as np
import pytest

from keras_gpubackend import process
from keras_gpubackend.errors import BuildError
from tests.support.rig import FLOAT, adder, assert_adds, fresh_device, in_own_process, launch, small_model


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def test_a_handler_that_interrupts_a_trace_or_a_launch_finds_a_whole_step(kernel_device, handle, monkeypatch):
    def interrupted(function):
        return lambda *args, **options: signal.raise_signal(signal.SIGUSR1) or function(*args, **options)

    (model, x, y), seen = small_model(), []

    def handler(*_):
        monkeypatch.undo()
        seen.append([*model.get_weights(), model.predict_on_batch(x)])

    handle(handler)
    for owner, name in [(model.optimizer, "apply"), (kernel_device, "allocate_again")]:
        monkeypatch.setattr(owner, name, interrupted(getattr(owner, name)))
        model.train_on_batch(x, y)
        np.testing.assert_equal(seen.pop(), [*model.get_weights(), model.predict_on_batch(x)])
    assert signal.getsignal(signal.SIGUSR1) is handler and not seen


def test_a_handler_that_is_overdue_can_end_a_step_that_is_blocked(handle, monkeypatch):
    def stop(*_):
        raise TimeoutError

    handle(stop)
    monkeypatch.setattr(process, "MAX_DELAY_SECONDS", 0.01)
    gave_up = threading.Event()
    (timer := threading.Timer(60, gave_up.set)).start()
    with pytest.raises(TimeoutError), process.deferring_handlers():
        signal.raise_signal(signal.SIGUSR1)
        gave_up.wait()
    timer.cancel()
    assert not gave_up.is_set()
    assert signal.getsignal(signal.SIGUSR1) is stop


def build_in_a_server(folder):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # With a `preexec_fn`, Popen runs the hooks of a fork, as gevent's does.
    subprocess.Popen.__init__ = functools.partialmethod(subprocess.Popen.__init__, preexec_fn=int)
    os.chdir(folder)
    device = fresh_device()
    assert_adds(device, adder("add_a"))
    bound = device.prepare(adder("add_b"), 70_000, 0, "")  # PoCL links it again for so many items.
    os.chdir("/")
    shutil.rmtree(f"{folder}/cache")
    y = launch(device, bound, device.upload(np.ones(70_000, FLOAT)), 2)
    assert (device.download(y, (70_000,), FLOAT) == 3).all()
    shutil.rmtree(f"{folder}/cache", ignore_errors=True)
    assert_adds(device, adder("add_c"))
    usage, shutil.disk_usage = shutil.disk_usage, lambda _: types.SimpleNamespace(free=0)
    with pytest.raises(BuildError, match="is full"):
        assert_adds(device, adder("add_d"))
    shutil.disk_usage = usage
    assert_adds(device, adder("add_d"))
    assert sorted(os.listdir(f"{folder}/cache")) == ["keras-gpubackend", "pocl"]


def test_a_server_builds_kernels_though_its_relative_cache_is_deleted_or_fills_up(tmp_path):
    in_own_process(build_in_a_server, str(tmp_path), XDG_CACHE_HOME="cache", POCL_CACHE_DIR="cache/pocl")
