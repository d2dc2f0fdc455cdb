"""Buffer assignment: values whose live ranges do not overlap share a buffer."""

from collections import defaultdict
from collections.abc import Sequence

from keras_gpubackend.ir import Value

MAX_SIZE_RATIO = 4  # A value reuses a free buffer only if their sizes are within this factor.


def assign_buffers(steps: Sequence[Sequence[Value]], reuse: bool) -> tuple[dict[Value, int], list[int]]:
    """Given the temporaries that each step uses, return each one's buffer, and each buffer's size in bytes.

    Among equally good buffers the most recently freed one wins, since it is the likeliest to be in a cache.
    """
    last_use = {x: step for step, values in enumerate(steps) for x in values}
    buffers: dict[Value, int] = {}
    sizes: list[int] = []
    free_by_size: dict[int, list[int]] = defaultdict(list)
    for step, values in enumerate(steps):
        for x in (x for x in values if x not in buffers):
            size = int(x.nbytes)
            if close := [n for n in free_by_size if max(n, size) <= MAX_SIZE_RATIO * min(n, size)]:
                best = min(close, key=lambda n: (n < size, abs(n - size)))
                buffers[x] = free_by_size[best].pop()
                if not free_by_size[best]:
                    del free_by_size[best]
                sizes[buffers[x]] = max(best, size)
            else:
                buffers[x] = len(sizes)
                sizes.append(size)
        for x in dict.fromkeys(values):
            if reuse and last_use[x] == step:
                free_by_size[sizes[buffers[x]]].append(buffers[x])
    return buffers, sizes
