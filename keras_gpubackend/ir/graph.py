"""Values, the nodes that compute them, and graphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np

from keras_gpubackend.ir import dtypes
from keras_gpubackend.ir.dim import Shape
from keras_gpubackend.ir.primitives import PRIMITIVES, Kind, Typed, infer
from keras_gpubackend.ir.primitives.base import Primitive

# The path of the running layer. It labels nodes for errors and the profiler, and never enters a kernel.
origin: ContextVar[str] = ContextVar("origin", default="")
INPUT = Primitive(Kind.MARKER, lambda: [])  # The `primitive` of a graph input, which has no node.
_serials = itertools.count()


class Value:
    """An output of a node, or an input of a graph, whose `node` is None. Values compare by identity."""

    __slots__ = ("_size", "dtype", "node", "shape")

    def __init__(self, shape: Shape, dtype: str, node: Node | None = None) -> None:
        self.shape, self.dtype, self.node = shape, dtype, node
        self._size: int | None = None

    @property
    def op(self) -> str:
        return self.node.op if self.node else "input"

    @property
    def primitive(self) -> Primitive:
        return self.node.primitive if self.node else INPUT

    @property
    def known(self) -> np.ndarray | None:
        """The NumPy array if this is a constant, or else None."""
        return self.node.params.get("value") if self.node and not self.node.inputs else None

    @property
    def size(self) -> int:
        if self._size is None:  # Multiplying dynamic dimensions is slow, and every pass asks for sizes.
            self._size = math.prod(self.shape)
        return self._size

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.NUMPY[self.dtype].itemsize

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


class Node:
    """A primitive applied to values, like an equation of a jaxpr. Nodes are immutable."""

    __slots__ = ("inputs", "kind", "op", "origin", "outputs", "params", "primitive", "serial")

    def __init__(self, op: str, inputs: Sequence[Value], params: dict[str, Any]) -> None:
        self.op, self.inputs, self.params = op, tuple(inputs), params
        self.primitive = PRIMITIVES[op]
        self.kind = self.primitive.kind
        self.outputs = tuple([Value(shape, dtype, self) for shape, dtype in infer(op, inputs, params)])
        self.origin = origin.get()
        self.serial = next(_serials)  # A node is made after its inputs, so this is a topological order.

    @property
    def graphs(self) -> list[Graph]:
        return graphs_of(self.primitive, self.inputs, self.params)

    @property
    def is_64_bit(self) -> bool:
        """Whether any operand or result has a 64-bit type."""
        return any(x.dtype in dtypes.TYPES_64_BIT for x in self.inputs + self.outputs)


def graphs_of(primitive: Primitive, operands: Sequence[Typed], params: dict[str, Any]) -> list[Graph]:
    """Return the bodies of a loop or a branch, or the decomposition of a composite."""
    if primitive.kind is Kind.CONTROL:
        return [x for x in (*params.values(), *params.get("branches", ())) if isinstance(x, Graph)]
    return [primitive.decomposition(*operands, **params)] if primitive.decomposition else []


def apply_many(op: str, /, *inputs: Value, **params: Any) -> tuple[Value, ...]:
    return Node(op, inputs, params).outputs


def apply(op: str, /, *inputs: Value, **params: Any) -> Value:
    [output] = Node(op, inputs, params).outputs
    return output


def constant(value: Any, dtype: str) -> Value:
    return apply("constant", value=np.asarray(value, dtypes.NUMPY[dtype]))


class Graph:
    """A function from `inputs` to `outputs`. Its nodes are those that the outputs need."""

    def __init__(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes in order of creation. The search stops at `inputs`, which may be in a larger graph."""
        inputs, found, waiting = set(self.inputs), set(), list(self.outputs)
        while waiting:
            value = waiting.pop()
            if value.node and value.node not in found and value not in inputs:
                found.add(value.node)
                waiting.extend(value.node.inputs)
        return sorted(found, key=lambda node: node.serial)

    def walk(self) -> Iterator[Node]:
        """Yield the nodes, each followed by the nodes of its subgraphs."""
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()

    def evaluate(
        self, arguments: Sequence[Any], step: Callable[[Node, list[Any]], Sequence[Any]]
    ) -> list[Any]:
        """Evaluate the graph on `arguments`, calling `step(node, operands)` for the results of each node.

        Interpreting, retracing, inlining and rewriting a graph are all this walk, each with its own `step`.
        """
        known = dict(zip(self.inputs, arguments, strict=True))
        last_reader = {value: node for node in self.nodes for value in node.inputs}
        for value in self.outputs:
            last_reader.pop(value, None)
        token = origin.set(outer := origin.get())
        try:
            for node in self.nodes:
                origin.set(node.origin or outer)
                known.update(zip(node.outputs, step(node, [known[x] for x in node.inputs]), strict=True))
                for value in node.inputs:
                    if last_reader.get(value) is node:
                        known.pop(value, None)
        finally:
            origin.reset(token)
        return [known[value] for value in self.outputs]

    def inline(self, arguments: Sequence[Value]) -> list[Value]:
        """Copy the nodes with `arguments` in place of the inputs, and return the new outputs."""
        return self.evaluate(arguments, lambda node, inputs: apply_many(node.op, *inputs, **node.params))

    def __str__(self) -> str:
        values = [*self.inputs, *(value for node in self.nodes for value in node.outputs)]
        names = {value: f"%{number}" for number, value in enumerate(values)}

        def declared(values: Iterable[Value]) -> str:
            return ", ".join(f"{names[x]}: {x.dtype}{list(x.shape)}" for x in values)

        lines = [f"graph({declared(self.inputs)})"]
        for node in self.nodes:
            params = [f"{key}={value}".replace("\n", "\n    ") for key, value in node.params.items()]
            arguments = ", ".join([names[x] for x in node.inputs] + params)
            lines.append(f"  {declared(node.outputs)} = {node.op}({arguments})")
        return "\n".join([*lines, f"  return {', '.join(names[x] for x in self.outputs)}"])
