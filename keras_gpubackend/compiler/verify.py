"""The verifier for graphs and plans. It runs after each pass in the tests, and under GPUBACKEND_CHECK."""

from collections.abc import Iterator, Mapping, Sequence

from keras_gpubackend.ir import Graph, Kind, Value
from keras_gpubackend.ir.dim import structural_key
from keras_gpubackend.ir.primitives import infer
from keras_gpubackend.target import Target

Access = tuple[Sequence[Value], Sequence[Value]]  # The values that a plan's step reads and writes.


class InvariantError(AssertionError):
    """A compiler pass has a bug."""


def verified(name: str, graph: Graph, target: Target) -> Graph:
    """Verify and return `graph`, which is the result of the pass called `name`."""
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
    overwrites: Mapping[Value, Value],
) -> None:
    """`overwrites` maps each in-place update to the value that it destroys."""
    _raise("planned", *reads_follow_writes(graph, steps, slots), *buffers_fit(slots, sizes))
    _raise("planned", *overwritten_are_dead(steps, overwrites))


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
    """Types, with their dynamic dimensions, match the shape rules, and subgraphs match their operands."""
    for node in graph.walk():
        inferred = tuple(infer(node.op, node.inputs, node.params))
        if structural_key(inferred) != structural_key(tuple((y.shape, y.dtype) for y in node.outputs)):
            yield f"{node.op} of {node.inputs} does not give {node.outputs}"
        given = [(x.shape, x.dtype) for x in (node.inputs[1:] if node.op == "cond" else node.inputs)]
        if node.op == "scan":  # The body takes one slice of each sequence.
            sequences = slice(node.params["carries"], node.params["carries"] + node.params["sequences"])
            given[sequences] = [(shape[1:], dtype) for shape, dtype in given[sequences]]
        for inner in node.graphs:
            if [(x.shape, x.dtype) for x in inner.inputs] != given:
                yield f"the graph in {node.op} takes {inner.inputs}, not {node.inputs}"


def operands_are_broadcast(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.kind is Kind.ELEMENTWISE and any(x.shape != node.outputs[0].shape for x in node.inputs):
            yield f"{node.op} of {node.inputs} broadcasts implicitly"


def has_skeletons(graph: Graph, target: Target) -> Iterator[str]:
    for node in graph.nodes:
        if node.kind is Kind.MARKER or (node.kind is Kind.HEAVY and node.op not in target.skeletons):
            yield f"{node.op} has no skeleton"


def reads_follow_writes(graph: Graph, steps: Sequence[Access], slots: Mapping[Value, int]) -> Iterator[str]:
    """A value is used only while it is the last one written to its buffer, so live ranges never overlap."""
    contents = {slots[x]: x for x in slots if x in graph.inputs or x.known is not None}
    for reads, writes in [*steps, (graph.outputs, ())]:
        contents.update((slots[y], y) for y in writes)
        for x in (*reads, *writes):
            if contents.get(slots[x]) is not x and x.size:
                yield f"{x} is used while its buffer holds {contents.get(slots[x], 'nothing')}"
        yield from (f"the input {y} is written to" for y in writes if y in graph.inputs)


def overwritten_are_dead(steps: Sequence[Access], overwrites: Mapping[Value, Value]) -> Iterator[str]:
    dead: set[Value] = set()
    for reads, writes in steps:
        dead.update(overwrites[y] for y in writes if y in overwrites)
        yield from (f"{x} is read after it is updated in place" for x in dead.intersection(reads))


def buffers_fit(slots: Mapping[Value, int], sizes: Sequence[int]) -> Iterator[str]:
    return (f"{x} has only {sizes[slot]} bytes" for x, slot in slots.items() if x.nbytes > sizes[slot])
