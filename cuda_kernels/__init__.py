"""The target for NVIDIA GPUs."""

import dataclasses

from keras_gpubackend.skeletons import SHARED, cases
from keras_gpubackend.skeletons.attention import flash
from keras_gpubackend.target import Target
from keras_gpubackend.target.policy import desktop_policy
from keras_gpubackend.target.profile import DeviceProfile

from . import attention_mma, gemm
from .dialect import DIALECT

SKELETONS = (
    SHARED
    | cases.gemm_skeleton(cases.MMA_GEMM, cases.TILED_GEMM)
    | cases.tested_by(cases.MMA_ATTENTION, flash.skeletons(attention_mma.candidates))
)


def target(profile: DeviceProfile) -> Target:
    dialect = dataclasses.replace(DIALECT, subgroup=profile.subgroup)
    return Target(profile, desktop_policy(profile.unified_memory), dialect, SKELETONS, {"": gemm.SKELETON})
