"""The description of a matrix instruction, from which the kernels for every vendor's matrix units are made.

The `lanes` work-items of a subgroup together compute c[m, n] += sum over k of a[m, k] * b[n, k]. Each holds a
*fragment* of each matrix. A fragment of a or b is a list of 32-bit words, which are filled with elements from
the low bits up. A fragment of c is a list of mutable variables of 32 bits, which are called the *sums*.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir import dtypes

CHUNK = 16  # The bytes of the widest load.
MOVES = {16: "uint4", 8: "uint2", 4: "uint", 2: "ushort", 1: "uchar"}  # The C type that copies so many bytes.

Fragment = Sequence[Expr]


class Layout(NamedTuple):
    """Which `elements` of a matrix each lane holds."""

    elements: int
    # Given a lane (an int or an `Index`) and an element's number, returns (m, k), (n, k) or (m, n).
    position: Callable[[Any, int], tuple[Any, Any]]

    def at(self, lane: Index, element: int) -> tuple[Index, Index]:
        first, second = self.position(lane, element)
        return Index() + first, Index() + second


@dataclass(frozen=True, eq=False, repr=False)
class MatrixInstruction:
    name: str
    dtype: str  # The type of a and b. "float32" stands for TF32.
    lanes: int
    a: Layout
    b: Layout
    c: Layout
    text: Callable[[Fragment, Fragment, Fragment], str]  # Given c, a and b, returns the statement.
    helpers: tuple[str, ...] = ()  # The declarations that `text` needs.
    attributes: str = ""  # What a kernel that uses it must pass on as `LaunchConfig.attributes`.
    # If the device only imitates one that has the instruction, `text` is a call of an emulation. Its a and b
    # are then one pointer each, to local memory that holds the subgroup's fragments, lane after lane.
    is_emulated: bool = False

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def shape(self) -> tuple[int, int, int]:
        """(m, n, k)."""
        last_m, last_k = self.a.position(self.lanes - 1, self.a.elements - 1)
        return last_m + 1, self.b.position(self.lanes - 1, self.b.elements - 1)[0] + 1, last_k + 1

    @functools.cached_property
    def sums_shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns in a lane's fragment of c, which lists them row by row."""
        rows = len({self.c.position(0, i)[0] for i in range(self.c.elements)})
        return rows, self.c.elements // rows

    @property
    def itemsize(self) -> int:
        return dtypes.NUMPY[self.dtype].itemsize

    def zeros(self, body: Body) -> Fragment:
        """Declare a fragment of c. As one vector, it stays in the adjacent registers that the unit needs."""
        dtype, count = "int32" if self.dtype == "int8" else "float32", self.c.elements
        if count <= 4:
            return [body.mutable(literal(0, dtype)) for _ in range(count)]
        return body.lanes(body.mutable(literal(0, dtype, count)), count)

    def read(
        self,
        body: Body,
        layout: Layout,
        lane: Index,
        element: Callable[[str, Index, Index], str],
        k_major: bool,
        interleaved: int = 1,
    ) -> Fragment:
        """Load a fragment of a or b from a matrix in memory, whose lines are aligned to `CHUNK` bytes.

        `element(ctype, mn, k)` is C for the `ctype` that starts at that element. Unless the matrix is
        `k_major`, its lines run along mn, and each has that many `interleaved` values of k.
        """
        positions, bits = [layout.at(lane, i) for i in range(layout.elements)], 8 * self.itemsize

        def are_adjacent(run: list[tuple[Index, Index]]) -> bool:
            (mn, k), depth = run[0], len(run) if k_major else min(len(run), interleaved)
            is_aligned = k.is_multiple_of(depth) and mn.is_multiple_of(len(run) // depth)
            return is_aligned and run == [(mn + i // depth, k + i % depth) for i in range(len(run))]

        count = min(CHUNK // self.itemsize, layout.elements)  # The elements that each load brings.
        while not all(are_adjacent(positions[i : i + count]) for i in range(0, layout.elements, count)):
            count //= 2
        texts = [element(MOVES[count * self.itemsize], *at) for at in positions[::count]]
        if (width := count * bits // 32) == 0:  # Each word is put together from narrower loads.
            shifted = [f"(uint){text} << {i * count * bits % 32}" for i, text in enumerate(texts)]
            step = 32 // (count * bits)
            texts, width = [" | ".join(shifted[i : i + step]) for i in range(0, len(texts), step)], 1
        vectors = [body.snapshot(Expr(text, "uint32", width)) for text in texts]
        return [word for vector in vectors for word in body.lanes(vector, width)]

    def multiply(
        self,
        body: Body,
        workgroup: int,
        c: Sequence[Sequence[Fragment]],
        a: Sequence[Fragment],
        b: Sequence[Fragment],
    ) -> None:
        """Add the product of a[i] and b[j] to c[i][j], for all i and j. The whole work-group must call it."""
        body.helpers.update(dict.fromkeys(self.helpers))
        if self.is_emulated:
            pointers = self._exchanged(body, workgroup, [*a, *b])
            a, b = pointers[: len(a)], pointers[len(a) :]
        for (i, left), (j, right) in itertools.product(enumerate(a), enumerate(b)):
            body.line(self.text(c[i][j], left, right))
        if self.is_emulated:
            body.barrier()

    def _exchanged(self, body: Body, workgroup: int, fragments: Sequence[Fragment]) -> list[Fragment]:
        """Put `fragments` in local memory. That stands in for registers, so it counts against no limit."""
        *starts, size = itertools.accumulate((len(x) * workgroup for x in fragments), initial=0)
        if ("exchange", size) not in body.scopes[0]:
            body.scopes[0]["exchange", size] = body.local_array("uint", size)
            body.local_bytes -= 4 * size
        memory: Memory = body.scopes[0]["exchange", size]
        local_id, pointers = body.local_id(workgroup), []
        for start, words in zip(starts, fragments):
            for i, word in enumerate(words):
                body.write(memory, local_id * len(words) + start + i, word)
            first = local_id // self.lanes * (self.lanes * len(words)) + start
            pointers.append(Expr(f"{memory.pointer} + {body.text(first)}", "uint32"))
        body.barrier()
        return [[pointer] for pointer in pointers]
