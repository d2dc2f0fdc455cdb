import dataclasses
import errno
import fcntl
import io
import itertools
import os
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import platformdirs
import pytest

from keras_gpubackend.engine import tuning_file
from keras_gpubackend.errors import BuildError
from keras_gpubackend.runtime import selection, settings
from keras_gpubackend.runtime.build import cache, library, progress
from keras_gpubackend.runtime.opencl import pocl, pocl_cache
from tests.support.rig import ADD, Growth, adder, assert_adds, fresh_device, in_own_process, python

A, B, C = map(adder, ("add_a", "add_b", "add_c"))


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def compiled(*kernels, binaries=False, version=""):
    """Run kernels on a device that has just been opened, and return how many it compiled."""
    device, grown = fresh_device(), Growth()
    device.driver._caches_sources &= not binaries
    device.driver.version += version
    device.library = library.Library(device.driver, str(device))
    device.build(kernels)
    for kernel in kernels:
        assert_adds(device, kernel)
    return grown.kernels_compiled


@pytest.mark.parametrize("binaries", [False, True])
def test_a_kernel_is_a_hit_whichever_batch_it_came_in(binaries):
    batches = [(A, B), (B,), (C, A), (A, B, C)]
    assert [compiled(*batch, binaries=binaries) for batch in batches] == [2, 0, 1, 0]


def test_a_program_holds_each_helper_once():
    helpers = ("float once(float x) { return x; }",)
    assert compiled(*(dataclasses.replace(kernel, helpers=helpers) for kernel in (A, B))) == 2


def test_a_driver_upgrade_is_a_miss():
    assert [compiled(A), compiled(A, version="+1"), compiled(A)] == [1, 1, 0]


def test_an_image_that_the_driver_rejects_is_a_miss():
    fresh_device().library.cache.store([A.name], b"not a program")
    assert [compiled(A), compiled(A)] == [1, 0]


@pytest.mark.parametrize("suffix", [".kernel", ".program"])
@pytest.mark.parametrize(
    "harm", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"a", b"\xff")]
)
def test_a_damaged_file_is_a_miss(suffix, harm):
    store = cache.Cache("device")
    store.store(["a"], b"an image that is long")
    assert store.find("a") == (["a"], b"an image that is long")
    [path] = store.directory.glob(f"*{suffix}")
    path.write_bytes(harm(path.read_bytes()))
    assert store.find("a") is None


def test_a_full_disk_costs_only_time_and_leaves_no_part_of_a_file(directory, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", fill)
    assert [compiled(A), compiled(A)] == [1, 1]
    assert files(directory) == []


def test_the_cache_is_bounded_and_keeps_what_is_used(directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2**18)
    store = cache.Cache("device")
    for number in range(100):
        store.store([f"kernel_{number}"], bytes(10_000))
        for path in files(directory):  # A second passes.
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert store.find("kernel_0")
        assert sum(max(path.stat().st_size, 4096) for path in files(directory)) <= 2**18
    assert store.find("kernel_99") and not store.find("kernel_1")


def add_and_count():
    grown = Growth()
    assert_adds(selection.open_device("opencl:0"))
    print(grown.kernels_compiled)


def test_processes_share_a_cache_without_pickles_and_survive_its_truncation(tmp_path):
    def run(_=None):
        return int(in_own_process(add_and_count, XDG_CACHE_HOME=tmp_path, POCL_CACHE_DIR=tmp_path / "pocl"))

    with ThreadPoolExecutor(2) as threads:
        assert 1 in list(threads.map(run, range(2)))
    assert run() == 0
    assert {path.name for path in tmp_path.iterdir()} <= {"keras-gpubackend", "pocl"}
    assert {path.suffix for path in files(tmp_path / "keras-gpubackend")} == {".kernel", ".program"}
    for path in files(tmp_path / "keras-gpubackend"):
        os.truncate(path, path.stat().st_size // 2)
    assert [run(), run()] == [1, 0]


HARMS = {
    "half": lambda data: data[: len(data) // 2],
    "nothing": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
    "hole": lambda data: data[:64] + bytes(len(data[64:-200])) + data[-200:],
}
# One of these makes PoCL crash, and the other gives a program with no kernels.
QUICK = [("*.so", "half"), ("program.bc", "nothing")]
DAMAGE = [
    pytest.param(*x, marks=[] if x in QUICK else pytest.mark.exhaustive)
    for x in itertools.product(["*.so", "program.bc"], HARMS)
]


def add_and_get_killed():
    add_and_count()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def pocl_run(tmp_path):
    """Return a function that runs one of this module's in a new process, and returns the exit status."""
    if not fresh_device().driver.version.startswith(pocl.NAME):
        pytest.skip("Only PoCL trusts its cache.")
    caches = {"XDG_CACHE_HOME": tmp_path, "POCL_CACHE_DIR": tmp_path / "pocl"}
    code = f"import resource, {__name__} as m; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); m."
    return lambda function=add_and_count: python("-c", f"{code}{function.__name__}()", **caches).returncode


@pytest.mark.parametrize(("pattern", "harm"), DAMAGE)
def test_a_damaged_file_of_pocl_costs_at_most_one_run(pocl_run, tmp_path, pattern, harm):
    assert pocl_run() == 0
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(HARMS[harm](path.read_bytes()))
    assert pocl_run() == 0 or pocl_run() == 0


def test_pocls_cache_is_emptied_only_after_a_crash_in_reading_it_and_when_nobody_uses_it(pocl_run, tmp_path):
    assert pocl_run(add_and_get_killed) == -signal.SIGKILL
    folder = tmp_path / "pocl" / pocl_cache.NAME
    (ours := folder / "file").touch()
    (users := folder.parent / "file").touch()
    assert pocl_run() == 0 and ours.exists()
    (folder / "reading-0").touch()
    with folder.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert pocl_run() == 0 and ours.exists()
    assert pocl_run() == 0 and not ours.exists() and users.exists()


def test_kernels_that_pocl_has_lost_count_as_missing_so_that_the_builders_make_them(pocl_run, tmp_path):
    caches = {"XDG_CACHE_HOME": tmp_path, "POCL_CACHE_DIR": tmp_path / "pocl"}
    assert [int(in_own_process(add_and_count, **caches)) for _ in range(2)] == [1, 0]
    shutil.rmtree(tmp_path / "pocl")
    assert int(in_own_process(add_and_count, **caches)) == 1


def test_a_tuning_file_that_an_earlier_release_put_in_the_home_folder_is_still_found(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tuning_file, "sys", SimpleNamespace(platform="darwin"))
    assert tuning_file.path() == settings.cache_directory() / "tuning.json"
    entry = '{"device": "board", "kernel": "k", "tried": 2, "won": 1, "tiling": "t"}'
    text = f'{{"format": 1, "devices": {{}}, "kernels": [{entry}]}}'
    cache.write(tmp_path / ".cache/keras-gpubackend/tuning.json", text.encode())
    assert tuning_file.read().kernels == {("board", "k"): (2, 1, "t")}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "chosen"))
    assert not tuning_file.read().kernels


def test_the_cache_is_in_the_systems_folder_unless_the_user_names_another(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert settings.cache_home() == platformdirs.user_cache_path()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", " ~/named ")
    assert settings.cache_home() == tmp_path / "named"


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    (tmp_path / "file").touch()  # Permissions would not stop root.
    assert int(in_own_process(add_and_count, XDG_CACHE_HOME=tmp_path / "file" / "cache")) == 1


def test_a_failed_build_carries_the_log_and_the_path_of_the_source():
    device = fresh_device()
    with pytest.raises(BuildError, match="undefined_name") as caught:
        device.build([dataclasses.replace(ADD, source=ADD.source.replace("+ c", "+ undefined_name"))])
    assert "undefined_name" in Path(re.search(r"source: (.+\.cl)\.", str(caught.value))[1]).read_text()
    assert_adds(device)


STREAMS = {
    "log": {},
    "terminal": {"isatty": lambda _: True},
    "notebook": {"__module__": "ipykernel.iostream"},
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_long_build_counts_its_kernels_on_a_terminal_and_in_a_notebook_but_not_in_a_log(monkeypatch, kind):
    monkeypatch.setattr(sys, "stderr", type("Stream", (io.StringIO,), STREAMS[kind])())
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 25_000)  # So that the clock has no say.
    monkeypatch.setattr(progress, "SECONDS_PER_KERNEL", 10_000)
    monkeypatch.setattr(library, "KERNELS_PER_PROGRAM", 2)
    device = fresh_device()
    for batch, count in zip("wxyz", (1, 4, 1, 3)):
        device.build(adder(f"{batch}{number}") for number in range(count))
    lines = sys.stderr.getvalue().split("\n")[:-1]
    assert len(lines) == 2 * (kind != "log") and bool(sys.stderr.getvalue()) == bool(lines)
    for line, total in zip(lines, (4, 3)):
        counts = list(map(int, re.findall(rf"\rBuilding kernels: (\d+) of {total}", line)))
        assert counts == sorted(set(counts)) and (counts[0], counts[-1]) == (0, total) and len(counts) > 2
        assert ("cached" in line) == (total == 4)
