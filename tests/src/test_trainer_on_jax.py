"""Training agrees with the JAX backend's, and files move both ways."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.support.jax_process import on_jax

rng = np.random.default_rng(0)
X = rng.standard_normal((400, 10, 10, 2), dtype="float32")
Y = X[:, :4, 0, 0].argmax(1)
LOSS = "sparse_categorical_crossentropy"
SUFFIXES = (".keras", ".weights.h5")


def convnet(optimizer, dropout=0.0):
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Conv2D(6, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(dropout),
            layers.Dense(4, activation="softmax"),
        ]
    )
    weights = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(weights.normal(0, 0.3, weight.shape))
    model.compile(optimizer, LOSS)
    return model


def fifty_steps():
    """Return the loss of each step, then that of inference, which shows the moving statistics."""
    model = convnet(keras.optimizers.SGD(0.02))
    losses = [model.train_on_batch(x, y) for x, y in zip(np.split(X, 50), np.split(Y, 50))]
    return [*losses, model.test_on_batch(X[:8], Y[:8])]


def train(model):
    return model.fit(X[:32], Y[:32], batch_size=8, epochs=2, shuffle=True, verbose=0).history["loss"]


def save_and_go_on(stem):
    """Save a model in the middle of its training, and return the losses that follow."""
    model = convnet(keras.optimizers.Adam(0.01))
    train(model)
    model.save(f"{stem}.keras")
    model.save_weights(f"{stem}.weights.h5")
    return train(model)


def load_and_go_on(path):
    if path.suffix == ".keras":
        return train(keras.saving.load_model(path))
    model = convnet(keras.optimizers.Adam(0.01))
    model.optimizer.build(model.trainable_weights)
    model.load_weights(path)
    return train(model)


class RandomRows(keras.utils.PyDataset):
    """As with a shuffled `tf.data` pipeline or `DataLoader`, what is read depends on what was read before."""

    num_batches = 3

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(2)

    def __getitem__(self, _):
        rows = self.rng.choice(len(X), 8)
        return X[rows], Y[rows]


def on_random_rows():
    model, data = convnet(keras.optimizers.SGD(0.02)), RandomRows()
    losses = [model.fit(data, epochs=2, shuffle=False, verbose=0).history["loss"] for _ in range(2)]
    return [*losses[0], *losses[1], model.evaluate(data, verbose=0)]


def jax_part(folder):
    results = {suffix: load_and_go_on(folder / f"ours{suffix}") for suffix in SUFFIXES}
    results["random rows"] = on_random_rows()
    return {"steps": fifty_steps(), "unbroken": save_and_go_on(folder / "jax"), **results}


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    """Return the folder of files, the reference device's results, and JAX's."""
    folder = tmp_path_factory.mktemp("exchange")
    with keras.device("reference"):
        ours = {"steps": fifty_steps(), "unbroken": save_and_go_on(folder / "ours")}
    return folder, ours, on_jax(jax_part, folder)


def test_fifty_steps_with_batch_normalization_agree_with_the_reference_and_jax(device, exchange):
    _, reference, jax = exchange
    losses = fifty_steps()
    np.testing.assert_allclose(losses, reference["steps"], rtol=1e-3)
    np.testing.assert_allclose(losses, jax["steps"], rtol=1e-3)


def test_fit_shuffles_and_averages_as_on_jax(exchange):
    _, ours, jax = exchange
    np.testing.assert_allclose(ours["unbroken"], jax["unbroken"], rtol=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_training_goes_on_from_a_file_of_the_other_backend_with_its_optimizer_state(exchange, suffix):
    folder, ours, jax = exchange
    with keras.device("reference"):
        np.testing.assert_allclose(load_and_go_on(folder / f"jax{suffix}"), jax["unbroken"], rtol=1e-4)
    np.testing.assert_allclose(jax[suffix], ours["unbroken"], rtol=1e-4)


def test_two_seeded_runs_with_dropout_are_equal_bit_for_bit(device):
    def run(seed):
        keras.utils.set_random_seed(seed)
        model = convnet(keras.optimizers.SGD(0.02), dropout=0.5)
        return train(model), [weight.tobytes() for weight in model.get_weights()]

    assert run(1) == run(1) != run(2)


def test_a_data_set_with_random_state_gives_the_batches_that_it_gives_jax(exchange, device):
    np.testing.assert_allclose(on_random_rows(), exchange[2]["random rows"], rtol=1e-4)
