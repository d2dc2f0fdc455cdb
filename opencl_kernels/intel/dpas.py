"""The DPAS instruction, as Khronos's text of cl_intel_subgroup_matrix_multiply_accumulate describes it.

It multiplies 8 rows by one column for each lane, 32 bytes along k. A lane has one column of b and of c, and
an equal share of each row of a. A kernel must use the device's smallest subgroup: 8 lanes on Alchemist, and
16 on later GPUs and on the Data Center GPU Max.
"""

import functools

from keras_gpubackend.skeletons.matrix_instruction import Layout, MatrixInstruction
from keras_gpubackend.target.profile import DeviceProfile

from .. import matrix_units
from ..matrix_units import Registers

ROWS = 8
TYPES = {"float16": ("f16", 16), "bfloat16": ("bf16", 16), "int8": ("i8", 32)}  # Each one's name, and k.


def _dpas(lanes: int, dtype: str) -> tuple[MatrixInstruction, Registers]:
    (kind, k), sums = TYPES[dtype], f"{matrix_units.sums_type(dtype)}8"
    name, rows = f"intel_sub_group_{kind}_{kind}_matrix_mad_k{k}", "int8" if lanes == 8 else "short8"
    share = k // lanes
    instruction = MatrixInstruction(
        name,
        dtype,
        lanes,
        a=Layout(ROWS * share, lambda lane, i: (i // share, lane * share + i % share)),
        b=Layout(k, lambda lane, i: (lane, i)),
        c=Layout(ROWS, lambda lane, i: (i, lane)),
        text=functools.partial(
            matrix_units.statement, f"{name}(as_{rows}({{a}}), as_int8({{b}}), {{c}})", dtype
        ),
        # Some versions of the compiler have the function but do not declare it.
        helpers=(f"{sums} __attribute__((overloadable)) {name}({rows} a, int8 b, {sums} c);",),
        attributes=f"__attribute__((intel_reqd_sub_group_size({lanes}))) ",
    )
    return instruction, Registers(
        a=(f"k / {share}", f"i * {share} + k % {share}"), b=("j", "k"), c=("j", "i")
    )


GENERATIONS = {f"xmx{lanes}": functools.partial(_dpas, lanes) for lanes in (8, 16)}


def instructions(profile: DeviceProfile) -> dict[str, MatrixInstruction]:
    """Return the device's matrix instruction for each dtype that it has one for."""
    return matrix_units.instructions(GENERATIONS[profile.matrix_unit], profile.emulates_matrix_unit)
