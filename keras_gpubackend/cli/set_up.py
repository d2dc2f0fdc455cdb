"""The usual faults in an OpenCL set-up. Looking for them starts no driver."""

import ctypes
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

VENDORS = "etc/OpenCL/vendors"
MALI_LIBRARIES = ("libmali*.so*", "libMali*.so*", "libGLES_mali.so*")
LIBRARY_DIRECTORIES = ("usr/lib", "usr/lib/*", "usr/lib/*/mali*", "usr/lib64", "usr/local/lib", "opt/*mali*")
DEVICE_NODES = ("dev/mali[0-9]*", "dev/dri/renderD*", "dev/kfd", "dev/kgsl-3d0", "dev/galcore")
# For each of the kernel's drivers that rusticl can sit on, Mesa's name.
MESA_DRIVERS = {
    "panfrost": "panfrost",
    "panthor": "panfrost",
    "msm": "freedreno",
    "v3d": "v3d",
    "asahi": "asahi",
    "amdgpu": "radeonsi",
    "i915": "iris",
    "xe": "iris",
    "nouveau": "nouveau",
}
VENDORS_KEY = r"SOFTWARE\Khronos\OpenCL\Vendors"  # In Windows's registry.
INTEL_RUNTIME = "Library/bin/intelocl64.dll"  # Where `pip install intel-opencl-rt` puts it.
# Conda's pyopencl has a loader of its own, to which these packages show the system's drivers.
CONDA_BRIDGES = {"linux": "ocl-icd-system", "darwin": "ocl_icd_wrapper_apple"}


class Fault(NamedTuple):
    problem: str
    command: str


def faults(root: Path = Path("/")) -> Iterator[Fault]:
    yield from _conda()
    if sys.platform == "win32":
        yield from _windows()
    elif sys.platform == "linux":
        drivers = _icd_files(root)
        yield from _registration(root, drivers)
        yield from _permissions(root)
        for library in drivers.values():
            if "rusticl" in library.lower():
                yield from _rusticl(root, library)


def registered_drivers() -> list[str]:
    if sys.platform == "win32":
        return [f"HKLM\\{VENDORS_KEY}: {library}" for library in _registry_entries()]
    return [f"{path}: {library}" for path, library in _icd_files(Path("/")).items()]


def _has_from_conda(package: str) -> bool:
    return any(Path(sys.prefix, "conda-meta").glob(f"{package}-[0-9]*.json"))


def _conda() -> Iterator[Fault]:
    bridge = CONDA_BRIDGES.get(sys.platform)
    if bridge and _has_from_conda("pyopencl") and not _has_from_conda(bridge):
        yield Fault(
            "pyopencl comes from conda, so it lists this environment's drivers, and not the system's.",
            f"conda install -c conda-forge {bridge}",
        )


def _load_error(library: str) -> Exception | None:
    try:
        # As Windows's loader does, look beside it and on PATH: LOAD_WITH_ALTERED_SEARCH_PATH.
        ctypes.CDLL(library or "(nothing)", winmode=8 if os.path.isabs(library) else 0)
    except (OSError, ValueError) as error:
        return error
    return None


def _registry_entries() -> list[str]:
    """Return the libraries under the loader's key. Most GPUs' are listed with their adapter instead."""
    winreg, entries = importlib.import_module("winreg"), []
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, VENDORS_KEY) as key:
        entries = [winreg.EnumValue(key, i) for i in range(winreg.QueryInfoKey(key)[1])]
    return [library for library, value, _ in entries if value == 0]  # Any other value disables an entry.


def _windows() -> Iterator[Fault]:
    libraries = _registry_entries()
    for library in libraries:
        if error := _load_error(library):
            yield Fault(
                f"The registry names an OpenCL driver that does not load: {library} ({error}). "
                "Remove the entry as an administrator, and then install that driver again.",
                f'reg delete HKLM\\{VENDORS_KEY} /v "{library}" /f',
            )
    runtime = Path(sys.prefix, INTEL_RUNTIME)
    named = " ".join([*libraries, os.environ.get("OCL_ICD_FILENAMES", "")]).lower()
    if runtime.exists() and runtime.name not in named and not _has_from_conda("pyopencl"):
        yield Fault(
            "Intel's OpenCL for CPUs is installed but not registered, which takes an administrator.",
            f'reg add HKLM\\{VENDORS_KEY} /v "{runtime}" /t REG_DWORD /d 0 /f',
        )


def _icd_files(root: Path) -> dict[Path, str]:
    """Return the ICD files that the loader reads, with the library that each one names."""
    place = _vendors(root)
    drivers = {}
    for path in sorted(place.glob("*.icd")) if place.is_dir() else [place] * (place.suffix == ".icd"):
        drivers[path] = ""
        with suppress(OSError):
            drivers[path] = path.read_text(errors="replace").strip()
    return drivers


def _vendors(root: Path) -> Path:
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH") or ""
    return root / VENDORS / chosen  # An absolute path replaces the usual one.


def _registration(root: Path, drivers: dict[Path, str]) -> Iterator[Fault]:
    place = shlex.quote(str(_vendors(root)))
    malis = [
        path
        for directory in LIBRARY_DIRECTORIES
        for name in MALI_LIBRARIES
        for path in sorted(root.glob(f"{directory}/{name}"))
    ]
    if malis and not any("mali" in library.lower() for library in drivers.values()):
        library = next((path for path in malis if "opencl" in path.name.lower()), malis[0])
        yield Fault(
            f"{library} is present but not registered: no ICD file in {place} names it.",
            f"sudo mkdir -p {place} && echo {shlex.quote(str(library))} | sudo tee {place}/mali.icd",
        )
    elif not drivers and not os.environ.get("OCL_ICD_FILENAMES"):
        yield Fault(
            f"There is no ICD file in {place}, so no OpenCL driver is registered.",
            "sudo apt install mesa-opencl-icd pocl-opencl-icd  # GPUs with a Mesa driver, and the CPU",
        )
    for path, name in drivers.items():
        if error := _load_error(name):
            yield Fault(
                f"The ICD file {path} names a library that does not load: {error}.",
                f"sudo rm {shlex.quote(str(path))}  # then install that driver again",
            )


def _permissions(root: Path) -> Iterator[Fault]:
    for node in (node for pattern in DEVICE_NODES for node in sorted(root.glob(pattern))):
        if os.access(node, os.R_OK | os.W_OK):
            continue
        group = "root"
        with suppress(KeyError, OSError):
            group = node.group() if node.stat().st_mode & 0o060 == 0o060 else group
        command = f"sudo usermod -aG {'video' if group == 'root' else group} $USER"
        if group == "root":
            rule = f'KERNEL=="{node.name}", GROUP="video", MODE="0660"'
            rules = f"/etc/udev/rules.d/50-{node.name}.rules"
            command = f"echo '{rule}' | sudo tee {rules} && sudo udevadm trigger && {command}"
        yield Fault(
            f"This user has no permission to read and write {node}.", f"{command}  # then log in again"
        )


def _rusticl(root: Path, library: str) -> Iterator[Fault]:
    links = root.glob("sys/class/drm/renderD*/device/driver")
    # An Adreno's render node may belong to its display's driver, such as msm_dpu.
    gpus = {re.sub(r"^msm.*|^adreno$", "msm", link.resolve().name) for link in links} & MESA_DRIVERS.keys()
    code = _contents(root, library)
    lacking = {gpu for gpu in gpus if code and _lacks(code, gpu)}
    for gpu in sorted(lacking):
        yield Fault(
            f"This build of Mesa's rusticl has no driver for the {gpu} GPU. Debian 12's has only Intel's, "
            "nouveau and panfrost without panthor.",
            "sudo apt install mesa-opencl-icd  # after moving to Mesa 25.0 or later, as in Debian 13",
        )
    if not os.environ.get("RUSTICL_ENABLE") and (gpus - lacking or not gpus):
        names = ",".join(sorted({MESA_DRIVERS[gpu] for gpu in gpus - lacking}))
        yield Fault(
            "Mesa's rusticl is installed, but RUSTICL_ENABLE is not set, so it may list no device.",
            f"export RUSTICL_ENABLE={names or 'llvmpipe  # the CPU; or the name of your GPU in Mesa'}",
        )


def _contents(root: Path, library: str) -> bytes:
    for directory in ("", *LIBRARY_DIRECTORIES):
        for path in sorted(root.glob(os.path.join(directory, library.lstrip("/")))):
            with suppress(OSError):
                return path.read_bytes()
    return b""


def _lacks(code: bytes, gpu: str) -> bool:
    """Each build of Mesa picks its drivers, whatever its version. An omitted driver leaves a stub's text."""
    name = "msm" if gpu == "msm" else MESA_DRIVERS[gpu]
    return f"{name}: driver missing".encode() in code or (gpu == "panthor" and b"panthor" not in code)
