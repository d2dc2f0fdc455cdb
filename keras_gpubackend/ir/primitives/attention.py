"""What attention does between its two products."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

LOWEST = float(np.finfo("float32").min)
# Finite, so that a query that may attend to nothing gets the mean of the values and not NaN.
MASKED = 0.7 * LOWEST
Operand = TypeVar("Operand", bound=Any)


class Pattern(NamedTuple):
    """How scores become weights, with the `extras`, which broadcast to (batch, heads, queries, keys).

    Those are told apart by dtype. A float one is a bias, and a bool one a mask. Three of uint32 are
    dropout's: the words of a key, and the counter of each row's first draw.
    """

    is_causal: bool = False
    window: int | None = None  # A query sees only the keys that are nearer than this.
    cap: float | None = None  # Scores become tanh(scores / cap) * cap, before the bias.
    zeroes: bool = False  # A query that may attend to nothing gets zeros. There is then no bias.
    keep: float = 1.0  # The share of the weights that dropout leaves.

    @property
    def is_banded(self) -> bool:
        """Whether positions alone mask some pairs."""
        return self.is_causal or self.window is not None

    @property
    def highest_kept(self) -> int:
        """The highest random word that `random.dropout` keeps: it takes the upper 23 bits as a fraction."""
        return math.ceil(float(np.float32(self.keep)) * 2**23) * 2**9 - 1


def by_role(extras: Sequence[Operand]) -> list[list[Operand]]:
    """Return the biases, the masks, and dropout's operands."""
    return [[x for x in extras if x.dtype.startswith(kind)] for kind in ("float", "bool", "uint")]
