"""Moves the casts of 64-bit inputs out of a program, so that the host does them before it uploads the data.

NumPy creates float64 and int64 by default, and a model usually just casts them to 32 bits. Its program then
needs neither type, which some devices lack, and half as many bytes are uploaded.
"""

from collections.abc import Collection, Mapping, Sequence

from keras_gpubackend import reference
from keras_gpubackend.core.array import Array, is_conversion
from keras_gpubackend.engine.program import Program
from keras_gpubackend.ir import Graph, Value, dtypes
from keras_gpubackend.ir.builder import Builder, number


def conversions(graph: Graph, count: int) -> dict[int, Graph]:
    """Return, by position, the subgraph that narrows each 64-bit value among the first `count` inputs.

    An input is left out if `graph` does anything else with it.
    """
    wide = {position: x for position, x in enumerate(graph.inputs[:count]) if x.dtype in dtypes.TYPES_64_BIT}
    return {position: Graph([x], ends) for position, x in wide.items() if (ends := _narrowed(graph, x))}


def _narrowed(graph: Graph, x: Value) -> list[Value]:
    wide, ends = {x}, list[Value]()
    for node in graph.nodes:
        if not wide.isdisjoint(node.inputs):
            if not is_conversion(node.op) or any(y not in wide and number(y) is None for y in node.inputs):
                return []
            wide.update(y for y in node.outputs if y.dtype in dtypes.TYPES_64_BIT)
            ends += [y for y in node.outputs if y not in wide]
    return ends if wide.isdisjoint(graph.outputs) else []


class Narrowed:
    """`program` with its `conversions` on the host. The inputs at the positions `fixed` never change."""

    def __init__(self, program: Program, conversions: Mapping[int, Graph], fixed: Collection[int]) -> None:
        whole, self._fixed, self._results = program.graph, fixed, dict[int, list[Array]]()
        self._others = [position for position in range(len(whole.inputs)) if position not in conversions]
        # This maps each value at which the device's graph starts to the input that replaces it.
        new_inputs = {x: Value(x.shape, x.dtype) for x in map(whole.inputs.__getitem__, self._others)}
        self._conversions, sources = dict[int, Graph](), list(self._others)
        for position, graph in conversions.items():
            results = Builder().graph(graph, graph.inputs)  # The loss and each metric cast the labels alike.
            inputs = {y: Value(y.shape, y.dtype) for y in results}
            new_inputs.update(zip(graph.outputs, map(inputs.__getitem__, results)))
            self._conversions[position] = Graph(graph.inputs, inputs)
            sources += [position] * len(inputs)
        rest = Graph(
            dict.fromkeys(new_inputs.values()),
            Graph(new_inputs, whole.outputs).inline(list(new_inputs.values())),
        )
        invariant = [place for place, source in enumerate(sources) if source in program.invariant]
        donations = [(sources.index(source), output) for source, output in program.donations]
        self.program = Program(
            rest, program.device, invariant, donations=donations, templates=program.templates
        )

    def inputs(self, inputs: Sequence[Array]) -> list[Array]:
        """Given the inputs of the whole program, return those of `self.program`."""
        arrays = [inputs[position] for position in self._others]
        for position in self._conversions:
            arrays += self._results.get(position) or self._converted(position, inputs[position])
        return arrays

    def _converted(self, position: int, x: Array) -> list[Array]:
        graph, device = self._conversions[position], self.program.device
        if len(graph.nodes) == 1:  # The usual single cast takes less time than a walk through its graph.
            results = reference.evaluate(graph.nodes[0].op, [x.numpy()], graph.nodes[0].params)
        else:
            results = reference.run(graph, [x.numpy()])
        if position in self._fixed:
            return self._results.setdefault(position, list(map(Array.on_host, results)))
        assert device
        return [Array.of_batch(device, y) for y in results]
