"""`resume` under Keras's own `fit`."""

import signal
from pathlib import Path

import pytest
import wandb

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import IS_KERAS_2, keras
from tests.support.custom_models import OwnTracker
from tests.support.files import list_checkpoints, read_json, read_rows, snapshot, step_in_name
from tests.support.models import (
    Raiser,
    Signaller,
    batches,
    blobs,
    constant_model,
    fit,
    keras_3_only,
    learning_model,
    losses,
    weights_of,
)
from tests.support.resuming import as_a_new_process
from tests.support.wandb_files import offline_runs


def callbacks_for(run_dir="run", **hyperparams):
    return CallbackFactory.from_hyperparams({"run_dir": run_dir, "resume": True, **hyperparams})


def train(run_dir="run", die_after=None, epochs=4, extra=(), **hyperparams):
    """Trains 4 steps an epoch in 2 executions, and dies after the given number of executions."""
    model = learning_model(2, keras.optimizers.Adam(0.05), dropout=0 if IS_KERAS_2 else 0.3)
    callbacks = [*callbacks_for(run_dir, **hyperparams), *extra, Raiser(KeyError(), die_after or 0)]
    arguments = {"batch_size": 10, "shuffle": False, "verbose": 0, "validation_data": blobs(9)}
    try:
        model.fit(*blobs(), epochs=epochs, callbacks=callbacks, **arguments)
    except KeyError:
        assert die_after
    return model


def steps_of(folder):
    return [step_in_name(path) for path in list_checkpoints(Path(folder))]


def about_this_run(warnings_logged):
    """Leaves out what Keras 2.6 gets at every start."""
    return [each for each in warnings_logged() if "can resume only from an epoch's end" not in each]


def windows(run_dir):
    rows = read_rows(f"{run_dir}/metrics.jsonl")
    return [[row.get(key) for key in ("step", "epoch", "loss", "val_loss")] for row in rows]


def test_the_total_of_steps_the_weights_and_the_logs_are_those_of_an_unbroken_run(warnings_logged):
    settings = {"log_every": 3, "checkpoint_every": 2}
    unbroken = train("unbroken", **settings)
    train(die_after=4, **settings)
    with Path("run/steps.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    resumed = train(**settings)
    assert int(resumed.optimizer.iterations.numpy()) == 16
    assert weights_of(resumed) == weights_of(unbroken)
    for key in ("loss", "val_loss"):
        assert resumed.history.history[key] == unbroken.history.history[key]
    assert Path("run/steps.jsonl").read_text() == Path("unbroken/steps.jsonl").read_text()
    assert windows("run") == [pytest.approx(row) for row in windows("unbroken")]
    assert read_json("run/summary.json")["best"]["metrics"]["loss"] == min(
        unbroken.history.history["val_loss"]
    )


@keras_3_only
def test_a_checkpoint_at_which_a_callback_failed_is_set_aside(warnings_logged):
    train(die_after=4, checkpoint_every=2)
    train(checkpoint_every=2)
    assert steps_of("run/checkpoints/set_aside") == [8]
    (warning,) = warnings_logged()
    assert "step_00000008_epoch_2.weights.h5 is passed over: a callback failed at it" in warning
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [6]
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == list(range(1, 17))


@pytest.fixture
def only_from_epoch_ends(monkeypatch):
    """Keras 2.6 as it is, or a Keras 3 that has given its loop's generator another name."""
    if not IS_KERAS_2:
        from keras.src.trainers.epoch_iterator import EpochIterator

        def iterate(self, executions=EpochIterator._enumerate_iterator):
            self._epoch_iterator = executions(self)
            return self

        monkeypatch.setattr(EpochIterator, "__iter__", iterate)
        monkeypatch.delattr(EpochIterator, "_enumerate_iterator")


@pytest.mark.usefixtures("only_from_epoch_ends")
@pytest.mark.slow
def test_a_keras_that_cannot_begin_inside_an_epoch_loses_at_most_one(warnings_logged):
    train(die_after=5, checkpoint_every=10)
    (warning,) = warnings_logged()
    assert (
        "this run can resume only from an epoch's end, where it now always saves, because"
        in warning
    )
    assert ("Keras 2.6" if IS_KERAS_2 else "has no `_enumerate_iterator`") in warning
    assert steps_of("run/checkpoints") == [4, 8, 10]
    resumed = train(checkpoint_every=10)
    assert [each["step"] for each in read_json("run/summary.json")["resumes"]] == [8]
    assert weights_of(resumed) == weights_of(train("unbroken"))


@pytest.mark.usefixtures("only_from_epoch_ends")
def test_a_run_that_must_start_again_says_so(warnings_logged):
    with pytest.raises(SystemExit):
        train(extra=[Signaller("on_train_batch_begin", signal.SIGTERM)])
    train()
    *_, passed_over, again = warnings_logged()
    assert "is passed over: it was saved inside an epoch" in passed_over
    assert "run has no checkpoint to resume from. Starting again from step 0." in again
    assert steps_of("run/checkpoints/set_aside") == [2]


def test_a_loop_that_does_not_skip_the_trained_epochs_is_named(warnings_logged):
    model = train(epochs=1)
    as_a_new_process()
    hooks = keras.callbacks.CallbackList(callbacks_for(), model=model, epochs=2, steps=4, verbose=0)
    hooks.on_train_begin()
    hooks.on_epoch_begin(0)
    hooks.on_train_end()
    assert "the loop did not skip the epochs that it has had" in warnings_logged()[-1]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_passed_over(warnings_logged):
    unbroken = train("unbroken")
    train(epochs=3)
    newest = list_checkpoints(Path("run/checkpoints"))[-1]
    newest.write_bytes(newest.read_bytes()[:-100])
    assert weights_of(train()) == weights_of(unbroken)
    (warning,) = about_this_run(warnings_logged)
    assert f"{newest.name} is damaged" in warning
    assert [row["step"] for row in read_rows("run/validation.jsonl")] == [4, 8, 12, 16]


def test_a_finished_run_trains_nothing_and_the_model_fits_as_usual_afterwards():
    first = train(log_every=5)
    logs = [Path("run", name).read_text() for name in ("steps.jsonl", "validation.jsonl")]
    rows = windows("run")
    again = train(log_every=5)
    assert weights_of(again) == weights_of(first)
    assert [Path("run", name).read_text() for name in ("steps.jsonl", "validation.jsonl")] == logs
    assert windows("run") == rows
    assert again.fit(*blobs(), verbose=0).epoch == [0]


def test_a_run_that_stopped_early_stays_stopped():
    for _ in range(2):
        stopper = keras.callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)
        model = train(extra=[stopper])
        assert int(model.optimizer.iterations.numpy()) == 8


def test_a_model_that_is_built_by_its_first_step():
    models = [OwnTracker(), OwnTracker()]
    for epochs, model in enumerate(models, start=1):
        model.compile(keras.optimizers.Adam(0.5))
        x = losses([1, 2])[1]
        model.fit(x, 9 * x, epochs=epochs, batch_size=1, verbose=0, callbacks=callbacks_for())
    assert int(models[1].optimizer.iterations.numpy()) == 4
    assert [row["step"] for row in read_rows("run/steps.jsonl")] == [1, 2, 3, 4]


def test_a_script_that_fits_twice_with_one_list():
    def script(run_dir, die_after=0):
        model, callbacks = learning_model(), callbacks_for(run_dir)
        arguments = {"batch_size": 20, "epochs": 2, "shuffle": False, "verbose": 0}
        model.fit(*blobs(), callbacks=callbacks, **arguments)
        model.compile(keras.optimizers.Adam(0.05), model.loss)
        model.fit(*blobs(), callbacks=[*callbacks, Raiser(KeyError(), die_after)], **arguments)
        return weights_of(model), Path(run_dir, "steps.jsonl").read_text()

    with pytest.raises(KeyError):
        script("run", die_after=3)
    assert script("run") == script("unbroken")


@pytest.mark.tf_data
def test_data_of_unknown_length():
    for epochs in (1, 2):
        data = batches([1, 2, 3])
        callbacks = callbacks_for(checkpoint_every=3)
        constant_model().fit(data, epochs=epochs, verbose=0, callbacks=callbacks)
    names = [path.name.split(".")[0] for path in list_checkpoints(Path("run/checkpoints"))]
    assert names == ["step_00000003_epoch_1", "step_00000006_epoch_2"]


def test_another_model_is_refused_and_the_run_is_left_alone():
    train(epochs=1)
    before = snapshot("run")
    with pytest.raises(ValueError, match="it was made by another experiment"):
        fit(constant_model(), [1], callbacks_for())
    assert snapshot("run") == before


def test_offline_wandb_continues_the_run_and_repeats_no_row():
    for die_after in (3, None):
        train(die_after=die_after, epochs=2, wandb=True, log_every=2)
        wandb.finish()
    wandb.teardown()
    runs = offline_runs()
    assert len({run.run.run_id for run in runs}) == 1
    rows = [row for run in runs for row in run.history if "loss" in row]
    assert [row["step"] for row in rows] == [2, 4, 6, 8]


def test_resume_needs_a_run_dir():
    with pytest.raises(ValueError, match="resume needs a run_dir"):
        CallbackFactory.from_hyperparams({"resume": True})
