"""The matrix product for CPUs: out[m, n] = sum over k of a[m, k] * b[k, n].

Layouts  Only the operands' index functions know strides, so a convolution and both its gradients are this
         kernel too. An operand that suits the inner loop is read where it lies. Any other (transposed,
         narrow, far apart) is staged in private memory, a block at a time.
Tile     A work-item owns `height` x `span` results. It sums them `depth` elements at a time, in register
         tiles of `rows` x `vectors` vectors, and at the end runs the fused maps along each row.
Edges    A tile's rows beyond M repeat the last row or are zeros; its columns beyond N are zeros. Neither
         is stored.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_gpubackend.codegen.body import Body, Geometry
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index, flatten
from keras_gpubackend.codegen.source import Expr, ctype, literal, splat
from keras_gpubackend.codegen.target import Product, ProductSkeleton, Schedule
from keras_gpubackend.ir import Dim, Value, nominal
from keras_gpubackend.ir.dim import ceil_div, divides
from keras_gpubackend.runtime.profile import DeviceProfile

NEAR = 64  # Elements. Rows further apart than this crowd into a few sets of the cache.


class Tiling(NamedTuple):
    rows: int
    vectors: int
    width: int
    height: int
    span: int
    depth: int

    @property
    def panel(self) -> int:
        return self.vectors * self.width


def schedule(profile: DeviceProfile, product: Product) -> Schedule:
    batch, m, runs, run, n = map(nominal, product[:5])
    k, enough = runs * run, 4 * profile.compute_units
    width = profile.vector_width
    while width > 4 and width >= 2 * n:
        width //= 2
    # AVX2 has 16 vector registers; AVX-512 and NEON have 32.
    sums, vectors = (12, 2) if profile.vector_width == 8 else (24, 4)
    vectors = 8 if m == 1 else vectors
    vectors = min(range(vectors, 0, -1), key=lambda v: _rounded(n, v * width) * (1 + 0.4 / v))
    rows = min(sums // vectors, 8, m)
    if not isinstance(product.rows, Dim):
        rows = min(
            range(rows, rows * 2 // 3 - 1, -1), key=lambda r: _rounded(m, max(r, 1)) * (1 + 0.4 / max(r, 1))
        )
    panel = vectors * width
    packs = product.steady or (m > 1024 and k * n * batch <= 2**22)

    # With little to sum, the results should stay in the first-level cache until they are stored.
    span = _even_part(n, 256, panel)
    height = _even_part(m, 192 if k > 64 or not packs else max(4096 // span, 2 * rows), rows)
    chunk = 0
    if k > 2048 and batch * m * n <= 2**17 and not product.steady:
        chunk = max(1024 // run, 1) if runs > 1 else 1024
    others = batch * (ceil_div(runs if runs > 1 else run, chunk) if chunk else 1)
    while others * ceil_div(m, height) * ceil_div(n, span) < enough and batch * m * n * k > 2**17:
        if span > panel and (2 * span >= height or height <= 4 * rows):
            span = _even_part(n, span // 2, panel)
        elif height > 4 * rows:
            height = _even_part(m, height // 2, rows)
        else:
            break
    if math.lcm(rows, width) <= height < m or isinstance(product.rows, Dim):
        height = _rounded(height, math.lcm(rows, width))  # A transposed left operand is staged in vectors.
    return Schedule(Tiling(rows, vectors, width, height, span, 256), chunk, panel if packs else 0)


def _rounded(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


def _even_part(n: int, most: int, unit: int) -> int:
    """Return a multiple of `unit`, about `most` or less, that cuts `n` into nearly equal parts."""
    return _rounded(ceil_div(n, ceil_div(n, most)), unit)


class _Range(NamedTuple):
    """`count` positions of an axis of `extent`, from `start`; `count` is C, and at most `most`."""

    start: Index
    count: str
    most: int
    extent: int


class _Writer:
    def __init__(self, body: Body, group: Group) -> None:
        assert group.anchor
        self.body, self.group, self.node = body, group, group.anchor
        self.tiling: Tiling = self.node.params["tiling"]
        (self.a, self.b), [self.out] = self.node.inputs, self.node.outputs
        self.element = ctype(self.out.dtype)
        splits, batch, m, n = self.out.shape
        counts = [ceil_div(n, self.tiling.span), ceil_div(m, self.tiling.height)]
        self.items = splits * batch * counts[0] * counts[1]
        rest, across = divmod(body.item(self.items), counts[0])
        self.matrix, down = divmod(rest, counts[1])
        split, self.batch = (
            divmod(self.matrix, batch) if self.node.params["chunk"] else (Index(), self.matrix)
        )
        self.batch = self.batch if batch != 1 else Index()
        self.rows = self._part(down, self.tiling.height, m)
        self.columns = self._part(across, self.tiling.span, n)
        runs, run = self.a.shape[2:]
        chunk = self.node.params["chunk"]
        self.runs = self._part(split, chunk, runs) if chunk and runs != 1 else self._whole(runs)
        self.run = self._part(split, chunk, run) if chunk and runs == 1 else self._whole(run)

    def _whole(self, extent: int) -> _Range:
        return _Range(Index(), self.body.text(extent), extent, extent)

    def _part(self, number: Index, size: int, extent: int) -> _Range:
        if not isinstance(extent, Dim) and size >= extent:
            return self._whole(extent)
        start = self.body.named(number * size, extent - 1, size)
        left = f"min({size}, {self.body.text(extent)} - {self.body.text(start)})"
        return _Range(start, str(size) if divides(size, extent) else self.body.let(left).text, size, extent)

    @contextlib.contextmanager
    def _blocks(self, whole: _Range, size: int) -> Iterator[tuple[_Range, str]]:
        """Loop over `whole` in blocks. Yields the block, and C that is not 0 after the first."""
        if not isinstance(whole.most, Dim) and whole.most <= size:
            yield whole, ""
            return
        with self.body.loop(0, whole.count, whole.most - 1, size) as i:
            text = self.body.text(i)
            exact = divides(size, whole.most) and divides(size, whole.extent)
            count = str(size) if exact else self.body.let(f"min({size}, {whole.count} - {text})").text
            yield _Range(whole.start + i, count, size, whole.extent), text

    def _each(self, part: _Range, width: int = 1) -> Iterator[tuple[Index, Index]]:
        """Loop over `part`, which starts at a multiple of `width`. Yields (offset in it, position)."""
        if part.extent == 1:
            yield Index(), Index()
            return
        for offset in self.body.sweep(Index(), part.count, part.extent, width):
            if part.start == Index():
                yield offset, offset
            else:
                first = self.body.named(
                    part.start + offset.first_lane, part.extent - offset.width, offset.width
                )
                yield offset, first + Index.lanes(offset.width)

    def _array(self, name: str, size: int) -> str:
        self.body.line(f"{self.element} {name}[{size}] __attribute__((aligned(64)));")
        return name

    def _in_a(self, row: Index, run: Index, k: Index) -> Index:
        return flatten([self.batch, row, run, k], self.a.shape)

    def _in_b(self, run: Index, k: Index, column: Index) -> Index:
        return flatten([self.batch, run, k, column], self.b.shape)

    def _address(self, x: Value, position: Index) -> Index | None:
        found = self.body.address(x, position)
        return found[1] if found and found[0].dtype == self.out.dtype else None

    def _pointer(self, x: Value, position: Index) -> str:
        stored, offset = self.body.address(x, position) or (x, position)
        name = self.body.name("p")
        kind = f"{self.body.target.dialect.global_memory}const {self.element}"
        self.body.line(f"{kind} *{name} = {self.body.pointer(stored)} + {self.body.text(offset)};")
        return name

    def _stage(self, array: str, offset: Index, x: Value, position: Index) -> None:
        self.body.write(array, offset, splat(self.body.value(x, position), offset.width))

    def write(self) -> Geometry:
        body, tiling = self.body, self.tiling
        (_, m, runs, run), n, panel = self.a.shape, self.out.shape[3], tiling.panel
        row, r, k = (
            Index.variable(name, extent - 1) for name, extent in (("row", m), ("run", runs), ("k", run))
        )
        in_a = self._address(self.a, self._in_a(row, r, k))
        self.a_step = in_a.stride("k") if in_a else None
        self.a_by_rows = not (self.a_step and nominal(abs(self.a_step)) > NEAR)
        if not self.a_by_rows:
            self.a_step = None
        column = Index.variable("column", self.b.shape[3] - panel, panel) + Index.lanes(panel)
        in_b = self._address(self.b, self._in_b(r, k, column)) if divides(panel, self.b.shape[3]) else None
        self.b_step = in_b.stride("k") if in_b and in_b.lane_stride == 1 else None
        if self.b_step and nominal(abs(self.b_step)) > NEAR and nominal(m) > 2 * tiling.rows:
            self.b_step = None

        depth = tiling.depth
        self.length = depth if isinstance(run, Dim) else _even_part(run, depth, 1 if run <= depth else 16)
        together = 1 if isinstance(run, Dim) else min(max(depth // run, 1), nominal(runs))
        self.pitch = together * self.length
        self._array("sums", tiling.height * tiling.span)
        if self.a_step is None:
            self._array("left", (tiling.height + tiling.width) * self.pitch)
        if self.b_step is None:
            self._array("right", self.pitch * panel)

        with (
            self._blocks(self.runs, together) as (runs_now, later_run),
            self._blocks(self.run, self.length) as (run_now, later_k),
        ):
            if self.a_step is None:
                self._stage_left(runs_now, run_now)
            with body.loop(0, self.columns.count, tiling.span - panel, panel) as j:
                start = body.named(self.columns.start + j, _rounded(n, panel) - panel, panel)
                if self.b_step is None:
                    self._stage_right(runs_now, run_now, start)
                with body.loop(0, self.rows.count, tiling.height - tiling.rows, tiling.rows) as i:
                    self._tile(i, j, start, runs_now, run_now, " | ".join(filter(None, [later_run, later_k])))

        for i, row in self._each(self.rows):
            for j, column in self._each(self.columns, tiling.width):
                text = body.read("sums", i * tiling.span + j, self.element)
                body.bound[self.out] = body.variable(Expr(text, self.out.dtype, j.width))
                body.finish(self.group.members, (self.matrix * m + row) * n + column)
        return Geometry("matmul", self.items, 2 * self.a.size * n)

    def _left_offset(self, i: Index, depth: Index) -> Index:
        return (
            i * self.pitch + depth if self.a_by_rows else depth * (self.tiling.height + self.tiling.width) + i
        )

    def _stage_left(self, runs: _Range, run: _Range) -> None:
        body, width, rows = self.body, self.tiling.width, self.rows
        if self.a_by_rows:
            for i, row in self._each(rows):
                for r, which in self._each(runs):
                    for d, k in self._each(run, width):
                        self._stage(
                            "left",
                            self._left_offset(i, r * self.length + d),
                            self.a,
                            self._in_a(row, which, k),
                        )
        else:
            for r, which in self._each(runs):
                for d, k in self._each(run):
                    for i, row in self._each(rows, width if rows.start.is_multiple_of(width) else 1):
                        self._stage(
                            "left",
                            self._left_offset(i, r * self.length + d),
                            self.a,
                            self._in_a(row, which, k),
                        )
        if not divides(self.tiling.rows, rows.extent):
            end = f"({rows.count} + {self.tiling.rows - 1}) / {self.tiling.rows} * {self.tiling.rows}"
            with (
                body.loop(rows.count, end, self.tiling.height) as i,
                body.loop(0, self.pitch, self.pitch) as d,
            ):
                body.write("left", self._left_offset(i, d), 0)

    def _stage_right(self, runs: _Range, run: _Range, start: Index) -> None:
        body, panel, n = self.body, self.tiling.panel, self.b.shape[3]
        count = (
            str(panel)
            if divides(panel, n)
            else body.let(f"min({panel}, {body.text(n)} - {body.text(start)})").text
        )
        for r, which in self._each(runs):
            for d, k in self._each(run):
                line = (r * self.length + d) * panel
                if not divides(panel, n):
                    for v in range(0, panel, self.tiling.width):
                        offset = line + v + Index.lanes(self.tiling.width)
                        body.write("right", offset, literal(0, self.out.dtype, offset.width))
                for j, column in self._each(_Range(start, count, panel, n), self.tiling.width):
                    self._stage("right", line + j, self.b, self._in_b(which, k, column))

    def _tile(self, i: Index, j: Index, start: Index, runs: _Range, run: _Range, adds: str) -> None:
        body, tiling, dtype = self.body, self.tiling, self.out.dtype
        m, width, lanes = self.rows.extent, tiling.width, Index.lanes(tiling.width)
        rows = []
        if self.a_step is not None:
            for r in range(tiling.rows):
                text = body.text(self.rows.start + i + r)
                rows.append(
                    body.named(text if divides(tiling.rows, m) else f"min({text}, {body.text(m - 1)})", m - 1)
                )
        sums = [
            [body.variable(literal(0, dtype, width)) for _ in range(tiling.vectors)]
            for _ in range(tiling.rows)
        ]
        first = body.named(run.start, run.extent - 1) if run.start.terms else run.start
        for r, which in self._each(runs):
            left: Callable[[int, Index], str]
            if self.a_step is None:
                body.line(
                    f"const {self.element} *a = left + {body.text(self._left_offset(i, r * self.length))};"
                )
                left = lambda row, d: body.read("a", self._left_offset(Index(row), d), self.element)  # noqa: E731
            else:
                pointers, step = (
                    [self._pointer(self.a, self._in_a(row, which, first)) for row in rows],
                    self.a_step,
                )
                left = lambda row, d: body.read(pointers[row], d * step, self.element)  # noqa: E731, B023
            if self.b_step is None:
                right, pitch = f"(right + {body.text(r * self.length * tiling.panel)})", tiling.panel
            else:
                right, pitch = self._pointer(self.b, self._in_b(which, first, start)), self.b_step
            with body.loop(0, run.count, self.length - 1) as d:
                texts = [
                    body.read(right, d * pitch + v * width + lanes, self.element)
                    for v in range(tiling.vectors)
                ]
                vectors = [body.variable(Expr(text, dtype, width)) for text in texts]
                for row, line in enumerate(sums):
                    x = body.variable(Expr(left(row, d), dtype))
                    body.line(" ".join(f"{total} += {x} * {y};" for total, y in zip(line, vectors)))
        places = [
            (total, (i + row) * tiling.span + j + v * width + lanes)
            for row, line in enumerate(sums)
            for v, total in enumerate(line)
        ]
        if adds:
            with body.block(f"if ({adds})"):
                for total, offset in places:
                    body.line(f"{total} += {body.read('sums', offset, self.element)};")
        for total, offset in places:
            body.write("sums", offset, total)


SKELETON = ProductSkeleton(schedule, lambda body, group: _Writer(body, group).write(), pads_inline=False)
