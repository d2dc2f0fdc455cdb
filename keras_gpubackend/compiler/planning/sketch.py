"""A plan before buffer assignment, and the last stage of planning, which is the first to need real sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_gpubackend.compiler.planning import chaining, memory
from keras_gpubackend.compiler.planning.draft import Draft
from keras_gpubackend.compiler.planning.rematerialization import Constraints, rematerialize
from keras_gpubackend.compiler.verify import verify_plan
from keras_gpubackend.ir import Dim, Graph, Value
from keras_gpubackend.ir.assumptions import Resize, fixed
from keras_gpubackend.target import Target
from keras_gpubackend.target.executable import Footprint, Plan, size_class
from keras_gpubackend.target.sizes import check_size


class Sketch(NamedTuple):
    target: Target
    refusals: list[str]
    drafts: list[Draft]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    aliases: Mapping[Value, Value]  # Maps a value to the one whose buffer it shares.
    overwrites: Mapping[Value, Value]  # Maps each value that is written in place to the one that it destroys.
    updates: Mapping[Value, Value]  # The same, without the carries of inner loops, which are copied first.
    donated: Mapping[Value, Value]  # Maps each output that is written to an input's buffer to that input.
    size: Callable[[int], int] = int  # Evaluates the dimensions in the drafts' `traffic`.

    def resized(self, resize: Resize) -> Sketch:
        drafts = [draft.resized(resize) for draft in self.drafts]
        fields: list[Any] = [self.target, self.refusals, drafts, *map(resize, self[3:-1]), resize.size]
        return Sketch(*fields)

    def finish(self, budget: int | None = None) -> Plan:
        """`budget` is the memory for all the buffers but the inputs. Above it, values are recomputed."""
        target, drafts = self.target, [draft.with_numbers(self.size) for draft in self.drafts]
        external = [*self.inputs, *self.outputs]
        slots = {x: slot for slot, x in enumerate(external)}
        for y in (y for draft in drafts for y in draft.written if y.node):
            check_size(target.profile, y.shape, y.dtype)
        footprint = Footprint()
        if budget is not None:
            drafts, footprint = self._within(budget, drafts)
        used = [[self.aliases.get(x, x) for x in draft.values] for draft in drafts]
        temporaries = [[x for x in values if x not in slots and x.known is None] for values in used]
        buffers, scratch = memory.assign_buffers(temporaries, reuse=not target.profile.exact_buffers)
        slots.update((x, len(external) + buffer) for x, buffer in buffers.items())
        constants = {x: fixed(x.known).tobytes() for values in used for x in values if x.known is not None}
        slots.update(zip(constants, itertools.count(len(external) + len(scratch))))
        slots.update((x, slots[owner]) for x, owner in self.aliases.items())
        if target.options.verifies:
            sizes = [*(x.nbytes for x in external), *scratch, *map(len, constants.values())]
            accesses = [(draft.values, draft.written) for draft in drafts]
            graph = Graph(self.inputs, self.outputs)
            verify_plan(graph, accesses, slots, sizes, {**self.updates, **self.donated})
        steps = [
            draft.mapped(lambda x: slots[x] if isinstance(x, Value) else as_number(x)) for draft in drafts
        ]
        outputs, tables = [int(y.nbytes) for y in self.outputs], list(constants.values())
        stages, next_slot = [draft.stage for draft in drafts], len(external) + len(scratch) + len(tables)
        steps, chain_tables = chaining.chained(steps, stages, next_slot, target)
        tables += chain_tables
        donations = tuple(sorted((slots[x], slots[y]) for y, x in self.donated.items()))
        return Plan(len(self.inputs), outputs, scratch, tables, steps, self.refusals, donations, footprint)

    def _within(self, budget: int, drafts: list[Draft]) -> tuple[list[Draft], Footprint]:
        external = {*self.inputs, *self.outputs}
        rules = Constraints(
            lambda x: x not in external and x.known is None, {**self.overwrites, **self.donated}, self.aliases
        )
        constants = {x for draft in drafts for x in draft.values if x.known is not None}
        budget -= sum(size_class(int(x.nbytes)) for x in {*self.outputs, *constants} - self.donated.keys())
        return rematerialize(drafts, rules, budget, self.target.profile.peak)


def as_number(argument: Any) -> Any:
    """Return what a launch passes for a kernel's scalar argument."""
    if isinstance(argument, np.ndarray):
        return fixed(argument).item()
    return int(argument) if isinstance(argument, Dim) else argument
