"""The compiler as one pure function: it needs no device, and reads no setting or file."""

import dataclasses
from collections.abc import Collection

from keras_gpubackend.compiler.lowering.lower import lower, split
from keras_gpubackend.compiler.planning.planner import plan
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.compiler.verify import verified
from keras_gpubackend.ir import Graph
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import size_classes
from keras_gpubackend.target import Options, Target
from keras_gpubackend.target.executable import Executable
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.target.sizes import check_dtype


def compile(
    graph: Graph, profile: DeviceProfile, invariant: Collection[int] = (), options: Options | None = None
) -> Executable:
    """`invariant` holds the positions of the inputs that stay the same over many runs."""
    target = dataclasses.replace(target_for(profile), options=options or Options())
    with size_classes(fine=target.policy.fine_size_classes):
        return _compiled(graph, target, invariant)


def _check_dtypes(graph: Graph, profile: DeviceProfile) -> None:
    """Casts come last, since a layer's caller makes those for it, and the error should name the layer."""
    for node in sorted((node for node in graph.walk() if node.is_64_bit), key=lambda node: node.op == "cast"):
        for x in node.inputs + node.outputs:
            check_dtype(profile, x.dtype, node.origin)


def _compiled(graph: Graph, target: Target, invariant: Collection[int]) -> Executable:
    # A `while` takes most of the time, so to keep a second form of its weights is not worth the memory.
    streamed = {x for node in graph.nodes if node.op == "while" for x in node.inputs}
    invariant = [position for position in invariant if graph.inputs[position] not in streamed]
    lowered = verified("lowered", lower(verified("traced", graph, target), target, invariant), target)
    if target.profile.missing_types:
        _check_dtypes(lowered, target.profile)
    before, main = (
        verified(*named, target) for named in zip(("invariant", "varying"), split(lowered, invariant))
    )
    # Buffers never change, so an output that is an input or another output needs no copy.
    outputs = list(map(without_reshapes, main.outputs))
    computed = [y for y in dict.fromkeys(outputs) if y.node]
    places = {x: place for place, x in enumerate([*main.inputs, *computed])}
    plans = plan(before, target), plan(Graph(main.inputs, computed), target)
    return Executable(list(invariant), *plans, [places[y] for y in outputs])
