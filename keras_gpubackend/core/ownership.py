"""Which buffers a step may overwrite: those that nothing holds but the variable that the step replaces.

Python's reference counts tell. Whatever can still read a value, such as a tensor, a tape, a deferred op or
another variable, holds either its `Array` or, through another `Array`, its `Buffer`.
"""

import gc
import sys
from collections.abc import Sequence
from contextlib import suppress

from keras_gpubackend.core.array import HOST_ELEMENTS, Array
from keras_gpubackend.core.cell import Cell, array_of
from keras_gpubackend.errors import OutOfMemoryError
from keras_gpubackend.runtime.device import Buffer, Device

ONE_HOLDER = 2  # `sys.getrefcount` counts its own argument too.


def is_worth_donating(cell: Cell) -> bool:
    """A second copy of a small value costs little, and its array may keep one on the host anyway."""
    return cell.array.size > HOST_ELEMENTS


def _with_counts(cells: Sequence[Cell]) -> list[tuple[int, Array]]:
    """Return each cell's array and its reference count, in one call into C, so no thread can come between."""
    return list(zip(map(sys.getrefcount, map(array_of, cells)), map(array_of, cells)))


def _is_any_held(cells: Sequence[Cell]) -> bool:
    return max(map(sys.getrefcount, map(array_of, cells)), default=0) > ONE_HOLDER


def unshare(cells: Sequence[Cell], device: Device, collects_garbage: bool) -> None:
    """Give each cell whose array is held elsewhere a copy, so that `take_buffers` needs less memory.

    Of two cells that share an array, only one is then copied. Nor is an array that only garbage holds, if
    the garbage is collected here or when memory runs out.
    """
    if not _is_any_held(cells):
        return
    if collects_garbage:
        gc.collect()
    with suppress(OutOfMemoryError):
        for cell in cells:
            if _is_any_held([cell]):
                shape, dtype = cell.array.shape, cell.array.dtype
                cell.array = Array.on_device(device, device.copy(cell.array.buffer(device)), shape, dtype)


def take_buffers(cells: Sequence[Cell], device: Device) -> list[Buffer]:
    """Return each cell's buffer, or a copy of it if anything else holds it. Use `queue.writing_in_place`.

    Another thread may still read a cell before it is replaced. It cannot look at the value until the step is
    enqueued, so it gets the new value, which it then holds like any other.
    """
    return [
        x.buffer(device)
        if count == sys.getrefcount(x.buffer(device)) == ONE_HOLDER
        else device.copy(x.buffer(device))
        for count, x in _with_counts(cells)
    ]
