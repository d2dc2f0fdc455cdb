"""Convolutions of any rank, all through the primitive `conv` and its adjoint."""

from typing import Any

from keras.src.backend.common import backend_utils
from keras.src.backend.config import standardize_data_format

from keras_gpubackend.core import Tensor, bind, lax
from keras_gpubackend.ir import to_static
from keras_gpubackend.src.convert import convert_to_tensor
from keras_gpubackend.src.ops.nn import windows
from keras_gpubackend.src.ops.nn.windows import Sizes


def _operands(op: str, inputs: Any, kernel: Any, data_format: str | None) -> tuple[Tensor, Tensor]:
    """Return the inputs with channels last and in the kernel's dtype, and the kernel."""
    x, kernel = convert_to_tensor(inputs), convert_to_tensor(kernel)
    if x.ndim != kernel.ndim:
        raise ValueError(
            f"[{op}] The inputs and the kernel need the same rank, got shapes {x.shape} and {kernel.shape}."
        )
    return windows.to_channels_last(op, lax.cast(x, kernel.dtype), data_format), kernel


def prepared(
    inputs: Any, kernel: Any, strides: Sizes, padding: str, data_format: str | None, dilation_rate: Sizes
) -> tuple[Tensor, dict[str, Any]]:
    """Check the arguments of `conv`. Return the inputs with channels last, and the primitive's parameters."""
    x, kernel = _operands("conv", inputs, kernel, data_format)
    if not kernel.shape[-2] or x.shape[-1] % kernel.shape[-2]:
        raise ValueError(
            "[conv] The number of input channels must be evenly divisible by the kernel's, "
            f"got {x.shape[-1]} and {kernel.shape[-2]}. Check `data_format`."
        )
    return x, windows.geometry("conv", x, kernel.shape[:-2], strides, padding, dilation_rate)


def conv(
    inputs: Any,
    kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    kernel = convert_to_tensor(kernel)
    x, geometry = prepared(inputs, kernel, strides, padding, data_format, dilation_rate)
    return windows.from_channels_last(lax.cast(bind("conv", x, kernel, **geometry), x.dtype), data_format)


def depthwise_conv(
    inputs: Any,
    kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    inputs, kernel = convert_to_tensor(inputs), convert_to_tensor(kernel)
    backend_utils.check_conv_input_channels(inputs, kernel, standardize_data_format(data_format))
    *window, channels, multiplier = kernel.shape
    grouped = lax.reshape(kernel, (*window, 1, channels * multiplier))
    return conv(inputs, grouped, strides, padding, data_format, dilation_rate)


def separable_conv(
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    filtered = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(filtered, pointwise_kernel, data_format=data_format)


def conv_transpose(
    inputs: Any,
    kernel: Any,
    strides: Sizes = 1,
    padding: str = "valid",
    output_padding: Sizes | None = None,
    data_format: str | None = None,
    dilation_rate: Sizes = 1,
) -> Tensor:
    x, kernel = _operands("conv_transpose", inputs, kernel, data_format)
    backend_utils.check_conv_transpose_input_channels(x, kernel, "channels_last")
    strides = windows.per_axis("strides", strides, x.ndim - 2)
    dilations = windows.per_axis("dilation_rate", dilation_rate, x.ndim - 2)
    # Keras computes the margins of zeros around the input after it is dilated by the strides. This op is the
    # adjoint of a convolution whose padding is `span - 1 - margin`.
    margins = backend_utils.compute_conv_transpose_padding_args_for_jax(
        x.shape, to_static(kernel.shape), strides, padding, output_padding, dilations
    )
    spans = windows.spans(kernel.shape[:-2], dilations)
    sizes, widths, beyond = [], [], []
    for n, span, stride, (before, after) in zip(x.shape[1:-1], spans, strides, margins):
        extra = max(after - (span - 1) - (stride - 1), 0)  # That convolution ignores less than one stride.
        sizes.append(n * stride + (before + after - extra - stride - span + 2))
        widths.append((span - 1 - before, max(span - 1 - after, 0)))
        beyond.append((0, extra))
    shape = (x.shape[0], *sizes, kernel.shape[-2])
    geometry = {"strides": strides, "padding": tuple(widths), "dilations": dilations}
    y = bind("conv_input_gradient", x, kernel, shape=shape, **geometry)
    return windows.from_channels_last(windows.padded(lax.cast(y, x.dtype), tuple(beyond)), data_format)
