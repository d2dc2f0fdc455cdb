"""Putting the clusters in order, with small ones side by side in one launch."""

import heapq
from collections.abc import Callable, Iterator

from keras_gpubackend.compiler.fusion import Cluster


def schedule(clusters: list[Cluster], is_small: Callable[[Cluster], bool]) -> Iterator[list[Cluster]]:
    """Yield batches of clusters that need only earlier batches. A batch of several has only small ones.

    The order is the program's, which keeps lifetimes short. But a small cluster is put off until a large
    one needs it, and then takes along every other small one that is ready.
    """
    waiting: dict[Cluster, None] = {}

    def flush(wanted: set[Cluster]) -> Iterator[list[Cluster]]:
        while not wanted.isdisjoint(waiting):
            ready = [cluster for cluster in waiting if cluster.needs.isdisjoint(waiting)]
            for cluster in ready:
                del waiting[cluster]
            yield ready

    for cluster in in_program_order(clusters):
        if is_small(cluster):
            waiting[cluster] = None
        else:
            yield from flush(cluster.needs)
            yield [cluster]
    yield from flush(set(waiting))


def in_program_order(clusters: list[Cluster]) -> Iterator[Cluster]:
    unmet = {cluster: len(cluster.needs) for cluster in clusters}
    ready = [(cluster.nodes[0].serial, cluster) for cluster in clusters if not cluster.needs]
    heapq.heapify(ready)
    while ready:
        _, cluster = heapq.heappop(ready)
        yield cluster
        for reader in cluster.needed_by:
            unmet[reader] -= 1
            if not unmet[reader]:
                heapq.heappush(ready, (reader.nodes[0].serial, reader))
