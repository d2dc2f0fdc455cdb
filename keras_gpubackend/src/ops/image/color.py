"""Colour spaces."""

from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import dtypes
from keras_gpubackend.src.ops.image.layout import Images
from keras_gpubackend.src.ops.nn.common import clip


def rgb_to_grayscale(images: Any, data_format: str | None = None) -> Tensor:
    given = Images(images, data_format)
    channels = given.batch.shape[-1]
    if channels not in (1, 3):
        raise ValueError(f"Invalid channel size: expected 3 (RGB) or 1 (Grayscale). Got {channels}.")
    if channels == 1:
        return given.restore(given.batch)
    red, green, blue = _planes(given)
    return _merged(given, red * 0.2989 + green * 0.587 + blue * 0.114)


def rgb_to_hsv(images: Any, data_format: str | None = None) -> Tensor:
    given = _three_float_channels(images, data_format)
    tiny = float(dtypes.finfo(given.dtype).eps)
    red, green, blue = (lax.select(lax.lt(lax.abs(x), tiny), 0, x) for x in _planes(given))
    value = lax.maximum(lax.maximum(red, green), blue)
    chroma = value - lax.minimum(lax.minimum(red, green), blue)
    is_red, is_green = lax.eq(value, red), lax.eq(value, green)
    # The strongest colour picks a third of the circle, and the other two give the offset within it.
    offset = lax.select(is_red, green - blue, lax.select(is_green, blue - red, red - green))
    sixths = _ratio(offset, chroma)
    sixths = lax.select(is_red, sixths, lax.select(is_green, sixths + 2, sixths + 4))
    hue = lax.select(lax.lt(sixths, 0), sixths + 6, sixths) / 6
    return _merged(given, hue, _ratio(chroma, value), value)


def hsv_to_rgb(images: Any, data_format: str | None = None) -> Tensor:
    given = _three_float_channels(images, data_format)
    hue, saturation, value = _planes(given)
    sixths = (hue - lax.floor(hue)) * 6
    ramps = lax.abs(sixths - 3) - 1, 2 - lax.abs(sixths - 2), 2 - lax.abs(sixths - 4)
    return _merged(given, *(value * (1 - saturation + saturation * clip(ramp, 0, 1)) for ramp in ramps))


def _three_float_channels(images: Any, data_format: str | None) -> Images:
    given = Images(images, data_format)
    if given.dtype not in dtypes.FLOATS:
        raise ValueError(f"Invalid images dtype: expected float dtype. Cast the {given.dtype} images first.")
    if (channels := given.batch.shape[-1]) != 3:
        raise ValueError(f"Input images must have 3 channels, but received images with {channels} channels.")
    return given


def _planes(given: Images) -> list[Tensor]:
    return [lax.at_least_float32(lax.slice_axis(given.batch, -1, channel, 1)) for channel in range(3)]


def _merged(given: Images, *planes: Tensor) -> Tensor:
    return given.restore(lax.cast(lax.concatenate(planes, -1), given.dtype))


def _ratio(x: Tensor, divisor: Tensor) -> Tensor:
    """Zero, with a finite gradient, where the divisor is not positive."""
    positive = lax.gt(divisor, 0)
    return lax.select(positive, x / lax.select(positive, divisor, 1), 0)
