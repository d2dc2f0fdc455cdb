"""`plan` says what a step will cost, and runs nothing."""

import json
import runpy

import keras
import numpy as np
import pytest
from keras import layers

import keras_gpubackend
from keras_gpubackend import cli
from keras_gpubackend.target.executable import size_class
from tests.support import ROOT

WORKLOADS = ROOT / "benchmarks" / "workloads.py"
NAMES = [name for name in runpy.run_path(str(WORKLOADS)) if name.endswith(("_train", "_predict"))]


def dense():
    return keras.Sequential([keras.Input((300,)), layers.Dense(200, use_bias=False)])


def halves():
    layer = layers.Dense(4096, use_bias=False, dtype="bfloat16")
    return keras.Sequential([keras.Input((4096,), dtype="bfloat16"), layer])


def embedding():
    return keras.Sequential([keras.Input((5,), dtype="int32"), layers.Embedding(100_000, 8)])


def planned(capsys, *arguments):
    capsys.readouterr()
    assert cli.main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_matmuls_figures_are_those_on_paper_and_nothing_runs(capsys):
    before = keras_gpubackend.stats()
    figures = planned(capsys, f"{__file__}:dense", "--profile", "H100", "--batch-size", 100)
    sizes = [4 * 100 * 300, 4 * 300 * 200, 4 * 100 * 200]
    assert [figures[key] for key in ("launches", "kernels", "flops")] == [1, 1, 2 * 100 * 300 * 200]
    assert figures["bytes_moved"] == sum(sizes)
    assert figures["peak_bytes"] == sum(map(size_class, sizes))  # The allocator rounds each size up.
    after = keras_gpubackend.stats()
    assert all(after[key] == before[key] for key in ("launches", "kernels_compiled", "allocations"))


@pytest.mark.parametrize(("model", "batch"), [("dense", 1), ("dense", 2000), ("embedding", 20_000)])
def test_the_floor_is_the_time_of_the_launch_the_arithmetic_or_the_traffic(capsys, model, batch):
    figures = planned(capsys, f"{__file__}:{model}", "--profile", "Radeon RX 5500 XT", "--batch-size", batch)
    seconds = max(3e-6, figures["flops"] / 5.2e12, figures["bytes_moved"] / 224e9)
    assert figures["floor_ms"] == pytest.approx(1e3 * seconds, 0.01) and figures["matrix_unit_flops"] == 0


def test_halves_count_at_the_rate_of_the_matrix_units(capsys):
    figures = planned(capsys, f"{__file__}:halves", "--profile", "a100", "--batch-size", 4096)
    assert (figures["device"], figures["matrix_unit_flops"]) == ("NVIDIA A100", 2 * 4096**3)
    assert 1 <= figures["floor_ms"] / (1e3 * 2 * 4096**3 / 312e12) < 1.2


def test_a_gather_moves_only_the_rows_that_it_takes(capsys):
    figures = planned(capsys, f"{__file__}:embedding", "--profile", "mali-g610", "--batch-size", 4)
    assert figures["bytes_moved"] == 4 * (20 + 2 * 20 * 8) and figures["peak_bytes"] > 4 * 800_000


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("lstm_train", "mali-t628"),
        ("mlp_train", "mali-t628"),
        *(pytest.param(name, "", marks=[pytest.mark.exhaustive] * (name != "mlp_train")) for name in NAMES),
    ],
)
def test_the_launches_are_those_that_stats_counts(kernel_device, name, profile, monkeypatch, capsys):
    if profile:
        monkeypatch.setenv("GPUBACKEND_DEVICE", "opencl")
        monkeypatch.setenv("GPUBACKEND_PROFILE", profile)
    work = runpy.run_path(str(WORKLOADS))[name]()
    x, y = (None if data is None else data[: work.batch_size] for data in (work.x, work.y))
    for _ in range(2):
        before = keras_gpubackend.stats()["launches"]
        result = work.model.predict_on_batch(x) if y is None else work.model.train_on_batch(x, y)
    assert np.isfinite(result).all()
    counted = keras_gpubackend.stats()["launches"] - before
    assert planned(capsys, f"{WORKLOADS}:{name}")["launches"] == counted


def test_dump_writes_each_graph_and_each_kernel(tmp_path, capsys):
    figures = planned(capsys, f"{__file__}:dense", "--profile", "tesla-t4", "--dump", tmp_path / "new")
    assert "= matmul(" in (tmp_path / "new/00-traced.txt").read_text()
    assert "= contract(" in (tmp_path / "new/01-lowered.txt").read_text()
    sources = [path.read_text() for path in tmp_path.glob("new/*.cu")]
    assert len(sources) == figures["kernels"] and all("__global__" in source for source in sources)


def test_a_model_too_large_for_a_board_is_said_to_be(capsys):
    assert cli.main(["plan", f"{__file__}:dense", "--profile", "adreno-304", "--batch-size", "100000"]) == 0
    assert "DOES NOT FIT" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_resnet_50_on_one_image_is_at_most_80_launches_on_a_g610(capsys):
    model = f"{WORKLOADS}:resnet50_predict"
    assert planned(capsys, model, "--profile", "mali-g610", "--predict", "--batch-size", 1)["launches"] <= 80


@pytest.mark.parametrize("name", ["gpt2", pytest.param("resnet50", marks=pytest.mark.exhaustive)])
def test_a_radeon_takes_hardly_more_launches_than_an_h100(name, capsys, request):
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    model = f"{ROOT}/benchmarks/gpu_workloads.py:{name}_train"
    radeon, h100 = (planned(capsys, model, "--profile", card)["launches"] for card in ("rx-7900xtx", "h100"))
    assert radeon <= 1.15 * h100
