"""The runs that each release wrote from a script. Each was stopped in its second epoch."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from tests.support.files import read_json, read_rows
from tests.support.models import blobs, jax_only, learning_model, set_seed
from tests.support.processes import ROOT

FIXTURES = ROOT / "tests/fixtures"
RELEASES = ["release_0_2", "release_0_3"]
OWN = "keras_2" if IS_KERAS_2 else BACKEND


def train(run_dir, *more, **settings):
    """Three epochs of 4 steps. On Keras 3 a batch of NaN comes second in each, and is skipped."""
    set_seed()
    x, y = blobs()
    callbacks = []
    if run_dir and not IS_KERAS_2:
        x, y = np.insert(x, 10, np.full((10, 4), np.nan), 0), np.insert(y, 10, [0] * 10)
        settings.update(on_spike="skip", validate_every=3, keep_last=1)
    if run_dir:
        settings.update(run_dir=str(run_dir), resume=True, log_every=3)
        callbacks = [*more, *CallbackFactory.from_hyperparams(settings)]
    model = learning_model(optimizer=keras.optimizers.Adam(0.05))
    model.fit(x, y, 10, 3, 0, callbacks, validation_data=blobs(), shuffle=False)
    return model


def train_an_adapter(run_dir, *more):
    """One epoch of 200 steps with LoRA, on a shuffled tf.data pipeline."""
    import tensorflow as tf

    set_seed()
    wide = keras.layers.Dense(1024, "tanh", name="wide")
    model = keras.Sequential([keras.Input((4,)), wide, keras.layers.Dense(1, name="head")])
    wide.enable_lora(1)
    model.compile(keras.optimizers.SGD(0.002), "mse")
    data = tf.data.Dataset.from_tensor_slices(blobs(400)).shuffle(20).batch(2)
    settings = {"resume": True, "layer_stats_every": 50, "checkpoint_format": "trainable"}
    listed = CallbackFactory.from_hyperparams({**settings, "run_dir": run_dir}) if run_dir else []
    model.fit(data, verbose=0, callbacks=[*more, *listed])
    return model


def assert_ends_as_stock_keras(model):
    stock = train(None)
    for weight, expected in zip(model.get_weights(), stock.get_weights()):
        np.testing.assert_allclose(weight, expected, atol=1e-4)
    assert model.history.history["val_loss"] == pytest.approx(
        stock.history.history["val_loss"], 1e-3
    )


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("run", [OWN, pytest.param("orbax", marks=jax_only)])
def test_it_resumes(release, run):
    settings = {"checkpoint_format": "orbax"} if run == "orbax" else {}
    assert_ends_as_stock_keras(train(shutil.copytree(FIXTURES / release / run, "run"), **settings))
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [
        4 if IS_KERAS_2 else 7
    ]
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == list(range(1, 13))
    if not IS_KERAS_2:
        assert [row["step"] for row in read_rows("run/incidents.jsonl")] == [2, 6, 10]


@pytest.mark.skipif(BACKEND != "jax", reason="JAX wrote it")
@pytest.mark.parametrize("fixture", ["manifest_2", *(f"{each}/bucket" for each in RELEASES)])
def test_it_resumes_from_a_bucket(capsys, fixture):
    bucket = Path(shutil.copytree(FIXTURES / fixture, "bucket")).absolute()
    assert_ends_as_stock_keras(train(f"file://{bucket}"))
    assert "Resuming from step_00000007" in capsys.readouterr().out
    (steps,) = Path("runs").glob(".buckets/*/run/steps.jsonl")
    assert [row["step"] for row in read_rows(steps)] == list(range(1, 13))


@pytest.mark.skipif(OWN != "tensorflow", reason="TensorFlow wrote it")
def test_a_run_with_its_frozen_weights_apart_resumes():
    resumed = train_an_adapter(shutil.copytree(FIXTURES / "release_0_3/trainable", "run"))
    for weight, expected in zip(resumed.get_weights(), train_an_adapter(None).get_weights()):
        np.testing.assert_allclose(weight, expected, atol=1e-4)
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [170]
    assert [row["step"] for row in read_rows("run/layers.jsonl")][::2] == [50, 100, 150, 200]
