import shutil
import subprocess

import pytest

from . import slices


@pytest.fixture(autouse=True)
def unnamed(monkeypatch):
    monkeypatch.delenv("PARITY_SLICE", raising=False)


@pytest.mark.skipif(not shutil.which("git"), reason="Without git the source picks the slice.")
def test_the_commit_picks_the_slice(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    without = slices.chosen(tmp_path)
    git("init")
    assert slices.chosen(tmp_path) == without  # There is no commit yet.
    for _ in range(5):
        git("commit", "--allow-empty", "--no-gpg-sign", "--message=next")
        assert slices.chosen(tmp_path) == int(git("log", "-1", "--format=%H"), 16) % slices.COUNT


def test_outside_git_a_hash_of_the_source_picks_the_slice_and_can_pick_any(tmp_path):
    (tmp_path / "keras_gpubackend").mkdir()
    found = set()
    for version in range(100):
        (tmp_path / "keras_gpubackend" / "a.py").write_text(f"version = {version}")
        found.add(slices.chosen(tmp_path))
    assert found == set(range(slices.COUNT))


def test_a_slice_can_be_named(monkeypatch):
    monkeypatch.setenv("PARITY_SLICE", "7")
    assert slices.chosen() == 7
    monkeypatch.setenv("PARITY_SLICE", "12")
    with pytest.raises(ValueError, match="from 0 to 11"):
        slices.chosen()
