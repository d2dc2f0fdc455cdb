"""A graph builder that rewrites each node into primitives for which the target has skeletons."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.ir import Kind, Value, dtypes, nominal
from keras_gpubackend.ir.builder import Builder, without_reshapes
from keras_gpubackend.target import Target

MAX_PACKED_BYTES = 2**27


class Lowering(Builder):
    """A rule in `expansions` takes this builder and a node's arguments. It returns None to decline.

    A composite is decomposed unless the target has a skeleton that accepts it. `invariant` holds the values
    that stay the same over many runs, such as the weights during inference.
    """

    def __init__(
        self,
        target: Target,
        expansions: Mapping[str, Callable[..., Any]],
        invariant: set[Value],
        predicts: bool,
        in_loop: bool = False,
    ) -> None:
        super().__init__()
        self.target, self._expansions, self.invariant, self.predicts = target, expansions, invariant, predicts
        self.in_loop, self._full_target = in_loop, target
        # Whether the weights are so many that packed copies of them would cost too much memory.
        self.has_large_weights = sum(nominal(x.nbytes) for x in invariant) > MAX_PACKED_BYTES
        self.source_ops: set[str] = set()  # Those of the graphs being lowered, so that a rule can look ahead.

    def graph(self, graph: ir.Graph, arguments: Sequence[Value]) -> list[Value]:
        self.source_ops.update(node.op for node in graph.nodes)
        return super().graph(graph, arguments)

    def node(self, op: str, inputs: Sequence[Value], params: dict[str, Any]) -> Sequence[Value]:
        """While a node with 64-bit operands is expanded, `target` has only the skeletons that take them."""
        outer, self.target = self.target, self._full_target
        if any(x.dtype in dtypes.TYPES_64_BIT for x in inputs) and ir.PRIMITIVES[op].kind is not Kind.CONTROL:
            self.target = self.target.for_64_bits
        outputs = self._expanded(op, inputs, params)
        self.target = outer
        return outputs

    def _expanded(self, op: str, inputs: Sequence[Value], params: dict[str, Any]) -> Sequence[Value]:
        expand, decomposition = self._expansions.get(op), ir.PRIMITIVES[op].decomposition
        if decomposition and self.target.offers(op) and all(x.size for x in inputs):
            expand = self.target.skeletons[op].lower
            if not expand:
                return self.unexpanded(op, *inputs, **params)
        if expand and (expanded := expand(self, *inputs, **params)) is not None:
            return expanded if isinstance(expanded, list) else [expanded]
        if decomposition:
            return self.graph(decomposition(*inputs, **params), inputs)
        return self.unexpanded(op, *inputs, **params)

    def unexpanded(self, op: str, /, *inputs: Value, **params: Any) -> list[Value]:
        """Make a node without expanding it."""
        outputs = ir.apply_many(op, *inputs, **params)
        if all(x in self.invariant or x.known is not None for x in inputs):
            self.invariant.update(outputs)
        return list(outputs)

    def stored(self, x: Value) -> Value:
        """Return `x` materialized in a buffer of its own."""
        return x if without_reshapes(x).op in ("input", "store", "merge") else self("store", x)

    def widened(self, x: Value) -> Value:
        """Return `x` in a type of 32 bits or more."""
        return self.cast(x, dtypes.accumulator(x.dtype))

    def sum(self, x: Value, axes: Collection[int]) -> Value:
        return self("reduce", x, op="sum", axes=tuple(axes))

    def take(self, x: Value, indices: Value) -> Value:
        """Return `x[r, indices[r, i]]`."""
        return self.reshape(self("gather", self.reshape(x, *x.shape, 1), indices), *indices.shape)
