"""From a lowered graph to the sketch of a plan: fuse, generate the kernels and schedule them."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from keras_gpubackend import ir
from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.kernels import Part
from keras_gpubackend.compiler.fusion.clusters import Cluster, with_own_buffers
from keras_gpubackend.compiler.fusion.epilogue_recomputation import recompute_in_epilogues
from keras_gpubackend.compiler.fusion.in_place import LoopFusion
from keras_gpubackend.compiler.lowering.lower import lower
from keras_gpubackend.compiler.planning import chaining, donation, retiling
from keras_gpubackend.compiler.planning.draft import Draft, Traffic
from keras_gpubackend.compiler.planning.fused_scan import fuse_scan
from keras_gpubackend.compiler.planning.launch_order import schedule
from keras_gpubackend.compiler.planning.sketch import Sketch
from keras_gpubackend.compiler.verify import verified
from keras_gpubackend.ir import Graph, Kind, Node, Value, dtypes, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.target import Target
from keras_gpubackend.target.executable import Control, Launch, Meaning, Plan

SMALL_BYTES = 2**18  # A kernel that moves fewer bytes costs about as much to launch as to run.


def sketch(graph: Graph, target: Target, donations: Mapping[Value, Value] | None = None) -> Sketch:
    """`donations` maps outputs to the inputs whose buffers they may take; see `donation.candidates`."""
    # A check may raise after any launch, so the inputs must stay intact.
    return _Planner(graph, target, donations=None if target.options.checks else donations).sketch()


class _Planner:
    """If the graph is a loop's body, its first inputs and outputs are `carries`.

    A scan's body also has `sequences`. Those inputs, and its other outputs, are slices of stacked buffers.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        carries: int = 0,
        sequences: int | None = None,
        donations: Mapping[Value, Value] | None = None,
    ) -> None:
        replaced = [(donations or {}).get(y) for y in graph.outputs]
        sliced = graph.inputs[carries : carries + (sequences or 0)]
        if sequences is not None and any(node.kind is Kind.CONTROL for node in graph.nodes):
            # A control node takes whole buffers, so slices are copied on their way in and out.
            results = graph.inline([ir.apply("store", x) if x in sliced else x for x in graph.inputs])
            graph = Graph(graph.inputs, results[:carries] + [ir.apply("store", y) for y in results[carries:]])
        self.graph = graph = verified("buffered", with_own_buffers(graph), target)
        self.candidates = {y: x for y, x in zip(graph.outputs, replaced) if x}
        self.target, self.fusion = target, LoopFusion(graph, target, carries, self.candidates)
        self.recomputed = {} if carries else recompute_in_epilogues(self.fusion, graph)
        self.per_step = set() if sequences is None else {*sliced, *graph.outputs[carries:]}
        self.donations = donation.Donations(self.fusion, self.candidates)
        # These start as in `LoopFusion`. The in-place carries of the loops inside this graph are added.
        self.aliases, self.overwrites = dict(self.fusion.aliases), dict(self.fusion.overwrites)
        self.copies = {y: ir.apply("store", y) for y in self.donations.copied}
        # Each output that is written to an input's buffer, with that input.
        self.donated = self.donations.direct | {copy: self.candidates[y] for y, copy in self.copies.items()}
        self.has_overwritten = False  # From the first write in place on, each launch must allow a dry run.

    def sketch(self) -> Sketch:
        drafts, fusion = list(_reading_copies(self._drafts(), self.recomputed)), self.fusion
        outputs = tuple(self.copies.get(y, y) for y in self.graph.outputs)
        sharing = self.aliases, self.overwrites, fusion.overwrites, self.donated
        return Sketch(self.target, fusion.refusals, drafts, self.graph.inputs, outputs, *sharing)

    def _drafts(self) -> Iterator[Draft]:
        fusion, target, generate = self.fusion, self.target, kernels.Generator(self.target, self.per_step)
        groups = {
            cluster: self._group(cluster)
            for cluster in fusion.clusters
            if cluster.nodes[0].kind is not Kind.CONTROL and cluster.nodes[0].outputs[0].size
        }
        parts = {cluster: generate(group) for cluster, group in groups.items()}
        small = {x for x, group in groups.items() if _is_small(group, parts[x], target, fusion.overwrites)}
        batches = list(schedule(fusion.clusters, small, target.policy.hoists_small_kernels))
        number_of = {cluster: number for number, batch in enumerate(batches) for cluster in batch}
        copied_after = defaultdict(list)
        for y, earlier in self.donations.copied.items():
            copied_after[max(map(number_of.__getitem__, earlier))].append(y)
        for number, batch in enumerate(batches):
            if batch[0].nodes[0].kind is Kind.CONTROL:
                yield from self._control(batch[0].nodes[0])
            else:
                only_group = groups.get(batch[0]) if len(batch) == 1 else None
                generated = [x for x in batch if x in parts]
                may_chain = all(chaining.may_chain(groups[x], parts[x], target) for x in generated)
                yield from self._launches([parts[x] for x in generated], only_group, may_chain)
            for y in copied_after[number]:
                yield from self._copy(self.copies[y], y)

    def _group(self, cluster: Cluster) -> Group:
        group, direct = self.fusion.group(cluster), self.donations.direct
        overwrites_input = any(direct.get(y) in group.inputs for y in group.outputs)
        return dataclasses.replace(group, overwrites_input=True) if overwrites_input else group

    def _launches(
        self, parts: list[Part], only_group: Group | None = None, may_chain: bool = False
    ) -> Iterator[Draft]:
        """Fuse `parts` horizontally into as few launches as fit. A single part's group lets it be tuned."""
        target, donated = self.target, self.donated
        parts = [donation.with_shared_pointers(part, donated, target) for part in parts]
        while parts:
            count = 1
            while count < len(parts) and kernels.arguments_fit(parts[: count + 1], target):
                count += 1
            part, parts = kernels.fuse_horizontally(parts[:count], target), parts[count:]
            values = [buffer.value for buffer in part.buffers]
            written = [buffer.value for buffer in part.buffers if buffer.is_written]
            shared = {y: donated[y] for y in written if y in donated}
            self.has_overwritten |= bool(shared)
            positions = {x: i for i, y in enumerate(values) for x in (self.overwrites.get(y, y), y)}
            launch = Launch(
                kernels.assemble(donation.with_dry_run(part) if self.has_overwritten else part, target),
                arguments=tuple(argument.value for argument in part.buffers + part.scalars),
                items=part.config.items,
                work=part.config.work,
                origin=", ".join(filter(None, dict.fromkeys(part.origins))),
                bytes_moved=0,
                meaning=Meaning(part.graphs, positions, self.per_step) if target.options.checks else None,
                recipe=only_group
                and retiling.recipe(only_group, target, self.per_step, values, shared, self.has_overwritten),
            )
            lacks_dry_run = self.donated and part.config.workgroup and not self.has_overwritten
            later = functools.partial(kernels.assemble, donation.with_dry_run(part), target)
            traffic = _traffic(part, self.fusion.overwrites, shared)
            draft = Draft(launch, values, written, traffic=traffic, stage=part if may_chain else None)
            yield draft._replace(later_kernel=later) if lacks_dry_run else draft

    def _control(self, node: Node) -> Iterator[Draft]:
        target, inputs, params = self.target, list(map(without_reshapes, node.inputs)), dict(node.params)
        if node.op == "scan" and (fused := fuse_scan(node, target)):
            part, in_place = fused
            for position in in_place:
                self.overwrites[node.outputs[position]] = inputs[position]
                yield from self._copy_into(node.outputs[position], inputs[position])
            yield from self._launches([part])
            for position in in_place:  # Only its copy was overwritten, and later kernels may read the carry.
                del self.overwrites[node.outputs[position]]
        elif node.op in ("scan", "while"):
            yield from self._loop(node, inputs)
        elif node.op == "cond":
            plans = [sketch(lower(branch, target), target).finish() for branch in params.pop("branches")]
            yield _control_draft(node, params, plans, inputs)
        else:
            params["operands"] = [ir.Type(ir.to_static(x.shape), x.dtype) for x in node.inputs]
            plans = [_copy_plan(node.outputs, target)] if node.op == "host" else []
            yield _control_draft(node, params, plans, inputs)

    def _loop(self, node: Node, inputs: list[Value]) -> Iterator[Draft]:
        """The carries are double-buffered. A scan has one spare buffer for each, and ends in its results.

        A `while` cannot know which iteration is its last, so it has two, and a second plan copies them out.
        """
        is_scan, params = node.op == "scan", dict(node.params)
        carries = params["carries"] if is_scan else len(node.outputs)
        body = _Planner(
            params.pop("body"), self.target, carries, params.pop("sequences") if is_scan else None
        )
        body.has_overwritten = self.has_overwritten
        plans, in_place = [body.sketch().finish()], body.fusion.in_place
        if not is_scan:
            copied = [Value((0,), y.dtype) if i in in_place else y for i, y in enumerate(node.outputs)]
            plans.append(_copy_plan(copied, self.target))
        spares = [[Value(y.shape, y.dtype) for y in node.outputs[:carries]] for _ in plans]
        for position in in_place:
            yield from self._copy_into(node.outputs[position], inputs[position])
            for values in (inputs, *spares):
                values[position] = node.outputs[position]
        yield _control_draft(node, params if is_scan else {}, plans, inputs, *itertools.chain(*spares))

    def _copy_into(self, destination: Value, x: Value) -> Iterator[Draft]:
        self.aliases[copy := ir.apply("store", x)] = destination
        return self._copy(copy, x)

    def _copy(self, copy: Value, x: Value) -> Iterator[Draft]:
        group = Group([x], [copy], [copy], {x, copy}, None, {copy: 0}, flat=True, cost=1)
        return self._launches([kernels.generate(group, self.target, self.per_step)])


def _reading_copies(drafts: Iterator[Draft], originals: Mapping[Value, Value]) -> Iterator[Draft]:
    """Once a value has been computed again, let launches read the copy, so that the original can be freed."""
    copies: dict[Value, Value] = {}
    for draft in drafts:
        if isinstance(draft.step, Launch):
            draft = draft.renamed(copies, {})
        copies.update((originals[y], y) for y in draft.written if y in originals)
        yield draft


def _control_draft(
    node: Node, params: dict[str, Any], plans: list[Plan], inputs: Any, *spares: Value
) -> Draft:
    # Only one of the plans runs at a time, so they share their scratch buffers.
    scratch = [max(sizes) for sizes in itertools.zip_longest(*(p.scratch for p in plans), fillvalue=0)]
    outputs: Any = node.outputs
    temporaries: Any = [*spares, *(Value((size,), "uint8") for size in scratch)]
    step = Control(node.op, params, tuple(plans), inputs, outputs, temporaries, node.origin)
    return Draft(step, [*inputs, *outputs, *temporaries], [*outputs, *temporaries], is_repeatable=False)


def _copy_plan(values: Sequence[Value], target: Target) -> Plan:
    inputs = [Value(x.shape, x.dtype) for x in values]
    return sketch(Graph(inputs, inputs), target).finish()


def _traffic(part: Part, in_place: Collection[Value], donated: Mapping[Value, Value]) -> Traffic:
    """A launch of static sizes, such as an optimizer's, is counted once for all the sizes of a template."""
    count = functools.partial(_bytes_moved, part, in_place, donated)
    inner = (x for graph in part.graphs for node in graph.nodes for x in node.inputs + node.outputs)
    if any(ir.is_dynamic(*x.shape) for x in (*inner, *(buffer.value for buffer in part.buffers))):
        return count
    static = count(int)
    return lambda size: static


def _bytes_moved(
    part: Part, in_place: Collection[Value], donated: Mapping[Value, Value], size: Callable[[int], int]
) -> int:
    """A slice or a gather touches only as many elements as are read from it, and not its whole operand."""
    touched: dict[Value, int] = defaultdict(int)
    for graph in part.graphs:
        for y in graph.outputs:
            touched[y] = size(y.node.inputs[-1].size if y.node and y in in_place else y.size)
        for node in reversed(graph.nodes):
            for x in set(node.inputs):
                whole = size(x.size)
                count = whole if node.kind in (Kind.HEAVY, Kind.CONTROL) else touched[node.outputs[0]]
                touched[x] = min(touched[x] + count, whole)
    values = [
        *(buffer.value for buffer in part.buffers),
        *(x for y, x in donated.items() if x in touched and y not in in_place),
    ]
    return sum(dtypes.NUMPY[x.dtype].itemsize * touched.get(x, n) for x in values if (n := size(x.size)))


def _is_small(group: Group, part: Part, target: Target, in_place: Collection[Value]) -> bool:
    """Say whether a kernel should share a launch. A GEMM or a convolution needs all the registers."""
    if part.config.workgroup or (group.anchor and group.anchor.primitive.multiplies):
        return False
    limit = max(SMALL_BYTES, target.policy.small_bytes_per_unit * target.profile.compute_units)
    moved = sum(_nominal_bytes(x.value, part) for x in part.buffers if x.value not in in_place)
    return moved < limit or bool(group.anchor and group.anchor.primitive.streams)


def _nominal_bytes(x: Value, part: Part) -> int:
    """Only the slices of `x` that are read count. Otherwise each piece of a `split` would build a kernel."""
    readers = [node for graph in part.graphs for node in graph.nodes if x in node.inputs]
    if readers and all(node.op == "slice" for node in readers):
        return min(nominal(x.nbytes), sum(nominal(node.outputs[0].nbytes) for node in readers))
    return nominal(x.nbytes)
