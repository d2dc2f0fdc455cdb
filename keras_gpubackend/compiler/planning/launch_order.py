"""Scheduling: the order of the kernels, and which small ones are fused horizontally into one launch."""

import heapq
from collections.abc import Iterator

from keras_gpubackend.compiler.fusion.clusters import Cluster
from keras_gpubackend.ir import Kind, Value, nominal

# A kernel's results are negligible up to this many bytes, plus this fraction of what it reads.
NEGLIGIBLE_BYTES = 64
NEGLIGIBLE_FRACTION = 1 / 64


def schedule(clusters: list[Cluster], small: set[Cluster], hoists: bool) -> Iterator[list[Cluster]]:
    """Yield batches of clusters that depend only on earlier batches. Only `small` clusters share a batch.

    The order is `in_lean_order`. But a small cluster is deferred until a large one needs it, and then runs
    with every other small one that is ready. That includes later ones that read only the graph's inputs, such
    as the casts of weights, and with `hoists` any later one.
    """
    order = list(in_lean_order(clusters))
    deferred = dict.fromkeys(x for x in order if x in small and (hoists or not x.needs))
    done = set[Cluster]()

    def flush(wanted: set[Cluster]) -> Iterator[list[Cluster]]:
        while not wanted.isdisjoint(deferred):
            ready = [cluster for cluster in deferred if cluster.needs <= done]
            for cluster in ready:
                del deferred[cluster]
            done.update(ready)
            yield ready

    for cluster in order:
        if cluster not in small:
            yield from flush(cluster.needs)
            done.add(cluster)
            yield [cluster]
        elif cluster not in done:
            deferred[cluster] = None
    yield from flush(set(deferred))


def in_lean_order(clusters: list[Cluster]) -> Iterator[Cluster]:
    """Yield the clusters in program order, but one that adds no live memory as soon as it can run.

    So an optimizer's scalars come first, and each weight's update directly follows its gradient. The sizes
    are nominal, since another order would put other kernels into one launch, which would have to be built.
    """
    sizes = {x: nominal(x.nbytes) for cluster in clusters for x in cluster.temporaries}
    readers: dict[Value, set[Cluster]] = {x: set() for x in sizes}  # Those that have not run yet.
    reads = {cluster: [x for x in cluster.inputs if x in sizes] for cluster in clusters}
    for cluster in clusters:
        for x in reads[cluster]:
            readers[x].add(cluster)

    def adds_memory(cluster: Cluster) -> bool:
        freed = sum(sizes[x] for x in reads[cluster] if len(readers[x]) == 1)
        added = sum(sizes[x] for x in cluster.temporaries) - freed - NEGLIGIBLE_BYTES
        return added > 0 and added > NEGLIGIBLE_FRACTION * sum(nominal(x.nbytes) for x in cluster.inputs)

    unmet = {cluster: len(cluster.needs) for cluster in clusters}  # A cluster leaves this when it has run.
    ready: list[tuple[bool, int, Cluster]] = []

    def offer(cluster: Cluster) -> None:
        if unmet[cluster] == 0:
            first = cluster.nodes[0]  # A control node keeps its place, since the host may wait for it.
            waits = first.kind is Kind.CONTROL or adds_memory(cluster)
            heapq.heappush(ready, (waits, first.serial, cluster))

    for cluster in clusters:
        offer(cluster)
    while ready:
        cluster = heapq.heappop(ready)[-1]
        if unmet.pop(cluster, None) is None:
            continue  # It was offered twice.
        yield cluster
        for x in reads[cluster]:
            readers[x].remove(cluster)
            if len(readers[x]) == 1:
                offer(*readers[x])
        for consumer in cluster.needed_by:
            unmet[consumer] -= 1
            offer(consumer)
