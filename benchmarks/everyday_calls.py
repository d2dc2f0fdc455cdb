"""Time the calls that people write besides `fit()` and `predict()`, on several backends.

    python benchmarks/everyday_calls.py gpubackend jax torch
    python benchmarks/everyday_calls.py gpubackend --only new_length_lstm

Each backend and case runs in a separate process. A figure is a median in milliseconds, and includes fetching
the result. The figure in brackets is the compiled call that it should be compared with.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

WARM_UP = 6  # A backend may compile a call only once it has been repeated.
FIRST_LENGTHS, NEW_LENGTHS = (64, 65, 66), range(67, 78)


def median_ms(calls: Iterable[Callable[[], Any]]) -> float:
    import keras

    times = []
    for call in calls:
        start = time.perf_counter()
        keras.ops.convert_to_numpy(call())
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def steady_ms(call: Callable[[], Any]) -> float:
    estimate = median_ms([call] * WARM_UP)
    return median_ms([call] * min(max(int(1e3 / estimate), 5), 200))  # For about a second.


def plain_call(name: str) -> list[float]:
    """Time `model(x)` and `predict_on_batch(x)` on one sample."""
    import keras
    from keras import layers

    if name == "mobilenet":
        model = keras.applications.MobileNetV3Small((224, 224, 3), weights=None)
    else:
        hidden = [layers.Dense(64, activation="relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((32,)), *hidden, layers.Dense(4)])
    x = np.random.default_rng(0).random((1, *model.input_shape[1:]), "float32")
    return [steady_ms(functools.partial(call, x)) for call in (model, model.predict_on_batch)]


def new_length(name: str) -> list[float]:
    """Time a training step at lengths that were not seen before, and at a repeated one."""
    import keras
    from keras import layers

    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5000, 128)(tokens)
    if name == "lstm":
        x = layers.LSTM(128)(x)
    else:
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x, use_causal_mask=True))
            x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, activation="gelu")(x)))
        x = layers.GlobalAveragePooling1D()(x)
    model = keras.Model(tokens, layers.Dense(4, activation="softmax")(x))
    model.compile("adam", "sparse_categorical_crossentropy")
    rng = np.random.default_rng(0)

    def step(length: int) -> Callable[[], Any]:
        batch = rng.integers(1, 5000, (8, length), "int32"), rng.integers(0, 4, 8, "int32")
        return functools.partial(model.train_on_batch, *batch)

    median_ms(map(step, FIRST_LENGTHS))
    return [median_ms(map(step, NEW_LENGTHS)), steady_ms(step(statistics.median_low(NEW_LENGTHS)))]


def rand_augment() -> list[float]:
    import keras

    keras.utils.set_random_seed(0)
    layer = keras.layers.RandAugment(value_range=(0, 255))
    images = 255 * np.random.default_rng(0).random((16, 64, 64, 3), "float32")
    return [steady_ms(lambda: layer(images, training=True))]


CASES: dict[str, Callable[[], list[float]]] = {
    "plain_call_mobilenet": lambda: plain_call("mobilenet"),
    "plain_call_mlp": lambda: plain_call("mlp"),
    "new_length_transformer": lambda: new_length("transformer"),
    "new_length_lstm": lambda: new_length("lstm"),
    "rand_augment": rand_augment,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="*", help="NAME or NAME=PYTHON")
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(CASES[args.child]()))
        return 0
    failures = 0
    for case in args.only or CASES:
        for backend, _, python in (x.partition("=") for x in args.backends):
            command = [python or sys.executable, __file__, "--child", case]
            env = os.environ | {"KERAS_BACKEND": backend}
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            if done.returncode:
                failures += 1
                report = "failed: " + (done.stderr.strip() or f"exit {done.returncode}").splitlines()[-1]
            else:
                figure, *compiled = json.loads(done.stdout.splitlines()[-1])
                report = f"{figure:9.2f} ms" + "".join(f"  ({x:.2f} ms)" for x in compiled)
            print(f"{case:23} {backend:11} {report}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
