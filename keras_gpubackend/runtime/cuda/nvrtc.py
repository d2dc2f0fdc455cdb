"""NVRTC, NVIDIA's run-time compiler: finding a version that suits a card, and compiling with it."""

import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from keras_gpubackend.runtime.driver import BuildFailed, Unavailable

Version = tuple[int, int]

PACKAGES = {11: "nvidia-cuda-nvrtc-cu11", 12: "nvidia-cuda-nvrtc-cu12", 13: '"nvidia-cuda-nvrtc==13.*"'}
OLDEST_CARDS = {10: (0, 0), 11: (3, 5), 12: (5, 0), 13: (7, 5)}  # By major version; we go back to 10.
LIBRARY = "nvrtc64_*_0.dll" if os.name == "nt" else "libnvrtc.so*"
BUILTINS = "nvrtc-builtins64_*.dll" if os.name == "nt" else "libnvrtc-builtins.so.*"


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


@contextmanager
def _keeping_locale() -> Iterator[None]:
    """NVRTC 11 leaves its thread in the C locale, where Python would open the user's files as ASCII."""
    if os.name == "nt":  # It has no `uselocale`.
        yield
        return
    use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = use_locale(None)
    try:
        yield
    finally:
        use_locale(before)


class Nvrtc:
    """One copy of the library."""

    def __init__(self, path: Path) -> None:
        # NVRTC opens its builtins by name, and the loader does not look in a wheel's folder.
        self._builtins = [ctypes.CDLL(str(builtins)) for builtins in path.parent.glob(BUILTINS)]
        self._library = ctypes.CDLL(str(path))
        self.path = path
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)
        self._makes_cubins = self.version >= (11, 2)
        # The defaults keep denormals, and divide and take roots exactly.
        self._options = ["--std=c++14"]
        if self.version >= (12, 9):  # Its own cache would double ours, and a hit there has an empty log.
            self._options.append("--no-cache")
        if self._makes_cubins:
            self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
            architectures = (ctypes.c_int * count.value)()
            self._library.nvrtcGetSupportedArchs(architectures)
            self.architectures = list(architectures)
        else:  # It cannot be asked. JetPack 4 has 10.2.
            self.architectures = [30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75]

    def target(self, capability: Version, driver: Version) -> str:
        """Return the architecture to compile for, or raise `Unavailable` if this NVRTC does not suit."""
        card = capability[0] * 10 + capability[1]
        name = f"NVRTC {dotted(self.version)} at {self.path}"
        if card < min(self.architectures):
            raise Unavailable(f"{name} is too new for compute capability {dotted(capability)}")
        # Any driver of the same major version loads a cubin, but only one as new as NVRTC reads its PTX.
        if self._makes_cubins and card in self.architectures and self.version[0] <= driver[0]:
            return f"sm_{card}"
        if self.version <= driver:
            return f"compute_{max(known for known in self.architectures if known <= card)}"
        raise Unavailable(f"{name} is too new for the driver, which supports CUDA {dotted(driver)}")

    def compile(self, source: str, target: str, *options: str) -> tuple[bytes, str]:
        """Return the cubin (`sm_NN`) or the PTX (`compute_NN`) of `source`, and the compiler's log."""
        program = ctypes.c_void_p()
        if status := self._library.nvrtcCreateProgram(
            ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None
        ):
            raise BuildFailed(f"nvrtcCreateProgram failed with status {status}")
        try:
            words = [word.encode() for word in (f"--gpu-architecture={target}", *self._options, *options)]
            array = (ctypes.c_char_p * len(words))(*words)
            with _keeping_locale():
                status = self._library.nvrtcCompileProgram(program, len(words), array)
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise BuildFailed(log or f"nvrtcCompileProgram failed with status {status}")
            return self._fetch(program, "CUBIN" if target.startswith("sm_") else "PTX"), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, program: Any, output: str) -> bytes:
        size = ctypes.c_size_t()
        status = self._library[f"nvrtcGet{output}Size"](program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        if status := status or self._library[f"nvrtcGet{output}"](program, data):
            raise BuildFailed(f"nvrtcGet{output} failed with status {status}")
        return data.raw


def _folders() -> Iterator[Path]:
    """Yield where NVRTC may be: pip's wheels, the chosen toolkit, then the system's or JetPack's."""
    for entry in sys.path:
        for pattern in ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/x86_64"):
            yield from sorted(Path(entry).glob(pattern), reverse=True)
    nvcc = shutil.which("nvcc")
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")]
    roots += [nvcc and str(Path(nvcc).resolve().parent.parent), sys.prefix]
    roots += [*map(str, sorted(Path("/usr/local").glob("cuda*"))), "/opt/cuda"]
    for root in filter(None, roots):
        yield from (Path(root, folder) for folder in ("lib64", "lib", "bin", "bin/x64", "Library/bin"))
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    yield from (*Path("/usr/lib").glob("*-linux-gnu"), Path("/usr/lib64"))


def libraries() -> list[Path]:
    """Return each NVRTC on this machine once, in the order of preference."""
    paths: list[Path] = []
    for folder in _folders():
        with suppress(OSError):  # We may have no permission to read the folder.
            paths += [path.resolve() for path in sorted(folder.glob(LIBRARY), reverse=True)]
    return list(dict.fromkeys(paths))


_load = functools.cache(Nvrtc)


def choose(capability: Version, driver: Version) -> tuple[Nvrtc, str]:
    """Return the first NVRTC that suits the card and its driver, and the architecture to give it."""
    reasons = []
    for path in libraries():
        try:
            nvrtc = _load(path)
            return nvrtc, nvrtc.target(capability, driver)
        except Unavailable as error:
            reasons.append(str(error))
        except (OSError, AttributeError) as error:
            reasons.append(f"NVRTC at {path} does not load ({error})")
    major = min(driver[0], max(major for major, oldest in OLDEST_CARDS.items() if oldest <= capability))
    remedy = f"set CUDA_HOME to a CUDA {major} toolkit (on a Jetson, that of JetPack)"
    if major in PACKAGES:
        remedy = f"run `pip install {PACKAGES[major]}`, or {remedy}"
    raise Unavailable(f"{'; '.join(reasons) or 'NVRTC was not found'}. To compile for this card, {remedy}.")
