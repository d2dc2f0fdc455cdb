"""Counting the accesses of single work-items to global memory, in a plan for CUDA of any size.

The kernels are built for the CPU with a counter at each access, and a few work-items of each launch run alone
with its real arguments. The buffers hold zeros, so all indices are equal, which is a scatter's worst case.
"""

import ctypes
import mmap
import re
import subprocess

from keras_gpubackend.target.kernel import program_source
from tests.standin import translate

ALONE = """
int accesses, thread;
alignas(16) char room[65536];
extern "C" {
uint3 standin_thread() { return {unsigned(thread), 0, 0}; }
uint3 standin_block() { return {}; }
uint3 standin_block_size() { return {}; }
void* standin_shared(int, const char*, unsigned long, unsigned long) { return room; }
void standin_barrier(int) {}
unsigned standin_shuffle(unsigned, unsigned value, Shuffle, int, int) { return value; }
float standin_half_to_float(unsigned short) { return 0; }
unsigned short standin_float_to_half(float) { return 0; }
}
#line 1
"""
ACCESS = re.compile(r"\bb\d+(?=\[| \+)")
NO_RESERVE = 0x4000  # Of Linux's mmap.
SCALARS = {"int32": ctypes.c_int32, "uint32": ctypes.c_uint32, "float32": ctypes.c_float}


def most_accesses(executable, folder):
    """Return the most that a work-item makes in each kernel, but for products and attention."""
    launches = [x for x in executable.main.launches() if not re.match("matmul|attention", x.kernel.name)]
    sources = {x.kernel: program_source([x.kernel]) for x in launches}
    most = {kernel.name: len(ACCESS.findall(source)) for kernel, source in sources.items()}
    looping = [kernel for kernel, source in sources.items() if re.search(r"\b(for|while) \(", source)]
    source = translate.translate(
        "the target 90\f" + ACCESS.sub(r"(++accesses, \g<0>)", program_source(looping))
    )
    command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-I", translate.HERE, "-xc++", "-"]
    path = folder / f"{len(list(folder.iterdir()))}.so"
    subprocess.run([*command, "-o", path], input=source.replace("#line 1\n", ALONE), text=True, check=True)
    library = ctypes.CDLL(path)
    accesses, thread = (ctypes.c_int.in_dll(library, name) for name in ("accesses", "thread"))
    for launch in (x for x in launches if x.kernel in looping):
        kernel = launch.kernel
        arguments = [
            _zeros() if kind == "buffer" else SCALARS[kind](value or 0)
            for kind, value in zip(kernel.parameters, launch.arguments, strict=True)
        ]
        for item in {0, launch.items // 2, launch.items - 1}:
            accesses.value, thread.value = 0, item % kernel.group
            library[kernel.name](item - thread.value, launch.items, *arguments)
            most[kernel.name] = max(most[kernel.name], accesses.value)
    return most


def _zeros():
    """As large as any buffer. Only the pages that are touched take memory."""
    return ctypes.byref(ctypes.c_char.from_buffer(mmap.mmap(-1, 2**33, mmap.MAP_PRIVATE | NO_RESERVE)))
