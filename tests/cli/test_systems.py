"""Windows and macOS, pretended: their faults and remedies, and what is chosen there."""

import contextlib
import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from keras_gpubackend.cli import doctor, main, set_up
from keras_gpubackend.runtime import cuda
from keras_gpubackend.runtime.driver import Unavailable
from keras_gpubackend.runtime.opencl import driver

KEY = r"HKLM\SOFTWARE\Khronos\OpenCL\Vendors"
LOADABLE = np.random.mtrand.__file__  # A library on any system.


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Return a function that pretends a system, with files in Python's prefix, and gives its remedies."""

    def remedies(platform, *files, registry=None):
        def open_key(hive, name):
            if registry is None or rf"{hive}\{name}" != KEY:
                raise FileNotFoundError(name)
            return contextlib.nullcontext([(*entry, 4) for entry in registry.items()])

        winreg = SimpleNamespace(
            HKEY_LOCAL_MACHINE="HKLM",
            OpenKey=open_key,
            QueryInfoKey=lambda key: (0, len(key), 0),
            EnumValue=list.__getitem__,
        )
        monkeypatch.setitem(sys.modules, "winreg", winreg)
        monkeypatch.setattr(set_up, "sys", SimpleNamespace(platform=platform, prefix=tmp_path))
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return [fault.command for fault in set_up.faults(tmp_path)]

    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    return remedies


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_no_fault_of_linux_is_found_elsewhere(system, platform):
    assert system(platform, "usr/lib/libmali.so") == []


def test_a_driver_in_the_registry_that_does_not_load_is_found_unless_it_is_switched_off(system):
    registry = {LOADABLE: 0, r"C:\Old drivers\gone.dll": 0, r"C:\off.dll": 1}
    assert system("win32", registry=registry) == [rf'reg delete {KEY} /v "C:\Old drivers\gone.dll" /f']
    assert set_up.registered_drivers() == [f"{KEY}: {library}" for library in list(registry)[:2]]


def test_intels_runtime_from_pip_is_found_until_it_is_registered(system, tmp_path, monkeypatch):
    runtime = tmp_path / "Library/bin/intelocl64.dll"
    assert system("win32", runtime) == [f'reg add {KEY} /v "{runtime}" /t REG_DWORD /d 0 /f']
    assert not any("reg add" in x for x in system("win32", registry={str(runtime).upper(): 0}))
    monkeypatch.setenv("OCL_ICD_FILENAMES", str(runtime))
    assert system("win32") == []


@pytest.mark.parametrize(
    ("platform", "bridge"), [("darwin", "ocl_icd_wrapper_apple"), ("linux", "ocl-icd-system")]
)
def test_condas_pyopencl_is_told_how_to_see_the_systems_drivers(system, platform, bridge):
    remedy = f"conda install -c conda-forge {bridge}"
    assert remedy not in system(platform, "conda-meta/numpy-2.4.6-0.json")
    assert remedy in system(platform, "conda-meta/pyopencl-2026.1-py311_0.json")
    assert remedy not in system(platform, f"conda-meta/{bridge}-1.0.0-1.json")


@pytest.mark.parametrize(
    ("platform", "remedy"),
    [("win32", "intel-opencl-rt"), ("darwin", "conda install"), ("linux", "apt install")],
)
def test_with_no_device_the_remedy_is_that_of_the_system(monkeypatch, platform, remedy):
    driver.discover()
    monkeypatch.setattr(driver.cl, "get_platforms", list)
    monkeypatch.setattr(driver, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(Unavailable, match=remedy) as raised:
        driver.discover()
    assert ("/etc/" in str(raised.value)) == (platform == "linux")


def test_nobody_on_macos_is_told_to_install_nvidias_driver(monkeypatch):
    monkeypatch.setattr(cuda.driver, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(Unavailable, match="macOS has no CUDA"):
        cuda.discover()


@pytest.mark.parametrize(("platform", "family"), [("Apple", "mobile"), ("Intel(R) OpenCL", "cpu")])
def test_apples_cpu_device_gets_the_kernels_that_need_little_stack(monkeypatch, platform, family):
    monkeypatch.setattr(driver, "_query", lambda device: ({"type": "cpu", "name": "Core i7"}, ()))
    assert driver.OpenCL(SimpleNamespace(name=platform, version="OpenCL 1.2"), None).profile.family == family


def test_a_report_is_written_to_a_file_whose_code_page_lacks_its_letters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", file := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr(doctor, "_system", lambda: ["C:/Users/\u674e"])
    monkeypatch.setenv("GPUBACKEND_DEVICE", "reference")
    assert main(["doctor"]) == 0
    assert rb"C:/Users/\u674e" in file.buffer.getvalue()
