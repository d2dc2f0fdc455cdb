"""The skeleton that ends a scatter whose indices have been sorted, with the maps after it.

A work-item owns one vector of the result. It finds the segment of the keys that name its row, and combines
their updates in order. Where a whole block lies in the segment it takes the block's total, so a long segment
is summed as a tree, in few steps.
"""

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir.dim import divides
from keras_gpubackend.skeletons.merge_sort import search
from keras_gpubackend.skeletons.reductions import COMBINE
from keras_gpubackend.target import LaunchConfig


def emit(body: Body, group: Group) -> LaunchConfig:
    node = group.anchor
    assert node
    (x, keys, order, updates, *totals), op = node.inputs, node.params["op"]
    (batch, rows, columns), count = x.shape, keys.shape[1]
    width = body.target.width(x.size, columns)
    width = width if divides(width, columns) else 1
    items = x.size // width
    line, column = divmod(body.global_id(items), columns // width)
    (outer, row), column = divmod(line, rows), column * width + Index.lanes(width)
    position, wanted, end = line * columns + column, body.text(row), body.text(count)
    result = body.snapshot(body.splat(body.value(x, position), width))

    def take(term: Expr) -> None:
        if op != "set":
            term = elementwise.emit(body, COMBINE[op], x.dtype, body.snapshot(result), term)
        body.line(f"{result} = {body.splat(term, width)};")

    def take_update(i: Index) -> None:
        source = body.named(body.value(order, outer * count + i), count - 1)
        take(body.value(updates, flatten([outer, source, column], updates.shape)))

    def is_mine(i: object) -> str:
        return f"{body.value(keys, outer * count + body.named(i, count - 1))} == {wanted}"

    if op == "set":  # Only the last counts.
        after = search(body, keys, outer, 0, count, f"{{key}} <= {wanted}")
        with body.block(f"if ({after} > 0)"), body.block(f"if ({is_mine(f'{after} - 1')})"):
            take_update(body.named(f"{after} - 1", count - 1))
    else:
        cursor = search(body, keys, outer, 0, count, f"{{key}} < {wanted}")
        with body.block(f"while ({cursor} < {end})"):
            i = body.named(cursor, count - 1)
            body.line(f"if (!({is_mine(i)})) break;")
            for level, blocks in reversed(list(enumerate(totals, 1))):
                size = node.params["block"] ** level
                with (
                    body.block(f"if (({cursor} & {size - 1}) == 0 && {end} - {cursor} >= {size})"),
                    body.block(f"if ({is_mine(i + (size - 1))})"),
                ):
                    take(body.value(blocks, (i // size * batch + outer) * columns + column))
                    body.line(f"{cursor} += {size}; continue;")
            take_update(i)
            body.line(f"{cursor}++;")
    body.bound[node.outputs[0]] = result
    body.finish(group.members, position)
    return LaunchConfig("segments", items, (x.size + updates.size) * group.cost + items * 64)
