"""What a primitive states about itself."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from keras_gpubackend.ir.dim import Dim, Shape

# Axes that run in step: one of each operand, then of each result, or None where there is no such axis. Each
# position along them is computed apart, or if the result lacks the axis, is one term of it.
Link = tuple[int | None, ...]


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
    """The functions take the primitive's own arguments. Passes ask these facts, and not for its name."""

    kind: Kind
    rule: Callable[..., Type | list[Type]]  # The types of the results. Its docstring is the meaning.
    reference: Callable[..., Any] | None = None  # On NumPy arrays, which it may return views of.
    links: Callable[..., Iterable[Link]] = lambda *operands, **params: ()
    # Of a plain view, whose every element is one of its operand's: from the coordinates of the one, and the
    # operand's shape, to those of the other.
    source: Callable[..., list[Any]] | None = None
    decomposition: Callable[..., Any] | None = None  # Of a composite: the graph that computes it.
    cost: int = 1  # Operations for each element, roughly.
    keeps_order: bool = False  # Each element comes from the same row-major position of the operands.
    any_rank: bool = False  # One more leading axis changes only the parameters that count or list axes.
    permutes: bool = False  # A view that has each element of its operand once.
    repeats: bool = False  # A view that may be far larger than its operand.
    looks_up: bool = False  # A view whose positions come from data.
    reduces: bool = False  # It combines the elements along `axes` by `op`.
    multiplies: bool = False  # Sums of products, which read each operand many times.
    gemm: bool = False  # The lowered matrix product, whose parameters include its `tiling`.
    convolves: bool = False  # A convolution, or one of its two gradients.
    rereads: tuple[int, ...] = ()  # The operands of any other primitive that are read many times.
    streams: tuple[int, ...] = ()  # The operands whose bytes bound its time, so that no wider copy pays.
    updates: bool = False  # Its result is its first operand, but for as many elements as its last has.
    has_epilogue: bool = False  # Its skeleton also runs the maps that read its result, as a product's does.
    divides: bool = False  # On integers it is an instruction that may trap.
    linear: bool = False  # It may be applied to the terms of a sum, in the place of the sum.
    exact: bool = False  # It never rounds.
    blocks_gradient: bool = False
    opaque: bool = False  # A user wrote it: it is never simplified, nor left to the host for being small.
    calls_host: bool = False
    lowered: bool = False  # Only the compiler makes it, after gradients are taken.


PRIMITIVES: dict[str, Primitive] = {}
Rule = TypeVar("Rule", bound=Callable[..., Type | list[Type]])


def primitive(kind: Kind, **facts: Any) -> Callable[[Rule], Rule]:
    """Register a shape rule as the primitive of its name."""
    if kind is Kind.ELEMENTWISE:
        facts = {"links": aligned, "keeps_order": True, "any_rank": True} | facts

    def register(rule: Rule) -> Rule:
        PRIMITIVES[rule.__name__.rstrip("_")] = Primitive(kind, rule, **facts)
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


def same_dtype(*operands: Typed) -> str:
    need(all(x.dtype == operands[0].dtype for x in operands), "The operands need one dtype; cast them.")
    return operands[0].dtype


def aligned(*operands: Typed, shape: Shape = (), **_: Any) -> Iterable[Link]:
    """The links of broadcasting, which an operand is not part of along the axes where it is repeated."""
    rank = max(len(shape), *(len(x.shape) for x in operands))
    for back in range(rank, 0, -1):
        yield (
            *(
                len(x.shape) - back if x.shape[-back:][:1] != (1,) and back <= len(x.shape) else None
                for x in operands
            ),
            rank - back,
        )


def linked(*links: Link) -> Callable[..., Iterable[Link]]:
    return lambda *operands, **params: links
