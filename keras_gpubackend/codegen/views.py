"""Views as index functions: where in its operand each position of a view lies."""

from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.ir import Kind, Node, Value
from keras_gpubackend.ir.builder import number
from keras_gpubackend.ir.dim import is_one


def is_plain_view(x: Value) -> bool:
    """Say whether every element of `x` is an element of its operand, whatever the data."""
    return x.primitive.kind is Kind.VIEW and bool(x.primitive.source or x.primitive.keeps_order)


def viewed(x: Value) -> Value:
    """Return what `x` is a plain view of, or else `x`."""
    while x.node and is_plain_view(x):
        x = x.node.inputs[0]
    return x


def base_of(x: Value, pads: bool) -> Value:
    """Return what a product reads for its operand `x`: many times, so that only plain views come along,
    and padding with zeros if it `pads`."""
    while (node := (x := viewed(x)).node) and node.op == "pad" and pads:
        if number(node.inputs[1]) != 0 or set(node.params["steps"]) != {1}:
            break
        x = node.inputs[0]
    return x


def source_position(node: Node, position: Index) -> Index:
    """Return where `position` of a plain view lies in its operand."""
    operand = node.inputs[0]
    if not node.primitive.source:
        return position
    if is_one(operand.size):
        return Index()
    at = unflatten(position, node.outputs[0].shape)
    return flatten(node.primitive.source(at, operand.shape, **node.params), operand.shape)


def are_neighbours(x: Value, first: Index, second: Index) -> bool:
    """Say whether two positions of `x` come one after the other in what it is a plain view of."""
    while (node := x.node) and is_plain_view(x):
        x, first, second = node.inputs[0], source_position(node, first), source_position(node, second)
    return second - first == Index(1)
