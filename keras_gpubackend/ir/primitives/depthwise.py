"""Lowered 2-D depthwise convolutions, for the targets that have skeletons for them.

Like `contract`, they accumulate in float32, and the first axis of a result indexes the partial sums.
"""

import numpy as np

from keras_gpubackend.ir.dim import Shape, ceil_div, to_static
from keras_gpubackend.ir.dtypes import widened
from keras_gpubackend.ir.primitives.base import Type, Typed, linked
from keras_gpubackend.ir.primitives.lowered import as_splits, lowered_contraction
from keras_gpubackend.ir.primitives.views import windows_of


def _depthwise(
    x: np.ndarray, kernel: np.ndarray, *, sizes: Shape, starts: Shape, spacings: Shape, **geometry: Shape
) -> np.ndarray:
    x, window = widened(x), kernel.shape[:2]
    for axis, (size, start, spacing) in enumerate(zip(to_static(sizes), to_static(starts), spacings)):
        reach = (size - 1) * geometry["strides"][axis] + (window[axis] - 1) * geometry["dilations"][axis] + 1
        place, between = np.divmod(np.arange(reach) - start, spacing)
        count = x.shape[1 + axis]
        with_zeros = np.pad(x, [(0, int(each == 1 + axis)) for each in range(4)])
        x = with_zeros.take(np.where((between == 0) & (place >= 0) & (place < count), place, count), 1 + axis)
    return np.einsum("nhwijc,ijc->nhwc", windows_of(x, window=window, **geometry), widened(kernel))[None]


@lowered_contraction(reference=_depthwise, links=linked((0, None, 1), (3, 2, 4)))
def depthwise(
    x: Typed, kernel: Typed, *, sizes: Shape, starts: Shape, spacings: Shape, strides: Shape, dilations: Shape
) -> Type:
    """Convolves (n, h, w, c) with (kh, kw, c), giving (1, n, *sizes, c).

    x is first padded and dilated with zeros, so that x[i] is at `starts` + i * `spacings`. An axis with a
    spacing above 1 has no stride or kernel dilation.
    """
    return Type((1, x.shape[0], *sizes, x.shape[3]), "float32")


def _depthwise_gradient(x: np.ndarray, cotangent: np.ndarray, *, chunk: int, **geometry: Shape) -> np.ndarray:
    total = np.einsum("nhwijc,nhwc->ijc", windows_of(widened(x), **geometry), widened(cotangent))
    return as_splits(total, ceil_div(cotangent.shape[0] * cotangent.shape[1], chunk))


@lowered_contraction(reference=_depthwise_gradient, links=linked((3, 3, 3)))
def depthwise_gradient(
    x: Typed, cotangent: Typed, *, window: Shape, strides: Shape, dilations: Shape, chunk: int
) -> Type:
    """The kernel's gradient, (splits, *window, c), from a padded x. Each split sums `chunk` output rows."""
    return Type((ceil_div(cotangent.shape[0] * cotangent.shape[1], chunk), *window, x.shape[3]), "float32")
