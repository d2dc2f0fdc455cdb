"""Lowering sums over the rows of a GEMM's result, so that each tile's epilogue adds up its own rows.

This serves BatchNormalization's statistics, the sums of its backward pass, and the gradient of a bias.
"""

import heapq
import math

from keras_gpubackend.ir import Kind, Node, Shape, Value
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same, is_one
from keras_gpubackend.skeletons.lowering import Lowering

MAX_NODES = 64  # The search for a GEMM stops after this many.


def lower_by_tiles(build: Lowering, x: Value, *, op: str, axes: Shape) -> Value | None:
    """Return `reduce` as the sum of its tiles' sums, if `x` comes straight from a GEMM."""
    if op != "sum" or axes != tuple(range(len(axes))) or not build.target.gemm("").is_tiled:
        return None
    kept = x.shape[len(axes) :]
    rows, columns = math.prod(x.shape[: len(axes)]), math.prod(kept)
    values, centre = _centred_square(x, columns) or (x, None)
    if not (gemm := _latest_gemm(values)) or not _fits(gemm, rows, columns):
        return None
    block_m, matrix = gemm.params["tiling"].block_m, build.reshape(build.widened(values), rows, columns)

    def tiles(op: str) -> Value:
        return build("partial_reduce", matrix, op=op, axes=(0,), chunk=block_m)

    # The tiles' sums are transposed, so that one kernel can pass over them twice: for a mean, then with it.
    terms = sums = build.transpose(tiles("sum"), 1, 0)
    if centre:
        if not _is_mean(centre, tiles("sum")):
            return None
        # For each tile, sum((x - centre) ** 2) = sum((x - mean) ** 2) + count * (mean - centre) ** 2.
        tops = build("mul", build("iota", size=sums.shape[1]), build.full((), block_m, "int32"))
        left = build("sub", build.full((), rows, "int32"), tops)
        counts = build.cast(build("min", left, build.full((), block_m, "int32")), "float32")
        delta = build("sub", build("div", sums, counts), build.reshape(centre, columns, 1))
        squares = build.transpose(tiles("squares"), 1, 0)
        terms = build("add", squares, build("mul", counts, build("mul", delta, delta)))
    return build.cast(build.reshape(build.sum(terms, [1]), *kept), x.dtype)


def joins(gemm: Node, node: Node) -> bool:
    """Say whether `node` sums the columns of each tile of `gemm`, as `lower_by_tiles` makes it."""
    x, params = node.inputs[0], node.params
    return (
        node.op == "partial_reduce"
        and params["op"] in ("sum", "squares")
        and (len(x.shape), x.dtype, params["axes"]) == (2, "float32", (0,))
        and params["chunk"] == gemm.params["tiling"].block_m
        and _fits(gemm, *x.shape)
    )


def _fits(gemm: Node, rows: int, columns: int) -> bool:
    """Say whether the tiles of `gemm` can sum the columns of a matrix with the shape of its result."""
    tiling, [result] = gemm.params["tiling"], gemm.outputs
    return (
        are_same(result.shape, (1, 1, rows, columns))
        and result.dtype == "float32"
        and not is_one(rows)
        and tiling.workgroup % tiling.block_n == 0
    )


def _centred_square(x: Value, columns: int) -> tuple[Value, Value] | None:
    """Return `values` and `centre`, if `x` is (values - centre) ** 2 with one centre for each column."""
    if not (x.node and x.op == "mul" and x.dtype == "float32" and x.node.inputs[0] is x.node.inputs[1]):
        return None
    if not (difference := x.node.inputs[0].node) or difference.op != "sub":
        return None
    values, centres = difference.inputs
    if not centres.node or centres.op != "broadcast":
        return None
    centre = centres.node.inputs[0]
    trailing = tuple(n for n in centre.shape if not is_one(n))
    is_row = are_same(trailing, centre.shape[-len(trailing) :]) and are_same([centre.size], [columns])
    return (values, centre) if is_row else None


def _is_mean(centre: Value, sums: Value) -> bool:
    """Only about a mean does an infinity give NaN, as it does about a tile's, so no other centre will do."""
    while (
        centre is not sums
        and centre.node
        and (centre.op == "div" or centre.primitive.linear or centre.primitive.reduces)
    ):
        centre = centre.node.inputs[0]
    return centre is sums


def _latest_gemm(x: Value) -> Node | None:
    """Return the last heavy node that `x` waits for, if that is a GEMM and `x` reads it elementwise."""
    x = without_reshapes(x)
    waiting = [(-x.node.serial, False, x.node)] if x.node else []
    seen = set[tuple[Node, bool]]()
    while waiting and len(seen) < MAX_NODES:
        _, moved, node = heapq.heappop(waiting)
        if node.kind in (Kind.HEAVY, Kind.CONTROL):
            return node if node.primitive.gemm and not moved else None
        moved |= not node.primitive.keeps_order
        for operand in node.inputs:
            if operand.node and (operand.node, moved) not in seen:
                seen.add((operand.node, moved))
                heapq.heappush(waiting, (-operand.node.serial, moved, operand.node))
    return None
