"""From a lowered graph to a plan: fuse, generate the kernels, order them and place their buffers."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from keras_gpubackend import ir
from keras_gpubackend.codegen import kernels
from keras_gpubackend.codegen.kernels import Part
from keras_gpubackend.codegen.target import Target
from keras_gpubackend.compiler import memory
from keras_gpubackend.compiler.builder import without_reshapes
from keras_gpubackend.compiler.fusion import Fusion
from keras_gpubackend.compiler.lower import lower
from keras_gpubackend.compiler.schedule import schedule
from keras_gpubackend.ir import Graph, Kind, Node, Value, nominal
from keras_gpubackend.runtime.plan import Control, Launch, Plan

SMALL_BYTES = 2**18  # A kernel that moves less than this costs about as much to launch as to run.


class _Draft(NamedTuple):
    """A step that still has values where it will have slots."""

    step: Any
    values: list[Value]


def plan(
    graph: Graph,
    target: Target,
    sliding_inputs: Collection[int] = (),
    first_sliding_output: int | None = None,
) -> Plan:
    """In the body of a scan, some inputs and the last outputs are rows of stacked buffers."""
    graph = _with_own_buffers(graph, sliding_inputs)
    sliding = {graph.inputs[position] for position in sliding_inputs}
    sliding.update(
        graph.outputs[len(graph.outputs) if first_sliding_output is None else first_sliding_output :]
    )
    fusion = Fusion(graph, target)
    parts = {
        cluster: kernels.generate(fusion.group(cluster), target, sliding)
        for cluster in fusion.clusters
        if cluster.nodes[0].kind is not Kind.CONTROL and cluster.nodes[0].outputs[0].size
    }
    drafts: list[_Draft] = []
    for batch in schedule(fusion.clusters, lambda cluster: cluster in parts and _is_small(parts[cluster])):
        if batch[0].nodes[0].kind is Kind.CONTROL:
            drafts.append(_control(batch[0].nodes[0], target))
        else:
            drafts += _launches([parts[cluster] for cluster in batch if cluster in parts], target)

    given = [*graph.inputs, *graph.outputs]
    slots = {x: slot for slot, x in enumerate(given)}
    temporaries = [[x for x in draft.values if x not in slots and x.op != "constant"] for draft in drafts]
    places, scratch = memory.place(temporaries, share=not target.profile.exact_buffers)
    slots.update((x, len(given) + place) for x, place in places.items())
    tables = {
        x: x.node.params["value"] for draft in drafts for x in draft.values if x.node and x.op == "constant"
    }
    slots.update(zip(tables, itertools.count(len(given) + len(scratch))))

    def numbered(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(slots[x] if isinstance(x, Value) else x for x in items)

    steps = [
        step._replace(arguments=numbered(step.arguments))
        if isinstance(step, Launch)
        else step._replace(
            inputs=numbered(step.inputs),
            outputs=numbered(step.outputs),
            temporaries=numbered(step.temporaries),
        )
        for step, _ in drafts
    ]
    outputs = [int(y.nbytes) for y in graph.outputs]
    return Plan(len(graph.inputs), outputs, scratch, list(tables.values()), steps, fusion.refusals)


def _with_own_buffers(graph: Graph, sliding_inputs: Collection[int]) -> Graph:
    """Add copies so that each output is written by a kernel, and control nodes see only whole buffers."""
    if sliding_inputs and any(node.kind is Kind.CONTROL for node in graph.nodes):
        rows = [
            ir.apply("store", x) if position in sliding_inputs else x
            for position, x in enumerate(graph.inputs)
        ]
        graph = Graph(graph.inputs, graph.inline(rows))
    outputs: dict[Value, None] = {}
    for y in map(without_reshapes, graph.outputs):
        computed = y.node and y.op != "constant" and y.node.kind is not Kind.CONTROL
        outputs[y if computed and y not in outputs else ir.apply("store", y)] = None
    return Graph(graph.inputs, outputs)


def _bytes_moved(part: Part) -> list[int]:
    return [buffer.value.nbytes for buffer in part.buffers]


def _is_small(part: Part) -> bool:
    geometry = part.geometry
    return (
        not geometry.team
        and geometry.kind != "matmul"
        and sum(map(nominal, _bytes_moved(part))) < SMALL_BYTES
    )


def _launches(parts: list[Part], target: Target) -> Iterator[_Draft]:
    while parts:
        count = 1
        while (
            count < len(parts)
            and kernels.argument_bytes(parts[: count + 1], target) <= target.profile.argument_bytes
        ):
            count += 1
        together, parts = parts[:count], parts[count:]
        kernel, arguments = kernels.assemble(together, target)
        items, work = (sum(int(part.geometry[field]) for part in together) for field in (1, 2))
        origins = dict.fromkeys(x.node.origin for part in together for x in part.group.members if x.node)
        moved = sum(int(n) for part in together for n in _bytes_moved(part))
        launch = Launch(kernel, tuple(arguments), items, work, ", ".join(filter(None, origins)), moved)
        yield _Draft(launch, [x for x in arguments if isinstance(x, Value)])


def _control(node: Node, target: Target) -> _Draft:
    inputs, params, room = list(map(without_reshapes, node.inputs)), dict(node.params), []
    if node.op == "scan":
        carries, sequences = params["carries"], params.pop("sequences")
        plans = [plan(params.pop("body"), target, range(carries, carries + sequences), carries)]
        room = list(node.outputs[:carries])
    elif node.op == "while":
        plans, params, room = (
            [plan(params["body"], target), _copy(node.outputs, target)],
            {},
            2 * list(node.outputs),
        )
    elif node.op == "cond":
        plans = [plan(lower(branch, target), target) for branch in params.pop("branches")]
    else:
        plans = [_copy(node.outputs, target)]
        params["operands"] = [ir.Type(ir.untagged(x.shape), x.dtype) for x in node.inputs]
    # Only one of the plans runs at a time, so they share their scratch.
    scratch = [max(sizes) for sizes in itertools.zip_longest(*(p.scratch for p in plans), fillvalue=0)]
    temporaries = [Value((size,), "uint8") for size in [x.nbytes for x in room] + scratch]
    fields: Any = (inputs, node.outputs, temporaries)
    return _Draft(
        Control(node.op, params, tuple(plans), *fields, node.origin), [*inputs, *node.outputs, *temporaries]
    )


def _copy(values: Sequence[Value], target: Target) -> Plan:
    inputs = [Value(x.shape, x.dtype) for x in values]
    return plan(Graph(inputs, inputs), target)
