"""Top-k for CPUs: a work-item scans a row, and keeps a min-heap of the best indices in the output."""

import functools

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir import Value, dtypes, nominal
from keras_gpubackend.skeletons import top_k
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import LaunchConfig, Skeleton

HEAP_COST = 24  # The heap costs about this times k log2(k) per row, where a sort costs 1 per element.


def emit(body: Body, group: Group) -> LaunchConfig:
    node = group.anchor
    assert node
    [x], [heap], k = node.inputs, node.outputs, node.params["k"]
    rows, length = x.shape
    tiles = Tiles(rows, block_rows=max(body.target.policy.elements_per_item // nominal(length), 1))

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
        """Sift `new` down from the empty slot `start`, until each entry beats its parent."""
        hole, end = body.mutable(Expr(body.text(start), "int32")), body.text(size)
        with body.block(f"while ({hole} < {end} >> 1)"):
            left = body.let(f"2 * {hole} + 1")
            right = body.minimum(f"{left} + 1", f"{end} - 1")
            left_wins = beats(body.load(heap, slot(left)), body.load(heap, slot(right)))
            child = body.let(f"{left_wins} ? {right} : {left}")
            worse = body.load(heap, slot(child))
            body.line(f"if ({beats(worse, new)}) break;")
            body.store(heap, slot(hole), worse)
            body.assign(hole, child)
        body.store(heap, slot(hole), new)

    for row in tiles.each_row(body, body.global_id(tiles.items) * tiles.block_rows):
        with body.loop(0, k, k - 1) as i:
            backwards = body.let(body.text(i * -1 + (k - 1)))
            sift(backwards, backwards, k)
        worst = body.mutable(element(body.load(heap, row * k)))
        with body.loop(k, length, length - 1) as i, body.when(is_larger(element(i), worst)):
            sift(body.let(body.text(i)), 0, k)
            body.assign(worst, element(body.load(heap, row * k)))
        with body.loop(1, k, k - 1) as i:  # Heapsort: repeatedly move the worst entry to the end.
            size = body.let(body.text(i * -1 + k))
            last = body.load(heap, slot(size))
            body.store(heap, slot(size), body.load(heap, row * k))
            sift(last, 0, size)
    return LaunchConfig("heap", tiles.items, x.size * group.cost + heap.size * 256)


def _select(build: Lowering, x: Value, k: int) -> Value:
    if HEAP_COST * nominal(k) * nominal(k).bit_length() < nominal(x.shape[1]):
        return build.unexpanded("top_k", x, k=k)[0]
    return top_k.by_sorting(build, x, k)


SKELETON = Skeleton(emit, functools.partial(top_k.lower, _select))
