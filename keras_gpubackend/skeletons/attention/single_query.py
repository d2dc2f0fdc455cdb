"""Attention's products for a single query, as in decoding. Nothing is used twice, so nothing is staged.

For the scores each work-item takes one key. For the result, neighbours take the vectors of one value, and
each such *team* takes its share of the keys; the teams' sums meet at the end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.skeletons.attention.fma_products import QUAD, Grid, Lines, Tiles
from keras_gpubackend.skeletons.reductions import butterfly_exchange

WORKGROUP = 256
MOST_KEYS = 1024  # More are better shared between groups, as two products and a softmax share them.


class RowTiling(NamedTuple):
    height: int = 1
    rows: int = 1
    columns: int = 1
    span: int = WORKGROUP
    across: int = WORKGROUP
    workgroup: int = WORKGROUP

    def width(self, depth: int) -> int:
        return QUAD

    def share(self, depth: int) -> int:
        return QUAD

    def tiles(self, body: Body, own: Sequence[Lines]) -> Tiles:
        return _Row(body, self, own)  # type: ignore[arg-type]


class _Row(Tiles):
    kind = "attention_row"

    def allocate(self, own: Sequence[Lines]) -> None:
        self.rows, self.columns = [Index()], [self.member]
        self.shared = self.body.local_array("float", WORKGROUP * QUAD)

    def over_rows(self, combine: str, values: list[Expr]) -> None:
        for _, [theirs] in butterfly_exchange(self.body, values, WORKGROUP):
            self.body.line(f"{values[0]} = {combine.format(values[0], theirs)};")

    def product(self, own: Lines, other: Lines) -> Grid:
        body, [[total]] = self.body, self.zeros(1)
        with self.inside(other, self.member, Index()) as key:
            body.line("#pragma unroll 4")
            with body.loop(0, own.depth, own.depth - QUAD, QUAD) as d:
                starts = (own.x, own.position(own.first, Index())), (other.x, key)
                lefts, rights = (
                    body.lanes(body.value(x, at + d + Index.lanes(QUAD)), QUAD) for x, at in starts
                )
                body.line(" ".join(f"{total} += {a} * {b};" for a, b in zip(lefts, rights)))
        return [[total]]

    def accumulate(self, sums: Grid, weights: Grid, other: Lines) -> None:
        body, self.lanes = self.body, other.depth // QUAD
        (team, lane), teams = divmod(self.member, self.lanes), WORKGROUP // self.lanes
        first = body.let(f"{body.text(team)} < {teams} ? {body.text(team)} : {WORKGROUP}")
        body.barrier()
        body.write(self.shared, self.member, weights[0][0])
        body.barrier()
        body.line("#pragma unroll 4")
        with body.loop(first, WORKGROUP, WORKGROUP - 1, teams) as step:
            key = body.named(step, WORKGROUP - 1)
            with self.inside(other, key, lane * QUAD, QUAD) as position:
                weight, values = body.read(self.shared, key), body.lanes(body.value(other.x, position), QUAD)
                body.line(" ".join(f"{total} += {weight} * {x};" for total, x in zip(sums[0], values)))

    def complete(self, sums: Grid) -> None:
        body, depth = self.body, self.lanes * QUAD
        for j, total in enumerate(sums[0]):
            body.write(self.shared, self.member * QUAD + j, total)
        body.barrier()
        teams = f"({body.text(self.member)} < {self.lanes} ? {WORKGROUP // self.lanes} : 0)"
        with body.loop(1, teams, WORKGROUP) as team:
            for j, total in enumerate(sums[0]):
                body.line(f"{total} += {body.read(self.shared, team * depth + self.member * QUAD + j)};")
