import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from keras_gpubackend.core import lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.memory import pool
from tests.support import skeletons
from tests.support.graphs import trace
from tests.support.rig import ADD, FLOAT, Growth, fresh_device, in_own_process, launch, small_model

MIB = 2**20


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 3), (300, 301)])
@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", ml_dtypes.bfloat16])
def test_an_array_of_any_layout_comes_back_as_it_was_when_uploaded(device, shape, dtype):
    array = np.asarray(np.random.default_rng(0).integers(0, 3, shape[::-1]), dtype).T
    for given in (array.copy("C"), array.copy("F")):
        buffer = device.upload(given)
        given[...] = 1
        np.testing.assert_array_equal(device.download(buffer, shape, array.dtype), array, strict=True)


def test_a_size_class_wastes_at_most_a_thirty_second():
    for nbytes in [*range(0, 5000, 7), *(3**power for power in range(8, 21))]:
        assert nbytes <= pool.size_class(nbytes) <= max(nbytes + 256, nbytes * 33 / 32)


def test_a_repeated_step_stops_allocating_and_its_memory_is_counted_back():
    gc.collect()
    device, start = fresh_device(), Growth()
    bound = device.prepare(ADD, 2**15, 0, "")
    for step in range(2 * pool.SWEEP_RUNS + 9):
        if step == 2:
            steady = Growth()
        y = launch(device, bound, device.upload(np.full(2**15, step, FLOAT)), 1)
    assert steady.allocations == 0
    assert start.device_bytes == y.nbytes
    del y
    assert start.device_bytes == 0


def test_an_upload_never_lands_on_memory_that_a_launch_has_yet_to_read():
    device = fresh_device()
    bound = device.prepare(ADD, 2**20, 0, "")
    with device.running():
        results = [launch(device, bound, device.upload(np.full(2**20, n, FLOAT)), 1) for n in range(12)]
    assert [set(np.unique(device.download(y, (2**20,), FLOAT))) for y in results] == [
        {n + 1} for n in range(12)
    ]


class Blocked:
    """Holds up a device's queue, as a long step would."""

    def __init__(self, device):
        import pyopencl as cl

        self.gate = cl.UserEvent(device.driver.context)
        cl.enqueue_marker(device.driver.queue, wait_for=[self.gate])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.gate.set_status(0)


def test_neither_the_running_step_nor_a_waiting_download_holds_up_the_next_step():
    device, size = fresh_device(), 2**16
    bound = device.prepare(ADD, size, 0, "")

    def step(n):
        return launch(device, bound, device.upload(np.full(size, n, FLOAT)), 1)

    with ThreadPoolExecutor(2) as threads, Blocked(device):
        first, grown = threads.submit(step, 1).result(60), Growth()
        logged = threads.submit(device.download, first, (size,), FLOAT)
        while not grown.syncs:
            threading.Event().wait(0.001)
        later = [threads.submit(step, n).result(60) for n in (2, 3)]
        assert not logged.done()
    assert (logged.result() == 2).all()
    assert (device.download(later[1], (size,), FLOAT) == 4).all()


def test_idle_memory_is_bounded_and_in_time_given_back():
    device = fresh_device()
    for size in range(MIB, 64 * MIB, MIB):
        device.allocate(size)
    assert 64 * MIB <= device.pool.held_bytes <= 128 * MIB + pool.SPARE_BYTES
    bound, x = device.prepare(ADD, 1, 1, ""), device.allocate(4)
    for _ in range(2 * pool.SWEEP_RUNS):
        launch(device, bound, x, 1)
    assert device.pool.held_bytes - device.pool.live_bytes <= pool.SPARE_BYTES


def test_the_memory_of_a_profile_is_enforced_but_idle_buffers_and_garbage_make_way():
    device = fresh_device(memory_bytes=10 * MIB)
    cycle = [device.allocate(4 * MIB)]
    cycle.append(cycle)
    device.allocate(5 * MIB)
    del cycle
    kept = device.allocate(8 * MIB)
    with pytest.raises(OutOfMemoryError, match=r"Wanted: 3145728 bytes .*Free: at most 2097152 bytes"):
        device.allocate(3 * MIB)
    del kept
    device.allocate(3 * MIB)


def test_a_users_limit_holds_for_idle_buffers_too_even_if_it_is_lowered(monkeypatch):
    device = fresh_device()
    monkeypatch.setenv("GPUBACKEND_MEMORY", "10 MiB")
    for size in range(1, 9):
        device.allocate(size * MIB)
        assert device.pool.held_bytes <= 10 * MIB
    monkeypatch.setenv("GPUBACKEND_MEMORY", "4 MiB")
    with device.running(), pytest.raises(OutOfMemoryError, match="limit of GPUBACKEND_MEMORY"):
        device.allocate(8 * MIB)
    assert device.pool.held_bytes <= 4 * MIB


def test_a_tensor_beyond_a_limit_is_refused_with_the_limit():
    device = fresh_device(max_buffer_bytes=1000)
    device.check_size((250,), "float32")
    assert device.allocate(1000).nbytes == 1000
    too_large = (lambda: device.check_size((251,), "float32"), lambda: device.upload(np.zeros(251, FLOAT)))
    for attempt in (*too_large, lambda: device.allocate(1001)):
        with pytest.raises(OutOfMemoryError, match="limited to 1000 bytes"):
            attempt()
    with pytest.raises(OutOfMemoryError, match="limit of 2147483647"):
        fresh_device(max_buffer_bytes=2**40).check_size((2**16, 2**15), "int8")


def test_under_a_memory_checker_buffers_are_exact_and_never_reused():
    device, grown = fresh_device(exact_buffers=True), Growth()
    assert [device.allocate(13).handle.size for _ in range(3)] == [13, 13, 13]
    assert device.scratch([8])[0] not in device.scratch([8])
    assert grown.allocations == 5


def test_plans_share_scratch_by_best_fit_for_as_long_as_one_holds_it():
    device, start = fresh_device(), Growth()
    small, large, middle = device.scratch([1000, 9000, 3000])
    second = device.scratch([2000, 500, 8000, 1500])
    assert second[:3] == [middle, second[1], large] and len(set(second)) == 4 and small in second
    assert all(buffer.nbytes >= size for buffer, size in zip(second, [2000, 500, 8000, 1500]))
    del large, middle, second
    assert start.device_bytes == small.nbytes


def test_a_small_plan_keeps_none_of_a_large_ones_scratch_whichever_came_first():
    device, start = fresh_device(), Growth()
    before, large, after = device.scratch([1000]), device.scratch([MIB, MIB]), device.scratch([1000, 2000])
    del large
    assert start.device_bytes == sum(buffer.nbytes for buffer in {*before, *after}) < 4000


def test_scratch_that_does_not_fit_leaves_the_other_plans_as_they_were():
    device = fresh_device(memory_bytes=10 * MIB)
    held = device.scratch([MIB, MIB])
    with pytest.raises(OutOfMemoryError):
        device.scratch([6 * MIB, 6 * MIB])
    assert [buffer.nbytes for buffer in held] == [MIB, MIB]


def test_an_idle_plan_gives_up_its_scratch_and_its_work_on_frozen_weights_when_memory_runs_out():
    device, x = fresh_device(memory_bytes=10 * MIB), np.ones((512, 512), FLOAT)
    graph, _ = trace(lambda x, w: lax.sum(lax.cumulate("sum", x * lax.tanh(w * 100), 1), 0), x, x)
    program, arguments = Program(graph, device, invariant=[1]), [device.upload(x), device.upload(x)]
    for _ in range(2):
        [y] = program.run(arguments)
        np.testing.assert_array_equal(device.download(y, (512,), FLOAT), 512 * np.arange(1, 513))
        assert device.pool.live_bytes >= 4 * MIB
        device.allocate(15 * MIB // 2)


def test_scratch_grows_in_place_and_what_it_has_outgrown_is_freed():
    device = fresh_device()
    [middle] = device.scratch([1024])
    assert device.scratch([4096]) == [middle] and middle.nbytes == 4096
    assert device.pool.held_bytes == device.pool.live_bytes


def test_ever_longer_batches_hold_little_more_than_the_longest_and_the_first_still_runs(kernel_device):
    import keras

    def held(lengths):
        gc.collect()
        grown, model = Growth(), keras.Sequential([keras.Input((None, 20)), *small_model(64)[0].layers])
        results = [model.predict_on_batch(x[:, :length]) for length in lengths]
        np.testing.assert_array_equal(model.predict_on_batch(x[:, : lengths[0]]), results[0])
        return grown.device_bytes

    x = np.random.default_rng(0).standard_normal((4, 900, 20), FLOAT)
    with selection.use_device(Device(kernel_device.label, kernel_device.driver)) as device:
        rising, longest = held([300, 350, 400, 470, 550, 640, 750, 900]), held([900])
    assert device.profile.exact_buffers or 4 * 900 * 64 * 4 <= longest <= rising < 1.5 * longest


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


def work_for_long(steps, shapes, models):
    import keras

    def train(steps, shapes, models):
        model, x, y = small_model()
        for _ in range(steps):
            model.train_on_batch(x, y)
        for rows in range(17, 17 + shapes):
            model.train_on_batch(np.resize(x, (rows, 20)), np.resize(y, (rows, 3)))
        for number in range(models):
            model, x, y = small_model(12 + number % max(1, models // 3))
            model.fit(x, y, verbose=0)
            model.predict(x, verbose=0)

    def settle():
        keras.backend.clear_session()
        gc.collect()
        selection.current_device().synchronize()
        return resident_bytes()

    train(2, 1, 1)
    before, grown = settle(), Growth()
    train(steps, shapes, models)
    growth = settle() - before
    print(f"{growth / 1e6:.1f} MB, {grown.device_bytes} device bytes")
    assert grown.launches > steps
    assert grown.device_bytes == 0
    assert growth < 100e6 * max(steps / 10_000, 0.3)


@pytest.mark.parametrize(
    "sizes", [(1000, 20, 5), pytest.param((10_000, 200, 50), marks=pytest.mark.exhaustive)], ids=str
)
def test_many_steps_shapes_and_models_leave_memory_where_it_began(device, sizes, tmp_path):
    # With empty caches every kernel is built, and the warm-up loads the compiler, which takes 140 MB once.
    caches = {"XDG_CACHE_HOME": tmp_path, "POCL_CACHE_DIR": tmp_path / "pocl"}
    print(in_own_process(work_for_long, *sizes, GPUBACKEND_DEVICE=device.label, **caches))


def test_loading_weights_frees_the_memory_of_the_initial_ones():
    import keras

    with selection.use_device(device := skeletons.imitating("cpu-8")):
        weights = [keras.Variable("random_uniform", (2048, 2048), "float32") for _ in range(6)]
        assert device.pool.held_bytes > 6 * 2**24 - 1
        for x in weights:
            x.assign(np.ones(x.shape, "float32"))
    assert device.pool.held_bytes <= 2**25
