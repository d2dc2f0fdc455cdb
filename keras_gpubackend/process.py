"""Every change that we make to the process or to pyopencl, and every private name of theirs that we use.

`src/patches.py` has the changes to Keras. tests/runtime/test_internals.py fails if one of the private names
changes, and setup.cfg bounds pyopencl's version.
"""

import _signal  # type: ignore[import-not-found]  # `signal` converts each handler to an enum, which is slow.
import _thread
import ctypes
import functools
import gc
import importlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

# Environment variables.


def environment_reader(name: str) -> Callable[[], bytes | str | None]:
    """Every eager op reads settings, and `os.environ.get` is ten times slower than the dict behind it."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


@contextmanager
def environment_variable(name: str, value: str) -> Iterator[None]:
    """Set a variable for the duration of the block."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


# Importing Keras.


def _is_chosen_backend() -> bool:
    """Say whether Keras would load this backend now. The environment takes precedence over keras.json."""
    if name := os.environ.get("KERAS_BACKEND"):
        return name == "gpubackend"
    home = os.path.expanduser("~")
    default = os.path.join(home if os.access(home, os.W_OK) else "/tmp", ".keras")
    path = os.path.expanduser(os.path.join(os.environ.get("KERAS_HOME", default), "keras.json"))
    with suppress(OSError, ValueError, LookupError, TypeError), open(path) as file:
        return json.load(file)["backend"] == "gpubackend"
    return False


class _ImportHook:
    """Acts at certain points of Keras's import, which `set_backend` repeats. It finds no module itself."""

    def __init__(self) -> None:
        self._x64_override = ExitStack()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("keras_gpubackend.src"):
            self._x64_override.close()
        if name not in ("keras", "keras.src.backend.config", "keras.layers") or not _is_chosen_backend():
            return
        if name == "keras":  # Keras refuses a plugin that it does not list.
            os.environ.setdefault("KERAS_ALLOW_UNOFFICIAL_BACKEND", "1")
        elif name == "keras.layers":  # `keras.src` is complete. Keras loads only registered layer classes.
            importlib.import_module("keras_gpubackend.layers")
        else:  # This module refuses a plugin any other mode. `src/patches.py` then applies the user's.
            self._x64_override.enter_context(environment_variable("KERAS_X64_MODE", "off"))


def install_import_hook() -> None:
    _ImportHook().find_spec("keras")  # Child processes inherit the permission, even if we never import Keras.
    if not any(type(finder).__module__ == __name__ for finder in sys.meta_path):  # `set_backend` reloads us.
        sys.meta_path.insert(0, _ImportHook())


# The garbage collector, and forks.


@contextmanager
def gc_paused() -> Iterator[None]:
    """A graph is many small objects that all stay alive, so searching them for garbage wastes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_heap_trimmed_at = 0.0


def trim_heap(interval: float = 1.0) -> None:
    """Have glibc return its free pages to the system. That walks the heap, so wait `interval` seconds."""
    global _heap_trimmed_at
    if sys.platform == "linux" and time.monotonic() > _heap_trimmed_at + interval:
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # musl has none.
        _heap_trimmed_at = time.monotonic()


def never_free(item: object) -> None:
    """Leak a reference, so that the object's destructor does not run even when Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


register_at_fork = getattr(os, "register_at_fork", lambda **handlers: None)  # Windows has no fork.

# Signals.

MAX_DELAY_SECONDS = 5.0  # After this a handler runs anyway, so it can end a long build or an endless loop.
# Programs handle these signals to save their work or to report progress.
_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGVTALRM SIGPROF SIGXCPU SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES.split() if hasattr(signal, name)]
_NOTHING = nullcontext()
_harmless: list[Any] = []  # The most recent list of handlers in which none needed deferring.
_sigchld_lock = threading.RLock()

Context = Callable[[], AbstractContextManager[Any]]


def _signal_main_thread(number: int) -> None:
    if hasattr(signal, "pthread_kill"):  # Unlike `interrupt_main`, this interrupts a blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        _thread.interrupt_main(number)  # type: ignore[arg-type]


def deferring_handlers(if_overdue: Context = nullcontext) -> AbstractContextManager[Any]:
    """Defer the program's signal handlers to the end of the block, where they can safely use the device.

    Inside the block they would find a half-enqueued step, or variables that are being traced. An overdue
    handler runs inside `if_overdue`. Python's default handler for Ctrl-C only raises, so it is not deferred.
    """
    global _harmless
    handlers = list(map(_signal.getsignal, _SIGNALS))
    if handlers == _harmless:
        return _NOTHING
    own = {
        number: handler
        for number, handler in zip(_SIGNALS, handlers)
        if callable(handler) and handler is not signal.default_int_handler and type(handler) is not _Deferral
    }
    if not own:
        _harmless = handlers
        return _NOTHING
    return _Deferral(own, if_overdue).installed()


def uninterrupted() -> AbstractContextManager[Any]:
    """Defer every signal handler, Ctrl-C's included, to the end of the block, however long that takes."""
    handlers = list(map(_signal.getsignal, _SIGNALS))
    own = itertools.compress(zip(_SIGNALS, handlers), map(callable, handlers))
    return _Deferral(dict(own), None).installed()


class _Deferral:
    """A signal handler that replaces the program's own, and calls them later.

    Without `if_overdue`, a handler is never overdue.
    """

    def __init__(self, handlers: dict[int, Any], if_overdue: Context | None) -> None:
        self._handlers, self._if_overdue = handlers, if_overdue
        self._pending: dict[int, Any] = {}  # The frame that each signal has interrupted.
        self._is_waiting = True
        self._ended: Any = None  # A lock that the timer thread waits for.

    def __call__(self, number: int, frame: Any) -> None:
        if not self._is_waiting:
            self._pending.pop(number, None)
            with (self._if_overdue or nullcontext)():
                self._handlers[number](number, frame)
            return
        self._pending[number] = frame
        if self._if_overdue and not self._ended:
            self._ended = ended = _thread.allocate_lock()
            ended.acquire()
            with suppress(RuntimeError):  # No more threads can be started.
                _thread.start_new_thread(self._resend_if_overdue, ())

    def _resend_if_overdue(self) -> None:
        if not self._ended.acquire(timeout=MAX_DELAY_SECONDS):
            self._is_waiting = False
            for number in list(self._pending):
                _signal_main_thread(number)

    def _deliver(self, number: int) -> None:
        if number in self._pending:
            self._handlers[number](number, self._pending.pop(number))

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with suppress(ValueError):  # Only the main thread runs handlers, and this is another.
                for number in self._handlers:
                    _signal.signal(number, self)
            yield
        finally:
            self._is_waiting = False
            if self._ended:
                self._ended.release()
            with ExitStack() as stack:  # Every handler runs, even if one raises.
                for number, handler in self._handlers.items():
                    stack.callback(self._deliver, number)
                    if _signal.getsignal(number) is self:
                        _signal.signal(number, handler)


@functools.cache
def resend_lost_interrupts() -> None:
    """Install a hook that sends Ctrl-C again whenever Python has dropped its KeyboardInterrupt.

    Python raises it in whatever code is running. If that is a finalizer, or a callback of a weak reference or
    of the garbage collector, the exception cannot propagate, so Python only prints it.
    """
    report = sys.unraisablehook

    def hook(dropped: Any) -> None:
        is_interrupt = issubclass(dropped.exc_type, KeyboardInterrupt)
        if not (is_interrupt and callable(signal.getsignal(signal.SIGINT))):
            report(dropped)
        else:  # Another thread sends it once this hook has returned. Otherwise it would be raised in here.
            _thread.start_new_thread(_signal_main_thread, (signal.SIGINT,))

    sys.unraisablehook = hook


def ignores_sigchld() -> bool:
    return hasattr(signal, "SIGCHLD") and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN


@contextmanager
def default_sigchld() -> Iterator[None]:
    """PoCL runs a linker and aborts unless it gets the exit status, which an ignored SIGCHLD discards."""
    set_handler = ctypes.CDLL(None).signal  # `signal.signal` works only in the main thread.
    with _sigchld_lock:
        try:
            set_handler(signal.SIGCHLD, ctypes.c_void_p(signal.SIG_DFL))
            yield
        finally:
            set_handler(signal.SIGCHLD, ctypes.c_void_p(signal.SIG_IGN))
            with suppress(ChildProcessError):  # The program expects no zombies.
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


# The threads that PoCL starts.


@contextmanager
def large_thread_stacks(nbytes: int, result: list[int]) -> Iterator[None]:
    """Try to give threads that start in the block `nbytes` of stack, and append what they got to `result`.

    The default is `ulimit -s` with glibc, 128 KiB with musl, and 512 KiB on macOS.
    """
    libc, size = ctypes.CDLL(None), ctypes.c_size_t()
    attributes = (ctypes.c_long * 32)()  # This is larger than any system's pthread_attr_t.
    getattr(libc, "pthread_getattr_default_np", libc.pthread_attr_init)(attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))

    def set_default(nbytes: int) -> bool:
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(nbytes))
        return hasattr(libc, "pthread_setattr_default_np") and not libc.pthread_setattr_default_np(attributes)

    before, is_raised = _threads(), size.value < nbytes and set_default(nbytes)
    try:
        yield
    finally:
        if is_raised:
            set_default(size.value)
    # If no thread has started, other code started PoCL before us, or it runs kernels in the caller's thread.
    result.append(nbytes if is_raised and not (before and _threads() <= before) else size.value)


def _threads() -> set[str]:
    with suppress(OSError):
        return set(os.listdir("/proc/self/task"))
    return set()


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Threads that start in the block inherit Linux's SCHED_BATCH, so they do not preempt others on waking.

    Otherwise a worker would preempt the host thread at each launch, and evict its data from the CPU's caches.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # This is not Linux, or a sandbox forbids the call.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class PyOpenCL:
    """Imports pyopencl and exposes the private names that we use. Make only one, because it patches."""

    def __init__(self) -> None:
        # Its caches hold pickles, and fail on a read-only disk.
        with environment_variable("PYOPENCL_NO_CACHE", os.environ.get("PYOPENCL_NO_CACHE") or "1"):
            cl: Any = importlib.import_module("pyopencl")
            invoker: Any = importlib.import_module("pyopencl.invoker")
        self.module = cl
        # `pyopencl.Program` adds a cache, include paths and queries of its own.
        self.Program, self.build = cl._cl._Program, cl._cl._Program._build
        # `enqueue_copy` first works out in Python what kind of copy it is.
        self.enqueue_write, self.enqueue_read = cl._cl._enqueue_write_buffer, cl._cl._enqueue_read_buffer
        # `set_arg` tries other types first, which takes 14 µs.
        self.set_bytes = cl.Kernel._set_arg_buf
        # Through this file ctypes finds the OpenCL loader that pyopencl uses, which may be one that it ships.
        self.extension = cl._cl.__file__

        self._ours, generate = threading.local(), invoker.generate_enqueue_and_set_args

        def generate_for_others(*arguments: Any, **keywords: Any) -> Any:
            return (None, None) if getattr(self._ours, "bare", False) else generate(*arguments, **keywords)

        invoker.generate_enqueue_and_set_args = generate_for_others

    @contextmanager
    def bare_kernels(self) -> Iterator[None]:
        """Skip the Python functions that pyopencl generates per kernel, for 1 ms. We never call them."""
        try:
            self._ours.bare = True
            yield
        finally:
            self._ours.bare = False
