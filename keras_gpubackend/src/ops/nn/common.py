"""What the families of neural-network ops share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape, Typed
from keras_gpubackend.ir.primitives import Link
from keras_gpubackend.transforms.composite import composite
from keras_gpubackend.transforms.gradient import with_gradient

Axes = int | Sequence[int] | None
Gradients = list[Tensor | None]


wide = lax.at_least_float32


def along_axes(results: int = 1) -> Callable[..., Any]:
    """Make a composite of one operand that mixes only its `axes`, and whose results have all its axes."""

    def links(x: Typed, *, axes: Shape, **_: Any) -> list[Link]:
        return [(axis,) * (1 + results) for axis in range(len(x.shape)) if axis not in axes]

    return composite(links=links, any_rank=True)


def with_rule(y: Tensor, inputs: Sequence[Tensor], rule: Callable[..., Gradients], **params: Any) -> Tensor:
    """Return `y`, whose gradients in `inputs` are `rule(upstream, y, *inputs, **params)`.

    An input that was computed from another may get None, if the rule counts its part under that other.
    Second derivatives stay right, because they still see how it was computed.
    """
    return with_gradient([y], list(inputs), functools.partial(_apply_rule, rule, params))[0]


def _apply_rule(
    rule: Callable[..., Gradients],
    params: dict[str, Any],
    upstreams: Sequence[Tensor],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> Gradients:
    return rule(upstreams[0], outputs[0], *inputs, **params)


def axes_of(axes: Axes, ndim: int) -> Shape:
    """Return `axes` sorted and counted from the front. None means all."""
    listed = range(ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    return tuple(sorted(lax.axis_of(axis, ndim) for axis in listed))


def clip(x: Tensor, low: float, high: float) -> Tensor:
    return lax.minimum(lax.maximum(x, low), high)


def is_position(indices: Tensor, size: int, axis: int) -> Tensor:
    """Return the bool one-hot code of `indices`, along a new `axis`."""
    positions = lax.cast(lax.iota(size, axis, indices.ndim + 1), indices.dtype)
    return lax.eq(lax.expand_dims(indices, axis), positions)
