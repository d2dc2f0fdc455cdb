"""Views as index functions: where in its operand each position of a view lies."""

from collections.abc import Callable
from typing import Any

from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.ir import Node, Shape, Value
from keras_gpubackend.ir.dim import is_one

Coordinates = list[Index]


def _transpose(at: Coordinates, operand: Shape, *, axes: Shape) -> Coordinates:
    return [at[axes.index(axis)] for axis in range(len(at))]


def _broadcast(at: Coordinates, operand: Shape, *, shape: Shape) -> Coordinates:
    new = len(at) - len(operand)
    return [i if n == m else Index() for i, n, m in zip(at[new:], operand, shape[new:])]


def _slice(at: Coordinates, operand: Shape, *, starts: Shape, steps: Shape, **_: Any) -> Coordinates:
    return [i * step + start for i, start, step in zip(at, starts, steps)]


def _unfold(at: Coordinates, operand: Shape, *, strides: Shape, dilations: Shape, **_: Any) -> Coordinates:
    places = zip(at[1:], at[1 + len(strides) :], strides, dilations)
    return [at[0], *(o * stride + k * dilation for o, k, stride, dilation in places), at[-1]]


_MOVES: dict[str, Callable[..., Coordinates]] = {
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "unfold": _unfold,
}
# The views in which every element is an element of the first operand, whatever the data.
PLAIN_VIEWS = ("reshape", *_MOVES)


def source_position(node: Node, position: Index) -> Index:
    """Return where `position` of a plain view lies in its operand."""
    operand = node.inputs[0]
    if node.op == "reshape":
        return position
    if is_one(operand.size):
        return Index()
    at = unflatten(position, node.outputs[0].shape)
    return flatten(_MOVES[node.op](at, operand.shape, **node.params), operand.shape)


def are_neighbours(x: Value, first: Index, second: Index) -> bool:
    """Say whether two positions of `x` come one after the other in what it is a plain view of."""
    while (node := x.node) and x.op in PLAIN_VIEWS:
        x, first, second = node.inputs[0], source_position(node, first), source_position(node, second)
    return second - first == Index(1)
