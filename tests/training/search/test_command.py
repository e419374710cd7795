import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from fitrig.training.config.loading import load_config
from fitrig.training.search.plan import load_plan
from tests.support.command_line import run_here
from tests.support.files import read_json, read_rows
from tests.support.processes import FITRIG, environment


def write_sweep(text):
    Path("s.yml").write_text(f"command: [fitrig, train, tiny.yml, '${{args}}']\n{text}")


def record():
    (path,) = Path("runs").glob("*/sweep.json")
    return path.parent, read_json(path)["trials"]


@pytest.mark.slow
def test_a_grid_with_a_failed_a_diverged_and_a_stopped_trial(tiny_config, capsys):
    write_sweep(
        "method: grid\n"
        "metric: {name: val_accuracy, goal: maximize}\n"
        "early_terminate: {type: hyperband, min_iter: 2, eta: 3}\n"
        "parameters: {optimizer.learning_rate: {values: [0.05, -1, 1e30, 1e-9]}}"
    )
    assert run_here("sweep", "s.yml", "--count=2") == 0
    assert run_here("sweep", "s.yml", "--jobs=2") == 0
    folder, trials = record()
    states = [(trial["number"], trial["state"]) for trial in trials]
    assert states == [(0, "finished"), (3, "stopped"), (2, "diverged"), (1, "failed")]
    best, stopped, diverged, failed = trials
    for trial, steps in ((best, [5, 10, 15]), (stopped, [5, 10])):
        rows = read_rows(folder / trial["run_dir"] / "validation.jsonl")
        assert [row["step"] for row in rows] == steps
        assert trial["value"] == max(row["metrics"]["accuracy"] for row in rows)
    assert (diverged["value"], failed["value"]) == (0, None)
    assert "learning_rate' must be greater than 0" in failed["error"]
    assert load_config(folder / "best.yml") == load_config(folder / best["run_dir"] / "config.yml")
    assert f"Best trial:  {folder}_trial_000" in capsys.readouterr().out
    assert (folder / "report.html").exists()


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_orphan_and_carries_on(tiny_config):
    write_sweep(
        "method: random\n"
        "metric: {name: epoch_to_target}\n"
        "parameters: {epochs: {value: 60}, seed: {min: 0, max: 999999}}"
    )
    sweep = subprocess.Popen([*FITRIG, "sweep", "s.yml", "--count=1"], env=environment())
    try:
        while not list(Path("runs").glob("*/validation.jsonl")):
            assert sweep.poll() is None
            time.sleep(0.01)
        (child,) = psutil.Process(sweep.pid).children()
    finally:
        os.kill(sweep.pid, signal.SIGKILL)
        sweep.wait()
    folder, (before,) = record()
    assert run_here("sweep", "s.yml", "--count=1") == 0
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    _, (after,) = record()
    run = folder / after["run_dir"]
    summary = read_json(run / "summary.json")
    assert (after["parameters"], after["state"]) == (before["parameters"], "finished")
    assert after["value"] == summary["epoch_to_target"]
    assert 0 < summary["resumes"][0]["step"] < 300
    assert [row["step"] for row in read_rows(run / "steps.jsonl")] == list(range(1, 301))


def test_a_storage_that_cannot_be_used_is_named_without_its_password(capsys):
    assert run_here("sweep", "digits", "--storage=nosuch://me:hunter2@127.0.0.1/db") == 2
    said = capsys.readouterr().err
    assert "Cannot use the storage nosuch://me:" in said
    assert "hunter2" not in said
    assert not Path("runs").exists()


def test_a_new_study_does_not_take_over_an_earlier_ones_trials(capsys):
    Path(f"runs/{load_plan('digits').name}_trial_000").mkdir(parents=True)
    assert run_here("sweep", "digits") == 2
    assert "whose database has gone" in capsys.readouterr().err
