"""What a step costs, by `stats()`."""

import gc
import itertools

import keras
import numpy as np
import pytest
from keras import layers

from keras_gpubackend import stats
from keras_gpubackend.src.trainer import predictions

rng = np.random.default_rng(0)
X, Y = rng.random((240, 12, 12, 1), dtype="float32"), rng.integers(0, 10, 240)


@pytest.fixture
def convnet(kernel_device):
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Conv2D(8, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def cost(action):
    before = stats()
    action()
    return {name: count - before[name] for name, count in stats().items()}


def assert_steady(spent):
    assert (spent["kernels_compiled"], spent["allocations"], spent["host_ops"]) == (0, 0, 0)
    assert spent["syncs"] <= 1
    assert 0 < spent["launches"] <= 40


def test_a_warm_step_of_fit_builds_allocates_and_computes_nothing(convnet):
    seen = []
    listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(stats()))
    convnet.fit(X, Y, batch_size=24, callbacks=[listener], verbose=0)
    for before, after in itertools.pairwise(seen[3:]):
        assert_steady({name: after[name] - before[name] for name in after})


def test_a_warm_train_on_batch_builds_allocates_and_computes_nothing(convnet):
    costs = [cost(lambda: convnet.train_on_batch(X[:24], Y[:24])) for _ in range(8)]
    for spent in costs[4:]:
        assert_steady(spent)


def test_an_epoch_computes_nothing_on_the_host_and_reads_its_logs_once(convnet, monkeypatch, kernel_device):
    monkeypatch.delenv("GPUBACKEND_STRICT")
    convnet.fit(X, Y, batch_size=24, epochs=2, verbose=0)
    reads, download = [], kernel_device.download
    monkeypatch.setattr(kernel_device, "download", lambda *args: reads.append(1) or download(*args))
    spent = cost(lambda: convnet.fit(X, Y, batch_size=24, epochs=3, verbose=0))
    assert (spent["host_ops"], spent["kernels_compiled"], len(reads)) == (0, 0, 3)


def test_new_batch_sizes_need_hardly_any_new_kernels(convnet, monkeypatch, kernel_device):
    # By name as well as by the counter, which does not move when the disk cache is warm.
    names, prepare = set(), kernel_device.prepare
    monkeypatch.setattr(kernel_device, "prepare", lambda k, *rest: names.add(k.name) or prepare(k, *rest))
    convnet.train_on_batch(X[:24], Y[:24])
    first = len(names)
    spent = cost(lambda: [convnet.train_on_batch(X[:size], Y[:size]) for size in range(17, 37)])
    assert first > 0
    assert max(spent["kernels_compiled"], len(names) - first) <= 5


def test_predict_holds_a_bounded_part_of_its_outputs_on_the_device(kernel_device, monkeypatch):
    monkeypatch.setattr(predictions, "WAITING_BYTES", 2**16)
    model = keras.Sequential([keras.Input((1,)), layers.RepeatVector(2**12)])
    x, held = np.arange(400, dtype="float32")[:, None], []
    listener = keras.callbacks.LambdaCallback(on_predict_batch_begin=lambda batch, logs: held.append(stats()))
    outputs = model.predict(x, batch_size=2, callbacks=[listener], verbose=0)
    np.testing.assert_array_equal(outputs[:, -1], x)
    assert max(now["device_bytes"] for now in held) - held[0]["device_bytes"] < 2**18 < outputs.nbytes


def test_a_dropped_model_gives_its_memory_back(kernel_device):
    def train_and_drop():
        model = keras.Sequential([keras.Input((144,)), layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        model.fit(X.reshape(240, -1), Y, batch_size=120, verbose=0)
        del model
        gc.collect()
        return stats()["device_bytes"]

    assert train_and_drop() == train_and_drop() == train_and_drop()


def test_fit_lets_go_of_its_last_batch_without_the_collector(convnet):
    def held_after_fit():
        convnet.fit(X, Y, batch_size=24, verbose=0)
        return stats()["device_bytes"]

    held_after_fit()
    gc.collect()
    gc.disable()
    try:
        assert held_after_fit() == held_after_fit()
    finally:
        gc.enable()


def test_an_eager_op_lets_go_of_its_operands_without_the_collector(kernel_device):
    def held_after_an_op():
        keras.ops.sum(keras.ops.convert_to_tensor(X) + 1).numpy()
        return stats()["device_bytes"]

    held_after_an_op()
    gc.collect()
    gc.disable()
    try:
        assert held_after_an_op() == held_after_an_op()
    finally:
        gc.enable()
