"""Defers transposes, broadcasts and axes of size 1, until an operator needs its operand in a certain layout.

Our convolutions have channels last, and ONNX's have them first. A result stays in the layout that its
operator gave it, and operators that work in any layout keep that. So no transposes lie between convolutions.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from keras_gpubackend.ir import Shape
from keras_gpubackend.ir.dim import is_one
from keras_gpubackend.ir.open_sizes import formula, is_open
from keras_gpubackend.onnx_export.builder import SMALL, Builder, ints
from keras_gpubackend.onnx_export.graph import Operand, Variable


class View(NamedTuple):
    """A tensor of `shape`, whose elements are in `data`, which has `rank` axes.

    `axes` gives the axis of `data` for each axis of the tensor, or None where the tensor has size 1 or is a
    broadcast. The other axes of `data` have size 1.
    """

    data: Operand
    rank: int
    axes: tuple[int | None, ...]
    shape: Shape
    source: View | None = None  # What it is a reshape of.

    @staticmethod
    def of(data: Operand, shape: Shape, order: Sequence[int] | None = None) -> View:
        """`order` lists the tensor's axes as they lie in `data`."""
        places = range(len(shape)) if order is None else map(list(order).index, range(len(shape)))
        return View(data, len(shape), tuple(None if is_one(n) else p for p, n in zip(places, shape)), shape)

    @staticmethod
    def constant(array: np.ndarray) -> View:
        """Store only one copy along each axis that NumPy broadcasts."""
        data = array[(*(slice(None if stride and array.size else 1) for stride in array.strides), ...)]
        data = data if array.size else np.zeros((1,) * array.ndim, array.dtype)
        return View.of(data, data.shape).broadcast(array.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def is_constant(self) -> bool:
        return isinstance(self.data, np.ndarray)

    @property
    def order(self) -> list[int]:
        """The tensor's axes, in an order that needs no transpose."""
        if self.rank == len(self.shape):
            return np.argsort(self._filled(self.axes)).tolist()
        stored = iter(sorted((p, axis) for axis, p in enumerate(self.axes) if p is not None))
        return [axis if p is None else next(stored)[1] for axis, p in enumerate(self.axes)]

    def transposed(self, permutation: Sequence[int]) -> View:
        axes = tuple(self.axes[axis] for axis in permutation)
        return View(self.data, self.rank, axes, tuple(self.shape[axis] for axis in permutation))

    def broadcast(self, shape: Shape) -> View:
        if list(map(formula, shape)) == list(map(formula, self.shape)):
            return self
        return View(self.data, self.rank, (None,) * (len(shape) - len(self.shape)) + self.axes, shape)

    def arranged(
        self, b: Builder, order: Sequence[int] | None = None, unexpanded: Collection[int] = ()
    ) -> Operand:
        """Return the tensor with its axes in `order`. A broadcast along an `unexpanded` axis keeps size 1."""
        order = range(len(self.shape)) if order is None else order
        x, wanted = self.data, [self.axes[axis] for axis in order]
        stored = sorted(p for p in wanted if p is not None)
        shape = tuple(1 if self.axes[axis] is None else self.shape[axis] for axis in order)
        if isinstance(x, np.ndarray):
            rest = [p for p in range(self.rank) if p not in stored]
            sizes = [1 if p is None else np.size(x, p) for p in wanted]
            x = x.transpose([p for p in wanted if p is not None] + rest).reshape(sizes)
        elif self.rank == len(wanted):
            x = _transposed(b, x, self._filled(wanted))
        else:
            if len(stored) < self.rank:
                x = b("Squeeze", x, ints(*(p for p in range(self.rank) if p not in stored)))
            x = _transposed(b, x, [stored.index(p) for p in wanted if p is not None])
            if None in wanted:
                x = b("Unsqueeze", x, ints(*(i for i, p in enumerate(wanted) if p is None)))
        repeats = [1 if self.axes[a] is not None or a in unexpanded else self.shape[a] for a in order]
        if not all(map(is_one, repeats)):
            shape = tuple(m * n for m, n in zip(shape, repeats))
            if isinstance(x, np.ndarray) and not is_open(shape) and math.prod(shape) <= SMALL:
                return np.broadcast_to(x, shape)
            x = b("Expand", x, b.sizes(repeats))
        if isinstance(x, Variable) and x.shape is None:
            x.shape = shape
        return x

    def reshaped(self, b: Builder, shape: Shape) -> View:
        x = self.source or self
        groups = _groups(x.shape, shape)
        axes: list[int | None] = [None] * len(shape)
        if all(len(old) == len(new) == 1 or all(x.axes[a] is None for a in old) for old, new in groups):
            for old, new in groups:
                axes[new[0]] = x.axes[old[0]]
            return View(x.data, x.rank, tuple(axes), shape, x)
        # Reshape the data as it lies, if that has the axes of each group together and in order.
        order, present = x.order, [axis for axis in x.order if not is_one(x.shape[axis])]
        moved = sorted(groups, key=lambda group: present.index(group[0][0]))
        if moved == groups or [axis for old, _ in moved for axis in old] != present:
            order, new_order = list(range(len(x.shape))), list(range(len(shape)))
        else:
            new_order = [axis for _, new in moved for axis in new]
            new_order += [axis for axis in range(len(shape)) if axis not in new_order]
        target = _target([x.shape[axis] for axis in order], [shape[axis] for axis in new_order])
        y = b("Reshape", x.arranged(b, order), b.sizes(target))
        return View.of(y, shape, new_order)._replace(source=x)

    def _filled(self, places: Sequence[int | None]) -> list[int]:
        """Replace each None with an axis of `data` that has size 1."""
        spare = (p for p in range(self.rank) if p not in places)
        return [next(spare) if p is None else p for p in places]


def common_order(views: Sequence[View]) -> list[int]:
    """Return the layout for an operator on tensors of one rank: that of the largest, or a convolution's."""

    def weight(x: View) -> tuple[int, ...]:
        return not x.is_constant, sum(p is not None for p in x.axes), x.order != sorted(x.order)

    leader = max(views, key=weight)
    return sorted(leader.order) if leader.is_constant else leader.order


def channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _transposed(b: Builder, x: Variable, permutation: list[int]) -> Variable:
    return x if permutation == sorted(permutation) else b("Transpose", x, perm=permutation)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Return the runs of axes that a reshape turns into one another. Axes of size 1 belong to none."""
    axes = [[axis for axis, n in enumerate(shape) if not is_one(n)] for shape in (old, new)]
    prefixes = [
        {formula(math.prod(shape[: axis + 1])): count for count, axis in enumerate(kept[:-1], 1)}
        for shape, kept in zip((old, new), axes)
    ]
    cuts = [(count, prefixes[1][size]) for size, count in prefixes[0].items() if size in prefixes[1]]
    bounds = itertools.pairwise([(0, 0), *cuts, (len(axes[0]), len(axes[1]))])
    groups = [(axes[0][i:m], axes[1][j:n]) for (i, j), (m, n) in bounds]
    return groups if all(axes) else []


def _target(old: Sequence[int], new: Sequence[int]) -> list[int]:
    """Return Reshape's second operand. It is a constant where 0, which copies a size, and one -1 suffice."""
    if sum(map(is_open, new)) > 1:
        new = [
            0 if is_open(n) and formula(n) == formula(m) else n for n, m in zip(new, [*old, *[0] * len(new)])
        ]
    last = max((axis for axis, n in enumerate(new) if is_open(n)), default=None)
    return [-1 if axis == last else n for axis, n in enumerate(new)]
