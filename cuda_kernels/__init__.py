"""The target for NVIDIA cards."""

import dataclasses

from keras_gpubackend.codegen.target import Target
from keras_gpubackend.runtime.profile import DeviceProfile
from keras_gpubackend.skeletons import SHARED, attention, attention_tiles

from . import attention_mma, product
from .dialect import DIALECT


def attention_tilings(profile: DeviceProfile, dtype: str) -> attention.Candidates:
    has_mma = profile.tensor_cores and dtype in attention_mma.DTYPES
    return [(attention_mma.TILINGS if has_mma else (), 160), (attention_tiles.TILINGS, 96)]


SKELETONS = SHARED | attention.skeletons(attention_tilings)


def target(profile: DeviceProfile) -> Target:
    dialect = dataclasses.replace(DIALECT, subgroup=profile.subgroup)
    return Target(profile, dialect, SKELETONS, {"": product.SKELETON})
