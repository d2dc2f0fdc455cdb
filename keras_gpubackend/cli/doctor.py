"""Find faults in the set-up, test and measure each device, and print a report for a bug tracker."""

import argparse
import os
import platform
import struct
import subprocess
import sys
import textwrap
from importlib import metadata

from keras_gpubackend import __version__
from keras_gpubackend.cli import devices, set_up
from keras_gpubackend.runtime import limits, selection, settings

PACKAGES = (
    "keras",
    "numpy",
    "pyopencl",
    "cuda-bindings",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
    "pycuda",
)
VARIABLES = (
    "KERAS_BACKEND",
    "GPUBACKEND_",
    "OCL_ICD_",
    "OPENCL_",
    "POCL_",
    "RUSTICL_",
    "CUDA_VISIBLE_DEVICES",
)
SELF_TEST_SECONDS = 300  # A board's compiler is slow.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if the settings are valid and every device tested has passed."


def run(arguments: argparse.Namespace) -> int:
    # What needs no driver comes first, since a driver may abort the process as it lists its devices.
    _section("System", _system())
    faults = list(set_up.faults())
    _section(
        "Set-up", [f"{problem}\n  To mend it: {command}" for problem, command in faults] or ["no fault found"]
    )
    if mistakes := _invalid_settings():
        _section("Settings", mistakes)
        return 1
    _section("Devices", _devices())
    name = settings.device()
    try:
        chosen = selection.candidates(name)
        tested = [found for found in (chosen[:1] if name else chosen) if found]
        if not tested:
            selection.open_device(name or "opencl")  # It raises, unless the reference was asked for.
    except ValueError as error:
        _section("Self-test", [f"FAILED: {error}"])
        return 1
    return int(not all([_examine(found) for found in tested]))


def _section(title: str, lines: list[str]) -> None:
    text = textwrap.indent("\n".join(lines), "  ")
    home = os.path.expanduser("~").rstrip(os.sep) + os.sep
    print(f"{title}\n{text.replace(home, '~' + os.sep) if len(home) > 1 else text}\n", flush=True)


def _system() -> list[str]:
    return [
        ", ".join([f"keras-gpubackend {__version__}", *map(_version, PACKAGES)]),
        f"Python {platform.python_version()} ({8 * struct.calcsize('P')}-bit), {platform.platform()}",
        *(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(VARIABLES)),
        *set_up.registered_drivers(),
        f"kernel cache: {settings.cache_directory()}",
    ]


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _invalid_settings() -> list[str]:
    mistakes = []
    for read in (
        settings.strict,
        settings.sync,
        settings.check,
        settings.math,
        settings.tune,
        lambda: settings.profile() and limits.known_device(settings.profile()),
    ):
        try:
            read()
        except ValueError as error:
            mistakes.append(str(error))
    return mistakes


def _devices() -> list[str]:
    lines = []
    for row in devices.describe():
        lines.append(devices.line(row))
        if row["id"] != selection.REFERENCE:
            lines.append(f"    {row['driver']}")
            lines.append(
                "    work-groups of up to {max_group}, vectors of {vector_width} floats; limits in bytes: "
                "{local_bytes} of local memory, {argument_bytes} of arguments, "
                "{max_buffer_bytes} per buffer".format(**row)
            )
            lines += [f"    {doubt}; a safe default is used" for doubt in row["doubts"]]
    return lines + [f"{api}: {reason}" for api in selection.APIS if (reason := selection.discover(api)[1])]


def _examine(found: selection.Found) -> bool:
    passed = _run_in_child("check", found, "Self-test", ["passed"])
    return passed and _run_in_child("rates", found, "Rates", [])


def _run_in_child(task: str, found: selection.Found, title: str, on_success: list[str]) -> bool:
    """Use a device in another process, so that the report outlives a driver that crashes or hangs."""
    command = [sys.executable, "-m", f"{__package__}.self_test", task, found.label]
    environment = {**os.environ, "GPUBACKEND_STRICT": "1", "GPUBACKEND_SYNC": "1"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=SELF_TEST_SECONDS)
        output, failure = done.stdout + done.stderr, done.returncode and f"exit status {done.returncode}"
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"no answer in {SELF_TEST_SECONDS} s"
    lines = output.decode(errors="replace").splitlines()
    _section(f"{title} of {found}", lines + ([f"FAILED: {failure}"] if failure else on_success))
    return not failure
