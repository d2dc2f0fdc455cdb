"""Kernel fusion: gathering the materialized values into clusters, each of which becomes one kernel."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from keras_gpubackend.codegen.group import Domain, Group
from keras_gpubackend.compiler.fusion.materialization import MAX_COST, Expression, choose_materialized
from keras_gpubackend.compiler.lowering import column_sums, recurrence
from keras_gpubackend.ir import Graph, Kind, Node, Value, apply, nominal
from keras_gpubackend.ir.builder import without_reshapes
from keras_gpubackend.ir.dim import are_same, divides, factors, is_one
from keras_gpubackend.ir.primitives import WORD_BITS
from keras_gpubackend.skeletons.gemm.matvec import MAX_ROWS
from keras_gpubackend.target import Target

MAX_SIBLINGS = 8  # A new reader of a value tries to fuse with this many of its latest readers.
LARGE_BYTES = 2**20  # A temporary of this size is not kept for longer just to save a launch.

# How a node reads each materialized value: n means at position // n (1 is elementwise), None any other way.
Reads = dict[Value, set[int | None]]


@dataclass(eq=False)
class Cluster:
    """The nodes of one kernel, while they are being gathered. `bit` identifies it in sets of `ancestors`."""

    nodes: list[Node]
    bit: int
    cost: int
    needs: set[Cluster] = field(default_factory=set)
    ancestors: int = 0  # The bits of all the clusters that it depends on, directly or not.
    needed_by: set[Cluster] = field(default_factory=set)
    # Once fusion has ended: the values that it loads, and those that it stores only for other kernels.
    inputs: list[Value] = field(default_factory=list)
    temporaries: list[Value] = field(default_factory=list)


def run_before(clusters: set[Cluster], later: Cluster) -> None:
    """Make `later` wait for `clusters`, none of which may depend on it."""
    later.needs |= clusters
    bits, waiting = 0, [later]
    for cluster in clusters:
        cluster.needed_by.add(later)
        bits |= cluster.bit | cluster.ancestors
    while waiting:
        if bits & ~(cluster := waiting.pop()).ancestors:
            cluster.ancestors |= bits
            waiting += cluster.needed_by


def _heavy(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.kind in (Kind.HEAVY, Kind.CONTROL)]


def _anchor(nodes: list[Node]) -> Node | None:
    """Return the node whose skeleton writes the kernel."""
    return min(_heavy(nodes), key=lambda node: not _is_matmul(node), default=None)


def _is_matmul(node: Node) -> bool:
    return node.primitive.multiplies and node.primitive.has_epilogue


def with_own_buffers(graph: Graph) -> Graph:
    """Add copies, so that each output is written once, by a kernel."""
    outputs: dict[Value, None] = {}
    for y in map(without_reshapes, graph.outputs):
        computed = y.node and y.known is None and y.node.kind is not Kind.CONTROL
        outputs[y if computed and y not in outputs else apply("store", y)] = None
    return Graph(graph.inputs, outputs)


class Fusion:
    """`clusters` holds the kernels and the control nodes of a lowered graph."""

    def __init__(
        self, graph: Graph, target: Target, stored: Collection[Value] = (), in_loop: bool = False
    ) -> None:
        self.target, self._has_gates = target, in_loop and target.gemm("").is_tiled
        self.materialized: dict[Value, Expression] = choose_materialized(graph, target, stored)
        self.refusals: list[str] = []
        self.reads: dict[Node, Reads] = {}
        self.cluster_of: dict[Value, Cluster] = {}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        self.results = set(graph.outputs)
        nodes = [x for x in graph.nodes if x.outputs[0] in self.materialized and x.outputs[0].known is None]
        for node in nodes:
            self.reads[node] = self._reads(node)
            for x in self.reads[node]:
                self.readers[x].append(node)
        for number, node in enumerate(nodes):
            self._add(node, number)
        if self._has_gates:
            self._fuse_recurrent_step(nodes)
        self.stored = set(self.materialized)
        self.clusters = list(dict.fromkeys(self.cluster_of[node.outputs[0]] for node in nodes))
        for cluster in self.clusters:
            self._list_buffers(cluster)

    def _list_buffers(self, cluster: Cluster) -> None:
        members = {x for node in cluster.nodes for x in node.outputs}
        reads = dict.fromkeys(x for node in cluster.nodes for x in self.reads[node])
        cluster.inputs = [x for x in reads if x not in members]
        cluster.temporaries = [y for y in self._outputs(cluster.nodes) if y not in self.results]

    def try_append(self, cluster: Cluster, x: Value, like: Value) -> bool:
        """After fusion, make `cluster` store the new value `x` too, if it can. `x` is a copy of `like`."""
        assert x.node
        self.reads[x.node] = reads = self._reads(x.node)
        nodes, cost = [*cluster.nodes, x.node], cluster.cost + self.materialized[like].cost
        self.readers[x] = self.readers[like]
        if x.node.is_64_bit != nodes[0].is_64_bit or self._conflict(nodes) or self._excess(nodes, cost):
            return False
        cluster.nodes, cluster.cost, self.cluster_of[x] = nodes, cost, cluster
        cluster.inputs += [y for y in reads if y not in cluster.inputs]
        cluster.temporaries.append(x)
        self.stored.add(x)
        for y in reads:
            self.readers[y].append(x.node)
        run_before({self.cluster_of[y] for y in reads if y in self.cluster_of} - {cluster}, cluster)
        return True

    def _reads(self, root: Node) -> Reads:
        reads: Reads = defaultdict(set)
        first = 1 if root.primitive.keeps_order or root.primitive.reduces else _through(root, 1)
        waiting, seen = [(x, first) for x in reversed(root.inputs)], set()
        while waiting:
            x, divisor = access = waiting.pop()
            if access in seen:
                continue
            seen.add(access)
            if x in self.materialized:
                reads[x].add(divisor)
            elif x.node:
                waiting += [(operand, _through(x.node, divisor)) for operand in reversed(x.node.inputs)]
        return reads

    def _add(self, node: Node, number: int) -> None:
        cluster = Cluster([node], 1 << number, self.materialized[node.outputs[0]].cost)
        sources = [x for x in self.reads[node] if x in self.cluster_of]
        for x in sources:
            cluster.needs.add(source := self.cluster_of[x])
            source.needed_by.add(cluster)
            cluster.ancestors |= source.bit | source.ancestors
        self.cluster_of.update(dict.fromkeys(node.outputs, cluster))
        if node.kind is Kind.CONTROL:
            return
        # Fuse with its producers first, and with matmuls before the others, which saves a store and a load.
        # Then fuse with nodes that read the same memory, which saves a load.
        sources.sort(key=lambda x: not x.primitive.multiplies)
        for x in sources:
            if (reason := self._join(self.cluster_of[x], self.cluster_of[node.outputs[0]])) and x.size > 1:
                self.refusals.append(f"{_name(self.cluster_of[x].nodes[-1])} | {_name(node)}: {reason}")
        for x in self.reads[node]:
            if x.size > 1 and self._streams(node, x):
                own = bisect.bisect_left(self.readers[x], node.serial, key=lambda other: other.serial)
                for other in self.readers[x][max(0, own - MAX_SIBLINGS) : own]:
                    if self._streams(other, x):
                        self._join(self.cluster_of[other.outputs[0]], self.cluster_of[node.outputs[0]])

    def _fuse_recurrent_step(self, nodes: list[Node]) -> None:
        """A launch in a loop is paid for at every step, so fuse whatever is possible into a matmul."""
        matmuls = [node.outputs[0] for node in nodes if _is_matmul(node)]
        for x, node in itertools.product(matmuls, [*reversed(nodes), *nodes]):
            if not _heavy((cluster := self.cluster_of[node.outputs[0]]).nodes):
                self._join(self.cluster_of[x], cluster)

    def _streams(self, node: Node, x: Value) -> bool:
        """Say whether `node` reads `x` about once: elementwise, or through the windows of a pooling."""
        op = node.primitive
        pools = op.reduces and not op.lowered and nominal(x.size) >= nominal(node.outputs[0].size)
        return 1 in self.reads[node][x] or pools or bool(op.streams)

    def _join(self, a: Cluster, b: Cluster) -> str | None:
        """Merge `b` into `a`, or return why not."""
        if a is b:
            return None
        for one, other in ((a, b), (b, a)):
            if any(between.ancestors & one.bit for between in other.needs):
                return "other work must run between them"
        if a.nodes[0].is_64_bit != b.nodes[0].is_64_bit:
            return "64-bit values take kernels of their own"
        nodes = sorted(a.nodes + b.nodes, key=lambda node: node.serial)
        if (reason := self._conflict(nodes)) and not self._gate_width(nodes):
            return reason
        if reason := self._excess(nodes, a.cost + b.cost):
            return reason
        if self._reduces_other_data(a, b) and self._reduces_other_data(b, a):
            return "both of their operands would have to be in memory at once"
        a.nodes, a.cost = nodes, a.cost + b.cost
        self.cluster_of.update((x, a) for node in b.nodes for x in node.outputs)
        for source in b.needs:
            source.needed_by = source.needed_by - {b} | {a}
        for reader in b.needed_by:
            reader.needs = reader.needs - {b} | {a}
        a.needs, a.needed_by = (a.needs | b.needs) - {a, b}, (a.needed_by | b.needed_by) - {a, b}
        a.ancestors = (a.ancestors | b.ancestors) & ~(a.bit | b.bit)
        bits, waiting = a.ancestors | a.bit, list(a.needed_by)
        while waiting:
            reader = waiting.pop()
            if bits & ~reader.ancestors:
                reader.ancestors |= bits
                waiting += reader.needed_by
        return None

    def _reduces_other_data(self, cluster: Cluster, other: Cluster) -> bool:
        """Say whether `cluster` reduces a large temporary that `other` has nothing to do with."""
        operands = (x for node in cluster.nodes if node.primitive.reduces for x in self.reads[node])
        largest = max(operands, key=lambda x: nominal(x.nbytes), default=None)
        if not largest or not largest.node or nominal(largest.nbytes) < LARGE_BYTES:
            return False
        return not any(largest in self.reads[node] or largest in node.outputs for node in other.nodes)

    def _gate_width(self, nodes: list[Node]) -> int:
        """Return the width of a gate, if `nodes` are a recurrent step's GEMM and its epilogue."""
        heavy = _heavy(nodes)
        is_step = self._has_gates and len(heavy) == 1 and heavy[0].primitive.gemm
        return recurrence.gate_width(heavy[0], nodes, self.materialized) if is_step else 0

    def _conflict(self, nodes: list[Node]) -> str | None:
        """Return why no skeleton can compute `nodes` together."""
        heavy = _heavy(nodes)
        whole = kept = nodes[0].outputs[0].size  # The sizes before and after the kernel's reduction.
        row = 0  # No read has this divisor.
        sums: set[Value] = set()
        if heavy and all(node.primitive.reduces for node in heavy):
            domain = Domain.of(heavy[0])
            if any(Domain.of(node) != domain for node in heavy[1:]):
                return "they reduce different axes"
            whole, kept = math.prod(domain.shape), heavy[0].outputs[0].size
            row = domain.length if domain.reduces_whole_rows else 0
        elif len(heavy) == 2 and _packs_bits(*heavy):
            whole, kept = heavy[0].outputs[0].size, heavy[1].outputs[0].size
        elif len(heavy) > 1 and self._sums_columns(heavy):
            sums = {node.outputs[0] for node in heavy if node.primitive.reduces}
            whole = kept = math.prod(Domain.of(next(n for n in heavy if n.primitive.reduces)).shape)
            if any(not sums.isdisjoint(self.reads[node]) for node in nodes):
                return "one needs the sums of a whole tile of the other"
        elif len(heavy) > 1 and self.target.policy.fuses_matvecs and _are_alike(heavy):
            whole = kept = heavy[0].outputs[0].size
        elif len(heavy) > 1 or (heavy and not heavy[0].primitive.has_epilogue):
            other = heavy[-1].op if len(heavy) > 1 else "elementwise"
            return f"a {heavy[0].op} and a {other} need a kernel each"
        members = {node.outputs[0] for node in nodes} - sums
        if any(factors(x.size) not in (factors(whole), factors(kept)) for x in members):
            return "they differ in size"
        for node in nodes:
            size = whole if node.primitive.reduces else node.outputs[0].size
            for x, divisors in self.reads[node].items():
                expected = 1 if are_same([x.size], [size]) else row if are_same([size], [whole]) else 0
                if x in members and divisors != {expected}:
                    return "one needs values from more than one tile of the other"
        return None

    def _sums_columns(self, heavy: list[Node]) -> bool:
        """Say whether `heavy` consists of a tiled GEMM and sums over the rows of each of its tiles."""
        if not ((gemm := _anchor(heavy)) and gemm.primitive.gemm and self.target.gemm("").is_tiled):
            return False
        return all(column_sums.joins(gemm, node) for node in heavy if node is not gemm)

    def _excess(self, nodes: list[Node], cost: int) -> str | None:
        """Return which cap `nodes` would exceed. A member that nothing else reads takes no buffer."""
        members = {node.outputs[0] for node in nodes}
        buffers = {x for node in nodes for x in self.reads[node]} - members
        buffers.update(self._outputs(nodes))
        cap = self.target.max_buffers
        if self.target.policy.gemm_buffers and any(node.primitive.multiplies for node in nodes):
            cap = self.target.policy.gemm_buffers
        if len(buffers) > cap:
            return f"{len(buffers)} buffers exceed the cap of {cap}"
        return f"{cost} operations exceed the cap of {2 * MAX_COST}" if cost > 2 * MAX_COST else None

    def _outputs(self, nodes: list[Node]) -> list[Value]:
        inside = set(nodes)
        members = [x for node in nodes for x in node.outputs]
        return [x for x in members if x in self.results or not inside.issuperset(self.readers[x])]

    def group(self, cluster: Cluster) -> Group:
        levels: dict[Value, int] = {}
        flat = True
        for node in cluster.nodes:
            reads = self.reads[node]
            level = max((levels[x] + (x.primitive.reduces) for x in reads if x in levels), default=0)
            levels.update(dict.fromkeys(node.outputs, level))
            flat &= all(divisors == {1} or x.size == 1 for x, divisors in reads.items())
        return Group(
            list(dict.fromkeys(x for node in cluster.nodes for x in self.reads[node] if x not in levels)),
            list(levels),
            self._outputs(cluster.nodes),
            self.stored,
            _anchor(cluster.nodes),
            levels,
            flat,
            cluster.cost + 1,
            gate_width=self._gate_width(cluster.nodes)
            if self._has_gates and self._conflict(cluster.nodes)
            else 0,
        )


def _are_alike(nodes: list[Node]) -> bool:
    """Say whether `nodes` are matvecs of one shape, with no more rows in all than a single one may have."""
    first = nodes[0]
    return (
        all(
            node.primitive.streams
            and node.params == first.params
            and node.outputs[0].dtype == first.outputs[0].dtype
            and all(are_same(x.shape, y.shape) for x, y in zip(node.inputs, first.inputs))
            for node in nodes
        )
        and len(nodes) * first.inputs[0].shape[1] <= MAX_ROWS
    )


def _packs_bits(gemm: Node, node: Node) -> bool:
    """Say whether `node` packs the results of `gemm` into words, none of which straddles two tiles."""
    if not (gemm.primitive.gemm and node.primitive.reduces and node.outputs[0].dtype == "uint32"):
        return False
    domain, widths = Domain.of(node), (gemm.params["columns"], gemm.params["tiling"].block_n)
    return (
        node.params["op"] == "sum"
        and domain.reduces_whole_rows
        and are_same([domain.length, node.inputs[0].size], [WORD_BITS, gemm.outputs[0].size])
        and all(divides(WORD_BITS, n) for n in widths)
    )


def _through(node: Node, divisor: int | None) -> int | None:
    """Return how an operand of `node` is read, given how its result is."""
    if node.primitive.keeps_order:
        return divisor
    if node.op != "broadcast" or divisor is None:
        return None
    operand, result = node.inputs[0], node.outputs[0]
    shape = (1,) * (len(result.shape) - len(operand.shape)) + operand.shape
    last = max((axis for axis, n in enumerate(shape) if not is_one(n)), default=-1) + 1
    return divisor * math.prod(result.shape[last:]) if shape[:last] == result.shape[:last] else None


def _name(node: Node) -> str:
    return f"{node.origin} {node.op}".strip()
