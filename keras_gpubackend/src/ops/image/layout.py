"""Converts images to one layout and dtype, and converts results back."""

from collections.abc import Collection
from typing import Any

from keras.src.backend.common import standardize_data_format

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.convert import convert_to_tensor


class Images:
    """The input of an image op. `batch` views it with the axes (batch, height, width, channels)."""

    def __init__(self, images: Any, data_format: str | None) -> None:
        x = convert_to_tensor(images)
        if x.ndim not in (3, 4):
            raise ValueError(
                f"Invalid images rank: expected rank 3 for one image or 4 for a batch. Got shape {x.shape}."
            )
        self.dtype, self._is_single = x.dtype, x.ndim == 3
        self._channel_axis = 1 if standardize_data_format(data_format) == "channels_first" else 3
        self.batch = lax.moveaxis(lax.expand_dims(x, 0) if self._is_single else x, self._channel_axis, 3)

    def restore(self, y: Tensor) -> Tensor:
        """Give a batch the layout that the argument had. Axes after the channels stay where they are."""
        y = lax.moveaxis(y, 3, self._channel_axis)
        return lax.reshape(y, y.shape[1:]) if self._is_single else y


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"Invalid value for argument `{name}`: {value!r}. Use one of {list(choices)}.")


def positions(size: int, axis: int = 0, ndim: int = 1, dtype: str = "float32") -> Tensor:
    """Pixel positions are float32 or wider, whatever the images are: bfloat16 cannot count past 256."""
    return lax.cast(lax.iota(size, axis, ndim), dtypes.working_float(dtype))


def rounded(x: Tensor) -> Tensor:
    """Round to the nearest, with halves away from zero."""
    whole = lax.trunc(x)
    return whole + lax.trunc((x - whole) * 2)


def narrowed(x: Tensor, dtype: str) -> Tensor:
    return lax.cast(rounded(x) if dtype in dtypes.INTEGERS else x, dtype)
