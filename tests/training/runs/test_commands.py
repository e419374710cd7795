"""`fitrig ls`, `diff` and `prune`."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.training import load_run, validate
from tests.support.buckets import at_step, count_to
from tests.support.climbing import climb, climbing_model, saved_steps, wanting
from tests.support.command_line import run_here
from tests.support.files import snapshot
from tests.support.models import constant_model, fit
from tests.support.processes import run_python
from tests.support.resuming import as_a_new_process
from tests.training.reporting.pages import (
    ACCURACY,
    checkpoint,
    losses,
    page_of,
    trial,
    write_run,
    write_sweep,
)

HOSTILE = "\x1b[2J[b]<i>"


@pytest.fixture
def command(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        assert run_here(*words) == code
        said = capsys.readouterr()
        return json.loads(said.out) if "--json" in words else said.err if code else said.out

    return run


@pytest.fixture
def three_runs():
    for name, rate, accuracy in (("a", 0.1, 0.5), ("deep/b", 0.02, 0.9), (HOSTILE, 0.3, 0.7)):
        config, best = (
            {"rate": rate, "depth": 2, "note": name},
            checkpoint(1, accuracy, fingerprint="0"),
        )
        results = {"best": best, "judged_by": ACCURACY, "validation": [best]}
        status = "running" if name == "a" else "finished"
        write_run(f"runs/{name}", config, losses([3, 2, 1]), status=status, **results)


@pytest.mark.usefixtures("three_runs")
def test_ls_shows_what_differs_and_sorts_by_anything(command):
    shutil.move(write_sweep([trial(0, 0.8, {})]), "runs")
    write_run("runs/broken").joinpath("summary.json").write_text("{")
    Path("runs/deep/circle").symlink_to("..")
    entries = {each["run"]: each for each in command("ls", "--json")}
    assert [
        (entries[name]["status"], entries[name]["steps"]) for name in ("runs/a", "runs/deep/b")
    ] == [
        ("killed", 3),
        ("finished", 0),
    ]
    assert (entries["runs/broken"]["status"], entries["runs/sweep"]["best"]) == ("unreadable", 0.8)
    assert entries["runs/a"]["hyperparams"] == {"rate": 0.1, "note": "a"}
    assert entries["runs/a"]["bytes"] == sum(map(len, snapshot("runs/a").values()))
    assert [each["best"] for each in command("ls", "--sort=best", "--json")] == [
        0.9,
        0.8,
        0.7,
        0.5,
        None,
    ]
    ordered = command("ls", "runs", "--sort", "rate", "--reverse", "--json")
    assert [each["hyperparams"]["rate"] for each in ordered[:3]] == [0.3, 0.1, 0.02]
    assert "runs/\\x1b[2J[b]<i>" in command("ls")
    assert "Did you mean 'rate'" in command("ls", "--sort=rates", code=2)
    assert "is not a folder" in command("ls", "absent", code=2)


@pytest.mark.usefixtures("three_runs")
def test_the_report_of_a_folder_ranks_its_runs():
    _, *rows = page_of("runs").tables["Ranking"]
    assert [row[:2] for row in rows] == [
        ["1", "runs/deep/b"],
        ["2", f"runs/{HOSTILE}"],
        ["3", "runs/a"],
    ]
    assert Path("runs/report.html").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("three_runs")
def test_the_commands_import_no_framework():
    result = run_python(
        "import sys; from fitrig.training.cli.main import app\n"
        "for words in ('ls', 'diff runs/a runs/deep/b', 'prune runs/deep/b --keep-last 1'):\n"
        "    app(words.split(), standalone_mode=False)\n"
        "from fitrig.training import load_run; load_run('runs/a').steps\n"
        "print(sys.modules.keys() & {'keras', 'tensorflow', 'jax', 'torch'})"
    )
    assert result.stdout.endswith("set()\n"), result.stderr


def test_diff_finds_the_first_step_and_its_cause_and_the_report_draws_a_trunk_once(command):
    def train(run_dir, values=(1, 2, 3), rate=0.5, **settings):
        as_a_new_process()
        callbacks = CallbackFactory.from_hyperparams({"run_dir": run_dir, **settings})
        fit(constant_model(optimizer=keras.optimizers.SGD(rate)), values, callbacks, epochs=2)

    train("runs/a")
    train("runs/fork", rate=0.25, fork_from="runs/a@3")
    train("runs/other", values=(1, 2, 4), note=HOSTILE)
    found = command("diff", "runs/a", "runs/fork", "--json")
    assert (found["first_different_step"], found["values"]) == (4, {"lr": [0.5, 0.25]})
    assert found["likeliest_cause"] == "runs/fork changed optimizer.learning_rate after step 3"
    assert found["description"] == {"optimizer.learning_rate": [0.5, 0.25]}
    said = command("diff", "runs/a", "runs/other")
    assert "first differ at step 3: loss is 3 and 4.\nThe likeliest cause: data." in said
    assert "\x1b" not in said
    assert "the same up to step 6" in command("diff", "runs/a", "runs/a")
    assert "is not a run" in command("diff", "runs/a", "runs", code=2)
    entries = command("ls", "--json")
    assert [each["parent"] for each in entries] == [None, "runs/a@3", None]
    assert [each["hyperparams"]["optimizer.learning_rate"] for each in entries] == [0.5, 0.25, 0.5]
    traces = page_of("runs/fork", "runs/a").charts["Loss"]["data"]
    assert [trace["x"] for trace in traces] == [[3, 4, 5, 6], [1, 2, 3, 4, 5, 6]]


def test_diff_names_packages_and_rounding(command):
    for name, version, second in (("a", "3.1", 2.0), ("b", "3.2", 2.000001)):
        run = write_run(name, steps=losses([3, second]), source={"commit": name})
        (run / "source").mkdir()
        (run / "source/packages.txt").write_text(f"keras=={version}\nrich==1\n")
    found = command("diff", "a", "b", "--json")
    assert (found["packages"], found["code"]) == ({"keras": ["3.1", "3.2"]}, {"commit": ["a", "b"]})
    assert found["likeliest_cause"] == "rounding, since keras differs"


def test_prune_deletes_only_with_yes_and_never_what_is_needed(command):
    said = []
    while_live = at_step(
        0, lambda: said.append(command("prune", "run", "--keep-last=1", "--yes", code=2))
    )
    climb(6, while_live, validation_data=wanting(2))
    assert all("is being trained" in each for each in said)
    assert "Pass --keep-last N" in command("prune", "run", code=2)
    mine = Path("run/checkpoints/step_00000000.weights.h5")
    mine.write_bytes(b"mine")
    newest = next(Path("run/checkpoints").glob("step_00000006*"))
    newest.write_bytes(newest.read_bytes().replace(np.float32(6).tobytes(), b"oops"))
    before = snapshot("run")
    assert "would delete 3 checkpoints" in command("prune", "run", "--keep-last=1")
    assert snapshot("run") == before
    assert "deleted 3 checkpoints" in command("prune", "run", "--keep-last=1", "--yes")
    assert saved_steps() == [0, 2, 5, 6]  # The user's, the best, the resume's and the damaged one.
    assert "nothing to delete" in command("prune", "run", "--keep_best=1", "--yes")


def test_prune_keeps_what_may_yet_be_the_best(command):
    climb(2)
    assert "so any may be the best" in command("prune", "run", "--keep-best=1", code=2)
    validate(climbing_model(), "run", *wanting(2))
    as_a_new_process()
    climb(4, resume=True)
    command("prune", "run", "--keep-best=1", "--yes")
    assert saved_steps() == [2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("s3", ["moto"], indirect=True)
def test_runs_in_a_bucket_are_listed_compared_reported_pruned_and_loaded(bucket, command):
    for name in ("a", "b"):
        count_to(4, bucket.listed(run_dir=f"{bucket.url}/{name}", note=name))
    flag = f"--storage_options={json.dumps(bucket.server.options)}"
    entries = command("ls", bucket.url, flag, "--json")
    assert [(e["run"], e["steps"], e["hyperparams"]) for e in entries] == [
        (f"{bucket.url}/{name}", 4, {"note": name}) for name in ("a", "b")
    ]
    assert "the same up to step 4" in command("diff", f"{bucket.url}/a", f"{bucket.url}/b", flag)
    assert command("report", bucket.url, flag) == "report.html\n"
    assert "deleted 2" in command("prune", f"{bucket.url}/a", flag, "--keep-last=1", "--yes")
    assert bucket.steps() == [1, 2, 2, 3, 4, 4]
    run = load_run(f"{bucket.url}/a", storage_options=bucket.server.options)
    assert (run.summary["status"], run.load_model().get_weights()) == ("finished", [2])
