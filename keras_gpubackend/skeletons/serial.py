"""The skeletons whose work-items walk their data in order: running totals and scatter."""

import math

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.elementwise import emit
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.ir import nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.skeletons.reductions import COMBINE, Reduction, butterfly_exchange
from keras_gpubackend.target import LaunchConfig

FEW_COLUMNS = 4  # With more, neighbouring work-items that take a line each read neighbouring memory.
WORKGROUP = 64  # The most that share a line, since each doubling is one more exchange for every element.
MOST_ROWS = 256  # That one work-item of a GPU copies before it scatters into them.
SHORT_ROW = 32  # A CPU updates it in less time than it loses by guessing wrongly whose it is.


def cumulate(body: Body, group: Group) -> LaunchConfig:
    """A work-item owns some lines along the axis. Lowering has cut long ones into blocks."""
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
        _together(reduction, start, stride, length, workgroup)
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


def _together(reduction: Reduction, start: Index, stride: int, length: int, workgroup: int) -> None:
    """A workgroup walks one line, with an element for each member, so that its accesses are coalesced."""
    body, carried = reduction.body, reduction.start(1)
    me = body.local_id(workgroup)
    with body.loop(0, length, length - 1, workgroup) as tile:
        inside, i = f"if ({body.text(tile + me)} < {body.text(length)})", body.named(tile + me, length - 1)
        total = reduction.start(1)
        with body.block(inside):
            reduction.update(total, reduction.element(start + i * stride, i))
        running = list(map(body.mutable, total))
        for distance, theirs in butterfly_exchange(body, total, workgroup):
            with body.block(f"if ({body.text(me)} & {distance})"):  # Theirs come before.
                reduction.update(running, theirs)
            reduction.update(total, theirs)
        reduction.update(running, carried)
        reduction.update(carried, total)
        with body.block(inside):
            body.store(reduction.member, start + i * stride, reduction.result(running))


def scatter(body: Body, group: Group) -> LaunchConfig:
    """A work-item owns a block of the result, and applies in order the updates that fall into it.

    So equal indices need no atomics, and a sum is the same in every run.
    """
    [result], node = group.members, group.anchor
    assert node
    (x, indices, updates), op = node.inputs, node.params["op"]
    (batch, rows, columns), count = x.shape, indices.shape[1]
    width, policy = body.target.profile.vector_width, body.target.policy
    span = max(policy.elements_per_item // 4, width)
    # Every block reads all the indices, so there are only as many as keep the device busy.
    blocks = ceil_div(body.target.saturating_items, nominal(batch) * ceil_div(nominal(columns), span))
    if policy.loops_over_blocks and nominal(columns) <= SHORT_ROW and nominal(rows) <= nominal(count):
        blocks = 1
    elif not (policy.loops_over_blocks or group.in_place):
        blocks = max(blocks, ceil_div(nominal(rows), MOST_ROWS))
    tiles = Tiles(rows, columns, ceil_div(rows, min(blocks, nominal(rows))), span, width)
    items = batch * tiles.items
    outer, item = divmod(body.global_id(items), tiles.items)
    first, left, right = tiles.corner(body, item)
    for row in () if group.in_place else tiles.each_row(body, first):
        for column in body.sweep(left, right, columns, width):
            position = (outer * rows + row) * columns + column
            body.store(result, position, body.value(x, position))
    low = body.let(body.text(first))
    owned = body.let(f"min({body.text(tiles.height)}, {body.text(rows)} - {low})")
    with body.loop(0, count, count - 1) as i:
        index = body.value(indices, outer * count + i)
        with body.block(f"if ((uint){index} - {low} < {owned})"):
            row = body.named(index, rows - 1)
            for column in body.sweep(left, right, columns, width):
                position = (outer * rows + row) * columns + column
                new = body.value(updates, (outer * count + i) * columns + column)
                if op != "set":
                    new = emit(body, COMBINE[op], x.dtype, body.load(result, position), new)
                body.store(result, position, new)
    return LaunchConfig(
        "scatter", items, (x.size * (not group.in_place) + updates.size) * group.cost + items * count
    )
