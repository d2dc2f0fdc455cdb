"""The choice among cards and drivers, from what each driver reports."""

import dataclasses
from types import SimpleNamespace

import pyopencl as cl
import pytest

from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.opencl import driver as opencl
from keras_gpubackend.runtime.opencl import gpu_queries
from tests.support.rig import fresh_device, listed

AMD, NVIDIA = "Advanced Micro Devices, Inc.", "NVIDIA Corporation"


def card(vendor, name, units, megahertz, platform, bus=None, third_party=False, **more):
    report = {**limits.known_devices()["amd-rx5500xt"], "known_as": "", "vendor": vendor, "name": name}
    profile = limits.profile_of(report | {"compute_units": units, "max_clock_frequency": megahertz} | more)
    return listed(
        profile, platform_number=platform, is_third_party=third_party, pci_address=bus and (0, bus, 0)
    )


def rocm(bus=None, platform=1):
    return card(AMD, "gfx1100", 48, 2482, platform, bus, known_as="Radeon RX 7900 XTX")


def mesa(bus=None):
    return card("AMD", "AMD Radeon RX 7900 XTX (radeonsi, navi31, LLVM 19.1.7)", 96, 2500, 0, bus, True)


def mesa_5500(bus=None):
    return card("AMD", "AMD Radeon RX 5500 XT (radeonsi, navi14, LLVM 19.1.7)", 22, 1845, 0, bus, True)


A380 = card("Intel(R) Corporation", "Intel(R) Arc(TM) A380 Graphics", 128, 2450, 2)
RTX_4080 = card(NVIDIA, "NVIDIA GeForce RTX 4080", 76, 2505, 3, compute_capability="8.9")
ON_DIRECT3D = card("Microsoft", "NVIDIA GeForce RTX 4080", 1, 1000, 0, third_party=True)


@pytest.fixture
def machine(monkeypatch):
    def install(opencl, cuda=()):
        for api, drivers in (("opencl", opencl), ("cuda", cuda)):
            found = [selection.Found(f"{api}:{index}", driver) for index, driver in enumerate(drivers)]
            monkeypatch.setitem(selection._discovered, api, (found, ""))
        return lambda name: [found.label for found in selection.candidates(name) if found]

    return install


@pytest.mark.parametrize(
    ("drivers", "default_order", "gpus"),
    [
        ([A380, RTX_4080], [1, 0], [1, 0]),
        ([mesa(3), rocm(3)], [1, 0], [1]),
        ([mesa(), rocm(3), A380], [1, 0, 2], [1, 2]),  # Mesa stands by for the same card.
        ([mesa(3), mesa(4), rocm(3), rocm(4)], [2, 3, 0, 1], [2, 3]),
        ([mesa_5500(4), mesa(3), rocm(3)], [2, 1, 0], [2, 0]),  # ROCm does not drive the older card.
        ([rocm(), rocm()], [0, 1], [0, 1]),
        ([rocm(3), rocm(3, platform=2)], [0, 1], [0]),  # The driver is registered twice.
        ([ON_DIRECT3D, RTX_4080], [1, 0], [1]),
    ],
)
def test_the_fastest_card_comes_first_under_its_makers_driver_and_none_twice(
    machine, drivers, default_order, gpus
):
    labels = machine(drivers)
    assert labels("") == [f"opencl:{n}" for n in default_order]
    assert [label for n in range(4) for label in labels(f"gpu:{n}")] == [f"opencl:{n}" for n in gpus]


def test_cuda_has_its_own_card_but_yields_to_a_faster_one(machine):
    assert machine([A380, RTX_4080], [listed(limits.published("rtx-4060"))])("")[0] == "cuda:0"
    assert machine([rocm()], [listed(limits.published("tesla-k80"))])("")[0] == "opencl:0"


def test_a_card_is_found_by_the_name_on_its_box(machine):
    assert machine([A380, rocm()])("7900 xtx") == ["opencl:1"]


def test_mesa_yields_the_cpu_to_another_driver_whatever_their_units(machine):
    cpu = limits.profile_of({"type": "cpu", "compute_units": 2})
    llvmpipe = listed(dataclasses.replace(cpu, compute_units=8), is_gpu=False, is_third_party=True)
    assert machine([llvmpipe, listed(cpu, is_gpu=False, platform_number=1)])("cpu")[0] == "opencl:1"


@pytest.mark.parametrize(
    ("flags", "is_used"), [((1, 1, 0, 0, 0, 0), True), ((0, 1, 0, 0, 0, 0), False), ((), False)]
)
def test_the_integer_dot_product_is_used_only_where_it_is_accelerated(monkeypatch, flags, is_used):
    monkeypatch.setattr(gpu_queries, "_words", lambda loader, device, query, count: flags)
    answers = gpu_queries.ask(cl, "", SimpleNamespace(max_clock_frequency=5), ["cl_khr_integer_dot_product"])
    assert "max_clock_frequency" not in answers
    assert limits.profile_of({"extensions": "cl_khr_integer_dot_product", **answers}).integer_dot == is_used


def test_a_real_driver_answers_a_raw_query_and_may_lack_those_of_any_vendor():
    device, loader = fresh_device().driver.device, opencl.private.extension
    assert gpu_queries._words(loader, device, cl.device_info.MAX_COMPUTE_UNITS, 1) == (
        device.max_compute_units,
    )
    assert gpu_queries._words(loader, device, 0x0FFF, 1) == ()
    claimed = ["cl_nv_device_attribute_query", "cl_amd_device_attribute_query"]
    answers = gpu_queries.ask(cl, loader, device, claimed)
    assert ("compute_capability" in answers) == (claimed[0] in device.extensions)
