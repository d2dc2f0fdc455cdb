"""Matrix-vector products for CPUs. Each core streams one contiguous stretch of the matrix."""

import contextlib
from collections.abc import Iterator

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, ctype, literal
from keras_gpubackend.ir import Graph, Value, nominal
from keras_gpubackend.ir.dim import are_same, ceil_div, divides
from keras_gpubackend.skeletons.gemm import matvec
from keras_gpubackend.skeletons.gemm.common import rounded
from keras_gpubackend.skeletons.gemm.matvec import BLOCK, MOST_ROWS, folded
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton

SPAN = 2048  # The most running sums of one work-item, which should stay in the L1 cache.
CACHED, AHEAD = 2**15, 2**14  # Bytes: a matrix that needs no prefetching, and how far that goes.
SHARED_WORK = 2**16  # Less is done before a second core wakes.


def lower(build: Lowering, a: Value, b: Value, *, layout: matvec.Layout) -> Value:
    (batch, m, k), n, phases = a.shape, nominal(b.shape[2]), layout.phases
    if not layout.along_sum:  # The cores take rows of b, and not columns.
        cores = ceil_div(build.target.profile.compute_units, nominal(batch) * ceil_div(n, SPAN))
        splits = min(cores, matvec.FEW_SPLITS) if nominal(batch) * nominal(k) * n >= SHARED_WORK else 1
        return build("matvec", a, b, chunk=matvec.chunk_for(nominal(k), splits), layout=layout)
    if phases > 1 and divides(phases, k):  # Store `a` in the order in which b's packed elements are decoded.
        parted = build.transpose(build.reshape(a, batch, m, k // phases, phases), 0, 1, 3, 2)
        a = build.reshape(build.transpose(build.stored(parted), 0, 1, 3, 2), batch, m, k)
    return build("matvec", matvec.materialized(build, a), b, chunk=0, layout=layout)


class _Products(matvec.Products):
    def prefetch(self) -> None:
        """Ask for what lies some way past each vector just loaded. Rows are too short for a CPU to guess."""
        body = self.body
        largest = max(self.group.inputs, key=lambda x: nominal(x.nbytes))
        for key in list(body.scopes[-1]):
            if key[0] is largest and key[1].width > 1 and nominal(largest.nbytes) > CACHED:
                ahead = f"{body.text(key[1].first_lane)} + {AHEAD * largest.size // largest.nbytes}"
                body.line(f"PREFETCH({body.memory(largest).pointer} + {ahead});")

    def phases(self, position: Index) -> Iterator[Index]:
        """Part a wide vector's lanes so that those of each part decode their stored elements alike."""
        count, first = min(self.layout.phases, position.width), position.first_lane
        width = position.width // count
        stored = self.body.named(first // count, first.high // count, width) if count > 1 else first
        return ((stored + Index.lanes(width)) * count + phase for phase in range(count))

    @contextlib.contextmanager
    def in_one_group(self, first: Index, count: int, stop: object, used: list[Index]) -> Iterator[None]:
        """Open a block for when `count` terms are there and share their scales, which then load once."""
        body, firsts = self.body, {}
        expression = Graph(self.group.inputs, [node.inputs[1] for node in self.nodes])
        tables = dict.fromkeys(node.inputs[1] for node in expression.nodes if node.primitive.looks_up)
        same = body.snapshot(Expr(f"{body.text(first + count)} <= {body.text(stop)}", "bool"))
        for table in (x for x in tables if are_same([x.size], [self.k])):
            firsts[table], width = body.snapshot(literal(0, table.dtype)), min(count, 16)
            with body.block(f"if ({same})"):
                body.line(f"{firsts[table]} = {body.value(table, first)};")
                parts = [body.value(table, first + i + Index.lanes(width)) for i in range(0, count, width)]
                differences = " | ".join(f"({body.splat(x, width)} ^ {firsts[table]})" for x in parts)
                body.line(f"{same} = !{folded(body, body.let(differences, table.dtype, width), '|')};")
        with body.block(f"if ({same})"):
            body.scopes[-1].update(((table, k), x) for table, x in firsts.items() for k in used)
            yield


def emit(body: Body, group: Group) -> LaunchConfig:
    products = _Products(body, group)
    return (_along_sum if products.layout.along_sum else _across)(body, products)


def _parts(body: Body, products: _Products) -> int:
    """Return into how many parts to cut each matrix, so that every core has one."""
    matrices, size = (nominal(n) for n in (products.splits * products.batches, products.k * products.n))
    return ceil_div(body.target.profile.compute_units, matrices) if size >= SHARED_WORK else 1


def _across(body: Body, products: _Products) -> LaunchConfig:
    n, dtype, width = products.n, products.out.dtype, body.target.profile.vector_width
    wide, block = width * products.layout.phases, BLOCK if products.m == 1 else BLOCK // 2
    parts = _parts(body, products)
    span = rounded(ceil_div(nominal(n), rounded(ceil_div(nominal(n), SPAN), parts)), wide)
    items = products.splits * products.batches * ceil_div(n, span)
    matrix, strip = divmod(body.global_id(items), ceil_div(n, span))
    (start, stop), left = products.place(matrix), strip * span
    right = body.let(f"min({body.text(left + span)}, {body.text(n)})")
    arrays = [body.array(ctype(dtype), span, "sums") for _ in products.rows]

    def columns() -> Iterator[tuple[Index, Index]]:
        for vector in body.sweep(left, right, n, wide):
            for phase, column in enumerate(products.phases(vector)):
                yield column, vector.first_lane - left + phase * column.width + Index.lanes(column.width)

    def add(terms: list[tuple[Index, list[Expr]]]) -> None:
        for column, slot in columns():
            sums = [body.fetch(array, slot, dtype) for array in arrays]
            for k, factors in terms:
                products.add(sums, factors, k, column)
            for array, total in zip(arrays, sums):
                body.write(array, slot, total)
            if slot.first_lane.is_multiple_of(wide):
                products.prefetch()

    for slot in body.sweep(Index(), span, span, width):
        for array in arrays:
            body.write(array, slot, literal(0, dtype, width))
    with body.loop(start, stop, products.k - 1, block) as first:
        whole = body.named(first, products.k - block, block)
        places = [whole + i for i in range(block)]
        with products.in_one_group(whole, block, stop, places):
            factors = [body.lanes(x, block) for x in products.left(whole + Index.lanes(block))]
            add(list(zip(places, map(list, zip(*factors)))))
            body.line("continue;")
        with body.loop(first, f"min({body.text(first + block)}, {body.text(stop)})", products.k - 1) as k:
            add([(k, products.left(k))])
    for column, slot in columns():
        products.finish([body.fetch(array, slot, dtype) for array in arrays], column)
    return products.launch_config(items)


def _along_sum(body: Body, products: _Products) -> LaunchConfig:
    """Several columns go at once, to share the loads of a."""
    n, k, width = products.n, products.k, body.target.profile.vector_width
    wide, together = width * products.layout.phases, MOST_ROWS // products.m
    span = rounded(ceil_div(nominal(n), _parts(body, products)), together)
    items = products.batches * ceil_div(n, span)
    matrix, strip = divmod(body.global_id(items), ceil_div(n, span))
    products.place(matrix)
    right = body.let(f"min({body.text(strip * span + span)}, {body.text(n)})")
    with body.loop(strip * span, right, n - 1, together) as left:
        columns = [body.named(f"min({body.text(left + i)}, {right} - 1)", n - 1) for i in range(together)]
        vectors, scalars = ([products.zeros(lanes) for _ in columns] for lanes in (width, 1))

        def add(sums: list[list[Expr]], at: Index) -> None:
            for column, totals in zip(columns, sums):
                products.add(totals, products.left(at), at, column)

        with body.loop(0, k, k - 1, wide) as first:
            whole = body.named(first, k - wide, wide)
            places = list(products.phases(whole + Index.lanes(wide)))
            with products.in_one_group(whole, wide, k, places):
                for at in places:
                    add(vectors, at)
                products.prefetch()
                body.line("continue;")
            with body.loop(first, f"min({body.text(first + wide)}, {body.text(k)})", k - 1) as at:
                add(scalars, at)
        for column, lanes, rest in zip(columns, vectors, scalars):
            totals = [y._replace(text=f"{folded(body, x, '+')} + {y}") for x, y in zip(lanes, rest)]
            with body.block():
                products.finish(list(map(body.snapshot, totals)), column)
    return products.launch_config(items)


SKELETON = Skeleton(emit, lower)
