import copy
import gc
import pickle
import signal
import threading
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_gpubackend
from keras_gpubackend import GradientTape, ir, jit
from keras_gpubackend.core import TracedValueError
from keras_gpubackend.src import programs

pytestmark = pytest.mark.usefixtures("on_reference")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, dtype="float32")


def counted(function):
    """Return the compiled function, and a list that grows with each run of its Python body."""
    runs = []

    def body(*args, **kwargs):
        runs.append(1)
        return function(*args, **kwargs)

    return jit(body), runs


@jit
def doubled(x):
    return 2 * x


def test_nested_arguments_and_results_keep_their_structure(device):
    @jit
    def function(pair, *, table, unused=None):
        return {"sum": pair[0] + pair[1], "rest": [table["a"], None, "text", 3], "known": ops.ones(2)}

    a, b = normal(3, 2), normal(3, 2)
    result = function((a, ops.convert_to_tensor(b)), table={"a": a.astype("float64")})

    np.testing.assert_allclose(result["sum"], a + b)
    np.testing.assert_array_equal(result["rest"][0], a)
    np.testing.assert_array_equal(result["known"], [1, 1])
    assert result["rest"][1:] == [None, "text", 3]


def test_a_layers_tracked_lists_and_dicts_are_arguments():
    holder = layers.Layer()
    holder.items, holder.table = [ops.ones(2), ops.ones(2)], {"a": ops.ones(2)}
    function, runs = counted(lambda items, table: items[0] + items[1] + table["a"])
    function(holder.items, holder.table)
    holder.items[0] = ops.zeros(2)

    np.testing.assert_array_equal(function(holder.items, holder.table), [2, 2])
    assert len(runs) == 1


def test_the_body_runs_once_for_each_shape_dtype_and_static_value():
    function, runs = counted(lambda x, factor: x * factor)
    whole = np.arange(3, dtype="int32")
    calls = [(normal(3), 2), (normal(4), 2), (whole, 2), (whole, 2.0), (whole, 3), (whole, True)]
    for x, factor in calls * 2:
        result = function(x, factor)
        np.testing.assert_allclose(result, x * factor)
        assert (result.dtype == "int32") == (x is whole and type(factor) is not float)
    assert len(runs) == len(calls)


def test_the_cache_is_bounded_by_memory_and_one_shape_too_many_is_no_cliff(on_reference, monkeypatch):
    def traces_in_the_third_epoch(shapes):
        function, runs = counted(ops.sum)
        for _ in range(3):
            before = len(runs)
            for size in range(2, 2 + shapes):
                function(normal(size))
        return len(runs) - before, sum(entry.nbytes for entry in function._entries._used_at)

    traces, nbytes = traces_in_the_third_epoch(100)
    assert traces == 0
    monkeypatch.setattr(programs, "MAX_BYTES", nbytes)
    traces, bounded = traces_in_the_third_epoch(105)
    assert 5 <= traces < 40 and bounded <= nbytes


def test_variables_are_read_anew_and_assigned_together(device):
    a, b, step = keras.Variable([1.0, 2.0]), keras.Variable([3.0, 4.0]), keras.Variable(1.0)

    @jit
    def swap():
        first = a.value
        a.assign(b + step)
        b.assign(first)
        return a

    before = a.value
    np.testing.assert_array_equal(swap(), [4, 5])
    step.assign(10.0)
    np.testing.assert_array_equal(swap(), [11, 12])
    np.testing.assert_array_equal(b, [4, 5])
    np.testing.assert_array_equal(before, [1, 2])


def test_a_variable_passed_as_an_argument_can_be_assigned():
    increment = jit(lambda variable: variable.assign_add(1.0))
    a, b = keras.Variable(0.0), keras.Variable(10.0)
    for variable in (a, b, a):
        increment(variable)
    assert (float(a), float(b)) == (2, 11)


def test_an_exception_in_the_body_leaves_the_variables_alone():
    count = keras.Variable(0.0)

    @jit
    def failing():
        count.assign_add(1.0)
        raise KeyError("no")

    with pytest.raises(KeyError):
        failing()
    assert float(count) == 0


def test_an_interrupt_never_leaves_half_of_the_variables_assigned():
    variables = [keras.Variable(0.0) for _ in range(300)]
    fill = jit(lambda x: [variable.assign(x) for variable in variables] and None)
    fill(np.float32(0))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for attempt in range(60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3)
                for value in range(10**6):
                    fill(np.float32(attempt + value))
            assert len({float(variable) for variable in variables}) == 1
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_a_layer_built_during_the_first_trace_is_built_once_outside_the_graph():
    class Table(layers.Layer):
        def build(self, shape):
            self.seen = shape
            self.positions = ops.sin(ops.arange(shape[1], dtype="float32"))
            self.calls = self.add_weight(shape=(), initializer="zeros")
            self.calls.assign(5.0)

        def call(self, x):
            return x * self.positions + self.calls.assign_add(1.0)

    layer = Table()
    function = jit(layer)
    for rows, count in [(3, 6), (3, 7), (4, 8)]:
        x = normal(rows, 100)
        np.testing.assert_allclose(function(x), x * np.sin(np.arange(100)) + count, atol=1e-5)
    assert [type(n) for n in layer.seen] == [int, int]


def test_a_variable_made_in_the_body_may_start_from_constants_but_not_from_inputs():
    made = []

    @jit
    def accumulate(x):
        if not made:
            made.append(keras.Variable(ops.ones((100,)) * 2))
        return made[0].assign_add(x)

    accumulate(np.ones(100, "float32"))
    np.testing.assert_array_equal(accumulate(np.ones(100, "float32")), np.full(100, 4))
    with pytest.warns(UserWarning, match="cannot be compiled"):
        np.testing.assert_array_equal(jit(lambda x: keras.Variable(x + 1).value)(np.ones(3)), [2, 2, 2])


def test_a_method_is_compiled_for_each_object_and_keeps_none_alive():
    class Scaler:
        def __init__(self, factor):
            self.factor = keras.Variable(factor)

        @jit
        def apply(self, x):
            return x * self.factor

    first, second = Scaler(2.0), Scaler(3.0)
    assert [float(scaler.apply(np.float32(1))) for scaler in (first, second, first)] == [2, 3, 2]
    storage = weakref.ref(first.factor.cell)
    del first
    gc.collect()
    assert storage() is None


def test_a_compiled_function_can_be_copied_and_pickled():
    for twin in (pickle.loads(pickle.dumps(doubled)), copy.deepcopy(jit(lambda x: 2 * x))):
        assert float(twin(np.float32(4))) == 8


def test_a_compiled_function_runs_inline_under_an_outer_trace_a_tape_and_a_stateless_scope():
    weight = keras.Variable(3.0)
    scaled = jit(lambda x: x * weight)
    x = ops.convert_to_tensor(2.0)
    assert float(scaled(x)) == 6

    assert float(jit(lambda x: scaled(scaled(x)))(x)) == 18
    assert float(ops.grad(scaled)(x)) == 3
    with GradientTape() as tape:
        y = scaled(x)
    assert float(tape.gradient(y, weight)) == 2
    with keras.StatelessScope([(weight, 5.0)]):
        assert float(scaled(x)) == 10


def test_a_compiled_function_is_an_op_of_a_functional_model():
    inputs = keras.Input((3,))
    x = normal(2, 3)
    np.testing.assert_allclose(keras.Model(inputs, doubled(inputs)).predict_on_batch(x), 2 * x)


def test_masks_survive_on_arguments_and_results():
    embed, pool = layers.Embedding(5, 3, mask_zero=True), layers.GlobalAveragePooling1D()
    compiled_embed, compiled_pool = jit(embed), jit(pool)
    for tokens in ([[1, 2, 0], [3, 0, 0]], [[4, 0, 0], [1, 2, 3]]):
        tokens = np.array(tokens)
        embedded = compiled_embed(tokens)
        np.testing.assert_array_equal(embedded._keras_mask, tokens != 0)
        np.testing.assert_allclose(compiled_pool(embedded), pool(embed(tokens)), rtol=1e-6)


def test_the_global_seed_advances_and_follows_set_random_seed():
    draw = jit(lambda: keras.random.normal((4,)))
    runs = []
    for _ in range(2):
        keras.utils.set_random_seed(7)
        runs.append([draw().numpy(), draw().numpy()])
    np.testing.assert_array_equal(*runs)
    assert not np.array_equal(*runs[0])


def test_freezing_a_layer_takes_effect_in_a_compiled_step():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    dense.build((None, 1))

    @jit
    def shrink():
        for weight in dense.trainable_weights:
            weight.assign(weight / 2)
        return dense.kernel

    results = []
    for dense.trainable in (True, False, True):
        results.append(shrink().item())
    assert results == [0.5, 0.5, 0.25]


def test_the_batch_and_axes_that_vary_are_dynamic_inside_and_ints_outside():
    tags = []

    @jit
    def function(x, y, weights):
        tags.append([[ir.is_dynamic(n) for n in value.shape] for value in (x, y, weights)])
        return x, x.shape[0]

    for rows, length in [(4, 5), (4, 6), (1, 7)]:
        result, count = function(normal(rows, length, 3), normal(rows, length), normal(3, 2))
        assert not ir.is_dynamic(*result.shape, count)
    assert tags == [
        [[True, False, False], [True, False], [False, False]],
        [[True, True, False], [True, True], [False, False]],
        [[False, True, False], [False, True], [False, False]],
    ]


def test_a_python_branch_runs_op_by_op_after_one_warning_that_names_the_line(monkeypatch):
    count = keras.Variable(0.0)

    @jit
    def magnitude(x):
        count.assign_add(1.0)
        return x if x > 0 else -x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [float(magnitude(np.float32(x))) for x in (2, -3, 4)] == [2, 3, 4]
    [warning] = caught
    assert "test_jit.py" in str(warning.message) and "return x if x > 0 else -x" in str(warning.message)
    assert float(count) == 3

    monkeypatch.setenv("GPUBACKEND_STRICT", "1")
    with pytest.raises(TracedValueError, match=r"keras\.ops\.cond"):
        magnitude(np.float32(1))


def test_threads_share_one_trace_and_lose_no_assignment(device):
    total = keras.Variable(np.zeros(3, "float32"))
    add, runs = counted(lambda x: total.assign_add(x))
    threads = [threading.Thread(target=lambda: [add(np.ones(3)) for _ in range(50)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(total, [200] * 3)
    assert len(runs) == 1


def test_a_warm_call_builds_allocates_and_computes_nothing_on_the_host(kernel_device):
    weights = keras.Variable(normal(8, 4))
    function = jit(lambda x: ops.softmax(x @ weights))
    for _ in range(3):
        function(normal(5, 8)).numpy()
    before = keras_gpubackend.stats()
    function(normal(5, 8)).numpy()
    after = keras_gpubackend.stats()

    assert all(after[name] == before[name] for name in ("kernels_compiled", "allocations", "host_ops"))
    assert after["syncs"] - before["syncs"] == 1


def test_jit_refuses_what_is_not_callable():
    with pytest.raises(TypeError, match="needs a function"):
        jit(3)
