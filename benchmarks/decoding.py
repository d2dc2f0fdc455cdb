"""The weight products of a language model's step for one token, for `plan` and the static checks of kernels.

Each model has a tied embedding and one gated feed-forward block, at the sizes of TinyLlama.
"""

from functools import partial
from types import SimpleNamespace

import keras
from keras import layers

VOCABULARY, WIDTH, INNER = 32_000, 2048, 5632


def decoder(policy: str, tokens: int = 1) -> SimpleNamespace:
    """Several `tokens` stand for a batch. In generation its size is static, as this axis is."""
    embedding = layers.ReversibleEmbedding(VOCABULARY, WIDTH, dtype=policy)
    dense = partial(layers.Dense, use_bias=False, dtype=policy)
    token = keras.Input((tokens,), batch_size=1, dtype="int32")
    x = embedding(token)
    x = x + dense(WIDTH)(dense(INNER, "silu")(x) * dense(INNER)(x))
    return SimpleNamespace(model=keras.Model(token, embedding(x, reverse=True)), batch_size=1)


float16 = partial(decoder, "float16")
int8 = partial(decoder, "int8_from_float32")
int4 = partial(decoder, "int4/128_from_float32")
int4_batch = partial(int4, 16)
