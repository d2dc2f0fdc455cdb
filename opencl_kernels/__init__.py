"""OpenCL C 1.1: the dialect, and the matrix product for each class of device."""

from keras_gpubackend.codegen.target import Dialect, Target
from keras_gpubackend.runtime.profile import DeviceProfile
from opencl_kernels import cpu_product

DIALECT = Dialect(
    preamble="",
    kernel="__kernel void",
    function="",
    global_memory="__global ",
    local_memory="__local",
    restrict="restrict",
    global_id="(int)get_global_id(0)",
    local_id="(int)get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
)


def target(profile: DeviceProfile) -> Target:
    return Target(profile, DIALECT, cpu_product.SKELETON)
