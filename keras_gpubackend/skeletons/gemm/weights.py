"""Reading the right operand of a `matvec` as it is stored: plain, in words of four int8, or quantized.

The operand is an ordinary fused expression, and `Body.value` can evaluate any. This module knows shorter ways
for the parts that quantized formats share. A *run* is a stretch of k within one quantization group.
"""

import functools
import itertools
from typing import NamedTuple

from keras_gpubackend.codegen import elementwise
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.codegen.source import Expr, Memory, ctype, literal
from keras_gpubackend.codegen.views import is_plain_view, source_position, viewed
from keras_gpubackend.ir import Graph, Kind, Value, dtypes, nominal
from keras_gpubackend.ir.builder import number
from keras_gpubackend.ir.dim import are_same, divides
from keras_gpubackend.skeletons.gemm.common import widened

WORD = 4  # The bytes in a word. No format packs more values than this into a byte, except as a fallback.
MAX_NODES = 200  # The search through an operand's expression stops after this many.
MAX_DEPTH = 16  # No quantized format has its scales or its codes further down in the expression.
BYTE_TYPES = ("int8", "uint8")
MANTISSA_BITS, EXPONENT_BIAS = 23, 127


class Layout(NamedTuple):
    k_major: bool  # Whether b's contiguous axis is K, and not N.
    packed: int = 1  # The number of values in one stored element, such as two int4 in a byte.
    is_quantized: bool = False  # Whether b is computed from a buffer of bytes, rather than being one.

    def parts(self, first: Index, width: int, count: int) -> list[Index]:
        """Cut `count` vectors from `first` on, so that each one's lanes decode alike, as low nibbles do."""
        packed = self.packed
        return [
            first + (Index.lanes(width) + v // packed * width) * packed + v % packed for v in range(count)
        ]


def largest_source(
    b: Value, positions: list[Index], body: Body | None = None
) -> tuple[Value, list[Index], int]:
    """Trace `positions` to the largest buffer that `b` is computed from.

    Return it, the positions in it, and the number of values that each of its elements is unpacked into.
    """
    waiting, ends = [(b, positions, 1)], []
    for x, at, packed in waiting:
        node = x.node
        if node is None or len(waiting) > MAX_NODES or (body and body.is_loaded(x)):
            ends.append((x, at, packed))
        elif is_plain_view(x):
            waiting.append((node.inputs[0], [source_position(node, each) for each in at], packed))
        elif node.kind is Kind.ELEMENTWISE and not node.primitive.lowered:
            waiting += [(y, at, packed) for y in node.inputs]
        elif node.op == "concatenate" and x.shape[node.params["axis"]] == len(node.inputs) <= WORD:
            part = node.inputs[0]
            waiting.append(
                (part, [flatten(unflatten(each, x.shape), part.shape) for each in at], len(node.inputs))
            )
        elif not node.primitive.is_gather:
            ends.append((x, at, packed))
    return max(ends, key=lambda end: nominal(end[0].nbytes), default=(b, positions, 1))


def layout_of(b: Value) -> Layout:
    """Find the contiguous axis of a (batch, k, n) operand, by tracing steps along each to its buffer."""
    n = b.shape[2]
    source, at, packed = largest_source(b, [Index(i) for i in (0, WORD, WORD * n, 1, n)])
    step_n, step_k, next_n, next_k = (abs(nominal((each - at[0]).constant)) for each in at[1:])
    k_major = step_k < step_n
    shares_element = (next_k if k_major else next_n) == 0 and WORD % packed == 0
    shares_element &= divides(packed, b.shape[1 if k_major else 2])
    return Layout(
        k_major, packed if shares_element else 1, source.dtype in BYTE_TYPES and source is not viewed(b)
    )


def has_words(body: Body, a: Value, b: Value, k: Index, column: Index, width: int) -> bool:
    """Say whether a and b are stored int8 with aligned words, and b has `width` in a row at this position."""

    def are_words(x: Value, at: list[Index], width: int) -> bool:
        found = body.address(x, flatten([batch, *at], x.shape) + Index.lanes(WORD * width))
        return bool(
            found and found[1].lane_stride == 1 and body.memory(found[0]).alignment_at(found[1]) >= WORD
        )

    if a.dtype != "int8" or not divides(WORD, length := a.shape[2]):
        return False
    batch, row = Index.variable("g", a.shape[0] - 1), Index.variable("m", a.shape[1] - 1)
    return are_words(a, [row, Index.variable("k", length - WORD, WORD)], 1) and are_words(
        b, [k, column], width
    )


def load_words(body: Body, x: Value, first: Index, width: int) -> Expr:
    """Read `width` words of an operand that `has_words`."""
    found = body.address(x, first)
    assert found
    bytes_ = body.pointer_at(body.memory(found[0]), found[1])
    cast = body.dialect.pointer_cast.format(space=bytes_.space, type="const int")
    return body.fetch(Memory(f"({cast}{bytes_.pointer})", "int", bytes_.space), Index.lanes(width), "int32")


def transposed_bytes(body: Body, rows: list[Expr]) -> list[Expr]:
    """Transpose the 4 x 4 bytes that four words hold, in each lane, by swapping halves and then bytes."""
    width = rows[0].width
    rows = [body.let(f"as_{ctype('uint32', width)}({x})", "uint32", width) for x in rows]
    for distance, mask in ((2, "0x0000ffffu"), (1, "0x00ff00ffu")):
        for i in (i for i in range(WORD) if not i & distance):
            x, y, bits = rows[i], rows[i + distance], 8 * distance
            rows[i] = body.let(f"({x} & {mask}) | ({y} << {bits} & ~{mask})", "uint32", width)
            rows[i + distance] = body.let(f"({x} >> {bits} & {mask}) | ({y} & ~{mask})", "uint32", width)
    return [body.let(f"as_{ctype('int32', width)}({x})", "int32", width) for x in rows]


def reduce_lanes(body: Body, x: Expr, operator: str) -> Expr:
    """Combine the lanes of `x` as a tree, into a new mutable variable."""
    while x.width > 1 and not body.dialect.lanewise:
        half = x.width // 2
        upper = ", ".join(body.lane(x, lane) for lane in range(half, x.width))
        x = body.snapshot(Expr(f"{x}.lo {operator} ({ctype(x.dtype, half)})({upper})", x.dtype, half))
    return body.mutable(Expr(f" {operator} ".join(map(str, body.lanes(x, x.width))), x.dtype))


class _Place(NamedTuple):
    """A value of the operand's expression, with three positions in it."""

    x: Value
    at: Index  # The one that is being read.
    first: Index  # That for the first k of the run.
    general: Index  # That for any k and any column.


class Weights:
    """The operand `b`, of shape (batch, k, n). Its `tables` map k to a quantization group."""

    def __init__(self, body: Body, b: Value, layout: Layout, batch: Index, dtype: str) -> None:
        self.body, self.b, self.layout, self.batch, self.dtype = body, b, layout, batch, dtype
        self._variables = [Index.variable(name, n - 1) for name, n in zip(("g", "k", "n"), b.shape)]
        gathers = (node for node in Graph(body.group.inputs, [b]).nodes if node.primitive.is_gather)
        indices = (viewed(node.inputs[1]) for node in gathers)
        tables = (x for x in indices if are_same([x.size], [b.shape[1]]))
        self.tables = list(dict.fromkeys(tables)) if layout.is_quantized else []

    def is_mixed(self, first: Index, start: Index, count: int, width: int) -> Expr:
        """Return 0 if `count` terms from `start` on, or the last ones, are all in the group of `first`."""
        body, width, differences = self.body, min(count, width), []
        for i in range(0, count, width):
            at = body.clamp(start + i, self.b.shape[1] - width) + Index.lanes(width)
            for table in self.tables:
                pair = body.value(table, at), body.value(table, first)
                differences.append(body.splat(elementwise.emit(body, "xor", "int32", *pair), width))
        either = functools.reduce(functools.partial(elementwise.emit, body, "or", "int32"), differences)
        return reduce_lanes(body, either, "|")

    def position(self, k: Index, column: Index) -> Index:
        return flatten([self.batch, k, column], self.b.shape)

    def load(self, k: Index, column: Index, first: Index, scaled: bool = True) -> Expr:
        """Read b at k, which is in the run that starts at `first`. Unless `scaled`, leave out its `scale`."""
        place = self._root(k, column, first)
        if not scaled and (factors := self._factors(place)):
            place = factors[0]
        x = self._value(place, MAX_DEPTH if self.layout.is_quantized else 0)
        return self.body.splat(widened(self.body, x, self.dtype), max(k.width, column.width))

    def scale(self, column: Index, first: Index) -> Expr | None:
        """Return the factor that the whole run shares, if it may be applied to the run's sum instead."""
        place = self._root(first, column, first)
        return self._scale(place, factors[1]) if (factors := self._factors(place)) else None

    def parameters(self, k: Index, column: Index) -> list[tuple[Value, Index]]:
        """Return each buffer that is indexed by the quantization group, and its offset for this element."""
        body, found, waiting = self.body, [], [self._root(k, column, k)] if self.tables else []
        for place in itertools.islice(waiting, MAX_NODES):
            x = place.x
            if not (x.node and x.primitive.is_gather) or body.is_loaded(x):
                waiting += self._operands(place)
                continue
            (table, indices), (row, offset) = x.node.inputs, divmod(place.at, x.shape[2])
            group = body.clamp(f"max({body.value(indices, row)}, 0)", table.shape[1] - 1)
            found.append(body.address(table, flatten([row // indices.shape[1], group, offset], table.shape)))
        return list(filter(None, found))

    def _root(self, k: Index, column: Index, first: Index) -> _Place:
        general = flatten(self._variables, self.b.shape)
        return self._under_views(
            _Place(self.b, self.position(k, column), self.position(first, column), general)
        )

    def _under_views(self, place: _Place) -> _Place:
        while (node := place.x.node) and is_plain_view(place.x) and not self.body.is_loaded(place.x):
            place = _Place(node.inputs[0], *(source_position(node, at) for at in place[1:]))
        return place

    def _operands(self, place: _Place, *ops: str) -> list[_Place]:
        """Return the operands of an elementwise op that is fused, and one of `ops` if any are given."""
        node = place.x.node
        if (
            not node
            or node.kind is not Kind.ELEMENTWISE
            or self.body.is_loaded(place.x)
            or node.op not in (ops or [node.op])
        ):
            return []
        return [self._under_views(place._replace(x=x)) for x in node.inputs]

    def _is_fixed(self, place: _Place, depth: int = MAX_DEPTH) -> bool:
        """Say whether the value stays the same throughout a run."""
        x, at = place.x, place.general
        if not at.depends_on("k") or (x in self.tables and at == self._variables[1]):
            return True
        if x.node and x.primitive.is_gather and not self.body.is_loaded(x):
            indices, (row, column) = x.node.inputs[1], divmod(at, x.shape[2])
            moves = column.depends_on("k") or (row // indices.shape[1]).depends_on("k")
            return not moves and self._is_fixed(self._under_views(_Place(indices, row, row, row)), depth)
        operands = self._operands(place) if depth else []
        return bool(operands) and all(self._is_fixed(operand, depth - 1) for operand in operands)

    def _factors(self, place: _Place) -> tuple[_Place, _Place] | None:
        """Split a float32 product or quotient into its codes and its scale. A narrower one is rounded."""
        if self.layout.is_quantized and place.x.dtype == "float32":
            pair = self._operands(place, "mul", "div")
            if pair and self._is_fixed(pair[1]):
                return pair[0], pair[1]
            if pair and place.x.op == "mul" and self._is_fixed(pair[0]):
                return pair[1], pair[0]
        return None

    def _scale(self, product: _Place, factor: _Place) -> Expr:
        x = self.body.value(factor.x, factor.first)
        return (
            x
            if product.x.op == "mul"
            else elementwise.emit(self.body, "div", x.dtype, literal(1, x.dtype), x)
        )

    def _value(self, place: _Place, depth: int) -> Expr:
        body, x = self.body, place.x
        if depth and self._is_fixed(place):
            return body.value(x, place.first)
        if not depth or x.dtype not in dtypes.FLOATS or not (operands := self._operands(place)):
            return body.value(x, place.at)
        if factors := self._factors(place):
            return elementwise.emit(
                body, "mul", x.dtype, self._value(factors[0], depth - 1), self._scale(place, factors[1])
            )
        is_offset = x.op == "sub" and self._is_fixed(operands[1])
        if field := self._bit_field(*operands) if is_offset else self._bit_field(place):
            return field
        return elementwise.emit(body, x.op, x.dtype, *(self._value(y, depth - 1) for y in operands))

    def _bit_field(self, codes: _Place, zero: _Place | None = None) -> Expr | None:
        """If `codes` are a few bits of a byte, as floats, return them less `zero`, in three instructions.

        The bits are put into the mantissa of a power of two, so large that their lowest counts as one.
        Subtracting that power and the zero point together is exact, and the difference fits a half.
        """
        integers = [y for place in (codes, zero or codes) for y in self._operands(place, "cast")]
        if [y.x.dtype for y in integers] not in ([dtype] * 2 for dtype in BYTE_TYPES):
            return None
        place, half = self._with_constant(self._selected_part(integers[0]), "sub")
        place, flipped = self._with_constant(place, "xor")  # These two extend the field's sign.
        place, mask = self._with_constant(place, "and")
        place, shift = self._with_constant(place, "shift_right")
        signs = (0, (mask + 1) // 2) if place.x.dtype == "int8" else (0,)
        is_field = mask in (1, 3, 7, 15) and shift >= 0 and mask << shift < 256
        if not (is_field and half == flipped and half in signs) or codes.x.dtype.startswith("float8"):
            return None
        apply, power = functools.partial(elementwise.emit, self.body), MANTISSA_BITS - shift
        byte = apply("cast", "int32", self.body.value(place.x, place.at))
        field = apply("and", "int32", byte, literal(mask << shift, "int32"))
        bits = literal((EXPONENT_BIAS + power) << MANTISSA_BITS | half << shift, "int32")
        raised, offset = (
            apply("bitcast", "float32", apply("xor", "int32", field, bits)),
            literal(2**power + half, "float32"),
        )
        if zero:
            offset = apply("add", "float32", offset, self.body.value(zero.x, zero.first))
        return apply("sub", "float32", raised, offset)._replace(dtype=codes.x.dtype)

    def _selected_part(self, place: _Place) -> _Place:
        """Look into a concatenation of single elements, if all the lanes read the same one."""
        x, node = place.x, place.x.node
        if not node or node.op != "concatenate" or self.body.is_loaded(x):
            return place
        at, axis = unflatten(place.at, x.shape), node.params["axis"]
        if at[axis].terms or x.shape[axis] != len(node.inputs):
            return place
        part = node.inputs[at[axis].constant]
        return self._under_views(_Place(part, *[flatten(at, part.shape)] * 3))

    def _with_constant(self, place: _Place, op: str) -> tuple[_Place, int]:
        """If this is `op` of a value and a constant, return those. Otherwise return it and 0."""
        operands = self._operands(place, op)
        constant = number(operands[1].x) if operands else None
        return (place, 0) if constant is None else (operands[0], constant)
