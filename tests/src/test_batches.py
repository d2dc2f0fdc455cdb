"""Batches that are gathered ahead, on another thread."""

import threading

import keras
import numpy as np
import pytest

from keras_gpubackend.src.trainer import batches
from tests.support.rig import small_model


@pytest.fixture
def gathered(kernel_device, monkeypatch):
    """Take the device for a GPU and any batch for large. Return the thread that gathers each array's rows."""
    threads, rows = [], batches.Batches._rows

    def note(self, array, indices):
        threads.append(threading.current_thread())
        return rows(self, array, indices)

    monkeypatch.setattr(kernel_device.driver, "is_gpu", True)
    monkeypatch.setattr(batches, "PREFETCH_BYTES", 1)
    monkeypatch.setattr(batches.Batches, "_rows", note)
    return threads


def results(**options):
    model, x, y = small_model()
    x = np.asfortranarray(x, "float64")
    history = model.fit(x, y, batch_size=2, epochs=2, verbose=0, **options).history
    return history, model.evaluate(x, y, 2, verbose=0), model.predict(x, 2, verbose=0)


def test_only_large_batches_for_a_gpu_are_gathered_ahead_and_the_results_are_the_same(
    gathered, kernel_device, monkeypatch
):
    ahead = results()
    assert len(gathered) == 8 * (2 + 2 + 2 + 1)
    assert gathered.count(threading.current_thread()) == 2 + 2 + 2 + 1  # The first batch of each pass.
    for owner, name, value in ((batches, "PREFETCH_BYTES", 2**20), (kernel_device.driver, "is_gpu", False)):
        gathered.clear()
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            np.testing.assert_equal(results(), ahead)
        assert set(gathered) == {threading.current_thread()}


def test_arrays_that_change_between_epochs_are_seen_as_they_then_are(gathered):
    model, x, y = small_model()
    spoil = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: x[8:10].fill(np.nan))
    options = {"steps_per_epoch": 4, "shuffle": False, "callbacks": [spoil], "verbose": 0}
    assert np.isnan(model.fit(x, y, batch_size=2, epochs=2, **options).history["loss"]).tolist() == [0, 1]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_in_gathering_comes_after_the_steps_before_it_and_leaves_no_thread(
    gathered, error, monkeypatch
):
    rows = batches.Batches._rows

    def fail(self, array, indices):
        if indices.start == 6:
            raise error
        return rows(self, array, indices)

    monkeypatch.setattr(batches.Batches, "_rows", fail)
    model, x, y = small_model()
    with pytest.raises(error):
        model.fit(x, y, batch_size=2, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 3
    for thread in threading.enumerate():
        if thread.name == "next batch":
            thread.join(60)
            assert not thread.is_alive()


def test_a_generator_runs_on_the_callers_thread_and_no_further_than_without_a_gpu(gathered, kernel_device):
    def taken():
        threads = []

        def endless():
            while True:
                threads.append(threading.current_thread())
                yield x[:2], y[:2]

        model.fit(endless(), steps_per_epoch=5, shuffle=False, verbose=0)
        return threads

    model, x, y = small_model()
    on_a_gpu, kernel_device.driver.is_gpu = taken(), False
    assert on_a_gpu == taken() == [threading.current_thread()] * 5
