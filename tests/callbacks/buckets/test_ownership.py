"""A run shares its bucket with other people's objects, and with other runs."""

import shutil
from pathlib import Path

import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.buckets import mirror
from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.compat.version import IS_KERAS_2
from tests.support.buckets import at_step, count_to, on_another_machine, wait_until
from tests.support.files import list_checkpoints, read_rows
from tests.support.models import constant_model, fit
from tests.support.resuming import killed_after

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_KERAS_2, reason="it has no s3fs")]

# Some have names much like fitrig's own.
FOREIGN = [
    *("files/train.csv", "files/a-0000000001-none/config.yml", "logs/2026/app.log"),
    *("manifests/2026.json", "inbox/mail.json", "report.html", "export/keras/notes.txt"),
    *("incidents/outage.md", "checkpoints/set_aside/mine.h5", "tensorboard/events"),
]


def contents(bucket, url=None):
    return {key: bucket.store.cat_file(key) for key in bucket.store.find(url or bucket.url)}


def test_a_place_with_foreign_objects_under_our_names_is_refused_untouched(bucket):
    for number, key in enumerate([*FOREIGN, "manifests/0000000001.json"]):
        url = f"{bucket.url}/{number}"
        bucket.store.pipe(f"{url}/{key}", b"mine")
        with pytest.raises(ValueError, match=f"holds {key}, wh"):
            count_to(1, bucket.listed(run_dir=url, resume=True))
        assert list(contents(bucket, url).values()) == [b"mine"]


def test_later_objects_and_a_run_beneath_are_left_alone(bucket):
    bucket.store.pipe(f"{bucket.url}/data/train.csv", b"mine")
    count_to(3, bucket.listed(keep_last=1))
    bucket.store.pipe({f"{bucket.url}/{key}": b"mine" for key in FOREIGN})
    count_to(2, bucket.listed(run_dir=f"{bucket.url}/logs/inner"))
    theirs = {k: v for k, v in contents(bucket).items() if v == b"mine" or "/logs/inner/" in k}
    with on_another_machine():
        count_to(5, bucket.listed(keep_last=1, resume=True))
    assert theirs.items() <= contents(bucket).items()
    assert [row["step"] for row in read_rows(bucket.read().steps)] == [1, 2, 3, 4, 5]
    assert len(list_checkpoints(bucket.read().checkpoints)) == 2


@pytest.mark.parametrize("deleted", ["run/checkpoints/step_*", "run"])
def test_what_is_deleted_from_the_working_folder_stays_in_the_bucket(bucket, monkeypatch, deleted):
    def free_some_disk():
        wait_until(lambda: len(list_checkpoints(bucket.read().checkpoints)) == 2)
        for path in Path("runs").glob(f".buckets/*/{deleted}"):
            shutil.rmtree(path.rename(Path("trash"))) if path.is_dir() else path.unlink()

    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_MANIFESTS", 0.05)
    try:
        fit(
            constant_model(),
            [1] * 3,
            [at_step(2, free_some_disk), *bucket.listed(checkpoint_every=1)],
        )
    except OSError as error:
        assert (deleted, "has been deleted" in str(error)) == ("run", True)  # noqa: PT017
    assert bucket.steps()[:2] == [1, 2]
    assert [row["step"] for row in read_rows(bucket.read().steps)][:2] == [1, 2]


def test_machines_that_resume_at_one_step_keep_each_others_set_aside_rows(bucket):
    for machine, loss in enumerate([1, 2, 3]):
        stop = killed_after(3 if machine == 0 else 1)
        with on_another_machine(f"machine_{machine}"), pytest.raises(KeyboardInterrupt):
            fit(
                constant_model(),
                [loss] * 9,
                [stop, *bucket.listed(checkpoint_every=2, resume=True, allow_changes="data")],
            )
    aside = [v for k, v in sorted(contents(bucket).items()) if k.endswith("_step_2/steps.jsonl")]
    assert [each[:22] for each in aside] == [b'{"step": 3, "loss": 1,', b'{"step": 3, "loss": 2,']


def test_a_dropped_sftp_connection_is_made_again(tmp_path):
    from tests.support.sftp import SftpServer

    with SftpServer() as server:
        url = server.url_of(tmp_path / "store")
        settings = {"run_dir": url, "storage_options": server.options, "checkpoint_every": 1}
        drops = [at_step(step, server.drop_connections) for step in (2, 4)]
        fit(constant_model(), [1] * 6, [*drops, *CallbackFactory.from_hyperparams(settings)])
        assert len(list_checkpoints(run_directory(url, server.options).checkpoints)) == 6
        assert server.connections_made > 2
