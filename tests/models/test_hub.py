"""KerasHub's pretrained models give what they give on JAX. These tests download 1.1 GB from Hugging Face."""

import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_gpubackend
from tests.support.jax_process import on_jax
from tests.support.language_models import hub

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("with_hub")]

GPT2 = "hf://openai-community/gpt2"
SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPT = "The history of the telescope begins"  # Six tokens.
REVIEWS = ["A wonderful, moving film.", "Dull from start to end.", "I loved it.", "What a waste of time."]
LIKED = np.int32([1, 0, 1, 0])


def greedy_gpt2():
    model = hub().models.CausalLM.from_preset(GPT2)
    model.compile(sampler="greedy")
    return model


def thirty_tokens(model=None, prompt=PROMPT, length=36):
    model = model or greedy_gpt2()
    inputs = model.preprocessor.generate_preprocess([prompt], sequence_length=length)
    outputs = model.make_generate_function()(inputs, stop_token_ids=None)
    return keras.ops.convert_to_numpy(outputs["token_ids"])[0, 6:].tolist()


def test_greedy_gpt2_gives_the_tokens_of_jax_and_builds_its_kernels_once(device):
    model, expected = greedy_gpt2(), on_jax(thirty_tokens)
    assert len(expected) == 30
    assert thirty_tokens(model) == expected
    built = keras_gpubackend.stats()["kernels_compiled"]
    assert thirty_tokens(model, "Cats are") != expected
    assert thirty_tokens(model, length=41)[:30] == expected
    assert keras_gpubackend.stats()["kernels_compiled"] == built


def quantised_logits(format):
    """Return the logits of a prompt, and those of its last token when that is decoded with a cache."""
    model = greedy_gpt2()
    tokens = model.preprocessor.generate_preprocess([PROMPT], sequence_length=6)["token_ids"]
    if format:
        model.quantize(format)
    logits, _, cache = model.call_with_cache(tokens, keras.ops.zeros((1, 12, 2, 6, 12, 64)), 0)
    last = model.call_with_cache(tokens[:, 5:], cache, 5)[0]
    logits = np.concatenate([keras.ops.convert_to_numpy(x) for x in (logits, last)], 1)
    return logits - logits.mean(2, keepdims=True)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantised_gpt2_is_nearer_to_jaxs_than_that_is_to_float32(device, format):
    ours, theirs, exact = quantised_logits(format), *(on_jax(quantised_logits, x) for x in (format, None))
    error, rounding = (np.linalg.norm(x - theirs) / np.linalg.norm(theirs) for x in (ours, exact))
    print(f"{format}: {error:.1e} from JAX, which the format moves by {rounding:.1e}")
    # int8 also rounds the activations, where a last bit may decide.
    assert error < (rounding if format == "int8" else 1e-3)


def lora_losses():
    model = greedy_gpt2()
    model.preprocessor.sequence_length = 8
    without_dropout(model)
    model.backbone.enable_lora(rank=4)
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(rng.standard_normal(weight.shape) / 50)
    model.compile(optimizer=keras.optimizers.Adam(1e-3))
    losses = model.fit([PROMPT], epochs=3, verbose=0).history["loss"]
    assert sum(np.prod(x.shape) for x in model.optimizer.variables) < model.count_params() / 50
    return losses


def test_three_lora_steps_give_the_losses_of_jax(device):
    losses = lora_losses()
    np.testing.assert_allclose(losses, on_jax(lora_losses), rtol=1e-3)
    assert losses[2] < losses[0]


def without_dropout(model):
    """The backends draw different masks."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0
        elif isinstance(layer, keras.layers.MultiHeadAttention):
            layer._dropout = 0


def classify_and_fine_tune():
    """Return the logits, then the losses and logits from training towards the opposite labels."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    model = hub().models.TextClassifier.from_preset(DISTILBERT, num_classes=2, dropout=0)
    model.preprocessor.sequence_length = 12
    without_dropout(model)
    # KerasHub converts the backbone alone.
    with safe_open(hf_hub_download(DISTILBERT.removeprefix("hf://"), "model.safetensors"), "np") as file:
        for layer, name in [(model.pooled_dense, "pre_classifier"), (model.output_dense, "classifier")]:
            layer.set_weights([file.get_tensor(f"{name}.weight").T, file.get_tensor(f"{name}.bias")])
    model.compile(keras.optimizers.SGD(2e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before = model.predict(REVIEWS, batch_size=4, verbose=0)
    losses = model.fit(REVIEWS, 1 - LIKED, batch_size=4, epochs=3, shuffle=False, verbose=0).history["loss"]
    return before, losses, model.predict(REVIEWS, batch_size=4, verbose=0)


def test_distilbert_classifies_and_fine_tunes_as_on_jax(device):
    before, losses, _ = results = classify_and_fine_tune()
    np.testing.assert_array_equal(before.argmax(1), LIKED)
    assert losses[-1] < 0.9 * losses[0]
    for ours, theirs in zip(results, on_jax(classify_and_fine_tune), strict=True):
        error = np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)
        print(f"{error:.1e}", ours)
        assert error < 1e-3


def test_the_example_continues_each_prompt(device, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "gpt2.py")
    monkeypatch.setattr(sys, "argv", [script, "--length=36", "--sampler=greedy", PROMPT])
    runpy.run_path(script, run_name="__main__")
    assert f"{PROMPT} with the discovery of the first telescope" in capsys.readouterr().out


CHAT = "user\nName three rivers, with an emoji for each.<|im_end|>\n<|im_start|>assistant\n"


def greedy(preset, format=None):
    model = hub().models.CausalLM.from_preset(preset)
    if format:
        model.quantize(format, verbose=False)
    model.compile(sampler="greedy")
    model.preprocessor.sequence_length = 512
    return model


def greedy_text(preset, prompt):
    return greedy(preset).generate(prompt, 70, strip_prompt=True)


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize(("preset", "prompt"), [(GPT2, PROMPT), (SMOLLM2, CHAT)], ids=["gpt2", "smollm2"])
def test_generate_stream_and_a_file_give_one_text_which_is_jaxs(
    kernel_device, tmp_path, preset, prompt, format
):
    model = greedy(preset, format)
    text = model.generate(prompt, 70, strip_prompt=True)
    assert len(text) > 50
    keras_gpubackend.export(model, tmp_path / "model.kgpu")
    for source in (model, keras_gpubackend.load(tmp_path / "model.kgpu")):
        assert "".join(keras_gpubackend.stream(source, prompt, 70)) == text
    assert format or text == on_jax(greedy_text, preset, prompt)
