"""The OpenCL driver, on pyopencl. It needs no more than OpenCL 1.1."""

import ctypes
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import repeat, starmap
from typing import Any, TypeVar

import numpy as np

from keras_gpubackend import process
from keras_gpubackend.runtime import limits
from keras_gpubackend.runtime.driver import (
    AllocationFailed,
    BuildFailed,
    Driver,
    DriverError,
    Entry,
    LaunchCall,
    LaunchRefused,
    Replay,
    Unavailable,
)
from keras_gpubackend.runtime.opencl import builders, gpu_queries, pocl, pocl_cache
from keras_gpubackend.target.kernel import Kernel

F = TypeVar("F", bound=Callable[..., Any])

DIRECT_BYTES = 2**16  # Copying less than this is faster than asking the driver to map it.
IDLE_DIRECT_BYTES = 2**20  # An idle device is slow to answer, and makes its copy while the host goes on.
# Platforms that serve any maker's devices: Mesa's two, and those that are layered on Vulkan and on Direct3D.
THIRD_PARTIES = ("rusticl", "Clover", "clvk", "OpenCLOn12")
SET_UP = {
    "linux": "Install the GPU's OpenCL driver, or PoCL for the CPU (`apt install pocl-opencl-icd`). The "
    "usual faults: no file in /etc/OpenCL/vendors names the driver (libmali), no access to /dev/mali0 or "
    "/dev/dri/renderD*, RUSTICL_ENABLE unset for Mesa.",
    "win32": "Install the graphics driver from the GPU's maker (AMD, Intel or NVIDIA), which has OpenCL; "
    "or, for the CPU, run `pip install intel-opencl-rt` and register it.",
    "darwin": "macOS has OpenCL for its GPU, which pip's pyopencl uses; a virtual machine may have none. For "
    "the CPU, run `conda install -c conda-forge pyopencl pocl`.",
}

# Status codes.
NO_MEMORY = (-4, -6)  # MEM_OBJECT_ALLOCATION_FAILURE, OUT_OF_HOST_MEMORY
NO_ROOM = (*NO_MEMORY, -5, -12, -61)  # OUT_OF_RESOURCES, MAP_FAILURE, INVALID_BUFFER_SIZE
REFUSED = (-5, -54, -55)  # OUT_OF_RESOURCES, INVALID_WORK_GROUP_SIZE, INVALID_WORK_ITEM_SIZE
NOT_FOUND = (-1, -1001)  # DEVICE_NOT_FOUND, PLATFORM_NOT_FOUND_KHR

cl: Any = None  # pyopencl, which takes a tenth of a second to import and may be missing.
private: process.PyOpenCL


def discover(prefix: str = "") -> list["OpenCL"]:
    """Return the devices of the platforms whose names start with `prefix`."""
    global cl, private
    try:
        if not cl:
            private = process.PyOpenCL()
            cl = private.module
    except (ImportError, OSError) as error:
        raise Unavailable(f"pyopencl does not load ({error}). Run `pip install pyopencl`.") from None
    drivers: list[OpenCL] = []
    failures, platforms = [], []
    with process.environment_variable("POCL_CACHE_DIR", str(pocl_cache.root())):
        try:
            platforms = cl.get_platforms()
        except cl.Error as error:
            failures.append(error)
        for number, platform in enumerate(x for x in platforms if _describe(x).startswith(prefix)):
            try:
                with pocl.starting_workers() if _describe(platform).startswith(pocl.NAME) else nullcontext():
                    devices = platform.get_devices()
                drivers += [OpenCL(platform, device, number) for device in devices]
            except cl.Error as error:
                failures.append(error)
    if not drivers:
        details = "".join(f" ({error})" for error in failures if error.code not in NOT_FOUND)
        raise Unavailable(
            f"OpenCL has no device{details}. {SET_UP.get(sys.platform, SET_UP['linux'])} "
            "`python -m keras_gpubackend doctor` looks for faults in the set-up."
        )
    return drivers


def _translated(error: Any, no_memory: tuple[int, ...] = NO_MEMORY) -> DriverError:
    return (AllocationFailed if error.code in no_memory else DriverError)(str(error))


def _launch_error(error: Any) -> DriverError:
    return LaunchRefused(str(error)) if error.code in REFUSED else _translated(error)


def _translating(no_memory: tuple[int, ...] = NO_MEMORY) -> Callable[[F], F]:
    def decorate(method: Any) -> Any:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return method(*arguments, **keywords)
            except cl.Error as error:
                raise _translated(error, no_memory) from None

        return call

    return decorate


@contextmanager
def _making_kernels() -> Iterator[None]:
    """A driver may put off compiling until now, so a failure is a build error, not a lost device."""
    try:
        with private.bare_kernels():
            yield
    except cl.Error as error:
        raise (AllocationFailed if error.code in NO_MEMORY else BuildFailed)(str(error)) from None


def _have_ended(events: list[Any]) -> bool:
    """Raise if one of the commands has failed."""
    statuses = set(map(cl.Event.get_info, events, repeat(cl.event_info.COMMAND_EXECUTION_STATUS)))
    if statuses and (worst := min(statuses)) < 0:
        raise DriverError(f"a command ended with {cl.status_code.to_string(worst, 'status %d')}")
    return not any(statuses)


def _describe(platform: Any) -> str:
    try:
        return f"{platform.name}, {platform.version}"
    except (cl.Error, ValueError):
        return "unknown platform"


def _query(device: Any) -> tuple[limits.Report, tuple[str, ...]]:
    """Return the device's plausible answers, and what was wrong with the others."""
    report, doubts = {}, []
    for key, is_plausible in limits.PLAUSIBLE.items():
        name = "MAX_COMPUTE_UNITS" if key == "compute_units" else key.upper()
        query = "CL_DRIVER_VERSION" if key == "driver_version" else f"CL_DEVICE_{name}"
        try:
            value = device.get_info(getattr(cl.device_info, name))
        except (cl.Error, ValueError, MemoryError) as error:  # Garbled text or lengths raise the last two.
            doubts.append(f"{query} failed ({error})")
            continue
        if key == "type" and value:
            value = "gpu" if value & cl.device_type.GPU else "cpu" if value & cl.device_type.CPU else "other"
        elif key == "local_mem_type":
            value = {0: "none", 1: "local", 2: "global"}.get(value, value)
        elif isinstance(value, str):
            value = " ".join("".join(filter(str.isprintable, value)).split())
        if is_plausible(value):
            report[key] = value
        else:
            doubts.append(f"{query} gave {value!r}")
    if report.get("type") == "gpu":
        report.update(gpu_queries.ask(cl, private.extension, device, report.get("extensions", "").split()))
    return report, tuple(doubts)


class OpenCL(Driver):
    def __init__(self, platform: Any, device: Any, platform_number: int = 0) -> None:
        self.platform, self.device, self.platform_number = platform, device, platform_number
        report, self.doubts = _query(device)
        platform_version = _describe(platform)
        self._is_pocl = platform_version.startswith(pocl.NAME)
        is_checker = "Oclgrind" in platform_version
        self.profile = dataclasses.replace(limits.profile_of(report), exact_buffers=is_checker)
        # Apple's driver runs a CPU's kernels on the system's threads, which have 512 KiB.
        usual = 2**19 if platform_version.startswith("Apple,") else pocl.STACK_BYTES
        if self.profile.family == "cpu":
            self.stack_bytes = pocl.stack_bytes() if self._is_pocl else usual
        if 0 < self.stack_bytes < pocl.LEAST_STACK_BYTES:
            self.doubts += ("its threads have under 2 MiB of stack (on Linux, run `ulimit -s 8192`)",)
            group = min(self.profile.max_group, limits.UNKNOWN_GROUP)
            self.profile = dataclasses.replace(self.profile, family="mobile", vector_width=4, max_group=group)
        self.version = f"{platform_version}, {report.get('version')}, driver {report.get('driver_version')}"
        self.is_gpu = self.has_watchdog = report.get("type") == "gpu"
        self.is_third_party = platform_version.startswith(THIRD_PARTIES) or (self._is_pocl and self.is_gpu)
        self.pci_address = report.get("pci_address")
        # Oclgrind trips over the optimiser's wide loads and undefined lanes, and over inlined calls.
        self._options = b"-w -cl-opt-disable -DSIMULATED" if is_checker else b"-w"
        if self.profile.exact_division:
            self._options += b" -cl-fp32-correctly-rounded-divide-sqrt"
        # PoCL finds a source in its own cache, whereas asking it for a binary compiles each kernel again.
        self._caches_sources = self._is_pocl or is_checker
        self.has_builders = self._is_pocl and report.get("type") == "cpu"
        if self.has_builders:
            self._options += pocl.host_macros()
        self.identity = f"{platform_version} {self.profile.name}"
        self._skips_header = " PoCL 3." in platform_version
        self._maps = self.profile.unified_memory and not is_checker
        self.queue: Any = None
        # An event for each command not yet known to have succeeded. A copy's event keeps its array alive.
        self.events: list[Any] = []
        self._checked = 0  # The number of commands before those. `mark` returns the count of all commands.
        self._checking = threading.RLock()  # An overdue signal handler may use the device too.
        self.linked: set[tuple[str, int, int]] = set()  # For `_LinkingEntry`.
        # The marker exists until this many commands have completed; see `note_first_launches`.
        self._marker, self._loading_until = pocl_cache.Marker(), 0

    def open(self) -> None:
        if self.queue:
            return
        try:
            self.context = cl.Context([self.device], [(cl.context_properties.PLATFORM, self.platform)])
            self._transfers, self.queue = self._new_queue(), self._new_queue()
        except cl.Error as error:
            raise Unavailable(f"{error}. Run `python -m keras_gpubackend doctor`.") from None

    def _new_queue(self) -> Any:
        try:
            return cl.CommandQueue(self.context, self.device)
        except cl.Error:
            # pyopencl first asks the device for its platform, and no query may keep a device from working.
            create = getattr(ctypes.CDLL(private.extension), "clCreateCommandQueue", None)
            if create:
                pointer = create.restype = ctypes.c_void_p
                handles = pointer(self.context.int_ptr), pointer(self.device.int_ptr)
                if queue := create(*handles, ctypes.c_uint64(0), None):
                    return cl.CommandQueue.from_int_ptr(ctypes.c_ssize_t(queue).value, retain=False)
            raise

    @_translating()
    def close(self, usable: bool) -> None:
        if usable:
            self.queue.finish()  # A driver's threads may crash if they are still at work as it unloads.
            self._marker.remove()

    @_translating(NO_ROOM)
    def allocate(self, nbytes: int) -> Any:
        flags = cl.mem_flags.READ_WRITE | (cl.mem_flags.ALLOC_HOST_PTR if self._maps else 0)
        return cl.Buffer(self.context, flags, nbytes)

    @_translating()
    def free(self, memory: Any) -> None:
        memory.release()

    @_translating(NO_ROOM)
    def write(self, memory: Any, data: np.ndarray, after: Any | None) -> None:
        if after is not None or data.size < (DIRECT_BYTES if self.events else IDLE_DIRECT_BYTES):
            self.events.append(private.enqueue_write(self.queue, memory, data.copy(), is_blocking=False))
        elif self._maps:
            view, mapped = cl.enqueue_map_buffer(
                self._transfers, memory, cl.map_flags.WRITE, 0, data.shape, np.uint8
            )
            _have_ended([mapped])
            view[:] = data
            self.events.append(view.base.release(self.queue))
        else:
            written = private.enqueue_write(self._transfers, memory, data)
            self._transfers.finish()  # A blocking write promises only that `data` may be used again.
            _have_ended([written])

    @_translating((*NO_MEMORY, -12))
    def read(self, memory: Any, data: np.ndarray) -> None:
        earlier = self._count()
        if self._maps and data.size >= DIRECT_BYTES:
            view, own = cl.enqueue_map_buffer(self.queue, memory, cl.map_flags.READ, 0, data.shape, np.uint8)
            _have_ended([own])
            data[:] = view
            view.base.release(self._transfers).wait()
        else:
            _have_ended([private.enqueue_read(self.queue, memory, data)])
        self.wait(earlier)

    @_translating()
    def start_read(self, memory: Any, data: np.ndarray) -> None:
        self.events.append(private.enqueue_read(self.queue, memory, data, is_blocking=False))

    @_translating(NO_ROOM)
    def copy(self, destination: Any, source: Any, nbytes: int) -> None:
        self.events.append(cl.enqueue_copy(self.queue, destination, source, byte_count=nbytes))

    @_translating(())
    def mark(self) -> int:
        self.queue.flush()
        return self._count()  # A marker would cost a command, and pyopencl's needs OpenCL 1.2.

    @_translating(())
    def is_done(self, event: int) -> bool:
        with self._checking:
            events = self.events[: max(0, event - self._checked)]
            # A queue goes on after a failed command, so the last one's status says nothing of the others.
            if has_ended := _have_ended(events[-1:]):
                _have_ended(events[:-1])
                del self.events[: len(events)]
                self._checked += len(events)
                if self._checked >= self._loading_until:
                    self._marker.remove()
            return has_ended

    @_translating(())
    def wait(self, event: int) -> None:
        with self._checking:
            last = self.events[: max(0, event - self._checked)][-1:]
        if last:
            last[0].wait()
            self.is_done(event)

    def _count(self) -> int:
        with self._checking:
            return self._checked + len(self.events)

    def note_first_launches(self, count: int) -> None:
        """Call this before enqueuing `count` launches whose kernels PoCL may have to load from its cache."""
        if self._is_pocl:
            with self._checking:
                self._loading_until = self._checked + len(self.events) + count
                self._marker.create()

    def prebuild(self, programs: Sequence[Sequence[Kernel]]) -> Generator[str, None, None]:
        if self.has_builders:
            yield from builders.prebuild(self.identity, programs, self.profile.compute_units)

    def build(self, source: str) -> tuple[Any, bytes]:
        program = self._from_source(source)
        if self._caches_sources:
            return program, self._stamp() + source.encode()
        with _making_kernels():
            kernels = program.all_kernels()  # noqa: F841 - Arm's binary has code only if these exist.
        try:
            return program, bytes(program.get_info(cl.program_info.BINARIES)[0])
        except cl.Error:
            return program, b""

    def load(self, image: bytes) -> Any:
        if self._caches_sources:
            if not image.startswith(stamp := self._stamp()):  # As a miss, it goes to the builders.
                raise BuildFailed("PoCL's cache no longer has this program.")
            return self._from_source(image.removeprefix(stamp).decode())
        program = self._built([self.device], [image])
        with _making_kernels():
            program.all_kernels()  # An image that yields no kernels is a cache miss.
        return program

    def _stamp(self) -> bytes:
        return b"//" + pocl_cache.stamp() + b"\n" if self._is_pocl else b""

    def _from_source(self, source: str) -> Any:
        if self._skips_header and not pocl.needs_header(source):
            with suppress(BuildFailed):  # On failure, build again with the whole header.
                return self._built(pocl.with_declarations(source), options=pocl.OPTION)
        return self._built(source)

    def _built(self, *content: Any, options: bytes = b"") -> Any:
        program, marker = None, pocl_cache.Marker()
        try:
            if self._is_pocl:
                pocl_cache.check_room()
                marker.create()
            program = private.Program(self.context, *content)
            private.build(program, options=self._options + options, devices=[self.device])
        except cl.Error as error:
            log = ""
            with suppress(cl.Error, ValueError):
                log = program.get_build_info(self.device, cl.program_build_info.LOG) if program else ""
            raise BuildFailed(f"{error}\n{log}".strip()) from None
        finally:
            marker.remove()
        return program

    def entry(self, module: Any, kernel: Kernel) -> Entry:
        if self.has_builders:
            pocl_cache.check_room()  # PoCL writes the machine code only at the first launch.
        kind = _LinkingEntry if self.has_builders and process.ignores_sigchld() else OpenCLEntry
        try:
            return kind(self, module, kernel.name)
        except BuildFailed as error:
            # PoCL takes an empty file in its cache for a program with no kernels.
            if self._is_pocl and "INVALID_KERNEL_NAME" in str(error):
                pocl_cache.Marker().create()
                raise BuildFailed(f"{error}. If PoCL's cache is damaged, a restart empties it.") from None
            raise

    def replay(self, launches: Sequence[LaunchCall]) -> Replay:
        calls = [(self.queue, entry.kernel, (groups * group,), (group,)) for entry, groups, group in launches]

        for entry, groups, group in launches:
            if isinstance(entry, _LinkingEntry) and not entry.is_linked(groups, group):
                return lambda: (0, None)  # The caller then launches them one by one.

        is_new = True

        def enqueue() -> tuple[int, DriverError | None]:
            nonlocal is_new
            if is_new:
                is_new = False
                self.note_first_launches(len(calls))
            events: list[Any] = []
            try:
                events.extend(starmap(cl.enqueue_nd_range_kernel, calls))  # This keeps those before an error.
            except cl.Error as error:
                return len(events), _launch_error(error)
            finally:
                self.events += events
            return len(events), None

        return enqueue


class OpenCLEntry(Entry):
    def __init__(self, driver: OpenCL, program: Any, name: str) -> None:
        self._driver, self._program, self._name, self._is_new = driver, program, name, True
        with _making_kernels():
            self.kernel = cl.Kernel(program, name)
        self.max_group = driver.profile.max_group  # If this is too large, the launch is refused and retried.
        with suppress(cl.Error):
            query = cl.kernel_work_group_info.WORK_GROUP_SIZE
            self.max_group = self.kernel.get_work_group_info(query, driver.device) or self.max_group

    def set_memory(self, index: int, memory: Any, /) -> None:
        try:
            self.kernel.set_arg(index, memory)
        except cl.Error as error:
            raise _translated(error) from None

    def set_scalar(self, index: int, data: bytes, /) -> None:
        try:
            private.set_bytes(self.kernel, index, data)
        except cl.Error as error:
            raise _translated(error) from None

    def launch(self, groups: int, group: int) -> None:
        driver = self._driver
        if self._is_new:
            self._is_new = False
            driver.note_first_launches(1)
        try:
            driver.events.append(
                cl.enqueue_nd_range_kernel(driver.queue, self.kernel, (groups * group,), (group,))
            )
        except cl.Error as error:
            raise _launch_error(error) from None
        except KeyboardInterrupt:
            with suppress(cl.Error):
                driver.queue.finish()  # The launch's event may have gone unrecorded.
            raise


class _LinkingEntry(OpenCLEntry):
    """For PoCL in a program that ignores SIGCHLD. It may link a kernel at its first launch of each size."""

    def is_linked(self, groups: int, group: int) -> bool:
        return (self._name, groups, group) in self._driver.linked

    def launch(self, groups: int, group: int) -> None:
        if self.is_linked(groups, group) or not process.ignores_sigchld():
            return super().launch(groups, group)
        with process.default_sigchld():
            super().launch(groups, group)
            with suppress(cl.Error):  # The next wait reports it.
                self._driver.queue.finish()
        self._driver.linked.add((self._name, groups, group))
