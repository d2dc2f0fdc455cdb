"""For Arm's Mali GPUs: the mobile kernels, kept within 64 registers."""

import dataclasses
import functools

from keras_gpubackend.codegen.group import Group
from keras_gpubackend.ir import Graph
from keras_gpubackend.ir.dim import divides
from keras_gpubackend.target import Policy, Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import logarithms, mobile

SPILLS_FROM = 600  # The number of a kernel's buffers times that of its operations.
QUOTIENT_COST = 32  # On Midgard, correcting a quotient takes as many registers as this many operations.
# Mesa's compiler for Midgard has no instruction that turns a condition into a byte.
STORED_BOOL = "as_uint{width}({value} ? (float{width})(1.0f) : (float{width})(0.0f)) >> 29"


def serves(profile: DeviceProfile) -> bool:
    return bool(profile.generation)


def target(profile: DeviceProfile) -> Target:
    base, is_midgard = mobile.target(profile), profile.generation == "midgard"
    policy = Policy(
        lanes_without_spills=functools.partial(_lanes_without_spills, is_midgard),
        hides_row_length=True,  # Otherwise Mesa unrolls the loops, and keeps the whole row in registers.
        # Midgard keeps a kernel's arguments in registers.
        gemm_buffers=7 if is_midgard else 0,
        argument_words=64 if is_midgard else 0,
        dequantizing_rows=1 if is_midgard else 2,
    )
    dialect = dataclasses.replace(
        base.dialect,
        ops=logarithms.OPS,
        fast_fma=not is_midgard,
        stored_bool=STORED_BOOL if is_midgard else "",
        always_declares_group=True,  # Otherwise the compiler reserves registers for larger groups.
    )
    return dataclasses.replace(base, policy=policy, dialect=dialect)


def _lanes_without_spills(is_midgard: bool, group: Group, width: int) -> int:
    """Give a long expression over many buffers narrower vectors."""
    anchor, cost = group.anchor, group.cost
    if is_midgard and (not anchor or anchor.primitive.reduces):
        quotients = sum(node.op == "div" for node in Graph(group.inputs, group.outputs).nodes)
        cost += QUOTIENT_COST * quotients * (2 if anchor else 1)  # A reduction's loop has fewer to spare.
        row = (anchor.inputs[0] if anchor else group.members[0]).shape[-1:]
        if not group.flat and not all(divides(4, n) for n in row):
            cost *= 2  # A row that ends within a vector needs a second copy of the expression.
    if (len(group.inputs) + len(group.outputs)) * cost < SPILLS_FROM:
        return width
    return 1 if anchor else min(width, 2)
