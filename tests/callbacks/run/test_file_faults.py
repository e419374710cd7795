"""A fault at each file operation of a short run, and of its resume, in turn.

Each operation meets a kill. Each of a new run, and every fourth of a resume, also meets one of the
errors, chosen by a seed. With `EVERY_CASE=1` each meets all of them.

A kill leaves the folder as it is, so a copy made at that moment stands for one.
"""

import errno
import math
import os
import random
import shutil
from pathlib import Path

import pytest

from fitrig.callbacks.checkpoint.format import DamagedCheckpointError, verify
from fitrig.callbacks.compat.version import BACKEND
from fitrig.callbacks.run import record
from fitrig.callbacks.storage import json_files
from tests.support.file_faults import FileOperations
from tests.support.files import list_checkpoints, read_json, read_rows, snapshot, step_in_name
from tests.support.inputs import X, Y
from tests.support.resuming import Script, killed_after, model_as_new, outcome

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(BACKEND != "torch", reason="the files are the same, and it starts fastest"),
]

ERRORS = (errno.ENOSPC, errno.EIO, errno.EACCES)
LOGS = ("steps.jsonl", "metrics.jsonl", "validation.jsonl")
# Two epochs of three steps. Checkpoints fall inside an epoch and at its end, and one is deleted.
ARGUMENTS = {
    "x": X[:6],
    "y": Y[:6],
    "batch_size": 2,
    "epochs": 2,
    "validation_data": (X[:2], Y[:2]),
}
SCRIPT = Script(
    lambda: (model_as_new(), dict(ARGUMENTS)), checkpoint_every=2, log_every=2, keep_last=2
)


@pytest.fixture(autouse=True)
def _whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(json_files, "_SECONDS_BETWEEN_WRITES", -1)
    monkeypatch.setattr(record, "_SECONDS_BETWEEN_UPDATES", math.inf)


def nothing():
    pass


def a_run_to_resume():
    """Its newest checkpoint is damaged, so that each log has rows to be set aside."""
    SCRIPT.run("run")
    newest = list_checkpoints(Path("run/checkpoints"))[-1]
    newest.write_bytes(newest.read_bytes()[:-9])


def a_run_with_no_checkpoint():
    SCRIPT.stop("run", killed_after(1))


def logged_rows(folder):
    files = (path for name in LOGS for path in Path(folder).rglob(name))
    lines = (line for path in files for line in path.read_bytes().splitlines(keepends=True))
    return {line for line in lines if line.endswith(b"}\n")}


def newest_step(folder):
    """Returns the step of the newest checkpoint from which a run can go on."""
    for path in reversed(list_checkpoints(Path(folder, "checkpoints"))):
        try:
            if verify(path).metadata["resumable"]:
                return step_in_name(path)
        except DamagedCheckpointError:
            continue
    return 0


def result_of(model):
    summary = read_json("run/summary.json")
    # A write that fails may be noticed only at the next save, so the older one can be any.
    *older, newest = list_checkpoints(Path("run/checkpoints"))
    return {
        **outcome(model, "run"),
        "scores": sorted((r["step"], r["metrics"]["loss"]) for r in read_rows(f"run/{LOGS[2]}")),
        "summary": (summary["status"], summary["steps"], summary["best"]["step"]),
        "checkpoints": (len(older), newest.name),
    }


def put_back(files):
    shutil.rmtree("run", ignore_errors=True)
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@pytest.mark.parametrize("prepare", [nothing, a_run_to_resume, a_run_with_no_checkpoint])
def test_after_any_fault_the_next_start_is_exact_and_nothing_is_gone(prepare, monkeypatch):
    monkeypatch.setitem(SCRIPT.hyperparams, "checkpoint_every", 2 + (prepare is a_run_to_resume))
    expected = result_of(SCRIPT.run("run"))
    shutil.rmtree("run")
    prepare()
    start, rows_at_start, step_at_start = snapshot("run"), logged_rows("run"), newest_step("run")

    def check_next_start():
        rows, step = logged_rows("run") | rows_at_start, newest_step("run")
        assert step >= step_at_start
        assert result_of(SCRIPT.run("run")) == expected
        assert not step or read_json("run/summary.json")["resumes"][-1]["step"] == step
        assert logged_rows("run") >= rows

    moments = {}
    put_back(start)
    with FileOperations("run", lambda at: moments.update({at: snapshot("run")})).watching():
        SCRIPT.run("run")
    assert len(moments) > 100
    states = {frozenset(files.items()): point for point, files in moments.items()}
    for files, point in states.items():
        print("a kill at", point)
        put_back(dict(files))
        check_next_start()

    chance, injected = random.Random(0), []
    points = sorted(moments)[:: 1 if prepare is nothing or os.environ.get("EVERY_CASE") else 4]
    for point in points:
        for number in ERRORS if os.environ.get("EVERY_CASE") else [chance.choice(ERRORS)]:
            print(errno.errorcode[number], "at", point)

            def fail(at, point=point, number=number):
                if at == point:
                    injected.append(at)
                    raise OSError(number, os.strerror(number))

            put_back(start)
            try:
                with FileOperations("run", fail).watching():
                    SCRIPT.run("run")
            except (OSError, ValueError) as error:
                assert os.strerror(number) in str(error)  # noqa: PT017 - it need not raise.
            check_next_start()
    assert set(injected) == set(points)
    print(f"{len(moments)} operations, {len(injected)} errors, {len(states)} states after a kill")
