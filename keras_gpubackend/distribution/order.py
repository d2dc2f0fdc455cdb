"""Schedules the exchanges: as early, and in as few messages, as the graph allows."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from keras_gpubackend.distribution.layout import Layout
from keras_gpubackend.ir import Node, Value

# Sending up to this much costs little more than the latency. Such values, like a batch's statistics, have
# buckets of their own, so that they never wait behind the gradients.
SMALL_BYTES = 2**13
# A bucket is sent once it has this fraction of a step's bytes, so the last, which nothing hides, is small.
BUCKET_FRACTION = 1 / 6
MIN_BUCKET_BYTES, MAX_BUCKET_BYTES = 2**16, 2**24


@dataclass(eq=False)
class Bucket:
    values: list[Value] = field(default_factory=list)
    nbytes: int = 0


class Start(NamedTuple):
    bucket: Bucket


class Finish(NamedTuple):
    bucket: Bucket


def in_order(layout: Layout) -> Iterator[Node | Start | Finish]:
    """Yield the nodes in program order, but delay one that needs an exchange until no other can run."""
    nodes = layout.graph.nodes
    target = BUCKET_FRACTION * sum(x.nbytes for x in layout.exchanged)
    capacity = min(max(target, MIN_BUCKET_BYTES), MAX_BUCKET_BYTES)

    # A node needs (value, False) once the value is computed, and (value, True) once it is exchanged.
    unmet: list[set[tuple[Value, bool]]] = []
    readers = defaultdict(list)
    for number, node in enumerate(nodes):
        operands = zip(node.inputs, layout.routes[node].operands)
        unmet.append({(x, layout.needs_exchange(x, place)) for x, place in operands})
        for need in unmet[-1]:
            readers[need].append(number)
    ready = [number for number, needs in enumerate(unmet) if not needs]
    filling: dict[bool, Bucket] = defaultdict(Bucket)  # The key says whether the bucket is for small values.
    unfinished: dict[Value, Bucket] = {}

    def meet(need: tuple[Value, bool]) -> None:
        for number in readers[need]:
            unmet[number].remove(need)
            if not unmet[number]:
                heapq.heappush(ready, number)

    def computed(values: tuple[Value, ...]) -> Iterator[Start]:
        for x in values:
            meet((x, False))
            if x in layout.exchanged:
                bucket = unfinished[x] = filling[is_small := x.nbytes <= SMALL_BYTES]
                bucket.values.append(x)
                bucket.nbytes += int(x.nbytes)
                if bucket.nbytes >= capacity:
                    yield Start(filling.pop(is_small))

    yield from computed(layout.graph.inputs)
    while True:
        while ready:
            yield (node := nodes[heapq.heappop(ready)])
            yield from computed(node.outputs)
        if not unfinished:
            return
        # Wait for small values first: they block the backward pass, while the gradients can stay in flight.
        x = min(unfinished, key=lambda x: x.nbytes > SMALL_BYTES)
        bucket = unfinished[x]
        if filling.get(is_small := x.nbytes <= SMALL_BYTES) is bucket:
            yield Start(filling.pop(is_small))
        yield Finish(bucket)
        for x in bucket.values:
            del unfinished[x]
            meet((x, True))
