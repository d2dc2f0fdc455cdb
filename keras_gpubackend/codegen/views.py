"""Views as index functions, which map a position in a view to a position in its operand."""

from keras_gpubackend.codegen.index import Index, flatten, unflatten
from keras_gpubackend.ir import Kind, Node, Value
from keras_gpubackend.ir.builder import number
from keras_gpubackend.ir.dim import is_one


def is_plain_view(x: Value) -> bool:
    """Say whether `x` only reindexes one operand, as a slice does. A pad or a gather does more."""
    return x.primitive.kind is Kind.VIEW and bool(x.primitive.source or x.primitive.keeps_order)


def viewed(x: Value) -> Value:
    """Return the value underneath any plain views that produce `x`."""
    while x.node and is_plain_view(x):
        x = x.node.inputs[0]
    return x


def matmul_source(x: Value, pads: bool) -> Value:
    """Return the value that a matmul loads for its operand `x`. It reads each element many times, so its
    prologue fuses only plain views, and also zero padding if `pads` is set."""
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


def are_consecutive(x: Value, first: Index, second: Index) -> bool:
    """Say whether two positions of `x` are consecutive in the value underneath its plain views."""
    while (node := x.node) and is_plain_view(x):
        x, first, second = node.inputs[0], source_position(node, first), source_position(node, second)
    return second - first == Index(1)
