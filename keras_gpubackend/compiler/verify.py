"""What must hold of a graph after each pass, and of a plan. The tests and GPUBACKEND_CHECK verify it."""

from collections.abc import Iterator, Mapping, Sequence

from keras_gpubackend.ir import Graph, Kind, Value
from keras_gpubackend.ir.dim import structural_key
from keras_gpubackend.ir.primitives import infer
from keras_gpubackend.target import Target

Access = tuple[Sequence[Value], Sequence[Value]]  # What a step of a plan reads, and what it writes.


class InvariantError(AssertionError):
    """The compiler is at fault."""


def verified(name: str, graph: Graph, target: Target) -> Graph:
    """Return `graph`, the result of the pass called `name`."""
    target.options.observe(name, graph)
    if target.options.verifies:
        _raise(name, *is_closed(graph), *types_agree(graph))
        if name != "traced":
            _raise(name, *operands_are_broadcast(graph), *has_skeletons(graph, target))
    return graph


def verify_plan(
    graph: Graph,
    steps: Sequence[Access],
    slots: Mapping[Value, int],
    sizes: Sequence[int],
    replaced: Mapping[Value, Value],
) -> None:
    """`replaced` maps a value that is made in place to the one that it overwrites."""
    _raise("planned", *reads_follow_writes(graph, steps, slots), *buffers_fit(slots, sizes))
    _raise("planned", *overwritten_are_dead(steps, replaced))


def _raise(name: str, *faults: str) -> None:
    if faults:
        raise InvariantError(f"The {name} graph is not valid, so please report this: {faults[0]}.")


def is_closed(graph: Graph) -> Iterator[str]:
    defined = {*graph.inputs, *(y for node in graph.nodes for y in node.outputs)}
    for x in (*graph.outputs, *(x for node in graph.nodes for x in node.inputs)):
        if x not in defined:
            yield f"{x} is neither an input nor computed"
    for node in graph.nodes:
        for inner in node.graphs:
            yield from is_closed(inner)


def types_agree(graph: Graph) -> Iterator[str]:
    """Shapes, dtypes and tags are those that the rules give, and a subgraph takes what its node gives it."""
    for node in graph.walk():
        if structural_key(tuple(infer(node.op, node.inputs, node.params))) != structural_key(
            tuple((y.shape, y.dtype) for y in node.outputs)
        ):
            yield f"{node.op} of {node.inputs} does not give {node.outputs}"
        stacked = range(first := node.params.get("carries", 0), first + node.params.get("sequences", 0))
        given = [(x.shape[position in stacked :], x.dtype) for position, x in enumerate(node.inputs)]
        for inner in node.graphs:
            if [(x.shape, x.dtype) for x in inner.inputs] != (given[1:] if node.op == "cond" else given):
                yield f"the graph in {node.op} takes {inner.inputs}, not {node.inputs}"


def operands_are_broadcast(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.kind is Kind.ELEMENTWISE and any(x.shape != node.outputs[0].shape for x in node.inputs):
            yield f"{node.op} of {node.inputs} broadcasts by itself"


def has_skeletons(graph: Graph, target: Target) -> Iterator[str]:
    for node in graph.nodes:
        if node.kind is Kind.MARKER or (node.kind is Kind.HEAVY and node.op not in target.skeletons):
            yield f"{node.op} has no skeleton"


def reads_follow_writes(graph: Graph, steps: Sequence[Access], slots: Mapping[Value, int]) -> Iterator[str]:
    """A value is used only while it is the last that was put in its buffer, so live ones never overlap."""
    holds = {slots[x]: x for x in slots if x in graph.inputs or x.known is not None}
    for reads, writes in [*steps, (graph.outputs, ())]:
        holds.update((slots[y], y) for y in writes)
        for x in (*reads, *writes):
            if holds.get(slots[x]) is not x and x.size:
                yield f"{x} is used while its buffer holds {holds.get(slots[x], 'nothing')}"
        yield from (f"the input {y} is written to" for y in writes if y in graph.inputs)


def overwritten_are_dead(steps: Sequence[Access], replaced: Mapping[Value, Value]) -> Iterator[str]:
    gone: set[Value] = set()
    for reads, writes in steps:
        gone.update(replaced[y] for y in writes if y in replaced)
        yield from (f"{x} is read after it is updated in place" for x in gone.intersection(reads))


def buffers_fit(slots: Mapping[Value, int], sizes: Sequence[int]) -> Iterator[str]:
    return (f"{x} has only {sizes[slot]} bytes" for x, slot in slots.items() if x.nbytes > sizes[slot])
