"""The positions of the k largest elements of each row, with little sorting.

On a CPU a work-item takes a row past a heap of the best so far, which it keeps in the result. A GPU finds
the k blocks of a row with the largest maxima, which hold the k largest elements, and sorts only those. Both
sort the whole row if k is a large part of it.
"""

import math

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir import Value, dtypes, is_dynamic, nominal
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.merge_sort import ascending, sort, sort_keys
from keras_gpubackend.skeletons.pointwise import CPU_ITEM_ELEMENTS, Tiles
from keras_gpubackend.target import Geometry, Skeleton

SHORT_ROW, SHORTEST_BLOCK = 256, 4  # Up to the one and below the other, a GPU might as well sort the row.
LONGEST_BLOCK = 1024  # On a mobile GPU one work-item reads it.
HEAP_COST = 24  # For each level of each entry, over a row, against that of sorting one element.


def lower(build: Lowering, x: Value, *, k: int) -> Value | None:
    if not k:
        return None
    length = x.shape[-1]
    rows = build.reshape(x, x.size // length, length)
    if not build.target.is_cpu:
        best = _by_blocks(build, rows, k)
    elif HEAP_COST * nominal(k) * nominal(k).bit_length() < nominal(length):
        [best] = build.plain("top_k", rows, k=k)
    else:
        best = _by_sorting(build, rows, k)
    return build.reshape(best, *x.shape[:-1], k)


def _by_sorting(build: Lowering, x: Value, k: int) -> Value:
    return build.slice(ascending(build, build("not", sort_keys(build, x))), (0, 0), (x.shape[0], k))


def _by_blocks(build: Lowering, x: Value, k: int) -> Value:
    rows, length = x.shape
    x = build.widened(x)  # Not every narrow float has an infinity to pad with.
    lowest = dtypes.extremes(x.dtype)[0]
    balanced = math.isqrt(nominal(length) // nominal(k))  # It makes the blocks as many as the candidates.
    if nominal(length) <= SHORT_ROW or balanced < SHORTEST_BLOCK:
        return _by_sorting(build, x, k)
    block = min(1 << balanced.bit_length() - 1, LONGEST_BLOCK)
    peaks = build.transpose(build("partial_reduce", x, op="max", axes=(1,), chunk=block), 1, 0)
    if is_dynamic(length, k):  # There may be fewer than k blocks.
        peaks = build.pad(peaks, (0, 0), (rows, peaks.shape[1] + k), lowest)
    # In the row's order, so that the first of equals stays the first.
    blocks, _ = sort(build, _by_sorting(build, peaks, k))
    starts = build("mul", build.reshape(blocks, rows, k, 1), build.full((), block, "int32"))
    places = build.reshape(build("add", starts, build("iota", size=block)), rows, k * block)
    inside = build("lt", places, build.full((), length, "int32"))
    candidates = build("select", inside, build.take(x, places), build.full((), lowest, x.dtype))
    return build.take(places, _by_sorting(build, candidates, k))


def emit(body: Body, group: Group) -> Geometry:
    node = group.anchor
    assert node
    [x], [heap], k = node.inputs, node.outputs, node.params["k"]
    rows, length = x.shape
    tiles = Tiles(rows, 1, max(CPU_ITEM_ELEMENTS // nominal(length), 1), 1, 1)

    def element(i: object) -> Expr:
        return body.value(x, row * length + body.named(i, length - 1))

    def slot(i: object) -> Index:
        return row * k + body.named(i, k - 1)

    def is_larger(a: Expr, b: Expr) -> str:
        return f"!({a} <= {b}) && {b} == {b}" if x.dtype in dtypes.FLOATS else f"{a} > {b}"

    def beats(i: Expr, j: Expr) -> Expr:
        a, b = element(i), element(j)
        return body.let(f"({is_larger(a, b)}) || ({i} < {j} && !({is_larger(b, a)}))", "bool")

    def sift(new: Expr, start: object, size: object) -> None:
        """Put `new` into the hole at `start` or below it, so that each entry beats the one above."""
        hole, end = body.variable(Expr(body.text(start), "int32")), body.text(size)
        with body.block(f"while ({hole} < {end} >> 1)"):
            left = body.let(f"2 * {hole} + 1")
            right = body.let(f"min({left} + 1, {end} - 1)")
            child = body.let(
                f"{beats(body.load(heap, slot(left)), body.load(heap, slot(right)))} ? {right} : {left}"
            )
            worse = body.load(heap, slot(child))
            body.line(f"if ({beats(worse, new)}) break;")
            body.store(heap, slot(hole), worse)
            body.line(f"{hole} = {child};")
        body.store(heap, slot(hole), new)

    for row in tiles.each_row(body, body.item(tiles.items) * tiles.height):
        with body.loop(0, k, k - 1) as i:
            backwards = body.let(body.text(i * -1 + (k - 1)))
            sift(backwards, backwards, k)
        worst = body.variable(element(body.load(heap, row * k)))
        with body.loop(k, length, length - 1) as i, body.block(f"if ({is_larger(element(i), worst)})"):
            sift(body.let(body.text(i)), 0, k)
            body.line(f"{worst} = {element(body.load(heap, row * k))};")
        with body.loop(1, k, k - 1) as i:  # The worst goes to the end, again and again.
            size = body.let(body.text(i * -1 + k))
            last = body.load(heap, slot(size))
            body.store(heap, slot(size), body.load(heap, row * k))
            sift(last, 0, size)
    return Geometry("heap", tiles.items, x.size * group.cost + heap.size * 256)


SKELETON = Skeleton(emit, lower)
