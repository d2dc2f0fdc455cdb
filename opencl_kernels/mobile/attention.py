"""FlashAttention's forward kernel for mobile GPUs. It uses no shared memory, barrier or subgroup.

Layouts  Operands are float32, with each head padded to whole vectors of four. For a vector GPU the keys are
         packed into panels. Consecutive work-items take consecutive queries, so they load the same keys.
Tile     A work-item owns `thread_m` queries and loops over the keys, `thread_n` at a time. Both matmuls keep
         that tile of scores in registers, and an online softmax joins the tiles.
Arrays   One query's output could fill all 64 registers, so the queries and their outputs are private arrays,
         which lie in cached memory. So is the tile during the softmax, whose loops need the registers.
Causal   The loop ends at the diagonal, unless a query is fully masked and so takes the mean of all values.
Masks    As in `skeletons/attention/flash.py`, a row that is not finite is recomputed without masked pairs.
Edges    The last keys take narrower tiles. A row beyond the last query repeats that query.
Backward There is no kernel. Recomputing the weights takes seven matmuls where the unfused gradient has four.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal
from keras_gpubackend.ir import Node, Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives.attention import LOWEST, Pattern, of_kind
from keras_gpubackend.skeletons.attention.common import MASKED_SCORE, ONE, ZERO, AttentionWriter, Pair
from keras_gpubackend.skeletons.gemm.common import round_up
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton

from . import registers
from .operands import STEP, Cursor
from .registers import WIDTH

MIN_QUERIES = 8  # With fewer, the matrix of scores is no larger than the keys.
MAX_HEAD_DIMS = 128  # Those of a key and a value together, for which a work-item's arrays take 1 KiB.
MAX_VECTOR_EXTRAS = 2  # The masks on a vector GPU. A bias counts as two, and dropout as three.
FEW_KEYS = 128  # With so few, the launches that fusion saves matter more than idle cores.
MAX_KEYS = 2**14  # A launch is split only between work-items, and each must end well before a watchdog acts.
# Unfused attention on a Mali: its extra launches, instructions per multiply-add, and bytes per score.
UNFUSED_LAUNCHES, UNFUSED_INSTRUCTIONS, UNFUSED_BYTES = 6, 3, 24
ZEROS = literal(0, "float32", WIDTH)
Tile = list[list[Expr]]  # For each of a work-item's queries, its dot products with some keys.


class Tiling(NamedTuple):
    thread_m: int
    thread_n: int
    width: int  # The keys in one vector of scores.


# These are the largest that Mesa's compilers keep in registers.
SCALAR_TILING, VECTOR_TILING = Tiling(2, 16, 1), Tiling(2, 8, WIDTH)


def _lower(build: Lowering, *inputs: Value, pattern: Pattern) -> Value | None:
    tiling = SCALAR_TILING if registers.is_scalar(build.target.profile) else VECTOR_TILING
    extras = len(inputs[4:]) + len(of_kind(inputs[4:], "float"))
    if tiling.width > 1 and (pattern.soft_cap or extras > MAX_VECTOR_EXTRAS):
        return None  # These would spill from Midgard's 16 vector registers.
    if not _is_faster_fused(build, inputs[0], inputs[2], tiling):
        return None
    query, key, value = (_padded(build, build.widened(x)) for x in inputs[:3])
    key = _in_panels(build, key, tiling.thread_n) if tiling.width > 1 else build.stored(key)
    operands = query, key, build.stored(value), *inputs[3:]
    output = build.many("attention_forward", *operands, pattern=pattern, tiling=tiling)[0]
    return build.cast(build.slice(output, [0] * 4, (*query.shape[:3], inputs[2].shape[3])), inputs[2].dtype)


def _padded(build: Lowering, x: Value) -> Value:
    """Pad the last axis with zeros to whole vectors."""
    return build.pad(x, [0] * 4, (*x.shape[:3], round_up(x.shape[3], WIDTH)))


def _in_panels(build: Lowering, key: Value, panel: int) -> Value:
    """Return a view of a copy of `key`, in which each `panel` keys are adjacent for one element of a head."""
    by_time = build.transpose(key, 1, 0, 2, 3)
    keys, *others = by_time.shape
    panels = ceil_div(keys, panel)
    padded = build.reshape(build.pad(by_time, [0] * 4, (panels * panel, *others)), panels, panel, *others)
    packed = build.stored(build.transpose(padded, 0, 2, 3, 4, 1))
    unpacked = build.reshape(build.transpose(packed, 0, 4, 1, 2, 3), panels * panel, *others)
    return build.transpose(build.slice(unpacked, [0] * 4, by_time.shape), 1, 0, 2, 3)


def _is_faster_fused(build: Lowering, query: Value, value: Value, tiling: Tiling) -> bool:
    """The fused kernel has fewer instructions, but few work-items, and its arrays may miss the cache."""
    if "attention_vjp" in build.source_ops:  # The gradient needs the unfused weights anyway.
        return False
    (batch, queries, heads), keys = map(nominal, query.shape[:3]), nominal(value.shape[1])
    dims, profile = (query.shape[3], value.shape[3]), build.target.profile
    if is_dynamic(*dims) or sum(dims) > MAX_HEAD_DIMS or queries < MIN_QUERIES or value.shape[1] > MAX_KEYS:
        return False
    groups = ceil_div(batch * heads * ceil_div(queries, tiling.thread_m), build.target.group)
    if groups < profile.compute_units and keys > FEW_KEYS:
        return False
    # Compare the seconds for one score, if every access to the arrays misses the cache.
    rates, array_bytes = profile.peak, 4 * (dims[0] + 2 * dims[1]) / tiling.thread_n
    launches = UNFUSED_LAUNCHES * rates.launch_seconds / (batch * heads * queries * keys)
    unfused = launches + UNFUSED_INSTRUCTIONS * 2 * sum(dims) / rates.flops + UNFUSED_BYTES / rates.bandwidth
    return array_bytes / rates.bandwidth < unfused


class _Forward(AttentionWriter):
    def __init__(self, body: Body, node: Node) -> None:
        super().__init__(body, node)
        (batch, heads, queries, _), thread_m = self.shape, self.tiling.thread_m
        sizes = batch, heads, ceil_div(queries, thread_m)
        self.items = batch * heads * sizes[2]
        at = unflatten(body.global_id(self.items), sizes)
        self.batch, self.head, block = (body.named(i, n - 1) for i, n in zip(at, sizes))
        self.rows = [body.clamp(block * thread_m + i, queries - 1) for i in range(thread_m)]
        self.q, self.acc = self.array("q", self.query.shape[3]), self.array("acc", self.value.shape[3])
        self.row_max, self.row_sum = (
            [body.mutable(literal(x, "float32")) for _ in self.rows] for x in (LOWEST, 0)
        )
        with self.over_vectors(self.query) as v:
            for i, row in enumerate(self.rows):
                self.set(self.q, i, v, body.splat(body.value(self.query, self.at(self.query, row, v)), WIDTH))
        self.clear(*range(thread_m))

    def rolled_loop(self, count: int) -> contextlib.AbstractContextManager[Index]:
        return registers.loop(self.body, 0, count, count - 1)

    def over_vectors(self, x: Value) -> contextlib.AbstractContextManager[Index]:
        """Loop over the vectors of the head dimension of `x`."""
        return self.rolled_loop(x.shape[3] // WIDTH)

    def at(self, x: Value, time: Index, v: Index) -> Index:
        """Return the position of vector `v` of a row of the queries or of the output."""
        return flatten([self.batch, time, self.head, v * WIDTH + Index.lanes(WIDTH)], x.shape)

    def array(self, name: str, columns: int, width: int = WIDTH) -> Memory:
        """Declare a private array of vectors, with a row for each query."""
        return self.body.array(ctype("float32", width), len(self.rows) * columns // width, name)

    def get(self, array: Memory, i: int, v: Index, width: int = WIDTH) -> Expr:
        """Return vector `v` of row `i`."""
        return self.body.snapshot(Expr(self.body.read(array, v * len(self.rows) + i), "float32", width))

    def set(self, array: Memory, i: int, v: Index, x: object) -> None:
        self.body.write(array, v * len(self.rows) + i, x)

    def clear(self, *rows: int) -> None:
        with self.over_vectors(self.value) as v:
            for i in rows:
                self.set(self.acc, i, v, ZEROS)

    def pair(self, i: int, key: Index) -> Pair:
        return self.batch, self.head, self.rows[i], key

    def cursor(self, x: Value, start: Index, count: int) -> tuple[Cursor, int]:
        """Return a cursor along the head dimension of keys or values, and the stride between their rows."""
        d, rows = Index.variable(STEP, x.shape[3] - 1), start + Index.lanes(count)
        found = self.body.address(x, flatten([self.batch, rows, self.head // self.repeats, d], x.shape))
        assert found and None not in (found[1].stride(STEP), found[1].lane_stride)
        return Cursor(self.body, *found, Index()), found[1].lane_stride or 0

    def dots(self, start: Index, count: int) -> Tile:
        """Return the dot products of the queries with the `count` keys from `start` on."""
        body, width = self.body, min(count, self.tiling.width)
        zeros = literal(0, "float32", width)
        tile = [[body.mutable(zeros) for _ in range(count // width)] for _ in self.rows]
        keys, stride = self.cursor(self.key, start, count)
        with self.over_vectors(self.key) as v:
            queries = [body.lanes(self.get(self.q, i, v), WIDTH) for i in range(len(tile))]
            for step in registers.unrolled_steps(body, body.group, v, len(tile[0]) * WIDTH):
                j, d = divmod(step, WIDTH)
                key = keys.read([j * width * stride, d * keys.stride], Index.lanes(width) * stride, WIDTH)
                for row, query in zip(tile, queries):
                    body.accumulate(row[j], query[d], key)
            keys.advance(WIDTH)
        return [[lane for x in row for lane in body.lanes(x, width)] for row in tile]

    def add_values(self, weights: dict[int, list[Expr]], start: Index, rescales: Sequence[Expr]) -> None:
        """Rescale the output of each row in `weights`, and add the weighted values from `start` on."""
        body, count = self.body, max(map(len, weights.values()))
        values, stride = self.cursor(self.value, start, count)
        with self.over_vectors(self.value) as v:
            totals = [body.mutable(ZEROS) for _ in weights]
            for j in registers.unrolled_steps(body, body.group, v, count):
                value = values.read([j * stride], Index.lanes(WIDTH), WIDTH)
                for total, row in zip(totals, weights.values()):
                    body.assign(total, f"{row[j]} * {value}" + f" + {total}" * (j > 0))
            for i, total, rescale in zip(weights, totals, rescales):
                self.set(self.acc, i, v, f"{self.get(self.acc, i, v)} * {rescale} + {total}")
            values.advance(WIDTH)

    def each_score(self, array: Memory, i: int, start: Index, count: int) -> Iterator[tuple[Expr, Pair]]:
        """Loop over row `i` of the scores. Yields variables, which are written back, and their pairs."""
        body, lanes = self.body, min(count, WIDTH)
        width = min(lanes, self.tiling.width)
        with self.rolled_loop(count // lanes) if count > lanes else contextlib.nullcontext(Index()) as v:
            stored = self.get(array, i, v, lanes)
            variables = list(map(body.mutable, [stored] if width > 1 else body.lanes(stored, lanes)))
            for j, x in enumerate(variables):
                yield x, self.pair(i, start + v * WIDTH + j + Index.lanes(width))
            self.set(array, i, v, body.packed(variables) if len(variables) > 1 else variables[0])

    def online_softmax(self, scores: Memory, i: int, start: Index, count: int) -> Expr:
        """Turn row `i` of `scores` into weights. Returns the factor by which its earlier weights shrink."""
        body, row_max, row_sum = self.body, self.row_max[i], self.row_sum[i]
        old_max = body.snapshot(row_max)
        for x, pair in self.each_score(scores, i, start, count):
            body.assign(x, self.score(self.score_mod(pair), x)[0])
            for score in body.lanes(x, x.width):
                body.assign(row_max, f"fmax({row_max}, {score})")
        rescale = self.exp(f"{old_max} - {row_max}")
        body.assign(row_sum, f"{row_sum} * {rescale}")
        for x, pair in self.each_score(scores, i, start, count):
            weights = self.ops.exp(self.ops.sub(x, row_max))
            body.accumulate(row_sum, " + ".join(map(str, body.lanes(weights, x.width))))
            body.assign(x, self.score_mod(pair).dropout(weights)[0])
        return rescale

    def attend(self, start: Index, count: int) -> None:
        """Add the `count` keys from `start` on to the outputs."""
        body, rows, lanes = self.body, range(len(self.rows)), min(count, WIDTH)
        scores, vectors = self.array("scores", count, lanes), range(count // lanes)
        for (i, row), v in itertools.product(enumerate(self.dots(start, count)), vectors):
            part = row[v * lanes :][:lanes]
            self.set(scores, i, Index(v), body.packed(part) if lanes > 1 else part[0])
        rescales = [self.online_softmax(scores, i, start, count) for i in rows]
        weights = {
            i: [x for v in vectors for x in body.lanes(self.get(scores, i, Index(v), lanes), lanes)]
            for i in rows
        }
        self.add_values(weights, start, rescales)

    def over_keys(self) -> None:
        body, keys = self.body, self.shape[3]
        all_attend = [f"{x} > {MASKED_SCORE}" for x in self.row_max] * self.may_need_skipped_tiles
        for start, count in registers.turns(body, Index(), keys, keys, self.tiling.thread_n):
            if self.pattern.is_causal:
                with body.when(f"{body.text(start)} > {body.text(self.rows[-1])}", *all_attend):
                    body.line("break;")
            self.attend(start, count)

    def store_row(self, output: Value, i: int) -> None:
        """Normalize and store row `i`. If a masked pair may have made it not finite, recompute it."""
        body, factor = self.body, self.body.mutable(self.inv_sum(self.row_max[i], self.row_sum[i]))
        if self.has_masks:
            total = body.mutable(ZEROS)
            with self.over_vectors(output) as v:
                body.accumulate(total, self.get(self.acc, i, v))
            row_total = body.let(" + ".join(map(str, body.lanes(total, WIDTH))), "float32")
            with body.when(f"{row_total} - {row_total} != {ZERO}"):
                self.clear(i)
                with self.rolled_loop(self.shape[3]) as key:
                    weight = self.dropped_weight(self.pair(i, key), self.row_max[i], factor)
                    self.add_values({i: [weight]}, key, [ONE])
                body.assign(factor, ONE)
        with self.over_vectors(output) as v:
            result = self.ops.mul(self.get(self.acc, i, v), factor)
            body.store(output, self.at(output, self.rows[i], v), result)


def _forward(body: Body, group: Group) -> LaunchConfig:
    """Write only the output. No backward kernel here needs `row_max` or `inv_sum`."""
    assert group.anchor
    kernel, output = _Forward(body, group.anchor), group.anchor.outputs[0]
    kernel.over_keys()
    for i in range(kernel.tiling.thread_m):
        kernel.store_row(output, i)
    flops = kernel.flops(kernel.key.shape[3] + output.shape[3], kernel.pattern.is_causal)
    return LaunchConfig("attention", kernel.items, flops)


SKELETONS = {"attention": Skeleton(_forward, _lower), "attention_forward": Skeleton(_forward)}
