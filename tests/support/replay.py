"""Steps that run again and again, for the tests of replay on OpenCL and on the CUDA stand-in."""

from unittest import mock

import numpy as np

from keras_gpubackend import ir, reference
from keras_gpubackend.core import Tensor, bind_many, lax
from keras_gpubackend.engine.program import Program
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.execution.plan_runner import PlanRunner
from keras_gpubackend.transforms.control import cond, scan, while_loop
from tests.support.graphs import assert_same, random, trace
from tests.support.rig import FLOAT, Growth, small_model


class Chain:
    """A scan of `length` launches and then a copy, on a GPU's profile, whose result is its next input."""

    def __init__(self, device, length=6, size=4):
        def step(x):
            return scan(lambda carries, _: ([lax.add(lax.flip(carries[0], 0), 1)], []), [x], [], length)[0]

        self.device, self.length, self.expected = device, length, np.arange(size, dtype=FLOAT)
        self.program = Program(trace(step, self.expected)[0], device)
        self.state = device.upload(self.expected)

    def step(self, times=1):
        for _ in range(times):
            [self.state] = self.program.run([self.state])
            self.expected = self.expected[:: (-1) ** self.length] + self.length
        return self

    def check(self):
        np.testing.assert_array_equal(
            self.device.download(self.state, self.expected.shape, FLOAT), self.expected
        )


def every_kind_of_control(x, rows, index):
    def inner(carries, _):
        return [lax.add(lax.flip(carries[0], 0), Tensor.of(random(5, seed=9)))], []

    def outer(carries, row):
        [y], _ = scan(inner, [lax.mul(carries[0], row[0])], [], 2)
        return [lax.tanh(y), carries[0]], [lax.add(y, carries[1])]

    def costly(y):
        return scan(inner, [y], [], 3)[0] + scan(outer, [y, y], [rows], 3)[1]

    (x, y), [stack] = scan(outer, [x, x], [rows], 3, reverse=True)
    [y] = bind_many("host", y, function=lambda y: [np.sort(y)], results=(ir.Type((5,), "float32"),))
    [y, other] = cond(index, [lambda: costly(y), lambda: costly(x)])
    [y, _] = while_loop(
        lambda c: lax.lt(c[1], 3), lambda c: [lax.mul(lax.flip(c[0], 0), 0.5), lax.add(c[1], 1)], [y, index]
    )
    return [scan(inner, [y], [], 3)[0][0], lax.add(stack, other)]


def assert_control_flow_is_replayed_right(device):
    """Every result is held, so that no run finds its addresses again."""

    def arguments(seed):
        return [random(5, seed=seed), random(3, 5, seed=seed), np.int32(seed // 2 % 2)]

    graph, arrays = trace(every_kind_of_control, *arguments(0))
    program, results, launches = Program(graph, device), [], []
    for seed in range(9):
        arrays[:3], grown = arguments(seed), Growth()
        results.append((program.run(list(map(device.upload, arrays))), reference.run(graph, arrays)))
        launches.append(grown.launches)
    for buffers, expected in results:
        for buffer, y in zip(buffers, expected, strict=True):
            assert_same(device.download(buffer, y.shape, FLOAT), y)
    assert launches[4:] == launches[:5] and len(device.replayed) == 1


def addresses_in_fit(device, **options):
    """Return the handles of all the buffers of each step of one epoch, and the weights after it."""
    steps, call = [], PlanRunner.call

    def note(runner, *buffers):
        steps.append((runner.plan.inputs, [buffer.handle for each in buffers for buffer in each]))
        call(runner, *buffers)

    with selection.use_device(device), mock.patch.object(PlanRunner, "call", note):
        model, x, y = small_model()
        model.compile("adam", "mse", metrics=["mae"])
        model.fit(np.tile(x, (3, 1)), np.tile(y, (3, 1)), batch_size=2, shuffle=False, **options)
        weights = model.get_weights()
    most = max(inputs for inputs, _ in steps)
    return [handles for inputs, handles in steps if inputs == most], weights


def assert_fit_has_two_sets_of_addresses(device):
    import keras

    listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    expected = None
    for options in ({"verbose": 0}, {"verbose": 1}, {"verbose": 0, "callbacks": [listener]}):
        steps, weights = addresses_in_fit(device, **options)
        assert len(steps) == 24
        assert len({tuple(map(id, handles)) for handles in steps[2:]}) == 2, options
        np.testing.assert_equal(weights, expected := expected or weights)
    return weights
