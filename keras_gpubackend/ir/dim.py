"""Extents that come from the batch or from time, and so must not be written into kernel source."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

Shape = tuple[int, ...]


class Dim(int):
    """An int that remembers which tagged axes it was computed from.

    A program is always traced and compiled for real sizes, so a lost tag costs a kernel build and never
    a wrong result. A Dim is `factor` times the product of its `symbols`; a sum or an inexact quotient
    becomes a symbol of its own. Each symbol is (name, value, nominal value): schedules are chosen from
    the nominal value, which is the same for a whole class of sizes.
    """

    factor: int
    symbols: tuple[tuple[str, int, int], ...]

    @staticmethod
    def named(name: str, value: int) -> int:
        """Tag `value` as the extent of the axis called `name`."""
        return _product(1, ((name, int(value), 64 if value <= 1024 else 8192),))

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        factor, symbols = factors(other)
        return _product(self.factor * factor, self.symbols + symbols)

    __rmul__ = __mul__

    def __neg__(self) -> int:
        return self * -1

    def __add__(self, other: Any) -> Any:
        return _combine(operator.add, self, other)

    def __radd__(self, other: Any) -> Any:
        return _combine(operator.add, other, self)

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _combine(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _combine(operator.floordiv, other, self)

    def __mod__(self, other: Any) -> Any:
        return _combine(operator.mod, self, other)

    def __rmod__(self, other: Any) -> Any:
        return _combine(operator.mod, other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def factors(n: int) -> tuple[int, tuple[tuple[str, int, int], ...]]:
    """Return `n` as (factor, symbols). Unlike `n` itself, this tells apart sizes that happen to be equal."""
    return (n.factor, n.symbols) if isinstance(n, Dim) else (int(n), ())


def divides(divisor: int, n: int) -> bool:
    """Say whether `n` is a multiple of `divisor` whatever the tagged extents are."""
    (factor, symbols), (divisor_factor, divisor_symbols) = factors(n), factors(divisor)
    if divisor == 0 or factor % divisor_factor:
        return False
    return factor == 0 or all(symbols.count(s) >= divisor_symbols.count(s) for s in divisor_symbols)


def nominal(n: int) -> int:
    """Return the size that stands for `n` when a schedule is chosen."""
    return n.factor * math.prod(symbol[2] for symbol in n.symbols) if isinstance(n, Dim) else n


def is_dynamic(*sizes: int) -> bool:
    return any(isinstance(n, Dim) for n in sizes)


def untagged(shape: Iterable[int]) -> Shape:
    return tuple(map(int, shape))


def ceil_div(n: int, divisor: int) -> int:
    return n // divisor if divides(divisor, n) else (n + (divisor - 1)) // divisor


def smaller(a: int, b: int) -> int:
    """`min` that stays tagged whichever of the two wins."""
    return a if factors(a) == factors(b) else _combine(min, a, b)


def _product(factor: int, symbols: tuple[tuple[str, int, int], ...]) -> int:
    if not symbols or factor == 0:
        return factor
    dim = Dim(factor * math.prod(symbol[1] for symbol in symbols))
    dim.factor, dim.symbols = factor, tuple(sorted(symbols))
    return dim


def _combine(op: Callable[[int, int], int], a: Any, b: Any) -> Any:
    if not (isinstance(a, int) and isinstance(b, int)):
        return NotImplemented
    if not is_dynamic(a, b):
        return op(a, b)
    (a_factor, a_symbols), (b_factor, b_symbols) = factors(a), factors(b)
    if op is operator.add and (a_symbols == b_symbols or not a_factor or not b_factor):
        return _product(a_factor + b_factor, a_symbols or b_symbols)
    if op is operator.mod and divides(b, a):
        return 0
    if op is operator.floordiv and a_factor and divides(b, a):
        left = list(a_symbols)
        for symbol in b_symbols:
            left.remove(symbol)
        return _product(a_factor // b_factor, tuple(left))
    name = f"{op.__name__}({_spell(a)},{_spell(b)})"
    return _product(1, ((name, op(int(a), int(b)), op(nominal(a), nominal(b) or 1)),))


def _spell(n: int) -> str:
    factor, symbols = factors(n)
    return "*".join([str(factor), *(symbol[0] for symbol in symbols)])
