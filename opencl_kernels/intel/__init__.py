"""For Intel's GPUs with XMX engines, under Intel's own driver: the desktop kernels, with DPAS."""

from keras_gpubackend.target import Target
from keras_gpubackend.target.profile import DeviceProfile

from .. import matrix_units
from .dpas import GENERATIONS, instructions
from .gemm import TILINGS, Writer

# A lane has whole rows of a fragment, so four or eight subgroups must share a row to hold its results.
ATTENTION = (
    matrix_units.AttentionTable([(64, 32, 2, 8), (64, 64, 2, 8), (32, 32, 1, 8), (32, 64, 1, 8)], 32),
    matrix_units.AttentionTable([(32, 64, 1, 8), (16, 64, 1, 8)], 60),
    matrix_units.AttentionTable([(32, 32, 1, 8), (16, 32, 1, 8)], 48),
)


def serves(profile: DeviceProfile) -> bool:
    return profile.family == "desktop" and profile.matrix_unit in GENERATIONS


def target(profile: DeviceProfile) -> Target:
    return matrix_units.target(profile, instructions(profile), TILINGS, ATTENTION, Writer)
