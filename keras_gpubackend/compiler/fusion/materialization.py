"""Choosing the values that are computed once, by a kernel. Any other is computed again wherever it is read.

A cut is not yet a trip through memory: fusion may put the value in one kernel with all its readers.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from keras_gpubackend.codegen.views import base_of
from keras_gpubackend.ir import Graph, Kind, Node, Value, dtypes, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.target import Target

CHEAP = 6  # Operations that cost less than a load from a far cache.
COSTLY = 16  # Operations that cost more than a store and a load.
MAX_COST = 400  # Of one expression; compilers slow down badly on far larger ones.
MAX_VIEWS = 16  # Nested in one expression, since code generation recurses through them.


class Expression(NamedTuple):
    """What it takes to compute a value from the cuts below it."""

    reads: frozenset[Value] = frozenset()
    cost: int = 0
    views: int = 0


def choose_cuts(graph: Graph, target: Target, stored: Collection[Value] = ()) -> dict[Value, Expression]:
    """Return the cuts, which include the inputs, with what each takes to compute."""
    cuts = {x: Expression() for x in graph.inputs}
    required = {*_required(graph, target), *stored}
    readers, repeated = _readers(graph, required, target)
    inline: dict[Value, Expression] = {}

    def expression(node: Node) -> Expression:
        parts = [Expression(frozenset([x])) if x in cuts else inline[x] for x in dict.fromkeys(node.inputs)]
        cost = sum(part.cost for part in parts) + node.primitive.cost
        views = max((part.views for part in parts), default=0) + (not node.primitive.keeps_order)
        return Expression(frozenset().union(*(part.reads for part in parts)), cost, views)

    for node in graph.nodes:
        whole = expression(node)
        while len(whole.reads) >= target.max_buffers - 1 or whole.cost > MAX_COST or whole.views > MAX_VIEWS:
            operands = [
                x
                for x in map(_core, node.inputs)
                if x not in cuts and (inline[x].cost or inline[x].views > 1 or len(inline[x].reads) > 1)
            ]
            if not operands or node.kind is Kind.CONTROL:
                break
            largest = max(
                operands, key=lambda x: len(inline[x].reads) * 16 + inline[x].cost + inline[x].views * 16
            )
            cuts[largest] = inline[largest]
            for x in node.inputs:
                if _core(x) is largest and x is not largest:
                    inline[x] = Expression(frozenset([largest]), 0, 1)
            whole = expression(node)
        for x in node.outputs:
            if (
                x in required
                or node.kind in (Kind.HEAVY, Kind.CONTROL)
                or _pays(x, whole, readers, x in repeated, target)
            ):
                cuts[x] = whole
            else:
                inline[x] = whole
    return cuts


def _core(x: Value) -> Value:
    """Return what `x` only reshapes or repeats."""
    while x.node and x.op in ("reshape", "broadcast"):
        x = x.node.inputs[0]
    return x


def _pays(
    x: Value, whole: Expression, readers: dict[Value, set[object]], repeated: bool, target: Target
) -> bool:
    assert x.node
    if (
        not whole.cost
        or _widens(x.node, target)
        or (x.node.kind is Kind.VIEW and not x.primitive.looks_up)
        or (len(readers[x]) < 2 and not repeated)
    ):
        return False
    large = [y for y in whole.reads if 2 * nominal(y.size) >= nominal(x.size)]
    # The only reader of a product or a sum can take its place in memory, at no cost.
    replaces = any(
        (y.primitive.multiplies or y.primitive.reduces) and y.size == x.size and readers[y] == {x}
        for y in large
    )
    is_index = x.size == 1 and x.dtype == "int32"  # It is not worth a launch, and leaves its readers' loops.
    if replaces or whole.cost > (CHEAP if repeated and not is_index else COSTLY):
        return True
    fewest = target.policy.smallest_materialized
    return 2 * sum(nominal(y.nbytes) for y in large) > 3 * nominal(x.nbytes) and nominal(x.size) > fewest


def _widens(node: Node, target: Target) -> bool:
    """On a GPU a half is widened for nothing, so it is the half that goes to memory."""
    if node.op != "cast" or not target.policy.free_widening:
        return False
    return node.inputs[0].dtype in dtypes.FLOATS and node.outputs[0].dtype == "float32"


def _required(graph: Graph, target: Target) -> set[Value]:
    """Return the values that something needs in a buffer."""
    required = set(map(without_reshapes, graph.outputs))
    for node in graph.nodes:
        if node.kind is Kind.CONTROL:
            required.update(map(without_reshapes, node.inputs))
        elif node.op == "store" or (node.outputs[0].known is not None and node.outputs[0].shape):
            required.update(node.outputs)
        elif node.primitive.divides and node.outputs[0].dtype in dtypes.INTEGERS:
            required.update(node.outputs)  # Never under a view's condition: see `Source.divided`.
        elif node.primitive.multiplies:
            pads = node.primitive.has_epilogue and target.gemm("").is_tiled
            required.update(base_of(x, pads) for x in node.inputs)
        elif node.is_64_bit:  # So no other kernel's expression holds a 64-bit value.
            required.update(y for y in node.outputs if y.dtype not in dtypes.TYPES_64_BIT)
    return required


def _readers(
    graph: Graph, required: set[Value], target: Target
) -> tuple[dict[Value, set[object]], set[Value]]:
    """Return for each value the expressions that read it, and the values of which some read an element twice.

    An expression is named by its result; elementwise nodes whose results meet again are one expression.
    """
    readers: dict[Value, set[object]] = defaultdict(set)
    repeated: set[Value] = set()
    for node in reversed(graph.nodes):
        y = node.outputs[0]
        ends = y in required or node.kind in (Kind.HEAVY, Kind.CONTROL)
        is_shared = (len(readers[y]) > 1 or y in repeated) and not _widens(node, target)
        if ends or (node.kind is Kind.ELEMENTWISE and is_shared):
            names: set[object] = {y}
            again = False
        elif node.primitive.keeps_order:
            names, again = readers[y], y in repeated
        else:  # Through a view, the same expression reads other positions.
            grows = node.primitive.looks_up or (len(node.inputs) == 1 and y.size > node.inputs[0].size)
            names, again = {(y, copy) for copy in range(min(len(readers[y]), 2))}, y in repeated or grows
        for x in node.inputs:
            readers[x] |= names
            if again or x in [node.inputs[position] for position in node.primitive.rereads]:
                repeated.add(x)
    return readers, repeated
