"""A run has one trainer and one model, whatever happens to the folder or to the list."""

import errno
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import wandb

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras
from fitrig.callbacks.storage import locks
from fitrig.callbacks.storage.run_directory import RunDirectory
from tests.support.files import read_json, read_rows, snapshot
from tests.support.models import constant_model, fit, keras_3_only, losses, weights_of
from tests.support.processes import run_python
from tests.support.wandb_files import offline_runs

ANOTHER_TRAINER = """
from fitrig.callbacks.storage.run_directory import RunDirectory
directory = RunDirectory("run")
directory.open({"another": 1}, resume=True)
directory.close(None)
"""


def callbacks_for(**hyperparams):
    return CallbackFactory.from_hyperparams({"run_dir": "run", **hyperparams})


def before_the_second_epoch(action):
    def hook(epoch, logs=None):
        if epoch == 1:
            action()

    return keras.callbacks.LambdaCallback(on_epoch_begin=hook)


def steps(run="run"):
    return [row["step"] for row in read_rows(f"{run}/steps.jsonl")]


def test_a_second_model_is_refused_as_with_a_new_list_and_the_first_carries_on():
    first, callbacks = constant_model(), callbacks_for()
    fit(first, [1], callbacks)
    before = snapshot("run")
    with pytest.raises(ValueError, match="already holds a run"):
        fit(constant_model(), [2], callbacks)
    assert snapshot("run") == before
    fit(first, [1], callbacks)
    assert steps() == [1, 2]


def test_a_second_model_resumes_as_with_a_new_list():
    first, second, callbacks = constant_model(), constant_model(), callbacks_for(resume=True)
    fit(first, [1, 2], callbacks)
    before = snapshot("run/checkpoints")
    assert fit(second, [1, 2], callbacks, epochs=2).epoch == [0, 1]
    assert (steps(), weights_of(second)) == ([1, 2, 3, 4], weights_of(first))
    assert snapshot("run/checkpoints").items() > before.items()


def test_with_no_run_dir_each_model_gets_a_folder_and_a_wandb_run():
    callbacks = CallbackFactory.from_hyperparams({"wandb": True, "tensorboard": True})
    for loss in (1, 2):
        fit(constant_model(), [loss], callbacks, validation_data=losses([loss]))
    wandb.finish()
    wandb.teardown()
    runs = sorted(Path("runs").iterdir(), key=lambda run: read_rows(run / "steps.jsonl")[0]["loss"])
    assert [read_json(run / "summary.json")["best"]["metrics"]["loss"] for run in runs] == [1, 2]
    for run in runs:
        assert steps(run) == [1]
        assert "Compilation Time" in read_rows(run / "metrics.jsonl")[0]
        assert [len(list((run / name).iterdir())) for name in ("checkpoints", "tensorboard")] == [
            1,
            1,
        ]
    assert len({run.run.run_id for run in offline_runs()}) == 2


def test_a_copy_of_the_folder_leaves_it_locked():
    tried = []

    def back_up():
        for name in ("lock", "trainer"):
            shutil.copy(f"run/.fitrig/{name}", name)
        tried.append(run_python(ANOTHER_TRAINER))

    fit(constant_model(), [1], [*callbacks_for(), before_the_second_epoch(back_up)], epochs=2)
    assert "in use by a run that is still going" in tried[0].stderr


@pytest.mark.parametrize("cause", ["deleted", "moved", "no locks"])
def test_a_trainer_that_has_lost_its_folder_writes_nothing_more(cause, monkeypatch):
    def without_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def take_over():
        callbacks[0].saver.wait()
        if cause != "no locks":
            shutil.rmtree("run") if cause == "deleted" else shutil.move("run", "elsewhere")
        assert run_python(ANOTHER_TRAINER).returncode == 0
        theirs.update(snapshot("run"))

    if cause == "no locks":
        monkeypatch.setattr(locks, "_set_lock", without_locks)
    callbacks, theirs, model = callbacks_for(keep_last=1), {}, constant_model()
    with pytest.raises(OSError, match="run has been deleted, moved or taken over"):
        fit(model, [1], [*callbacks, before_the_second_epoch(take_over)], epochs=3)
    assert snapshot("run") == theirs


def test_a_list_does_not_carry_on_in_a_run_that_has_replaced_its_own():
    model, callbacks = constant_model(), callbacks_for()
    fit(model, [1], callbacks)
    shutil.rmtree("run")
    fit(constant_model(), [2], callbacks_for())
    before = snapshot("run")
    with pytest.raises(ValueError, match="Make a new list"):
        fit(model, [1], callbacks)
    assert (snapshot("run"), RunDirectory("run").is_live) == (before, False)


def failing(batches=None, hook=None):
    class Data(keras.utils.PyDataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            if index == batches:
                raise ValueError("bad record")
            return losses([1])

        def on_epoch_end(self):
            if hook and Path("run/steps.jsonl").exists():
                raise ValueError("bad record")

    return Data()


INPUTS = {
    "a training batch": lambda: ({"x": failing(4)}, 4),
    "the epoch's end": lambda: ({"x": failing(hook=True)}, 5),
    "a validation batch": lambda: ({"x": failing(), "validation_data": failing(4)}, 5),
    "unequal validation arrays": lambda: (
        {"x": failing(), "validation_data": (np.ones((2, 1)), np.ones((3, 1)))},
        5,
    ),
}


@keras_3_only
@pytest.mark.parametrize("where", INPUTS)
def test_an_error_of_the_input_closes_the_run_before_the_script_hears_of_it(where):
    (arguments, trained), handler = INPUTS[where](), signal.getsignal(signal.SIGTERM)
    model = constant_model()
    attributes = set(vars(model))
    with pytest.raises(Exception, match=r"bad record|cardinality"):
        model.fit(**arguments, shuffle=False, verbose=0, callbacks=callbacks_for())
    assert (read_json("run/summary.json")["status"], len(steps())) == ("failed", trained)
    assert (RunDirectory("run").is_live, signal.getsignal(signal.SIGTERM)) == (False, handler)
    assert not {"_should_eval", "evaluate"} & (vars(model).keys() - attributes)
