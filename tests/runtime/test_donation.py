"""Weights and optimizer state exist once, yet no tensor changes and no failure leaves half a step."""

import dataclasses
import gc
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

from keras_gpubackend import GradientTape, ir, jit, stats
from keras_gpubackend.core import bind_many, ownership
from keras_gpubackend.errors import DeviceError, OutOfMemoryError
from keras_gpubackend.process import gc_paused
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.driver import AllocationFailed, LaunchRefused
from keras_gpubackend.runtime.execution import replay
from keras_gpubackend.runtime.launch.gate import BoundKernel
from keras_gpubackend.runtime.opencl.driver import OpenCLEntry
from tests.support.rig import FLOAT, Growth
from tests.support.skeletons import imitating, trusted

SIDE = 130  # A square of this side is just large enough to be donated.
NBYTES = 4 * SIDE * SIDE
REPLAYED = replay.RUNS_BEFORE_REPLAY + 2


@pytest.fixture
def pooled(kernel_device):
    profile = dataclasses.replace(kernel_device.profile, exact_buffers=False)
    with selection.use_device(trusted(Device(kernel_device.label, kernel_device.driver, profile))) as device:
        yield device


@pytest.fixture
def gpu():
    """It launches each iteration of a scan, and cuts long launches into chunks."""
    with selection.use_device(imitating("mali-g610")) as device:
        yield device


class Counter:
    """Each step adds 1 to every element of two large variables and a small one, in several launches."""

    def __init__(self, steps=1, during=None):
        self.variables = a, b, small = [keras.Variable(np.zeros(x, FLOAT)) for x in [(SIDE, SIDE)] * 2 + [3]]

        def step():
            if during:
                one = ops.sum(small) * 0 + 1
                [one] = bind_many(
                    "host", one, function=lambda x: [during() or x], results=(ir.Type((), "float32"),)
                )
            a.assign(ops.transpose(a) + (one if during else 1))
            turned = ops.scan(lambda x, _: (ops.flip(x, 0) + 1, None), a.value, length=3)[0]
            b.assign_add(turned - a - 2)
            small.assign_add(ops.max(b) - small)

        self.step = jit(step)
        for _ in range(steps):
            self.step()

    def count(self):
        [count] = {x for variable in self.variables for x in np.unique(variable.numpy())}
        return count

    def blocks(self):
        return [x.cell.array.buffer(selection.current_device()).block for x in self.variables[:2]]


def test_a_step_keeps_large_variables_where_they_are_and_sets_no_argument(pooled):
    counter = Counter(REPLAYED)
    blocks, grown = counter.blocks(), Growth()
    with mock.patch.object(BoundKernel, "set", side_effect=AssertionError):
        for _ in range(3):
            counter.step()
            assert counter.blocks() == blocks
    assert (counter.count(), grown.allocations) == (REPLAYED + 3, 0)


def in_a_tape(variable):
    with GradientTape() as tape:
        y = ops.sum(variable * variable) / 2
    return lambda: tape.gradient(y, variable)


def in_another_variable(variable):
    other = keras.Variable(np.zeros(variable.shape, FLOAT))
    other.assign(variable)
    return other.numpy


def in_a_compiled_function(variable):
    x = variable.value
    function = jit(lambda: x * 1)
    function()
    return function


HOLDERS = {
    "a tensor": lambda variable: variable.value.numpy,
    "a NumPy array": lambda variable: np.asarray(variable).view,
    "a deferred op": lambda variable: ops.transpose(variable).numpy,
    "a result that is an input": lambda variable: jit(lambda: variable.value)().numpy,
    "a tape": in_a_tape,
    "another variable": in_another_variable,
    "a compiled function": in_a_compiled_function,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_held_value_never_changes_and_costs_one_copy_and_no_kernel(pooled, holder):
    counter = Counter(REPLAYED)
    read, blocks, grown = HOLDERS[holder](counter.variables[0]), counter.blocks(), Growth()
    with mock.patch.object(pooled, "copy", wraps=pooled.copy) as copy:
        for _ in range(3):
            counter.step()
            copies, copy.call_args_list = copy.call_count, []
    assert copies == (holder != "a NumPy array") and counter.blocks()[1] is blocks[1]
    assert grown.kernels_compiled == 0
    assert set(np.unique(read())) == {REPLAYED} and counter.count() == REPLAYED + 3


def test_variables_that_share_a_value_or_whose_holder_is_garbage_need_no_room_for_more_copies(
    pooled, monkeypatch
):
    counter = Counter(REPLAYED)
    a, b, _ = counter.variables
    pooled.pool.collect()
    monkeypatch.setattr(pooled.pool, "_memory_bytes", pooled.pool.live_bytes + NBYTES // 2)
    b.assign(a)
    counter.step()
    with gc_paused():
        cycle = [a.value]
        cycle.append(cycle)
        del cycle
        counter.step()
    held = a.value
    with pytest.raises(OutOfMemoryError):
        counter.step()
    assert counter.count() == REPLAYED + 2 and set(np.unique(held)) == {REPLAYED + 2}


def test_a_variables_own_value_may_be_an_argument_and_a_result(pooled):
    w = keras.Variable(np.ones((SIDE, SIDE), FLOAT))
    step = jit(lambda x: (w.assign_add(ops.transpose(x)), w.value)[1])
    results = [step(w.value) for _ in range(3)]
    assert [set(np.unique(y)) for y in results] == [{2}, {4}, {8}]


def test_work_on_frozen_weights_is_done_again_after_an_update_in_place(pooled):
    counter = Counter()
    total = jit(lambda x: x + ops.max(counter.variables[0]))
    for count in range(1, 4):
        blocks = counter.blocks()
        assert total(np.zeros(2, FLOAT)).numpy().tolist() == [count] * 2
        counter.step()
        assert counter.blocks() == blocks


def test_a_value_that_a_host_op_takes_in_the_middle_of_a_step_never_changes(pooled):
    held = []
    counter = Counter(0, during=lambda: held.append(counter.variables[0].value))
    for _ in range(3):
        counter.step()
    assert [set(np.unique(x)) for x in held] == [{0}, {1}, {2}]


def test_a_host_op_that_raises_leaves_the_variables_as_they_were(pooled):
    failures = iter([0, 1, 0])
    counter = Counter(during=lambda: (next(failures) and 1 / 0) or None)
    with pytest.raises(ZeroDivisionError):
        counter.step()
    assert counter.count() == 1
    counter.step()
    assert counter.count() == 2


def test_a_thread_that_takes_a_value_just_after_it_was_found_unheld_waits_for_the_new_one(pooled):
    counter, take, taken = Counter(), ownership.take_buffers, threading.Event()

    def read():
        x = counter.variables[0].value
        taken.set()
        return x, x.numpy()

    def take_then_read(*arguments):
        buffers = take(*arguments)
        reads.append(threads.submit(read))
        assert taken.wait(60)
        with suppress(TimeoutError):
            reads[0].result(0.1)
        return buffers

    reads = []
    with ThreadPoolExecutor(1) as threads, mock.patch.object(ownership, "take_buffers", take_then_read):
        counter.step()
    x, at_first = reads[0].result()
    counter.step()
    assert set(np.unique(at_first)) == set(np.unique(x)) == {2}


def is_interrupted(function, number):
    """Call `function`, and send Ctrl-C at the point with this number if our code has that many.

    The points are those at which Python handles a signal: as a function starts, and as a built-in returns.
    The start of a line is none. An exception there could come between a block and the release of its lock.
    """
    points = itertools.count()

    def on_event(frame, event, _):
        is_ours = frame.f_globals["__name__"].startswith(("keras_gpubackend", "contextlib"))
        if is_ours and event in ("call", "c_return") and next(points) == number:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(on_event)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
    assert next(points) <= number, "Ctrl-C was lost."
    return False


def test_ctrl_c_at_any_point_of_a_step_arrives_and_leaves_a_whole_step_and_no_lock(gpu):
    counter, outcomes = Counter(REPLAYED), set()

    def step_elsewhere():
        with selection.use_device(gpu):
            counter.step()

    for point in itertools.count():
        before, held = counter.count(), counter.variables[1].value
        was_interrupted = is_interrupted(counter.step, point)
        outcomes.add(counter.count() - before)
        assert set(np.unique(held)) == {before}
        (other := threading.Thread(target=step_elsewhere, daemon=True)).start()
        other.join(60)
        assert not other.is_alive(), f"Ctrl-C at point {point} left a lock held."
        if not was_interrupted:
            break
    assert outcomes == {0, 1} and point > 200


@contextmanager
def failing(device, number, error):
    """From the call with this number on, each allocation, copy and launch fails. Yields the failed calls."""
    calls, failed = itertools.count(), []

    def faulty(function):
        def call(*arguments):
            if next(calls) >= number:
                failed.append(function)
                raise error
            return function(*arguments)

        return call

    with (
        mock.patch.object(device.driver, "allocate", faulty(device.driver.allocate)),
        mock.patch.object(device.driver, "copy", faulty(device.driver.copy)),
        mock.patch.object(OpenCLEntry, "launch", faulty(OpenCLEntry.launch)),
        mock.patch.object(gc, "collect"),
    ):
        yield failed


@pytest.mark.parametrize(
    ("error", "is_chunked"), [(AllocationFailed("no room"), True), (KeyboardInterrupt(), False)], ids=repr
)
def test_a_failure_of_any_allocation_or_launch_leaves_a_whole_step(gpu, error, is_chunked, monkeypatch):
    monkeypatch.setattr(replay, "RUNS_BEFORE_REPLAY", 10**6)
    if is_chunked:
        monkeypatch.setattr(gpu.driver, "max_groups", 24)
    counter, outcomes = Counter(), []
    for call in itertools.count():
        before, held = counter.count(), counter.variables[0].value
        gpu.queue.free_spare_memory()
        with failing(gpu, call, error) as failed, suppress(OutOfMemoryError, KeyboardInterrupt):
            counter.step()
            assert not failed
        if gpu.queue.unfinished:  # The rest may fail again, and nothing can be read until it is done.
            with failing(gpu, 0, error), pytest.raises((OutOfMemoryError, KeyboardInterrupt)):
                counter.count()
        outcomes.append(counter.count() - before)
        assert set(np.unique(held)) == {before}
        if not failed:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 3 and outcomes.count(1) > 4


def test_a_failure_in_the_middle_of_a_replay_leaves_a_whole_step(gpu):
    import pyopencl as cl

    def enqueue(*arguments):
        if next(calls) >= number:
            raise no_room
        return real(*arguments)

    real, counter = cl.enqueue_nd_range_kernel, Counter(REPLAYED)
    record = cl._cl._ErrorRecord("clEnqueueNDRangeKernel", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, "")
    no_room, grown = cl.MemoryError(record), Growth()
    counter.step()
    for number in range(grown.launches):  # noqa: B007 - `enqueue` reads it.
        calls, before = itertools.count(), counter.count()
        with (
            mock.patch.object(cl, "enqueue_nd_range_kernel", enqueue),
            mock.patch.object(gc, "collect"),
            pytest.raises(OutOfMemoryError) as caught,
        ):
            counter.step()
        assert counter.count() - before == ("has begun to update" in str(caught.value))
        del caught
    assert counter.count() > REPLAYED + 4


def test_a_launch_that_is_always_refused_is_found_before_the_first_write():
    def refuse_the_last(entry, groups, group):
        if entry._name == last:
            raise LaunchRefused("too large")
        launch(entry, groups, group)

    with selection.use_device(imitating("cpu-8")) as device:
        counter, launch = Counter(0), OpenCLEntry.launch
        last = counter.step.trace()[0].program.compile().main.steps[-1].kernel.name
        with (
            mock.patch.object(OpenCLEntry, "launch", refuse_the_last),
            pytest.raises(DeviceError, match="refused"),
        ):
            counter.step()
        assert not device.queue.unfinished and counter.count() == 0


def test_a_step_is_compiled_again_if_a_work_group_after_the_first_write_is_refused():
    def refuse_large_groups(entry, groups, group):
        if group > 32:
            raise LaunchRefused("too large")
        launch(entry, groups, group)

    launch = OpenCLEntry.launch
    with selection.use_device(imitating("intel-hd630")) as device:
        w = keras.Variable(np.zeros((2, SIDE * SIDE), FLOAT))
        step = jit(lambda: (w.assign_add(1), ops.sum(ops.flip(w, 0), 1))[1])
        with mock.patch.object(OpenCLEntry, "launch", refuse_large_groups):
            assert step().numpy().tolist() == [SIDE * SIDE] * 2
        assert device.profile.max_group == 32


def trained(optimizer, width=SIDE, depth=2, callbacks=(), **options):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    layers = [
        keras.layers.Dense(width, "tanh", use_bias=False, kernel_initializer="zeros") for _ in range(depth)
    ]
    model = keras.Sequential([keras.Input((width,)), *layers])
    model.set_weights([rng.normal(0, 0.1, w.shape).astype(FLOAT) for w in model.weights])
    model.compile(optimizer, "mse", **options)
    x = rng.standard_normal((48, width), FLOAT)
    model.fit(x, x, batch_size=8, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


OPTIMIZERS = {
    "adam": keras.optimizers.Adam,
    "ema and clipping": lambda: keras.optimizers.SGD(momentum=0.9, use_ema=True, global_clipnorm=0.1),
    "accumulation": lambda: keras.optimizers.SGD(gradient_accumulation_steps=2),
    "loss scaling": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_in_place_gives_the_same_bits_and_a_callback_keeps_its_weights(pooled, name, monkeypatch):
    class Keeper(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                kept.append([w.value for w in self.model.weights])

    def weights():
        model = trained(OPTIMIZERS[name](), callbacks=[Keeper()], steps_per_execution=2)
        return [w.numpy() for w in (*model.weights, *model.optimizer.variables, *kept[-1])]

    kept = []
    with mock.patch.object(ownership, "take_buffers", wraps=ownership.take_buffers) as take:
        in_place = weights()
    assert len(take.call_args.args[0]) >= 2
    monkeypatch.setattr(ownership, "is_worth_donating", lambda cell: False)
    np.testing.assert_equal(in_place, weights())


def test_even_the_first_step_fits_beside_one_copy_of_the_state_and_its_peak_is_as_planned(
    pooled, monkeypatch
):
    gc.collect()
    start = counters.peak_device_bytes = stats()["device_bytes"]
    state = 3 * 4 * 4 * 300 * 300
    monkeypatch.setenv("GPUBACKEND_MEMORY", f"{1.2 * state / 1e6}MB")
    model = trained("adam", width=300, depth=4)
    peak = stats()["peak_device_bytes"] - start
    program = model._trace_on_batch(*[np.zeros((8, 300), FLOAT)] * 2)[0].program
    planned = program.compile().peak_bytes(sum(int(x.nbytes) for x in program.graph.inputs))
    assert state < planned <= peak < 1.05 * planned


def convnet():
    layers = keras.layers
    blocks = [
        layers.Conv2D(19, 3),
        layers.BatchNormalization(),
        layers.DepthwiseConv2D(3),
        layers.Dropout(0.2),
    ]
    return [keras.Input((9, 9, 3)), *blocks, layers.Flatten()]


def sequence_model():
    tokens = keras.Input((70,), dtype="int32")
    x = keras.layers.Embedding(33, 20)(tokens)
    x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 10)(x, x))
    return [keras.Model(tokens, keras.layers.LSTM(9)(x))]


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", ["cpu-16", "mali-g610", "intel-hd630"])
@pytest.mark.parametrize("make", [convnet, sequence_model])
def test_models_train_to_the_same_bits_with_even_their_smallest_variables_in_place(
    make, profile, monkeypatch
):
    def weights(donates):
        monkeypatch.setattr(ownership, "is_worth_donating", lambda cell: donates)
        keras.utils.set_random_seed(0)
        with selection.use_device(imitating(profile)):
            model = keras.Sequential([*make(), keras.layers.Dense(21)])
            model.compile("adam", "sparse_categorical_crossentropy")
            x = np.random.default_rng(0).integers(0, 33, (8, *model.input_shape[1:]))
            for _ in range(REPLAYED):
                model.train_on_batch(x, np.arange(8))
            return [w.numpy() for w in (*model.weights, *model.optimizer.variables)]

    np.testing.assert_equal(weights(True), weights(False))
