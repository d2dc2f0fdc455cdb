"""A driver that fails as a board's does, through a real OpenCL layer. Each scenario has a process."""

import gc
import warnings

import numpy as np
import pytest

from keras_gpubackend.errors import (
    BuildError,
    DeviceError,
    DeviceLostError,
    DeviceWarning,
    OutOfMemoryError,
    ProfileChanged,
)
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.launch.gate import watchdog_work
from tests.support.rig import (
    ADD,
    FLOAT,
    Growth,
    Layer,
    adder,
    assert_adds,
    fresh_device,
    launch,
    reopen,
    small_model,
    trained_weights,
)

LOCAL_MEM_SIZE, PLATFORM = 0x1023, 0x1031  # Only pyopencl asks for the second.
FAILS, ZEROS, ONES = 0, 256, 511  # For `bad_query_fill`.
KEPT_UNTIL_EXIT = []


def break_each_query(fills, profile):
    layer, expected = Layer(), trained_weights(None)
    np.testing.assert_allclose(trained_weights(reopen(profile)), expected, atol=1e-5)
    queries = layer.queries_made()
    assert LOCAL_MEM_SIZE in queries and len(queries) > 10
    for query in sorted(queries, key=lambda query: query != LOCAL_MEM_SIZE):
        for fill in (FAILS,) if query == PLATFORM else fills:  # A garbled handle is beyond saving.
            layer.bad_query, layer.bad_query_fill = query, fill
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                launches = Growth()
                weights = trained_weights(reopen(profile))
            np.testing.assert_allclose(weights, expected, atol=1e-5, err_msg=hex(query))
            assert launches.launches > 3
            told = [str(warning.message) for warning in caught if warning.category is DeviceWarning]
            assert len(told) == (query != PLATFORM) if fill == FAILS else len(told) <= 1, (hex(query), told)
            assert query != LOCAL_MEM_SIZE or "CL_DEVICE_LOCAL_MEM_SIZE" in told[0]


def test_a_model_trains_right_whichever_device_query_fails_or_is_absurd(under_layer):
    under_layer(break_each_query, (FAILS, ZEROS, ONES), "")


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", ["mali-t628", "intel-hd630"])
def test_so_it_does_with_the_kernels_of_a_gpu(under_layer, profile):
    under_layer(break_each_query, (FAILS,), profile)


def refuse_launches():
    layer, wide = Layer(), adder(group=192)
    for layer.refusal in (-5, -54):
        layer.refusals, layer.launch_group_limit, device = 0, 40, reopen()
        assert_adds(device, wide, 1000)
        refusals = layer.refusals
        assert_adds(device, wide, 77)
        assert layer.refusals == refusals > 0 and layer.largest_group == 32

    layer.refusals, layer.kernel_group_limit = 0, 32
    assert_adds(reopen(), wide)
    assert layer.refusals == 0
    layer.kernel_group_limit = 0

    device = reopen("intel-hd630")
    with pytest.raises(ProfileChanged):
        assert_adds(device, adder(group=256, cooperative=True), 512)
    assert (device.profile.max_group, device.profile.family) == (128, "desktop")

    layer.launch_group_limit = -1
    with pytest.raises(DeviceError, match=r"refused to launch kernel add_test \(from dense_3\)"):
        assert_adds(device, origin="dense_3")
    layer.launch_group_limit = 0
    assert_adds(device)


def test_a_refused_launch_is_retried_smaller_and_the_size_remembered(under_layer):
    under_layer(refuse_launches)


def train_with_small_groups(profile, how, limit):
    layer, expected = Layer(), trained_weights(None)
    setattr(layer, how, limit)
    device = reopen(profile)
    assert device.profile.max_group > limit
    np.testing.assert_allclose(trained_weights(device), expected, atol=1e-5)
    assert 1 < layer.largest_group <= limit
    assert bool(layer.refusals) == (how == "launch_group_limit")


@pytest.mark.parametrize(
    "case",
    [
        ("intel-hd630", "launch_group_limit", 16),
        pytest.param(("intel-hd630", "kernel_group_limit", 96), marks=pytest.mark.exhaustive),
        pytest.param(("intel-hd630", "kernel_group_limit", 12), marks=pytest.mark.exhaustive),
        pytest.param(("mali-t628", "launch_group_limit", 8), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_model_trains_right_on_a_device_that_takes_smaller_groups_than_it_says(under_layer, case):
    under_layer(train_with_small_groups, *case)


def run_out_of_memory():
    layer, device = Layer(), selection.current_device()
    device.allocate(2**20)
    layer.buffer_limit = 1
    kept = device.allocate(2**10)
    assert layer.buffers == 1  # The idle megabyte was given back for the second attempt.

    with pytest.raises(
        OutOfMemoryError, match=r"Wanted: 5000 bytes\. Free: .* 1024 bytes in use.*batch size"
    ):
        device.upload(np.zeros(5000, "uint8"))
    layer.buffer_limit = 0
    del kept

    model, x, y = small_model()
    model.train_on_batch(x, y)
    weights, counted = model.get_weights(), Growth()
    model.train_on_batch(x, y)
    after_a_step, launches = model.get_weights(), counted.launches
    failures = [("buffer_limit", -1), ("launches_to_no_room", 1), ("launches_to_no_room", launches)]
    for how, count in failures:
        model.set_weights(weights)
        device.queue.free_spare_memory()
        setattr(layer, how, count)
        with pytest.raises(OutOfMemoryError, match="batch size"):
            model.train_on_batch(x, y)
            model.train_on_batch(x, y)
        layer.buffer_limit = layer.no_room = 0
        assert any(all(map(np.array_equal, model.get_weights(), whole)) for whole in (weights, after_a_step))
    model.set_weights(weights)
    model.train_on_batch(x, y)
    np.testing.assert_equal(model.get_weights(), after_a_step)


def test_a_failed_allocation_frees_the_pool_then_raises_and_leaves_the_weights_whole(under_layer):
    under_layer(run_out_of_memory)


def lose_a_device():
    layer, device = Layer(), selection.current_device()
    assert_adds(device, adder("ended"))
    x = device.upload(np.zeros(4, FLOAT))
    bound_kernels = [device.prepare(adder(name), 4, 4, f"model/{name}") for name in ("one", "two")]
    layer.launches_to_loss = 2
    results = [launch(device, bound, x, 1) for bound in bound_kernels]
    with pytest.raises(DeviceLostError, match=r"in flight: one \(from model/one\), two .*GPUBACKEND_SYNC=1"):
        device.download(results[0], (4,), FLOAT)
    calls = layer.calls_when_lost
    for again in (device.synchronize, lambda: device.allocate(4), lambda: assert_adds(device)):
        with pytest.raises(DeviceLostError, match="earlier fault"):
            again()
    del x, bound_kernels, results
    gc.collect()
    assert layer.calls_when_lost == calls


def test_a_lost_device_names_the_kernels_in_flight_once_and_the_process_ends_quietly(under_layer):
    under_layer(lose_a_device)


def lose_a_device_in_fit(message):
    model, x, y = small_model()
    model.predict_on_batch(x)
    model.fit(x, y, verbose=0)
    Layer().launches_to_loss = 1
    with pytest.raises(DeviceLostError, match=message):
        model.predict_on_batch(x) if "hidden" in message else model.fit(x, y, epochs=2, verbose=0)


@pytest.mark.parametrize(("sync", "message"), [(0, "in flight: "), (1, r"at fault: \w+ \(from \S*hidden")])
def test_a_model_on_a_lost_device_gets_one_error_that_names_the_layer_if_asked(under_layer, sync, message):
    under_layer(lose_a_device_in_fit, message, GPUBACKEND_SYNC=sync)


def lose_a_device_unnoticed():
    device = selection.current_device()
    bound = device.prepare(ADD, 4, 4, "")
    Layer().launches_to_loss = 1
    KEPT_UNTIL_EXIT.extend([bound, launch(device, bound, device.allocate(16), 1)])


def test_the_process_ends_quietly_even_if_nobody_saw_the_loss(under_layer):
    under_layer(lose_a_device_unnoticed)


def choose_without_a_compiler():
    Layer().failing_builds = 1
    with pytest.warns(DeviceWarning, match="reference device is used.*could not build"):
        assert selection.current_device() is None


def test_a_device_that_cannot_compile_is_not_the_default(under_layer, tmp_path):
    under_layer(choose_without_a_compiler, GPUBACKEND_DEVICE="", GPUBACKEND_STRICT=0, XDG_CACHE_HOME=tmp_path)


def move_and_split():
    layer, device = Layer(), reopen("mali-t628")
    assert_adds(device, size=2**18)
    if device.driver.profile.unified_memory:
        assert (layer.maps, layer.bytes_copied) == (2, 0)
    layer.flushes = 0
    limit = watchdog_work(device.profile)
    assert_adds(device, size=1000, work=10 * limit)
    assert layer.flushes >= 10

    layer.most_items_in_a_flush, x = 0, device.allocate(4000)
    bound_kernels = [device.prepare(ADD, items, items * limit // 1000, "") for items in (300, 600, 90)]
    with device.running():
        for bound in bound_kernels * 10 + bound_kernels[:1] * 9:
            launch(device, bound, x, 1)
    assert 900 <= layer.most_items_in_a_flush <= 1000


def test_shared_memory_is_mapped_and_no_flush_holds_more_work_than_a_watchdog_allows(under_layer):
    under_layer(move_and_split)


def make_kernels_late():
    layer, device = Layer(), reopen()
    for layer.failing_kernels in (-5, -45):  # OUT_OF_RESOURCES, INVALID_PROGRAM_EXECUTABLE
        with pytest.raises(BuildError, match=r"source: \S+\.cl(.|\n)*clCreateKernel"):
            assert_adds(device)
    layer.failing_kernels = 0
    assert_adds(device)

    device, pair = reopen(), [adder("left"), adder("right")]
    device.driver._caches_sources = False
    layer.kernels, layer.failing_kernels = 0, -5
    with pytest.raises(BuildError):
        device.build(pair)
    assert not device.library.cache.find("left")
    layer.kernels = layer.failing_kernels = 0
    device.build(pair)
    assert layer.kernels_in_binary >= 2
    assert_adds(device, pair[1])


def test_a_binary_is_kept_once_its_kernels_are_made_and_a_failure_there_is_a_build_error(
    under_layer, tmp_path
):
    under_layer(make_kernels_late, XDG_CACHE_HOME=tmp_path)


def take_many_scalars():
    import keras_gpubackend

    def chain(x):
        for n in range(2, 42):
            x = x * (1 + 1 / n**2) + (n + 0.25)
        return x

    x, Layer().argument_limit = np.ones(8, FLOAT), 40
    with selection.use_device(fresh_device(max_arguments=40)):
        np.testing.assert_allclose(keras_gpubackend.jit(chain)(x), chain(x), rtol=1e-5)
    with selection.use_device(fresh_device()), pytest.raises(BuildError, match="INVALID_KERNEL_DEFINITION"):
        keras_gpubackend.jit(chain)(x)


def test_no_kernel_has_more_arguments_than_the_profile_says_that_the_driver_takes(under_layer):
    under_layer(take_many_scalars)


def fail_one_command():
    def read(device, y):
        device.download(y, (2**15,), FLOAT)

    def go_on(device, y):
        for _ in range(20):
            launch(device, bound, y, 1)

    for notice in (read, go_on, lambda device, y: device.synchronize()):
        for failing in (1, 2, 3):  # The upload, then each launch but the last.
            device = reopen()
            bound = device.prepare(ADD, 4, 4, "dense")
            Layer().commands_to_failure = failing
            with pytest.raises(DeviceLostError, match=r"OUT_OF_RESOURCES.*add_test \(from dense\)"):
                with device.running():
                    x, y = device.upload(np.zeros(4, FLOAT)), device.allocate(2**17)
                    for _ in range(3):
                        x = launch(device, bound, x, 1)
                notice(device, y)
            device.driver.queue.finish()


def test_a_failed_command_is_noticed_though_the_later_ones_end_well(under_layer):
    under_layer(fail_one_command)
