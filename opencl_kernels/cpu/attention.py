"""Attention for CPUs: one kernel, and one for its gradient. `composites/attention_passes.py` spells them out.

Tile     A work-item takes a split of the tiles of queries that share one head of keys, and for each walks
         the keys a span at a time. Scores lie as (keys, queries) with vectors along the queries, so the
         running softmax never sums across lanes. The other products have their vectors along the depth.
Backward The weights are computed again. A work-item adds to gradients of keys and values that it alone owns,
         so there are several splits, to be summed afterwards, only where the heads are too few for the cores.
Causal   The walk ends at the diagonal, unless a query is fully masked: that takes the mean of all the values.
Masks    A masked pair's weight and gradient are `ABSENT`. Where an operand has a NaN, an infinity or a huge
         value, its product takes a slower loop that leaves those out.
Edges    A block's rows beyond the end repeat the last one. They are never summed over, nor stored.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Dim, Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, factors, is_one
from keras_gpubackend.ir.primitives.attention import LOWEST, MASKED, Pattern, by_role
from keras_gpubackend.skeletons.attention.flash import takes_gradient, wanted_gradients
from keras_gpubackend.skeletons.gemm.common import rounded
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton

from .blocks import ABSENT, ROWS, Block

FEWEST_QUERIES = 4  # With fewer, most lanes are idle.
DEEPEST = 512  # The blocks then take up to 1.1 MB of a thread's stack.
SPAN = 64  # Keys.
BUSY = 0.85  # The share of the cores' time that the work-items should fill.
_FIRST, _MASKED, _ZERO = Index(), literal(MASKED, "float32"), literal(0, "float32")
_NAN = literal(math.nan, "float32")


def _run_forward(build: Lowering, operands: Sequence[Value], pattern: Pattern) -> Sequence[Value] | None:
    queries, depths = nominal(operands[0].shape[1]), [x.shape[3] for x in operands[1:3]]
    width = build.target.profile.vector_width
    if is_dynamic(*depths) or max(depths) > DEEPEST or queries < FEWEST_QUERIES or width < 4:
        return None
    # A tall tile stages the keys less often, and a short one keeps closer to the diagonal and to the end.
    height = 64 if queries >= 512 else min(rounded(queries, max(width, ROWS)), 32)
    return build.many("attention_forward", *operands, pattern=pattern, tiling=height)


def _lower(build: Lowering, *operands: Value, pattern: Pattern) -> Value | None:
    forward = _run_forward(build, operands, pattern)
    return forward[0] if forward else None


def _lower_gradient(
    build: Lowering, *operands: Value, pattern: Pattern, wanted: Sequence[bool]
) -> list[Value] | None:
    query, key, value, factor, *extras, upstream = operands
    forward = takes_gradient(build, operands, wanted) and _run_forward(build, operands[:-1], pattern)
    if not forward:
        return None
    assert forward[0].node
    height = forward[0].node.params["tiling"]
    splits = _splits(query, key, height, build.target.profile.compute_units)
    inputs = query, key, value, factor, upstream, *forward, *extras
    results = list(build.many("attention_gradients", *inputs, pattern=pattern, height=height, splits=splits))
    for side, x in ((1, key), (2, value)):
        results[side] = build.cast(build.reshape(build.sum(results[side], [0]), *x.shape), x.dtype)
    return wanted_gradients(build, operands, wanted, results)


def _splits(query: Value, key: Value, height: int, cores: int) -> int:
    """Return the fewest work-items for each head of keys that keep the cores busy. It may be an argument."""
    heads, tiles = (
        key.shape[0] * key.shape[2],
        query.shape[2] // key.shape[2] * ceil_div(query.shape[1], height),
    )

    def fills(items: int) -> bool:
        return items >= BUSY * rounded(items, cores)

    least = factors(heads)[0]
    if is_one(tiles) or all(
        fills(least * batch) for batch in range(1, cores + 1 if is_dynamic(heads) else 2)
    ):
        return 1
    splits = min(next(n for n in range(1, cores + 1) if fills(int(heads) * n)), int(tiles))
    return Dim.named("splits", splits) if is_dynamic(heads, tiles) else splits


class _Walk:
    """What the two kernels share. `tiles`, `spans`, `lanes` and `keys` are its loops, from the outside in."""

    def __init__(self, body: Body, group: Group, extras: Sequence[Value], height: int, splits: int) -> None:
        assert group.anchor
        self.body, self.height, self.splits, self.pattern = (
            body,
            height,
            splits,
            group.anchor.params["pattern"],
        )
        self.query, self.key, self.value, factor = group.anchor.inputs[:4]
        (batch, queries, heads, _), (keys, groups) = self.query.shape, self.key.shape[1:3]
        self.shape, self.items = (batch, heads, queries, keys), batch * groups * splits
        at = unflatten(body.global_id(self.items), (batch, groups, splits))
        self.batch, self.group, self.split = (
            body.named(i, n - 1) for i, n in zip(at, (batch, groups, splits))
        )
        self.span = SPAN if is_dynamic(keys) else min(SPAN, rounded(keys, ROWS))
        self.skips = self.pattern.is_causal and (is_dynamic(keys) or keys > height)
        self.factor, self.extras = body.value(factor, Index()), extras
        self.biases, self.masks, self.draws = by_role(extras)
        self.has_masks = bool(self.masks) or self.pattern.is_banded
        self.scores = Block.of(body, "scores", self.span, height)
        self.queries, self.keys, self.values = (
            self.lines(name, rows, x)
            for name, rows, x in (
                ("q", height, self.query),
                ("k", self.span, self.key),
                ("v", self.span, self.value),
            )
        )
        self.turned = Block.of(body, "turned", self.queries.pitch, height)
        self.staged: dict[Value, Block] = {}  # The extras that differ between queries.

    def lines(self, name: str, rows: int, x: Value) -> Block:
        return Block.of(self.body, name, rows, x.shape[3])

    def place(self, x: Value, key: Index = _FIRST, row: Index = _FIRST) -> Index:
        """Return a position in `x`, which broadcasts against the scores or their first three axes."""
        at = zip((self.batch, self.head, row, key), x.shape, self.shape)
        return flatten([i if n == whole else Index() for i, n, whole in at], x.shape)

    def _varies(self, x: Value, axis: int) -> bool:
        return x.shape[axis] == self.shape[axis] and not is_one(x.shape[axis])

    def rows(self, x: Value, of_keys: bool, padded: bool = False) -> Iterator[tuple[Index, Index]]:
        """Loop over the tile's queries or the span's keys. Yields each number there, and its place in `x`."""
        head, (start, count) = (self.group, self.across) if of_keys else (self.head, self.down)
        unit = ROWS if of_keys else self.scores.register_tile[1] * self.scores.width
        for i, row in self._each(start, count, x.shape[-3], max(unit, ROWS) if padded else 1):
            yield i, flatten([self.batch, row, head, Index()], x.shape[-4:])

    def _each(self, start: Index, count: Expr, extent: int, unit: int = 1) -> Iterator[tuple[Index, Index]]:
        body = self.body
        stop = count if unit == 1 else f"({count} + {unit - 1}) / {unit} * {unit}"
        with body.loop(0, stop, max(self.height, self.span)) as i:
            text = body.text(start + i)
            yield i, body.named(text if unit == 1 else f"min({text}, {body.text(extent - 1)})", extent - 1)

    def each_query(self, padded: bool = False) -> Iterator[tuple[Index, Index]]:
        """Loop over the tile's queries, or if `padded` all its lanes. Yields the number and the query."""
        return self._each(*self.down, self.shape[2], self.height if padded else 1)

    def stage(self, block: Block, x: Value, of_keys: bool) -> None:
        for i, line in self.rows(x, of_keys, padded=True):
            if block.pitch > x.shape[3]:
                block.set(i, Index.lanes(block.width) + (block.pitch - block.width), _ZERO)
            for d in block.columns(x.shape[3]):
                block.set(i, d, self.body.value(x, line + d))

    def for_each_query(self, x: Value) -> Block:
        block = Block.of(self.body, "each", 1, self.height, x.dtype)
        for i, row in self.each_query(padded=True):
            block.set(_FIRST, i, self.body.value(x, self.place(x, row=row)))
        return block

    def has_outliers(self, x: Value, head: Index, start: object, stop: object) -> Expr | None:
        """Return whether these rows of one head of `x` are not finite, or so large that a sum may overflow.

        Without masks that makes no difference, and the result is None.
        """
        if not self.has_masks:
            return None
        body, width = self.body, math.gcd(x.shape[3], self.body.target.profile.vector_width)
        total = body.snapshot(literal(0, "float32", width))
        with (
            body.loop(start, stop, x.shape[1] - 1) as row,
            body.loop(0, x.shape[3], x.shape[3] - width, width) as d,
        ):
            one = body.value(x, flatten([self.batch, row, head, d + Index.lanes(width)], x.shape))
            body.line(f"{total} += {one} * {one};")
        return body.snapshot(Expr(f"!({_across(body, total)} < {literal(math.inf, 'float32')})", "bool"))

    @contextlib.contextmanager
    def tiles(self) -> Iterator[None]:
        body, height, (_, heads, queries, _) = self.body, self.height, self.shape
        repeats, tiles, name = heads // self.key.shape[2], ceil_div(queries, height), body.name("i")
        first, stop, step = map(body.text, (self.split, repeats * tiles, self.splits))
        with body.block(f"for (int {name} = {first}; {name} < {stop}; {name} += {step})"):
            tile, repeat = divmod(Index.variable(name, repeats * tiles - 1), repeats)
            self.head = body.named(self.group * repeats + repeat, heads - 1)
            top = body.named(tile * height, (tiles - 1) * height, height)
            self.down = top, body.let(f"min({height}, {body.text(queries)} - {body.text(top)})")
            self.stage(self.queries, self.query, of_keys=False)
            self.turned.transpose(self.queries, self.padded_queries, self.query.shape[3])
            for x in self.extras:
                if self._varies(x, 2) and not self._varies(x, 3):
                    self.staged[x] = self.for_each_query(x)
            yield

    @property
    def padded_queries(self) -> str:
        unit = self.scores.register_tile[1] * self.scores.width
        return f"({self.down[1]} + {unit - 1}) / {unit} * {unit}"

    def diagonal(self, may_stop: object) -> Expr:
        """Return a variable with the end of the walk."""
        keys, edge = self.body.text(self.shape[3]), self.body.text(self.down[0] + self.height)
        return self.body.snapshot(
            Expr(f"{may_stop} ? min({edge}, {keys}) : {keys}" if self.skips else keys, "int32")
        )

    def sees(self, peak: Expr) -> str:
        """Return whether a query with this `peak` gives no weight to what is masked."""
        return f"{peak} {'>=' if self.pattern.zeroes else '>'} {_MASKED}"

    def absent_score(self, sees: str, width: int) -> Expr:
        """Return the score whose weight is `ABSENT`: none, for a query that takes the mean of the values."""
        if self.pattern.zeroes:
            return _MASKED
        return _apply(self.body, "select", Expr(f"({sees})", "bool", width), _MASKED, _NAN)

    def marked(self, x: Expr, score: Expr, absent: Expr, otherwise: Expr = ABSENT) -> Expr:
        is_absent = self.body.let(f"{score} == {absent}", "bool", score.width)
        return _apply(self.body, "select", is_absent, otherwise, x)

    @contextlib.contextmanager
    def spans(self, stop: Expr) -> Iterator[None]:
        """Walk the keys, with their products with the queries in `scores`. The body may put `stop` off."""
        body, name, count = self.body, self.body.name("i"), Expr(self.body.name(), "int32")
        with body.block(f"for (int {name} = 0, {count}; {name} < {stop}; {name} += {count})"):
            body.line(f"{count} = min({self.span}, {stop} - {name});")
            self.across = Index.variable(name, self.shape[3] - 1, ROWS), count
            self.stage(self.keys, self.key, of_keys=True)
            self.stage(self.values, self.value, of_keys=True)
            self.scores.multiply(self.keys, self.turned, (count, self.key.shape[3], self.down[1]))
            for x in self.extras:
                if self._varies(x, 2) and self._varies(x, 3):
                    self.staged[x] = Block.of(body, "extra", rounded(self.span, 16), self.height, x.dtype)
                    by_query = Block.of(body, "extra", self.height, self.span, x.dtype)
                    for i, row in self.each_query(padded=True):
                        for j, key in self.along_keys(by_query):
                            by_query.set(i, j, body.value(x, self.place(x, key, row)))
                    self.staged[x].transpose(by_query, self.height, count)
            yield

    def along_keys(self, block: Block) -> Iterator[tuple[Index, Index]]:
        """Loop over the span in vectors. Yields the place in it, and the keys."""
        first, count = self.across
        for key in self.body.sweep(
            first, f"({self.body.text(first)} + {count})", self.shape[3], min(block.width, ROWS)
        ):
            yield key - first, key

    @contextlib.contextmanager
    def lanes(self) -> Iterator[Index]:
        width = self.scores.width
        with self.body.loop(0, self.down[1], self.height - width, width) as j:
            yield j + Index.lanes(width)

    def each_key(self) -> Iterator[tuple[Index, Index]]:
        return self._each(*self.across, self.shape[3])

    def _extra(self, x: Value, i: Index, key: Index, j: Index) -> Expr:
        if x in self.staged:
            return self.staged[x].get(i if self._varies(x, 3) else _FIRST, j)
        return self.body.value(x, self.place(x, key))

    def score(self, i: Index, key: Index, j: Index) -> tuple[Expr, Expr | None]:
        """Return a vector of finished scores, and if they are capped, their tanh."""
        body, pattern, squashed = self.body, self.pattern, None
        apply = functools.partial(_apply, body)
        score = apply("mul", self.scores.get(i, j), self.factor)
        if pattern.cap is not None:
            squashed = apply("tanh", apply("mul", score, literal(1 / pattern.cap, "float32")))
            score = apply("mul", squashed, literal(pattern.cap, "float32"))
        for bias in self.biases:
            score = apply("add", score, self._extra(bias, i, key, j))
        tests = [self._extra(mask, i, key, j).text for mask in self.masks]
        if pattern.is_causal or pattern.window is not None:
            distance = body.integer(self.down[0] + j - key)
            tests += [f"({distance} >= 0)"] * pattern.is_causal
            if pattern.window is not None:
                tests.append(f"({distance} < {pattern.window}) & ({distance} > {-pattern.window})")
        for test in tests:
            score = apply("select", Expr(test, "bool", j.width), score, _MASKED)
        return score, squashed

    def dropped(self, i: Index, key: Index, j: Index, *values: Expr) -> Sequence[Expr]:
        if not self.draws:
            return values
        body, (high, low, first) = self.body, (self._extra(x, i, key, j) for x in self.draws)
        counter = body.let(f"{first} + (uint){body.text(key)}", "uint32", first.width)
        bits = elementwise.emit(body, "threefry", "uint32", high, low, counter)
        is_kept = body.let(f"{bits} <= {self.pattern.highest_kept}u", "bool", bits.width)
        scale = literal(1 / self.pattern.keep, "float32")
        return [_apply(body, "select", is_kept, _apply(body, "mul", x, scale), _ZERO) for x in values]

    def launch_config(self, name: str, depths: int) -> LaunchConfig:
        """`depths` is the sum of those of the kernel's products."""
        return LaunchConfig(
            name, self.items, math.prod(map(int, self.shape)) * depths * (1 if self.skips else 2)
        )


def _apply(body: Body, op: str, *operands: Expr) -> Expr:
    return elementwise.emit(body, op, "float32", *operands)


def _across(body: Body, x: Expr) -> Expr:
    """Return the sum of the lanes."""
    while x.width > 1:
        x = body.snapshot(Expr(f"{x}.lo + {x}.hi", x.dtype, x.width // 2))
    return x


def _forward(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (query, key, value, _, *extras), (result, *statistics) = group.anchor.inputs, group.anchor.outputs
    height, apply = group.anchor.params["tiling"], functools.partial(_apply, body)
    walk = _Walk(body, group, extras, height, _splits(query, key, height, body.target.profile.compute_units))
    scores, sums, keys = walk.scores, walk.lines("sums", height, value), body.text(key.shape[1])
    peaks, totals, fades = (Block.of(body, name, 1, height) for name in ("peaks", "totals", "fades"))
    is_careful = walk.has_outliers(value, walk.group, 0, keys)
    with walk.tiles():
        for block, start in ((peaks, LOWEST), (totals, 0), (fades, 0), (sums, 0)):
            block.fill(start)
        with walk.spans(stop := walk.diagonal(1)):
            with walk.lanes() as j:
                peak, total = peaks.get(_FIRST, j), body.snapshot(literal(0, "float32", j.width))
                high = body.snapshot(peak)
                for i, at in walk.each_key():
                    scores.set(i, j, score := walk.score(i, at, j)[0])
                    body.line(f"{high} = {score} > {high} ? {score} : {high};")
                absent = walk.absent_score(walk.sees(high), j.width)
                for i, at in walk.each_key():
                    power = apply("exp", apply("sub", score := scores.get(i, j), high))
                    body.line(f"{total} += {power};")
                    [weight] = walk.dropped(i, at, j, power)
                    scores.set(i, j, walk.marked(weight, score, absent) if walk.has_masks else weight)
                fade = apply("exp", apply("sub", peak, high))
                fades.set(_FIRST, j, walk.marked(fade, peak, absent))
                totals.set(_FIRST, j, apply("add", apply("mul", totals.get(_FIRST, j), fade), total))
                peaks.set(_FIRST, j, high)
            sizes = walk.down[1], walk.across[1], sums.pitch
            sums.multiply(scores, walk.values, sizes, True, fades, is_careful)
            if walk.skips:
                with body.block(f"if ({body.text(walk.across[0])} + {walk.across[1]} == {stop})"):
                    for i, _ in walk.each_query():
                        body.line(f"if (!({walk.sees(peaks.get(_FIRST, i))})) {stop} = {keys};")
        for i, row in walk.each_query():
            peak = peaks.get(_FIRST, i)
            one = f"({peak} == {_MASKED} ? 0.0f : 1.0f)" if walk.pattern.zeroes else "1.0f"
            share = body.let(f"{one} / {totals.get(_FIRST, i)}", "float32")
            for y, x in zip(statistics, (peak, share)):
                if y in group.outputs:
                    body.store(y, walk.place(y, row=row), x)
            for d in sums.columns(value.shape[3]) if result in group.outputs else ():
                position = flatten([walk.batch, row, walk.head, d], result.shape)
                body.store(result, position, apply("mul", sums.get(i, d), share))
    return walk.launch_config("attention", key.shape[3] + value.shape[3])


def _backward(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    query, key, value, _, upstream, result, peak, share, *extras = group.anchor.inputs
    of_query, of_key, of_value, *of_scores = group.anchor.outputs
    of_scores = [y for y in of_scores if y in group.outputs]
    height, apply = group.anchor.params["height"], functools.partial(_apply, body)
    walk = _Walk(body, group, extras, height, group.anchor.params["splits"])
    walk.skips &= not of_scores
    weights, slopes = walk.scores, Block.of(body, "slopes", walk.span, height)
    sums, upstreams = walk.lines("sums", height, query), walk.lines("upstream", height, upstream)
    turned, means = Block.of(body, "turned", upstreams.pitch, height), Block.of(body, "means", 1, height)
    uncapped = Block.of(body, "uncapped", rounded(walk.span, 16), height) if of_scores else None
    # Once used, the blocks of keys and of values take their own gradients.
    sides = [
        (of_key, walk.keys, slopes, walk.queries, query),
        (of_value, walk.values, weights, upstreams, upstream),
    ]
    sides = [side for side in sides if side[0] in group.outputs]

    def owned(y: Value, row: Index, d: Index) -> Index:
        return flatten([walk.split, walk.batch, row, walk.group, d], y.shape)

    with body.loop(0, key.shape[1], key.shape[1] - 1) as row:
        for y, block, *_ in sides:
            for d in block.columns(y.shape[4]):
                body.store(y, owned(y, row, d), _ZERO)
    has_outlying_keys = walk.has_outliers(key, walk.group, 0, key.shape[1])
    with walk.tiles():
        top, count = walk.down
        walk.stage(upstreams, upstream, of_keys=False)
        turned.transpose(upstreams, walk.padded_queries, value.shape[3])
        peaks, shares = map(walk.for_each_query, (peak, share))
        means.fill(0)
        for i, line in walk.rows(result, of_keys=False):
            means.set(_FIRST, i, _mean(upstreams, i, result, line))
        end, may_stop = f"{body.text(top)} + {count}", body.snapshot(literal(1, "bool"))
        outlying = {x: walk.has_outliers(x, walk.head, top, end) for *_, x in sides}
        for i, _ in walk.each_query() if walk.skips else ():
            body.line(f"{may_stop} &= {walk.sees(peaks.get(_FIRST, i))};")
        sums.fill(0)
        with walk.spans(walk.diagonal(may_stop)):
            keys = walk.across[1]
            slopes.multiply(walk.values, turned, (keys, value.shape[3], count))
            with walk.lanes() as j:
                high, part, mean = (block.get(_FIRST, j) for block in (peaks, shares, means))
                # The running maximum passes over a score that is NaN, but the sum does not.
                absent = walk.absent_score(f"({walk.sees(high)}) | ({part} != {part})", j.width)
                for i, at in walk.each_key():
                    score, squashed = walk.score(i, at, j)
                    whole = apply("mul", apply("exp", apply("sub", score, high)), part)
                    weight, slope = walk.dropped(i, at, j, whole, slopes.get(i, j))
                    slope = apply("mul", whole, apply("sub", slope, mean))
                    if uncapped:
                        uncapped.set(i, j, walk.marked(slope, score, _MASKED, _ZERO))
                    if squashed:
                        slope = body.let(f"{slope} * (1.0f - {squashed} * {squashed})", "float32", j.width)
                    weights.set(i, j, walk.marked(weight, score, absent) if walk.has_masks else weight)
                    slopes.set(i, j, walk.marked(slope, score, _MASKED))
            if uncapped:
                by_query = Block.of(body, "by_query", height, walk.span)
                by_query.transpose(uncapped, keys, count)
                for i, row in walk.each_query():
                    for j, at in walk.along_keys(by_query):
                        body.store(of_scores[0], walk.place(of_scores[0], at, row), by_query.get(i, j))
            if of_query in group.outputs:
                sums.multiply(slopes, walk.keys, (count, keys, sums.pitch), True, True, has_outlying_keys)
            for y, block, left, right, operand in sides:
                block.multiply(left, right, (keys, count, block.pitch), is_careful=outlying[operand])
                for i, row in walk.each_key():
                    for d in block.columns(y.shape[4]):
                        x = apply("mul", block.get(i, d), walk.factor) if y is of_key else block.get(i, d)
                        body.store(y, owned(y, row, d), apply("add", body.load(y, owned(y, row, d)), x))
        for i, line in walk.rows(of_query, of_keys=False) if of_query in group.outputs else ():
            for d in sums.columns(query.shape[3]):
                body.store(of_query, line + d, apply("mul", sums.get(i, d), walk.factor))
    return walk.launch_config("attention_gradients", 3 * key.shape[3] + 2 * value.shape[3])


def _mean(upstreams: Block, i: Index, result: Value, line: Index) -> Expr:
    """Return a query's upstream times its result, summed; NaN if the upstream is not finite."""
    body, width = upstreams.body, math.gcd(result.shape[3], upstreams.width)
    total = body.snapshot(literal(0, "float32", width))
    with body.loop(0, result.shape[3], result.shape[3] - width, width) as d:
        x, y = upstreams.get(i, d + Index.lanes(width)), body.value(result, line + d + Index.lanes(width))
        body.line(f"{total} += {x} * {y} + ({x} - {x});")
    return _across(body, total)


SKELETONS = {
    "attention": Skeleton(_forward, _lower),
    "attention_gradient": Skeleton(_backward, _lower_gradient),
    "attention_forward": Skeleton(_forward),
    "attention_gradients": Skeleton(_backward),
}
