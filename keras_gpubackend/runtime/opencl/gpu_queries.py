"""Optional queries for a GPU's clock, address and features. Any of them may fail without harm."""

import ctypes
from contextlib import suppress
from typing import Any

from keras_gpubackend.runtime.limits import Report

# pyopencl knows neither. The first gives domain, bus, device and function; the second six flags, of which the
# first says whether the dot product of signed bytes is accelerated.
PCI_BUS_INFO, PACKED_DOT_ACCELERATION = 0x410F, 0x1075
SUB_GROUP_SIZES = 0x4108  # Intel's list of them.
LEAST_MEGAHERTZ, MOST_MEGAHERTZ = 100, 10_000  # Some drivers answer 1 or 5.


def ask(cl: Any, loader: str, device: Any, extensions: list[str]) -> Report:
    """Return the answers that the driver has. Through the file `loader`, ctypes finds the OpenCL of `cl`."""
    report: dict[str, Any] = {}
    failure = suppress(cl.Error, ValueError, MemoryError)
    with failure:
        if LEAST_MEGAHERTZ <= (clock := device.max_clock_frequency) <= MOST_MEGAHERTZ:
            report["max_clock_frequency"] = clock
    if "cl_nv_device_attribute_query" in extensions:
        with failure:
            major, minor = device.compute_capability_major_nv, device.compute_capability_minor_nv
            report["compute_capability"] = f"{major}.{minor}"
    if "cl_amd_device_attribute_query" in extensions:
        with failure:
            report["known_as"] = device.board_name_amd.strip()
        with failure:
            report["wavefront_width"] = device.wavefront_width_amd
        with failure:  # It gives no domain, and its bytes are signed.
            topology = device.topology_amd
            report["pci_address"] = 0, topology.bus % 256, topology.device % 256
    if "cl_intel_required_subgroup_size" in extensions:
        sizes = _words(loader, device, SUB_GROUP_SIZES, 16)  # They are size_t, so the other words are 0.
        report["sub_group_sizes"] = [size for size in sizes if size]
    if "cl_khr_pci_bus_info" in extensions and (address := _words(loader, device, PCI_BUS_INFO, 4)):
        report["pci_address"] = address[:3]
    if "cl_khr_integer_dot_product" in extensions:
        report["accelerates_dot"] = any(_words(loader, device, PACKED_DOT_ACCELERATION, 6)[:1])
    return report


def _words(loader: str, device: Any, query: int, count: int) -> tuple[int, ...]:
    """Return an answer that is a struct of `count` cl_uint, or () if there is none."""
    get_info, words = getattr(ctypes.CDLL(loader), "clGetDeviceInfo", None), (ctypes.c_uint32 * count)()
    handle, size = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(ctypes.sizeof(words))
    return tuple(words) if get_info and get_info(handle, query, size, words, None) == 0 else ()
