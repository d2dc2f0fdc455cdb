"""Programs that once gave wrong results or were refused. Each stands for a kind of fault."""

import contextlib
import os
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import keras_gpubackend
from tests.cases import pitfalls
from tests.cases.pitfalls import assert_close, check, normal, randomize


def bidirectional_with_few_units() -> None:
    """Half of what `Bidirectional(LSTM(4, return_sequences=True))` predicted was wrong."""
    rnn = layers.Bidirectional(layers.LSTM(4, return_sequences=True))
    model, x = keras.Sequential([keras.Input((None, 8)), rnn]), normal(5, 7, 8)
    randomize(model, 0.3)
    assert_close(model.predict_on_batch(x), ops.convert_to_numpy(model(x)))

    def joined(a, b):
        return [ops.concatenate([ops.swapaxes(a, 0, 1), ops.flip(ops.swapaxes(b, 0, 1), 1)], -1)]

    for width in 2, 3, 4:
        a, b = normal(7, 5, width), normal(7, 5, width)
        check(joined, [a, b], [np.concatenate([a, b[::-1]], -1).swapaxes(0, 1)])


def trains_as_on_the_reference(model: keras.Model, loss: object, x: np.ndarray, y: np.ndarray) -> None:
    start, ends = randomize(model, 0.3), []
    for eagerly in True, False:
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=eagerly)
        with keras.device("reference") if eagerly else contextlib.nullcontext():
            model.fit(x, y, batch_size=len(x), verbose=0)
        ends.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    assert np.isfinite(ends).all()
    assert_close(ends[1], ends[0], 1e-3)


def small_unet() -> None:
    """A narrow U-Net trained to NaN on PoCL 3.1, and died of a segfault on PoCL 7.1."""
    inputs = keras.Input((None, None, 3))
    full = layers.Conv2D(4, 3, padding="same", activation="tanh")(inputs)
    half = layers.Conv2D(6, 3, 2, padding="same", activation="tanh")(full)
    quarter = layers.Conv2D(7, 3, 2, padding="same", activation="tanh")(half)
    up = layers.Concatenate()(
        [layers.Conv2DTranspose(5, 3, 2, "same")(quarter), half, layers.UpSampling2D()(quarter)]
    )
    up = layers.Concatenate()([layers.UpSampling2D(interpolation="bilinear")(up), full])
    model = keras.Model(inputs, layers.Cropping2D(((0, 1), (1, 0)))(layers.Conv2DTranspose(3, 2)(up)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trains_as_on_the_reference(model, loss, normal(4, 12, 16, 3), pitfalls.rng.integers(0, 3, (4, 12, 16)))


def small_convlstm() -> None:
    """A narrow ConvLSTM got wrong gradients on PoCL 3.1, and died of a segfault on PoCL 7.1."""
    recurrent = layers.ConvLSTM2D(3, 3, padding="same", return_sequences=True)
    frames = layers.TimeDistributed(layers.Conv2D(1, 3, padding="same"))
    model = keras.Sequential([keras.Input((4, 7, 6, 1)), recurrent, frames])
    trains_as_on_the_reference(model, "mse", normal(3, 4, 7, 6, 1), normal(3, 4, 7, 6, 1))


def batch_size_as_a_number_in_a_loop() -> None:
    """Inside a compiled scan, the batch size used as an index was the size of one thread's share."""
    x = normal(16, 5, 32)

    def run(x):
        def step(state, row):
            rows = ops.shape(state)[0]
            state = state / 2 + row * row[:, rows : rows + 1]
            return state, state

        return [ops.scan(step, x[:, 0], ops.transpose(x, (1, 0, 2)))[0]]

    state = x[:, 0]
    for t in range(5):
        state = state / 2 + x[:, t] * x[:, t, 16:17]
    check(run, [x], [state])


class Squared(layers.Layer):
    """Uses one or two things that depend on its weight alone."""

    def build(self, shape):
        self.kernel = self.add_weight((64, 64))

    def call(self, x, both=False):
        square = self.kernel @ self.kernel
        return x[:, :1] * square[:32] + x * ops.sum(square, 0) if both else x * ops.sum(square, 0)


def weights_shared_by_two_models() -> None:
    """Two models over one layer took each other's precomputed weights, and the device was lost."""
    layer, inputs, x = Squared(), keras.Input((64,), batch_size=32), normal(32, 64)
    one, other = keras.Model(inputs, layer(inputs)), keras.Model(inputs, layer(inputs, both=True))
    [kernel] = randomize(one, 0.1)
    square = kernel @ kernel
    assert_close(one.predict_on_batch(x), x * square.sum(0))
    assert_close(other.predict_on_batch(x), x[:, :1] * square[:32] + x * square.sum(0))


def weights_added_after_predict() -> None:
    """After `enable_lora` on a frozen model that had predicted, `predict` ignored the new weights."""
    dense = layers.Dense(6)
    model = keras.Sequential([keras.Input((5,)), dense])
    model.trainable = False
    (kernel, bias), x = randomize(model), normal(4, 5)
    assert_close(model.predict_on_batch(x), x @ kernel + bias)
    dense.enable_lora(2)
    a, b = normal(5, 2), normal(2, 6)
    dense.lora_kernel_a.assign(a)
    dense.lora_kernel_b.assign(b)
    assert_close(model.predict_on_batch(x), x @ (kernel + a @ b) + bias)


def patches_of_a_uint8_image() -> None:
    """The kernel for a vision transformer's patches did not build when the image was uint8."""
    x = pitfalls.rng.integers(0, 256, (8, 72, 72, 3)).astype("uint8")
    expected = x.reshape(8, 12, 6, 12, 6, 3).swapaxes(2, 3).reshape(8, 12, 12, 108)
    check(lambda x: [ops.image.extract_patches(x, 6)], [x], [expected], 0)


def fused_float16_overflow() -> None:
    """One compiled call returned an infinite float16 value together with `isinf` false for it."""
    x = np.full((3, 50), 280, "float16")

    def run(x):
        square = x * x
        return [square, ops.isinf(square), ops.where(ops.isfinite(square), square, 1)]

    check(run, [x], [np.full(x.shape, np.inf), np.ones(x.shape), np.ones(x.shape)])


def nan_stays_in_its_window() -> None:
    """One missing pixel made NaN of a whole Winograd tile, and no setting turned that off."""
    model = keras.Sequential([keras.Input((32, 32, 128)), layers.Conv2D(128, 3, padding="same")])
    x, expected = normal(4, 32, 32, 128), np.zeros((4, 32, 32), bool)
    x[1, 9, 13, 5], expected[1, 8:11, 12:15] = np.nan, True
    with mock.patch.dict(os.environ, GPUBACKEND_MATH="exact"):
        assert_close(np.isnan(model.predict_on_batch(x)).any(-1), expected, 0)


def custom_gradient_and_other_values() -> None:
    """A tensor that a custom gradient took by keyword, or closed over, silently got no gradient."""
    x, scale = ops.convert_to_tensor(normal(5)), ops.convert_to_tensor(2.0)

    @ops.custom_gradient
    def scaled(x, scale):
        return x * scale, lambda *args, upstream=None: (args[-1] * scale, ops.sum(args[-1] * x))

    @ops.custom_gradient
    def closed(x):
        return x * scale, lambda *args, upstream=None: args[-1] * scale

    for function in lambda: scaled(x, scale=scale), lambda: closed(x):
        try:
            with keras_gpubackend.GradientTape() as tape:
                tape.watch([x, scale])
                y = function()
            gradient = tape.gradient(y, [x, scale])[1]
        except (TypeError, ValueError) as error:  # A refusal that names the cause will do.
            assert "custom_gradient" in str(error), error
        else:
            assert gradient is not None, "no gradient, and no error"
            assert_close(gradient, np.sum(ops.convert_to_numpy(x)))


def gradient_for_a_variables_value() -> None:
    """Asked for `variable.value`, as Keras's own code for TensorFlow does, the tape answered None."""
    variable = keras.Variable(start := normal(4))
    with keras_gpubackend.GradientTape() as tape:
        loss = ops.sum(variable * variable)
    gradient = tape.gradient(loss, variable.value)
    assert gradient is not None, "no gradient"
    assert_close(gradient, 2 * start)


class CountingCell(layers.Layer):
    """Its step depends on a Python count, which is what `unroll=True` is for."""

    state_size = 3

    def call(self, x, states):
        self.steps.append(None)
        y = states[0] + x * len(self.steps)
        return y, [y]


def unrolled_rnn() -> None:
    """`unroll=True` traced the cell once, so every step got the first one's Python values."""
    cell, x = CountingCell(), normal(2, 4, 3)
    rnn = layers.RNN(cell, unroll=True)
    rnn.build(x.shape)

    def run(x):
        cell.steps = []
        return [rnn(x)]

    check(run, [x], [np.einsum("btf,t->bf", x, np.arange(1, 5))])


def dlpack() -> None:
    """A tensor could not be handed over by DLPack."""
    x = normal(3, 4)
    assert_close(np.from_dlpack(ops.convert_to_tensor(x), device="cpu"), x, 0)


def signed_zero_as_a_static_argument() -> None:
    """`jit` took -0.0 for 0.0, and gave the program of the one to the other."""
    divide = keras_gpubackend.jit(lambda x, by: x / by)
    assert_close(divide(ops.ones(4), 0.0), np.full(4, np.inf))
    assert_close(divide(ops.ones(4), -0.0), np.full(4, -np.inf))


def resize_to_odd_sizes() -> None:
    """An eager resize gave zeros under GPUBACKEND_STRICT=1. Only PoCL on AVX-512 shows it."""
    for kind in "bilinear", "bicubic":
        assert_close(ops.image.resize(ops.ones((2, 6, 7, 3)), (11, 4), kind), np.ones((2, 11, 4, 3)))


def logarithms_of_exact_powers() -> None:
    """log2(32768) was just under 15, so its floor was 14."""
    twos, tens = np.arange(-126, 128), np.arange(-37, 39)
    powers = [np.float32(2.0**twos), np.float32([f"1e{n}" for n in tens])]
    check(lambda x, y: [ops.log2(x), ops.log10(y)], powers, [twos, tens], 0)
    x = np.float32([0, -0.0, -1e30, np.inf, np.nan, 0.9999, 1.0001, 3e38])
    with np.errstate(all="ignore"):
        for name in "log2", "log10":
            np.testing.assert_allclose(getattr(ops, name)(x).numpy(), getattr(np, name)(x), rtol=1e-4)
    slopes = ops.grad(lambda x: ops.log2(x[0]) + ops.log10(x[1]))(ops.array([8.0, 100.0]))
    assert_close(slopes, [1 / (8 * np.log(2)), 1 / (100 * np.log(10))])


def top_k_accuracy_of_nan() -> None:
    """A diverged model, whose scores are all NaN, had a top-2 accuracy of 100%."""
    scores = np.float32([[np.nan] * 3, [np.nan, 1, 2], [np.nan, 1, 2]])
    assert ops.in_top_k([0, 0, 1], scores, 2).numpy().tolist() == [False, False, True]


def segment_sum_of_many_terms() -> None:
    """A CPU added a segment's terms one after another, so 300,000 tenths were out by a part in 300."""
    ids = np.int32(np.arange(300_007) % 100 == 0) * 2
    total = keras_gpubackend.jit(lambda x, ids: ops.segment_sum(x, ids, 3))
    assert_close(total(np.full(len(ids), 0.1, "float32"), ids), np.bincount(ids) / 10)


def adding_zero_clears_a_zeros_sign() -> None:
    """`x + 0.0` was simplified to `x`, which kept a -0.0."""
    function = keras_gpubackend.jit(lambda x: [x + 0.0, 0.0 + x, x - -0.0, x - 0.0, x + -0.0])
    signs = [np.signbit(y.numpy()).item() for y in function(np.float32([-0.0]))]
    assert signs == [False, False, False, True, True]


def own_attribute_error() -> None:
    """A missing attribute named `grad`, `to` or `cpu` on any object was reported as a call of PyTorch."""

    class Mistaken(layers.Layer):
        def call(self, x, training=False):
            return x * owner(x).grad if training else x

    for owner, is_pytorch in (lambda x: object(), False), (lambda x: x, True):  # noqa: B007 - `call` reads it.
        model = keras.Sequential([keras.Input((3,)), Mistaken()])
        model.compile("sgd", "mse")
        try:
            model.train_on_batch(normal(2, 3), normal(2, 3))
        except (AttributeError, TypeError) as error:
            assert ("calls PyTorch" in str(error)) == is_pytorch, error
        else:
            raise AssertionError("There was no error.")


CASES = [
    bidirectional_with_few_units,
    small_unet,
    small_convlstm,
    batch_size_as_a_number_in_a_loop,
    weights_shared_by_two_models,
    weights_added_after_predict,
    patches_of_a_uint8_image,
    fused_float16_overflow,
    nan_stays_in_its_window,
    custom_gradient_and_other_values,
    gradient_for_a_variables_value,
    unrolled_rnn,
    dlpack,
    signed_zero_as_a_static_argument,
    resize_to_odd_sizes,
    logarithms_of_exact_powers,
    top_k_accuracy_of_nan,
    segment_sum_of_many_terms,
    adding_zero_clears_a_zeros_sign,
    own_attribute_error,
]
