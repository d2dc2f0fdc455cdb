"""Attention in one kernel, and its gradient in two, for GPUs with real local memory, in either dialect.

Forward  A group owns a tile of one head's queries and walks the keys. It keeps each query's running maximum
         and sum, so no score reaches memory. `composites/attention_passes.py` says what each kernel computes.
Backward Both kernels compute the weights again. One owns queries and the other keys, so every sum has one
         owner and none is atomic. Only the gradient of a bias passes through a matrix of scores.
Causal   Tiles beyond the diagonal are skipped, unless a query is *blind*: with no key to attend to, it takes
         the mean of all the values.
Masks    A masked pair's weight is zero, which times a NaN is NaN. So after the walk, a work-item sums again,
         pair by pair, any of its rows that is not finite. The walk itself pays nothing for that.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Shape, Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import ceil_div, divides, is_one
from keras_gpubackend.ir.primitives.attention import LOWEST, MASKED, Pattern, by_role
from keras_gpubackend.skeletons.attention.fma_products import QUAD, ZERO, Grid, Lines, Tiling
from keras_gpubackend.skeletons.attention.single_query import MOST_KEYS, WORKGROUP, RowTiling
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton
from keras_gpubackend.target.profile import DeviceProfile

# Kinds of tilings, the best first, each with the registers in which a work-item may keep sums.
Candidates = list[tuple[Sequence[Tiling], int]]
Tilings = Callable[[DeviceProfile, str], Candidates]
FEWEST_QUERIES = 8  # With fewer a tile is mostly empty, and the scores are no larger than the keys.
SCORE_BYTES = 2**28  # The gradient of a bias may take this much, or else as much as a bias for each example.
_MASKED, _ONE = literal(MASKED, "float32"), literal(1, "float32")


def skeletons(tilings: Tilings) -> dict[str, Skeleton]:
    """Return the rows for a target's table."""
    return {
        "attention": Skeleton(_forward, functools.partial(_lower, tilings)),
        "attention_gradient": Skeleton(_backward, functools.partial(_lower_gradient, tilings)),
        "attention_forward": Skeleton(_forward),
        "attention_backward": Skeleton(_backward),
    }


def _choose(
    tilings: Tilings, build: Lowering, x: Value, own: list[int], other: list[int], sums: list[int]
) -> Any:
    """Return the largest tiling that the lines of `x` fill, and the device too. The lists hold depths."""
    profile, (batch, length, heads) = build.target.profile, map(nominal, x.shape[:3])
    for candidates, registers in tilings(profile, x.dtype):
        if fitting := [
            t
            for t in candidates
            if t.workgroup <= profile.max_group
            and t.local_bytes(own, other) + 4 * t.workgroup <= t.room(profile)
            and t.rows * (sum(map(t.share, sums)) + len(own) * t.columns) <= registers
        ]:
            filled = (
                t
                for t in fitting
                if t.height < 2 * length
                and batch * heads * ceil_div(length, t.height) >= profile.compute_units
            )
            return next(filled, min(fitting, key=lambda t: t.height))
    return None


def _run_forward(tilings: Tilings, build: Lowering, operands: Sequence[Value], pattern: Pattern) -> Any:
    query, depths = operands[0], [x.shape[3] for x in operands[1:3]]
    if is_dynamic(*depths) or nominal(query.shape[1]) < FEWEST_QUERIES:
        return None
    tiling = _choose(tilings, build, query, depths[:1], depths, depths[1:])
    return tiling and build.many("attention_forward", *operands, pattern=pattern, tiling=tiling)


def _lower(tilings: Tilings, build: Lowering, *operands: Value, pattern: Pattern) -> Value | None:
    query, key, value = operands[:3]
    fits = all(not is_dynamic(n) and n % QUAD == 0 and n <= 256 for n in (key.shape[3], value.shape[3]))
    if (
        fits
        and is_one(query.shape[1])
        and nominal(key.shape[1]) <= MOST_KEYS
        and build.target.group >= WORKGROUP
    ):
        return build.many("attention_forward", *operands, pattern=pattern, tiling=RowTiling())[0]
    forward = _run_forward(tilings, build, operands, pattern)
    return forward and forward[0]


def _lower_gradient(
    tilings: Tilings, build: Lowering, *operands: Value, pattern: Pattern, wanted: Sequence[bool]
) -> list[Value] | None:
    """The builder merges equal nodes, so the forward kernel runs again only if it ran in another graph."""
    query, key, value, factor, *extras, upstream = operands
    depths = [key.shape[3], value.shape[3]]
    if not takes_gradient(build, operands, wanted):
        return None
    if not (forward := _run_forward(tilings, build, operands[:-1], pattern)):
        return None
    sides = [
        _choose(tilings, build, x, depths, depths, sums) for x, sums in ((query, depths[:1]), (key, depths))
    ]
    if None in sides:
        return None
    terms = build("mul", build.widened(upstream), build.widened(forward[0]))
    mean = build.sum(build.transpose(terms, 0, 2, 1, 3), [3])
    inputs = query, key, value, factor, upstream, *forward[1:], mean, *extras
    (of_query, *of_scores), of_keys = (
        build.many("attention_backward", *inputs, pattern=pattern, tiling=tiling, for_keys=for_keys)
        for tiling, for_keys in zip(sides, (False, True))
    )
    return wanted_gradients(build, operands, wanted, [of_query, *of_keys, *of_scores])


def takes_gradient(build: Lowering, operands: Sequence[Value], wanted: Sequence[bool]) -> bool:
    """Say whether kernels can give what is `wanted`: not the factor's, nor a bias's of large scores."""
    whole, biases = _shape_of_scores(*operands[:2]), list(itertools.compress(operands[4:], wanted[4:]))
    room = min(
        max([SCORE_BYTES, *(whole[0] * x.nbytes for x in biases)]), build.target.profile.max_buffer_bytes
    )
    return not (wanted[3] or (biases and 4 * math.prod(whole) > room))


def wanted_gradients(
    build: Lowering, operands: Sequence[Value], wanted: Sequence[bool], results: Sequence[Value]
) -> list[Value]:
    """The `results` are the gradients of the queries, keys and values and, given a bias, of the scores."""
    gradients = list(itertools.compress(results[:3], wanted))
    for bias, x in zip(itertools.compress(operands[4:], wanted[4:]), results[3:]):
        shared = [axis for axis, n in enumerate(bias.shape) if n == 1]
        gradients.append(build.reshape(build.sum(x, shared), *bias.shape))
    return gradients


def _shape_of_scores(query: Value, key: Value) -> Shape:
    return query.shape[0], query.shape[2], query.shape[1], key.shape[1]


class _Walk:
    """What the three kernels share. A tile's rows are the group's own side, and its columns the other."""

    def __init__(self, body: Body, group: Group, own: Sequence[Value], extras: Sequence[Value]) -> None:
        assert group.anchor
        self.body, self.group, params = body, group, group.anchor.params
        self.pattern, self.tiling, self.for_keys = params["pattern"], params["tiling"], params.get("for_keys")
        self.query, self.key, _, factor = group.anchor.inputs[:4]
        self.shape = _shape_of_scores(self.query, self.key)
        self.biases, self.masks, self.draws = by_role(extras)
        self.may_be_blind = bool(self.pattern.is_causal and not self.pattern.zeroes) and bool(
            self.biases or self.masks or self.pattern.window is not None
        )
        (batch, self.length, heads, _), height = own[0].shape, self.tiling.height
        self.extent = (self.query if self.for_keys else self.key).shape[1]  # Of the other side.
        self.repeats, count = self.query.shape[2] // self.key.shape[2], ceil_div(self.length, height)
        self.items = batch * heads * count * self.tiling.workgroup
        at = unflatten(body.global_id(self.items) // self.tiling.workgroup, (batch, heads, count))
        self.batch, self.head = body.named(at[0], batch - 1), body.named(at[1], heads - 1)
        tile = at[2] if self.for_keys else at[2] * -1 + (count - 1)  # The longest walks start first.
        self.top = body.named(tile * height, (count - 1) * height, height)
        self.own = [Lines(x, self.batch, self.head, self.top) for x in own]
        self.tiles, self.factor = self.tiling.tiles(body, self.own), body.value(factor, Index())
        self.rows = [self._clamped(self.top + row, self.length, height) for row in self.tiles.rows]

    def _clamped(self, i: Index, extent: int, tile: int) -> Index:
        text = self.body.text(i)
        last = text if divides(tile, extent) else f"min({text}, {self.body.text(extent - 1)})"
        return self.body.named(last, extent - 1)

    def diagonal(self) -> Expr:
        """Return a variable with the end of the keys that the group's queries may see."""
        end = self.body.text(self.extent)
        if self.pattern.is_causal:
            end = f"min({self.body.text(self.top + self.tiling.height)}, {end})"
        return self.body.snapshot(Expr(end, "int32"))

    def least(self, x: Expr) -> None:
        """Replace the variable `x` by its minimum over the group."""
        body, workgroup = self.body, self.tiling.workgroup
        votes = body.local_array("int", workgroup)
        body.barrier()
        body.write(votes, self.tiles.member, x)
        body.barrier()
        with body.loop(0, workgroup, workgroup - 1) as i:
            body.line(f"{x} = min({x}, {body.read(votes, i)});")

    @contextlib.contextmanager
    def tile(self, start: object, stop: object, head: Index) -> Iterator[list[Lines]]:
        """Walk the other side for one `head` of the queries, from a multiple of the span. Gives its lines."""
        assert self.group.anchor
        body, span, inputs = self.body, self.tiling.span, self.group.anchor.inputs
        sides, theirs = ((0, 4), head) if self.for_keys else ((1, 2), head // self.repeats)
        last = (ceil_div(self.extent, span) - 1) * span

        def lines_at(first: Index) -> list[Lines]:
            return [Lines(inputs[side], self.batch, theirs, first) for side in sides]

        self.tiles.begin(lines_at, start, stop)
        with body.loop(start, stop, last, span) as self.first:
            self.query_head, others = head, lines_at(self.first)
            self.tiles.advance(others)
            yield others

    def cells(self) -> Iterator[tuple[int, int, list[Index]]]:
        """Yield each place in the grid, with its (batch, head, query, key)."""
        for j, offset in enumerate(self.tiles.columns):
            column = self._clamped(self.first + offset, self.extent, self.tiling.span)
            for i, row in enumerate(self.rows):
                yield (
                    i,
                    j,
                    [self.batch, self.query_head, *((column, row) if self.for_keys else (row, column))],
                )

    def at(self, x: Value, place: Sequence[Index]) -> Expr:
        """Return `x`, which broadcasts against the scores, or against their first three axes."""
        own = [i if n == whole else Index() for i, n, whole in zip(place, x.shape, self.shape)]
        return self.body.value(x, flatten(own, x.shape))

    def _adjust(self, score: Expr, place: Sequence[Index]) -> Expr | None:
        """Scale, cap and bias the variable `score`. If it is capped, return its tanh."""
        # Products are rounded, so that all three kernels come to the same score, however large it is.
        body, cap, times, squashed = self.body, self.pattern.cap, self.body.dialect.multiply.format, None
        body.line(f"{score} = {times(score, self.factor)};")
        if cap is not None:
            scaled = body.snapshot(Expr(times(score, literal(1 / cap, "float32")), "float32"))
            squashed = body.call("tanh", "float32", scaled)
            body.line(f"{score} = {times(squashed, literal(cap, 'float32'))};")
        for bias in self.biases:
            body.line(f"{score} += {self.at(bias, place)};")
        return squashed

    def _tests(self, place: Sequence[Index]) -> list[str]:
        """Return the conditions, but for the causal one, under which a pair is not masked."""
        tests, window = [self.at(mask, place).text for mask in self.masks], self.pattern.window
        if window is not None:
            distance = self.body.text(place[2] - place[3])
            tests += [f"{distance} < {window}", f"{distance} > {-window}"]
        return tests

    def scores(self, other: Lines) -> tuple[Grid, dict[tuple[int, int], Expr | None]]:
        """Return the tile's scores, and where they are capped, their tanh."""
        body, pattern, span, squashed = self.body, self.pattern, self.tiling.span, {}
        scores = self.tiles.product(self.own[0], other)
        for i, j, place in self.cells():
            squashed[i, j] = self._adjust(score := scores[i][j], place)
            if tests := self._tests(place):
                body.line(f"{score} = {' && '.join(tests)} ? {score} : {_MASKED};")
        if pattern.is_causal:
            last_key, query = (
                (self.top + self.tiling.height, self.first)
                if self.for_keys
                else (self.first + span, self.top)
            )
            with body.block(f"if ({body.text(last_key - 1)} > {body.text(query)})"):
                for i, j, place in self.cells():
                    body.line(
                        f"if ({body.text(place[3])} > {body.text(place[2])}) {scores[i][j]} = {_MASKED};"
                    )
        if not divides(span, self.extent):
            with body.block(f"if ({body.text(self.first + span)} > {body.text(self.extent)})"):
                for j, column in enumerate(self.tiles.columns):
                    none = " ".join(f"{line[j]} = {literal(-math.inf, 'float32')};" for line in scores)
                    body.line(
                        f"if ({body.text(self.first + column)} >= {body.text(self.extent)}) {{ {none} }}"
                    )
        return scores, squashed

    def drop(self, place: Sequence[Index], *variables: Expr) -> None:
        if self.draws:
            body, (high, low, first) = self.body, (self.at(x, place) for x in self.draws)
            counter = body.let(f"{first} + (uint){body.text(place[3])}", "uint32")
            bits = elementwise.emit(body, "threefry", "uint32", high, low, counter)
            scale = literal(1 / self.pattern.keep, "float32")
            for x in variables:
                body.line(f"{x} = {bits} <= {self.pattern.highest_kept}u ? {x} * {scale} : {ZERO};")

    def store(self, y: Value, rows: Sequence[Index], sums: Grid, factors: Sequence[Expr]) -> None:
        body, lines = self.body, Lines(y, self.batch, self.head, self.top)
        width = math.gcd(self.tiling.width(lines.depth), lines.depth)
        for row, line, factor in zip(rows, sums, factors if y in self.group.outputs else ()):
            for j, d in enumerate(self.tiles.depths(lines.depth)):
                if j % width == 0 and d.constant < lines.depth:
                    with self.tiles.inside(lines, row, d, width) as position:
                        lanes = [body.let(f"{total} * {factor}", y.dtype) for total in line[j : j + width]]
                        body.store(y, position, body.packed(lanes) if width > 1 else lanes[0])

    def suspect_rows(self, y: Value, sums: Grid) -> Expr | None:
        """Return a bit for each row of `sums` that is not finite, if a masked pair may be the cause."""
        if y not in self.group.outputs or not (self.masks or self.pattern.is_banded):
            return None
        totals = [self.body.snapshot(Expr(" + ".join(map(str, line)), "float32")) for line in sums]
        bits = (f"({x} - {x} == {ZERO} ? 0 : {1 << i})" for i, x in enumerate(totals))
        return self.body.snapshot(Expr(" | ".join(bits), "int32"))

    def repair(
        self, y: Value, suspects: Expr, x: Value, factor: Expr, weigh: Callable[[Index, list[Index]], Expr]
    ) -> None:
        """Store again the `suspects` among the rows of `y`, each as a sum of the other side's lines in `x`.

        `weigh` takes the number of the work-item's row and a pair's place. It may `continue` with the next.
        """
        body, rows, repeats = self.body, self.tiles.rows, self.repeats if self.for_keys else 1
        with body.block(f"if ({suspects})"), self._rolled(len(rows)) as i:
            row = rows[0] + i * (rows[1] - rows[0]).constant if len(rows) > 1 else rows[0]
            own = body.text(self.top + row)
            body.line(
                f"if (!({suspects} >> {body.text(i)} & 1) || {own} >= {body.text(self.length)}) continue;"
            )
            at, totals = (
                body.named(own, self.length - 1),
                [body.snapshot(ZERO) for _ in self.tiles.depths(x.shape[3])],
            )
            with self._rolled(repeats * self.extent) as step:
                repeat, other = (Index(), step) if is_one(repeats) else divmod(step, self.extent)
                head = self.head * repeats + repeat
                weight = weigh(i, [self.batch, head, *((other, at) if self.for_keys else (at, other))])
                lines = Lines(x, self.batch, head if self.for_keys else head // self.repeats, other)
                is_over = body.snapshot(literal(1, "bool"))  # Once every sum is NaN.
                for total, d in zip(totals, self.tiles.depths(lines.depth)):
                    if d.constant < lines.depth:
                        with self.tiles.inside(lines, Index(), d) as position:
                            body.line(f"{total} += {weight} * {body.value(x, position)};")
                            body.line(f"{is_over} &= {total} != {total};")
                body.line(f"if ({is_over}) break;")
            self.store(y, [row], [totals], [factor])

    def _rolled(self, count: int) -> contextlib.AbstractContextManager[Index]:
        self.body.line("#pragma nounroll")
        return self.body.loop(0, count, count - 1)

    def dot(self, of_queries: Value, of_keys: Value, place: Sequence[Index]) -> Expr:
        """Return a variable with the dot product of one pair's lines."""
        body, (batch, head, query, key), total = self.body, place, self.body.snapshot(ZERO)
        with self._rolled(of_keys.shape[3]) as d:
            left = body.value(of_queries, flatten([batch, query, head, d], of_queries.shape))
            right = body.value(of_keys, flatten([batch, key, head // self.repeats, d], of_keys.shape))
            body.line(f"{total} += {left} * {right};")
        return total

    def weight(self, place: Sequence[Index], peak: Expr, share: Expr, averages: bool) -> list[Expr]:
        """Return variables with one pair's weight and its score's tanh, or `continue` if it is masked.

        If it `averages`, a fully masked query has a weight for every key.
        """
        body, score, squashed = self.body, self.body.snapshot(_MASKED), self.body.snapshot(ZERO)
        causal = [f"{body.text(place[3])} <= {body.text(place[2])}"] * self.pattern.is_causal
        with body.block(f"if ({' && '.join(causal + self._tests(place))})"):
            tanh = self._adjust(product := self.dot(self.query, self.key, place), place)
            body.line(f"{score} = {product}; {squashed} = {tanh or ZERO};")
        # The running maximum passes over a score that is NaN, but the sum does not.
        sees = f" && ({peak} > {_MASKED} || {share} != {share})" * (averages and not self.pattern.zeroes)
        body.line(f"if ({score} == {_MASKED}{sees}) continue;")
        return [body.snapshot(Expr(f"{self.tiles.exp(f'{score} - {peak}')} * {share}", "float32")), squashed]

    def launch_config(self, name: str, depths: int) -> LaunchConfig:
        """`depths` is the sum of those of the kernel's products."""
        work = math.prod(map(int, self.shape)) * depths * (1 if self.pattern.is_causal else 2)
        return LaunchConfig(f"{self.tiles.kind}{name}", self.items, work, self.tiling.workgroup)


def _forward(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    (query, key, value, _, *extras), (result, *statistics) = group.anchor.inputs, group.anchor.outputs
    walk = _Walk(body, group, [query], extras)
    tiles, span = walk.tiles, walk.tiling.span
    sums = tiles.zeros(walk.tiling.share(value.shape[3]))
    peaks, totals = ([body.snapshot(literal(x, "float32")) for _ in sums] for x in (LOWEST, 0))
    start, stop = body.snapshot(literal(0, "int32")), walk.diagonal()
    with body.loop(0, 2, 1) if walk.may_be_blind else contextlib.nullcontext():
        with walk.tile(start, stop, walk.head) as (keys, values):
            scores, _ = walk.scores(keys)
            highs = [body.snapshot(peak) for peak in peaks]
            for high, line in zip(highs, scores):
                body.line(" ".join(f"{high} = fmax({high}, {score});" for score in line))
            tiles.over_rows("fmax({}, {})", highs)
            for high, peak, total, line in zip(highs, peaks, totals, sums):
                fade = tiles.exp(f"{peak} - {high}")
                body.line(" ".join([f"{peak} = {high};", *(f"{x} *= {fade};" for x in (total, *line))]))
            for i, j, place in walk.cells():
                score = scores[i][j]
                body.line(f"{score} = {tiles.exp(f'{score} - {peaks[i]}')}; {totals[i]} += {score};")
                walk.drop(place, score)
            tiles.accumulate(sums, scores, values)
        if walk.may_be_blind:
            sees = body.snapshot(Expr(" && ".join(f"{peak} > {_MASKED}" for peak in peaks), "int32"))
            walk.least(sees)
            body.line(
                f"{start} = ({stop} + {span - 1}) & -{span}; {stop} = {sees} ? 0 : {body.text(walk.extent)};"
            )
    body.barrier()
    tiles.complete(sums)
    tiles.over_rows("{} + {}", totals)
    ones = [f"({peak} == {_MASKED} ? {ZERO} : {_ONE})" if walk.pattern.zeroes else _ONE for peak in peaks]
    shares = [body.let(f"{one} / {total}", "float32") for one, total in zip(ones, totals)]
    suspects = walk.suspect_rows(result, sums)
    walk.store(result, tiles.rows, sums, shares)
    for y, each in zip(statistics, (peaks, shares)):
        for row, at, x in zip(tiles.rows, walk.rows, each if y in group.outputs else ()):
            with body.block(
                f"if ({body.text(tiles.x)} == 0 && {body.text(walk.top + row)} < {body.text(walk.length)})"
            ):
                body.store(y, flatten([walk.batch, walk.head, at], y.shape), x)

    def weigh(row: Index, place: list[Index]) -> Expr:
        peak, share = (_picked(body, each, row) for each in (peaks, shares))
        weight, _ = walk.weight(place, peak, share, averages=True)
        walk.drop(place, weight)
        return weight

    if suspects:
        walk.repair(result, suspects, value, _ONE, weigh)
    return walk.launch_config("", key.shape[3] + value.shape[3])


def _picked(body: Body, values: Sequence[Expr], i: Index) -> Expr:
    """Return `values[i]` without an array, which would not stay in registers."""
    choices = (f"{body.text(i)} == {n} ? {x} : " for n, x in enumerate(values[:-1]))
    return body.snapshot(Expr(f"{''.join(choices)}{values[-1]}", "float32"))


def _backward(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    query, key, value, _, upstream, peak, share, mean, *extras = group.anchor.inputs
    for_keys, results = group.anchor.params["for_keys"], group.anchor.outputs
    walk = _Walk(body, group, [key, value] if for_keys else [query, upstream], extras)
    tiles, span = walk.tiles, walk.tiling.span
    sums = [tiles.zeros(walk.tiling.share(y.shape[3])) for y in results[: 1 + for_keys]]
    of_scores = [y for y in results[len(sums) :] if y in group.outputs]
    with contextlib.ExitStack() as loops:
        head, start, stop = (
            walk.head,
            "0",
            body.text(walk.extent) if for_keys or of_scores else walk.diagonal(),
        )
        if for_keys and not is_one(walk.repeats):
            head = head * walk.repeats + loops.enter_context(body.loop(0, walk.repeats, walk.repeats - 1))
        if for_keys and walk.pattern.is_causal:
            start = f"({_first_query(walk, peak, head)} & -{span})"
        others = loops.enter_context(walk.tile(start, stop, head))
        (weights, squashed), slopes = walk.scores(others[0]), tiles.product(walk.own[1], others[1])
        for i, j, place in walk.cells():
            weight, slope = weights[i][j], slopes[i][j]
            is_masked = body.snapshot(Expr(f"{weight} == {_MASKED}", "bool"))
            power = tiles.exp(f"{weight} - {walk.at(peak, place)}")
            whole = body.let(f"{power} * {walk.at(share, place)}", "float32")
            body.line(f"{weight} = {whole};")
            walk.drop(place, weight, slope)
            body.line(f"{slope} = {is_masked} ? {ZERO} : {whole} * ({slope} - {walk.at(mean, place)});")
            for y in of_scores:
                row, column = walk.top + tiles.rows[i], walk.first + tiles.columns[j]
                ends = zip((row, column), y.shape[2:])
                with body.block(f"if ({' && '.join(f'{body.text(i)} < {body.text(n)}' for i, n in ends)})"):
                    body.store(y, flatten(place, y.shape), slope)
            if squashed[i, j]:
                body.line(f"{slope} *= {_ONE} - {squashed[i, j]} * {squashed[i, j]};")
        for total, grid, other in zip(sums, (slopes, weights), others):
            tiles.accumulate(total, grid, other)
    factors, suspects = (walk.factor, _ONE), list(map(walk.suspect_rows, results, sums))
    for y, total, factor in zip(results, sums, factors):
        walk.store(y, tiles.rows, total, [factor] * len(total))

    def weigh_score(row: Index, place: list[Index]) -> Expr:
        weight, tanh = walk.weight(place, walk.at(peak, place), walk.at(share, place), averages=False)
        walk.drop(place, slope := walk.dot(upstream, value, place))
        slope = body.let(f"{weight} * ({slope} - {walk.at(mean, place)})", "float32")
        return body.let(f"{slope} * ({_ONE} - {tanh} * {tanh})", "float32")

    def weigh_value(row: Index, place: list[Index]) -> Expr:
        weight, _ = walk.weight(place, walk.at(peak, place), walk.at(share, place), averages=True)
        walk.drop(place, weight)
        return weight

    terms = (query if for_keys else key, weigh_score), (upstream, weigh_value)
    for y, rows, factor, (x, weigh) in zip(results, suspects, factors, terms):
        if rows:
            walk.repair(y, rows, x, factor, weigh)
    depths = 2 * key.shape[3] + (1 + for_keys) * value.shape[3]
    return walk.launch_config("_keys" if for_keys else "_queries", depths)


def _first_query(walk: _Walk, peak: Value, head: Index) -> Expr:
    """Return the first query that may give any weight to the group's keys."""
    body, queries = walk.body, walk.extent
    first = body.snapshot(Expr(body.text(walk.top), "int32"))
    if walk.may_be_blind:
        stop = f"min({body.text(walk.top)}, {body.text(queries)})"
        with body.loop(walk.tiles.member, stop, queries - 1, walk.tiling.workgroup) as step:
            i = body.named(step, queries - 1)
            is_blind = f"{walk.at(peak, [walk.batch, head, i])} <= {_MASKED}"
            body.line(f"if ({is_blind}) {first} = min({first}, {body.text(i)});")
        walk.least(first)
    return first
