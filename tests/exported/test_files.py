"""Stored files keep working, and a bad file or input gets a clear error. These need no Keras."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import keras_gpubackend
from keras_gpubackend import files
from keras_gpubackend.errors import DeviceError
from keras_gpubackend.exported import container
from keras_gpubackend.runtime import selection

# Written in format 1 for mali-t628, and never to be written again. With a frozen
# w = arange(12).reshape(3, 4) / 10 and a variable total = 0, a call of a float32 x of shape (2, 3) does this:
#     y = tanh(x @ (2 * w)); three times y = y / 2 + 1, in a scan; total += sum(y)
# and returns {"y": y, "total": total}.
FORMAT_1 = Path(__file__).with_name("format-1.kgpu")
X = np.float32([[1, -2, 0.5], [0, 0.25, -1]])
Y = np.tanh(X @ (np.arange(12).reshape(3, 4) / 5)) / 8 + 1.75


@pytest.fixture(autouse=True)
def on_opencl():
    with selection.use_device("opencl"):
        yield


def rewritten(path, change):
    header, blobs = container.read(FORMAT_1)
    change(header)
    container.write(path, header, list(blobs))
    return path


def test_a_file_of_the_first_format_runs_and_saves_its_variables(tmp_path):
    loaded = keras_gpubackend.load(FORMAT_1)
    np.testing.assert_allclose(loaded(X)["y"], Y, rtol=1e-5)
    loaded.save(tmp_path / "again.kgpu")
    np.testing.assert_allclose(
        keras_gpubackend.load(tmp_path / "again.kgpu")(X)["total"], 2 * Y.sum(), rtol=1e-5
    )


def test_a_file_cut_short_or_with_any_byte_changed_is_refused(tmp_path):
    data, path = FORMAT_1.read_bytes(), tmp_path / "bad.kgpu"
    places = [*range(40), *range(40, len(data), 97), len(data) - 1]
    changed = [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in places]
    for bad in [*(data[:n] for n in places), *changed, data + b"\0"]:
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=r"truncated or damaged|is not a file from|has format"):
            keras_gpubackend.load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"PK\3\4" + data, "is not a file from keras_gpubackend.export"),
        (lambda data: data[:8] + struct.pack("<I", 3) + data[12:], "has format 3.*Upgrade"),
        (lambda data: data[:16] + struct.pack("<Q", 2**60) + data[24:], "truncated or damaged"),
    ],
    ids=["foreign", "newer", "huge"],
)
def test_the_error_names_the_cause(tmp_path, spoil, message):
    (tmp_path / "bad").write_bytes(spoil(FORMAT_1.read_bytes()))
    with pytest.raises(ValueError, match=message):
        keras_gpubackend.load(tmp_path / "bad")


@pytest.mark.parametrize("needs", [{"memory_bytes": 2**50}, {"local_bytes": 2**30}, {"family": "desktop"}])
def test_a_file_for_a_larger_device_is_refused_before_anything_is_allocated(tmp_path, needs):
    path = rewritten(tmp_path / "large", lambda header: header["variants"][0]["needs"].update(needs))
    before = keras_gpubackend.stats()["allocations"]
    with pytest.raises(
        DeviceError, match=rf"made for Mali-T628, and needs {next(iter(needs))} of .* Export it again"
    ):
        keras_gpubackend.load(path)
    assert keras_gpubackend.stats()["allocations"] == before


def test_so_is_one_for_another_api(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUBACKEND_DEVICE", "opencl")
    with pytest.raises(DeviceError, match="holds cuda kernels"):
        keras_gpubackend.load(rewritten(tmp_path / "cuda", lambda header: header.update(api="cuda")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([X.T], r"shape \(3, 2\).*takes \(2, 3\)"),
        ([X.astype("int32")], "dtype int32.*astype"),
        ([X, X], "have 1 items"),
    ],
)
def test_a_wrong_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        keras_gpubackend.load(FORMAT_1)(*arguments)


def test_doubles_lists_and_any_strides_are_taken():
    loaded = keras_gpubackend.load(FORMAT_1)
    for x in (X.astype("float64"), X.tolist(), np.asfortranarray(X), X.astype(">f4")):
        np.testing.assert_allclose(loaded(x)["y"], Y, rtol=1e-5)


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "step.kgpu").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        keras_gpubackend.load(FORMAT_1).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_file_that_is_overwritten_while_loaded_is_not_read_again_and_no_work_is_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "model.kgpu").write_bytes(FORMAT_1.read_bytes())
    idle, working = keras_gpubackend.load(path.name), keras_gpubackend.load(path.name)
    working(X)
    monkeypatch.chdir("/")
    os.truncate(path, 0)
    with pytest.raises(ValueError, match=r"model\.kgpu was overwritten"):
        idle(X)
    working.save(path)
    np.testing.assert_allclose(keras_gpubackend.load(path)(X)["total"], 2 * Y.sum(), rtol=1e-5)


@pytest.mark.parametrize("has_pread", [True, False])
def test_saves_through_a_link_keep_the_link_and_the_permissions(tmp_path, monkeypatch, has_pread):
    monkeypatch.setattr(container, "PIECE_BYTES", 100)
    if not has_pread:
        monkeypatch.delattr(os, "pread")
    (path := tmp_path / "step.kgpu").write_bytes(FORMAT_1.read_bytes())
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path.name)
    loaded = keras_gpubackend.load(link)
    for _ in range(5):
        loaded.save(link)
        loaded(X)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2
    np.testing.assert_allclose(keras_gpubackend.load(path)(X)["total"], 5 * Y.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("executable", "message"),
    [
        (zlib.compress(b" " * 2**24), "expand to more than the limit"),
        (zlib.compress(b"[" * 10**5), "nested more than 100 deep"),
        (zlib.compress(b"{}")[:-1], "ends early"),
        (zlib.compress(b"{}"), "not valid"),
        (b"text", "not valid"),
    ],
    ids=["expanding", "nested", "cut", "empty", "not compressed"],
)
def test_an_executable_beyond_the_limits_is_refused_by_the_files_name(tmp_path, executable, message):
    header, blobs = container.read(FORMAT_1)
    header["variants"][0]["executable"] = len(blobs)
    container.write(tmp_path / "bad", header, [*blobs, np.frombuffer(executable, np.uint8)])
    with pytest.raises(ValueError, match=f"bad is truncated or damaged.*{message}"):
        keras_gpubackend.load(tmp_path / "bad")(X)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[" * 10**5, "nested more than 100 deep"),
        (b" " * 2**23, "larger than 4 MiB"),
        (b'{"blobs": [[0, 8], [0, 8]]}', "overlap"),
        (b'{"blobs": []}', "not valid"),
    ],
    ids=["nested", "large", "overlapping", "empty"],
)
def test_so_is_a_header(tmp_path, text, message):
    prefix = container.PREFIX.pack(container.MAGIC, 1, zlib.crc32(text + bytes(8)), len(text), 8)
    (tmp_path / "bad").write_bytes(prefix + text + bytes(8))
    with pytest.raises(ValueError, match=f"bad is truncated or damaged.*{message}"):
        keras_gpubackend.load(tmp_path / "bad")


def test_what_is_written_never_expands_beyond_the_limit():
    assert files.expanded(files.compressed(bytes(2**24))) == bytes(2**24)
