"""The processes that compile for PoCL. Each scenario has a process and empty caches of its own."""

import dataclasses
import math
import os
import select
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest

from keras_gpubackend.errors import BuildError
from keras_gpubackend.runtime import host, selection, settings
from keras_gpubackend.runtime.build import cache
from keras_gpubackend.runtime.opencl import builders, pocl_cache
from tests.support.rig import ADD, Growth, adder, assert_adds, fresh_device, in_own_process, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The scenarios read /proc.")


@pytest.fixture
def caches(tmp_path):
    if not fresh_device().driver.has_builders or builders._affordable_count() < 2:
        pytest.skip("Builders need PoCL, two cores and some memory.")
    return {"XDG_CACHE_HOME": tmp_path, "POCL_CACHE_DIR": tmp_path / "pocl"}


def running():
    return [x._process for x in builders._builders if x._process]


def machine_code():
    return set(pocl_cache.root().glob("??/*/*/*/*.so"))


def heap_megabytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def adders(prefix, count):
    return [adder(f"{prefix}_{number}", group=1 + number % 2) for number in range(count)]


def build_fail_and_rest():
    builders.IDLE_SECONDS = 600
    device, kernels, grown = selection.open_device("opencl:0"), adders("add", 12), Growth()
    before = heap_megabytes()
    device.build(kernels)
    made, started = machine_code(), running()
    for kernel in kernels:
        assert_adds(device, kernel)
    assert len(made) == grown.kernels_compiled == 12 and machine_code() == made
    assert len(list(pocl_cache.root().glob("??/*/program.bc"))) == 2  # Nothing was parsed twice.
    assert len(started) == min(2, device.profile.compute_units)

    with pytest.raises(BuildError, match="undefined_name"):
        device.build([dataclasses.replace(ADD, source=ADD.source.replace("+ c", "+ undefined_name"))])
    builders.IDLE_SECONDS = 0.5
    assert_adds(device)
    assert started[0].wait(600) and heap_megabytes() - before < 40

    builders.IDLE_SECONDS = 600
    device.build([adder("later")])
    assert len(machine_code() - made) == 2  # By a new builder.
    running()[0].kill()
    assert_adds(device, adder("after_its_death"))
    assert_adds(device, adder("without_another"))
    assert not builders._builders[0]._process


def test_builders_share_the_work_keep_the_compiler_out_and_end_when_idle(caches):
    done = python("-c", f"import {__name__} as m; m.build_fail_and_rest()", **caches)
    assert done.returncode == 0, done.stderr  # Clang counts its errors there.


def build_with_other_programs(folder):
    device = selection.open_device("opencl:0")
    with mock.patch.object(host, "spare_bytes", lambda: builders.ROOM_BYTES - 1):
        assert_adds(device, adder("short_of_memory"))
    assert not running()
    for name, text in {
        "python-absent": "",
        "python-ends": "echo no",
        "application": 'touch "$0.ran"',
    }.items():
        sys.executable = os.environ["OCL_ANOTHER_SETTING"] = f"{folder}/{name}"
        if text:
            Path(sys.executable).write_text(f"#!/bin/sh\n{text}\n")
            os.chmod(sys.executable, 0o700)
        assert_adds(device, adder(name.replace("-", "_")))
        assert not running()
    assert not os.path.exists(f"{sys.executable}.ran")


def test_without_memory_or_a_python_to_start_the_process_builds_for_itself(caches, tmp_path):
    in_own_process(build_with_other_programs, str(tmp_path), **caches)


def interrupt_fork_and_die():
    builders.IDLE_SECONDS = 600
    warnings.simplefilter("ignore", DeprecationWarning)  # Newer Pythons warn of a fork beside threads.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    device, kernels = selection.open_device("opencl:0"), adders("add", 9)
    with pytest.raises(KeyboardInterrupt):
        for _ in device.driver.prebuild([kernels]):
            [first] = running()
            os.killpg(0, signal.SIGINT)  # As a terminal and a notebook send it.
    assert_adds(device, kernels[0])
    assert running() == [first]

    builder = os.pidfd_open(first.pid)
    if not os.fork():  # Such as a data loader's worker, which outlives its parent.
        print("ended" if select.select([builder], [], [], 600)[0] else "orphaned", flush=True)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_builder_survives_ctrl_c_but_not_its_parent(caches):
    done = python("-c", f"import {__name__} as m; m.interrupt_fork_and_die()", **caches)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGKILL, "ended\n", "")


def start_early():
    builders.IDLE_SECONDS = 600
    selection.expect_builds()
    for _ in range(6000):
        if machine_code():
            break
        time.sleep(0.1)
    [first], made = running(), machine_code()
    assert made and "pyopencl" not in sys.modules
    assert_adds(selection.open_device("opencl:0"))
    assert running() == [first] and settings.cache_directory().exists()
    builders.start_early = None  # It is not called again.
    selection.expect_builds()


def test_only_with_an_empty_cache_a_builder_starts_before_any_driver_is_loaded(caches):
    in_own_process(start_early, **caches)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 9 kB\n", "proc/self/cgroup": "0::/\n"}, 9216),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": "900\n",
                "sys/fs/cgroup/job/memory.stat": "anon 200\nfile 700\n",
            },
            700,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/unseen\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
                "sys/fs/cgroup/memory/memory.stat": "rss 1\ntotal_rss 300\n",
            },
            600,
        ),
    ],
)
def test_spare_memory_is_the_least_that_the_system_and_each_control_group_leave(tmp_path, files, expected):
    for name, text in files.items():
        cache.write(tmp_path / name, text.encode())
    assert host.spare_bytes(tmp_path) == expected
