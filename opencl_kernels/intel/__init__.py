"""For Intel's GPUs with XMX engines, under Intel's own driver: the desktop kernels, with DPAS."""

from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import matrix_units
from .dpas import GENERATIONS, instructions
from .gemm import TILINGS, Writer


def serves(profile: DeviceProfile) -> bool:
    return profile.family == "desktop" and profile.matrix_unit in GENERATIONS


def target(profile: DeviceProfile) -> Target:
    return matrix_units.target(profile, instructions(profile), TILINGS, Writer)
