"""Threads, forks and Ctrl-C."""

import gc
import os
import resource
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_gpubackend.errors import DeviceLostError, DeviceWarning
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.opencl import pocl
from keras_gpubackend.target.kernel import Kernel
from tests.support.rig import ADD, FLOAT, Growth, adder, assert_adds, fresh_device, in_own_process, launch


def test_threads_build_launch_and_drop_buffers_at_once():
    gc.collect()  # Or earlier tests' models may be freed meanwhile.
    device, grown = fresh_device(), Growth()

    def work(number):
        for size in (3, 2**15, 500) * 20:
            assert_adds(device, adder(f"add_{'ab'[number % 2]}"), size + number)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert (grown.launches, grown.device_bytes) == (240, 0)
    assert grown.kernels_compiled <= 2


def test_a_device_scope_belongs_to_its_thread_and_nests(device):
    with ThreadPoolExecutor(1) as threads, selection.use_device("reference"):
        assert threads.submit(selection.current_device).result() is device
        with selection.use_device(device.label):
            assert selection.current_device() is device
        assert selection.current_device() is None
    assert selection.current_device() is device


def policies_after_opening():
    before = set(os.listdir("/proc/self/task"))
    is_pocl = selection.open_device("opencl:0").driver.version.startswith(pocl.NAME)
    started = {os.sched_getscheduler(int(task)) for task in set(os.listdir("/proc/self/task")) - before}
    assert (os.SCHED_BATCH in started) == is_pocl
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


@pytest.mark.skipif(sys.platform != "linux", reason="The batch policy is Linux's.")
def test_only_the_workers_of_pocl_get_the_batch_policy():
    in_own_process(policies_after_opening)


DEEP = Kernel(
    "deep",
    """__kernel void deep(int first, int end, __global float *y, __global float *x, float c) {
        volatile float staged[450000];
        for (int i = 0; i < 450000; i++) staged[i] = c;
        y[first + get_global_id(0)] = x[first + get_global_id(0)] + staged[end];
    }""",
    (),
    ADD.parameters,
    group=1,
)


def use_a_deep_stack(is_started):
    if is_started:
        import pyopencl

        pyopencl.get_platforms()[0].get_devices()
        with pytest.warns(DeviceWarning, match="2 MiB of stack.*ulimit"):
            assert selection.open_device("opencl:0").profile.family == "mobile"
    else:
        assert selection.open_device("opencl:0").profile.family == "cpu"
        assert_adds(selection.open_device("opencl:0"), DEEP, size=4)


def under_a_small_limit(is_started):
    resource.setrlimit(resource.RLIMIT_STACK, (2**18, 2**18))  # Only a new process's threads go by it.
    in_own_process(use_a_deep_stack, is_started)


@pytest.mark.parametrize("is_started", [False, True])
def test_pocl_gets_a_large_stack_under_any_limit_or_else_kernels_that_need_none(is_started):
    if not fresh_device().driver.version.startswith(pocl.NAME):
        pytest.skip("Only PoCL runs kernels on threads with the default stack.")
    in_own_process(under_a_small_limit, is_started)


def fork_after(stage):
    warnings.simplefilter("ignore", DeprecationWarning)  # Newer Pythons warn of a fork beside threads.
    uses = [lambda: assert_adds(selection.open_device("opencl:0"))]
    if stage == "listing":
        selection.list_devices()
    if stage == "running":
        device = selection.open_device("opencl:0")
        x, held, done = device.upload(np.ones(4, FLOAT)), threading.Event(), threading.Event()
        uses += [lambda: device.download(x, (4,), FLOAT), device.synchronize, lambda: device.allocate(4)]

        def hold():
            with device.running():
                held.set()
                done.wait()

        threading.Thread(target=hold).start()
        held.wait()
    if not (child := os.fork()):
        signal.alarm(120)
        for use in uses:
            if stage == "importing":
                use()
            else:
                with pytest.raises(DeviceLostError, match=r"forked process.*'spawn'"):
                    use()
        sys.exit()  # With all of Python's clean-up.
    status = os.waitpid(child, 0)[1]
    if stage == "running":
        done.set()
    assert status == 0
    for use in uses:
        use()


@pytest.mark.parametrize("stage", ["importing", "listing", "running"])
def test_a_forked_child_gets_an_error_if_the_driver_had_started_and_the_parent_goes_on(stage):
    in_own_process(fork_after, stage)


def interrupt_again_and_again():
    device, rng = fresh_device(), np.random.default_rng(0)
    assert_adds(device)
    bound = device.prepare(ADD, 2**14, 0, "")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(300):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3))
            while True:  # For ever, if an interrupt is swallowed.
                launch(device, bound, device.upload(np.zeros(2**14, FLOAT)), 1)
        except KeyboardInterrupt:
            pass
        with ThreadPoolExecutor(1) as threads:  # Which would wait for a lock that was left held.
            threads.submit(assert_adds, device, size=2**14).result()


def test_ctrl_c_at_any_moment_arrives_and_leaves_the_device_usable():
    in_own_process(interrupt_again_and_again)


def interrupt_in_finalisers():
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    def collect():
        gc.callbacks.append(lambda phase, _: phase == "stop" and gc.callbacks.pop() and interrupt())
        gc.collect()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    reported = []
    sys.unraisablehook = lambda dropped: reported.append(dropped.exc_type)
    selection.open_device("reference")
    for drop in (
        type("Doomed", (), {"__del__": interrupt}),
        lambda: weakref.finalize(set(), interrupt),
        collect,
    ):
        with pytest.raises(KeyboardInterrupt):
            drop()
            for _ in range(1000):
                threading.Event().wait(0.01)
    type("Faulty", (), {"__del__": lambda _: 1 / 0})()
    assert reported == [ZeroDivisionError]


def test_ctrl_c_inside_a_finaliser_or_a_callback_of_the_collector_still_arrives():
    in_own_process(interrupt_in_finalisers)
