"""The CUDA runtime, on whichever binding is installed."""

import importlib
import importlib.util
import itertools
import os
import struct
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from keras_gpubackend.runtime import limits, peaks
from keras_gpubackend.runtime.cuda import binding, nvrtc
from keras_gpubackend.runtime.cuda.binding import Card
from keras_gpubackend.runtime.driver import (
    AllocationFailed,
    BuildFailed,
    Driver,
    DriverError,
    Entry,
    HalfInstalled,
    LaunchCall,
    Replay,
    Unavailable,
)
from keras_gpubackend.target.kernel import DYNAMIC_SHARED, Kernel
from keras_gpubackend.target.profile import DeviceProfile

BINDINGS = {"cuda-bindings": "nvidia_binding", "PyCUDA": "pycuda_binding"}  # The preferred one first.
STAGE_BYTES = 2**21  # A copy goes in pieces, so that the host stages one while another is in flight.
MAX_STAGES = 32
POINTER = struct.Struct("P")


def discover() -> list[Driver]:
    """Return the cards that CUDA_VISIBLE_DEVICES leaves, in CUDA's order."""
    if sys.platform == "darwin":
        raise Unavailable("macOS has no CUDA. Its GPUs are reached through OpenCL.")
    try:
        binding.library()
    except OSError:
        raise (HalfInstalled if _is_wanted() else Unavailable)(
            f"NVIDIA's driver ({binding.LIBRARY}) was not found. If this machine has an NVIDIA card, install "
            "the driver until `nvidia-smi` works; start a container with `--gpus all`."
        ) from None
    reasons = []
    for name, module in BINDINGS.items():
        try:
            return [CudaDriver(card) for card in importlib.import_module(f"{__package__}.{module}").cards()]
        except ImportError as error:
            reasons.append(f"{name} cannot be imported ({error}).")
        except DriverError as error:
            raise _does_not_start(error) from None
    major = min(binding.driver_version()[0], 13)
    remedy = f'Run `pip install ".[cuda{major}]"`'
    if major < 12:  # NVIDIA has no wheels for it.
        remedy = 'With the nvcc of a toolkit no newer than the driver on PATH, run `pip install ".[cuda]"`'
    raise HalfInstalled(
        f"{' '.join(reasons)} {remedy} in the project's folder; or set GPUBACKEND_DEVICE=opencl."
    )


def _is_wanted() -> bool:
    """Say whether the user installed a binding. PyTorch brings NVIDIA's to machines that have no card."""

    def has(name: str) -> bool:
        try:
            return importlib.util.find_spec(name) is not None
        except ImportError:
            return False

    return has("pycuda") or (has("cuda.bindings") and not has("torch"))


def _does_not_start(error: DriverError) -> Unavailable:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    remedy = "Check that `nvidia-smi` lists a card; after a driver upgrade, reboot."
    if visible is not None:
        remedy += f" CUDA_VISIBLE_DEVICES is {visible!r}, and only the cards that it numbers are used."
    on_purpose = visible in ("", "-1")
    return (Unavailable if on_purpose else HalfInstalled)(f"CUDA does not start ({error}). {remedy}")


def _profile_of(card: Card) -> DeviceProfile:
    query = card.attribute
    memory = int(card.memory_bytes * (limits.UNIFIED_SHARE if query("INTEGRATED") else 1))
    capability = query("COMPUTE_CAPABILITY_MAJOR"), query("COMPUTE_CAPABILITY_MINOR")
    units = query("MULTIPROCESSOR_COUNT")
    bandwidth = 2e3 * query("MEMORY_CLOCK_RATE") * query("GLOBAL_MEMORY_BUS_WIDTH") / 8  # Clocks are in kHz.
    is_sanitized = any(name.startswith("NV_SANITIZER_INJECTION") for name in os.environ)
    profile = DeviceProfile(
        name=card.name,
        vendor="NVIDIA",
        family="desktop",
        compute_units=units,
        vector_width=1,
        max_group=min(query("MAX_THREADS_PER_BLOCK"), query("MAX_BLOCK_DIM_X")),
        local_bytes=query("MAX_SHARED_MEMORY_PER_BLOCK"),
        most_local_bytes=query("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        pointer_bytes=POINTER.size,
        memory_bytes=memory,
        unified_memory=bool(query("INTEGRATED")),
        exact_division=True,  # Both are NVRTC's defaults.
        denormals=True,
        kernel_timeout=bool(query("KERNEL_EXEC_TIMEOUT")),
        watchdog_seconds=limits.DESKTOP_WATCHDOG_SECONDS,
        peak=peaks.of_nvidia(card.name, capability, units, query("CLOCK_RATE") / 1e3, bandwidth),
        exact_buffers=is_sanitized or "stand-in" in card.name,
    )
    return limits.as_cuda(profile, capability)


class Handle:
    """An event or a module. The thread that drops it may have no context, so it only joins a free list."""

    def __init__(self, item: Any, returns: list[Any]) -> None:
        self.item, self._returns = item, returns

    def __del__(self) -> None:
        self._returns.append(self.item)


class CudaEntry(Entry):
    def __init__(self, card: Card, module: Handle, kernel: Kernel, stream: Any) -> None:
        self._offsets, end = [], 0
        for parameter in ("int32", "int32", *kernel.parameters):
            size = POINTER.size if parameter == "buffer" else 4
            end += -end % size
            self._offsets.append(end)
            end += size
        self.arguments = bytearray(end)
        shared_bytes = kernel.local_bytes if DYNAMIC_SHARED in kernel.helpers else 0
        self.function, self.max_group = card.function(module.item, kernel.name, self.arguments, shared_bytes)
        self._card, self._module, self._stream = card, module, stream

    def set_memory(self, index: int, memory: int, /) -> None:
        POINTER.pack_into(self.arguments, self._offsets[index], memory)

    def set_scalar(self, index: int, data: bytes, /) -> None:
        offset = self._offsets[index]
        self.arguments[offset : offset + 4] = data

    def launch(self, groups: int, group: int) -> None:
        self._card.launch(self.function, groups, group, self._stream)


class CudaDriver(Driver):
    """One card. Kernels and downloads share a stream; uploads have their own, to overlap with a step."""

    overlaps_writes = True
    build_threads = min(4, os.cpu_count() or 1)

    def __init__(self, card: Card) -> None:
        self.card = card
        self.profile = _profile_of(card)
        self.version = f"CUDA {nvrtc.dotted(binding.driver_version())}"
        self.max_groups = card.attribute("MAX_GRID_DIM_X")
        self.has_watchdog = bool(card.attribute("KERNEL_EXEC_TIMEOUT"))
        domain, bus, slot = map(card.attribute, ("PCI_DOMAIN_ID", "PCI_BUS_ID", "PCI_DEVICE_ID"))
        self.pci_address = domain, bus, slot
        self.has_graphs = card.has_graphs
        self._stream: Any = None
        self._staging: deque[tuple[np.ndarray, Any]] = deque()  # Pinned buffers and their events, by age.
        self._read_staging: list[tuple[np.ndarray, Any]] = []  # The same, for downloads; all are idle.
        self._spare_events: list[Any] = []
        self._dropped_modules: list[Any] = []
        self._loading = threading.Lock()

    def open(self) -> None:
        driver = binding.driver_version()
        self._nvrtc, self._target = nvrtc.choose(self.profile.compute_capability, driver)
        compiler = nvrtc.dotted(self._nvrtc.version)
        self.version = f"CUDA {nvrtc.dotted(driver)}, NVRTC {compiler} for {self._target}"
        try:
            self.card.open()
            self.card.activate()
            self._stream, self._uploads = self.card.stream(), self.card.stream()
        except DriverError as error:
            raise Unavailable(
                f"{self.profile.name} could not create a context ({error}). See in `nvidia-smi` whether "
                "another process holds the card or all of its memory."
            ) from None

    def activate(self) -> None:
        self.card.activate()

    def close(self, usable: bool) -> None:
        if self._stream is None:
            return
        self.card.close()
        if usable:
            with suppress(DriverError):
                self.card.activate()
                self.card.synchronize(self._stream)

    def allocate(self, nbytes: int) -> int:
        return self.card.allocate(nbytes)

    def free(self, memory: int) -> None:
        # Freeing waits for the card anyway, but PyCUDA would hold the GIL, and only print a fault.
        self.card.synchronize(self._stream)
        self.card.free(memory)

    def write(self, memory: int, data: np.ndarray, after: Handle | None) -> None:
        card = self.card
        if after is not None:
            card.wait_in_stream(after.item, self._uploads)
        for start in range(0, data.size, STAGE_BYTES):
            piece = data[start : start + STAGE_BYTES]
            stage, sent = self._next_staging_buffer()
            stage[: piece.size] = piece
            card.upload(memory + start, stage[: piece.size], self._uploads)
            card.record(sent, self._uploads)
            card.wait_in_stream(sent, self._stream)

    def _next_staging_buffer(self) -> tuple[np.ndarray, Any]:
        """Return pinned memory that no copy is reading, and the event to record after the next one."""
        card, stages = self.card, self._staging
        if not stages or (len(stages) < MAX_STAGES and not card.is_done(stages[0][1])):
            stages.appendleft(self._new_staging_buffer())
        card.wait(stages[0][1])
        stages.rotate(-1)
        return stages[-1]

    def _new_staging_buffer(self) -> tuple[np.ndarray, Any]:
        try:
            memory = self.card.pinned(STAGE_BYTES)
        except AllocationFailed:  # Pageable memory is as correct, only slower.
            memory = np.empty(STAGE_BYTES, np.uint8)
        return memory, self.card.event()

    def read(self, memory: int, data: np.ndarray) -> None:
        """A copy to pageable memory would wait inside the driver, where it holds up other threads' launches.

        So it goes to pinned memory, and this thread waits for an event and not for later launches.
        """
        card, starts, stages = self.card, range(0, data.size, STAGE_BYTES), []
        in_flight: deque[tuple[np.ndarray, np.ndarray, Any]] = deque()

        def receive() -> None:
            piece, stage, arrived = in_flight.popleft()
            card.wait(arrived)
            piece[:] = stage[: piece.size]

        try:
            for _ in starts[:2]:
                try:
                    stages.append(self._read_staging.pop())
                except IndexError:
                    stages.append(self._new_staging_buffer())
            for start, (stage, arrived) in zip(starts, itertools.cycle(stages)):
                if len(in_flight) == len(stages):
                    receive()
                piece = data[start : start + STAGE_BYTES]
                card.download(memory + start, stage[: piece.size], self._stream)
                card.record(arrived, self._stream)
                in_flight.append((piece, stage, arrived))
            while in_flight:
                receive()
        finally:  # If Ctrl-C left a copy in flight, the stream finishes it before the buffer's next one.
            self._read_staging += stages

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self.card.copy(destination, source, nbytes, self._stream)

    def mark(self) -> Handle:
        event = self._spare_events.pop() if self._spare_events else self.card.event()
        handle = Handle(event, self._spare_events)
        self.card.record(event, self._stream)
        return handle

    def is_done(self, event: Handle) -> bool:
        return self.card.is_done(event.item)

    def wait(self, event: Handle) -> None:
        self.card.wait(event.item)

    def build(self, source: str) -> tuple[Handle, bytes]:
        image, _ = self._nvrtc.compile(source, self._target)
        return self.load(image), image

    def load(self, image: bytes) -> Handle:
        with self._loading:
            if dropped := len(self._dropped_modules):
                self.card.synchronize(self._stream)  # Their kernels may still be running.
                for _ in range(dropped):
                    self.card.unload(self._dropped_modules.pop(0))
            try:
                return Handle(self.card.load(image), self._dropped_modules)
            except AllocationFailed:
                raise
            except DriverError as error:
                self.card.synchronize(self._stream)  # This raises instead, if the cause is an earlier fault.
                raise BuildFailed(str(error)) from None

    def entry(self, module: Handle, kernel: Kernel) -> Entry:
        return CudaEntry(self.card, module, kernel, self._stream)

    def replay(self, launches: Sequence[LaunchCall]) -> Replay:
        return self.card.replay(launches, self._stream)
