"""A compiled function that is one record on an eager tape, and whose gradient is compiled too."""

import functools
import itertools
from collections.abc import Callable, Sequence

from keras_gpubackend import ir
from keras_gpubackend.compiler.templates import Templates
from keras_gpubackend.core import Tape, Tensor, lax, replay
from keras_gpubackend.core.array import suits_host
from keras_gpubackend.core.trace import Record, listeners, outside_traces
from keras_gpubackend.ir import dtypes
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.transforms.compiled import Compiled
from keras_gpubackend.transforms.gradient import backward, spread
from keras_gpubackend.transforms.rules import Gradients
from keras_gpubackend.transforms.subgraph import needed

# If eager mode would leave every op of a function to NumPy, its first runs do so too, and build no kernels.
RUNS_ON_HOST = 16
MAX_HOST_OPS = 12  # NumPy finishes this many small ops sooner than a device would, so it keeps them for good.


class Taped(Compiled):
    """Replaces an eager run of `function`. The gradient recomputes it, so a tape holds only its inputs."""

    def __init__(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        types: Sequence[ir.Type],
        device: Device | None,
        templates: Templates,
    ) -> None:
        super().__init__(function, types, device, templates)
        self._templates = templates
        self._device, self._runs = device, itertools.count()
        self._gradients: dict[object, tuple[Taped, list[bool]] | None] = {}
        nodes = self.program.graph.nodes if self.program else []
        self.is_small = all(suits_host(x.op, x.inputs, x.outputs, x.params) for x in nodes)
        self.ops = sum(bool(x.inputs) and x.kind is not ir.Kind.MARKER for x in nodes)
        if self.program and self.is_small:
            self.program.device, self._device = None, device if self.ops > MAX_HOST_OPS else None

    @functools.cached_property
    def _forward(self) -> ir.Graph:
        graph = self.graph()
        return ir.Graph(graph.inputs, graph.outputs[: self._result_count])

    @functools.cached_property
    def is_differentiable(self) -> bool:
        """An eager tape does not follow a value through an assignment, but this graph's gradient would."""
        graph = self.graph()
        used = needed(graph.inputs, graph.outputs[: self._result_count])
        written = zip(self.writes, graph.outputs[self._result_count :])
        return not any(y.dtype in dtypes.FLOATS and (cell.trainable or y in used) for cell, y in written)

    def apply(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        if self.program and next(self._runs) >= RUNS_ON_HOST:
            self.program.device = self._device
        if not listeners.tapes:
            return self([x.array for x in arguments])
        inputs = (*arguments, *map(Tensor, self._captures), *(cell.read() for cell in self.reads))
        outputs = self([x.array for x in arguments])
        for tape in listeners.tapes:
            tape.note("identity", inputs, {"vjp": self._vjp}, outputs)
        return outputs

    def _vjp(self, record: Record, cotangents: Gradients, wanted: Sequence[bool]) -> Gradients:
        given = tuple(x is not None for x in cotangents)
        operands = [*record.inputs, *(x for x in cotangents if x is not None)]
        if listeners.trace is None and all(type(tape) is Tape for tape in listeners.tapes):
            key = given, tuple(wanted), current_device()
            try:
                if key not in self._gradients:
                    with outside_traces():
                        self._gradients[key] = self._compiled_gradient(given, wanted)
                if found := self._gradients[key]:
                    return spread(found[0].apply(operands), found[1])
            except Exception:  # The gradient of a `while` needs values. A real error is raised again below.
                self._gradients[key] = None
        return self._gradient(operands, given, wanted)

    def _compiled_gradient(self, given: Sequence[bool], wanted: Sequence[bool]) -> tuple["Taped", list[bool]]:
        """Return the gradient as a function, and which of the inputs it has results for."""
        connected: list[bool] = []

        def gradient(operands: list[Tensor]) -> list[Tensor]:
            found = self._gradient(operands, given, wanted)
            connected.extend(x is not None for x in found)
            return [x for x in found if x is not None]

        values = [*self._forward.inputs, *itertools.compress(self._forward.outputs, given)]
        types = [ir.Type(x.shape, x.dtype) for x in values]
        return Taped(gradient, types, current_device(), self._templates), connected

    def _gradient(self, operands: list[Tensor], given: Sequence[bool], wanted: Sequence[bool]) -> Gradients:
        """`operands` are the inputs, followed by the cotangents that are `given`."""
        inputs, cotangents = list(map(lax.identity, operands[: len(wanted)])), operands[len(wanted) :]
        with Tape() as tape:
            tape.watch(*itertools.compress(inputs, wanted))
            outputs = replay(self._forward, inputs)
        found = backward(tape, outputs, spread(cotangents, given), list(itertools.compress(inputs, wanted)))
        return spread(found, wanted)  # type: ignore[arg-type]
