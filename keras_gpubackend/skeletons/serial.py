"""The skeletons whose work-items visit their data in order: prefix scans, such as cumsum, and scatter."""

import math

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.elementwise import emit
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.ir import nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.skeletons.reducers import COMBINE, Reduction, butterfly_exchange
from keras_gpubackend.target import LaunchConfig

FEW_COLUMNS = 4  # With more columns, one work-item for each scan already gives coalesced loads.
WORKGROUP = 64  # The most work-items that share a scan. Each doubling adds an exchange per element.
MOST_ROWS = 256  # The most rows that a GPU's work-item copies before it scatters into them.
SHORT_ROW = 32  # A CPU updates such a row faster than it mispredicts the test of who owns it.


def cumulate(body: Body, group: Group) -> LaunchConfig:
    """Each work-item scans some 1-D lines along the axis. Lowering has split long lines into blocks."""
    [result], node = group.members, group.anchor
    assert node
    axis = node.params["axis"]
    length, inner = result.shape[axis], math.prod(result.shape[axis + 1 :])
    lines, reduction = result.size // length, Reduction(body, result)
    workgroup = min(body.target.workgroup(nominal(length)), WORKGROUP)
    if workgroup > 1 and nominal(inner) <= FEW_COLUMNS:
        outer, column = divmod(body.global_id(lines * workgroup) // workgroup, inner)
        first = outer * length * inner + column
        start, stride = (first + (length - 1) * inner, -inner) if node.params["reverse"] else (first, inner)
        _workgroup_scan(reduction, start, stride, length, workgroup)
        return LaunchConfig("cumulate", lines * workgroup, result.size * (group.cost + 16), workgroup)
    tiles = Tiles.over(body, lines, inner, nominal(length))
    for line in tiles.positions(body, body.global_id(tiles.items)):
        outer, column = divmod(line, inner)
        state = reduction.start(line.width)
        with body.loop(0, length, length - 1) as i:
            step = i * -1 + (length - 1) if node.params["reverse"] else i
            position = (outer * length + step) * inner + column
            reduction.update(state, reduction.element(position, step))
            body.store(result, position, reduction.result(state))
    return LaunchConfig("cumulate", tiles.items, result.size * group.cost)


def _workgroup_scan(reduction: Reduction, start: Index, stride: int, length: int, workgroup: int) -> None:
    """Scan one line with a whole work-group, an element per work-item, so that accesses are coalesced."""
    body, carry, local_id = reduction.body, reduction.start(1), reduction.body.local_id(workgroup)
    with body.loop(0, length, length - 1, workgroup) as tile:
        inside = f"{body.text(tile + local_id)} < {body.text(length)}"
        i, total = body.named(tile + local_id, length - 1), reduction.start(1)
        with body.when(inside):
            reduction.update(total, reduction.element(start + i * stride, i))
        prefix = list(map(body.mutable, total))
        for distance, partner in butterfly_exchange(body, total, workgroup):
            with body.when(f"{body.text(local_id)} & {distance}"):  # The partner's elements come first.
                reduction.update(prefix, partner)
            reduction.update(total, partner)
        reduction.update(prefix, carry)
        reduction.update(carry, total)
        with body.when(inside):
            body.store(reduction.member, start + i * stride, reduction.result(prefix))


def scatter(body: Body, group: Group) -> LaunchConfig:
    """Each work-item owns a block of the result, and applies the updates that fall into it, in order.

    Duplicate indices therefore need no atomics, and sums are deterministic.
    """
    [result], node = group.members, group.anchor
    assert node
    (x, indices, updates), op = node.inputs, node.params["op"]
    (batch, rows, columns), count = x.shape, indices.shape[1]
    width, policy = body.target.profile.vector_width, body.target.policy
    block_n = max(policy.elements_per_item // 4, width)
    # Every block reads all the indices, so we make only enough blocks to keep the device busy.
    blocks = ceil_div(body.target.saturating_items, nominal(batch) * ceil_div(nominal(columns), block_n))
    if policy.loops_over_blocks and nominal(columns) <= SHORT_ROW and nominal(rows) <= nominal(count):
        blocks = 1
    elif not (policy.loops_over_blocks or group.in_place):
        blocks = max(blocks, ceil_div(nominal(rows), MOST_ROWS))
    tiles = Tiles(rows, columns, ceil_div(rows, min(blocks, nominal(rows))), block_n, width)
    items = batch * tiles.items
    outer, item = divmod(body.global_id(items), tiles.items)
    first, left, right = tiles.corner(body, item)
    for row in () if group.in_place else tiles.each_row(body, first):
        for column in body.vector_loop(left, right, columns, width):
            position = (outer * rows + row) * columns + column
            body.store(result, position, body.value(x, position))
    low = body.let(body.text(first))
    owned = body.minimum(body.text(tiles.block_rows), f"{body.text(rows)} - {low}")
    with body.loop(0, count, count - 1) as i:
        index = body.value(indices, outer * count + i)
        with body.when(f"(uint){index} - {low} < {owned}"):
            row = body.named(index, rows - 1)
            for column in body.vector_loop(left, right, columns, width):
                position = (outer * rows + row) * columns + column
                new = body.value(updates, (outer * count + i) * columns + column)
                if op != "set":
                    new = emit(body, COMBINE[op], x.dtype, body.load(result, position), new)
                body.store(result, position, new)
    copied = 0 if group.in_place else x.size
    return LaunchConfig("scatter", items, (copied + updates.size) * group.cost + items * count)
