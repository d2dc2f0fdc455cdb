import dataclasses
import math

import numpy as np
import pytest

from keras_gpubackend.errors import DeviceError, ProfileChanged
from keras_gpubackend.runtime import limits, timeline
from keras_gpubackend.runtime.launch.gate import charged_work, count_chunks, watchdog_work
from keras_gpubackend.target.executable import Launch
from keras_gpubackend.target.kernel import Kernel
from keras_gpubackend.target.profile import Rates
from tests.support.rig import ADD, FLOAT, Growth, adder, assert_adds, fresh_device, launch

GROUP_SIZE = Kernel(
    "group_size",
    """__kernel void group_size(int first, int end, __global float *y, __global const float *x, float c) {
        int i = first + get_global_id(0);
        if (i < end) y[i] = get_local_size(0);
    }""",
    (),
    ADD.parameters,
    group=64,
)


def test_an_empty_range_is_not_launched():
    grown = Growth()
    assert_adds(fresh_device(), size=0)
    assert (grown.launches, grown.syncs) == (0, 0)


def test_a_group_is_shrunk_to_the_profile_even_where_that_is_no_power_of_two():
    device = fresh_device(max_group=12)
    y = launch(device, device.prepare(GROUP_SIZE, 29, 29, ""), device.allocate(4), 0)
    assert device.download(y, (29,), FLOAT).tolist() == [12] * 29


def test_a_cooperative_kernel_is_never_shrunk():
    with pytest.raises(ProfileChanged):
        fresh_device(max_group=12).prepare(adder(group=16, cooperative=True), 32, 32, "")


@pytest.mark.parametrize(("api", "after"), [("opencl", ("mobile", 4, 0)), ("cuda", ("desktop", 1, 2**15))])
def test_only_opencl_turns_to_the_mobile_kernels_when_groups_get_small(api, after):
    device = fresh_device(api=api, family="desktop", vector_width=1, local_bytes=2**15, max_group=32)
    with pytest.raises(ProfileChanged):
        device.prepare(adder(group=64, cooperative=True), 64, 64, "")
    assert (device.profile.family, device.profile.vector_width, device.profile.local_bytes) == after


@pytest.mark.parametrize(
    ("limits", "kernel", "items", "message"),
    [
        ({"argument_bytes": 27, "pointer_bytes": 8}, ADD, 1, "28 bytes of arguments.*allows 27"),
        ({"max_arguments": 4}, ADD, 1, "5 arguments.*allows 4"),
        ({"local_bytes": 512}, adder(local_bytes=513), 1, "513 bytes of local memory.*allows 512"),
        ({}, ADD, 2**31, "2147483648 work-items"),
        ({}, ADD, -1, "-1 work-items"),
        ({}, adder(group=4, cooperative=True), 6, "whole work-groups of 4"),
    ],
)
def test_a_launch_beyond_a_limit_never_reaches_the_driver(limits, kernel, items, message):
    with pytest.raises(DeviceError, match=f"from dense.*{message}"):
        fresh_device(**limits).prepare(kernel, items, 1, "dense")


def test_a_pointer_counts_at_the_width_of_the_device():
    assert_adds(fresh_device(argument_bytes=20, pointer_bytes=4))


def test_a_long_launch_is_split_for_a_watchdog_each_time_it_runs():
    device = fresh_device(family="mobile")
    bound = device.prepare(adder(group=8), 1001, 7 * watchdog_work(device.profile), "")
    x = np.arange(1001, dtype=FLOAT)
    for c in (1, 2):
        grown = Growth()
        y = launch(device, bound, device.upload(x), c)
        np.testing.assert_array_equal(device.download(y, x.shape, FLOAT), x + c)
        assert grown.launches == 7


@pytest.mark.parametrize(
    ("known", "parts"),
    [
        ({}, 40),
        ({"watchdog_seconds": 5}, 4),
        ({"peak": Rates(flops=1e11)}, 20),
        ({"peak": Rates(flops=1e11), "measured": Rates(flops=2.5e10)}, 80),
    ],
)
def test_the_parts_follow_the_drivers_limit_and_the_best_known_rate_as_planned(known, parts):
    device, grown, work = fresh_device(family="mobile", compute_units=1, **known), Growth(), 10**10
    launch(device, device.prepare(adder(group=8), 20480, work, ""), device.allocate(4 * 20480), 1)
    assert grown.launches == count_chunks(8, 20480, work, device.profile) == parts


# The card has 48 units, and a wave is four groups of 256 on each.
@pytest.mark.parametrize(("timely", "parts"), [(1000, 1), (999, 2), (500, 3), (191, 7), (100, 11), (5, 21)])
def test_a_launch_is_split_at_whole_waves_or_else_at_as_many_groups_for_each_unit(timely, parts):
    card = limits.published("rx-7900xtx")
    assert count_chunks(256, 256_000, 1000 * watchdog_work(card) // timely, card) == parts


def test_memory_traffic_counts_against_the_watchdog():
    card = limits.published("rx-7900xtx")

    def parts(seconds):
        copy = Launch(ADD, (), 2**30, 2**30, "", int(seconds * card.peak.bandwidth))
        return count_chunks(256, copy.items, charged_work(copy, card), card)

    assert (parts(0.09), parts(0.25)) == (1, 3)


@pytest.mark.parametrize(("key", "is_cut"), [("jetson-nano", True), ("rtx-4060", True), ("h100", False)])
def test_only_a_cuda_card_with_a_display_has_a_watchdog(key, is_cut):
    assert (count_chunks(256, 2**24, 10**14, limits.published(key)) > 1) == is_cut


@pytest.mark.parametrize(
    ("name", "version", "generation", "seconds"),
    [
        ("Mali-T860", "OpenCL 1.2 v1.r13p0-00rel0", "midgard", 0.5),
        ("Mali-G71", "OpenCL 2.0 v1.r9p0-01rel0", "bifrost", 5),
        ("Mali-G52 (Panfrost)", "OpenCL 3.0", "bifrost", 0.5),
        ("Mali-G57 (Panfrost)", "OpenCL 3.0", "valhall", 0.5),
        ("Mali-G710 (Panfrost)", "OpenCL 3.0", "valhall", 5),
        ("Mali-LODX r0p0", "OpenCL 2.1 v1.g6p0-01eac0", "valhall", 5),
        ("QUALCOMM Adreno(TM)", "OpenCL 2.0", "", 0.5),
    ],
)
def test_a_malis_model_and_driver_give_its_generation_and_its_watchdog(name, version, generation, seconds):
    profile = limits.profile_of({"name": name, "version": version})
    assert (profile.generation, profile.watchdog_seconds) == (generation, seconds)


def test_a_grid_beyond_the_limit_of_the_driver_is_split():
    device, grown = fresh_device(), Growth()
    device.driver.max_groups = 30
    assert_adds(device, size=100)
    assert grown.launches == 4


@pytest.mark.parametrize("c", [0.1, -math.inf, math.nan, 1e39, True, np.float16(3), 7])
def test_any_number_can_be_a_float_argument(c):
    device = fresh_device()
    y = launch(device, device.prepare(ADD, 1, 1, ""), device.upload(np.zeros(1, FLOAT)), c)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(device.download(y, (), FLOAT), np.float32(c))


@pytest.mark.parametrize("launches_in_a_run", [1, 5000])
def test_the_queue_is_bounded(launches_in_a_run):
    device, most = fresh_device(), 0
    bound, x = device.prepare(ADD, 1, 1, ""), device.upload(np.zeros(1, FLOAT))
    device.synchronize()
    for _ in range(5000 // launches_in_a_run):
        with device.running():
            for _ in range(launches_in_a_run):
                x = launch(device, bound, x, 1)
                most = max(most, device.timeline.clock - device.timeline.done)
    assert most <= (timeline.BATCHES_IN_FLIGHT + 1) * min(launches_in_a_run, timeline.BATCH_COMMANDS)
    assert device.download(x, (), FLOAT) == 5000


def test_only_a_wait_for_a_launch_counts_as_a_sync():
    device, grown = fresh_device(), Growth()
    x = device.upload(np.zeros(1, FLOAT))
    device.download(x, (), FLOAT)
    device.synchronize()
    assert grown.syncs == 0
    y = launch(device, device.prepare(ADD, 1, 1, ""), x, 1)
    device.upload(np.zeros(2**16, FLOAT))
    assert grown.syncs == 0
    for buffer in (y, x, y):
        device.download(buffer, (), FLOAT)
    device.synchronize()
    assert grown.syncs == 1


def test_sync_mode_waits_after_each_launch(monkeypatch):
    monkeypatch.setenv("GPUBACKEND_SYNC", "1")
    device, grown = fresh_device(), Growth()
    bound, x = device.prepare(ADD, 1, 1, ""), device.allocate(4)
    with device.running():
        for count in (1, 2, 3):
            launch(device, bound, x, 1)
            assert grown.syncs == count


def test_text_that_is_no_identifier_cannot_name_a_kernel():
    with pytest.raises(ValueError, match="C identifier"):
        fresh_device().build([dataclasses.replace(ADD, name="../my layer")])


def with_array(declaration, group):
    return dataclasses.replace(
        GROUP_SIZE, source=GROUP_SIZE.source.replace("{", "{" + declaration), group=group
    )


def test_a_group_shrinks_until_its_private_arrays_fit_the_stack_and_one_item_must():
    device = fresh_device()
    device.driver.stack_bytes = 2**23
    assert device.prepare(with_array("float4 a[1 << 15], b[2][16384];", 64), 64, 64, "").group == 4
    with pytest.raises(DeviceError, match="needs 12,000,000 bytes of private memory"):
        device.prepare(with_array("\n#define N 1000\nuint a[3000 * N];", 1), 1, 1, "")
