"""Stable argsort for CPUs, in which a work-item sorts whole rows of integer keys.

A short row gets a vectorized rank sort: each key counts the keys that precede it. A longer row gets a radix
sort, least significant byte first, which skips any byte that is the same in all keys.
"""

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.skeletons.pointwise import Tiles
from keras_gpubackend.target import LaunchConfig, Skeleton

SHORT_VECTORS = 8  # For rows of up to this many vectors, a rank sort beats four radix passes.


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    [keys], (order, scratch) = group.anchor.inputs, group.anchor.outputs
    (rows, length), width = keys.shape, body.target.profile.vector_width
    short = SHORT_VECTORS * width
    # A work-item reuses the scratch space of its first row, so with few work-items that stays in cache.
    tiles = Tiles(rows, block_rows=ceil_div(rows, min(nominal(rows), 2 * body.target.saturating_items)))
    first = body.global_id(tiles.items) * tiles.block_rows
    if is_dynamic(length):
        with body.when(f"{body.text(length)} <= {short}"):
            _rank_sort(body, keys, order, tiles, first, short)
        with body.block("else"):
            _radix_sort(body, keys, order, tiles, first, scratch)
    elif length <= short:
        _rank_sort(body, keys, order, tiles, first, ceil_div(length, width) * width)
    else:
        _radix_sort(body, keys, order, tiles, first, scratch)
    return LaunchConfig("sort", tiles.items, keys.size * (group.cost + 256))


def _stage(body: Body, keys: Value, row: Index, memory: Memory) -> None:
    """Write a row of `keys` to `memory`, as unsigned numbers that sort the same way."""
    length, sign = keys.shape[1], literal(2**31 * (keys.dtype == "int32"), "uint32")
    for _, i in body.overlapping_vector_loop(
        Index(), length, length, body.target.profile.vector_width, length
    ):
        key = body.splat(body.value(keys, row * length + i), i.width)
        body.write(memory, i, f"{body.convert(key, 'uint', i.width)} ^ {sign}")


def _rank_sort(body: Body, keys: Value, order: Value, tiles: Tiles, first: Index, capacity: int) -> None:
    length, width = keys.shape[1], body.target.profile.vector_width
    staged, ranks, lanes = body.array("uint", capacity), body.array("int", capacity), Index.lanes(width)
    with body.loop(0, capacity, capacity - width, width) as i:
        body.write(staged, i + lanes, literal(0, "uint32", width))
    for row in tiles.each_row(body, first):
        _stage(body, keys, row, staged)
        with body.loop(0, length, capacity - width, width) as i:
            own, indices = body.fetch(staged, i + lanes, "uint32"), body.integer(i + lanes)
            rank = body.mutable(literal(0, "int32", width))
            with body.loop(0, length, length - 1) as j:
                other = body.fetch(staged, j, "uint32")
                precedes = f"({other} < {own}) | (({other} == {own}) & ({body.text(j)} < {indices}))"
                body.assign(rank, f"{precedes} ? {rank} + 1 : {rank}")
            body.write(ranks, i + lanes, rank)
        with body.loop(0, length, length - 1) as i:
            destination = body.named(body.fetch(ranks, i, "int32"), length - 1)
            body.store(order, row * length + destination, Expr(body.text(i), "int32"))


def _radix_sort(body: Body, keys: Value, order: Value, tiles: Tiles, first: Index, scratch: Value) -> None:
    """Each pass moves (key, index) pairs from one half of a row of `scratch` to the other."""
    length, memory = keys.shape[1], body.memory(scratch)
    body.written.add(scratch)
    n, counts = body.text(length), body.array("int", 4 * 256).pointer
    body.line(f"{memory.space}uint *from = {memory.pointer} + {body.text(first * 4 * length)};")
    body.line(f"{memory.space}uint *to = from + 2 * {n};")
    for row in tiles.each_row(body, first):
        _stage(body, keys, row, Memory("to", "uint", memory.space))
        body.line(f"for (int i = 0; i < 4 * 256; i++) {counts}[i] = 0;")
        with body.block(f"for (int i = 0; i < {n}; i++)"):
            body.line("uint key = to[i];")
            body.line("from[2 * i] = key, from[2 * i + 1] = i;")
            for byte in range(4):
                body.line(f"{counts}[{256 * byte} + (key >> {8 * byte} & 255)]++;")
        with body.block("for (int shift = 0; shift < 32; shift += 8)"):
            body.line(f"int *next = {counts} + 32 * shift;")
            body.line(f"if (next[from[0] >> shift & 255] == {n}) continue;")
            with body.block("for (int digit = 0, total = 0; digit < 256; digit++)"):
                body.line("int count = next[digit];")
                body.line("next[digit] = total, total += count;")
            with body.block(f"for (int i = 0; i < {n}; i++)"):
                body.line(f"uint2 pair = (({memory.space}uint2 *)from)[i];")
                body.line(f"(({memory.space}uint2 *)to)[next[pair.x >> shift & 255]++] = pair;")
            body.line(f"{memory.space}uint *sorted = to;")
            body.line("to = from, from = sorted;")
        with body.loop(0, length, length - 1) as i:
            body.store(order, row * length + i, Expr(f"(int)from[2 * {body.text(i)} + 1]", "int32"))


SKELETONS = {"sort_rows": Skeleton(emit)}
