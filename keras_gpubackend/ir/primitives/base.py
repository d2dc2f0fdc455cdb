"""The facts that a primitive declares about itself, and helpers for shape rules."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from keras_gpubackend.ir.dim import Dim, Shape

# A link names the axes that share one index, like one letter of an einsum: an axis of each operand, then of
# each result, or None where the index does not occur. For "mk,kn->mn" the links are m = (0, None, 0),
# n = (None, 1, 1) and k = (1, 0, None). Positions along a link are independent, except that they are reduced
# if the result lacks the index. vmap and sharding work from links, and need no rule for each primitive.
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
    ELEMENTWISE = enum.auto()  # Each result element depends on the operands at the same position.
    VIEW = enum.auto()  # Each result element is a copy of one element, or depends only on its position.
    HEAVY = enum.auto()  # Each result element depends on many elements, as in a matmul or a reduction.
    MARKER = enum.auto()  # The results are the first operands, unchanged. Only differentiation notices it.
    CONTROL = enum.auto()  # A loop, a branch or a call to the host, which the execution plan runs.


class Primitive(NamedTuple):
    """What passes may know about a primitive. They test these facts, and not its name.

    `rule`, `reference`, `links` and `decomposition` are called with (*operands, **params).
    """

    kind: Kind
    rule: Callable[..., Type | list[Type]]  # The shape rule (JAX's abstract eval). Its docstring is the spec.
    reference: Callable[..., Any] | None = None  # The NumPy implementation. It may return views of operands.
    links: Callable[..., Iterable[Link]] = lambda *operands, **params: ()  # See `Link`.
    # For a view that only re-indexes: (result coordinates, operand shape, **params) -> operand coordinates.
    source: Callable[..., list[Any]] | None = None
    decomposition: Callable[..., Any] | None = None  # For a composite: returns its graph of simpler ops.
    cost: int = 1  # The rough number of operations per element. Fusion weighs recomputation by it.

    # How it indexes its operands.
    keeps_order: bool = False  # Result element i reads element i in row-major order, as a reshape does.
    any_rank: bool = False  # vmap can add a leading axis, and need only adjust axis and shape parameters.
    permutes: bool = False  # It is a view that has each operand element exactly once: reshape, transpose.
    repeats: bool = False  # It is a view that may be far larger than its operand: broadcast, unfold.
    is_gather: bool = False  # It is a view whose indices are data: gather.
    updates: bool = False  # It changes only as many elements of its first operand as its last has: scatter.
    rereads: tuple[int, ...] = ()  # These operands are read many times. `multiplies` implies it of all.
    streams: tuple[int, ...] = ()  # Loading these operands bounds its time, so never store them widened.

    # What it computes.
    reduces: bool = False  # It combines the elements along its `axes` parameter with its `op` parameter.
    multiplies: bool = False  # It is a contraction, such as a matmul or a convolution.
    gemm: bool = False  # It is the lowered matmul, `contract`, which has a `tiling` parameter.
    convolves: bool = False  # It is a convolution, or one of the two gradients of one.
    divides: bool = False  # On integers it is a division instruction, which may trap.
    linear: bool = False  # f(a + b) = f(a) + f(b), so it may be applied to partial sums.
    exact: bool = False  # Its result is never rounded.

    # How the transforms and the compiler treat it.
    has_epilogue: bool = False  # Elementwise ops on its result can be fused into its kernel.
    blocks_gradient: bool = False  # No cotangent flows through it.
    opaque: bool = False  # It is a user's kernel: never simplified, nor run on the host for being small.
    calls_host: bool = False  # It runs a Python function on the host.
    lowered: bool = False  # Only the compiler creates it, after differentiation, so it has no vjp rule.


PRIMITIVES: dict[str, Primitive] = {}
Rule = TypeVar("Rule", bound=Callable[..., Type | list[Type]])


def primitive(kind: Kind, **facts: Any) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a shape rule as a primitive with the function's name."""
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


def need(condition: object, message: str, *values: object) -> None:
    """The message is formatted only on failure, since printing a `Dim` makes a compilation depend on it."""
    if not condition:
        raise _Mismatch(message.format(*values))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Like NumPy's `broadcast_shapes`, but dynamic dimensions stay dynamic."""
    if len(ranked := list(filter(None, shapes))) <= 1 or (len(ranked) == 2 and ranked[0] is ranked[1]):
        return tuple(ranked[0]) if ranked else ()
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
    dtype = operands[0].dtype
    for x in operands:
        if x.dtype != dtype:
            raise _Mismatch("The operands need one dtype; cast them.")
    return dtype


def aligned(*operands: Typed, shape: Shape = (), **_: Any) -> Iterable[Link]:
    """Yield the links of a broadcasting op. An operand has None for the axes along which it is repeated."""
    rank = max(len(shape), *(len(x.shape) for x in operands))
    for back in range(rank, 0, -1):
        axes = [len(x.shape) - back for x in operands]
        yield (*(a if a >= 0 and x.shape[a] != 1 else None for a, x in zip(axes, operands)), rank - back)


def linked(*links: Link) -> Callable[..., Iterable[Link]]:
    return lambda *operands, **params: links
