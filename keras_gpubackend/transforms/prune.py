"""Dead-code elimination for scans: drops unused carries and rows, which only a finished graph reveals."""

from collections.abc import Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.transforms.subgraph import Subgraph, needed


def pruned(graph: ir.Graph) -> ir.Graph:
    """Return an equivalent graph with the same inputs; `graph` itself if there is nothing to drop."""
    live, trimmed = set(graph.outputs), {}
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.outputs):
            continue
        if node.op == "scan" and (kept := _kept(node, live)):
            trimmed[node] = kept
            live.update(node.inputs[position] for position in kept[0])
        else:
            live.update(node.inputs)

    def copy(node: ir.Node, inputs: list[Any]) -> Sequence[ir.Value | None]:
        if live.isdisjoint(node.outputs):
            return [None] * len(node.outputs)
        if node not in trimmed:
            return ir.apply_many(node.op, *inputs, **node.params)
        operands, outputs = trimmed[node]
        body, carries = node.params["body"], node.params["carries"]
        changes = {
            "body": Subgraph([body.inputs[i] for i in operands], [body.outputs[i] for i in outputs]),
            "carries": sum(i < carries for i in operands),
            "sequences": sum(carries <= i < carries + node.params["sequences"] for i in operands),
        }
        results = ir.apply_many("scan", *(inputs[i] for i in operands), **node.params | changes)
        return [*map(dict(zip(outputs, results)).get, range(len(node.outputs)))]

    return ir.Graph(graph.inputs, graph.evaluate(graph.inputs, copy)) if trimmed else graph


def _kept(scan: ir.Node, live: set[ir.Value]) -> tuple[list[int], list[int]] | None:
    """Return the positions of the operands and outputs to keep, or None if no output can be dropped."""
    body, carries = scan.params["body"], range(scan.params["carries"])
    outputs = {position for position, y in enumerate(scan.outputs) if y in live}
    while True:
        used = needed(body.inputs, [body.outputs[position] for position in outputs])
        more = {position for position in carries if body.inputs[position] in used} - outputs
        if not more:
            operands = [i for i, x in enumerate(body.inputs) if x in used or (i in carries and i in outputs)]
            return (operands, sorted(outputs)) if len(outputs) < len(scan.outputs) else None
        outputs |= more
