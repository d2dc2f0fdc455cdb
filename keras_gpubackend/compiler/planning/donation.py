"""Buffer donation: an output takes the buffer of the input that it replaces, such as a weight's old value.

The old value is then lost, so a step that has begun to write in place can no longer be abandoned. Hence each
step of the plan that may raise or run users' Python comes before the first such write.
"""

from collections.abc import Iterable, Mapping, Sequence

from keras_gpubackend.codegen.group import Domain
from keras_gpubackend.codegen.kernels import Part
from keras_gpubackend.compiler.fusion.clusters import Cluster, run_before
from keras_gpubackend.compiler.fusion.in_place import LoopFusion
from keras_gpubackend.ir import Kind, Node, Value
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same
from keras_gpubackend.target import Target


def candidates(
    inputs: Sequence[Value], outputs: Sequence[Value], pairs: Iterable[tuple[int, int]]
) -> dict[Value, Value]:
    """Map outputs to the inputs whose buffers they may take, given `pairs` of (input, output) positions."""
    returned, found = set(outputs), ((inputs[i], outputs[j]) for i, j in pairs)
    return {
        y: x for x, y in found if y.node and x not in returned and x.dtype == y.dtype and x.size == y.size
    }


class Donations:
    """Decides how each candidate reaches its input's buffer, and adds the dependencies that this needs.

    `direct` maps the outputs that their own kernels write in place to their inputs. Where that is not safe,
    the output goes to a temporary, and `copied` lists the clusters after which it is copied into place.
    """

    def __init__(self, fusion: LoopFusion, candidates: Mapping[Value, Value]) -> None:
        self._fusion = fusion
        self.direct: dict[Value, Value] = {}
        self.copied: dict[Value, set[Cluster]] = {}
        barriers = {cluster for cluster in fusion.clusters if _involves_host(cluster.nodes[0])}
        for y, x in candidates.items():
            writer = fusion.cluster_of[y]
            if _depend_on(barriers, writer):  # The old value must outlive the new one's kernel anyway.
                continue
            earlier = barriers | {fusion.cluster_of[node.outputs[0]] for node in fusion.readers[x]} - {writer}
            if (_updates(y, x) or self._may_overwrite(writer, y, x)) and not _depend_on(earlier, writer):
                run_before(earlier, writer)
                self.direct[y] = x
                if _updates(y, x):  # Its kernel then writes only the rows that change.
                    fusion.overwrites[y] = x
            else:
                self.copied[y] = earlier | {writer}

    def _may_overwrite(self, writer: Cluster, y: Value, x: Value) -> bool:
        """Say whether `writer` reads each element of `x` only for the element of `y` that replaces it."""
        fusion = self._fusion
        readers = [node for node in writer.nodes if x in fusion.reads[node]]
        return not readers or (
            _finishes_each_position_once([node for node in writer.nodes if node.kind is Kind.HEAVY], y)
            and all(
                node.kind is not Kind.HEAVY
                and fusion.reads[node][x] == {1}
                and are_same([node.outputs[0].size], [y.size])
                for node in readers
            )
        )


def _updates(y: Value, x: Value) -> bool:
    """Say whether `y` is `x` with some rows replaced or added to."""
    table, *others = map(without_reshapes, y.node.inputs) if y.node and y.primitive.updates else [None]
    return table is x and x not in others


def _finishes_each_position_once(heavy: list[Node], y: Value) -> bool:
    """Say whether a kernel with these nodes finishes each position of `y` at one place, in one work-item.

    That is not so in a row reduction, which makes several passes and shares a row between work-items.
    """
    if not all(are_same([node.outputs[0].size], [y.size]) for node in heavy):
        return False
    if all(node.primitive.reduces for node in heavy):
        return all(Domain.of(node).reduced[-1:] == (False,) for node in heavy)
    return len(heavy) == 1 and (heavy[0].primitive.gemm or heavy[0].op == "segment_reduce")


def _involves_host(node: Node) -> bool:
    """Of the control nodes, only a scan is nothing but launches. The others wait for the device."""
    if node.op == "scan":
        return any(map(_involves_host, node.params["body"].nodes))
    return node.kind is Kind.CONTROL


def _depend_on(clusters: set[Cluster], other: Cluster) -> bool:
    return any(cluster.ancestors & other.bit for cluster in clusters)


def with_shared_pointers(part: Part, donations: Mapping[Value, Value], target: Target) -> Part:
    """Read each donated input through its output's pointer, since two `restrict` pointers must not alias."""
    names = {donations[x.value]: x.name for x in part.buffers if x.is_written and x.value in donations}
    aliases = [
        f"  {buffer.ctype.removesuffix(target.dialect.restrict)}{buffer.name} = {names[buffer.value]};"
        for buffer in part.buffers
        if buffer.value in names
    ]
    buffers = [buffer for buffer in part.buffers if buffer.value not in names]
    return part._replace(text="\n".join([*aliases, part.text]), buffers=buffers)


def with_dry_run(part: Part) -> Part:
    """Make a kernel do nothing on an empty range of work-items. Only a cooperative one lacks that test."""
    return part._replace(text=f"  if (first >= end) return;\n{part.text}") if part.config.workgroup else part
