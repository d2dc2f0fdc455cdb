"""Open sizes: dynamic dimensions whose formulas must hold for every value, because they go into an ONNX file.

An ordinary `Dim` may decay to an int, which costs only a kernel build. Where an op would let one decay, it
keeps the formula of an open size instead.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from keras_gpubackend.ir.dim import Dim, Symbol, combine, factors, monomial

# A number, the name of an axis, or (operation, left formula, right formula).
Formula = int | str | tuple[Callable[[int, int], int], Any, Any]

_MARK = "?"  # It precedes the name of an open axis, and so occurs in the name of each size made from one.
_NOMINALS = 64, 64  # They are the same for every value, so that ops make the same choices at every size.


def named(name: str, value: int) -> int:
    return monomial(1, (Symbol(_MARK + name, value, _NOMINALS),))


def is_open(x: Any) -> bool:
    """Say whether `x` is an open size, or a nested tuple or list that holds one."""
    if type(x) is Dim:
        return any(_MARK in symbol.name for symbol in x.symbols)
    return isinstance(x, tuple | list) and any(map(is_open, x))


def formula(n: int) -> Formula:
    """Return how `n` follows from the open axes. Sizes with equal formulas are equal at every value."""
    if not is_open(n):
        return int(n)
    factor, symbols = factors(n)
    parts = list(map(_of_symbol, symbols))
    factor *= math.prod(x for x in parts if isinstance(x, int))
    return _chained(operator.mul, [x for x in parts if not isinstance(x, int)] + [factor] * (factor != 1))


def value_of(formula: Formula, sizes: Mapping[str, int]) -> int:
    if isinstance(formula, tuple):
        return formula[0](value_of(formula[1], sizes), value_of(formula[2], sizes))
    return sizes[formula] if isinstance(formula, str) else formula


def minimum(a: int, b: int) -> int:
    """`min`, which for open sizes holds at every value."""
    if not (is_open(a) or is_open(b)):
        return min(a, b)
    return a if _least(formula(b - a)) >= 0 else b if _least(formula(a - b)) >= 0 else combine(min, a, b)


def maximum(a: int, b: int) -> int:
    """`max`, which for open sizes holds at every value."""
    if not (is_open(a) or is_open(b)):
        return max(a, b)
    return a if _least(formula(a - b)) >= 0 else b if _least(formula(b - a)) >= 0 else combine(max, a, b)


@functools.lru_cache(4096)
def _of_symbol(symbol: Symbol) -> Formula:
    if _MARK not in symbol.name:
        return symbol.value
    if symbol.terms:
        return _chained(operator.add, [formula(monomial(factor, part)) for part, factor in symbol.terms])
    if symbol.function:
        a, b = (formula(monomial(*operand)) for operand in symbol.operands)
        return symbol.function, a, b
    return symbol.name.removeprefix(_MARK)


def _chained(operation: Callable[[int, int], int], parts: list[Formula]) -> Formula:
    return functools.reduce(lambda a, b: (operation, a, b), parts)


def _least(formula: Formula) -> float:
    """Return a lower bound of a formula, given that no open axis is empty."""
    if not isinstance(formula, tuple):
        return 1 if isinstance(formula, str) else formula
    operation, a, b = formula[0], _least(formula[1]), _least(formula[2])
    if operation in (operator.add, min, max) or (operation is operator.mul and min(a, b) >= 0):
        return operation(a, b)  # type: ignore[arg-type]
    return 0 if b > 0 and (operation is operator.mod or a >= 0) else -math.inf
