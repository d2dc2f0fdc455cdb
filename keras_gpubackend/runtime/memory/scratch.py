"""The memory for a run's temporaries, which all plans share."""

import weakref
from collections.abc import Callable, Sequence

from keras_gpubackend.runtime.memory.pool import Buffer, Pool
from keras_gpubackend.target.executable import size_class

# A buffer is shared only within this factor of its size, so a small plan keeps no large one's memory alive.
MAX_SIZE_RATIO = 8


class Scratch:
    """A buffer lives while a plan holds it. If a later plan needs it larger, it grows for all of them."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def lend(self, sizes: Sequence[int], allocate: Callable[[int], Buffer]) -> list[Buffer]:
        """Call this under the queue's lock."""
        free = sorted(self._buffers, key=lambda buffer: buffer.nbytes)
        chosen: dict[int, Buffer] = {}
        larger: dict[Buffer, Buffer] = {}
        for index, size in sorted(enumerate(map(int, sizes)), key=lambda pair: -pair[1]):
            least = size_class(size)
            near = [
                buffer
                for buffer in free
                if least // MAX_SIZE_RATIO <= buffer.nbytes <= least * MAX_SIZE_RATIO
            ]
            if not near:
                chosen[index] = allocate(size)
                continue
            chosen[index] = buffer = next((buffer for buffer in near if buffer.nbytes >= size), near[-1])
            free.remove(buffer)
            if buffer.nbytes < size:
                larger[buffer] = allocate(size)
        if larger:  # Swap only now that everything fits, so a plan that is too large changes nothing.
            self._swap(larger)
            larger.clear()
            self._pool.collect()
            self._pool.trim(0)  # The smaller blocks are unlikely to be needed again.
        self._buffers.update(chosen.values())
        return [chosen[index] for index in range(len(sizes))]

    def _swap(self, larger: dict[Buffer, Buffer]) -> None:
        """Exchange the memory of each pair. A runner sees the new handles when it is next bound."""
        moves = [(a, b.block) for pair in larger.items() for a, b in (pair, pair[::-1])]

        def move() -> None:
            for buffer, block in moves:
                self._pool.assign(buffer, block)

        try:
            move()
        except KeyboardInterrupt:  # After half a swap, kernels would write to other buffers' memory.
            move()
            raise
