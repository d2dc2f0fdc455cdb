"""Every primitive, with its meaning and its shape rule.

Operands go by position and static parameters by keyword. Parameters are hashable (tuples, never lists),
axes are non-negative, and dtypes never promote: the callers see to all three. `reference/` computes what
the docstrings here describe, and `transforms/` holds the gradients.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.dim import Dim, Shape


class Typed(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


class Type(NamedTuple):
    shape: Shape
    dtype: str


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()  # An output element depends on the operands at its own position.
    VIEW = enum.auto()  # An output element is a copy of one element, or comes from its position alone.
    HEAVY = enum.auto()  # An output element depends on many.
    MARKER = enum.auto()  # Returns its first operands unchanged; only gradients notice it.
    CONTROL = enum.auto()  # Run by the plan: subgraphs and calls to the host.


class Primitive(NamedTuple):
    kind: Kind
    rule: Callable[..., Type | list[Type]]


PRIMITIVES: dict[str, Primitive] = {}
Rule = TypeVar("Rule", bound=Callable[..., Type | list[Type]])


def primitive(kind: Kind) -> Callable[[Rule], Rule]:
    """Register a shape rule as the primitive of its name."""

    def register(rule: Rule) -> Rule:
        PRIMITIVES[rule.__name__.rstrip("_")] = Primitive(kind, rule)
        return rule

    return register


def infer(name: str, operands: Sequence[Typed], params: dict[str, Any]) -> list[Type]:
    """Return the types of the outputs, or raise an error that names the primitive and its operands."""
    try:
        types = PRIMITIVES[name].rule(*operands, **params)
    except _Mismatch as error:
        got = ", ".join(f"{x.dtype} of shape {tuple(x.shape)}" for x in operands)
        raise ValueError(f"[{name}] {error} Got {got}.") from None
    return types if isinstance(types, list) else [types]


class _Mismatch(Exception):
    pass


def need(condition: object, message: str) -> None:
    if not condition:
        raise _Mismatch(message)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, keeping tagged extents."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, n in enumerate(shape, len(result) - len(shape)):
            if n == result[axis]:
                result[axis] = n if isinstance(n, Dim) else result[axis]
            elif result[axis] == 1:
                result[axis] = n
            elif n != 1:
                raise ValueError(
                    f"Shapes {' and '.join(str(tuple(s)) for s in shapes)} cannot be broadcast together. "
                    "Counted from the last axis, sizes must be equal or 1."
                )
    return tuple(result)


def _same_dtype(*operands: Typed) -> str:
    need(all(x.dtype == operands[0].dtype for x in operands), "The operands need one dtype; cast them.")
    return operands[0].dtype


# Elementwise primitives broadcast as NumPy does and mean what its functions of these names mean, except:
#   round        to the nearest, halves to even
#   div, rem     on integers truncate towards zero, as in C; by zero they give 0. rem on floats is fmod
#   shift_*      by the type's width or more, or a negative count, shift everything out
#   and/or/xor/not   are logical on bool and bitwise on integers
#   threefry     (key0, key1, counter): the xor of the two words of Threefry-2x32-20 of (0, counter)
_NUMBERS, _BITS = dtypes.FLOATS + dtypes.INTEGERS, (*dtypes.INTEGERS, "bool")
_ANY = tuple(dtypes.NUMPY)
COMPARISONS = ("eq", "ne", "lt", "le")
ELEMENTWISE = {
    name: allowed
    for names, allowed in [
        ("floor ceil round trunc sqrt rsqrt exp expm1 log log1p logistic erf erfc lgamma", dtypes.FLOATS),
        ("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh pow atan2", dtypes.FLOATS),
        ("neg abs add sub mul div rem", _NUMBERS),
        ("max min eq ne lt le", _ANY),
        ("not and or xor", _BITS),
        ("shift_left shift_right", dtypes.INTEGERS),
        ("threefry", ("uint32",)),
    ]
    for name in names.split()
}


def _elementwise_rule(name: str) -> Callable[..., Type]:
    def rule(*operands: Typed) -> Type:
        dtype = _same_dtype(*operands)
        need(dtype in ELEMENTWISE[name], "This dtype has no such operation; cast it first.")
        shape = broadcast_shapes(*(x.shape for x in operands))
        return Type(shape, "bool" if name in COMPARISONS else dtype)

    return rule


PRIMITIVES.update({name: Primitive(Kind.ELEMENTWISE, _elementwise_rule(name)) for name in ELEMENTWISE})


@primitive(Kind.ELEMENTWISE)
def select(condition: Typed, on_true: Typed, on_false: Typed) -> Type:
    need(condition.dtype == "bool", "The condition must be bool.")
    shape = broadcast_shapes(condition.shape, on_true.shape, on_false.shape)
    return Type(shape, _same_dtype(on_true, on_false))


@primitive(Kind.ELEMENTWISE)
def cast(x: Typed, *, dtype: str) -> Type:
    """Floats become integers by truncating and saturating, with NaN as 0. Integers wrap."""
    return Type(x.shape, dtype)


@primitive(Kind.ELEMENTWISE)
def bitcast(x: Typed, *, dtype: str) -> Type:
    need(dtypes.NUMPY[x.dtype].itemsize == dtypes.NUMPY[dtype].itemsize, f"{dtype} has another width.")
    need("bool" not in (x.dtype, dtype), "bool has no bit pattern; cast it instead.")
    return Type(x.shape, dtype)


@primitive(Kind.VIEW)
def constant(*, value: Any) -> Type:
    """`value` is a NumPy array. Only `ir.constant` makes these."""
    return Type(value.shape, dtypes.canonical(value.dtype))


@primitive(Kind.VIEW)
def iota(*, size: int) -> Type:
    """0, 1, ..., size - 1."""
    need(size >= 0, f"The size is {size}.")
    return Type((size,), "int32")


@primitive(Kind.VIEW)
def reshape(x: Typed, *, shape: Shape) -> Type:
    fits = math.prod(shape) == math.prod(x.shape) and all(n >= 0 for n in shape)
    need(fits, f"Shape {shape} holds another number of elements.")
    return Type(shape, x.dtype)


@primitive(Kind.VIEW)
def transpose(x: Typed, *, axes: Shape) -> Type:
    need(sorted(axes) == list(range(len(x.shape))), f"{axes} must name each axis once.")
    return Type(tuple(x.shape[axis] for axis in axes), x.dtype)


@primitive(Kind.VIEW)
def broadcast(x: Typed, *, shape: Shape) -> Type:
    """NumPy's `broadcast_to`."""
    fits = len(x.shape) <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1]))
    need(fits and all(n >= 0 for n in shape), f"Cannot broadcast to {shape}.")
    return Type(shape, x.dtype)


@primitive(Kind.VIEW)
def slice_(x: Typed, *, starts: Shape, steps: Shape, shape: Shape) -> Type:
    """out[i] = x[starts + i * steps]. A step may be negative."""
    need(len(starts) == len(steps) == len(shape) == len(x.shape), "Needs one start and size for each axis.")
    for start, step, count, n in zip(starts, steps, shape, x.shape):
        inside = count == 0 or (count > 0 and 0 <= start < n and 0 <= start + (count - 1) * step < n)
        need(step and inside, f"{count} elements from {start} in steps of {step} leave an axis of {n}.")
    return Type(shape, x.dtype)


@primitive(Kind.VIEW)
def pad(x: Typed, fill: Typed, *, starts: Shape, steps: Shape, shape: Shape) -> Type:
    """The adjoint of slice: out[starts + i * steps] = x[i], and the scalar `fill` elsewhere."""
    need(not fill.shape and all(step > 0 for step in steps), "Needs a scalar fill and positive steps.")
    slice_(Type(shape, x.dtype), starts=starts, steps=steps, shape=x.shape)
    return Type(shape, _same_dtype(x, fill))


@primitive(Kind.VIEW)
def concatenate(*parts: Typed, axis: int) -> Type:
    first = parts[0].shape
    others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    need(axis < len(first) and len(others) == 1, f"The shapes may differ only along axis {axis}.")
    return Type((*first[:axis], sum(x.shape[axis] for x in parts), *first[axis + 1 :]), _same_dtype(*parts))


def window_counts(sizes: Shape, window: Shape, strides: Shape, dilations: Shape) -> Shape:
    """Return how many windows fit along each axis."""
    need(len(sizes) == len(window) == len(strides) == len(dilations), "Needs one value per spatial axis.")
    need(all(n > 0 for n in (*window, *strides, *dilations)), "Windows, strides and dilations must be > 0.")
    return tuple(
        max((n - (k - 1) * d - 1) // s + 1, 0) for n, k, s, d in zip(sizes, window, strides, dilations)
    )


@primitive(Kind.VIEW)
def unfold(x: Typed, *, window: Shape, strides: Shape, dilations: Shape) -> Type:
    """Sliding windows: out[n, *o, *k, c] = x[n, *(o * strides + k * dilations), c]."""
    counts = window_counts(x.shape[1:-1], window, strides, dilations)
    return Type((x.shape[0], *counts, *window, x.shape[-1]), x.dtype)


@primitive(Kind.HEAVY)
def fold(windows: Typed, *, sizes: Shape, strides: Shape, dilations: Shape) -> Type:
    """The adjoint of unfold: adds the windows up into zeros of shape (n, *sizes, c)."""
    counts, window = windows.shape[1 : 1 + len(sizes)], windows.shape[1 + len(sizes) : -1]
    need(counts == window_counts(sizes, window, strides, dilations), f"These are no windows of {sizes}.")
    return Type((windows.shape[0], *sizes, windows.shape[-1]), windows.dtype)


@primitive(Kind.VIEW)
def gather(x: Typed, indices: Typed) -> Type:
    """out[b, i, c] = x[b, indices[b, i], c]. An index outside [0, n) gives `dtypes.missing`."""
    fits = len(x.shape) == 3 and len(indices.shape) == 2 and x.shape[0] == indices.shape[0]
    need(fits and indices.dtype == "int32", "Needs shapes (b, n, c) and (b, m), and int32 indices.")
    return Type((*indices.shape, x.shape[2]), x.dtype)


@primitive(Kind.HEAVY)
def scatter(x: Typed, indices: Typed, updates: Typed, *, op: str) -> Type:
    """For i in order, combines updates[b, i, c] into x[b, indices[b, i], c]; drops an index outside [0, n).

    `op` is set, sum, prod, max or min.
    """
    need(gather(x, indices).shape == updates.shape, "Needs one row of updates for each index.")
    return Type(x.shape, _same_dtype(x, updates))


@primitive(Kind.HEAVY)
def reduce(x: Typed, *, op: str, axes: Shape) -> Type:
    """Removes `axes` (sorted) by sum, prod, max or min; or one axis by argmax or argmin.

    The first of equal extremes wins, and NaN beats every number. bool has no sum or prod.
    """
    need(list(axes) == sorted(set(axes)) and all(0 <= a < len(x.shape) for a in axes), f"Bad axes {axes}.")
    need(x.dtype != "bool" or op not in ("sum", "prod"), "Cast bool to a number first.")
    need(op in ("sum", "prod") or x.dtype == "bool" or all(x.shape[a] for a in axes), f"No {op} of nothing.")
    shape = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
    return Type(shape, "int32" if op.startswith("arg") else x.dtype)


@primitive(Kind.HEAVY)
def cumulate(x: Typed, *, op: str, axis: int, reverse: bool) -> Type:
    """The inclusive running sum, prod, max or min."""
    need(0 <= axis < len(x.shape) and x.dtype != "bool", f"Needs numbers with an axis {axis}.")
    return Type(x.shape, x.dtype)


@primitive(Kind.HEAVY)
def argsort(x: Typed) -> Type:
    """The stable ascending order of the last axis, with NaN last."""
    need(x.shape, "A scalar has no axis to sort.")
    return Type(x.shape, "int32")


def product_dtype(a: Typed, b: Typed) -> str:
    need(a.dtype != "bool", "Cast bool to a number first.")
    dtype = _same_dtype(a, b)
    return dtype if dtype in (*dtypes.FLOATS, "uint32") else "int32"


@primitive(Kind.HEAVY)
def matmul(a: Typed, b: Typed) -> Type:
    """(*batch, m, k) times (*batch, k, n). Sums run in 32 bits, and narrow integers give int32."""
    fits = len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    need(fits, "Needs shapes (..., m, k) and (..., k, n). Reshape or transpose so that they agree on k.")
    return Type(
        (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), product_dtype(a, b)
    )


WORD_BITS = 32


@primitive(Kind.HEAVY)
def hamming(a: Typed, b: Typed) -> Type:
    """The bit-packed product: out[g, m, n] counts the bits that differ between a[g, m] and b[g, :, :, n].

    The words of a row lie along two axes, so that they may be a convolution's window.
    """
    fits = len(a.shape) == len(b.shape) == 4 and (a.shape[0], *a.shape[2:]) == b.shape[:3]
    need(fits and _same_dtype(a, b) == "uint32", "Needs uint32 of shapes (g, m, i, j) and (g, i, j, n).")
    return Type((*a.shape[:2], b.shape[3]), "uint32")


Padding = tuple[tuple[int, int], ...]


@primitive(Kind.HEAVY)
def conv(x: Typed, kernel: Typed, *, strides: Shape, padding: Padding, dilations: Shape) -> Type:
    """Correlates (n, *sizes, groups * c) with (*window, c, groups * f), after padding with zeros."""
    need(len(x.shape) == len(kernel.shape) == len(padding) + 2, "The input and the kernel need one rank.")
    channels, filters = kernel.shape[-2:]
    fits = channels and x.shape[-1] and x.shape[-1] % channels == 0
    need(fits and filters % (x.shape[-1] // channels) == 0, "The kernel does not fit the input's channels.")
    need(all(low >= 0 and high >= 0 for low, high in padding), f"The padding {padding} is negative.")
    sizes = tuple(n + (low + high) for n, (low, high) in zip(x.shape[1:-1], padding))
    counts = window_counts(sizes, kernel.shape[:-2], strides, dilations)
    return Type((x.shape[0], *counts, filters), product_dtype(x, kernel))


@primitive(Kind.HEAVY)
def conv_input_gradient(upstream: Typed, kernel: Typed, *, shape: Shape, **geometry: Any) -> Type:
    """The adjoint of conv in its input, which has `shape`: the transposed convolution."""
    result = conv(Type(shape, upstream.dtype), kernel, **geometry)
    need(result.shape == upstream.shape, f"An input of {shape} would give {result.shape}.")
    return Type(shape, result.dtype)


@primitive(Kind.HEAVY)
def conv_kernel_gradient(x: Typed, upstream: Typed, *, shape: Shape, **geometry: Any) -> Type:
    """The adjoint of conv in its kernel, which has `shape`."""
    result = conv(x, Type(shape, upstream.dtype), **geometry)
    need(result.shape == upstream.shape, f"A kernel of {shape} would give {result.shape}.")
    return Type(shape, result.dtype)


def _types(values: Sequence[Typed]) -> list[Type]:
    return [Type(x.shape, x.dtype) for x in values]


@primitive(Kind.MARKER)
def identity(x: Typed) -> Type:
    return Type(x.shape, x.dtype)


@primitive(Kind.MARKER)
def stop_gradient(x: Typed) -> Type:
    return Type(x.shape, x.dtype)


@primitive(Kind.MARKER)
def with_gradient(*operands: Typed, count: int, rule: Any) -> list[Type]:
    """Returns the first `count` operands. Their gradients go to the other operands, through `rule`."""
    return _types(operands[:count])


# A subgraph is closed: whatever it reads is among its inputs.


@primitive(Kind.CONTROL)
def scan(
    *operands: Typed, body: Any, length: int, carries: int, sequences: int, reverse: bool, rows: int = 1
) -> list[Type]:
    """The operands are (*carries, *sequences, *invariants); a sequence has `length` as its first axis.

    `body` maps (*carries, *one row of each sequence, *invariants) to (*carries, *rows). The results are
    the last carries, then the rows, stacked at the positions of the rows that were read. Lowering sets
    `rows` to the extent of the first axis, if the body treats each position along it apart.
    """
    need(_types(body.outputs[:carries]) == _types(operands[:carries]), "The body changes a carry's type.")
    return _types(operands[:carries]) + [Type((length, *y.shape), y.dtype) for y in body.outputs[carries:]]


@primitive(Kind.CONTROL)
def while_(*operands: Typed, test: Any, body: Any) -> list[Type]:
    """The operands are (*carries, *invariants). Of them `test` gives a bool scalar, `body` the carries."""
    carries = _types(operands[: len(body.outputs)])
    need(_types(body.outputs) == carries, "The body changes a loop variable's shape or dtype.")
    return carries


@primitive(Kind.CONTROL)
def cond(index: Typed, *operands: Typed, branches: tuple[Any, ...]) -> list[Type]:
    """Runs on the operands the branch that the int32 scalar `index` picks, clamped to the range."""
    results = _types(branches[0].outputs)
    need(all(_types(b.outputs) == results for b in branches), "The branches return other shapes or dtypes.")
    return results


@primitive(Kind.CONTROL)
def host(*operands: Typed, function: Callable[..., Any], results: tuple[Type, ...]) -> list[Type]:
    """Calls a pure `function` on NumPy arrays. It returns a sequence of arrays, cast to `results`."""
    return list(results)


@primitive(Kind.CONTROL)
def collective(
    token: Typed,
    *operands: Typed,
    function: Callable[..., Any],
    meanwhile: Callable[..., None],
    results: tuple[Type, ...],
) -> list[Type]:
    """Like `host`, for a `function` that talks to other processes and so must run once, in its turn.

    It takes the empty `token` of the collective before it, and gives its own before its `results`. While the
    operands are being computed, the host runs `meanwhile(is_busy)`.
    """
    return [*_types([token]), *results]
