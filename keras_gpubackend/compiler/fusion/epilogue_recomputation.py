"""Computing an activation again in an epilogue of the backward pass, so that it need not be kept until then.

Take `h = gelu(x)`, which feeds a matmul. The backward pass needs `x` for the derivative, and `h` for that
matmul's weight gradient. But the GEMM whose epilogue applies the derivative loads `x` anyway, so it can also
write `h` again. That adds no launch and no load. It is done only where the store costs little too: in a GEMM
with long sums, or for a value that is written in less time than a launch takes.
"""

import math
from collections.abc import Iterator

from keras_gpubackend.compiler.fusion.clusters import LARGE_BYTES, Cluster, Fusion, run_before
from keras_gpubackend.compiler.fusion.materialization import NEAR, stages
from keras_gpubackend.ir import Graph, Kind, Value, apply_many, dtypes, nominal, origin
from keras_gpubackend.ir.dim import are_same

MIN_TERMS = 1024  # With this many terms in each sum, a GEMM is bound by its arithmetic and not by its stores.
MAX_DEPTH = 8  # The search for a source passes through this many materialized values.
SMALL_RATIO = 16  # An operand that is this many times smaller than the result, such as a bias, may be kept.


def recompute_in_epilogues(fusion: Fusion, graph: Graph) -> dict[Value, Value]:
    """Add the copies to `fusion`, and map each to its original. Once a copy exists, it is read instead."""
    if not fusion.target.gemm("").is_tiled:
        return {}
    stage, originals = stages(graph), dict[Value, Value]()

    def stage_of(cluster: Cluster) -> int:
        return stage[cluster.nodes[0]]

    def try_recompute(x: Value, producer: Cluster, late: set[Cluster]) -> None:
        for source, operands in _sources(fusion, x):
            for host in _reading(fusion, source):
                is_near = all(abs(stage_of(each) - stage_of(host)) <= NEAR for each in late)
                can_precede = not any(each is host or each.bit & host.ancestors for each in late)
                follows = producer.bit & host.ancestors and stage_of(host) > stage_of(producer) + NEAR
                if not (is_near and can_precede and follows and _has_time_for(fusion, host, source, x)):
                    continue
                if fusion.try_append(host, copy := _copied(x, source, operands), like=x):
                    originals[copy] = x
                    for each in late:
                        run_before({host}, each)
                        each.inputs[each.inputs.index(x)] = copy
                    return

    for producer, x in [(cluster, x) for cluster in fusion.clusters for x in cluster.temporaries]:
        is_large = x.primitive.kind is Kind.ELEMENTWISE and nominal(x.nbytes) >= LARGE_BYTES
        readers = _reading(fusion, x) if is_large else []
        if late := {each for each in readers if stage_of(each) > stage_of(producer) + NEAR}:
            try_recompute(x, producer, late)
    return originals


def _reading(fusion: Fusion, x: Value) -> list[Cluster]:
    return list(dict.fromkeys(fusion.cluster_of[node.outputs[0]] for node in fusion.readers[x]))


def _sources(fusion: Fusion, x: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Yield each large value that `x` is an elementwise function of, with that function's other operands."""
    large, small = {x}, list[Value]()
    for _ in range(MAX_DEPTH):
        latest = max(large, key=lambda y: y.node.serial if y.node else -1, default=x)
        if not large or latest.node not in fusion.reads or latest.primitive.kind is not Kind.ELEMENTWISE:
            return
        if latest.node.is_64_bit or (latest.primitive.divides and latest.dtype in dtypes.INTEGERS):
            return  # 64-bit values and integer divisions must not be inlined into another kernel.
        large.remove(latest)
        for y, divisors in fusion.reads[latest.node].items():
            is_stored = y not in fusion.cluster_of or y in fusion.cluster_of[y].temporaries
            if divisors == {1} and are_same([y.size], [x.size]):
                large.add(y)
            elif is_stored and nominal(y.size) * SMALL_RATIO <= nominal(x.size):
                small.append(y)
            else:
                return
        if len(large) == 1:
            yield next(iter(large)), small


def _has_time_for(fusion: Fusion, host: Cluster, source: Value, x: Value) -> bool:
    """Say whether `host` loads each element of `source`, and would hardly be slowed by storing `x`."""
    loads = any(fusion.reads[node].get(source) == {1} for node in host.nodes)
    # A kernel that updates a weight in place may read it only at the position that it writes.
    if not loads or any(y in fusion.results for node in host.nodes for y in node.outputs):
        return False
    terms = (math.prod(node.inputs[1].shape[1:3]) for node in host.nodes if node.primitive.gemm)
    bytes_per_launch = fusion.target.policy.small_bytes_per_unit * fusion.target.profile.compute_units
    return nominal(next(terms, 0)) >= MIN_TERMS or nominal(x.nbytes) <= bytes_per_launch


def _copied(x: Value, source: Value, operands: list[Value]) -> Value:
    """Copy the nodes between `source` and `x`. The others, such as constants, are shared."""
    copies = {source: source}
    for node in Graph([source, *operands], [x]).nodes:
        if not copies.keys().isdisjoint(node.inputs):
            token = origin.set(node.origin)
            results = apply_many(node.op, *(copies.get(y, y) for y in node.inputs), **node.params)
            copies.update(zip(node.outputs, results))
            origin.reset(token)
    return copies[x]
