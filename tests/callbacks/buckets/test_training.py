"""Training with a `run_dir` that is a URL."""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.buckets import backlog, logs, mirror
from fitrig.callbacks.buckets.manifests import Manifest, TakenOverError, commit, newest_manifest
from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.checkpoint.format import list_checkpoints, step_in_name
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from fitrig.callbacks.storage.checksums import is_placeholder
from tests.support import inputs
from tests.support.files import read_rows
from tests.support.models import constant_model, fit
from tests.support.resuming import Script, after_executions, killed_after, model_as_new, outcome
from tests.support.s3 import KEY, SECRET
from tests.support.wandb_files import finished_run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_KERAS_2, reason="it has no s3fs")]


class Bucket:
    def __init__(self, server):
        self.server, self.url = server, server.new_url()
        self.settings = {"run_dir": self.url, "storage_options": server.options}

    def listed(self, **settings):
        return CallbackFactory.from_hyperparams({**self.settings, **settings})

    def read(self):
        run = run_directory(self.url, self.server.options)
        run.refresh(all_logs=True)
        return run

    def steps(self):
        keys = (key for key in self.server.keys(self.url) if "/checkpoints/" in key)
        return sorted(step_in_name(Path(key)) for key in keys)


@pytest.fixture
def bucket(s3):
    return Bucket(s3)


def at_step(step, action):
    callback = keras.callbacks.Callback()
    callback.on_train_batch_begin = lambda batch, logs=None: batch == step and action()
    return callback


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def make():
    return model_as_new(), inputs.arrays(validation_data=(inputs.X, inputs.Y))


def test_a_new_machine_resumes_exactly_and_fetches_one_checkpoint(bucket):
    script = Script(make, checkpoint_every=4, storage_options=bucket.server.options)
    unbroken = outcome(script.run("unbroken"), "unbroken")
    for stop in (after_executions(5), killed_after(5)):
        script.stop(bucket.url, stop)
        shutil.rmtree("runs")
        bucket.server.set()
    model = script.run(bucket.url)
    fetched = [path for method, path, _ in bucket.server.set() if method == "GET" and ".h5" in path]
    assert [step_in_name(Path(path)) for path in fetched] == [8]
    run = bucket.read()
    assert outcome(model, run.path) == unbroken
    summary = run.read_summary()
    assert ([each["step"] for each in summary["resumes"]], summary["status"]) == (
        [5, 8],
        "finished",
    )
    assert any(key.startswith("set_aside/") for key in bucket.server.keys(bucket.url))
    assert not run.is_live


@pytest.mark.parametrize("scheme", ["memory://b/{}", "file://{}/there"])
def test_other_stores_and_a_second_fit(scheme):
    url, model = scheme.format(Path.cwd()), constant_model()
    callbacks = CallbackFactory.from_hyperparams({"run_dir": url, "keep_last": 1})
    for _ in range(2):
        fit(model, [1, 2], callbacks)
    assert {path.name for path in Path().iterdir()} <= {"runs", "there"}
    run = run_directory(url)
    run.refresh(all_logs=True)
    assert [row["loss"] for row in read_rows(run.steps)] == [1, 2, 1, 2]
    assert [step_in_name(path) for path in list_checkpoints(run.checkpoints)] == [4]
    with pytest.raises(ValueError, match="already holds a run"):
        fit(constant_model(), [1], CallbackFactory.from_hyperparams({"run_dir": url}))


def test_retention_applies_in_the_bucket_across_machines(bucket):
    def train(steps):
        # Each step adds 1 to the weight, and the validation wants it to be 2.
        model = constant_model(optimizer=keras.optimizers.SGD(1.0))
        model.set_weights([np.zeros((1, 1))])
        more = {"validation_data": (np.ones((1, 1)), np.full(1, 2.0)), "verbose": 0}
        callbacks = bucket.listed(resume=True, keep_last=2)
        model.fit(np.ones((1, 1)), np.full(1, 99.0), epochs=steps, callbacks=callbacks, **more)

    train(5)
    assert bucket.steps() == [2, 4, 5]
    shutil.rmtree("runs")
    train(8)
    assert bucket.steps() == [2, 7, 8]


def test_the_local_disk_keeps_only_what_the_bucket_lacks(bucket):
    waits = [at_step(n, lambda n=n: wait_until(lambda: n in bucket.steps())) for n in range(1, 6)]
    fit(constant_model(), [1] * 6, [*waits, *bucket.listed(checkpoint_every=1)])
    assert bucket.steps() == [1, 2, 3, 4, 5, 6]
    here = [path for path in Path("runs").rglob("step_*") if not is_placeholder(path)]
    assert 6 in map(step_in_name, here)
    assert len(here) <= 3


def test_a_slow_bucket_skips_to_the_newest(bucket, monkeypatch, warnings_logged):
    monkeypatch.setattr(backlog, "_MOST_SECONDS_WAITING", 0.0)
    slow = at_step(1, lambda: bucket.server.set(delay=0.5))
    quick = at_step(19, lambda: bucket.server.set(delay=0))
    fit(constant_model(), [1] * 20, [slow, quick, *bucket.listed(checkpoint_every=1)])
    assert (bucket.steps()[-1], len(bucket.steps()) < 15) == (20, True)
    assert ["slower than the checkpoints" in each for each in warnings_logged()] == [True]
    assert len(read_rows(bucket.read().steps)) == 20


def test_an_outage_is_ridden_out_and_a_failed_last_upload_loses_nothing(
    bucket, monkeypatch, warnings_logged
):
    monkeypatch.setattr(mirror, "_FIRST_SECONDS_BETWEEN_TRIES", 0.01)
    script = [
        at_step(1, lambda: bucket.server.set(refuses=True)),
        at_step(3, lambda: (wait_until(warnings_logged), bucket.server.set(refuses=False))),
        at_step(4, lambda: wait_until(lambda: 4 in bucket.steps())),
        at_step(5, lambda: bucket.server.set(refuses=True)),
    ]
    with pytest.raises(OSError, match=f"The run is whole in {Path.cwd()}/runs/.buckets/a-"):
        fit(constant_model(), [1] * 6, [*script, *bucket.listed(checkpoint_every=2)])
    assert "Training goes on" in warnings_logged()[0]
    bucket.server.set(refuses=False)
    assert 6 not in bucket.steps()
    fit(constant_model(), [1] * 6, bucket.listed(checkpoint_every=2, resume=True))
    run = bucket.read()
    assert (bucket.steps()[-1], run.read_summary()["resumes"][0]["step"]) == (6, 6)
    assert [row["step"] for row in read_rows(run.steps)] == [1, 2, 3, 4, 5, 6]


def test_a_new_trainer_takes_over_at_once_and_the_old_one_stops(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_MANIFESTS", 0.05)

    def another_machine():
        wait_until(lambda: list_checkpoints(bucket.read().checkpoints))
        monkeypatch.setenv("FITRIG_WORK_DIR", "elsewhere")
        fit(constant_model(), [7] * 8, bucket.listed(resume=True, checkpoint_every=2))
        wait_until(lambda: old[1].directory._mirror.is_replaced)

    old = bucket.listed(checkpoint_every=2)
    with pytest.raises(OSError, match="taken over by another trainer"):
        fit(constant_model(), [1] * 8, [at_step(3, another_machine), *old])
    run = bucket.read()
    assert [row["loss"] for row in read_rows(run.steps)] == [1, 1, 7, 7, 7, 7, 7, 7]
    assert (run.read_summary()["status"], bucket.steps()) == ("finished", [2, 4, 6, 8])


def test_a_number_is_given_to_one_writer_however_late_the_other_comes(bucket):
    store = bucket.read()._bucket
    old = commit(store, Manifest(trainer="old"))
    new = commit(store, Manifest(old.number, "new"))
    with pytest.raises(TakenOverError):
        commit(store, old)
    assert commit(store, Manifest(old.number, "new")).number == new.number + 1  # A lost answer.
    for _ in range(3):
        new = commit(store, newest_manifest(store))
    with pytest.raises(TakenOverError):  # Its next number has been deleted again.
        commit(store, old)
    assert newest_manifest(store) == new


def test_no_byte_of_a_log_is_sent_more_than_twice(bucket, monkeypatch):
    monkeypatch.setattr(logs, "_MOST_PIECES", 4)
    store, path, copy, had = bucket.read()._bucket, Path("log"), Path("copy"), None
    uploader, written = logs.LogUploader(store, path, None), 0
    bucket.server.set()
    for number in range(14):
        with path.open("ab") as file:
            if number == 11:  # As a resume does.
                file.truncate(8 * 1000)
                uploader.note_cut()
            written += file.write(b"%999d\n" % number)
        uploader.send()
        if number % 3 == 1:
            logs.download_log(store, uploader.state, copy, had)
            had = uploader.state
            assert copy.read_bytes() == path.read_bytes()
    sent = sum(size for method, _, size in bucket.server.set() if method == "PUT")
    assert written < sent < 2 * written
    assert len(bucket.server.keys(bucket.url)) == 6


def test_what_cannot_work_is_refused_before_the_first_step(bucket, monkeypatch):
    def refusal(**settings):
        with pytest.raises(ValueError) as caught:  # noqa: PT011 - each case checks its text.
            fit(constant_model(), [1], [at_step(0, pytest.fail), *bucket.listed(**settings)])
        return str(caught.value)

    assert "Cannot write to s3://absent/run" in refusal(run_dir="s3://absent/run")
    assert "Protocol not known" in refusal(run_dir="s4://a/b")
    assert "not as a Path" in refusal(run_dir=Path(bucket.url))
    assert "must be a mapping" in refusal(storage_options="secret")
    bucket.server.set(refuses=True)
    assert "Access Denied" in refusal()
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "pip install 'fitrig[s3]'" in refusal()


def test_credentials_are_recorded_nowhere(bucket, warnings_logged):
    url = bucket.url.replace("://", f"://{KEY}:{SECRET}@")
    fit(constant_model(), [1], bucket.listed(run_dir=url, wandb=True))
    run = bucket.read()
    assert run.read_summary()["status"] == "finished"
    files = [path for top in (Path(), run.path) for path in top.rglob("*") if path.is_file()]
    text = b"".join(path.read_bytes() + bytes(path) for path in files if "wandb/" not in str(path))
    text += repr([finished_run().config, warnings_logged()]).encode()
    assert b"(hidden)" in text
    assert KEY.encode() not in text
    assert b"secret+key" not in text


@pytest.mark.skipif(BACKEND != "jax", reason="a JAX feature")
def test_orbax_folders(bucket):
    settings = {"checkpoint_format": "orbax", "storage_options": bucket.server.options}
    script = Script(make, keep_last=1, **settings)
    script.stop(bucket.url, after_executions(8))
    shutil.rmtree("runs")
    model = script.run(bucket.url)
    run = bucket.read()
    assert outcome(model, run.path) == outcome(script.run("unbroken"), "unbroken")
    assert [path.name for path in list_checkpoints(run.checkpoints)] == [
        path.name for path in list_checkpoints(Path("unbroken/checkpoints"))
    ]
