"""Other libraries' data. Each runs in a process of its own, so that no other test has them loaded."""

import pytest

from tests.support import rig
from tests.support.libraries import need

SCRIPT = """
import keras_gpubackend, keras, numpy as np
x, y = np.random.default_rng(0).standard_normal((2, 22, 3), dtype="float32")

def check(data, *labels, **options):
    dense = keras.layers.Dense(3, use_bias=False, kernel_initializer="ones")
    model, kernel = keras.Sequential([keras.Input((3,)), dense]), np.ones((3, 3))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(data, *labels, epochs=2, shuffle=False, verbose=0, **options)
    for rows in [slice(0, 8), slice(8, 16), slice(16, 22)] * 2:
        kernel -= 0.2 * x[rows].T @ (x[rows] @ kernel - y[rows]) / y[rows].size
    np.testing.assert_allclose(dense.kernel, kernel, 1e-4, 1e-5)
    np.testing.assert_allclose(model.predict(data, verbose=0), x @ kernel, 1e-4, 1e-5)
    loss = model.evaluate(data, *labels, verbose=0)
    np.testing.assert_allclose(loss, np.mean((x @ kernel - y) ** 2), 1e-4)

def refused(step, message):
    class Custom(keras.Sequential):
        def train_step(self, data):
            return {"loss": step(self, data)}

    model = Custom([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile()
    with np.testing.assert_raises_regex(TypeError, "(?s)" + message):
        model.fit(x, verbose=0)
"""
USES = {
    "tensorflow": """
import tensorflow as tf
rows = tf.data.Dataset.from_tensor_slices((x, y))
check(rows.batch(8).prefetch(1))
check(rows.filter(lambda *_: True).batch(8))  # Its length is unknown.
check(rows.batch(8).map(lambda x, y: (keras.layers.Rescaling(0.5)(2 * x), y)))
check(rows.batch(8).map(lambda x, y: (tf.sparse.from_dense(x), y)))
np.testing.assert_array_equal(keras.ops.convert_to_tensor(tf.sparse.from_dense(x)), x)

def gradient(model, x):
    with tf.GradientTape() as tape:
        loss = keras.ops.sum(model(x))
    return tape.gradient(loss, model.trainable_weights)

def loss(model, x):
    with keras_gpubackend.GradientTape():
        return tf.reduce_mean(model(x))

refused(gradient, "TensorFlow.*tape.gradient.loss.*keras_gpubackend.GradientTape")
refused(loss, "TensorFlow.*tf.reduce_mean.*keras.ops")
""",
    "torch": """
import torch
rows = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
check(torch.utils.data.DataLoader(rows, batch_size=8))
check(torch.utils.data.DataLoader(rows, batch_size=8, num_workers=1))  # It forks, with the device open.
np.testing.assert_array_equal(torch.from_dlpack(keras.ops.convert_to_tensor(x)), x)
np.testing.assert_array_equal(keras.ops.convert_to_tensor(torch.tensor(x).to_sparse()), x)
refused(lambda model, x: torch.mean(model(x)), "PyTorch.*torch.mean.*keras.ops")
""",
    "pandas": """
import pandas, scipy.sparse
check(pandas.DataFrame(x), y, batch_size=8)
check(scipy.sparse.csr_matrix(x), y, batch_size=8)
for value in (keras.ops.convert_to_tensor(x), keras.Variable(x)):
    pandas.testing.assert_frame_equal(pandas.DataFrame(value), pandas.DataFrame(x))
    pandas.testing.assert_series_equal(pandas.Series(value[:, 0]), pandas.Series(x[:, 0]))
""",
    "sklearn": """
from sklearn import linear_model, metrics, model_selection, preprocessing
labels = np.int32(y[:, 0] > 0)

def uses(x, labels):
    yield from model_selection.train_test_split(x, labels, stratify=labels, random_state=0)
    yield preprocessing.StandardScaler().fit_transform(x)
    yield model_selection.cross_val_score(linear_model.LogisticRegression(), x, labels, cv=2)
    yield metrics.confusion_matrix(labels, x[:, 0] > 0)
    yield metrics.roc_auc_score(labels, x[:, 0])

for make in (keras.ops.convert_to_tensor, lambda x: keras.Variable(x, dtype=x.dtype)):
    for actual, expected in zip(uses(make(x), make(labels)), uses(x, labels), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-6)
""",
}


@pytest.mark.parametrize("library", USES)
def test_data_from_other_libraries_trains_evaluates_and_predicts_as_arrays_do(library, tmp_path):
    need(library)
    (script := tmp_path / "script.py").write_text(SCRIPT + USES[library])
    done = rig.python(script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_a_missing_library_skips_its_test_but_fails_it_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="make loaders") as raised:
        need("no_such_library")
    assert raised.type is outcome
