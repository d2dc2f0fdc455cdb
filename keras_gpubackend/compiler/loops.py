"""A scan as one kernel, on a CPU: each work-item takes some rows through all the steps.

A step of an RNN is a few microseconds of work, less than it takes to wake the cores for a launch.
"""

from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.body import Geometry
from keras_gpubackend.codegen.kernels import Call, Part
from keras_gpubackend.codegen.target import Target
from keras_gpubackend.compiler.builder import without_reshapes
from keras_gpubackend.compiler.fusion import Fusion, with_own_buffers
from keras_gpubackend.compiler.rows import for_share, has_rows
from keras_gpubackend.compiler.schedule import in_program_order
from keras_gpubackend.ir import Kind, Node, Value, nominal
from keras_gpubackend.ir.dim import ceil_div

# The operations in a step above which launches that use every core on it do better: if the rows can be
# shared out, each core reads all the weights; if not, one core does it all.
MOST_WORK_SHARED, MOST_WORK_ALONE = 2**27, 2**22
ROW_OVERHEAD = 4  # A share of the rows takes about as long as if it had this many more.


def as_one_kernel(node: Node, target: Target) -> Part | None:
    """Return the kernel for the whole of the scan `node`, or None if it is better run step by step."""
    body, rows, carries, length = (node.params[name] for name in ("body", "rows", "carries", "length"))
    if not target.is_cpu or any(inner.kind is Kind.CONTROL for inner in body.nodes):
        return None
    products = [inner for inner in body.nodes if inner.op == "contract"]
    work = sum(2 * inner.inputs[0].size * inner.params["columns"] for inner in products)
    work += 16 * sum(x.size for x in body.outputs)
    if nominal(work) > (MOST_WORK_ALONE if rows == 1 else MOST_WORK_SHARED):
        return None
    cores = target.profile.compute_units
    divisors = [n for n in range(1, min(rows, 4 * cores) + 1) if rows % n == 0]
    shares = min(divisors, key=lambda n: ceil_div(n, cores) * (int(rows) // n + ROW_OVERHEAD))
    own = with_own_buffers(body if rows == 1 else for_share(body, rows, int(rows) // shares))
    fusion = Fusion(own, target)
    groups = [fusion.group(cluster) for cluster in in_program_order(fusion.clusters)]
    parts = [kernels.generate(group, target.on_one_core) for group in groups if group.members[0].size]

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
            offset += f" + step * {call.scalar(x.size * (shares if is_shared_out else 1))}"
        return f"({call.buffer(whole, written)}{offset})"

    pointers: dict[Value, str] = {}
    for position, (whole, x, original) in enumerate(zip(node.inputs, own.inputs, body.inputs)):
        stacked = 0 <= position - carries < node.params["sequences"]
        pointers[x] = pointer(without_reshapes(whole), x, has_rows(original, rows), stacked, written=False)
    for position, (whole, y) in enumerate(zip(node.outputs, own.outputs)):
        pointers[y] = last = pointer(whole, y, rows != 1, stacked=position >= carries)
        if position < carries:  # It goes back and forth between two buffers, and ends in the result.
            spare, x = pointer(Value(whole.shape, whole.dtype), y, rows != 1), own.inputs[position]
            pointers[y] = f"(left % 2 ? {spare} : {last})"
            pointers[x] = f"(left == {count} - 1 ? {pointers[x]} : left % 2 ? {last} : {spare})"
    for x in (buffer.value for part in parts for buffer in part.buffers):
        if x.op == "constant":
            pointers[x] = call.buffer(x, written=False)
        elif x not in pointers:
            pointers[x] = pointer(Value((shares, *x.shape), x.dtype), x, True)

    for part in parts:
        invocation = call.part(part, "i", [pointers[buffer.value] for buffer in part.buffers])
        lines.append(f"  for (int i = 0; i < {call.scalar(part.geometry.items)}; i++) {invocation}")
    geometry = Geometry("scan", shares, length * work)
    whole_loop = call.finished([*lines, "}"], geometry, (origin for part in parts for origin in part.origins))
    return (
        whole_loop if kernels.argument_bytes([whole_loop], target) <= target.profile.argument_bytes else None
    )
