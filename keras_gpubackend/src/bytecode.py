"""Finds the names that a function may read by scanning its bytecode."""

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_REFLECTION = frozenset({"vars", "__dict__", "asdict", "astuple", "attrgetter", "getattr", "deepcopy"})
# These patterns search a listing that has `OPCODE:name` for each instruction. `_PATH` matches `a.b.c`.
_PATH = r"LOAD_\w+:\w+ (?:LOAD_ATTR:\w+ )*"
_CALL = r"(?:PRECALL|CALL):\w* "
_DEFAULT = r"(?:(?:LOAD_(?:CONST|FAST|GLOBAL|DEREF)|BUILD_LIST|BUILD_MAP):\w* )?"
_CONSTANT_GETATTR = re.compile(rf"LOAD_GLOBAL:getattr (?={_PATH}LOAD_CONST:\w+ {_DEFAULT}{_CALL})")
_LENGTH = re.compile(rf"LOAD_GLOBAL:len {_PATH}(?={_CALL})")
_SHAPE = re.compile(r"LOAD_\w+:\w+ (?=LOAD_ATTR:(?:shape|ndim|size|dtype) )")


class Names(NamedTuple):
    attributes: frozenset[str]  # Includes the string constants that could be passed to `getattr`.
    globals: frozenset[str]
    modules: frozenset[str]  # The modules that the code imports.
    size_only: frozenset[str]  # The names of which the code takes only the length, the shape or the dtype.
    used: frozenset[str]  # All other names, of any scope.
    is_reflective: bool  # The code may read attributes that it does not name.


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Functions that are defined inside `code` count as a part of it."""
    instructions = _instructions(code)

    def operands(*opcodes: str) -> frozenset[str]:
        return frozenset(name for opcode, name in instructions if opcode in opcodes and name)

    def mentioned(listing: str) -> frozenset[str]:
        return frozenset(re.findall(r":(\w+)", listing))

    listing = _CONSTANT_GETATTR.sub("", "".join(f"{opcode}:{name} " for opcode, name in instructions))
    without_lengths = _LENGTH.sub(lambda call: call[0].rsplit(" ", 2)[0] + " ", listing)
    used = mentioned(_SHAPE.sub("", without_lengths))
    return Names(
        operands(*_ATTRIBUTE_LOADS, "LOAD_CONST"),
        operands(*_GLOBAL_LOADS),
        operands("IMPORT_NAME"),
        mentioned(listing) - used,
        used,
        not _REFLECTION.isdisjoint(used),
    )


def _instructions(code: CodeType) -> list[tuple[str, str]]:
    found = [
        (x.opname, x.argval if isinstance(x.argval, str) else "")
        for x in dis.get_instructions(code)
        if x.opname not in ("EXTENDED_ARG", "PUSH_NULL")
    ]
    inner = [x for constant in code.co_consts if type(constant) is CodeType for x in _instructions(constant)]
    return [(opcode, name if name.isidentifier() else "") for opcode, name in found] + inner
