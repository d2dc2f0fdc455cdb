"""The writer of C: variables, loops, kernel arguments, vectors and memory accesses.

A variable is never assigned to again unless it comes from `mutable`, so common subexpressions can be reused.
A caller *promises* the range of each index variable, and `Index` simplifies by it. The tests assert these.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.codegen import functions
from keras_gpubackend.codegen.index import LANE, Index
from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.ir import Dim, Value, assumptions, dtypes, is_dynamic
from keras_gpubackend.ir.builder import is_kernel_literal
from keras_gpubackend.ir.dim import ceil_div, derived, divides, factors
from keras_gpubackend.target import Target
from keras_gpubackend.target.executable import STEP
from keras_gpubackend.target.kernel import MAX_INDEX, Parameter

# A dialect defines i64 and u64, because CUDA's `long` has 32 bits on Windows.
WIDE_TYPES = {"float64": "double", "int64": "i64", "uint64": "u64"}
NARROW_STORAGE = {"int8": "char", "int16": "short"}  # Other narrow types are stored as unsigned bits.

ALIGNMENT = 4  # Every buffer and local array is aligned to this many elements.
OVERSHOOT = 2**22  # The most by which a loop's last step or tile may run past the end of its axis.
MUTABLE = re.compile(r"\bmut\d+")  # The names of the variables that may be assigned to.


class Expr(NamedTuple):
    """A C expression. A narrow float is computed as float, and a narrow integer in 32 bits.

    A bool is an int. As in OpenCL's comparisons, true is 1 in a scalar and -1 in a lane of a vector.
    """

    text: str
    dtype: str
    width: int = 1

    def __str__(self) -> str:
        return self.text

    @property
    def ctype(self) -> str:
        return ctype(self.dtype, self.width)


class Memory(NamedTuple):
    """A C pointer expression, with its element type and address space."""

    pointer: str
    element: str
    space: str
    alignment: int = 1  # The pointer is known to be aligned to this many elements.

    def alignment_at(self, offset: Index) -> int:
        """Return the known alignment, in elements, of the first lane of `offset`."""
        return offset.first_lane.gcd(self.alignment)


def ctype(dtype: str, width: int = 1) -> str:
    scalar = "float" if dtype in dtypes.FLOATS else "uint" if dtype in dtypes.UNSIGNED else "int"
    return WIDE_TYPES.get(dtype, scalar) + functions.suffix(width)


def storage_type(dtype: str) -> str:
    unsigned = {1: "uchar", 2: "ushort"}.get(dtypes.NUMPY[dtype].itemsize)
    return NARROW_STORAGE.get(dtype) or unsigned or ctype(dtype)


def literal(value: Any, dtype: str, width: int = 1) -> Expr:
    if dtype == "float64" and np.isfinite(value):
        text = np.format_float_scientific(float(value), trim="0")
    elif dtype in dtypes.TYPES_64_BIT:
        text = f"as_{ctype(dtype)}((u64){_bits(value, dtype):#x}ul)"
    elif dtype not in dtypes.FLOATS:
        text = "(-2147483647 - 1)" if value == -(2**31) else f"{int(value)}{'u' * (dtype in dtypes.UNSIGNED)}"
    elif np.isfinite(value):
        text = np.format_float_scientific(np.float32(value), trim="0") + "f"
    else:
        text = f"as_float({np.float32(value).view(np.uint32):#x}u)"
    return splat(Expr(f"({text})" if text[0] == "-" else text, dtype), width)


def _bits(value: Any, dtype: str) -> int:
    return int(np.array(value, dtype).view(np.uint64))


def splat(x: Expr, width: int) -> Expr:
    """Broadcast a scalar to every lane, in OpenCL's syntax. `Source.splat` works in any dialect."""
    if x.width == width:
        return x
    return Expr(f"({ctype(x.dtype, width)})({'-' * (x.dtype == 'bool')}{x})", x.dtype, width)


def _check_range(n: int) -> None:
    """Stored tensors are checked when they are allocated, but a view or a fused value may be larger."""
    if not OVERSHOOT - MAX_INDEX <= n <= MAX_INDEX - OVERSHOOT:
        raise OutOfMemoryError(
            f"An intermediate result has {abs(int(n))} elements or more, too many for 32-bit indices. "
            "Lower the batch size, or split the tensor."
        )


def _reach(*numbers: int) -> int:
    """Return the largest magnitude of a sum, given each term's coefficient and its variable's maximum."""
    return sum(abs(coefficient) * high for coefficient, high in zip(numbers[::2], numbers[1::2]))


def _reciprocal_shift(divisor: int) -> int:
    return (divisor - 1).bit_length()


def _reciprocal(divisor: int) -> int:
    """Its top bit is set, and it is passed as an int."""
    return ceil_div(2 ** (31 + _reciprocal_shift(divisor)), divisor) - 2**32


class Source:
    """The statements of one kernel, and the arguments that they need.

    Each value in `per_step` is the row of a scan's stacked buffer that belongs to the current step.
    """

    def __init__(self, target: Target, per_step: Collection[Value] = ()) -> None:
        self.target, self.dialect, self.per_step = target, target.dialect, per_step
        self.lines: list[str] = []
        self.helpers: dict[str, None] = {}
        self.buffers: dict[Value, str] = {}
        self.written: set[Value] = set()
        self.scalars: dict[Any, tuple[str, Parameter, Any]] = {}  # Each one's name, type and value.
        self.nonzero_constants: set[Expr] = set()  # NaN is not among them.
        self.scopes: list[dict[Any, Any]] = [{}]  # What has been computed in each open block.
        self.local_bytes = 0
        self.may_repeat = True  # Whether a position may be computed and stored twice.
        self._names = 0
        self._frozen: set[str] = set()
        self._max_scalars = target.room_for_scalars(target.max_buffers) - 3  # `first`, `end` and STEP.

    # Statements and variables.

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self.scopes) + text)

    def name(self, prefix: str = "v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def recall(self, key: Any) -> Any:
        return next((scope[key] for scope in reversed(self.scopes) if key in scope), None)

    def snapshot(self, x: Expr, prefix: str = "v") -> Expr:
        """Name the value that `x` has at this point in the kernel. The name is never assigned to again."""
        name = self.name(prefix)
        self.line(f"{x.ctype} {name} = {x};")
        return x._replace(text=name)

    def mutable(self, initial: Expr) -> Expr:
        """Declare a variable for `assign` and `accumulate`. No expression that reads it is ever reused."""
        return self.snapshot(initial, "mut")

    def freeze(self, variable: Expr) -> Expr:
        """Forbid further assignments to a mutable variable, so that expressions that read it are reused."""
        self._frozen.add(variable.text)
        return variable

    def may_change(self, text: str) -> bool:
        """Say whether `text` reads a mutable variable."""
        return "mut" in text and not self._frozen.issuperset(MUTABLE.findall(text))

    def assign(self, variable: Expr, value: object) -> None:
        assert self.may_change(variable.text), f"{variable} is not a mutable variable."
        self.line(f"{variable} = {value};")

    def accumulate(self, total: Expr, *factors: object) -> None:
        """Add the product of `factors` to `total`. The device's compiler may use a fused multiply-add."""
        assert self.may_change(total.text), f"{total} is not a mutable variable."
        self.line(f"{total} += {' * '.join(map(str, factors))};")

    def minimum(self, a: object, b: object) -> Expr:
        """Return the lesser of two sizes or indices, such as the end of a tile and that of its axis."""
        return self.let(f"min({self.text(a)}, {self.text(b)})")

    def clamp(self, index: object, high: int, step: int = 1) -> Index:
        """Return `index`, or `high` if that is less. Both must be multiples of `step`, and not negative."""
        return self.named(f"min({self.text(index)}, {self.text(high)})", high, step)

    def when(self, *conditions: object) -> contextlib.AbstractContextManager[None]:
        """Open a block that runs if all of `conditions` hold. Empty ones are left out."""
        test = " && ".join(str(x) for x in conditions if x)
        return self.block(f"if ({test})") if test else contextlib.nullcontext()

    def barrier(self) -> None:
        self.line(self.dialect.barrier)

    def let(self, text: str, dtype: str = "int32", width: int = 1) -> Expr:
        """Name an expression. An equal one in scope is reused, unless it reads a mutable variable."""
        key = text, dtype, width
        if self.may_change(text):
            return self.snapshot(Expr(*key))
        if (known := self.recall(key)) is None:
            known = self.scopes[-1][key] = self.snapshot(Expr(*key))
        return known

    def define(self, *definitions: str) -> None:
        """Put these helper functions before the kernel, once each."""
        self.helpers.update((self.dialect.function + text, None) for text in definitions)

    def call(self, function: str, dtype: str, x: Expr) -> Expr:
        """Call a helper from `functions`, or the dialect's own version of it."""
        width, native = x.width, self.dialect.instructions.get(function)
        if width > 1 and (native or self.dialect.lanewise):
            return self.packed([self.call(function, dtype, lane) for lane in self.lanes(x, width)])
        texts = [functions.defined_as(function, native)] if native else functions.definitions(function, width)
        self.define(*texts)
        return self.let(f"{function}_x{width}({x})", dtype, width)

    @contextlib.contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.scopes.append({})
        yield
        self.scopes.pop()
        self.line("}")

    # Loops and indices.

    @contextlib.contextmanager
    def loop(self, start: object, stop: object, high: int, step: int = 1) -> Iterator[Index]:
        """Loop in steps of `step`, promising that the variable is at most `high`.

        The variable's alignment is inferred from `start`. If that is C text, it must be a multiple of `step`.
        """
        i, known = self.name("i"), Index(start) if isinstance(start, int) else start
        with self.block(f"for (int {i} = {self.text(start)}; {i} < {self.text(stop)}; {i} += {step})"):
            yield Index.variable(i, high, known.gcd(step) if isinstance(known, Index) else step)

    def vector_loop(self, start: Index, stop: object, extent: int, width: int) -> Iterator[Index]:
        """Write a vectorized loop from `start` to `stop`, one of the equal blocks of an axis of `extent`.

        Yields the index of the vector loop, and then that of the scalar tail loop, if one is needed.
        """
        first, last = self.text(start), self.text(stop)
        is_aligned = start.is_multiple_of(width)  # Then so is the next block's start.
        has_tail = not (is_aligned and divides(width, extent))
        if isinstance(extent, Dim) or extent >= width:
            if has_tail:
                whole = f"{last} & -{width}" if is_aligned else f"{first} + (({last} - {first}) & -{width})"
                last = str(self.let(whole))
            with self.loop(start, last, extent - width, width) as i:
                yield i + Index.lanes(width)
            first = last
        if has_tail:
            with self.loop(first, stop, extent - 1) as i:
                yield i

    def overlapping_vector_loop(
        self, start: Index, stop: object, extent: int, width: int, block: int
    ) -> Iterator[tuple[Index, Index]]:
        """Like `vector_loop` over a block of size `block`, for a body that may run twice at an index.

        Where possible, the last vector is shifted back to overlap the one before it, so no tail loop is
        needed. Yields the index before and after that shift.
        """
        is_plain = is_dynamic(extent, block) or extent % width == 0 or not self.may_repeat
        if is_plain or min(extent, extent % block or block) < width:
            yield from ((i, i) for i in self.vector_loop(start, stop, extent, width))
            return
        with self.loop(start, stop, extent - 1, width) as i:
            back = self.named(f"min({self.text(i)}, {self.text(stop)} - {width})", extent - width)
            yield i + Index.lanes(width), back + Index.lanes(width)

    def named(self, text: object, high: int, step: int = 1) -> Index:
        """Return an index variable for `text`, promising that it is a multiple of `step` from 0 to `high`."""
        return Index.variable(self.let(self.text(text)).text, high, step)

    def text(self, x: object) -> str:
        """Return the C for a size or a scalar index. Anything else is taken to be C already."""
        if isinstance(x, int):
            _check_range(x)
        if isinstance(x, Dim):
            return self._scalar(factors(x), "int32", x) or str(int(x))
        if not isinstance(x, Index):
            return str(x)
        numbers = [n for atom, c in x.terms.items() for n in (c, atom.high)]
        _check_range(derived(_reach, *numbers) if assumptions.current() else _reach(*map(int, numbers)))
        parts = []
        for atom, coefficient in x.terms.items():
            assert atom.name != LANE
            name = self.divided(self.text(atom.of), atom.name, atom.by) if atom.of else atom.name
            parts.append(name if factors(coefficient) == (1, ()) else f"{name} * {self.text(coefficient)}")
        if factors(x.constant)[0] or not parts:
            parts.append(self.text(x.constant))
        return parts[0] if len(parts) == 1 and "*" not in parts[0] else f"({' + '.join(parts)})"

    def divided(self, x: str, operator: str, divisor: int) -> str:
        """Name `x / divisor` or `x % divisor`, for an `x` that is not negative.

        For a dynamic divisor we multiply by a fixed-point reciprocal. That is faster, and avoids an LLVM bug:
        a division could trap, so inside an `if` the vectorizer computes it only for the active lanes, but
        then takes the address of a masked load from the first lane, even if that one is inactive.
        """
        if not isinstance(divisor, Dim):
            return self.let(f"(int)((uint)({x}) {operator} {self.text(divisor)})").text
        if operator == "%":
            return self.let(f"(int)({x} - (uint){self.divided(x, '/', divisor)} * {self.text(divisor)})").text
        numbers = derived(_reciprocal, divisor), derived(_reciprocal_shift, divisor)
        factor, count = (self._scalar(factors(n), "int32", n) or literal(int(n), "int32") for n in numbers)
        return self.let(f"(int)(mul_hi((uint)({x}) << 1, (uint){factor}) >> {count})").text

    # Scalar arguments.

    def constant(self, value: Value) -> Expr:
        assert value.node
        number = (scalar := value.node.params["value"]).item()
        text = None if is_kernel_literal(scalar) or number != number else self._argument(value, scalar)
        result = Expr(text, value.dtype) if text else literal(assumptions.fixed(scalar).item(), value.dtype)
        if number < 0 or number > 0:
            self.nonzero_constants.add(result)
        return result

    def _argument(self, value: Value, scalar: np.ndarray) -> str | None:
        """Return C for a constant that is passed to the kernel. A 64-bit one is passed as two words."""
        if value.dtype not in dtypes.TYPES_64_BIT:
            parameter: Any = f"{ctype(value.dtype)}32"
            return self._scalar(value, parameter, scalar)
        words = enumerate(divmod(_bits(scalar.item(), value.dtype), 2**32))
        high, low = (self._scalar((value, place), "uint32", word) for place, word in words)
        return high and low and f"as_{ctype(value.dtype)}((u64){high} << 32 | {low})"

    def _scalar(self, key: Any, parameter: Parameter, argument: Any) -> str | None:
        """Return the name of a scalar argument, or None if the device allows no more arguments."""
        if key not in self.scalars:
            if len(self.scalars) >= self._max_scalars and key is not STEP:
                return None
            self.scalars[key] = f"s{len(self.scalars)}", parameter, argument
        return self.scalars[key][0]

    # Memory and vectors.

    def memory(self, value: Value) -> Memory:
        """Return the buffer of `value`, and make it an argument of the kernel."""
        pointer, alignment = self.buffers.setdefault(value, f"b{len(self.buffers)}"), ALIGNMENT
        if value in self.per_step:
            pointer = f"({pointer} + {self._scalar(STEP, 'int32', STEP)} * {self.text(value.size)})"
            alignment = math.gcd(alignment, factors(value.size)[0])
        return Memory(pointer, storage_type(value.dtype), self.dialect.global_memory, alignment)

    def array(self, element: str, size: int, name: str = "array") -> Memory:
        """Declare a private array."""
        name = self.name(name)
        self.line(f"{element} {name}[{size}]{self.dialect.private_array};")
        return Memory(name, element, "")

    def local_array(self, element: str, size: int) -> Memory:
        """Declare an array in shared memory, which OpenCL calls local and allows only at the top level."""
        name, space = self.name("shared"), self.dialect.local_memory
        self.lines.insert(0, f"  {space} {element} {name}[{size}] __attribute__((aligned(16)));")
        self.local_bytes += (8 if element in WIDE_TYPES.values() else 4) * size
        return Memory(name, element, space, ALIGNMENT)

    def pointer_at(self, memory: Memory, offset: Index) -> Memory:
        """Declare a read-only pointer to `offset`, so that a loop's offsets from it are small constants."""
        name = self.name("p")
        self.line(f"{memory.space}const {memory.element} *{name} = {memory.pointer} + {self.text(offset)};")
        return memory._replace(pointer=name, alignment=memory.alignment_at(offset))

    def read(self, memory: Memory, offset: Index) -> str:
        """Return C that reads each lane of `offset`."""
        if offset.width == 1:
            return f"{memory.pointer}[{self.text(offset)}]"
        if offset.lane_stride == 1 and (template := self._aligned(memory, offset) or self.dialect.load):
            return self._access(template, memory, offset)
        if pattern := self.shuffle_pattern(offset):
            return self._load_and_shuffle(memory, offset.first_lane, pattern)
        return self.vector(memory.element, [self.read(memory, lane) for lane in offset.each_lane()])

    def shuffle_pattern(self, offset: Index) -> list[int]:
        """Return each lane's distance from the first, if a few vector loads and a shuffle can gather them."""
        lanes = Index(0, {atom: c for atom, c in offset.terms.items() if atom.depends_only_on_lane})
        if not (most := self.target.policy.shuffled_loads) or (offset - lanes).width > 1:
            return []
        pattern = [lane.constant for lane in lanes.each_lane()]
        is_near = not is_dynamic(*pattern) and max(pattern) - min(pattern) < most * offset.width
        return [distance - pattern[0] for distance in pattern] if is_near else []

    def _load_and_shuffle(self, memory: Memory, first: Index, pattern: list[int]) -> str:
        """The last vector overlaps the one before it, so that nothing outside the pattern is read."""
        low, end = min(pattern), max(pattern) + 1
        width = min(len(pattern), 1 << (end - low).bit_length() - 1)
        starts = [min(p - (p - low) % width, end - width) for p in pattern]
        names = {start: self.name() for start in starts}
        for start, name in names.items():
            whole = self.read(memory, first + start + Index.lanes(width))
            self.line(f"{memory.element}{functions.suffix(width)} {name} = {whole};")
        lanes = [self.lane(names[s], p - s) if width > 1 else names[s] for p, s in zip(pattern, starts)]
        return self.vector(memory.element, lanes)

    def transposed(self, vectors: Sequence[Expr]) -> list[Expr]:
        """Transpose n vectors of n lanes in registers, by log2(n) rounds of interleaving."""
        like, element, half = vectors[0], ctype(vectors[0].dtype), len(vectors) // 2
        for _ in range(half.bit_length()):
            interleaved = (
                [self.lane(x, start + lane) for lane in range(half) for x in pair]
                for pair in zip(vectors[:half], vectors[half:])
                for start in (0, half)
            )
            vectors = [self.snapshot(like._replace(text=self.vector(element, each))) for each in interleaved]
        return list(vectors)

    def vector(self, element: str, lanes: Sequence[object]) -> str:
        return self.dialect.vector.format(type=element, width=len(lanes), lanes=", ".join(map(str, lanes)))

    def lane(self, x: object, lane: int) -> str:
        return self.dialect.lane.format(value=x, lane=lane, letter="xyzw"[lane % 4])

    def lanes(self, x: Expr, width: int) -> list[Expr]:
        """Return the value of `x`, which may be a scalar, in each of `width` lanes."""
        if x.width == 1:
            return [x] * width
        template = "(-{})" if x.dtype == "bool" else "{}"
        each = [Expr(template.format(self.lane(x, lane)), x.dtype) for lane in range(width)]
        return self.recall(("lanes", x)) or each

    def packed(self, lanes: list[Expr]) -> Expr:
        """Return the vector whose lanes are these scalars."""
        dtype = lanes[0].dtype
        text = self.vector(ctype(dtype), [f"-{x}" if dtype == "bool" else x for x in lanes])
        result = self.let(text, dtype, len(lanes))
        if not self.may_change(text):
            self.scopes[-1]["lanes", result] = lanes
        return result

    def splat(self, x: Expr, width: int) -> Expr:
        """Broadcast a scalar to every lane."""
        return self.packed([x] * width) if self.dialect.lanewise and x.width < width else splat(x, width)

    def write(self, memory: Memory, offset: Index, text: object) -> None:
        """Write to each lane of `offset`."""
        if offset.width == 1:
            self.line(f"{memory.pointer}[{self.text(offset)}] = {text};")
        elif offset.lane_stride == 1 and (aligned := self._aligned(memory, offset)):
            self.line(f"{self._access(aligned, memory, offset)} = {text};")
        elif offset.lane_stride == 1 and self.dialect.store:
            self.line(f"{self._access(self.dialect.store, memory, offset, text)};")
        else:
            for lane, scalar_offset in enumerate(offset.each_lane()):
                self.write(memory, scalar_offset, self.lane(f"({text})", lane))

    def _aligned(self, memory: Memory, offset: Index) -> str:
        """Return the dialect's template for an aligned vector, if `offset` is known to be aligned."""
        return self.dialect.aligned if memory.alignment_at(offset) >= offset.width else ""

    def _access(self, template: str, memory: Memory, offset: Index, value: object = "") -> str:
        at, space = f"{memory.pointer} + {self.text(offset.first_lane)}", memory.space or "__private"
        return template.format(pointer=at, space=space, type=memory.element, width=offset.width, value=value)

    def convert(self, text: object, element: str, width: int) -> str:
        """Return C for a numeric conversion."""
        if width == 1:
            return f"({element})({text})"
        return self.dialect.convert.format(value=text, type=element, width=width)

    def fetch(self, memory: Memory, offset: Index, dtype: str) -> Expr:
        """Read from memory whose elements need no conversion."""
        return self.snapshot(Expr(self.read(memory, offset), dtype, offset.width))

    def load(self, value: Value, offset: Index) -> Expr:
        """Read from the buffer of `value`, and widen a narrow type."""
        dtype, width, memory = value.dtype, offset.width, self.memory(value)
        if memory.element == ctype(dtype):
            return self.fetch(memory, offset, dtype)
        if width == 1 or not self.dialect.lanewise:
            return self._widened(self.read(memory, offset), dtype, width)
        self.line(f"{memory.element}{width} {(name := self.name())} = {self.read(memory, offset)};")
        return self.packed([self._widened(self.lane(name, lane), dtype, 1) for lane in range(width)])

    def _widened(self, stored: str, dtype: str, width: int) -> Expr:
        if dtype in functions.NARROW_FLOATS:
            bits = Expr(self.convert(stored, "uint", width), "uint32", width)
            return self.call(f"from_{dtype}", dtype, self.snapshot(bits))
        text = self.convert(stored, ctype(dtype), width)
        # Without the comparison, LLVM 15 for AVX-512 loads the bytes of a few bools as the bits of one mask.
        return self.snapshot(Expr(f"{text} != 0" if dtype == "bool" else text, dtype, width))

    def store(self, value: Value, offset: Index, x: Expr) -> None:
        memory, width = self.memory(value), offset.width
        if width > 1 and self.dialect.lanewise:
            text = self.vector(memory.element, [self._narrowed(one, value) for one in self.lanes(x, width)])
        else:
            text = self._narrowed(splat(x, width), value)
        self.written.add(value)
        self.write(memory, offset, text)

    def _narrowed(self, x: Expr, value: Value) -> str:
        if value.dtype in functions.NARROW_FLOATS:
            x = self.recall(("bits", x)) or self.call(f"to_{value.dtype}", "uint32", x)
        if value.dtype == "bool" and self.dialect.stored_bool:
            bit = self.dialect.stored_bool.format(value=x, width=functions.suffix(x.width))
            return self.convert(bit, "uchar", x.width)
        text = f"-{x}" if value.dtype == "bool" and x.width > 1 else x.text
        element = storage_type(value.dtype)
        return text if element == ctype(x.dtype) else self.convert(text, element, x.width)
