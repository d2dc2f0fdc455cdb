"""Propagates the sharding of a batch through one node. The shards belong to MPI ranks or to a CPU's cores.

A *row* is one example of the batch. Only shapes and the primitives' links decide, never whether a dimension
is dynamic. A node that has no `NodeSharding` needs the whole batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_gpubackend.ir.dim import Shape, divides
from keras_gpubackend.ir.graph import Node
from keras_gpubackend.ir.primitives import Kind


class Sharded(NamedTuple):
    """Sharded along `axis`, which is (any size, the batch's rows, `inner`) flattened into one."""

    axis: int
    inner: int = 1


class Partial(NamedTuple):
    """Each rank holds a partial result, and an all-reduce with `op` gives the value."""

    op: str


REPLICATED = None  # Replicated: every rank has the whole value.
PARTIAL_SUM = Partial("sum")
Sharding = Sharded | Partial | None  # The sharding of a value.


class NodeSharding(NamedTuple):
    """Shardings of a node's operands for which it needs no communication, and those of its results."""

    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]
    bodies: tuple[Any, ...] = ()  # The layout of each subgraph.


def quotient(n: int, divisor: int) -> int:
    """Divide exactly. The result stays dynamic where the division can be done symbolically."""
    return n // divisor if divides(divisor, n) else int(n) // int(divisor)


def replicated(node: Node) -> NodeSharding:
    return NodeSharding((REPLICATED,) * len(node.inputs), (REPLICATED,) * len(node.outputs))


def propagate_sharding(node: Node, position: int, split: Sharded, rows: int) -> NodeSharding | None:
    """Return the route that shards (*operands, *results)[position] as `split`. `rows` must be 2 or more."""
    values, count = (*node.inputs, *node.outputs), len(node.inputs)
    if node.kind is Kind.VIEW and node.primitive.keeps_order:
        other = _through_reshape(split, values[position].shape, values[1 - position].shape, rows)
        return other and (NodeSharding((other,), (split,)) if position else NodeSharding((split,), (other,)))
    links = node.primitive.links(*node.inputs, **node.params)
    if (link := next((link for link in links if link[position] == split.axis), None)) is None:
        return None
    # Slicing, padding and concatenating along the axis are fine if they move whole batches.
    sizes = [x.shape[axis] for x, axis in zip(values, link) if axis is not None]
    sizes += node.params.get("starts", ())[split.axis :][:1]
    if any(int(n) % int(rows * split.inner) for n in sizes):
        return None
    # If the rows are reduced, an operand without them is the initial value, which must be counted only once.
    elsewhere = REPLICATED if link[-1] is not None else Partial(node.params.get("op", "sum"))
    places = [elsewhere if axis is None else Sharded(axis, split.inner) for axis in link]
    return NodeSharding(tuple(places[:count]), tuple(places[count:]))


def is_linear(node: Node) -> bool:
    """Say whether `node` may be applied to each rank's partial sum, before the all-reduce."""
    if not node.primitive.linear or node.params.get("op", "sum") != "sum":
        return False
    [y] = node.outputs
    keeps = all(x.dtype == y.dtype or ("float" in x.dtype and y.dtype == "float32") for x in node.inputs)
    return keeps and (node.kind is not Kind.ELEMENTWISE or all(x.size == y.size for x in node.inputs))


def rescaled(sizes: Sequence[int], place: Sharding, rows: int, count: int) -> Shape:
    """Return a shape or an offset for a shard that has `count` of the batch's `rows`."""
    axis = place.axis if isinstance(place, Sharded) else None
    return tuple(quotient(n, rows) * count if a == axis else n for a, n in enumerate(sizes))


def rescaled_params(node: Node, place: Sharding, rows: int, count: int) -> dict[str, Any]:
    """Return the parameters of `node` for a shard of `count` rows, where its result is sharded as `place`."""
    sizes = {name: node.params[name] for name in ("shape", "starts") if name in node.params}
    return node.params | {name: rescaled(each, place, rows, count) for name, each in sizes.items()}


def _through_reshape(split: Sharded, old: Shape, new: Shape, rows: int) -> Sharded | None:
    if 0 in old:
        return None
    stride = split.inner * math.prod(old[split.axis + 1 :])
    for axis, n in enumerate(new):
        after = math.prod(new[axis + 1 :])
        if int(stride) % int(after) == 0 and int(n * after) % int(stride * rows) == 0:
            return Sharded(axis, quotient(stride, after))
    return None
