"""Rewriting a loop's body for a share of its rows: the batch, in an RNN."""

from collections import defaultdict

from keras_gpubackend.ir import Graph, Value, apply_many, origin
from keras_gpubackend.ir.routes import (
    WHOLE,
    Place,
    Split,
    quotient,
    rescaled,
    rescaled_params,
    route_through,
    whole_route,
)


def for_share(body: Graph, rows: int, share: int, carries: int) -> Graph | None:
    """Return `body` for `share` of its `rows`, or None if they mix.

    Every output, every carry and any other input that comes out smaller has its rows one after another.
    """
    wanted: dict[Value, dict[Place, None]] = defaultdict(dict)
    for y in (*body.outputs, *body.inputs[:carries]):
        wanted[y][_outermost(y, rows)] = None
        if WHOLE in wanted[y]:
            return None
    steps = []
    for node in reversed(body.nodes):
        for position, y in enumerate(node.outputs, len(node.inputs)):
            for place in wanted[y]:
                route = (
                    route_through(node, position, place, rows)
                    if isinstance(place, Split)
                    else whole_route(node)
                )
                if route is None:
                    return None
                steps.append((node, route))
                for x, operand_place in zip(node.inputs, route.operands):
                    wanted[x][operand_place] = None
    places = [next(iter(wanted[x]), WHOLE) for x in body.inputs]
    if any(
        len(wanted[x]) > 1 or place not in (WHOLE, _outermost(x, rows))
        for x, place in zip(body.inputs, places)
    ):
        return None
    made = {(x, p): Value(rescaled(x.shape, p, rows, share), x.dtype) for x, p in zip(body.inputs, places)}
    inputs = list(made.values())
    for node, route in dict.fromkeys(reversed(steps)):
        token = origin.set(node.origin)
        operands = [made[pair] for pair in zip(node.inputs, route.operands)]
        results = apply_many(node.op, *operands, **rescaled_params(node, route.results[0], rows, share))
        made.update(zip(zip(node.outputs, route.results), results))
        origin.reset(token)
    return Graph(inputs, [made[y, _outermost(y, rows)] for y in body.outputs])


def _outermost(x: Value, rows: int) -> Split | None:
    axis = next((axis for axis, n in enumerate(x.shape) if n != 1), None)
    return None if axis is None or x.shape[axis] % rows else Split(axis, quotient(x.shape[axis], rows))
