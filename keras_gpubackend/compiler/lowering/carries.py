"""Taking apart a carry that each step of a loop stacks from parts, such as a cache of keys and values.

Each part becomes a carry of its own. The slices that read it and the stack that writes it then cancel, and
what is left is an update of a few rows, which `in_place.py` does where they lie.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from keras_gpubackend.ir import Graph, Node, Value, is_dynamic, nominal
from keras_gpubackend.ir.builder import Builder, without_reshapes

LARGE = 2**12  # Elements. A smaller carry is copied in less time than its parts take to bind.

Stacks = dict[int, Node]  # The concatenation that makes the carry at each position.


def with_parted_carries(graph: Graph) -> Graph:
    if not any(map(_stacks, graph.nodes)):
        return graph
    build = Builder()
    return Graph(graph.inputs, graph.evaluate(graph.inputs, lambda node, xs: _parted(build, node, xs)))


def _stacks(node: Node) -> Stacks:
    """Find the carries that a loop's body concatenates, and reads no more than a part of at once."""
    if not (body := node.params.get("body")):
        return {}
    widest: dict[Value, int] = defaultdict(int)
    for inner in (inner for inner in body.nodes if inner.op != "reshape"):
        for x in map(without_reshapes, inner.inputs):
            widest[x] = max(widest[x], inner.outputs[0].size if inner.op == "slice" else x.size)
    found = {}
    for position, (x, y) in enumerate(zip(body.inputs, body.outputs[: node.params.get("carries")])):
        stack = without_reshapes(y).node
        if stack and stack.op == "concatenate" and nominal(x.size) >= LARGE:
            is_fixed = not is_dynamic(stack.outputs[0].shape[stack.params["axis"]])
            if is_fixed and all(widest[x] <= part.size < x.size for part in stack.inputs):
                found[position] = stack
    return found


def _parted(build: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    if not (stacks := _stacks(node)):
        return build.many(node.op, *operands, **node.params)
    first, params = _apart(build, stacks, operands), dict(node.params)
    for name in params.keys() & {"body", "test"}:
        old, inner = params[name], Builder()
        inputs = [Value(x.shape, x.dtype) for x in _apart(Builder(), stacks, old.inputs)]
        outputs = inner.graph(old, _together(inner, stacks, inputs, old.inputs))
        params[name] = Graph(inputs, _apart(inner, stacks, outputs) if name == "body" else outputs)
    if node.op == "scan":
        params["carries"] += len(first) - len(operands)
    loop = build.many(node.op, *first, **params)[0].node
    assert loop
    return _together(build, stacks, _parted(build, loop, first), node.outputs)


def _apart(build: Builder, stacks: Stacks, values: Sequence[Value]) -> list[Value]:
    parts = []
    for position, x in enumerate(values):
        if not (stack := stacks.get(position)):
            parts.append(x)
            continue
        whole = build.reshape(x, *stack.outputs[0].shape)
        starts, axis = [0] * len(whole.shape), stack.params["axis"]
        for part in stack.inputs:
            parts.append(build.reshape(build.slice(whole, starts, part.shape), *without_reshapes(part).shape))
            starts[axis] += part.shape[axis]
    return parts


def _together(build: Builder, stacks: Stacks, parts: Sequence[Value], like: Sequence[Value]) -> list[Value]:
    rest, values = iter(parts), []
    for position, x in enumerate(like):
        if not (stack := stacks.get(position)):
            values.append(next(rest))
            continue
        own = itertools.islice(rest, len(stack.inputs))
        shaped = [build.reshape(y, *part.shape) for y, part in zip(own, stack.inputs)]
        values.append(build.reshape(build("concatenate", *shaped, **stack.params), *x.shape))
    return values
