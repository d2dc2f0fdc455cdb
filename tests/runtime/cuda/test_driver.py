"""The CUDA runtime, through the real bindings and NVRTC on the stand-in, with kernels written by hand."""

import ctypes
import dataclasses
import gc
import os
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from keras_gpubackend.errors import BuildError, DeviceError, DeviceLostError, DeviceWarning, OutOfMemoryError
from keras_gpubackend.runtime import selection
from keras_gpubackend.runtime.counters import counters
from keras_gpubackend.runtime.cuda import binding
from keras_gpubackend.runtime.cuda import driver as cuda
from keras_gpubackend.runtime.cuda import nvrtc as cuda_nvrtc
from keras_gpubackend.runtime.driver import HalfInstalled, LaunchRefused, Unavailable
from keras_gpubackend.target.kernel import Kernel
from tests.standin import harness
from tests.standin.harness import kernels_run, on_each_binding, on_standin, pooled_device

FLOAT = np.dtype(np.float32)


def kernel(name, statements, group=256):
    """The scalars lie between the pointers, so that the arguments need padding."""
    source = f"""extern "C" __global__ void {name}(
        int first, int end, float k, const float* x, int n, float* y) {{
        int i = first + blockIdx.x * blockDim.x + threadIdx.x;
        if (i < end) {{ {statements} }}
    }}"""
    return Kernel(name, source, (), ("float32", "buffer", "int32", "buffer"), group)


SCALE = kernel("scale_1", "y[i] = k * x[i + n];")


def enqueue(device, kernel, x, size, k=2.0, n=0, work=0):
    y = device.allocate(4 * size)
    bound = device.prepare(kernel, size, work, "my_layer")
    with device.running():
        for position, value in enumerate((k, x, n, y)):
            bound.set(position, value)
        bound.launch()
    return y


def assert_doubles(device, size=1000, **options):
    x = np.arange(size, dtype=FLOAT)
    y = enqueue(device, SCALE, device.upload(x), size, **options)
    np.testing.assert_array_equal(device.download(y, (size,), FLOAT), 2 * x)


def use_only_the_standins_nvrtc():
    first = cuda_nvrtc.libraries()[:1]
    cuda_nvrtc.libraries = lambda: first


# Cards, drivers and compilers.


@pytest.mark.parametrize(
    ("card", "driver", "nvrtc", "version"),
    [
        ("3.7", "11.4", "11", "CUDA 11.4, NVRTC 11.8 for sm_37"),
        ("5.3", "10.2", "10", "CUDA 10.2, NVRTC 10.2 for compute_53"),
        ("7.5", "12.2", "12", "CUDA 12.2, NVRTC 12.9 for sm_75"),
        ("9.0", "13.0", "13", "CUDA 13.0, NVRTC 13.0 for sm_90"),
        ("12.0", "13.0", "11", "CUDA 13.0, NVRTC 11.8 for compute_90"),
    ],
)
def test_each_card_gets_its_own_architecture_or_else_ptx(card, driver, nvrtc, version):
    program = f"import {__name__} as t; d = t.selection.current_device(); t.assert_doubles(d)"
    process = harness.python(
        "-c",
        f"{program}; print(d.label, d.driver.version)",
        STANDIN_CARDS=card,
        STANDIN_DRIVER=driver,
        STANDIN_NVRTC=nvrtc,
    )
    assert (process.returncode, process.stdout) == (0, f"cuda:0 {version}\n"), process.stderr


@on_each_binding(STANDIN_CARDS="7.5,9.0,8.0")
def test_of_several_cards_the_strongest_is_the_default_and_each_works_in_turn():
    assert selection.current_device().label == "cuda:1"
    cards = [selection.open_device(name) for name in ("cuda:0", "gpu:2", "sm_90", "gpu:0")]
    assert [card.profile.compute_capability for card in cards] == [(7, 5), (8, 0), (9, 0), (7, 5)]
    buffers = [enqueue(card, SCALE, card.upload(np.ones(3, FLOAT)), 3, k) for k, card in enumerate(cards)]
    assert [card.download(y, (), FLOAT) for card, y in zip(cards, buffers)] == [0, 1, 2, 3]


@on_standin(STANDIN_CARDS="7.5,9.0,8.0", CUDA_VISIBLE_DEVICES="2,0,-1,1")
def test_cuda_visible_devices_hides_and_renumbers_cards():
    cards, _ = selection.discover("cuda")
    assert [card.driver.profile.compute_capability for card in cards] == [(8, 0), (7, 5)]


@on_standin()
def test_a_card_that_opencl_lists_too_goes_to_cuda():
    [card], _ = selection.discover("cuda")
    twin = selection.Found("opencl:0", cuda.discover()[0])
    twin.driver.profile = dataclasses.replace(twin.driver.profile, api="opencl")
    assert selection.by_strength([twin, card])[0] is card


@on_standin(STANDIN_CARDS="7.5")
def test_a_profile_lowers_the_capability_but_never_raises_it():
    for name, capability, units in (
        ("tesla-k80", (3, 7), 13),
        ("jetson-nano", (5, 3), 1),
        ("jetson-orin", (7, 5), 8),
        ("tesla-t4", (7, 5), 40),
        ("rtx-4060", (7, 5), 24),
        ("h100", (7, 5), 132),
    ):
        os.environ["GPUBACKEND_PROFILE"] = name
        device = selection.current_device()
        profile = device.profile
        assert (profile.api, profile.family, profile.vector_width) == ("cuda", "desktop", 1)
        assert (profile.compute_capability, profile.compute_units) == (capability, units)
        assert_doubles(device)


# What is missing.


def assert_moves_on_to_opencl(remedy):
    with pytest.warns(DeviceWarning, match=remedy):
        assert selection.current_device().label.startswith("opencl")
    with pytest.raises((DeviceError, ValueError), match=remedy):
        selection.open_device("cuda:0")


@on_standin(STANDIN_CARDS="3.7", STANDIN_NVRTC="13")
def test_an_nvrtc_too_new_for_the_card_names_the_one_to_install():
    use_only_the_standins_nvrtc()
    assert_moves_on_to_opencl("too new for compute capability 3.7.*pip install nvidia-cuda-nvrtc-cu11")


@on_standin(STANDIN_DRIVER="12.4", STANDIN_NVRTC="13")
def test_an_nvrtc_too_new_for_the_driver_names_the_one_to_install():
    use_only_the_standins_nvrtc()
    assert_moves_on_to_opencl("too new for the driver.*12.4.*pip install nvidia-cuda-nvrtc-cu12")


@on_standin()
def test_a_missing_nvrtc_names_the_one_to_install():
    cuda_nvrtc.libraries = list
    assert_moves_on_to_opencl("NVRTC was not found.*pip install")


@pytest.mark.parametrize(("driver", "extra"), [("11.4", "cuda"), ("12.4", "cuda12"), ("13.1", "cuda13")])
@on_standin()
def test_without_a_binding_the_extra_that_suits_the_driver_is_named(driver, extra):
    os.environ["STANDIN_DRIVER"], sys.modules["cuda.bindings"] = driver, None
    assert_moves_on_to_opencl(rf'cuda-bindings cannot be .*PyCUDA cannot be .*pip install ".\[{extra}\]"')


@on_standin()
def test_a_binding_too_new_for_the_driver_is_passed_over_for_pycuda():
    os.environ["STANDIN_DRIVER"] = "11.4"
    with pytest.raises(HalfInstalled, match=r"for CUDA 1[23], and the driver supports CUDA 11"):
        cuda.discover()
    sys.path.insert(0, str(harness.build.pycuda()))
    assert type(cuda.discover()[0].card).__name__ == "PycudaCard"


@on_each_binding()
def test_cuda_loads_no_opencl_and_no_other_binding_and_is_the_default_without_pyopencl():
    assert_doubles(selection.open_device("cuda:0"))
    assert_doubles(selection.open_device("gpu:0"))
    loaded = {"pyopencl", "keras_gpubackend.runtime.opencl", "cuda.bindings", "pycuda"} & set(sys.modules)
    assert loaded == {"cuda.bindings" if os.environ["STANDIN_BINDING"] == "nvidia" else "pycuda"}
    sys.modules["pyopencl"] = None
    assert selection.current_device().label == "cuda:0"
    assert "OpenCL" not in Path("/proc/self/maps").read_text()


@on_standin()
def test_a_kernel_may_have_as_many_arguments_as_the_profile_says_and_its_arithmetic_is_as_exact():
    device = selection.current_device()
    assert device.profile.exact_division and device.profile.denormals
    count = device.profile.max_arguments - 4  # With `first`, `end` and a pointer, they fill the bytes.
    scalars = "".join(f", float k{i}" for i in range(count))
    source = f"""extern "C" __global__ void many_1(int first, int end, float* y{scalars}) {{
        y[0] = k1 / k{count - 1} * {2**-120}f; }}"""
    bound = device.prepare(Kernel("many_1", source, (), ("buffer", *count * ["float32"]), 1), 1, 0, "")
    y = device.allocate(4)
    with device.running():
        for position, value in enumerate((y, *range(count))):
            bound.set(position, value)
        bound.launch()
    assert device.download(y, (), FLOAT) == np.float32(1) / np.float32(count - 1) * np.float32(2**-120) > 0


@pytest.mark.parametrize("major", ["12", "13"])
def test_a_program_compiled_again_still_has_its_log_though_nvrtc_has_a_cache(major):
    program = """from keras_gpubackend.runtime.cuda.nvrtc import choose
nvrtc, target = choose((8, 6), (13, 0))
for _ in range(2):
    print("registers" in nvrtc.compile("__global__ void k() {}", target, "--ptxas-options=-v")[1])"""
    process = harness.python("-c", program, STANDIN_NVRTC=major)
    assert process.stdout.split() == ["True", "True"], process.stderr


@on_each_binding(STANDIN_CARDS="")
def test_a_driver_without_a_card_points_to_nvidia_smi():
    assert_moves_on_to_opencl("no CUDA-capable device.*nvidia-smi")


@on_standin(CUDA_VISIBLE_DEVICES="")
def test_hiding_every_card_is_no_cause_for_a_warning():
    assert selection.current_device().label.startswith("opencl")
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES is ''"):
        selection.open_device("cuda:0")


def test_doctor_passes_a_good_card_and_gives_the_remedy_for_one_that_nvrtc_has_dropped():
    arguments = "-m", "keras_gpubackend", "doctor"
    good = harness.python(*arguments, GPUBACKEND_DEVICE="cuda:0")
    assert good.returncode == 0 and "Self-test of cuda:0" in good.stdout, good.stdout + good.stderr
    old = harness.python(*arguments, GPUBACKEND_DEVICE="cuda:0", STANDIN_CARDS="3.0", STANDIN_NVRTC="13")
    assert old.returncode == 1 and "too new for compute capability 3.0" in old.stdout, old.stdout + old.stderr


@pytest.mark.parametrize(
    ("installed", "warns"),
    [([], False), (["pycuda"], True), (["cuda.bindings"], True), (["cuda.bindings", "torch"], False)],
)
def test_a_missing_driver_says_how_to_get_it_and_warns_those_who_chose_a_binding(
    installed, warns, monkeypatch
):
    monkeypatch.setattr(binding, "library", lambda: ctypes.CDLL("libabsent.so.1"))
    monkeypatch.setattr(cuda.importlib.util, "find_spec", lambda name: name in installed or None)
    with pytest.raises(Unavailable, match=r"driver .* was not found.*nvidia-smi") as raised:
        cuda.discover()
    assert (raised.type is HalfInstalled) == warns


def test_nvrtc_is_looked_for_in_wheels_and_then_in_the_toolkit(tmp_path, monkeypatch):
    names = [
        "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "nvidia/cu13/lib/libnvrtc.so.13",
        "kit/lib64/libnvrtc.so.10.2",
    ]
    paths = [tmp_path / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    paths[2].with_name("libnvrtc.so").symlink_to(paths[2])
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "kit"))
    assert cuda_nvrtc.libraries()[:3] == paths


@on_standin(STANDIN_CARDS="5.3", STANDIN_NVRTC="13")
def test_an_nvrtc_that_is_broken_or_too_new_is_passed_over_for_one_that_suits():
    suitable = next(harness.build.tapped_nvrtc(12).glob("nvidia/*/lib/libnvrtc.so.*"))
    paths = [Path(__file__), cuda_nvrtc.libraries()[0], suitable]
    cuda_nvrtc.libraries = lambda: paths
    device = selection.current_device()
    assert device.driver.version.endswith("NVRTC 12.9 for sm_53")
    assert_doubles(device)


# Launches.


@on_standin(STANDIN_MAX_GRID="3")
def test_a_range_beyond_the_grids_limit_goes_in_parts_and_an_empty_one_not_at_all():
    device = selection.current_device()
    assert_doubles(device, size=7 * 256 + 1)
    assert_doubles(device, size=0)
    assert kernels_run() == 3


@on_each_binding(STANDIN_CARDS="5.3")
def test_a_jetson_gets_blocks_that_its_registers_allow_and_launches_that_its_watchdog_allows():
    device = selection.current_device()
    hungry = kernel(
        "hungry_1",
        """float sums[64];
        _Pragma("unroll") for (int j = 0; j < 64; j++) sums[j] = x[j];
        for (int step = 0; step < n; step++)
            _Pragma("unroll") for (int j = 0; j < 64; j++) sums[j] += k * sums[(j + 1) % 64];
        y[i] = sums[0];""",
        group=1024,
    )
    x = device.upload(np.ones(64, FLOAT))
    assert (device.download(enqueue(device, hungry, x, 2000, n=1), (2000,), FLOAT) == 3).all()
    entry = device.driver.entry(device.library.module(hungry), hungry)
    assert entry.max_group < 512
    with pytest.raises(LaunchRefused):
        entry.launch(1, 1024)

    before = kernels_run()
    assert_doubles(device, size=4096, work=2**40)
    assert kernels_run() - before > 1


@on_standin()
def test_a_failed_build_carries_nvrtcs_log_and_a_good_one_is_cached():
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        device = selection.current_device()
        with pytest.raises(BuildError, match=r'(?s)\.cu.*"undeclared" is undefined'):
            device.build([kernel("broken_1", "y[i] = undeclared;")])
        assert_doubles(device)
        assert_doubles(pooled_device())
    assert counters.kernels_compiled == 1


# Uploads.


@on_each_binding()
def test_each_upload_overlaps_with_the_step_before_and_waits_only_for_the_one_that_had_its_memory():
    device, batch, results, addresses = pooled_device(), np.empty(1000, FLOAT), [], set()
    for step in range(10):
        batch[:] = step
        x = device.upload(batch)
        batch[:] = -1  # The array is the caller's again.
        device.driver.card.synchronize(device.driver._uploads)
        assert kernels_run() == max(0, step - 1)
        addresses.add(x.handle)
        results.append(enqueue(device, SCALE, x, 1))
        del x
    assert len(addresses) == 2
    assert [device.download(y, (), FLOAT) for y in results] == list(range(0, 20, 2))


@on_standin()
def test_memory_is_not_overwritten_while_work_that_reads_it_is_pending():
    driver = selection.current_device().driver
    device, results = pooled_device(), []
    driver.is_done = lambda event: False  # As on a slow card. Asking the stand-in would move it on.
    for step in range(3 * cuda.MAX_STAGES):
        results.append(enqueue(device, SCALE, device.upload(np.full(100, step, FLOAT)), 1))
    assert [device.download(y, (), FLOAT) for y in results] == [2 * step for step in range(len(results))]


@pytest.mark.parametrize("pinned_bytes", [2**30, 0])
@on_each_binding()
def test_an_upload_larger_than_all_the_staging_memory_arrives_whole(pinned_bytes):
    os.environ["STANDIN_PINNED"] = str(pinned_bytes)
    cuda.MAX_STAGES = 2
    device = selection.current_device()
    x = np.arange(5 * cuda.STAGE_BYTES // 4 + 3, dtype=np.int32)
    assert np.array_equal(device.download(device.upload(x), x.shape, x.dtype), x)
    assert len(device.driver._staging) == 2


# Threads, forks and faults. That the process then ends in silence is part of each claim.


@on_each_binding()
def test_threads_share_a_card_that_was_opened_by_a_thread_that_has_ended():
    failures = []
    threading.excepthook = failures.append

    def work():
        for size in range(1, 20):
            assert_doubles(selection.current_device(), size)
            gc.collect(0)

    for count in (1, 4):
        threads = [threading.Thread(target=work) for _ in range(count)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    work()
    assert not failures


@on_each_binding()
def test_no_wait_for_the_card_holds_the_gil():
    cuda.MAX_STAGES = 1
    device, standin = pooled_device(), ctypes.CDLL("libcuda.so.1")
    driver = device.driver
    x = device.upload(np.ones(64, FLOAT))
    device.build([SCALE])
    image = driver.build(SCALE.source)[1]  # Its module is dropped, for the next load to unload.
    for wait in (
        lambda: driver.load(image),
        lambda: driver.read(x.handle, np.empty(4, np.uint8)),
        lambda: driver.wait(driver.mark()),
        lambda: driver.free(driver.allocate(4)),
        lambda: device.upload(np.zeros(2 * cuda.STAGE_BYTES, np.uint8)),
    ):
        enqueue(device, SCALE, x, 64)
        before = standin.standin_waits()
        wait()
        assert standin.standin_waits() > before
    assert standin.standin_waits_with_gil() == 0
    enqueue(device, SCALE, x, 64)
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()  # One that does hold it is seen.
    assert standin.standin_waits_with_gil() > 0


@on_each_binding()
def test_a_download_comes_through_pinned_memory_and_waits_for_no_later_launch():
    device, size = pooled_device(), 5 * cuda.STAGE_BYTES // 8
    card, x = device.driver.card, device.upload(np.arange(size, dtype=FLOAT))
    np.testing.assert_array_equal(device.download(x, (size,), FLOAT), np.arange(size))
    y, before, wait = enqueue(device, SCALE, x, 64), kernels_run(), card.wait

    def launch_and_wait(event):  # As the training thread does while the progress bar's thread reads.
        assert kernels_run() == before  # A copy to pageable memory would have waited already.
        enqueue(device, SCALE, x, 64)
        wait(event)

    card.wait = launch_and_wait
    np.testing.assert_array_equal(device.download(y, (64,), FLOAT), 2 * np.arange(64))
    assert kernels_run() == before + 1


@on_each_binding()
def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    device = selection.current_device()
    assert_doubles(device)
    if not (child := os.fork()):
        with pytest.raises(DeviceLostError, match="fork"):
            assert_doubles(device)
        return
    assert os.waitpid(child, 0)[1] == 0
    assert_doubles(device)


@on_each_binding()
def test_when_another_process_takes_the_memory_the_pool_is_freed_and_then_the_error_gives_advice():
    device = pooled_device()
    os.environ["STANDIN_MEMORY"] = str(2**20)
    device.allocate(600_000)  # It stays in the pool.
    held = device.allocate(800_000)
    with pytest.raises(OutOfMemoryError, match=r"600000 bytes.*batch size"):
        device.allocate(600_000)
    del held
    assert_doubles(device)


@pytest.mark.parametrize("sync", ["0", "1"])
@on_each_binding()
def test_an_illegal_address_is_reported_once_with_the_kernels_name(sync):
    os.environ["GPUBACKEND_SYNC"] = sync
    device = selection.current_device()
    assert_doubles(device)
    held = [device.upload(np.ones(10, FLOAT)) for _ in range(20)]
    with pytest.raises(DeviceLostError, match=r"illegal memory access.*scale_1 \(from my_layer\)"):
        device.download(enqueue(device, SCALE, held[0], 10, n=1), (10,), FLOAT)
    with pytest.raises(DeviceLostError, match="earlier fault"):
        assert_doubles(device)
    del held
    gc.collect()


@on_each_binding()
def test_a_fault_that_surfaces_in_a_build_is_not_blamed_on_the_program():
    device = pooled_device()
    enqueue(device, SCALE, device.upload(np.ones(64, FLOAT)), 64, n=-1)
    ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()  # The card gets there while nobody is looking.
    with pytest.raises(DeviceLostError, match="scale_1"):
        device.build([kernel("innocent_1", "y[i] = 0;")])


@on_each_binding()
def test_a_fault_that_nobody_waited_for_does_not_flood_the_exit():
    device = pooled_device()
    enqueue(device, SCALE, device.upload(np.ones(64, FLOAT)), 64, n=1)
