"""A whole scan as one kernel, for CPUs: each work-item takes a shard of the batch through all the steps.

One step of an RNN is a few microseconds of work, which is less than it takes to wake the cores for a launch.
"""

from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.kernels import Call, Part
from keras_gpubackend.compiler.fusion.clusters import with_own_buffers
from keras_gpubackend.compiler.fusion.in_place import LoopFusion
from keras_gpubackend.compiler.lowering.batch_sharding import shard_body
from keras_gpubackend.compiler.planning.launch_order import in_lean_order
from keras_gpubackend.ir import Dim, Graph, Kind, Node, Value, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same, ceil_div
from keras_gpubackend.skeletons.gemm.common import round_up
from keras_gpubackend.target import LaunchConfig, Target

# Above this many operations in a step, separate launches on all the cores are faster. In a sharded scan each
# core has to read all the weights, and in an unsharded one a single core does all the work.
MAX_WORK_SHARDED, MAX_WORK_UNSHARDED = 2**27, 2**22
TYPICAL_TAPS = 9  # The window of a depthwise convolution, for the estimate of its work.
MIN_SHARD_ROWS, MAX_SHARD_ROWS = 2, 64  # One row would need different kernels, and many overflow the cache.


def fuse_scan(node: Node, target: Target) -> tuple[Part, list[int]] | None:
    """Return one kernel for the scan `node`, or None if it is better launched step by step.

    Also return the positions of the in-place carries, which the caller must copy into the result buffers.
    """
    body, carries, length = (node.params[name] for name in ("body", "carries", "length"))
    if not target.policy.fuses_scans or any(inner.kind is Kind.CONTROL for inner in body.nodes):
        return None
    batch = next((n for n in body.outputs[0].shape[:1] if isinstance(n, Dim)), 1) if body.outputs else 1
    rows = batch if batch > 1 and shard_body(body, batch, batch, carries) else 1
    if nominal(work := _work_per_step(body)) > (MAX_WORK_UNSHARDED if rows == 1 else MAX_WORK_SHARDED):
        return None
    cores = target.profile.compute_units
    shard_rows = max(
        ceil_div(int(rows), round_up(ceil_div(int(rows), MAX_SHARD_ROWS), cores)), MIN_SHARD_ROWS
    )
    shards = ceil_div(int(rows), shard_rows)

    def generate(count: int) -> tuple[Graph, list[Part], LoopFusion]:
        """Return the body for `count` rows with a buffer for each output, its kernels, and their fusion."""
        sharded = shard_body(body, rows, Dim.like(rows, count), carries) if rows > 1 else None
        graph = with_own_buffers(sharded or body)
        fusion = LoopFusion(graph, target, carries)
        groups = map(fusion.group, in_lean_order(fusion.clusters))
        return graph, [kernels.generate(x, target.on_one_core) for x in groups if x.members[0].size], fusion

    shard, parts, fusion = generate(shard_rows)
    # The last shard may be smaller. It must have the same kernels, and differ only in their arguments.
    last_rows = int(rows) - (shards - 1) * shard_rows
    last_parts = parts if rows == 1 or last_rows == shard_rows else generate(last_rows)[1]
    if [part.text for part in parts] != [part.text for part in last_parts]:
        return None

    call = Call(target)
    steps = call.scalar(length)
    lines = [
        f"for (int left = {steps} - 1; left >= 0; left--) {{",
        f"  int step = {'left' if node.params['reverse'] else f'{steps} - 1 - left'};",
    ]

    def pointer(whole: Value, x: Value, sharded: bool, stacked: bool = False, written: bool = True) -> str:
        """Return C for the address of this work-item's slice of `whole`, which the body knows as `x`."""
        offset = f" + item * {call.scalar(x.size)}" if sharded else ""
        if stacked:
            offset += f" + step * {call.scalar(whole.size // length)}"
        return f"({call.buffer(whole, written)}{offset})"

    pointers: dict[Value, str] = {}
    for position, (whole, x, original) in enumerate(zip(node.inputs, shard.inputs, body.inputs)):
        if position not in fusion.in_place:
            sharded = not are_same([x.size], [original.size])
            stacked = 0 <= position - carries < node.params["sequences"]
            pointers[x] = pointer(without_reshapes(whole), x, sharded, stacked, written=False)
    for position, (whole, y) in enumerate(zip(node.outputs, shard.outputs)):
        pointers[y] = result = pointer(whole, y, rows != 1, stacked=position >= carries)
        if position in fusion.in_place:
            pointers[shard.inputs[position]] = result
        elif position < carries:  # The carry is double-buffered, and the last step writes the result buffer.
            spare, x = pointer(Value(whole.shape, whole.dtype), y, rows != 1), shard.inputs[position]
            pointers[y] = f"(left % 2 ? {spare} : {result})"
            pointers[x] = f"(left == {steps} - 1 ? {pointers[x]} : left % 2 ? {result} : {spare})"
    pointers |= {x: pointers[output] for x, output in fusion.aliases.items()}
    for x in (buffer.value for part in parts for buffer in part.buffers):
        if x.known is not None:
            pointers[x] = call.buffer(x, written=False)
        elif x not in pointers:
            pointers[x] = pointer(Value((shards, *x.shape), x.dtype), x, sharded=True)

    last_shard = call.scalar(shards - 1)

    def per_shard(value: int, last_value: int) -> str:
        return f"(item == {last_shard} ? {call.scalar(last_value)} : {call.scalar(value)})"

    for part, last in zip(parts, last_parts):
        scalars = [
            per_shard(a.value, b.value) if a.parameter == "int32" else call.scalar(a.value, a.parameter)
            for a, b in zip(part.scalars, last.scalars)
        ]
        statement = call.part(part, "i", [pointers[buffer.value] for buffer in part.buffers], scalars)
        items = per_shard(part.config.items, last.config.items)
        lines.append(f"  for (int i = 0; i < {items}; i++) {statement}")
    loop = call.finished([*lines, "}"], LaunchConfig("scan", shards, length * work), parts)
    loop = loop._replace(graphs=(Graph(dict.fromkeys(map(without_reshapes, node.inputs)), node.outputs),))
    return (loop, fusion.in_place) if kernels.arguments_fit([loop], target) else None


def _work_per_step(body: Graph) -> int:
    """Estimate the operations in one step. Each element that the step writes counts as 16."""
    work = 0
    for node in body.nodes:
        if node.primitive.multiplies:
            reuse = node.params["columns"] if node.primitive.gemm else TYPICAL_TAPS
            work += 2 * node.inputs[0].size * reuse
        work += sum(2 * node.inputs[0].shape[1] * node.inputs[i].size for i in node.primitive.streams)
    for y in map(without_reshapes, body.outputs):
        work += 16 * (y.node.inputs[-1].size if y.node and y.primitive.updates else y.size)
    return work
