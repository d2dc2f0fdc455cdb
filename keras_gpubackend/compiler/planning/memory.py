"""Buffer assignment: values whose live ranges do not overlap share a buffer."""

from collections.abc import Sequence

from keras_gpubackend.ir import Value


def assign_buffers(steps: Sequence[Sequence[Value]], reuse: bool) -> tuple[dict[Value, int], list[int]]:
    """Given the temporaries that each step uses, return each one's buffer, and each buffer's size in bytes.

    The largest values are placed first, so no buffer ever grows, and smaller values fill the gaps in time.
    Among equally small buffers the most recently freed one wins, since it is the likeliest to be in a cache.
    """
    first_use: dict[Value, int] = {}
    last_use: dict[Value, int] = {}
    for step, values in enumerate(steps):
        for x in values:
            first_use.setdefault(x, step)
            last_use[x] = step
    buffers: dict[Value, int] = {}
    sizes: list[int] = []
    busy: list[int] = []  # For each buffer, one bit for each step in which it holds a value.
    for x in sorted(first_use, key=lambda x: -int(x.nbytes)):
        earlier = (1 << first_use[x]) - 1
        live = (2 << last_use[x]) - 1 - earlier
        if free := [buffer for buffer, bits in enumerate(busy) if reuse and not bits & live]:
            smallest = (buffer for buffer in free if sizes[buffer] == sizes[free[-1]])
            buffers[x] = max(smallest, key=lambda buffer: (busy[buffer] & earlier).bit_length())
            busy[buffers[x]] |= live
        else:
            buffers[x] = len(sizes)
            sizes.append(int(x.nbytes))
            busy.append(live)
    return buffers, sizes
