"""Compiles an image from nvrtc.cpp for the CPU. The driver runs `translate.py LIBRARY < IMAGE`.

The kernels' text is kept, but for two things that macros cannot express: `__shared__` arrays and inline PTX.
"""

import os
import re
import subprocess
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
FLAGS = [
    *(
        "-std=c++17",
        "-O1",
        "-w",
        "-pipe",
        "-fwrapv",
        "-fno-strict-aliasing",
        "-fno-math-errno",
        "-fno-exceptions",
    ),
    *("-shared", "-fPIC", "-fno-plt", "-nostdlib", "-fno-asynchronous-unwind-tables"),
    # This makes every load and store call a hook first. The hooks are ours, in executor.cpp.
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"),
    "-fno-tree-sra",  # A float4 stays one access, so that its alignment is checked.
]
FUSED_MULTIPLY_ADD = [
    "-mfma",
    "-ffp-contract=fast",
    "-fexpensive-optimizations",
]  # As NVRTC contracts a * b + c.
KERNEL = re.compile(
    r"__global__\s+(?:void\s+)?(?:__launch_bounds__\(([^,)]+)[^)]*\)\s*)?(?:void\s+)?(\w+)\s*\(([^)]*)\)"
)
ALIGNMENT = re.compile(r"__align__\((\d+)\)|__attribute__\(\(aligned\((\d+)\)\)\)|alignas\((\d+)\)")


def shared_arrays(match):
    """`__shared__ float a[4], b;` becomes references to memory that the executor owns and guards."""
    declared = ALIGNMENT.search(match[0])
    alignment = declared[declared.lastindex] if declared else 1
    text = ALIGNMENT.sub("", match[0]).replace("__shared__", "")
    element, declarators = re.fullmatch(r"\s*([\w\s]+?)\s+(\w+\s*(?:[\[,].*)?);", text, re.S).groups()
    return " ".join(
        f"typedef {element} {name}_type{extents}; STANDIN_SHARED({name}, {alignment});"
        for name, extents in re.findall(r"(\w+)\s*((?:\[[^]]*\]\s*)*)", declarators)
    )


def inline_ptx(match):
    """`asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(y));` becomes `ptx_cvt_f32_f16(x, y);`, from prelude.h."""
    template = "".join(re.findall(r'"([^"]*)"', match[1]))
    operands = re.findall(r'"[=+]?\w"\s*(\(.*?\))\s*(?=[,:]\s*[:"]|$)', match[2].strip(), re.S)
    opcode = re.search(r"[a-z][\w.]+", template)[0].replace(".", "_")
    arguments = ", ".join(operands[int(number)] for number in re.findall(r"%(\d+)", template))
    return f"ptx_{opcode}({arguments});"


def entry(match, report):
    """Return the `Entry` (executor.h) through which the driver knows a kernel."""
    bound, name, parameters = match.groups()
    fields = [field.strip() for field in parameters.split(",") if field.strip() not in ("", "void")]
    names = [re.search(r"\w+$", field)[0] for field in fields]
    pointers = [
        f"__builtin_offsetof({name}_arguments, {n})"
        for n, field in zip(names, fields, strict=True)
        if "*" in field
    ]
    size = f"__builtin_offsetof({name}_arguments, standin_end)"
    usage = re.search(rf"entry function '{name}'.*?Used (\d+) registers([^\n]*)", report, re.S)
    shared = usage and re.search(r"(\d+) bytes smem", usage[2])
    return f"""
struct {name}_arguments {{ {"".join(f"{field}; " for field in fields)} char standin_end; }};
__attribute__((no_sanitize_thread)) static void {name}_run(const void* given) {{
    auto* a = (const {name}_arguments*)given;
    {name}({", ".join(f"a->{n}" for n in names)});
}}
static const int {name}_pointers[] = {{{", ".join([*pointers, "-1"])}}};
extern "C" const Entry standin_{name} = {{
    {name}_run, {size}, {name}_pointers,
    {bound or 1024}, {usage[1] if usage else 32}, {shared[1] if shared else 0}}};
"""


def translate(image):
    report, source = image.split("\f", 1)
    architecture = int(report.split()[2])
    source = re.sub(r"//[^\n]*", "", source)
    source = re.sub(r"extern __shared__[^;]*?(\w+)\[\];", r"#define \1 standin_dynamic_shared()", source)
    source = re.sub(r"(?:__align__\(\d+\)\s*)?__shared__[^;]*;", shared_arrays, source)
    source = re.sub(r'\basm\s*(?:volatile\s*)?\(((?:\s*"[^"]*")+)([^;]*)\)\s*;', inline_ptx, source)
    entries = "".join(entry(match, report) for match in KERNEL.finditer(source))
    return f'#define __CUDA_ARCH__ {architecture}0\n#include "prelude.h"\n#line 1\n{source}\n{entries}'


def main(library):
    with open("/proc/cpuinfo") as processor:
        flags = FLAGS + (FUSED_MULTIPLY_ADD if " fma " in processor.read() else [])
    os.makedirs(os.path.dirname(library), exist_ok=True)
    partial = f"{library}.{os.getpid()}"
    command = [
        "g++",
        *flags,
        "-I",
        HERE,
        "-o",
        partial,
        "-xc++",
        "-",
        "-xnone",
        f"{HERE}/libcuda.so.1",
        "-lgcc",
    ]
    if subprocess.run(command, input=translate(sys.stdin.read()), text=True).returncode:
        raise SystemExit("stand-in: g++ refused a program that NVRTC accepts; prelude.h may lack something")
    os.replace(partial, library)


if __name__ == "__main__":
    main(sys.argv[1])
