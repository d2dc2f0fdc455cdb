"""Makes ONNX nodes: merges equal ones, computes open sizes, and notes what the opset cannot express."""

import functools
import operator
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from keras_gpubackend import ir
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.open_sizes import Formula, formula, is_open
from keras_gpubackend.onnx_export.graph import Graph, Node, Operand, Variable, identity_of

SMALL = 256  # A constant of up to this many elements is folded, even if that makes it larger.
# ONNX Runtime has these operators in float32 but not in float64.
NO_FLOAT64 = frozenset(
    {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh", "Tan"}
    | {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool"}
)
_ARITHMETIC = {operator.add: "Add", operator.mul: "Mul", operator.mod: "Mod", min: "Min", max: "Max"}


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Builder:
    def __init__(self, inputs: Sequence[Variable], opset: int) -> None:
        self.opset, self.graph = opset, Graph(inputs)
        self._known: ChainMap[Any, Variable] = ChainMap()
        self._axes: dict[Formula, tuple[Variable, int]] = {}  # Where each open axis is measured.
        for x in inputs:
            for axis, n in enumerate(x.shape or ()):
                self._axes.setdefault(formula(n), (x, axis))

    def __call__(self, op: str, /, *inputs: Any, dtype: Any = None, **attributes: Any) -> Variable:
        """Return the result of a pure operator. By default it has the dtype of the first input."""
        dtype = inputs[0].dtype if dtype is None else _numpy_type(dtype)
        if op in NO_FLOAT64 and dtype == np.float64:
            y = self(op, *(self.cast(x, "float32") for x in inputs), **attributes)
            assert y.node
            y.node.is_demoted = True
            return self("Cast", y, dtype=dtype, to=dtype)
        operands = (identity_of(x) if isinstance(x, np.ndarray) else x for x in inputs)
        key = op, *operands, repr(attributes)
        if key not in self._known:
            [self._known[key]] = self.node(op, inputs, [dtype], **attributes)
        return self._known[key]

    def node(self, op: str, inputs: Sequence[Any], types: Sequence[Any], **attributes: Any) -> list[Variable]:
        node = Node(op, list(inputs), attributes, ir.origin.get())
        node.outputs = [Variable(_numpy_type(dtype), node=node) for dtype in types]
        if op and not self.has(op, *attributes):
            node.refusal = f"it needs a newer {op} operator than opset {self.opset} has. Raise opset_version"
        elif op and inputs and _type_name(inputs[0].dtype) not in _accepted_types(op, self.opset):
            node.refusal = (
                f"the {op} operator of opset {self.opset} takes no {inputs[0].dtype}. Cast it first"
            )
        self.graph.nodes.append(node)
        return node.outputs

    def refused(self, reason: str, types: Sequence[Any]) -> list[Variable]:
        """Return stand-ins for results that ONNX cannot compute. Export fails if anything needs them."""
        results = self.node("", [], types)
        self.graph.nodes[-1].refusal = reason
        return results

    def has(self, op: str, *attributes: str) -> bool:
        schema = _schema(op, self.opset)
        return schema is not None and all(name in schema.attributes for name in attributes)

    @contextmanager
    def subgraph(self, inputs: Sequence[Variable]) -> Iterator[Graph]:
        """Within the block, nodes go into a new graph, whose outputs the caller sets."""
        outer = self.graph, self._known
        self.graph, self._known = Graph(inputs), self._known.new_child()
        try:
            yield self.graph
        finally:
            self.graph, self._known = outer

    def output(self, x: Operand, shape: ir.Shape | None) -> Variable:
        """Return a copy of `x`, since each output of a graph must be a result of its own."""
        [y] = self.node("Identity", [x], [x.dtype])
        y.shape = shape
        return y

    def cast(self, x: Operand, dtype: Any) -> Operand:
        dtype = _numpy_type(dtype)
        if x.dtype == dtype:
            return x
        if isinstance(x, np.ndarray):
            if x.size <= SMALL or dtype.itemsize <= x.itemsize:
                return x.astype(dtype)
        elif x.node and x.node.op == "Cast":
            [source] = x.node.inputs
            if source.dtype == dtype and np.can_cast(dtype, x.dtype):
                return source
        exact = {"saturate": 0} if dtype.name.startswith("float8") else {}
        return self("Cast", x, dtype=dtype, to=dtype, **exact)

    def reduce(self, op: str, x: Operand, axes: Sequence[int]) -> Variable:
        """Reduce with keepdims. The axes became an input in opset 18, except for ReduceSum's, in 13."""
        return self(op, x, axes=list(axes)) if self.has(op, "axes") else self(op, x, ints(*axes))

    def sizes(self, sizes: Sequence[int]) -> Operand:
        """Return a vector of int64, which is a constant unless a size is open."""
        if not is_open(sizes):
            return ints(*sizes)
        parts = [self._computed(formula(n)) for n in sizes]
        return self("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def scalar(self, n: int) -> Operand:
        return self("Squeeze", self.sizes([n])) if is_open(n) else np.array(int(n), np.int64)

    def _computed(self, size: Formula) -> Operand:
        if isinstance(size, int):
            return ints(size)
        if isinstance(size, str):
            x, axis = self._axes[size]
            return self("Gather", self("Shape", x, dtype="int64"), ints(axis))
        a, b = map(self._computed, size[1:])
        if size[0] is operator.floordiv:  # Div rounds towards zero, but Mod has the sign that Python's has.
            return self("Div", self("Sub", a, self("Mod", a, b)), b)
        return self(_ARITHMETIC[size[0]], a, b)


def _numpy_type(dtype: Any) -> np.dtype:
    return dtypes.NUMPY[dtype] if isinstance(dtype, str) else dtype


@functools.cache
def _schema(op: str, opset: int) -> Any:
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@functools.cache
def _accepted_types(op: str, opset: int) -> frozenset[str]:
    return frozenset(_schema(op, opset).inputs[0].types)


@functools.cache
def _type_name(dtype: np.dtype) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
