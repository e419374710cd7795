"""A stored run that has a description, its callbacks' attributes, and a list in its history log."""

import shutil

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras
from tests.support.models import blobs, keras_3_only, learning_model
from tests.support.processes import ROOT

pytestmark = keras_3_only


class Decays(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rates, self.sums = [0.1], np.zeros(2)

    def on_train_batch_begin(self, batch, logs=None):
        self.rates.append(self.rates[-1] * 0.9)
        self.sums += [1, batch]
        self.model.optimizer.learning_rate = self.rates[-1]


def train(run_dir, *more, epochs=4, batch_size=10):
    model, decays = learning_model(optimizer=keras.optimizers.SGD(0.1)), Decays()
    keras.utils.set_random_seed(0)
    settings = {"run_dir": str(run_dir), "resume": True, "keep_last": 1}
    line = CallbackFactory.from_hyperparams(settings) if run_dir else []
    model.fit(*blobs(), batch_size, epochs, 0, [decays, *more, *line], shuffle=False)
    return np.concatenate([each.ravel() for each in model.get_weights()]), decays


def test_it_resumes_and_refuses_another_experiment():
    shutil.copytree(ROOT / "tests/fixtures/described", "run")
    with pytest.raises(ValueError, match="batch_size was 10 and is now 20"):
        train("run", batch_size=20)
    (weights, decays), (stock_weights, stock) = train("run"), train(None)
    assert (decays.rates, decays.sums.tolist()) == (stock.rates, [16, 24])
    np.testing.assert_allclose(weights, stock_weights, atol=1e-5)
