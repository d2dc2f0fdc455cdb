"""An editable scan that has not been bound yet, and the hoisting of work out of it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from keras_gpubackend import ir
from keras_gpubackend.core import Tensor, bind_many, replay
from keras_gpubackend.ir import Value
from keras_gpubackend.transforms.subgraph import Subgraph, needed
from keras_gpubackend.transforms.vectorize import for_all_rows

# Hoisted work is stored for all steps at once, which people write loops to avoid. So each step may stack
# only this many times the elements that it takes and returns. That is enough for an LSTM's four gates.
STACKING_FACTOR = 4


class Varies(enum.IntEnum):
    """What a value in the body depends on. Each level includes those before it."""

    NEVER = enum.auto()  # Constants and iotas, which cost nothing inside the loop.
    WITH_INVARIANTS = enum.auto()
    WITH_ROWS = enum.auto()
    WITH_CARRIES = enum.auto()  # This also marks values that must stay in the loop for another reason.


@dataclass
class Loop:
    """Maps each input of the body to its operand. The body is the graph from them to `updates` and `rows`.

    So adding an intermediate value to `sequences` or `invariants` takes its computation out of the loop.
    """

    carries: dict[Value, Tensor]
    sequences: dict[Value, Tensor]
    invariants: dict[Value, Tensor]
    updates: dict[Value, Value]  # The next value of each carry.
    rows: list[Value]
    length: int
    reverse: bool

    @staticmethod
    def of(
        operands: Sequence[Tensor],
        *,
        body: ir.Graph,
        length: int,
        carries: int,
        sequences: int,
        reverse: bool,
    ) -> Loop:
        """Build a loop from the operands and parameters of the `scan` primitive."""
        pairs, end = list(zip(body.inputs, operands, strict=True)), carries + sequences
        parts = dict(pairs[:carries]), dict(pairs[carries:end]), dict(pairs[end:])
        return Loop(*parts, dict(zip(parts[0], body.outputs)), list(body.outputs[carries:]), length, reverse)

    @property
    def operands(self) -> dict[Value, Tensor]:
        return self.carries | self.sequences | self.invariants

    @property
    def body(self) -> ir.Graph:
        return ir.Graph(self.operands, [*self.updates.values(), *self.rows])

    def stacking_limit(self) -> int:
        return STACKING_FACTOR * elements([*self.carries, *self.sequences, *self.rows])

    def bind(self) -> tuple[dict[Value, Tensor], dict[Value, Tensor]]:
        """Return the last value of each carry and the stack of each row. No row is written twice."""
        operands = self.operands

        def source(row: Value) -> Value:
            while row not in operands and row.node and row.primitive.permutes:
                row = row.node.inputs[0]
            return row

        written = list(dict.fromkeys(row for row in map(source, self.rows) if row not in self.sequences))
        outputs = [*self.updates.values(), *written]
        used = needed(operands, outputs)
        sequences, invariants = ([x for x in part if x in used] for part in (self.sequences, self.invariants))
        inputs, results = [*self.carries, *sequences, *invariants], []
        if outputs:
            results = bind_many(
                "scan",
                *(operands[x] for x in inputs),
                body=Subgraph.between(inputs, outputs),
                length=self.length,
                carries=len(self.carries),
                sequences=len(sequences),
                reverse=self.reverse,
            )
        stacks = self.sequences | dict(zip(written, results[len(self.carries) :]))
        return dict(zip(self.carries, results)), dict(
            zip(self.rows, for_all_rows(self.rows, stacks, {}, self.length))
        )


def elements(values: Iterable[Value]) -> int:
    """Count elements at nominal sizes, so that every batch size leads to the same choices."""
    return sum(math.prod(map(ir.nominal, x.shape)) for x in values)


def hoisted(loop: Loop) -> Loop:
    """Bind the work that needs no loop, and return the loop that is left.

    Loop-invariant values, including carries that never change, are computed once. Matmuls and output rows
    that depend on no carry are computed for all steps batched, by vmap.
    """
    fixed = {x: tensor for x, tensor in loop.carries.items() if loop.updates[x] is x}
    loop = replace(
        loop,
        carries={x: tensor for x, tensor in loop.carries.items() if x not in fixed},
        updates={x: update for x, update in loop.updates.items() if x not in fixed},
        invariants=loop.invariants | fixed,
    )
    body, operands, varies = loop.body, loop.operands, _classify(loop)
    once: list[Value] = []
    batched: list[Value] = []
    broadcasts: set[Value] = set()
    for node in body.nodes:
        level = varies[node.outputs[0]]
        if node.primitive.repeats or (node.kind is ir.Kind.VIEW and broadcasts & {*node.inputs}):
            broadcasts.update(node.outputs)  # It is free inside the loop, but would take memory if hoisted.
        elif level is Varies.WITH_INVARIANTS:
            once.extend(node.outputs)
        elif level is Varies.WITH_ROWS and node.primitive.multiplies:
            batched.extend(node.outputs)
    rows = [y for y in loop.rows if varies[y] is not Varies.WITH_CARRIES and y not in loop.sequences]
    used = needed([*operands, *once, *batched], [*loop.updates.values(), *(set(loop.rows) - set(rows))])
    batched = list(dict.fromkeys([*(y for y in batched if y in used), *rows]))
    used |= needed([*operands, *once], batched)
    once = [y for y in once if y in used]
    results = replay(ir.Graph(loop.invariants, once), list(loop.invariants.values()))
    invariants = loop.invariants | dict(zip(once, results))
    stacks = dict(zip(batched, for_all_rows(batched, loop.sequences, invariants, loop.length)))
    invariants = {x: tensor for x, tensor in invariants.items() if x not in stacks}
    return replace(loop, sequences=loop.sequences | stacks, invariants=invariants)


def _classify(loop: Loop) -> dict[Value, Varies]:
    varies = {
        **dict.fromkeys(loop.invariants, Varies.WITH_INVARIANTS),
        **dict.fromkeys(loop.sequences, Varies.WITH_ROWS),
        **dict.fromkeys(loop.carries, Varies.WITH_CARRIES),
    }
    limit = allowance = loop.stacking_limit()
    for node in loop.body.nodes:
        least = Varies.WITH_INVARIANTS if node.kind in (ir.Kind.HEAVY, ir.Kind.CONTROL) else Varies.NEVER
        level = max([least, *(varies[x] for x in node.inputs)])
        if level is Varies.WITH_ROWS:
            size = elements(node.outputs)
            if node.kind is ir.Kind.CONTROL or size > (allowance if node.primitive.multiplies else limit):
                level = Varies.WITH_CARRIES
            elif node.primitive.multiplies:
                allowance -= size
        varies.update(dict.fromkeys(node.outputs, level))
    return varies
