"""Finding that a loop's rows are independent, and rewriting its body for a share of them.

The rows are the tagged first axis of the carries: the batch, in an RNN.
"""

from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.ir import Dim, Graph, Kind, Node, Value
from keras_gpubackend.ir.dim import factors

# Where all operands have the rows as their first axis, so does the result, and rows don't mix.
ROW_BY_ROW = ("reshape", "transpose", "concatenate", "unfold", "fold", "gather", "scatter", "matmul")


def independent_rows(body: Graph) -> int:
    """Return the extent of the rows, if each is computed from itself and from what has no rows; else 1."""
    rows = body.outputs[0].shape[0] if body.outputs and body.outputs[0].shape else 1
    if factors(rows)[0] != 1 or len(factors(rows)[1]) != 1:
        return 1
    fits = all(has_rows(x, rows) or is_free(x, rows) for x in body.inputs)
    fits = fits and all(has_rows(y, rows) for y in body.outputs)
    return rows if fits and all(_keeps_rows_apart(node, rows) for node in body.nodes) else 1


def has_rows(x: Value, rows: int) -> bool:
    """Say whether `x` is a whole number of elements for each row, one row after another in memory."""
    shape = [n for n in x.shape if n != 1]
    once = bool(shape) and [s for s in factors(shape[0])[1] if _mentions(s, rows)] == list(factors(rows)[1])
    return rows != 1 and once and is_free(Value(tuple(shape[1:]), x.dtype), rows)


def _mentions(symbol: Any, rows: int) -> bool:
    return any(own.name in symbol.name for own in factors(rows)[1])


def is_free(x: Value, rows: int) -> bool:
    return not any(_mentions(symbol, rows) for n in x.shape for symbol in factors(n)[1])


def _keeps_rows_apart(node: Node, rows: int) -> bool:
    if node.kind is Kind.MARKER or all(is_free(x, rows) for x in (*node.inputs, *node.outputs)):
        return True
    if node.kind is Kind.CONTROL or not node.inputs or not has_rows(y := node.outputs[0], rows):
        return False
    x, *others = node.inputs
    axis = next(axis for axis, n in enumerate(y.shape) if n != 1)
    if node.kind is Kind.ELEMENTWISE or node.op == "broadcast":
        back = len(y.shape) - axis
        repeated = [x for x in node.inputs if len(x.shape) < back or x.shape[-back] == 1]
        return all(is_free(x, rows) if x in repeated else has_rows(x, rows) for x in node.inputs)
    if not has_rows(x, rows):
        return False
    if node.op in ("slice", "pad"):
        return node.params["steps"][axis] == 1 and factors(x.shape[axis]) == factors(y.shape[axis])
    if node.op in ("reduce", "cumulate"):
        return node.params.get("axis") != axis
    if node.op in ("conv", "conv_input_gradient") or (node.op == "matmul" and axis == len(y.shape) - 2):
        return is_free(others[0], rows) and (node.op == "matmul" or axis == 0)
    along_rows = node.params.get("axis") == axis or (node.op not in ROW_BY_ROW[:3] and axis != 0)
    return node.op in ROW_BY_ROW and not along_rows and all(has_rows(x, rows) for x in others)


def for_share(body: Graph, rows: int, share: int) -> Graph:
    """Return a lowered `body` with `share` rows in the place of `rows`."""
    [symbol] = factors(rows)[1]

    def shared(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(shared, x))
        if not isinstance(x, Dim) or symbol not in x.symbols:
            return x
        return x // rows * Dim.like(rows, share)

    def step(node: Node, inputs: list[Value]) -> tuple[Value, ...]:
        return ir.apply_many(node.op, *inputs, **{name: shared(x) for name, x in node.params.items()})

    inputs = [Value(shared(x.shape), x.dtype) for x in body.inputs]
    return Graph(inputs, body.evaluate(inputs, step))
