"""A recurrent step as one launch: a product, with all the step's maps after it in its kernel."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.codegen.views import viewed
from keras_gpubackend.ir import Graph, Kind, Node, Value
from keras_gpubackend.ir.dim import are_same, is_dynamic
from keras_gpubackend.skeletons.lowering import Lowering

MOST_GATES = 4
# The first step of a rotated loop applies these to zeros, and no check for NaN may be tripped by that.
HARMLESS = ("add", "sub", "mul", "select", "cast", "reshape")


def rotated(build: Lowering, operands: Sequence[Value], body: Graph, **params: Any) -> list[Value] | None:
    """Return a scan's results with the product that ends each step put off to the start of the next.

    A backward step computes its gates' gradients and then multiplies them, but maps can only join the kernel
    of a product before them. What the product needs is carried over in the place of what it gives.
    """
    carries, length = params["carries"], params["length"]
    varying = carries + params["sequences"]
    if not build.target.gemm("").is_tiled or not (tail := _tail(body, carries, varying)):
        return None
    late = [i for i in range(carries) if body.outputs[i].node in tail]
    early = [i for i in range(carries) if i not in late]
    varies = _reached(body, body.inputs[:varying])
    held = list(dict.fromkeys(x for node in tail for x in node.inputs if x in varies and x.node not in tail))
    ending = Graph([*held, *body.inputs[varying:]], [body.outputs[i] for i in late])
    beginning = Graph(body.inputs, [*(body.outputs[i] for i in early), *held, *body.outputs[carries:]])

    inputs, before = ([Value(x.shape, x.dtype) for x in xs] for xs in (body.inputs, held))
    is_first, arguments = Value((), "bool"), list(inputs)
    for i, y in zip(late, ending.inline([*before, *inputs[varying:]])):
        arguments[i] = ir.apply("select", is_first, inputs[i], y)

    def arranged(old: Sequence[Value], new: list[Value], flag: Value) -> list[Value]:
        return [*(old[i] for i in early), *new, flag, *old[carries:], *(old[i] for i in late)]

    flags = build("eq", build("iota", size=length), build.full((), 0, "int32"))
    flags = build.slice(flags, (length - 1,), (length,), (-1,)) if params["reverse"] else flags
    count = len(early) + len(held)
    results = build.many(
        "scan",
        *arranged(operands, [build.full(x.shape, 0, x.dtype) for x in held], flags),
        body=Graph(arranged(inputs, before, is_first), beginning.inline(arguments)),
        **params | {"carries": count, "sequences": params["sequences"] + 1},
    )
    finals = dict(zip(early, results))
    finals.update(zip(late, build.graph(ending, [*results[len(early) : count], *operands[varying:]])))
    return [*(finals[i] for i in range(carries)), *results[count:]]


def _reached(body: Graph, sources: Collection[Value]) -> set[Value]:
    reached = set(sources)
    for node in body.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _tail(body: Graph, carries: int, varying: int) -> dict[Node, None]:
    """Return the step's one product and the maps after it, if maps come before it and only carries after."""
    heavy = [node for node in body.nodes if node.kind in (Kind.HEAVY, Kind.CONTROL)]
    if len(heavy) != 1 or heavy[0].op != "matmul":
        return {}
    (left, right), after = heavy[0].inputs, _reached(body, heavy[0].outputs)
    varies = _reached(body, body.inputs[:varying])
    if right in varies or left not in varies or not viewed(left).node or after & {*body.outputs[carries:]}:
        return {}
    tail = dict.fromkeys(node for node in body.nodes if node.outputs[0] in after)
    is_plain = all(node.op in HARMLESS for node in list(tail)[1:])
    return tail if is_plain else {}


def unit_of(product: Node, nodes: Sequence[Node], cuts: Collection[Value]) -> int:
    """Return the width of a gate, if `product` can compute `nodes` with the same columns of each in a tile.

    For that each of their rows must be a few gates, and read the others only in its own row and in its own
    column of any gate. Else return 0.
    """
    splits, batch, m, _ = product.outputs[0].shape
    members = {node.outputs[0] for node in nodes}
    if not are_same((splits, batch), (1, 1)):
        return 0
    widths, waiting, seen = [], [], set()
    for node in nodes:
        width = node.outputs[0].size // m
        if not width or not are_same([m * width], [node.outputs[0].size]):
            return 0
        widths.append(width)
        waiting.append((node, list[int]() if node is not product else None))
    while waiting:
        node, path = waiting.pop()  # The path has the extents and offsets on the way, or None if it strays.
        offsets = None if path is None else _offsets(node, m)
        path = None if path is None or offsets is None else sorted({*path, *offsets})
        for x in node.inputs:
            if x in members:
                if path is None:
                    return 0
                widths += path
            elif x not in cuts and x.node and (key := (x, path if path is None else tuple(path))) not in seen:
                seen.add(key)
                waiting.append((x.node, path))
    unit = math.gcd(*widths)
    return unit if not is_dynamic(*widths) and unit > 1 and max(widths) <= MOST_GATES * unit else 0


def _offsets(node: Node, m: int) -> list[int] | None:
    """Return the widths and offsets by which `node` moves the columns of `m` rows, if that is all it does."""
    if node.primitive.keeps_order:
        return []
    if node.op not in ("slice", "pad", "concatenate"):
        return None
    shapes = [x.shape for x in (*node.inputs, *node.outputs) if x.shape]
    starts, steps = node.params.get("starts", (0, 0)), node.params.get("steps", (1, 1))
    if any(len(shape) != 2 or not are_same([shape[0]], [m]) for shape in shapes) or steps != (1, 1):
        return None
    return [starts[1], *(shape[1] for shape in shapes)] if are_same([starts[0]], [0]) else None
