"""`keras.ops.nn`, and the samplers whose bits are JAX's."""

from math import inf

import keras
import numpy as np
from keras import ops

from .table import FLOAT16, bools, case, fixed, given, ints, normal, op, positive, uniform

FIRST = {"data_format": "channels_first"}
X, CUBE, WIDE = normal(3, 5), normal(3, 5, 7), uniform(-8, 8, 5, 7)
KINKS = given([-6, -3, -1, -0.5, 0, 0.5, 1, 3, 6])
LINE, IMAGE, VOLUME = normal(2, 11, 3), normal(2, 7, 9, 3), normal(2, 5, 4, 7, 3)
TIED_IMAGE = IMAGE.then(np.round)
PROBABILITIES = uniform(0.05, 0.95, 3, 5)


def each(names, *arguments, **keywords):
    return [op(name, *arguments, **keywords) for name in names.split()]


def second_order(name, function, *inputs):
    """The gradient as the value, so that its own gradient is checked."""
    return case(f"{name} twice", ops.grad(lambda *tensors: ops.sin(function(*tensors) + 1)), *inputs)


def at_once(name, names, x, **options):
    return case(name, lambda x: [getattr(ops, function)(x) for function in names.split()], x, **options)


SMOOTH = "sigmoid tanh_shrink softplus softsign silu swish squareplus log_sigmoid gelu"
PIECEWISE = (
    "relu relu6 leaky_relu hard_sigmoid hard_silu hard_swish hard_tanh elu selu celu sparse_plus "
    "sparse_sigmoid soft_shrink hard_shrink"
)
ACTIVATIONS = [
    *each(f"{SMOOTH} {PIECEWISE}", WIDE),
    at_once("relu and others at their kinks", f"{SMOOTH} {PIECEWISE}", KINKS),
    at_once(
        "relu and others in float16",
        "relu sigmoid silu gelu elu softmax",
        X.astype("float16"),
        tolerance=FLOAT16,
    ),
    op("relu of integers", ints(-5, 5, 7)),
    op("gelu exact", WIDE, approximate=False),
    op("leaky_relu flat", WIDE, negative_slope=0.0),
    op("leaky_relu mirrored", WIDE, negative_slope=-0.5),
    op("leaky_relu learned", X, negative_slope=normal(5)),
    op("elu scaled", WIDE, alpha=0.3),
    op("elu mirrored", WIDE, alpha=-0.3),
    op("celu scaled", WIDE, alpha=2.5),
    op("threshold", WIDE, 0.7, -2.0),
    op("glu", normal(3, 6, 5), axis=1),
    *(
        second_order(name, getattr(ops, name), X)
        for name in ("relu", "gelu", "silu", "softplus", "selu", "softsign")
    ),
]

PROBABILITY = [
    *each("softmax log_softmax sparsemax", CUBE),
    *each("softmax log_softmax sparsemax", CUBE, axis=1),
    *each("softmax log_softmax", CUBE, axis=(0, 2)),
    *each("softmax log_softmax", CUBE, axis=None),
    op("softmax masked", given([[0, -inf, 1], [1e4, 1e4 - 1, -1e4]])),
    *(second_order(name, getattr(ops, name), X) for name in ("softmax", "log_softmax")),
    op("one_hot", ints(-1, 7, 3, 5), 5),
    op("one_hot in the middle", ints(0, 5, 3, 7), 5, axis=1, dtype="int8"),
    op("one_hot of bytes", ints(0, 256, 7).astype("uint8"), 255),
    op("multi_hot", ints(-1, 7, 3, 4), 7),
    op("categorical_crossentropy", PROBABILITIES, PROBABILITIES),
    op("categorical_crossentropy of logits", positive(3, 5, 7), CUBE, from_logits=True, axis=1),
    op("sparse_categorical_crossentropy", ints(0, 5, 3), PROBABILITIES),
    op("sparse_categorical_crossentropy certain", given([0, 1], "int32"), given([[1, 0], [1, 0]])),
    op("sparse_categorical_crossentropy of logits", ints(0, 7, 3, 5, 1), CUBE, from_logits=True),
    op("binary_crossentropy", PROBABILITIES, PROBABILITIES),
    op("binary_crossentropy of logits", bools(5, 7), WIDE, from_logits=True),
    op("binary_crossentropy at zero", given([0, 1, 0.3]), given([0, 0, 0]), from_logits=True),
    op("psnr", CUBE, CUBE, 2.0),
]


def train_normalization(x, scale, offset):
    return ops.batch_normalization(x, *ops.moments(x, (0, 1)), -1, offset, scale)


def bent(function):
    """The plain gradient of a normalised tensor is nearly zero, which would test only rounding."""
    return lambda *tensors: ops.sin(2 * function(*tensors))


NORMALIZATION = [
    op("moments", CUBE, (0, 2)),
    op("moments kept", CUBE, [-1], keepdims=True),
    op("moments in float16", uniform(100, 300, 5, 7).astype("float16"), [0]),
    op("batch_normalization", CUBE, normal(7), positive(7), -1, normal(7), normal(7)),
    op("batch_normalization bare", CUBE, normal(5), positive(5), 1),
    case("batch_normalization in training", bent(train_normalization), CUBE, normal(7), normal(7)),
    second_order("batch_normalization", train_normalization, CUBE, normal(7), normal(7)),
    op("layer_normalization", CUBE, normal(7), normal(7)),
    op("layer_normalization of two axes", CUBE, normal(3, 7), normal(3, 7), axis=[0, 2]),
    case("layer_normalization bare", bent(ops.layer_normalization), CUBE),
    second_order("layer_normalization", ops.layer_normalization, CUBE, normal(7), normal(7)),
    op("rms_normalization", CUBE, normal(7)),
    op("rms_normalization of two axes", CUBE, normal(5, 7), axis=[1, 2]),
    second_order("rms_normalization", ops.rms_normalization, CUBE, normal(7)),
    op("normalize", CUBE),
    op("normalize in L1", CUBE, order=1),
]

CONVOLUTION = [
    op("conv 1-D", LINE, normal(3, 3, 5)),
    op("conv 1-D strided", LINE, normal(4, 3, 5), 3, "same"),
    op("conv 1-D dilated", normal(2, 3, 11), normal(2, 3, 5), 1, "same", dilation_rate=3, **FIRST),
    op("conv", IMAGE, normal(3, 2, 3, 5)),
    op("conv pointwise", IMAGE, normal(1, 1, 3, 17)),
    op("conv pointwise strided", IMAGE, normal(1, 1, 3, 5), 2, "same"),
    op("conv same", IMAGE, normal(3, 3, 3, 19), padding="same"),
    op("conv strided", IMAGE, normal(3, 4, 3, 5), (2, 3), "same"),
    op("conv dilated", IMAGE, normal(3, 2, 3, 5), dilation_rate=(2, 3)),
    op("conv larger than the image", normal(2, 2, 3, 3), normal(5, 5, 3, 2), padding="same"),
    op("conv grouped", normal(2, 5, 7, 6), normal(3, 3, 2, 9), 2, "same"),
    op("conv channels first", normal(2, 3, 7, 9), normal(3, 3, 3, 5), 2, **FIRST),
    op("conv in bfloat16", IMAGE.astype("bfloat16"), normal(3, 3, 3, 5).astype("bfloat16")),
    op("conv 3-D", VOLUME, normal(2, 3, 3, 3, 5), (1, 2, 3), "same"),
    op("conv 3-D channels first", normal(2, 4, 5, 3, 7), normal(2, 2, 3, 2, 6), **FIRST),
    second_order("conv", lambda x, kernel: ops.conv(x, kernel / 4, 2, "same"), IMAGE, normal(3, 3, 3, 2)),
    op("depthwise_conv 1-D", LINE, normal(3, 3, 2), 2),
    op("depthwise_conv", normal(2, 7, 9, 19), normal(3, 3, 19, 1), padding="same"),
    op("depthwise_conv strided", IMAGE, normal(3, 3, 3, 2), 2, "same"),
    op("depthwise_conv dilated", normal(2, 3, 7, 9), normal(3, 2, 3, 3), dilation_rate=2, **FIRST),
    op("separable_conv 1-D", LINE, normal(3, 3, 2), normal(1, 6, 5), dilation_rate=2),
    op("separable_conv", normal(2, 3, 7, 9), normal(3, 3, 3, 2), normal(1, 1, 6, 5), 2, "same", **FIRST),
    op("conv_transpose 1-D", LINE, normal(3, 5, 3), 2),
    op("conv_transpose 1-D with gaps", LINE, normal(2, 5, 3), 5, "same"),
    op("conv_transpose", IMAGE, normal(3, 4, 5, 3), 2, "same"),
    op("conv_transpose with gaps", IMAGE, normal(1, 2, 5, 3), 3),
    op("conv_transpose padded", IMAGE, normal(3, 2, 5, 3), (2, 3), "valid", (1, 2)),
    op("conv_transpose padded same", IMAGE, normal(3, 2, 5, 3), (2, 3), "same", (0, 2)),
    op("conv_transpose dilated", normal(2, 3, 5, 7), normal(3, 2, 5, 3), 1, "same", dilation_rate=2, **FIRST),
    op("conv_transpose 3-D", VOLUME, normal(2, 3, 1, 2, 3), (2, 1, 2), "same"),
]

POOLING = [
    *(
        op(f"{name} {variant}", *arguments, **keywords)
        for name in ("max_pool", "average_pool")
        for variant, arguments, keywords in [
            ("1-D", (LINE, 4, 3, "same"), {}),
            ("tiled", (IMAGE, 2, 2), {}),
            ("overlapping", (IMAGE, 3, 2, "same"), {}),
            ("dense", (IMAGE, (2, 3), 1, "same"), {}),
            ("with gaps", (IMAGE, (1, 2), 3), {}),
            ("of ties", (TIED_IMAGE, 3, 2), {}),
            ("channels first", (normal(2, 3, 7, 9), (3, 2), (2, 1), "same"), FIRST),
            ("of a large window", (normal(1, 19, 17, 2), 17, 1), {}),
            ("3-D", (VOLUME, (2, 3, 2), (2, 1, 3), "same"), {}),
        ]
    ),
    second_order("max_pool", lambda x: ops.max_pool(x, 3, 2, "same"), IMAGE),
    *(
        op(f"{name} {variant}", x, size, **keywords)
        for name in ("adaptive_max_pool", "adaptive_average_pool")
        for variant, x, size, keywords in [
            ("1-D", LINE, 4, {}),
            ("of ties", TIED_IMAGE, (3, 3), {}),
            ("channels first", normal(2, 3, 7, 9), (5, 2), FIRST),
            ("3-D", VOLUME, (3, 2, 4), {}),
        ]
    ),
    op("unfold", normal(2, 3, 7, 9), (3, 2), dilation=(1, 2), padding=(1, 0), stride=2),
    op("fold", normal(2, 18, 16), (7, 9), (3, 2), dilation=(1, 2), padding=(1, 0), stride=2),
    op("depth_to_space", normal(2, 3, 5, 12), 2),
    op("depth_to_space channels first", normal(2, 18, 3, 5), 3, **FIRST),
    op("space_to_depth", normal(2, 6, 9, 5), 3),
    op("space_to_depth channels first", normal(2, 3, 4, 6), 2, **FIRST),
]

QUERY, KEY, SHARED_KEY = normal(2, 5, 6, 7), normal(2, 9, 6, 7), normal(2, 9, 2, 7)
ATTENTION = [
    op("dot_product_attention", QUERY, KEY, KEY),
    op("dot_product_attention causal", QUERY, KEY, KEY, is_causal=True, scale=0.2),
    op("dot_product_attention biased", QUERY, KEY, KEY, bias=normal(1, 6, 5, 9), mask=bools(2, 1, 5, 9)),
    op(
        "dot_product_attention grouped",
        QUERY,
        SHARED_KEY,
        SHARED_KEY,
        bias=normal(2, 6, 5, 9),
        is_causal=True,
    ),
    op(
        "dot_product_attention to nothing",
        QUERY,
        KEY,
        KEY,
        mask=bools(2, 6, 5, 1).then(lambda m: m.repeat(9, 3)),
    ),
]

FRAMES, FRAME_COUNTS = normal(4, 9, 5), given([9, 7, 3, 8], "int32")
LABELS = given([[1, 1, 2, 4], [3, 2, 3, 0], [0, 0, 0, 0], [2, 2, 2, 1]], "int32")
CTC = [
    op("ctc_loss", LABELS, FRAMES, given([4, 3, 0, 4], "int32"), FRAME_COUNTS),
    op("ctc_loss with a last blank", ints(0, 4, 4, 3), FRAMES, given([3, 2, 1, 3], "int32"), FRAME_COUNTS, 4),
    op("ctc_decode", FRAMES, FRAME_COUNTS),
    op("ctc_decode unmerged", FRAMES, FRAME_COUNTS, merge_repeated=False, mask_index=4),
    op("ctc_decode by beams", fixed(FRAMES), FRAME_COUNTS, "beam_search", beam_width=7, top_paths=3),
    op("ctc_decode by few beams", fixed(FRAMES), FRAME_COUNTS, "beam_search", 2, 2, mask_index=2),
]

SAMPLERS = [
    case("random.uniform", lambda low: keras.random.uniform((3, 5), low, 4.0, seed=1), normal(5)),
    case("random.uniform in float16", lambda: keras.random.uniform((99,), dtype="float16", seed=2)),
    case("random.uniform in bfloat16", lambda: keras.random.uniform((99,), dtype="bfloat16", seed=2)),
    case(
        "random.normal",
        lambda *moments: keras.random.normal((333, 5), *moments, seed=3),
        normal(5),
        positive(),
    ),
    case("random.truncated_normal", lambda: keras.random.truncated_normal((7, 11), 1.0, 0.5, seed=4)),
    case("random.dropout", lambda x: keras.random.dropout(x, 0.3, seed=5), CUBE),
    case("random.dropout of lines", lambda x: keras.random.dropout(x, 0.6, (None, 1, 7), seed=6), CUBE),
    case("random.randint", lambda: keras.random.randint((5, 9), -3, 1000, seed=4)),
    case("random.randint of 65,536 values", lambda: keras.random.randint((99,), 0, 2**16, seed=4)),
    case("random.randint in uint8", lambda: keras.random.randint((99,), 0, 256, "uint8", seed=4)),
    case("random.shuffle", lambda x: keras.random.shuffle(x, 1, seed=5), normal(3, 7)),
    case("random.shuffle in two rounds", lambda x: keras.random.shuffle(x, seed=5), normal(1700)),
    case("random.categorical", lambda logits: keras.random.categorical(logits, 11, seed=7), X),
]

CASES = [*ACTIVATIONS, *PROBABILITY, *NORMALIZATION, *CONVOLUTION, *POOLING, *ATTENTION, *CTC, *SAMPLERS]
