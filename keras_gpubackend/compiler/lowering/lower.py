"""Rewriting a graph into the few things that have skeletons, for one target."""

from collections.abc import Collection, Sequence
from typing import Any

from keras_gpubackend.compiler.lowering import matmul, recurrence, reductions, sorting
from keras_gpubackend.compiler.lowering.carries import with_parted_carries
from keras_gpubackend.compiler.lowering.conv import convolution
from keras_gpubackend.ir import Graph, Kind, Node, Shape, Value
from keras_gpubackend.skeletons import user_kernel
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import Target

MAX_PARTS = 12  # Of one concatenation: each is an argument and a branch.
SMALLEST_TABLE = 128  # What is made of a constant with so many elements is made once, as of a weight.


def lower(
    graph: Graph,
    target: Target,
    invariant: Collection[int] = (),
    predicts: bool = True,
    in_loop: bool = False,
) -> Graph:
    """`invariant` holds the positions of the inputs that stay the same over many runs.

    `predicts` is false inside a graph that may differentiate a convolution.
    """
    graph = with_parted_carries(graph)
    inputs = [Value(x.shape, x.dtype) for x in graph.inputs]
    predicts = predicts and not any(node.op in convolution.GRADIENTS for node in graph.walk())
    build = Lowering(target, _EXPANSIONS, {inputs[position] for position in invariant}, predicts, in_loop)
    return Graph(inputs, build.graph(graph, inputs))


def _concatenate(build: Lowering, *parts: Value, axis: int) -> Value | None:
    if len(parts) <= MAX_PARTS:
        return None
    groups = [
        build("concatenate", *parts[i : i + MAX_PARTS], axis=axis) for i in range(0, len(parts), MAX_PARTS)
    ]
    return build("concatenate", *map(build.stored, groups), axis=axis)


def _fold(build: Lowering, windows: Value, *, sizes: Shape, **geometry: Shape) -> Value:
    taps = build("spread", windows, sizes=sizes, **geometry)
    return build.sum(taps, range(1 + len(sizes), 1 + 2 * len(sizes)))


def _cond(build: Lowering, index: Value, *operands: Value, branches: tuple[Graph, ...]) -> list[Value] | None:
    """Cheap branches are all computed and one is selected, so that the host need not wait for the index."""
    if build.target.options.checks or not all(
        _is_cheap(node) for branch in branches for node in branch.walk()
    ):  # A NaN in a branch not taken is no fault.
        return None
    results = build.graph(branches[0], operands)
    for position, branch in enumerate(branches[1:], 1):
        taken = build("le", build.full((), position, "int32"), index)
        pairs = zip(build.graph(branch, operands), results)
        results = [new if new is old else build("select", taken, new, old) for new, old in pairs]
    return results


def _is_cheap(node: Node) -> bool:
    """A composite or another `cond` is as cheap as the nodes that it holds."""
    holds = node.primitive.decomposition or node.op == "cond"
    return bool(holds or node.primitive.reduces or node.kind not in (Kind.HEAVY, Kind.CONTROL))


def _scan(build: Lowering, *operands: Value, body: Graph, **params: Any) -> list[Value]:
    if params["length"] == 0:
        stacked = [build.full((0, *y.shape), 0, y.dtype) for y in body.outputs[params["carries"] :]]
        return [*operands[: params["carries"]], *stacked]
    if results := recurrence.rotated(build, operands, body, **params):
        return results
    varying = params["carries"] + params["sequences"]
    body, invariants = _loop_body(build, body, operands[varying:])
    return build.unexpanded("scan", *operands[:varying], *invariants, body=body, **params)


def _while(build: Lowering, *operands: Value, test: Graph, body: Graph) -> list[Value]:
    """The test becomes the first carry, so that its kernels join the body's."""
    count, going = len(body.outputs), Value((), "bool")
    inputs = [Value(x.shape, x.dtype) for x in body.inputs]
    carries = body.inline(inputs)
    both = Graph([going, *inputs], test.inline([*carries, *inputs[count:]]) + carries)
    both, invariants = _loop_body(build, both, operands[count:])
    first = [*build.graph(test, operands), *operands[:count], *invariants]
    return build.unexpanded("while", *first, test=None, body=both)[1:]


def _loop_body(build: Lowering, body: Graph, invariants: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """Lower a body whose last inputs are `invariants`, and hoist what depends on those alone."""
    varying = len(body.inputs) - len(invariants)
    positions = range(varying, len(body.inputs))
    before, body = split(lower(body, build.target, positions, build.predicts, in_loop=True), positions)
    hoisted = before.evaluate(
        invariants, lambda node, inputs: build.unexpanded(node.op, *inputs, **node.params)
    )
    return body, [*invariants, *hoisted]


def split(graph: Graph, invariant: Collection[int]) -> tuple[Graph, Graph]:
    """Part a lowered graph into what depends on the `invariant` inputs alone, and the rest.

    The first takes those inputs. The second takes all the inputs, then the first one's outputs.
    """
    sources = [graph.inputs[position] for position in invariant]
    derived, varying = set(sources), set(graph.inputs) - set(sources)
    needed, streamed = list(graph.outputs), _decoding(graph)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs) or node.kind is Kind.CONTROL:
            varying.update(node.outputs)
            needed += node.inputs
        elif not derived.isdisjoint(node.inputs) or _is_table(node.outputs[0]):
            derived.update(node.outputs)
    kept: dict[Value, None] = {}
    while needed:
        x = needed.pop()
        if x in derived and x.node:
            # Views are free where they are, and so is work that would only be larger in memory.
            if (
                x.node.kind is Kind.VIEW
                or x in streamed
                or (x.node.kind is Kind.ELEMENTWISE and not x.primitive.lowered and _grows(x.node))
            ):
                needed += x.node.inputs
                derived.discard(x)
            else:
                kept[x] = None
    rest = Graph([*graph.inputs, *kept], graph.outputs)
    inputs = [Value(x.shape, x.dtype) for x in rest.inputs]
    return Graph(sources, kept), Graph(inputs, rest.inline(inputs)) if kept else graph


def _is_table(x: Value) -> bool:
    return x.known is not None and x.known.size >= SMALLEST_TABLE


def _decoding(graph: Graph) -> set[Value]:
    """Return the maps between a buffer and a kernel that streams it, where their result has more bytes."""
    found: set[Value] = set()
    for whole in (node.inputs[i] for node in graph.nodes for i in node.primitive.streams):
        waiting, maps, largest = [whole], set[Value](), 0
        while waiting:
            node = (x := waiting.pop()).node
            if not node or node.kind not in (Kind.VIEW, Kind.ELEMENTWISE) or node.primitive.lowered:
                largest = max(largest, x.nbytes)
            elif x not in maps and 8 * x.size >= whole.size:
                maps.add(x)
                waiting += node.inputs
        if whole.nbytes > largest:
            found |= maps
    return found


def _grows(node: Node) -> bool:
    return all(x.primitive.repeats for x in node.inputs)


_EXPANSIONS: dict[str, Any] = {
    "reduce": reductions.reduce,
    "cumulate": reductions.cumulate,
    "argsort": sorting.argsort,
    "scatter": sorting.scatter,
    "concatenate": _concatenate,
    "fold": _fold,
    "user_kernel": user_kernel.lower,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "matmul": matmul.matmul,
    "product": matmul.contract,
    "hamming": matmul.hamming,
    "conv": convolution.conv,
    **convolution.GRADIENTS,
}
