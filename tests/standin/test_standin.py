"""The stand-in computes what a card would and refuses what a driver would, seen through bare PyCUDA."""

import struct
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from keras_gpubackend.runtime.cuda import nvrtc as cuda_nvrtc
from tests.standin import build, harness
from tests.standin.harness import on_pycuda

KERNELS = r"""
#define ID (int)(blockIdx.x * blockDim.x + threadIdx.x)
extern "C" __global__ void shift(const float* x, float* y, int from, int to) { y[ID + to] = x[ID + from]; }
extern "C" __global__ void wide(const float* x, float* y, int from, int to) {
    float4 v = *(const float4*)(x + from);
    *(float4*)(y + to) = make_float4(v.w, v.z, v.y, v.x);
}
extern "C" __global__ void tile(const float* x, float* y, int step, int barriers) {
    __shared__ float values[64];
    values[threadIdx.x] = x[ID];
    if (threadIdx.x < barriers) __syncthreads();
    y[ID] = values[63 - threadIdx.x + step];
}
extern "C" __global__ void loose(const float* x, float* y, int step, int unused) {
    __shared__ float values[4];
    *(float4*)(values + step) = *(const float4*)x;
    __syncthreads();
    y[0] = values[threadIdx.x];
}
extern "C" __global__ void warp(const float* x, float* y, int mask, int unused) {
    float v = x[ID];
    y[ID] = __shfl_xor_sync(mask, v, 5);
    y[ID + 64] = __shfl_down_sync(mask, v, 3, 16);
    y[ID + 128] = __shfl_up_sync(mask, v, 2);
    y[ID + 192] = __shfl_sync(mask, v, 9, 8);
}
extern "C" __global__ void contract(const float* x, float* y, int a, int b) {
    float third = x[1] / x[3], plain = third * x[a], rounded = __fmul_rn(third, x[b]), one = x[1];
    y[0] = plain - one;
    y[1] = rounded - one;
    y[2] = __fsub_rn(third * x[a + 3], x[2]);
    y[3] = __fadd_rn(third * x[b + 3], -x[2]);
    y[4] = __fmaf_rn(third, x[3], -one);
}
extern "C" __global__ void divide(const float* x, float* y, int a, int b) { y[0] = a / b; }
extern "C" __global__ void __launch_bounds__(64) bounded(const float* x, float* y, int a, int b) {}
"""

MMA = r"""
extern "C" __global__ void product(const unsigned* a, const unsigned* b, float* d) {
    int group = threadIdx.x / 4, pair = threadIdx.x % 4;  // a is row-major, and b column-major.
    const unsigned *top = a + group * 8 + pair, *bottom = top + 64, *column = b + group * 8 + pair;
    float *upper = d + group * 8 + 2 * pair, *lower = upper + 64;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
                 "{%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
                 : "r"(top[0]), "r"(bottom[0]), "r"(top[4]), "r"(bottom[4]), "r"(column[0]), "r"(column[4]));
}
"""

HALVES = r"""
extern "C" __global__ void convert(const float* x, unsigned short* half, float* back) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half[i]) : "f"(x[i]));
    asm("{ cvt.f32.f16 %0, %1; }" : "=f"(back[i]) : "h"(half[i]));
}
"""


class Card:
    """A fresh context, with a stream and a program."""

    def __init__(self, cuda, source):
        self.cuda, self.stream = cuda, cuda.Stream()
        self.nvrtc, target = cuda_nvrtc.choose((8, 6), (13, 0))
        self.module = cuda.module_from_buffer(self.nvrtc.compile(source, target)[0])
        self.kept = []

    def upload(self, array):
        self.kept.append(self.cuda.mem_alloc(array.nbytes))
        self.cuda.memcpy_htod_async(self.kept[-1], array.view(np.uint8), self.stream)
        return int(self.kept[-1])

    def launch(self, name, grid, block, *arguments, format="PPii"):
        function = self.module.get_function(name)
        function._launch_kernel(grid, block, struct.pack(format, *arguments), 0, self.stream)

    def download(self, pointer, count, dtype=np.float32):
        array = np.empty(count, dtype)
        self.cuda.memcpy_dtoh_async(array, pointer, self.stream)
        return array

    def run(self, name, threads, *numbers, size=64):
        x, y = self.upload(np.arange(64, dtype=np.float32)), self.upload(np.zeros(size, np.float32))
        self.launch(name, (1,), (threads,), x, y, *numbers)
        return self.download(y, size)


@contextmanager
def card(source=KERNELS):
    import pycuda.driver as cuda

    cuda.init()
    context = cuda.Device(0).retain_primary_context()
    context.push()
    opened = Card(cuda, source)
    try:
        yield opened
    finally:
        context.detach()  # Resets the card, and with it a sticky error.


@on_pycuda()
def test_barriers_shuffles_and_vectors_give_the_right_values():
    x, lanes = np.arange(64), np.arange(64) % 32
    with card() as gpu:
        np.testing.assert_array_equal(gpu.run("shift", 63, 1, 0)[:63], x[1:])
        np.testing.assert_array_equal(gpu.run("wide", 1, 60, 4)[4:8], [63, 62, 61, 60])
        np.testing.assert_array_equal(gpu.run("tile", 64, 0, 64), x[::-1])
        np.testing.assert_array_equal(
            gpu.run("warp", 64, -1, 0, size=256).reshape(4, 64),
            [x ^ 5, np.where(x % 16 < 13, x + 3, x), np.where(lanes >= 2, x - 2, x), x // 8 * 8 + 1],
        )


@on_pycuda()
def test_plain_products_are_contracted_across_statements_and_intrinsics_never():
    lost = float(np.float32(1 / 3)) * 3 - 1  # What rounding the product takes away.
    has_fma = " fma " in Path("/proc/cpuinfo").read_text()
    with card() as gpu:
        assert list(gpu.run("contract", 1, 3, 3)[:5]) == [lost * has_fma, 0, 0, 0, lost]


@on_pycuda()
def test_a_missing_barrier_or_lane_gives_nans():
    with card() as gpu:
        assert np.isnan(gpu.run("tile", 64, 0, 0)).any()
        assert np.isnan(gpu.run("warp", 4, 0xF, 0, size=256)[:4]).all()


@on_pycuda()
def test_faults_are_caught_and_stick():
    for arguments, message in [
        (("shift", 64, 1, 0), "illegal memory access"),
        (("shift", 64, -1, 0), "illegal memory access"),
        (("shift", 64, 0, 1), "illegal memory access"),
        (("shift", 64, 0, -1), "illegal memory access"),
        (("tile", 64, 1, 64), "illegal memory access"),
        (("tile", 64, -1, 64), "illegal memory access"),
        (("wide", 1, 2, 0), "misaligned address"),
        (("wide", 1, 0, 2), "misaligned address"),
        (("loose", 1, 0, 0), "misaligned address"),  # Shared memory that does not ask to be aligned.
        (("tile", 64, 0, 32), "launch failure"),  # Half of the block skips the barrier.
        (("warp", 32, 0xFFFF, 0), "illegal instruction"),
        (("divide", 1, 1, 0), "launch failure"),
    ]:
        with card() as gpu:
            with pytest.raises(gpu.cuda.Error, match=message):
                gpu.run(*arguments, size=256 if arguments[0] == "warp" else 64)
            with pytest.raises(gpu.cuda.Error, match=message):
                gpu.cuda.mem_alloc(4)


@on_pycuda()
def test_illegal_calls_are_refused_and_do_not_stick():
    with card() as gpu:
        cuda, x = gpu.cuda, gpu.upload(np.zeros(64, np.float32))
        for name, grid, block in [
            ("shift", (0,), (1,)),
            ("shift", (1,), (0,)),
            ("shift", (2**31,), (1,)),
            ("shift", (1, 65536), (1,)),
            ("shift", (1,), (1025,)),
            ("shift", (1,), (1, 1, 65)),
            ("shift", (1,), (32, 33)),
            ("bounded", (1,), (65,)),
        ]:
            with pytest.raises(cuda.LogicError, match="invalid argument"):
                gpu.launch(name, grid, block, x, x, 0, 0)
        empty = 'extern "C" __global__ void empty() {}'
        for call, message in [
            (lambda: gpu.launch("shift", (1,), (1,), x, x, 0, 0, format="PPqq"), "too many resources"),
            (lambda: gpu.launch("shift", (1,), (1,), x, x, format="PP"), "invalid argument"),
            (lambda: gpu.module.get_function("absent"), "not found"),
            (lambda: cuda.mem_alloc(0), "invalid argument"),
            (lambda: cuda.mem_alloc(2**40), "out of memory"),
            (lambda: gpu.download(x, 65), "invalid argument"),
            (lambda: cuda.module_from_buffer(b"rubbish\0"), "image is invalid"),
            (lambda: cuda.module_from_buffer(gpu.nvrtc.compile(empty, "sm_75")[0]), "no kernel image"),
            (lambda: cuda.module_from_buffer(gpu.nvrtc.compile(empty, "compute_90")[0]), "no kernel image"),
            (lambda: cuda.Event().time_since(cuda.Event()), "invalid resource handle"),
            (lambda: cuda.Device(1), "invalid device ordinal"),
        ]:
            with pytest.raises(cuda.Error, match=message):
                call()
        assert gpu.run("shift", 1, 7, 0)[0] == 7


@on_pycuda()
def test_work_waits_until_it_is_asked_for_so_a_missing_event_shows():
    with card() as gpu:
        cuda, other = gpu.cuda, gpu.cuda.Stream()
        memory, pinned = cuda.mem_alloc(4), cuda.pagelocked_zeros(1, np.float32)
        cuda.memcpy_htod_async(memory, pinned, other)
        assert np.isnan(gpu.download(memory, 1))

        pinned[0] = 5  # Too soon: the copy has not been waited for.
        gpu.stream.wait_for_event(cuda.Event().record(other))
        assert gpu.download(memory, 1) == 5


@on_pycuda()
def test_tensor_core_matmuls_follow_the_documented_fragments():
    rng = np.random.default_rng(0)
    for name, dtype in ("f16", np.float16), ("bf16", ml_dtypes.bfloat16):
        a, b, c = (rng.integers(-9, 9, shape) for shape in [(16, 16), (8, 16), (16, 8)])
        with card(MMA.replace("TYPE", name)) as gpu:
            pointers = [gpu.upload(x) for x in (a.astype(dtype), b.astype(dtype), c.astype(np.float32))]
            gpu.launch("product", (1,), (32,), *pointers, format="PPP")
            np.testing.assert_array_equal(gpu.download(pointers[2], (16, 8)), a @ b.T + c)


@on_pycuda()
def test_halves_are_converted_as_numpy_converts_them():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    x = np.concatenate([halves, -ties, np.nextafter(ties, 0), np.float32([np.inf, np.nan, 1e9, 1e-30])])
    with card(HALVES) as gpu, np.errstate(over="ignore"):
        pointers = [gpu.upload(array) for array in (x, np.zeros(x.size, np.float16), np.zeros_like(x))]
        gpu.launch("convert", (x.size,), (1,), *pointers, format="PPP")
        np.testing.assert_array_equal(gpu.download(pointers[1], x.size, np.float16), x.astype(np.float16))
        np.testing.assert_array_equal(gpu.download(pointers[2], x.size), x.astype(np.float16))


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_without_a_toolkit_the_tests_skip_and_say_so_but_in_ci_they_fail(ci, outcome, monkeypatch):
    monkeypatch.setattr(build, "toolkit", lambda: None)
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="CUDA stand-in") as raised:
        harness.python("-c", "")
    assert raised.type is outcome
