"""`vmap` gives what a loop gives."""

import itertools

import numpy as np
import pytest

from keras_gpubackend import ir
from keras_gpubackend.core import Cell, Tensor, Trace, lax
from keras_gpubackend.transforms.gradient import vjp, with_gradient
from keras_gpubackend.transforms.vectorize import vmap
from tests.support.primitive_cases import DIFFERENTIABLE, OTHERS, values

pytestmark = pytest.mark.usefixtures("on_reference")
CASES = DIFFERENTIABLE | OTHERS
LOOPED = ("scan", "while", "host")


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_a_loop_whichever_arguments_are_mapped(name):
    function, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    positions = range(len(shapes))
    for mapped in {tuple(positions), *itertools.combinations(positions, 1)}:
        tensors = [Tensor.of(values(rng, (3, *s) if i in mapped else s)) for i, s in enumerate(shapes)]

        def once(xs, rows, mapped=mapped):
            return function(*(dict(enumerate(xs)) | dict(zip(mapped, rows))).values())

        def vectorized(*xs, mapped=mapped):
            return vmap(lambda *rows: [once(xs, rows)], [xs[i] for i in mapped])

        def looped(*xs, mapped=mapped):
            return [lax.stack([once(xs, [lax.take(xs[i], Tensor.of(n)) for i in mapped]) for n in range(3)])]

        (found, found_pullback), (wanted, wanted_pullback) = vjp(vectorized, *tensors), vjp(looped, *tensors)
        if name in DIFFERENTIABLE:
            upstreams = [Tensor.of(values(rng, wanted[0].shape))]
            found, wanted = found + found_pullback(upstreams), wanted + wanted_pullback(upstreams)
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith(LOOPED)])
def test_nothing_but_control_flow_becomes_a_loop_and_the_batch_stays_dynamic(name):
    function, *shapes = CASES[name]
    with Trace() as trace:
        tensors = [trace.argument((ir.Dim.named("batch", 7), *shape), "float32") for shape in shapes]
        graph, _ = trace.graph(vmap(lambda *rows: [function(*rows)], tensors))
    assert all(node.op != "scan" for node in graph.nodes)
    assert ir.is_dynamic(graph.outputs[0].shape[0])


def test_vmap_keeps_a_custom_vjp():
    def reversed_gradient(x):
        return with_gradient([x], [x], lambda upstreams, *_: [lax.flip(upstreams[0], 0)])

    _, pullback = vjp(lambda xs: vmap(reversed_gradient, [xs]), Tensor.of(np.zeros((2, 2))))
    assert pullback([Tensor.of([[1.0, 2], [3, 4]])])[0].numpy().tolist() == [[2, 1], [4, 3]]


def test_a_cell_may_be_written_once_for_all_rows_but_not_for_each():
    cell, xs = Cell(Tensor.of(0.0)), Tensor.of([1.0, 2.0])
    vmap(lambda x: [cell.write(lax.add(cell.read(), 1)) or x], [xs])
    assert float(cell.read()) == 1
    with pytest.raises(ValueError, match=r"keras\.ops\.map"):
        vmap(lambda x: [cell.write(x) or x], [xs])


def test_unequal_batch_sizes_are_refused():
    with pytest.raises(ValueError, match="first axes have the same size"):
        vmap(lambda a, b: [a], [Tensor.of([1, 2]), Tensor.of([1, 2, 3])])
