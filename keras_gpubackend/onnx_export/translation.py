"""Translates a graph to ONNX, node by node, and folds what depends only on constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_gpubackend import ir, reference
from keras_gpubackend.core import Tensor, Trace
from keras_gpubackend.core.labels import Label, labelling
from keras_gpubackend.core.trace import outside_traces
from keras_gpubackend.ir import Kind, dtypes
from keras_gpubackend.ir.open_sizes import is_open
from keras_gpubackend.onnx_export.builder import SMALL, Builder
from keras_gpubackend.onnx_export.graph import Graph, Operand, Variable
from keras_gpubackend.onnx_export.layout import View

# A rule takes (translator, node, *operands, **params) and returns the results. It may decline with None.
Rule = Callable[..., "View | Sequence[View] | None"]

# Few operators take these floats, so the file holds them in float32, and rounds after each op.
HELD_AS = dict.fromkeys(("bfloat16", "float8_e4m3fn", "float8_e5m2"), "float32")
# Runtimes can move these types, but lack much of their arithmetic. The results are cast back, and so wrap.
COMPUTED_AS = (
    HELD_AS | dict.fromkeys(("bool", "int8", "int16", "uint8", "uint16"), "int32") | {"uint32": "int64"}
)


def held_as(dtype: str) -> str:
    return HELD_AS.get(dtype, dtype)


def variable_for(x: ir.Typed) -> Variable:
    return Variable(dtypes.NUMPY[held_as(x.dtype)], x.shape)


class Translator(Builder):
    """`operators` has a rule for each primitive, and `labels` for each label."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        opset: int,
        operators: Mapping[str, Rule],
        labels: Mapping[str, Rule],
    ) -> None:
        super().__init__(inputs, opset)
        self._operators, self._labels = operators, labels

    def inline(self, graph: ir.Graph, arguments: Sequence[View]) -> list[View]:
        return graph.evaluate(arguments, self._translated)

    def expand(self, function: Callable[..., Any], operands: Sequence[View], **params: Any) -> list[View]:
        """Translate `function(*tensors, **params)`, which is written in simpler primitives."""
        return self.expand_as(
            [ir.Type(x.shape, x.dtype.name) for x in operands], function, operands, **params
        )

    def expand_as(
        self, types: Sequence[ir.Typed], function: Callable[..., Any], operands: Sequence[View], **params: Any
    ) -> list[View]:
        with outside_traces(), labelling(), Trace() as trace:
            results = function(*(trace.argument(x.shape, x.dtype) for x in types), **params)
            graph, captured = trace.graph([results] if isinstance(results, Tensor) else results)
        return self.inline(graph, [*operands, *(View.constant(x.array.numpy()) for x in captured)])

    def finish(self, results: Sequence[View]) -> Graph:
        """Make `results` the outputs of the graph that is being built, and return that graph."""
        self.graph.outputs = [self.output(self.held(y), y.shape) for y in results]
        return self.graph

    def held(self, x: View) -> Operand:
        return self.converted(x, held_as(x.dtype.name)).arranged(self)

    def converted(self, x: View, dtype: str) -> View:
        if x.dtype == dtypes.NUMPY[dtype]:
            return x
        return x._replace(data=self.cast(x.data, dtype), source=x.source and self.converted(x.source, dtype))

    def _translated(self, node: ir.Node, operands: list[View]) -> Sequence[View]:
        if isinstance(label := node.params.get("rule"), Label):
            is_folded = operands[0].is_constant and label.name != "operator"  # That labels a stand-in.
            rule = functools.partial(self._labels[label.name], **dict(label.params))
            return (not is_folded and self._applied(rule, node, operands[2:])) or operands[:1]
        if node.kind is Kind.MARKER:
            return operands[: len(node.outputs)]
        if any(n == 0 and not is_open(n) for y in node.outputs[:1] for n in y.shape) and not node.outputs[1:]:
            return [
                View.constant(np.zeros((), dtypes.NUMPY[y.dtype])).broadcast(y.shape) for y in node.outputs
            ]
        if folded := self._folded(node, operands):
            return folded
        rule = functools.partial(self._operators[node.op], **node.params)
        return self._applied(rule, node, operands) or self.inline(node.graphs[0], operands)

    def _applied(self, rule: Rule, node: ir.Node, operands: Sequence[View]) -> list[View] | None:
        only_moves = node.kind in (Kind.VIEW, Kind.CONTROL) or node.op in ("cast", "bitcast")
        wider = HELD_AS if only_moves else COMPUTED_AS
        operands = [self.converted(x, wider.get(x.dtype.name, x.dtype.name)) for x in operands]
        if (results := rule(self, node, *operands)) is None:
            return None
        if node.kind in (Kind.VIEW, Kind.CONTROL):
            return [results] if isinstance(results, View) else list(results)
        return [
            self.converted(self.converted(result, y.dtype), held_as(y.dtype))
            for result, y in zip(
                [results] if isinstance(results, View) else results, node.outputs, strict=True
            )
        ]

    def _folded(self, node: ir.Node, operands: list[View]) -> list[View] | None:
        """Compute a node of constants here, unless that would enlarge the file, as dequantizing does."""
        if not all(x.is_constant for x in operands) or node.op in ("broadcast", "transpose"):
            return None
        is_elementwise, shapes = node.kind is Kind.ELEMENTWISE, [x.shape for x in node.outputs]
        if is_elementwise:  # It is folded on one copy of what is broadcast.
            arrays: list[Any] = [x.arranged(self, unexpanded=range(len(x.shape))) for x in operands]
            shapes = [np.broadcast_shapes(*(x.shape for x in arrays))]
        elif (node.kind is Kind.CONTROL and node.graphs) or is_open(
            [*shapes, *(x.shape for x in operands), *node.params.values()]
        ):
            return None
        else:
            compact: list[Any] = [x.arranged(self, unexpanded=range(len(x.shape))) for x in operands]
            arrays = [np.broadcast_to(data, ir.to_static(x.shape)) for data, x in zip(compact, operands)]
        if node.op != "constant" and sum(map(math.prod, shapes)) > SMALL:
            stored = sum(np.asarray(x.data).nbytes for x in operands)
            new = sum(
                math.prod(shape) * dtypes.NUMPY[y.dtype].itemsize for shape, y in zip(shapes, node.outputs)
            )
            # Each of the two halves of a byte of packed weights is as large as the byte.
            unpacks = is_elementwise and {x.dtype for x in node.inputs + node.outputs} <= {"int8", "uint8"}
            if new > stored or unpacks:
                return None
        arrays = [x.astype(dtypes.NUMPY[value.dtype], copy=False) for x, value in zip(arrays, node.inputs)]
        results = reference.evaluate(node.op, arrays, node.params)
        return [View.constant(array).broadcast(y.shape) for array, y in zip(results, node.outputs)]
