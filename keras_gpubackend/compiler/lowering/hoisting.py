"""Hoisting invariant work out of a loop's body, or out of a function that is rerun with fixed weights."""

from collections.abc import Collection

from keras_gpubackend.ir import Graph, Kind, Value

MIN_CONSTANT_SIZE = 128  # Work on a constant of this many elements is hoisted, just like work on a weight.


def split_invariant(graph: Graph, invariant: Collection[int]) -> tuple[Graph, Graph]:
    """Split a lowered graph into the part that depends only on the `invariant` inputs, and the rest.

    The first graph takes those inputs. The second takes all the inputs, then the first one's outputs.
    """
    sources = [graph.inputs[position] for position in invariant]
    derived, varying = set(sources), set(graph.inputs) - set(sources)
    needed, dequantized = list(graph.outputs), _dequantized(graph)
    for node in graph.nodes:
        constant = node.outputs[0].known
        if not varying.isdisjoint(node.inputs) or node.kind is Kind.CONTROL:
            varying.update(node.outputs)
            needed += node.inputs
        elif not derived.isdisjoint(node.inputs) or (
            constant is not None and constant.size >= MIN_CONSTANT_SIZE
        ):
            derived.update(node.outputs)
    hoisted: dict[Value, None] = {}
    while needed:
        x = needed.pop()
        if x in derived and x.node:
            # A view is free where it is, and so is work whose result is larger than what it reads.
            is_elementwise = x.node.kind is Kind.ELEMENTWISE and not x.primitive.lowered
            expands = is_elementwise and all(operand.primitive.repeats for operand in x.node.inputs)
            if x.node.kind is Kind.VIEW or x in dequantized or expands:
                needed += x.node.inputs
                derived.discard(x)
            else:
                hoisted[x] = None
    rest = Graph([*graph.inputs, *hoisted], graph.outputs)
    inputs = [Value(x.shape, x.dtype) for x in rest.inputs]
    return Graph(sources, hoisted), Graph(inputs, rest.inline(inputs)) if hoisted else graph


def _dequantized(graph: Graph) -> set[Value]:
    """Return the elementwise ops and views that expand a buffer on its way into a memory-bound kernel."""
    found: set[Value] = set()
    for operand in (node.inputs[i] for node in graph.nodes for i in node.primitive.streams):
        stack, prologue, source_bytes = [operand], set[Value](), 0
        while stack:
            node = (x := stack.pop()).node
            if not node or node.kind not in (Kind.VIEW, Kind.ELEMENTWISE) or node.primitive.lowered:
                source_bytes = max(source_bytes, x.nbytes)
            elif x not in prologue and 8 * x.size >= operand.size:
                prologue.add(x)
                stack += node.inputs
        if operand.nbytes > source_bytes:
            found |= prologue
    return found
