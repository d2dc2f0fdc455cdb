"""Compiles the stages of generation for a KerasHub model, and decides which of them its sampler allows."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor
from keras_gpubackend.core.array import Array, buffers_of, results_of
from keras_gpubackend.engine.program import Program as DeviceProgram
from keras_gpubackend.generation.loop import CAPACITIES, Program, Stage, Stages, run_in_place
from keras_gpubackend.ir import Type, dtypes
from keras_gpubackend.ir.builder import Builder
from keras_gpubackend.process import gc_paused
from keras_gpubackend.runtime.device import Buffer, Device
from keras_gpubackend.runtime.execution.run import assign_atomically
from keras_gpubackend.runtime.selection import current_device
from keras_gpubackend.src.convert import virtual_zeros
from keras_gpubackend.src.generation import tracing
from keras_gpubackend.src.generation.cache import CacheLayout
from keras_gpubackend.src.jit import Jit
from keras_gpubackend.transforms.compiled import Compiled

UNREAD = [Type((), "float32")] * 2
# With these layers the result for a position depends on `max_length`, once that exceeds their attribute.
LENGTH_LIMITS = {
    "PositionEmbedding": "sequence_length",
    "Phi3SuScaledRotaryEmbedding": "pretraining_sequence_length",
}


class _Simplified(Compiled):
    def _rewritten(self, graph: ir.Graph) -> ir.Graph:
        """Cancel the stacking and slicing of the cache, before lowering would store so many parts."""
        graph = super()._rewritten(graph)
        return ir.Graph(graph.inputs, Builder().graph(graph, graph.inputs))


class LengthJit(Jit):
    """The length is dynamic. The batch size is static, because matmuls with few rows have special kernels."""

    def _build(self, function: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> Compiled:
        lengths = dict.fromkeys(x.shape[1] for x in tensors if x.ndim == 2 and x.shape[1] > 1)
        dims = {n: ir.Dim.named(f"length{number}", n) for number, n in enumerate(lengths)}
        shapes = [(x.shape[0], dims.get(x.shape[1], x.shape[1])) if x.ndim == 2 else x.shape for x in tensors]
        types = [Type(s, x.dtype) for s, x in zip(shapes, tensors)]
        return _Simplified(function, types, current_device(), self._templates)


class Traced(NamedTuple):
    """One stage. The inputs of its graph are its arguments, and then those of `compiled.inputs([])`."""

    compiled: Compiled
    graph: ir.Graph
    arguments: int
    donations: list[tuple[int, int]]
    unread: list[bool]  # Whether it needs the prompt's cache, and its hidden states, which it is not given.
    loop: str | None

    @property
    def results(self) -> list[Type]:
        outputs = self.graph.outputs[: len(self.graph.outputs) - len(self.compiled.writes)]
        return [Type(ir.to_static(y.shape), y.dtype) for y in outputs]


class Tracer:
    """The traces and programs of one model, which last from call to call."""

    def __init__(self, model: Any) -> None:
        names = ("prefill", "begin", "decode", "widen", "resume", "end")
        self.jits = {name: LengthJit(getattr(tracing, name)) for name in names}
        self.traced: weakref.WeakKeyDictionary[Compiled, Any] = weakref.WeakKeyDictionary()
        self.programs: weakref.WeakKeyDictionary[Compiled, DeviceProgram] = weakref.WeakKeyDictionary()
        layers = model.backbone._flatten_layers()
        limits = [getattr(x, name) for x in layers if (name := LENGTH_LIMITS.get(type(x).__name__))]
        self.limit: int = min(limits, default=CAPACITIES[-1])


class ModelStages(Stages):
    def __init__(
        self,
        model: Any,
        tracer: Tracer,
        layout: CacheLayout,
        mask: Type,
        stop_ids: Sequence[int] | None,
        prompt_length: int,
    ) -> None:
        """`mask` is the type of the padding mask, whose shape is (batch, max_length)."""
        self._model, self._tracer, self._layout, self._mask = model, tracer, layout, mask
        self.stop_ids: tuple[int, ...] | None = None if stop_ids is None else tuple(stop_ids)
        self.capacities = [*(n for n in CAPACITIES if n < tracer.limit), tracer.limit]
        self.parts = len(layout.types(1))
        # A recurrent state cannot be rewound, and GPT-NeoX rotates every call's queries from position 0.
        self.reads_in_chunks = not (layout.is_recurrent or type(model.backbone).__name__ == "GPTNeoXBackbone")
        self._keeps_hidden, max_length = False, mask.shape[1]
        if not type(model.sampler).__module__.startswith("keras_hub."):  # It may look at the length.
            self.length = max_length
        self._found: dict[Stage, Traced] = {}
        self._adapt_to_sampler(prompt_length, max_length)

    @property
    def device(self) -> Device:  # type: ignore[override]
        device = current_device()
        assert device
        return device

    def _adapt_to_sampler(self, prompt_length: int, max_length: int) -> None:
        def traced(name: str) -> Traced:
            return self.traced(Stage(name, self.first_capacity(prompt_length, max_length)))

        loop = traced("begin").loop
        if not loop or any(any(traced(name).unread) for name in ("decode", "end")):
            self.has_loop, self.length, loop = False, max_length, None
            self._found.clear()
        self.is_incremental = tracing.is_incremental(loop)
        if traced("begin" if loop else "end").unread[1]:
            self._keeps_hidden = True
            self._found.clear()

    def cache_bytes(self, capacity: int) -> list[int]:
        return [math.prod(x.shape) * dtypes.NUMPY[x.dtype].itemsize for x in self._prompt_cache(capacity)]

    def version(self, stage: Stage) -> Any:
        compiled = self.traced(stage).compiled
        return compiled, [weakref.ref(cell.array) for cell in compiled.reads]

    def program(self, stage: Stage) -> Program:
        traced, device, programs = self.traced(stage), self.device, self._tracer.programs
        # No weight counts as invariant, since a packed copy of them all would double the memory.
        if traced.compiled not in programs:
            programs[traced.compiled] = DeviceProgram(traced.graph, device, donations=traced.donations)
        program, compiled, count = programs[traced.compiled], traced.compiled, len(traced.results)
        # Finding hundreds of weights takes a tenth of a token's time, so only written ones are found again.
        with device.running():
            weights = buffers_of(compiled.inputs([]), device)
        first, writes = len(weights) - len(compiled.reads), set(compiled.writes)
        changing = {n: cell for n, cell in enumerate(compiled.reads, first) if cell in writes}

        def run(arguments: list[Buffer]) -> list[Buffer]:
            with gc_paused():
                for n, cell in changing.items():
                    weights[n] = cell.array.buffer(device)
                outputs = run_in_place(program.start, arguments, weights, device)
            if compiled.writes:
                written: list[Array] = results_of(program, outputs)[count:]
                assign_atomically((cell, "array", x) for cell, x in zip(compiled.writes, written))
            return outputs[:count]

        return Program(run, traced.results)

    def traced(self, stage: Stage) -> Traced:
        if stage not in self._found:
            self._found[stage] = self._trace(stage)
        return self._found[stage]

    def _trace(self, stage: Stage) -> Traced:
        name, capacity, chunk = stage
        previous = max((n for n in self.capacities if n < capacity), default=0)
        keeps_hidden = self._keeps_hidden and (name in ("prefill", "begin") or not self.has_loop)
        static: list[Any] = [self._model, tracing.Call(self.stop_ids, capacity, keeps_hidden)]
        inputs = self._inputs(self.length or capacity)
        if name == "prefill":
            static += [chunk, self.reads_in_chunks]
            types = [self._prompt_cache(capacity), self._inputs(capacity), Type((), "int32")]
        elif name == "widen":
            types = [self._state(previous)[: self.parts]]
        elif name == "resume":
            types = [self._state(previous)[self.parts :], inputs]
        else:
            static += [self.has_loop] * (name == "end")
            is_first = name == "begin" or not self.has_loop
            types = [self._prompt_cache(capacity) if is_first else self._state(capacity), inputs, UNREAD]
        zeros = functools.cache(virtual_zeros)  # The layers' caches are alike.
        tensors = [zeros(*x) if isinstance(x, Type) else [zeros(*y) for y in x] for x in types]
        compiled, (leaves, _) = self._tracer.jits[name].compiled_for(*static, *tensors)
        if compiled not in self._tracer.traced:
            count = sum(1 if isinstance(x, Type) else len(x) for x in types)
            graph, unread = _without_unread(compiled.graph(), count, types[-1] is UNREAD)
            updated = len(types[0]) if name == "prefill" else self.parts if name == "decode" else 0
            loop = next((x for x in leaves if isinstance(x, str)), None)
            facts = graph, count - len(unread), [(n, n) for n in range(updated)], unread, loop
            self._tracer.traced[compiled] = facts
        return Traced(compiled, *self._tracer.traced[compiled])

    def _inputs(self, length: int) -> list[Type]:
        return [Type((self._mask.shape[0], length), dtype) for dtype in ("int32", self._mask.dtype)]

    def _prompt_cache(self, capacity: int) -> list[Type]:
        shape = tracing.hidden_shape(self._model, self._mask.shape[0], capacity)
        return self._layout.types(capacity) + [Type(shape, self._model.compute_dtype)] * self._keeps_hidden

    def _state(self, capacity: int) -> list[Type]:
        return self.traced(Stage("begin", capacity)).results[:-1]


def _without_unread(graph: ir.Graph, arguments: int, has_unread: bool) -> tuple[ir.Graph, list[bool]]:
    """Remove the last two arguments, and say of each whether the results depend on it."""
    if not has_unread:
        return graph, []
    unread = graph.inputs[arguments - len(UNREAD) : arguments]
    used = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)}
    rest = [x for x in graph.inputs if x not in unread]
    return ir.Graph(rest, graph.outputs), [x in used for x in unread]
