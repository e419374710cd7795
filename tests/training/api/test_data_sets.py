"""Sweeps on several data sets, and when a sweep may use earlier scores. On every back end."""

import errno
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.core import script_process
from fitrig.training import find_checkpoint, validate
from tests.support.climbing import best, climb, climbing_model, saved_steps, summary, wanting
from tests.support.files import read_rows, snapshot
from tests.support.models import Spy, blobs, learning_model
from tests.support.processes import ROOT, environment


def sweep(wanted, model=None, form=tuple, **arguments):
    return validate(model or climbing_model(), "run", *form(wanting(wanted)), **arguments)


def streamed(data):
    return [(batch for batch in [data])]


def losses(results):
    return [row["metrics"]["loss"] for row in results.rows]


def test_other_data_gets_its_own_results_and_the_run_keeps_its_best(capsys):
    climb(4, validation_data=wanting(2))
    before, results = summary(), sweep(4, target=0.5)
    assert (losses(results), results.best["step"], results.epoch_to_target) == ([3, 2, 1, 0], 4, 4)
    assert summary() == before
    assert f"kept apart, as {results.best['dataset']!r}" in capsys.readouterr().out
    assert sweep(4, form=streamed).best["dataset"] == results.best["dataset"]
    for form in (tuple, streamed):  # The data of `fit` is known again, in any form.
        assert sweep(2, form=form, target=1).best["dataset"] == "validation"
        assert (best(), summary()["epoch_to_target"]) == (("validation", 2), 1)
    with pytest.raises(ValueError, match="Give the data another name"):
        sweep(3, name="validation")


def test_the_test_set_never_selects_and_cannot_make_retention_delete_the_best():
    climb(4, resume=True)
    assert losses(sweep(9, name="test")) == [8, 7, 6, 5]
    assert (summary()["best"], summary()["test"]) == (None, {"loss": 5})
    assert sweep(1, checkpoint="last").best["step"] == 4  # Nor does one checkpoint's data.
    sweep(2)
    assert (best(), summary()["test"]) == (("validation", 2), {"loss": 7})
    sweep(20, name="test", checkpoint="best")
    assert summary()["test"] == {"loss": 18}
    with pytest.raises(ValueError, match="never picks the best"):
        sweep(20, select=True)
    climb(5, resume=True, keep_best=1, keep_last=1)
    assert (best(), saved_steps()) == (("validation", 2), [2, 5])


def test_a_selected_set_picks_the_best_until_another_is_selected(warnings_logged):
    settings = {"validation_data": wanting(1), "resume": True}
    climb(3, **settings)
    sweep(2.25, name="other", select=True)
    assert best() == ("other", 2)
    climb(5, keep_best=1, **settings)
    assert (best(), saved_steps()) == (("other", 2), [2, 4, 5])
    assert "'other' picks the best checkpoint" in warnings_logged()[0]
    sweep(1, select=True)
    climb(6, keep_best=1, **settings)
    assert summary()["selection"]["dataset"] == "validation"


def test_a_changed_metric_or_changed_code_drops_the_cache():
    def recall(threshold):  # The predictions are 1 / 4, 2 / 4 and 3 / 4.
        model = climbing_model(metrics=[keras.metrics.Recall(threshold, name="recall")])
        rows = validate(model, "run", np.full((2, 1), 0.25), np.ones((2, 1))).rows
        return [row["metrics"]["recall"] for row in rows]

    class Scaled(keras.callbacks.Callback):
        def on_test_end(self, logs):
            logs["bleu"] = scale * float(self.model.predict(np.ones((1, 1)), verbose=0)[0, 0])

    climb(3)
    # The checkpoint that is tried again has the same recall at both thresholds.
    assert (recall(0.1), recall(0.4)) == ([1, 1, 1], [0, 1, 1])
    for scale, step in ((1, 3), (-1, 1)):
        callbacks = [*CallbackFactory.from_hyperparams({"run_dir": "run"}), Scaled()]
        results = sweep(2, name="b", metric="bleu", mode="max", target=1, callbacks=callbacks)
        assert [row["metrics"]["bleu"] / scale for row in results.rows] == [1, 2, 3]
        assert results.best["step"] == step
    spy, count = Spy(), len(read_rows("run/validation.jsonl"))
    assert (
        sweep(2, name="b", metric="bleu", mode="max", callbacks=[Scaled(), spy]).rows
        == results.rows
    )
    with pytest.raises(ValueError, match="Did you mean 'bleu'"):
        sweep(2, name="b", metric="blue", mode="max", callbacks=[Scaled()])
    assert (len(spy.evaluations), len(read_rows("run/validation.jsonl"))) == (1, count)


def test_the_scores_of_an_earlier_release_are_those_of_the_validation_set():
    shutil.copytree(ROOT / "tests/fixtures/release_0_2/tensorflow", "run")
    before, (x, y) = summary()["best"], blobs()
    assert validate(learning_model(), "run", x, (y + 1) % 3).best["dataset"].startswith("data_")
    assert summary()["best"] == before
    assert validate(learning_model(), "run", x, y).best == summary()["best"] != before


def test_files_that_another_fold_has_overwritten_get_a_new_best():
    Path("saved").mkdir()
    model = climbing_model()
    for weights, wanted, epoch in (((1, 2), 1, 1), ((3, 4), 4, 2)):
        for number, weight in enumerate(weights, 1):
            model.set_weights([np.full((1, 1), weight)])
            model.save_weights(f"saved/epoch_{number}.weights.h5")
        validate(model, "saved", *wanting(wanted))
        assert find_checkpoint("saved").name == f"epoch_{epoch}.weights.h5"


def test_a_read_only_run_says_to_use_results_dir(monkeypatch):
    def refuse_in_the_run(dir):  # The tests may run as root, whom no permission stops.
        if "run" in Path(dir).parts[-2:]:
            raise OSError(errno.EROFS, "Read-only file system")
        return real(dir=dir)

    climb(2, validation_data=wanting(1))
    before, real = snapshot("run"), tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse_in_the_run)
    with pytest.raises(ValueError, match=r"Read-only file system.*results_dir"):
        sweep(5)
    assert losses(sweep(5, checkpoint="best", results_dir="out")) == [4]
    assert snapshot("run") == before


def test_hidden_labels_get_no_score():
    climb(1)
    with pytest.raises(ValueError, match="hidden label"):
        validate(climbing_model(), "run", np.ones((2, 1)), np.full(2, -1), name="test")


TWO_CALLS = """
import time
from pathlib import Path
from tests.support.climbing import climb, climbing_model, keras
def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.05)
follower = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda *_: wait_for("run/.fitrig/follower_lock")
)
model = climbing_model()
climb(2, follower, model=model, keep_last=1)
wait_for("seen_2")
time.sleep(1)
climb(3, model=model, keep_last=1)
"""


@pytest.mark.slow
def test_following_goes_on_through_all_of_a_scripts_calls(monkeypatch):
    class Mark(Spy):
        def on_test_end(self, logs):
            super().on_test_end(logs)
            Path(f"seen_{len(self.evaluations)}").touch()

    monkeypatch.setattr(script_process, "IDLE_SECONDS", 1e9)  # It must end with the process.
    with subprocess.Popen([sys.executable, "-c", TWO_CALLS], env=environment()):
        assert losses(sweep(0, follow=True, callbacks=[Mark()])) == [1, 2, 3, 4, 5]
