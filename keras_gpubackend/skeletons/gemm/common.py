"""What the skeletons of the matrix product share."""

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal, splat
from keras_gpubackend.ir import Value, nominal
from keras_gpubackend.ir.dim import are_same, ceil_div
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.ir.primitives.lowered import ARITHMETIC
from keras_gpubackend.skeletons.reductions import Reduction
from keras_gpubackend.target import GemmProblem, LaunchConfig

LONGEST_SUM = 4096  # For one accumulator; a longer sum is split, and so becomes a tree.


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    return body.target.gemm(group.anchor.params["format"]).emit(body, group)


def rounded(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def widened(body: Body, x: Expr, dtype: str) -> Expr:
    """Return an operand in the `dtype` of the sums: narrow unsigned integers are summed as signed ones."""
    return x if ctype(x.dtype) == ctype(dtype) else elementwise.emit(body, "cast", dtype, x)


def fewest_splits(length: int, slices: int) -> int:
    """Return the splits that keep a sum of `length` terms accurate."""
    return ceil_div(length, LONGEST_SUM * slices)


def chunk_for(product: GemmProblem, splits: int, unit: int, slices: int = 1) -> int:
    """Return the `chunk` that cuts the sum into about `splits`, or more if it is long; 0 for none."""
    runs, run = nominal(product.runs), nominal(product.run)
    splits = max(splits, fewest_splits(runs * run, slices))
    if splits <= 1 < fewest_splits(int(product.runs * product.run), slices):  # Accuracy is worth a build.
        return LONGEST_SUM * slices if product.runs == 1 else ceil_div(LONGEST_SUM * slices, run)
    if splits <= 1:
        return 0
    return ceil_div(runs, splits) if product.runs != 1 else rounded(ceil_div(run, splits), unit)


class Contraction:
    """A `contract` cut into tiles of `height` x `span` results; `place` says which one a work-item has."""

    def __init__(self, body: Body, group: Group, height: int, span: int) -> None:
        assert group.anchor
        self.body, self.group, self.chunk = body, group, group.anchor.params["chunk"]
        (self.a, self.b), [self.out] = group.anchor.inputs[:2], group.anchor.outputs
        splits, batch, self.m, self.n = self.out.shape
        self.unit = group.unit or self.n
        self.counts = ceil_div(self.m, height), ceil_div(self.unit, span)
        self.tiles = splits * batch * self.counts[0] * self.counts[1]
        self.format = group.anchor.params["format"]
        self.arithmetic = ARITHMETIC[self.format]
        reductions = [x for x in group.members if x.primitive.reduces]
        self.column_sums = [x for x in reductions if x.primitive.lowered]
        self.packs = next((Reduction(body, x) for x in reductions if x not in self.column_sums), None)
        self._words = [x for x in group.members if self.packs and not are_same([x.size], [self.out.size])]
        self._maps = [x for x in group.members if x not in self._words + self.column_sums]

    def place(self, tile: Index) -> None:
        """Set `split`, `batch`, and the tile's numbers `down` and `across`."""
        rest, self.across = divmod(tile, self.counts[1])
        self._matrix, self.down = divmod(rest, self.counts[0])
        batch = self.out.shape[1]
        self.split, self.batch = divmod(self._matrix, batch) if self.chunk else (Index(), self._matrix)

    def in_a(self, row: Index, run: Index, k: Index) -> Index:
        return flatten([self.batch, row, run, k], self.a.shape)

    def in_b(self, run: Index, k: Index, column: Index) -> Index:
        return flatten([self.batch, run, k, column], self.b.shape)

    def in_out(self, row: Index, column: Index) -> Index:
        return (self._matrix * self.m + row) * self.n + column

    def streams(self) -> list[Value]:
        """Return the buffers that the fused maps read or write at each result's own position."""
        reached, waiting = {}, list(self.group.members)
        while waiting:
            if (x := waiting.pop()) not in reached and are_same([x.size], [self.out.size]):
                reached[x] = self.body.is_loaded(x)
                if x.node and not reached[x] and x.primitive.keeps_order:
                    waiting += x.node.inputs
        return [x for x, is_loaded in reached.items() if is_loaded or x in self.group.outputs]

    def offset(self, x: Value, position: Index) -> Index | None:
        """Return where `x` lies in a buffer that needs no conversion, if it does."""
        found = self.body.address(x, position)
        return found[1] if found and found[0].dtype == self.out.dtype else None

    def element(self, x: Value, position: Index) -> Expr:
        return widened(self.body, splat(self.body.value(x, position), position.width), self.out.dtype)

    def add(self, total: Expr, x: object, y: object) -> str:
        """Return the statement that adds the term of one pair of elements to `total`."""
        term, function = total._replace(text=self.arithmetic.term.format(x, y)), self.arithmetic.function
        return f"{total} += {self.body.call(function, total.dtype, term) if function else term};"

    def finish(self, row: Index, column: Index, total: Expr) -> Expr | None:
        """Run the fused maps on one result, or a vector of them, and store.

        If the kernel also `packs` each 32 results into a word, return their terms of that sum.
        """
        position = self.in_out(row, column)
        self.body.bound[self.out] = total
        self.body.finish(self._maps, position)
        return splat(self.body.value(self.packs.operand, position), column.width) if self.packs else None

    def finish_word(self, row: Index, left: Index, terms: Expr) -> None:
        """Store the word of the 32 results from column `left` on. The lanes of `terms` add up to it."""
        assert self.packs
        [self.body.bound[self.packs.member]] = self.packs.across_lanes([terms])
        self.body.finish(self._words, self.in_out(row, left) // WORD_BITS)

    def finish_row(
        self, row: Index, left: Index, count: object, width: int, sums: Memory, start: Index
    ) -> None:
        """Finish `count` results from column `left` on, which lie in `sums` from `start`."""
        body, n, dtype = self.body, self.n, self.out.dtype
        if not self.packs:
            for j in body.sweep(Index(), count, n, width):
                column = body.named(left + j.first_lane, n - j.width, j.width) + Index.lanes(j.width)
                self.finish(row, column, body.fetch(sums, start + j, dtype))
            return
        with body.loop(0, count, n - WORD_BITS, WORD_BITS) as j:
            first = body.named(left + j, n - WORD_BITS, WORD_BITS)
            terms = body.snapshot(literal(0, "uint32", width))
            for bit in body.sweep(Index(), WORD_BITS, WORD_BITS, width):
                total = body.fetch(sums, start + j + bit, dtype)
                body.line(f"{terms} += {self.finish(row, first + bit, total)};")
            self.finish_word(row, first, terms)

    def launch_config(self, workgroup: int = 0) -> LaunchConfig:
        return LaunchConfig(
            "matmul",
            self.tiles * (workgroup or 1),
            self.arithmetic.operations * self.a.size * self.n,
            workgroup,
        )
