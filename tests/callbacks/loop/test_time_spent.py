"""Where a run's time goes, by a clock that only the test moves."""

import time

import numpy as np

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.checkpoint.snapshots import Snapshots
from fitrig.callbacks.compat.version import keras
from tests.support.files import read_json
from tests.support.models import constant_model, fit


def test_each_activity_is_counted_once_over_a_resume(monkeypatch):
    """Real time is a few seconds, and is lost in the rounding to thousands."""
    ahead, clock, take = [0], time.perf_counter, Snapshots.take
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + ahead[0])

    def spend(thousands):
        ahead[0] += 1000 * thousands

    monkeypatch.setattr(Snapshots, "take", lambda *arguments: spend(7) or take(*arguments))

    class Slow(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            spend(3)

        def on_test_batch_begin(self, batch, logs=None):
            spend(5)

    for epochs in (1, 2):
        callbacks = [*CallbackFactory.from_hyperparams({"run_dir": "a", "resume": True}), Slow()]
        validation = np.ones((1, 1)), np.ones((1, 1))
        fit(constant_model(), [1, 1], callbacks, epochs=epochs, validation_data=validation)
    spent = read_json("a/summary.json")["time_spent"]
    thousands = {key: round(seconds / 1000) for key, seconds in spent.items() if seconds > 500}
    assert thousands == {"callbacks": 2 * 3, "validation": 2 * 5, "checkpoints": 2 * 7}
    assert spent["restarts"] > 0
    assert spent["compilation"] > 0
