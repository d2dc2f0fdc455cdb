"""From groups to kernels: pick each group's skeleton, and put small ones side by side in one launch."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from keras_gpubackend.codegen import maps, reductions, serial
from keras_gpubackend.codegen.body import Body, Geometry
from keras_gpubackend.codegen.group import Group
from keras_gpubackend.codegen.source import storage_type
from keras_gpubackend.codegen.target import Target
from keras_gpubackend.ir import Value
from keras_gpubackend.runtime.kernel import Kernel, Parameter

SKELETONS: dict[str, Callable[[Body, Group], Geometry]] = {
    "map": maps.emit,
    "reduce": reductions.emit,
    "partial_reduce": reductions.emit,
    "cumulate": serial.cumulate,
    "scatter": serial.scatter,
    "merge": serial.merge,
}
SCALAR_TYPES = {"int32": "int", "uint32": "uint", "float32": "float"}


class Argument(NamedTuple):
    name: str
    ctype: str
    parameter: Parameter
    value: Any  # An ir.Value for a buffer, else a number or the plan's STEP.


class Part(NamedTuple):
    """The statements that one work-item of a group runs, given its number `item` and the arguments."""

    text: str
    helpers: tuple[str, ...]
    buffers: list[Argument]
    scalars: list[Argument]
    geometry: Geometry
    local_bytes: int
    group: Group


def generate(group: Group, target: Target, sliding: Collection[Value] = ()) -> Part:
    body, dialect = Body(target, group, sliding), target.dialect
    op = group.anchor.op if group.anchor else "map"
    geometry = (target.product.emit if op == "contract" else SKELETONS[op])(body, group)

    def pointer(x: Value) -> str:
        element = storage_type(x.dtype) if x in body.written else f"const {storage_type(x.dtype)}"
        return f"{dialect.global_memory}{element} *{dialect.restrict}"

    buffers = [Argument(name, pointer(x), "buffer", x) for x, name in body.buffers.items()]
    scalars = [Argument(name, SCALAR_TYPES[kind], kind, value) for name, kind, value in body.scalars.values()]
    return Part(
        "\n".join(body.lines), tuple(body.helpers), buffers, scalars, geometry, body.local_bytes, group
    )


def argument_bytes(parts: Sequence[Part], target: Target) -> int:
    """Return the size of the arguments of `assemble(parts)`, at most."""
    pointers = sum(len(part.buffers) for part in parts) * target.profile.pointer_bytes
    return pointers + 4 * (1 + sum(len(part.scalars) + 1 for part in parts))


def assemble(parts: Sequence[Part], target: Target) -> tuple[Kernel, list[Any]]:
    """Return the kernel that runs `parts`, which don't depend on each other, and its arguments."""
    dialect, first = target.dialect, parts[0]
    helpers = dict.fromkeys([dialect.preamble, *(helper for part in parts for helper in part.helpers)])
    if len(parts) == 1:
        kind, text, arguments = first.geometry.kind, first.text, first.buffers + first.scalars
    else:
        kind, (text, arguments) = "several", _side_by_side(parts, target, helpers)
    header = f"({_declared(['int first', 'int end'], arguments)})"
    team = first.geometry.team
    guard = "" if team else "\n  if (item >= end) return;"  # A team is launched whole.
    text = f"{header} {{\n  int item = first + {dialect.global_id};{guard}\n{text}\n}}"
    group = team or target.group
    name = f"{kind}_{_digest(*helpers, text, str(group))}"
    parameters = tuple(argument.parameter for argument in arguments)
    source = f"{dialect.kernel} {name}{text}"
    kernel = Kernel(name, source, tuple(helpers), parameters, group, team > 0, first.local_bytes)
    return kernel, [argument.value for argument in arguments]


def _side_by_side(
    parts: Sequence[Part], target: Target, helpers: dict[str, None]
) -> tuple[str, list[Argument]]:
    """Each part becomes a function, written once however often it occurs, and takes a range of the items."""
    buffers: dict[Value, Argument] = {}
    scalars: list[Argument] = []
    lines = []

    def scalar(argument: Argument) -> str:
        scalars.append(argument._replace(name=f"s{len(scalars)}"))
        return scalars[-1].name

    for part in parts:
        text = f"({_declared(['int item'], part.buffers + part.scalars)}) {{\n{part.text}\n}}"
        name = f"{part.geometry.kind}_part_{_digest(text)}"
        helpers[f"{target.dialect.function}void {name}{text}"] = None
        names = [buffers.setdefault(b.value, b._replace(name=f"b{len(buffers)}")).name for b in part.buffers]
        call = f"{name}({', '.join(['item', *names, *map(scalar, part.scalars)])});"
        if part is parts[-1]:
            lines.append(f"  {call}")
        else:
            items = scalar(Argument("", "int", "int32", int(part.geometry.items)))
            lines.append(f"  if (item < {items}) {{ {call} return; }}\n  item -= {items};")
    return "\n".join(lines), [*buffers.values(), *scalars]


def _declared(leading: list[str], arguments: Sequence[Argument]) -> str:
    return ", ".join([*leading, *(f"{argument.ctype} {argument.name}" for argument in arguments)])


def _digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:20]
