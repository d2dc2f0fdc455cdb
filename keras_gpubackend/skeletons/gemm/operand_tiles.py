"""Bringing an operand of the desktop product into local memory, a slab at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.codegen.index import LANE, Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.codegen.views import is_plain_view, source_position
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import are_same, ceil_div, divides
from keras_gpubackend.skeletons.gemm.common import Contraction, rounded

QUAD = 4  # The floats in 128 bits. Also the padding of a slab's rows, which spreads them over the banks.


class Operand(NamedTuple):
    """A tile takes `size` of the rows or columns of `x`. They are `parts` runs of `extent`, and it takes
    `reach` of each, from `first` on."""

    x: Value
    position: Callable[[Index, Index], Index]  # Of a row or column, and a place in the sum.
    extent: int
    first: Index
    size: int
    reach: int
    parts: int = 1


class Address(NamedTuple):
    """Where a read lies, provided that each coordinate in `bounds` is within its extent. Else it is 0."""

    stored: Value
    offset: Index
    bounds: list[tuple[Index, int]]


class Read(NamedTuple):
    """A vector at `offset` of `memory`, if `guard` holds. Its first `length` elements lie within the sum."""

    memory: Memory
    offset: Index
    guard: str
    length: object


class TileLoader:
    """A slab is `size` rows or columns by `depth` of the sum. They lie in `memory` from its word `base`."""

    def __init__(
        self, product: Contraction, operand: Operand, depth: int, workgroup: int, memory: Memory, base: int
    ) -> None:
        self.body, self.operand, self.x, self.size = product.body, operand, operand.x, operand.size
        self.depth, self.total = depth, product.a.shape[2] * product.a.shape[3]
        self.dtype, self.workgroup, self.memory, self.base = product.out.dtype, workgroup, memory, base
        corner, following = (self._locate(operand.position(Index(), Index(k))) for k in (0, 1))
        self.along_k = following.offset - corner.offset == Index(1)
        self.width = self.widest
        while self.width > 1 and not self._is_aligned(product):
            self.width //= 2
        self.count = self.size * depth // self.width
        self.waiting = [self.registers() for _ in range(ceil_div(self.count, workgroup))]

    def _locate(self, position: Index) -> Address:
        """A product's operand is a buffer, under plain views and padding with zeros."""
        x, bounds = self.x, []
        while not self.body.is_loaded(x):
            node = x.node
            assert node
            if is_plain_view(x):
                position = source_position(node, position)
            else:
                shape = node.inputs[0].shape
                at = [i - start for i, start in zip(unflatten(position, x.shape), node.params["starts"])]
                bounds += [(i, n) for i, n, whole in zip(at, shape, x.shape) if not are_same([n], [whole])]
                position = flatten(at, shape)
            x = node.inputs[0]
        return Address(x, position, bounds)

    def _source(self, outer: Index, k: Index) -> Address:
        """A vector that may run past the operand's end is known by its first element."""
        lanes, position = Index() if self._is_ragged else Index.lanes(self.width), self.operand.position
        return self._locate(position(outer, k + lanes) if self.along_k else position(outer + lanes, k))

    @property
    def _read_shape(self) -> tuple[int, int]:
        return (1, self.width) if self.along_k else (self.width, 1)

    @property
    def _is_ragged(self) -> bool:
        return not divides(self.width, self.total if self.along_k else self.operand.extent)

    def _last_start(self, extent: int, width: int) -> int:
        """Return a bound on where a vector starts along an axis."""
        return extent - (1 if self._is_ragged else width)

    def _is_aligned(self, product: Contraction) -> bool:
        (wide, deep), (runs, run), operand = self._read_shape, product.a.shape[2:], self.operand
        in_step = not product.chunk or runs == 1 or divides(deep, run)
        if self._is_ragged and not (self.reads_past_ends and operand.parts == 1):
            return False
        if not (in_step and divides(wide, operand.reach)):
            return False
        stored, offset, bounds = self._source(
            Index.variable("outer", self._last_start(operand.parts * operand.extent, wide), wide),
            Index.variable("k", self._last_start(self.total, deep), deep),
        )
        along = LANE if not self._is_ragged else "k" if self.along_k else "outer"
        return (
            divides(self.width, stored.size)  # It may be one of the rows that a loop has stacked.
            and offset.stride(along) == 1
            and offset.first_lane.is_multiple_of(self.width)
            and not any(i.depends_on(along) for i, _ in bounds)
        )

    def _shares(self) -> Iterator[tuple[list[Expr], Index, Index]]:
        """Yield this work-item's registers, each with where in the slab it starts: (outer, k)."""
        body, across = self.body, (self.depth if self.along_k else self.size) // self.width
        for turn, registers in enumerate(self.waiting):
            number = body.local_id(self.workgroup) + turn * self.workgroup  # Neighbours read neighbours.
            short = (turn + 1) * self.workgroup > self.count
            with (
                body.block(f"if ({body.text(number)} < {self.count})") if short else contextlib.nullcontext()
            ):
                slow, fast = divmod(number, across)
                outer, k = (slow, fast * self.width) if self.along_k else (fast * self.width, slow)
                yield registers, outer, k

    def _clamped(self, outer: Index) -> Index:
        """Return the row or column for `outer` of the slab. Beyond the operand's end the last one repeats."""
        body, operand, wide = self.body, self.operand, self._read_shape[0]
        part, outer = divmod(outer, operand.reach) if operand.parts > 1 else (Index(), outer)
        text = body.text(operand.first + outer)
        if not divides(operand.reach, operand.extent):
            text = f"min({text}, {body.text(rounded(operand.extent, wide) - wide)})"
        if operand.parts > 1:
            text += f" + min({body.text(part)}, {operand.parts - 1}) * {operand.extent}"
        return body.named(text, self._last_start(operand.parts * operand.extent, wide), wide)

    def fetch(self, side: Index, start: Index, stop: str) -> None:
        """Start reading the slab at `start` of the sum, for `side`. Nothing here waits for a read."""
        body, deep = self.body, self._read_shape[1]
        for registers, outer, k in self._shares():
            place = body.named(start + k, self._last_start(self.total, deep), deep)
            # The offset is worked out before the guard, where reads can share its divisions.
            stored, offset, bounds = self._source(self._clamped(outer), place)
            inside = [f"(uint){body.text(i)} < {body.text(n)}" for i, n in bounds]
            guard = " && ".join([f"{body.text(place)} < {stop}", *inside])
            is_cut = self.along_k and self._is_ragged
            count = f"min({stop} - {body.text(place)}, {deep})" if is_cut else self.width
            self.request(registers, Read(body.memory(stored), offset, guard, count), (side, outer, k))

    def deposit(self, side: Index) -> None:
        for registers, outer, k in self._shares():
            self.write(registers, (side, outer, k))

    # How slabs are held: in 32 bits, each step of the sum a row. A subclass may replace all that follows.

    @property
    def widest(self) -> int:
        """The elements in one read."""
        return QUAD

    @property
    def reads_past_ends(self) -> bool:
        """Whether `request` can cut a vector short, so that rows of any length are read in vectors."""
        return False

    def at(self, side: Index, outer: Index, k: Index) -> Index:
        return (side * self.depth + k) * (self.size + QUAD) + outer + self.base

    def registers(self) -> list[Expr]:
        """A narrow float waits as its bits."""
        dtype = "uint32" if self.x.dtype in NARROW_FLOATS else self.dtype
        return [self.body.snapshot(literal(0, dtype)) for _ in range(self.width)]

    def request(self, registers: list[Expr], read: Read, place: tuple[Index, ...]) -> None:
        """Read what is bound for `place`, a (side, outer, k), or take zeros."""
        body, memory, text = self.body, read.memory, self.body.read(read.memory, read.offset)
        statement = f"{registers[0]} = {text};"
        if self.width > 1:
            parts = " ".join(f"{register} = read.{lane};" for register, lane in zip(registers, "xyzw"))
            statement = f"{memory.element}{self.width} read = {text}; {parts}"
        body.line(" ".join(f"{register} = 0;" for register in registers))
        body.line(f"if ({read.guard}) {{ {statement} }}")

    def write(self, registers: list[Expr], place: tuple[Index, ...]) -> None:
        for lane, x in enumerate(registers):
            if self.x.dtype in NARROW_FLOATS:
                x = self.body.call(f"from_{self.x.dtype}", self.dtype, x)
            self.body.write(
                self.memory, self.at(*place) + lane * (self.size + QUAD if self.along_k else 1), x
            )
