"""Models that no default was chosen on, with other layers and with sizes off every tile multiple.

compare.py gpubackend jax torch tensorflow --suite benchmarks/other_workloads.py
"""

import runpy
from pathlib import Path

import keras
from keras import layers

SHARED = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
Workload, classifier, images, tokens = map(SHARED.get, ("Workload", "classifier", "images", "tokens"))


def unet_train():
    inputs = keras.Input((44, 44, 3))
    skip = layers.Conv2D(21, 3, padding="same", activation="swish")(inputs)
    x = layers.Conv2D(43, 3, 2, "same", activation="relu")(skip)
    x = layers.Conv2D(43, 5, padding="same", activation="relu")(layers.AveragePooling2D(2)(x))
    x = layers.Conv2DTranspose(27, 3, 2, "same", activation="relu")(layers.UpSampling2D()(x))
    x = layers.GroupNormalization(6)(layers.Concatenate()([x, skip]))
    model = keras.Model(inputs, layers.Conv2D(3, 3, padding="same", activation="sigmoid")(x))
    model.compile("rmsprop", "mse")
    data = images(19 * 6, 44, 44, 3)
    return Workload(model, data, data, 19)


def separable_train():
    x = inputs = keras.Input((45, 45, 3))
    x = layers.Conv2D(22, 3, activation="relu")(x)
    for filters, strides in ((45, 1), (45, 2), (91, 1), (91, 2)):
        x = layers.SeparableConv2D(filters, 3, strides, "same")(x)
        x = layers.LeakyReLU()(layers.BatchNormalization()(x))
    x = layers.GlobalAveragePooling2D()(layers.MaxPooling2D(3, 2)(x))
    return classifier(
        keras.Model(inputs, layers.Dense(7, activation="softmax")(x)), images(27 * 6, 45, 45, 3), 27
    )


def text_train():
    model = keras.Sequential(
        [
            keras.Input((97,), dtype="int32"),
            layers.Embedding(3001, 75),
            layers.Conv1D(101, 5, activation="elu"),
            layers.MaxPooling1D(2),
            layers.Bidirectional(layers.GRU(83, dropout=0.1)),
            layers.Dense(5, activation="softmax"),
        ]
    )
    return classifier(model, tokens(3001, 37 * 12, 97), 37)


def encoder_predict():
    x = inputs = keras.Input((301, 90))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(3, 30)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(90)(layers.Dense(333, activation="gelu")(x)))
    return Workload(keras.Model(inputs, x), images(7 * 8, 301, 90), None, 7)


def efficientnet_predict():
    model = keras.applications.EfficientNetB0(weights=None, input_shape=(171, 171, 3))
    return Workload(model, images(3 * 6, 171, 171, 3), None, 3)
