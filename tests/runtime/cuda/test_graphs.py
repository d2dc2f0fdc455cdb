"""Replayed steps on the stand-in: as graphs through cuda-bindings, and as direct calls through PyCUDA."""

import ctypes
import os
import threading

import numpy as np
import pytest

from keras_gpubackend.errors import DeviceLostError, DeviceWarning
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.execution import replay
from keras_gpubackend.runtime.launch.sequence import in_sequences
from tests.standin.harness import kernels_run, on_each_binding, on_standin, pooled_device
from tests.support.replay import (
    Chain,
    addresses_in_fit,
    assert_control_flow_is_replayed_right,
    assert_fit_has_two_sets_of_addresses,
)
from tests.support.rig import FLOAT, Growth
from tests.support.skeletons import trusted

REPLAYED = replay.RUNS_BEFORE_REPLAY + 2
BUILD = "cuGraphCreate", "cuGraphAddKernelNode", "cuGraphInstantiateWithFlags"
UPDATE = "cuGraphExecKernelNodeSetParams"


def calls(name):
    return ctypes.CDLL("libcuda.so.1").standin_calls(name.encode())


def spent(action):
    """Return the driver's launches and calls on graphs that `action` makes."""
    before = {name: calls(name) for name in (*BUILD, UPDATE, "cuGraphLaunch", "cuLaunchKernel")}
    action()
    return {name: calls(name) - count for name, count in before.items() if calls(name) > count}


@on_standin()
def test_fit_launches_two_graphs_in_turn_with_the_results_of_direct_launches():
    device = pooled_device()
    weights = assert_fit_has_two_sets_of_addresses(device)
    assert (calls("cuGraphCreate"), calls("cuGraphLaunch"), calls(UPDATE)) == (3 * 2, 3 * 22, 0)
    replay.RUNS_BEFORE_REPLAY = 100
    np.testing.assert_equal(addresses_in_fit(device, verbose=0)[1], weights)


@on_each_binding()
def test_a_replayed_step_is_one_graph_where_there_are_graphs_and_its_kernels_are_counted():
    device, grown = pooled_device(), Growth()
    chain = Chain(device, 300).step(REPLAYED)
    expected = {"cuGraphLaunch": 5} if device.driver.has_graphs else {"cuLaunchKernel": 5 * 301}
    assert spent(lambda: chain.step(5)) == expected
    chain.check()
    assert grown.launches == kernels_run() == (REPLAYED + 5) * 301
    assert device.driver.has_graphs == (os.environ["STANDIN_BINDING"] == "nvidia")
    assert_control_flow_is_replayed_right(pooled_device())
    assert_control_flow_is_replayed_right(trusted(selection.current_device()))


@on_standin()
def test_only_the_nodes_whose_memory_has_moved_are_updated_and_graphs_are_few_and_destroyed():
    device = pooled_device()
    chain = Chain(device, 7, size=256).step(REPLAYED)
    held, expected = chain.state, chain.expected
    assert spent(lambda: chain.step(8)) == {"cuGraphLaunch": 8, UPDATE: 2}  # Its writer, and its reader.
    np.testing.assert_array_equal(device.download(held, (256,), FLOAT), expected)
    scratch = device.scratch([4096, 4096])
    assert spent(lambda: chain.step(8)) == {"cuGraphLaunch": 8, UPDATE: 2 * 8}
    chain.check()
    del scratch

    replay.MAX_PLANS = 2
    chains = [Chain(device).step(REPLAYED) for _ in range(5)]  # Each drops graphs that have yet to run.
    assert calls("cuGraphCreate") == 12
    assert calls("cuGraphDestroy") == calls("cuGraphExecDestroy") == 8
    for each in (chain, *chains):
        each.step().check()


@on_standin()
def test_a_graph_that_fails_at_any_point_gives_way_to_direct_launches_with_one_warning():
    with pytest.warns(DeviceWarning, match="launched one by one") as caught:
        for failing in (*BUILD, "cuGraphLaunch", UPDATE):
            os.environ["STANDIN_FAILING"], grown = failing, Growth()
            chain = Chain(trusted(selection.current_device())).step(REPLAYED + 2)
            assert spent(chain.step) == {"cuLaunchKernel": 7}
            assert grown.launches == 7 * (REPLAYED + 3)
            chain.check()
    assert len(caught) == 1


@on_standin()
def test_another_thread_downloads_while_graphs_are_built_and_run():
    device, failures, is_over = pooled_device(), [], threading.Event()
    threading.excepthook = failures.append
    x = device.upload(np.ones(4, FLOAT))

    def meddle():
        while not is_over.is_set():
            assert device.download(x, (4,), FLOAT).sum() == 4  # This takes no lock.

    (thread := threading.Thread(target=meddle)).start()
    try:
        for _ in range(3):
            Chain(device, 41).step(REPLAYED + 1).check()
    finally:
        is_over.set()
    thread.join()
    assert not failures and calls("cuGraphLaunch") == 9


@on_standin(STANDIN_CARDS="8.7")
def test_under_a_watchdog_a_graph_holds_no_more_work_than_a_flush_and_a_fault_names_its_kernels():
    chain = Chain(device := pooled_device()).step()
    launch = next(chain.program.executable.main.launches())
    limit = device.prepare(launch.kernel, 1, 1, "").work_limit
    small, large = (device.upload(np.zeros(size, FLOAT)) for size in (1, 1024))

    def sequences(buffer, count):
        bound_kernels = [
            device.prepare(launch.kernel, launch.items, limit * 3 // 10, "lstm") for _ in range(count)
        ]
        for bound in bound_kernels:
            for position, (kind, x) in enumerate(zip(launch.kernel.parameters, launch.arguments)):
                bound.set(position, buffer if kind == "buffer" else x or 0)
        with device.running():
            for each in in_sequences(bound_kernels, device.queue):
                each.launch()

    assert spent(lambda: sequences(large, 9))["cuGraphLaunch"] == 3
    device.synchronize()
    small.handle += small.nbytes - 4
    sequences(small, 2)
    with pytest.raises(DeviceLostError, match=rf"illegal memory.*{launch.kernel.name} \(from lstm\)"):
        sequences(large, 2)
        device.synchronize()
