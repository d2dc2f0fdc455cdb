"""Where a value may lie, and how the rows of a batch pass through each primitive.

Only shapes and parameters decide here, never a tag: a primitive that has no route gets all the rows.
"""

import math
from typing import Any, NamedTuple

from keras_gpubackend.ir import Kind, Node, Shape
from keras_gpubackend.ir.dim import divides


class Split(NamedTuple):
    """`axis` is (any number, the batch's rows, `inner`) flattened, and each rank has its own rows."""

    axis: int
    inner: int = 1


class Partial(NamedTuple):
    """The value is the ranks' values reduced by `op`."""

    op: str


WHOLE = None  # Every rank has all of the value.
SUMMED = Partial("sum")
Place = Split | Partial | None


class Route(NamedTuple):
    """If the operands lie so, a node needs nothing from other ranks, and its results lie so."""

    operands: tuple[Place, ...]
    results: tuple[Place, ...]
    bodies: tuple[Any, ...] = ()  # The layout of each subgraph.


# The axes of the operands, then of the result, that run in step. None: there is no such axis.
Link = tuple[int | None, ...]


def quotient(n: int, divisor: int) -> int:
    """Exact division, which keeps the tags that it can."""
    return n // divisor if divides(divisor, n) else int(n) // int(divisor)


def whole_route(node: Node) -> Route:
    return Route((WHOLE,) * len(node.inputs), (WHOLE,) * len(node.outputs))


def route_through(node: Node, position: int, split: Split, rows: int) -> Route | None:
    """Return the route on which (*operands, result)[position] lies as `split`, for two `rows` or more."""
    values = (*node.inputs, *node.outputs)
    if node.op == "reshape":
        other = _reshaped(split, values[position].shape, values[1 - position].shape, rows)
        return other and (Route((other,), (split,)) if position else Route((split,), (other,)))
    link = next((link for link in _links(node) if link[position] == split.axis), None)
    if link is None:
        return None
    # Slicing, padding and joining along the axis are fine if they move whole batches.
    sizes = [x.shape[axis] for x, axis in zip(values, link) if axis is not None]
    if node.op in ("slice", "pad"):
        if node.params["steps"][split.axis] != 1:
            return None
        sizes.append(node.params["starts"][split.axis])
    if any(int(n) % int(rows * split.inner) for n in sizes):
        return None
    places: list[Place] = [WHOLE if axis is None else Split(axis, split.inner) for axis in link]
    if link[-1] is None:
        places[-1] = Partial(node.params.get("op", "sum"))
        if node.op == "scatter":
            places[0] = SUMMED  # What the updates are added to must count once.
    return Route(tuple(places[:-1]), (places[-1],))


def is_linear(node: Node) -> bool:
    """Say whether `node` may be applied to the ranks' terms of a sum, in place of the sum."""
    if node.op == "cast":
        return "float" in node.inputs[0].dtype and node.params["dtype"] == "float32"
    if node.op in ("add", "sub"):
        return all(x.size == node.outputs[0].size for x in node.inputs)
    if node.op == "reduce":
        return bool(node.params["op"] == "sum")
    return node.op in ("neg", "reshape", "transpose", "slice", "pad", "concatenate")


def _reshaped(split: Split, old: Shape, new: Shape, rows: int) -> Split | None:
    if 0 in old:
        return None
    stride = split.inner * math.prod(old[split.axis + 1 :])
    for axis, n in enumerate(new):
        after = math.prod(new[axis + 1 :])
        if int(stride) % int(after) == 0 and int(n * after) % int(stride * rows) == 0:
            return Split(axis, quotient(stride, after))
    return None


def _links(node: Node) -> list[Link]:
    if node.kind is Kind.CONTROL or not node.inputs:
        return []
    params, shape = node.params, node.outputs[0].shape
    axes = range(len(shape))
    if node.kind is Kind.ELEMENTWISE or node.op == "broadcast":
        return [(*(_aligned(x.shape, axis - len(shape)) for x in node.inputs), axis) for axis in axes]
    match node.op:
        case "transpose":
            return list(zip(params["axes"], axes))
        case "slice" | "concatenate":
            return [(axis,) * (len(node.inputs) + 1) for axis in axes]
        case "pad":
            return [(axis, None, axis) for axis in axes]
        case "cumulate" | "argsort":
            return [(axis, axis) for axis in axes if axis != params.get("axis", len(shape) - 1)]
        case "reduce":
            kept = [axis for axis in range(len(node.inputs[0].shape)) if axis not in params["axes"]]
            reduced = () if params["op"].startswith("arg") else params["axes"]
            return [*zip(kept, axes), *((axis, None) for axis in reduced)]
        case "unfold" | "fold":
            return [(0, 0), (len(node.inputs[0].shape) - 1, len(shape) - 1)]
        case "gather":
            return [(0, 0, 0), (None, 1, 1), (2, None, 2)]
        case "scatter":
            apart: list[Link] = [(0, 0, 0, 0), (2, None, 2, 2)]
            return [*apart, (None, 1, 1, None)] if params["op"] == "sum" else apart
        case "matmul":
            *batch, m, n = axes
            return [*((axis,) * 3 for axis in batch), (m, None, m), (None, n, n), (n, m, None)]
        case "hamming":
            return [(0, 0, 0), (1, None, 1)]
        case "conv" | "conv_input_gradient":
            return [(0, None, 0)]
        case "conv_kernel_gradient":
            return [(0, 0, None)]
    return []


def _aligned(shape: Shape, from_end: int) -> int | None:
    """Return the axis of an operand that broadcasting lines up with this one, unless it is repeated."""
    return len(shape) + from_end if -from_end <= len(shape) and shape[from_end] != 1 else None
