"""What the parity cases cannot see: the graphs that ops make, their errors, and where NumPy is the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_gpubackend
from keras_gpubackend import ir
from keras_gpubackend.core import Trace, TracedValueError
from keras_gpubackend.runtime.selection import use_device
from keras_gpubackend.src.ops import numpy as backend

examples = settings(max_examples=200, deadline=None, derandomize=True)


@pytest.fixture(autouse=True, scope="module")
def on_the_reference():
    with use_device("reference"):
        yield


def graph_of(function, *shapes):
    with Trace() as trace:
        return trace.graph([function(*(trace.argument(shape, "float32") for shape in shapes))])[0]


def work(graph):
    return [
        node.op for node in graph.nodes if node.op not in ("reshape", "broadcast", "identity", "constant")
    ]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "transposes", "product"),
    [
        ("abc,cde->abde", [(2, 3, 5), (5, 4, 7)], 0, (6, 28)),
        ("abcd,cde->abe", [(2, 3, 4, 7), (4, 7, 5)], 0, (6, 5)),
        ("cd,abc->abd", [(5, 7), (2, 3, 5)], 0, (6, 7)),
        ("aecd,abcd->acbe", [(2, 9, 4, 7), (2, 3, 4, 7)], 2, (2, 4, 3, 9)),
        ("acbe,aecd->abcd", [(2, 4, 3, 9), (2, 9, 4, 7)], 2, (2, 4, 3, 7)),
    ],
)
def test_einsum_is_one_matmul_with_the_free_axes_folded(subscripts, shapes, transposes, product):
    graph = graph_of(lambda a, b: ops.einsum(subscripts, a, b), *shapes)

    assert sorted(work(graph)) == ["matmul"] + ["transpose"] * transposes
    assert [node.outputs[0].shape for node in graph.nodes if node.op == "matmul"] == [product]


def test_einsum_of_a_chain_does_the_small_matmul_first():
    graph = graph_of(lambda *xs: ops.einsum("ij,jk,k->i", *xs), (50, 60), (60, 70), (70,))

    assert [node.outputs[0].size for node in graph.nodes if node.op == "matmul"] == [60, 50]


@examples
@given(st.lists(st.text("abcd", max_size=4), min_size=1, max_size=4), st.data())
def test_any_einsum_agrees_with_numpy(terms, data):
    letters = data.draw(st.permutations(sorted(set("".join(terms)))))
    subscripts = ",".join(terms) + "->" + "".join(letters[: data.draw(st.integers(0, 4))])
    dtype, rng = data.draw(st.sampled_from(["float32", "int8", "uint8", "bool"])), np.random.default_rng(0)
    operands = []
    for term in terms:
        sizes = {c: data.draw(st.sampled_from([n, n, 1])) for c, n in zip("abcd", (2, 3, 4, 5))}
        operands.append(rng.integers(0, 9, [sizes[c] for c in term]).astype(dtype))

    expected = np.einsum(subscripts, *(x.astype("int32" if dtype == "int8" else dtype) for x in operands))
    np.testing.assert_array_equal(ops.einsum(subscripts, *operands).numpy(), expected, strict=True)


@examples
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), min_size=2, max_size=2),
    st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]),
)
def test_padding_of_any_width_agrees_with_numpy(shape, widths, mode):
    x = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    options = {"constant_values": ((1, 2), (3, 4))} if mode == "constant" else {}

    np.testing.assert_array_equal(backend.pad(x, widths, mode, **options), np.pad(x, widths, mode, **options))


@pytest.mark.parametrize(("exponent", "products"), [(2, 1), (2.0, 1), (3, 2), (4, 2), (10, 4)])
def test_an_integer_power_becomes_multiplications(exponent, products):
    assert work(graph_of(lambda x: x**exponent, (3,))) == ["mul"] * products


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 1:, ::-1],
        lambda x: x[:, -1],
        lambda x: ops.mean(x, axis=0),
        lambda x: ops.reshape(x, (-1, 3)),
        lambda x: ops.tile(x, (2, 1, 1)),
        lambda x: ops.repeat(x, 2, axis=0),
        lambda x: ops.pad(x, ((0, 0), (1, 1), (0, 0)), "reflect"),
        lambda x: ops.zeros((ops.shape(x)[0], 4)),
        lambda x: ops.arange(ops.shape(x)[1]),
        lambda x: ops.ones((99, 3))[: ops.shape(x)[1]],
        lambda x: ops.tril(ops.einsum("bqd,bkd->bqk", x, x)),
        lambda x: ops.einsum("bqd,bde->bqe", x, ops.ones((1, 3, 2))),
        lambda x: ops.take(ops.ones((7, 2)), ops.argmax(x, axis=-1), axis=0),
    ],
)
def test_another_batch_size_and_length_give_the_same_graph_with_the_same_dynamic_dimensions(function):
    def outline(batch, length):
        graph = graph_of(function, (ir.Dim.named("batch", batch), ir.Dim.named("time", length), 3))
        assert ir.is_dynamic(*graph.outputs[0].shape)
        return [(node.op, [ir.nominal(n) for n in node.outputs[0].shape]) for node in graph.nodes]

    assert outline(1, 5) == outline(8, 8) == outline(3, 17)


@pytest.mark.parametrize(
    "function",
    [
        *(ops.array, ops.copy, ops.real, ops.abs, ops.round, ops.trunc, ops.ravel, ops.squeeze, ops.view),
        lambda x: x[...],
        lambda x: x**1,
        lambda x: x.astype(x.dtype),
        lambda x: ops.clip(x, None, None),
        lambda x: ops.sum(x, axis=()),
        lambda x: ops.einsum("i->i", x),
        lambda x: ops.concatenate([x]),
        lambda x: ops.array_split(x, 1)[0],
        lambda x: ops.roll(x, 0, axis=0),
        lambda x: backend.diff(x, 0),
        lambda x: backend.pad(x, 0, "reflect"),
    ],
)
def test_an_op_with_nothing_to_do_returns_a_new_tensor(function):
    x = ops.arange(3)

    assert function(x) is not x  # Keras would attach the result's mask to the input.


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("nonzero", ops.nonzero),
        ("unique", ops.unique),
        ("bincount", ops.bincount),
        ("repeat", lambda x: ops.repeat(x, x)),
        ("arange", lambda x: ops.arange(x[0])),
        ("zeros", lambda x: ops.zeros(x)),
    ],
)
def test_a_shape_that_depends_on_traced_data_is_an_error_that_names_the_op(name, function):
    with Trace() as trace, pytest.raises(TracedValueError, match=rf"\[{name}\].*run_eagerly"):
        function(trace.argument((3,), "int32"))


def test_nonzero_counts_as_a_host_op(device):
    x = ops.convert_to_tensor([0, 2, 3])
    before = keras_gpubackend.stats()["host_ops"]

    assert ops.nonzero(x)[0].tolist() == [1, 2]
    assert keras_gpubackend.stats()["host_ops"] == before + 1


def test_statistics_of_float16_do_not_overflow_on_the_way():
    x = np.tile(np.float16([1000, -1000, np.nan]), 30_000)
    present = x[~np.isnan(x)]

    assert float(ops.std(present)) == float(ops.nanstd(x)) == 1000
    assert float(ops.mean(abs(present))) == float(ops.nanmean(abs(x))) == 1000
    assert float(ops.average(abs(present), weights=abs(present))) == 1000


def test_variance_stays_right_when_the_mean_is_large():
    x = np.float32([1e6 - 1, 1e6, 1e6 + 1])

    assert float(ops.var(x)) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("one term for each operand", lambda x: ops.einsum("ij,jk", x)),
        ("'j' stands for both 3 and 2", lambda x: ops.einsum("ij,jk", x, x)),
        ("output must appear", lambda x: ops.einsum("ij->k", x)),
        ("agree on k", lambda x: x @ x),
        ("same sizes", lambda x: ops.dot(x, x)),
        ("each axis once", lambda x: ops.sum(x, axis=(0, -2))),
        ("out of bounds", lambda x: ops.mean(x, axis=2)),
        ("Cannot squeeze", lambda x: ops.squeeze(x, 0)),
        ("array_split", lambda x: ops.split(x, 2, axis=1)),
        ("must be integers", lambda x: ops.take(x, x)),
        ("must not be negative", lambda x: ops.pad(x, ((0, -1), (0, 0)))),
    ],
)
def test_bad_arguments_get_an_error_that_says_what_is_wrong(message, function):
    with pytest.raises((TypeError, ValueError), match=message):
        function(ops.ones((2, 3)))
