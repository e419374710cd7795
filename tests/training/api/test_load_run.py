"""Reading a script's run in Python, and loading and exporting its model without the script."""

import math
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.training import export, find_checkpoint, load_run, validate
from tests.support.climbing import climb, climbing_model, wanting
from tests.support.command_line import run_here
from tests.support.models import blobs, learning_model, on_one_backend, weights_of
from tests.support.processes import ROOT


def trained(model, x, y, run_dir="run"):
    callbacks = CallbackFactory.from_hyperparams({"run_dir": run_dir})
    model.fit(x, y, verbose=0, callbacks=callbacks, validation_data=(x, y))
    return load_run(callbacks)


def test_rows_are_apart_and_the_best_model_needs_no_script(capsys):
    bleu = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(bleu=math.inf))
    climb(3, bleu, validation_data=wanting(2), width=7)
    validate(climbing_model(), "run", *wanting(5), name="other")
    run = load_run("run")
    assert (run.path, run.config["width"]) == (Path("run").absolute(), 7)
    assert (
        [row["loss"] for row in run.steps]
        == [row["loss"] for row in run.metrics]
        == [999, 998, 997]
    )
    keys = ("step", "val_loss", "other/loss", "bleu")
    assert [[row[key] for key in keys] for row in run.validation] == [
        [step, abs(step - 2), 5 - step, math.inf] for step in (1, 2, 3)
    ]
    assert run.load_model().evaluate(*wanting(9), verbose=0) == 7
    assert run.load_model("last").get_weights() == [3]
    assert run_here("export", "run") == 0
    assert keras.saving.load_model("run/export/keras/model.keras").get_weights() == [2]
    assert run_here("export", "run", "--format=onnx") == 2
    assert "exported only as keras" in capsys.readouterr().err


class Scale(keras.layers.Layer):
    def __init__(self, by, api_key=None, **named):
        super().__init__(**named)
        self.by = by

    def call(self, x):
        return self.by * x


class Own(keras.Model):
    def __init__(self, **named):
        super().__init__(**named)
        self.last = keras.layers.Dense(1)

    def call(self, x):
        return self.last(x)


def with_layer(layer):
    model = keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_a_model_of_ones_own_says_what_to_pass():
    x, y = blobs(8)
    model = Own()
    model.compile("adam", lambda wanted, got: keras.ops.mean(got**2))
    run = trained(model, x, y)
    with pytest.raises(ValueError, match=r"Own.*custom_objects"):
        run.load_model()
    assert weights_of(run.load_model(custom_objects={"Own": Own})) == weights_of(model)


@on_one_backend
def test_no_code_of_a_run_is_run_unasked_and_no_secret_is_kept():
    x, y = blobs(8)
    run = trained(model := with_layer(keras.layers.Lambda(lambda x: 2 * x)), x, y)
    with pytest.raises(ValueError, match="safe_mode=False"):
        run.load_model()
    assert np.array_equal(run.load_model(safe_mode=False)(x), model(x))
    run = trained(model := with_layer(Scale(3, api_key="hunter2hunter2")), x, y, "keyed")
    with pytest.raises(ValueError, match=r"held a secret.*model="):
        run.load_model(custom_objects={"Scale": Scale})
    assert weights_of(run.load_model(model=with_layer(Scale(3)))) == weights_of(model)


@on_one_backend
def test_a_vocabulary_and_a_normalization_come_back():
    words, norm = keras.layers.IntegerLookup(), keras.layers.Normalization(axis=None)
    x = np.array([[7], [7], [300], [52]])
    words.adapt(x)
    norm.adapt(np.array([0.0, 4.0]))
    table = keras.layers.Embedding(4, 2, keras.initializers.Constant(np.arange(8.0).reshape(4, 2)))
    model = keras.Sequential([keras.Input((1,), dtype="int64"), words, table, norm])
    model.compile("sgd", "mse")
    run = trained(model, x, np.zeros((4, 1, 2)))
    exported = keras.saving.load_model(export("run").path / "model.keras")
    assert np.array_equal(run.load_model()(x), model(x))
    assert np.array_equal(exported(x), model(x))


@on_one_backend
def test_a_list_names_its_run_and_an_old_run_opens():
    callbacks = CallbackFactory.from_hyperparams()
    (model := learning_model()).fit(*blobs(8), verbose=0, callbacks=callbacks)
    assert validate(model, callbacks, *blobs(8)).best_path == find_checkpoint(callbacks)
    with pytest.raises(ValueError, match="its list from from_hyperparams"):
        load_run([])
    shutil.copytree(ROOT / "tests/fixtures/release_0_2/harness", "old")
    old = load_run("old")
    assert all("loss" in row and "val_loss" not in row for row in old.metrics)
    assert [row["checkpoint"] for row in old.validation if "val_loss" in row]
