import math
import shutil
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.checkpoint.names import list_checkpoints, step_in_name
from fitrig.callbacks.checkpoint.retention import Retention
from fitrig.callbacks.runtime.stack import WEIGHTS_SUFFIX, keras
from tests.support.files import read_json
from tests.support.models import constant_model, fit, losses

SCORES = {1: 5.0, 2: 1.0, 3: 1.0, 4: math.nan, 6: 3.0}


@pytest.mark.parametrize(
    ("last", "best", "mode", "kept"),
    [
        (None, None, "min", {1, 2, 3, 4, 5, 6, 7}),
        (2, None, "min", {2, 6, 7}),
        (None, 3, "min", {2, 3, 6, 7}),
        (1, 1, "max", {1, 7}),
        (9, 9, "max", {1, 2, 3, 4, 5, 6, 7}),
    ],
)
def test_what_is_kept(last, best, mode, kept):
    assert Retention(last, best).kept(range(1, 8), SCORES, mode) == kept


class Scores(keras.callbacks.Callback):
    def __init__(self, *values):
        super().__init__()
        self.values = values

    def on_epoch_end(self, epoch, logs=None):
        if self.values[epoch] is not None:
            logs["val_loss"] = self.values[epoch]


def train(*scores, run_dir="run", steps=1, **hyperparams):
    callbacks = CallbackFactory.from_hyperparams(
        {"run_dir": run_dir, "resume": True, **hyperparams}
    )
    fit(constant_model(), [1] * steps, [Scores(*scores), *callbacks], epochs=len(scores))
    return [step_in_name(path) for path in list_checkpoints(Path(run_dir, "checkpoints"))]


def test_it_holds_across_restarts():
    assert train(5, 1, 4, keep_last=1, keep_best=2) == [2, 3]
    assert train(5, 1, 4, 2, 9, 9, keep_last=1, keep_best=2) == [2, 4, 6]
    assert read_json("run/summary.json")["best"]["metrics"] == {"loss": 1}


def test_only_a_fresh_value_is_judged():
    # Steps 3 to 5 follow the good score of step 2, but were not validated themselves.
    assert train(1, None, 5, 7, steps=2, checkpoint_every=1, keep_best=2) == [2, 6, 8]


def test_a_training_value_can_be_the_monitor():
    assert train(None, None, None, keep_best=1, monitor="loss") == [1, 3]


def test_a_misspelt_monitor_is_an_error_and_nothing_is_lost():
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "monitor": "val_losss"})
    with pytest.raises(ValueError, match="Did you mean 'val_loss'"):
        fit(constant_model(), [1], callbacks, epochs=3, validation_data=losses([1]))
    assert len(list_checkpoints(Path("run/checkpoints"))) == 1


def test_files_that_the_run_did_not_write_are_never_deleted():
    train(1, 1, run_dir="other")
    train(9, 9, 9, keep_last=1)
    folder = Path("run/checkpoints")
    shutil.copy(f"other/checkpoints/step_00000002_epoch_2{WEIGHTS_SUFFIX}", folder)
    constant_model().save_weights(str(folder / f"step_00000000{WEIGHTS_SUFFIX}"))
    (folder / "notes.txt").touch()
    assert train(9, 9, 9, 1, keep_last=1) == [0, 2, 4]
    assert (folder / "notes.txt").exists()
