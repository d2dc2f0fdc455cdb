"""Layers that compute with signs. On this backend they pack 32 to a word; on others they use float ops."""

from collections.abc import Callable
from typing import Any

from keras.src import layers, ops
from keras.src.backend import backend
from keras.src.saving import register_keras_serializable

_PACKS = backend() == "gpubackend"
if _PACKS:
    from keras_gpubackend.src import binary

__all__ = ["BinaryConv2D", "BinaryDense"]


def _sign(x: Any) -> Any:
    """+1 from zero up, else -1. The gradient goes straight through where |x| <= 1, and stops elsewhere."""
    one = ops.ones((), x.dtype)
    passing = ops.where(ops.abs(x) <= 1, x, ops.zeros((), x.dtype))
    return ops.where(x >= 0, one, -one) + (passing - ops.stop_gradient(passing))


class _Clipped:
    """The constraint of a latent kernel: the user's own, and then [-1, 1]."""

    def __init__(self, first: Callable[[Any], Any] | None) -> None:
        self.first = first

    def __call__(self, kernel: Any) -> Any:
        return ops.clip(kernel if self.first is None else self.first(kernel), -1, 1)


class _Binary(layers.Layer):
    """A mixin that binarizes the Keras layer which follows it in the list of bases."""

    def __init__(self, *args: Any, binarize_input: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.binarize_input = binarize_input

    def build(self, input_shape: Any) -> None:
        if self.quantization_mode:
            raise ValueError(
                f"{type(self).__name__} computes with one bit for each weight, and cannot be quantized to "
                f"{self.quantization_mode}. Give it a float dtype policy."
            )
        super().build(input_shape)
        self._kernel.constraint = _Clipped(self.kernel_constraint)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "binarize_input": self.binarize_input}

    def _operands(self, inputs: Any, kernel: Any) -> tuple[Any, Any]:
        x, kernel = (ops.cast(operand, self.compute_dtype) for operand in (inputs, kernel))
        return _sign(x) if self.binarize_input else x, _sign(kernel)


@register_keras_serializable("keras_gpubackend")
class BinaryDense(_Binary, layers.Dense):
    """`activation(sign(inputs) @ sign(kernel) + bias)`, where sign(0) is +1.

    It has the arguments and weights of `keras.layers.Dense`. Training passes gradients straight through
    the signs of values in [-1, 1], and keeps the kernel in that range.

    Args:
        binarize_input: False leaves the inputs real, as a network's first layer needs.
    """

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        multiply = binary.matmul if _PACKS and self.binarize_input else ops.matmul
        y = multiply(*self._operands(inputs, self.kernel))
        if self.bias is not None:
            y = ops.add(y, self.bias)
        return y if self.activation is None else self.activation(y)


@register_keras_serializable("keras_gpubackend")
class BinaryConv2D(_Binary, layers.Conv2D):
    """`activation(conv(sign(inputs), sign(kernel)) + bias)`, where sign(0) is +1 and padding adds nothing.

    It has the arguments and weights of `keras.layers.Conv2D`, and trains as `BinaryDense` does.

    Args:
        binarize_input: False leaves the inputs real, as a network's first layer needs.
    """

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        x, kernel = self._operands(inputs, kernel)
        if not _PACKS:
            return super().convolution_op(x, kernel)
        convolve = binary.conv if self.binarize_input else binary.direct_conv
        return convolve(x, kernel, self.strides, self.padding, self.data_format, self.dilation_rate)
