"""`stream` gives the text of `generate`, from a model and from its exported file."""

import itertools
import pickle
import re
from unittest import mock

import pytest

import keras_gpubackend
from keras_gpubackend import cli, stream
from keras_gpubackend.generation import loop, text
from tests.support import ROOT, rig
from tests.support.language_models import hub, tiny, with_tokenizer

pytestmark = pytest.mark.usefixtures("with_hub")
PROMPT = "Größe 😀 and a dash of salt, "


@pytest.fixture(autouse=True)
def cpu(monkeypatch):
    monkeypatch.setenv("GPUBACKEND_DEVICE", "cpu")


@pytest.fixture
def chunks(monkeypatch):
    """Collect the start and size of each chunk that is read."""
    found, plan = [], loop._chunks
    monkeypatch.setattr(loop, "_chunks", lambda *xs: [found.append(x) or x for x in plan(*xs)])
    return found


def test_no_piece_ends_inside_a_character():
    def decode(tokens):
        return bytes(tokens).decode(errors="replace")

    whole = "naïve 😀 字".encode() * 3
    assert list(text.pieces(whole, decode)) == list(whole.decode())
    assert "".join(text.pieces(b"a\xffb\xf0\x9f", decode)) == "a\ufffdb\ufffd"


def test_a_turn_reads_only_what_is_new_unless_the_weights_have_changed(chunks):
    model, first = with_tokenizer(num_layers=1), PROMPT * 2

    def starts(prompt):
        expected = model.generate(prompt, 120, strip_prompt=True)
        chunks.clear()
        pieces = list(stream(model, prompt, 120))
        assert "".join(pieces) == expected and len(pieces) > 5
        return [start for start, _ in chunks]

    assert starts(first)[0] == 0
    assert starts(first + "and more")[0] > 60
    assert 32 < starts(PROMPT + "that ends otherwise")[0] < 40
    weight = model.backbone.token_embedding.embeddings
    weight.assign(weight[::-1])
    assert starts(first)[0] == 0


def test_streams_may_be_interleaved_or_dropped(chunks):
    model, prompts = with_tokenizer(num_layers=1), [PROMPT * 2, PROMPT * 2 + "too"]
    expected = [model.generate(x, 120, strip_prompt=True) for x in prompts]
    for _ in stream(model, prompts[0], 120):
        break
    chunks.clear()
    pairs = itertools.zip_longest(*(stream(model, x, 120) for x in prompts[::-1]), fillvalue="")
    assert list(map("".join, zip(*pairs))) == expected[::-1]
    assert chunks[0][0] > 60 and chunks[1][0] == 0


@pytest.mark.parametrize("sampler", ["TopK", pytest.param("Beam", marks=pytest.mark.exhaustive)])
def test_a_file_streams_the_same_text_without_keras(tmp_path, monkeypatch, capsys, sampler):
    monkeypatch.setattr("keras_gpubackend.src.generation.exporting.FIRST_CAPACITY", 32)
    options = {"seed": 3} if sampler == "TopK" else {}
    model = with_tokenizer(getattr(hub().samplers, f"{sampler}Sampler")(2, **options), num_layers=1)
    keras_gpubackend.export(model, tmp_path / "model.kgpu")
    calls = [("ah", 20), (PROMPT, None), (PROMPT + "again", 90)]
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(calls))
    done = rig.python(ROOT / "tests/exported/bare.py", tmp_path, GPUBACKEND_DEVICE="cpu")
    assert done.returncode == 0, done.stderr
    expected = [model.generate(*call, strip_prompt=True) for call in calls]
    assert list(map("".join, pickle.loads((tmp_path / "model.out").read_bytes()))) == expected
    loaded = keras_gpubackend.load(tmp_path / "model.kgpu")
    with pytest.raises(ValueError, match="up to 128, not 129"):
        stream(loaded, PROMPT, 129)
    with pytest.raises(TypeError, match=r"Use keras_gpubackend\.stream"):
        loaded(PROMPT)
    loaded.build()
    with mock.patch.object(loaded, "_prepare", side_effect=AssertionError):
        assert "".join(stream(loaded, *calls[0])) == expected[0]
    assert cli.main(["plan", str(tmp_path / "model.kgpu")]) == 0
    assert re.search(
        r"room for 128 tokens.*prefill of 32 tokens, cache of 128\n", capsys.readouterr().out, re.S
    )


def test_bad_arguments_are_refused_at_the_call(tmp_path):
    model = tiny()
    with pytest.raises(TypeError, match="with its preprocessor"):
        stream(model, PROMPT)
    with pytest.raises(ValueError, match="Attach its preprocessor"):
        keras_gpubackend.export(model, tmp_path / "model.kgpu")
    with pytest.raises(TypeError, match="one prompt"):
        stream(model, [PROMPT])
    with pytest.raises(ValueError, match="positive"):
        stream(model, PROMPT, 0)
