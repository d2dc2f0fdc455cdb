"""Turns fusion groups into kernels: runs each group's skeleton, and fuses small kernels horizontally."""

import hashlib
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keras_gpubackend.codegen.body import Body
from keras_gpubackend.codegen.functions import NARROW_FLOATS
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.source import ctype, storage_type
from keras_gpubackend.ir import Dim, Graph, Kind, Node, Value
from keras_gpubackend.ir.dim import derived, factors, structural_key, total
from keras_gpubackend.target import LaunchConfig, Target
from keras_gpubackend.target.kernel import Kernel, Parameter


class Argument(NamedTuple):
    name: str
    ctype: str
    parameter: Parameter
    value: Any  # An ir.Value for a buffer, else a number, a scalar constant's array or the plan's STEP.

    @property
    def is_written(self) -> bool:
        return "const " not in self.ctype


class Part(NamedTuple):
    """A kernel without its entry point: the statements that work-item `item` runs for one fusion group."""

    text: str
    helpers: tuple[str, ...]
    buffers: list[Argument]
    scalars: list[Argument]
    config: LaunchConfig
    graphs: tuple[Graph, ...]  # What it computes, from buffers to buffers.
    origins: tuple[str, ...]
    uses: frozenset[str]  # As in `Kernel`.
    local_bytes: int = 0


def generate(group: Group, target: Target, per_step: Collection[Value] = ()) -> Part:
    graph = Graph(group.inputs, group.outputs)
    is_64_bit = any(x.node and x.node.is_64_bit for x in group.members)
    body = Body(target.for_64_bits if is_64_bit else _without_spills(group, target), group, per_step)
    if is_64_bit:
        body.helpers[target.dialect.int64_preamble] = None
        if any(x.dtype == "float64" for node in graph.nodes for x in node.inputs + node.outputs):
            body.helpers[target.dialect.float64_preamble] = None
    skeleton = target.skeletons[group.anchor.op if group.anchor else "elementwise"]
    if (config := skeleton.emit(body, group)).kind not in skeleton.cases:
        raise ValueError(f"A kernel of the kind {config.kind!r} needs a self-test in its skeleton's `cases`.")
    buffers = [_pointer(name, x, x in body.written, target) for x, name in body.buffers.items()]
    scalars = [Argument(name, ctype(kind), kind, value) for name, kind, value in body.scalars.values()]
    text, graphs, origins = "\n".join(body.lines), (graph,), _origins(group)
    uses = frozenset(_uses(group, graph, config.kind))
    return Part(text, tuple(body.helpers), buffers, scalars, config, graphs, origins, uses, body.local_bytes)


def _uses(group: Group, graph: Graph, kind: str) -> Iterator[str]:
    """Yield what the self-test must cover: "KIND:FORMAT", "elementwise:DTYPE" and "OP:FROM:TO"."""
    if anchor := group.anchor:
        yield f"{kind}:{anchor.params.get('format') or (*anchor.inputs, *anchor.outputs)[0].dtype}"
    yield from (f"elementwise:{x.dtype}" for x in (*graph.inputs, *graph.outputs))
    for node in graph.nodes:
        if node.kind is Kind.ELEMENTWISE and not node.primitive.lowered:
            types = [node.inputs[-1].dtype, node.outputs[0].dtype]
            # A narrow float is computed as float32, and its elementwise case tests the conversions.
            yield from (f"elementwise:{dtype}" for dtype in types if dtype in NARROW_FLOATS)
            if node.op != "bitcast":
                types = ["float32" if dtype in NARROW_FLOATS else dtype for dtype in types]
            if node.op != "cast" or types[0] != types[1]:
                yield ":".join([node.op, *types])


class Generator:
    """Memoizes `generate` by a group's structure, so that a model's repeated blocks are generated once."""

    def __init__(self, target: Target, per_step: Collection[Value]) -> None:
        self._target, self._per_step = target, per_step
        self._known: dict[Any, tuple[Part, list[int]]] = {}

    def __call__(self, group: Group) -> Part:
        nodes, graph = Graph(group.inputs, group.members).nodes, Graph(group.inputs, group.outputs)
        values = [*group.inputs, *(y for node in nodes for y in node.outputs)]
        number = {x: i for i, x in enumerate(values)}
        key = (
            *((structural_key(x.shape), x.dtype, x in self._per_step, group.levels.get(x)) for x in values),
            tuple((node.op, _params_key(node), *map(number.get, node.inputs)) for node in nodes),
            *(tuple(map(number.get, xs)) for xs in (group.members, group.outputs)),
            *(field for field in vars(group).values() if isinstance(field, int)),
        )
        if key not in self._known:
            part = generate(group, self._target, self._per_step)
            self._known[key] = part, [number[buffer.value] for buffer in part.buffers]
        part, numbers = self._known[key]
        buffers = [buffer._replace(value=values[i]) for buffer, i in zip(part.buffers, numbers)]
        return part._replace(buffers=buffers, graphs=(graph,), origins=_origins(group))


def _params_key(node: Node) -> Any:
    known = node.outputs[0].known
    return structural_key(tuple(node.params.items())) if known is None else known.tobytes()


def _origins(group: Group) -> tuple[str, ...]:
    return tuple(x.node.origin for x in group.members if x.node)


def _pointer(name: str, x: Value, written: bool, target: Target) -> Argument:
    element = storage_type(x.dtype) if written else f"const {storage_type(x.dtype)}"
    return Argument(name, f"{target.dialect.global_memory}{element} *{target.dialect.restrict}", "buffer", x)


class Call:
    """Builds a part that calls other parts. Each becomes a C function, defined once however often it runs."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._helpers: dict[str, None] = {}
        self._buffers: dict[Value, Argument] = {}
        self._scalars: dict[object, Argument] = {}

    def buffer(self, x: Value, written: bool) -> str:
        return self._buffers.setdefault(x, _pointer(f"b{len(self._buffers)}", x, written, self._target)).name

    def scalar(self, value: Any, parameter: Parameter = "int32") -> str:
        """Add a scalar argument. Sizes that are the same function of the dynamic dimensions share one."""
        key = factors(value) if isinstance(value, Dim) else object()
        new = Argument(f"s{len(self._scalars)}", ctype(parameter), parameter, value)
        return self._scalars.setdefault(key, new).name

    def part(self, part: Part, item: str, pointers: list[str], scalars: list[str]) -> str:
        """Return the statement that runs one work-item of `part`."""
        text = f"({_parameter_list(['int item'], part)}) {{\n{part.text}\n}}"
        name = f"{part.config.kind}_part_{_digest(text)}"
        prefix = self._target.dialect.outlined_function or self._target.dialect.function
        self._helpers.update(dict.fromkeys([*part.helpers, f"{prefix}void {name}{text}"]))
        return f"{name}({', '.join([item, *pointers, *scalars])});"

    def finished(self, lines: list[str], config: LaunchConfig, parts: Sequence[Part]) -> Part:
        text = sys.intern("\n".join(f"  {line}" for line in lines))  # Like layers then share their text.
        buffers, scalars = (list(named.values()) for named in (self._buffers, self._scalars))
        graphs = tuple(graph for part in parts for graph in part.graphs)
        origins = tuple(origin for part in parts for origin in part.origins)
        uses = frozenset(use for part in parts for use in part.uses)
        return Part(text, tuple(self._helpers), buffers, scalars, config, graphs, origins, uses)


def fuse_horizontally(parts: Sequence[Part], target: Target) -> Part:
    """Merge independent parts into one launch, in which each gets its own range of work-items."""
    if len(parts) == 1 and not target.dialect.outlined_function:
        return parts[0]
    call, lines, counts = Call(target), [], {factors(part.config.items) for part in parts}
    # A CPU's matvec has one work-item per core. The load is balanced if each work-item runs every part.
    are_matvecs = all(part.config.kind == "matvec" for part in parts)
    runs_all = target.policy.loops_over_blocks and len(counts) == 1 and are_matvecs
    for part in parts:
        pointers = [call.buffer(buffer.value, buffer.is_written) for buffer in part.buffers]
        line = call.part(part, "item", pointers, [call.scalar(x.value, x.parameter) for x in part.scalars])
        if part is not parts[-1] and not runs_all:
            items = call.scalar(part.config.items)
            line = f"if (item < {items}) {{ {line} return; }} else item -= {items};"
        lines.append(line)
    kind = "several" if len(parts) > 1 else parts[0].config.kind
    size = parts[0].config.items if runs_all else derived(total, *(x.config.items for x in parts))
    return call.finished(
        lines, LaunchConfig(kind, size, derived(total, *(x.config.work for x in parts))), parts
    )


def arguments_fit(parts: Sequence[Part], target: Target) -> bool:
    """Say whether `parts`, fused horizontally, are sure to be within the device's limits on arguments."""
    scalars = 2 + sum(len(part.scalars) + (len(parts) > 1) for part in parts)
    buffers = sum(len(part.buffers) for part in parts)
    if 0 < target.policy.argument_words < 2 * buffers + scalars:
        return False
    return scalars <= target.room_for_scalars(buffers)


def assemble(part: Part, target: Target) -> Kernel:
    """Give `part` an entry point. Its arguments are the buffers, then the scalars."""
    dialect, workgroup = target.dialect, part.config.workgroup
    guard = "" if workgroup else "\n  if (item >= end) return;"  # Work-groups are launched whole.
    header = f"({_parameter_list(['int first', 'int end'], part)})"
    text = f"{header} {{\n  int item = first + {dialect.global_id};{guard}\n{part.text}\n}}"
    helpers, group = (dialect.preamble, *part.helpers), workgroup or target.group
    declared = bool(workgroup or dialect.always_declares_group)
    entry = dialect.workgroup_kernel.format(workgroup=group) if declared else dialect.kernel
    name = f"{part.config.kind}_{_digest(*helpers, text, entry if declared else str(group))}"
    parameters = tuple(argument.parameter for argument in part.buffers + part.scalars)
    source, uses = sys.intern(f"{part.config.attributes}{entry} {name}{text}"), tuple(sorted(part.uses))
    return Kernel(name, source, helpers, parameters, group, workgroup > 0, part.local_bytes, declared, uses)


def _parameter_list(leading: list[str], part: Part) -> str:
    return ", ".join([*leading, *(f"{x.ctype} {x.name}" for x in part.buffers + part.scalars)])


def _digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:20]


def _without_spills(group: Group, target: Target) -> Target:
    """Return `target` with vectors narrow enough for the kernel of `group` to fit in registers."""
    width = target.policy.lanes_without_spills(group, target.profile.vector_width)
    if width == target.profile.vector_width:
        return target
    return replace(target, profile=replace(target.profile, vector_width=width))
