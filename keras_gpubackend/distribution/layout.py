"""Propagates shardings through a graph. Every rank finds the same layout, whatever the size of its shard."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from keras_gpubackend import ir
from keras_gpubackend.ir import Graph, Kind, Node, Value
from keras_gpubackend.ir.sharding import (
    PARTIAL_SUM,
    REPLICATED,
    NodeSharding,
    Sharded,
    Sharding,
    is_linear,
    propagate_sharding,
    replicated,
)


class Layout:
    """A route for each node of `graph` and a sharding for each value, given the shardings of the inputs.

    The ranks never communicate inside a loop or a branch. One that would need to is replicated instead, and
    runs on the whole batch.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Sharding], rows: int, is_body: bool = False) -> None:
        self.graph = graph = Graph(graph.inputs, graph.evaluate(graph.inputs, _simplified))
        self.rows, self._is_body = rows, is_body
        self.places: dict[Value, Sharding] = dict(zip(graph.inputs, inputs, strict=True))
        self.routes: dict[Node, NodeSharding] = {}
        self._readers = Counter([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
        for node in graph.nodes:
            self._assign(node, self._route(node))
        self.outputs = [self.places[y] for y in graph.outputs]
        self.wanted: dict[Value, set[Sharding]] = defaultdict(set)
        self.exchanged: set[Value] = set()

    def settle(self, outputs: Sequence[Sharding]) -> None:
        """Fix the shardings of the outputs, and find the values that the ranks must then exchange.

        A replicated value that is only ever read sharded, such as a dropout mask, is computed sharded.
        """
        self.outputs = list(outputs)
        for y, place in zip(self.graph.outputs, outputs, strict=True):
            self.wanted[y].add(place)
        for node in reversed(self.graph.nodes):
            split = self.only_split(node.outputs[0]) if len(node.outputs) == 1 else None
            if split and (route := propagate_sharding(node, len(node.inputs), split, self.rows)):
                self._assign(node, route)
            for x, place in zip(node.inputs, self.routes[node].operands):
                self.wanted[x].add(place)
        self.exchanged = {
            x for x, places in self.wanted.items() if any(self.needs_exchange(x, p) for p in places)
        }

    def needs_exchange(self, x: Value, place: Sharding) -> bool:
        """Say whether resharding `x` to `place` needs communication."""
        return self.places[x] not in (REPLICATED, place)

    def only_split(self, x: Value) -> Sharded | None:
        """Return the sharding that all readers of a replicated value want, if they agree on one."""
        place = next(iter(self.wanted[x])) if len(self.wanted[x]) == 1 else None
        return place if self.places[x] is REPLICATED and isinstance(place, Sharded) else None

    def _assign(self, node: Node, route: NodeSharding) -> None:
        self.routes[node] = route
        self.places.update(zip(node.outputs, route.results))

    def _route(self, node: Node) -> NodeSharding:
        places = [self.places[x] for x in node.inputs]
        splits = {position: place for position, place in enumerate(places) if isinstance(place, Sharded)}
        if splits and node.op in _CONTROL_FLOW:
            operands: list[Sharding] = [splits.get(position) for position in range(len(places))]
            return _CONTROL_FLOW[node.op](node, operands, self.rows) or replicated(node)
        if splits:
            routes = (
                propagate_sharding(node, position, split, self.rows) for position, split in splits.items()
            )
            return min(filter(None, routes), key=lambda r: self._cost(node, r), default=replicated(node))
        if self._is_body:
            stays_partial = set(places) - {REPLICATED} == {PARTIAL_SUM}
        else:  # Delay an all-reduce only for a single reader, or each reader would need its own.
            stays_partial = set(places) == {PARTIAL_SUM} and all(self._readers[x] == 1 for x in node.inputs)
        if stays_partial and is_linear(node):
            return NodeSharding((PARTIAL_SUM,) * len(places), (PARTIAL_SUM,))
        return replicated(node)

    def _cost(self, node: Node, route: NodeSharding) -> int:
        return sum(x.nbytes for x, place in zip(node.inputs, route.operands) if self.needs_exchange(x, place))


def _simplified(node: Node, inputs: list[Value]) -> Sequence[Value]:
    if node.kind is Kind.MARKER:
        return inputs[: len(node.outputs)]
    if node.primitive.decomposition and not node.primitive.links(*inputs, **node.params):
        return node.graphs[0].evaluate(inputs, _simplified)  # Its decomposition may be shardable.
    return ir.apply_many(node.op, *inputs, **node.params)


def _loop(body: Graph, inputs: list[Sharding], carries: int, rows: int) -> Layout | None:
    """Iterate to a fixed point. A carry that starts replicated, like zeros, takes the body's sharding."""
    while True:
        layout = Layout(body, inputs, rows, is_body=True)
        moved = [_common_place(pair) for pair in zip(inputs[:carries], layout.outputs)]
        if moved == inputs[:carries]:
            layout.settle(moved + layout.outputs[carries:])
            return None if layout.exchanged else layout
        inputs = moved + inputs[carries:]


def _common_place(places: Sequence[Sharding]) -> Sharding:
    """Return the first of `places` that a replicated value can be resharded to without communication."""
    return next((place for place in places if isinstance(place, Sharded) or place == PARTIAL_SUM), REPLICATED)


def _scan(node: Node, operands: list[Sharding], rows: int) -> NodeSharding | None:
    carries = node.params["carries"]
    sequences = range(carries, carries + node.params["sequences"])
    if any(isinstance(place := operands[i], Sharded) and place.axis == 0 for i in sequences):
        return None
    inputs = [_shifted(place, -(i in sequences)) for i, place in enumerate(operands)]
    if not (body := _loop(node.params["body"], inputs, carries, rows)):
        return None
    for x in body.graph.inputs[carries:]:  # Slice out the shard once, before the loop.
        body.places[x] = body.only_split(x) or body.places[x]
    return NodeSharding(
        tuple(_shifted(body.places[x], i in sequences) for i, x in enumerate(body.graph.inputs)),
        tuple(_shifted(place, i >= carries) for i, place in enumerate(body.outputs)),
        (body,),
    )


def _shifted(place: Sharding, axes: int) -> Sharding:
    return Sharded(place.axis + axes, place.inner) if isinstance(place, Sharded) else place


def _while(node: Node, operands: list[Sharding], rows: int) -> NodeSharding | None:
    if not (body := _loop(node.params["body"], operands, len(node.outputs), rows)):
        return None
    inputs = tuple(body.places[x] for x in body.graph.inputs)
    test = Layout(node.params["test"], inputs, rows, is_body=True)
    test.settle([REPLICATED])
    return None if test.exchanged else NodeSharding(inputs, tuple(body.outputs), (test, body))


def _cond(node: Node, operands: list[Sharding], rows: int) -> NodeSharding | None:
    branches = [Layout(branch, operands[1:], rows, is_body=True) for branch in node.params["branches"]]
    results = tuple(map(_common_place, zip(*(branch.outputs for branch in branches))))
    for branch in branches:
        branch.settle(results)
    return (
        None
        if any(b.exchanged for b in branches)
        else NodeSharding(tuple(operands), results, tuple(branches))
    )


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond}
