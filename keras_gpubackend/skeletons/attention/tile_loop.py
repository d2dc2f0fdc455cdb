"""The main loop that the forward, dQ and dK/dV kernels of `flash.py` share, and their slow path for NaNs.

A work-group *owns* `block_m` of the `m` rows of the scores, and *streams* over the `n` columns. The rows are
queries and the columns are keys, except in the dK/dV kernel, whose tiles are `transposed`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index, unflatten
from keras_gpubackend.codegen.out_of_line import out_of_line
from keras_gpubackend.codegen.source import Expr, literal
from keras_gpubackend.ir import Node, Value
from keras_gpubackend.ir.dim import ceil_div, divides, gcd, is_one
from keras_gpubackend.skeletons.attention.common import ZERO, AttentionWriter, Pair
from keras_gpubackend.skeletons.attention.fma_tiles import Block, Fragment
from keras_gpubackend.target import LaunchConfig


class TileLoop(AttentionWriter):
    def __init__(self, body: Body, node: Node, owned: list[Value], streamed: list[Value]) -> None:
        super().__init__(body, node)
        self.streamed, self.transposed = streamed, node.op == "attention_dkdv"
        block_m, workgroup = self.tiling.block_m, self.tiling.workgroup
        (batch, self.m, heads, _), self.n = owned[0].shape, streamed[0].shape[1]
        blocks = ceil_div(self.m, block_m)
        self.items = batch * heads * blocks * workgroup
        # Without the local id, a compiler can see that the whole work-group takes the same branches.
        first = body.text(body.global_id(self.items) - body.local_id(workgroup))
        group = body.named(body.divided(first, "/", workgroup), batch * heads * blocks - 1)
        at = unflatten(group, (batch, heads, blocks))
        self.batch, self.head = body.named(at[0], batch - 1), body.named(at[1], heads - 1)
        # The longest causal loops start first.
        block = at[2] if self.transposed else at[2] * -1 + (blocks - 1)
        self.m_start = body.named(block * block_m, (blocks - 1) * block_m, block_m)
        self.owned = [Block(x, self.batch, self.head, self.m_start) for x in owned]
        self.tiles = self.tiling.tiles(body, self.owned, self.transposed)
        self.rows = [self._clamped(self.m_start + row, self.m, block_m) for row in self.tiles.rows]
        self.tiles.conditions = self._conditions

    def _conditions(self, column: Index) -> list[Expr]:
        if not self.has_masks:
            return []
        column = self._clamped(column, self.n, self.tiling.block_n)
        return self.score_mod(self._pair(self.query_head, self.rows[0], column)).conditions()

    def _clamped(self, i: Index, size: int, block: int) -> Index:
        return self.body.named(i, size - 1) if divides(block, size) else self.body.clamp(i, size - 1)

    def _pair(self, head: Index, row: Index, column: Index) -> Pair:
        return [self.batch, head, column, row] if self.transposed else [self.batch, head, row, column]

    def exp(self, x: str) -> Expr:
        return self.tiles.exp(x)

    def add_product(self, total: Expr, a: Expr, b: Expr) -> None:
        self.tiles.add_product(total, a, b)

    def below(self, a: object, b: object) -> str:
        return f"{self.body.text(a)} < {self.body.text(b)}"

    def causal_end(self) -> Expr:
        """Return the end of the keys that the work-group's queries may attend to."""
        end = Expr(self.body.text(self.n), "int32")
        return self.body.minimum(self.m_start + self.tiling.block_m, end) if self.pattern.is_causal else end

    def reduce_min(self, x: Expr) -> None:
        """Replace the variable `x` by its minimum over the work-group."""
        body, workgroup = self.body, self.tiling.workgroup
        shared = body.local_array("int", workgroup)
        body.barrier()
        body.write(shared, self.tiles.local_id, x)
        body.barrier()
        with body.loop(0, workgroup, workgroup - 1) as i:
            body.assign(x, body.minimum(x, body.read(shared, i)))

    @contextlib.contextmanager
    def over_tiles(self, start: object, stop: object, query_head: Index) -> Iterator[list[Block]]:
        """Loop from `start`, a multiple of `block_n`. Yields the current block of each streamed operand."""
        block_n, head = self.tiling.block_n, query_head if self.transposed else query_head // self.repeats

        def blocks_at(n_start: Index) -> list[Block]:
            return [Block(x, self.batch, head, n_start) for x in self.streamed]

        self.tiles.begin_loop(blocks_at, start, stop)
        with self.body.loop(start, stop, (ceil_div(self.n, block_n) - 1) * block_n, block_n) as self.n_start:
            self.query_head, blocks = query_head, blocks_at(self.n_start)
            self.tiles.begin_tile(blocks)
            yield blocks

    def pairs(self) -> Iterator[tuple[int, int, Pair]]:
        """Yield the row and column of each element in the work-item's fragment, and its query-key pair."""
        for j, offset in enumerate(self.tiles.columns):
            column = self._clamped(self.n_start + offset, self.n, self.tiling.block_n)
            for i, row in enumerate(self.rows):
                yield i, j, self._pair(self.query_head, row, column)

    def scores(self, streamed: Block) -> tuple[Fragment, dict[tuple[int, int], Expr | None]]:
        """Return the tile's masked scores, and the soft cap's tanh for each."""
        body, block_n, tanh = self.body, self.tiling.block_n, {}
        scores = self.tiles.matmul(self.owned[0], streamed)
        for i, j, pair in self.pairs():
            score, tanh[i, j] = self.score(self.score_mod(pair), scores[i][j], with_causal=False)
            body.assign(scores[i][j], score)
        if self.pattern.is_causal:  # Only a tile that reaches beyond the diagonal needs the causal mask.
            keys_end = self.m_start + self.tiling.block_m if self.transposed else self.n_start + block_n
            with body.when(self.below(self.n_start if self.transposed else self.m_start, keys_end - 1)):
                for i, j, pair in self.pairs():
                    mod = self.score_mod(pair)
                    body.assign(scores[i][j], mod.mask(scores[i][j], [mod.causal_condition()]))
        if not divides(block_n, self.n):  # Columns beyond the end get no weight, even in a fully masked row.
            with body.when(self.below(self.n, self.n_start + block_n)):
                for j, column in enumerate(self.tiles.columns):
                    with body.when(f"{body.text(self.n_start + column)} >= {body.text(self.n)}"):
                        for row in scores:
                            body.assign(row[j], literal(-math.inf, "float32"))
        return scores, tanh

    def store(self, y: Value, rows: Sequence[Index], acc: Fragment, factors: Sequence[Expr]) -> None:
        """Store each row of `acc` times its factor, if anything uses `y`."""
        body, block = self.body, Block(y, self.batch, self.head, self.m_start)
        width = gcd(self.tiling.vector_width(block.head_dim), block.head_dim)
        for row, totals, factor in zip(rows, acc, factors if y in body.group.outputs else ()):
            for j, d in enumerate(self.tiles.dims(block.head_dim)):
                if j % width == 0 and d.constant < block.head_dim:
                    with self.tiles.if_inside(block, row, d, width) as position:
                        lanes = [body.let(f"{total} * {factor}", y.dtype) for total in totals[j : j + width]]
                        body.store(y, position, body.packed(lanes) if width > 1 else lanes[0])

    def launch_config(self, suffix: str, head_dims: int) -> LaunchConfig:
        flops = self.flops(head_dims, skips_half=self.pattern.is_causal)
        kind = self.tiles.kernel_name + suffix
        return LaunchConfig(kind, self.items, flops, self.tiling.workgroup, self.tiles.attributes)

    # The slow path, which keeps a NaN or an infinity from passing through a masked pair.

    def non_finite_rows(self, y: Value, acc: Fragment) -> Expr | None:
        """Return a bit for each row of `acc` that is not finite, if a masked pair may be the cause."""
        if y not in self.body.group.outputs or not self.has_masks:
            return None
        totals = [self.body.snapshot(Expr(" + ".join(map(str, row)), "float32")) for row in acc]
        bits = (f"({x} - {x} == {ZERO} ? 0 : {1 << i})" for i, x in enumerate(totals))
        return self.body.snapshot(Expr(" | ".join(bits), "int32"))

    def recompute(
        self, y: Value, bad_rows: Expr | None, x: Value, factor: Expr, coefficient: Callable[..., Expr]
    ) -> None:
        """Store the `bad_rows` of `y` again, each as `factor` times a weighted sum of the rows of `x`.

        `coefficient` takes the row's number in the fragment and a pair. Its C may `continue` to skip it.
        """
        if not bad_rows:
            return
        body, rows, repeats = self.body, self.tiles.rows, self.repeats if self.transposed else 1
        with body.when(bad_rows), out_of_line(body), self.rolled_loop(len(rows)) as i:
            row = rows[0] + i * (rows[1] - rows[0]).constant if len(rows) > 1 else rows[0]
            m = body.text(self.m_start + row)
            with body.when(f"!({bad_rows} >> {body.text(i)} & 1) || {m} >= {body.text(self.m)}"):
                body.line("continue;")
            at, dims = body.named(m, self.m - 1), self.tiles.dims(x.shape[3])
            totals = [body.mutable(ZERO) for _ in dims]
            with self.rolled_loop(repeats * self.n) as step:
                repeat, column = (Index(), step) if is_one(repeats) else divmod(step, self.n)
                head = self.head * repeats + repeat
                weight = coefficient(i, self._pair(head, at, column))
                block = Block(x, self.batch, head if self.transposed else head // self.repeats, column)
                all_nan = body.mutable(literal(1, "bool"))
                for total, d in zip(totals, dims):
                    if d.constant < block.head_dim:
                        with self.tiles.if_inside(block, Index(), d) as position:
                            body.accumulate(total, weight, body.value(x, position))
                            body.assign(all_nan, f"{all_nan} & ({total} != {total})")
                with body.when(all_nan):
                    body.line("break;")
            self.store(y, [row], [totals], [factor])
