"""An ONNX graph in memory. Constants are NumPy arrays, which nodes hold in place of a variable."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_gpubackend.ir import Shape


@dataclass(eq=False)
class Variable:
    """A result of a node, or an input of a graph. `shape` is None until some node needs it to be known."""

    dtype: np.dtype
    shape: Shape | None = None
    node: Node | None = None


Operand = Variable | np.ndarray


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Any]  # Operands, and None for an optional input that is left out.
    attributes: dict[str, Any]
    origin: str  # The path of its layer.
    outputs: list[Variable] = field(default_factory=list)
    # These are reported only if the results need the node. A labelled op leaves its primitives unused.
    refusal: str = ""
    is_demoted: bool = False  # It computes in float32 what the model computes in float64.

    @property
    def graphs(self) -> list[Graph]:
        return [x for x in self.attributes.values() if isinstance(x, Graph)]


@dataclass(eq=False)
class Graph:
    """The nodes are in topological order. A subgraph may read the variables of the graphs around it."""

    inputs: Sequence[Variable]
    nodes: list[Node] = field(default_factory=list)
    outputs: Sequence[Variable] = ()

    def walk(self) -> Iterator[Node]:
        """Yield the nodes, each preceded by the nodes of its subgraphs."""
        for node in self.nodes:
            for graph in node.graphs:
                yield from graph.walk()
            yield node

    def prune(self) -> list[Variable]:
        """Keep only the nodes that the outputs need, and return the variables that come from outside them.

        The new order is depth-first from the outputs, so it does not depend on the nodes that were dropped.
        """
        unseen, outside, self.nodes = set(self.nodes), [], []
        own, stack = frozenset(unseen), list[Node | Variable](self.outputs[::-1])
        while stack:
            x = stack.pop()
            if isinstance(x, Node):
                self.nodes.append(x)
            elif x.node not in own:
                outside.append(x)
            elif x.node and x.node in unseen:
                unseen.remove(x.node)
                reads = [*x.node.inputs, *(y for graph in x.node.graphs for y in graph.prune())]
                stack += [x.node, *(y for y in reversed(reads) if isinstance(y, Variable))]
        return outside


def first_difference(a: Graph, b: Graph) -> list[Node]:
    """Return the first nodes in which two graphs differ, or nothing if they would make the same file."""
    inputs = [
        [*g.inputs, *(x for node in g.walk() for sub in node.graphs for x in sub.inputs)] for g in (a, b)
    ]
    partners = dict(zip(*inputs))

    def are_same(x: Any, y: Any) -> bool:
        if type(x) is not type(y):
            return False
        if isinstance(x, Graph):
            return len(x.outputs) == len(y.outputs) and all(map(are_same, x.outputs, y.outputs))
        if isinstance(x, np.ndarray):
            return _are_equal(x, y)
        return partners.get(x) is y if isinstance(x, Variable) else x == y

    for m, n in zip(a.walk(), b.walk()):
        forms = [(node.op, len(node.inputs), len(node.outputs), *node.attributes) for node in (m, n)]
        parts = [[*node.inputs, *node.attributes.values()] for node in (m, n)]
        if forms[0] != forms[1] or not all(map(are_same, *parts)):
            return [m, n]
        partners.update(zip(m.outputs, n.outputs))
    for x, y in zip(a.outputs, b.outputs):
        if not are_same(x, y):
            return [z.node for z in (x, y) if z.node]
    return [] if len(a.outputs) == len(b.outputs) else a.nodes[-1:]


def identity_of(x: np.ndarray) -> Any:
    """Return a key that two constants share only if they are equal. It is valid while `x` is alive."""
    return x.dtype, x.shape, x.tobytes() if x.size <= 64 else (x.ctypes.data, x.strides)


def _are_equal(x: np.ndarray, y: np.ndarray) -> bool:
    bits = f"u{x.itemsize}"
    return identity_of(x) == identity_of(y) or (
        x.dtype == y.dtype and np.array_equal(x.view(bits), y.view(bits))
    )
