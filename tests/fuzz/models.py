"""Random Keras models, which predict and take a training step."""

import math
from functools import cached_property

from tests.fuzz import large, prelude
from tests.fuzz.functions import NARROW
from tests.support import random_graphs

ANY_RANK = [
    "layers.Dense({units}, {activation}, use_bias={True|True|False})({x})",
    "layers.{Batch|Layer|RMS}Normalization(epsilon=1e-3)({x})",
    "layers.{GroupNormalization({1|-1})|Softmax()|PReLU()|Dropout(0.3, seed=1)}({x})",
    "layers.{Add|Multiply|Maximum|Average}()([{x}, {{same}|layers.Dense({x}.shape[-1])({x})}])",
    "layers.Concatenate()([{x}, {beside}{|, layers.Dense({units})({x})}])",
    "twice(layers.Dense({x}.shape[-1], {activation}), {x})",
]
SPATIAL = [
    "layers.Conv{d}({units}, {1|2|3|3}, {1|1|2}, {padding}, activation={activation})({x})",
    "layers.Conv{d}({units}, 3, padding='same', dilation_rate={1|2}, activation={activation})({x})",
    "layers.Conv{d}({x}.shape[-1] * 2, {2|3}, padding={padding}, groups={2|{x}.shape[-1]})({x})",
    "layers.Conv{d}Transpose({units}, {2|3}, {1|2}, {padding})({x})",
    "layers.DepthwiseConv{d}(3, {1|2}, {padding}, depth_multiplier={1|2})({x})",
    "layers.SeparableConv{d}({units}, 3, {1|2}, {padding})({x})",
    "layers.{Max|Average}Pooling{d}({2|3}, {1|2}, {padding})({x})",
    "layers.{UpSampling{d}(2)|ZeroPadding{d}(1)|Cropping{d}(1)}({x})",
    "layers.{Global{Max|Average}Pooling{d}|Flatten}()({x})",
    "twice(layers.Conv{d}({x}.shape[-1], 3, padding='same', activation={activation}), {x})",
]
RECURRENT = "layers.{LSTM|GRU|SimpleRNN}({units}, return_sequences={True|True|False}"
SEQUENCES = [
    RECURRENT + ", go_backwards={False|False|True})({x})",
    "layers.Bidirectional(" + RECURRENT + "), '{concat|concat|sum|mul}')({x})",
    "layers.MultiHeadAttention({1|2|3}, {units})({x}, {other}, use_causal_mask={False|True})",
    "layers.{Attention|AdditiveAttention}()([{x}, {same}])",
    "layers.GroupQueryAttention({2|4}, {2|4}, {1|2})({x}, {x})",
]
DOWN = "layers.{MaxPooling2D()|Conv2D({units}, 3, 2, 'same')}"
UP = "layers.{UpSampling2D(interpolation='{nearest|bilinear}')|Conv2DTranspose({units}, 3, 2, 'same')}"
IMAGES = [
    UP + "({x})",
    "layers.Concatenate()([" + UP + "(" + DOWN + "({x})), {x}{|, {beside}}])",  # A level of a U-Net.
    "layers.Conv2D({32|36}, 3, padding='same')(layers.Dense({32|33})({x}))",  # Wide enough for Winograd.
    "layers.ConvLSTM1D({1|2|3|4}, {2|3}, padding={padding}, return_sequences={False|True})({x})",
]
VIDEOS = [
    "layers.ConvLSTM2D({1|2|3|4}, {2|3}, padding={padding}, return_sequences={False|True})({x})",
    "layers.TimeDistributed(layers.Conv2D({units}, 3, padding='same'))({x})",
]
BY_RANK = {2: [], 3: SPATIAL + 3 * SEQUENCES, 4: SPATIAL + 2 * IMAGES, 5: SPATIAL + 4 * VIDEOS}
OPTIMIZERS = ("SGD(0.5)", "SGD(0.5)", "SGD(0.5, momentum=0.9)", "SGD(0.5, global_clipnorm=0.5)", "Adam(0.1)")


class Fields(random_graphs.Fields):
    @property
    def units(self):
        return self.rng.choice((*NARROW, *NARROW, 6, 7, 8, 9, 16, 17))

    @property
    def d(self):
        return f"{self.rank - 2}D"

    @property
    def padding(self):
        return self.fill("'{same|same|valid}'")

    @property
    def activation(self):
        return self.fill("{None|'relu'|'tanh'|'gelu'|'sigmoid'}")

    @cached_property
    def beside(self):
        return self.partner(lambda y, x: y.shape[:-1] == x.shape[:-1])


class Scope(random_graphs.Scope):
    """Its tensors are symbolic."""

    fields = Fields

    def subject(self):
        return self.names[-1]

    def suits(self, y):
        return 0 < math.prod(3 if n is None else n for n in y.shape) <= 4 * self.largest

    def attempt(self, source, *results):
        try:
            return super().attempt(source, *results)
        except AttributeError:  # Not every layer comes in every number of dimensions.
            return False


class LargeFields(Fields):
    @property
    def units(self):
        return large.extent(self.rng, 2, 300)


class LargeScope(Scope):
    fields, largest = LargeFields, large.LARGEST // 16


def program(rng, most_calls, is_large):
    rank = rng.choice((2, 3, 3, 3, 3, 4, 4, 4, 5))
    batch, length = rng.choice((*NARROW, 8, 16)), rng.choice((2, 3, 4, 5, 7, 8))
    rest = [*rng.choices((2, 3, 4, 6, 7, 8), k=max(rank - 3, 0)), rng.choice((*NARROW, 8, 17))]
    if is_large:
        batch, *rest = large.shape(rng, rank, large.MOST // 8)
        length = rest.pop(0) if rank > 2 else length
    elif rng.random() < 0.25:
        batch = rest[-1] = length
    is_open = rank == 3 and rng.random() < 0.5
    source = rng.choice(["Embedding", "Masking", None]) if rank == 3 else None
    rest = [] if source == "Embedding" else rest
    shape = (*[None if is_open else length] * (rank > 2), *rest)
    sizes = [(batch, length), (rng.randint(2, 6), rng.randint(3, 6) if is_open else length)]

    scope = (LargeScope if is_large else Scope)(rng, [prelude.names()], [])
    dtype = "int32" if source == "Embedding" else "float32"
    scope.attempt(f"x = keras.Input({shape}, {rng.choice([None, None, None, batch])}, {dtype!r})", "x")
    if scope["x"].shape[0]:
        sizes[1] = batch, sizes[1][1]
    if source == "Embedding":
        scope.step("layers.Embedding(10, {units}, mask_zero={True|True|False})({x})")
        del scope.names[:1]
    elif source:
        scope.step("layers.Masking()({x})")
    if not scope.names:  # The input, or its embedding, is too large.
        return program(rng, most_calls, is_large)
    trains = rng.random() < 0.45
    for _ in range(rng.randint(1, 2 if trains else 4)):
        scope.grow(ANY_RANK + BY_RANK[len(scope[scope.names[-1]].shape)], 1)

    policy = rng.choice(["mixed_float16", "mixed_bfloat16", "float64", *["float32"] * 8])
    extents = ", ".join(["B", *"T" * (rank > 2), *map(str, rest)])
    lines = ["\n    ".join(["def build():", *scope.lines, f"return keras.Model(x, {scope.names[-1]})"])]
    optimizer = f"keras.optimizers.{rng.choice(OPTIMIZERS)}"
    lines += [f"model = compiled(build, {policy!r}, lambda: {optimizer})"]
    lines += [f"for call, (B, T) in enumerate({sizes[: rng.choice((1, 1, 2))][:most_calls]}):"]
    lines += [f"    x = {'padded' if source else 'data'}(({extents}), {dtype!r}, seed=call)"]
    lines += ["    report([y := model.predict_on_batch(x)])"]
    if trains:
        lines += ["    report([model.train_on_batch(x, data(y.shape, 'float32', seed=9)), *model.weights])"]
    return "\n".join(lines)
