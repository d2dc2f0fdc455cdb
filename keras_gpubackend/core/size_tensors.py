"""Reads a tensor that is made of open sizes alone, as `concatenate([[batch], [1, 1]])` is, back as sizes.

In any other trace a size is a constant, so such a tensor is folded and Python can read it.
"""

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.core.labels import Label
from keras_gpubackend.ir import Kind, open_sizes

_MOVES = "reshape", "broadcast", "slice", "concatenate"
_ARITHMETIC: dict[str, np.ufunc] = {
    **dict.fromkeys(("add", "sum"), np.add),
    **dict.fromkeys(("mul", "prod"), np.multiply),
    "sub": np.subtract,
    "min": np.frompyfunc(open_sizes.minimum, 2, 1, identity=None),
    "max": np.frompyfunc(open_sizes.maximum, 2, 1, identity=None),
}


def sizes_in(x: ir.Value) -> np.ndarray | None:
    """Return an array of Python's objects, in which each size keeps its formula, or None if `x` is data."""
    if not (node := x.node) or x.dtype not in ("int32", "int64") or ir.is_dynamic(*x.shape):
        return None
    if isinstance(label := node.params.get("rule"), Label) and label.name == "size":
        return np.array(dict(label.params)["n"], object)
    if x.known is not None:
        return x.known.astype(object)
    if node.kind is Kind.MARKER or node.op == "cast":
        return sizes_in(node.inputs[node.outputs.index(x)])
    if node.op not in (*_MOVES, *_ARITHMETIC, "reduce"):
        return None
    operands = []
    for operand in map(sizes_in, node.inputs):
        if operand is None:
            return None
        operands.append(operand)
    if node.op in _MOVES and node.primitive.reference:
        y = node.primitive.reference(*operands, **node.params)
    elif node.op in _ARITHMETIC:
        y = _ARITHMETIC[node.op](*operands)
    elif operation := _ARITHMETIC.get(node.params["op"]):
        y = operation.reduce(operands[0], node.params["axes"], keepdims=True).reshape(x.shape)
    else:
        return None
    return np.array(y, object)
