"""The compiler's passes in order. `compile` is a pure function: it needs no device, setting or file."""

import dataclasses
import functools
from collections.abc import Collection

from keras_gpubackend.compiler.fitting import fit, input_bytes
from keras_gpubackend.compiler.lowering.hoisting import split_invariant
from keras_gpubackend.compiler.lowering.lower import lower
from keras_gpubackend.compiler.planning import donation
from keras_gpubackend.compiler.planning.planner import plan
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.compiler.verify import verified
from keras_gpubackend.ir import Graph
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import size_classes
from keras_gpubackend.target import Options, Target
from keras_gpubackend.target.executable import Executable, size_class
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.target.sizes import check_dtype


def compile(
    graph: Graph, profile: DeviceProfile, invariant: Collection[int] = (), options: Options | None = None
) -> Executable:
    """`invariant` lists the inputs that stay the same over many runs, such as the weights in inference.

    If the step cannot fit in memory, the result is the smallest that was found. The caller must check that.
    """
    options = options or Options()
    options = options._replace(memory=options.memory or profile.memory_bytes)
    target = dataclasses.replace(target_for(profile), options=options)
    return fit(
        graph, invariant, functools.partial(_compile, target), options.memory, profile.max_buffer_bytes
    )


def _compile(target: Target, graph: Graph, invariant: Collection[int]) -> Executable:
    # A `while` loop dominates a run, so caching a packed copy of its weights is not worth the memory.
    loop_inputs = {x for node in graph.nodes if node.op == "while" for x in node.inputs}
    invariant = [position for position in invariant if graph.inputs[position] not in loop_inputs]
    with size_classes(fine=target.policy.fine_size_classes):
        lowered = verified("lowered", lower(verified("traced", graph, target), target, invariant), target)
        if target.profile.missing_types:
            _check_dtypes(lowered, target.profile)
        before, main = split_invariant(lowered, invariant)
        before, main = verified("invariant", before, target), verified("varying", main, target)
        # Buffers are immutable, so an output that aliases an input or another output needs no copy.
        outputs = list(map(without_reshapes, main.outputs))
        computed = [y for y in dict.fromkeys(outputs) if y.node]
        slots = {x: slot for slot, x in enumerate([*main.inputs, *computed])}
        donations = donation.candidates(main.inputs, outputs, target.options.donations)
        first = plan(before, target)
        budget = target.options.memory - input_bytes(main) - sum(size_class(len(x)) for x in first.constants)
        second = plan(Graph(main.inputs, computed), target, donations, budget)
    return Executable(list(invariant), first, second, [slots[y] for y in outputs])


def _check_dtypes(graph: Graph, profile: DeviceProfile) -> None:
    """Casts are checked last. A layer's caller inserts them, and the error should name the layer itself."""
    for node in sorted((node for node in graph.walk() if node.is_64_bit), key=lambda node: node.op == "cast"):
        for x in node.inputs + node.outputs:
            check_dtype(profile, x.dtype, node.origin)
