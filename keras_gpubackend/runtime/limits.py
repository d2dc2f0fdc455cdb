"""Deriving a `DeviceProfile` from what a device reports, for real devices and for imitated ones."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_gpubackend.runtime import peaks
from keras_gpubackend.target.profile import DESKTOP_GROUP, DESKTOP_LOCAL_BYTES, DeviceProfile, Rates

# A device's answers, keyed by the names of OpenCL's queries. A missing answer takes its safe default.
Report = Mapping[str, Any]

SAFE = DeviceProfile()
UNKNOWN_GROUP = 64  # The least that Mali allows any kernel.
# The share that we use of memory that the GPU has in common with the system.
UNIFIED_SHARE = 0.75
CUDA_ARGUMENT_BYTES = 3072  # CUDA allows 4096. The rest is for padding between scalars and pointers.
WARP = 32
INTEL_SUBGROUP = 8  # The narrowest that Intel's compiler may choose for a kernel.
INTEL_MATRIX = "cl_intel_subgroup_matrix_multiply_accumulate"
RDNA = {r"gfx11\d\d": "rdna3", r"gfx120\d": "rdna4"}
FIRST_WMMA_DRIVER = 3513  # That of ROCm 5.4.
CUDA_HALF_ARITHMETIC = (5, 3)  # The first compute capability that has it.
CUDA_ASYNC_COPIES = (8, 0)
# By compute capability, the KiB of shared memory that a block may ask for. A row applies up to the next.
CUDA_MOST_SHARED = {
    (0, 0): 48,
    (7, 0): 96,
    (7, 5): 64,
    (8, 0): 163,
    (8, 6): 99,
    (8, 7): 163,
    (8, 9): 99,
    (9, 0): 227,
    (12, 0): 99,
}
DESKTOP_WATCHDOG_SECONDS = 2.0  # This is Windows's limit, and we assume it on every system.
USUAL_MEGAHERTZ = 1000  # For a desktop GPU that does not report its clock.
# OpenCL allows 128 arguments where they may take up to 1,024 bytes; else 255, all that SPIR-V promises.
MOST_ARGUMENTS = 255
DENORMALS, EXACT_DIVISION = 1 << 0, 1 << 7  # Bits of SINGLE_FP_CONFIG.

MOBILE = re.compile(r"\barm\b|mali|adreno|qualcomm|videocore|broadcom|v3d|vivante|powervr|imagination", re.I)
DESKTOP = re.compile(r"nvidia|\bamd\b|advanced micro|radeon|intel|apple|oclgrind", re.I)
# Mali generations by model number. Arm's first driver for the G610 calls it LODX.
GENERATIONS: dict[str, Any] = {
    r"T\d{3}": "midgard",
    r"G(31|51|52|71|72|76)": "bifrost",
    r"G\d+|LODX": "valhall",
}


def _between(lowest: int, highest: int) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int) and lowest <= value <= highest


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


PLAUSIBLE: dict[str, Callable[[Any], bool]] = {
    "name": _is_text,
    "vendor": _is_text,
    "version": _is_text,
    "driver_version": _is_text,
    "profile": _is_text,
    "extensions": lambda value: isinstance(value, str),
    "type": lambda value: value in ("cpu", "gpu", "other"),
    "address_bits": lambda value: value in (32, 64),
    "compute_units": _between(1, 2**14),
    "max_work_group_size": _between(1, 2**16),
    "max_work_item_sizes": lambda sizes: bool(sizes) and _between(1, 2**31)(sizes[0]),
    "local_mem_type": lambda value: value in ("local", "global", "none"),
    "local_mem_size": _between(2**10, 2**30),
    "global_mem_size": _between(2**24, 2**46),
    "max_mem_alloc_size": _between(2**20, 2**46),
    "max_parameter_size": _between(256, 2**24),
    "native_vector_width_float": lambda value: value in (1, 2, 4, 8, 16),
    "single_fp_config": _between(1, 2**16),
    "host_unified_memory": lambda value: value in (0, 1),
}


def _watchdog_seconds(report: Report) -> float:
    """Arm's driver allows a job five seconds, though old ones for Midgard far less. So does Panthor, which
    drives the Malis with three digits. Panfrost allows half a second."""
    name, is_arms = report.get("name", ""), re.search(r"\bv1\.[rg]\d+p\d", report.get("version", ""))
    return 5.0 if _is_mali(name, r"G\d{3}|LODX" + r"|G\d\d" * bool(is_arms)) else SAFE.watchdog_seconds


def _is_mali(name: str, model: str) -> bool:
    return bool(re.search(rf"(mali|immortalis)-({model})(?!\d)", name, re.I))


def _missing_types(report: Report) -> tuple[str, ...]:
    """In OpenCL `double` is an extension, and so is `long` in the embedded profile. CUDA has both."""
    extensions = report.get("extensions", "").split()
    if report.get("profile") == "EMBEDDED_PROFILE" and "cles_khr_int64" not in extensions:
        return "float64", "int64", "uint64"  # Our kernels pass a double's bits as an integer.
    return () if "cl_khr_fp64" in extensions or "compute_capability" in report else ("float64",)


def _capability(report: Report) -> tuple[int, int]:
    major, minor = map(int, report["compute_capability"].split("."))
    return major, minor


def _has_amd_builtins(report: Report) -> bool:
    """AMD's own driver names its compiler in its version, as in "3513.0 (HSA1.1,LC)". LC is LLVM."""
    return bool(re.match(r"\d+\.\d+ \(\w[\w.]*,LC\)", report.get("driver_version", "")))


def _matrix_unit(report: Report) -> Any:
    """Return the matrix instructions that the driver can build. Mesa has neither AMD's nor Intel's."""
    if INTEL_MATRIX in report.get("extensions", "").split():
        return {8: "xmx8", 16: "xmx16"}.get(min(report.get("sub_group_sizes", ()), default=0), "")
    if _has_amd_builtins(report) and report.get("wavefront_width") == WARP:
        is_recent = int(report["driver_version"].partition(".")[0]) >= FIRST_WMMA_DRIVER
        return next(
            (x for name, x in RDNA.items() if is_recent and re.match(name, report.get("name", ""))), ""
        )
    return ""


def _peak(report: Report, is_desktop: bool) -> Rates:
    """An embedded GPU's clock and lanes cannot be queried, so only a device in profiles.json has rates."""
    name, units = report.get("name", SAFE.name), report.get("compute_units", SAFE.compute_units)
    megahertz = report.get("max_clock_frequency", USUAL_MEGAHERTZ)
    bandwidth = 1e9 * report.get("gbytes_per_second", 0)
    if "gflops" in report:
        return Rates(1e9 * report["gflops"], bandwidth)
    if "compute_capability" in report:
        return peaks.of_nvidia(name, _capability(report), units, megahertz, bandwidth)
    if not is_desktop:
        return SAFE.peak
    return peaks.of_desktop(
        f"{report.get('vendor')} {name}", units, megahertz, bandwidth, _matrix_unit(report)
    )


def profile_of(report: Report) -> DeviceProfile:
    name, vendor = report.get("name", SAFE.name), report.get("vendor", SAFE.vendor)
    is_cpu, unified = report.get("type") == "cpu", bool(report.get("host_unified_memory"))
    is_mobile = bool(MOBILE.search(f"{vendor} {name}"))
    is_desktop = not is_cpu and not is_mobile and bool(DESKTOP.search(f"{vendor} {name}"))

    group = report.get("max_work_group_size", SAFE.max_group)
    group = min(group, report.get("max_work_item_sizes", [SAFE.max_group])[0])
    if not (is_cpu or is_mobile or is_desktop):
        group = min(group, UNKNOWN_GROUP)
    # Mesa calls all local memory global, but every desktop GPU has the real thing.
    has_local = is_desktop or (is_mobile and report.get("local_mem_type") == "local")
    local_bytes = report.get("local_mem_size", 0) if has_local else 0
    is_desktop = is_desktop and group >= DESKTOP_GROUP and local_bytes >= DESKTOP_LOCAL_BYTES

    # OpenCL promises that one buffer may take a quarter of the memory.
    memory = report.get("global_mem_size", max(SAFE.memory_bytes, report.get("max_mem_alloc_size", 0)))
    largest = report.get("max_mem_alloc_size", max(SAFE.max_buffer_bytes, memory // 4))
    if unified and not is_cpu:
        memory = int(memory * UNIFIED_SHARE)
    native_width = max(SAFE.vector_width, report.get("native_vector_width_float", 0))
    argument_bytes = report.get("max_parameter_size", SAFE.argument_bytes)
    extensions = report.get("extensions", "").split()
    is_amds = is_desktop and _has_amd_builtins(report)
    # CUDA has both by default.
    floats = report.get(
        "single_fp_config", DENORMALS | EXACT_DIVISION if "compute_capability" in report else 0
    )
    return DeviceProfile(
        name=name,
        known_as=report.get("known_as", "Mali-G610" if _is_mali(name, "LODX") else ""),
        vendor=vendor,
        family="cpu" if is_cpu else "desktop" if is_desktop else "mobile",
        generation=next((x for model, x in GENERATIONS.items() if _is_mali(name, model)), ""),
        compute_units=report.get("compute_units", SAFE.compute_units),
        vector_width=native_width if is_cpu else 1 if is_desktop else 4,
        max_group=group,
        local_bytes=local_bytes,
        argument_bytes=argument_bytes,
        max_arguments=MOST_ARGUMENTS if argument_bytes > 1024 else SAFE.max_arguments,
        pointer_bytes=report.get("address_bits", 64) // 8,
        memory_bytes=memory,
        max_buffer_bytes=min(largest, memory),
        unified_memory=unified,
        exact_division=bool(floats & EXACT_DIVISION),
        denormals=bool(floats & DENORMALS),
        subgroup=INTEL_SUBGROUP if "cl_intel_subgroups" in extensions else WARP if is_amds else 1,
        amd_builtins=is_amds,
        matrix_unit=_matrix_unit(report) if is_desktop else "",
        missing_types=_missing_types(report),
        half_arithmetic="cl_khr_fp16" in extensions,
        watchdog_seconds=DESKTOP_WATCHDOG_SECONDS if is_desktop else _watchdog_seconds(report),
        peak=_peak(report, is_desktop),
        # Mesa lists Khronos's extension for every GPU, and emulates the instruction where there is none.
        integer_dot="cl_arm_integer_dot_product_int8" in extensions or report.get("accelerates_dot", False),
    )


@functools.cache
def known_devices() -> dict[str, Report]:
    """Return the reports of the devices that can be imitated. An entry inherits from the one it is `like`."""
    table = json.loads(Path(__file__).with_name("profiles.json").read_text())
    reports: dict[str, Report] = {}
    for key, entry in table.items():
        report = {**table.get(entry.get("like"), {}), "boards": [], **entry}
        # If the published `clinfo` output has only one of the two work-group limits, use it for both.
        if sizes := report.get("max_work_item_sizes"):
            report.setdefault("max_work_group_size", sizes[0])
        elif group := report.get("max_work_group_size"):
            report["max_work_item_sizes"] = [group]
        reports[key] = report
    return reports


def normalized(name: str) -> str:
    """Drop case, punctuation and trademark signs, so that names can be compared."""
    return re.sub(r"\((r|tm)\)|[\W_]", "", name.lower())


def known_device(name: str) -> str:
    """Return the id that `name` spells, whatever its case and punctuation. A board stands for its GPU."""
    for key, report in known_devices().items():
        if normalized(name) in map(normalized, (key, report["known_as"], *report["boards"])):
            return key
    ids = ", ".join(known_devices())
    raise ValueError(f"There is no profile {name!r}, for GPUBACKEND_PROFILE or --profile. Use one of {ids}.")


def as_cuda(profile: DeviceProfile, capability: tuple[int, int]) -> DeviceProfile:
    """Return `profile` with the fields that follow from CUDA and the compute capability."""
    return dataclasses.replace(
        profile,
        api="cuda",
        argument_bytes=CUDA_ARGUMENT_BYTES,
        max_arguments=CUDA_ARGUMENT_BYTES // 4,  # CUDA limits only their bytes.
        max_buffer_bytes=profile.memory_bytes,
        compute_capability=capability,
        subgroup=WARP,
        async_copies=capability >= CUDA_ASYNC_COPIES,
        half_arithmetic=capability >= CUDA_HALF_ARITHMETIC,
    )


def published(key: str) -> DeviceProfile:
    """Return a known device's own profile, to compile for it on a machine that does not have it."""
    report = known_devices()[key]
    profile = profile_of(report)
    if "compute_capability" not in report:
        return profile
    capability = _capability(report)
    most_shared = CUDA_MOST_SHARED[max(first for first in CUDA_MOST_SHARED if first <= capability)]
    return dataclasses.replace(
        as_cuda(profile, capability),
        most_local_bytes=1024 * most_shared,
        kernel_timeout=report.get("kernel_timeout", False),
    )


def imitate(real: DeviceProfile, key: str) -> DeviceProfile:
    """Return the profile of a known device, with no limit above that of `real`."""
    report = dict(known_devices()[key])
    wanted = published(key)
    group = min(wanted.max_group, real.max_group)
    report.update(max_work_group_size=group, max_work_item_sizes=[group])
    # A CPU's profile shows no local memory because it is no faster, but OpenCL promises 32 KiB.
    local_bytes = real.local_bytes or (2**15 if real.family == "cpu" else 0)
    report["local_mem_size"] = min(wanted.local_bytes, local_bytes)
    shuffles = real.amd_builtins == wanted.amd_builtins  # AMD and Intel spell them differently.
    is_native = real.matrix_unit == wanted.matrix_unit
    emulates = not is_native and real.family == "cpu"
    return dataclasses.replace(
        profile_of(report),
        name=f"{real.name} as {key}",
        known_as=f"{real.title} as {wanted.title}",
        api=real.api,
        most_local_bytes=min(wanted.most_local_bytes, real.most_local_bytes),
        argument_bytes=min(
            wanted.argument_bytes,
            real.argument_bytes * min(wanted.pointer_bytes, real.pointer_bytes) // real.pointer_bytes,
        ),
        max_arguments=min(wanted.max_arguments, real.max_arguments),
        memory_bytes=min(wanted.memory_bytes, real.memory_bytes),
        max_buffer_bytes=min(wanted.max_buffer_bytes, real.max_buffer_bytes),
        exact_division=wanted.exact_division and real.exact_division,
        denormals=wanted.denormals and real.denormals,
        subgroup=real.subgroup
        if real.api == "cuda"
        else min(wanted.subgroup, real.subgroup)
        if shuffles
        else 1,
        amd_builtins=wanted.amd_builtins and real.amd_builtins,
        matrix_unit=wanted.matrix_unit if is_native or emulates else "",
        emulates_matrix_unit=emulates,
        half_arithmetic=wanted.half_arithmetic,  # Kernels that need the type ask for it by `#ifdef`.
        missing_types=tuple(sorted({*wanted.missing_types, *real.missing_types})),
        compute_capability=min(wanted.compute_capability, real.compute_capability),
        async_copies=wanted.async_copies and real.async_copies,
        exact_buffers=real.exact_buffers,
        kernel_timeout=wanted.kernel_timeout or real.kernel_timeout,
        watchdog_seconds=min(x.watchdog_seconds for x in (wanted, real) if x is wanted or x.family != "cpu"),
        peak=wanted.peak,
    )
