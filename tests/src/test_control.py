"""Keras's control flow and gradient functions, eagerly and compiled."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_gpubackend
from keras_gpubackend import GradientTape, ir, jit
from keras_gpubackend.core import Tensor, Trace, array
from keras_gpubackend.runtime.selection import use_device
from keras_gpubackend.transforms.compiled import Compiled
from keras_gpubackend.transforms.gradient import vjp
from tests.support.primitive_cases import DIFFERENTIABLE, OTHERS, values

pytestmark = pytest.mark.usefixtures("on_reference")
tensor = ops.convert_to_tensor


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Call a function of tensors, and return its results as nested lists."""

    def call(function, *arguments):
        function = jit(function) if request.param == "compiled" else function
        results = function(*map(tensor, arguments))
        return keras.tree.map_structure(lambda y: None if y is None else y.numpy().tolist(), results)

    return call


def test_scan_takes_nested_structures_in_either_direction(run):
    def function(xs):
        def step(carry, x):
            return ({"sum": carry["sum"] + x[0] * x[1]}, (carry["sum"], None))

        return [ops.scan(step, {"sum": 0.0}, (xs, xs), reverse=reverse) for reverse in (False, True)]

    assert run(function, [1.0, 2, 3]) == [({"sum": 14}, ([0, 1, 5], None)), ({"sum": 14}, ([13, 9, 0], None))]


def test_a_loop_variable_that_starts_as_a_python_number_takes_the_dtype_of_the_body(run):
    assert run(lambda x: ops.fori_loop(0, 3, lambda i, total: total + x, 0), 0.5) == 1.5


def test_a_scan_of_no_steps_returns_its_carry_and_passes_its_gradient(run):
    def loop(x):
        return ops.scan(lambda carry, row: (carry * row * x, carry), x, ops.zeros((0,)))

    assert run(lambda x: (*loop(x), ops.grad(lambda x: loop(x)[0])(x)), 2.0) == (2, [], 1)


def test_fori_loop_takes_bounds_that_are_computed(run):
    assert run(lambda n: ops.fori_loop(n - 2, n + 1, lambda i, total: total + i, 0), 5) == 12


def test_switch_clamps_its_index_and_passes_operands(run):
    def pick(i, x):
        return ops.switch(i, [lambda y: y + 1, lambda y: y * 10, lambda y: -y], x)

    assert [run(pick, i, 2.0) for i in (-1, 1, 9)] == [3, 20, -2]


def test_the_branch_not_taken_leaks_no_nan_into_a_gradient(run):
    def safe_root(x):
        return ops.cond(x > 0, lambda: ops.sqrt(x), lambda: x * 3)

    assert [run(ops.grad(safe_root), x) for x in (-4.0, 4.0)] == [3, 0.25]


def test_a_variable_is_written_only_by_the_branch_that_is_taken(run):
    a, b = keras.Variable(1.0), keras.Variable(1.0)

    def function(x):
        ops.cond(x > 0, lambda: a.assign_add(x), lambda: b.assign(a * x))
        return a + b

    assert [run(function, x) for x in (2.0, -1.0)] == [4, 0]


def test_a_variable_written_in_nested_loops_is_carried_and_the_body_is_traced_once(run):
    count, calls = keras.Variable(0.0), []

    def inner(i, total):
        calls.append(i)
        count.assign_add(1)
        return total + count

    def function(zero):
        before = count.value
        return ops.fori_loop(0, 2, lambda i, total: ops.fori_loop(0, 3, inner, total + before), zero)

    assert (run(function, 0.0), float(count), len(calls)) == (21, 6, 1)


def test_random_draws_in_a_loop_are_those_of_a_python_loop(run):
    seeds, same_seeds = keras.random.SeedGenerator(1), keras.random.SeedGenerator(1)
    draws = run(lambda xs: ops.map(lambda _: keras.random.uniform((), seed=seeds), xs), [0, 0, 0])
    assert draws == [float(keras.random.uniform((), seed=same_seeds)) for _ in range(3)]
    np.testing.assert_array_equal(seeds.state, same_seeds.state)


def test_the_test_of_a_while_loop_may_write_a_variable(run):
    asked = keras.Variable(0.0)

    def goes_on(total):
        asked.assign_add(1)
        return asked < 4

    assert run(lambda zero: ops.while_loop(goes_on, lambda total: total + asked, zero), 0.0) == 6
    assert float(asked) == 4


def test_a_variable_read_in_loops_and_branches_gets_its_gradient(run):
    w = keras.Variable(2.0)

    def function(x):
        with GradientTape() as tape:
            y = ops.fori_loop(0, 3, lambda i, y: ops.cond(i > 0, lambda: y * w, lambda: y + w), x)
        return tape.gradient(y, w)

    assert run(function, 1.0) == 16  # Of (1 + w) * w * w.


def double_until_ten(x, **bound):
    return ops.while_loop(lambda y: y < 10, lambda y: y * x, 1.0, **bound)


def test_a_bounded_while_loop_has_gradients_whether_or_not_it_reaches_the_bound(run):
    slopes = [ops.grad(lambda x, n=n: double_until_ten(x, maximum_iterations=n)) for n in (3, 9)]
    assert run(lambda x: [slope(x) for slope in (*slopes, ops.grad(slopes[1]))], 2.0) == [12, 32, 48]


def test_an_unbounded_while_loop_has_a_gradient_eagerly_and_says_what_to_do_when_compiled():
    assert float(ops.grad(ops.grad(double_until_ten))(2.0)) == 48
    with pytest.raises(TypeError, match="maximum_iterations"):
        jit(ops.grad(double_until_ten))(tensor(2.0))


def test_a_while_loop_off_the_path_of_the_gradient_does_not_stop_it(run):
    def step(carry, _):
        return ((carry[0] * 2, double_until_ten(carry[0])), None)

    assert run(ops.grad(lambda x: ops.scan(step, (x, x), length=2)[0][0]), 2.0) == 4


def test_eager_bodies_may_branch_in_python():
    def absolute(x):
        return x if x > 0 else -x

    assert ops.map(absolute, tensor([1.0, -2])).numpy().tolist() == [1, 2]
    assert ops.vectorized_map(absolute, tensor([1.0, -2])).numpy().tolist() == [1, 2]
    assert float(ops.while_loop(lambda x: x < 5, lambda x: absolute(x) * 2, -1.0)) == 8


@pytest.mark.parametrize("length", [1, 2, 7, 12])
def test_associative_scan_keeps_the_order_of_its_operands(length):
    matrices = np.random.default_rng(0).random((length, 2, 2), "float32")
    expected = [np.linalg.multi_dot([np.eye(2), *matrices[: n + 1]]) for n in range(length)]
    np.testing.assert_allclose(ops.associative_scan(ops.matmul, matrices), expected, 1e-5)
    backwards = ops.associative_scan(ops.add, matrices.T, reverse=True, axis=-1)
    np.testing.assert_allclose(backwards, np.cumsum(matrices[::-1], 0)[::-1].T, 1e-5)


@ops.custom_gradient
def cube_with_doubled_gradient(x, label):
    square = x * x
    return square * x, lambda upstream: (6 * square * upstream, None)


@pytest.mark.parametrize("apply", [lambda f, xs: f(xs), ops.map, ops.vectorized_map])
def test_a_custom_gradient_may_close_over_tensors_and_be_differentiated(run, apply):
    slope = ops.grad(lambda xs: apply(lambda x: cube_with_doubled_gradient(x, "static"), xs))
    assert run(lambda xs: [slope(xs), ops.grad(slope)(xs)], [1.0, 2]) == [[6, 24], [12, 24]]


def test_a_custom_gradient_may_have_the_signature_of_pytorch(run):
    rounded = ops.custom_gradient(lambda x: (ops.round(x), lambda *args, upstream: upstream * args[0]))
    assert run(ops.grad(rounded), 1.5) == 1.5


def test_remat_repeats_the_same_dropout_in_the_backward_pass(run):
    seeds = keras.random.SeedGenerator(0)

    def function(x):
        with GradientTape() as tape:
            tape.watch(x)
            y = keras.remat(lambda x: keras.random.dropout(x, 0.5, seed=seeds))(x)
        return y, tape.gradient(y, x)

    y, gradient = run(function, np.ones(40, "float32"))
    assert y == gradient and set(y) == {0, 2}
    assert run(function, np.ones(40, "float32"))[0] != y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.scan(lambda c, r: (ops.stack([c, c]), r), x[0], x), r"float32\[\].*float32\[2\]"),
        (lambda x: ops.scan(lambda c, r: ((c, c), r), x[0], x), "same structure"),
        (lambda x: ops.scan(lambda c, r: (c, r), 0.0, (x, x[:1])), "same size"),
        (lambda x: ops.scan(lambda c, r: (c, r), 0.0, x, length=5), "`length` is 5"),
        (lambda x: ops.while_loop(lambda y: y < 3, lambda y: y + 1, x), "must be a scalar"),
        (lambda x: ops.cond(x[0] > 0, lambda: x, lambda: x[0]), "same shapes and dtypes"),
        (lambda x: ops.cond(x[0] > 0, lambda: {"a": x}, lambda: {"b": x}), "same structure"),
        (lambda x: ops.grad(ops.square)(ops.cast(x, "int32")), "Only floats"),
    ],
)
def test_misuse_is_explained(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jit(function)(tensor([1.0, 2.0]))


def scans(function, *shapes):
    with Trace() as trace:
        graph, _ = trace.graph(keras.tree.flatten(function(*(trace.argument(s, "float32") for s in shapes))))
    return [node for node in graph.nodes if node.op == "scan"]


def body_ops(scan):
    return [node.op for node in scan.params["body"].nodes]


def test_invariant_work_and_unchanged_carries_leave_the_loop():
    def step(i, state):
        return (state[0] * ops.exp(state[1]), state[1])

    [scan] = scans(lambda x, w: ops.fori_loop(0, 5, step, (x, w)), (3,), (3,))
    assert "exp" not in body_ops(scan) and scan.params["carries"] == 2  # The counter and x.


def test_ops_map_needs_no_loop_unless_its_intermediates_are_large():
    assert not scans(lambda xs, w: ops.map(lambda x: ops.tanh(x @ w), xs), (9, 8), (8, 8))
    [scan] = scans(lambda xs, w: ops.map(lambda x: ops.max(x @ w), xs), (9, 8), (8, 1000))
    assert "matmul" in body_ops(scan)


def test_a_buffer_that_a_loop_fills_is_not_saved_for_every_step():
    def fill(xs):
        def step(i, buffer):
            return ops.slice_update(buffer, (i,), ops.sin(ops.slice(xs, (i,), (1,))))

        return ops.fori_loop(0, 50, step, ops.zeros_like(xs))

    for scan in scans(ops.grad(fill), (50,)):
        assert max(y.size for y in scan.outputs) == 50


def test_carries_and_rows_that_nothing_reads_are_dropped():
    def function(arguments):
        [xs] = arguments

        def step(state, x):
            return ((state[0] + state[1], x[0], state[2] + x[1]), state[2] * 2)

        return [ops.scan(step, (0.0, 0.0, 0.0), (xs, ops.exp(xs)))[0][0]]

    compiled = Compiled(function, [ir.Type((3,), "float32")], None)
    [scan] = [node for node in compiled.program.graph.nodes if node.op in ("scan", "exp")]
    assert len(scan.outputs) == 2
    assert float(compiled([tensor([1.0, 2, 4]).array])[0]) == 3


def test_an_eager_loop_is_compiled_once(kernel_device):
    def call(x):
        return ops.scan(lambda carry, row: (ops.relu(carry + row), None), x[0], x)[0].numpy()

    call(tensor([1.0, 2]))
    misses = array._program.cache_info().misses
    assert call(tensor([3.0, 4])) == 10
    assert array._program.cache_info().misses == misses


def test_an_eager_while_loop_over_tiny_values_needs_no_kernel(kernel_device, monkeypatch):
    monkeypatch.delenv("GPUBACKEND_STRICT")
    launches = keras_gpubackend.stats()["launches"]
    assert float(double_until_ten(tensor(2.0))) == 16
    assert keras_gpubackend.stats()["launches"] == launches


ON_DEVICES = ["reverse scan", "branching scan", "while", "unbounded while"]
ON_DEVICES_TOO = ["scan", "convolving scan", "indexing scan", "nested scan", "remat", "cumulate prod True"]


@pytest.mark.parametrize(
    "name", [*ON_DEVICES, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ON_DEVICES_TOO)]
)
def test_loops_and_their_gradients_match_the_reference(device, name):
    function, *shapes = (DIFFERENTIABLE | OTHERS)[name]
    rng = np.random.default_rng(0)
    arguments = [Tensor.of(values(rng, shape)) for shape in shapes]

    def with_gradients(*xs):
        outputs, pullback = vjp(lambda *ys: [function(*ys)], *xs)
        return outputs + pullback(outputs)

    with use_device("reference"):
        expected = with_gradients(*arguments)
    for found, wanted in zip(jit(with_gradients)(*arguments), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=1e-6)


def doubling(upstream):
    return 2 * upstream


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("how", ["closure", "variable", "keyword", "keyword-only", "in an inner loop"])
def test_a_tensor_that_a_custom_gradient_leaves_out_gets_the_ordinary_gradient(run, how, looped):
    weight = keras.Variable(3.0)

    def function(x):
        def apply(x):
            scale = weight if how == "variable" else weight * 1
            if how == "keyword":
                return ops.custom_gradient(lambda x, by: (x * by, doubling))(x, by=scale)
            if how == "keyword-only":
                return ops.custom_gradient(lambda x, *, by, flag: (x * by, doubling))(x, by=weight, flag=True)
            if how == "in an inner loop":
                return ops.custom_gradient(lambda x: (ops.map(lambda row: row * scale, x), doubling))(x)
            return ops.custom_gradient(lambda x: (x * scale, doubling))(x)

        with GradientTape() as tape:
            tape.watch(x)
            y = ops.map(apply, x) if looped else apply(x)
        return tape.gradient(y, [x, weight])

    assert run(function, [[1.0, 2.0], [3.0, 4.0]]) == [[[2, 2], [2, 2]], 10]


def test_a_custom_gradient_may_cover_keywords_in_the_order_of_the_parameters(run):
    @ops.custom_gradient
    def product(x, b, a):
        return x * b * a, lambda upstream: (upstream * 5, upstream * 6, upstream * 7)

    def function(*values):
        return ops.grad(lambda x, b, a: product(x, a=a, b=b), (0, 1, 2))(*values)

    assert run(function, 1.0, 2.0, 3.0) == (5, 6, 7)


def test_a_custom_gradient_gives_nothing_to_what_only_its_rule_uses_or_what_is_stopped(run):
    def function(x, slope, stopped):
        clipped = ops.custom_gradient(lambda x: (x * ops.stop_gradient(stopped), lambda g: g * slope))
        with GradientTape() as tape:
            tape.watch([x, slope, stopped])
            y = clipped(x)
        return tape.gradient(y, [x, slope, stopped])

    assert run(function, 1.0, 2.0, 3.0) == [2, None, None]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("unroll", "calls"), [(True, 3), (3, 3), (2, 1), (1, 1), (False, 1)])
def test_a_scan_that_is_wholly_unrolled_runs_its_python_for_each_step(run, unroll, calls, reverse):
    seen = []

    def step(total, x):
        seen.append(x)
        return total + x * len(seen), x * len(seen)

    factors = ([1, 2, 3] if calls == 3 else [1, 1, 1])[:: -1 if reverse else 1]
    rows = [x * factor for x, factor in zip([1, 10, 100], factors)]
    results = run(lambda xs: ops.scan(step, 0.0, xs, reverse=reverse, unroll=unroll), [1.0, 10.0, 100.0])
    assert results == (sum(rows), rows) and len(seen) == calls


def carry_of_plain_rows(x):
    """The first carry's rows are a plain number, and are summed."""
    first = ops.convert_to_tensor(np.arange(24, dtype="float32").reshape(6, 4))
    return ops.scan(lambda state, row: (row * 2, row + ops.sum(state, 0)), first, ops.swapaxes(x, 0, 1))[1]


def ones_of_batch_and_length(x):
    batch, length = x.shape[:2]

    def step(state, row):
        weights = ops.tile(ops.concatenate([ops.ones((length, 1)), ops.zeros((length, 1))], 1), (1, 2))
        mixed = (row[:, :1] * ops.ones((batch, length))) @ weights
        return (state := state / 2 + mixed + ops.concatenate([ops.ones((batch, 1)), row[:, :3]], 1)), state

    return ops.scan(step, x[:, 0], ops.swapaxes(x, 0, 1))[1]


@pytest.mark.parametrize("function", [carry_of_plain_rows, ones_of_batch_and_length])
def test_a_loop_is_right_when_sizes_only_happen_to_equal_the_batch(device, function):
    compiled = keras_gpubackend.jit(function)
    for length in (5, 3, 6):
        x = np.random.default_rng(0).standard_normal((6, length, 4), "float32")
        with keras.device("reference"):
            expected = function(ops.convert_to_tensor(x)).numpy()
        np.testing.assert_allclose(compiled(x).numpy(), expected, rtol=1e-5, atol=1e-5)
