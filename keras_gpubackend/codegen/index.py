"""Symbolic index arithmetic: linear combinations of loop variables, quotients and remainders.

An index knows its range and alignment. That makes a reshape free, since its divisions cancel, and shows
which loads are contiguous. A simplification is applied only if it holds for every size of a dynamic
dimension, so the text of a kernel does not depend on the batch size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keras_gpubackend.ir import Shape
from keras_gpubackend.ir.dim import are_same, ceil_div, divides, factors, is_never_negative, is_one


class Atom(NamedTuple):
    """A variable, or `of / by` or `of % by` if `name` is that operator. It is in 0, `step`, ... `high`."""

    name: str
    high: int
    step: int = 1
    of: Index | None = None
    by: int = 1

    @property
    def depends_only_on_lane(self) -> bool:
        return all(atom.depends_only_on_lane for atom in self.of.terms) if self.of else self.name == LANE


LANE = "lane"  # The variable that numbers the elements of a vector.


class Index:
    """`constant` plus each atom of `terms` times its coefficient."""

    __slots__ = ("_hash", "constant", "terms", "width")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        self.constant, self.terms = constant, terms or {}
        self._hash: int | None = None
        self.width: int = 1  # The number of lanes, or 1 if the index does not depend on the lane.
        for atom in self.terms:
            if atom.name == LANE:
                self.width = atom.high + 1
            elif atom.of and atom.of.width > 1:
                self.width = atom.of.width

    @staticmethod
    def variable(name: str, high: int, step: int = 1) -> Index:
        return Index(0, {Atom(name, high, step): 1})

    @staticmethod
    def lanes(width: int) -> Index:
        return Index.variable(LANE, width - 1) if width > 1 else Index()

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.constant, frozenset(self.terms.items())))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + coefficient:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return _recombined(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Index:
        if factor == 0:
            return Index()
        return Index(self.constant * factor, {atom: c * factor for atom, c in self.terms.items()})

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        if is_one(divisor):
            return self, Index()
        if not self.terms:
            return Index(self.constant // divisor), Index(self.constant % divisor)
        whole = {atom: c // divisor for atom, c in self.terms.items() if divides(divisor, c)}
        terms = {atom: c for atom, c in self.terms.items() if atom not in whole}
        # C's division rounds towards zero, so shift the dividend until it cannot be negative.
        low = Index(self.constant, terms).low
        if type(low) is type(divisor) is int or divides(divisor, low):
            shift = low // divisor
        else:
            shift = 0 if is_never_negative(low) else -ceil_div(-low, divisor)
        quotient, rest = Index(shift, whole), Index(self.constant - shift * divisor, terms)
        if rest.is_below(divisor):
            return quotient, rest
        # Lanes that cannot straddle a multiple of the divisor stay outside the division.
        lanes, step = Index(), 1
        if rest.width > 1 and (stride := rest.lane_stride) and stride > 0:
            span, first = stride * rest.width, rest.first_lane
            if divides(span, divisor) and first.is_multiple_of(span):
                lanes, rest, step = Index.lanes(rest.width) * stride, first, span
        high = rest.high // divisor
        if divides(divisor, rest.high + step):
            high = (rest.high + step) // divisor - 1
        quotient += Index(0, {Atom("/", high, 1, rest, divisor): 1})
        return quotient, Index(0, {Atom("%", divisor - step, step, rest, divisor): 1}) + lanes

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    @property
    def low(self) -> int:
        return sum((_times(c, atom.high) for atom, c in self.terms.items() if c < 0), self.constant)

    @property
    def high(self) -> int:
        return sum((_times(c, atom.high) for atom, c in self.terms.items() if c > 0), self.constant)

    def is_below(self, bound: int) -> bool:
        return is_never_negative(bound - 1 - self.high)

    def is_at_least(self, bound: int) -> bool:
        return is_never_negative(self.low - bound)

    def is_multiple_of(self, n: int) -> bool:
        return divides(n, self.constant) and all(divides(n, c * a.step) for a, c in self.terms.items())

    def gcd(self, n: int) -> int:
        """Return the largest divisor of `n` that the index is known to be a multiple of."""
        parts = self.constant, *(c * atom.step for atom, c in self.terms.items())
        return math.gcd(n, *(factors(part)[0] for part in parts))

    def stride(self, name: str) -> int | None:
        """Return how far the index moves when the variable `name` moves by 1, or None if that varies."""
        if any(atom.of and atom.of.depends_on(name) for atom in self.terms):
            return None
        return next((c for atom, c in self.terms.items() if atom.name == name), 0)

    def depends_on(self, name: str) -> bool:
        return any(atom.name == name or (atom.of and atom.of.depends_on(name)) for atom in self.terms)

    @property
    def lane_stride(self) -> int | None:
        return self.stride(LANE)

    @property
    def first_lane(self) -> Index:
        return self.substitute(LANE, Index())

    def each_lane(self) -> list[Index]:
        return [self.substitute(LANE, Index(lane)) for lane in range(self.width)]

    def substitute(self, name: str, value: Index) -> Index:
        result = Index(self.constant)
        for atom, coefficient in self.terms.items():
            if atom.name == name:
                result += value * coefficient
            elif atom.of and atom.of.depends_on(name):
                result += divmod(atom.of.substitute(name, value), atom.by)[atom.name == "%"] * coefficient
            else:
                result += Index(0, {atom: coefficient})
        return result


def _times(coefficient: int, high: int) -> int:
    """Multiply so that stride * (size - 1) comes out as stride * size - stride, which cancels later."""
    return coefficient * high if type(coefficient) is int else coefficient * (high + 1) - coefficient


def _recombined(constant: int, terms: dict[Atom, int]) -> Index:
    """Apply x / n * n + x % n = x."""
    for quotient, coefficient in terms.items():
        if quotient.name == "/" and quotient.of:
            for remainder, factor in terms.items():
                is_pair = remainder.name == "%" and remainder[3:] == quotient[3:]  # The same `of` and `by`.
                if is_pair and are_same([factor * quotient.by], [coefficient]):
                    others = {a: c for a, c in terms.items() if a is not quotient and a is not remainder}
                    return Index(constant, others) + quotient.of * factor
    return Index(constant, terms)


def unflatten(position: Index, shape: Shape) -> list[Index]:
    """Return the coordinates of a row-major `position`."""
    coordinates = [Index()] * len(shape)
    axes = [axis for axis, n in enumerate(shape) if not is_one(n)]
    for axis in axes[:0:-1]:
        position, coordinates[axis] = divmod(position, shape[axis])
    if axes:
        coordinates[axes[0]] = position
    return coordinates


def flatten(coordinates: Iterable[Index], shape: Sequence[int]) -> Index:
    position, stride = Index(), 1
    for coordinate, n in reversed(list(zip(coordinates, shape, strict=True))):
        if not is_one(n):
            position, stride = position + coordinate * stride, stride * n
    return position
