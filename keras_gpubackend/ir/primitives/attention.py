"""What attention does between its two matmuls: the soft cap, biases, masks and dropout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

LOWEST = float(np.finfo("float32").min)
# The score of a masked pair is finite, so that a fully masked query gets the mean of the values and not NaN.
MASKED = 0.7 * LOWEST


class Pattern(NamedTuple):
    """The static options of an attention node.

    The node's inputs are the query, key, value and scale, and then the `extras`, which broadcast to
    (batch, heads, queries, keys). A float extra is a bias, and a bool one is a mask. Three of uint32 are for
    dropout: the two words of the random key, and the counter of each row's first random number.
    """

    is_causal: bool = False
    window: int | None = None  # A query attends only to the keys that are nearer than this.
    soft_cap: float | None = None  # Scores become tanh(scores / soft_cap) * soft_cap, before the bias.
    zero_masked_rows: bool = False  # A fully masked query gets zeros. This is never combined with a bias.
    keep: float = 1.0  # The probability that dropout keeps a weight.

    @property
    def masks_by_position(self) -> bool:
        return self.is_causal or self.window is not None


def of_kind(extras: Sequence[Any], kind: str) -> list[Any]:
    """Return the biases ("float"), the masks ("bool") or dropout's operands ("uint")."""
    return [x for x in extras if x.dtype.startswith(kind)]


class ScoreMod(NamedTuple):
    """Applies a `Pattern` to some query-key pairs. The composites and all the fused kernels use this code.

    `ops` has the elementwise functions: it is `lax` for tensors, or a `KernelOps` for C expressions.
    """

    pattern: Pattern
    ops: Any
    extras: Sequence[Any]
    query_index: Any
    key_index: Any
    read: Callable[[Any], Any] = lambda x: x  # Returns an extra's elements at these pairs.

    def _read(self, kind: str) -> list[Any]:
        return list(map(self.read, of_kind(self.extras, kind)))

    def cap_and_bias(self, scores: Any) -> tuple[Any, Any]:
        """Return the new scores, and the tanh that `cap_gradient` needs, which is None without a cap."""
        ops, cap, tanh = self.ops, self.pattern.soft_cap, None
        if cap is not None:
            tanh = ops.tanh(ops.mul(scores, 1 / cap))
            scores = ops.mul(tanh, cap)
        return functools.reduce(ops.add, self._read("float"), scores), tanh

    def cap_gradient(self, d_scores: Any, tanh: Any) -> Any:
        ops = self.ops
        return d_scores if tanh is None else ops.mul(d_scores, ops.sub(1, ops.mul(tanh, tanh)))

    def causal_condition(self) -> Any:
        return self.ops.le(self.key_index, self.query_index)

    def conditions(self, with_causal: bool = True) -> list[Any]:
        """Return the conditions that must all hold for a pair to be attended to."""
        ops, conditions = self.ops, self._read("bool")
        if self.pattern.is_causal and with_causal:
            conditions.append(self.causal_condition())
        if self.pattern.window is not None:
            conditions.append(ops.lt(ops.abs(ops.sub(self.query_index, self.key_index)), self.pattern.window))
        return conditions

    def mask(self, scores: Any, conditions: Sequence[Any]) -> Any:
        for condition in conditions:
            scores = self.ops.select(condition, scores, MASKED)
        return scores

    def dropout(self, *values: Any) -> Sequence[Any]:
        """Drop the same elements as `random.dropout`, which takes a word's upper 23 bits as a fraction."""
        if not (words := self._read("uint")):
            return values
        ops, keep, (high, low, first_counter) = self.ops, self.pattern.keep, words
        bits = ops.threefry(high, low, ops.add(first_counter, ops.cast(self.key_index, "uint32")))
        is_kept = ops.le(bits, math.ceil(float(np.float32(keep)) * 2**23) * 2**9 - 1)
        return [ops.select(is_kept, ops.mul(x, 1 / keep), 0) for x in values]
