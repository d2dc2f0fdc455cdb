"""The matrix product for GPUs with real local memory, in either dialect.

Layouts  Only the operands' index functions know strides, so a convolution is this kernel as an implicit
         GEMM. Each operand is read along whichever of its axes is contiguous, 128 bits at a time where
         that is aligned.
Tile     A group owns `height` x `span` results and walks the sum `depth` at a time. The next slabs wait in
         registers while this one is multiplied, and local memory holds two, so one barrier a step is
         enough. A work-item keeps `rows` x `columns` sums. They leave through local memory, so that the
         fused maps are written once and their stores are coalesced.
Edges    Positions outside count as zero and are neither read nor stored. Every work-item reaches every
         barrier.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body, Geometry
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.product import Contraction, chunk_for, rounded
from keras_gpubackend.codegen.source import Expr, ctype, literal
from keras_gpubackend.codegen.target import Product, Schedule
from keras_gpubackend.codegen.views import are_neighbours
from keras_gpubackend.ir import Value, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.runtime.profile import DeviceProfile

QUAD = 4  # The floats in 128 bits. Also the padding of a slab's rows, which spreads them over the banks.


class Tiling(NamedTuple):
    height: int
    span: int
    depth: int
    rows: int
    columns: int

    @property
    def team(self) -> int:
        return self.height // self.rows * (self.span // self.columns)

    @property
    def local_bytes(self) -> int:
        return 2 * self.depth * (self.height + self.span + 2 * QUAD) * 4


def choose(tilings: Sequence[Tiling], profile: DeviceProfile, product: Product) -> Schedule:
    """Take the tiling that should end soonest, and split the sum if the device has too few tiles."""
    batch, m, runs, run, n = map(nominal, product[:5])
    at_once = 2 * profile.compute_units

    def tiles(t: Tiling) -> int:
        return batch * ceil_div(m, t.height) * ceil_div(n, t.span)

    def splits(t: Tiling) -> int:
        return max(min(at_once * 256 // t.team // tiles(t), runs * run // 256), 1)

    def time(t: Tiling) -> float:
        loads = 8 / t.height + 8 / t.span + 1 / t.rows + 1 / t.columns  # Beside each multiply-add.
        idle = max(at_once * 128 / (tiles(t) * splits(t) * t.team), 1)
        return tiles(t) * t.height * t.span * (1 + 2 * loads) * idle

    best = min(
        (t for t in tilings if t.team <= profile.max_group and t.local_bytes <= profile.local_bytes), key=time
    )
    return Schedule(best, chunk_for(product, splits(best), best.depth))


class Slabs:
    """Brings one operand into local memory, `size` of its rows or columns by `depth` of the sum at a time."""

    def __init__(
        self,
        product: Contraction,
        x: Value,
        position: Callable[[Index, Index], Index],
        extent: int,
        first: Index,
        shape: tuple[int, int],
        team: int,
    ) -> None:
        self.body, self.x, self.position, self.extent, self.first = product.body, x, position, extent, first
        (self.size, self.depth), self.total = shape, product.a.shape[2] * product.a.shape[3]
        self.dtype, self.pitch = product.out.dtype, self.size + QUAD
        self.memory = self.body.local_array(ctype(self.dtype), 2 * self.depth * self.pitch)
        outer, k = Index.variable("outer", extent - 1), Index.variable("k", self.total - 1)
        self.along_k = are_neighbours(x, position(Index(), Index()), position(Index(), Index(1)))
        self.width = QUAD if self._has_quads(product, outer, k) else 1
        # Neighbouring work-items read neighbouring memory.
        across = (self.depth if self.along_k else self.size) // self.width
        self.count, self.team, self.across = self.size * self.depth // self.width, team, across
        self.waiting = [
            [self.body.variable(literal(0, self.dtype)) for _ in range(self.width)]
            for _ in range(ceil_div(self.count, team))
        ]

    def _has_quads(self, product: Contraction, outer: Index, k: Index) -> bool:
        length = self.total if self.along_k else self.extent
        quad = Index.variable("quad", length - QUAD, QUAD) + Index.lanes(QUAD)
        position = self.position(outer, quad) if self.along_k else self.position(quad, k)
        found = self.body.address(self.x, position) if divides(QUAD, length) else None
        if not found or found[0].dtype != self.dtype or not divides(QUAD, found[0].size):
            return False
        in_step = not product.chunk or product.a.shape[2] == 1 or divides(QUAD, product.a.shape[3])
        return in_step and found[1].lane_stride == 1 and found[1].first_lane.is_multiple_of(QUAD)

    def _shares(self) -> Iterator[tuple[list[Expr], Index, Index]]:
        """Yield this work-item's registers, each with where in the slab it starts: (outer, k)."""
        for turn, registers in enumerate(self.waiting):
            number = self.body.member(self.team) + turn * self.team
            short = (turn + 1) * self.team > self.count
            with (
                self.body.block(f"if ({self.body.text(number)} < {self.count})")
                if short
                else contextlib.nullcontext()
            ):
                slow, fast = divmod(number, self.across)
                yield (
                    (registers, slow, fast * self.width)
                    if self.along_k
                    else (registers, fast * self.width, slow)
                )

    def fetch(self, start: Index, stop: str) -> None:
        """Read the slab at `start` of the sum into registers."""
        body, lanes = self.body, Index.lanes(self.width)
        for registers, outer, k in self._shares():
            outer, k = self.first + outer, start + k
            body.line(" ".join(f"{register} = 0;" for register in registers))
            with body.block(f"if ({body.text(outer)} < {body.text(self.extent)} && {body.text(k)} < {stop})"):
                wide, deep = (1, self.width) if self.along_k else (self.width, 1)
                outer, k = body.named(outer, self.extent - wide, wide), body.named(k, self.total - deep, deep)
                place = self.position(outer, k + lanes) if self.along_k else self.position(outer + lanes, k)
                value = body.value(self.x, place)
                for register, part in zip(registers, (".x", ".y", ".z", ".w") if value.width > 1 else ("",)):
                    body.line(f"{register} = {value}{part};")

    def deposit(self, side: Index) -> None:
        for registers, outer, k in self._shares():
            for lane, register in enumerate(registers):
                self.body.write(
                    self.memory,
                    self.at(side, outer, k) + lane * (self.pitch if self.along_k else 1),
                    register,
                )

    def at(self, side: Index, outer: Index, k: Index) -> Index:
        return (side * self.depth + k) * self.pitch + outer


class Writer:
    """The loop over slabs. A skeleton with another way to multiply them replaces `multiply` and `unload`."""

    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        self.body, self.tiling = body, (tiling := group.anchor.params["tiling"])
        self.product = product = Contraction(body, group, tiling.height, tiling.span)
        product.place(body.item(product.tiles * tiling.team) // tiling.team)
        m, n, run = product.m, product.n, product.a.shape[3]
        self.top = body.named(product.down * tiling.height, rounded(m, tiling.height), tiling.height)
        self.left = body.named(product.across * tiling.span, rounded(n, tiling.span), tiling.span)

        def in_a(row: Index, k: Index) -> Index:
            return product.in_a(row, Index(), Index()) + k

        def in_b(column: Index, k: Index) -> Index:
            return product.in_b(Index(), Index(), column) + k * product.b.shape[3]

        self.a = Slabs(product, product.a, in_a, m, self.top, (tiling.height, tiling.depth), tiling.team)
        self.b = Slabs(product, product.b, in_b, n, self.left, (tiling.span, tiling.depth), tiling.team)
        self.chunk = product.chunk * (run if product.a.shape[2] != 1 else 1)

    def write(self) -> Geometry:
        body, depth, total = self.body, self.tiling.depth, self.a.total
        start, stop = self.product.split * self.chunk, body.text(total)
        if self.chunk:
            stop = body.let(f"min({body.text(start + self.chunk)}, {stop})").text
        self.begin()
        side = body.variable(literal(0, "int32"))
        # Each turn fetches one slab and multiplies the one before it, so there is one turn more than slabs.
        with body.loop(start, f"{stop} + {depth}", total + depth, depth) as turn:
            k = body.named(turn, total + depth)  # A split need not start at a multiple of the depth.
            now = body.named(body.variable(side), 1)
            self.a.fetch(k, stop)
            self.b.fetch(k, stop)
            with body.block(f"if ({body.text(k)} > {body.text(start)})"):
                self.multiply(now * -1 + 1)
            self.a.deposit(now)
            self.b.deposit(now)
            body.line(f"{side} ^= 1; {body.dialect.barrier}")
        self.unload()
        return self.product.geometry(self.tiling.team)

    def begin(self) -> None:
        tiling, zero = self.tiling, literal(0, self.product.out.dtype)
        self.y, self.x = divmod(self.body.member(tiling.team), tiling.span // tiling.columns)
        self.sums = [[self.body.variable(zero) for _ in range(tiling.columns)] for _ in range(tiling.rows)]

    @staticmethod
    def _own(member: Index, i: Index, size: int, share: int) -> Index:
        """A work-item's rows or columns come in quads, between the others', to avoid bank conflicts."""
        return i // QUAD * (size // share * QUAD) + member * QUAD + i % QUAD

    def multiply(self, side: Index) -> None:
        body, tiling = self.body, self.tiling

        def fragment(slabs: Slabs, member: Index, share: int) -> list[Expr]:
            places = [slabs.at(side, self._own(member, Index(i), slabs.size, share), k) for i in range(share)]
            return [body.fetch(slabs.memory, place, slabs.dtype) for place in places]

        body.line("#pragma unroll")
        with body.loop(0, tiling.depth, tiling.depth - 1) as k:
            rights = fragment(self.b, self.x, tiling.columns)
            for x, line in zip(fragment(self.a, self.y, tiling.rows), self.sums):
                body.line(" ".join(f"{total} += {x} * {y};" for total, y in zip(line, rights)))

    def unload(self) -> None:
        """Each turn, every work-item puts one of its rows where b's slabs were."""
        body, tiling, stage = self.body, self.tiling, self.b.memory
        with body.loop(0, tiling.rows, tiling.rows - 1) as i:
            for number, line in enumerate(self.sums):
                with body.block(f"if ({body.text(i)} == {number})"):
                    for j, total in enumerate(line):
                        column = self._own(self.x, Index(j), tiling.span, tiling.columns)
                        body.write(stage, self.y * tiling.span + column, total)
            self.drain(tiling.height // tiling.rows, lambda y: self._own(y, i, tiling.height, tiling.rows))

    def drain(self, count: int, row_of: Callable[[Index], Index]) -> None:
        """Finish the `count` rows that lie where b's slabs were; `row_of` says which rows of the tile."""
        body, product, span, team = self.body, self.product, self.tiling.span, self.tiling.team
        body.line(body.dialect.barrier)
        with body.loop(0, count * span, count * span - team, team) as turn:
            y, x = divmod(number := turn + body.member(team), span)
            row, column = self.top + row_of(y), self.left + x
            inside = (
                f"{body.text(row)} < {body.text(product.m)} && {body.text(column)} < {body.text(product.n)}"
            )
            with body.block(f"if ({inside})"):
                total = body.fetch(self.b.memory, number, self.b.dtype)
                product.finish(body.named(row, product.m - 1), body.named(column, product.n - 1), total)
        body.line(body.dialect.barrier)


def emit(body: Body, group: Group) -> Geometry:
    return Writer(body, group).write()


# These fit 64 work-items and 16 KiB, which is the least that makes a device a desktop one.
SMALL_TILINGS = (
    Tiling(height=64, span=64, depth=8, rows=8, columns=8),
    Tiling(height=32, span=32, depth=16, rows=4, columns=4),
    Tiling(height=64, span=16, depth=16, rows=4, columns=4),
    Tiling(height=16, span=64, depth=16, rows=4, columns=4),
)
