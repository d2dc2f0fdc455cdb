"""FlashAttention for CPUs: a forward kernel, and one backward kernel for dQ, dK and dV.

Tile     A work-item takes one split of the blocks of `block_m` queries that share a key head. For each block
         it loops over the keys, `block_n` at a time. Scores are stored as (keys, queries) with vectors along
         the queries, so the online softmax never reduces across lanes. The other matmuls have their vectors
         along the head dimension.
Backward The softmax weights are recomputed. A work-item adds to a dK and a dV that it alone owns. There are
         several splits, whose partial sums are added afterwards, only if the heads are too few for the cores.
Causal   The loop ends at the diagonal, unless a query is fully masked and so takes the mean of all values.
Masks    The forward kernel skips blocks of keys that are wholly masked, such as the empty part of a cache.
         A masked pair's weight and d_score are `SKIP`. If an operand holds a NaN, an infinity or a huge
         value, its matmul takes a slower loop that omits those pairs.
Edges    A block's rows beyond the end repeat the last row. They are never summed over or stored.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Dim, Node, Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, factors, gcd, is_one, smaller
from keras_gpubackend.ir.primitives.attention import LOWEST, Pattern, ScoreMod, of_kind
from keras_gpubackend.skeletons.attention import common
from keras_gpubackend.skeletons.attention.common import MASKED_SCORE, ZERO, Pair
from keras_gpubackend.skeletons.gemm.common import round_up
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton, Target

from . import few_queries
from .blocks import ROWS, SKIP, Block, folded

MIN_QUERIES = 4  # With fewer, most lanes are idle, so `few_queries.py` has the forward kernel.
MAX_HEAD_DIM = 512  # The blocks then take up to 1.1 MB of a thread's stack.
BLOCK_N = 64
MIN_UTILIZATION = 0.85  # The fraction of the cores' time that the work-items should fill.


def _block_m(build: Lowering, query: Value, value: Value) -> int | None:
    """Return the queries in a block, or None if these kernels do not suit the operands."""
    queries, dims = nominal(query.shape[1]), [query.shape[3], value.shape[3]]
    width = build.target.profile.vector_width
    if is_dynamic(*dims) or max(dims) > MAX_HEAD_DIM or queries < MIN_QUERIES or width < 4:
        return None
    # A large block copies the keys less often. A small one wastes less beyond the diagonal and the end.
    return 64 if queries >= 512 else min(round_up(queries, max(width, ROWS)), 32)


def _lower(build: Lowering, *inputs: Value, pattern: Pattern) -> Value | None:
    if nominal(inputs[0].shape[1]) < MIN_QUERIES:
        return few_queries.lower(build, inputs, pattern)
    block_m = _block_m(build, inputs[0], inputs[2])
    return build.many("attention_forward", *inputs, pattern=pattern, tiling=block_m)[0] if block_m else None


def _backward_nodes(build: Lowering, *inputs: Value, pattern: Pattern) -> Any:
    query, key, value, scale, *extras, d_output = inputs
    if not (block_m := _block_m(build, query, value)):
        return None
    output, row_max, inv_sum = build.many("attention_forward", *inputs[:-1], pattern=pattern, tiling=block_m)
    splits = _splits(query, key, block_m, build.target)
    operands = query, key, value, scale, d_output, row_max, inv_sum, output, *extras
    results = list(build.many("attention_dqkv", *operands, pattern=pattern, tiling=block_m, splits=splits))
    for i, x in ((1, key), (2, value)):
        results[i] = build.cast(build.reshape(build.sum(results[i], [0]), *x.shape), x.dtype)
    return results


def _splits(query: Value, key: Value, block_m: int, target: Target) -> int:
    """Return the fewest work-items for each key head that keep the cores busy. The result may be dynamic."""
    heads, cores = key.shape[0] * key.shape[2], target.profile.compute_units
    blocks = query.shape[2] // key.shape[2] * ceil_div(query.shape[1], block_m)

    def fills(items: int) -> bool:
        return items >= MIN_UTILIZATION * round_up(items, cores)

    batches = range(1, cores + 1) if is_dynamic(heads) else [1]
    if is_one(blocks) or all(fills(factors(heads)[0] * batch) for batch in batches):
        return 1
    splits = smaller(next(n for n in range(1, cores + 1) if fills(int(heads) * n)), blocks)
    return Dim.named("splits", splits) if is_dynamic(heads, blocks) else splits


class _Loops(common.AttentionWriter):
    """The loops of both kernels. From the outside in: `query_blocks`, `key_blocks`, `vectors`, `each_key`."""

    def __init__(self, body: Body, node: Node) -> None:
        super().__init__(body, node)
        splits = node.params.get("splits") or _splits(self.query, self.key, self.tiling, body.target)
        (batch, keys, groups, head_dim), self.block_m, self.splits = self.key.shape, self.tiling, splits
        sizes, self.items = (batch, groups, splits), batch * groups * splits
        at = unflatten(body.global_id(self.items), sizes)
        self.batch, self.key_head, self.split = (body.named(i, n - 1) for i, n in zip(at, sizes))
        self.block_n = BLOCK_N if is_dynamic(keys) else min(BLOCK_N, round_up(keys, ROWS))
        self.stops_at_diagonal = self.pattern.is_causal and (is_dynamic(keys) or keys > self.block_m)
        self.scores = Block.of(body, "scores", self.block_n, self.block_m)
        self.q = Block.of(body, "q", self.block_m, head_dim)
        self.k = Block.of(body, "k", self.block_n, head_dim)
        self.v = Block.of(body, "v", self.block_n, self.value.shape[3])
        self.q_transposed = Block.of(body, "q_transposed", self.q.pitch, self.block_m)
        self.thread_m = self.scores.register_tile[1] * self.scores.width  # The queries in a register tile.
        self.copies: dict[Value, Block] = {}  # The extras that vary between queries, laid out as the scores.

    def pair(self, query: Index, key: Index | None = None) -> Pair:
        return self.batch, self.head, query, Index() if key is None else key

    def row(self, x: Value, time: Index, head: Index) -> Index:
        return flatten([self.batch, time, head, Index()], x.shape)

    def _varies(self, x: Value, axis: int) -> bool:
        return x.shape[axis] == self.shape[axis] and not is_one(x.shape[axis])

    def _each(self, start: Index, count: Expr, size: int, multiple: int) -> Iterator[tuple[Index, Index]]:
        body = self.body
        with body.loop(0, _rounded_up(count, multiple), max(self.block_m, self.block_n)) as i:
            yield i, body.named(start + i, size - 1) if multiple == 1 else body.clamp(start + i, size - 1)

    def each_query(self, multiple: int = 1) -> Iterator[tuple[Index, Index]]:
        """Loop over the block's queries, padded to a `multiple`. Yields the block's row and the query."""
        return self._each(self.m_start, self.m_count, self.shape[2], multiple)

    def each_key(self, multiple: int = 1) -> Iterator[tuple[Index, Index]]:
        return self._each(self.n_start, self.n_count, self.shape[3], multiple)

    def load(self, block: Block, x: Value, per_key: bool = False) -> None:
        """Copy the current queries' or keys' rows of `x` into `block`, and zero its padding columns."""
        head = self.key_head if per_key else self.head
        for i, time in self.each_key(ROWS) if per_key else self.each_query(max(self.thread_m, ROWS)):
            if block.pitch > x.shape[3]:
                block.set(i, Index.lanes(block.width) + (block.pitch - block.width), ZERO)
            for d in block.columns(x.shape[3]):
                block.set(i, d, self.body.value(x, self.row(x, time, head) + d))

    def per_query(self, name: str, dtype: str = "float32") -> Block:
        return Block.of(self.body, name, 1, self.block_m, dtype)

    def load_per_query(self, x: Value) -> Block:
        block = self.per_query("copy", x.dtype)
        for i, query in self.each_query(self.block_m):
            block.set(0, i, self.read(x, self.pair(query)))
        return block

    def has_outliers(self, x: Value, head: Index, start: object, stop: object) -> Expr | None:
        """Return whether these rows of one head of `x` are not finite, or so large that a sum may overflow.

        Without masks that makes no difference, and the result is None.
        """
        if not self.has_masks:
            return None
        body, dim = self.body, x.shape[3]
        width = gcd(dim, body.target.profile.vector_width)
        total = body.mutable(literal(0, "float32", width))
        with body.loop(start, stop, x.shape[1] - 1) as time, body.loop(0, dim, dim - width, width) as d:
            vector = body.value(x, self.row(x, time, head) + d + Index.lanes(width))
            body.accumulate(total, vector, vector)
        return body.snapshot(Expr(f"!({folded(body, total)} < {literal(math.inf, 'float32')})", "bool"))

    @contextlib.contextmanager
    def query_blocks(self) -> Iterator[None]:
        body, block_m, repeats, (_, heads, queries, _) = self.body, self.block_m, self.repeats, self.shape
        blocks, name = ceil_div(queries, block_m), body.name("i")
        first, stop, step = map(body.text, (self.split, repeats * blocks, self.splits))
        with body.block(f"for (int {name} = {first}; {name} < {stop}; {name} += {step})"):
            block, repeat = divmod(Index.variable(name, repeats * blocks - 1), repeats)
            self.head = body.named(self.key_head * repeats + repeat, heads - 1)
            self.m_start = body.named(block * block_m, (blocks - 1) * block_m, block_m)
            self.m_count = body.minimum(block_m, f"{body.text(queries)} - {body.text(self.m_start)}")
            self.load(self.q, self.query)
            self.q_transposed.transpose(self.q, _rounded_up(self.m_count, self.thread_m), self.query.shape[3])
            for x in self.extras:
                if self._varies(x, 2) and not self._varies(x, 3):
                    self.copies[x] = self.load_per_query(x)
            yield

    @contextlib.contextmanager
    def key_blocks(self, may_stop: object, row_max: Block | None = None) -> Iterator[Expr]:
        """Loop over the keys, to the diagonal if it `may_stop`, with K @ Q.T in `scores`.

        Yields the variable that holds the end of the loop, which the body may increase. Given each
        query's `row_max` so far, a block that a mask hides from all the queries is skipped.
        """
        body, name, keys = self.body, self.body.name("i"), self.body.text(self.shape[3])
        to_diagonal = f"{may_stop} ? min({body.text(self.m_start + self.block_m)}, {keys}) : {keys}"
        stop = body.mutable(Expr(to_diagonal if self.stops_at_diagonal else keys, "int32"))
        self.n_start = Index.variable(name, self.shape[3] - 1, ROWS)
        self.n_count = count = body.mutable(literal(0, "int32"))
        with body.block(f"for (int {name} = 0; {name} < {stop}; {name} += {count})"):
            body.assign(count, body.minimum(self.block_n, f"{stop} - {name}"))
            if row_max and not self.stops_at_diagonal:
                self._skip_if_masked(row_max)
            self.load(self.k, self.key, per_key=True)
            self.load(self.v, self.value, per_key=True)
            self.scores.matmul(self.k, self.q_transposed, (count, self.key.shape[3], self.m_count))
            for x in self.extras:
                if self._varies(x, 2) and self._varies(x, 3):
                    self.copies[x] = Block.of(
                        body, "extra", round_up(self.block_n, 16), self.block_m, x.dtype
                    )
                    by_query = Block.of(body, "extra", self.block_m, self.block_n, x.dtype)
                    for i, query in self.each_query(self.block_m):
                        for key in self.key_vectors(by_query):
                            by_query.set(i, key - self.n_start, self.read(x, self.pair(query, key)))
                    self.copies[x].transpose(by_query, self.block_m, count)
            yield stop

    def _skip_if_masked(self, row_max: Block) -> None:
        """The search ends at the first pair that is needed, so it costs little where nothing is masked."""
        body, masks = self.body, [x for x in of_kind(self.extras, "bool") if self._varies(x, 3)]
        if not masks:
            return
        is_needed, stop = body.mutable(literal(0, "int32")), f"({body.text(self.n_start)} + {self.n_count})"
        for i, query in self.each_query():
            body.assign(is_needed, f"!({row_max.get(0, i)} > {MASKED_SCORE})")
            for keys in body.vector_loop(self.n_start, stop, self.shape[3], ROWS):
                allowed = functools.reduce(
                    getattr(self.ops, "and"), [self.read(x, self.pair(query, keys)) for x in masks]
                )
                body.assign(is_needed, f"{is_needed} | {folded(body, allowed, '{} | {}')}")
            with body.when(is_needed):
                body.line("break;")
        with body.when(f"!{is_needed}"):
            body.line("continue;")

    def key_vectors(self, block: Block) -> Iterator[Index]:
        stop = f"({self.body.text(self.n_start)} + {self.n_count})"
        return self.body.vector_loop(self.n_start, stop, self.shape[3], min(block.width, ROWS))

    @contextlib.contextmanager
    def vectors(self) -> Iterator[Index]:
        """Loop over the block's queries, one vector at a time."""
        width = self.scores.width
        with self.body.loop(0, self.m_count, self.block_m - width, width) as j:
            yield j + Index.lanes(width)

    def each_score(self, j: Index) -> Iterator[tuple[Index, ScoreMod]]:
        """Loop over the keys for the queries `j`. Yields the row in `scores`, and the pairs' `ScoreMod`."""
        for i, key in self.each_key():

            def read(x: Value, i: Index = i, key: Index = key) -> Expr:
                if x in self.copies:
                    return self.copies[x].get(i if self._varies(x, 3) else 0, j)
                return self.read(x, self.pair(Index(), key))

            yield i, self.score_mod(self.pair(self.m_start + j, key), read)

    def ignores_masked(self, row_max: Expr) -> str:
        """Return C for whether a query with this `row_max` gives no weight to masked keys."""
        return f"{row_max} {'>=' if self.pattern.zero_masked_rows else '>'} {MASKED_SCORE}"

    def skipped_score(self, ignores_masked: str, width: int) -> Expr:
        """Return the score whose weight is `SKIP`. For a fully masked query it is NaN, which equals none."""
        if self.pattern.zero_masked_rows:
            return MASKED_SCORE
        return self.ops.select(Expr(f"({ignores_masked})", "bool", width), MASKED_SCORE, math.nan)

    def marked(self, x: Expr, score: Expr, skipped_score: Expr, mark: Expr = SKIP) -> Expr:
        """Return `x`, or `mark` where `score` is the `skipped_score`."""
        return self.ops.select(self.ops.eq(score, skipped_score), mark, x)


def _rounded_up(count: Expr, multiple: int) -> object:
    return count if multiple == 1 else f"({count} + {multiple - 1}) / {multiple} * {multiple}"


def _forward(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    if group.anchor.params["tiling"] == few_queries.TILING:
        return few_queries.emit(body, group)
    loops, (output, *statistics) = _Loops(body, group.anchor), group.anchor.outputs
    ops, key, value, scores = loops.ops, loops.key, loops.value, loops.scores
    row_max, row_sum, rescales = (loops.per_query(name) for name in ("row_max", "row_sum", "rescale"))
    acc = Block.of(body, "acc", loops.block_m, value.shape[3])
    with loops.query_blocks():
        for block, initial in ((row_max, LOWEST), (row_sum, 0), (rescales, 0), (acc, 0)):
            block.fill(initial)
        has_outliers = body.mutable(literal(0, "bool"))
        with loops.key_blocks(may_stop=1, row_max=row_max) as stop:
            n_end = f"{body.text(loops.n_start)} + {loops.n_count}"
            if outliers := loops.has_outliers(value, loops.key_head, loops.n_start, n_end):
                body.assign(has_outliers, f"{has_outliers} | {outliers}")  # Earlier ones are still in `acc`.
            with loops.vectors() as j:
                old_max, block_sum = row_max.get(0, j), body.mutable(literal(0, "float32", j.width))
                new_max = body.mutable(old_max)
                for i, mod in loops.each_score(j):
                    scores.set(i, j, score := loops.score(mod, scores.get(i, j))[0])
                    body.assign(new_max, f"{score} > {new_max} ? {score} : {new_max}")
                skipped = loops.skipped_score(loops.ignores_masked(new_max), j.width)
                for i, mod in loops.each_score(j):
                    weight = ops.exp(ops.sub(score := scores.get(i, j), new_max))
                    body.accumulate(block_sum, weight)
                    [weight] = mod.dropout(weight)
                    scores.set(i, j, loops.marked(weight, score, skipped) if loops.has_masks else weight)
                rescale = ops.exp(ops.sub(old_max, new_max))
                rescales.set(0, j, loops.marked(rescale, old_max, skipped))
                row_sum.set(0, j, ops.add(ops.mul(row_sum.get(0, j), rescale), block_sum))
                row_max.set(0, j, new_max)
            mkn = loops.m_count, loops.n_count, acc.pitch
            acc.matmul(
                scores, loops.v, mkn, transpose_a=True, beta=rescales, slow_if=outliers and has_outliers
            )
            if loops.stops_at_diagonal:  # A fully masked query needs the remaining keys too.
                with body.when(f"{body.text(loops.n_start)} + {loops.n_count} == {stop}"):
                    for i, _ in loops.each_query():
                        with body.when(f"!({loops.ignores_masked(row_max.get(0, i))})"):
                            body.assign(stop, body.text(key.shape[1]))
        for i, time in loops.each_query():
            inv_sum = loops.inv_sum(final_max := row_max.get(0, i), row_sum.get(0, i))
            for y, x in zip(statistics, (final_max, inv_sum)):
                if y in group.outputs:
                    body.store(y, loops.position(y, loops.pair(time)), x)
            for d in acc.columns(value.shape[3]) if output in group.outputs else ():
                body.store(output, loops.row(output, time, loops.head) + d, ops.mul(acc.get(i, d), inv_sum))
    flops = loops.flops(key.shape[3] + value.shape[3], loops.stops_at_diagonal)
    return LaunchConfig("attention", loops.items, flops)


def _backward(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    query, key, value, _, d_output, row_max, inv_sum, output = group.anchor.inputs[:8]
    d_query, d_key, d_value, *d_bias = group.anchor.outputs
    d_bias = [y for y in d_bias if y in group.outputs]
    loops = _Loops(body, group.anchor)
    loops.stops_at_diagonal &= not d_bias
    ops, block_m, block_n = loops.ops, loops.block_m, loops.block_n
    weights, d_scores = loops.scores, Block.of(body, "d_scores", block_n, block_m)
    dq, deltas = Block.of(body, "dq", block_m, query.shape[3]), loops.per_query("delta")
    do = Block.of(body, "d_output", block_m, value.shape[3])
    do_transposed = Block.of(body, "transposed", do.pitch, block_m)
    d_biased = Block.of(body, "d_biased", round_up(block_n, 16), block_m) if d_bias else None
    # dK = d_scores.T @ Q and dV = weights.T @ dO. They overwrite the blocks of K and V, once those are used.
    dk_and_dv = (d_key, loops.k, d_scores, loops.q, query), (d_value, loops.v, weights, do, d_output)
    per_key = [matmul for matmul in dk_and_dv if matmul[0] in group.outputs]

    def in_split(y: Value, time: Index, d: Index) -> Index:
        return flatten([loops.split, loops.batch, time, loops.key_head, d], y.shape)

    with body.loop(0, key.shape[1], key.shape[1] - 1) as time:
        for y, block, *_ in per_key:
            for d in block.columns(y.shape[4]):
                body.store(y, in_split(y, time, d), ZERO)
    key_outliers = loops.has_outliers(key, loops.key_head, 0, key.shape[1])
    with loops.query_blocks():
        m_start, m_count = loops.m_start, loops.m_count
        loops.load(do, d_output)
        do_transposed.transpose(do, _rounded_up(m_count, loops.thread_m), value.shape[3])
        maxima, inv_sums = map(loops.load_per_query, (row_max, inv_sum))
        deltas.fill(0)
        for i, time in loops.each_query():
            deltas.set(0, i, _delta(do, i, output, loops.row(output, time, loops.head)))
        m_end, may_stop = f"{body.text(m_start)} + {m_count}", body.mutable(literal(1, "bool"))
        outliers = {x: loops.has_outliers(x, loops.head, m_start, m_end) for *_, x in per_key}
        for i, _ in loops.each_query() if loops.stops_at_diagonal else ():
            body.assign(may_stop, f"{may_stop} & ({loops.ignores_masked(maxima.get(0, i))})")
        dq.fill(0)
        with loops.key_blocks(may_stop):
            n_count = loops.n_count
            d_scores.matmul(loops.v, do_transposed, (n_count, value.shape[3], m_count))  # So far, d_weights.
            with loops.vectors() as j:
                maximum, inv, delta = (block.get(0, j) for block in (maxima, inv_sums, deltas))
                # The maximum ignores a score that is NaN, so only `inv_sum` shows that the query has one.
                attends = f"({loops.ignores_masked(maximum)}) | ({inv} != {inv})"
                skipped = loops.skipped_score(attends, j.width)
                for i, mod in loops.each_score(j):
                    score, tanh = loops.score(mod, weights.get(i, j))
                    weight = ops.mul(ops.exp(ops.sub(score, maximum)), inv)
                    dropped, d_weight = mod.dropout(weight, d_scores.get(i, j))
                    d_score = ops.mul(weight, ops.sub(d_weight, delta))
                    if d_biased:
                        d_biased.set(i, j, loops.marked(d_score, score, MASKED_SCORE, ZERO))
                    weights.set(i, j, loops.marked(dropped, score, skipped) if loops.has_masks else dropped)
                    d_scores.set(i, j, loops.marked(mod.cap_gradient(d_score, tanh), score, MASKED_SCORE))
            if d_biased:
                by_query = Block.of(body, "by_query", block_m, block_n)
                by_query.transpose(d_biased, n_count, m_count)
                for i, time in loops.each_query():
                    for keys in loops.key_vectors(by_query):
                        position = loops.position(d_bias[0], loops.pair(time, keys))
                        body.store(d_bias[0], position, by_query.get(i, keys - loops.n_start))
            if d_query in group.outputs:
                mkn = m_count, n_count, dq.pitch
                dq.matmul(d_scores, loops.k, mkn, transpose_a=True, beta=True, slow_if=key_outliers)
            for y, block, a, b, operand in per_key:
                block.matmul(a, b, (n_count, m_count, block.pitch), slow_if=outliers[operand])
                for i, time in loops.each_key():
                    for d in block.columns(y.shape[4]):
                        x = ops.mul(block.get(i, d), loops.scale) if y is d_key else block.get(i, d)
                        body.store(y, in_split(y, time, d), ops.add(body.load(y, in_split(y, time, d)), x))
        for i, time in loops.each_query() if d_query in group.outputs else ():
            for d in dq.columns(query.shape[3]):
                position = loops.row(query, time, loops.head) + d
                body.store(d_query, position, ops.mul(dq.get(i, d), loops.scale))
    flops = loops.flops(3 * key.shape[3] + 2 * value.shape[3], loops.stops_at_diagonal)
    return LaunchConfig("attention_dqkv", loops.items, flops)


def _delta(do: Block, i: Index, output: Value, row: Index) -> Expr:
    """Return one query's dO . O. Adding dO - dO makes it NaN if dO is infinite, as in unfused softmax."""
    body, width = do.body, gcd(output.shape[3], do.width)
    total = body.mutable(literal(0, "float32", width))
    with body.loop(0, output.shape[3], output.shape[3] - width, width) as d:
        x, y = do.get(i, d + Index.lanes(width)), body.value(output, row + d + Index.lanes(width))
        body.accumulate(total, f"{x} * {y} + ({x} - {x})")
    return folded(body, total)


SKELETONS = {
    "attention": Skeleton(_forward, _lower),
    "attention_vjp": Skeleton(_backward, functools.partial(common.lower_gradient, _backward_nodes)),
    "attention_forward": Skeleton(_forward),
    "attention_dqkv": Skeleton(_backward),
}
