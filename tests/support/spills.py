"""What the vendors' own compilers make of kernels. Each `on_` function returns the bytes that each spills."""

import functools
import glob
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from keras_gpubackend.runtime.cuda.nvrtc import Nvrtc
from tests.standin import build

CLANG = os.environ.get("AMD_CLANG", "clang-19")  # clang-15 crashes on WMMA.
AMD_LIBRARIES = os.environ.get("AMD_LIBRARIES") or next(iter(glob.glob("/usr/lib/*/amdgcn/bitcode")), None)


def has_amd():
    return bool(shutil.which(CLANG) and AMD_LIBRARIES)


def has_intel():
    return bool(shutil.which("ocloc"))


@functools.cache
def nvrtc(major):
    return Nvrtc(build.nvrtc(major))


def on_nvidia(source, card, major=13):
    """As the ptxas inside NVRTC reports."""
    cubin, log = nvrtc(major).compile(source, card, "--ptxas-options=-v")
    assert cubin.startswith(b"\x7fELF")
    pattern = r"properties for (\w+)\s.*?(\d+) bytes spill stores, (\d+) bytes spill loads"
    return {name: int(stores) + int(loads) for name, stores, loads in re.findall(pattern, log, re.S)}


@functools.lru_cache(1)
def amd_listing(source, card):
    with tempfile.TemporaryDirectory() as folder:
        for path in Path(AMD_LIBRARIES).glob("*.bc"):
            Path(folder, path.name).symlink_to(path)
        # Libraries that are older than the card lack a file that holds only its number. RDNA 2's will do.
        if not (version := Path(folder, f"oclc_isa_version_{card.removeprefix('gfx')}.bc")).exists():
            version.symlink_to(Path(AMD_LIBRARIES, "oclc_isa_version_1030.bc"))
        target = "-target", "amdgcn-amd-amdhsa", f"-mcpu={card}", f"--rocm-device-lib-path={folder}"
        return _run([CLANG, "-xcl", "-cl-std=CL1.2", *target, "-O3", "-w", "-S", "-o-", "-"], input=source)


def on_amd(source, card):
    """Any scratch memory counts, so a private array that is not in registers does too."""
    pattern = r"\.amdhsa_kernel (\w+)\s.*?\.amdhsa_private_segment_fixed_size (\d+)"
    return {name: int(size) for name, size in re.findall(pattern, amd_listing(source, card), re.S)}


def intel_listing(source, card):
    with tempfile.TemporaryDirectory() as folder:
        _ocloc(source, card, folder, IGC_ShaderDumpEnable="1", IGC_DumpToCustomDir=folder)
        return "\n".join(path.read_text() for path in Path(folder).rglob("*.asm"))


def on_intel(source, card):
    """ocloc warns of each kernel that spills, in registers of 32 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        log = _ocloc(source, card, folder)
    spilled = dict(re.findall(r"kernel (\w+) +compiled SIMD\d+ .*? spilled around (\d+)", log))
    return {name: 32 * int(spilled.get(name, 0)) for name in re.findall(r"__kernel .*?void (\w+)", source)}


def _ocloc(source, card, folder, **variables):
    Path(folder, "kernels.cl").write_text(source)
    return _run(
        ["ocloc", "compile", "-file", "kernels.cl", "-device", card], cwd=folder, env=os.environ | variables
    )


def _run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
