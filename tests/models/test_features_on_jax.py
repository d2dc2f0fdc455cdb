"""A few steps with each of Keras's less everyday features change the weights as they do on JAX."""

import keras
import numpy as np
import pytest
from keras import layers, optimizers

from tests.support.jax_process import on_jax

pytestmark = pytest.mark.filterwarnings("ignore:.*do not support quantization")

STEPS, BATCH, CLASSES = 6, 5, 4
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def seeded(shape, *stack, dtype="float32"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *stack])
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])
    return model


def trained(model, optimizer, loss=LOSS, label_shape=()):
    """Return the loss of each epoch of two steps, what training added to each weight, and a prediction."""
    rng, shape = np.random.default_rng(1), (2 * BATCH, *model.input_shape[1:])
    x = rng.integers(0, 11, shape) if "int" in model.inputs[0].dtype else rng.standard_normal(shape)
    x, y = x.astype(model.inputs[0].dtype), rng.integers(0, CLASSES, (len(x), *label_shape), dtype="int32")
    if label_shape:  # CTC pads with zeros, at the end.
        y = np.take_along_axis(y, np.argsort(y == 0, stable=True), 1)
    before = [weight.numpy() for weight in model.trainable_weights]
    model.compile(optimizer, loss)
    history = model.fit(x, y, BATCH, epochs=STEPS // 2, shuffle=False, verbose=0).history
    changes = [weight.numpy() - old for weight, old in zip(model.trainable_weights, before)]
    return [history["loss"], *changes, model.predict_on_batch(x[:BATCH])]


def small_convnet(policy):
    return seeded(
        (6, 5, 3),
        layers.Conv2D(7, 3, activation="tanh", dtype=policy),
        layers.LayerNormalization(dtype=policy),
        layers.Flatten(dtype=policy),
        layers.Dense(CLASSES, dtype=policy),
    )


def small_text_model():
    return seeded(
        (3,),
        layers.Embedding(11, 6),
        layers.EinsumDense("abc,cd->abd", (3, 7), activation="tanh", bias_axes="d"),
        layers.Flatten(),
        layers.Dense(CLASSES),
        dtype="int32",
    )


def mixed_float16():
    """The first scale overflows, so that steps are skipped and it falls; later it grows again."""
    optimizer = optimizers.LossScaleOptimizer(
        optimizers.SGD(0.02), initial_scale=2**17, dynamic_growth_steps=2
    )
    results = trained(small_convnet("mixed_float16"), optimizer)
    assert 0 < int(optimizer.inner_optimizer.iterations.numpy()) < STEPS
    return [*results, optimizer.dynamic_scale.numpy()]


def mixed_bfloat16():
    return trained(small_convnet("mixed_bfloat16"), optimizers.SGD(0.02))


def with_lora(model):
    rng = np.random.default_rng(2)
    for layer in model.layers:
        if layer.weights:
            layer.enable_lora(2)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    return model


def lora():
    return trained(with_lora(small_text_model()), optimizers.AdamW(0.01))


def int8():
    """With LoRA on top, gradients pass through the quantised matmuls too."""
    model = small_text_model()
    model.quantize("int8")
    quantized = [weight.numpy() for weight in model.weights if weight.dtype == "int8"]
    assert len(quantized) == 3
    return [*quantized, *trained(with_lora(model), optimizers.SGD(0.05))]


def conv_lstm():
    recurrent = layers.ConvLSTM2D(3, 3, padding="same", return_sequences=True)
    return trained(
        seeded((3, 5, 4, 2), recurrent, layers.Flatten(), layers.Dense(CLASSES)), optimizers.SGD(0.1)
    )


def ema_with_accumulation():
    options = {"use_ema": True, "ema_momentum": 0.6, "gradient_accumulation_steps": 2, "global_clipnorm": 0.5}
    return trained(seeded((9,), layers.Dense(CLASSES)), optimizers.Adam(0.05, **options))


def ctc():
    return trained(seeded((9, 5), layers.Dense(CLASSES)), optimizers.SGD(0.05), keras.losses.CTC(), (3,))


# The backends round to 16 bits at different places. Those two bounds are ten units in the last place.
TOLERANCES = {
    mixed_float16: 10 * 2**-10,
    mixed_bfloat16: 10 * 2**-7,
    **dict.fromkeys([lora, int8, conv_lstm, ema_with_accumulation, ctc], 1e-3),
}


def results_of(*features):
    return [[np.asarray(x, "float64") for x in feature()] for feature in features]


@pytest.fixture(scope="module")
def jax_results():
    return dict(zip(TOLERANCES, on_jax(results_of, *TOLERANCES)))


@pytest.mark.parametrize("feature", TOLERANCES, ids=lambda feature: feature.__name__)
def test_training_gives_the_losses_and_weights_of_jax(device, jax_results, feature):
    pairs = zip(*results_of(feature), jax_results[feature], strict=True)
    errors = [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs]
    print(f"{feature.__name__}: {max(errors):.1e}")
    np.testing.assert_array_less(errors, TOLERANCES[feature])
