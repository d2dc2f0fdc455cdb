"""What all GEMM kernels share: the tile's position, the operands' indices, split-K and the epilogue."""

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal, splat
from keras_gpubackend.ir import Node, Value
from keras_gpubackend.ir.dim import are_same, ceil_div
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC
from keras_gpubackend.skeletons.reducers import Reduction
from keras_gpubackend.target import GemmProblem, LaunchConfig

MAX_SERIAL_TERMS = 4096  # The most terms for one accumulator. A longer sum is split, which keeps it accurate.


def emit(body: Body, group: Group) -> LaunchConfig:
    return body.target.gemm(node_of(body).params["format"]).emit(body, group)


def node_of(body: Body) -> Node:
    assert body.group.anchor
    return body.group.anchor


def problem_of(body: Body) -> GemmProblem:
    node = node_of(body)
    (batch, m, runs, run), n = node.inputs[0].shape, node.params["columns"]
    return GemmProblem(batch, m, runs, run, n, node.params["format"], invariant=False, transposed=False)


def round_up(n: int, unit: int) -> int:
    """Round `n` up to a multiple of `unit`."""
    return ceil_div(n, unit) * unit


def widened(body: Body, x: Expr, dtype: str) -> Expr:
    """Convert an operand to the accumulators' `dtype`. Narrow unsigned integers are summed as signed ones."""
    return x if ctype(x.dtype) == ctype(dtype) else elementwise.emit(body, "cast", dtype, x)


def min_splits(k: int, slices: int = 1) -> int:
    """Return the fewest splits that keep a sum of `k` terms accurate, if `slices` accumulators share each."""
    return ceil_div(k, MAX_SERIAL_TERMS * slices)


class GemmKernel:
    """The kernel of a `contract` node, whose result is cut into tiles of `block_m` x `block_n`."""

    def __init__(self, body: Body, block_m: int, block_n: int) -> None:
        self.body, self.group, node = body, body.group, node_of(body)
        self.tiling, self.chunk, self.format = (node.params[x] for x in ("tiling", "chunk", "format"))
        (self.a, self.b), [self.out] = node.inputs[:2], node.outputs
        (self.splits, self.batches, self.m, self.n), (self.runs, self.run) = self.out.shape, self.a.shape[2:]
        self.gate_width = self.group.gate_width or self.n  # Only a recurrent step has more than one gate.
        self.tiles_m, self.tiles_n = ceil_div(self.m, block_m), ceil_div(self.gate_width, block_n)
        self.tiles = self.splits * self.batches * self.tiles_m * self.tiles_n
        self.arithmetic, members = ARITHMETIC[self.format], self.group.members
        reductions = [x for x in members if x.primitive.reduces]
        self.column_sums = [x for x in reductions if x.primitive.lowered]
        # The reduction that packs 32 results into a word, if there is one.
        self.bit_packing = next((Reduction(body, x) for x in reductions if x not in self.column_sums), None)
        self._per_word = [x for x in members if self.bit_packing and not are_same([x.size], [self.out.size])]
        self._per_result = [x for x in members if x not in self._per_word + self.column_sums]

    def set_tile(self, number: Index) -> None:
        """Take the tile with this row-major `number`: set `split`, `batch`, `tile_m` and `tile_n`."""
        rest, self.tile_n = divmod(number, self.tiles_n)
        self._matrix, self.tile_m = divmod(rest, self.tiles_m)
        self.split, self.batch = divmod(self._matrix, self.batches) if self.chunk else (Index(), self._matrix)

    def in_a(self, row: Index, run: Index, k: Index) -> Index:
        return flatten([self.batch, row, run, k], self.a.shape)

    def in_b(self, run: Index, k: Index, column: Index) -> Index:
        return flatten([self.batch, run, k, column], self.b.shape)

    def in_out(self, row: Index, column: Index) -> Index:
        return (self._matrix * self.m + row) * self.n + column

    def epilogue_buffers(self) -> list[Value]:
        """Return the buffers that the epilogue reads or writes at each result's own position."""
        reached, waiting = {}, list(self.group.members)
        while waiting:
            if (x := waiting.pop()) not in reached and are_same([x.size], [self.out.size]):
                reached[x] = self.body.is_loaded(x)
                if x.node and not reached[x] and x.primitive.keeps_order:
                    waiting += x.node.inputs
        return [x for x, is_loaded in reached.items() if is_loaded or x in self.group.outputs]

    def element(self, x: Value, position: Index) -> Expr:
        return widened(self.body, splat(self.body.value(x, position), position.width), self.out.dtype)

    def multiply_add(self, accumulator: Expr, x: object, y: object) -> None:
        function = self.arithmetic.function
        term = accumulator._replace(text=self.arithmetic.term.format(x, y))
        self.body.accumulate(accumulator, self.body.call(function, term.dtype, term) if function else term)

    def finish(self, row: Index, column: Index, result: Expr) -> Expr | None:
        """Run the epilogue on a result, or a vector of them. With `bit_packing`, return its shifted bits."""
        position, packing = self.in_out(row, column), self.bit_packing
        self.body.computed[self.out] = result
        self.body.store_outputs(self._per_result, position)
        return splat(self.body.value(packing.operand, position), column.width) if packing else None

    def finish_word(self, row: Index, left: Index, bits: Expr) -> None:
        """Store the word of the 32 results from column `left` on, which is the sum of the lanes of `bits`."""
        assert self.bit_packing
        [self.body.computed[self.bit_packing.member]] = self.bit_packing.across_lanes([bits])
        self.body.store_outputs(self._per_word, self.in_out(row, left) // WORD_BITS)

    def finish_words(
        self, row: Index, left: Index, count: object, width: int, results: Memory, start: Index
    ) -> None:
        """Finish and pack `count` results from column `left` on, which lie in `results` from `start`."""
        body, n = self.body, self.n
        with body.loop(0, count, n - WORD_BITS, WORD_BITS) as j:
            first = body.named(left + j, n - WORD_BITS, WORD_BITS)
            bits = body.mutable(literal(0, "uint32", width))
            for bit in body.vector_loop(Index(), WORD_BITS, WORD_BITS, width):
                result = body.fetch(results, start + j + bit, self.out.dtype)
                body.accumulate(bits, self.finish(row, first + bit, result))
            self.finish_word(row, first, bits)

    def launch_config(self, workgroup: int = 0) -> LaunchConfig:
        work = self.arithmetic.operations * self.a.size * self.n
        return LaunchConfig("matmul", self.tiles * (workgroup or 1), work, workgroup)
