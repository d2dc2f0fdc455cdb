"""For mobile GPUs: vectors of four, tiles in registers, and no local memory."""

import dataclasses
import functools

from keras_gpubackend.ir.primitives.lowered import BYTES, SHORT_SUMS
from keras_gpubackend.skeletons import SHARED, cases
from keras_gpubackend.target import Case, Policy, Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import dialect
from . import attention, depthwise, gemm

# There are more queries than keys, so that the causal loop reaches the narrow tiles at its end.
ATTENTION_CASES = {"attention": Case(functools.partial(cases.attention, queries=73), "attention")}
SKELETONS = (
    SHARED
    | cases.REGISTER_GEMM
    | cases.tested_by(cases.depthwise_cases((3, 3)), depthwise.SKELETONS)
    | cases.tested_by(ATTENTION_CASES, attention.SKELETONS)
)


def target(profile: DeviceProfile) -> Target:
    conversions = dialect.HALF_CONVERSIONS if profile.half_arithmetic else {}
    formats = {"": True, SHORT_SUMS: profile.half_arithmetic, BYTES: profile.integer_dot}
    gemms = {format: gemm.SKELETON for format, is_native in formats.items() if is_native}
    spelling = dataclasses.replace(
        dialect.DIALECT, instructions=conversions, byte_dot=dialect.BYTE_DOT * profile.integer_dot
    )
    return Target(profile, Policy(), spelling, SKELETONS, gemms)
