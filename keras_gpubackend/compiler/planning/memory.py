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
    free: dict[int, list[int]] = {}  # By size.
    for number, values in enumerate(steps):
        for x in values:
            if x in places:
                continue
            size = int(x.nbytes)
            if near := [n for n in free if n <= WASTE * size and size <= WASTE * n]:
                nearest = min(near, key=lambda n: (n < size, abs(n - size)))
                places[x] = best = free[nearest].pop()
                if not free[nearest]:
                    del free[nearest]
                sizes[best] = max(sizes[best], size)
            else:
                places[x] = len(sizes)
                sizes.append(size)
        for x in dict.fromkeys(values) if share else ():
            if last_step[x] == number:
                free.setdefault(sizes[places[x]], []).append(places[x])
    return places, sizes
