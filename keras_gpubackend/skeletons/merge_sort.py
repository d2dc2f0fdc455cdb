"""Stable sorting: integer sort keys, and the multiway merge sort for GPUs, with the skeleton of one pass.

A pass merges `ways` sorted runs at a time. Each element finds its rank by a binary search in each of the
other runs, so no work-item waits for another. More ways mean more work, but fewer launches.
"""

import math

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir import Dim, Value, dtypes, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, derived
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Target

IDLE_BITS, BUSY_BITS = 8, 2  # The log2 of the most ways in a pass, if the GPU has idle cores and if not.


def sort_keys(build: Lowering, x: Value) -> Value:
    """Return integers that sort as `x` does, with -0 equal to 0 and every NaN last."""
    keys = build.widened(x)
    if keys.dtype not in dtypes.FLOATS:
        return keys
    bits = build("bitcast", build("abs", keys), dtype=keys.dtype.replace("float", "int"))
    signed = build("select", build("lt", keys, build.full((), 0, keys.dtype)), build("neg", bits), bits)
    last = build.full((), dtypes.extremes(bits.dtype)[1], bits.dtype)
    return build("select", build("ne", keys, keys), last, signed)


def ascending(build: Lowering, keys: Value) -> Value:
    """Return the argsort of each row of `keys`."""
    if "sort_rows" not in build.target.skeletons:
        return sort(build, keys)[1]
    rows = build.reshape(keys, math.prod(keys.shape[:-1]), keys.shape[-1])
    return build.reshape(build.many("sort_rows", rows)[0], *keys.shape)


def sort(build: Lowering, keys: Value) -> tuple[Value, Value]:
    """Return the rows of `keys` in ascending order, and their argsort."""
    order, run = build.broadcast(build("iota", size=keys.shape[-1]), keys.shape), 1
    for number, ways in enumerate(_passes(build.target, keys)):
        # As dynamic dimensions these become arguments, so all passes and similar lengths share a kernel.
        run_dim, ways_dim = Dim.named(f"run{number}", run), Dim.named(f"ways{number}", ways)
        keys, order = build.many("merge", keys, order, run=run_dim, ways=ways_dim)
        run *= ways
    return keys, order


def _passes(target: Target, keys: Value) -> list[int]:
    """Return the number of runs that each pass merges at a time."""
    length = keys.shape[-1]
    bits = int(derived(int.bit_length, length - 1))
    most = IDLE_BITS if nominal(keys.size) <= 4 * target.saturating_items else BUSY_BITS
    count = max(ceil_div(bits + 1, most) if bits else 0, 2 * is_dynamic(length))
    return [2 ** ((bits + count - 1 - number) // count) for number in range(count)]


def bisect(body: Body, keys: Value, row: Index, start: object, stop: object, precedes: str) -> Expr:
    """Return, as a mutable, the first index in a sorted range whose {key} fails the C test `precedes`."""
    length = keys.shape[-1]
    low, high = (body.mutable(Expr(body.text(end), "int32")) for end in (start, stop))
    with body.block(f"while ({low} < {high})"):
        middle = body.named(f"{low} + ({high} - {low}) / 2", length - 1)
        with body.when(precedes.format(key=body.value(keys, row * length + middle))):
            body.assign(low, f"{body.text(middle)} + 1")
        with body.block("else"):
            body.assign(high, body.text(middle))
    return low


def emit(body: Body, group: Group) -> LaunchConfig:
    node = group.anchor
    assert node
    keys, length, ways = node.inputs[0], node.inputs[0].shape[-1], node.params["ways"]
    position = body.global_id(keys.size)
    run, end = body.text(node.params["run"]), body.text(length)
    row, column = divmod(position, length)
    key, i = body.value(keys, position), body.text(column)
    own = body.let(f"{i} & -{run}")  # The start of this key's run. `run` and `ways` are powers of two.
    merged = body.let(f"{i} & -({run} * {body.text(ways)})")
    rank = body.mutable(Expr(f"{merged} + ({i} - {own})", "int32"))
    with body.loop(1, ways, ways - 1) as way:
        other = body.minimum(f"{own} ^ ({body.text(way)} * {run})", end)
        precedes = f"{{key}} < {key} || ({other} < {own} && {{key}} == {key})"
        found = bisect(body, keys, row, other, f"min({other} + {run}, {end})", precedes)
        body.accumulate(rank, f"{found} - {other}")
    destination = row * length + body.named(rank, length - 1)
    for operand, result in zip(node.inputs, node.outputs):
        if result in group.outputs:
            body.store(result, destination, body.value(operand, position))
    return LaunchConfig("merge", keys.size, keys.size * 32 * ways)
