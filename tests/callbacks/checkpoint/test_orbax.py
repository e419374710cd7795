"""The format "orbax", in one process. tests/callbacks/workers has it in several."""

import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from fitrig.callbacks import CallbackFactory, DivergedError
from fitrig.callbacks.checkpoint.format import read_metadata
from fitrig.callbacks.compat.version import BACKEND, keras
from fitrig.callbacks.storage.checksums import INDEX
from tests.support.files import list_checkpoints, read_json, read_rows
from tests.support.models import blobs, jax_only, learning_model, weights_of
from tests.support.processes import ROOT
from tests.support.resuming import (
    Script,
    after_executions,
    complaints,
    dropout_model,
    in_validation,
)

FIXTURE = ROOT / "tests/fixtures/format_2/orbax"


def train(run_dir="run", epochs=3, optimizer=None, more=(), **settings):
    model = learning_model(optimizer=optimizer or keras.optimizers.Adam(0.05))
    settings = {"run_dir": str(run_dir), "resume": True, "checkpoint_format": "orbax", **settings}
    callbacks = [*more, *CallbackFactory.from_hyperparams(settings)] if run_dir else []
    model.fit(*blobs(), 10, epochs, 0, callbacks, validation_data=blobs(), shuffle=False)
    return model


def saved():
    return list_checkpoints(Path("run/checkpoints"))


@jax_only
def test_a_resume_is_exact(warnings_logged):
    def make():
        x, y = blobs()
        return dropout_model(), {"x": x, "y": y, "batch_size": 10, "validation_data": (x, y)}

    Script(make, checkpoint_format="orbax").check(after_executions(2), in_validation())
    assert complaints(warnings_logged) == []


@jax_only
def test_a_crash_while_one_is_replaced_leaves_the_old_one(monkeypatch):
    real = os.replace

    def crash(source, target):
        if Path(source).name == ".partial-step_00000004_epoch_1.orbax":
            raise KeyboardInterrupt
        real(source, target)

    with pytest.raises(SystemExit):
        train(more=[in_validation()])
    with monkeypatch.context() as patches:
        patches.setattr(os, "replace", crash)
        with pytest.raises(KeyboardInterrupt):
            train()  # The epoch's end saves the same step again.
    assert weights_of(train()) == weights_of(train(""))
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [4, 4]
    assert len(saved()) == 3


@jax_only
def test_retention_the_best_and_finding_it():
    from fitrig.training import find_checkpoint

    train(epochs=4, keep_last=1, keep_best=1, monitor="val_loss", monitor_mode="max")
    names = ["step_00000004_epoch_1.orbax", "step_00000016_epoch_4.orbax"]
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == names
    assert [find_checkpoint("run", name).name for name in ("best", "last", names[0])] == [
        *names,
        names[0],
    ]
    assert [row["step"] for row in read_rows("run/validation.jsonl")] == [4, 8, 12, 16]


@jax_only
@pytest.mark.parametrize("damage", ["a byte", "a shard", "the index"])
def test_a_damaged_one_is_passed_over_and_set_aside(damage, warnings_logged):
    expected = weights_of(train())
    newest = saved()[-1]
    files = read_metadata(newest)["files"]
    largest = newest / max(files, key=files.get)
    if damage == "a byte":
        largest.write_bytes(largest.read_bytes()[:-1] + bytes([largest.read_bytes()[-1] ^ 1]))
    else:
        (largest if damage == "a shard" else newest / INDEX).unlink()
    assert weights_of(train()) == expected
    (warning,) = warnings_logged()
    assert f"{newest.name} is damaged" in warning
    assert Path("run/checkpoints/set_aside", newest.name).is_dir()


@jax_only
def test_load_weights_gives_the_averages_and_a_resume_the_raw_weights():
    def averaging():
        return keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)

    model = train(epochs=1, optimizer=averaging())
    expected = weights_of(model)
    model.set_weights([0 * each for each in model.get_weights()])
    model.load_weights(saved()[-1].absolute())
    assert weights_of(model) == expected
    assert weights_of(train(optimizer=averaging())) == weights_of(train("", optimizer=averaging()))


@jax_only
def test_a_run_can_change_its_format():
    train(epochs=1, checkpoint_format="h5")
    assert read_json("run/summary.json")["format_version"] == 1
    train(epochs=2)
    assert weights_of(train(checkpoint_format="h5")) == weights_of(train(""))
    assert [path.suffix for path in saved()] == [".h5", ".orbax", ".h5"]
    assert read_json("run/summary.json")["format_version"] == 2


@jax_only
def test_weights_that_are_not_finite_are_not_saved():
    class Spoil(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.weights[1].assign(self.model.weights[1] + (np.nan if epoch else 0))

    with pytest.raises(DivergedError, match="hidden/bias is not finite"):
        train(epochs=2, more=[Spoil()])
    assert len(saved()) == 1


@jax_only
def test_h5_names_it_when_the_host_has_no_room(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=100)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(ValueError, match="Set checkpoint_format to 'orbax'"):
        train(checkpoint_format="h5")
    assert len(read_rows("run/steps.jsonl")) == 1


@jax_only
def test_the_first_run_of_this_format_resumes():
    model = train(shutil.copytree(FIXTURE, "run"))
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [4]
    for ours, stock in zip(model.get_weights(), train("").get_weights()):
        np.testing.assert_allclose(ours, stock, atol=1e-4)


def test_a_format_that_cannot_be_used_is_refused_at_once():
    with pytest.raises(ValueError, match="must be 'h5', 'orbax' or 'trainable', not 'zip'"):
        CallbackFactory.from_hyperparams({"checkpoint_format": "zip"})
    if BACKEND != "jax":
        with pytest.raises(ValueError, match="needs Keras on JAX"):
            CallbackFactory.from_hyperparams({"checkpoint_format": "orbax"})
