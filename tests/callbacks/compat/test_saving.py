"""Checkpoints on a Keras whose private saving code has changed."""

import functools
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.checkpoint.format import verify
from fitrig.callbacks.compat import saving
from fitrig.callbacks.compat.version import keras
from tests.support.files import list_checkpoints
from tests.support.models import blobs, keras_3_only, learning_model, weights_of

pytestmark = keras_3_only
ARGUMENTS = {"batch_size": 10, "shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def _with_another_signature(monkeypatch):
    """Keras's own calls pass `visited_saveables` by name, and so still work."""
    from keras.src.saving import saving_lib

    stock = saving_lib._save_state

    def save_state(saveable, weights_store, assets_store, inner_path, *, visited_saveables):
        return stock(saveable, weights_store, assets_store, inner_path, visited_saveables)

    monkeypatch.setattr(saving_lib, "_save_state", save_state)
    monkeypatch.setattr(saving, "_notices", type(saving._notices)())


@pytest.mark.parametrize("use_ema", [False, True])
def test_a_run_is_still_saved_and_resumed_exactly(use_ema, warnings_logged):
    adam = functools.partial(keras.optimizers.Adam, 0.05, use_ema=use_ema)
    unbroken, first, second, loaded = (learning_model(optimizer=adam()) for _ in range(4))
    unbroken.fit(*blobs(), epochs=3, **ARGUMENTS)
    for model, epochs in ((first, 1), (second, 3)):
        callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True})
        model.fit(*blobs(), epochs=epochs, callbacks=callbacks, **ARGUMENTS)
    assert weights_of(second) == weights_of(unbroken)
    paths = list_checkpoints(Path("run/checkpoints"))
    assert [verify(path).metadata["step"] for path in paths] == [4, 8, 12]
    loaded.load_weights(paths[-1])
    np.testing.assert_equal(loaded.get_weights(), unbroken.get_weights())
    assert ["go through save_weights" in each for each in warnings_logged()] == [True]


def test_the_layers_that_save_anything_are_still_found():
    model = learning_model()
    assert list(saving.saved_layers(model).values()) == [e for e in model.layers if e.weights]
