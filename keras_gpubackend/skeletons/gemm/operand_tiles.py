"""Copying the tiles of a GEMM's operand from global memory to shared memory, by way of registers.

The same code serves a and b, so `mn` is the index that is not k: a row of a, or a column of b.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.codegen.index import LANE, Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.codegen.views import is_plain_view, source_position
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import are_same, ceil_div, divides
from keras_gpubackend.skeletons.gemm.common import GemmKernel, round_up

QUAD = 4  # The floats in 128 bits. A tile's rows are also padded by this many, to avoid bank conflicts.
LINE_VECTORS = 8  # The 128-bit vectors in a line of the L1 cache.


class Span(NamedTuple):
    """The `size` rows of a, or columns of b, that one tile covers.

    The axis consists of `gates` parts of length `extent`, and the tile takes `per_gate` of each, from `first`
    on. Only the columns of a recurrent step have more than one gate.
    """

    position: Callable[[Index, Index], Index]  # Gives the operand's position for (mn, k).
    extent: int
    first: Index
    size: int
    per_gate: int
    gates: int = 1


class Load(NamedTuple):
    """The vector at `offset` of `memory`, or zeros unless `guard` holds. `length` elements lie within K."""

    memory: Memory
    offset: Index
    guard: str
    length: object


class TileLoader:
    """Loads `span.size` x `block_k` tiles of `x`. Their stages lie in `memory` from word `base` on."""

    # This is true if `load` obeys `Load.length`, so that rows of any length can be loaded in vectors.
    loads_partial_vectors = False

    def __init__(self, gemm: GemmKernel, x: Value, span: Span, memory: Memory, base: int) -> None:
        self.gemm, self.x, self.span, self.memory, self.base = gemm, x, span, memory, base
        self.body, self.k = gemm.body, gemm.runs * gemm.run
        self.block_k, self.workgroup = gemm.tiling.block_k, gemm.tiling.workgroup
        first, second = (self._locate(span.position(Index(), Index(k)))[1] for k in (0, 1))
        self.k_major = second - first == Index(1)  # Whether k is the contiguous axis in global memory.
        self.width = self.max_width
        while self.width > 1 and not self._is_aligned():
            self.width //= 2
        self.vectors = span.size * self.block_k // self.width
        self.in_flight = self.allocate_registers()

    def allocate_registers(self) -> list[list[Expr]]:
        """Declare the registers of each vector that this work-item copies."""
        return [self.registers() for _ in range(ceil_div(self.vectors, self.workgroup))]

    def _locate(self, position: Index) -> tuple[Value, Index, list[tuple[Index, int]]]:
        """Look through views and zero padding. Return the buffer, the offset in it, and bounds to check.

        The element is 0 unless each (coordinate, extent) of the bounds is in range.
        """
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
        return x, position, bounds

    def _vector_at(self, mn: Index, k: Index) -> Index:
        """Return a vector's position, or just its first lane's if it may run past the operand's end."""
        lanes = Index() if self._is_ragged else Index.lanes(self.width)
        return self.span.position(mn, k + lanes) if self.k_major else self.span.position(mn + lanes, k)

    @property
    def _vector_shape(self) -> tuple[int, int]:
        """Its length along mn and along k."""
        return (1, self.width) if self.k_major else (self.width, 1)

    @property
    def _is_ragged(self) -> bool:
        """Whether the contiguous axis ends within a vector."""
        return not divides(self.width, self.k if self.k_major else self.span.extent)

    def _last_start(self, extent: int, width: int) -> int:
        return extent - (1 if self._is_ragged else width)

    def _is_aligned(self) -> bool:
        """Say whether every vector of the current `width` is contiguous, aligned, and clear of padding."""
        (width_mn, width_k), gemm, span = self._vector_shape, self.gemm, self.span
        splits_are_aligned = not gemm.chunk or gemm.runs == 1 or divides(width_k, gemm.run)
        if self._is_ragged and not (self.loads_partial_vectors and span.gates == 1):
            return False
        if not (splits_are_aligned and divides(width_mn, span.per_gate)):
            return False
        mn = Index.variable("mn", self._last_start(span.gates * span.extent, width_mn), width_mn)
        k = Index.variable("k", self._last_start(self.k, width_k), width_k)
        stored, offset, bounds = self._locate(self._vector_at(mn, k))
        along = LANE if not self._is_ragged else "k" if self.k_major else "mn"
        return (
            divides(self.width, stored.size)  # The buffer may be one row of a loop's stacked buffer.
            and offset.stride(along) == 1
            and offset.first_lane.is_multiple_of(self.width)
            and not any(i.depends_on(along) for i, _ in bounds)
        )

    def _own_vectors(self) -> Iterator[tuple[list[Expr], Index, Index]]:
        """Yield the registers and the (mn, k) in the tile of each vector that this work-item copies.

        Neighbours copy a cache line between them. Beyond that a work-item's vectors have as few different k
        as possible, because a convolution needs divisions for each.
        """
        body, per_line = self.body, (self.block_k if self.k_major else self.span.size) // self.width
        lines = self.vectors // per_line
        neighbours = min(max(LINE_VECTORS * self.max_width // self.width, self.workgroup // lines), per_line)
        for i, registers in enumerate(self.in_flight):
            number = body.local_id(self.workgroup) + i * self.workgroup
            is_partial = (i + 1) * self.workgroup > self.vectors
            with body.when(is_partial and f"{body.text(number)} < {self.vectors}"):
                panel, slow = divmod(number // neighbours, lines)
                fast = panel * neighbours + number % neighbours
                mn, k = (slow, fast * self.width) if self.k_major else (fast * self.width, slow)
                yield registers, mn, k

    def _clamped(self, mn: Index) -> Index:
        """Turn the tile's `mn` into the operand's. Beyond the operand's end, the last one repeats."""
        body, span, width = self.body, self.span, self._vector_shape[0]
        gate, mn = divmod(mn, span.per_gate) if span.gates > 1 else (Index(), mn)
        text = body.text(span.first + mn)
        if not divides(span.per_gate, span.extent):
            text = f"min({text}, {body.text(round_up(span.extent, width) - width)})"
        if span.gates > 1:
            text += f" + min({body.text(gate)}, {span.gates - 1}) * {span.extent}"
        return body.named(text, self._last_start(span.gates * span.extent, width), width)

    def start_loads(self, stage: Index, start: Index, stop: object) -> None:
        """Issue the loads of the tile at k = `start`, for `stage`. Nothing here waits for them."""
        body, width_k = self.body, self._vector_shape[1]
        for registers, mn, k in self._own_vectors():
            global_k = body.named(start + k, self._last_start(self.k, width_k), width_k)
            # The offset is computed outside the guard, so that the loads can share its divisions.
            stored, offset, bounds = self._locate(self._vector_at(self._clamped(mn), global_k))
            inside = [f"(uint){body.text(i)} < {body.text(n)}" for i, n in bounds]
            guard = " && ".join([f"{body.text(global_k)} < {stop}", *inside])
            is_partial = self.k_major and self._is_ragged
            length = f"min({stop} - {body.text(global_k)}, {width_k})" if is_partial else self.width
            self.load(registers, Load(body.memory(stored), offset, guard, length), (stage, mn, k))

    def store_tile(self, stage: Index) -> None:
        for registers, mn, k in () if self.is_async else self._own_vectors():
            self.store(registers, (stage, mn, k))

    # The rest is the layout in shared memory, [stage][k][mn] in 32 bits. The tensor-core kernel overrides it.

    @property
    def max_width(self) -> int:
        return QUAD

    @property
    def is_async(self) -> bool:
        """Whether loads go straight to shared memory."""
        return False

    def at(self, stage: Index, mn: Index, k: Index) -> Index:
        return (stage * self.block_k + k) * (self.span.size + QUAD) + mn + self.base

    def registers(self) -> list[Expr]:
        """Declare the registers of one vector. A narrow float stays in raw bits until it is stored."""
        dtype = "uint32" if self.x.dtype in NARROW_FLOATS else self.gemm.out.dtype
        return [self.body.mutable(literal(0, dtype)) for _ in range(self.width)]

    def load(self, registers: list[Expr], load: Load, destination: tuple[Index, ...]) -> None:
        """Load the vector whose `destination` in shared memory is a (stage, mn, k)."""
        body, text = self.body, self.body.read(load.memory, load.offset)
        for register in registers:
            body.assign(register, 0)
        with body.when(load.guard):
            if self.width > 1:
                body.line(f"{load.memory.element}{self.width} read = {text};")
            for register, lane in zip(registers, "xyzw"):
                body.assign(register, f"read.{lane}" if self.width > 1 else text)

    def store(self, registers: list[Expr], destination: tuple[Index, ...]) -> None:
        stride = self.span.size + QUAD if self.k_major else 1
        for lane, x in enumerate(registers):
            if self.x.dtype in NARROW_FLOATS:
                x = self.body.call(f"from_{self.x.dtype}", self.gemm.out.dtype, x)
            self.body.write(self.memory, self.at(*destination) + lane * stride, x)
