"""What a computation assumed about dynamic dimensions, so that its result can be reused for other sizes.

A `Dim` has a value, and the compiler may branch on it. As a `dim_observer`, `Assumptions` records each
comparison with its outcome, and any use that loses the formula, such as `int(n)`, as an equality. At other
sizes that satisfy all of these, the same code would take the same path. This is concolic execution.

C code reads an int's value without asking it, as `range(n)` and `0.5 * n` do. `compiler/templates.py` finds
those uses by comparing the results for two sizes.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_gpubackend.ir import dim_observer
from keras_gpubackend.ir.dim import Dim, Formula, Symbol, factors, monomial
from keras_gpubackend.ir.graph import Node, Value, constant

Fold = tuple[Callable[..., np.ndarray], Sequence[Any], np.ndarray]


class Assumptions:
    def __init__(self, graphs: Iterable[int]) -> None:
        self.graphs = set(graphs)  # The ids of the cached decompositions that the caller compares by itself.
        self.comparisons: dict[tuple[dim_observer.Compare, Formula, Formula], bool] = {}
        self.folds: list[Fold] = []  # How each scalar constant was computed, in order.
        self.fixed_scalars: list[np.ndarray] = []

    def compared(self, compare: dim_observer.Compare, a: Dim, b: Any, outcome: bool) -> None:
        other = (b.factor, b.symbols) if isinstance(b, Dim) else (b, ())
        self.comparisons[compare, (a.factor, a.symbols), other] = outcome

    def decayed(self, n: Dim, method: str) -> None:
        self.compared(operator.eq, n, int.__int__(n), True)


def current() -> Assumptions | None:
    observer = dim_observer.current.get()
    return observer if isinstance(observer, Assumptions) else None


def folded(function: Callable[..., np.ndarray], *operands: Any) -> np.ndarray:
    """Return the scalar constant that `function` makes of other such constants, or of sizes."""
    result = function(*(int.__int__(x) if isinstance(x, Dim) else x for x in operands))
    if assumptions := current():
        assumptions.folds.append((function, operands, result))
    return result


def fixed(array: np.ndarray) -> np.ndarray:
    """Return a constant whose value is about to be copied, and which therefore must not vary."""
    if (assumptions := current()) and not array.shape:
        assumptions.fixed_scalars.append(array)
    return array


def scalar_key(scalar: np.ndarray) -> tuple[Any, bytes]:
    return scalar.dtype, scalar.tobytes()


class Resize:
    """Evaluates formulas for new values of their symbols, and replaces scalar constants by value."""

    def __init__(self, values: dict[Symbol, int], scalars: dict[tuple[Any, bytes], np.ndarray]) -> None:
        self._values, self.scalars = dict(values), scalars
        self._symbols: dict[Symbol, Symbol] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}  # Keyed by the id of the first item.

    def afresh(self) -> Resize:
        """Return the same change, without the copies that this one has made."""
        return Resize(self._values, self.scalars)

    def satisfies(self, assumptions: Assumptions) -> bool:
        """Comparisons are checked in their order, so each formula is evaluated only where it is defined."""
        value = self._value
        return all(
            compare(value(*a), value(*b)) == outcome
            for (compare, a, b), outcome in assumptions.comparisons.items()
        )

    def size(self, n: int) -> int:
        return self._value(n.factor, n.symbols) if isinstance(n, Dim) else n

    def scalar(self, array: np.ndarray) -> np.ndarray:
        return array if array.shape else self.scalars.get(scalar_key(array), array)

    def __call__(self, x: Any) -> Any:
        """Return `x` for the new sizes. A value keeps its old node, unless `nodes` has copied that."""
        if type(x) in (int, str) or x is None:
            return x
        if isinstance(x, np.ndarray):
            return self.scalar(x)
        if (known := self._copies.get(id(x))) is None:
            known = self._copies[id(x)] = x, self._copied(x)
        return known[1]

    def nodes(self, nodes: Iterable[Node]) -> None:
        """Copy `nodes`, which are in topological order, and attach the copies of their outputs to them."""
        for node in nodes:
            new = copy.copy(node)
            new.inputs, new.outputs, new.params = self(node.inputs), self(node.outputs), self(node.params)
            self._copies[id(node)] = node, new
            for y in new.outputs:
                y.node = new

    def _copied(self, x: Any) -> Any:
        if isinstance(x, Value):
            if (known := x.known) is not None:
                return constant(self.scalar(known), x.dtype)
            return Value(tuple(map(self, x.shape)), x.dtype, x.node)
        if isinstance(x, Dim):
            return monomial(*self._formula(factors(x)))
        if isinstance(x, tuple | list | set):
            return getattr(x, "_make", type(x))(map(self, x))
        if isinstance(x, dict):
            return {self(key): self(item) for key, item in x.items()}
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            return dataclasses.replace(x, **{y.name: self(getattr(x, y.name)) for y in dataclasses.fields(x)})
        return x

    def _value(self, factor: int, symbols: Iterable[Symbol]) -> int:
        for symbol in symbols:
            if (value := self._values.get(symbol)) is None:
                if symbol.terms:
                    value = sum(self._value(count, part) for part, count in symbol.terms)
                elif symbol.function:
                    value = symbol.function(*(self._value(*operand) for operand in symbol.operands))
                else:
                    value = symbol.value
                self._values[symbol] = value
            factor *= value
        return factor

    def _formula(self, formula: Formula) -> Formula:
        return formula[0], tuple(map(self._symbol, formula[1]))

    def _symbol(self, old: Symbol) -> Symbol:
        if old not in self._symbols:
            terms = tuple((tuple(map(self._symbol, part)), count) for part, count in old.terms)
            operands = tuple(map(self._formula, old.operands))
            self._symbols[old] = old._replace(value=self._value(1, [old]), terms=terms, operands=operands)
        return self._symbols[old]
