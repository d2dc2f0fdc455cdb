"""The target for NVIDIA GPUs."""

import dataclasses

from keras_gpubackend.skeletons import SHARED, cases
from keras_gpubackend.skeletons.attention import flash, fma_tiles
from keras_gpubackend.target import Target
from keras_gpubackend.target.policy import desktop_policy
from keras_gpubackend.target.profile import DeviceProfile

from . import attention_mma, gemm, ptx
from .dialect import DIALECT


def attention_tilings(profile: DeviceProfile, dtype: str) -> flash.Candidates:
    takes_mma = profile.compute_capability >= (8, 0) and "attention_mma" not in profile.disabled
    return [
        (attention_mma.TILINGS if takes_mma and dtype in ptx.HALVES else (), 160),
        (fma_tiles.TILINGS, 96),
    ]


SKELETONS = (
    SHARED
    | cases.gemm_skeleton(cases.MMA_GEMM, cases.TILED_GEMM)
    | cases.tested_by(
        cases.attention_cases("attention_mma", queries=200) | cases.ATTENTION,
        flash.skeletons(attention_tilings),
    )
)


def target(profile: DeviceProfile) -> Target:
    dialect = dataclasses.replace(DIALECT, subgroup=profile.subgroup)
    return Target(profile, desktop_policy(profile.unified_memory), dialect, SKELETONS, {"": gemm.SKELETON})
