"""Rewriting a loop's body for one shard of its rows. In an RNN, the rows are the batch."""

from collections import defaultdict

from keras_gpubackend.ir import Graph, Node, Value, apply_many, origin
from keras_gpubackend.ir.sharding import (
    REPLICATED,
    NodeSharding,
    Sharded,
    Sharding,
    propagate_sharding,
    quotient,
    replicated,
    rescaled,
    rescaled_params,
)


def shard_body(body: Graph, rows: int, shard_rows: int, carries: int) -> Graph | None:
    """Return `body` for `shard_rows` of its `rows`, or None if the rows depend on each other.

    Every output, every carry and every other sharded input must have the rows as its outermost axis.
    """
    # Propagate backwards the shardings in which each value is needed. The inner dict is an ordered set.
    wanted: dict[Value, dict[Sharding, None]] = defaultdict(dict)
    for y in (*body.outputs, *body.inputs[:carries]):
        wanted[y][_outermost(y, rows)] = None
        if REPLICATED in wanted[y]:
            return None
    steps = []
    for node in reversed(body.nodes):
        for position, y in enumerate(node.outputs, len(node.inputs)):
            for sharding in wanted[y]:
                if not isinstance(sharding, Sharded):
                    route = replicated(node)
                elif found := propagate_sharding(node, position, sharding, rows):
                    route = found
                else:
                    return None
                steps.append((node, route))
                for x, operand_sharding in zip(node.inputs, route.operands):
                    wanted[x][operand_sharding] = None
    shards = {}
    for x in body.inputs:
        sharding, *others = wanted[x] or [REPLICATED]
        if others or sharding not in (REPLICATED, _outermost(x, rows)):
            return None
        shards[x, sharding] = Value(rescaled(x.shape, sharding, rows, shard_rows), x.dtype)
    inputs = list(shards.values())
    for node, route in dict.fromkeys(reversed(steps)):
        token = origin.set(node.origin)
        operands = [shards[pair] for pair in zip(node.inputs, route.operands)]
        params = rescaled_params(node, route.results[0], rows, shard_rows)
        shards.update(zip(zip(node.outputs, route.results), apply_many(node.op, *operands, **params)))
        origin.reset(token)
    return Graph(inputs, [shards[y, _outermost(y, rows)] for y in body.outputs])


def scan_sharding(node: Node, rows: int) -> NodeSharding | None:
    """Return where a scan's operands and results have the rows, if its body keeps those apart."""
    body, carries, sequences = (node.params[name] for name in ("body", "carries", "sequences"))
    if not (doubled := shard_body(body, rows, 2 * rows, carries)):
        return None

    def place(x: Value, other: Value, is_stacked: bool) -> Sharding:
        found = _outermost(x, rows) if x.shape != other.shape else REPLICATED
        return found and found._replace(axis=found.axis + is_stacked)

    inputs, outputs = (
        enumerate(zip(body.inputs, doubled.inputs)),
        enumerate(zip(body.outputs, doubled.outputs)),
    )
    return NodeSharding(
        tuple(place(*pair, carries <= i < carries + sequences) for i, pair in inputs),
        tuple(place(*pair, i >= carries) for i, pair in outputs),
    )


def _outermost(x: Value, rows: int) -> Sharded | None:
    axis = next((axis for axis, n in enumerate(x.shape) if n != 1), None)
    return None if axis is None or x.shape[axis] % rows else Sharded(axis, quotient(x.shape[axis], rows))
