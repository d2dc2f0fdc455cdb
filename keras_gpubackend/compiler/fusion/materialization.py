"""Choosing the values to materialize, that is, to compute once. Any other is inlined into each consumer.

A materialized value may still never reach memory, since fusion can put it in one kernel with its consumers.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from keras_gpubackend.codegen.views import matmul_source
from keras_gpubackend.ir import Graph, Kind, Node, Value, dtypes, nominal
from keras_gpubackend.ir.builder import uniform, without_reshapes
from keras_gpubackend.ir.primitives.elementwise import COMPARISONS
from keras_gpubackend.target import Target

CHEAP = 6  # This many operations cost less than a load from the last-level cache.
COSTLY = 16  # This many operations cost more than a store and a load.
MAX_COST = 400  # The operations in one expression. Device compilers slow down badly on far larger ones.
MAX_VIEWS = 16  # The depth of nested views in one expression, since code generation recurses through them.
NEAR = 6  # A value whose reader comes more matmuls later than this is *kept*, as for the backward pass.
KEPT_SIZE = 2**18  # A kept value of fewer elements is not worth any trouble.

Consumers = dict[Value, set[object]]  # The expressions that read each value.


class Expression(NamedTuple):
    """The materialized values that a value is computed from, its operations, and its depth of views."""

    reads: frozenset[Value] = frozenset()
    cost: int = 0
    views: int = 0


def choose_materialized(
    graph: Graph, target: Target, stored: Collection[Value] = ()
) -> dict[Value, Expression]:
    """Return the materialized values, including the inputs and `stored`, each with its expression."""
    materialized = {x: Expression() for x in graph.inputs}
    required = {*_need_buffers(graph, target), *stored}
    consumers, reread = _consumers(graph, required, target)
    inlined: dict[Value, Expression] = {}
    kept, masks = _kept_values(graph)

    def expression(node: Node) -> Expression:
        parts = [Expression(frozenset([x])) if x in materialized else inlined[x] for x in set(node.inputs)]
        cost = sum(part.cost for part in parts) + node.primitive.cost
        views = max((part.views for part in parts), default=0) + (not node.primitive.keeps_order)
        return Expression(frozenset().union(*(part.reads for part in parts)), cost, views)

    for node in graph.nodes:
        whole = expression(node)
        # While the expression is too large for one kernel, materialize its largest operand.
        while len(whole.reads) >= target.max_buffers - 1 or whole.cost > MAX_COST or whole.views > MAX_VIEWS:
            operands = {x: inlined[x] for x in map(_unbroadcast, node.inputs) if x not in materialized}
            sizes = {
                x: 16 * (len(reads) + views) + cost
                for x, (reads, cost, views) in operands.items()
                if cost or views > 1 or len(reads) > 1
            }
            if not sizes or node.kind is Kind.CONTROL:
                break
            largest = max(sizes, key=sizes.__getitem__)
            materialized[largest] = inlined[largest]
            for x in node.inputs:
                if _unbroadcast(x) is largest and x is not largest:
                    inlined[x] = Expression(frozenset([largest]), 0, 1)
            whole = expression(node)
        for x in node.outputs:
            must = x in required or node.kind in (Kind.HEAVY, Kind.CONTROL)
            # A mask that is stored at once takes a byte for each element, and lets its operand go.
            must |= x in masks and masks[x] in materialized
            costly = max(COSTLY, target.policy.longest_recomputation if x in kept else 0)
            chosen = must or _is_profitable(x, whole, consumers, x in reread, costly, target)
            (materialized if chosen else inlined)[x] = whole
    return materialized


def stages(graph: Graph) -> dict[Node, int]:
    """Return how many matmuls and convolutions precede each node. It measures how long a value must wait."""
    return dict(
        zip(graph.nodes, itertools.accumulate(int(node.primitive.multiplies) for node in graph.nodes))
    )


def _kept_values(graph: Graph) -> tuple[set[Value], dict[Value, Value]]:
    """Return the large elementwise values that are kept, and the masks for which alone one of them is.

    Each mask, such as a ReLU's in the backward pass, is mapped to the value that it compares with a constant.
    """
    stage, last_read = stages(graph), dict.fromkeys(graph.outputs, len(graph.nodes))
    comparisons: dict[Value, list[Node]] = defaultdict(list)
    kept, masks = set[Value](), dict[Value, Value]()
    for node in reversed(graph.nodes):
        y, now = node.outputs[0], stage[node]
        if node.kind is Kind.VIEW:
            now = last_read.get(y, now)
        elif node.kind is Kind.ELEMENTWISE:
            late = [each for each in comparisons.get(y, ()) if stage[each] > now + NEAR]
            is_kept = last_read.get(y, now) > now + NEAR
            if (late or is_kept) and nominal(y.size) >= KEPT_SIZE:
                kept.add(y)
                if not is_kept and len(late) < dtypes.NUMPY[y.dtype].itemsize:
                    masks.update((each.outputs[0], y) for each in late)
            if node.op in COMPARISONS and len(varying := [x for x in node.inputs if not uniform(x)]) == 1:
                comparisons[varying[0]].append(node)
                continue
        for x in node.inputs:
            if last_read.get(x, -1) < now:
                last_read[x] = now
    return kept, masks


def _unbroadcast(x: Value) -> Value:
    """Return the value of which `x` is only a reshape or a broadcast."""
    while x.node and x.op in ("reshape", "broadcast"):
        x = x.node.inputs[0]
    return x


def _is_profitable(
    x: Value, whole: Expression, consumers: Consumers, reread: bool, costly: int, target: Target
) -> bool:
    """Say whether materializing `x` costs less than recomputing it."""
    assert x.node
    is_free_view = x.node.kind is Kind.VIEW and not x.primitive.is_gather
    if not whole.cost or is_free_view or _is_free_upcast(x.node, target):
        return False
    if len(consumers[x]) < 2 and not reread:
        return False
    large = [y for y in whole.reads if 2 * nominal(y.size) >= nominal(x.size)]
    # The only consumer of a matmul or a reduction is stored in its place, at no cost.
    is_epilogue = any(
        (y.primitive.multiplies or y.primitive.reduces) and y.size == x.size and consumers[y] == {x}
        for y in large
    )
    is_index = x.size == 1 and x.dtype == "int32"  # Its consumers hoist it, so it is not worth a launch.
    if is_epilogue or whole.cost > (CHEAP if reread and not is_index else costly):
        return True
    saves_traffic = 2 * sum(nominal(y.nbytes) for y in large) > 3 * nominal(x.nbytes)
    return saves_traffic and nominal(x.size) > target.policy.smallest_materialized


def _is_free_upcast(node: Node, target: Target) -> bool:
    """A GPU converts a half to float32 at no cost, so it is better to keep the half in memory."""
    if node.op != "cast" or not target.policy.free_widening:
        return False
    return node.inputs[0].dtype in dtypes.FLOATS and node.outputs[0].dtype == "float32"


def _need_buffers(graph: Graph, target: Target) -> set[Value]:
    """Return the values that must be materialized, whatever it costs."""
    required = set(map(without_reshapes, graph.outputs))
    for node in graph.nodes:
        if node.kind is Kind.CONTROL:
            required.update(map(without_reshapes, node.inputs))
        elif node.op == "store" or (node.outputs[0].known is not None and node.outputs[0].shape):
            required.update(node.outputs)
        elif node.primitive.divides and node.outputs[0].dtype in dtypes.INTEGERS:
            required.update(node.outputs)  # It must not run under a bounds check: see `Source.divided`.
        elif node.primitive.multiplies:
            fuses_padding = node.primitive.has_epilogue and target.gemm("").is_tiled
            required.update(matmul_source(x, fuses_padding) for x in node.inputs)
        elif node.is_64_bit:  # This keeps 64-bit values out of the expressions of other kernels.
            required.update(y for y in node.outputs if y.dtype not in dtypes.TYPES_64_BIT)
    return required


def _consumers(graph: Graph, required: set[Value], target: Target) -> tuple[Consumers, set[Value]]:
    """Return each value's consumers, and the values of which a consumer reads some element more than once.

    A consumer is identified by its root value. Elementwise branches that join again count as one consumer.
    """
    consumers: Consumers = defaultdict(set)
    reread: set[Value] = set()
    for node in reversed(graph.nodes):
        y = node.outputs[0]
        is_root = y in required or node.kind in (Kind.HEAVY, Kind.CONTROL)
        is_shared = (len(consumers[y]) > 1 or y in reread) and not _is_free_upcast(node, target)
        roots: set[object]
        if is_root or (node.kind is Kind.ELEMENTWISE and is_shared):
            roots, rereads = {y}, False
        elif node.primitive.keeps_order:
            roots, rereads = consumers[y], y in reread
        else:  # A view makes the same expression read other positions, so it counts as a new consumer.
            grows = node.primitive.is_gather or (len(node.inputs) == 1 and y.size > node.inputs[0].size)
            roots, rereads = {(y, copy) for copy in range(min(len(consumers[y]), 2))}, y in reread or grows
        for x in node.inputs:
            consumers[x] |= roots
        reread.update(node.inputs if rereads else (node.inputs[i] for i in node.primitive.rereads))
    return consumers, reread
