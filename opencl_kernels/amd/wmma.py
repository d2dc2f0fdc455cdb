"""The 16 x 16 x 16 WMMA instructions of RDNA 3 and RDNA 4, in waves of 32 lanes.

The layouts are those of AMD's matrix instruction calculator: `InstCalcGfx11` and `InstCalcGfx12` in
https://github.com/ROCm/amd_matrix_instruction_calculator.
"""

import functools

from keras_gpubackend.skeletons.matrix_instruction import Layout, MatrixInstruction
from keras_gpubackend.target.profile import DeviceProfile

from .. import matrix_units
from ..matrix_units import Registers

WAVE = 32
# For each dtype, its name in the instruction, and the element of the built-in function's vectors.
TYPES = {"float16": ("f16", "half"), "bfloat16": ("bf16", "short"), "int8": ("iu8", "int")}


def _wmma(dtype: str, suffix: str, operand: Layout, sums: Layout) -> MatrixInstruction:
    (kind, element), is_integer = TYPES[dtype], dtype == "int8"
    name = f"__builtin_amdgcn_wmma_{'i32' if is_integer else 'f32'}_16x16x16_{kind}_w32{suffix}"
    cast = f"as_{element}{operand.elements // 4 if is_integer else operand.elements}"
    a, b = f"{cast}({{a}})", f"{cast}({{b}})"
    # The integer instruction's flags say that a and b are signed, and that the sums wrap around.
    call = f"{name}(true, {a}, true, {b}, {{c}}, false)" if is_integer else f"{name}({a}, {b}, {{c}})"
    text = functools.partial(matrix_units.statement, call, dtype)
    helpers = ("#pragma OPENCL EXTENSION cl_khr_fp16 : enable",) if dtype == "float16" else ()
    return MatrixInstruction(name, dtype, WAVE, operand, operand, sums, text, helpers)


def _rdna3(dtype: str) -> tuple[MatrixInstruction, Registers]:
    """Both halves of the wave hold all of a and b, one line in each lane. They take alternate rows of c."""
    operand = Layout(16, lambda lane, i: (lane % 16, i))
    sums = Layout(8, lambda lane, i: (lane // 16 + 2 * i, lane % 16))
    registers = Registers(
        a=("lane / 16 * 16 + i", "k"), b=("lane / 16 * 16 + j", "k"), c=("i % 2 * 16 + j", "i / 2")
    )
    return _wmma(dtype, "", operand, sums), registers


def _rdna4(dtype: str) -> tuple[MatrixInstruction, Registers]:
    """The halves of the wave take turns along k, 64 bits at a time. Each has eight adjacent rows of c."""
    run = 8 if dtype == "int8" else 4
    operand = Layout(8, lambda lane, i: (lane % 16, (lane // 16 + i // run * 2) * run + i % run))
    sums = Layout(8, lambda lane, i: (lane // 16 * 8 + i, lane % 16))
    half, element = f"k / {run} % 2 * 16", f"k / {2 * run} * {run} + k % {run}"
    registers = Registers(
        a=(f"{half} + i", element), b=(f"{half} + j", element), c=("i / 8 * 16 + j", "i % 8")
    )
    return _wmma(dtype, "_gfx12", operand, sums), registers


GENERATIONS = {"rdna3": _rdna3, "rdna4": _rdna4}


def instructions(profile: DeviceProfile) -> dict[str, MatrixInstruction]:
    """Return the device's matrix instruction for each dtype that it has one for."""
    describe = GENERATIONS.get(profile.matrix_unit)
    return matrix_units.instructions(describe, profile.emulates_matrix_unit) if describe else {}
