"""Putting the clusters in order, with small ones side by side in one launch."""

import heapq
from collections.abc import Callable, Iterator

from keras_gpubackend.compiler.fusion.clusters import Cluster


def schedule(
    clusters: list[Cluster], is_small: Callable[[Cluster], bool], looks_ahead: bool = False
) -> Iterator[list[Cluster]]:
    """Yield batches of clusters that need only earlier batches. A batch of several has only small ones.

    The order is the program's, which keeps lifetimes short. But a small cluster is put off until a large
    one needs it, and then takes along every other small one that is ready: if it `looks_ahead`, even those
    that come later in the program, such as the casts of weights and an optimizer's scalars.
    """
    order = list(in_program_order(clusters))
    small = dict.fromkeys(filter(is_small, order))
    waiting, done = dict(small) if looks_ahead else {}, set[Cluster]()

    def flush(wanted: set[Cluster]) -> Iterator[list[Cluster]]:
        while not wanted.isdisjoint(waiting):
            ready = [cluster for cluster in waiting if cluster.needs <= done]
            for cluster in ready:
                del waiting[cluster]
            done.update(ready)
            yield ready

    for cluster in order:
        if cluster not in small:
            yield from flush(cluster.needs)
            done.add(cluster)
            yield [cluster]
        elif cluster not in done:
            waiting[cluster] = None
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
