"""A builder that makes only what a target has skeletons for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.ir import Kind, Value, dtypes
from keras_gpubackend.ir.builder import Builder, without_reshapes
from keras_gpubackend.target import Target


class Lowering(Builder):
    """Each of `expansions` takes this and a primitive's arguments, and returns its results or else None.

    A composite stays whole if the target has a skeleton for it that does not decline, and else is decomposed.
    `invariant` holds the values that stay the same over many runs.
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
        self.in_loop, self._whole_target = in_loop, target

    def node(self, op: str, inputs: Sequence[Value], params: dict[str, Any]) -> Sequence[Value]:
        """While a node of 64-bit operands is expanded, `target` offers only what suits those."""
        is_wide = (
            any(x.dtype in dtypes.TYPES_64_BIT for x in inputs) and ir.PRIMITIVES[op].kind is not Kind.CONTROL
        )
        outer, self.target = self.target, self._whole_target.for_64_bits if is_wide else self._whole_target
        outputs = self._expanded(op, inputs, params)
        self.target = outer
        return outputs

    def _expanded(self, op: str, inputs: Sequence[Value], params: dict[str, Any]) -> Sequence[Value]:
        expand, decomposition = self._expansions.get(op), ir.PRIMITIVES[op].decomposition
        if decomposition and self.target.offers(op) and all(x.size for x in inputs):
            expand = self.target.skeletons[op].lower or (
                lambda build, *xs, **params: build.unexpanded(op, *xs, **params)
            )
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
        """Return `x` as a value that has a buffer of its own."""
        return x if without_reshapes(x).op in ("input", "store", "merge") else self("store", x)

    def widened(self, x: Value) -> Value:
        """Return `x` in a type of 32 bits or more."""
        return self.cast(x, dtypes.accumulator(x.dtype))

    def sum(self, x: Value, axes: Collection[int]) -> Value:
        return self("reduce", x, op="sum", axes=tuple(axes))

    def take(self, x: Value, places: Value) -> Value:
        """Return `x[r, places[r, i]]`."""
        return self.reshape(self("gather", self.reshape(x, *x.shape, 1), places), *places.shape)
