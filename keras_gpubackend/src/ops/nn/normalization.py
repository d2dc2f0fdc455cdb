"""Moments and normalisation. Each backward pass is two sums over the same data and one elementwise pass."""

from typing import Any

from keras.src.backend import config

from keras_gpubackend.composites import norms
from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape, dtypes
from keras_gpubackend.src.convert import convert_to_tensor, floating, promote
from keras_gpubackend.src.ops.nn.common import Axes, axes_of, clip, wide
from keras_gpubackend.transforms.gradient import with_rule
from keras_gpubackend.transforms.rules import Gradients

_FLOAT16_MAX = 65504.0


def moments(x: Any, axes: Axes, keepdims: bool = False, synchronized: bool = False) -> tuple[Tensor, Tensor]:
    """Under a distribution every sum over the batch is global, whatever `synchronized` says."""
    x = floating(x)
    axes = axes_of(axes, x.ndim)

    def finish(moment: Tensor) -> Tensor:
        if x.dtype == "float16":
            moment = clip(moment, -_FLOAT16_MAX, _FLOAT16_MAX)
        if not keepdims:
            moment = lax.reshape(moment, [n for axis, n in enumerate(x.shape) if axis not in axes])
        return lax.cast(moment, x.dtype)

    mean, variance = norms.moments(wide(x), axes)
    return finish(mean), finish(variance)


def _along(parameter: Any, x: Tensor, axes: Shape) -> Tensor:
    """Shape a parameter that has one value for each position along `axes`, to broadcast against `x`."""
    parameter = convert_to_tensor(parameter, dtypes.working_float(x.dtype))
    if parameter.ndim == x.ndim or parameter.size != norms.count(x, axes):
        return parameter
    return lax.reshape(parameter, [n if axis in axes else 1 for axis, n in enumerate(x.shape)])


def batch_normalization(
    x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None, epsilon: float = 1e-3
) -> Tensor:
    x, mean, variance, offset, scale = promote(
        x, mean, variance, 0 if offset is None else offset, 1 if scale is None else scale, also=float
    )
    channel = lax.axis_of(axis, x.ndim)
    shape = lax.replaced((1,) * x.ndim, channel, -1)
    mean, variance, offset, scale = (lax.reshape(wide(p), shape) for p in (mean, variance, offset, scale))
    factor = lax.rsqrt(variance + epsilon) * scale
    # One multiply-add by values that depend on the channel alone, so that it folds into the layer before.
    y = wide(x) * factor + (offset - mean * factor)
    return lax.cast(with_rule(y, [wide(x), mean, factor, offset], _batch_normalization_rule), x.dtype)


def _batch_normalization_rule(
    cotangent: Tensor, y: Tensor, x: Tensor, mean: Tensor, factor: Tensor, offset: Tensor
) -> Gradients:
    total = lax.sum_to(cotangent, factor.shape)
    return [
        lax.sum_to(cotangent * factor, x.shape),
        lax.sum_to(-total * factor, mean.shape),
        lax.sum_to(cotangent * (x - mean), factor.shape),  # Centering first avoids cancellation.
        lax.sum_to(total, offset.shape),
    ]


def layer_normalization(
    x: Any, gamma: Any = None, beta: Any = None, axis: Axes = -1, epsilon: float | None = None
) -> Tensor:
    x = floating(x)
    axes = axes_of(axis, x.ndim)
    y = norms.layer_norm(wide(x), axes, config.epsilon() if epsilon is None else float(epsilon))
    if gamma is not None:
        y = y * _along(gamma, x, axes)
    if beta is not None:
        y = y + _along(beta, x, axes)
    return lax.cast(y, x.dtype)


def rms_normalization(x: Any, scale: Any = None, axis: Axes = -1, epsilon: float | None = None) -> Tensor:
    x = floating(x)
    values = wide(x) if x.ndim else lax.reshape(wide(x), (1,))
    axes = axes_of(axis, values.ndim)
    y = norms.rms_norm(values, axes, config.epsilon() if epsilon is None else float(epsilon))
    return lax.cast(y if scale is None else y * convert_to_tensor(scale, y.dtype), x.dtype)
