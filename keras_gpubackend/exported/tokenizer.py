"""The tokenizer of an exported language model, which runs on its own library."""

import importlib
from collections.abc import Sequence


class Tokenizer:
    """`data` is a tokenizer's JSON for the library "tokenizers", or a model's bytes for "sentencepiece".

    `start` goes before every prompt, and the `special` tokens are left out of a reply.
    """

    def __init__(self, library: str, data: bytes, start: Sequence[int], special: Sequence[int]) -> None:
        if library not in ("tokenizers", "sentencepiece"):
            raise ValueError(f"its tokenizer is for the unknown library {library!r}")
        try:
            module = importlib.import_module(library)
        except ImportError as error:
            raise ImportError(f"This model's tokenizer needs a library: pip install {library}") from error
        if library == "tokenizers":
            inner = module.Tokenizer.from_buffer(data)
            self._encode = lambda text: inner.encode(text).ids
            self._decode = lambda tokens: inner.decode(tokens, skip_special_tokens=False)
        else:
            inner = module.SentencePieceProcessor(model_proto=data)
            self._encode, self._decode = inner.Encode, inner.Decode
        self._start, self._special = list(start), set(special)

    def encode(self, text: str) -> list[int]:
        return self._start + self._encode(text)

    def decode(self, tokens: list[int]) -> str:
        return self._decode([token for token in tokens if token not in self._special])
