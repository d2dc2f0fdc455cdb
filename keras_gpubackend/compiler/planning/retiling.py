"""Regenerating a compiled GEMM's kernel with another tiling that gives bit-identical results.

Lowering and fusion are not repeated. So the split-K, the layouts of the buffers and the fused epilogue all
stay as they are, and the new launch takes the place of the old one in its plan.
"""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.compiler.planning import donation
from keras_gpubackend.compiler.planning.sketch import as_number
from keras_gpubackend.ir import Graph, Value
from keras_gpubackend.ir.assumptions import Resize
from keras_gpubackend.ir.dim import size_classes
from keras_gpubackend.target import Target
from keras_gpubackend.target.executable import STEP, Control, Executable, Launch, Plan


class Recipe(NamedTuple):
    """What a launch's kernel was generated from. `buffers` are the values in its first arguments."""

    group: Group
    target: Target
    per_step: Collection[Value]
    buffers: list[Value]
    donations: Mapping[Value, Value]  # The outputs that it writes in place, with their inputs.
    allows_dry_run: bool
    resize: Resize | None = None  # If the launch comes from a template, the other fields have the old sizes.

    def at_own_size(self) -> "Recipe":
        if not (resize := self.resize):
            return self
        group, resize = self.group, resize.afresh()
        resize.nodes(nodes := Graph(group.inputs, group.members).nodes)
        values = {*group.inputs, *(y for node in nodes for y in node.outputs)}
        group = resize(dataclasses.replace(group, stored=group.stored & values))
        per_step, buffers = resize(values.intersection(self.per_step)), resize(self.buffers)
        return Recipe(group, self.target, per_step, buffers, resize(self.donations), self.allows_dry_run)


def recipe(group: Group, target: Target, *fields: Any) -> Recipe | None:
    is_gemm = group.anchor and group.anchor.primitive.gemm
    return Recipe(group, target, *fields) if is_gemm and target.options.recipes else None


def alternatives(launch: Launch) -> dict[str, Any]:
    """Return the tilings that may replace a launch's own, the most promising first, by their `repr`."""
    group, target, per_step, *_ = launch.recipe.at_own_size()
    with size_classes(fine=target.policy.fine_size_classes):
        found = target.gemm(group.anchor.params["format"]).alternatives(Body(target, group, per_step))
    return {repr(tiling): tiling for tiling in found if tiling != group.anchor.params["tiling"]}


def standalone(launch: Launch, tiling: Any = None) -> tuple[Executable, list[Value], list[Value]]:
    """Return a launch, with `tiling` if given, as a whole executable; and its inputs and outputs.

    It writes nothing in place, so that it can run again and again on the same inputs.
    """
    recipe = launch.recipe.at_own_size()
    group, launch = recipe.group, launch._replace(recipe=recipe._replace(donations={}))
    buffers = [*recipe.buffers, *(x for x in recipe.donations.values() if x in group.inputs)]
    inputs, outputs = ([x for x in buffers if (x in group.outputs) == flag] for flag in (False, True))
    step = _variant(launch, tiling, inputs + outputs)
    step = step._replace(arguments=tuple(0 if x is STEP else x for x in step.arguments), meaning=None)
    main = Plan(len(inputs), [int(y.nbytes) for y in outputs], [], [], [step], [])
    places = list(range(len(inputs), len(buffers)))
    return Executable([], Plan(0, [], [], [], [], []), main, places), inputs, outputs


def _variant(launch: Launch, tiling: Any, buffers: list[Value]) -> Launch:
    """Return a launch with another tiling, whose slots are positions in `buffers`."""
    group, target, per_step, _, donations, allows_dry_run, _ = launch.recipe
    anchor = copy.copy(group.anchor)
    anchor.params = anchor.params | {"tiling": tiling or anchor.params["tiling"]}
    with size_classes(fine=target.policy.fine_size_classes):
        part = kernels.generate(dataclasses.replace(group, anchor=anchor), target, per_step)
        part = kernels.fuse_horizontally([donation.with_shared_pointers(part, donations, target)], target)
        part = donation.with_dry_run(part) if allows_dry_run else part
    slots = [buffers.index(buffer.value) for buffer in part.buffers]
    scalars = [as_number(x.value) for x in part.scalars]
    return launch._replace(
        kernel=kernels.assemble(part, target), arguments=(*slots, *scalars), items=int(part.config.items)
    )


def retiled(executable: Executable, winners: Mapping[str, str]) -> Executable:
    """Give kernels the tilings in `winners`, by name. A tiling that is not an alternative is ignored."""
    variants: dict[Any, Launch | None] = {}  # A model's repeated blocks are generated once.

    def replaced(step: Launch | Control) -> Launch | Control:
        if isinstance(step, Control):
            return step._replace(plans=tuple(map(plan, step.plans)))
        if not step.recipe or step.kernel.name not in winners:
            return step
        count = len(step.recipe.buffers)
        if (key := (step.kernel.name, step.items, step.work, step.arguments[count:])) not in variants:
            own = step._replace(recipe=step.recipe.at_own_size())
            tiling = alternatives(own).get(winners[step.kernel.name])
            variants[key] = tiling and _variant(own, tiling, own.recipe.buffers)
        if not (new := variants[key]):
            return step
        order, scalars, meaning = new.arguments[:count], new.arguments[count:], step.meaning
        if meaning:
            meaning = meaning._replace(positions={x: order.index(i) for x, i in meaning.positions.items()})
        arguments = (*(step.arguments[position] for position in order), *scalars)
        return step._replace(kernel=new.kernel, arguments=arguments, items=new.items, meaning=meaning)

    def plan(old: Plan) -> Plan:
        return dataclasses.replace(old, steps=list(map(replaced, old.steps)))

    return executable._replace(main=plan(executable.main))
