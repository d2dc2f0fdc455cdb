"""The skeleton for reductions, with their fused elementwise prologue and epilogue.

Vectors run along the last axis. If that axis is reduced, a work-item takes whole rows, and may make several
passes over each (softmax, layer normalization); on a desktop GPU a work-group shares each row. If it is kept,
a work-item takes a strip of columns (pooling, the gradient of a bias). Lowering has already split a long sum
into chunks, so that it is summed as a tree.
"""

import math
from collections.abc import Iterator

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Domain, Group
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Dim, Value, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same, ceil_div
from keras_gpubackend.skeletons.pointwise import Tiles, shortest_row
from keras_gpubackend.skeletons.reducers import State, butterfly_exchange, reduction_of
from keras_gpubackend.skeletons.vectorization import CostModel, VectorLayout
from keras_gpubackend.target import LaunchConfig

UNROLLED = 9  # Windows up to 3 x 3 are unrolled, so that their offsets are constants.
SHORT_ROW, MANY_SHORT_ROWS = 16, 2**14  # With rows this short and this many elements, a lane may take a row.
MATMUL_TERMS, MATMUL_REUSE = 2**20, 10  # A sum of products with more terms and reuse is really a matmul.
HORIZONTAL_CYCLES = 10  # The cost of reducing across the lanes of a vector.
PAGE = 1024  # In elements. A CPU prefetches within a page, so it reads a narrower strip at half speed.
REGISTER_ROWS = 64  # The longest narrow column that a CPU reduces in registers. Others go row by row.


class LoopNest:
    """A group that reduces. Its loops have two flat indices: `kept` and, over the reduced axes, `r`."""

    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        self.body, self.group, self.domain = body, group, Domain.of(group.anchor)
        self.shape, self.results = group.anchor.inputs[0].shape, group.anchor.outputs[0].size
        self.kept, self.length = math.prod(self.domain.extents(False)), self.domain.length
        self.size, members = self.kept * self.length, group.members
        self.reductions = [reduction_of(body, x) for x in members if x.primitive.reduces]
        self.per_element = [x for x in members if not x.primitive.reduces and are_same([x.size], [self.size])]
        self.per_result = [x for x in members if x not in self.per_element]

    def width(self, size: int, row: int) -> int:
        """Return the vector width. An argmax along the vectors needs OpenCL's arithmetic on them."""
        counts_lanes = self.domain.reduced[-1] and any(r.finds_index for r in self.reductions)
        return 1 if counts_lanes and self.body.dialect.lanewise else self.body.target.width(size, row)

    def position(self, kept: Index, r: Index) -> Index:
        axes = [iter(unflatten(i, self.domain.extents(flag))) for flag, i in ((False, kept), (True, r))]
        return flatten([next(axes[is_reduced]) for is_reduced in self.domain.reduced], self.domain.shape)

    def bounds(self, chunk: Index) -> tuple[Index, object]:
        """Return the range of `r` in chunk number `chunk`."""
        start, size = chunk * self.domain.chunk, self.domain.chunk
        return start, self.body.minimum(start + size, self.length) if size else self.length

    def dry_run(self, trial: Body, kept: Index | None = None, r: Index | None = None) -> None:
        """Make `trial` do the kernel's loads for one element. An index that is left out may be any."""
        kept, r = kept or Index.variable("kept", self.kept - 1), r or Index.variable("r", self.length - 1)
        trial.computed.update((x, literal(0, x.dtype)) for x in self.per_result)
        for x in (*(reduction.operand for reduction in self.reductions), *self.per_element):
            trial.value(x, self.position(kept, r))

    def at_level(self, level: int, members: list[Value]) -> list[Value]:
        return [x for x in members if self.group.levels[x] == level]

    def launch_config(self, items: int, workgroup: int = 0) -> LaunchConfig:
        """The kernel is of the kind "generic" if it does work that a tiled matmul would do faster."""
        elements = sum(nominal(x.size) for x in (*self.group.inputs, *self.group.outputs))
        is_dot = any(r.op == "sum" and without_reshapes(r.operand).op == "mul" for r in self.reductions)
        is_large = nominal(self.size) > max(MATMUL_TERMS, MATMUL_REUSE * elements)
        kind = "generic" if is_dot and is_large else "reduce"
        return LaunchConfig(kind, items, self.size * self.group.cost, workgroup)


def emit(body: Body, group: Group) -> LaunchConfig:
    nest = LoopNest(body, group)
    return _reduce_rows(body, nest) if nest.domain.reduced[-1] else _reduce_columns(body, nest)


def _reduce_rows(body: Body, nest: LoopNest) -> LaunchConfig:
    length = nominal(nest.domain.chunk or nest.length)
    width = nest.width(nest.size, nest.domain.shape[-1])
    while width > max(length // 2, 1):
        width = width // 2 if width > 4 else 1
    tiles = Tiles(nest.results, block_rows=max(body.target.policy.elements_per_item // length, 1))
    passes = len({nest.group.levels[x.member] for x in nest.reductions})
    workgroup = body.target.workgroup(length, nominal(nest.results), passes)
    default = VectorLayout(nest.length, width)
    costs = CostModel(body, nest.length, lambda trial, r: nest.dry_run(trial, r=r))
    layout = costs.cheapest(default, nest.domain.chunk)
    if row_per_lane := _row_per_lane(body, nest, costs, layout):
        tiles, layout = row_per_lane, (default := VectorLayout(nest.length, 1))
        results = tiles.positions(body, body.global_id(tiles.items))
    else:
        first = body.global_id(tiles.items * workgroup) // workgroup * tiles.block_rows
        results = tiles.each_row(body, first)
    width = layout.width

    def own_elements(start: Index, stop: object) -> Iterator[tuple[Index, Expr | None]]:
        """Loop over this work-item's part of a row. Yields `r`, and any mask of its active lanes."""
        if layout is not default:
            yield from _masked_vectors(body, layout, start, stop, nest.length)
        elif workgroup == 1:
            yield from ((r, None) for r in body.vector_loop(start, stop, nest.length, width))
        else:
            first, last = start + body.local_id(workgroup) * width, nest.length - width
            with body.loop(first, stop, last, workgroup * width) as i:
                yield body.named(i, last, width) + Index.lanes(width), None

    for result in results:
        body.computed.clear()
        chunk, kept = divmod(result, nest.kept) if nest.domain.chunk else (Index(), result)
        start, stop = nest.bounds(chunk)
        if body.target.policy.hides_row_length and type(stop) is int:
            stop = Dim.named(f"end{stop}", stop)
        for level in range(max(nest.group.levels.values()) + 1):  # Each level is one pass over the row.
            for x in nest.at_level(level, nest.per_result):
                if not x.primitive.reduces:
                    body.computed[x] = body.value(x, result)
            reductions = [x for x in nest.reductions if nest.group.levels[x.member] == level]
            stores = [x for x in nest.at_level(level, nest.per_element) if x in nest.group.outputs]
            if not reductions and not stores:
                continue
            states = {n: [x.start(n * result.width) for x in reductions] for n in sorted({width, 1})}
            for r, mask in own_elements(start, stop):
                position = nest.position(kept, r)
                for reduction, state in zip(reductions, states[r.width]):
                    element = reduction.element(position, r)
                    reduction.update(state, reduction.masked(mask, element) if mask else element)
                body.store_outputs(stores, position)
            for reduction, total, lanes in zip(reductions, states[1], states[width]):
                if width > 1:
                    reduction.update(total, reduction.across_lanes(lanes), in_order=False)
                for _, partner in butterfly_exchange(body, total, workgroup):
                    reduction.update(total, partner, in_order=False)
                body.computed[reduction.member] = reduction.result(total)
        with body.when(f"{body.dialect.local_id} == 0") if workgroup > 1 else body.block():
            body.store_outputs(nest.per_result, result)
    return nest.launch_config(tiles.items * workgroup, workgroup if workgroup > 1 else 0)


def _row_per_lane(body: Body, nest: LoopNest, along: CostModel, layout: VectorLayout) -> Tiles | None:
    """Return tiles that vectorize across rows, if a CPU does that faster than `layout` along each row."""
    length, policy = nominal(nest.length), body.target.policy
    is_short = length <= (SHORT_ROW if nest.group.flat else policy.elements_per_item // 16)
    if not (policy.shuffled_loads and is_short and nominal(nest.size) >= MANY_SHORT_ROWS):
        return None
    tiles = Tiles.over(body, nest.results, nest.results, length).for_views(body, nest.dry_run, length)
    cycles = CostModel(body, nest.results, nest.dry_run).cycles(tiles.layout)
    return tiles if cycles < along.cycles(layout) + HORIZONTAL_CYCLES / length else None


def _masked_vectors(
    body: Body, layout: VectorLayout, start: Index, stop: object, length: int
) -> Iterator[tuple[Index, Expr | None]]:
    """Loop over whole rows of `layout`. Where vectors overlap, a mask keeps lanes from counting twice."""
    columns, width, period = layout
    lanes, end = body.integer(Index.lanes(width)), body.divided(body.text(stop), "/", columns)
    with body.loop(start // columns, end, length // columns - 1) as row:
        if period > 1:
            mask = body.let(f"{lanes} < {layout.step}", "bool", width)
            for column in layout.periodic_loop(body, Index(), columns):
                yield row * columns + column, mask if column.width > layout.step else None
            return
        for unshifted, column in body.overlapping_vector_loop(Index(), columns, columns, width, columns):
            is_new = f"{lanes} >= {body.text(unshifted.first_lane - column.first_lane)}"
            yield row * columns + column, None if unshifted == column else body.let(is_new, "bool", width)


def _reduce_columns(body: Body, nest: LoopNest) -> LaunchConfig:
    length = nominal(nest.domain.chunk or nest.length)
    columns = nest.domain.shape[-1] if nest.group.flat else shortest_row([nest.shape])
    # A work-item that loops has several loads in flight, so half as many of them keep the device busy.
    width = nest.width(nest.results * (2 if length > UNROLLED else 1), columns)
    tiles = Tiles.over(body, nest.kept, columns, length, width)
    register_rows = REGISTER_ROWS if nominal(tiles.columns) < 2 * tiles.width else UNROLLED
    tiles, chunks = tiles.for_views(body, nest.dry_run, length), nest.results // nest.kept
    in_registers = not body.target.policy.cheap_private_arrays or length <= register_rows or tiles.period > 1
    if not in_registers and tiles.block_columns < PAGE // 2:
        wide = tiles._replace(block_columns=PAGE // tiles.block_columns * tiles.block_columns)
        tiles = wide if nominal(wide.items * chunks) >= 2 * body.target.profile.compute_units else tiles
    item = body.global_id(items := tiles.items * chunks)
    chunk, item = divmod(item, tiles.items) if nest.domain.chunk else (Index(), item)
    start, stop = nest.bounds(chunk)

    def accumulate(kept: Index, r: Index, states: list[State]) -> None:
        position = nest.position(kept, r)
        for reduction, state in zip(nest.reductions, states):
            reduction.update(state, reduction.element(position, r))
        body.store_outputs(nest.per_element, position)

    def finish(kept: Index, states: list[State]) -> None:
        body.computed.update({x.member: x.result(state) for x, state in zip(nest.reductions, states)})
        body.store_outputs(nest.per_result, chunk * nest.kept + kept)

    def reduction_loop() -> Iterator[Index]:
        if isinstance(nest.length, Dim) or nest.length > UNROLLED:
            with body.loop(start, stop, nest.length - 1) as r:
                yield r
        else:
            yield from map(Index, range(nest.length))

    if in_registers:
        for kept in tiles.positions(body, item):
            states = [reduction.start(kept.width) for reduction in nest.reductions]
            for r in reduction_loop():
                accumulate(kept, r, states)
            finish(kept, states)
        return nest.launch_config(items)

    # Stream the rows, and keep the accumulators for this work-item's strip of columns in private arrays.
    columns, block = tiles.columns, tiles.block_columns
    size = block if isinstance(columns, Dim) else min(block, ceil_div(columns, 16) * 16)
    arrays = [[(body.array(y.ctype, size), y.dtype) for y in x.identity()] for x in nest.reductions]
    first, left, right = tiles.corner(body, item)

    def strip() -> Iterator[tuple[Index, Index]]:
        return (
            (i - left, column)
            for i, column in body.overlapping_vector_loop(left, right, columns, tiles.width, block)
        )

    def load(slot: Index) -> list[State]:
        return [[body.mutable(Expr(body.read(x, slot), t, slot.width)) for x, t in each] for each in arrays]

    def save(slot: Index, states: list[State]) -> None:
        for each, state in zip(arrays, states):
            for (array, _), x in zip(each, state):
                body.write(array, slot, x)

    for row in tiles.each_row(body, first):
        for slot, _ in strip():
            save(slot, [reduction.identity(slot.width) for reduction in nest.reductions])
        for r in reduction_loop():
            for slot, column in strip():
                states = load(slot)
                accumulate(row * columns + column, r, states)
                save(slot, states)
        for slot, column in strip():
            finish(row * columns + column, load(slot))
    return nest.launch_config(items)
