"""The layout of a KerasHub model's cache, and its division into parts that are each updated in place."""

import math
from collections.abc import Sequence
from typing import Any

from keras.src import tree

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir import Shape, Type
from keras_gpubackend.ir.dim import are_same


class CacheLayout:
    """Most models stack all their keys and values as (batch, layers, 2, time, heads, head_dim).

    The axes between the batch and the time are unstacked, so each part is (batch, time, ...). A tensor with
    no time axis, which is a recurrent state, stays whole.
    """

    def __init__(self, cache: Any, length: int) -> None:
        """`length` is the dynamic size of the time axes in `cache`."""
        self._structure = tree.map_structure(lambda _: 0, cache)
        leaves = tree.flatten(cache)
        self._types = [Type(tuple(map(int, x.shape)), x.dtype) for x in leaves]
        self._times = [next((i for i, n in enumerate(x.shape) if are_same([n], [length])), 0) for x in leaves]
        self.is_recurrent = not all(self._times)

    def types(self, capacity: int) -> list[Type]:
        return [
            Type((shape[0], capacity, *shape[time + 1 :]) if time else shape, dtype)
            for (shape, dtype), time in zip(self._types, self._times)
            for _ in range(math.prod(shape[1:time] if time else ()))
        ]

    def split(self, cache: Any) -> list[Tensor]:
        leaves = tree.flatten(cache)
        return [part for x, time in zip(leaves, self._times, strict=True) for part in _unstacked(x, time - 1)]

    def join(self, parts: Sequence[Tensor]) -> Any:
        rest = iter(parts)

        def stacked(sizes: Shape) -> Tensor:
            if not sizes:
                return next(rest)
            return lax.concatenate([lax.expand_dims(stacked(sizes[1:]), 1) for _ in range(sizes[0])], 1)

        leaves = [stacked(x.shape[1:time] if time else ()) for x, time in zip(self._types, self._times)]
        return tree.pack_sequence_as(self._structure, leaves)


def _unstacked(x: Tensor, axes: int) -> list[Tensor]:
    if axes <= 0:
        return [x]
    rows = (lax.reshape(lax.slice_axis(x, 1, i, 1), x.shape[:1] + x.shape[2:]) for i in range(x.shape[1]))
    return [part for row in rows for part in _unstacked(row, axes - 1)]
