"""Turns the graph of a whole batch into the graph of one rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.distribution.exchange import Exchange, Piece, Shard
from keras_gpubackend.distribution.layout import Layout
from keras_gpubackend.distribution.order import Bucket, Finish, Start, in_order
from keras_gpubackend.distribution.world import World
from keras_gpubackend.ir import Dim, Graph, Node, Shape, Type, Value, dtypes
from keras_gpubackend.ir.sharding import (
    PARTIAL_SUM,
    REPLICATED,
    Partial,
    Sharded,
    Sharding,
    quotient,
    rescaled,
    rescaled_params,
)

TOKEN = Type((0,), "int32")


@dataclass(frozen=True)
class BatchShards:
    """How many rows of the batch each rank has, and the positions of the graph inputs that are sharded."""

    counts: tuple[int, ...]
    inputs: tuple[int, ...]


def partition(graph: Graph, shares: BatchShards, world: World) -> tuple[Graph, list[Exchange]]:
    """Return this rank's graph and its exchanges, which are the same on every rank.

    The graph takes this rank's shard, and returns replicated outputs. An extra output, the empty token, keeps
    the collectives alive and in order even if this rank does not use their results.
    """
    collectives = _Collectives(world)
    if sum(shares.counts) < 2:
        inputs, outputs = _on_one_rank(graph, shares, collectives)
    else:
        places = [
            Sharded(0) if position in shares.inputs else REPLICATED for position in range(len(graph.inputs))
        ]
        layout = Layout(graph, places, graph.inputs[shares.inputs[0]].shape[0])
        layout.settle([REPLICATED] * len(graph.outputs))
        inputs, outputs = _Partitioner(layout, shares.counts, collectives).write()
    return Graph(inputs, [*outputs, collectives.token]), collectives.exchanges


class _Collectives:
    """Creates collective nodes, each of which takes the token of the one before."""

    def __init__(self, world: World) -> None:
        self.world, self.token = world, _full(TOKEN.shape, 0, TOKEN.dtype)
        self.exchanges: list[Exchange] = []

    def start(self, values: Sequence[Value], pieces: Sequence[Piece]) -> Exchange:
        self.exchanges.append(exchange := Exchange(self.world, pieces))
        self._call(exchange.start, values, [])
        return exchange

    def finish(self, exchange: Exchange) -> list[Value]:
        return self._call(exchange.finish, [], [Type(piece.shape, piece.dtype) for piece in exchange.pieces])

    def _call(self, function: Any, operands: Sequence[Value], results: list[Type]) -> list[Value]:
        params = {"function": function, "meanwhile": self.world.work_while, "results": tuple(results)}
        self.token, *outputs = ir.apply_many("collective", self.token, *operands, **params)
        return outputs


def _on_one_rank(
    graph: Graph, shares: BatchShards, collectives: _Collectives
) -> tuple[list[Value], list[Value]]:
    """A batch of one looks like broadcasting and cannot be sharded, so one rank runs the whole step."""
    is_mine = collectives.world.rank == shares.counts.index(max(shares.counts))
    inputs = [
        Value((0, *x.shape[1:]) if position in shares.inputs and not is_mine else x.shape, x.dtype)
        for position, x in enumerate(graph.inputs)
    ]
    outputs = graph.inline(inputs) if is_mine else [_full((0,), 0, y.dtype) for y in graph.outputs]
    pieces = [Piece(y.shape, y.dtype, Shard(1, 1, 0, is_mine)) for y in graph.outputs]
    return inputs, collectives.finish(collectives.start(outputs, pieces))


class _Partitioner:
    def __init__(self, layout: Layout, counts: Sequence[int], collectives: _Collectives) -> None:
        self.layout, self.counts, self.collectives, self.rank = (
            layout,
            counts,
            collectives,
            collectives.world.rank,
        )
        first, count = sum(counts[: self.rank]), counts[self.rank]
        self.first = Dim.named("first", first) if first else 0
        self.count = Dim.named("share", count) if count > 1 else count
        self.made: dict[tuple[Value, Sharding], Value] = {}

    def write(self) -> tuple[list[Value], list[Value]]:
        """Return the inputs and the outputs of this rank's graph."""
        graph, places = self.layout.graph, self.layout.places
        inputs = [Value(self._shape(x, places[x]), x.dtype) for x in graph.inputs]
        self.made.update(((x, places[x]), own) for x, own in zip(graph.inputs, inputs))
        started: dict[Bucket, Exchange] = {}
        for step in in_order(self.layout):
            if isinstance(step, Start):
                values = step.bucket.values
                own = [self.made[x, places[x]] for x in values]
                started[step.bucket] = self.collectives.start(own, [*map(self._piece, values)])
            elif isinstance(step, Finish):
                for x, y in zip(step.bucket.values, self.collectives.finish(started[step.bucket])):
                    if isinstance(place := places[x], Partial) and y.shape != x.shape:
                        y = ir.apply("reduce", y, op=place.op, axes=(0,))
                    self.made[x, REPLICATED] = y
            else:
                token = ir.origin.set(step.origin)
                results = zip(step.outputs, self._copy(step))
                self.made.update(((y, places[y]), own) for y, own in results)
                ir.origin.reset(token)
        return inputs, [self._get(y, place) for y, place in zip(graph.outputs, self.layout.outputs)]

    def _copy(self, node: Node) -> Sequence[Value]:
        route = self.layout.routes[node]
        operands = [self._get(x, place) for x, place in zip(node.inputs, route.operands)]
        y, place = node.outputs[0], route.results[0]
        params = rescaled_params(node, place, self.layout.rows, self.count)
        if route.bodies:
            bodies = tuple(
                Graph(*_Partitioner(body, self.counts, self.collectives).write()) for body in route.bodies
            )
            names = ("test", "body")[-len(bodies) :]
            params.update({"branches": bodies} if node.op == "cond" else zip(names, bodies))
        elif node.primitive.reduces and isinstance(place, Partial) and not operands[0].size:
            return [_full(y.shape, dtypes.identity(place.op, y.dtype), y.dtype)]
        return ir.apply_many(node.op, *operands, **params)

    def _get(self, x: Value, place: Sharding) -> Value:
        """Return this rank's part of `x` sharded as `place`, taking it from the whole value if necessary."""
        if (x, place) not in self.made:
            whole = self.made[x, REPLICATED]
            if isinstance(place, Sharded):
                before, after = self._around(x, place)
                blocks = ir.apply("reshape", whole, shape=(before, self.layout.rows, after))
                where = {"starts": (0, self.first, 0), "steps": (1, 1, 1)}
                own = ir.apply("slice", blocks, shape=(before, self.count, after), **where)
                self.made[x, place] = ir.apply("reshape", own, shape=self._shape(x, place))
            else:
                self.made[x, place] = _full(x.shape, 0, x.dtype) if self.rank else whole
        return self.made[x, place]

    def _piece(self, x: Value) -> Piece:
        place = self.layout.places[x]
        if isinstance(place, Sharded):
            return Piece(
                x.shape, x.dtype, Shard(self._around(x, place)[0], self.layout.rows, self.first, self.count)
            )
        if (
            place == PARTIAL_SUM and x.dtype in dtypes.FLOATS and x.dtype != "float64"
        ):  # We all-reduce in float32.
            return Piece(x.shape, x.dtype)
        # MPI's other reductions have their own rules for NaN and overflow, so gather and reduce locally.
        ranks = len(self.counts)
        return Piece((ranks, *x.shape), x.dtype, Shard(1, ranks, self.rank, 1))

    def _around(self, x: Value, split: Sharded) -> tuple[int, int]:
        """Return (before, after) such that `x` can be reshaped to (before, rows, after)."""
        outer = quotient(x.shape[split.axis], self.layout.rows * split.inner)
        return math.prod(x.shape[: split.axis]) * outer, split.inner * math.prod(x.shape[split.axis + 1 :])

    def _shape(self, x: Value, place: Sharding) -> Shape:
        return rescaled(x.shape, place, self.layout.rows, self.count)


def _full(shape: Shape, value: float, dtype: str) -> Value:
    return ir.apply("broadcast", ir.constant(value, dtype), shape=shape)
