"""The skeleton for Winograd's transforms: a small constant matrix applied to both axes of each tile."""

from collections.abc import Iterator, Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, literal, splat
from keras_gpubackend.skeletons.gemm.common import rounded
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import LaunchConfig

STRIP = 256  # Elements of each plane at a time: long runs for the prefetcher, yet the halfway ones stay near.


def emit(body: Body, group: Group) -> LaunchConfig:
    [result], node = group.members, group.anchor
    assert node
    [x], matrix = node.inputs, node.params["matrix"]
    (n, _, count, channels), m = x.shape, len(matrix)
    width = body.target.profile.vector_width
    span = min(rounded(channels, width), STRIP)
    tiles = Tiles(count, channels, STRIP // span, span, width)
    halfway, pitch = body.array("float", m * n * (STRIP + 16), "halfway"), STRIP + 16
    first, left, right = tiles.corner(body, body.global_id(tiles.items))

    def strip() -> Iterator[tuple[Index, Index, Index]]:
        for tile in tiles.each_row(body, first):
            for _, c in body.cover(left, right, channels, width, span):
                yield tile, c, (tile - first) * span + c - left

    with body.loop(0, n, n - 1) as j:
        for tile, c, at in strip():
            column = [body.value(x, flatten([Index(i), j, tile, c], x.shape)) for i in range(n)]
            for i, row in enumerate(matrix):
                body.write(halfway, (j + i * n) * pitch + at, _dot(body, row, column, c.width))
    with body.loop(0, m, m - 1) as down:
        for tile, c, at in strip():
            line = [body.fetch(halfway, (down * n + k) * pitch + at, "float32") for k in range(n)]
            for k, row in enumerate(matrix):
                body.store(
                    result, flatten([down, Index(k), tile, c], result.shape), _dot(body, row, line, c.width)
                )
    return LaunchConfig("winograd", tiles.items, (x.size + result.size) * 8)


def _dot(body: Body, weights: Sequence[float], values: Sequence[Expr], width: int) -> Expr:
    terms = [
        f"{literal(weight, 'float32')} * {splat(x, width)}" for weight, x in zip(weights, values) if weight
    ]
    return body.let(" + ".join(terms), "float32", width)
