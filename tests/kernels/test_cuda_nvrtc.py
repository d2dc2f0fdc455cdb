"""Every kernel of the benchmark's workloads compiles with the real NVRTC, from the K80 to the H100."""

import locale
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest

from benchmarks import workloads
from keras_gpubackend.runtime import limits, selection
from keras_gpubackend.runtime.device import Device
from keras_gpubackend.runtime.driver import Driver, Entry
from keras_gpubackend.target.kernel import program_source
from tests.standin import build, harness
from tests.support.skeletons import trusted
from tests.support.spills import nvrtc, on_nvidia

# The version of NVRTC, and a card of that architecture.
CARDS = {
    "sm_37": (11, "tesla-k80"),
    "sm_53": (12, "jetson-nano"),
    "sm_75": (13, "tesla-t4"),
    "sm_90": (13, "h100"),
}
WORKLOADS = [name for name in vars(workloads) if name.endswith(("_train", "_predict"))]
BY_DEFAULT = [
    ("convnet_train", "sm_37", "float32"),
    ("lstm_train", "sm_53", "float32"),
    ("convnet_train", "sm_75", "float32"),
    ("mlp_train", "sm_75", "mixed_float16"),
    ("transformer_train", "sm_90", "float32"),
    ("mlp_train", "sm_90", "mixed_float16"),
]
EVERY_CASE = [(name, card, "float32") for name in WORKLOADS for card in CARDS] + [
    (name, card, policy)
    for name in ("mlp_train", "convnet_train")
    for card in ("sm_75", "sm_90")
    for policy in ("mixed_float16", "mixed_bfloat16")
]


def nothing(*_, **__):
    pass


class IdleEntry(Entry):
    max_group = 1024
    set_memory = set_scalar = launch = nothing


class Collector(Driver):
    """A card that runs nothing and holds only zeros, to gather a full-size model's kernels quickly."""

    version = "collector"
    open = close = allocate = free = write = copy = mark = wait = load = replay = nothing

    def __init__(self, card):
        self.kernels = {}
        self.profile = limits.published(CARDS[card][1])

    def read(self, memory, data):
        data.fill(0)

    def is_done(self, event):
        return True

    def build(self, source):
        return source, b""

    def entry(self, module, kernel):
        self.kernels[kernel.name] = kernel
        return IdleEntry()


def kernels_of(name, card, policy):
    collector = Collector(card)
    keras.config.set_dtype_policy(policy)
    try:
        with selection.use_device(trusted(Device("cuda:0", collector))):
            workload = getattr(workloads, name)()
            batch = slice(workload.batch_size)
            if workload.y is None:
                workload.model.predict(workload.x[batch], workload.batch_size, verbose=0)
            else:
                workload.model.fit(workload.x[batch], workload.y[batch], workload.batch_size, verbose=0)
    finally:
        keras.config.set_dtype_policy("float32")
    return list(collector.kernels.values())


@pytest.mark.parametrize(
    ("name", "card", "policy"),
    [pytest.param(*case, marks=() if case in BY_DEFAULT else pytest.mark.exhaustive) for case in EVERY_CASE],
)
def test_a_workloads_kernels_compile_and_its_matmuls_spill_nothing(name, card, policy, monkeypatch):
    harness.require_toolkit()
    monkeypatch.setenv("GPUBACKEND_STRICT", "1")
    kernels = kernels_of(name, card, policy)
    spills = on_nvidia(program_source(kernels), card, CARDS[card][0])

    assert {kernel.name for kernel in kernels} <= spills.keys()
    matmuls = {name: count for name, count in spills.items() if name.startswith("matmul")}
    assert matmuls and not any(matmuls.values()), matmuls
    print(f"{len(kernels)} kernels, {len(matmuls)} matmuls, {sum(map(bool, spills.values()))} with spills")


def test_a_spill_is_detected():
    harness.require_toolkit()
    source = """extern "C" __global__ void __launch_bounds__(1024) hungry(float* x, int n) {
        float sums[100];
        _Pragma("unroll") for (int j = 0; j < 100; j++) sums[j] = x[j];
        while (n--) _Pragma("unroll") for (int j = 0; j < 100; j++) sums[j] *= sums[(j + 1) % 100];
        x[0] = sums[0];
    }"""
    assert on_nvidia(source, "sm_75")["hungry"] > 0


@pytest.mark.parametrize("major", build.NVRTC)
def test_compiling_does_not_change_the_default_file_encoding(major):
    def encodings():
        before = locale.getencoding()
        nvrtc(major).compile("__global__ void k() {}", "sm_75")
        return before, locale.getencoding()

    harness.require_toolkit()
    usual = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    try:
        with ThreadPoolExecutor(1) as fresh_thread:
            assert fresh_thread.submit(encodings).result() == ("UTF-8", "UTF-8")
    finally:
        locale.setlocale(locale.LC_CTYPE, usual)
