"""The matmuls of attention for a single query, as in decoding. Nothing is read twice, so nothing is tiled.

For the scores, each work-item takes one key. For the output, adjacent work-items take the vectors of one
value, and the keys are split between such sets of work-items, as in split-K. The splits are added at the end.
Masked keys and values are not read, so a cache costs only what has been filled.
"""

from collections.abc import Sequence

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr
from keras_gpubackend.ir import Value, is_dynamic, nominal
from keras_gpubackend.ir.dim import is_one
from keras_gpubackend.ir.primitives.attention import Pattern
from keras_gpubackend.skeletons.attention import decoding
from keras_gpubackend.skeletons.attention.fma_tiles import QUAD, Block, Fragment, Tiles, Tiling
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.skeletons.reducers import butterfly_exchange

WORKGROUP = 256
MAX_KEYS = 1024  # For one work-group. With more, unfused attention is faster, since it spreads them.


def lower(build: Lowering, inputs: Sequence[Value], pattern: Pattern) -> Value | None:
    query, _, value, *_ = inputs = decoding.without_repeats(build, inputs)
    dims_fit = all(not is_dynamic(n) and n % QUAD == 0 and n <= 256 for n in (query.shape[3], value.shape[3]))
    if not (dims_fit and is_one(query.shape[1]) and build.target.group >= WORKGROUP):
        return None
    keys, tiling = nominal(value.shape[1]), RowTiling(block_m=1, block_n=WORKGROUP, thread_m=1, thread_n=1)
    if keys <= MAX_KEYS:
        return decoding.attend(build, inputs, pattern, tiling, 1)
    splits = keys // WORKGROUP
    can_split = decoding.can_split(inputs, pattern, splits)
    return decoding.attend(build, inputs, pattern, tiling, splits) if can_split else None


class RowTiling(Tiling):
    def vector_width(self, head_dim: int) -> int:
        return QUAD

    def tiles(self, body: Body, owned: Sequence[Block], transposed: bool) -> Tiles:
        return _Row(body, self, owned, transposed)


class _Row(Tiles):
    kernel_name = "attention_row"

    def allocate(self, owned: Sequence[Block]) -> None:
        self.rows, self.columns = [Index()], [self.local_id]
        self.shared = self.body.local_array("float", WORKGROUP * QUAD)

    def reduce_rows(self, combine: str, values: list[Expr]) -> None:
        for _, [theirs] in butterfly_exchange(self.body, values, WORKGROUP):
            self.body.assign(values[0], combine.format(values[0], theirs))

    def matmul(self, owned: Block, streamed: Block) -> Fragment:
        body, [[total]] = self.body, self.zeros(1)
        is_allowed = self.conditions(streamed.start + self.local_id)
        with self.if_inside(streamed, self.local_id, Index()) as key, body.when(*is_allowed):
            body.line("#pragma unroll 4")
            with body.loop(0, owned.head_dim, owned.head_dim - QUAD, QUAD) as d:
                left = body.value(owned.x, owned.position(owned.start, d + Index.lanes(QUAD)))
                right = body.value(streamed.x, key + d + Index.lanes(QUAD))
                for a, b in zip(body.lanes(left, QUAD), body.lanes(right, QUAD)):
                    body.accumulate(total, a, b)
        return [[total]]

    def accumulate(self, acc: Fragment, weights: Fragment, streamed: Block, are_small: bool) -> None:
        body, self.vectors = self.body, streamed.head_dim // QUAD
        (split, vector), splits = divmod(self.local_id, self.vectors), WORKGROUP // self.vectors
        first_key = body.let(f"{body.text(split)} < {splits} ? {body.text(split)} : {WORKGROUP}")
        body.barrier()
        body.write(self.shared, self.local_id, weights[0][0])
        body.barrier()
        body.line("#pragma unroll 4")
        with body.loop(first_key, WORKGROUP, WORKGROUP - 1, splits) as step:
            key = body.named(step, WORKGROUP - 1)
            # A masked key has a weight only while its query is fully masked.
            is_allowed = " && ".join(map(str, self.conditions(streamed.start + key)))
            is_needed = is_allowed and f"({body.read(self.shared, key)} != 0.0f || ({is_allowed}))"
            with self.if_inside(streamed, key, vector * QUAD, QUAD) as position, body.when(is_needed):
                for total, x in zip(acc[0], body.lanes(body.value(streamed.x, position), QUAD)):
                    body.accumulate(total, body.read(self.shared, key), x)

    def reduce_accumulators(self, acc: Fragment) -> None:
        body, own = self.body, self.local_id * QUAD
        for j, total in enumerate(acc[0]):
            body.write(self.shared, own + j, total)
        body.barrier()
        splits = f"({body.text(self.local_id)} < {self.vectors} ? {WORKGROUP // self.vectors} : 0)"
        with body.loop(1, splits, WORKGROUP) as split:
            for j, total in enumerate(acc[0]):
                body.accumulate(total, body.read(self.shared, split * (self.vectors * QUAD) + own + j))
