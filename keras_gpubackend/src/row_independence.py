"""Proves that a function computes each row of a batch independently, and alike for any batch size.

Each primitive states how its output axes are linked to its input axes, which shows that no row affects
another. That cannot show what Python did with the batch size, so the function is traced for two sizes, and
the two graphs must differ in nothing else.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gpubackend.distribution.layout import Layout
from keras_gpubackend.ir import Graph, Kind, Node, Shape
from keras_gpubackend.ir.sharding import REPLICATED, Sharded, propagate_sharding, rescaled, rescaled_params
from keras_gpubackend.transforms.compiled import Compiled

# The two sizes are primes, so no other dimension is a multiple of both, and too large for constant folding.
PROBES = 67, 1009


def result_shapes_of_a_row(trace: Callable[[int], Compiled], arguments: int) -> list[Shape] | None:
    """Return the shapes of the results for one row, or None if splitting a batch cannot be proven safe.

    `trace` takes a batch size. `arguments` counts the function's arguments, whose first axis is the batch.
    """
    layouts, constants = [], []
    for rows in PROBES:
        compiled = trace(rows)
        graph = compiled.graph()
        if compiled.writes or any(not y.shape or not y.shape[0] or y.shape[0] % rows for y in graph.outputs):
            return None
        layout = Layout(
            graph, [Sharded(0)] * arguments + [REPLICATED] * (len(graph.inputs) - arguments), rows
        )
        layout.settle([Sharded(0, int(y.shape[0]) // rows) for y in graph.outputs])
        if layout.exchanged:
            return None
        layouts.append(layout)
        constants.append(compiled.inputs([]))
    if len(constants[0]) != len(constants[1]) or not _are_alike(*layouts):
        return None
    if not all(a is b or _is_equal(a.numpy(), b.numpy()) for a, b in zip(*constants)):
        return None
    return [rescaled(y.shape, Sharded(0), rows, 1) for y in graph.outputs]


def _are_alike(a: Layout, b: Layout) -> bool:
    if _topology(a.graph) != _topology(b.graph):
        return False
    for node, counterpart in zip(a.graph.nodes, b.graph.nodes):
        route, other = a.routes[node], b.routes[counterpart]
        places = list(route.results)
        if route[:2] != other[:2] or not all(map(_are_alike, route.bodies, other.bodies)):
            return False
        if not any((*route.operands, *places)) and _shapes(node) != _shapes(counterpart):
            places = [_repeated_axis(node, counterpart, a.rows)]
            if not places[0]:
                return False
        shapes = [rescaled(y.shape, place, a.rows, b.rows) for y, place in zip(node.outputs, places)]
        params = rescaled_params(node, places[0], a.rows, b.rows)
        if shapes != [y.shape for y in counterpart.outputs] or not all(
            _is_equal(params[name], value)
            for name, value in counterpart.params.items()
            if not (route.bodies and name in ("body", "test", "branches"))
        ):
            return False
    return True


def _repeated_axis(node: Node, counterpart: Node, rows: int) -> Sharded | None:
    """Return the axis along which a batch-independent value, such as a zero state, is repeated per row."""
    axes = [
        axis for axis, (m, n) in enumerate(zip(node.outputs[0].shape, counterpart.outputs[0].shape)) if m != n
    ]
    if len(axes) != 1 or len(node.outputs) != 1:
        return None
    is_reshape = node.kind is Kind.VIEW and node.primitive.keeps_order
    return (
        Sharded(axes[0])
        if is_reshape or propagate_sharding(node, len(node.inputs), Sharded(axes[0]), rows)
        else None
    )


def _shapes(node: Node) -> list[Shape]:
    return [x.shape for x in (*node.inputs, *node.outputs)]


def _topology(graph: Graph) -> list[Any]:
    numbers = {
        x: n for n, x in enumerate([*graph.inputs, *(y for node in graph.nodes for y in node.outputs)])
    }
    steps = [(node.op, [numbers[x] for x in node.inputs]) for node in graph.nodes]
    return [*steps, *(numbers[y] for y in graph.outputs)]


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    return bool(a == b)
