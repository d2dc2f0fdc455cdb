"""What the OpenCL targets with matrix units share: calling their built-in functions, and emulating them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from keras_gpubackend.skeletons import cases
from keras_gpubackend.skeletons.attention import flash, mma_tiles
from keras_gpubackend.skeletons.gemm import mma, tiled
from keras_gpubackend.skeletons.matrix_instruction import Fragment, MatrixInstruction
from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

from . import desktop

HALF_OF_BITS = "INLINE float half_of_bits(ushort bits) { return vload_half(0, (half *)&bits); }"
# C for element {1} of the array at {0}.
ELEMENTS = {
    "float16": "half_of_bits(((__local const ushort *){0})[{1}])",
    "bfloat16": "as_float((uint)((__local const ushort *){0})[{1}] << 16)",
    "int8": "((__local const char *){0})[{1}]",
}


class Registers(NamedTuple):
    """Where the vendor says that a[i][k], b[k][j] and c[i][j] are, as C for (lane, element of that lane).

    That is the inverse of the instruction's `Layout`s, and is written separately. An emulation follows it, so
    a kernel that has a wrong layout gives wrong results.
    """

    a: tuple[str, str]
    b: tuple[str, str]
    c: tuple[str, str]


class AttentionTable(NamedTuple):
    """Tilings for attention, the largest first. A later table serves heads that are too wide for these."""

    sizes: Sequence[tuple[int, int, int, int]]  # Each is (block_m, block_n, thread_m, thread_n).
    registers: int  # The most that a work-item may spend on its parts of matrices.
    prefetches: bool = False


def sums_type(dtype: str) -> str:
    return "int" if dtype == "int8" else "float"


def statement(call: str, dtype: str, c: Fragment, a: Fragment, b: Fragment) -> str:
    """Return C that assigns the result of `call` to `c`. That takes the vectors {a}, {b} and {c}."""

    def vector(element: str, lanes: Fragment) -> str:
        return f"({element}{len(lanes)})({', '.join(map(str, lanes))})" if len(lanes) > 1 else str(lanes[0])

    sums = sums_type(dtype)
    result = call.format(a=vector("uint", a), b=vector("uint", b), c=vector(sums, c))
    return f"{{ {sums}{len(c)} d = {result}; {' '.join(f'{x} = d.s{i};' for i, x in enumerate(c))} }}"


@functools.cache
def instructions(
    describe: Callable[[str], tuple[MatrixInstruction, Registers]], emulates: bool
) -> dict[str, MatrixInstruction]:
    """Return the instruction that `describe` gives for each dtype, or else its emulation."""
    return {dtype: emulated(*describe(dtype)) if emulates else describe(dtype)[0] for dtype in ELEMENTS}


def emulated(instruction: MatrixInstruction, registers: Registers) -> MatrixInstruction:
    """Return `instruction` as a function in plain OpenCL C, for a CPU that imitates the device."""
    (m, n, k), dtype, count = instruction.shape, instruction.dtype, instruction.c.elements
    name, sums = f"emulate_{instruction.name.strip('_')}", sums_type(dtype)
    a, b = (
        ELEMENTS[dtype].format(pointer, f"({lane}) * {layout.elements} + {element}")
        for pointer, (lane, element), layout in zip("ab", registers, (instruction.a, instruction.b))
    )
    definition = f"""__attribute__((noinline))
{sums}{count} {name}(int lane, __local const uint *a, __local const uint *b, {sums}{count} c) {{
  {sums} d[{count}];
  vstore{count}(c, 0, d);
  for (int j = 0; j < {n}; j++)
    for (int i = 0; i < {m}; i++)
      if (lane == {registers.c[0]})
        for (int k = 0; k < {k}; k++)
          d[{registers.c[1]}] += {a} * {b};
  return vload{count}(0, d);
}}"""
    call = f"{name}(get_local_id(0) % {instruction.lanes}, {{a}}, {{b}}, {{c}})"
    return dataclasses.replace(
        instruction,
        text=lambda c, a, b: statement(call, dtype, c, a, b),
        helpers=(HALF_OF_BITS, definition),
        attributes="",
        is_emulated=True,
    )


def target(
    profile: DeviceProfile,
    instructions: Mapping[str, MatrixInstruction],
    table: Sequence[mma.Tiling],
    attention: Sequence[AttentionTable],
    writer: type[mma.Writer] = mma.Writer,
) -> Target:
    """Return the desktop target, with these `instructions` in the GEMMs of `table` and in `attention`."""

    def tilings(profile: DeviceProfile, format: str) -> list[tiled.Tiling]:
        return [*mma.tilings(table, instructions, profile, format), *desktop.TILINGS]

    def candidates(target: Target, dtype: str) -> flash.Candidates:
        found: flash.Candidates = []
        if fields := mma_tiles.adapted(target, instructions, dtype):
            for sizes, registers, prefetches in attention:
                found.append(
                    ([mma_tiles.Tiling(*x, **fields, prefetches=prefetches) for x in sizes], registers)
                )
        return [*found, desktop.ATTENTION_TILINGS]

    base, fused = desktop.target(profile), cases.tested_by(cases.MMA_ATTENTION, flash.skeletons(candidates))
    contract = cases.gemm_skeleton(cases.MMA_GEMM, cases.TILED_GEMM)
    return dataclasses.replace(
        base, skeletons={**base.skeletons, **contract, **fused}, gemms={"": mma.skeleton(tilings, writer)}
    )
