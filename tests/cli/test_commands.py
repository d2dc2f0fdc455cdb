import json
import os
import re
import subprocess
import sys

import pytest

from keras_gpubackend.cli import doctor, main, self_test, set_up
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.execution.known_answers import is_tested
from tests.support.rig import python

LOADABLE = "libm.so.6"


def test_devices_lists_each_device_and_marks_the_one_in_use(capsys, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_DEVICE", "opencl:0")
    monkeypatch.setenv("GPUBACKEND_PROFILE", "videocore-iv")
    assert main(["devices", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["id"], row["max_group"]) for row in rows if row["default"]] == [("opencl:0", 12)]
    monkeypatch.setenv("GPUBACKEND_DEVICE", "reference")
    assert main(["devices"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(rows) and lines[-1].startswith("* reference")


def test_doctor_passes_a_sound_device_without_keras(tmp_path):
    (tmp_path / "keras.py").write_text("raise ImportError")
    done = python(
        "-m",
        "keras_gpubackend",
        "doctor",
        GPUBACKEND_DEVICE="opencl:0",
        PYTHONPATH=f"{tmp_path}:{':'.join(sys.path)}",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(
        text in done.stdout for text in ("pyopencl 2", "Self-test of opencl:0", "matmul: ok", "passed")
    )
    assert re.search(r"Rates of opencl:0.*\n  measured: [\d,.]+ GFLOPS.* GB/s.* a launch", done.stdout)


def test_doctor_fails_with_a_remedy_where_no_driver_is_registered(tmp_path):
    done = python("-m", "keras_gpubackend", "doctor", OCL_ICD_VENDORS=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr) == (1, "")
    assert "no ICD file" in done.stdout and "To mend it: sudo " in done.stdout


@pytest.mark.parametrize(
    "name",
    [f"GPUBACKEND_{name}" for name in ("DEVICE", "PROFILE", "SYNC", "CHECK", "MATH", "TUNE")],
)
def test_doctor_reports_a_bad_setting(name, monkeypatch, capsys):
    monkeypatch.setenv(name, "nonsense")
    assert main(["doctor"]) == 1
    assert "'nonsense'" in capsys.readouterr().out


def test_doctor_outlives_a_driver_that_crashes(monkeypatch, capsys):
    monkeypatch.setenv("GPUBACKEND_DEVICE", "opencl:0")
    doctor._system()  # `platform` starts a process of its own the first time.
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, -11, b"", b"boom")
    )
    assert main(["doctor"]) == 1
    assert "boom\n  FAILED: exit status -11" in capsys.readouterr().out


def test_the_self_test_needs_neither_keras_nor_ml_dtypes():
    program = """import sys
sys.modules.update(keras=None, ml_dtypes=None)
from keras_gpubackend.cli import self_test
from keras_gpubackend.engine.self_test import known_answers
from keras_gpubackend.runtime.limits import published
for title, uses in self_test.groups(profile := published("intel-hd630")):
    print(title, len(known_answers(uses, profile, "default")))"""
    done = python("-c", program)
    assert "matmul 1" in done.stdout and "attention 1" in done.stdout and not done.stderr, done.stderr


def test_the_self_test_notices_wrong_results(kernel_device, monkeypatch, capsys, tmp_path):
    device = selection.open_device(kernel_device.label)
    monkeypatch.setattr(device.library.cache, "directory", tmp_path)
    monkeypatch.setattr(self_test, "groups", lambda profile: [("matmul", ["matmul:float32"])])
    assert self_test.check(device.label)
    fetch = device.fetch
    monkeypatch.setattr(device, "fetch", lambda *arguments: [x * 1.001 for x in fetch(*arguments)])
    assert not self_test.check(device.label)
    assert "matmul: WRONG" in capsys.readouterr().out
    assert is_tested(Device(device.label, device.driver)) == device.driver.is_gpu
    (later := Device(device.label, device.driver)).library.cache.directory = tmp_path
    assert is_tested(later)  # Even a CPU, from now on.


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Return a function that puts files on a pretended board, and gives the faults found there."""
    for name in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH", "OCL_ICD_FILENAMES", "RUSTICL_ENABLE"):
        monkeypatch.delenv(name, raising=False)

    def faults(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return list(set_up.faults(tmp_path))

    return faults


def test_a_sound_set_up_has_no_fault(board):
    assert board({"etc/OpenCL/vendors/a.icd": f"{LOADABLE}\n", "dev/mali0": ""}) == []


def test_an_unregistered_libmali_is_found_even_beside_another_driver(board, tmp_path):
    library = "usr/lib/arm-linux-gnueabihf/mali-egl/libmali.so"
    [fault] = board({"etc/OpenCL/vendors/pocl.icd": LOADABLE, library: ""})
    assert f"echo {tmp_path / library} | sudo tee {tmp_path}/etc/OpenCL/vendors/mali.icd" in fault.command


@pytest.mark.parametrize("text", ["/nowhere/libgpu.so", ""])
def test_an_icd_file_that_names_no_library_is_found(board, text):
    [fault] = board({"etc/OpenCL/vendors/gpu.icd": text})
    assert "gpu.icd names a library that does not load" in fault.problem


@pytest.mark.parametrize("node", ["dev/mali0", "dev/dri/renderD128"])
def test_a_device_node_without_permission_is_found(board, monkeypatch, node):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may open anything.
    [fault] = board({"etc/OpenCL/vendors/a.icd": LOADABLE, node: ""})
    assert node in fault.problem and "udev" in fault.command and "usermod -aG video" in fault.command


def test_rusticl_is_told_the_driver_of_the_gpu_present(board, tmp_path, monkeypatch):
    link = tmp_path / "sys/class/drm/renderD128/device/driver"
    link.parent.mkdir(parents=True)
    (tmp_path / "panthor").mkdir()
    link.symlink_to(tmp_path / "panthor")
    files = {"etc/OpenCL/vendors/rusticl.icd": "libRusticlOpenCL.so.1"}
    assert board(files)[-1].command == "export RUSTICL_ENABLE=panfrost"
    monkeypatch.setenv("RUSTICL_ENABLE", "panfrost")
    assert not any("RUSTICL_ENABLE" in fault.problem for fault in board(files))


# What the rusticl libraries of Debian's arm64 packages say of these drivers.
DEBIAN_12 = "panfrost\0radeonsi: driver missing\n\0msm: driver missing\n\0v3d: driver missing\n\0"
DEBIAN_13 = "panthor\0panfrost\0msm\0radeonsi\0vc4: driver missing\n\0"


@pytest.mark.parametrize(
    ("gpu", "name", "is_in_12"),
    [
        ("panfrost", "panfrost", True),
        ("panthor", "panfrost", False),
        ("v3d", "v3d", False),
        ("msm_dpu", "freedreno", False),
        ("amdgpu", "radeonsi", False),
    ],
)
def test_no_driver_is_promised_that_the_installed_rusticl_lacks(board, tmp_path, gpu, name, is_in_12):
    link = tmp_path / "sys/class/drm/renderD128/device/driver"
    link.parent.mkdir(parents=True)
    (tmp_path / gpu).mkdir()
    link.symlink_to(tmp_path / gpu)
    for code, has_it in ((DEBIAN_12, is_in_12), (DEBIAN_13, True)):
        files = {
            "etc/OpenCL/vendors/rusticl.icd": "libRusticlOpenCL.so.1",
            "usr/lib/aarch64-linux-gnu/libRusticlOpenCL.so.1": code,
        }
        [fault] = [fault for fault in board(files) if "Mesa" in fault.problem]
        assert (fault.command == f"export RUSTICL_ENABLE={name}") == has_it
        assert ("has no driver" in fault.problem and "Debian 13" in fault.command) != has_it
