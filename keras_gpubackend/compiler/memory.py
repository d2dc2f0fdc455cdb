"""The memory plan: values whose lifetimes don't overlap share a buffer."""

from collections.abc import Sequence

from keras_gpubackend.ir import Value

WASTE = 4  # A free buffer is taken only by a value within this factor of its size.


def place(steps: Sequence[Sequence[Value]], share: bool) -> tuple[dict[Value, int], list[int]]:
    """Given the temporary values that each step touches, return each one's buffer and the buffers' bytes.

    Of equally good buffers the one freed last is taken, since it is the likeliest to be in a cache.
    """
    last_step = {x: number for number, values in enumerate(steps) for x in values}
    places: dict[Value, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for number, values in enumerate(steps):
        for x in values:
            if x in places:
                continue
            size = int(x.nbytes)
            near = [b for b in reversed(free) if sizes[b] <= WASTE * size and size <= WASTE * sizes[b]]
            if near:
                places[x] = best = min(near, key=lambda b: (sizes[b] < size, abs(sizes[b] - size)))
                free.remove(best)
                sizes[best] = max(sizes[best], size)
            else:
                places[x] = len(sizes)
                sizes.append(size)
        if share:
            free += [places[x] for x in dict.fromkeys(values) if last_step[x] == number]
    return places, sizes
