"""An axis that is open in the file gives the model's result at every size, or else the export is refused."""

import itertools
import math

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_gpubackend.ir import Dim, open_sizes
from tests.onnx_export.support import Exported, exported_function
from tests.support.graphs import random

FOLLOWS_THE_SIZE = {
    "mean": lambda x: ops.var(x, 1) + ops.mean(x),
    "division": lambda x: x / x.shape[1] + ops.cast(ops.shape(x)[0], "float32"),
    "shape as a tensor": lambda x: ops.convert_to_tensor([*ops.shape(x), 3 - x.shape[1]]),
    "positions": lambda x: x * ops.arange(ops.shape(x)[1], dtype="float32")[:, None],
    "first rows": lambda x: x[:, :5],
    "last rows": lambda x: x[:, -4:] * x[:, -1:] + x[:, 0, None],
    "every other row, backwards": lambda x: ops.concatenate([x[:, ::-2], x[:, 1::2], x[:, 1:], x[:, :-1]], 1),
    "flattening": lambda x: ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 2 * x.shape[0])),
    "padding to a multiple": lambda x: ops.pad(x, [(0, 0), (0, -x.shape[1] % 4), (0, 0)]),
    "edges": lambda x: ops.pad(x, [(0, 0), (2, 1), (0, 0)], "edge"),
    "triangle": lambda x: ops.tril(ops.einsum("bic,bjc->bij", x, x)),
    "sorting": lambda x: ops.cumsum(ops.sort(x, 1), 1),
    "repeating": lambda x: ops.tile(ops.repeat(x, 2, 1), (1, 2, 1)),
    "a range that ends at 0": lambda x: x * ops.arange(1 - x.shape[1], 1, dtype="float32")[:, None],
    "evenly spaced": lambda x: x * ops.linspace(1, 3, x.shape[1])[:, None],
    "copies": lambda x: [ops.pad(x, [(0, 1), (3, 2), (0, 0)], mode) for mode in ("symmetric", "wrap")],
    "a block": lambda x: ops.slice_update(x, (0, 2, 0), x[:, -2:] * 2),
    "sizes in a tensor": lambda x: ops.tile(
        x[:1], ops.concatenate([ops.expand_dims(x.shape[0], -1), ops.convert_to_tensor([1, 1])])
    ),
    "arithmetic on that tensor": lambda x: ops.arange(
        ops.minimum(ops.prod(ops.convert_to_tensor(x.shape)[:2]) + 1, 5)
    ),
    "adaptive pooling": lambda x: ops.adaptive_average_pool(x, 3),
}
FIXES_THE_SIZE = {
    "int": lambda x: x + int(x.shape[1]),
    "float": lambda x: x / math.sqrt(x.shape[1]),
    "batch": lambda x: x * (1 / x.shape[0]),
    "NumPy": lambda x: x + np.arange(x.shape[1], dtype="float32")[:, None],
    "loop": lambda x: sum(x[:, i] for i in range(x.shape[1])),
    "threshold": lambda x: x * 2 if x.shape[1] > 100_000 else x,
    "threshold of a quotient": lambda x: x * 2 if x.shape[1] / 2 > 500 else x,
    "one size of an int": lambda x: x * 2 if int(x.shape[1]) == 19 else x,
    "one size": lambda x: x * 2 if x.shape[1] == 19 else x,
    "one batch size": lambda x: x * 2 if x.shape[0] == 1 else x,
    "remainder": lambda x: x if x.shape[1] % 101 else x * 2,
    "min": lambda x: x / min(x.shape[1], 50_000),
    "squeeze": lambda x: ops.squeeze(x),
    "one valid size": lambda x: x + ops.ones((37, 2)),
}


@pytest.mark.parametrize("name", FOLLOWS_THE_SIZE)
def test_a_size_is_computed_in_the_file(name):
    exported = exported_function(FOLLOWS_THE_SIZE[name], random(2, 3, 2), open_axes=(0, 1))
    exported.check(*([random(rows, length, 2)] for rows, length in ((1, 1), (3, 2), (2, 6), (1, 11))))


@pytest.mark.parametrize("name", FIXES_THE_SIZE)
def test_a_size_that_python_fixes_is_refused_with_its_layer(name, tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [layers.Dense(2), layers.Lambda(FIXES_THE_SIZE[name], name="culprit"), layers.ReLU()]

        def call(self, x):
            return self.stack[2](self.stack[1](self.stack[0](x)))

    with pytest.raises(ValueError, match=r"Layer '[^']*culprit' cannot be exported.*input_signature"):
        Exported(Model(), input_signature=[keras.InputSpec("float32", (None, None, 2))])
    assert "__lt__" not in vars(Dim)
    Exported(Model(), input_signature=[keras.InputSpec("float32", (2, 37, 2))]).check(random(2, 37, 2))


@pytest.mark.parametrize(("window", "stride"), [(1, 2), (2, 2), (3, 2), (2, 3), (4, 3)])
def test_same_padding_follows_the_remainder_of_the_size(window, stride):
    x = keras.Input((None, 2))
    windowed = layers.MaxPooling1D, layers.AveragePooling1D
    outputs = [kind(window, stride, "same")(x) for kind in windowed]
    outputs += [kind(3, window, stride, "same")(x) for kind in (layers.Conv1D, layers.Conv1DTranspose)]
    Exported(keras.Model(x, outputs)).check(*(random(2, length, 2) for length in range(1, 9)))


@pytest.mark.parametrize(
    ("method", "antialias"), [*itertools.product(("bilinear", "bicubic"), (False, True)), ("nearest", False)]
)
def test_an_image_of_any_size_is_resized(method, antialias):
    model = keras.Sequential(
        [keras.Input((None, None, 2)), layers.Resizing(6, 9, method, antialias=antialias)]
    )
    Exported(model).check(*(random(1, *size, 2) for size in ((6, 9), (4, 6), (20, 3), (14, 42))))


@pytest.mark.parametrize("option", ["crop_to_aspect_ratio", "pad_to_aspect_ratio"])
def test_an_image_of_any_size_keeps_its_aspect_ratio(option):
    model = keras.Sequential([keras.Input((None, None, 2)), layers.Resizing(6, 9, **{option: True})])
    Exported(model).check(*(random(1, *size, 2) for size in ((6, 9), (20, 3), (5, 42), (1, 1))))


def test_a_layer_is_distributed_over_any_number_of_steps():
    video = keras.Input((None, 5, 5, 2))
    frame = keras.Sequential([layers.Conv2D(3, 2), layers.MaxPooling2D(), layers.Flatten()])
    x = layers.TimeDistributed(frame)(video)
    y = layers.TimeDistributed(layers.GlobalAveragePooling1D())(x[..., None], mask=x > 0)
    exported = Exported(keras.Model(video, [y, layers.TimeDistributed(layers.Softmax(0))(x)]))
    exported.check(random(1, 1, 5, 5, 2), random(3, 4, 5, 5, 2))
    assert (exported.operators["Conv"], exported.operators["Scan"]) == (1, 0)


def test_a_u_net_that_needs_multiples_of_its_stride():
    x = images = keras.Input((None, None, 1))
    low = layers.Conv2D(2, 3, padding="same")(layers.MaxPooling2D(16)(x))
    x = layers.Concatenate()([layers.UpSampling2D(16)(low), layers.GroupNormalization(1)(x)])
    Exported(keras.Model(images, x)).check(random(1, 16, 48, 1), random(2, 32, 16, 1))


def test_axes_share_a_name_only_if_they_must_be_equal():
    source, target = keras.Input((None, 2), name="source"), keras.Input((None, 2), name="target")
    weights = [keras.Input((None, 1), name=f"{name}_weights") for name in ("source", "target")]
    y = layers.Attention()([target * weights[1], source * weights[0]])
    exported = Exported(keras.Model([source, target, *weights], y))
    exported.check([random(2, 5, 2), random(2, 3, 2), random(2, 5, 1), random(2, 3, 1)])
    axes = [x.shape[:2] for x in exported.session.get_inputs()]
    assert axes == [["batch", "source_axis1"], ["batch", "target_axis1"]] * 2
    table = exported_function(lambda a, b: a @ ops.transpose(b), random(2, 3), random(2, 3), open_axes=[0])
    assert table([random(2, 3), random(5, 3)])[0].shape == (2, 5)


def test_a_formula_holds_at_other_sizes():
    def size(n):
        return open_sizes.maximum((n - 5) // 2 * 3 + n % 4, 0) * open_sizes.minimum(
            n, 7
        ) - open_sizes.minimum(n, 1)

    formula = open_sizes.formula(size(open_sizes.named("n", 20)))
    assert [open_sizes.value_of(formula, {"n": n}) for n in range(1, 30)] == [size(n) for n in range(1, 30)]
