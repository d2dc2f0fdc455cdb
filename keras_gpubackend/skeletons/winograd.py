"""The skeleton for Winograd's transforms: a small constant matrix applied to both axes of each tile."""

from collections.abc import Iterator, Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, literal, splat
from keras_gpubackend.skeletons.gemm.common import round_up
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import LaunchConfig

# A work-item takes this many elements at each point of the tile. That is a long run for the prefetcher, and
# yet the results of the first pass stay in cache.
BLOCK = 256


def emit(body: Body, group: Group) -> LaunchConfig:
    [result], node = group.members, group.anchor
    assert node
    [x], matrix = node.inputs, node.params["matrix"]
    (n, _, count, channels), m = x.shape, len(matrix)
    width = body.target.profile.vector_width
    block_channels = min(round_up(channels, width), BLOCK)
    tiles = Tiles(count, channels, BLOCK // block_channels, block_channels, width)
    staged, pitch = body.array("float", m * n * (BLOCK + 16), "staged"), BLOCK + 16
    first, left, right = tiles.corner(body, body.global_id(tiles.items))

    def positions() -> Iterator[tuple[Index, Index, Index]]:
        for tile in tiles.each_row(body, first):
            for _, c in body.overlapping_vector_loop(left, right, channels, width, block_channels):
                yield tile, c, (tile - first) * block_channels + c - left

    # The first pass transforms each tile's columns, and the second its rows.
    with body.loop(0, n, n - 1) as j:
        for tile, c, at in positions():
            column = [body.value(x, flatten([Index(i), j, tile, c], x.shape)) for i in range(n)]
            for i, row in enumerate(matrix):
                body.write(staged, (j + i * n) * pitch + at, _dot(body, row, column, c.width))
    with body.loop(0, m, m - 1) as out_row:
        for tile, c, at in positions():
            values = [body.fetch(staged, (out_row * n + k) * pitch + at, "float32") for k in range(n)]
            for k, row in enumerate(matrix):
                position = flatten([out_row, Index(k), tile, c], result.shape)
                body.store(result, position, _dot(body, row, values, c.width))
    return LaunchConfig("winograd", tiles.items, (x.size + result.size) * 8)


def _dot(body: Body, weights: Sequence[float], values: Sequence[Expr], width: int) -> Expr:
    terms = [
        f"{literal(weight, 'float32')} * {splat(x, width)}" for weight, x in zip(weights, values) if weight
    ]
    return body.let(" + ".join(terms), "float32", width)
