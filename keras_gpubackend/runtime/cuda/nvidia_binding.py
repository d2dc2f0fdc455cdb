"""The binding on NVIDIA's `cuda-bindings`, whose calls all release the GIL and return (status, *results)."""

import ctypes
import itertools
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from keras_gpubackend.errors import DeviceWarning
from keras_gpubackend.runtime.cuda.binding import DISABLE_TIMING, NON_BLOCKING, Card, driver_version
from keras_gpubackend.runtime.driver import AllocationFailed, DriverError, LaunchCall, LaunchRefused, Replay

ERRORS = {
    cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY: AllocationFailed,
    cuda.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: LaunchRefused,
}
BUFFER_POINTER, BUFFER_SIZE, END = 1, 2, 0  # CU_LAUNCH_PARAM_*


def cards() -> list[Card]:
    needed, present = cuda.CUDA_VERSION // 1000, driver_version()[0]
    if needed > present:  # It would fail at the first entry point that the driver lacks.
        raise ImportError(f"it is for CUDA {needed}, and the driver supports CUDA {present}")
    _call(cuda.cuInit, 0)
    return [NvidiaCard(_call(cuda.cuDeviceGet, index)) for index in range(_call(cuda.cuDeviceGetCount))]


def _error(function: Any, status: Any) -> DriverError:
    text = cuda.cuGetErrorString(status)[1] or b"error %d" % status
    return ERRORS.get(status, DriverError)(f"{function.__name__} failed: {text.decode()}")


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise _error(function, status)
    return results[0] if results else None


class NvidiaCard(Card):
    has_graphs = True

    def __init__(self, device: Any) -> None:
        self._device, self.has_warned = device, False
        # The thread that drops a graph may have no context, so the graph waits here to be destroyed.
        self.dropped_graphs: list[_GraphHandles] = []
        self.name = _call(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self.memory_bytes = _call(cuda.cuDeviceTotalMem, device)

    def attribute(self, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call(cuda.cuDeviceGetAttribute, attribute, self._device)

    def open(self) -> None:
        self._context = _call(cuda.cuDevicePrimaryCtxRetain, self._device)

    def activate(self) -> None:
        cuda.cuCtxSetCurrent(self._context)

    def allocate(self, nbytes: int) -> int:
        self.destroy_dropped_graphs()  # They hold device memory.
        return int(_call(cuda.cuMemAlloc, nbytes))

    def free(self, memory: int) -> None:
        _call(cuda.cuMemFree, memory)

    def pinned(self, nbytes: int) -> np.ndarray:
        address = _call(cuda.cuMemHostAlloc, nbytes, 0)
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def upload(self, memory: int, data: np.ndarray, stream: Any) -> None:
        _call(cuda.cuMemcpyHtoDAsync, memory, data.ctypes.data, data.size, stream)

    def download(self, memory: int, data: np.ndarray, stream: Any) -> None:
        _call(cuda.cuMemcpyDtoHAsync, data.ctypes.data, memory, data.size, stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: Any) -> None:
        _call(cuda.cuMemcpyDtoDAsync, destination, source, nbytes, stream)

    def stream(self) -> Any:
        return _call(cuda.cuStreamCreate, NON_BLOCKING)

    def synchronize(self, stream: Any) -> None:
        _call(cuda.cuStreamSynchronize, stream)

    def event(self) -> Any:
        return _call(cuda.cuEventCreate, DISABLE_TIMING)

    def record(self, event: Any, stream: Any) -> None:
        _call(cuda.cuEventRecord, event, stream)

    def wait_in_stream(self, event: Any, stream: Any) -> None:
        _call(cuda.cuStreamWaitEvent, stream, event, 0)

    def is_done(self, event: Any) -> bool:
        [status] = cuda.cuEventQuery(event)
        if status and status != cuda.CUresult.CUDA_ERROR_NOT_READY:
            raise _error(cuda.cuEventQuery, status)
        return not status

    def wait(self, event: Any) -> None:
        _call(cuda.cuEventSynchronize, event)

    def load(self, image: bytes) -> Any:
        return _call(cuda.cuModuleLoadData, image)

    def unload(self, module: Any) -> None:
        _call(cuda.cuModuleUnload, module)

    def function(self, module: Any, name: str, arguments: bytearray, shared_bytes: int) -> tuple[Any, int]:
        handle = _call(cuda.cuModuleGetFunction, module, name.encode())
        attributes = cuda.CUfunction_attribute
        if shared_bytes:
            allowed = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cuda.cuFuncSetAttribute, handle, allowed, shared_bytes)
        limit = _call(cuda.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        return _Function(handle, arguments, shared_bytes), limit

    def launch(self, function: Any, groups: int, group: int, stream: Any) -> None:
        [status] = cuda.cuLaunchKernel(
            function.handle, groups, 1, 1, group, 1, 1, function.shared_bytes, stream, 0, function.extra
        )
        if status:
            raise _error(cuda.cuLaunchKernel, status)

    def replay(self, launches: Sequence[LaunchCall], stream: Any) -> Replay:
        return _Graph(self, launches, stream).launch

    def destroy_dropped_graphs(self) -> None:
        while self.dropped_graphs:
            handles = self.dropped_graphs.pop()
            if handles.instance is not None:  # Its launches that were enqueued still run.
                _call(cuda.cuGraphExecDestroy, handles.instance)
            if handles.graph is not None:
                _call(cuda.cuGraphDestroy, handles.graph)


@dataclass
class _GraphHandles:
    launches: Sequence[LaunchCall]  # Their entries keep the modules loaded until the graph is destroyed.
    graph: Any = None  # It must outlive `instance`, whose nodes are updated through it.
    instance: Any = None


class _Graph:
    """A CUDA graph that is a chain of kernel nodes. Its first launch builds it, and later ones update it.

    It is not made by stream capture, which forbids some calls in every thread of the process, other
    libraries' included, and is ruined by one such call. Adding nodes touches no stream.
    """

    def __init__(self, card: NvidiaCard, launches: Sequence[LaunchCall], stream: Any) -> None:
        self._card, self._launches, self._stream = card, launches, stream
        self._handles = _GraphHandles(launches)
        self._arguments: list[bytearray] = [x.entry.arguments for x in launches]
        self._nodes: list[Any] = []
        self._node_arguments: list[bytes] = []

    def __del__(self) -> None:
        self._card.dropped_graphs.append(self._handles)

    def launch(self) -> tuple[int, DriverError | None]:
        try:
            if self._handles.instance is None:
                self._build()
            self._update()
            _call(cuda.cuGraphLaunch, self._handles.instance, self._stream)
        except DriverError as error:
            return 0, self._earlier_fault(error)
        return len(self._nodes), None

    def _build(self) -> None:
        self._card.dropped_graphs.append(self._handles)  # Ctrl-C may have left one half built.
        self._handles = handles = _GraphHandles(self._launches)
        self._card.destroy_dropped_graphs()
        self._nodes, self._node_arguments = [], list(map(bytes, self._arguments))
        handles.graph = graph = _call(cuda.cuGraphCreate, 0)
        for launch in self._launches:
            after = self._nodes[-1:]
            self._nodes.append(_call(cuda.cuGraphAddKernelNode, graph, after, len(after), _node(launch)))
        handles.instance = _call(cuda.cuGraphInstantiate, graph, 0)

    def _update(self) -> None:
        """Update the nodes whose arguments have changed. That does not affect launches already enqueued."""
        differs = map(operator.ne, self._arguments, self._node_arguments)
        for index in itertools.compress(itertools.count(), differs):
            self._node_arguments[index] = b""  # In case of Ctrl-C half way.
            node, parameters = self._nodes[index], _node(self._launches[index])
            _call(cuda.cuGraphExecKernelNodeSetParams, self._handles.instance, node, parameters)
            self._node_arguments[index] = bytes(self._arguments[index])

    def _earlier_fault(self, error: DriverError) -> DriverError | None:
        """Return the fault of an earlier kernel that caused `error`, or None if only the graph has failed."""
        try:
            self._card.synchronize(self._stream)
        except DriverError as fault:
            return fault
        if not self._card.has_warned:
            self._card.has_warned = True
            warnings.warn(
                f"A CUDA graph failed on {self._card.name} ({error}), so its kernels are launched one by "
                "one. That gives the same results, more slowly.",
                DeviceWarning,
                stacklevel=2,
            )
        return None


def _node(launch: LaunchCall) -> Any:
    node, function = cuda.CUDA_KERNEL_NODE_PARAMS(), launch.entry.function  # The node starts as zeros.
    node.func, node.extra, node.sharedMemBytes = function.handle, function.extra, function.shared_bytes
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.groups, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.group, 1, 1
    return node


class _Function:
    """A kernel with the `extra` of its launches, which gives all the arguments as one buffer."""

    def __init__(self, handle: Any, arguments: bytearray, shared_bytes: int) -> None:
        self.handle, self.shared_bytes = handle, shared_bytes
        self._data, self._size = ctypes.c_char.from_buffer(arguments), ctypes.c_size_t(len(arguments))
        data, size = ctypes.addressof(self._data), ctypes.addressof(self._size)
        self._extra = (ctypes.c_void_p * 5)(BUFFER_POINTER, data, BUFFER_SIZE, size, END)
        self.extra = ctypes.addressof(self._extra)
