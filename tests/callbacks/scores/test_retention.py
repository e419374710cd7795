import math
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import WEIGHTS_SUFFIX, keras
from fitrig.callbacks.scores.retention import Retention
from tests.support.climbing import best, climb, climbing_model, saved_steps, wanting
from tests.support.files import list_checkpoints, read_json, step_in_name
from tests.support.models import constant_model, fit, keras_3_only, losses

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


def test_it_holds_across_a_resume_whose_hooks_are_called_by_hand():
    train(1, 5, keep_last=1)
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True, "keep_last": 1})
    model = constant_model()
    for each in callbacks:
        each.set_model(model)
        each.set_params({"epochs": 3, "steps": 1})
    calls = [("on_train_begin",), ("on_epoch_begin", 2), ("on_train_batch_begin", 0)]
    calls += [("on_train_batch_end", 0, {"loss": 1.0}), ("on_epoch_end", 2, {"val_loss": 7.0})]
    for hook, *arguments in [*calls, ("on_train_end",)]:
        for each in callbacks:
            getattr(each, hook)(*arguments)
    assert [step_in_name(path) for path in list_checkpoints(Path("run/checkpoints"))] == [1, 3]
    assert read_json("run/summary.json")["best"]["step"] == 1


def test_only_a_fresh_value_is_judged():
    # Steps 3 to 5 follow the good score of step 2, but were not validated themselves.
    assert train(1, None, 5, 7, steps=2, checkpoint_every=1, keep_best=2) == [2, 6, 8]


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_monitor_with_a_value_for_each_class_is_judged_by_their_mean(kind, warnings_logged):
    scores = [kind(each) for each in ([0.0, 9.0], [3.0, 2.0], [1.0, 7.0], [9.0, 9.0])]
    assert train(*scores[:2], keep_best=2) == [1, 2]
    assert train(*scores, keep_best=2) == [2, 3, 4]
    assert read_json("run/summary.json")["best"]["metrics"] == {"loss": 2.5}
    assert "val_loss has 2 values. Their mean is what is judged." in warnings_logged()[-1]


def test_a_monitor_that_is_an_array_of_one_number_or_is_not_finite():
    assert train(np.array(math.nan), np.array(1.0), math.inf, np.array(2.0), keep_best=1) == [2, 4]


def test_a_monitor_that_is_no_number_is_an_error_and_nothing_is_lost():
    with pytest.raises(
        ValueError, match="neither a number nor a number for each class, but 'good'"
    ):
        train("good", "bad", keep_best=1)
    assert len(list_checkpoints(Path("run/checkpoints"))) == 1


@pytest.mark.parametrize(("last", "kept"), [(None, [1, 2, 3, 4, 5, 6]), (1, [2, 4, 6])])
def test_with_no_score_to_go_by_none_that_might_be_the_best_is_deleted(last, kept):
    assert train(None, None, None, steps=2, checkpoint_every=1, keep_best=1, keep_last=last) == kept


@keras_3_only
def test_a_save_opens_no_earlier_checkpoint_and_does_not_grow(monkeypatch):
    class Many(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs.update({f"key_{number}": epoch / 7 for number in range(200)})

    opened, real = [], h5py.File.__init__
    monkeypatch.setattr(h5py.File, "__init__", lambda *a, **k: opened.append(1) or real(*a, **k))
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "keep_last": 39})
    fit(
        constant_model(), [1], [Many(), keras.callbacks.CSVLogger("log.csv"), *callbacks], epochs=40
    )
    sizes = [path.stat().st_size for path in list_checkpoints(Path("run/checkpoints"))]
    assert (len(sizes), len(set(sizes))) == (39, 1)
    assert len(opened) < 5


def test_a_training_value_can_be_the_monitor():
    assert train(None, None, None, keep_best=1, monitor="loss") == [1, 3]


def test_a_misspelt_monitor_is_an_error_and_nothing_is_lost():
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "monitor": "va_loss"})
    with pytest.raises(ValueError, match="Did you mean 'val_loss'"):
        fit(constant_model(), [1], callbacks, epochs=3, validation_data=losses([1]))
    assert len(list_checkpoints(Path("run/checkpoints"))) == 1


@pytest.mark.parametrize("monitor", ["val_losss", "val_glossary_match", "val_neg_loss"])
def test_a_monitor_whose_direction_is_in_doubt_is_refused_before_a_step(monitor):
    with pytest.raises(ValueError, match="Set monitor_mode"):
        climb(1, monitor=monitor)
    assert not Path("run").exists()


@keras_3_only
def test_the_metric_itself_tells_the_direction():
    model = climbing_model(metrics=[keras.metrics.MeanAbsoluteError(name="accuracy_miss")])
    climb(4, model=model, validation_data=wanting(2), monitor="val_accuracy_miss", keep_best=1)
    assert saved_steps() == [2, 4]


def test_a_callback_in_extra_can_give_the_monitor():
    class Dice(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["val_dice"] = [0.4, 0.7, 0.5][epoch]

    settings = {"run_dir": "run", "monitor": "val_dice", "monitor_mode": "max", "keep_best": 1}
    fit(constant_model(), [1], CallbackFactory.from_hyperparams(settings, extra=[Dice()]), epochs=3)
    assert saved_steps() == [2, 3]


@pytest.mark.parametrize("period", ["10min", 0])
def test_the_best_validations_are_saved_whatever_the_period(period):
    climb(7, validation_data=wanting(3.25), keep_best=2, checkpoint_every=period)
    assert (best(), saved_steps()) == (("validation", 3), [3, 4, 7])


def test_scores_on_new_validation_data_are_not_compared_with_the_old():
    model, settings = climbing_model(), {"keep_best": 1, "resume": True}
    climb(3, model=model, validation_data=wanting(2), **settings)
    climb(3, model=model, validation_data=wanting(5.25), **settings)
    # The first call's best stays, and so does its end.
    assert (best(), saved_steps()) == (("validation", 5), [2, 3, 5, 6])


def test_files_that_the_run_did_not_write_are_never_deleted():
    train(1, 1, run_dir="other")
    train(9, 9, 9, keep_last=1)
    folder = Path("run/checkpoints")
    shutil.copy(f"other/checkpoints/step_00000002_epoch_2{WEIGHTS_SUFFIX}", folder)
    constant_model().save_weights(str(folder / f"step_00000000{WEIGHTS_SUFFIX}"))
    (folder / "notes.txt").touch()
    assert train(9, 9, 9, 1, keep_last=1) == [0, 2, 4]
    assert (folder / "notes.txt").exists()
