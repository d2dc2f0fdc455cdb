"""A mixed-radix FFT for CPUs, for lengths that fit in cache and have no large prime factor.

A *line* is one 1-D signal. A work-item copies one line per vector lane into private memory, so no butterfly
crosses lanes and lines never mix. It transforms them in place, by decimation in frequency. That leaves the
bins in digit-reversed order, which a permutation table undoes as they are stored.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.index import Index
from keras_gpubackend.codegen.source import Expr, Memory, literal
from keras_gpubackend.codegen.views import are_consecutive
from keras_gpubackend.ir import Value
from keras_gpubackend.ir.dim import ceil_div
from keras_gpubackend.ir.primitives.lowered import roots_of_unity
from keras_gpubackend.skeletons.lowering import Lowering
from keras_gpubackend.target import LaunchConfig, Skeleton

LONGEST = 2048  # 16 lines of this length take 256 KiB.
LARGEST_RADIX = 127  # A pass costs about `radix` operations per element. Above this, Bluestein's is faster.

Complex = Sequence[object]  # C for the real and the imaginary part.
Position = Callable[[Index, Index], Index]  # Maps a lane and an index in its line to a tensor's position.


def _radices(n: int) -> list[int]:
    """Factor `n` into the radices of its passes. A factor that is too large is left out."""
    radices = []
    for radix in (*range(3, LARGEST_RADIX + 1, 2), 4, 2):
        while n % radix == 0:
            radices.append(radix)
            n //= radix
    return radices


def lower(build: Lowering, *z: Value, axis: int, n: int, bins: int, parts: int) -> list[Value] | None:
    shape, radices = z[0].shape, _radices(n)
    if n > LONGEST or math.prod(radices) != n:
        return None
    lines = math.prod(shape[:axis]), int(shape[axis]), int(math.prod(shape[axis + 1 :]))
    roots = roots_of_unity(np.arange(n), n).astype("complex64").view("float32")
    order = np.arange(n, dtype="int32").reshape(radices).T.reshape(n)
    operands = *map(build.constant, (roots, order)), *(build.reshape(x, *lines) for x in z)
    results = build.many("butterflies", *operands, bins=int(bins), parts=parts)
    return [build.reshape(y, *shape[:axis], bins, *shape[axis + 1 :]) for y in results]


class _Lines(NamedTuple):
    """A work-item's lines. Each element is a vector of real parts, then one of imaginary parts."""

    body: Body
    memory: Memory
    width: int

    def at(self, i: Index, part: Index | int) -> Index:
        return (i * 2 + part) * self.width + Index.lanes(self.width)

    def get(self, i: Index) -> Complex:
        return [self.body.fetch(self.memory, self.at(i, part), "float32") for part in range(2)]

    def put(self, i: Index, z: Complex) -> None:
        for part, x in enumerate(z):
            self.body.write(self.memory, self.at(i, part), x)

    def sum(self, a: Complex, sign: str, b: Complex) -> Complex:
        return [self.body.let(f"{x} {sign} {y}", "float32", self.width) for x, y in zip(a, b)]


def emit(body: Body, group: Group) -> LaunchConfig:
    assert group.anchor
    order, first = group.anchor.inputs[1:3]
    (outer, given, inner), n = first.shape, order.size
    width = body.target.profile.vector_width
    if inner == 1:
        items = ceil_div(outer, width)

        def position(length: int, lane: Index, i: Index) -> Index:
            """Lanes past the last row repeat that row."""
            row = f"min({body.text(body.global_id(items) * width + lane)}, {body.text(outer)} - 1)"
            return body.named(row, outer - 1) * length + i

        _emit_lines(body, group, width, position)
    else:
        width = min(width, 1 << inner.bit_length() - 1)
        blocks = inner // width
        items = outer * blocks
        row, block = divmod(body.global_id(items), blocks)

        def emit_at(column: Index) -> None:
            _emit_lines(body, group, width, lambda size, lane, i: (row * size + i) * inner + column + lane)

        if inner % width:  # The last vector overlaps the one before it, so one work-item computes both.
            with body.loop(0, f"1 + ({body.text(block)} == {blocks - 1})", 1) as repeat:
                emit_at(block * width + repeat * (inner % width))
        else:
            emit_at(block * width)
    return LaunchConfig("fourier", items, outer * inner * (given * group.cost + 4 * n * sum(_radices(n))))


def _emit_lines(body: Body, group: Group, width: int, position: Callable[[int, Index, Index], Index]) -> None:
    """Transform `width` lines. `position` takes their length, a lane and an index within the line."""
    assert group.anchor
    (roots, order, *inputs), outputs = group.anchor.inputs, group.anchor.outputs
    (_, given, inner), n, bins = inputs[0].shape, order.size, outputs[0].shape[1]
    lines = _Lines(body, body.array("float", 2 * n * width), width)
    are_rows = inner == 1 or are_consecutive(inputs[0], Index(), Index(inner))
    _load(lines, inputs, functools.partial(position, given), are_rows)
    for part in range(2):
        with body.loop(given * (part < len(inputs)), n, n - 1) as i:
            body.write(lines.memory, lines.at(i, part), literal(0, "float32", width))
    _transform(lines, roots, n)
    wanted = {part: y for part, y in enumerate(outputs) if y in group.outputs}
    _store(lines, wanted, order, functools.partial(position, bins), inner == 1)


def _load(lines: _Lines, z: list[Value], position: Position, are_rows: bool) -> None:
    """Copy the lines in. If they are contiguous rows, read `width` x `width` tiles and transpose them."""
    (body, memory, width), length = lines, z[0].shape[1]

    def copy(lane: Index, i: Index, offset: Index) -> None:
        for part, x in enumerate(z):
            value = body.value(x, position(lane, i))
            body.write(memory, offset + part * width, body.splat(value, offset.width))

    if not are_rows:
        with body.loop(0, length, length - 1) as i:
            copy(Index.lanes(width), i, lines.at(i, 0))
        return
    for _, i in body.overlapping_vector_loop(Index(), length, length, width, length):
        first = i.first_lane
        with body.loop(0, width, width - 1) as lane:
            copy(lane, i, lines.at(first + lane, 0) if i.width > 1 else lines.at(i, 0).first_lane + lane)
        if i.width > 1:
            with body.loop(0, len(z), 1) as part:
                _transpose(lines, [first + j for j in range(width)], lines, first, part)


def _store(lines: _Lines, z: dict[int, Value], order: Value, position: Position, are_rows: bool) -> None:
    (body, memory, width), bins = lines, next(iter(z.values())).shape[1]

    def copy(lane: Index, k: Index, source: Memory, offset: Index) -> None:
        for part, y in z.items():
            body.store(y, position(lane, k), body.fetch(source, offset + part * width, "float32"))

    def element(k: Index) -> Index:
        return body.named(body.value(order, k), order.size - 1)

    if not are_rows:
        with body.loop(0, bins, bins - 1) as k:
            copy(Index.lanes(width), k, memory, lines.at(element(k), 0))
        return
    tile = lines._replace(memory=body.array("float", 2 * width * width))
    for _, k in body.overlapping_vector_loop(Index(), bins, bins, width, bins):
        elements = [element(k.first_lane + j) for j in range(k.width)]
        if k.width > 1:
            with body.loop(min(z), max(z) + 1, 1) as part:
                _transpose(lines, elements, tile, Index(), part)
        with body.loop(0, width, width - 1) as lane:
            if k.width > 1:
                copy(lane, k, tile.memory, tile.at(lane, 0))
            else:
                copy(lane, k, memory, lines.at(elements[0], 0).first_lane + lane)


def _transpose(source: _Lines, elements: list[Index], target: _Lines, first: Index, part: Index) -> None:
    body = source.body
    vectors = [body.fetch(source.memory, source.at(i, part), "float32") for i in elements]
    for j, vector in enumerate(body.transposed(vectors)):
        body.write(target.memory, target.at(first + j, part), vector)


def _transform(lines: _Lines, roots: Value, n: int) -> None:
    """A pass splits each block into `radix` parts of `span`. Equal radices share a loop, for less code."""
    body, blocks = lines.body, 1

    def twiddle(power: Index) -> Complex:
        return body.value(roots, power * 2), body.value(roots, power * 2 + 1)

    for radix, passes in itertools.groupby(_radices(n)):
        last = blocks * radix ** len(list(passes))
        start = f"int blocks = {blocks}, span = {n // blocks // radix}"
        with (
            body.block(f"for ({start}; blocks < {last}; blocks *= {radix}, span /= {radix})"),
            body.block(f"for (int block = 0; block < {n}; block += {radix} * span)"),
            body.block("for (int j = 0; j < span; j++)"),
        ):

            def element(k: object) -> Index:
                return body.named(f"block + j + {body.text(k)} * span", n - 1)

            def finish(k: object, z: Complex) -> None:
                if k != 0:
                    (a, b), (c, s) = z, twiddle(body.named(f"j * blocks * {body.text(k)}", n - 1))
                    z = f"{a} * {c} - {b} * {s}", f"{a} * {s} + {b} * {c}"
                lines.put(element(k), z)

            if radix % 2:
                _odd_butterfly(lines, radix, element, finish, lambda k: twiddle(k * (n // radix)))  # noqa: B023
            else:
                for k, z in enumerate(_even_butterfly(lines, [lines.get(element(k)) for k in range(radix)])):
                    finish(k, z)
        blocks = last


def _even_butterfly(lines: _Lines, z: list[Complex]) -> list[Complex]:
    """Return the DFT of two or four elements."""
    if len(z) == 2:
        return [lines.sum(z[0], sign, z[1]) for sign in "+-"]
    (a, b), (c, d) = _even_butterfly(lines, z[::2]), _even_butterfly(lines, z[1::2])
    first, second = _even_butterfly(lines, [a, c]), _even_butterfly(lines, [b, (d[1], f"-{d[0]}")])
    return [first[0], second[0], first[1], second[1]]


def _odd_butterfly(
    lines: _Lines,
    radix: int,
    element: Callable[[object], Index],
    finish: Callable[[object, Complex], None],
    twiddle: Callable[[Index], Complex],
) -> None:
    """Elements q and -q have conjugate twiddles, so their sum needs only cosines, their difference sines."""
    body, half, width = lines.body, radix // 2, lines.width
    folded = lines._replace(memory=body.array("float", 4 * half * width))

    def variables(z: Complex) -> list[Expr]:
        return [body.mutable(Expr(str(x), "float32", width)) for x in z]

    def accumulate(total: list[Expr], z: Complex, factor: object = "1.0f") -> None:
        for part, x in zip(total, z):
            body.accumulate(part, x, factor)

    total = variables(first := lines.get(element(0)))
    with body.loop(0, half, half - 1) as q:
        a, b = lines.get(element(q + 1)), lines.get(element(q * -1 + (radix - 1)))
        folded.put(q * 2, lines.sum(a, "+", b))
        folded.put(q * 2 + 1, lines.sum(a, "-", b))
        accumulate(total, lines.sum(a, "+", b))
    finish(0, total)
    with body.loop(1, half + 1, half) as k:
        even, odd, power = variables(first), variables(("0.0f", "0.0f")), body.mutable(literal(0, "int32"))
        with body.loop(0, half, half - 1) as q:
            body.accumulate(power, f"{body.text(k)} - ({power} + {body.text(k)} < {radix} ? 0 : {radix})")
            cosine, sine = twiddle(body.named(power, radix - 1))
            accumulate(even, folded.get(q * 2), cosine)
            accumulate(odd, folded.get(q * 2 + 1), sine)
        for bin, sign in ((k, "+"), (k * -1 + radix, "-")):
            finish(bin, lines.sum(even, sign, (f"-{odd[1]}", odd[0])))


SKELETONS = {"dft": Skeleton(emit, lower), "butterflies": Skeleton(emit)}
