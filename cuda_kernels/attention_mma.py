"""The products inside attention's kernels on tensor cores, for float16 and bfloat16 from sm_80.

Layouts  As in `attention_tiles`, but lines stay in 16 bits and come into shared memory whole: the group's own
         once, and the other side's into two buffers in turn, a tile ahead of their use.
Tile     A warp owns 8 * `rows` rows. Within each 8 x 8 of a grid, lane l has row l / 4, and column l % 4 * 2
         and the next. `mma.sync` takes its left operand so too, so weights never leave their registers.
Edges    As in `attention_tiles`.
"""

from collections.abc import Callable, Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.skeletons.attention import fma_products
from keras_gpubackend.skeletons.attention.fma_products import Grid, Lines
from keras_gpubackend.target.profile import DeviceProfile

from . import ptx
from .gemm_mma import PIECE
from .ptx import MOVES, WARP

DTYPES = ("float16", "bfloat16")
OCTET = 8  # The elements in 128 bits. Also the padding of a line, so that eight lie in different banks.


def _padded(depth: int) -> int:
    return ceil_div(depth, PIECE) * PIECE


class Tiling(fma_products.Tiling):
    def width(self, depth: int) -> int:
        return 2

    def share(self, depth: int) -> int:
        return _padded(depth) // self.across

    def local_bytes(self, own: Sequence[int], other: Sequence[int]) -> int:
        counts = (self.height, own), (2 * self.span, other)
        return sum(2 * n * (_padded(d) + OCTET) for n, depths in counts for d in depths)

    def room(self, profile: DeviceProfile) -> int:
        return profile.usable_local_bytes

    def tiles(self, body: Body, own: Sequence[Lines]) -> "Tiles":
        return Tiles(body, self, own)


class Tiles(fma_products.Tiles):
    kind = "attention_mma"

    def allocate(self, own: Sequence[Lines]) -> None:
        self.dtype, self.top = own[0].x.dtype, self.y // 8 * (8 * self.tiling.rows)
        self.rows = [self.top + self.y % 8 + 8 * i for i in range(self.tiling.rows)]
        self.columns = self.depths(self.tiling.span)
        self.own = {lines: self._slab(lines, self.tiling.height) for lines in dict.fromkeys(own)}
        for lines, slab in self.own.items():
            self._bring(slab, lines, self.tiling.height)

    def depths(self, depth: int) -> list[Index]:
        return [self.x * 2 + (j // 2 * 8 + j % 2) for j in range(self.tiling.share(depth))]

    def begin(self, lines_at: Callable[[Index], list[Lines]], start: object, stop: object) -> None:
        body, self._lines_at, self._stop = self.body, lines_at, stop
        self._buffers = {
            lines.x: self._slab(lines, 2 * self.tiling.span) for lines in dict.fromkeys(lines_at(Index()))
        }
        self._side = body.snapshot(literal(0, "int32"))
        body.barrier()  # An earlier walk may have had the same buffers.
        self._prefetch(body.snapshot(Expr(body.text(start), "int32")))

    def advance(self, others: Sequence[Lines]) -> None:
        body = self.body
        if body.target.profile.async_copies:
            ptx.commit_copies(body)
            ptx.wait_for_copies(body, 0)
        body.barrier()
        self.others = {lines: self._buffer(lines) for lines in others}
        body.line(f"{self._side} ^= 1;")
        self._prefetch(others[0].first + self.tiling.span)

    def _buffer(self, lines: Lines) -> Memory:
        """Return the one of an operand's two buffers whose turn it is."""
        both, words = self._buffers[lines.x], self.tiling.span * (_padded(lines.depth) + OCTET) // 2
        return both._replace(pointer=f"({both.pointer} + {self.body.snapshot(self._side)} * {words})")

    def _prefetch(self, first: object) -> None:
        body, span, extent = self.body, self.tiling.span, self._lines_at(Index())[0].x.shape[1]
        with body.block(f"if ({body.text(first)} < {body.text(self._stop)})"):
            for lines in dict.fromkeys(
                self._lines_at(body.named(first, (ceil_div(extent, span) - 1) * span, span))
            ):
                self._bring(self._buffer(lines), lines, span)

    def product(self, own: Lines, other: Lines) -> Grid:
        grid, depth, slab = self.zeros(self.tiling.columns), own.depth, self.others[other]
        self.body.line("#pragma unroll")
        with self.body.loop(0, _padded(depth), _padded(depth) - PIECE, PIECE) as d:
            lefts = [
                self._piece(self.own[own], depth, self.top + 8 * i, d, True) for i in range(0, len(grid), 2)
            ]
            for j in range(0, self.tiling.columns, 4):
                self._multiply(grid, j, lefts, self._piece(slab, depth, Index(4 * j), d, False))
        return grid

    def accumulate(self, sums: Grid, weights: Grid, other: Lines) -> None:
        slab = self.others[other]
        for k in range(0, self.tiling.columns, 4):
            lefts = [
                [self._packed(*line[at : at + 2]) for at in (k, k + 2) for line in weights[i : i + 2]]
                for i in range(0, len(weights), 2)
            ]
            for j in range(0, len(sums[0]), 4):
                right = self._piece(slab, other.depth, Index(4 * k), Index(4 * j), True, transposed=True)
                self._multiply(sums, j, lefts, right)

    def exp(self, x: str) -> Expr:
        """By the hardware's power of two, whose error is far below a half type's."""
        power = self.body.snapshot(literal(0, "float32"))
        self.body.line(f'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"({power}) : "f"(({x}) * 1.44269504f));')
        return power

    def _slab(self, lines: Lines, count: int) -> Memory:
        return ptx.dynamic_shared(self.body, 2 * count * (_padded(lines.depth) + OCTET))

    def _bring(self, slab: Memory, lines: Lines, count: int) -> None:
        body, pitch, width = self.body, _padded(lines.depth) + OCTET, OCTET if self._is_aligned(lines) else 1
        is_async, element = body.target.profile.async_copies, MOVES[2 * width]
        body.line("#pragma unroll" if width > 1 else fma_products.ROLLED)
        with self.pieces(count, _padded(lines.depth), width) as (line, d):
            to = f"({element} *)((ushort *){slab.pointer} + {body.text(line * pitch + d)})"
            with self.inside(lines, line, d, width) as position:
                if width == OCTET and (found := body.address(lines.x, position)):
                    source = f"{body.memory(found[0]).pointer} + {body.text(found[1].first_lane)}"
                    if is_async:
                        ptx.copy_async(body, self._address(slab, line * pitch + d), source, 16, 16)
                    else:
                        body.line(f"*{to} = *(const uint4 *)({source});")
                else:
                    bits = body.call(f"to_{lines.x.dtype}", "uint32", body.value(lines.x, position))
                    body.line(f"*{to} = {bits};")
            body.line(f"else *{to} = {element}{{}};")

    def _is_aligned(self, lines: Lines) -> bool:
        if lines.depth % OCTET:
            return False
        line, d = (
            Index.variable("line", lines.x.shape[1] - 1),
            Index.variable("d", lines.depth - OCTET, OCTET),
        )
        if not (found := self.body.address(lines.x, lines.position(line, d + Index.lanes(OCTET)))):
            return False
        stored, offset = found  # It may be one of the rows that a loop has stacked.
        return (
            divides(OCTET, stored.size)
            and offset.lane_stride == 1
            and offset.first_lane.is_multiple_of(OCTET)
        )

    def _piece(
        self, slab: Memory, depth: int, line: Index, d: Index, lines_first: bool, transposed: bool = False
    ) -> list[Expr]:
        """Read 16 lines x 16 of the depth as four matrices of 8 x 8. Each lane points at one line.

        They come in the order in which `mma` wants them in adjacent registers, so that none has to be moved.
        """
        body, (matrix, own) = self.body, divmod(self.member % WARP, 8)
        down, along = divmod(matrix, 2)[:: -1 if lines_first else 1]
        offset = (line + down * 8 + own) * (_padded(depth) + OCTET) + d + along * 8
        return ptx.load_matrices(body, self._address(slab, offset), transposed)

    def _address(self, slab: Memory, offset: Index) -> str:
        return f"{ptx.shared_address(self.body, slab)} + {self.body.text(offset * 2)}"

    def _packed(self, low: Expr, high: Expr) -> Expr:
        word = self.body.snapshot(literal(0, "uint32"))
        text = f"cvt.rn.{ptx.TYPES[self.dtype]}x2.f32 %0, %1, %2;"
        self.body.line(f'asm("{text}" : "=r"({word}) : "f"({high}), "f"({low}));')
        return word

    def _multiply(self, sums: Grid, j: int, lefts: list[list[Expr]], right: list[Expr]) -> None:
        """Add to the 16 columns that are a work-item's four from `j`."""
        for i, left in enumerate(lefts):
            for half in (0, 1):
                totals = [x for line in sums[2 * i : 2 * i + 2] for x in line[j + 2 * half :][:2]]
                ptx.mma(self.body, self.dtype, totals, left, right[2 * half :][:2])


TILINGS = tuple(
    Tiling(height, span, rows, columns=span // 4)
    for height, span, rows in [(128, 64, 4), (64, 64, 2), (64, 32, 2), (64, 16, 2), (32, 32, 2), (32, 16, 2)]
)
