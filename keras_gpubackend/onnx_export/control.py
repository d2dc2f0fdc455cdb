"""The rules for loops and branches. A body reads what does not change from the graph around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gpubackend import ir
from keras_gpubackend.onnx_export.graph import Graph, Variable
from keras_gpubackend.onnx_export.layout import View
from keras_gpubackend.onnx_export.translation import Translator, held_as, variable_for


def scan(
    t: Translator,
    node: ir.Node,
    *operands: View,
    body: ir.Graph,
    length: int,
    carries: int,
    sequences: int,
    reverse: bool,
) -> list[View]:
    count = carries + sequences
    given, inputs = [t.held(x) for x in operands[:count]], list(map(variable_for, body.inputs[:count]))
    if not sequences:  # Scan takes its number of steps from a sequence.
        given.append(t("Expand", np.zeros(1, np.float32), t.sizes([length])))
        inputs.append(variable_for(ir.Type((), "float32")))
    with t.subgraph(inputs):
        graph = t.finish(t.inline(body, [*_views(inputs[:count], body.inputs), *operands[count:]]))
    scanned = {"input": len(given) - carries, "output": len(node.outputs) - carries}
    backwards = {f"scan_{side}_directions": [1] * n for side, n in scanned.items() if reverse and n}
    return _results(t, "Scan", node, given, body=graph, num_scan_inputs=scanned["input"], **backwards)


def while_(t: Translator, node: ir.Node, *operands: View, test: ir.Graph, body: ir.Graph) -> list[View]:
    count = len(body.outputs)
    step, flag = (variable_for(ir.Type((), dtype)) for dtype in ("int64", "bool"))
    carries = list(map(variable_for, body.inputs[:count]))
    with t.subgraph([step, flag, *carries]):
        updated = t.inline(body, [*_views(carries, body.inputs), *operands[count:]])
        graph = t.finish([*t.inline(test, [*updated, *operands[count:]]), *updated])
    given = [np.array(np.iinfo(np.int64).max), *map(t.held, [*t.inline(test, operands), *operands[:count]])]
    return _results(t, "Loop", node, given, body=graph)


def cond(
    t: Translator, node: ir.Node, index: View, *operands: View, branches: Sequence[ir.Graph]
) -> list[View]:
    def choose(first: int) -> list[View]:
        if first == len(branches) - 1:
            return t.inline(branches[first], operands)
        graphs: dict[str, Graph] = {}
        with t.subgraph([]):
            graphs["else_branch"] = t.finish(t.inline(branches[first], operands))
        with t.subgraph([]):
            graphs["then_branch"] = t.finish(choose(first + 1))
        is_later = t("Greater", t.held(index), np.array(first, np.int32), dtype="bool")
        return _results(t, "If", node, [is_later], **graphs)

    return choose(0)


def _results(t: Translator, op: str, node: ir.Node, inputs: Sequence[Any], **attributes: Any) -> list[View]:
    return _views(t.node(op, inputs, [held_as(y.dtype) for y in node.outputs], **attributes), node.outputs)


def _views(variables: Sequence[Variable], types: Sequence[ir.Typed]) -> list[View]:
    return [View.of(x, type_.shape) for x, type_ in zip(variables, types)]
