"""For mobile GPUs: vectors of four, tiles in registers, and no local memory."""

import dataclasses

from keras_gpubackend.ir.primitives.lowered import BYTES, SHORT_SUMS
from keras_gpubackend.skeletons import SHARED, cases
from keras_gpubackend.target import Policy, Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import dialect
from . import depthwise, gemm

SKELETONS = SHARED | cases.REGISTER_GEMM | cases.tested_by(cases.depthwise_cases((3, 3)), depthwise.SKELETONS)


def target(profile: DeviceProfile) -> Target:
    conversions = dialect.HALF_CONVERSIONS if profile.half_arithmetic else {}
    formats = {"": True, SHORT_SUMS: profile.half_arithmetic, BYTES: profile.integer_dot}
    gemms = {format: gemm.SKELETON for format, is_native in formats.items() if is_native}
    spelling = dataclasses.replace(dialect.DIALECT, instructions=conversions)
    return Target(profile, Policy(), spelling, SKELETONS, gemms)
