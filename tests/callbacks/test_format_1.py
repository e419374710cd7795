"""A script's run directory of format 1, from each stack."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.checkpoint.format import read_metadata, verify
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support.files import read_json, read_rows, snapshot
from tests.support.models import blobs, keras_3_only, learning_model
from tests.support.processes import ROOT
from tests.support.resuming import complaints

FIXTURES = ROOT / "tests/fixtures/format_1"
OWN, OTHER = ("keras_2", "keras_3") if IS_KERAS_2 else ("keras_3", "keras_2")


def train(run_dir, epochs):
    model = learning_model(2, keras.optimizers.Adam(0.05))
    hyperparams = {"run_dir": str(run_dir), "resume": True, "log_every": 3}
    stopping = keras.callbacks.EarlyStopping(patience=2)  # With none, Keras 2.6 stops at once.
    callbacks = [stopping, *CallbackFactory.from_hyperparams(hyperparams)]
    model.fit(*blobs(), 10, epochs, 0, callbacks, validation_data=blobs(), shuffle=False)
    return model


@pytest.mark.parametrize("stack", [OWN, OTHER])
def test_it_opens(stack):
    (path,) = (FIXTURES / stack / "checkpoints").iterdir()
    assert verify(path)
    assert (read_metadata(path)["step"], read_metadata(path)["epoch"]) == (4, 1)
    if stack == OWN or not IS_KERAS_2:  # Keras 2.6 cannot load a file of Keras 3's.
        model = learning_model()
        model.load_weights(str(path))
        expected = read_json(FIXTURES / stack / "summary.json")["best"]["metrics"]
        assert model.evaluate(*blobs(), verbose=0, return_dict=True) == pytest.approx(
            expected, 1e-5
        )


@pytest.mark.parametrize(
    "run", [f"format_1/{OWN}", pytest.param("with_history_log", marks=keras_3_only)]
)
def test_it_resumes_on_its_own_stack(run):
    model = train(shutil.copytree(FIXTURES.parent / run, "run"), epochs=3)
    scores = [row["metrics"]["loss"] for row in read_rows("run/validation.jsonl")]
    assert (model.history.epoch, model.history.history["val_loss"]) == ([0, 1, 2], scores)
    weights = np.concatenate([each.ravel() for each in model.get_weights()])
    np.testing.assert_allclose(weights, read_json(FIXTURES / f"{OWN}.json"), atol=1e-4)
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [4]
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == list(range(1, 13))


def test_the_other_stack_refuses_it_by_name_and_changes_nothing():
    before = snapshot(shutil.copytree(FIXTURES / OTHER, OTHER))
    with pytest.raises(ValueError, match=f"Keras {OTHER[-1]}.* wrote it"):
        train(OTHER, epochs=3)
    assert snapshot(Path(OTHER)).items() >= before.items()


def train_on_a_stream(run_dir, *more):
    """One epoch of 7 steps. With no run directory, stock Keras trains it."""
    x, y = blobs()
    stream = ((x[at % 40 :][:5], y[at % 40 :][:5]) for at in itertools.count(0, 5))
    hyperparams = {"run_dir": str(run_dir), "resume": True, "checkpoint_every": 0}
    callbacks = [*more, *CallbackFactory.from_hyperparams(hyperparams)] if run_dir else []
    model = learning_model(1, keras.optimizers.Adam(0.05))
    model.fit(stream, steps_per_epoch=7, shuffle=False, verbose=0, callbacks=callbacks)
    return model


@keras_3_only
@pytest.mark.parametrize("run", ["with_data_position", "without_data_position"])
def test_it_resumes_inside_an_epoch(run, warnings_logged):
    resumed = train_on_a_stream(shutil.copytree(FIXTURES.parent / "inside_an_epoch" / run, "run"))
    stock = train_on_a_stream(None)
    for weight, expected in zip(resumed.get_weights(), stock.get_weights()):
        np.testing.assert_allclose(weight, expected, atol=1e-4)
    assert resumed.history.history["loss"] == pytest.approx(stock.history.history["loss"], 1e-4)
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [3]
    said = [each for each in complaints(warnings_logged) if "last bits" not in each]
    assert ["does not say in which order" in each for each in said] == [True] * ("out" in run)
