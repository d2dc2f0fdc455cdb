"""The `profile` and `tune` commands, and the tuning file."""

import contextlib
import itertools
import json
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_gpubackend import cli
from keras_gpubackend.cli import tune
from keras_gpubackend.compiler import compile
from keras_gpubackend.compiler.targets import target_for
from keras_gpubackend.core import lax
from keras_gpubackend.engine import trials
from keras_gpubackend.engine import tuning_file as tuning
from keras_gpubackend.engine.program import current_options
from keras_gpubackend.errors import DeviceWarning
from keras_gpubackend.runtime import limits
from keras_gpubackend.target.profile import DeviceProfile
from tests.support.graphs import check, random, trace

BOARD = DeviceProfile(name="Mali-T628", compute_units=4, max_group=256, argument_bytes=1024)
# As `tune` of release 0.1.0 writes it. Every later release must read this.
FORMAT_1 = """{"format": 1, "devices": {
  "Mali-T628, opencl, mobile, 4 units": [
    {"batch": 1, "m": 64, "k": 48, "n": 32, "dtype": "float32", "steady": false, "turned": false,
     "choices": {"rows": 2}}
  ]
}}
"""


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "path", lambda: tmp_path / "tuning.json")
    return tmp_path / "tuning.json"


@pytest.fixture
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = [
        keras.layers.Conv1D(8, 3, name="front"),
        keras.layers.GlobalMaxPooling1D(),
        keras.layers.Dense(3),
    ]
    model = keras.Sequential([keras.Input((None, 4)), *layers])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.save(tmp_path / "small.keras")
    return str(tmp_path / "small.keras")


def kernel_on_the_board(m=64):
    plan = compile(
        trace(lax.matmul, random(m, 48), random(48, 32))[0], BOARD, (), current_options(BOARD)
    ).main
    return [launch.kernel.name for launch in plan.launches()]


def test_profile_gives_layers_kernels_and_a_timeline(device, model_file, tmp_path, capsys):
    assert cli.main(["profile", model_file, "--length", "20"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in ("training step", "GFLOPS", "front", "matmul"))
    assert "generic" not in out
    events = json.loads((tmp_path / "small.trace.json").read_text())["traceEvents"]
    assert f"{len(events)} launches" in out
    assert 2 * 32 * 18 * 12 * 8 in [e["args"]["operations"] for e in events if "front" in e["name"]]
    np.testing.assert_allclose([e["ts"] + e["dur"] for e in events[:-1]], [e["ts"] for e in events[1:]])


def test_profile_names_a_heavy_matmul_like_reduction_that_has_no_tuned_kernel(device, tmp_path, capsys):
    (tmp_path / "pairs.py").write_text(
        "import keras\n"
        "def pairs(x): return keras.ops.sum(keras.ops.abs(x[:, None] - x[:, :, None]) * x[:, None], -1)\n"
        "def model(): return keras.Sequential([keras.Input((64, 64)), keras.layers.Lambda(pairs, name='l1')])"
    )
    assert cli.main(["profile", f"{tmp_path}/pairs.py:model", "--timeline", str(tmp_path / "t.json")]) == 0
    assert "l1" in capsys.readouterr().out.partition("generic reduction")[2].partition("\n\n")[0]


@pytest.mark.parametrize("command", ["profile", "tune"])
def test_a_file_that_is_no_model_is_named(device, command, tmp_path, capsys):
    (tmp_path / "text.keras").write_text("not a model")
    for name in ("text.keras", "absent.keras"):
        assert cli.main([command, str(tmp_path / name)]) == 1
        assert name in capsys.readouterr().err


def run_tune(monkeypatch, model_file, ratio, turns=2):
    """The clock is a script in which each candidate takes `ratio` of the last one's time."""
    order = {}

    def seconds_of(loaded, buffers):
        return ratio ** order.setdefault(repr(loaded.executable.main.steps), len(order))

    monkeypatch.setattr(trials, "ROUND_SECONDS", 0)
    monkeypatch.setattr(trials, "seconds_of", seconds_of)
    monkeypatch.setattr(tune, "search", lambda searches, _: [*zip(range(turns), searches[0].steps())])
    assert cli.main(["tune", model_file, "--predict", "--length", "20"]) == 0


def test_tune_keeps_the_fastest_right_candidate_and_other_boards_entries(
    device, model_file, tuning_file, monkeypatch, capsys
):
    tuning_file.write_text(FORMAT_1)
    run_tune(monkeypatch, model_file, ratio=0.5)
    devices = tuning.read().matmuls
    assert [*devices[tuning.section(BOARD)].values()] == [{"rows": 2}]
    [winner] = devices[tuning.section(device.profile)].values()
    assert winner and all(
        v in target_for(device.profile).gemm("float32").choices[k] for k, v in winner.items()
    )
    assert "The winners are in" in capsys.readouterr().out


@pytest.mark.parametrize("turns", [0, 1])
def test_tune_says_when_it_has_found_nothing(device, model_file, tuning_file, monkeypatch, capsys, turns):
    run_tune(monkeypatch, model_file, ratio=1, turns=turns)
    out = capsys.readouterr().out
    assert f"Tried {turns} other" in out and "Found nothing" in out and "more --seconds" in out
    assert "winners" not in out and not tuning_file.exists()


def test_tune_never_keeps_a_configuration_with_other_results(
    device, model_file, tuning_file, monkeypatch, capsys
):
    results = itertools.count()
    monkeypatch.setattr(trials, "_bytes", lambda *_: next(results))
    run_tune(monkeypatch, model_file, ratio=0.5)
    assert "gives other results" in capsys.readouterr().err and not tuning_file.exists()


def test_processes_that_tune_at_once_lose_no_entry(tmp_path, monkeypatch):
    program = """import sys
from keras_gpubackend.engine import tuning_file as tuning
from keras_gpubackend.target.profile import DeviceProfile
print(flush=True), sys.stdin.read()
for n in range(1, 41):
    key = tuning.Key(int(sys.argv[1]), n, 1, 1, "float32", False, False)
    tuning.write(DeviceProfile(), {key: {}}, {str(key): tuning.KernelProgress(1)})"""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", program, n], **pipes)) for n in "12"
        ]
        for process in both:
            process.stdout.readline()
        for process in both:
            process.stdin.close()
    matmuls, kernels = tuning.read()
    assert len(matmuls[tuning.section(DeviceProfile())]) == len(kernels) == 80


def test_a_loss_does_not_replace_a_winner_and_the_oldest_kernels_go(tuning_file, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_KERNELS", 2)
    winner, loss = tuning.KernelProgress(1, 1, "Tiling()"), tuning.KernelProgress(2)
    for name, progress in (("a", winner), ("b", loss), ("a", loss), ("c", loss)):
        tuning.write(BOARD, kernels={name: progress})
    assert {name: x for (_, name), x in tuning.read().kernels.items()} == {"a": winner, "c": loss}


def test_every_choice_computes_the_same_matmul(device):
    allowed = target_for(device.profile).gemm("float32").choices
    for turn in range(max(map(len, allowed.values()))):
        chosen = {name: values[turn % len(values)] for name, values in allowed.items()}
        with tuning.choosing(lambda *_, chosen=chosen: chosen):
            check(device, lax.matmul, random(53, 2100), random(2100, 70))


def test_a_copied_file_changes_near_matmuls_only(tuning_file):
    plain, far = kernel_on_the_board(), kernel_on_the_board(m=512)
    tuning_file.write_text(FORMAT_1)
    assert kernel_on_the_board() != plain
    assert kernel_on_the_board(m=512) == far


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tuning_file, encoding):
    tuning_file.write_text(FORMAT_1, encoding=encoding, newline="\r\n")
    assert [*tuning.read().matmuls[tuning.section(BOARD)].values()] == [{"rows": 2}]


@pytest.mark.parametrize("choice", ['"rows": 100000', '"unheard_of": 2'])
def test_a_value_that_the_skeleton_does_not_offer_is_not_used(tuning_file, choice):
    plain = kernel_on_the_board()
    tuning_file.write_text(FORMAT_1.replace('"rows": 2', choice))
    assert kernel_on_the_board() == plain


@pytest.mark.parametrize(
    ("reason", "text"),
    [
        ("line 3", FORMAT_1[:90]),
        ("list", "[]"),
        ("format 2", FORMAT_1.replace("1,", "2,", 1)),
        ("wrong kind", FORMAT_1.replace("64", '"64"')),
        ("impossible size", FORMAT_1.replace("64", "9" * 400)),
        ("'device' is missing", FORMAT_1.replace("1,", '1, "kernels": [{}],', 1)),
        ("nested more than 8", "[" * 10**6),
        ("Unterminated", '"' + '\\"' * 10**6),
        ("larger than 4 MiB", FORMAT_1 + " " * 2**22),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_warns_and_is_left_alone(tuning_file, reason, text):
    plain = kernel_on_the_board()
    tuning_file.write_text(text)
    with pytest.warns(DeviceWarning, match=f"tuning.json.*{reason}"):
        assert kernel_on_the_board() == plain
    with pytest.raises(ValueError, match="Mend it"):
        tuning.write(BOARD, {})
    assert tuning_file.read_text() == text


def test_a_desktop_entry_for_the_wide_class_of_batches_serves_all_of_them(tuning_file):
    card = limits.published(limits.known_device("amd-rx5500xt"))

    def kernels(batch):
        graph, _ = trace(lax.matmul, random(batch, 256), random(256, 256), tags=["batch"])
        return [kernel.name for kernel in compile(graph, card, (), current_options(card)).kernels()]

    plain = kernels(1000)
    tuning.write(card, {tuning.Key(1, 64, 256, 256, "float32", False, False): {"height": 16, "span": 16}})
    assert kernels(1000) != plain
