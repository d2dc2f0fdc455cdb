"""The geometry of sliding windows. Primitives take channels last; the other format is a transposed view."""

from collections.abc import Sequence
from typing import Any

from keras.src.backend.config import standardize_data_format

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import Shape, to_static
from keras_gpubackend.ir.open_sizes import is_open, maximum
from keras_gpubackend.ir.primitives import Padding

Sizes = int | Sequence[int]


def to_channels_last(op: str, x: Tensor, data_format: str | None) -> Tensor:
    if x.ndim < 3:
        raise ValueError(f"[{op}] Needs a batch axis, spatial axes and a channel axis, got shape {x.shape}.")
    return x if standardize_data_format(data_format) == "channels_last" else lax.moveaxis(x, 1, -1)


def from_channels_last(x: Tensor, data_format: str | None) -> Tensor:
    return x if standardize_data_format(data_format) == "channels_last" else lax.moveaxis(x, -1, 1)


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> Shape:
    """Return one int for each of `rank` spatial axes."""
    values = (
        tuple(map(int, value))
        if getattr(value, "ndim", isinstance(value, Sequence))
        else (int(value),) * rank
    )
    if len(values) != rank or min(values) < least:
        raise ValueError(f"`{name}` must be an int of {least} or more, or {rank} of them; got {value}.")
    return values


def spans(window: Shape, dilations: Shape) -> Shape:
    """Return how far a dilated window reaches along each axis."""
    return tuple((k - 1) * d + 1 for k, d in zip(to_static(window), dilations))


def padding_of(padding: str, sizes: Shape, window: Shape, strides: Shape) -> Padding:
    """Return (before, after) for each axis. "same" gives ceil(size / stride) windows."""
    if str(padding).lower() not in ("same", "valid"):
        raise ValueError(f"Invalid padding {padding!r}: it must be 'same' or 'valid'.")
    if padding.lower() == "valid":
        return ((0, 0),) * len(sizes)
    # Padding is a constant in the kernels, so a dynamic size matters only through its remainder.
    sizes = tuple(n if is_open(n) and k > 1 else int(n) for n, k in zip(sizes, window))
    totals = [maximum(k - 1 - (n - 1) % s, 0) for n, k, s in zip(sizes, window, strides)]
    return tuple((total // 2, total - total // 2) for total in totals)


def geometry(
    op: str, x: Tensor, window: Shape, strides: Sizes, padding: str, dilation_rate: Sizes
) -> dict[str, Any]:
    """Check a convolution's arguments, and return its strides, padding and dilations for each axis."""
    strides = per_axis("strides", strides, len(window))
    dilations = per_axis("dilation_rate", dilation_rate, len(window))
    reach = spans(window, dilations)
    widths = padding_of(padding, x.shape[1:-1], reach, strides)
    if x.size and any(n + sum(width) < span for n, width, span in zip(x.shape[1:-1], widths, reach)):
        raise ValueError(
            f"[{op}] The convolution operation resulted in an empty output: a kernel that spans {reach} "
            f"does not fit in {x.shape[1:-1]}. Use larger inputs, a smaller kernel or padding='same'."
        )
    return {"strides": strides, "padding": widths, "dilations": dilations}


def padded(x: Tensor, padding: Padding, fill: float = 0) -> Tensor:
    """Pad the spatial axes."""
    return lax.pad(x, ((0, 0), *padding, (0, 0)), fill) if any(map(any, padding)) or is_open(padding) else x


def unfold(
    x: Tensor, window: Shape, strides: Shape, dilations: Shape = (), padding: Padding = (), fill: float = 0
) -> Tensor:
    """Return a view of the windows, with the axes (batch, *positions, *window, channels)."""
    dilations = dilations or (1,) * len(window)
    return bind("unfold", padded(x, padding, fill), window=window, strides=strides, dilations=dilations)
