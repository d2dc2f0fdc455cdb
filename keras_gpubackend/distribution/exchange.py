"""The all-reduce and all-gather of one bucket of values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.distribution.world import World
from keras_gpubackend.ir import Shape, dtypes, to_static


class Shard(NamedTuple):
    """With the value reshaped to (before, total, -1), this rank holds [:, first : first + count]."""

    before: int
    total: int
    first: int
    count: int  # type: ignore[assignment]


class Piece(NamedTuple):
    """A value to all-gather from the shards that `rows` describes, or without `rows`, to all-reduce."""

    shape: Shape
    dtype: str
    rows: Shard | None = None

    @property
    def nbytes(self) -> int:
        """The size in the message, where sums are float32 and each value is padded to whole 32-bit words."""
        itemsize = dtypes.NUMPY[self.dtype].itemsize if self.rows else 4
        return -(-math.prod(to_static(self.shape)) * itemsize // 4) * 4


class Exchange:
    """Communicates at most once between calls of `reset`.

    A plan that is recompiled in mid-step calls `start` and `finish` again, but the other ranks do not.
    """

    def __init__(self, world: World, pieces: Sequence[Piece]) -> None:
        self.world, self.pieces = world, pieces
        self._sizes = {False: 0, True: 0}  # The bytes to sum (False) and to gather (True).
        self._offsets = []
        for piece in pieces:
            self._offsets.append(self._sizes[bool(piece.rows)])
            self._sizes[bool(piece.rows)] += piece.nbytes
        self.reset()

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())

    def reset(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._requests: list[Any] = []

    def start(self, *own: np.ndarray) -> list[np.ndarray]:
        if self._arrays:
            return []
        # The all-gather is an all-reduce by OR of zero-padded shards, which keeps every bit of any dtype.
        sums, rows = np.empty(self._sizes[False], np.uint8), np.zeros(self._sizes[True], np.uint8)
        for piece, offset, x in zip(self.pieces, self._offsets, own, strict=True):
            dtype = dtypes.NUMPY[piece.dtype if piece.rows else "float32"]
            array = np.ndarray(piece.shape, dtype, rows if piece.rows else sums, offset)
            if piece.rows is None:
                array[...] = x
            elif x.size:
                before, total, first, count = map(int, piece.rows)
                array.reshape(before, total, -1)[:, first : first + count] = x.reshape(before, count, -1)
            self._arrays.append(array)
        buffers = sums.view(np.float32), rows.view(np.uint32)
        self._requests = [self.world.start_all_reduce(buffer) for buffer in buffers if buffer.size]
        return []

    def finish(self) -> list[np.ndarray]:
        for request in self._requests:
            self.world.wait(request)
        with np.errstate(over="ignore"):
            return [x.astype(dtypes.NUMPY[p.dtype], copy=False) for x, p in zip(self._arrays, self.pieces)]
