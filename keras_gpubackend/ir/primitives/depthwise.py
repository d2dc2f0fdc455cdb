"""Depthwise convolutions of images, as the compiler gives them to a target that has skeletons for them.

Like `contract`, they sum in float32, and the first axis of a result counts the splits of the sum.
"""

import numpy as np

from keras_gpubackend.ir.dim import Shape, ceil_div, untagged
from keras_gpubackend.ir.dtypes import widened
from keras_gpubackend.ir.primitives.base import Kind, Type, Typed, linked, primitive
from keras_gpubackend.ir.primitives.views import windows_of


def _depthwise(
    x: np.ndarray, kernel: np.ndarray, *, sizes: Shape, starts: Shape, spacings: Shape, **geometry: Shape
) -> np.ndarray:
    x, window = widened(x), kernel.shape[:2]
    for axis, (size, start, spacing) in enumerate(zip(untagged(sizes), untagged(starts), spacings)):
        reach = (size - 1) * geometry["strides"][axis] + (window[axis] - 1) * geometry["dilations"][axis] + 1
        place, between = np.divmod(np.arange(reach) - start, spacing)
        count = x.shape[1 + axis]
        with_zeros = np.pad(x, [(0, int(each == 1 + axis)) for each in range(4)])
        x = with_zeros.take(np.where((between == 0) & (place >= 0) & (place < count), place, count), 1 + axis)
    return np.einsum("nhwijc,ijc->nhwc", windows_of(x, window=window, **geometry), widened(kernel))[None]


@primitive(
    Kind.HEAVY,
    reference=_depthwise,
    links=linked((0, None, 1), (3, 2, 4)),
    multiplies=True,
    has_epilogue=True,
    lowered=True,
)
def depthwise(
    x: Typed, kernel: Typed, *, sizes: Shape, starts: Shape, spacings: Shape, strides: Shape, dilations: Shape
) -> Type:
    """(n, h, w, c) by (kh, kw, c) is (1, n, *sizes, c). x lies among zeros, at `starts` + i * `spacings`.

    An axis that has a spacing has no stride or dilation.
    """
    return Type((1, x.shape[0], *sizes, x.shape[3]), "float32")


def _depthwise_gradient(x: np.ndarray, upstream: np.ndarray, *, chunk: int, **geometry: Shape) -> np.ndarray:
    """Here the first split has all of the sum."""
    total = np.einsum("nhwijc,nhwc->ijc", windows_of(widened(x), **geometry), widened(upstream))
    splits = -(-upstream.shape[0] * upstream.shape[1] // chunk)
    return np.concatenate([total[None], np.zeros((splits - 1, *total.shape), total.dtype)])


@primitive(
    Kind.HEAVY,
    reference=_depthwise_gradient,
    links=linked((3, 3, 3)),
    multiplies=True,
    has_epilogue=True,
    lowered=True,
)
def depthwise_gradient(
    x: Typed, upstream: Typed, *, window: Shape, strides: Shape, dilations: Shape, chunk: int
) -> Type:
    """The kernel's gradient, (splits, *window, c), from a padded x. A split has `chunk` rows of results."""
    return Type((ceil_div(upstream.shape[0] * upstream.shape[1], chunk), *window, x.shape[3]), "float32")
