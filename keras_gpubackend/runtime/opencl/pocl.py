"""Getting more out of PoCL: workers with room that leave the host its turn, and shorter builds.

PoCL 3 parses Clang's 900 kB of built-in declarations for every program, which is nine tenths of a small one's
build and most of a cached one's load. So we define that header's guard and declare just what a program calls.
"""

import ctypes
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

NAME = "Portable Computing Language"
OPTION = b" -D_OPENCL_H_"
STACK_BYTES = 2**23  # What workers get: the usual `ulimit -s`, and the most that musl grants.
LEAST_STACK_BYTES = 2**21  # The kernels for CPUs stage up to 1.6 MB of operands there.
_SCALARS = "float int uint short ushort char uchar"
_OF_FLOATS = {
    1: "floor ceil rint trunc sqrt exp expm1 log log1p erfc lgamma sin cos tan asin acos atan sinh cosh "
    "asinh acosh atanh",
    2: "fmax fmod pow atan2",
    3: "fma",
}
_OTHERS = {
    "get_global_id": ["__attribute__((const)) size_t get_global_id(uint)"],
    "get_local_id": ["__attribute__((const)) size_t get_local_id(uint)"],
    "barrier": ["__attribute__((convergent)) void barrier(cl_mem_fence_flags)"],
    "min": [f"__attribute__((const)) {t} min({t}, {t})" for t in ("int", "uint")],
    "max": ["__attribute__((const)) int max(int, int)"],
    "mul_hi": ["__attribute__((const)) uint mul_hi(uint, uint)"],
    "intel_sub_group_shuffle_xor": [
        f"__attribute__((convergent)) {t} intel_sub_group_shuffle_xor({t}, uint)"
        for t in ("float", "int", "uint")
    ],
    "vload_half": ["float vload_half(size_t, const __private half *)"],
    "vstore_half_rte": ["void vstore_half_rte(float, size_t, __private half *)"],
    "popcount": [f"__attribute__((const)) {t} popcount({t})" for t in ("uint", "uint4")],
}
_WIDTHS = ("", "2", "4", "8", "16")
_SPACES = ("__global", "__local", "__private")


_worker_stack: list[int] = []  # Its bytes, once PoCL has started.
_linking = threading.RLock()


def stack_bytes() -> int:
    """Return the stack of each of PoCL's workers."""
    return _worker_stack[0] if _worker_stack else LEAST_STACK_BYTES


def ignores_children() -> bool:
    return hasattr(signal, "SIGCHLD") and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN


@contextmanager
def hearing_children() -> Iterator[None]:
    """PoCL runs a linker, and aborts unless it gets its status, which an ignored SIGCHLD throws away."""
    set_handler = ctypes.CDLL(None).signal  # Python's own serves only the main thread.
    with _linking:
        try:
            set_handler(signal.SIGCHLD, ctypes.c_void_p(signal.SIG_DFL))
            yield
        finally:
            set_handler(signal.SIGCHLD, ctypes.c_void_p(signal.SIG_IGN))
            with suppress(ChildProcessError):  # The program expects no zombies.
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass


@contextmanager
def starting_workers() -> Iterator[None]:
    with _batch_policy(), _large_stacks():
        yield


@contextmanager
def _large_stacks() -> Iterator[None]:
    """PoCL's threads take the default stack: `ulimit -s` with glibc, 128 KiB with musl, 512 KiB on macOS."""
    if _worker_stack or os.name != "posix":
        yield
        return
    libc, size = ctypes.CDLL(None), ctypes.c_size_t()
    attributes = (ctypes.c_long * 32)()  # More than any system's pthread_attr_t.
    getattr(libc, "pthread_getattr_default_np", libc.pthread_attr_init)(attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))

    def set_default(nbytes: int) -> bool:
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(nbytes))
        return hasattr(libc, "pthread_setattr_default_np") and not libc.pthread_setattr_default_np(attributes)

    before, is_raised = _threads(), size.value < STACK_BYTES and set_default(STACK_BYTES)
    try:
        yield
    finally:
        if is_raised:
            set_default(size.value)
    # If none has started, other code started PoCL before us, or it runs kernels in the caller's thread.
    _worker_stack.append(STACK_BYTES if is_raised and not (before and _threads() <= before) else size.value)


def _threads() -> set[str]:
    with suppress(OSError):
        return set(os.listdir("/proc/self/task"))
    return set()


@contextmanager
def _batch_policy() -> Iterator[None]:
    """Threads that start in here inherit Linux's batch policy, and so never push another off its core.

    A worker that did would stop the host at each launch, and empty the caches that the host was using.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # Not Linux, or a sandbox that forbids it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def applies(platform_version: str) -> bool:
    return " PoCL 3." in platform_version


def needs_header(source: str) -> bool:
    """Our declarations are all of 32 bits, and C would narrow a wider argument to fit them without a word."""
    return re.search(r"\b(double|u?long)\d*\b", source) is not None


def with_declarations(source: str) -> str:
    """Return `source` after the declarations of the built-ins that it calls, as far as we know them."""
    names = sorted(set(re.findall(r"\b([a-z]\w+)\(", source)))
    return (
        "".join(f"__attribute__((overloadable)) {line};\n" for name in names for line in _forms(name))
        + source
    )


def _forms(name: str) -> list[str]:
    for count, names in _OF_FLOATS.items():
        if name in names.split():
            return [
                f"__attribute__((const)) float{n} {name}({', '.join([f'float{n}'] * count)})" for n in _WIDTHS
            ]
    pointers = [(t, space) for t in _SCALARS.split() for space in _SPACES]
    if match := re.fullmatch(r"vload(\d+)", name):
        return [f"{t}{match[1]} {name}(size_t, const {space} {t} *)" for t, space in pointers]
    if match := re.fullmatch(r"vstore(\d+)", name):
        return [f"void {name}({t}{match[1]}, size_t, {space} {t} *)" for t, space in pointers]
    if match := re.fullmatch(r"convert_([a-z]+)(\d+)", name):
        return [
            f"__attribute__((const)) {match[1]}{match[2]} {name}({t}{match[2]})" for t in _SCALARS.split()
        ]
    return _OTHERS.get(name, [])
