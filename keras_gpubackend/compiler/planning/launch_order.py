"""Scheduling: the order of the kernels, and which small ones are fused horizontally into one launch."""

import heapq
from collections.abc import Iterator

from keras_gpubackend.compiler.fusion.clusters import Cluster


def schedule(clusters: list[Cluster], small: set[Cluster], hoists: bool) -> Iterator[list[Cluster]]:
    """Yield batches of clusters that depend only on earlier batches. Only `small` clusters share a batch.

    Program order keeps live ranges short. But a small cluster is deferred until a large one needs it, and
    then runs with every other small one that is ready. With `hoists`, that includes those that come later
    in the program, such as the casts of weights and an optimizer's scalars.
    """
    order = list(in_program_order(clusters))
    deferred, done = dict.fromkeys(x for x in order if hoists and x in small), set[Cluster]()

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


def in_program_order(clusters: list[Cluster]) -> Iterator[Cluster]:
    unmet = {cluster: len(cluster.needs) for cluster in clusters}
    ready = [(cluster.nodes[0].serial, cluster) for cluster in clusters if not cluster.needs]
    heapq.heapify(ready)
    while ready:
        _, cluster = heapq.heappop(ready)
        yield cluster
        for consumer in cluster.needed_by:
            unmet[consumer] -= 1
            if not unmet[consumer]:
                heapq.heappush(ready, (consumer.nodes[0].serial, consumer))
