"""Processes that compile for PoCL, so that this one finds the machine code in PoCL's cache.

PoCL compiles under one lock, and its first program loads 110 MiB of built-ins that are never freed. Builders
run in parallel, and exit when idle. They only fill the cache: the driver in this process compiles whatever
they leave undone or fail at, and it reports any error of the compiler.
"""

import atexit
import itertools
import json
import os
import platform
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from keras_gpubackend.process import register_at_fork
from keras_gpubackend.runtime import host
from keras_gpubackend.runtime.opencl import pocl_cache
from keras_gpubackend.target.kernel import Kernel, program_source, text_length

MAX_BUILDERS = 4  # More would not help: the first does all the parsing, which is a fifth of the work.
LONG_KERNEL = 2**14  # A kernel counts as one for each so many characters, since a chain holds many.
KERNELS_PER_BUILDER = 5  # Fewer kernels than this are built in the time that another builder takes to start.
ROOM_BYTES = 2**29  # Free memory needed per builder. The first takes 200 MB, and the model has yet to run.
IDLE_SECONDS = 45.0  # This outlasts the gap between autotuning trials, which a restart makes twice as slow.
BUILT, REFUSED = b"the builder has built it\n", b"the builder cannot build it\n"  # A driver may print too.
START = f"import sys; sys.path[:] = sys.argv[1:]; import {__package__}.builder as b; b.serve()"
LAST = (1,)  # It sorts after every kernel.
# These give NumPy, PoCL 3 and later PoCLs one thread each, and keep builders from pinning the same core.
THREADS = {
    "OPENBLAS_NUM_THREADS": "1",
    "POCL_MAX_PTHREAD_COUNT": "1",
    "POCL_CPU_MAX_CU_COUNT": "1",
    "POCL_AFFINITY": "0",
}
GOLD = (
    "/usr/lib/gold-ld"  # Debian's. PoCL links each kernel separately, and this linker saves 10 ms each time.
)

# A child forked while a builder starts would hold a pipe that `Popen` waits on. A `Popen` may itself run
# the hooks of a fork, as gevent's does, so the lock is reentrant.
_starting = threading.RLock()


class _Builder:
    """A process that starts when it is asked something, and ends when idle or at the end of its input."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: threading.Timer | None = None
        self._settings: dict[str, str] = {}
        self._has_failed = False

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def ask(self, request: dict[str, Any], settings: dict[str, str]) -> bool:
        """Send a request, and say whether it succeeded. A dead builder restarts only for new settings."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if settings != self._settings:
                self.stop()
                self._settings, self._has_failed = settings, False
            if not self._has_failed:
                # The last three come as Python exits, and from gevent outside its own thread.
                with suppress(OSError, ValueError, RuntimeError, TypeError):
                    if answer := self._exchange(json.dumps(request).encode() + b"\n"):
                        self._timer = threading.Timer(IDLE_SECONDS, self._retire)
                        self._timer.daemon = True
                        self._timer.start()
                        return answer.endswith(BUILT)
                self.stop()
                self._has_failed = True
            return False

    def _exchange(self, line: bytes) -> bytes:
        with _starting:
            process = self._process = self._process or subprocess.Popen(
                [sys.executable, "-c", START, *map(str, sys.path)],
                bufsize=0,  # A buffer has a lock, which a fork would leave held.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **self._settings},
                start_new_session=True,  # This shields it from Ctrl-C, as the flag below does on Windows.
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        assert process.stdin and process.stdout
        while line and process.poll() is None:
            line = line[process.stdin.write(line) :]
        return next((answer for answer in process.stdout if answer.endswith((BUILT, REFUSED))), b"")

    def _retire(self) -> None:
        with self._lock:
            self.stop()

    def stop(self) -> None:
        if process := self._process:
            process.kill()  # This is safe, because PoCL creates its files by an atomic rename.
            process.wait()
            self.forget()

    def forget(self) -> None:
        """Close the pipes, which in a forked child would let the builder outlive its parent."""
        process, self._process = self._process, None
        if process and process.stdin and process.stdout:
            process.poll()
            process.stdin.close()
            process.stdout.close()


_builders = [_Builder() for _ in range(MAX_BUILDERS)]


def prebuild(device: str, programs: Sequence[Sequence[Kernel]], cores: int) -> Iterator[str]:
    """Fill PoCL's cache, and yield each kernel's name as it is done. `device` is an `OpenCL.identity`.

    The first builder parses each program, so it alone loads the built-ins. All make machine code of the
    kernels parsed so far, the longest first, so that they end together.
    """
    weight = sum(max(text_length(kernel) // LONG_KERNEL, 1) for kernels in programs for kernel in kernels)
    count = min(_affordable_count(), cores, max(1, weight // KERNELS_PER_BUILDER))
    settings, order = _settings(), itertools.count()
    parsed: queue.PriorityQueue[Any] = queue.PriorityQueue()
    done: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    is_over = threading.Event()

    def parse(builder: _Builder) -> None:
        try:
            for kernels in programs:
                source = program_source(kernels)
                if is_over.is_set() or not builder.ask(_request(device, source), settings):
                    break
                for kernel in kernels:
                    parsed.put((-text_length(kernel), next(order), source, kernel))
        finally:
            for _ in range(count):
                parsed.put(LAST)

    def work(builder: _Builder) -> None:
        try:
            if builder is _builders[0]:
                parse(builder)
            elif not builder.ask(_request(device, ""), settings):
                return
            for _, _, source, kernel in iter(parsed.get, LAST):
                if is_over.is_set() or not builder.ask(_request(device, source, kernel), settings):
                    return
                done.put(kernel.name)
        finally:
            done.put(None)

    try:
        running = 0
        while running < count and _in_thread(work, _builders[running]):
            running += 1
        while running:
            with suppress(queue.Empty):
                if name := done.get(timeout=0.2):  # On Windows, Ctrl-C does not end a wait.
                    yield name
                else:
                    running -= 1
    finally:
        is_over.set()


def start_early(kernel: Kernel) -> None:
    """Have the first builder load the built-ins in the background, by building `kernel` for PoCL's CPU."""
    if _affordable_count():
        _in_thread(_builders[0].ask, _request("", program_source([kernel]), kernel), _settings())


def _request(device: str, source: str, kernel: Kernel | None = None) -> dict[str, Any]:
    """An empty launch generates the machine code. A cooperative kernel cannot be launched empty."""
    launches = [(kernel.name, kernel.parameters, kernel.group)] if kernel and not kernel.cooperative else []
    return {"device": device, "source": source, "launches": launches}


def _in_thread(function: Any, *arguments: Any) -> bool:
    with suppress(RuntimeError):  # Python is exiting, or may have no more threads.
        threading.Thread(target=function, args=arguments, daemon=True).start()
        return True
    return False


def _affordable_count() -> int:
    """Return how many builders may work now. On one core they would only add to the time."""
    if not host.can_start_python() or host.cores() == 1 or os.environ.get("POCL_KERNEL_CACHE") == "0":
        return 0
    affordable = sum(builder.is_running for builder in _builders) + max(0, host.spare_bytes() / ROOM_BYTES)
    return int(min(MAX_BUILDERS, host.cores(), affordable))


def _settings() -> dict[str, str]:
    """Return the variables that a builder's work depends on."""
    settings = {name: os.environ[name] for name in os.environ if name.startswith(("POCL_", "OCL_"))}
    if platform.machine() == "x86_64" and os.path.exists(f"{GOLD}/ld"):
        settings["COMPILER_PATH"] = os.environ.get("COMPILER_PATH", GOLD)
    return settings | THREADS | {"POCL_CACHE_DIR": str(pocl_cache.root().parent)}


@atexit.register
def _stop() -> None:
    for builder in _builders:
        builder.stop()


def _forked() -> None:
    _starting.release()
    for builder in _builders:
        builder.forget()
    _builders[:] = [_Builder() for _ in _builders]


register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_forked)
