"""The lowering pass: its table of expansions, and those for control flow and concatenation."""

from collections.abc import Collection, Sequence
from typing import Any

from keras_gpubackend.codegen.views import is_plain_view
from keras_gpubackend.compiler.lowering import matmul, recurrence, reductions, sorting
from keras_gpubackend.compiler.lowering.carries import split_carries
from keras_gpubackend.compiler.lowering.conv import convolution
from keras_gpubackend.compiler.lowering.hoisting import split_invariant
from keras_gpubackend.compiler.lowering.row_blocks import split_wide_matmuls
from keras_gpubackend.ir import Graph, Kind, Node, Shape, Value
from keras_gpubackend.skeletons import user_kernel
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import Target

MAX_PARTS = 12  # The operands of one concatenation. Each costs a kernel argument and a branch.


def lower(
    graph: Graph,
    target: Target,
    invariant: Collection[int] = (),
    predicts: bool = True,
    in_loop: bool = False,
) -> Graph:
    """`invariant` is as in `compile`. `predicts` is false if an outer graph differentiates a convolution."""
    graph = split_wide_matmuls(split_carries(graph))
    inputs = [Value(x.shape, x.dtype) for x in graph.inputs]
    predicts = predicts and not any(x.primitive.convolves and x.op != "conv" for x in graph.walk())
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


def _unrounded(build: Lowering, x: Value) -> Value:
    """Undo the cast that ends a lowered matmul or convolution."""
    if x.node and is_plain_view(x):
        return build(x.op, _unrounded(build, x.node.inputs[0]), **x.node.params)
    return build.cast(x.node.inputs[0] if x.node and x.op == "cast" else x, "float32")


def _cond(build: Lowering, index: Value, *operands: Value, branches: tuple[Graph, ...]) -> list[Value] | None:
    """Turn cheap branches into a select, so that the host does not have to wait for the index."""
    # GPUBACKEND_CHECK would report a NaN in a branch that is not taken.
    if build.target.options.checks or not all(_is_cheap(x) for branch in branches for x in branch.walk()):
        return None
    results = build.graph(branches[0], operands)
    for position, branch in enumerate(branches[1:], 1):
        taken = build("le", build.full((), position, "int32"), index)
        pairs = zip(build.graph(branch, operands), results)
        results = [new if new is old else build("select", taken, new, old) for new, old in pairs]
    return results


def _is_cheap(node: Node) -> bool:
    """A composite or another `cond` is as cheap as the nodes inside it."""
    has_subgraph = node.primitive.decomposition or node.op == "cond"
    return bool(has_subgraph or node.primitive.reduces or node.kind not in (Kind.HEAVY, Kind.CONTROL))


def _scan(build: Lowering, *operands: Value, body: Graph, **params: Any) -> list[Value]:
    if params["length"] == 0:
        stacked = [build.full((0, *y.shape), 0, y.dtype) for y in body.outputs[params["carries"] :]]
        return [*operands[: params["carries"]], *stacked]
    if results := recurrence.rotate_loop(build, operands, body, **params):
        return results
    varying = params["carries"] + params["sequences"]
    body, invariants = _loop_body(build, body, operands[varying:])
    return build.unexpanded("scan", *operands[:varying], *invariants, body=body, **params)


def _while(build: Lowering, *operands: Value, test: Graph, body: Graph) -> list[Value]:
    """The loop's condition becomes its first carry, so that the test's kernels can fuse with the body's."""
    count, condition = len(body.outputs), Value((), "bool")
    inputs = [Value(x.shape, x.dtype) for x in body.inputs]
    carries = body.inline(inputs)
    merged = Graph([condition, *inputs], test.inline([*carries, *inputs[count:]]) + carries)
    merged, invariants = _loop_body(build, merged, operands[count:])
    initial = [*build.graph(test, operands), *operands[:count], *invariants]
    return build.unexpanded("while", *initial, test=None, body=merged)[1:]


def _loop_body(build: Lowering, body: Graph, invariants: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """Lower a body whose last inputs are `invariants`, and hoist what depends only on those."""
    varying = len(body.inputs) - len(invariants)
    positions = range(varying, len(body.inputs))
    lowered = lower(body, build.target, positions, build.predicts, in_loop=True)
    before, body = split_invariant(lowered, positions)
    hoisted = before.evaluate(invariants, lambda node, xs: build.unexpanded(node.op, *xs, **node.params))
    return body, [*invariants, *hoisted]


_EXPANSIONS: dict[str, Any] = {
    "reduce": reductions.reduce,
    "cumulate": reductions.cumulate,
    "argsort": sorting.argsort,
    "scatter": sorting.scatter,
    "concatenate": _concatenate,
    "fold": _fold,
    "unrounded": _unrounded,
    "user_kernel": user_kernel.lower,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "matmul": matmul.matmul,
    "product": matmul.contract,
    "hamming": matmul.hamming,
    "conv": convolution.forward,
    "conv_input_gradient": convolution.input_gradient,
    "conv_kernel_gradient": convolution.kernel_gradient,
}
