"""Products with a few rows, such as a language model's for one token. They are bound by memory.

So each element of b is read once, as it is stored and in that order, and whatever widens or dequantises it
runs in registers. Vectors go across b's columns, or along the sum if that is how b lies.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, ctype, literal
from keras_gpubackend.ir import Graph, Value, nominal
from keras_gpubackend.ir.dim import are_same, ceil_div, divides
from keras_gpubackend.skeletons.gemm.common import LONGEST_SUM, rounded, widened
from keras_gpubackend.skeletons.reductions import partners
from keras_gpubackend.target import WIDE, Geometry, Target

MOST_ROWS = 4
FEW_SPLITS = 4  # Whatever reads the result can add so many, which saves a launch.
BLOCK = 8  # The rows of b that a CPU adds up before it touches the running sums,
SPAN = 2048  # of which it has at most so many, in its nearest cache.
CACHED, AHEAD = 2**15, 2**14  # Bytes: a matrix that needs no prefetching, and how far that goes.
SHARED_WORK = 2**16  # Less is done before a second core wakes.
ABREAST = 4  # The vectors side by side in a GPU's workgroup: 32 bytes of halves, which is a sector.


class Layout(NamedTuple):
    along_sum: bool  # Neighbours along the sum, and not columns, are neighbours in memory.
    phases: int  # So many of those share one stored element, as two int4 share a byte.


def chunk_for(target: Target, layout: Layout, batch: int, k: int, n: int) -> int:
    """A CPU's cores take rows of b, and not columns, so that each reads one stretch of memory."""
    batch, k, n = map(nominal, (batch, k, n))
    splits = 1
    if layout.along_sum or _workgroup(target):
        return 0
    if not target.is_cpu:
        splits = min(target.enough_items * WIDE // (batch * n), k // 32)
    elif batch * k * n >= SHARED_WORK:
        splits = min(ceil_div(target.profile.compute_units, batch * ceil_div(n, SPAN)), FEW_SPLITS)
    splits = max(splits, ceil_div(k, LONGEST_SUM))
    return rounded(ceil_div(k, splits), BLOCK) if splits > 1 else 0


def _workgroup(target: Target) -> int:
    """Return the work-items that share a strip of columns through local memory, or 0."""
    fits = target.profile.local_bytes >= 4 * WIDE * MOST_ROWS * target.group
    return target.group if target.profile.family == "desktop" and fits and target.group >= 64 else 0


class _Products:
    """The products of a group, which have the same sizes. There is a sum for each row of each."""

    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        self.body, self.group = body, group
        self.nodes = [x.node for x in group.members if x.node and x.op == "matvec"]
        self.layout, self.chunk = group.anchor.params["layout"], group.anchor.params["chunk"]
        [self.out], self.k = group.anchor.outputs, group.anchor.inputs[0].shape[2]
        self.splits, self.batches, self.m, self.n = self.out.shape
        self.rows = list(itertools.product(self.nodes, range(self.m)))

    def place(self, matrix: Index) -> tuple[Index, object]:
        """Choose the batch and the split, and return the range of the sum."""
        self.matrix = matrix
        split, self.batch = divmod(matrix, self.batches) if self.chunk else (Index(), matrix)
        start, text = split * self.chunk, self.body.text
        return start, self.body.let(
            f"min({text(start + self.chunk)}, {text(self.k)})"
        ) if self.chunk else self.k

    def zeros(self, width: int) -> list[Expr]:
        return [self.body.variable(self.body.splat(literal(0, self.out.dtype), width)) for _ in self.rows]

    def _element(self, x: Value, *at: Index) -> Expr:
        return widened(self.body, self.body.value(x, flatten([self.batch, *at], x.shape)), self.out.dtype)

    def left(self, k: Index) -> list[Expr]:
        return [self._element(node.inputs[0], Index(row), k) for node, row in self.rows]

    def add(self, sums: list[Expr], left: list[Expr], k: Index, column: Index) -> None:
        body = self.body
        for (node, _), total, x in zip(self.rows, sums, left):
            terms = total, x, self._element(node.inputs[1], k, column)
            lanes = zip(*(body.lanes(y, total.width) for y in terms)) if body.dialect.lanewise else [terms]
            body.line(" ".join("{} += {} * {};".format(*lane) for lane in lanes))

    def prefetch(self) -> None:
        """Ask for what lies some way past each vector just loaded. Rows are too short for a CPU to guess."""
        body = self.body
        largest = max(self.group.inputs, key=lambda x: nominal(x.nbytes))
        for key in list(body.scopes[-1]):
            if key[0] is largest and key[1].width > 1 and nominal(largest.nbytes) > CACHED:
                ahead = f"{body.text(key[1].first_lane)} + {AHEAD * largest.size // largest.nbytes}"
                body.line(f"PREFETCH({body.memory(largest).pointer} + {ahead});")

    def finish(self, sums: list[Expr], column: Index) -> None:
        for row in range(self.m):
            self.body.bound.update(zip((node.outputs[0] for node in self.nodes), sums[row :: self.m]))
            self.body.finish(self.group.members, (self.matrix * self.m + row) * self.n + column)

    def phases(self, position: Index) -> Iterator[Index]:
        """Part a wide vector's lanes so that those of each part decode their stored elements alike."""
        count, first = min(self.layout.phases, position.width), position.first_lane
        width = position.width // count
        stored = self.body.named(first // count, first.high // count, width) if count > 1 else first
        return ((stored + Index.lanes(width)) * count + phase for phase in range(count))

    @contextlib.contextmanager
    def in_one_group(self, first: Index, count: int, stop: object, used: list[Index]) -> Iterator[None]:
        """Open a block for when `count` terms are there and share their scales, which then load once."""
        body, firsts = self.body, {}
        expression = Graph(self.group.inputs, [node.inputs[1] for node in self.nodes])
        tables = dict.fromkeys(node.inputs[1] for node in expression.nodes if node.primitive.looks_up)
        same = body.variable(Expr(f"{body.text(first + count)} <= {body.text(stop)}", "bool"))
        for table in (x for x in tables if are_same([x.size], [self.k])):
            firsts[table], width = body.variable(literal(0, table.dtype)), min(count, 16)
            with body.block(f"if ({same})"):
                body.line(f"{firsts[table]} = {body.value(table, first)};")
                parts = [body.value(table, first + i + Index.lanes(width)) for i in range(0, count, width)]
                differences = " | ".join(f"({body.splat(x, width)} ^ {firsts[table]})" for x in parts)
                body.line(f"{same} = !{_folded(body, body.let(differences, table.dtype, width), '|')};")
        with body.block(f"if ({same})"):
            body.scopes[-1].update(((table, k), x) for table, x in firsts.items() for k in used)
            yield

    def geometry(self, items: int, workgroup: int = 0) -> Geometry:
        work = 2 * len(self.rows) * self.batches * self.k * self.n
        return Geometry("matvec", items * (workgroup or 1), work, workgroup)


def _folded(body: Body, x: Expr, operator: str) -> Expr:
    """Combine the lanes of `x` as a tree."""
    while x.width > 1 and not body.dialect.lanewise:
        half = x.width // 2
        upper = ", ".join(body.lane(x, lane) for lane in range(half, x.width))
        x = body.variable(Expr(f"{x}.lo {operator} ({ctype(x.dtype, half)})({upper})", x.dtype, half))
    return body.variable(Expr(f" {operator} ".join(map(str, body.lanes(x, x.width))), x.dtype))


def emit(body: Body, group: Group) -> Geometry:
    products = _Products(body, group)
    if products.layout.along_sum:
        return (_along_sum_on_cpu if body.target.is_cpu else _along_sum_on_gpu)(body, products)
    return (_across_on_cpu if body.target.is_cpu else _across_on_gpu)(body, products)


def _parts(body: Body, products: _Products) -> int:
    """Return into how many parts to cut each matrix, so that every core has one."""
    matrices, size = (nominal(n) for n in (products.splits * products.batches, products.k * products.n))
    return ceil_div(body.target.profile.compute_units, matrices) if size >= SHARED_WORK else 1


def _across_on_cpu(body: Body, products: _Products) -> Geometry:
    n, dtype, width = products.n, products.out.dtype, body.target.profile.vector_width
    wide, block = width * products.layout.phases, BLOCK if products.m == 1 else BLOCK // 2
    parts = _parts(body, products)
    span = rounded(ceil_div(nominal(n), rounded(ceil_div(nominal(n), SPAN), parts)), wide)
    items = products.splits * products.batches * ceil_div(n, span)
    matrix, strip = divmod(body.item(items), ceil_div(n, span))
    (start, stop), left = products.place(matrix), strip * span
    right = body.let(f"min({body.text(left + span)}, {body.text(n)})")
    arrays = [body.array(ctype(dtype), span, "sums") for _ in products.rows]

    def columns() -> Iterator[tuple[Index, Index]]:
        for vector in body.sweep(left, right, n, wide):
            for phase, column in enumerate(products.phases(vector)):
                yield column, vector.first_lane - left + phase * column.width + Index.lanes(column.width)

    def add(terms: list[tuple[Index, list[Expr]]]) -> None:
        for column, slot in columns():
            sums = [body.fetch(array, slot, dtype) for array in arrays]
            for k, factors in terms:
                products.add(sums, factors, k, column)
            for array, total in zip(arrays, sums):
                body.write(array, slot, total)
            if slot.first_lane.is_multiple_of(wide):
                products.prefetch()

    for slot in body.sweep(Index(), span, span, width):
        for array in arrays:
            body.write(array, slot, literal(0, dtype, width))
    with body.loop(start, stop, products.k - 1, block) as first:
        whole = body.named(first, products.k - block, block)
        places = [whole + i for i in range(block)]
        with products.in_one_group(whole, block, stop, places):
            factors = [body.lanes(x, block) for x in products.left(whole + Index.lanes(block))]
            add(list(zip(places, map(list, zip(*factors)))))
            body.line("continue;")
        with body.loop(first, f"min({body.text(first + block)}, {body.text(stop)})", products.k - 1) as k:
            add([(k, products.left(k))])
    for column, slot in columns():
        products.finish([body.fetch(array, slot, dtype) for array in arrays], column)
    return products.geometry(items)


def _along_sum_on_cpu(body: Body, products: _Products) -> Geometry:
    """Several columns go at once, to share the loads of a."""
    n, k, width = products.n, products.k, body.target.profile.vector_width
    wide, together = width * products.layout.phases, MOST_ROWS // products.m
    span = rounded(ceil_div(nominal(n), _parts(body, products)), together)
    items = products.batches * ceil_div(n, span)
    matrix, strip = divmod(body.item(items), ceil_div(n, span))
    products.place(matrix)
    right = body.let(f"min({body.text(strip * span + span)}, {body.text(n)})")
    with body.loop(strip * span, right, n - 1, together) as left:
        columns = [body.named(f"min({body.text(left + i)}, {right} - 1)", n - 1) for i in range(together)]
        vectors, scalars = ([products.zeros(lanes) for _ in columns] for lanes in (width, 1))

        def add(sums: list[list[Expr]], at: Index) -> None:
            for column, totals in zip(columns, sums):
                products.add(totals, products.left(at), at, column)

        with body.loop(0, k, k - 1, wide) as first:
            whole = body.named(first, k - wide, wide)
            places = list(products.phases(whole + Index.lanes(wide)))
            with products.in_one_group(whole, wide, k, places):
                for at in places:
                    add(vectors, at)
                products.prefetch()
                body.line("continue;")
            with body.loop(first, f"min({body.text(first + wide)}, {body.text(k)})", k - 1) as at:
                add(scalars, at)
        for column, lanes, rest in zip(columns, vectors, scalars):
            totals = [y._replace(text=f"{_folded(body, x, '+')} + {y}") for x, y in zip(lanes, rest)]
            with body.block():
                products.finish(list(map(body.variable, totals)), column)
    return products.geometry(items)


def _across_on_gpu(body: Body, products: _Products) -> Geometry:
    """A work-item has one vector of columns. In a workgroup, several share its rows."""
    n, workgroup = products.n, _workgroup(body.target)
    width = WIDE if divides(WIDE, n) else 1
    span = ABREAST * WIDE if workgroup else width
    abreast, items = span // width, products.splits * products.batches * ceil_div(n, span)
    depth = workgroup // abreast or 1
    matrix, strip = divmod(body.item(items * (workgroup or 1)) // (workgroup or 1), ceil_div(n, span))
    (start, stop), me = products.place(matrix), body.member(workgroup) if workgroup else Index()
    column = f"min({body.text(strip * span + me % abreast * width)}, {body.text(n - width)})"
    columns, sums = body.named(column, n - width, width) + Index.lanes(width), products.zeros(width)
    first = body.named(start + me // abreast, products.k + depth)  # The pragma must stand next to its loop.
    body.line("#pragma unroll 4")
    with body.loop(first, stop, products.k - 1, depth) as k:
        products.add(sums, products.left(k), k, columns)
    if not workgroup:
        products.finish(sums, columns)
        return products.geometry(items)
    arrays = [body.local_array(ctype(x.dtype), workgroup * width) for x in sums]
    for array, total in zip(arrays, sums):
        body.write(array, me * width + Index.lanes(width), total)
    body.line(body.dialect.barrier)
    with body.block(f"if ({body.text(me)} < min({span}, {body.text(n)} - {body.text(strip * span)}))"):
        totals = products.zeros(1)
        with body.loop(0, depth, depth - 1) as i:
            for array, total in zip(arrays, totals):
                body.line(f"{total} += {body.read(array, i * span + me)};")
        products.finish(totals, body.named(strip * span + me, n - 1))
    return products.geometry(items, workgroup)


def _along_sum_on_gpu(body: Body, products: _Products) -> Geometry:
    """A work-item has one column, or on a desktop GPU a workgroup has."""
    n, k, items = products.n, products.k, products.batches * products.n
    width = WIDE if divides(WIDE, k) else 1
    workgroup = body.target.workgroup(nominal(k) // width)
    matrix, column = divmod(body.item(items * workgroup) // workgroup, n)
    products.place(matrix)
    sums, me = products.zeros(width), body.member(workgroup) if workgroup > 1 else Index()
    body.line("#pragma unroll 4")
    with body.loop(me * width, k, k - width, workgroup * width) as i:
        at = body.named(i, k - width, width) + Index.lanes(width)
        products.add(sums, products.left(at), at, column)
    totals = [_folded(body, x, "+") for x in sums]
    for _, theirs in partners(body, totals, workgroup):
        body.line(" ".join(f"{x} += {y};" for x, y in zip(totals, theirs)))
    with body.block(f"if ({body.text(me)} == 0)" if workgroup > 1 else ""):
        products.finish(totals, column)
    return products.geometry(items, workgroup if workgroup > 1 else 0)
