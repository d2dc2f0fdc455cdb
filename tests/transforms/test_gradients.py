"""Gradients of the primitives, on the reference."""

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.core import Tape, Tensor, Trace, bind, lax, replay
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import COMPARISONS, ELEMENTWISE
from keras_gpubackend.transforms.gradient import backward, vjp, with_gradient
from keras_gpubackend.transforms.rules import RULES, NoGradientError
from tests.support.primitive_cases import DIFFERENTIABLE, on_host, values

pytestmark = pytest.mark.usefixtures("on_reference")
STEP = 2e-3


def gradients(function, *arguments):
    [output], pullback = vjp(lambda *xs: [function(*xs)], *(Tensor.of(x, "float32") for x in arguments))
    return [gradient.numpy() for gradient in pullback([lax.full(output.shape, 1, output.dtype)])]


def check_against_differences(function, arguments, rng):
    """Compare the derivative along a random direction in each argument in turn."""
    tensors = [Tensor.of(x) for x in arguments]
    outputs, pullback = vjp(function, *tensors)
    weights = [rng.uniform(0.5, 1.5, y.shape) * rng.choice([-1, 1], y.shape) for y in outputs]
    for position, gradient in enumerate(pullback([Tensor.of(w) for w in weights])):
        assert gradient.shape == tensors[position].shape
        direction = rng.uniform(0.5, 1, gradient.shape) * rng.choice([-1, 1], gradient.shape)

        def moved(step, position=position, direction=direction):
            x = Tensor.of(arguments[position] + step * direction)
            results = function(*tensors[:position], x, *tensors[position + 1 :])
            return sum(np.vdot(y.numpy(), w) for y, w in zip(results, weights))

        terms = gradient.numpy() * direction
        slope = (moved(STEP) - moved(-STEP)) / (2 * STEP)
        assert terms.sum() == pytest.approx(slope, abs=2e-3 * (1 + np.linalg.norm(terms)))


def traced(function):
    """Return `function` as a replayed graph, which is how a loop body or a branch is differentiated."""

    def run(*tensors):
        with Trace() as trace:
            outputs = function(*(trace.argument(x.shape, x.dtype) for x in tensors))
            graph, captures = trace.graph(outputs)
        return replay(graph, [*tensors, *captures])

    return run


@pytest.mark.parametrize("mode", [lambda function: function, traced], ids=["eager", "traced"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_first_and_second_derivatives_match_finite_differences(name, mode):
    function, *shapes = DIFFERENTIABLE[name]
    rng = np.random.default_rng(0)
    arguments = [values(rng, shape) for shape in shapes]
    shape = function(*map(Tensor.of, arguments)).shape

    def first_derivatives(upstream, *xs):
        return vjp(lambda *ys: [function(*ys)], *xs)[1]([upstream])

    check_against_differences(mode(lambda *xs: [function(*xs)]), arguments, rng)
    check_against_differences(mode(first_derivatives), [values(rng, shape), *arguments], rng)


def test_every_primitive_that_can_return_a_float_from_a_float_has_a_vjp_rule():
    on_bits = {name for name, allowed in ELEMENTWISE.items() if dtypes.FLOATS[0] not in allowed}
    assert (
        set(ir.PRIMITIVES) - set(RULES)
        <= {*on_bits, *COMPARISONS, "argsort", "constant", "iota", "hamming", "collective"} | LOWERED
    )


LOWERED = {name for name, primitive in ir.PRIMITIVES.items() if primitive.lowered or name == "product"}


def scatter(op):
    return lambda x, updates: lax.scatter(op, x, Tensor.of([0, 0, 1, 7]), updates)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (lax.abs, [[0, -0.0, -2]], [[1, 1, -1]]),
        (lax.maximum, [[1, 2, 3], [2, 2, 2]], [[0, 0.5, 1], [1, 0.5, 0]]),
        (lax.minimum, [[1, 2, 3], [2, 2, 2]], [[1, 0.5, 0], [0, 0.5, 1]]),
        (lambda x: lax.reduce("max", x), [[3, 1, 3]], [[0.5, 0, 0.5]]),
        (lambda x: lax.reduce("prod", x, 1), [[[2, 0, 3], [0, 5, 0]]], [[[0, 6, 0], [0, 0, 0]]]),
        (lambda x: lax.cumulate("prod", x, 0), [[2, 0, 3, 0]], [[1, 8, 0, 0]]),
        (lax.pow, [[0, 0, 0, -2], [0, 1, 2, 2]], [[0, 1, 0, -4], [0, 0, 0, np.nan]]),
        (lambda x: lax.pow(x, 2), [[0, -3]], [[0, -6]]),
        (lambda x: lax.pow(x, 0), [[0, -3]], [[0, 0]]),
        (lambda x: lax.mul(lax.select(lax.gt(x, 0), x, 0), np.inf), [[-1, 1]], [[0, np.inf]]),
        (lambda x: lax.take(x, Tensor.of([1, 1, -1, 3])), [[5, 6, 7]], [[0, 2, 0]]),
        (scatter("set"), [[1, 2, 3], [4, 5, 6, 7]], [[0, 0, 1], [0, 1, 1, 0]]),
        (scatter("max"), [[4, 9, 3], [4, 4, 6, 7]], [[1 / 3, 1, 1], [1 / 3, 1 / 3, 0, 0]]),
        (scatter("prod"), [[2, 3, 4], [0, 5, 0, 7]], [[0, 0, 1], [10, 0, 3, 0]]),
        (lambda x: lax.mul(x, lax.stop_gradient(x)), [[2, 3]], [[2, 3]]),
        (lambda x: lax.slice_axis(x, 0, 0, 0), [[2, 3]], [[0, 0]]),
    ],
)
def test_ties_and_edges_have_the_conventional_gradients(function, arguments, expected):
    for found, wanted in zip(gradients(function, *arguments), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_the_gradient_of_lgamma_is_digamma():
    [found] = gradients(lax.lgamma, [1, 0.5, 100, -0.5, 1e-3])
    np.testing.assert_allclose(found, [-0.57721566, -1.96351003, 4.60016185, 0.03648997, -1000.5756], 1e-4)


def ops_of_backward(function, *shapes):
    """Return the nodes made for the gradient in the first argument."""
    with Trace() as trace:
        first, *others = (trace.argument(shape, "float32") for shape in shapes)
        with Tape() as tape:
            for x in (first, *others):
                tape.watch(x)
            y = function(first, *others)
        with Tape() as listener:
            upstream = trace.argument(y.shape, y.dtype)
            listener.watch(upstream)
            backward(tape, [y], [upstream], [first])
    return listener.records


def test_only_the_gradients_that_were_asked_for_are_computed():
    assert [record.op for record in ops_of_backward(lax.matmul, (2, 3), (3, 4))] == ["matmul"]


def test_the_gradients_of_a_split_are_concatenated_rather_than_padded_and_added():
    ops = {record.op for record in ops_of_backward(DIFFERENTIABLE["split"][0], (3, 4))}
    assert "concatenate" in ops and not ops & {"pad", "add"}


def test_a_gradient_is_labelled_with_the_layer_of_its_op():
    def in_layer(x):
        token = ir.origin.set("dense_7")
        y = lax.exp(x)
        ir.origin.reset(token)
        return y

    assert {record.origin for record in ops_of_backward(in_layer, (3,))} == {"dense_7"}


def test_a_primal_that_is_also_closed_over_counts_once():
    x = Tensor.of(3.0)
    assert float(vjp(lambda y: [lax.mul(y, x)], x)[1]([Tensor.of(1.0)])[0]) == 3


def test_a_source_may_be_an_intermediate_and_an_unconnected_one_gets_none():
    x, unused = Tensor.of(3.0), Tensor.of(1.0)
    with Tape() as tape:
        tape.watch(x)
        square = lax.mul(x, x)
        y = lax.mul(square, 5)
    of_x, of_square, of_unused = backward(tape, [y], [Tensor.of(1.0)], [x, square, unused])
    assert (float(of_x), float(of_square), of_unused) == (30, 5, None)


def test_a_custom_rule_replaces_the_gradient_of_what_it_marks():
    def clipped(x):
        return with_gradient([lax.mul(x, 100)], [x], lambda ups, *_: [lax.minimum(ups[0], 0.25)])[0]

    assert gradients(clipped, 2.0) == [0.25]


def test_a_gradient_has_the_dtype_of_its_source():
    _, pullback = vjp(lambda x: [bind("cast", x, dtype="float32")], Tensor.of([1], "bfloat16"))
    assert pullback([Tensor.of([2.0])])[0].dtype == "bfloat16"


def test_a_chain_of_thousands_of_ops_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = lax.neg(x)
        return x

    assert gradients(chain, 1.0) == [1]


def test_a_host_function_without_a_rule_is_named_with_the_remedy():
    with pytest.raises(NoGradientError, match=r"cumulative_sums.*custom_gradient"):
        gradients(on_host, [1, 2, 3])
