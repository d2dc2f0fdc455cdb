"""Products with a few rows, such as a language model's for one token. They are bound by memory.

So each element of b is read once, as it is stored and in that order, and whatever widens or dequantises it
runs in registers. Vectors go across b's columns, or along the sum if that is how b lies.
"""

import itertools
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, ctype, literal
from keras_gpubackend.codegen.views import viewed
from keras_gpubackend.ir import Kind, Value, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.gemm.common import LONGEST_SUM, rounded, widened
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.reductions import butterfly_exchange
from keras_gpubackend.target import WIDEST_LOAD, LaunchConfig, Target

MOST_ROWS = 4
FEW_SPLITS = 4  # Whatever reads the result can add so many, which saves a launch.
BLOCK = 8  # A split of the sum is a multiple of this many terms.
ABREAST = 4  # The vectors side by side in a GPU's workgroup: 32 bytes of halves, which is a sector.


class Layout(NamedTuple):
    along_sum: bool  # Neighbours along the sum, and not columns, are neighbours in memory.
    phases: int  # So many of those share one stored element, as two int4 share a byte.


def lower(build: Lowering, a: Value, b: Value, *, layout: Layout) -> Value:
    """Return the partial sums of (batch, m, k) times (batch, k, n)."""
    (batch, k, n), target = map(nominal, b.shape), build.target
    a = materialized(build, a)
    if layout.along_sum or _workgroup(target):
        return build("matvec", a, b, chunk=0, layout=layout)
    splits = min(target.saturating_items * WIDEST_LOAD // (batch * n), k // 32)
    return build("matvec", a, b, chunk=chunk_for(k, splits), layout=layout)


def materialized(build: Lowering, a: Value) -> Value:
    """Every work-item reads all of `a`, so compute it once if it is an elementwise result."""
    node = viewed(a).node
    return build.stored(a) if node and node.kind is Kind.ELEMENTWISE else a


def chunk_for(k: int, splits: int) -> int:
    """Return the terms in each of at least `splits` parts of a sum, or 0 if it stays whole."""
    splits = max(splits, ceil_div(k, LONGEST_SUM))
    return rounded(ceil_div(k, splits), BLOCK) if splits > 1 else 0


def _workgroup(target: Target) -> int:
    """Return the work-items that share a strip of columns through local memory, or 0."""
    fits = target.profile.local_bytes >= 4 * WIDEST_LOAD * MOST_ROWS * target.group
    return target.group if target.policy.workgroup_reductions and fits and target.group >= 64 else 0


class Products:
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
        return [self.body.snapshot(self.body.splat(literal(0, self.out.dtype), width)) for _ in self.rows]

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

    def finish(self, sums: list[Expr], column: Index) -> None:
        for row in range(self.m):
            self.body.bound.update(zip((node.outputs[0] for node in self.nodes), sums[row :: self.m]))
            self.body.finish(self.group.members, (self.matrix * self.m + row) * self.n + column)

    def launch_config(self, items: int, workgroup: int = 0) -> LaunchConfig:
        work = 2 * len(self.rows) * self.batches * self.k * self.n
        return LaunchConfig("matvec", items * (workgroup or 1), work, workgroup)


def folded(body: Body, x: Expr, operator: str) -> Expr:
    """Combine the lanes of `x` as a tree."""
    while x.width > 1 and not body.dialect.lanewise:
        half = x.width // 2
        upper = ", ".join(body.lane(x, lane) for lane in range(half, x.width))
        x = body.snapshot(Expr(f"{x}.lo {operator} ({ctype(x.dtype, half)})({upper})", x.dtype, half))
    return body.snapshot(Expr(f" {operator} ".join(map(str, body.lanes(x, x.width))), x.dtype))


def emit(body: Body, group: Group) -> LaunchConfig:
    products = Products(body, group)
    return (_along_sum if products.layout.along_sum else _across)(body, products)


def _across(body: Body, products: Products) -> LaunchConfig:
    """A work-item has one vector of columns. In a workgroup, several share its rows."""
    n, workgroup = products.n, _workgroup(body.target)
    width = WIDEST_LOAD if divides(WIDEST_LOAD, n) else 1
    span = ABREAST * WIDEST_LOAD if workgroup else width
    abreast, items = span // width, products.splits * products.batches * ceil_div(n, span)
    depth = workgroup // abreast or 1
    matrix, strip = divmod(body.global_id(items * (workgroup or 1)) // (workgroup or 1), ceil_div(n, span))
    (start, stop), me = products.place(matrix), body.local_id(workgroup) if workgroup else Index()
    column = f"min({body.text(strip * span + me % abreast * width)}, {body.text(n - width)})"
    columns, sums = body.named(column, n - width, width) + Index.lanes(width), products.zeros(width)
    first = body.named(start + me // abreast, products.k + depth)  # The pragma must stand next to its loop.
    body.line("#pragma unroll 4")
    with body.loop(first, stop, products.k - 1, depth) as k:
        products.add(sums, products.left(k), k, columns)
    if not workgroup:
        products.finish(sums, columns)
        return products.launch_config(items)
    arrays = [body.local_array(ctype(x.dtype), workgroup * width) for x in sums]
    for array, total in zip(arrays, sums):
        body.write(array, me * width + Index.lanes(width), total)
    body.barrier()
    with body.block(f"if ({body.text(me)} < min({span}, {body.text(n)} - {body.text(strip * span)}))"):
        totals = products.zeros(1)
        with body.loop(0, depth, depth - 1) as i:
            for array, total in zip(arrays, totals):
                body.line(f"{total} += {body.read(array, i * span + me)};")
        products.finish(totals, body.named(strip * span + me, n - 1))
    return products.launch_config(items, workgroup)


def _along_sum(body: Body, products: Products) -> LaunchConfig:
    """A work-item has one column, or on a desktop GPU a workgroup has."""
    n, k, items = products.n, products.k, products.batches * products.n
    width = WIDEST_LOAD if divides(WIDEST_LOAD, k) else 1
    workgroup = body.target.workgroup(nominal(k) // width)
    matrix, column = divmod(body.global_id(items * workgroup) // workgroup, n)
    products.place(matrix)
    sums, me = products.zeros(width), body.local_id(workgroup) if workgroup > 1 else Index()
    body.line("#pragma unroll 4")
    with body.loop(me * width, k, k - width, workgroup * width) as i:
        at = body.named(i, k - width, width) + Index.lanes(width)
        products.add(sums, products.left(at), at, column)
    totals = [folded(body, x, "+") for x in sums]
    for _, theirs in butterfly_exchange(body, totals, workgroup):
        body.line(" ".join(f"{x} += {y};" for x, y in zip(totals, theirs)))
    with body.block(f"if ({body.text(me)} == 0)" if workgroup > 1 else ""):
        products.finish(totals, column)
    return products.launch_config(items, workgroup if workgroup > 1 else 0)
