"""The skeleton for a segmented reduction, the last step of a scatter with sorted indices, and its epilogue.

Each work-item owns one vector of the result. It finds the segment of keys that equal its row, and combines
their updates in order. For a block that lies wholly in the segment it uses that block's precomputed total, so
a long segment is summed as a tree, in few steps.
"""

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir.dim import divides
from keras_gpubackend.skeletons.merge_sort import bisect
from keras_gpubackend.skeletons.reducers import COMBINE
from keras_gpubackend.target import LaunchConfig


def emit(body: Body, group: Group) -> LaunchConfig:
    node = group.anchor
    assert node
    (x, keys, order, updates, *totals), op = node.inputs, node.params["op"]
    (batch, rows, columns), count = x.shape, keys.shape[1]
    width = body.target.width(x.size, columns)
    width = width if divides(width, columns) else 1
    items = x.size // width
    flat_row, column = divmod(body.global_id(items), columns // width)
    (outer, row), column = divmod(flat_row, rows), column * width + Index.lanes(width)
    position, wanted, end = flat_row * columns + column, body.text(row), body.text(count)
    result = body.mutable(body.splat(body.value(x, position), width))

    def combine(term: Expr) -> None:
        if op != "set":
            term = elementwise.emit(body, COMBINE[op], x.dtype, body.snapshot(result), term)
        body.assign(result, body.splat(term, width))

    def combine_update(i: Index) -> None:
        source = body.named(body.value(order, outer * count + i), count - 1)
        combine(body.value(updates, flatten([outer, source, column], updates.shape)))

    def in_segment(i: object) -> str:
        return f"{body.value(keys, outer * count + body.named(i, count - 1))} == {wanted}"

    if op == "set":  # The last update wins.
        after = bisect(body, keys, outer, 0, count, f"{{key}} <= {wanted}")
        with body.when(f"{body.freeze(after)} > 0"), body.when(in_segment(f"{after} - 1")):
            combine_update(body.named(f"{after} - 1", count - 1))
    else:
        cursor = bisect(body, keys, outer, 0, count, f"{{key}} < {wanted}")
        with body.block(f"while ({cursor} < {end})"):
            i = body.named(cursor, count - 1)
            body.line(f"if (!({in_segment(i)})) break;")
            for level, blocks in reversed(list(enumerate(totals, 1))):
                size = node.params["block"] ** level
                starts_block = f"({cursor} & {size - 1}) == 0 && {end} - {cursor} >= {size}"
                with body.when(starts_block), body.when(in_segment(i + (size - 1))):
                    combine(body.value(blocks, (i // size * batch + outer) * columns + column))
                    body.accumulate(cursor, size)
                    body.line("continue;")
            combine_update(i)
            body.accumulate(cursor, 1)
    body.computed[node.outputs[0]] = body.freeze(result)
    body.store_outputs(group.members, position)
    return LaunchConfig("segments", items, (x.size + updates.size) * group.cost + items * 64)
