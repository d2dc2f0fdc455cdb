"""Dynamic dimensions: sizes, such as the batch size or the sequence length, that change between calls.

A function is always traced and compiled for concrete sizes, so unlike JAX's symbolic dimensions, a dynamic
one is a real int that Python may branch on. It is a `Dim`: an int that also records the formula that gave it.
With `batch = Dim.named("batch", 32)`, `batch * 10` equals 320 and is known to be 10 times the batch size.

Code generation writes a plain int into kernel source, but passes a `Dim` as a kernel argument. Tile sizes and
other schedules are chosen for its *nominal size*, which is the same for a whole class of sizes. So another
batch size of the same class gives the same kernel source, and no kernel has to be built.

`==`, `<` and `int()` see only the current value. `divides`, `is_one`, `are_same` and `is_never_negative` say
what holds for every value. A `Dim` that decays to an int costs a kernel build, never a wrong result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

Shape = tuple[int, ...]

# Each size class is (its largest size, its nominal size).
SIZE_CLASSES = ((2**10, 64), (2**17, 2**13), (math.inf, 2**22))
# A large GPU is idle at a batch of 2 and full at one of 1,024, so it needs finer classes for small sizes.
FINE_CLASSES = ((8, 4), (2**7, 64), (2**10, 2**9), *SIZE_CLASSES[1:])
_is_fine = ContextVar("is_fine", default=False)


class Symbol(NamedTuple):
    """A variable in a `Dim`'s formula: a named axis, or a sum or inexact quotient of other dimensions."""

    name: str
    value: int
    nominals: tuple[int, ...]  # The nominal size under `SIZE_CLASSES`, and under `FINE_CLASSES`.
    terms: tuple[tuple[tuple[Symbol, ...], int], ...] = ()  # For a sum, each term as (symbols, factor).
    operands: tuple[Formula, ...] = ()
    function: Callable[..., int] | None = None  # It gives `value` from the `operands`, if there are any.


Formula = tuple[int, tuple[Symbol, ...]]  # A factor, times the product of some symbols.


class Dim(int):
    """A dynamic dimension: an int that equals `factor` times the product of its `symbols`."""

    factor: int
    symbols: tuple[Symbol, ...]

    @staticmethod
    def named(name: str, value: int) -> int:
        """Return `value` as the dynamic size of the axis called `name`."""
        return monomial(1, (_renamed(name, value, _class_sizes(value)),))

    @staticmethod
    def like(whole: int, value: int) -> int:
        """Return `value` as a dynamic part of `whole` with the same nominal size, and so the same kernels."""
        return monomial(1, (_renamed(f"part({_format(whole)})", value, _nominals(whole)),))

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return _decayed(self)
        if type(other) is int and other:  # Most products are of this kind, and need no sorting.
            dim = Dim(_value(self) * other)
            dim.factor, dim.symbols = self.factor * other, self.symbols
            return dim
        factor, symbols = factors(other)
        return monomial(self.factor * factor, self.symbols + symbols)

    __rmul__ = __mul__

    def __neg__(self) -> int:
        return self * -1

    def __add__(self, other: Any) -> Any:
        return _sum(self, other) if isinstance(other, int) else _decayed(self)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int) else _decayed(self)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return combine(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return combine(operator.floordiv, other, self)

    def __mod__(self, other: Any) -> Any:
        return combine(operator.mod, self, other)

    def __rmod__(self, other: Any) -> Any:
        return combine(operator.mod, other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def factors(n: int) -> Formula:
    """Return `n` as (factor, symbols). Unlike `n` itself, this tells apart sizes that happen to be equal."""
    return (n.factor, n.symbols) if isinstance(n, Dim) else (int(n), ())


def structural_key(x: Any) -> Any:
    """Return a key for nested tuples, in which sizes that only happen to be equal differ."""
    return tuple(map(structural_key, x)) if isinstance(x, tuple) else factors(x) if isinstance(x, Dim) else x


def divides(divisor: int, n: int) -> bool:
    """Say whether `n` is a multiple of `divisor` for every value of the dynamic dimensions."""
    (factor, symbols), (divisor_factor, divisor_symbols) = factors(n), factors(divisor)
    if divisor == 0 or factor % divisor_factor:
        return False
    return factor == 0 or all(symbols.count(s) >= divisor_symbols.count(s) for s in divisor_symbols)


def is_one(n: int) -> bool:
    """Say whether `n` is a static 1, and not a dynamic dimension that happens to be 1."""
    return not isinstance(n, Dim) and n == 1


def are_same(a: Iterable[int], b: Iterable[int]) -> bool:
    """Say whether two shapes are equal for every value of the dynamic dimensions."""
    return a == b and list(map(factors, a)) == list(map(factors, b))


def is_never_negative(n: int) -> bool:
    """Say whether `n` >= 0 follows from its formula, and not only from the current sizes."""
    return (type(n) is int or all(factor >= 0 for _, factor in _terms(n))) and n >= 0


def nominal(n: int) -> int:
    """Return the size for which schedules are chosen. A static size is its own nominal size."""
    if not isinstance(n, Dim):
        return n
    return _nominal(n, _is_fine.get())


@contextmanager
def size_classes(fine: bool) -> Iterator[None]:
    """Within the block, make `nominal` use `FINE_CLASSES` if `fine`, or else the default `SIZE_CLASSES`."""
    token = _is_fine.set(fine)
    try:
        yield
    finally:
        _is_fine.reset(token)


def _nominal(n: int, fine: bool) -> int:
    # 10 - length may be positive, yet negative at the nominal length. Then use the class of its own value.
    factor, symbols = factors(n)
    for symbol in symbols:
        is_misleading = symbol.nominals[fine] <= 0 and (own := monomial(1, (symbol,))) > 0
        factor *= (_class_sizes(own) if is_misleading else symbol.nominals)[fine]
    return factor


def _nominals(n: int) -> tuple[int, ...]:
    return _nominal(n, False), _nominal(n, True)


def _class_sizes(size: int) -> tuple[int, ...]:
    both = SIZE_CLASSES, FINE_CLASSES
    return tuple(next(typical for largest, typical in classes if size <= largest) for classes in both)


def is_dynamic(*sizes: int) -> bool:
    return any(isinstance(n, Dim) for n in sizes)


def to_static(shape: Iterable[int]) -> Shape:
    return tuple(map(int, shape))


def ceil_div(n: int, divisor: int) -> int:
    return n // divisor if divides(divisor, n) else (n + (divisor - 1)) // divisor


def gcd(*sizes: int) -> int:
    """Use this for sizes that may be dynamic. `math.gcd` would read their values unnoticed."""
    return math.gcd(*map(int, sizes))


def smaller(a: int, b: int) -> int:
    """Like `min`, but the result is dynamic if either operand is."""
    return a if factors(a) == factors(b) else combine(min, a, b)


def derived(function: Callable[..., int], *sizes: int) -> int:
    """Return `function(*sizes)` for a pure function of plain ints. It is dynamic if any of the sizes is.

    Use it where `int(n)` would do, but would make the compilation depend on the value of `n`.
    """
    if not is_dynamic(*sizes):
        return function(*sizes)
    return _applied(function, sizes, tuple(map(function, *map(_nominals, sizes))))


def total(*sizes: int) -> int:
    """Return the sum of `sizes`. For a long sum, `derived(total, ...)` is much faster than `+`."""
    return sum(sizes)


def monomial(factor: int, symbols: tuple[Symbol, ...]) -> int:
    if not symbols or factor == 0:
        return factor
    dim = Dim(factor * math.prod([symbol.value for symbol in symbols]))
    dim.factor, dim.symbols = factor, tuple(sorted(symbols))
    return dim


def _decayed(n: int) -> Any:
    """Leave an operation to the other operand, such as a float, which will read the value of `n`."""
    int(n)
    return NotImplemented


def _terms(n: int) -> list[tuple[tuple[Symbol, ...], int]]:
    factor, symbols = factors(n)
    if len(symbols) == 1 and symbols[0].terms:
        return [(part, factor * count) for part, count in symbols[0].terms]
    return [(symbols, factor)]


def _sum(a: int, b: int) -> int:
    """Add in a canonical form, so that (n + 2) - 2 is n again, and 2 * n + 2 is known to be even."""
    merged: dict[tuple[Symbol, ...], int] = {}
    for symbols, factor in _terms(a) + _terms(b):
        merged[symbols] = merged.get(symbols, 0) + factor
    terms = sorted(term for term in merged.items() if term[1])
    if len(terms) <= 1:
        return monomial(terms[0][1], terms[0][0]) if terms else 0
    common = math.gcd(*(factor for _, factor in terms))
    terms = [(symbols, factor // common) for symbols, factor in terms]
    parts = [monomial(factor, symbols) for symbols, factor in terms]
    name = f"({'+'.join(map(_format, parts))})"
    nominals = tuple(map(sum, zip(*map(_nominals, parts))))
    return monomial(common, (Symbol(name, sum(map(_value, parts)), nominals, tuple(terms)),))


def combine(op: Callable[[int, int], int], a: Any, b: Any) -> Any:
    if not (isinstance(a, int) and isinstance(b, int)):
        return _decayed(a if isinstance(a, int) else b)
    if not is_dynamic(a, b):
        return op(a, b)
    (a_factor, a_symbols), (b_factor, b_symbols) = factors(a), factors(b)
    if op in (operator.mod, operator.floordiv) and divides(b, a):
        if op is operator.mod or not a_factor:
            return 0
        left = list(a_symbols)
        for symbol in b_symbols:
            left.remove(symbol)
        return monomial(a_factor // b_factor, tuple(left))
    return _applied(op, (a, b), tuple(op(x, y or 1) for x, y in zip(_nominals(a), _nominals(b))))


def _applied(function: Callable[..., int], sizes: Sequence[int], nominals: tuple[int, ...]) -> int:
    name, value = f"{function.__name__}({','.join(map(_format, sizes))})", function(*map(_value, sizes))
    return monomial(1, (Symbol(name, value, nominals, (), tuple(map(factors, sizes)), function),))


def _renamed(name: str, n: int, nominals: tuple[int, ...]) -> Symbol:
    if isinstance(n, Dim):
        return Symbol(name, _value(n), nominals, (), (factors(n),), int)
    return Symbol(name, int(n), nominals)


_value = int.__int__  # Unlike `int`, this is not reported to an observer; see `dim_observer.py`.


def _format(n: int) -> str:
    factor, symbols = factors(n)
    return "*".join([str(factor), *(symbol.name for symbol in symbols)])
