"""Matmuls with a few rows (GEMV) on CPUs: `skeletons.gemm.matvec`, with one contiguous part of b per core.

Tile   A work-item owns `block_n` columns. If N is b's contiguous axis, the accumulators are an array in the
       L1 cache, and each pass over it adds a few rows of b. If K is, they are vectors in registers.
Edges  A block of k that is incomplete, or that crosses a quantisation group, is summed one term at a time.
"""

import contextlib
from collections.abc import Iterator

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, ctype, literal
from keras_gpubackend.ir import Graph, Value, nominal
from keras_gpubackend.ir.dim import are_same, ceil_div, divides
from keras_gpubackend.skeletons.gemm import matvec
from keras_gpubackend.skeletons.gemm.common import round_up
from keras_gpubackend.skeletons.gemm.matvec import BLOCK_K, MAX_ROWS, reduce_lanes
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton

MAX_BLOCK_N = 2048  # This many accumulators should stay in the L1 cache.
CACHED_BYTES, PREFETCH_BYTES = 2**15, 2**14  # A larger matrix than the first is prefetched this far ahead.
MIN_PARALLEL_WORK = 2**16  # Fewer multiply-adds end before a second core wakes.


def lower(build: Lowering, a: Value, b: Value, *, layout: matvec.Layout) -> Value:
    (batch, m, k), n, packed = a.shape, nominal(b.shape[2]), layout.packed
    if not layout.k_major:  # Split-K gives each core whole rows of b, which are contiguous.
        cores = ceil_div(build.target.profile.compute_units, nominal(batch) * ceil_div(n, MAX_BLOCK_N))
        splits = min(cores, matvec.FEW_SPLITS) if nominal(batch) * nominal(k) * n >= MIN_PARALLEL_WORK else 1
        return build("matvec", a, b, chunk=matvec.chunk_for(nominal(k), splits), layout=layout)
    if packed > 1 and divides(packed, k):  # Store `a` in the order in which b's packed values are decoded.
        parted = build.transpose(build.reshape(a, batch, m, k // packed, packed), 0, 1, 3, 2)
        a = build.reshape(build.transpose(build.stored(parted), 0, 1, 3, 2), batch, m, k)
    return build("matvec", matvec.materialized(build, a), b, chunk=0, layout=layout)


class _Matvecs(matvec.Matvecs):
    @property
    def cores_per_matrix(self) -> int:
        matrices, size = nominal(self.splits * self.batches), nominal(self.k * self.n)
        return ceil_div(self.body.target.profile.compute_units, matrices) if size >= MIN_PARALLEL_WORK else 1

    def prefetch(self) -> None:
        """Prefetch ahead of each vector of b just loaded. Rows are too short for the hardware prefetcher."""
        body, largest = self.body, max(self.body.group.inputs, key=lambda x: nominal(x.nbytes))
        for key in list(body.scopes[-1]):
            if key[0] is largest and key[1].width > 1 and nominal(largest.nbytes) > CACHED_BYTES:
                ahead = f"{body.text(key[1].first_lane)} + {PREFETCH_BYTES * largest.size // largest.nbytes}"
                body.line(f"PREFETCH({body.memory(largest).pointer} + {ahead});")

    def deinterleaved(self, position: Index) -> Iterator[Index]:
        """Split a wide vector into parts whose lanes are decoded alike, such as the low and high nibbles."""
        count, first = min(self.layout.packed, position.width), position.first_lane
        width = position.width // count
        stored = self.body.named(first // count, first.high // count, width) if count > 1 else first
        return ((stored + Index.lanes(width)) * count + part for part in range(count))

    @contextlib.contextmanager
    def fast_path(self, first: Index, count: int, stop: object, used: list[Index]) -> Iterator[None]:
        """Open a branch that takes `count` terms from `first` on, and then continues the loop around it.

        It runs if they all lie before `stop` and in one quantisation group, whose scales then load once.
        """
        body, group_ids = self.body, {}
        expression = Graph(body.group.inputs, [node.inputs[1] for node in self.nodes])
        tables = dict.fromkeys(node.inputs[1] for node in expression.nodes if node.primitive.is_gather)
        same = body.mutable(Expr(f"{body.text(first + count)} <= {body.text(stop)}", "bool"))
        for table in (x for x in tables if are_same([x.size], [self.k])):
            group_ids[table], width = body.mutable(literal(0, table.dtype)), min(count, 16)
            with body.when(same):
                body.assign(group_ids[table], body.value(table, first))
                parts = [body.value(table, first + i + Index.lanes(width)) for i in range(0, count, width)]
                differences = " | ".join(f"({body.splat(x, width)} ^ {group_ids[table]})" for x in parts)
                body.assign(same, f"!{reduce_lanes(body, body.let(differences, table.dtype, width), '|')}")
        with body.when(same):
            body.scopes[-1].update(
                ((table, k), body.freeze(x)) for table, x in group_ids.items() for k in used
            )
            yield
            body.line("continue;")


def emit(body: Body, group: Group) -> LaunchConfig:
    matvecs = _Matvecs(body)
    (_k_major if matvecs.layout.k_major else _n_major)(body, matvecs)
    return matvecs.config


def _n_major(body: Body, matvecs: _Matvecs) -> None:
    n, dtype, width = matvecs.n, matvecs.out.dtype, body.target.profile.vector_width
    wide, block_k = width * matvecs.layout.packed, BLOCK_K if matvecs.m == 1 else BLOCK_K // 2
    tiles_n = round_up(ceil_div(nominal(n), MAX_BLOCK_N), matvecs.cores_per_matrix)
    block_n = round_up(ceil_div(nominal(n), tiles_n), wide)
    left, start, stop = matvecs.set_tile(block_n)
    right = body.minimum(left + block_n, n)
    arrays = [body.array(ctype(dtype), block_n, "sums") for _ in matvecs.rows]

    def columns() -> Iterator[tuple[Index, Index]]:
        """Loop over the tile's vectors of columns. Yields each with its offset in the `arrays`."""
        for vector in body.vector_loop(left, right, n, wide):
            for part, column in enumerate(matvecs.deinterleaved(vector)):
                yield column, vector.first_lane - left + part * column.width + Index.lanes(column.width)

    def add(terms: list[tuple[Index, list[Expr]]]) -> None:
        for column, offset in columns():
            accumulators = [body.mutable(Expr(body.read(x, offset), dtype, offset.width)) for x in arrays]
            for k, a in terms:
                matvecs.multiply_add(accumulators, a, k, column)
            for array, total in zip(arrays, accumulators):
                body.write(array, offset, total)
            if offset.first_lane.is_multiple_of(wide):
                matvecs.prefetch()

    for offset in body.vector_loop(Index(), block_n, block_n, width):
        for array in arrays:
            body.write(array, offset, literal(0, dtype, width))
    with body.loop(start, stop, matvecs.k - 1, block_k) as first:
        whole = body.named(first, matvecs.k - block_k, block_k)
        ks = [whole + i for i in range(block_k)]
        with matvecs.fast_path(whole, block_k, stop, ks):
            a = [body.lanes(x, block_k) for x in matvecs.load_a(whole + Index.lanes(block_k))]
            add(list(zip(ks, map(list, zip(*a)))))
        with body.loop(first, body.minimum(first + block_k, stop), matvecs.k - 1) as k:
            add([(k, matvecs.load_a(k))])
    for column, offset in columns():
        matvecs.finish([body.fetch(array, offset, dtype) for array in arrays], column)


def _k_major(body: Body, matvecs: _Matvecs) -> None:
    """Compute the dot products of `thread_n` columns at once, so that they share the loads of a."""
    n, k, width = matvecs.n, matvecs.k, body.target.profile.vector_width
    block_k, thread_n = width * matvecs.layout.packed, MAX_ROWS // matvecs.m
    block_n = round_up(ceil_div(nominal(n), matvecs.cores_per_matrix), thread_n)
    left, _, _ = matvecs.set_tile(block_n)
    right = body.minimum(left + block_n, n)
    with body.loop(left, right, n - 1, thread_n) as j:
        columns = [body.named(f"min({body.text(j + i)}, {right} - 1)", n - 1) for i in range(thread_n)]
        vectors, scalars = ([matvecs.accumulators(lanes) for _ in columns] for lanes in (width, 1))

        def add(accumulators: list[list[Expr]], at: Index) -> None:
            for column, own in zip(columns, accumulators):
                matvecs.multiply_add(own, matvecs.load_a(at), at, column)

        with body.loop(0, k, k - 1, block_k) as first:
            whole = body.named(first, k - block_k, block_k)
            ks = list(matvecs.deinterleaved(whole + Index.lanes(block_k)))
            with matvecs.fast_path(whole, block_k, k, ks):
                for at in ks:
                    add(vectors, at)
                matvecs.prefetch()
            with body.loop(first, body.minimum(first + block_k, k), k - 1) as at:
                add(scalars, at)
        for column, lanes, rest in zip(columns, vectors, scalars):
            totals = [y._replace(text=f"{reduce_lanes(body, x, '+')} + {y}") for x, y in zip(lanes, rest)]
            with body.block():
                matvecs.finish(list(map(body.snapshot, totals)), column)


SKELETON = Skeleton(emit, lower)
