"""The harness's functions and commands, given a URL."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.buckets import mirror
from fitrig.callbacks.core import script_process
from fitrig.training import export, find_checkpoint, load_predictor, validate
from tests.support.buckets import at_step, wait_until
from tests.support.command_line import run_here
from tests.support.files import read_rows
from tests.support.models import Spy, constant_model
from tests.support.s3 import SECRET

pytestmark = pytest.mark.slow

ONES = np.ones((1, 1))


def train(callbacks, steps):
    """Each step adds a half to the weight."""
    model = constant_model()
    model.set_weights([np.zeros((1, 1))])
    model.fit(np.ones((steps, 1)), np.full(steps, 99.0), 1, verbose=0, callbacks=callbacks)


def test_a_validators_results_reach_other_readers_and_the_next_trainer(bucket):
    train(bucket.listed(checkpoint_every=1), 4)
    options, model, spy = {"storage_options": bucket.server.options}, constant_model(), Spy()
    for _ in range(2):
        results = validate(
            model, bucket.url, ONES, [1.0] * ONES[0], average=2, callbacks=[spy], **options
        )
    assert [row["metrics"]["loss"] for row in results.rows] == [0.5, 0, 0.5, 1, 0.75]
    assert len(spy.evaluations) == 6  # With the mean, and one that checks the earlier scores.
    shutil.rmtree("runs")
    model.load_weights(best := find_checkpoint(bucket.url, **options))
    assert (model.get_weights()[0], best) == (1, results.best_path)
    callbacks, last = bucket.listed(), find_checkpoint(bucket.url, "last", **options)
    train(bucket.listed(resume=True, keep_last=1), 4)
    run = bucket.read()
    assert (len(read_rows(run.validation)), run.read_summary()["best"]["step"]) == (5, 2)
    assert not any(key.startswith("inbox") for key in bucket.server.keys(bucket.url))
    CallbackFactory.set_validation_only_callbacks(callbacks, [last], False, "loss", 0)
    model.load_weights(last)
    model.evaluate(ONES, ONES[0], verbose=0, callbacks=callbacks)
    run = bucket.read()
    added = [row["checkpoint"] for row in read_rows(run.validation)[5:]]
    assert (added, run.read_summary()["best"]["step"]) == ([f"checkpoints/{last.name}"], 2)


def test_following_a_trainer_that_keeps_only_the_last(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_MANIFESTS", 0.1)
    monkeypatch.setattr(script_process, "IDLE_SECONDS", 1)
    model, results, options = constant_model(), [], {"storage_options": bucket.server.options}
    follower = threading.Thread(
        target=lambda: results.append(
            validate(model, bucket.url, ONES, ONES[0], follow=True, **options)
        )
    )
    follower.start()
    callbacks = bucket.listed(checkpoint_every=1, keep_last=1)
    waiting = at_step(0, lambda: wait_until(callbacks[0].record.directory.follower.is_held))
    try:
        train([waiting, *callbacks], 4)
    finally:
        follower.join()
    assert [row["metrics"]["loss"] for row in results[0].rows] == [0.5, 0, 0.5, 1]


def test_the_commands(bucket, tiny_config, capsys):
    url, options = bucket.url, bucket.server.options
    flags = [f"--storage_options.{key}={options[key]}" for key in ("endpoint_url", "key", "secret")]
    Path(tiny_config).write_text(Path(tiny_config).read_text() + "schedule: {name: constant}\n")
    assert run_here("train", tiny_config, "--run_dir=whole", "--epochs=4") == 0
    assert run_here("train", tiny_config, f"--run_dir={url}", *flags) == 0
    assert f"{url}/report.html" in capsys.readouterr().out
    assert run_here("train", tiny_config, f"--run_dir={url}", *flags) == 2
    shutil.rmtree("runs")
    assert run_here("train", url, "--resume", "--epochs=4", *flags) == 0
    run = bucket.read()
    assert run.steps.read_text() == Path("whole/steps.jsonl").read_text()
    assert run.read_summary()["test"] is not None
    shutil.rmtree("runs")
    assert run_here("validate", url, "--average=2", *flags) == 0
    assert "averaged" in read_rows(bucket.read().validation)[-1]
    capsys.readouterr()
    assert run_here("report", url, *flags) == 0
    page = Path(capsys.readouterr().out.strip()).read_text("utf-8")
    assert ("val_accuracy" in page, SECRET in page) == (True, False)
    exported = export(url, storage_options=options)
    assert {"report.html", "export/keras/fitrig.json"} <= set(bucket.server.keys(url))
    sample = np.load("tiny.npz")["x_train"][:1]
    expected = load_predictor(url, storage_options=options).predict(sample)[0]["label"]
    assert load_predictor(exported).predict(sample)[0]["label"] == expected
    for key in ("report.html", "export/keras/notes.txt", "export/saved_model/mine.pb"):
        bucket.store.pipe(f"{url}/{key}", b"mine")
    export(url, storage_options=options)
    assert run_here("report", url, *flags) == 2
    assert run_here("export", url, "--format=saved_model", *flags) == 2
    assert capsys.readouterr().err.count("was not written by fitrig") == 2
    assert list(bucket.store.cat(url, recursive=True, on_error="omit").values()).count(b"mine") == 3
