"""What a file needs of a language model: every stage up to its length, and its tokenizer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gpubackend.exported.tokenizer import Tokenizer
from keras_gpubackend.generation.loop import FIRST_CAPACITY, Stage
from keras_gpubackend.ir import Type
from keras_gpubackend.src.convert import convert_to_numpy
from keras_gpubackend.src.generation.generator import NAMES, Generator, decoder_of, stop_ids_of
from keras_gpubackend.src.generation.stages import ModelStages

# The file's tokenizer must treat this text, with the special tokens after it, as the preprocessor does.
SAMPLE = " It's 12345 \N{EURO SIGN},\tna\N{LATIN SMALL LETTER I WITH DIAERESIS}ve  \N{SNOWMAN}!\n\nEnd "


def describe(model: Any) -> tuple[ModelStages, dict[str, Any]]:
    """Return the stages, and the header's description of them, in which the tokenizer is still bytes."""
    if model.preprocessor is None:
        raise ValueError("A language model is exported with its tokenizer. Attach its preprocessor first.")
    preprocessor, max_length = model.preprocessor, model.preprocessor.sequence_length
    inputs = preprocessor.generate_preprocess(["a"], sequence_length=max_length)
    mask = convert_to_numpy(inputs["padding_mask"])
    is_text = {name for name, x in inputs.items() if x is not None} == {*NAMES}
    mask_type = Type(mask.shape, "bool" if mask.dtype == bool else "int32")
    stages = is_text and Generator(model).stages(mask_type, stop_ids_of(preprocessor.tokenizer), 1)
    if not stages:
        raise ValueError(
            f"The generator of a {type(model).__name__} cannot be exported. That needs one of KerasHub's own "
            "text-only models, a sampler that reads no tensor's value in Python, and a "
            f"preprocessor.sequence_length, now {max_length}, that the model's positions cover."
        )
    last = next(n for n in stages.capacities if n >= max_length)
    least = min(FIRST_CAPACITY, last) if stages.has_loop else last
    stages.capacities = [n for n in stages.capacities if least <= n <= last]
    facts = ("stop_ids", "parts", "length", "has_loop", "is_incremental", "reads_in_chunks")
    return stages, {name: getattr(stages, name) for name in facts} | {
        "max_length": max_length,
        "mask_dtype": mask_type.dtype,
        "pad_id": int(getattr(preprocessor.tokenizer, "pad_token_id", 0) or 0),
        "cache_bytes": [(n, stages.cache_bytes(n)) for n in stages.capacities],
        "stages": list(_all_stages(stages)),
        "tokenizer": _tokenizer(preprocessor),
    }


def _all_stages(stages: ModelStages) -> Iterator[Stage]:
    for capacity in stages.capacities:
        yield from (Stage("prefill", capacity, chunk) for chunk in stages.chunks(capacity))
        names = ["begin", "decode"] * stages.has_loop + ["end"] * (not stages.is_incremental)
        names += ["widen", "resume"] * (capacity > stages.capacities[0])
        yield from (Stage(name, capacity) for name in names)


def _tokenizer(preprocessor: Any) -> dict[str, Any]:
    theirs = preprocessor.tokenizer
    if hasattr(theirs, "_maybe_initialized_tokenizers"):
        theirs._maybe_initialized_tokenizers()
        fields = {"library": "tokenizers", "data": theirs._tokenizer.to_str().encode()}
    elif isinstance(getattr(theirs, "proto", None), bytes):
        fields = {"library": "sentencepiece", "data": theirs.proto}
    else:
        raise ValueError(
            f"A file holds a byte-pair or a SentencePiece tokenizer, and no {type(theirs).__name__}."
        )
    sample, special = SAMPLE + "".join(theirs.special_tokens), list(map(int, theirs.special_token_ids))
    ours = Tokenizer(**fields, start=[], special=special)
    tokens = ours.encode(sample)
    inputs = preprocessor.generate_preprocess([sample], sequence_length=2 * len(tokens) + 8)
    token_ids, mask = (convert_to_numpy(inputs[name]) for name in NAMES)
    expected = token_ids[mask.astype(np.bool_)].tolist()
    if expected[-len(tokens) :] != tokens or decoder_of(preprocessor)(tokens) != ours.decode(tokens):
        raise ValueError(
            f"This {type(preprocessor).__name__} treats text differently from {fields['library']} alone, "
            "so a file would give other results. Export a model with an unchanged tokenizer."
        )
    return fields | {"start": expected[: -len(tokens)], "special": special}
