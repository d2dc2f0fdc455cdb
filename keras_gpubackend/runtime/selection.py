"""Choosing the device. Nothing is loaded or opened before it is needed."""

import functools
import importlib
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from keras_gpubackend import process
from keras_gpubackend.errors import DeviceError, DeviceLostError, DeviceWarning
from keras_gpubackend.runtime import limits, settings
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.driver import Driver, DriverError, HalfInstalled
from keras_gpubackend.runtime.launch.command_queue import AFTER_FORK
from keras_gpubackend.runtime.ranking import Found, by_strength, distinct
from keras_gpubackend.target.kernel import Kernel

APIS = ("cuda", "opencl")  # Modules of this package with a `discover()`, the preferred one first.
REFERENCE = "reference"
DEFAULT = ("", "default", "auto")
CPU = ("cpu", "cpu:0")
IN_A_FORK = (
    "A driver does not survive a fork, so this process computes with NumPy, which is slower. Accept that "
    "with keras.device('cpu'), or use threads or multiprocessing's 'spawn' method."
)
PROBE = Kernel(
    "probe_1",
    "__kernel void probe_1(int first, int end, __global float *y) { if (first < end) y[0] = exp(y[0]); }",
    helpers=(),
    parameters=("buffer",),
    group=1,
)


class _Choice(threading.local):
    scopes: tuple[Device | None, ...] = ()


_choice = _Choice()
_lock = threading.RLock()
_discovered: dict[str, tuple[list[Found], str]] = {}
_half_installed: list[str] = []
_discoverers: dict[str, int] = {}  # The process that started each API.
_chosen: dict[tuple[str, str], Device | None] = {}


def current_device() -> Device | None:
    """Return this thread's device, opening it on first use; None stands for the reference."""
    if scopes := _choice.scopes:
        return scopes[-1]
    return open_device(settings.device())


@contextmanager
def use_device(name: str | Device | None) -> Iterator[Device | None]:
    """Make a device current in this thread: given itself, or by any name that `open_device` takes."""
    device = open_device(name) if isinstance(name, str) else name
    outer = _choice.scopes
    try:
        _choice.scopes = (device,)
        yield device
    finally:
        _choice.scopes = outer


def open_device(name: str) -> Device | None:
    """Open `opencl:N`, `cuda:N`, `gpu:N`, `cpu`, `reference`, part of a name, or for "" the default."""
    key = name, settings.profile()
    if key not in _chosen:
        with _lock:
            process.resend_lost_interrupts()
            if key not in _chosen:
                _chosen[key] = _choose(settings.tidy(name), key[1] and limits.known_device(key[1]))
    return _chosen[key]


def expect_builds() -> None:
    """If the cache is empty, start a builder process in the background. This process loads no driver yet."""
    may_be_pocl = not settings.device().startswith((REFERENCE, "cuda", "gpu"))
    if may_be_pocl and not os.path.exists(settings.cache_directory()):
        importlib.import_module(f"{__package__}.opencl.builders").start_early(PROBE)


def discover(api: str) -> tuple[list[Found], str]:
    """Return an API's devices, and why there are none if so."""
    with _lock:
        if api not in _discovered:
            _discoverers[api] = os.getpid()
            try:
                drivers = importlib.import_module(f"{__package__}.{api}").discover()
                _discovered[api] = [Found(f"{api}:{i}", driver) for i, driver in enumerate(drivers)], ""
            except DriverError as error:
                _discovered[api] = [], str(error)
                if isinstance(error, HalfInstalled):
                    _half_installed.append(str(error))
        return _discovered[api]


def list_devices() -> list[Found]:
    """Return the devices present, without opening any. The reference is not among them."""
    return [found for api in APIS for found in discover(api)[0]]


def candidates(name: str) -> list[Found | None]:
    """Return the devices that a lowercase name may mean, the best first. None is the reference."""
    if name == REFERENCE:
        return [None]
    if name in DEFAULT:
        return [*by_strength(list_devices()), None]
    return [*matching(name), None] if name in CPU else [*matching(name)]


def _choose(name: str, imitated: str) -> Device | None:
    if any(devices and _discoverers[api] != os.getpid() for api, (devices, _) in _discovered.items()):
        # The workers of a data loader are forked, and may use keras.ops all the same.
        if name in (*CPU, REFERENCE):
            return None
        if name in (*DEFAULT, settings.tidy(settings.device())):
            warnings.warn(IN_A_FORK, DeviceWarning, stacklevel=2)
            return None
    if name in DEFAULT:
        return _default(imitated)
    for found in candidates(name):
        return found and _open(found, imitated)
    present = ", ".join([*map(str, list_devices()), REFERENCE])
    reasons = [discover(api)[1] for api in APIS if name.startswith(api) or not list_devices()]
    message = f"No device matches {name!r}. Set GPUBACKEND_DEVICE to one of: {present}."
    raise ValueError(" ".join([message, *reasons]).strip())


def matching(name: str) -> list[Found]:
    """Return the devices present that a lowercase name selects, the best first."""
    parsed = re.fullmatch(r"/?(?:device:)?(opencl|cuda|gpu|cpu)(?:\s*:?\s*(\d+))?", name)
    if not parsed:
        words = limits.normalized(name)
        return by_strength([found for found in list_devices() if words and words in _names(found)])
    kind, index = parsed.groups()
    if kind in APIS:
        devices = discover(kind)[0]
    elif kind == "gpu":  # CUDA's cards are in OpenCL's list too, and must not count twice.
        devices = discover("cuda")[0] or distinct([x for x in discover("opencl")[0] if x.driver.is_gpu])
    else:
        devices = [found for found in discover("opencl")[0] if found.driver.profile.family == "cpu"]
    return by_strength(devices) if index is None else devices[int(index) :][:1]


def _names(found: Found) -> str:
    profile = found.driver.profile
    return f"{limits.normalized(profile.name)} {limits.normalized(profile.known_as)}"


def _default(imitated: str) -> Device | None:
    failures = []
    for found in by_strength(list_devices()):
        try:
            device = _open(found, imitated)
            _probe(device)
        except DeviceError as error:
            failures.append(str(error))
            continue
        if reasons := _half_installed + failures:
            warnings.warn(f"Using {device}, because: {' '.join(reasons)}", DeviceWarning, stacklevel=2)
        return device
    if failures and settings.strict():
        raise DeviceError(" ".join(failures))
    reasons = failures or [discover(api)[1] for api in APIS]
    warnings.warn(
        "No usable OpenCL or CUDA device, so the slow NumPy reference device is used (GPUBACKEND_DEVICE="
        f"reference chooses it without this warning). {' '.join(reasons)}",
        DeviceWarning,
        stacklevel=2,
    )
    return None


def _probe(device: Device) -> None:
    """A listed OpenCL device may be unable to compile anything, so run a trivial kernel. Cache a pass."""
    cache = device.library.cache
    if device.profile.api != "opencl" or cache.find("passed"):
        return
    bound, buffer = device.prepare(PROBE, 1, 1, ""), device.upload(np.zeros(1, np.float32))
    with device.running():
        bound.set(0, buffer)
        bound.launch()
    if not abs(device.download(buffer, (), np.dtype(np.float32)) - 1) < 1e-3:
        raise DeviceError(f"{device} gave a wrong result for a trivial kernel.")
    cache.store(["passed"], b"")


@functools.cache
def _open(found: Found, imitated: str) -> Device:
    if _discoverers[found.driver.profile.api] != os.getpid():
        raise DeviceLostError(f"{found} {AFTER_FORK}")
    driver = found.driver
    try:
        _start(driver)
    except DriverError as error:
        raise DeviceError(f"{found} could not be opened: {error}") from None
    profile = limits.imitate(driver.profile, imitated) if imitated else driver.profile
    if profile.api == "cuda" and profile.family != "desktop":
        raise DeviceError(
            f"{found} cannot imitate {imitated}, whose kernels are OpenCL's. Set GPUBACKEND_DEVICE=opencl."
        )
    return Device(found.label, driver, profile)


@functools.cache
def _start(driver: Driver) -> None:
    driver.open()
    if driver.doubts:
        problems = "; ".join(driver.doubts)
        message = f"{driver.profile.name}: {problems}. Using safe defaults, which may be slower."
        warnings.warn(message, DeviceWarning, stacklevel=2)


def _forked() -> None:
    global _lock
    _lock = threading.RLock()
    _chosen.clear()


process.register_at_fork(after_in_child=_forked)
