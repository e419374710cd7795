"""Training with a `run_dir` that is a URL."""

import re
import shutil
import sys
import types
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.buckets import logs, mirror
from fitrig.callbacks.buckets.manifests import TakenOverError, commit, newest_manifest, take_over
from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.compat.version import BACKEND, IS_KERAS_2, keras
from fitrig.callbacks.storage.checksums import is_placeholder
from tests.support import inputs
from tests.support.buckets import at_step, count_to, on_another_machine, wait_until
from tests.support.files import list_checkpoints, read_rows, snapshot, step_in_name
from tests.support.models import constant_model, fit
from tests.support.resuming import (
    Script,
    after_executions,
    as_a_new_process,
    at_epoch_end,
    killed_after,
    model_as_new,
    outcome,
)
from tests.support.s3 import KEY, SECRET
from tests.support.wandb_files import finished_run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_KERAS_2, reason="it has no s3fs")]


def on_this_disk():
    return sorted(e for e in Path("runs").glob("**/checkpoints/step_*") if not is_placeholder(e))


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
    assert [step_in_name(path) for path in list_checkpoints(run.checkpoints)] == [2, 4]
    with pytest.raises(ValueError, match="already holds a run"):
        fit(constant_model(), [1], CallbackFactory.from_hyperparams({"run_dir": url}))


def test_retention_applies_in_the_bucket_across_machines(bucket):
    count_to(5, bucket.listed(resume=True, keep_last=2))
    assert bucket.steps() == [2, 4, 5]
    shutil.rmtree("runs")
    count_to(8, bucket.listed(resume=True, keep_last=2))
    assert bucket.steps() == [2, 7, 8]


def test_the_local_disk_keeps_only_what_the_bucket_lacks(bucket):
    waits = [at_step(n, lambda n=n: wait_until(lambda: n in bucket.steps())) for n in range(1, 6)]
    fit(constant_model(), [1] * 6, [*waits, *bucket.listed(checkpoint_every=1)])
    assert bucket.steps() == [1, 2, 3, 4, 5, 6]
    assert [step_in_name(path) for path in on_this_disk()] == [6]


def test_no_checkpoint_is_skipped_however_long_the_bucket_is_away(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "_FIRST_SECONDS_BETWEEN_TRIES", 0.01)
    away = at_step(1, lambda: bucket.server.set(refuses=True))
    back = at_step(11, lambda: (bucket.server.set(refuses=False), bucket.server.set()))
    fit(constant_model(), [1] * 12, [away, back, *bucket.listed(checkpoint_every=1)])
    assert bucket.steps() == list(range(1, 13))
    assert [step_in_name(path) for path in on_this_disk()] == [12]


def test_training_waits_for_uploads_if_the_disk_would_fill(bucket, monkeypatch, warnings_logged):
    def a_disk_for_four_checkpoints(path):
        sizes = [each.stat().st_size for each in on_this_disk()]
        most_at_once.append(len(sizes))
        if any("nearly full" in each for each in warnings_logged()):
            bucket.server.set(refuses=False)
        return types.SimpleNamespace(total=0, free=int(4.5 * max(sizes, default=0)) - sum(sizes))

    most_at_once = []
    monkeypatch.setattr(mirror, "_FIRST_SECONDS_BETWEEN_TRIES", 0.01)
    monkeypatch.setattr(shutil, "disk_usage", a_disk_for_four_checkpoints)
    away = at_step(0, lambda: bucket.server.set(refuses=True))
    fit(constant_model(), [1] * 8, [away, *bucket.listed(checkpoint_every=1)])
    assert (max(most_at_once), bucket.steps()) == (3, list(range(1, 9)))


def stop_with_a_backlog(bucket, monkeypatch):
    """Stops at step 5, when nothing has been uploaded. The best checkpoint is that of step 2."""
    with monkeypatch.context() as patches, pytest.raises(SystemExit):  # noqa: PT012
        patches.setattr(mirror.Mirror, "start", lambda self: None)
        count_to(8, [at_epoch_end(5), *bucket.listed()])


def test_after_a_signal_the_newest_and_the_best_go_and_the_rest_is_named(
    bucket, monkeypatch, warnings_logged
):
    stop_with_a_backlog(bucket, monkeypatch)
    assert bucket.steps() == [2, 5]
    assert re.findall(r"step_0+(\d)", warnings_logged()[-1]) == ["1", "3", "4"]
    assert f"only in {Path.cwd()}/runs/.buckets/a-" in warnings_logged()[-1]
    count_to(6, bucket.listed(resume=True))
    assert bucket.steps() == [1, 2, 3, 4, 5, 6]


def test_a_backlog_is_sent_when_the_run_comes_back_from_another_machine(bucket, monkeypatch):
    stop_with_a_backlog(bucket, monkeypatch)
    with on_another_machine():
        count_to(6, bucket.listed(resume=True))
    count_to(7, bucket.listed(resume=True))
    assert bucket.steps() == [1, 2, 3, 4, 5, 6, 7]


def test_a_backlog_outlives_a_store_that_looks_empty_and_another_run(
    bucket, monkeypatch, warnings_logged
):
    stop_with_a_backlog(bucket, monkeypatch)
    bucket.store.rm(bucket.url, recursive=True)
    before = snapshot("runs")
    with pytest.raises(ValueError, match="has checkpoints that never reached it"):
        count_to(1, bucket.listed(resume=True))
    assert snapshot("runs") == before
    with on_another_machine():
        count_to(1, bucket.listed())
    count_to(2, bucket.listed(resume=True))
    (kept,) = Path("runs").glob(".buckets/*/not_uploaded/run")
    assert [step_in_name(path) for path in list_checkpoints(kept)] == [1, 3, 4]
    assert (len(read_rows(kept / "steps.jsonl")), bucket.steps()) == (5, [1, 2])
    assert any("never uploaded, are now in" in each for each in warnings_logged())


def test_weights_that_a_script_puts_beside_the_checkpoints_are_left_alone(bucket):
    class Beside(keras.callbacks.Callback):
        def on_checkpoint(self, path):
            path.with_name("best.weights.h5").write_text(path.name)
            path.with_name("latest.h5").unlink(missing_ok=True)
            path.with_name("latest.h5").symlink_to("gone")

    for machine, epochs in (("a", 3), ("b", 4), ("a", 4)):
        with on_another_machine(machine):
            count_to(epochs, [*bucket.listed(resume=True), Beside()])
    (mine,) = Path("a").glob("*/run/checkpoints/best.weights.h5")
    assert (mine.read_text()[:13], bucket.steps()) == ("step_00000003", [1, 2, 3, 4])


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
    as_a_new_process()
    fit(constant_model(), [1] * 6, bucket.listed(checkpoint_every=2, resume=True))
    run = bucket.read()
    assert (bucket.steps()[-1], run.read_summary()["resumes"][0]["step"]) == (6, 6)
    assert [row["step"] for row in read_rows(run.steps)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("condition", [None, "ignored", "unknown"])
def test_a_new_trainer_takes_over_at_once_and_the_old_one_stops(bucket, monkeypatch, condition):
    bucket.server.set(condition=condition)
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_MANIFESTS", 0.05)

    def another_machine():
        wait_until(lambda: list_checkpoints(bucket.read().checkpoints))
        monkeypatch.setenv("FITRIG_WORK_DIR", "elsewhere")
        settings = {"resume": True, "checkpoint_every": 2, "allow_changes": ["data"]}
        fit(constant_model(), [7] * 8, bucket.listed(**settings))
        wait_until(lambda: old[0].record.directory._mirror.is_replaced)

    old = bucket.listed(checkpoint_every=2)
    with pytest.raises(OSError, match="taken over by another trainer"):
        fit(constant_model(), [1] * 8, [at_step(3, another_machine), *old])
    run = bucket.read()
    assert [row["loss"] for row in read_rows(run.steps)] == [1, 1, 7, 7, 7, 7, 7, 7]
    assert (run.read_summary()["status"], bucket.steps()) == ("finished", [2, 4, 6, 8])


@pytest.mark.parametrize("condition", [None, "ignored", "unknown"])
def test_a_number_is_given_to_one_writer_however_late_the_other_comes(bucket, condition):
    bucket.server.set(condition=condition)
    store = bucket.read()._bucket
    old = take_over(store, lambda last: "old")
    assert store.refuses_overwrites == (condition is None)
    new = first = take_over(store, lambda last: "new")
    for _ in range(4):  # In the end its next number has been deleted again.
        with pytest.raises(TakenOverError):
            commit(store, old)
        assert newest_manifest(store) == new
        new = commit(store, first)  # As if each answer since the first had been lost.
    assert (newest_manifest(store), new.number) == (new, 6)


def test_a_write_whose_answer_is_lost_holds_nothing_up(bucket, warnings_logged):
    lose = at_step(1, lambda: bucket.server.set(lost_answers=1))
    fit(constant_model(), [1] * 4, [lose, *bucket.listed(checkpoint_every=1)])
    assert (bucket.steps(), warnings_logged()) == ([1, 2, 3, 4], [])
    assert bucket.read().read_summary()["status"] == "finished"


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
        uploader.send(store.delete)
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

    if bucket.server.kind == "moto":  # SeaweedFS makes the bucket.
        assert "Cannot write to s3://absent/run" in refusal(run_dir="s3://absent/run")
    assert "Protocol not known" in refusal(run_dir="s4://a/b")
    assert "not as a Path" in refusal(run_dir=Path(bucket.url))
    assert "must be a mapping" in refusal(storage_options="secret")
    bucket.server.set(refuses=True)
    assert "AccessDenied" in refusal()
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "pip install 'fitrig[s3]'" in refusal().replace("fitrig-light", "fitrig")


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
