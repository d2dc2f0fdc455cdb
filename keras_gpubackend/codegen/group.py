"""A fusion group: the nodes of one kernel, as the fusion pass hands them to a skeleton."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from keras_gpubackend.ir import Node, Shape, Value
from keras_gpubackend.ir.dim import is_one


class Domain(NamedTuple):
    """A reduction's iteration space. Adjacent reduced or kept axes are merged, and size 1 is dropped."""

    shape: Shape
    reduced: tuple[bool, ...]
    chunk: int  # If not 0, each run of this many elements gives a partial result.

    @staticmethod
    def of(node: Node) -> "Domain":
        shape, reduced = node.inputs[0].shape, node.params["axes"]
        runs = groupby((axis for axis, n in enumerate(shape) if not is_one(n)), lambda axis: axis in reduced)
        merged = [(math.prod(shape[axis] for axis in run), flag) for flag, run in runs]
        return Domain(tuple(n for n, _ in merged), tuple(x for _, x in merged), node.params.get("chunk", 0))

    def extents(self, reduced: bool) -> Shape:
        return tuple(n for n, flag in zip(self.shape, self.reduced) if flag == reduced)

    @property
    def length(self) -> int:
        """The number of elements that are reduced into one result, over all its chunks."""
        return math.prod(self.extents(True))

    @property
    def reduces_whole_rows(self) -> bool:
        """Whether each result comes from one whole row, so that a second pass over the row can use it."""
        return not self.chunk and not any(self.reduced[:-1]) and self.reduced[-1]


@dataclass
class Group:
    """`members` are computed here from `inputs`, in this order, and of them `outputs` are stored.

    Any other value is loaded if it is in `stored`, and otherwise is inlined where it is used. A member reads
    another member only at the same position or, in a row reduction, within the same row.
    """

    inputs: list[Value]
    members: list[Value]
    outputs: list[Value]
    stored: set[Value]
    anchor: Node | None  # The first member that is not elementwise. It selects the skeleton.
    levels: dict[Value, int]  # For each member, the length of the chain of reductions that it depends on.
    flat: bool  # No member reads through a view that changes positions.
    cost: int  # A rough count of the operations per element.
    # If not 0, a row holds an RNN's gates of this width. Members read one column of each.
    gate_width: int = 0
    in_place: bool = False  # The anchor updates its first operand, which is already in the result's buffer.
    overwrites_input: bool = False  # An output takes an input's buffer, so no position may be computed twice.
