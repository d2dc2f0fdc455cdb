"""What the jobs run: `scenarios.py FOLDER NAME...` leaves each rank's results in FOLDER.

A scenario takes (rank, size, folder). With a size of 1 it gives the results of one process.
"""

import contextlib
import math
import os
import pickle
import signal
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras import callbacks, layers, ops

import keras_gpubackend
from keras_gpubackend import ir


def images(rows=25):
    rng = np.random.default_rng(0)
    return rng.normal(2, 3, (rows, 6, 6, 2)), rng.integers(0, 3, rows)


def convnet(rank, **options):
    keras.utils.set_random_seed(rank)
    model = keras.Sequential(
        [
            keras.Input((6, 6, 2)),
            layers.Conv2D(4, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.8),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(3, activation="softmax", kernel_regularizer="l2"),
        ]
    )
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def trained(model, *data, **options):
    history = model.fit(*data, **{"epochs": 2, "verbose": 0} | options).history
    return {"history": history, "weights": model.get_weights()}


def training(rank, size, folder):
    """25 rows in batches of 8 leave a last batch of one row."""
    return trained(convnet(rank), *images(), batch_size=8)


def inference(rank, size, folder):
    (x, y), model = images(10), convnet(rank)
    return {
        "evaluate": model.evaluate(x, y, batch_size=8, verbose=0),
        "predict": [model.predict(x[:rows], batch_size=8, verbose=0) for rows in (10, 1, 0)],
        "on_batch": [model.train_on_batch(x, y), model.test_on_batch(x, y), model.predict_on_batch(x)],
        "validated": trained(model, x, y, validation_split=0.3, class_weight={0: 1, 1: 2, 2: 5}),
    }


def sequences():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 20, (14, 5)) * (np.arange(5) < rng.integers(1, 6, (14, 1)))
    return x, rng.integers(0, 3, x.shape), rng.random(x.shape)


class Masked(layers.Layer):
    """Hands the loss the tokens' mask, which Keras's recurrent layers drop."""

    def call(self, predictions, embedded):
        predictions = ops.copy(predictions)
        predictions._keras_mask = getattr(embedded, "_keras_mask", None)
        assert predictions._keras_mask is not None
        return predictions

    def compute_output_spec(self, predictions, embedded):
        return keras.KerasTensor(predictions.shape)


def sequence_model(rank):
    keras.utils.set_random_seed(rank)
    inputs = keras.Input((None,), dtype="int32")
    x = embedded = layers.BatchNormalization()(layers.Embedding(20, 8, mask_zero=True)(inputs))
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True, recurrent_dropout=0.2))(x)
    x = layers.GRU(8, return_sequences=True, dropout=0.2)(x)
    x = layers.LayerNormalization()(
        x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    )
    model = keras.Model(inputs, Masked()(layers.Dense(3, activation="softmax")(x), embedded))
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    return model


def masked_sequences(rank, size, folder):
    """The last batch has two rows, so of three ranks one has none."""
    x, y, weights = sequences()
    return trained(sequence_model(rank), x, y, sample_weight=weights, batch_size=6, epochs=1)


class Dataset(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return tuple(array[7 * index :][:7] for array in images())


def data_sets(rank, size, folder):
    generator = (Dataset()[index] for index in range(4))
    return [
        trained(convnet(rank), Dataset(workers=2)),
        trained(convnet(rank), generator, epochs=1, shuffle=False),
    ]


def own_rows(rank, size, folder):
    """The shards are uneven, the last of them is empty, and every rank but the first runs out early."""
    cuts = {1: [[0, 9], [9, 13]], 2: [[0, 7, 9], [9, 13]], 3: [[0, 7, 9, 9], [9, 13]]}[size]
    batches = [tuple(x[slice(*cut[rank:][:2])] for x in images()) for cut in cuts if rank + 1 < len(cut)]
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        results = trained(model := convnet(rank), (b for b in batches), epochs=1, shuffle=False)
        return results, model.predict(images()[0][slice(*cuts[0][rank:][:2])], verbose=0)


class Contrastive(keras.Model):
    """Its loss compares every row with every other, and its weights are made during the first step."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4)

    def call(self, x):
        return self.dense(x + keras.random.normal(ops.shape(x)))

    def train_step(self, x):
        with keras_gpubackend.GradientTape() as tape:
            logits = ops.matmul(self(x), ops.transpose(self(x))) / 20
            loss = ops.mean(ops.sparse_categorical_crossentropy(ops.arange(len(x)), logits, from_logits=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def custom_step(rank, size, folder):
    keras.utils.set_random_seed(rank)
    model = Contrastive()
    model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2, use_ema=True))
    return trained(model, images()[0][:, 0, :, 0], batch_size=7)


def eager(rank, size, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = trained(convnet(rank, run_eagerly=True), *images(), batch_size=13, epochs=1)
    assert any("every rank computes the whole batch" in str(w.message) for w in caught) == (size > 1)
    return results


def stopping(rank, size, folder):
    """The last rank alone asks to stop, and rank 0 alone changes the learning rate."""
    model = convnet(rank)

    def on_batch_end(batch, logs):
        model.stop_training = batch == 2 and rank == size - 1
        if rank == 0:
            model.optimizer.learning_rate = 0.3

    stopper = callbacks.LambdaCallback(on_train_batch_end=on_batch_end)
    return trained(model, *images(), batch_size=4, callbacks=[stopper]), model.optimizer.iterations.numpy()


def work(rank, size, folder):
    """The multiply-adds that the reference does in a step, for 6 rows and for 1."""
    done = []

    def counting(op):
        def function(a, b, **params):
            y = original(a, b, **params)
            kernel = params["shape"] if op == "conv_kernel_gradient" else b.shape
            done[-1] += a.size * b.shape[-1] if op == "matmul" else len(a) * math.prod(kernel)
            return y

        original = ir.PRIMITIVES[op].reference
        return ir.PRIMITIVES[op]._replace(reference=function)

    products = ("matmul", "conv", "conv_input_gradient", "conv_kernel_gradient")
    cases = [
        (convnet(rank), images(), 6),
        (sequence_model(rank), sequences(), 6),
        (convnet(rank), images(), 1),
    ]
    with mock.patch.dict(ir.PRIMITIVES, {op: counting(op) for op in products}):
        for model, data, rows in cases:
            done.append(0)
            model.train_on_batch(*(x[:rows] for x in data))
    return done


def dropout(rank, size, folder):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((64,))
    return keras.Model(inputs, layers.Dropout(0.5)(inputs, training=True)).predict_on_batch(
        np.ones((size, 64))
    )


def writing(rank, size, folder):
    writers = [
        callbacks.ModelCheckpoint(folder / f"{rank}.keras"),
        callbacks.CSVLogger(folder / f"{rank}.csv"),
    ]
    results = trained(convnet(rank), *images(), epochs=1, verbose=2, callbacks=writers)
    return results["weights"], keras.saving.load_model(folder / "0.keras").get_weights()


def other_thread(rank, size, folder):
    def predict():
        with distribution.scope():
            try:
                convnet(rank).predict_on_batch(images()[0])
            except RuntimeError as error:
                messages.append(str(error))

    distribution, messages = keras.distribution.distribution(), []
    (thread := threading.Thread(target=predict)).start()
    thread.join()
    return messages


def failing(failure):
    """Return a scenario in which rank 1 fails in the middle of the second of three epochs."""

    def scenario(rank, size, folder):
        def on_batch_end(batch, logs):
            if rank == 1 and model.optimizer.iterations.numpy() == 6:
                failure(model)

        model = convnet(rank)
        backup = callbacks.BackupAndRestore(folder / f"backup_{rank}")  # As if no disk were shared.
        hook = callbacks.LambdaCallback(on_train_batch_end=on_batch_end)
        return trained(model, *images(), batch_size=8, epochs=3, callbacks=[backup, hook])

    return scenario


unbroken = failing(lambda model: None)
killed = failing(lambda model: os.kill(os.getpid(), signal.SIGKILL))
raising = failing(lambda model: open("/no/such/labels.csv"))  # noqa: SIM115
leaving = failing(lambda model: sys.exit(0))
straying = failing(lambda model: model.predict_on_batch(images()[0]))


def recovering(rank, size, folder):
    """Rank 1 fails between two exchanges, catches the error, and goes on to something else."""
    op, fault = "conv_kernel_gradient", mock.Mock(side_effect=MemoryError("no room"))
    broken = {op: ir.PRIMITIVES[op]._replace(reference=fault)} if rank == 1 else {}
    with mock.patch.dict(ir.PRIMITIVES, broken), contextlib.suppress(MemoryError):
        training(rank, size, folder)


if __name__ == "__main__":
    keras.distribution.initialize()
    keras.distribution.set_distribution(parallel := keras.distribution.DataParallel())
    folder, rank, size = Path(sys.argv[1]), parallel.data_shard_id, parallel.num_processes
    results = {name: globals()[name](rank, size, folder) for name in sys.argv[2:]}
    (folder / f"results_{rank}").write_bytes(pickle.dumps(results))
