"""Attention for a few queries on a CPU, as in decoding. It reads the keys and values where they lie.

A work-item takes one key head, with all the *rows* that share it: each query of each head in its group. It
visits one vector of keys at a time, with an online softmax for each row. Masked keys are not read, so a cache
costs only what has been filled. If a row turns out to be fully masked, a second pass gives it all the values.
"""

import functools
import math
from collections.abc import Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import gcd
from keras_gpubackend.ir.primitives.attention import LOWEST, Pattern
from keras_gpubackend.skeletons.attention import decoding
from keras_gpubackend.skeletons.attention.common import MASKED_SCORE, ONE, ZERO, AttentionWriter, Pair
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig

from .blocks import Block, folded

TILING = "few_queries"
MAX_HEAD_DIM, MAX_ROWS = 512, 128
MIN_SPLIT_KEYS = 512  # With fewer keys in a split, merging costs more than the idle cores do.
MAX_SPLITS = 8
PREFETCH_KEYS, LINE_BYTES = 32, 64


def lower(build: Lowering, inputs: Sequence[Value], pattern: Pattern) -> Value | None:
    inputs, profile = decoding.without_repeats(build, inputs), build.target.profile
    query, key, value = inputs[:3]
    dims = query.shape[3], value.shape[3]
    if is_dynamic(*dims, *query.shape[1:3], key.shape[2]) or max(dims) > MAX_HEAD_DIM:
        return None
    if gcd(*dims, profile.vector_width) < 4 or math.prod(query.shape[1:3]) > MAX_ROWS * key.shape[2]:
        return None
    heads, cores = nominal(key.shape[0]) * key.shape[2], profile.compute_units

    def rounds(splits: int) -> float:
        return math.ceil(heads * splits / cores) / splits

    counts = (2**n for n in range(1, MAX_SPLITS.bit_length()))
    allowed = [
        n for n in counts if decoding.can_split(inputs, pattern, n) and key.shape[1] >= n * MIN_SPLIT_KEYS
    ]
    splits = next(n for n in (1, *allowed) if 0.85 * rounds(n) <= min(map(rounds, (1, *allowed))))
    return decoding.attend(build, inputs, pattern, TILING, splits)


class _Rows(AttentionWriter):
    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        super().__init__(body, group.anchor)
        batch, _, groups, head_dim = self.key.shape
        self.items, self.count = batch * groups, self.repeats * self.query.shape[1]
        at = unflatten(body.global_id(self.items), (batch, groups))
        self.batch, self.key_head = body.named(at[0], batch - 1), body.named(at[1], groups - 1)
        self.width = gcd(head_dim, self.value.shape[3], body.target.profile.vector_width)
        self.q, self.acc = (
            Block.of(body, name, self.count, x.shape[3])
            for name, x in (("q", self.query), ("acc", self.value))
        )
        self.row_max, self.row_sum, self.needs_all = (
            Block.of(body, name, 1, self.count) for name in ("row_max", "row_sum", "needs_all")
        )
        self.scores, self.weights = (Block.of(body, name, 1, self.width) for name in ("scores", "weights"))

    def pair(self, row: Index, key: Index | None = None) -> Pair:
        query, repeat = divmod(row, self.repeats)
        return self.batch, self.key_head * self.repeats + repeat, query, Index() if key is None else key

    def start(self, x: Value, time: Index, head: Index) -> Index:
        return flatten([self.batch, time, head, Index()], x.shape)

    def columns(self, x: Value) -> list[Index]:
        return [Index.lanes(self.width) + d for d in range(0, x.shape[3], self.width)]

    def visit(self, row: Index, keys: Index) -> None:
        """Add a vector of keys, or a single one, to a row's softmax."""
        body, ops, mod = self.body, self.ops, self.score_mod(self.pair(row, keys))
        is_needed, old_max = "", self.row_max.get(0, row)
        if conditions := mod.conditions():
            allowed = functools.reduce(getattr(ops, "and"), conditions)
            any_allowed = folded(body, allowed, "{} | {}")
            is_needed = f"({any_allowed} || {self.needs_all.get(0, row)} != {ZERO})"
        with body.when(is_needed):
            score = body.splat(self.score(mod, self._dots(row, keys))[0], keys.width)
            above_old = ops.select(ops.lt(old_max, score), score, old_max)  # This leaves out a NaN.
            new_max = folded(body, above_old, "{0} > {1} ? {0} : {1}")
            weight, rescale = ops.exp(ops.sub(score, new_max)), ops.exp(ops.sub(old_max, new_max))
            total = ops.add(ops.mul(self.row_sum.get(0, row), rescale), folded(body, weight))
            self.row_sum.set(0, row, total)
            self.row_max.set(0, row, new_max)
            lanes = Index.lanes(keys.width) if keys.width > 1 else Index()
            self.scores.set(0, lanes, score)
            self.weights.set(0, lanes, mod.dropout(weight)[0])
            self._add_values(row, keys, rescale)
        if is_needed and self.pattern.zero_masked_rows:  # These keys count as seen, and as masked.
            with body.block("else"), body.when(f"{old_max} < {MASKED_SCORE}"):
                self.row_max.set(0, row, MASKED_SCORE)
                self.row_sum.set(0, row, ops.add(self.row_sum.get(0, row), ONE))

    def _dots(self, row: Index, keys: Index) -> Expr:
        body, width, head_dim = self.body, self.width, self.key.shape[3]
        totals = [body.mutable(literal(0, "float32", width)) for _ in range(keys.width)]
        with body.loop(0, head_dim, head_dim - width, width) as d:
            q = self.q.get(row, d + Index.lanes(width))
            for n, total in enumerate(totals):
                start = self.start(self.key, keys.first_lane + n, self.key_head)
                body.accumulate(total, q, body.value(self.key, start + d + Index.lanes(width)))
        while len(totals) > 1:  # Each round halves the lanes of a key, and joins two vectors into one.
            halves = (
                [f"(float{width})({a}.{part}, {b}.{part})" for part in ("even", "odd")]
                for a, b in zip(totals[::2], totals[1::2])
            )
            totals = [body.snapshot(Expr(" + ".join(pair), "float32", width)) for pair in halves]
        return totals[0] if keys.width > 1 else folded(body, totals[0])

    def _add_values(self, row: Index, keys: Index, rescale: Expr) -> None:
        body, columns = self.body, self.columns(self.value)
        totals = [body.mutable(literal(0, "float32", self.width)) for _ in columns]
        with body.loop(0, keys.width, keys.width - 1) as n:
            with body.when(f"{body.text(row)} == 0"):
                self._prefetch(keys.first_lane + n + PREFETCH_KEYS)
            is_read = f"({self.scores.get(0, n)} != {MASKED_SCORE} || {self.needs_all.get(0, row)} != {ZERO})"
            with body.when(is_read if self.has_masks else ""):
                start = self.start(self.value, keys.first_lane + n, self.key_head)
                for total, d in zip(totals, columns):
                    body.accumulate(total, self.weights.get(0, n), body.value(self.value, start + d))
        for total, d in zip(totals, columns):
            body.accumulate(total, self.acc.get(row, d), rescale)
            self.acc.set(row, d, total)

    def _prefetch(self, key: Index) -> None:
        """One head's keys lie apart, which the hardware's prefetcher follows badly."""
        body, time = self.body, self.body.clamp(key, self.key.shape[1] - 1)
        for x in (self.key, self.value):
            if found := body.address(x, self.start(x, time, self.key_head)):
                start = body.let(body.text(found[1]))
                for line in range(0, x.shape[3], LINE_BYTES * x.size // x.nbytes):
                    body.line(f"PREFETCH({body.memory(found[0]).pointer} + {start} + {line});")


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    rows, (output, *statistics) = _Rows(body, group), group.anchor.outputs
    query, count, keys = rows.query, rows.count, rows.key.shape[1]
    with body.loop(0, count, count - 1) as row:
        _, head, time, _ = rows.pair(row)
        for d in rows.columns(query):
            rows.q.set(row, d, body.value(query, rows.start(query, time, head) + d))
    rows.needs_all.fill(0)
    may_repeat = rows.has_masks and not rows.pattern.zero_masked_rows
    passes = body.mutable(literal(1, "int32"))
    with body.loop(0, passes, 1):
        for block, initial in ((rows.row_max, LOWEST), (rows.row_sum, 0), (rows.acc, 0)):
            block.fill(initial)
        for vector in body.vector_loop(Index(), keys, keys, rows.width):
            with body.loop(0, count, count - 1) as row:
                rows.visit(row, vector)
        if may_repeat:
            with (
                body.loop(0, count, count - 1) as row,
                body.when(f"{rows.row_max.get(0, row)} <= {MASKED_SCORE}"),
            ):
                rows.needs_all.set(0, row, ONE)
                body.assign(passes, 2)
    with body.loop(0, count, count - 1) as row:
        pair, row_max = rows.pair(row), rows.row_max.get(0, row)
        inv_sum = rows.inv_sum(row_max, rows.row_sum.get(0, row))
        for y, x in zip(statistics, (row_max, inv_sum)):
            if y in group.outputs:
                body.store(y, rows.position(y, pair), x)
        for d in rows.columns(output) if output in group.outputs else ():
            body.store(
                output, rows.start(output, pair[2], pair[1]) + d, rows.ops.mul(rows.acc.get(row, d), inv_sum)
            )
    return LaunchConfig("attention_row", rows.items, rows.flops(query.shape[3] + output.shape[3], False))
