"""The binding on PyCUDA, for drivers and cards older than NVIDIA's wheels: the K80 and the Jetson Nano.

It relies on three things that PyCUDA does not promise. `setup.cfg` bounds its version, and
`tests/runtime/cuda/test_pycuda.py` checks each.

1. `Function._launch_kernel`. The public calls pack the arguments afresh each time, and then call this.
2. The text of a refused launch. Errors carry no code, and fatal faults have the same exception class.
3. That only making and destroying an object looks at PyCUDA's own stack of contexts. It aborts the process
   if a thread ends with one pushed, and objects warn if they die in another thread or after a fault. So the
   context is made current without PyCUDA and pushed only for those calls, and a card, which is never
   destroyed, owns every object.
"""

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pycuda.driver as cuda

from keras_gpubackend.process import never_free
from keras_gpubackend.runtime.cuda.binding import DISABLE_TIMING, NON_BLOCKING, Card, library
from keras_gpubackend.runtime.driver import AllocationFailed, DriverError, LaunchCall, LaunchRefused, Replay

P = ParamSpec("P")
R = TypeVar("R")


def _translate(error: Exception) -> DriverError:
    if isinstance(error, cuda.MemoryError):
        return AllocationFailed(str(error))
    if isinstance(error, cuda.LaunchError) and "too many resources" in str(error):
        return LaunchRefused(str(error))
    return DriverError(str(error))


def _translated(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except cuda.Error as error:
            raise _translate(error) from None

    return call


@_translated
def cards() -> list[Card]:
    cuda.init()
    return [PycudaCard(cuda.Device(index)) for index in range(cuda.Device.count())]


class PycudaCard(Card):
    def __init__(self, device: Any) -> None:
        self._device = device
        self.name, self.memory_bytes = device.name(), device.total_memory()
        self._owned: dict[int, Any] = {}  # By `id`.
        self._allocations: dict[int, int] = {}  # The `id` of each address.

    @_translated
    def attribute(self, name: str) -> int:
        return int(self._device.get_attribute(getattr(cuda.device_attribute, name)))

    @_translated
    def open(self) -> None:
        never_free(self)
        self._context = self._device.retain_primary_context()
        self._handle = ctypes.c_void_p(self._context.handle)

    def close(self) -> None:
        with suppress(cuda.Error):
            while cuda.Context.get_current() is self._context:  # Ctrl-C can come between a push and its pop.
                cuda.Context.pop()

    def activate(self) -> None:
        library().cuCtxSetCurrent(self._handle)

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        finally:
            cuda.Context.pop()
            self.activate()

    @_translated
    def _make(self, kind: Callable[..., R], *arguments: Any) -> R:
        with self._pushed():
            item = kind(*arguments)
            self._owned[id(item)] = item
        return item

    @_translated
    def _destroy(self, key: int) -> None:
        with self._pushed():
            del self._owned[key]

    def allocate(self, nbytes: int) -> int:
        allocation = self._make(cuda.mem_alloc, nbytes)
        self._allocations[int(allocation)] = id(allocation)
        return int(allocation)

    def free(self, memory: int) -> None:
        self._destroy(self._allocations.pop(memory))

    def pinned(self, nbytes: int) -> np.ndarray:
        return self._make(cuda.pagelocked_empty, nbytes, np.uint8)

    @_translated
    def upload(self, memory: int, data: np.ndarray, stream: Any) -> None:
        cuda.memcpy_htod_async(memory, data, stream)

    @_translated
    def download(self, memory: int, data: np.ndarray, stream: Any) -> None:
        cuda.memcpy_dtoh_async(data, memory, stream)

    @_translated
    def copy(self, destination: int, source: int, nbytes: int, stream: Any) -> None:
        cuda.memcpy_dtod_async(destination, source, nbytes, stream)

    def stream(self) -> Any:
        return self._make(cuda.Stream, NON_BLOCKING)

    @_translated
    def synchronize(self, stream: Any) -> None:
        stream.synchronize()

    def event(self) -> Any:
        return self._make(cuda.Event, DISABLE_TIMING)

    @_translated
    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    @_translated
    def wait_in_stream(self, event: Any, stream: Any) -> None:
        stream.wait_for_event(event)

    @_translated
    def is_done(self, event: Any) -> bool:
        return bool(event.query())

    @_translated
    def wait(self, event: Any) -> None:
        event.synchronize()

    def load(self, image: bytes) -> int:
        return id(self._make(cuda.module_from_buffer, image))

    def unload(self, module: int) -> None:
        self._destroy(module)

    @_translated
    def function(self, module: int, name: str, arguments: bytearray, shared_bytes: int) -> tuple[Any, int]:
        function = self._owned[module].get_function(name)
        if shared_bytes:
            function.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        limit = function.get_attribute(cuda.function_attribute.MAX_THREADS_PER_BLOCK)
        return (function._launch_kernel, arguments, shared_bytes), limit

    def launch(self, function: Any, groups: int, group: int, stream: Any) -> None:
        launch, *arguments = function
        try:
            launch((groups,), (group,), *arguments, stream)
        except cuda.Error as error:
            raise _translate(error) from None

    def replay(self, launches: Sequence[LaunchCall], stream: Any) -> Replay:
        functions = [(entry.function, groups, group) for entry, groups, group in launches]
        calls = [(launch, (groups,), (group,), *rest, stream) for (launch, *rest), groups, group in functions]

        def enqueue() -> tuple[int, DriverError | None]:
            done: list[None] = []
            try:
                done.extend(itertools.starmap(operator.call, calls))  # This keeps those before an error.
            except cuda.Error as error:
                return len(done), _translate(error)
            return len(done), None

        return enqueue
