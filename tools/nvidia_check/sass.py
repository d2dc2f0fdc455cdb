"""Compiling a kernel with NVRTC, and parsing its SASS."""

import functools
import importlib.metadata
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from keras_gpubackend.runtime.cuda.nvrtc import Nvrtc

INSTRUCTION_BYTES = 16
# The address, the text, and the upper half of the encoding, which holds the scheduler's control bits.
LINE = re.compile(r"/\*[0-9a-f]{4,5}\*/\s+(.*?)\s*;\s*/\* 0x\w+ \*/\s*/\* (0x\w+) \*/")
WITHOUT_RESULT = ("ST", "LDGSTS", "BRA", "BAR", "RED", "WARPSYNC", "RET", "CALL", "BSSY", "BSYNC", "DEPBAR")

is_predicate = re.compile(r"!?U?P[T0-6]$").match


class Instruction(NamedTuple):
    guard: str  # The predicate under which it runs, or "".
    op: str
    modifiers: list[str]
    operands: list[str]
    results: list[str]  # The registers and predicates that it writes.
    stall: int  # The cycles until the next instruction may issue.
    # A variable-latency instruction signals one of six scoreboards when it has written its result, and
    # another when it has read its operands. A number above 5 stands for none.
    write_scoreboard: int
    read_scoreboard: int
    wait_mask: int  # The scoreboards that it waits for.

    @property
    def target(self) -> int:
        """The position of the instruction to which this one branches."""
        return int(self.operands[-1], 16) // INSTRUCTION_BYTES

    @property
    def matrices(self) -> int:
        """The number of 8 x 8 matrices that an LDSM loads."""
        return next((int(x) for x in self.modifiers if x in ("2", "4")), 1)


class Listing(NamedTuple):
    code: list[Instruction]
    registers: int
    spilled_bytes: int


def compiled(source: Path, architecture: str) -> Path:
    """Return the file that lists `source`. It is reused, since a kernel's name is a hash of its text."""
    path, cubin = (source.with_suffix(f".{architecture}.{suffix}") for suffix in ("sass", "cubin"))
    if not path.exists():
        image, log = _nvrtc().compile(source.read_text(), architecture, "--ptxas-options=-v")
        cubin.write_bytes(image)
        command = _installed("nvidia-cuda-cuobjdump", "cuobjdump"), "-sass", cubin
        tools = {"PATH": str(_installed("nvidia-cuda-nvdisasm", "nvdisasm").parent)}
        path.write_text(log + subprocess.check_output(command, env=tools, text=True))
    return path


def parse(text: str) -> Listing:
    """Parse ptxas's report, followed by cuobjdump's listing."""
    [registers] = re.findall(r"Used (\d+) registers", text)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill", text)))
    return Listing([_instruction(*line) for line in LINE.findall(text)], int(registers), spilled)


def _instruction(text: str, encoding: str) -> Instruction:
    guard, text = text[1:].split(None, 1) if text[0] == "@" else ("", text)
    head, _, rest = text.replace(".reuse", "").partition(" ")
    (op, *modifiers), operands = head.split("."), [x.strip() for x in rest.split(",") if x.strip()]
    control = int(encoding, 16) >> 41
    fields = control & 15, control >> 5 & 7, control >> 8 & 7, control >> 11 & 63
    instruction = Instruction(guard, op, modifiers, operands, [], *fields)
    return (
        instruction if op.startswith(WITHOUT_RESULT) else instruction._replace(results=_results(instruction))
    )


def _results(instruction: Instruction) -> list[str]:
    op, modifiers, results = instruction.op, set(instruction.modifiers), []
    if op == "LDSM":
        width = instruction.matrices
    elif "128" in modifiers or op in ("HMMA", "IMMA"):
        width = 4
    else:
        width = 2 if modifiers & {"64", "WIDE"} or op == "CS2R" else 1
    for operand in instruction.operands[:2]:
        if not is_predicate(operand):
            register = re.fullmatch(r"(U?R)(\d+)", operand)
            if register and (not results or op in ("SHFL", "LOP3")):  # These two list a predicate first.
                results += [f"{register[1]}{int(register[2]) + i}" for i in range(width)]
            break
        results.append(operand)
    return [name for name in results if name[-1] != "T"]


@functools.cache
def _nvrtc() -> Nvrtc:
    return Nvrtc(_installed("nvidia-cuda-nvrtc", "libnvrtc.so.*"))


def _installed(wheel: str, pattern: str) -> Path:
    try:
        files = importlib.metadata.files(wheel) or ()
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(f"{wheel} is not installed. `make nvidia-check` installs it.") from None
    return next(Path(file.locate()) for file in files if file.match(pattern))
