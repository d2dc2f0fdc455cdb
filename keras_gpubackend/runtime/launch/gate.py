"""The gate that every launch passes: it checks limits, splits long launches, and retries refused ones."""

import dataclasses
import struct
from typing import Any

import numpy as np

from keras_gpubackend.errors import DeviceError, ProfileChanged
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.driver import AllocationFailed, DriverError, Entry, LaunchCall, LaunchRefused
from keras_gpubackend.runtime.launch.command_queue import CommandQueue
from keras_gpubackend.runtime.launch.private_memory import private_bytes
from keras_gpubackend.target.executable import Launch
from keras_gpubackend.target.kernel import MAX_INDEX, Kernel
from keras_gpubackend.target.profile import DESKTOP_GROUP, DeviceProfile

# Under a watchdog, a flush must end in time even if its kernels are this many times slower than the device's
# rates. Arithmetic is that slow without vectors or tiles, and memory traffic with scattered accesses.
ARITHMETIC_MARGIN, MEMORY_MARGIN = 100, 20
# The work-items that a compute unit runs at once. They make a wave, and a part-filled wave wastes time.
RESIDENT_ITEMS = {"cpu": 1, "mobile": 256, "desktop": 1024}

_pack_int, _pack_uint, _pack_float = (struct.Struct(f"={code}").pack for code in "iIf")
_PACKERS = {"buffer": None, "int32": _pack_int, "uint32": _pack_uint, "float32": _pack_float}


def has_watchdog(profile: DeviceProfile) -> bool:
    """CUDA says for itself whether a card has one. OpenCL cannot be asked."""
    return profile.kernel_timeout if profile.api == "cuda" else profile.family != "cpu"


def watchdog_work(profile: DeviceProfile) -> int:
    """Return the operations that one flush may hold."""
    return max(int(profile.rates.flops * profile.watchdog_seconds / ARITHMETIC_MARGIN), 1)


def charged_work(launch: Launch, profile: DeviceProfile) -> int:
    """Return a launch's operations or, if it is memory-bound, the operations that would take as long."""
    flops_per_byte = profile.rates.flops / profile.rates.bandwidth
    return max(launch.work, int(launch.bytes_moved * flops_per_byte * MEMORY_MARGIN / ARITHMETIC_MARGIN))


def _groups_within_watchdog(groups: int, group: int, work: int, profile: DeviceProfile) -> int:
    """Return the work-groups in one chunk: all, else whole waves, else an equal number per compute unit."""
    timely, units = groups * watchdog_work(profile) // (work or 1), profile.compute_units
    if timely >= groups:
        return max(groups, 1)
    wave = units * max(RESIDENT_ITEMS[profile.family] // group, 1)
    return timely // wave * wave or timely // units * units or units


def count_chunks(group: int, items: int, work: int, profile: DeviceProfile) -> int:
    """Return the number of chunks into which a launch is split."""
    groups = -(-items // group)
    return -(-groups // _groups_within_watchdog(groups, group, work if has_watchdog(profile) else 0, profile))


class Gate:
    """A device's limits, which are lowered when its driver refuses a launch."""

    def __init__(self, queue: CommandQueue, profile: DeviceProfile) -> None:
        self.queue, self.profile, self.local_bytes = queue, profile, profile.usable_local_bytes
        self.has_watchdog = queue.driver.has_watchdog or has_watchdog(profile)
        self.groups: dict[str, int] = {}  # Smaller work-group sizes for the kernels that were refused.

    def lower_profile(self, max_group: int) -> None:
        """Make later kernels use smaller work-groups. In OpenCL, very small ones get the mobile kernels."""
        profile = dataclasses.replace(self.profile, max_group=min(max_group, self.profile.max_group))
        if (profile.api, profile.family) == ("opencl", "desktop") and max_group < DESKTOP_GROUP:
            profile = dataclasses.replace(profile, family="mobile", vector_width=4, local_bytes=0)
        self.profile = profile


class BoundKernel:
    """A kernel with its launch size. It keeps its arguments from one launch to the next."""

    def __init__(self, gate: Gate, entry: Entry, kernel: Kernel, items: int, work: int, origin: str):
        self.kernel, self.items, self.work = kernel, items, work
        self.label = f"{kernel.name} (from {origin})" if origin else kernel.name
        self._gate, self._queue, self._timeline, self._entry = gate, gate.queue, gate.queue.timeline, entry
        self._set_memory, self._set_scalar = entry.set_memory, entry.set_scalar
        self._packers = [_PACKERS[parameter] for parameter in kernel.parameters]
        gate.queue.owners.add(self)
        self._check()
        wanted = gate.groups.get(kernel.name, kernel.group)
        self._set_group(
            min(wanted, self._items_that_fit_the_stack(), entry.max_group, gate.profile.max_group)
        )
        entry.set_scalar(0, _pack_int(0))
        entry.set_scalar(1, _pack_int(items))

    def set(self, position: int, value: Any) -> None:
        """Set the argument at `position` of `Kernel.parameters`: a Buffer (not kept alive) or a number."""
        pack = self._packers[position]
        try:
            if pack is None:
                self._set_memory(position + 2, value.handle)
            else:
                self._set_scalar(position + 2, pack(value))
        except (struct.error, OverflowError):  # Convert it as a C cast would.
            with np.errstate(all="ignore"):
                data = np.asarray(value).astype(self.kernel.parameters[position]).tobytes()
            self._set_scalar(position + 2, data)
        except DriverError as error:
            raise self._queue.mark_lost(error) from None

    def single_call(self) -> LaunchCall | None:
        """Return the driver call that `launch` makes, or None if it makes several or none."""
        return (
            LaunchCall(self._entry, self._single_call_groups, self.group)
            if self._single_call_groups
            else None
        )

    def launch(self) -> None:
        """Enqueue the kernel, under `running()`. All work on a device runs in the order of enqueueing."""
        if self._single_call_groups:
            try:
                if self.work_limit:
                    self._timeline.note_work(self.work, self.work_limit)
                self._entry.launch(self._single_call_groups, self.group)
            except DriverError as error:
                self.launch_in_chunks(error)
            else:
                self._note(self.items)
        elif self.items:
            self.launch_in_chunks(None)

    def dry_run(self) -> None:
        """Launch the kernel on an empty range, so that the driver refuses it now if it ever will.

        A driver that allocates lazily also allocates the arguments now. If this raises, call it again.
        """
        if self.items:
            self._set_scalar(1, _pack_int(0))
            self._launch_chunk(0, None)
            self._timeline.note_launches([self.label])
            self._set_scalar(1, _pack_int(self.items))

    def _note(self, items: int) -> None:
        timeline = self._timeline
        timeline.items += items
        counters.launches += 1
        timeline.commands.append(self.label)
        timeline.last_launch = timeline.clock = timeline.clock + 1
        if len(timeline.commands) >= timeline.batch_commands:
            self._queue.submit()

    def _check(self) -> None:
        kernel, profile, name = self.kernel, self._gate.profile, self._queue.name
        pointers = kernel.parameters.count("buffer")
        argument_bytes = pointers * profile.pointer_bytes + 4 * (len(kernel.parameters) - pointers + 2)
        for what, needed, limit in (
            ("arguments", len(kernel.parameters) + 2, profile.max_arguments),
            ("bytes of arguments", argument_bytes, profile.argument_bytes),
            ("bytes of local memory", kernel.local_bytes, self._gate.local_bytes),
            ("work-items", self.items, MAX_INDEX - kernel.group + 1),
        ):
            if not 0 <= needed <= limit:
                raise DeviceError(f"Kernel {self.label} needs {needed} {what}; {name} allows {limit}.")
        if kernel.cooperative and self.items % kernel.group:
            raise DeviceError(
                f"Kernel {self.label} needs whole work-groups of {kernel.group}, not {self.items}."
            )

    def _items_that_fit_the_stack(self) -> int:
        """Return the work-items whose arrays fit a CPU thread's stack, which nothing guards from overflow."""
        stack = self._queue.driver.stack_bytes
        needed, room = stack and private_bytes(self.kernel), stack - stack // 8
        if needed > room:
            raise DeviceError(
                f"Kernel {self.label} needs {needed:,} bytes of private memory; {self._queue.name} allows "
                f"{room:,}. Use a smaller window or smaller arrays, or on Linux raise `ulimit -s`."
            )
        return 1 << (room // needed).bit_length() - 1 if needed * self.kernel.group > room else MAX_INDEX

    def _set_group(self, limit: int) -> None:
        """Choose the work-group size, within `limit`, and the number of work-groups in each chunk."""
        gate, kernel = self._gate, self.kernel
        if (kernel.cooperative or kernel.states_group) and limit < kernel.group:
            gate.lower_profile(limit)
            raise ProfileChanged(f"Kernel {self.label} needs work-groups of {kernel.group}, above {limit}.")
        self.group = min(kernel.group, limit)
        groups = -(-self.items // self.group)
        self._chunk_groups = self._queue.driver.max_groups
        self.work_limit = watchdog_work(gate.profile) if gate.has_watchdog and self.work else 0
        if self.work_limit:
            timely = _groups_within_watchdog(groups, self.group, self.work, gate.profile)
            self._chunk_groups = min(self._chunk_groups, timely)
        self._single_call_groups = groups if groups <= self._chunk_groups else 0

    def launch_in_chunks(self, error: DriverError | None, first: int = 0) -> None:
        """Launch chunk by chunk from the work-item `first`. `error` is that of a first attempt, if any."""
        while first < self.items:
            items, error = self._launch_chunk(first, error), None
            first += items
            self._note(items)

    def _launch_chunk(self, first: int, error: DriverError | None) -> int:
        """Enqueue one chunk, recovering from refusals, and return the number of its work-items."""
        has_freed = False
        try:
            while True:
                if error:
                    has_freed = self._recover(error, has_freed)
                groups = min(self._chunk_groups, -(-(self.items - first) // self.group))
                items = min(groups * self.group, self.items - first)
                if self.work_limit:
                    self._timeline.note_work(self.work * items // self.items, self.work_limit)
                if first:  # From now on each launch must set this argument.
                    self._single_call_groups = 0
                try:
                    self._set_scalar(0, _pack_int(first))
                    self._entry.launch(groups, self.group)
                    return items
                except DriverError as again:
                    error = again
        except DriverError as fatal:
            raise self._queue.mark_lost(fatal, self.label) from None

    def _recover(self, error: DriverError, has_freed: bool) -> bool:
        """Shrink the work-group or free memory for another attempt, or raise. Return the new `has_freed`."""
        if isinstance(error, LaunchRefused) and self.group > 1:
            self._queue.synchronize()  # Some drivers report an earlier kernel's fault as a refusal.
            smaller = self._gate.groups[self.kernel.name] = 1 << (self.group - 1).bit_length() - 1
            self._set_group(smaller)
            return has_freed
        if not isinstance(error, LaunchRefused | AllocationFailed):
            raise error
        if not has_freed:
            self._queue.free_spare_memory()
            return True
        if isinstance(error, AllocationFailed):
            raise self._queue.out_of_memory(f"the buffers of kernel {self.label}", error) from None
        raise DeviceError(
            f"{self._queue.name} refused to launch kernel {self.label} even with one work-item in a group "
            f"({error}). Lower the batch size, or check the driver with `python -m keras_gpubackend doctor`."
        ) from None
