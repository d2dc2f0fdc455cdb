"""Computing part of a graph in blocks of rows, so that its large temporaries never exist whole.

A *region* grows from one large value, its *seed*, along the primitives' links. It takes in every node that
reads or writes a large value with the same rows, and every node on a path between two of those. Each block is
a copy of the region that reads slices of its inputs. Results that have the rows are concatenated, and results
that reduce them, such as a weight's gradient, are accumulated in a fixed order.

The blocks are unrolled. Their offsets are kernel arguments, so blocks of one size share their kernels. Only
a region that is split into single samples, to keep it in a CPU's cache, becomes a scan.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import cast

from keras_gpubackend.compiler.lowering.batch_sharding import scan_sharding, shard_body
from keras_gpubackend.ir import (
    Dim,
    Graph,
    Kind,
    Node,
    Value,
    apply,
    apply_many,
    constant,
    dtypes,
    nominal,
    origin,
)
from keras_gpubackend.ir.dim import ceil_div, gcd, is_dynamic, is_one
from keras_gpubackend.ir.sharding import (
    NodeSharding,
    Partial,
    Sharded,
    Sharding,
    propagate_sharding,
    quotient,
    rescaled,
    rescaled_params,
)

# A matmul is wide if its result has this many elements, and is this many times as large as its left operand.
WIDE_SIZE, WIDE_RATIO = 2**26, 8
WIDE_BLOCKS = 4  # Each further block would save less, and would add a pass over the weight's gradient.
MIN_BLOCK_ROWS = 256  # A matmul with fewer rows spends its time on loading the weight.
MAX_WEIGHT_RATIO = 2  # Each sample reads the weights again, so none may be much larger than its own values.

_Split = Callable[[dict[Value, Value]], dict[Value, Value]]  # See `_Region.in_blocks`.
_COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def split_wide_matmuls(graph: Graph) -> Graph:
    """Split each wide matmul together with whatever reads its result, such as a loss and its gradient."""

    def is_wide(node: Node) -> bool:
        if node.op != "matmul":
            return False
        size, [result] = nominal(node.outputs[0].size), node.outputs
        # This goes by the real size: blocks that starve the device cost more than building other kernels.
        has_rows = math.prod(result.shape[:-1]) >= WIDE_BLOCKS * MIN_BLOCK_ROWS
        return has_rows and size >= WIDE_SIZE and size > WIDE_RATIO * nominal(node.inputs[0].size)

    def choose(flow: _Dataflow, seed: Value) -> tuple[_Region, _Split] | None:
        def is_large(x: Value) -> bool:
            return 2 * x.size >= seed.size

        # A matmul between the region's nodes would mean that it spans further layers.
        for region in _regions(flow, seed, is_large, may_span=lambda node: not node.primitive.multiplies):
            if region.rows >= WIDE_BLOCKS and not any(map(is_large, region.concatenated())):
                return region, functools.partial(region.in_blocks, WIDE_BLOCKS)
        return None

    return _split_each(graph, list(filter(is_wide, graph.nodes)), choose)


def split_rows(graph: Graph, max_bytes: int) -> Graph:
    """Split the temporaries above `max_bytes` into blocks that are within it, as far as their rows allow.

    If nothing can be split, the result is `graph` itself.
    """

    def is_large(x: Value) -> bool:
        return x.nbytes > max_bytes

    def choose(flow: _Dataflow, seed: Value) -> tuple[_Region, _Split] | None:
        def row_bytes(region: _Region) -> int:
            sharded = (y for y, place in region.places.items() if isinstance(place, Sharded))
            stored = (y for y in sharded if not y.primitive.repeats)
            return max(int(y.nbytes) for y in stored) // int(region.rows)

        regions = (x for x in _regions(flow, seed, is_large) if seed not in x.concatenated())
        # The best region lets no large value out, and has rows that are small enough.
        region = min(
            regions,
            key=lambda x: (sum(map(is_large, x.exits)), max(row_bytes(x), max_bytes), -len(x.routes)),
            default=None,
        )
        if region is None:
            return None
        count = ceil_div(int(region.rows), max(max_bytes // row_bytes(region), 1))
        return region, functools.partial(region.in_blocks, count)

    def is_seed(node: Node) -> bool:
        """An elementwise op on a large operand is split only together with that operand."""
        expands = node.kind is Kind.ELEMENTWISE and all(
            x.primitive.repeats or x.size < node.outputs[0].size for x in map(_unmarked, node.inputs)
        )
        return (expands or node.kind is Kind.HEAVY) and is_large(node.outputs[0])

    return _split_each(graph, list(filter(is_seed, graph.nodes)), choose)


def loop_over_samples(graph: Graph, sample_bytes: int) -> Graph:
    """Take one sample at a time through the convolutions whose results have `sample_bytes` or more for each.

    The next layer then finds its input in the cache. The choice does not depend on the batch size, and nor
    do the kernels. Training is left whole, since its backward pass needs every sample's activations.
    """
    convolutions = [node for node in graph.nodes if node.primitive.convolves]

    def is_seed(node: Node) -> bool:
        [y] = node.outputs
        return not is_dynamic(*y.shape[1:]) and y.shape[0] > 1 and y.nbytes >= y.shape[0] * sample_bytes

    def choose(flow: _Dataflow, seed: Value) -> tuple[_Region, _Split] | None:
        region, place = _Region(flow, seed.shape[0]), Sharded(0)
        if (seed, place, region.rows) in flow.refused:
            return None
        grown = region.grow(seed, place, lambda x: x.nbytes >= region.rows * sample_bytes, lambda node: True)
        if grown and region.suits_loop():
            return region, region.in_loop
        flow.refused.update((*pair, region.rows) for pair in region.places.items())
        return None

    if not sample_bytes or any(node.op != "conv" for node in convolutions):
        return graph
    return _split_each(graph, list(filter(is_seed, convolutions)), choose)


def _unmarked(x: Value) -> Value:
    """Return the value underneath the markers that only differentiation notices."""
    while x.node and x.node.kind is Kind.MARKER:
        x = x.node.inputs[x.node.outputs.index(x)]
    return x


class _Dataflow:
    """The nodes that a graph's results need, with their operands and readers, as if it had no markers."""

    def __init__(self, graph: Graph) -> None:
        self.inputs, self.outputs = graph.inputs, list(map(_unmarked, graph.outputs))
        self.operands: dict[Node, list[Value]] = {}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        needed = {y.node for y in self.outputs}
        for node in reversed(graph.nodes):
            if node in needed:
                self.operands[node] = list(map(_unmarked, node.inputs))
                for x in self.operands[node]:
                    self.readers[x].append(node)
                    needed.add(x.node)
        self.nodes = list(reversed(self.operands))
        self.refused: set[tuple[Value, Sharding, int]] = set()  # The values of regions that mix their rows.

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """Return `nodes` and those that they depend on, back to the first of `nodes` in program order."""
        waiting = list(nodes)
        found, first = set(waiting), min(node.serial for node in waiting)
        while waiting:
            for x in self.operands[waiting.pop()]:
                if x.node in self.operands and x.node not in found and x.node.serial > first:
                    found.add(x.node)
                    waiting.append(x.node)
        return found


@dataclass
class _Region:
    """Nodes that can run on any part of `rows`. `places` says where each of their results has the rows."""

    flow: _Dataflow
    rows: int
    routes: dict[Node, NodeSharding] = field(default_factory=dict)
    places: dict[Value, Sharding] = field(default_factory=dict)
    exits: list[Value] = field(default_factory=list)  # The results that the rest of the graph needs.

    def concatenated(self) -> list[Value]:
        return [y for y in self.exits if isinstance(self.places[y], Sharded)]

    def grow(
        self, seed: Value, place: Sharded, is_large: Callable[[Value], bool], may_span: Callable[[Node], bool]
    ) -> bool:
        """Gather the nodes around `seed`, and say whether they keep the rows apart."""
        flow, waiting = self.flow, [(seed, place)]

        def add(node: Node, x: Value, place: Sharding) -> bool:
            values = [*flow.operands[node], *node.outputs]
            route = isinstance(place, Sharded) and _route(node, values.index(x), place, self.rows)
            if not route or any(isinstance(each, Partial) for each in route.operands):
                return False
            self.routes[node] = route
            self.places.update(zip(node.outputs, route.results))
            pairs = zip(values, route.operands + route.results)
            waiting.extend((y, each) for y, each in pairs if isinstance(each, Sharded) and is_large(y))
            return True

        if not (seed.node and add(seed.node, seed, place)):
            return False
        while waiting:
            while waiting:
                x, place = waiting.pop()
                for node in (x.node, *flow.readers[x]):
                    if node in flow.operands and node not in self.routes:
                        add(node, x, place)
            for node in _in_program_order(flow.ancestors(self.routes) - self.routes.keys()):
                inner = next((x for x in flow.operands[node] if x in self.places), None)
                if inner and not (may_span(node) and add(node, inner, self.places[inner])):
                    return False
        results = set(flow.outputs)
        self.exits = [
            y for y in self.places if y in results or any(x not in self.routes for x in flow.readers[y])
        ]
        return all(
            self.places.get(x, place) == place
            for node, route in self.routes.items()
            for x, place in zip(flow.operands[node], route.operands)
        )

    def in_blocks(self, count: int, renamed: dict[Value, Value]) -> dict[Value, Value]:
        """Make the blocks' nodes, reading the `renamed` inputs. Return what replaces each of the exits."""
        nodes, parts = _in_program_order(self.routes), defaultdict[Value, list[Value]](list)
        for start, size in _blocks(self.rows, count):
            block: dict[tuple[Value, Sharding], Value] = {}
            for node in nodes:
                origin.set(node.origin)
                route = self.routes[node]
                wanted = list(zip(self.flow.operands[node], route.operands))
                for x, place in wanted:
                    if (x, place) not in block:
                        take = self._matmul_operand if node.primitive.multiplies else self._slice
                        block[x, place] = take(renamed.get(x, x), place, start, size)
                operands = [block[pair] for pair in wanted]
                if isinstance(route.results[0], Partial) and node.primitive.reduces:
                    operands = [apply("cast", x, dtype="float32") if _is_half(x) else x for x in operands]
                params = rescaled_params(node, route.results[0], self.rows, size)
                if node.op == "scan":
                    params["body"] = shard_body(params["body"], self.rows, size, params["carries"])
                for y, part in zip(node.outputs, apply_many(node.op, *operands, **params)):
                    block[y, self.places[y]] = part
                    if y in self.exits:
                        parts[y] = _with_part(parts[y], part, self.places[y], size)
        return {y: _joined(parts[y], y, self.places[y]) for y in self.exits}

    def _inputs(self) -> dict[tuple[Value, Sharding], None]:
        """Return the values from outside the region, each with the sharding in which it is read."""
        pairs = (zip(self.flow.operands[x], self.routes[x].operands) for x in _in_program_order(self.routes))
        return {pair: None for pair in itertools.chain(*pairs) if pair[0] not in self.places}

    def suits_loop(self) -> bool:
        """Say whether the region can be a scan over its rows, and would gain by it."""
        inputs, products = self._inputs(), [node for node in self.routes if node.primitive.multiplies]
        edges = [pair for pair in inputs if pair[1]] + [(y, self.places[y]) for y in self.exits]
        if len(products) < 2 or any(node.kind is Kind.CONTROL for node in self.routes):
            return False
        if not all(isinstance(place, Sharded) and _leads(x, place, self.rows) for x, place in edges):
            return False
        largest = max(int(node.outputs[0].nbytes) for node in products) // int(self.rows)
        return all(x.nbytes <= MAX_WEIGHT_RATIO * largest for x, place in inputs if not place)

    def in_loop(self, renamed: dict[Value, Value]) -> dict[Value, Value]:
        """Like `in_blocks`, but make one scan, with a step for each row."""
        rows, inputs = self.rows, self._inputs()
        row = {(x, place): Value(rescaled(x.shape, place, rows, 1), x.dtype) for x, place in inputs}
        row |= {
            (x, place): constant(x.known, x.dtype) for x, place in inputs if x.known is not None and not place
        }
        sequences = [pair for pair in inputs if pair[1]]
        invariants = [(x, place) for x, place in inputs if x.known is None and not place]
        for node in _in_program_order(self.routes):
            origin.set(node.origin)
            route = self.routes[node]
            operands = [row[pair] for pair in zip(self.flow.operands[node], route.operands)]
            results = apply_many(node.op, *operands, **rescaled_params(node, route.results[0], rows, 1))
            row.update(zip(zip(node.outputs, route.results), results))
        body = Graph(
            map(row.__getitem__, sequences + invariants), (row[y, self.places[y]] for y in self.exits)
        )
        operands = [
            *(
                apply("reshape", renamed.get(x, x), shape=(rows, *row[x, place].shape))
                for x, place in sequences
            ),
            *(renamed.get(x, x) for x, _ in invariants),
        ]
        params = {"length": rows, "carries": 0, "sequences": len(sequences), "reverse": False}
        stacked = apply_many("scan", *operands, body=body, **params)
        return {y: apply("reshape", whole, shape=y.shape) for y, whole in zip(self.exits, stacked)}

    def _matmul_operand(self, x: Value, place: Sharding, start: int, size: int) -> Value:
        """Like `_slice`, but rows with gaps between them are copied, since a GEMM would load them slowly.

        The copy is made under views and widening casts, so that the forward and backward matmuls share it.
        """
        if not isinstance(place, Sharded):
            return x
        node = x.node
        is_free = node and (node.primitive.permutes or (node.op == "cast" and _is_half(node.inputs[0])))
        if node and is_free and (route := propagate_sharding(node, 1, place, self.rows)):
            inner = self._matmul_operand(_unmarked(node.inputs[0]), route.operands[0], start, size)
            return apply(node.op, inner, **rescaled_params(node, place, self.rows, size))
        part = self._slice(x, place, start, size)
        return part if is_one(_by_rows(x, place, self.rows).shape[0]) else apply("store", part)

    def _slice(self, x: Value, place: Sharding, start: int, size: int) -> Value:
        if not isinstance(place, Sharded):
            return x
        whole = _by_rows(x, place, self.rows)
        shape = (whole.shape[0], size, whole.shape[2])
        part = apply("slice", whole, starts=(0, start, 0), steps=(1, 1, 1), shape=shape)
        return apply("reshape", part, shape=rescaled(x.shape, place, self.rows, size))


def _route(node: Node, position: int, place: Sharded, rows: int) -> NodeSharding | None:
    if node.op != "scan":
        return propagate_sharding(node, position, place, rows)
    route = scan_sharding(node, rows)
    return route if route and (route.operands + route.results)[position] == place else None


def _in_program_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.serial)


def _regions(
    flow: _Dataflow,
    seed: Value,
    is_large: Callable[[Value], bool],
    may_span: Callable[[Node], bool] = lambda node: True,
) -> Iterator[_Region]:
    """Yield a region for each axis of `seed` that has one, those with the most rows first."""
    # A matmul's rows are often several axes of the model's, such as the batch and the sequence.
    reshapes = [node.outputs[0] for node in flow.readers[seed] if node.op == "reshape"]
    x = max([seed, *reshapes], key=lambda x: len(x.shape))
    for axis in sorted(range(len(x.shape)), key=lambda axis: -nominal(x.shape[axis])):
        region, place = _Region(flow, x.shape[axis]), Sharded(axis)
        if region.rows < 2:
            continue
        if x is not seed and x.node:
            if not (route := propagate_sharding(x.node, 1, place, region.rows)):
                continue
            place = cast(Sharded, route.operands[0])
        if (seed, place, region.rows) in flow.refused:
            continue
        if region.grow(seed, place, is_large, may_span):
            yield region
        else:
            flow.refused.update((*pair, region.rows) for pair in region.places.items())


def _split_each(
    graph: Graph, seeds: list[Node], choose: Callable[[_Dataflow, Value], tuple[_Region, _Split] | None]
) -> Graph:
    """Split the region that `choose` finds for each seed, in the way that it gives."""
    flow, waiting = None, [node.outputs[0] for node in reversed(seeds)]
    while waiting:
        flow, seed = flow or _Dataflow(graph), waiting.pop()
        if seed.node in flow.operands and (chosen := choose(flow, seed)):
            region, split = chosen
            renamed = _rewrite(region, split)
            graph, flow = Graph(flow.inputs, [renamed.get(y, y) for y in flow.outputs]), None
            waiting = [renamed.get(y, y) for y in waiting if y not in region.places]
    return graph


def _rewrite(region: _Region, split: _Split) -> dict[Value, Value]:
    """Return the values' replacements. Later nodes are all made again, to keep their order of creation."""
    flow, renamed = region.flow, dict[Value, Value]()
    first, needed = min(node.serial for node in region.routes), flow.ancestors(region.routes)
    later = [node for node in flow.nodes if node.serial > first and node not in region.routes]

    def copy(nodes: Iterable[Node]) -> None:
        for node in nodes:
            origin.set(node.origin)
            operands = [renamed.get(x, x) for x in flow.operands[node]]
            renamed.update(zip(node.outputs, apply_many(node.op, *operands, **node.params)))

    token = origin.set("")
    try:
        copy(node for node in later if node in needed)
        renamed |= split(renamed)
        copy(node for node in later if node not in needed)
    finally:
        origin.reset(token)
    return renamed


def _blocks(rows: int, count: int) -> list[tuple[int, int]]:
    """Return each block's first row and its size. No block has more than `rows / count`, rounded up."""
    bounds = [rows * block // count for block in range(count + 1)]
    spans = [(start, end - start) for start, end in itertools.pairwise(bounds)]
    if is_dynamic(rows):
        return spans
    unit = gcd(*bounds)  # The kernels still know that an offset is a multiple of this.
    return [(Dim.like(rows, start // unit) * unit, size) for start, size in spans]


def _by_rows(x: Value, place: Sharded, rows: int) -> Value:
    """Reshape `x` to three axes, of which the middle one has the rows."""
    inner = place.inner * math.prod(x.shape[place.axis + 1 :])
    return apply("reshape", x, shape=(quotient(x.size, rows * inner), rows, inner))


def _leads(x: Value, place: Sharded, rows: int) -> bool:
    """Say whether each row of `x` is contiguous."""
    return math.prod(x.shape[: place.axis + 1]) == rows * place.inner


def _is_half(x: Value) -> bool:
    return x.dtype in dtypes.FLOATS and x.dtype != dtypes.accumulator(x.dtype)


def _with_part(parts: list[Value], part: Value, place: Sharding, size: int) -> list[Value]:
    """Add a block's result to the earlier ones. It is stored, so that it keeps nothing of the block alive."""
    if isinstance(place, Sharded):
        return [*parts, _by_rows(apply("store", part), place, size)]
    assert place
    part = apply("unrounded", part) if _is_half(part) else part
    return [apply("store", apply(_COMBINE[place.op], *parts, part) if parts else part)]


def _joined(parts: list[Value], like: Value, place: Sharding) -> Value:
    if isinstance(place, Sharded):
        return apply("reshape", apply("concatenate", *parts, axis=1), shape=like.shape)
    return apply("cast", *parts, dtype=like.dtype)
