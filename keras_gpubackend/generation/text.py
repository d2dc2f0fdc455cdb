"""Turns tokens into pieces of text as they arrive."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

import numpy as np

from keras_gpubackend.generation.loop import Generation, Prefix, Stages

CONTEXT = 8  # A token's text may depend on those before it, so this many pieces are decoded with it.
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # What a tokenizer gives for the first bytes of a character.

Decode = Callable[[list[int]], str]


def stream(
    stages: Stages, token_ids: np.ndarray, mask: np.ndarray, prefixes: dict[str, Prefix], decode: Decode
) -> Iterator[str]:
    with closing(_reply(stages, token_ids, mask, prefixes)) as tokens:
        yield from pieces(tokens, decode)


def _reply(
    stages: Stages, token_ids: np.ndarray, mask: np.ndarray, prefixes: dict[str, Prefix]
) -> Generator[int, None, None]:
    """Yield the tokens that follow one prompt, as soon as each is final."""
    generation = Generation(stages, token_ids, mask, prefixes)
    with closing(generation.tokens()) as tokens:
        yield from (token for token in tokens if stages.is_incremental)
    if not stages.is_incremental:
        all_ids, all_mask = generation.result()
        yield from all_ids[all_mask.astype(bool) & ~mask.astype(bool)].tolist()


def pieces(tokens: Iterable[int], decode: Decode) -> Iterator[str]:
    """Yield nonempty strings whose concatenation is `decode(tokens)`. None ends inside a character."""
    spoken: deque[list[int]] = deque(maxlen=CONTEXT)  # The tokens of each recent piece.
    waiting: list[int] = []

    def text() -> str:
        context = [token for piece in spoken for token in piece]
        return decode(context + waiting)[len(decode(context)) if context else 0 :]

    for token in tokens:
        waiting.append(token)
        if (piece := text()) and not piece.endswith(REPLACEMENT):
            spoken.append(waiting)
            waiting = []
            yield piece
    if waiting and (piece := text()):
        yield piece
