"""`backend.random`: samplers that are pure functions of a seed and an element's position.

The bits are those of JAX's Threefry generator, so a seed gives JAX's `uniform`, `dropout`, `categorical`
and `shuffle`, its `randint` of up to 65,536 values, and in float32 its `normal` and `truncated_normal`. The
other samplers agree with JAX's in distribution.
"""

# ruff: noqa: F401
from keras.src.random.seed_generator import SeedGenerator, draw_seed, make_default_seed

from keras_gpubackend.src.random.direct import (
    categorical,
    dropout,
    normal,
    randint,
    shuffle,
    truncated_normal,
    uniform,
)
from keras_gpubackend.src.random.rejection import beta, binomial, gamma
from keras_gpubackend.src.random.stream import seed_dtype
