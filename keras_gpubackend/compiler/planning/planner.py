"""From a lowered graph to a plan: fuse, generate the kernels, order them and place their buffers."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.kernels import Part
from keras_gpubackend.compiler.fusion.clusters import with_own_buffers
from keras_gpubackend.compiler.fusion.in_place import LoopFusion
from keras_gpubackend.compiler.lowering.lower import lower
from keras_gpubackend.compiler.planning import memory, retiling
from keras_gpubackend.compiler.planning.fused_scan import as_one_kernel
from keras_gpubackend.compiler.planning.launch_order import schedule
from keras_gpubackend.compiler.verify import verified, verify_plan
from keras_gpubackend.ir import Graph, Kind, Node, Value, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.target import Target
from keras_gpubackend.target.executable import Control, Launch, Meaning, Plan
from keras_gpubackend.target.sizes import check_size

SMALL_BYTES = 2**18  # A kernel that moves less than this costs about as much to launch as to run.


class _Draft(NamedTuple):
    """A step that still has values where it will have slots."""

    step: Any
    values: list[Value]
    written: list[Value]


def plan(graph: Graph, target: Target) -> Plan:
    return _Planner(graph, target).plan()


class _Planner:
    """The graph may be a loop's body, with `carries`. That of a scan has `sequences` too, which are its next
    inputs; those and its other outputs are rows of stacked buffers."""

    def __init__(self, graph: Graph, target: Target, carries: int = 0, sequences: int | None = None) -> None:
        rows = range(carries, carries + (sequences or 0))
        first_row = len(graph.outputs) if sequences is None else carries
        if sequences is not None and any(node.kind is Kind.CONTROL for node in graph.nodes):
            # A control node takes whole buffers, so it must not meet a row.
            results = graph.inline(
                [ir.apply("store", x) if i in rows else x for i, x in enumerate(graph.inputs)]
            )
            graph = Graph(graph.inputs, results[:carries] + [ir.apply("store", y) for y in results[carries:]])
        self.graph = graph = verified("buffered", with_own_buffers(graph), target)
        self.target, self.fusion = target, LoopFusion(graph, target, carries)
        self.per_step = {*(graph.inputs[position] for position in rows), *graph.outputs[first_row:]}
        # The value whose buffer another uses, and the one whose elements it finds there.
        self.homes, self.replaced = dict(self.fusion.homes), dict(self.fusion.replaced)

    def plan(self) -> Plan:
        graph, target, drafts = self.graph, self.target, list(self._drafts())
        given = [*graph.inputs, *graph.outputs]
        slots = {x: slot for slot, x in enumerate(given)}
        used = [[self.homes.get(x, x) for x in draft.values] for draft in drafts]
        temporaries = [[x for x in values if x not in slots and x.known is None] for values in used]
        places, scratch = memory.place(temporaries, share=not target.profile.exact_buffers)
        slots.update((x, len(given) + place) for x, place in places.items())
        tables = {x: x.known.tobytes() for values in used for x in values if x.known is not None}
        slots.update(zip(tables, itertools.count(len(given) + len(scratch))))
        slots.update((x, slots[home]) for x, home in self.homes.items())
        for y in (y for draft in drafts for y in draft.written if y.node):
            check_size(target.profile, y.shape, y.dtype)
        if target.options.verifies:
            sizes = [*(x.nbytes for x in given), *scratch, *map(len, tables.values())]
            verify_plan(
                graph, [(draft.values, draft.written) for draft in drafts], slots, sizes, self.fusion.replaced
            )

        def numbered(step: Any) -> Any:
            names = ("arguments",) if isinstance(step, Launch) else ("inputs", "outputs", "temporaries")
            return step._replace(**{name: tuple(map(number, getattr(step, name))) for name in names})

        def number(x: Any) -> Any:
            return slots[x] if isinstance(x, Value) else int(x) if isinstance(x, ir.Dim) else x

        outputs, steps = [int(y.nbytes) for y in graph.outputs], [numbered(draft.step) for draft in drafts]
        return Plan(len(graph.inputs), outputs, scratch, list(tables.values()), steps, self.fusion.refusals)

    def _drafts(self) -> Iterator[_Draft]:
        fusion, generate = self.fusion, kernels.Generator(self.target, self.per_step)
        groups = {
            cluster: fusion.group(cluster)
            for cluster in fusion.clusters
            if cluster.nodes[0].kind is not Kind.CONTROL and cluster.nodes[0].outputs[0].size
        }
        parts = {cluster: generate(group) for cluster, group in groups.items()}
        for batch in schedule(
            fusion.clusters,
            lambda cluster: cluster in parts and _is_small(parts[cluster], self.target, fusion.replaced),
            looks_ahead=self.target.policy.hoists_small_kernels,
        ):
            if batch[0].nodes[0].kind is Kind.CONTROL:
                yield from self._control(batch[0].nodes[0])
            else:
                alone = groups.get(batch[0]) if len(batch) == 1 else None
                yield from self._launches([parts[cluster] for cluster in batch if cluster in parts], alone)

    def _launches(self, parts: list[Part], group: Group | None = None) -> Iterator[_Draft]:
        """`group` is given if there is one part, and it is that group's."""
        target = self.target
        while parts:
            count = 1
            while count < len(parts) and kernels.arguments_fit(parts[: count + 1], target):
                count += 1
            part, parts = kernels.fuse_horizontally(parts[:count], target), parts[count:]
            arguments = tuple(argument.value for argument in part.buffers + part.scalars)
            origin = ", ".join(filter(None, dict.fromkeys(part.origins)))
            values = [buffer.value for buffer in part.buffers]
            positions = {
                x: position for position, y in enumerate(values) for x in (self.replaced.get(y, y), y)
            }
            meaning = Meaning(part.graphs, positions, self.per_step) if target.options.checks else None
            costs = (
                int(part.config.items),
                int(part.config.work),
                origin,
                _bytes_moved(part, self.fusion.replaced),
            )
            recipe = group and retiling.recipe(group, target, self.per_step, values)
            launch = Launch(kernels.assemble(part, target), arguments, *costs, meaning, recipe)
            yield _Draft(launch, values, [buffer.value for buffer in part.buffers if buffer.is_written])

    def _control(self, node: Node) -> Iterator[_Draft]:
        target, inputs, params = self.target, list(map(without_reshapes, node.inputs)), dict(node.params)
        room: list[Value] = []
        if node.op == "scan" and (loop := as_one_kernel(node, target)):
            for position in loop[1]:
                self.replaced[node.outputs[position]] = inputs[position]
                yield from self._fill(node.outputs[position], inputs[position])
            yield from self._launches([loop[0]])
            return
        if node.op in ("scan", "while"):
            # A scan ends in its results' buffers; a `while` cannot tell which iteration is its last.
            carries, is_scan = params.get("carries", len(node.outputs)), node.op == "scan"
            body = _Planner(params.pop("body"), target, carries, params.pop("sequences", None))
            moved = [
                Value((0,), y.dtype) if i in body.fusion.in_place else y for i, y in enumerate(node.outputs)
            ]
            plans = [body.plan()] + [_copy(moved, target) for _ in range(not is_scan)]
            sides = [[Value(y.shape, y.dtype) for y in node.outputs[:carries]] for _ in plans]
            for position in body.fusion.in_place:
                home = node.outputs[position]
                yield from self._fill(home, inputs[position])
                for side in (inputs, *sides):
                    side[position] = home
            params, room = params if is_scan else {}, [x for side in sides for x in side]
        elif node.op == "cond":
            plans = [plan(lower(branch, target), target) for branch in params.pop("branches")]
        else:
            plans = [_copy(node.outputs, target)] if node.op == "host" else []
            params["operands"] = [ir.Type(ir.untagged(x.shape), x.dtype) for x in node.inputs]
        # Only one of the plans runs at a time, so they share their scratch.
        scratch = [max(sizes) for sizes in itertools.zip_longest(*(p.scratch for p in plans), fillvalue=0)]
        slots: Any = inputs, node.outputs, room + [Value((size,), "uint8") for size in scratch]
        step = Control(node.op, params, tuple(plans), slots[0], slots[1], slots[2], node.origin)
        yield _Draft(step, [x for values in slots for x in values], [*node.outputs, *slots[2]])

    def _fill(self, home: Value, x: Value) -> Iterator[_Draft]:
        """Copy `x` into the buffer of `home`."""
        self.homes[copy := ir.apply("store", x)] = home
        group = Group([x], [copy], [copy], {x, copy}, None, {copy: 0}, flat=True, cost=1)
        return self._launches([kernels.generate(group, self.target, self.per_step)])


def _bytes_moved(part: Part, in_place: Collection[Value]) -> int:
    """A view reads no more elements than are read of it, so a slice or a gather counts for its own size."""
    touched: dict[Value, int] = defaultdict(int)
    for graph in part.graphs:
        touched.update(
            (y, y.node.inputs[-1].size if y.node and y in in_place else y.size) for y in graph.outputs
        )
        for node in reversed(graph.nodes):
            for x in set(node.inputs):
                count = x.size if node.kind in (Kind.HEAVY, Kind.CONTROL) else touched[node.outputs[0]]
                touched[x] = min(int(touched[x]) + int(count), int(x.size))
    values = [buffer.value for buffer in part.buffers]
    return sum(int(x.nbytes) * int(touched.get(x, x.size)) // (int(x.size) or 1) for x in values)


def _is_small(part: Part, target: Target, in_place: Collection[Value]) -> bool:
    config, profile = part.config, target.profile
    most = max(SMALL_BYTES, target.policy.small_bytes_per_unit * profile.compute_units)
    moved = sum(
        _bytes_in_reach(buffer.value, part) for buffer in part.buffers if buffer.value not in in_place
    )
    return (
        not config.workgroup
        and config.kind
        not in ("matmul", "scan", "depthwise", "depthwise_gradient")  # They need all the registers.
        and (config.kind == "matvec" or moved < most)
    )


def _bytes_in_reach(x: Value, part: Part) -> int:
    """Each piece of a `split` is small however many there are, or each would be a kernel to build."""
    readers = [node for graph in part.graphs for node in graph.nodes if x in node.inputs]
    if readers and all(node.op == "slice" for node in readers):
        return min(nominal(x.nbytes), sum(nominal(node.outputs[0].nbytes) for node in readers))
    return nominal(x.nbytes)


def _copy(values: Sequence[Value], target: Target) -> Plan:
    inputs = [Value(x.shape, x.dtype) for x in values]
    return plan(Graph(inputs, inputs), target)
