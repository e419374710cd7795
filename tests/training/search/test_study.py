import dataclasses
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fitrig.training.search import study as study_module
from fitrig.training.search.plan import load_plan
from fitrig.training.search.study import Study
from tests.support.processes import environment

URL = "sqlite:///shared.db"
CLAIMS = f"""
import dataclasses
from fitrig.training.search.plan import load_plan
from fitrig.training.search.study import Study

study, seeds = Study(load_plan("s.yml"), {URL!r}), []
while trial := study.claim(12):
    seeds.append(trial.parameters["seed"])
    study.finish(dataclasses.replace(trial, state="finished", value=0.5))
print(seeds)
"""


@pytest.fixture
def open_study(monkeypatch):
    monkeypatch.setattr(study_module, "_SECONDS_FOR_RIVALS", 0)

    def make(text):
        Path("s.yml").write_text(text)
        return Study(load_plan("s.yml"), URL)

    return make


@pytest.mark.slow
def test_processes_that_share_a_grid_run_each_point_once():
    Path("s.yml").write_text("method: grid\nparameters: {seed: {min: 0, max: 11}}")
    command, pipe = [sys.executable, "-c", CLAIMS], subprocess.PIPE
    processes = [subprocess.Popen(command, stdout=pipe, env=environment()) for _ in range(2)]
    one, other = (json.loads(process.communicate(timeout=300)[0]) for process in processes)
    assert sorted(one + other) == list(range(12))


def test_the_trial_of_a_silent_machine_is_taken_over(open_study, monkeypatch):
    text = "method: random\nparameters: {seed: {min: 0, max: 999999}}"
    there = open_study(text)
    trial = there.claim(1)
    monkeypatch.setattr("socket.gethostname", lambda: "another machine")
    here = open_study(text)
    assert here.claim(1) is None
    later = time.time() + 121
    monkeypatch.setattr("time.time", lambda: later)
    assert here.claim(1) == trial
    assert not there.keep(trial.number)


@pytest.mark.slow
def test_bayes_closes_in_on_the_optimum(open_study):
    study = open_study("method: bayes\nparameters: {model.dropout: {min: 0.0, max: 0.9}}")
    distances = []
    while trial := study.claim(40):
        distances.append(abs(trial.parameters["model.dropout"] - 0.1))
        study.finish(dataclasses.replace(trial, state="finished", value=1 - distances[-1]))
    assert statistics.median(distances[20:]) < 0.17  # At random it would be 0.35.
    assert study.trials()[0].value == 1 - min(distances)


def test_hyperband_keeps_the_best_share_at_each_bracket(open_study):
    study = open_study(
        "method: grid\nparameters: {seed: {min: 0, max: 9}}\nmetric: {name: val_loss}\n"
        "early_terminate: {type: hyperband, min_iter: 2, eta: 3}"
    )
    verdicts = []
    for loss in (0.5, 0.6, 0.4, 0.45, 0.55, None):
        number = study.claim(10).number
        assert not study.should_stop(number, 1, loss)
        verdicts.append(study.should_stop(number, 2, loss))
    assert verdicts == [False, True, False, False, True, True]


@pytest.mark.parametrize("strict", [False, True])
def test_a_strict_hyperband_judges_the_last_value_and_not_the_best(open_study, strict):
    study = open_study(
        "method: grid\nparameters: {seed: {min: 0, max: 9}}\nmetric: {name: val_loss}\n"
        f"early_terminate: {{type: hyperband, min_iter: 2, strict: {strict}}}"
    )
    for losses in ((0.9, 0.5), (0.4, 0.6)):
        number = study.claim(10).number
        verdicts = [study.should_stop(number, at, loss) for at, loss in enumerate(losses, 1)]
    assert verdicts == [False, strict]


def test_the_database_has_no_secret_and_a_trial_that_is_taken_up_again_has_its_own(open_study):
    sweep = "method: random\nparameters: {seed: {min: 0, max: 99}, "
    sweep += "callbacks.mlflow_params.tracking_uri: {value: 'https://a:hunter2x@b'}}"
    study = open_study(sweep)
    first = study.claim(1)
    study.release(0)
    assert open_study(sweep).claim(1) == first
    assert "hunter2x" in str(first.parameters)
    study = open_study(sweep)
    study.finish(dataclasses.replace(study.claim(2), state="failed", error="Refused: hunter2x"))
    assert [trial.error for trial in study.trials()] == [None, "Refused: (hidden)"]
    assert b"hunter2x" not in Path("shared.db").read_bytes()
