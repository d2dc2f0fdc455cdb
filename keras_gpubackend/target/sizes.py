"""The tensors that a device takes: how large, and of which types."""

import math

from keras_gpubackend.errors import TensorTooLarge, in_bytes
from keras_gpubackend.ir import Shape, dtypes, to_static
from keras_gpubackend.target.kernel import MAX_INDEX
from keras_gpubackend.target.profile import DeviceProfile


def check_size(profile: DeviceProfile, shape: Shape, dtype: str) -> None:
    """Refuse a tensor beyond the largest allocation, or beyond the kernels' int32 indices."""
    size = math.prod(shape := to_static(shape))
    if (nbytes := size * dtypes.NUMPY[dtype].itemsize) > profile.max_buffer_bytes:
        raise too_large(profile, f"A {dtype} tensor of shape {shape}", nbytes)
    if size > MAX_INDEX:
        raise TensorTooLarge(
            f"A tensor of shape {shape} has {size} elements, above the limit of {MAX_INDEX} that 32-bit "
            "indices set. Lower the batch size, or split the tensor.",
            MAX_INDEX * dtypes.NUMPY[dtype].itemsize,
        )


def check_dtype(profile: DeviceProfile, dtype: str, layer: str) -> None:
    if dtype in profile.missing_types:
        raise ValueError(
            f"{f'Layer {layer!r}' if layer else 'An op'} needs {dtype}, which {profile.title} does not have. "
            f"Give the layer or its data the dtype {dtypes.narrowed(dtype)}, narrow every 64-bit type with "
            'keras.config.set_x64_mode("off"), or choose another device with GPUBACKEND_DEVICE.'
        )


def too_large(profile: DeviceProfile, what: str, nbytes: int) -> TensorTooLarge:
    return TensorTooLarge(
        f"{what} needs {in_bytes(nbytes)} of memory, but the largest allocation on {profile.name} is limited "
        f"to {in_bytes(profile.max_buffer_bytes)}. Lower the batch size, or split the tensor.",
        nbytes,
    )
