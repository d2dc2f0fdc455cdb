"""A recurrent step as one launch: a GEMM, with all the step's elementwise ops in its epilogue."""

from collections.abc import Collection, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.codegen.views import viewed
from keras_gpubackend.ir import Graph, Kind, Node, Value
from keras_gpubackend.ir.dim import are_same, gcd, is_dynamic
from keras_gpubackend.skeletons.lowering import Lowering

MAX_GATES = 4
# The first step of a rotated loop applies these ops to zeros, which cannot trip a check for NaN.
HARMLESS = ("add", "sub", "mul", "select", "cast", "reshape")


def rotate_loop(build: Lowering, operands: Sequence[Value], body: Graph, **params: Any) -> list[Value] | None:
    """Lower a scan by loop rotation: the matmul that ends each step moves to the start of the next.

    A backward step computes its gates' gradients and then multiplies them, but elementwise ops can only be
    fused after a GEMM. The loop then carries the matmul's operands (`held`) instead of its results (`late`).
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
    """Return the step's only matmul and the ops after it, if ops precede it and it feeds only carries."""
    heavy = [node for node in body.nodes if node.kind in (Kind.HEAVY, Kind.CONTROL)]
    if len(heavy) != 1 or heavy[0].op != "matmul":
        return {}
    (left, right), after = heavy[0].inputs, _reached(body, heavy[0].outputs)
    varies = _reached(body, body.inputs[:varying])
    if right in varies or left not in varies or not viewed(left).node or after & {*body.outputs[carries:]}:
        return {}
    tail = dict.fromkeys(node for node in body.nodes if node.outputs[0] in after)
    return tail if all(node.op in HARMLESS for node in list(tail)[1:]) else {}


def gate_width(gemm: Node, nodes: Sequence[Node], materialized: Collection[Value]) -> int:
    """Return the width of a gate, if `nodes` can be the epilogue of `gemm`, or else 0.

    A tile then holds the same columns of every gate. So each node's row must consist of a few gates, and each
    element may read the other nodes only in its own row, and in its own column of any gate.
    """
    splits, batch, m, _ = gemm.outputs[0].shape
    members = {node.outputs[0] for node in nodes}
    if not are_same((splits, batch), (1, 1)):
        return 0
    widths, waiting, seen = [], [], set()
    for node in nodes:
        width = node.outputs[0].size // m
        if not width or not are_same([m * width], [node.outputs[0].size]):
            return 0
        widths.append(width)
        waiting.append((node, frozenset[int]() if node is not gemm else None))
    while waiting:
        node, path = waiting.pop()  # The widths and offsets of the views so far, or None after any other.
        offsets = None if path is None else _offsets(node, m)
        path = None if path is None or offsets is None else path.union(offsets)
        for x in node.inputs:
            if x in members:
                if path is None:
                    return 0
                widths += path
            elif x not in materialized and x.node and (x, path) not in seen:
                seen.add((x, path))
                waiting.append((x.node, path))
    gate = gcd(*widths)
    return gate if not is_dynamic(*widths) and gate > 1 and max(widths) <= MAX_GATES * gate else 0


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
