"""`bind`, and its two listeners: a trace, which builds a graph, and tapes, which record ops for a vjp."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.core.array import Array, evaluate_on_host, execute
from keras_gpubackend.core.tensor import Tensor, TracedValueError
from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.primitives import infer

# Constants up to this size are folded while tracing, so that arithmetic on shapes gives concrete numbers.
FOLDED_ELEMENTS = 64


class _Listeners(threading.local):
    def __init__(self) -> None:
        self.trace: Trace | None = None
        self.tapes: list[Tape] = []


listeners = _Listeners()


def current_trace() -> Trace | None:
    return listeners.trace


@contextmanager
def outside_traces() -> Iterator[None]:
    """Within the block, run ops eagerly, hidden from the current trace and tapes."""
    trace, tapes = listeners.trace, listeners.tapes
    listeners.trace, listeners.tapes = None, []
    try:
        yield
    finally:
        listeners.trace, listeners.tapes = trace, tapes


class Trace:
    """Within `with Trace() as trace:`, `bind` records nodes. Traces nest, for loop bodies and branches.

    Besides its declared `arguments`, the graph takes the tensors that were closed over (`captures`) and the
    cells that were read (`reads`). Writes to cells are only recorded in `writes`, and the code that opened
    the trace turns them into outputs.
    """

    def __init__(self) -> None:
        self.parent = current_trace()
        self.arguments: list[ir.Value] = []
        self.captures: dict[int, tuple[Tensor, ir.Value]] = {}  # By id, since == on tensors is an op.
        self.reads: dict[Any, Tensor] = {}
        self.writes: dict[Any, Tensor] = {}

    def __enter__(self) -> Trace:
        listeners.trace = self
        return self

    def __exit__(self, *exception: object) -> None:
        listeners.trace = self.parent

    def argument(self, shape: ir.Shape, dtype: str) -> Tensor:
        self.arguments.append(ir.Value(tuple(shape), dtype))
        return Tensor(self.arguments[-1], self)

    def value_of(self, x: Tensor) -> ir.Value:
        """Return what stands for `x` in this trace's graph."""
        if x.trace is self:
            assert isinstance(x.value, ir.Value)
            return x.value
        if id(x) not in self.captures:
            if _is_small_constant(x) and not any(tape.follows(x) for tape in listeners.tapes):
                return ir.constant(x.array.numpy(), x.dtype)
            if x.trace and not self._is_inside(x.trace):
                raise _escaped(x)
            self.captures[id(x)] = x, ir.Value(x.shape, x.dtype)
        return self.captures[id(x)][1]

    def graph(self, outputs: Iterable[Tensor]) -> tuple[ir.Graph, list[Tensor]]:
        """Return the graph and its captured tensors. Its inputs are the arguments, captures, then reads."""
        values = [self.value_of(y) for y in outputs]
        captured = [value for _, value in self.captures.values()]
        inputs = [*self.arguments, *captured, *map(self.value_of, self.reads.values())]
        return ir.Graph(inputs, values), [x for x, _ in self.captures.values()]

    def _is_inside(self, other: Trace) -> bool:
        return self.parent is not None and (self.parent is other or self.parent._is_inside(other))


class Record(NamedTuple):
    op: str
    inputs: tuple[Tensor, ...]
    params: dict[str, Any]
    outputs: list[Tensor]
    origin: str


class Tape:
    """Within `with Tape() as tape:`, records each primitive that depends on a watched tensor."""

    def __init__(self, watch_cells: bool = False) -> None:
        self.trace = current_trace()
        self.records: list[Record] = []
        self.watch_cells = watch_cells  # Watch each trainable cell that is read, too.
        self.cells: dict[Any, list[Tensor]] = {}  # The watched cells, and the values read from each.
        self._followed: dict[int, Tensor] = {}

    def __enter__(self) -> Tape:
        listeners.tapes.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        listeners.tapes.remove(self)

    def watch(self, *tensors: Tensor) -> None:
        for x in tensors:
            if x.dtype in dtypes.FLOATS:
                self._followed[id(x)] = x

    def clear(self) -> None:
        self.records, self.cells, self._followed = [], {}, {}

    def follows(self, x: Tensor) -> bool:
        return id(x) in self._followed

    def note(
        self, op: str, inputs: tuple[Tensor, ...], params: dict[str, Any], outputs: list[Tensor]
    ) -> None:
        # What happens inside a nested trace reaches this tape as the one primitive that holds its graph.
        if ir.PRIMITIVES[op].blocks_gradient or not outputs or outputs[0].trace not in (None, self.trace):
            return
        if any(map(self.follows, inputs)) and any(y.dtype in dtypes.FLOATS for y in outputs):
            self.records.append(Record(op, inputs, params, outputs, ir.origin.get()))
            self.watch(*outputs)


def bind_many(op: str, /, *inputs: Tensor, **params: Any) -> list[Tensor]:
    """Apply a primitive: eagerly, or as a node of the current trace."""
    trace = listeners.trace
    if trace is None:
        outputs = [Tensor(y) for y in execute(op, [_array_of(x) for x in inputs], params)]
    elif _folds(op, inputs, params):
        outputs = [Tensor(y) for y in evaluate_on_host(op, [x.array for x in inputs], params)]
    else:
        outputs = [Tensor(y, trace) for y in ir.Node(op, list(map(trace.value_of, inputs)), params).outputs]
    for tape in listeners.tapes:
        tape.note(op, inputs, params, outputs)
    return outputs


def bind(op: str, /, *inputs: Tensor, **params: Any) -> Tensor:
    [output] = bind_many(op, *inputs, **params)
    return output


def rebind(node: ir.Node, inputs: Sequence[Tensor]) -> list[Tensor]:
    if (known := node.outputs[0].known) is not None:
        return [Tensor(Array.on_host(known))]
    return bind_many(node.op, *inputs, **node.params)


def replay(graph: ir.Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Bind a graph's nodes again, so that the current trace and tapes see them. JAX's is `eval_jaxpr`."""
    return graph.evaluate(arguments, rebind)


def _is_small_constant(x: Tensor) -> bool:
    return isinstance(x.value, Array) and x.value.is_on_host and x.size <= FOLDED_ELEMENTS


def _folds(op: str, inputs: Sequence[Tensor], params: dict[str, Any]) -> bool:
    if not all(map(_is_small_constant, inputs)) or ir.PRIMITIVES[op].kind is ir.Kind.CONTROL:
        return False
    shapes = [y.shape for y in infer(op, inputs, params)]
    return all(math.prod(shape) <= FOLDED_ELEMENTS and not ir.is_dynamic(*shape) for shape in shapes)


def _array_of(x: Tensor) -> Array:
    if x.trace:
        raise _escaped(x)
    return x.array


def _escaped(x: Tensor) -> TracedValueError:
    return TracedValueError(
        f"{x} was made inside a compiled function, loop or branch, and is used after it. "
        "Return it from there, or assign it to a keras.Variable."
    )
