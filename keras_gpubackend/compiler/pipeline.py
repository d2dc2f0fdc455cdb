"""The compiler's passes in order. `compile` is a pure function: it needs no device, setting or file."""

import dataclasses
import functools
from collections.abc import Collection
from typing import NamedTuple

from keras_gpubackend.compiler.fitting import fit
from keras_gpubackend.compiler.lowering.hoisting import split_invariant
from keras_gpubackend.compiler.lowering.lower import lower
from keras_gpubackend.compiler.lowering.row_blocks import loop_over_samples
from keras_gpubackend.compiler.planning import donation
from keras_gpubackend.compiler.planning.planner import sketch
from keras_gpubackend.compiler.planning.sketch import Sketch
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.compiler.templates import Templates
from keras_gpubackend.compiler.verify import verified
from keras_gpubackend.ir import Graph
from keras_gpubackend.ir.assumptions import Resize
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import size_classes
from keras_gpubackend.target import Options, Target
from keras_gpubackend.target.executable import Executable, size_class
from keras_gpubackend.target.profile import DeviceProfile
from keras_gpubackend.target.sizes import check_dtype


def compile(
    graph: Graph,
    profile: DeviceProfile,
    invariant: Collection[int] = (),
    options: Options | None = None,
    templates: Templates | None = None,
) -> Executable:
    """`invariant` lists the inputs that stay the same over many runs, such as the weights in inference.

    `templates` are earlier compilations of the same function, which may save most of the work.
    If the step cannot fit in memory, the result is the smallest that was found. The caller must check that.
    """
    options = options or Options()
    options = options._replace(memory=options.memory or profile.memory_bytes)
    target = dataclasses.replace(target_for(profile), options=options)

    def compile_graph(graph: Graph, invariant: Collection[int]) -> Executable:
        graph = loop_over_samples(graph, target.policy.sample_bytes_per_unit * profile.compute_units)
        outline = functools.partial(_outline, target, graph, invariant)
        with size_classes(fine=target.policy.fine_size_classes):
            if templates and not options.checks:
                return templates.compile(outline, graph, target, invariant)
            return outline().finish()

    return fit(graph, invariant, compile_graph, options.memory, profile.max_buffer_bytes)


class _Outline(NamedTuple):
    invariant: list[int]
    before: Sketch
    main: Sketch
    outputs: list[int]

    def resized(self, resize: Resize) -> "_Outline":
        return self._replace(before=self.before.resized(resize), main=self.main.resized(resize))

    def finish(self) -> Executable:
        first = self.before.finish()
        held = [*(int(x.nbytes) for x in self.main.inputs), *map(len, first.constants)]
        second = self.main.finish(self.main.target.options.memory - sum(map(size_class, held)))
        return Executable(self.invariant, first, second, self.outputs)


def _outline(target: Target, graph: Graph, invariant: Collection[int]) -> _Outline:
    # A `while` loop dominates a run, so caching a packed copy of its weights is not worth the memory.
    loop_inputs = {x for node in graph.nodes if node.op == "while" for x in node.inputs}
    invariant = [position for position in invariant if graph.inputs[position] not in loop_inputs]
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
    first, second = sketch(before, target), sketch(Graph(main.inputs, computed), target, donations)
    return _Outline(invariant, first, second, [slots[y] for y in outputs])


def _check_dtypes(graph: Graph, profile: DeviceProfile) -> None:
    """Casts are checked last. A layer's caller inserts them, and the error should name the layer itself."""
    for node in sorted((node for node in graph.walk() if node.is_64_bit), key=lambda node: node.op == "cast"):
        for x in node.inputs + node.outputs:
            check_dtype(profile, x.dtype, node.origin)
