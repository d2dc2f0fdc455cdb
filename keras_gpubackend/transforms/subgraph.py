"""Closure conversion: traces Python functions into the closed graphs that control-flow primitives hold."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.core import Cell, Tensor, Trace


class Subgraph(ir.Graph):
    """A graph that compares by structure, so that an eager loop is compiled only once."""

    @staticmethod
    def between(inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]) -> "Subgraph":
        """Copy the part of a graph that leads from `inputs`, which may be any of its values, to `outputs`."""
        part = ir.Graph(inputs, outputs)
        fresh = [ir.Value(x.shape, x.dtype) for x in part.inputs]
        return Subgraph(fresh, part.inline(fresh))

    @cached_property
    def _structure(self) -> Hashable:
        values = [*self.inputs, *(y for node in self.nodes for y in node.outputs)]
        number = {value: position for position, value in enumerate(values)}.__getitem__
        nodes = tuple((node.op, *map(number, node.inputs), _params_key(node)) for node in self.nodes)
        return tuple((x.shape, x.dtype) for x in self.inputs), nodes, tuple(map(number, self.outputs))

    def __hash__(self) -> int:
        return hash(self._structure)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Subgraph) and self._structure == other._structure)


def _params_key(node: ir.Node) -> Hashable:
    if (known := node.outputs[0].known) is not None:
        return known.shape, known.dtype, known.tobytes()
    return tuple(item for item in node.params.items() if item[0] != "rule")  # A vjp rule changes no result.


class Closed(NamedTuple):
    """Each graph maps (*state, *arguments, *closure) to (*state, *results).

    `state` holds the values of the `written` cells. `closure` holds the tensors from outside that any of
    the functions used, and the values of the cells that they only read.
    """

    graphs: list[Subgraph]
    written: list[Cell]
    state: list[Tensor]
    closure: list[Tensor]

    def commit(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Write the state among `outputs` to its cells, and return the results."""
        for cell, y in zip(self.written, outputs):
            cell.write(y)
        return list(outputs[len(self.written) :])


def close(functions: Sequence[Callable[..., Sequence[Tensor]]], types: Sequence[ir.Typed] = ()) -> Closed:
    """Trace each function once, on arguments of `types`, into graphs that share one signature."""
    traces, results = [], []
    for function in functions:
        with Trace() as trace:
            outputs = function(*(trace.argument(x.shape, x.dtype) for x in types))
        writes = {cell: trace.value_of(y) for cell, y in trace.writes.items()}
        traces.append(trace)
        results.append((writes, [trace.value_of(y) for y in outputs]))
    written = {cell: None for trace in traces for cell in trace.writes}
    read = {cell: None for trace in traces for cell in trace.reads if cell not in written}
    captured = {key: x for trace in traces for key, (x, _) in trace.captures.items()}

    def input_for(trace: Trace, cell: Cell) -> ir.Value:
        if cell in trace.reads:
            return trace.value_of(trace.reads[cell])
        return ir.Value(cell.array.shape, cell.array.dtype)

    graphs = []
    for trace, (writes, values) in zip(traces, results):
        state = {cell: input_for(trace, cell) for cell in written}
        closure = [
            trace.captures[key][1] if key in trace.captures else ir.Value(x.shape, x.dtype)
            for key, x in captured.items()
        ]
        inputs = [*state.values(), *trace.arguments, *closure, *(input_for(trace, cell) for cell in read)]
        graphs.append(Subgraph(inputs, [*(state | writes).values(), *values]))
    closure_tensors = [*captured.values(), *(cell.read() for cell in read)]
    return Closed(graphs, list(written), [cell.read() for cell in written], closure_tensors)


def needed(inputs: Iterable[ir.Value], outputs: Sequence[ir.Value]) -> set[ir.Value]:
    """Return the values that are read on the way from `inputs` to `outputs`, and the outputs."""
    return {*outputs, *(x for node in ir.Graph(inputs, outputs).nodes for x in node.inputs)}
