"""FlashAttention for GPUs with shared memory (OpenCL calls it local memory), in CUDA or OpenCL.

Forward  A work-group owns `block_m` queries of one head, and loops over the keys, `block_n` at a time. The
         online softmax keeps each query's `row_max` and `row_sum`, so no score is written to memory.
Backward The dQ kernel owns a block of queries, and the dK/dV kernel a block of keys. Each recomputes the
         softmax weights, so every sum has one owner and there are no atomics. With delta = rowsum(dO * O),
         d_scores = weights * (d_weights - delta). It is written to memory only for the gradient of a bias.
Causal   Tiles beyond the diagonal are skipped, unless a query is fully masked: such a query has no key to
         attend to, and takes the mean of all the values.
Masks    A masked pair has a weight of zero, but zero times NaN is NaN. So after the main loop, a work-item
         recomputes its rows that are not finite, without the masked pairs. The main loop pays nothing.

`tile_loop.py` has the main loop, and a `Tiling` supplies its matmuls. The *weights* are FlashAttention's
P, the softmax of the scores S, so d_weights is dP and d_scores is dS. `inv_sum` is 1 / `row_sum`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, is_one
from keras_gpubackend.ir.primitives.attention import LOWEST, Pattern
from keras_gpubackend.skeletons.attention import single_query
from keras_gpubackend.skeletons.attention.common import MASKED_SCORE, ONE, ZERO, Pair, lower_gradient
from keras_gpubackend.skeletons.attention.fma_tiles import Tiling
from keras_gpubackend.skeletons.attention.tile_loop import TileLoop
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton, Target

# Tables of tilings, best first, with the registers that a work-item has for matrices. The last table's
# tilings use multiply-adds.
Candidates = list[tuple[Sequence[Tiling], int]]
Tilings = Callable[[Target, str], Candidates]
MIN_QUERIES = 8  # With fewer, a tile is mostly empty, and the matrix of scores is no larger than the keys.


def skeletons(tilings: Tilings) -> dict[str, Skeleton]:
    """Return the entries for a target's table of skeletons."""
    backward = functools.partial(_backward_nodes, tilings)
    return {
        "attention": Skeleton(_forward, functools.partial(_lower, tilings)),
        "attention_vjp": Skeleton(_backward, functools.partial(lower_gradient, backward)),
        "attention_forward": Skeleton(_forward),
        "attention_dq": Skeleton(_backward),
        "attention_dkdv": Skeleton(_backward),
    }


def _choose(
    tilings: Tilings, target: Target, inputs: Sequence[Value], pattern: Pattern
) -> list[Tiling | None]:
    """Return the tilings of the forward, the dQ and the dK/dV kernel, with None where none fits."""
    (query, key, value, _, *extras), profile = inputs, target.profile
    dims = [query.shape[3], value.shape[3]]
    if is_dynamic(*dims) or nominal(query.shape[1]) < MIN_QUERIES:
        return [None] * 3
    mods = sum(x.dtype != "uint32" for x in extras) + (pattern.soft_cap is not None) + (pattern.keep < 1)

    def largest(candidates: Candidates, x: Value, owned: list[int], results: list[int]) -> Tiling | None:
        """Return the largest tiling whose blocks of `x` fill the device.

        The lists hold the head dimensions of the operands that a work-group owns, and of its results.
        """
        batch, length, heads = map(nominal, x.shape[:3])

        def fills(t: Tiling) -> bool:
            groups = batch * heads * ceil_div(length, t.block_m)
            return t.block_m < 2 * length and groups >= profile.compute_units

        for table, registers in candidates:
            if fitting := [
                t
                for t in table
                if t.workgroup <= profile.max_group
                and t.shared_bytes(owned, dims) + 4 * t.workgroup <= t.shared_limit(profile)
                and t.registers(owned, dims, results, mods) <= registers
            ]:
                return next(filter(fills, fitting), min(fitting, key=lambda t: t.block_m))
        return None

    kernels = (query, dims[:1], dims[1:]), (query, dims, dims[:1]), (key, dims, dims)  # Forward, dQ, dK/dV.
    candidates = tilings(target, query.dtype)
    chosen = [largest(candidates, *kernel) for kernel in kernels]
    # The backward kernels must get the very scores of the forward one, so all or none may split float32.
    if len({t.planes for t in chosen if t}) > 1:
        return [largest(candidates[-1:], *kernel) for kernel in kernels]
    return chosen


def _lower(tilings: Tilings, build: Lowering, *inputs: Value, pattern: Pattern) -> Value | None:
    if output := single_query.lower(build, inputs, pattern):
        return output
    tiling = _choose(tilings, build.target, inputs, pattern)[0]
    return build.many("attention_forward", *inputs, pattern=pattern, tiling=tiling)[0] if tiling else None


def _backward_nodes(tilings: Tilings, build: Lowering, *inputs: Value, pattern: Pattern) -> Any:
    query, key, value, scale, *extras, d_output = inputs
    tiling, dq_tiling, dkdv_tiling = _choose(tilings, build.target, inputs[:-1], pattern)
    if not (tiling and dq_tiling and dkdv_tiling):
        return None
    output, row_max, inv_sum = build.many("attention_forward", *inputs[:-1], pattern=pattern, tiling=tiling)
    wide = build.widened(d_output)  # Adding dO - dO makes delta NaN if dO is infinite, as in unfused softmax.
    terms = build("add", build("mul", wide, build.widened(output)), build("sub", wide, wide))
    delta = build.sum(build.transpose(terms, 0, 2, 1, 3), [3])
    operands = query, key, value, scale, d_output, row_max, inv_sum, delta, *extras
    d_query, *d_scores = build.many("attention_dq", *operands, pattern=pattern, tiling=dq_tiling)
    return [d_query, *build.many("attention_dkdv", *operands, pattern=pattern, tiling=dkdv_tiling), *d_scores]


def _forward(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (query, key, value), (output, *statistics) = group.anchor.inputs[:3], group.anchor.outputs
    loop = TileLoop(body, group.anchor, owned=[query], streamed=[key, value])
    tiles, block_n = loop.tiles, loop.tiling.block_n
    acc = tiles.zeros(loop.tiling.accumulators(value.shape[3]))
    row_max, row_sum = ([body.mutable(literal(x, "float32")) for _ in acc] for x in (LOWEST, 0))
    start, stop = body.mutable(literal(0, "int32")), body.mutable(loop.causal_end())
    # If a query turns out to be fully masked, a second pass covers the keys beyond the diagonal.
    with body.loop(0, 2, 1) if loop.may_need_skipped_tiles else contextlib.nullcontext():
        with loop.over_tiles(start, stop, loop.head) as (keys, values):
            scores, _ = loop.scores(keys)
            new_max = [body.mutable(x) for x in row_max]
            for x, row in zip(new_max, scores):
                for score in row:
                    body.assign(x, f"fmax({x}, {score})")
            tiles.reduce_rows("fmax({}, {})", new_max)
            for i, row in enumerate(acc):
                rescale = tiles.exp(f"{row_max[i]} - {new_max[i]}")
                body.assign(row_max[i], new_max[i])
                for x in (row_sum[i], *row):
                    body.assign(x, f"{x} * {rescale}")
            for i, j, pair in loop.pairs():
                weight = tiles.exp(f"{scores[i][j]} - {row_max[i]}")
                body.accumulate(row_sum[i], weight)
                body.assign(scores[i][j], loop.score_mod(pair).dropout(weight)[0])
            tiles.accumulate(acc, scores, values, are_small=True)
        if loop.may_need_skipped_tiles:
            all_attend = body.mutable(Expr(" && ".join(f"{x} > {MASKED_SCORE}" for x in row_max), "int32"))
            loop.reduce_min(all_attend)
            # The second pass starts at the next tile, and is empty if every query has found a key.
            body.assign(start, f"({stop} + {block_n - 1}) & -{block_n}")
            body.assign(stop, f"{all_attend} ? 0 : {body.text(loop.n)}")
    body.barrier()
    tiles.reduce_accumulators(acc)
    tiles.reduce_rows("{} + {}", row_sum)
    inv_sum = list(map(loop.inv_sum, row_max, row_sum))
    bad_rows = loop.non_finite_rows(output, acc)
    loop.store(output, tiles.rows, acc, inv_sum)
    for y, per_row in zip(statistics, (row_max, inv_sum)):
        for row, clamped, x in zip(tiles.rows, loop.rows, per_row if y in group.outputs else ()):
            with body.when(f"{body.text(tiles.x)} == 0", loop.below(loop.m_start + row, loop.m)):
                body.store(y, loop.position(y, [loop.batch, loop.head, clamped]), x)

    def weight_of(i: Index, pair: Pair) -> Expr:
        return loop.dropped_weight(pair, _pick(body, row_max, i), _pick(body, inv_sum, i))

    loop.recompute(output, bad_rows, value, ONE, weight_of)
    return loop.launch_config("", key.shape[3] + value.shape[3])


def _pick(body: Body, values: Sequence[Expr], i: Index) -> Expr:
    """Return `values[i]` by conditionals, because an indexed array would not stay in registers."""
    choices = (f"{body.text(i)} == {n} ? {x} : " for n, x in enumerate(values[:-1]))
    return body.snapshot(Expr(f"{''.join(choices)}{values[-1]}", "float32"))


def _backward(body: Body, group: Group) -> LaunchConfig:
    """Write the dQ kernel or the dK/dV kernel. The second works on transposed tiles of scores."""
    assert group.anchor
    query, key, value, _, d_output, row_max, inv_sum, delta = group.anchor.inputs[:8]
    is_dkdv, results = group.anchor.op == "attention_dkdv", group.anchor.outputs
    owned, streamed = ([key, value], [query, d_output]) if is_dkdv else ([query, d_output], [key, value])
    loop = TileLoop(body, group.anchor, owned, streamed)
    tiles, ops = loop.tiles, loop.ops
    accs = [tiles.zeros(loop.tiling.accumulators(y.shape[3])) for y in results[: 1 + is_dkdv]]
    d_scores_outputs = [y for y in results[len(accs) :] if y in group.outputs]
    head, start, stop = loop.head, "0", loop.n if is_dkdv or d_scores_outputs else loop.causal_end()
    with contextlib.ExitStack() as loops:
        if is_dkdv and not is_one(loop.repeats):
            head = head * loop.repeats + loops.enter_context(body.loop(0, loop.repeats, loop.repeats - 1))
        if is_dkdv and loop.pattern.is_causal:
            start = f"({_first_query(loop, row_max, head)} & -{loop.tiling.block_n})"
        blocks = loops.enter_context(loop.over_tiles(start, stop, head))
        (scores, tanh), d_weights = loop.scores(blocks[0]), tiles.matmul(loop.owned[1], blocks[1])
        weights, d_scores = scores, d_weights  # They take over those registers.
        for i, j, pair in loop.pairs():
            mod, is_masked = loop.score_mod(pair), ops.eq(scores[i][j], MASKED_SCORE)
            unnormalized = tiles.exp(f"{scores[i][j]} - {loop.read(row_max, pair)}")
            weight = body.let(f"{unnormalized} * {loop.read(inv_sum, pair)}", "float32")
            dropped, d_weight = mod.dropout(weight, d_weights[i][j])
            body.assign(weights[i][j], dropped)
            d_score = f"{weight} * ({d_weight} - {loop.read(delta, pair)})"
            body.assign(d_scores[i][j], f"{is_masked} ? {ZERO} : {d_score}")
            for y in d_scores_outputs:
                row, column = loop.m_start + tiles.rows[i], loop.n_start + tiles.columns[j]
                with body.when(loop.below(row, loop.m), loop.below(column, loop.n)):
                    body.store(y, loop.position(y, pair), d_scores[i][j])
            if tanh[i, j]:
                body.assign(d_scores[i][j], mod.cap_gradient(d_scores[i][j], tanh[i, j]))
        # dQ += d_scores @ K, or else dK += d_scores.T @ Q and dV += weights.T @ dO.
        for acc, left, right in zip(accs, (d_scores, weights), blocks):
            tiles.accumulate(acc, left, right, are_small=left is weights)
    factors, bad_rows = (loop.scale, ONE), list(map(loop.non_finite_rows, results, accs))
    for y, acc, factor in zip(results, accs, factors):
        loop.store(y, tiles.rows, acc, [factor] * len(acc))

    def d_score_of(i: Index, pair: Pair) -> Expr:
        weight, tanh = loop.unmasked_weight(pair, loop.read(row_max, pair), loop.read(inv_sum, pair), False)
        mod = loop.score_mod(pair)
        [d_weight] = mod.dropout(loop.dot(d_output, value, pair))
        return mod.cap_gradient(ops.mul(weight, ops.sub(d_weight, loop.read(delta, pair))), tanh)

    def weight_of(i: Index, pair: Pair) -> Expr:
        return loop.dropped_weight(pair, loop.read(row_max, pair), loop.read(inv_sum, pair))

    for y, rows, x, factor, coefficient in zip(results, bad_rows, streamed, factors, (d_score_of, weight_of)):
        loop.recompute(y, rows, x, factor, coefficient)
    head_dims = 2 * key.shape[3] + (1 + is_dkdv) * value.shape[3]
    return loop.launch_config("_dkdv" if is_dkdv else "_dq", head_dims)


def _first_query(loop: TileLoop, row_max: Value, head: Index) -> Expr:
    """Return the first query that may attend to the work-group's keys: on the diagonal, or fully masked."""
    body, first = loop.body, loop.body.mutable(Expr(loop.body.text(loop.m_start), "int32"))
    if loop.may_need_skipped_tiles:
        stop = body.minimum(loop.m_start, loop.n)
        with body.loop(loop.tiles.local_id, stop, loop.n - 1, loop.tiling.workgroup) as step:
            i = body.named(step, loop.n - 1)
            with body.when(f"{loop.read(row_max, [loop.batch, head, i])} <= {MASKED_SCORE}"):
                body.assign(first, body.minimum(first, i))
        loop.reduce_min(first)
    return first
