"""What a resume does with files that are missing, damaged or unreadable. It destroys nothing."""

import errno
import mmap
import os
import shutil
import sys
from pathlib import Path

import h5py
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.checkpoint import format as checkpoint_format
from fitrig.callbacks.compat.version import keras
from fitrig.callbacks.storage.checksums import stored_checksum
from fitrig.callbacks.storage.json_files import lines_backwards
from tests.support.files import list_checkpoints, read_json, read_rows, snapshot, step_in_name
from tests.support.models import Raiser, constant_model, fit, losses, on_one_backend
from tests.support.resuming import as_a_new_process

LOGS = ("steps.jsonl", "metrics.jsonl", "validation.jsonl")


class Scores(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["val_loss"] = [3.0, 1.0, 4.0, 5.0][epoch]


@pytest.fixture
def train():
    """Trains epochs of 3 steps. The second epoch has the best score."""
    model = constant_model()

    def train(epochs, *more, **hyperparams):
        as_a_new_process()
        settings = {"run_dir": "run", "resume": True, **hyperparams}
        callbacks = [Scores(), *more, *CallbackFactory.from_hyperparams(settings)]
        return fit(model, [1, 2, 3], callbacks, epochs=epochs)

    return train


@pytest.fixture
def said(warnings_logged):
    return lambda: [each for each in warnings_logged() if "only from an epoch's end" not in each]


def steps(name="steps.jsonl"):
    return [row["step"] for row in read_rows(f"run/{name}")]


def saved_steps():
    return [step_in_name(path) for path in list_checkpoints(Path("run/checkpoints"))]


def cut(path):
    os.truncate(path, os.path.getsize(path) // 2)


def test_a_run_with_no_checkpoint_sets_its_records_aside_whole(train, said):
    train(2, depth=1)
    before = {
        name: Path("run", name).read_bytes() for name in (*LOGS, "summary.json", "config.yml")
    }
    shutil.move("run/checkpoints", "archive")
    assert train(1, depth=1).epoch == [0]
    folder = Path("run/set_aside/001_resumed_at_step_0")
    assert {name: (folder / name).read_bytes() for name in before} == before
    assert said() == [
        "fitrig: run has no checkpoint to resume from. Starting again from step 0. "
        f"Its earlier logs and summary are now in {folder}."
    ]
    summary = read_json("run/summary.json")
    assert (steps(), summary["steps"], summary["best"]["step"]) == ([1, 2, 3], 3, 3)
    assert summary["run_id"] != read_json(folder / "summary.json")["run_id"]


def test_each_resume_keeps_the_rows_and_the_checkpoints_that_it_takes_out(train):
    taken = []
    for _ in range(2):
        train(2, keras.callbacks.CSVLogger("mine.csv", append=True))
        newest = list_checkpoints(Path("run/checkpoints"))[-1]
        cut(newest)
        files = {**snapshot("run"), Path("run/mine.csv"): Path("mine.csv").read_bytes()}
        taken.append((files, newest.read_bytes()))
    train(1, keras.callbacks.CSVLogger("mine.csv", append=True))
    assert (steps(), read_json("run/summary.json")["best"]["step"]) == ([1, 2, 3], 3)
    for number, (files, checkpoint) in enumerate(taken, start=1):
        aside = Path(f"run/set_aside/00{number}_resumed_at_step_3")
        for name in (*LOGS, "mine.csv"):
            kept = Path("run" if name in LOGS else "", name).read_bytes()
            assert kept + (aside / name).read_bytes() == files[Path("run", name)]
        folder = Path("run/checkpoints/set_aside", "2" * (number - 1))
        assert (folder / newest.name).read_bytes() == checkpoint


def test_a_resume_that_takes_nothing_out_sets_nothing_aside(train, said):
    train(1)
    train(2)
    assert (Path("run/set_aside").exists(), said()) == (False, [])


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO, errno.ENOLCK])
@pytest.mark.parametrize(("owner", "method"), [(Path, "open"), (h5py.File, "__init__")])
@on_one_backend
def test_a_checkpoint_that_cannot_be_read_stops_the_resume(
    train, monkeypatch, owner, method, number
):
    train(2)
    before, real = snapshot("run"), getattr(owner, method)

    def failing(self, *arguments, **named):
        if owner is h5py.File or self.suffix == ".h5":
            raise OSError(number, os.strerror(number))
        return real(self, *arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, failing)
        with pytest.raises(OSError, match=f"step_00000006.* read .{os.strerror(number)}") as error:
            train(3, depth=2)
    assert (error.value.errno, snapshot("run")) == (number, before)


@pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux's locks away")
def test_a_file_system_with_no_locks_and_no_mmap(train, monkeypatch, said):
    def refusing(real, number, is_refused):
        def call(*arguments, **named):
            if is_refused(*arguments):
                raise OSError(number, os.strerror(number))
            return real(*arguments, **named)

        return call

    def is_by_name(file, name, *_):  # HDF5 locks the files that it opens itself.
        return isinstance(name, (str, os.PathLike))

    monkeypatch.setattr(
        h5py.File, "__init__", refusing(h5py.File.__init__, errno.ENOLCK, is_by_name)
    )
    monkeypatch.setattr(
        mmap, "mmap", refusing(mmap.mmap, errno.ENODEV, lambda file, *_: file != -1)
    )
    for name in ("fcntl.fcntl", "fcntl.flock", "os.lockf"):
        monkeypatch.setattr(name, refusing(None, errno.ENOLCK, lambda *_: True))
    train(2, keep_last=1)
    assert train(4, keep_last=1).epoch == [0, 1, 2, 3]
    assert (steps(), saved_steps(), said()) == (list(range(1, 13)), [6, 12], [])
    assert h5py.File is h5py._hl.files.File


@on_one_backend
def test_any_byte_that_is_wrong_is_damage(train, monkeypatch):
    monkeypatch.setattr(
        "fitrig.callbacks.storage.checksums._BYTES_AT_ONCE", 13
    )  # Less than the checksum's mark.
    train(1)
    (path,) = list_checkpoints(Path("run/checkpoints"))
    whole = path.read_bytes()
    assert checkpoint_format.verify(path).checksum == stored_checksum(path)
    mark = whole.rindex(b"fitrig checksum")
    for at in (*range(0, 96, 8), *range(100, len(whole), 997), mark, mark + 25):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]):
            path.write_bytes(content)
            with pytest.raises(checkpoint_format.DamagedCheckpointError):
                checkpoint_format.verify(path)


def test_a_wrong_byte_in_an_older_checkpoint_stops_nothing(train):
    train(2)
    oldest = list_checkpoints(Path("run/checkpoints"))[0]
    oldest.write_bytes(oldest.read_bytes().replace(b'"closed"', b'"clored"'))
    train(3, keep_last=1)
    assert (steps(), saved_steps()) == (list(range(1, 10)), [3, 6, 9])


def overwrite(path):
    Path(path).write_text('{"accuracy": 0.9}')


@pytest.mark.parametrize("damage", [cut, os.remove, overwrite])
def test_a_summary_is_rebuilt(train, said, damage):
    train(3)
    run_id = read_json("run/summary.json")["run_id"]
    damage("run/summary.json")
    left = snapshot("run").get(Path("run/summary.json"))
    train(4, keep_last=1)
    summary = read_json("run/summary.json")
    assert (summary["run_id"], summary["steps"], summary["best"]["step"]) == (run_id, 12, 6)
    assert (steps(), saved_steps()) == (list(range(1, 13)), [6, 12])
    assert "summary.json is missing or damaged, and is rebuilt" in said()[0]
    assert list(snapshot("run/set_aside").values()) == ([left] if left else [])


def test_a_summary_that_is_deleted_during_training_comes_back(train):
    remove = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: os.remove("run/summary.json"))
    train(1, remove)
    assert read_json("run/summary.json")["status"] == "finished"


@pytest.mark.parametrize("name", ["summary.json", "config.yml", "checkpoints/mine.h5"])
def test_a_folder_that_never_held_a_run_is_still_refused(train, name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("mine")
    with pytest.raises(ValueError, match=r"summary\.json|already holds a run"):
        train(1)
    assert snapshot("run") == {Path("run", name): b"mine"}


@pytest.mark.parametrize("damage", [cut, os.remove])
def test_a_lost_description_is_named(train, said, damage):
    train(1)
    damage("run/.fitrig/history.jsonl")
    train(2)
    (warning,) = said()
    assert "changes to the script may go unnoticed" in warning
    assert steps() == list(range(1, 7))


def test_a_cut_log_is_named_with_its_gap_and_still_holds_each_step_once(train, said):
    train(2)
    first, second, *_ = Path("run/steps.jsonl").read_bytes().splitlines(keepends=True)
    Path("run/steps.jsonl").write_bytes(first + second + b'{"st')
    train(3)
    (warning,) = said()
    assert "steps.jsonl is shorter" in warning
    assert "rows after step 2, up to step 6, are lost" in warning
    assert steps() == [1, 2, 7, 8, 9]
    os.remove(list_checkpoints(Path("run/checkpoints"))[-1])
    train(3)
    assert steps() == [1, 2, 7, 8, 9]


@pytest.mark.parametrize(
    "garble", [lambda line: line[9:], lambda line: line.replace(b"metrics", b"metircs")]
)
def test_a_garbled_score_is_rebuilt_before_retention_acts(train, said, garble):
    train(3, keep_best=1)
    path = Path("run/validation.jsonl")
    first, best, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + garble(best) + last)
    train(4, keep_best=1)
    assert (saved_steps(), sorted(steps("validation.jsonl"))) == ([6, 12], [3, 6, 9, 12])
    assert best in path.read_bytes()
    (warning,) = said()
    assert "line 2 of validation.jsonl is garbled" in warning
    assert list(snapshot("run/set_aside").values()) == [garble(best)]


def test_the_checkpoints_alone_are_enough(train, said):
    train(3)
    shutil.move("run/checkpoints", "kept")
    shutil.rmtree("run")
    shutil.copytree("kept", "run/checkpoints")
    assert train(4).epoch == [3]
    assert (steps(), steps("validation.jsonl")) == ([10, 11, 12], [3, 6, 9, 12])
    lost = ("summary.json", "history.jsonl", "metrics.jsonl", "steps.jsonl")
    assert [name in each for name, each in zip(lost, said())] == [True] * 4


def test_a_folder_that_was_emptied_but_for_its_hidden_files_starts_a_new_run(train, said):
    train(2)
    for path in Path("run").glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    train(1)
    assert (train(2).epoch, said()) == ([0, 1], [])


def test_history_belongs_to_its_own_call_of_fit():
    def script(*more):
        model = constant_model()
        callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True})
        fit(model, [1], callbacks, epochs=2)
        return fit(model, [7], [*callbacks, *more], epochs=3, validation_data=losses([5]))

    with pytest.raises(KeyError):
        script(Raiser(KeyError(), after=3))
    history = script()
    assert (history.epoch, history.history["loss"]) == ([0, 1, 2], [7, 7, 7])


@pytest.mark.parametrize("text", [b"", b"\n", b"a", b"a\n\nbb\nc", b"x" * 20 + b"\ny\n" * 9])
def test_lines_are_read_backwards(text, tmp_path, monkeypatch):
    monkeypatch.setattr("fitrig.callbacks.storage.json_files._BYTES_AT_ONCE", 4)
    (tmp_path / "log").write_bytes(text)
    with (tmp_path / "log").open("rb") as file:
        found = list(lines_backwards(file))
    assert [line for _, line in found][::-1] == text.splitlines(keepends=True)
    assert all(text.startswith(line, start) for start, line in found)
