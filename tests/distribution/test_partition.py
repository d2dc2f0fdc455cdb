"""The ranks' graphs together compute the whole batch's graph. Threads stand in for MPI's processes."""

import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keras_gpubackend import reference
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.distribution.partition import BatchShards, partition
from keras_gpubackend.engine.program import Program
from keras_gpubackend.transforms import control, gradient
from tests.support import attention
from tests.support.graphs import assert_same, random, run, trace
from tests.support.random_graphs import EXTENTS, grown


class ThreadWorld:
    def __init__(self, rank, size, posted, changed):
        self.rank, self.size, self.posted, self.changed = rank, size, posted, changed
        self.numbers = itertools.count()

    def start_all_reduce(self, array):
        with self.changed:
            self.posted.setdefault(number := next(self.numbers), {})[self.rank] = array.copy()
            self.changed.notify_all()
        return number, array

    def wait(self, request):
        number, array = request
        with self.changed:
            assert self.changed.wait_for(lambda: len(self.posted[number]) == self.size, timeout=60)
        parts = [self.posted[number][rank] for rank in range(self.size)]
        with np.errstate(all="ignore"):
            array[:] = functools.reduce(np.add if array.dtype == np.float32 else np.bitwise_or, parts)

    def work_while(self, is_busy):
        is_busy()


def check(function, arrays, counts, shared=(0,), device=None, runs=1):
    """Assert that each rank gets the results of one process, and return rank 0's graph and exchanges.

    Rank 0 runs on `device`, and the others on the reference.
    """
    graph, arrays = trace(function, *arrays, tags=["batch"] * (sum(counts) > 1))
    posted, changed = {}, threading.Condition()
    worlds = [ThreadWorld(rank, len(counts), posted, changed) for rank in range(len(counts))]
    parts = [partition(graph, BatchShards(counts, shared), world) for world in worlds]

    def take_part(rank):
        rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        own = [x[rows] if position in shared else x for position, x in enumerate(arrays)]
        program = Program(parts[rank][0], None if rank else device)
        return [run(program, own) for _ in range(1 if rank else runs)][-1][:-1]

    with ThreadPoolExecutor(len(counts)) as threads:
        for results in threads.map(take_part, range(len(counts))):
            for pair in zip(results, reference.run(graph, arrays), strict=True):
                assert_same(*pair, label=str(graph))
    return parts[0]


def test_a_float64_all_reduce_keeps_its_precision():
    check(lambda x: [lax.sum(x, 0)], [random(5, 3, dtype="float64")], (3, 2))


def gathered(exchanges):
    return [piece.shape for exchange in exchanges for piece in exchange.pieces if piece.rows]


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.exhaustive)])
def test_random_graphs_and_their_gradients_give_every_rank_the_results_of_one_process(count):
    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def examples(data):
        draw = data.draw
        counts = draw(st.sampled_from([(2, 1), (1, 1), (0, 4), (3, 0, 2), (4, 4), (0, 1, 0), (2, 2, 2)]))
        shape = sum(counts), *draw(st.lists(st.sampled_from(EXTENTS[:6]), min_size=1, max_size=2))

        def forward(*arguments):
            pool = grown(draw(st.randoms(use_true_random=True)), arguments, draw(st.integers(3, 12)))
            return [lax.identity(pool[-1]), lax.identity(draw(st.sampled_from(pool)))]

        def function(*arguments):
            outputs, pullback = gradient.vjp(forward, *arguments)
            gradients = [g for g in pullback([lax.cos(y) for y in outputs]) if g is not None]
            return [lax.add(y, 4) for y in outputs + gradients]  # A scale for results that cancel.

        check(function, [random(*shape), random(1, shape[-1]), random(*shape, seed=1)], counts)

    examples()


def recurrent(x, w):
    def forward(w):
        def body(carries, rows):
            state = lax.tanh(lax.add(lax.matmul(carries[0], w), rows[0]))
            return [state], [state]

        start = lax.full((x.shape[0], 4), 0, "float32")
        return [lax.sum(control.scan(body, [start], [lax.moveaxis(x, 1, 0)], 3)[1][0])]

    [loss], pullback = gradient.vjp(forward, w)
    return [loss, *pullback([Tensor.of(1.0)])]


def repeated(x, w):
    def body(carries):
        count, rows, total = carries
        return [lax.add(count, 1), lax.tanh(lax.matmul(rows, w)), lax.add(total, lax.sum(rows))]

    return control.while_loop(lambda c: lax.lt(c[0], 3), body, [Tensor.of(0), x, Tensor.of(2.0)])[2]


def branching(x, w):
    index = lax.cast(lax.gt(lax.sum(x), -99), "int32")
    return lax.sum(control.cond(index, [lambda: [lax.zeros_like(x)], lambda: [lax.matmul(x, w)]])[0], 0)


def joined_with_noise(x, w):
    noise = lax.reshape(lax.sin(lax.cast(lax.iota(x.size), "float32")), x.shape)
    both = lax.tanh(lax.concatenate([lax.matmul(noise, w), x], 0))
    return lax.sum(lax.slice_axis(both, 0, x.shape[0], x.shape[0])), lax.sum(both, 0)


def embedded(x, w):
    indices = lax.cast(lax.abs(x), "int32")
    return lax.scatter("sum", w, indices, lax.take(w, lax.minimum(indices, 3)))


APART = [recurrent, repeated, branching, joined_with_noise, embedded]


def centred_in_a_loop(x, w):
    body = lambda carries, rows: ([lax.sub(lax.tanh(carries[0]), lax.sum(carries[0], 0))], [])  # noqa: E731
    return control.scan(body, [x], [], 2)[0]


def looped_until_small(x, w):
    return control.while_loop(
        lambda c: lax.gt(lax.sum(lax.abs(c[0])), 1), lambda c: [lax.mul(c[0], 0.5)], [x]
    )


def looped_over_rows(x, w):
    return control.scan(
        lambda c, rows: ([lax.tanh(lax.add(c[0], rows[0]))], c), [lax.sum(x, 0)], [x], len(x)
    )[1]


def ranked(x, w):
    return lax.argsort(x, 0), lax.reduce("argmax", x, 0), lax.flip(x, 0), lax.gt(x, 0), lax.cast(x, "float16")


def extremes(x, w):
    with_nan = lax.select(lax.gt(x, 1.5), np.nan, x)
    large = lax.add(lax.cast(x, "int32"), 2**27)
    reduced = [lax.reduce(op, y, 0) for op in ("max", "min", "prod") for y in (x, with_nan)]
    return *reduced, lax.sum(large, 0), lax.reduce("max", lax.gt(x, 1), 0)


MIXING = [centred_in_a_loop, looped_until_small, looped_over_rows, ranked, extremes]
ARRAYS = random(5, 3, 4), random(4, 4)


@pytest.mark.parametrize("function", APART)
def test_ops_that_treat_rows_independently_stay_sharded(function):
    graph, exchanges = check(function, ARRAYS, (2, 0, 3))
    assert not gathered(exchanges)
    products = [node.outputs[0] for node in graph.nodes if node.op == "matmul"]
    assert not any(y.shape[0] % 5 == 0 for y in products)


@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_with_dropout_stays_sharded_and_is_decomposed_only_for_a_learned_shared_bias(has_bias):
    bias = random(3, 3) if has_bias else None
    step, *arrays = attention.case(3, 3, batch=5, bias=bias, masks=attention.padding(5, 3, 3), keep=0.6)
    shared = tuple(position for position, x in enumerate(arrays) if x.shape[:1] == (5,))
    graph, exchanges = check(lambda *xs: [lax.sum(y, 0) for y in step(*xs)], arrays, (2, 0, 3), shared)
    assert not gathered(exchanges)
    assert ("attention_vjp" in {node.op for node in graph.nodes}) != has_bias


@pytest.mark.parametrize("function", MIXING)
def test_ops_that_mix_rows_get_an_all_gather(function):
    assert gathered(check(function, ARRAYS, (2, 0, 3))[1])


@pytest.mark.parametrize("counts", [(3, 2), (0, 5)])
def test_a_device_and_the_reference_stay_in_step_even_if_the_device_has_no_rows(device, counts):
    def together(x, w):
        results = [function(x, w) for function in (recurrent, branching, embedded, extremes)]
        return [y for result in results for y in (result if isinstance(result, list | tuple) else [result])]

    check(together, ARRAYS, counts, device=device)


def test_a_step_that_starts_over_on_one_rank_sends_nothing_twice():
    check(recurrent, ARRAYS, (3, 2), runs=2)


def test_gradients_are_sent_in_buckets_during_the_backward_pass(kernel_device):
    def function(x, *weights):
        def forward(*weights):
            return [functools.reduce(lambda y, w: lax.tanh(lax.matmul(y, w)), weights, x)]

        [y], pullback = gradient.vjp(forward, *weights)
        return [lax.sub(w, g) for w, g in zip(weights, pullback([y]))]

    graph, arrays = trace(function, random(8, 128), *[random(128, 128)] * 4, tags=["batch"])
    own, _ = partition(graph, BatchShards((4, 4), (0,)), ThreadWorld(0, 1, {}, threading.Condition()))
    run(program := Program(own, kernel_device), [arrays[0][:4], *arrays[1:]])
    steps = [
        step.params["function"].__name__ if hasattr(step, "params") else step.kernel.name.split("_")[0]
        for step in program.executable.main.steps
    ]
    from_first_start = steps[steps.index("start") : steps.index("finish")]
    assert from_first_start.count("start") == 4
    assert from_first_start.count("matmul") == 5  # Two for each layer that is left, one for the first.
