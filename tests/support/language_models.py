"""Tiny KerasHub language models with random weights."""

import importlib
import inspect

import keras
import numpy as np

VOCABULARY = 300
SIZES = {
    "vocabulary_size": VOCABULARY,
    "num_layers": 2,
    "hidden_dim": 32,
    "intermediate_dim": 64,
    "head_dim": 8,
    "num_heads": 4,
    "num_query_heads": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 2,
    "top_k": 1,
    "moe_intermediate_dim": 16,
    "shared_expert_intermediate_dim": 16,
    "image_size": 8,
}


def hub():
    if keras.backend.backend() == "jax":  # KerasHub 0.32 looks for these where Keras 3.15 had them.
        from keras.src.backend.common import masking

        keras.src.backend.get_keras_mask = masking.get_keras_mask
        keras.src.backend.set_keras_mask = masking.set_keras_mask
    return importlib.import_module("keras_hub")


def tiny(family="Llama", sampler="greedy", preprocessor=None, **options):
    """Its weights are large enough that each token depends on the whole context."""
    backbone_class = getattr(hub().models, f"{family}Backbone")
    names = inspect.signature(backbone_class.__init__).parameters
    backbone = backbone_class(**{name: n for name, n in SIZES.items() if name in names} | options)
    rng = np.random.default_rng(0)
    for weight in backbone.weights:
        if len(weight.shape) > 1:
            weight.assign(rng.normal(0, 0.3, weight.shape))
    model = getattr(hub().models, f"{family}CausalLM")(backbone=backbone, preprocessor=preprocessor)
    model.compile(sampler=sampler)
    return model


def prompts(lengths, max_length):
    mask = np.arange(max_length) < np.array(lengths)[:, None]
    tokens = np.random.default_rng(1).integers(3, VOCABULARY, (len(lengths), 2048))[:, :max_length]
    return {"token_ids": np.int32(tokens * mask), "padding_mask": mask}


def with_tokenizer(sampler="greedy", **options):
    """Return a Llama 3 whose tokens are mostly single bytes, so that characters span several."""
    from tokenizers.pre_tokenizers import ByteLevel

    special = [
        "<|end_of_text|>",
        "<|begin_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
    ]
    pairs = [(a, b) for a in "abcdefg" for b in "hijklm"][: VOCABULARY - 256 - len(special)]
    words = [*special, *sorted(ByteLevel.alphabet()), *map("".join, pairs)]
    models = hub().models
    tokenizer = models.Llama3Tokenizer({word: n for n, word in enumerate(words)}, list(map(" ".join, pairs)))
    tokenizer.pad_token_id = 1  # The default is the token that ends a reply.
    return tiny("Llama3", sampler, models.Llama3CausalLMPreprocessor(tokenizer, 128), **options)
