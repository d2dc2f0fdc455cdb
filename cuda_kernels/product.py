"""The matrix product for NVIDIA cards: which of its kernels a product gets, and with which tiles."""

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.target import Geometry, Product, ProductSkeleton, Schedule
from keras_gpubackend.runtime.profile import DeviceProfile
from keras_gpubackend.skeletons import desktop_product, desktop_schedule

from . import tensor_product

# With at most 128 threads, two blocks fit a multiprocessor whatever their registers, and one fits the limit
# of a small Tegra. 256 threads with 8 x 8 sums take 147 registers each, and spill if held to 128.
TILINGS = (
    desktop_product.Tiling(height=128, span=128, depth=8, rows=8, columns=16),
    desktop_product.Tiling(height=128, span=64, depth=8, rows=8, columns=8),
    desktop_product.Tiling(height=128, span=32, depth=8, rows=8, columns=4),
    *desktop_schedule.SMALL_TILINGS,
    *desktop_schedule.SLICED_TILINGS,
)


def schedule(profile: DeviceProfile, product: Product, **choices: int) -> Schedule:
    is_allowed = product.dtype != "float32" or product.math == "fast"  # TF32 keeps 10 bits of 23.
    has_mma = profile.tensor_cores and product.dtype in tensor_product.PTX_TYPES and is_allowed
    tilings = tensor_product.tilings(profile, product.dtype) if has_mma else TILINGS
    return desktop_schedule.choose(tilings, profile, product, **choices)


def emit(body: Body, group: Group) -> Geometry:
    assert group.anchor
    has_mma = isinstance(group.anchor.params["tiling"], tensor_product.Tiling)
    return (tensor_product if has_mma else desktop_product).Writer(body, group).write()


SKELETON = ProductSkeleton(schedule, emit, desktop_schedule.CHOICES, is_tiled=True)
