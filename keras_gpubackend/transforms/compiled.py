"""Compiles a function as one program. The cells that it reads become inputs, and those it writes, outputs."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.compiler.templates import Templates
from keras_gpubackend.core import Tensor, Trace, ownership
from keras_gpubackend.core.array import Array, buffers_of, results_of, run
from keras_gpubackend.core.cell import array_of
from keras_gpubackend.engine.program import Program
from keras_gpubackend.process import gc_paused
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.execution.run import Assignment, Run, assign_atomically
from keras_gpubackend.transforms.narrowing import Narrowed, conversions
from keras_gpubackend.transforms.prune import pruned

ArgumentAxis = tuple[int, int]  # The position of an argument, and one of its axes.


class Compiled:
    """Traces `function` once, for arguments of `types`. Tracing changes no cell."""

    def __init__(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        types: Sequence[ir.Type],
        device: Device | None,
        templates: Templates | None = None,
    ) -> None:
        with gc_paused():
            with Trace() as trace:
                results = function([trace.argument(*type_) for type_ in types])
                outputs = [*results, *trace.writes.values()]
                graph, captures = trace.graph(y for y in outputs if y.trace)
            invariant = [True] * len(captures) + [cell not in trace.writes for cell in trace.reads]
            self.invariant = list(itertools.compress(itertools.count(len(types)), invariant))
            read_at = dict(zip(trace.reads, itertools.count(len(types) + len(captures))))
            computed: list[Any] = [
                cell for cell, y in zip([None] * len(results) + [*trace.writes], outputs) if y.trace
            ]
            # The cells that may be updated in place, by their positions among the graph's outputs.
            self._donors = {
                j: cell
                for j, cell in enumerate(computed)
                if cell in read_at and ownership.is_worth_donating(cell)
            }
            donations = [(read_at[cell], j) for j, cell in self._donors.items()]
            self.program = (
                Program(
                    self._rewritten(graph), device, self.invariant, donations=donations, templates=templates
                )
                if graph.outputs
                else None
            )
        self._inputs = graph.inputs
        self.reads, self.writes = list(trace.reads), list(trace.writes)
        self._captures = [x.array for x in captures]
        # An output that was known while tracing, such as the zero that resets a metric, needs no kernel.
        self._known = [(position, y.array) for position, y in enumerate(outputs) if not y.trace]
        for _, array in self._known:
            array.realize()
        self._result_count = len(results)
        self._has_run = False
        given = len(types) + len(captures)
        self.conversions = conversions(self.program.graph, given) if self.program else {}
        self._narrowed: dict[tuple[int, ...], Narrowed] = {}

    def _rewritten(self, graph: ir.Graph) -> ir.Graph:
        """Return the graph to compile. Outputs beyond those of `graph` are ignored."""
        return pruned(graph)

    def graph(self) -> ir.Graph:
        """Return the graph from `inputs` to the results, followed by the new values of the written cells."""
        graph = self.program.graph if self.program else ir.Graph(self._inputs, [])
        outputs = list(graph.outputs)
        for position, array in self._known:
            outputs.insert(position, ir.constant(array.numpy(), array.dtype))
        return ir.Graph(graph.inputs, outputs)

    def inputs(self, arguments: Sequence[Array]) -> list[Array]:
        return [*arguments, *self._captures, *map(array_of, self.reads)]

    def __call__(self, arguments: Sequence[Array]) -> list[Tensor]:
        device = self.program and self.program.device
        # The first run compiles. The lock keeps another thread's step from coming between reads and writes.
        with nullcontext() if self._has_run else gc_paused(), device.queue.lock if device else nullcontext():
            if device and self._donors:
                outputs = self._run_in_place(arguments, device)
            else:
                outputs = self._with_known(run(*self._prepared(arguments)) if self.program else [])
                assign_atomically(self._assignments(outputs))
        self._has_run = True
        return [Tensor(y) for y in outputs[: self._result_count]]

    def _run_in_place(self, arguments: Sequence[Array], device: Device) -> list[Array]:
        with device.running():
            program, started = self._start(arguments, device)
            output_of = dict(program.donations)
            cells = [self._donors[output_of[position]] for position in started.donated]
            # Building a model may leave garbage that holds its weights.
            ownership.unshare(cells, device, collects_garbage=not self._has_run)
            with device.queue.writing_in_place():
                buffers = started.results(ownership.take_buffers(cells, device))
                outputs = self._with_known(results_of(program, buffers))
                started.finish(self._assignments(outputs))
        return outputs

    def _start(self, arguments: Sequence[Array], device: Device) -> tuple[Program, Run]:
        """This is a function of its own so that its references to the inputs end with it."""
        program, inputs = self._prepared(arguments)
        return program, program.start(buffers_of(inputs, device))

    def _prepared(self, arguments: Sequence[Array]) -> tuple[Program, list[Array]]:
        """Return the program to run, and its inputs."""
        assert self.program
        inputs = self.inputs(arguments)
        on_host = tuple(position for position in self.conversions if inputs[position].is_on_host)
        if not (on_host and self.program.device):
            return self.program, inputs
        if on_host not in self._narrowed:
            chosen = {position: self.conversions[position] for position in on_host}
            self._narrowed[on_host] = Narrowed(self.program, chosen, fixed=self.invariant)
        return self._narrowed[on_host].program, self._narrowed[on_host].inputs(inputs)

    def _with_known(self, outputs: list[Array]) -> list[Array]:
        for position, array in self._known:
            outputs.insert(position, array)
        return outputs

    def _assignments(self, outputs: list[Array]) -> Iterable[Assignment]:
        return zip(self.writes, itertools.repeat("array"), outputs[self._result_count :])


class DynamicAxes:
    """Chooses which dimensions of a function's arguments are dynamic, and so stay out of kernel source.

    They are the first argument's leading axis, the `open_axes`, the axes that were seen to vary, and any axis
    with the same position and size as one of these. Sizes 0 and 1 stay static, because empty and broadcast
    axes give a different graph anyway.
    """

    def __init__(self) -> None:
        self._first_sizes: dict[tuple[tuple[int, ...], ArgumentAxis], int] = {}
        self._varying: set[ArgumentAxis] = set()

    def tag(self, arguments: Sequence[ir.Typed], open_axes: Collection[ArgumentAxis] = ()) -> list[ir.Type]:
        ranks = tuple(len(x.shape) for x in arguments)
        sizes = {(i, axis): n for i, x in enumerate(arguments) for axis, n in enumerate(x.shape)}
        for place, n in sizes.items():
            if self._first_sizes.setdefault((ranks, place), n) != n:
                self._varying.add(place)
        dynamic = {*itertools.islice(sizes, 1), *open_axes, *self._varying}
        dims: dict[tuple[int, int], int] = {}
        for (i, axis), n in sizes.items():
            if (i, axis) in dynamic and n > 1 and (axis, n) not in dims:
                name = (f"axis{axis}" if axis else "batch") + "_" * sum(a == axis for a, _ in dims)
                dims[axis, n] = ir.Dim.named(name, n)
        return [
            ir.Type(tuple(dims.get(key, key[1]) for key in enumerate(x.shape)), x.dtype) for x in arguments
        ]
