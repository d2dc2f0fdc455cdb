"""The file itself: its external data, its replacement, and the command that writes it."""

import sys
from unittest import mock

import keras
import numpy as np
import onnx
import pytest

from keras_gpubackend import cli
from keras_gpubackend.onnx_export import file
from tests.onnx_export.support import session_of
from tests.support.graphs import random

X = random(2, 5, 40)


def dense():
    return keras.Sequential(
        [keras.Input((None, 40), name="x"), keras.layers.Dense(30), keras.layers.Dense(20)]
    )


def assert_holds(path, model):
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(session_of(path).run(None, {"x": X})[0], model(X), atol=1e-5)


def test_large_weights_go_beside_the_file_and_a_failed_export_leaves_the_old_one_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_INLINE_BYTES", 5000)
    path, old, new = tmp_path / "model.onnx", dense(), dense()
    old.export(path, format="onnx")
    [data] = tmp_path.glob("*.data")
    assert path.stat().st_size < 2000 < data.stat().st_size
    with mock.patch.object(onnx.ModelProto, "SerializeToString", side_effect=OSError), pytest.raises(OSError):
        new.export(path, format="onnx")
    assert_holds(path, old)
    for _ in range(2):
        new.export(path, format="onnx")
        assert_holds(path, new)
    assert not data.exists() and len(list(tmp_path.iterdir())) == 2


def test_it_prints_unless_verbose_is_false(tmp_path, capsys):
    dense().export(str(tmp_path / "model.onnx"), "onnx", verbose=False)
    assert not capsys.readouterr().out
    dense().export(tmp_path / "model.onnx", "onnx")
    assert "model.onnx" in capsys.readouterr().out


def test_without_the_package_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        dense().export(tmp_path / "model.onnx", format="onnx")


def test_the_command_writes_onnx_for_that_suffix(tmp_path, capsys):
    model, saved, path = dense(), str(tmp_path / "model.keras"), tmp_path / "model.onnx"
    model.save(saved)
    assert cli.main(["export", saved, str(path)]) == 0
    assert "x: float32 (batch, x_axis1, 40)" in capsys.readouterr().out
    assert_holds(path, model)
    assert cli.main(["export", saved, str(path), "--batch-size", "2", "--length", "5"]) == 0
    assert session_of(path).get_inputs()[0].shape == [2, 5, 40]
    assert cli.main(["export", saved, str(path), "--profile", "mali-g610"]) == 1
    assert cli.main(["export", saved, str(missing := tmp_path / "no" / "model.onnx")]) == 1
    assert f"Cannot write {missing}: No such file" in capsys.readouterr().err
