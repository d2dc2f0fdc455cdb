"""The skeletons for reductions, with the maps before and after them.

Vectors run along the last axis. If that is reduced, a work-item takes whole rows and may go over each
several times (softmax, layer normalisation); on a desktop GPU a workgroup shares each row. If it is kept, a
work-item takes a strip of results (pooling, a bias's gradient). A long sum comes here already cut into
chunks, so that it is summed as a tree.
"""

import math
from collections.abc import Iterator

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.codegen.group import Domain, Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Dim, Value, dtypes, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same, ceil_div
from keras_gpubackend.skeletons.pointwise import Tiles, last_extent
from keras_gpubackend.skeletons.vectorization import Search, Sweep
from keras_gpubackend.target import LaunchConfig

COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
UNROLLED = 9  # Windows up to 3 x 3 are written out, so that their offsets are constants.
SHORT_ROW, MANY_SHORT_ROWS = 16, 2**14  # Elements in one, and in all. Each lane of a CPU may then take a row.
MANY_TERMS, MUCH_REUSE = 2**20, 10
ROW_END = 10  # Cycles to combine a vector's lanes.
PAGE = 1024  # Elements. A CPU prefetches within a page, so it reads a short strip of each row at half speed.
WINDOW = 64  # A longer column is streamed row by row, as is any wide one that is not written out.

State = list[Expr]  # A running result; an argmax has the best value and its index.


class Reduction:
    """The arithmetic of one member that reduces."""

    def __init__(self, body: Body, member: Value) -> None:
        assert member.node
        self.body, self.member = body, member
        self.op, self.operand = member.node.params["op"], member.node.inputs[0]
        self.finds_index = self.op.startswith("arg")
        # A narrow float is rounded once, at the end.
        self.dtype = "float32" if self.operand.dtype in NARROW_FLOATS else self.operand.dtype

    def identity(self, width: int) -> State:
        dtype = self.dtype
        state = [literal(dtypes.identity(self.op, dtype), dtype), literal(0, "int32")]
        return [self.body.splat(x, width) for x in state[: 1 + self.finds_index]]

    def start(self, width: int) -> State:
        return [self.body.mutable(x) for x in self.identity(width)]

    def element(self, position: Index, rank: Index) -> State:
        """Return the state of the one element at `position`, the `rank`th of those reduced."""
        state = [self.body.value(self.operand, position)]
        return [*state, self.body.integer(rank)] if self.finds_index else state

    def only(self, counts: Expr | None, state: State) -> State:
        """Return `state` in the lanes that count, and the identity in the others."""
        pairs = zip(state, self.identity(1))
        return (
            [elementwise.emit(self.body, "select", y.dtype, counts, x, y) for x, y in pairs]
            if counts
            else state
        )

    def result(self, state: State) -> Expr:
        return elementwise.rounded(self.body, self.body.snapshot(state[-1]._replace(dtype=self.member.dtype)))

    def update(self, state: State, other: State, in_order: bool = True) -> None:
        """Combine `other` into the variables of `state`. `in_order` says that its elements come later."""
        body, width, dtype = self.body, state[0].width, self.dtype
        old, other = [body.snapshot(x) for x in state], [body.splat(x, width) for x in other]
        if not self.finds_index:
            body.line(f"{state[0]} = {elementwise.emit(body, COMBINE[self.op], dtype, old[0], other[0])};")
            return

        def beats(a: Expr, b: Expr) -> str:
            less = elementwise.emit(body, "lt", "bool", *((b, a) if self.op == "argmax" else (a, b)))
            return f"({less} | ({a} != {a}) & ({b} == {b}))" if dtype in dtypes.FLOATS else less.text

        wins = beats(other[0], old[0])
        if not in_order:
            wins += f" | !{beats(old[0], other[0])} & ({other[1]} < {old[1]})"
        better = body.let(wins, "bool", width)
        for variable, new in zip(state, other):
            body.line(f"{variable} = {better} ? {new} : {variable};")

    def _emit(self, op: str, *operands: Expr) -> Expr:
        return elementwise.emit(self.body, op, "bool" if op in ("lt", "eq") else "float32", *operands)

    def across_lanes(self, state: State) -> State:
        if self.body.dialect.lanewise and state[0].width > 1:
            first, *others = zip(*(self.body.lanes(x, x.width) for x in state))
            state = list(map(self.body.mutable, first))
            for other in others:
                self.update(state, list(other), in_order=False)
        while (width := state[0].width // 2) > 0:
            # Lane by lane, since Oclgrind takes a vector's `.hi` for uninitialised.
            upper = ", ".join(f"{{0}}.s{lane:x}" for lane in range(width, 2 * width))
            low = [Expr(f"{x}.lo", x.dtype, width) for x in state]
            high = [x._replace(text=f"({x.ctype})({upper.format(whole)})") for x, whole in zip(low, state)]
            if width == 1 and self.operand.dtype == "bool":
                low[0], high[0] = (x._replace(text=f"(-{x})") for x in (low[0], high[0]))
            state = [self.body.mutable(x) for x in low]
            self.update(state, high, in_order=False)
        return state

    def across_workgroup(self, state: State, workgroup: int) -> None:
        """Leave the whole workgroup's result with each of its members."""
        for _, theirs in butterfly_exchange(self.body, state, workgroup):
            self.update(state, theirs, in_order=False)


def butterfly_exchange(body: Body, state: State, workgroup: int) -> Iterator[tuple[object, State]]:
    """Swap variables with ever farther partners. Yields the xor of the two's numbers, and what came."""
    subgroup = min(body.dialect.subgroup, workgroup)
    for near in (1 << n for n in range(subgroup.bit_length() - 1)):
        shuffled = [x._replace(text=body.dialect.shuffle.format(value=x, distance=near)) for x in state]
        yield near, list(map(body.snapshot, shuffled))
    if workgroup > subgroup:
        me, far = body.local_id(workgroup), body.name("d")
        arrays = [body.local_array(x.ctype, workgroup) for x in state]
        with body.block(f"for (int {far} = {subgroup}; {far} < {workgroup}; {far} *= 2)"):
            for array, x in zip(arrays, state):
                body.write(array, me, x)
            body.barrier()
            partner = body.named(f"{body.text(me)} ^ {far}", workgroup - 1)
            yield far, [body.fetch(array, partner, x.dtype) for array, x in zip(arrays, state)]
            body.barrier()


class SumOfExponentials(Reduction):
    """The sum of exp(x - max x) in one pass. A state is a peak, and the sum as it is below that peak."""

    def identity(self, width: int) -> State:
        return [self.body.splat(literal(x, "float32"), width) for x in (-math.inf, 0)]

    def element(self, position: Index, rank: Index) -> State:
        return [self.body.value(self.operand, position), literal(1, "float32")]

    def result(self, state: State) -> Expr:
        """As in two passes, an infinite peak gives NaN."""
        peak, total = map(self.body.snapshot, state)
        return self._emit("add", total, self._emit("sub", peak, peak))

    def update(self, state: State, other: State, in_order: bool = True) -> None:
        emit, (peak, total), (rival, more) = self._emit, map(self.body.snapshot, state), other
        rises, factor = (
            emit("lt", peak, rival),
            emit("exp", emit("neg", emit("abs", emit("sub", peak, rival)))),
        )
        factor = emit("select", emit("eq", peak, rival), literal(1, "float32"), factor)  # Both may be -inf.
        lower, higher = emit("select", rises, total, more), emit("select", rises, more, total)
        merged = emit("select", rises, rival, peak), emit("add", higher, emit("mul", lower, factor))
        self.body.line(" ".join(f"{variable} = {x};" for variable, x in zip(state, merged)))


class Squares(Reduction):
    """Squares about the mean. States are (count, mean, squares), merged as Chan does: nothing cancels."""

    def identity(self, width: int) -> State:
        return 3 * [self.body.splat(literal(0, "float32"), width)]

    def element(self, position: Index, rank: Index) -> State:
        return [literal(1, "float32"), self.body.value(self.operand, position), literal(0, "float32")]

    def update(self, state: State, other: State, in_order: bool = True) -> None:
        emit, (count, mean, squares) = self._emit, map(self.body.snapshot, state)
        both, apart = emit("add", count, other[0]), emit("sub", other[1], mean)
        step = emit("mul", apart, emit("div", other[0], emit("max", both, literal(1, "float32"))))
        between = emit("mul", apart, emit("mul", step, count))
        merged = both, emit("add", mean, step), emit("add", squares, emit("add", other[2], between))
        self.body.line(" ".join(f"{variable} = {x};" for variable, x in zip(state, merged)))


def reduction_of(body: Body, member: Value) -> Reduction:
    assert member.node
    kinds = {"sum_exp": SumOfExponentials, "squares": Squares}
    return kinds.get(member.node.params["op"], Reduction)(body, member)


class Nest:
    """The loops and the members of a group that reduces."""

    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        self.body, self.group, self.domain = body, group, Domain.of(group.anchor)
        self.shape = group.anchor.inputs[0].shape
        self.length, self.results = self.domain.length, group.anchor.outputs[0].size
        self.kept = math.prod(self.domain.extents(False))
        self.size = self.kept * self.length
        self.reductions = [reduction_of(body, x) for x in group.members if x.primitive.reduces]
        self.before = [
            x for x in group.members if not x.primitive.reduces and are_same([x.size], [self.size])
        ]
        self.after = [x for x in group.members if x not in self.before]

    def width(self, size: int, row: int) -> int:
        """A search for an index is written with OpenCL's arithmetic on vectors."""
        if self.body.dialect.lanewise and any(
            r.op not in (*COMBINE, "sum_exp", "squares") for r in self.reductions
        ):
            return 1
        return self.body.target.width(size, row)

    def position(self, kept: Index, rank: Index) -> Index:
        parts = {
            flag: iter(unflatten(i, self.domain.extents(flag))) for flag, i in ((False, kept), (True, rank))
        }
        return flatten([next(parts[flag]) for flag in self.domain.reduced], self.domain.shape)

    def ranks(self, chunk: Index) -> tuple[Index, object]:
        """Return the range of the elements that the `chunk`th result takes."""
        if not self.domain.chunk:
            return Index(), self.length
        start = chunk * self.domain.chunk
        return start, self.body.let(
            f"min({self.body.text(start + self.domain.chunk)}, {self.body.text(self.length)})"
        )

    def try_out(self, trial: Body, kept: Index, rank: Index) -> None:
        """Have `trial` read all that the kernel reads for one element."""
        trial.bound.update((x, literal(0, x.dtype)) for x in self.after)
        for x in (*(reduction.operand for reduction in self.reductions), *self.before):
            trial.value(x, self.position(kept, rank))

    def at(self, level: int, members: list[Value]) -> list[Value]:
        return [x for x in members if self.group.levels[x] == level]

    def launch_config(self, items: int, workgroup: int = 0) -> LaunchConfig:
        return LaunchConfig(
            "generic" if self._is_heavy else "reduce", items, self.size * self.group.cost, workgroup
        )

    @property
    def _is_heavy(self) -> bool:
        """Say whether it sums so many products of each element that tiles would do better."""
        elements = sum(nominal(x.size) for x in (*self.group.inputs, *self.group.outputs))
        is_product = any(r.op == "sum" and without_reshapes(r.operand).op == "mul" for r in self.reductions)
        return is_product and nominal(self.size) > max(MANY_TERMS, MUCH_REUSE * elements)


def emit(body: Body, group: Group) -> LaunchConfig:
    nest = Nest(body, group)
    return _along_rows(body, nest) if nest.domain.reduced[-1] else _down_columns(body, nest)


def _along_rows(body: Body, nest: Nest) -> LaunchConfig:
    length = nominal(nest.domain.chunk or nest.length)
    width = nest.width(nest.size, nest.domain.shape[-1])
    while width > max(length // 2, 1):
        width = width // 2 if width > 4 else 1
    height = max(body.target.policy.elements_per_item // length, 1)
    tiles, usual = Tiles(nest.results, 1, height, 1, 1), Sweep(nest.length, width)
    workgroup, anywhere = body.target.workgroup(length), Index.variable("kept", nest.kept - 1)
    along = Search(body, nest.length, lambda trial, rank: nest.try_out(trial, anywhere, rank))
    sweep = along.cheapest(usual, nest.domain.chunk)
    if across := _row_for_each_lane(body, nest, along, sweep):
        tiles, sweep = across, (usual := Sweep(nest.length, 1))
        results = tiles.positions(body, body.global_id(tiles.items))
    else:
        results = tiles.each_row(body, body.global_id(tiles.items * workgroup) // workgroup * height)
    width = sweep.width

    def share(start: Index, stop: object) -> Iterator[tuple[Index, Expr | None]]:
        if sweep is not usual:
            yield from _in_rows(body, sweep, start, stop, nest.length)
        elif workgroup == 1:
            yield from ((rank, None) for rank in body.sweep(start, stop, nest.length, width))
        else:
            first, last = start + body.local_id(workgroup) * width, nest.length - width
            with body.loop(first, stop, last, workgroup * width) as i:
                yield body.named(i, last, width) + Index.lanes(width), None

    for result in results:
        body.bound.clear()
        chunk, kept = divmod(result, nest.kept) if nest.domain.chunk else (Index(), result)
        start, stop = nest.ranks(chunk)
        if body.target.policy.hides_row_length and type(stop) is int:
            stop = Dim.named(f"end{stop}", stop)
        for level in range(max(nest.group.levels.values()) + 1):
            for x in nest.at(level, nest.after):
                if not x.primitive.reduces:
                    body.bound[x] = body.value(x, result)
            reductions = [r for r in nest.reductions if nest.group.levels[r.member] == level]
            stores = [x for x in nest.at(level, nest.before) if x in nest.group.outputs]
            if not reductions and not stores:
                continue
            states = {n: [r.start(n * result.width) for r in reductions] for n in sorted({width, 1})}
            for rank, is_new in share(start, stop):
                position = nest.position(kept, rank)
                for reduction, state in zip(reductions, states[rank.width]):
                    reduction.update(state, reduction.only(is_new, reduction.element(position, rank)))
                body.finish(stores, position)
            for reduction, total, lanes in zip(reductions, states[1], states[width]):
                if width > 1:
                    reduction.update(total, reduction.across_lanes(lanes), in_order=False)
                if workgroup > 1:
                    reduction.across_workgroup(total, workgroup)
                body.bound[reduction.member] = reduction.result(total)
        with body.block(f"if ({body.dialect.local_id} == 0)" if workgroup > 1 else ""):
            body.finish(nest.after, result)
    return nest.launch_config(tiles.items * workgroup, workgroup if workgroup > 1 else 0)


def _row_for_each_lane(body: Body, nest: Nest, along: Search, sweep: Sweep) -> Tiles | None:
    """Return tiles of the results, if a CPU does better with those in its lanes than with a row's `sweep`."""
    length, any_rank = nominal(nest.length), Index.variable("rank", nest.length - 1)
    is_short = length <= (SHORT_ROW if nest.group.flat else body.target.policy.elements_per_item // 16)
    if not (body.target.policy.shuffled_loads and is_short and nominal(nest.size) >= MANY_SHORT_ROWS):
        return None
    across = Search(body, nest.results, lambda trial, kept: nest.try_out(trial, kept, any_rank))
    tiles = Tiles.over(body, nest.results, nest.results, length).for_views(body, across.visit, length)
    return tiles if across.cycles(tiles.sweep) < along.cycles(sweep) + ROW_END / length else None


def _in_rows(
    body: Body, sweep: Sweep, start: Index, stop: object, length: int
) -> Iterator[tuple[Index, Expr | None]]:
    """Loop over ranks that are whole rows. With each vector comes which lanes no other has, unless all."""
    columns, width, period = sweep
    lanes, end = body.integer(Index.lanes(width)), body.divided(body.text(stop), "/", columns)
    with body.loop(start // columns, end, length // columns - 1) as row:
        if period > 1:
            is_new = body.let(f"{lanes} < {sweep.step}", "bool", width)
            for column in sweep.periods(body, Index(), columns):
                yield row * columns + column, is_new if column.width > sweep.step else None
            return
        for plain, column in body.cover(Index(), columns, columns, width, columns):
            test = f"{lanes} >= {body.text(plain.first_lane - column.first_lane)}"
            yield row * columns + column, None if plain == column else body.let(test, "bool", width)


def _down_columns(body: Body, nest: Nest) -> LaunchConfig:
    length = nominal(nest.domain.chunk or nest.length)
    columns = nest.domain.shape[-1] if nest.group.flat else last_extent([nest.shape])
    tiles = Tiles.over(body, nest.kept, columns, length, nest.width(nest.results, columns))
    is_narrow = nominal(tiles.columns) < 2 * tiles.width
    in_registers = not body.target.policy.cheap_private_arrays or length <= (
        WINDOW if is_narrow else UNROLLED
    )
    any_rank = Index.variable("rank", nest.length - 1)
    tiles = tiles.for_views(body, lambda trial, kept: nest.try_out(trial, kept, any_rank), length)
    chunks = nest.results // nest.kept
    if not in_registers and tiles.period == 1 and tiles.span < PAGE // 2:
        wide = tiles._replace(span=PAGE // tiles.span * tiles.span)
        tiles = wide if nominal(wide.items * chunks) >= 2 * body.target.profile.compute_units else tiles
    items = tiles.items * chunks
    chunk, item = (
        divmod(body.global_id(items), tiles.items) if nest.domain.chunk else (Index(), body.global_id(items))
    )
    start, stop = nest.ranks(chunk)

    def add(kept: Index, rank: Index, states: list[State]) -> None:
        position = nest.position(kept, rank)
        for reduction, state in zip(nest.reductions, states):
            reduction.update(state, reduction.element(position, rank))
        body.finish(nest.before, position)

    def finish(kept: Index, states: list[State]) -> None:
        body.bound.update({r.member: r.result(state) for r, state in zip(nest.reductions, states)})
        body.finish(nest.after, chunk * nest.kept + kept)

    def each_rank() -> Iterator[Index]:
        if isinstance(nest.length, Dim) or nest.length > UNROLLED:
            with body.loop(start, stop, nest.length - 1) as rank:
                yield rank
        else:
            yield from map(Index, range(nest.length))

    if in_registers or tiles.period > 1:
        for kept in tiles.positions(body, item):
            states = [reduction.start(kept.width) for reduction in nest.reductions]
            for rank in each_rank():
                add(kept, rank, states)
            finish(kept, states)
        return nest.launch_config(items)

    # The running results of the item's strip of columns wait in private arrays.
    span = tiles.span if isinstance(tiles.columns, Dim) else min(tiles.span, ceil_div(tiles.columns, 16) * 16)
    arrays = [[(body.array(x.ctype, span), x.dtype) for x in r.identity(1)] for r in nest.reductions]
    first, left, right = tiles.corner(body, item)

    def strip() -> Iterator[tuple[Index, Index]]:
        return body.cover(left, right, tiles.columns, tiles.width, tiles.span)

    def fetch(slot: Index) -> list[State]:
        return [[body.fetch(array, slot - left, dtype) for array, dtype in state] for state in arrays]

    def keep(slot: Index, states: list[State]) -> None:
        for places, state in zip(arrays, states):
            for (array, _), x in zip(places, state):
                body.write(array, slot - left, x)

    for row in tiles.each_row(body, first):
        for slot, _ in strip():
            keep(slot, [reduction.identity(slot.width) for reduction in nest.reductions])
        for rank in each_rank():
            for slot, column in strip():
                states = fetch(slot)
                add(row * tiles.columns + column, rank, states)
                keep(slot, states)
        for slot, column in strip():
            finish(row * tiles.columns + column, fetch(slot))
    return nest.launch_config(items)
