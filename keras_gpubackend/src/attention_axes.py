"""Attention over several axes, or with several batch axes, in terms of the op that has one of each."""

import math
from collections.abc import Sequence

from keras_gpubackend.core import Tensor, lax
from keras_gpubackend.ir.dim import Shape, is_one
from keras_gpubackend.ir.primitives import broadcast_shapes


class Folding:
    """Reshapes operands of (..., heads, depth) to (batch, time, heads, depth), and the results back.

    The attended `axes` become the time. All other leading axes broadcast, and become the batch. Masks and
    weights have the layout (*batch, heads, *query axes, *key axes).
    """

    def __init__(self, axes: Sequence[int], operands: list[Tensor], masks: list[Tensor]) -> None:
        query, key, rank = *operands[:2], operands[0].ndim
        others = [axis for axis in range(rank - 2) if axis not in axes]
        self._order = [*others, *axes, rank - 2, rank - 1]
        batches = [tuple(x.shape[axis] for axis in others) for x in operands]
        self._batch = broadcast_shapes(*batches, *(x.shape[: len(others)] for x in masks))
        self._queries, self._keys = (tuple(x.shape[axis] for axis in axes) for x in (query, key))
        self._given = operands, masks
        # The usual case needs no op at all.
        self._is_trivial = (rank, list(axes)) == (4, [1]) and all(x == self._batch for x in batches)

    def inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the folded operands and masks."""
        if self._is_trivial:
            return self._given
        return list(map(self._operand, self._given[0])), list(map(self._mask, self._given[1]))

    def output(self, y: Tensor) -> Tensor:
        if self._is_trivial:
            return y
        y = lax.reshape(y, (*self._batch, *self._queries, *y.shape[2:]))
        return lax.transpose(y, list(map(self._order.index, range(y.ndim))))

    def weights(self, w: Tensor) -> Tensor:
        return lax.reshape(w, (*self._batch, w.shape[1], *self._queries, *self._keys))

    def _operand(self, x: Tensor) -> Tensor:
        x = lax.transpose(x, self._order)
        return _merged(x, [self._batch, x.shape[len(self._batch) : -2], x.shape[-2:-1], x.shape[-1:]])

    def _mask(self, x: Tensor) -> Tensor:
        """A group of axes along which the mask is constant keeps the size 1."""
        sizes, groups = iter(x.shape), []
        for group in self._batch, (x.shape[len(self._batch)],), self._queries, self._keys:
            own = tuple(next(sizes) for _ in group)
            groups.append(own if all(map(is_one, own)) else group)
        return _merged(x, groups)


def _merged(x: Tensor, groups: Sequence[Shape]) -> Tensor:
    """Broadcast `x` to the concatenated `groups`, and make one axis of each."""
    return lax.reshape(lax.broadcast(x, sum(groups, ())), list(map(math.prod, groups)))
