"""Splitting a loop carry that each step concatenates from parts, such as a cache of keys and values.

Each part becomes a carry of its own. The slices that read it and the concatenation that writes it then
cancel. What remains is an update of a few rows, which `fusion/in_place.py` does without a copy.
"""

from collections import defaultdict
from collections.abc import Sequence

from keras_gpubackend.ir import Graph, Node, Value, is_dynamic, nominal
from keras_gpubackend.ir.builder import Builder, without_reshapes

MIN_ELEMENTS = 2**12  # Copying a smaller carry takes less time than binding its parts as arguments.

Concats = dict[int, Node]  # The concatenation that produces the carry at each position.


def split_carries(graph: Graph) -> Graph:
    if not any(map(_concats, graph.nodes)):
        return graph
    build = Builder()
    return Graph(graph.inputs, graph.evaluate(graph.inputs, lambda node, xs: _rewrite(build, node, xs)))


def _concats(loop: Node) -> Concats:
    """Find the carries that a loop's body concatenates, and reads only in slices no larger than a part."""
    if loop.op not in ("scan", "while"):
        return {}
    body, carries = loop.params["body"], loop.params["carries"] if loop.op == "scan" else len(loop.outputs)
    largest_read: dict[Value, int] = defaultdict(int)
    for node in (node for node in body.nodes if node.op != "reshape"):
        for x in map(without_reshapes, node.inputs):
            largest_read[x] = max(largest_read[x], node.outputs[0].size if node.op == "slice" else x.size)
    found = {}
    for position, (x, y) in enumerate(zip(body.inputs, body.outputs[:carries])):
        concat = without_reshapes(y).node
        if concat and concat.op == "concatenate" and nominal(x.size) >= MIN_ELEMENTS:
            is_static = not is_dynamic(concat.outputs[0].shape[concat.params["axis"]])
            if is_static and all(largest_read[x] <= part.size < x.size for part in concat.inputs):
                found[position] = concat
    return found


def _rewrite(build: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    if not (concats := _concats(node)):
        return build.many(node.op, *operands, **node.params)
    initial, params = _split(build, concats, operands), dict(node.params)
    for name in ("body",) if node.op == "scan" else ("body", "test"):
        old, inner = params[name], Builder()
        inputs = [Value(x.shape, x.dtype) for x in _split(Builder(), concats, old.inputs)]
        outputs = inner.graph(old, _join(inner, concats, inputs, old.inputs))
        params[name] = Graph(inputs, _split(inner, concats, outputs) if name == "body" else outputs)
    if node.op == "scan":
        params["carries"] += len(initial) - len(operands)
    loop = build.many(node.op, *initial, **params)[0].node
    assert loop
    return _join(build, concats, _rewrite(build, loop, initial), node.outputs)  # A part may have parts too.


def _split(build: Builder, concats: Concats, values: Sequence[Value]) -> list[Value]:
    parts = []
    for position, x in enumerate(values):
        if not (concat := concats.get(position)):
            parts.append(x)
            continue
        whole = build.reshape(x, *concat.outputs[0].shape)
        starts, axis = [0] * len(whole.shape), concat.params["axis"]
        for part in concat.inputs:
            parts.append(build.reshape(build.slice(whole, starts, part.shape), *without_reshapes(part).shape))
            starts[axis] += part.shape[axis]
    return parts


def _join(build: Builder, concats: Concats, parts: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    rest, values = iter(parts), []
    for position, x in enumerate(like):
        if concat := concats.get(position):
            shaped = [build.reshape(next(rest), *part.shape) for part in concat.inputs]
            values.append(build.reshape(build("concatenate", *shaped, **concat.params), *x.shape))
        else:
            values.append(next(rest))
    return values
