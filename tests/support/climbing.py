"""A model whose weight is the number of its steps, so that each score is plain arithmetic."""

from pathlib import Path

import numpy as np

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras
from tests.support.files import list_checkpoints, read_json, step_in_name
from tests.support.models import constant_model


def climbing_model(**compile_arguments):
    """Each step of `climb` adds 1 to its weight."""
    model = constant_model(optimizer=keras.optimizers.SGD(1.0), **compile_arguments)
    model.set_weights([np.zeros((1, 1))])
    return model


def wanting(weight):
    """Returns data on which the loss is the model's distance from this weight."""
    return np.ones((2, 1), "float32"), np.full((2, 1), weight, "float32")


def climb(epochs, *more, model=None, steps=1, sets=None, validation_data=None, **settings):
    run = CallbackFactory.from_hyperparams({"run_dir": "run", **settings}, validation_sets=sets)
    return (model or climbing_model()).fit(
        np.ones((steps, 1)),
        np.full(steps, 999.0),
        batch_size=1,
        epochs=epochs,
        verbose=0,
        validation_data=validation_data,
        callbacks=[*more, *run],
    )


def saved():
    return list_checkpoints(Path("run/checkpoints"))


def saved_steps():
    return [step_in_name(path) for path in saved()]


def summary():
    return read_json("run/summary.json")


def best():
    return summary()["best"]["dataset"], summary()["best"]["step"]
