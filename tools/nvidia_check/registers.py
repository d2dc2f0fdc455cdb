"""The integer and predicate instructions of SASS, for all 32 lanes of a warp at once.

They are enough to follow a kernel's loops and addresses. Loaded data and floating-point results are unknown.
A register's lanes are kept in 64 bits, so that bit 32 of a sum is its carry.
"""

import re
import struct
from collections.abc import Callable

import numpy as np

from tools.nvidia_check.sass import Instruction, is_predicate

Lanes = np.ndarray
Results = dict[str, Lanes]
WORD = np.uint64(0xFFFFFFFF)
LANE_IDS = np.arange(32, dtype="uint64")
ALL_LANES, NO_LANES = np.ones(32, bool), np.zeros(32, bool)
COMPARISONS = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
}
CONNECTIVES = {"AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor}


class Unknown(Exception):
    """A value depends on data, or on an instruction that is not modelled."""


def _uniform(value: int) -> Lanes:
    return np.full(32, value & 0xFFFFFFFF, "uint64")


def _signed(x: Lanes) -> Lanes:
    return x.astype("uint32").view("int32").astype("int64")


def _unsigned(x: Lanes) -> Lanes:
    return x.astype("uint64") & WORD


def _as_float(x: Lanes) -> Lanes:
    return x.astype("uint32").view("float32")


def _float_bits(x: Lanes) -> Lanes:
    return x.astype("float32").view("uint32").astype("uint64")


def _truth_table(a: Lanes, b: Lanes, c: Lanes, table: str) -> Lanes:
    result = a ^ a
    for row in (row for row in range(8) if int(table, 16) >> row & 1):
        result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _upper(operand: str) -> str:
    """Return the operand that holds the upper half of a 64-bit one."""
    if constant := re.match(r"c\[0x0\]\[(0x\w+)\]", operand):
        return f"c[0x0][{int(constant[1], 16) + 4:#x}]"
    register = re.match(r"(U?R)(\d+)", operand)
    return f"{register[1]}{int(register[2]) + 1}" if register else "RZ"


ZERO = _uniform(0)


class Registers:
    """The registers of the first warp of `block`. `constants` is the constant bank, with the arguments.

    With `loads_zeros`, global memory holds zeros, so that quantized weights are all in one group.
    """

    def __init__(self, constants: bytes, block: int, loads_zeros: bool = False) -> None:
        self._constants, self._loads_zeros = constants, loads_zeros
        self._special = {"SR_TID.X": LANE_IDS, "SR_LANEID": LANE_IDS, "SR_CTAID.X": _uniform(block)}
        self._known: Results = {"RZ": ZERO, "URZ": ZERO, "PT": ALL_LANES, "UPT": ALL_LANES}

    def __getitem__(self, operand: str) -> Lanes:
        if (value := self._known.get(operand)) is not None:
            return value
        if operand.lstrip("-").startswith("0x"):
            return self._known.setdefault(operand, _uniform(int(operand, 16)))
        if operand[0] == "!":
            return ~self[operand[1:]]
        if operand[0] in "~-":
            return (~self[operand[1:]] & WORD) + np.uint64(operand[0] == "-")
        if constant := re.fullmatch(r"c\[0x0\]\[(0x\w+|U?RZ)\]", operand):
            start = 0 if constant[1].endswith("Z") else int(constant[1], 16)
            value = _uniform(int.from_bytes(self._constants[start : start + 4], "little"))
            return self._known.setdefault(operand, value)
        raise Unknown

    def address(self, operand: str) -> Lanes:
        """Return the lower 32 bits of each lane's address, for an operand such as `[R2.X4+0x10]`."""
        total = ZERO
        for term in operand[operand.rindex("[") + 1 : -1].split("+"):
            name, _, scale = term.partition(".")
            total = total + self[name] * np.uint64(scale[1:] if scale.startswith("X") else 1)
        return total & WORD

    def forget(self, instruction: Instruction) -> None:
        for name in instruction.results:
            self._known.pop(name, None)

    def execute(self, instruction: Instruction, mask: Lanes) -> None:
        """Run `instruction` in the lanes of `mask`. A leading U marks the same op on uniform registers."""
        if instruction.op == "LDG" and self._loads_zeros:
            return self._known.update(dict.fromkeys(instruction.results, ZERO))
        method: Callable[..., Results] | None = getattr(self, f"_{instruction.op.lstrip('U').lower()}", None)
        if method is None:
            return self.forget(instruction)
        try:
            results = method(instruction.modifiers, *instruction.operands)
        except Unknown:
            return self.forget(instruction)
        is_whole = mask is ALL_LANES or mask.all()
        for name, value in results.items():
            if name[-1] not in "TZ":  # Writes to PT and RZ are discarded.
                value, old = value if value.dtype == bool else value & WORD, self._known.get(name)
                keeps_none = is_whole or old is None or name[0] == "U"
                self._known[name] = value if keeps_none else np.where(mask, value, old)

    def _sources(self, operands: tuple[str, ...]) -> list[Lanes]:
        return [self[x] for x in operands if not is_predicate(x)]

    def _sum(self, modifiers: list[str], to: str, operands: tuple[str, ...], total: Lanes) -> Results:
        """Add the carries that follow the sources, if `.X` is set, and write those that precede them."""
        first = next(i for i, x in enumerate(operands) if not is_predicate(x))
        if "X" in modifiers:
            total = sum((self[x].astype("uint64") for x in operands[first:] if is_predicate(x)), total)
        return {to: total, **{name: total >> 32 > i for i, name in enumerate(operands[:first])}}

    def _mov(self, modifiers: list[str], to: str, source: str, *_: str) -> Results:
        return {to: self[source]}

    def _s2r(self, modifiers: list[str], to: str, source: str) -> Results:
        return {to: self._special.get(source, ZERO)}

    def _cs2r(self, modifiers: list[str], to: str, source: str) -> Results:
        return {to: ZERO, _upper(to): ZERO}

    def _ldc(self, modifiers: list[str], to: str, source: str) -> Results:
        mask = 0xFFFF if "U16" in modifiers else 0xFF if "U8" in modifiers else 0xFFFFFFFF
        upper = {_upper(to): self[_upper(source)]} if "64" in modifiers else {}
        return {to: self[source] & np.uint64(mask), **upper}

    def _isetp(self, modifiers: list[str], to: str, inverse: str, a: str, b: str, *others: str) -> Results:
        x, y = map(_unsigned if "U32" in modifiers else _signed, (self[a], self[b]))
        result = COMPARISONS[modifiers[0]](x, y)
        if "EX" in modifiers:  # This compares the upper halves, and the last operand is the lower halves'.
            result = np.where(x == y, self[others[1]], result)
        connective = next(name for name in modifiers if name in CONNECTIVES)
        decides = result.all() if connective == "OR" else connective == "AND" and not result.any()
        other = result if decides and others[0].lstrip("!") not in self._known else self[others[0]]
        return {to: CONNECTIVES[connective](result, other), inverse: CONNECTIVES[connective](~result, other)}

    def _plop3(self, modifiers: list[str], to: str, _: str, a: str, b: str, c: str, *tables: str) -> Results:
        return {to: _truth_table(self[a], self[b], self[c], tables[0])}

    def _lop3(self, modifiers: list[str], *operands: str) -> Results:
        flag, (to, a, b, c, table, *_) = (
            (operands[0], operands[1:]) if is_predicate(operands[0]) else ("PT", operands)
        )
        result = _truth_table(self[a], self[b], self[c], table) & WORD
        return {to: result, flag: result != 0}

    def _sel(self, modifiers: list[str], to: str, a: str, b: str, condition: str) -> Results:
        chosen = self[condition]  # An operand that no lane chooses may be unknown.
        return {
            to: self[a] if chosen.all() else np.where(chosen, self[a], self[b]) if chosen.any() else self[b]
        }

    def _p2r(self, modifiers: list[str], to: str, _: str, base: str, mask: str) -> Results:
        bits = [i for i in range(7) if int(mask, 16) >> i & 1 and f"P{i}" in self._known]
        return {to: sum((self[f"P{i}"].astype("uint64") << i for i in bits), ZERO)}

    def _r2p(self, modifiers: list[str], _: str, source: str, mask: str) -> Results:
        return {f"P{i}": self[source] >> i & 1 != 0 for i in range(7) if int(mask, 16) >> i & 1}

    def _hfma2(self, modifiers: list[str], to: str, *operands: str) -> Results:
        """The compiler loads some integer constants as -0 * 0 plus a pair of halves."""
        if operands[:2] != ("-RZ", "RZ") or len(operands) != 4 or "NAN" in "".join(operands):
            raise Unknown
        halves = struct.pack("<ee", float(operands[3]), float(operands[2]))
        return {to: _uniform(int.from_bytes(halves, "little"))}

    def _iadd3(self, modifiers: list[str], to: str, *operands: str) -> Results:
        return self._sum(modifiers, to, operands, sum(self._sources(operands), ZERO))

    def _imad(self, modifiers: list[str], to: str, *operands: str) -> Results:
        a, b, c = self._sources(operands)
        if not {"WIDE", "HI"} & set(modifiers):
            return {to: self._sum(modifiers, to, operands, a * b + c)[to]}
        product = (
            (a & WORD) * (b & WORD) if "U32" in modifiers else (_signed(a) * _signed(b)).astype("uint64")
        )
        upper = self[_upper([x for x in operands if not is_predicate(x)][2])]
        total = self._sum(modifiers, to, operands, product + c + (upper << 32))[to]
        return {to: total, _upper(to): total >> 32} if "WIDE" in modifiers else {to: total >> 32}

    def _lea(self, modifiers: list[str], to: str, *operands: str) -> Results:
        a, b, *upper, shift = self._sources(operands)
        if "HI" not in modifiers:
            return self._sum(modifiers, to, operands, (a << (shift & 31) & WORD) + b)
        whole = (_unsigned(_signed(a) >> 31) if "SX32" in modifiers else upper[0]) << 32 | a & WORD
        return self._sum(modifiers, to, operands, (whole << (shift & 31) >> 32) + b)

    def _shf(self, modifiers: list[str], to: str, lower: str, distance: str, upper: str) -> Results:
        limit = 63 if {"U64", "S64"} & set(modifiers) else 32
        shift = self[distance] & 31 if "W" in modifiers else np.minimum(self[distance], limit)
        whole = self[upper] << 32 | self[lower]
        if "L" in modifiers:
            result = whole << shift
        elif {"S32", "S64"} & set(modifiers):
            result = (whole.astype("int64") >> shift.astype("int64")).astype("uint64")
        else:
            result = whole >> shift
        return {to: result >> 32 if "HI" in modifiers else result}

    def _imnmx(self, modifiers: list[str], to: str, *operands: str) -> Results:
        """The last operand selects the minimum. With three sources, the first two are added."""
        *terms, b = self._sources(operands)
        x, y = map(_unsigned if "U32" in modifiers else _signed, (sum(terms, ZERO), b))
        result = np.where(self[operands[-1]], np.minimum(x, y), np.maximum(x, y))
        return {to: _unsigned(np.maximum(result, 0) if "RELU" in modifiers else result)}

    def _iabs(self, modifiers: list[str], to: str, source: str) -> Results:
        return {to: _unsigned(abs(_signed(self[source])))}

    def _sgxt(self, modifiers: list[str], to: str, source: str, bits: str) -> Results:
        spare = 32 - self[bits]
        top = self[source] << spare & WORD
        return {to: top >> spare if "U32" in modifiers else _unsigned(_signed(top) >> spare.astype("int64"))}

    def _prmt(self, modifiers: list[str], to: str, lower: str, selectors: str, upper: str) -> Results:
        whole, result = self[upper] << 32 | self[lower], ZERO
        for position in range(4):
            selector = self[selectors] >> 4 * position
            byte = whole >> (selector & 7) * 8 & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * position
        return {to: result}

    # An integer division goes through a float reciprocal, with the next three instructions.
    def _i2f(self, modifiers: list[str], to: str, source: str) -> Results:
        x = self[source]
        exact = x & 0xFFFF if "U16" in modifiers else x if "U32" in modifiers else _signed(x)
        nearest = exact.astype("float32")
        rounds_up = (nearest < exact) & ("RP" in modifiers)
        return {to: _float_bits(np.where(rounds_up, np.nextafter(nearest, np.float32("inf")), nearest))}

    def _mufu(self, modifiers: list[str], to: str, source: str) -> Results:
        if "RCP" not in modifiers:
            raise Unknown
        return {to: _float_bits(1 / _as_float(self[source]))}

    def _f2i(self, modifiers: list[str], to: str, source: str) -> Results:
        x = np.nan_to_num(_as_float(self[source]).astype("float64"))
        return {to: _unsigned(x.clip(-(2**31), 2**32 - 1).astype("int64"))}

    _r2ur, _s2ur, _viadd, _vimnmx, _viaddmnmx, _i2fp = _mov, _s2r, _iadd3, _imnmx, _imnmx, _i2f
