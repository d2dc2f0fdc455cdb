"""A scan as one kernel, on a CPU: each work-item takes some rows through all the steps.

A step of an RNN is a few microseconds of work, less than it takes to wake the cores for a launch.
"""

from typing import Any

from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.kernels import Call, Part
from keras_gpubackend.compiler.fusion.clusters import with_own_buffers
from keras_gpubackend.compiler.fusion.in_place import LoopFusion
from keras_gpubackend.compiler.planning.batch_sharding import for_share
from keras_gpubackend.compiler.planning.launch_order import in_program_order
from keras_gpubackend.ir import Dim, Graph, Kind, Node, Value, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same, ceil_div
from keras_gpubackend.skeletons.gemm.common import rounded
from keras_gpubackend.target import LaunchConfig, Target
from keras_gpubackend.target.kernel import Parameter

# The operations in a step above which launches that use every core on it do better: if the rows can be
# shared out, each core reads all the weights; if not, one core does it all.
MOST_WORK_SHARED, MOST_WORK_ALONE = 2**27, 2**22
TAPS = 9  # Of a depthwise convolution, usually.
FEWEST_ROWS, MOST_ROWS = 2, 64  # In a share: one row would be another kernel, and many leave the cache.


def as_one_kernel(node: Node, target: Target) -> tuple[Part, list[int]] | None:
    """Return the kernel for the whole of the scan `node`, or None if it is better run step by step.

    With it come the positions of the carries that it expects to find in its results' buffers.
    """
    body, carries, length = (node.params[name] for name in ("body", "carries", "length"))
    if not target.policy.fuses_scans or any(inner.kind is Kind.CONTROL for inner in body.nodes):
        return None
    products = [inner for inner in body.nodes if inner.primitive.multiplies]
    work = sum(2 * inner.inputs[0].size * inner.params.get("columns", TAPS) for inner in products)
    work += sum(2 * inner.inputs[i].size for inner in body.nodes for i in inner.primitive.streams)
    work += 16 * sum(map(_changed, body.outputs))
    tagged = next((n for n in body.outputs[0].shape[:1] if isinstance(n, Dim)), 1) if body.outputs else 1
    rows = tagged if tagged > 1 and for_share(body, tagged, tagged, carries) else 1
    if nominal(work) > (MOST_WORK_ALONE if rows == 1 else MOST_WORK_SHARED):
        return None
    cores = target.profile.compute_units
    share = max(ceil_div(int(rows), rounded(ceil_div(int(rows), MOST_ROWS), cores)), FEWEST_ROWS)
    shares = ceil_div(int(rows), share)

    def generated(count: int) -> tuple[Graph, list[Part], LoopFusion]:
        own = for_share(body, rows, Dim.like(rows, count), carries) if rows > 1 else None
        return _generated(own or body, target, carries)

    own, parts, fusion = generated(share)
    # The last share may be smaller. Its kernels are the same, with other arguments.
    rest = int(rows) - (shares - 1) * share
    last_parts = parts if rows == 1 or rest == share else generated(rest)[1]
    if [part.text for part in parts] != [part.text for part in last_parts]:
        return None

    call = Call(target)
    count = call.scalar(length)
    lines = [
        f"for (int left = {count} - 1; left >= 0; left--) {{",
        f"  int step = {'left' if node.params['reverse'] else f'{count} - 1 - left'};",
    ]

    def pointer(
        whole: Value, x: Value, is_shared_out: bool, stacked: bool = False, written: bool = True
    ) -> str:
        """Point at this work-item's part of `whole`, which is `x` to the body."""
        offset = f" + item * {call.scalar(x.size)}" * is_shared_out
        if stacked:
            offset += f" + step * {call.scalar(whole.size // length)}"
        return f"({call.buffer(whole, written)}{offset})"

    pointers: dict[Value, str] = {}
    for position, (whole, x, original) in enumerate(zip(node.inputs, own.inputs, body.inputs)):
        if position in fusion.in_place:
            continue
        stacked = 0 <= position - carries < node.params["sequences"]
        pointers[x] = pointer(
            without_reshapes(whole), x, not are_same([x.size], [original.size]), stacked, written=False
        )
    for position, (whole, y) in enumerate(zip(node.outputs, own.outputs)):
        pointers[y] = last = pointer(whole, y, rows != 1, stacked=position >= carries)
        if position in fusion.in_place:
            pointers[own.inputs[position]] = last
        elif position < carries:  # It goes back and forth between two buffers, and ends in the result.
            spare, x = pointer(Value(whole.shape, whole.dtype), y, rows != 1), own.inputs[position]
            pointers[y] = f"(left % 2 ? {spare} : {last})"
            pointers[x] = f"(left == {count} - 1 ? {pointers[x]} : left % 2 ? {last} : {spare})"
    pointers |= {x: pointers[home] for x, home in fusion.homes.items()}
    for x in (buffer.value for part in parts for buffer in part.buffers):
        if x.known is not None:
            pointers[x] = call.buffer(x, written=False)
        elif x not in pointers:
            pointers[x] = pointer(Value((shares, *x.shape), x.dtype), x, True)

    final = call.scalar(shares - 1)

    def either(value: Any, for_last: Any, parameter: Parameter = "int32") -> str:
        if parameter != "int32":
            return call.scalar(value, parameter)
        return f"(item == {final} ? {call.scalar(for_last)} : {call.scalar(value)})"

    for part, other in zip(parts, last_parts):
        scalars = [either(a.value, b.value, a.parameter) for a, b in zip(part.scalars, other.scalars)]
        invocation = call.part(part, "i", [pointers[buffer.value] for buffer in part.buffers], scalars)
        items = either(part.config.items, other.config.items)
        lines.append(f"  for (int i = 0; i < {items}; i++) {invocation}")
    loop = call.finished([*lines, "}"], LaunchConfig("scan", shares, length * work), parts)
    loop = loop._replace(graphs=(Graph(dict.fromkeys(map(without_reshapes, node.inputs)), node.outputs),))
    return (loop, fusion.in_place) if kernels.arguments_fit([loop], target) else None


def _changed(y: Value) -> int:
    node = without_reshapes(y).node
    return node.inputs[-1].size if node and node.primitive.updates else y.size


def _generated(body: Graph, target: Target, carries: int) -> tuple[Graph, list[Part], LoopFusion]:
    """Return `body` with a buffer for each output, and its kernels in order."""
    own = with_own_buffers(body)
    fusion = LoopFusion(own, target, carries)
    groups = [fusion.group(cluster) for cluster in in_program_order(fusion.clusters)]
    return (
        own,
        [kernels.generate(group, target.on_one_core) for group in groups if group.members[0].size],
        fusion,
    )
