"""PoCL's worker threads, and shorter builds.

PoCL 3 parses Clang's 900 kB of built-in declarations for every program. That is nine tenths of the build of a
small program, and most of the load of a cached one. So we define the header's include guard, and declare only
the functions that a program calls.
"""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from keras_gpubackend import process

NAME = "Portable Computing Language"
OPTION = b" -D_OPENCL_H_"
STACK_BYTES = 2**23  # Workers get this. It is the usual `ulimit -s`, and the most that musl grants.
LEAST_STACK_BYTES = 2**21  # The kernels for CPUs stage up to 1.6 MB of operands there.
DOT_PRODUCTS = "avx512_vnni", "avx_vnni", "asimddp"  # A packaged PoCL compiles for a CPU without these.
_SCALARS = "float int uint short ushort char uchar"
_OF_FLOATS = {
    1: "floor ceil rint trunc sqrt exp exp2 expm1 log log1p erfc lgamma sin cos tan asin acos atan sinh "
    "cosh asinh acosh atanh",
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


_worker_stack: list[int] = []  # This holds the size in bytes once PoCL has started.


def stack_bytes() -> int:
    """Return the stack size of each of PoCL's worker threads."""
    return _worker_stack[0] if _worker_stack else LEAST_STACK_BYTES


@contextmanager
def starting_workers() -> Iterator[None]:
    is_first = os.name == "posix" and not _worker_stack
    stacks = process.large_thread_stacks(STACK_BYTES, _worker_stack) if is_first else nullcontext()
    with process.batch_scheduling(), stacks:
        yield


@functools.cache
def host_macros() -> bytes:
    """Return options that define HOST_FEATURE for each of the `DOT_PRODUCTS` that Linux lists."""
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        features = next((x for x in lines if x.startswith(("flags", "Features"))), "").split()
        return "".join(f" -DHOST_{x.upper()}" for x in DOT_PRODUCTS if x in features).encode()
    return b""


def needs_header(source: str) -> bool:
    """Our declarations are all of 32 bits, and C would narrow a wider argument to fit them, silently."""
    return re.search(r"\b(double|u?long)\d*\b", source) is not None


def with_declarations(source: str) -> str:
    """Return `source` after the declarations of the built-ins that it calls, as far as we know them."""
    names = sorted(set(re.findall(r"\b([a-z]\w+)\(", source)))
    return (
        "".join(f"__attribute__((overloadable)) {line};\n" for name in names for line in _declarations(name))
        + source
    )


def _declarations(name: str) -> list[str]:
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
